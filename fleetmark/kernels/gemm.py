"""Matrix products, through cuBLAS on a GPU."""

import math

import torch
from torch import Tensor

from fleetmark.kernels.operands import exact, random, relative_error, spread_over
from fleetmark.kernels.problems import Gemm, Matrix
from fleetmark.kernels.rows import UNSUPPORTED, NotMeasured

# Tensor cores want aligned rows. DeepBench pads too, and the padding is not counted as work.
ALIGNMENT = {"fp16": 8, "bf16": 8, "int8": 8, "fp8": 16}
FEWEST_INT8_COLUMNS = 17
CHECKED = 8  # rows, and as many columns


class GemmKernel:
    """PyTorch is row-major, so `inputs[n, k] @ weights[k, m]` is DeepBench's column-major call to cuBLAS."""

    def __init__(self, problem: Gemm, precision: str, device: torch.device) -> None:
        if precision == "int8" and device.type == "cuda" and problem.n < FEWEST_INT8_COLUMNS:
            raise NotMeasured(
                UNSUPPORTED, f"PyTorch's INT8 product needs n of at least {FEWEST_INT8_COLUMNS}"
            )
        step = ALIGNMENT.get(precision, 1)
        m, k = (math.ceil(size / step) * step for size in (problem.m, problem.k))
        self.precision, self.peak = precision, isinstance(problem, Matrix)
        self.inputs = random((problem.n, k), precision, device)
        eight_bit = precision in ("int8", "fp8")
        # The 8-bit kernels take only transposed weights, and have no beta.
        self.weights = (
            random((m, k), precision, device).t() if eight_bit else random((k, m), precision, device, k**-0.5)
        )
        self.sums = None if eight_bit or self.peak else random((problem.n, m), precision, device)
        self.scale = torch.ones((), device=device)

    def __call__(self) -> Tensor:
        if self.sums is not None:
            return self.sums.addmm_(self.inputs, self.weights)  # DeepBench's alpha and beta are 1
        if self.precision == "int8":
            return torch._int_mm(self.inputs, self.weights)
        if self.precision == "fp8":
            return torch._scaled_mm(
                self.inputs,
                self.weights,
                self.scale,
                self.scale,
                out_dtype=torch.bfloat16,
                use_fast_accum=self.peak,
            )
        return self.inputs @ self.weights

    def error(self) -> float:
        rows, columns = spread_over(len(self.inputs), CHECKED), spread_over(self.weights.shape[1], CHECKED)
        # Stacked views, because FP8 tensors cannot be indexed by a list.
        inputs = torch.stack([exact(self.inputs[row]) for row in rows])
        weights = torch.stack([exact(self.weights[:, column].float()) for column in columns], dim=1)
        before = 0 if self.sums is None else exact(self.sums[rows][:, columns])
        return relative_error(exact(self()[rows][:, columns]), inputs @ weights + before)
