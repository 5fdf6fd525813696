"""The command, the embedded Triton, and what follows a measurement."""

from loadgen import __version__

__all__ = ["__version__"]
