"""PyTorch's stock LSTM and GRU layers, through cuDNN on a GPU."""

import math

import torch
from torch import Tensor, nn

from fleetmark.kernels.operands import DTYPES, random, relative_error
from fleetmark.kernels.problems import Recurrent

# DeepBench leaves out the input-to-hidden product, and a stock layer cannot. With so narrow an input it is at
# most 3% of the work, where an input as wide as the hidden state would double it.
INPUT_WIDTH = 8
CHECKED_STEPS = 4


class RecurrentKernel:
    def __init__(self, problem: Recurrent, precision: str, device: torch.device) -> None:
        self.problem = problem
        layer = nn.LSTM if problem.cell == "lstm" else nn.GRU
        self.layer = layer(INPUT_WIDTH, problem.hidden, device=device, dtype=DTYPES[precision]).eval()
        # Large enough to move the gates, so that the check depends on the recurrent weights.
        self.inputs = random((problem.steps, problem.batch, INPUT_WIDTH), precision, device, 10.0)

    def __call__(self) -> Tensor:
        return self.layer(self.inputs)[0]

    def error(self) -> float:
        """Work the first steps out from the cell's equations. The weights stay on the device, being large."""
        output = self()
        w_input, w_hidden, b_input, b_hidden = (tensor.double() for tensor in self.layer.parameters())
        hidden = cell = w_input.new_zeros(self.problem.batch, self.problem.hidden)
        expected = []
        for inputs in self.inputs[:CHECKED_STEPS].double():
            fed, recurred = inputs @ w_input.T + b_input, hidden @ w_hidden.T + b_hidden
            if self.problem.cell == "lstm":
                enter, forget, new, leave = (fed + recurred).chunk(4, dim=1)
                cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
                hidden = leave.sigmoid() * cell.tanh()
            else:
                reset, update, _ = (fed + recurred).sigmoid().chunk(3, dim=1)
                new = (fed.chunk(3, dim=1)[2] + reset * recurred.chunk(3, dim=1)[2]).tanh()
                hidden = (1 - update) * new + update * hidden
            expected.append(hidden)
        finite = bool(output.isfinite().all())
        return relative_error(output[:CHECKED_STEPS], torch.stack(expected)) if finite else math.nan
