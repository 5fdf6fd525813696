"""Tacotron2 (Shen et al., 2017): text to a mel spectrogram, one frame a step, for a fixed number of steps."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from exporters.decoder import Decoder, Tensors
from exporters.network import Workload
from exporters.suite.recurrent import BidirectionalLSTM, LSTMCell, length_input, padding_scores, shorten_some
from exporters.tensors import TensorSpec

SYMBOLS = 148
MEL_BANDS = 80


@dataclass(frozen=True)
class Config:
    width: int = 512
    decoder_width: int = 1024
    prenet_width: int = 256
    attention_width: int = 128
    location_filters: int = 32
    # NVIDIA's benchmark sentence: 128 characters, which make about 7 s of speech.
    sequence_length: int = 128
    decode_steps: int = 620


VARIANTS = {"tacotron2": Config()}


def convolution(channels_in: int, channels_out: int, *activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv1d(channels_in, channels_out, 5, padding=2), nn.BatchNorm1d(channels_out), *activation
    )


class Attention(nn.Module):
    """Location-sensitive attention."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.query = nn.Linear(config.decoder_width, config.attention_width, bias=False)
        self.key = nn.Linear(config.width, config.attention_width, bias=False)
        self.location_filters = nn.Conv1d(2, config.location_filters, 31, padding=15, bias=False)
        self.location = nn.Linear(config.location_filters, config.attention_width, bias=False)
        self.energy = nn.Linear(config.attention_width, 1, bias=False)

    def forward(self, query: Tensor, history: Tensor, keys: Tensor, padding: Tensor) -> Tensor:
        """Return weights [B, S]. `history` is the last and the summed weights, [B, 2, S]."""
        location = self.location(self.location_filters(history).transpose(1, 2))
        energies = self.energy(torch.tanh(self.query(query)[:, None] + location + keys))[..., 0]
        return (energies + padding).softmax(1)


class Step(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.prenet = nn.ModuleList(
            nn.Linear(features, config.prenet_width, bias=False)
            for features in (MEL_BANDS, config.prenet_width)
        )
        self.attention_cell = LSTMCell(config.prenet_width + config.width, config.decoder_width)
        self.attention = Attention(config)
        self.decoder_cell = LSTMCell(config.decoder_width + config.width, config.decoder_width)
        self.frame_and_gate = nn.Linear(config.decoder_width + config.width, MEL_BANDS + 1)
        # The prenet's dropout stays on at inference. Its masks are drawn once, so that runs agree.
        self.dropout = nn.Buffer(torch.empty(config.decode_steps, 2, config.prenet_width))

    def forward(self, state: Tensors, context: Tensors) -> tuple[Tensor, Tensors]:
        index, last, attended, history, query, query_cell, hidden, cell = state
        encoded, keys, padding = context
        x, masks = last[:, :MEL_BANDS], self.dropout.index_select(0, index)
        for layer, linear in enumerate(self.prenet):
            x = F.relu(linear(x)) * masks[:, layer]
        query, query_cell = self.attention_cell(torch.cat([x, attended], 1), query, query_cell)
        weights = self.attention(query, history, keys, padding)
        history = torch.stack([weights, history[:, 1] + weights], dim=1)
        attended = (weights[:, None] @ encoded).flatten(1)
        hidden, cell = self.decoder_cell(torch.cat([query, attended], 1), hidden, cell)
        emitted = self.frame_and_gate(torch.cat([hidden, attended], 1))  # [B, 81]
        return emitted, (index + 1, emitted, attended, history, query, query_cell, hidden, cell)


class Tacotron2(Decoder):
    options = ("sequence_length", "decode_steps")
    step: Step

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.inputs = (
            TensorSpec("symbols", "int32", (config.sequence_length,), low=0, high=SYMBOLS - 1),
            length_input(config.sequence_length),
        )
        self.outputs = (
            TensorSpec("mel", "float32", (MEL_BANDS, config.decode_steps)),
            # The speech ends at the first frame where this passes 0.5.
            TensorSpec("stop_probability", "float32", (config.decode_steps,)),
        )
        self.workload = Workload("mel frames", config.decode_steps, (1, 4, 16, 64), latency_ms=1000)
        width = config.width
        self.embedding = nn.Embedding(SYMBOLS, width)
        self.convolutions = nn.Sequential(*(convolution(width, width, nn.ReLU()) for _ in range(3)))
        self.lstm = BidirectionalLSTM(width, width // 2)
        self.step = Step(config)
        self.steps = config.decode_steps
        self.postnet = nn.Sequential(
            *(convolution(channels, width, nn.Tanh()) for channels in (MEL_BANDS, width, width, width)),
            convolution(width, MEL_BANDS),
        )

    def start(self, *inputs: Tensor) -> tuple[Tensors, Tensors]:
        symbols, length = inputs
        config = self.config
        x = self.convolutions(self.embedding(symbols).transpose(1, 2)).transpose(1, 2)
        encoded = self.lstm(x, length)  # [B, S, 512]
        shapes = [
            (MEL_BANDS + 1,),
            (config.width,),
            (2, config.sequence_length),
            *[(config.decoder_width,)] * 4,
        ]
        index = torch.zeros(1, dtype=torch.int64, device=encoded.device)
        state = (index, *(encoded.new_zeros(encoded.shape[0], *shape) for shape in shapes))
        return state, (encoded, self.step.attention.key(encoded), padding_scores(encoded, length))

    def finish(self, emitted: Tensor, context: Tensors) -> Tensors:
        mel = emitted[..., :MEL_BANDS].transpose(1, 2).contiguous()
        return (mel + self.postnet(mel)).float(), emitted[..., MEL_BANDS].float().sigmoid()

    def initialise(self) -> None:
        super().initialise()
        self.step.dropout.bernoulli_(0.5).mul_(2)
        # Stronger than the default, so that the text still shapes the frames after five layers.
        for module in self.convolutions.modules():
            if isinstance(module, nn.Conv1d):
                module.weight.mul_(2)

    def example_inputs(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        symbols, length = super().example_inputs(count, rng)
        return [symbols, shorten_some(length)]


NETWORK = Tacotron2
