"""The interface of a model that produces its output one step at a time."""

import torch
from torch import Tensor, nn

from exporters.network import Network, flops_of

Tensors = tuple[Tensor, ...]


class Decoder(Network):
    """`start`, then `step` a fixed number of times, then `finish`.

    `step(state, context)` returns what it emits and the next state. The state keeps its shapes, and the
    context does not change. In ONNX the step is the body of a Loop, and in PyTorch it is compiled once.
    """

    step: nn.Module
    steps: int

    def start(self, *inputs: Tensor) -> tuple[Tensors, Tensors]:
        """Return the first state and the context."""
        raise NotImplementedError

    def finish(self, emitted: Tensor, context: Tensors) -> Tensors:
        """Turn what the steps emitted, [B, steps, ...], into the outputs."""
        raise NotImplementedError

    def forward(self, *inputs: Tensor) -> Tensors:
        state, context = self.start(*inputs)
        emitted = []
        for _ in range(self.steps):
            item, state = self.step(state, context)
            emitted.append(item)
        return self.finish(torch.stack(emitted, dim=1), context)

    def compile_units(self) -> list[nn.Module]:
        return [self.step]

    def count_flops(self) -> int:
        inputs = self.blank_inputs(1)
        state, context = self.start(*inputs)
        emitted = torch.stack([self.step(state, context)[0]] * self.steps, dim=1)
        once = flops_of(lambda: (self.start(*inputs), self.finish(emitted, context)))
        return once + self.steps * flops_of(lambda: self.step(state, context))


def regret(logits: Tensor, tokens: Tensor) -> float:
    """How far the worst of the greedy `tokens` falls short, by the source's `logits` after the same prefix.

    It is 0 for the source's own choice and 1 for an average token. Comparing tokens would not do: once
    rounding flips a near tie, all that follow differ.
    """
    if tokens.min() < 0 or tokens.max() >= logits.shape[-1]:
        return float("inf")
    best = logits.amax(-1)
    chosen = logits.gather(-1, tokens.long()[..., None])[..., 0]
    return float(((best - chosen) / (best - logits.mean(-1))).max())
