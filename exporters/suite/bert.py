"""BERT Base and Large (Devlin et al., 2018) with the SQuAD span head and no pooler."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from exporters.errors import ExportError
from exporters.network import Network, Workload
from exporters.tensors import TensorSpec

MLPERF_SEQUENCE_LENGTH = 384
FIRST_TOKEN, SEPARATOR_TOKEN = 101, 102
COMMON_TOKENS = (1010, 1012, 1037, 1996, 1997, 1998)  # , . a the of and


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    checkpoint: str | None
    vocabulary: int = 30522
    positions: int = 512
    sequence_length: int = MLPERF_SEQUENCE_LENGTH
    unquantised_after: tuple[str, ...] = ()  # in INT8, layers that read these ONNX operators stay floating


VARIANTS = {
    # Quantising what follows GELU would more than double this checkpoint's INT8 error.
    "bert_base": Config(12, 768, 12, "google-bert/bert-base-uncased", unquantised_after=("Gelu",)),
    "bert_large": Config(24, 1024, 16, "google-bert/bert-large-uncased-whole-word-masking-finetuned-squad"),
}


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, eps=1e-12)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.output_norm = nn.LayerNorm(width, eps=1e-12)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        # Each [B, heads, S, 64]
        q, k, v = (t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, dim=2))
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=padding).transpose(1, 2).flatten(2)
        x = self.attention_norm(x + self.attention_out(attended))
        return self.output_norm(x + self.down(F.gelu(self.up(x), approximate="tanh")))


class Bert(Network):
    options = ("sequence_length",)
    precisions = ("fp32", "fp16", "int8", "fp8")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.sequence_length > config.positions:
            raise ExportError(
                f"--sequence-length is {config.sequence_length}, but BERT has {config.positions} positions."
            )
        shape = (config.sequence_length,)
        self.inputs = (
            TensorSpec("input_ids", "int32", shape, low=0, high=config.vocabulary - 1),
            # 0 marks padding. The load is full-length sequences.
            TensorSpec("input_mask", "int32", shape, low=1, high=1),
            TensorSpec("segment_ids", "int32", shape, low=0, high=1),
        )
        self.outputs = (
            TensorSpec("start_logits", "float32", shape),
            TensorSpec("end_logits", "float32", shape),
        )
        large = VARIANTS["bert_large"]
        is_mlperf = (config.layers, config.width, *shape) == (
            large.layers,
            large.width,
            MLPERF_SEQUENCE_LENGTH,
        )
        self.workload = Workload("sequences", 1, (1, 8, 32, 64), 130, "mlperf" if is_mlperf else "fleetmark")

        self.words = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.positions, config.width)
        self.segments = nn.Embedding(2, config.width)
        self.embedding_norm = nn.LayerNorm(config.width, eps=1e-12)
        self.layers = nn.ModuleList(Layer(config.width, config.heads) for _ in range(config.layers))
        self.span = nn.Linear(config.width, 2)

    def forward(self, input_ids: Tensor, input_mask: Tensor, segment_ids: Tensor) -> tuple[Tensor, Tensor]:
        positions = self.positions.weight[: self.config.sequence_length]
        x = self.embedding_norm(self.words(input_ids) + self.segments(segment_ids) + positions)
        padding = (input_mask[:, None, None, :].to(x.dtype) - 1) * 10_000
        for layer in self.layers:
            x = layer(x, padding)
        logits = self.span(x).float()  # [B, S, 2]
        return logits[..., 0].contiguous(), logits[..., 1].contiguous()

    def compile_units(self) -> list[nn.Module]:
        return list(self.layers)

    def initialise(self) -> None:
        super().initialise()
        # At full strength, random layers blur every token into the same vector.
        for layer in self.modules():
            if isinstance(layer, Layer):
                layer.attention_out.weight.mul_(0.25)
                layer.down.weight.mul_(0.25)

    def example_inputs(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Random words, laid out as a question and a passage. The markers raise the largest activations."""
        ids, mask, segments = super().example_inputs(count, rng)
        length = self.config.sequence_length
        ids = np.where(rng.random(ids.shape) < 0.3, rng.choice(COMMON_TOKENS, ids.shape), ids)
        mask[1::2, 1 + length * 3 // 4 :] = 0
        ids[:, length // 8] = ids[np.arange(count), mask.sum(1) - 1] = SEPARATOR_TOKEN
        ids[:, 0] = FIRST_TOKEN
        segments[:] = np.arange(length) > length // 8
        return [(ids * mask % self.config.vocabulary).astype(np.int32), mask, segments * mask]

    def from_checkpoint(self, checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
        found = {
            key.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
            for key, tensor in checkpoint.items()
        }
        # A checkpoint that was not tuned on SQuAD has no span head.
        found.setdefault("qa_outputs.weight", 0.02 * torch.randn(2, self.config.width))
        found.setdefault("qa_outputs.bias", torch.zeros(2))
        sources = {
            "words": ["embeddings.word_embeddings"],
            "positions": ["embeddings.position_embeddings"],
            "segments": ["embeddings.token_type_embeddings"],
            "embedding_norm": ["embeddings.LayerNorm"],
            "span": ["qa_outputs"],
        }
        for index in range(self.config.layers):
            for ours, theirs in LAYER_SOURCES.items():
                sources[f"layers.{index}.{ours}"] = [f"encoder.layer.{index}.{name}" for name in theirs]
        state = {}
        for key in self.state_dict():
            module, kind = key.rsplit(".", 1)
            state[key] = torch.cat([found[f"{name}.{kind}"] for name in sources[module]])
        return state


LAYER_SOURCES = {
    "qkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "attention_out": ["attention.output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
    "output_norm": ["output.LayerNorm"],
}

NETWORK = Bert
