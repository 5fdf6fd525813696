"""What an export says while it works."""

import sys


def progress(name: str, message: str) -> None:
    print(f"{name}: {message}", file=sys.stderr, flush=True)
