"""Measures on a GPU how far TF32 moves the outputs of a repository's FP32 `torch` variants.

    python benchmarks/tf32_error.py REPO

The error is that of an export's `agreement`, which is itself measured with TF32 off.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from exporters import torch_format
from exporters.repository import VERSION


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def tf32_error(version_dir: Path) -> float:
    network, errors = torch_format.load(version_dir, torch_format.check_device()), []
    rng = np.random.default_rng(0)
    for rows in network.check_batch_sizes:
        inputs = torch_format.as_tensors(network.example_inputs(rows, rng), network)
        allow_tf32(True)
        outputs = network(*inputs)
        allow_tf32(False)
        errors.append(network.disagreement(inputs, outputs))
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo", type=Path)
    repo = parser.parse_args().repo
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU, and only a GPU computes in TF32.")
    torch.set_grad_enabled(False)
    for model_dir in sorted(repo.glob("*_torch_fp32")):
        print(f"{model_dir.name}: {tf32_error(model_dir / VERSION):.2g}", flush=True)


if __name__ == "__main__":
    main()
