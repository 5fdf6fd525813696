"""Runs Triton, and clears up after it however its owner ends.

    python supervisor.py SCRATCH_DIR COMMAND...

The owner holds this process's standard input. When that closes, which even SIGKILL brings about, or when
Triton ends, this kills Triton and its children and removes the scratch folder and the shared memory
named after it.
It prints Triton's process id, and exits with Triton's status. It needs the standard library alone.
"""

import contextlib
import ctypes
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
POLL_S = 0.1
OPEN_FILES = 65536


def supervise(scratch: Path, command: list[str]) -> int:
    # Triton's children pass to this process when Triton dies, so that it can wait for the last of them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    allow_connections()
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, process_group=0)
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        os.write(sys.stdout.fileno(), b"%d\n" % server.pid)
        while server.poll() is None and not select.select([sys.stdin], [], [], POLL_S)[0]:
            pass

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    status = server.wait()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-server.pid, 0)
    remove_leftovers(scratch)
    return status if status >= 0 else 128 - status


def allow_connections() -> None:
    """Each query in flight holds a connection, and those beyond Triton's open-file limit wait unanswered."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(hard, OPEN_FILES),) * 2)
    except (ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def remove_leftovers(scratch: Path) -> None:
    for region in Path("/dev/shm").glob(f"{scratch.name}-*"):
        region.unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(supervise(Path(sys.argv[1]), sys.argv[2:]))
