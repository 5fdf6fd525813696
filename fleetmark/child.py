"""Python subprocesses that import this Fleetmark, and that end with the command which started them."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

PR_SET_PDEATHSIG = 1
CLEAN_UP_S = 30


def run_python(arguments: list[str], environment: dict[str, str] | None = None, **settings: Any) -> int:
    """Run Python with these arguments and return its exit status. Nothing that it started outlives the call."""
    environment = dict(os.environ if environment is None else environment)
    root = Path(__file__).parents[1]
    if (root / "pyproject.toml").exists():  # a checkout, which may not be installed
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), environment.get("PYTHONPATH")]))
    # -P keeps the working directory off the path: the user may have packages with our names there.
    # In a session of its own, the child gets Ctrl-C once and in order: from here, and before its own children.
    with subprocess.Popen(
        [sys.executable, "-P", *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=_end_with_parent,
        **settings,
    ) as child:
        try:
            return child.wait()
        finally:
            _stop(child)


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def _stop(child: subprocess.Popen[bytes]) -> None:
    try:
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(CLEAN_UP_S)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
