"""What GNMT and Tacotron2 share: LSTMs, and sequences of different lengths in one batch."""

import numpy as np
import torch
from torch import Tensor, nn

from exporters.tensors import TensorSpec


class LSTMCell(nn.Module):
    """`nn.LSTMCell` in plain operations, which compilers fuse with their neighbours."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.input = nn.Linear(features, 4 * width)
        self.hidden = nn.Linear(width, 4 * width)

    def forward(self, x: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        keep, forget, new, out = (self.input(x) + self.hidden(hidden)).chunk(4, dim=1)
        cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
        return out.sigmoid() * cell.tanh(), cell


class LSTM(nn.LSTM):
    """One layer over [B, S, features], from a zero state."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__(features, width, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if not torch.compiler.is_exporting():
            return super().forward(x)[0]
        # The exporter would reach the same node, but only after a minute of tracing every time step.
        weights, hidden_weights, *biases = (
            torch.cat([gates[0], gates[3], gates[1], gates[2]])[None]  # ONNX's order of the gates
            for gates in (parameter.chunk(4) for parameter in self.parameters())
        )
        hidden = torch.onnx.ops.symbolic(
            "LSTM",
            (x.transpose(0, 1), weights, hidden_weights, torch.cat(biases, dim=1)),
            {"hidden_size": self.hidden_size},
            dtype=x.dtype,
            shape=(x.shape[1], 1, x.shape[0], self.hidden_size),
        )
        return hidden.squeeze(1).transpose(0, 1)


class BidirectionalLSTM(nn.Module):
    """Reads each sequence backwards from its own end, without packing, which does not export."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.forwards = LSTM(features, width)
        self.backwards = LSTM(features, width)

    def forward(self, x: Tensor, length: Tensor) -> Tensor:
        position = torch.arange(x.shape[1], device=x.device)
        mirrored = torch.where(position < length, length - 1 - position, position)[:, :, None]  # [B, S, 1]

        def reverse(sequence: Tensor) -> Tensor:
            return sequence.gather(1, mirrored.expand(-1, -1, sequence.shape[2]))

        return torch.cat([self.forwards(x), reverse(self.backwards(reverse(x)))], dim=2)


def length_input(sequence_length: int) -> TensorSpec:
    """Any length from 1 is valid. The load is full-length sequences."""
    return TensorSpec("length", "int32", (1,), low=sequence_length, high=sequence_length)


def shorten_some(length: np.ndarray) -> np.ndarray:
    """Pad every other sample, so that a check covers padding."""
    length[1::2] = 1 + (length[1::2] - 1) * 3 // 4
    return length


def padding_scores(sequences: Tensor, length: Tensor) -> Tensor:
    """[B, S] to add to attention scores, so that padding gets no weight."""
    position = torch.arange(sequences.shape[1], device=sequences.device)
    return (position >= length).to(sequences.dtype) * -10_000
