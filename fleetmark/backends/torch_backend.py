"""The `torch` backend, for the networks that `fleetmark export --runtime torch` writes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fleetmark.backends.batching import Backend, Parts, join


class TritonPythonModel(Backend):
    def load(self, version_dir: Path) -> None:
        import torch

        from exporters import torch_format

        torch.set_num_threads(self.cpu_threads())
        torch.set_grad_enabled(False)
        tf32 = self.parameter("fleetmark.tf32", False)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        self.device = torch.device("cpu" if self.gpu is None else f"cuda:{self.gpu}")
        self.network = torch_format.load(version_dir, self.device)

    def infer(self, parts: Parts) -> Sequence[np.ndarray]:
        import torch

        inputs = [
            torch.tensor(join(parts[each["name"]]), device=self.device) for each in self.config["input"]
        ]
        return [output.cpu().numpy() for output in self.network(*inputs)]
