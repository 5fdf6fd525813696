"""Starts each runtime as its backend does, on next to no work. `fleetmark doctor` runs these, outside Triton."""

import os
import shutil
import sysconfig
from importlib import import_module
from pathlib import Path

from fleetmark.backends.onnx_session import open_session


def onnx(gpu: int | None) -> str:
    import numpy as np
    import onnxruntime
    from onnxruntime.datasets import get_example

    session = open_session(get_example("sigmoid.onnx"), threads=1, gpu=gpu, use_tf32=True)
    (given,) = session.get_inputs()
    session.run(None, {given.name: np.zeros(given.shape, np.float32)})
    return f"onnxruntime {onnxruntime.__version__}"


def torch(gpu: int | None) -> str:
    import torch

    import_module("exporters.torch_format")
    if gpu is not None:
        if not torch.cuda.is_available():
            raise RuntimeError(
                f"PyTorch {torch.__version__} cannot use the GPU. Install a CUDA build of torch that the "
                "driver supports: https://pytorch.org/get-started/locally/"
            )
        import_module("fleetmark.backends.gpu_worker")
        import_module("fleetmark.backends.attention")
        _require_compiler()
    # A build without this card's architecture fails only at its first kernel.
    torch.ones(1, device="cpu" if gpu is None else f"cuda:{gpu}").add(1).item()
    return f"torch {torch.__version__}"


def tensorrt(gpu_name: str) -> str:
    import tensorrt
    import torch

    from exporters.tensorrt.builder import PythonBuilder

    PythonBuilder(tensorrt, gpu_name)
    if not torch.cuda.is_available():
        raise RuntimeError(
            "TensorRT's buffers are torch's, and this build of torch has no CUDA. Install one."
        )
    tensorrt.Runtime(tensorrt.Logger())
    return f"tensorrt {tensorrt.__version__}"


def _require_compiler() -> None:
    """torch.compile builds a small C extension to launch each of its kernels."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not has_compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise RuntimeError(
            "torch.compile needs a C compiler and Python's headers. On Debian or Ubuntu, run: "
            f"apt install gcc python{sysconfig.get_python_version()}-dev"
        )
