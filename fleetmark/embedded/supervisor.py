"""Runs Triton, and clears up after it however its owner ends.

    python supervisor.py SCRATCH_DIR

The owner holds this process's standard input, and writes Triton's command there as a line of JSON. When that
input closes, which even SIGKILL brings about, or when Triton ends, this kills Triton and its children and removes
the scratch folder and the shared memory named after it.
It prints Triton's process id and open-file limit, and exits with Triton's status, or 128 plus the number of the
signal that ended it. It needs the standard library alone.
"""

import contextlib
import ctypes
import json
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
SHARED_MEMORY = Path("/dev/shm")


def supervise(scratch: Path) -> int:
    # Triton's children pass to this process when Triton dies, so that it can wait for the last of them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A signal only makes this pipe readable, so none can land in the middle of starting or clearing up.
    signalled, on_signal = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(on_signal)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        ready = select.select([sys.stdin, signalled], [], [])[0]
        line = "" if signalled in ready else sys.stdin.readline()
        return serve(json.loads(line), [sys.stdin.fileno(), signalled]) if line else 0
    finally:
        remove_leftovers(scratch)


def serve(command: list[str], endings: list[int]) -> int:
    """Run Triton until it ends, or one of these files is readable."""
    allow_connections()
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, process_group=0)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    with contextlib.suppress(BrokenPipeError):
        os.write(
            sys.stdout.fileno(), b"%d %d\n" % (server.pid, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        )
        while server.poll() is None and not select.select(endings, [], [], POLL_S)[0]:
            pass
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    status = server.wait()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-server.pid, 0)
    return status if status >= 0 else 128 - status


def allow_connections() -> None:
    """Each query in flight holds a connection, and those beyond Triton's open-file limit wait unanswered."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(hard, OPEN_FILES),) * 2)
    except (ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def remove_leftovers(scratch: Path) -> None:
    for region in SHARED_MEMORY.glob(f"{scratch.name}-*"):
        region.unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(supervise(Path(sys.argv[1])))
