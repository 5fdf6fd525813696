"""What every process that Fleetmark starts needs: an end when its parent ends, and words for how it ended."""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1


def end_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    """Have this process get that signal when its parent ends, even by SIGKILL. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:  # too late for the kernel to tell
        os._exit(1)


def how_it_ended(status: int) -> str:
    """Complete "The process ...", from an exit status that is negative for a signal."""
    if status == -signal.SIGKILL:
        return "was killed, perhaps for want of memory"
    if status in (-signal.SIGHUP, -signal.SIGINT, -signal.SIGTERM):
        return f"was stopped by {signal.Signals(-status).name}"
    return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
