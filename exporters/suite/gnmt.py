"""GNMT v2 (after Wu et al., 2016), translating greedily for a fixed number of steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from exporters.decoder import Decoder, Tensors, regret
from exporters.network import Workload
from exporters.suite.recurrent import (
    LSTM,
    BidirectionalLSTM,
    LSTMCell,
    length_input,
    padding_scores,
    shorten_some,
)
from exporters.tensors import TensorSpec

START_TOKEN = 2
LAYERS = 4


@dataclass(frozen=True)
class Config:
    width: int = 1024
    vocabulary: int = 31_800
    sequence_length: int = 50
    decode_steps: int = 50


VARIANTS = {"gnmt": Config()}


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = BidirectionalLSTM(width, width)
        self.second = LSTM(2 * width, width)
        self.rest = nn.ModuleList(LSTM(width, width) for _ in range(LAYERS - 2))

    def forward(self, x: Tensor, length: Tensor) -> Tensor:
        x = self.second(self.first(x, length))
        for layer in self.rest:
            x = x + layer(x)
        return x


class Attention(nn.Module):
    """Normalised additive attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.bias = nn.Parameter(torch.empty(width))
        self.direction = nn.Parameter(torch.empty(width))
        self.gain = nn.Parameter(torch.empty(1))

    def forward(self, query: Tensor, keys: Tensor, encoded: Tensor, padding: Tensor) -> Tensor:
        direction = self.gain * self.direction * self.direction.square().sum().rsqrt()
        scores = (torch.tanh(keys + (self.query(query) + self.bias)[:, None]) @ direction[:, None])[..., 0]
        return ((scores + padding).softmax(1)[:, None] @ encoded)[:, 0]


class Step(nn.Module):
    """The state is the last token, then the hidden and cell vectors of each layer."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.embedding = nn.Embedding(config.vocabulary, width)
        self.cells = nn.ModuleList(LSTMCell(2 * width if layer else width, width) for layer in range(LAYERS))
        self.attention = Attention(width)
        self.classifier = nn.Linear(width, config.vocabulary)

    def predict(self, token: Tensor, memory: Sequence[Tensor], context: Tensors) -> tuple[Tensor, Tensors]:
        x, cell = self.cells[0](self.embedding(token), *memory[:2])
        attended = self.attention(x, *context)
        updated = [x, cell]
        for layer in range(1, LAYERS):
            hidden, cell = self.cells[layer](torch.cat([x, attended], 1), *memory[2 * layer : 2 * layer + 2])
            updated += [hidden, cell]
            x = hidden if layer == 1 else hidden + x
        return self.classifier(x), tuple(updated)

    def forward(self, state: Tensors, context: Tensors) -> tuple[Tensor, Tensors]:
        logits, memory = self.predict(state[0], state[1:], context)
        token = logits.argmax(1)
        return token.int(), (token, *memory)


class GNMT(Decoder):
    options = ("sequence_length", "decode_steps")
    step: Step

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.inputs = (
            TensorSpec("source_ids", "int32", (config.sequence_length,), low=0, high=config.vocabulary - 1),
            length_input(config.sequence_length),
        )
        self.outputs = (TensorSpec("output_ids", "int32", (config.decode_steps,)),)
        self.workload = Workload("tokens", config.decode_steps, (1, 8, 32, 128), 250, "mlperf", percentile=97)
        self.encoder = Encoder(config.width)
        self.step = Step(config)
        self.steps = config.decode_steps

    def start(self, *inputs: Tensor) -> tuple[Tensors, Tensors]:
        source_ids, length = inputs
        encoded = self.encoder(self.step.embedding(source_ids), length)  # [B, S, 1024]
        batch = encoded.shape[0]
        token = torch.full((batch,), START_TOKEN, device=encoded.device)
        memory = [encoded.new_zeros(batch, self.config.width) for _ in range(2 * LAYERS)]
        # As one matrix: in three dimensions, the FP16 graph crashes the CPU optimiser of ONNX Runtime 1.32.
        keys = self.step.attention.key(encoded.flatten(0, 1)).view(encoded.shape)
        return (token, *memory), (keys, encoded, padding_scores(encoded, length))

    def finish(self, emitted: Tensor, context: Tensors) -> Tensors:
        return (emitted,)

    def initialise(self) -> None:
        # The published +-0.1 at width 1024, and the same strength at any other.
        bound = 3.2 / self.config.width**0.5
        for parameter in self.parameters():
            parameter.uniform_(-bound, bound)
        # Larger than at the start of training, so that the tokens and the attention sway the output.
        self.step.embedding.weight.normal_()
        self.step.attention.gain.fill_(4)

    def example_inputs(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        source_ids, length = super().example_inputs(count, rng)
        return [source_ids, shorten_some(length)]

    def disagreement(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> float:
        state, context = self.start(*inputs)
        token, memory, logits = state[0], state[1:], []
        for chosen in outputs[0].clamp(0, self.config.vocabulary - 1).unbind(1):
            predicted, memory = self.step.predict(token, memory, context)
            logits.append(predicted)
            token = chosen
        return regret(torch.stack(logits, dim=1), outputs[0])


NETWORK = GNMT
