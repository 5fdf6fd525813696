"""A real Triton server on loopback, with no container."""

from fleetmark.embedded.host import Gpu, default_runtime, detect_gpus, require_linux
from fleetmark.embedded.server import EmbeddedTriton, embedded_triton

__all__ = ["EmbeddedTriton", "Gpu", "default_runtime", "detect_gpus", "embedded_triton", "require_linux"]
