"""The `tensorrt` backend. It builds a missing or stale engine at load, and checks it before serving."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from exporters.reference import REFERENCE_FILE, check_reference
from exporters.tensorrt.builder import PythonBuilder
from exporters.tensorrt.engine import ENGINE_FILE, ensure_engine, is_buildable
from fleetmark.backends.batching import Backend, Parts

if TYPE_CHECKING:
    import torch


class TritonPythonModel(Backend):
    def load(self, version_dir: Path) -> None:
        # Imported here, because Triton also imports this file in a process that only reads the config.
        import tensorrt

        from fleetmark.backends.tensorrt_engine import Engine

        version_dir = version_dir.resolve()  # The server loads models through links to the repository.
        device, gpu_name = select_gpu(self.gpu)
        if is_buildable(version_dir):
            ensure_engine(version_dir, PythonBuilder(tensorrt, gpu_name))
        file = self.config.get("default_model_filename", "")
        # Triton fills in model.py as the file name of any Python-based backend's model.
        self.engine = Engine(
            tensorrt, version_dir / (ENGINE_FILE if file in ("", "model.py") else file), device
        )
        names = [tensor["name"] for tensor in self.config["input"]]
        self.engine.check_names(names, self.output_names)
        if (version_dir / REFERENCE_FILE).is_file():
            # The check also warms the engine up, and sizes its buffers for the largest batch.
            check_reference(
                version_dir,
                lambda inputs: self.infer({name: [array] for name, array in zip(names, inputs, strict=True)}),
                self.config["max_batch_size"],
                self.parameter("fleetmark.agreement")["tolerance"],
            )

    def infer(self, parts: Parts) -> Sequence[np.ndarray]:
        return self.engine.run(parts, self.output_names)


def select_gpu(index: int | None) -> tuple["torch.device", str]:
    """Make a GPU current, for TensorRT too, and return it with its name."""
    import torch

    if index is None:
        raise RuntimeError("TensorRT runs only on a GPU. Remove `kind` from the model's instance_group")
    if not torch.cuda.is_available():
        raise RuntimeError(
            "the TensorRT backend keeps its buffers in torch, and this build of torch has no CUDA"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index), torch.cuda.get_device_name(index)
