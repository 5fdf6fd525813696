"""GPT-2 (Radford et al., 2019), generating greedily with a key/value cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from exporters.decoder import Decoder, Tensors, regret
from exporters.errors import ExportError
from exporters.network import Workload
from exporters.tensors import TensorSpec


@dataclass(frozen=True)
class Config:
    layers: int = 12
    width: int = 768
    heads: int = 12
    vocabulary: int = 50_257
    positions: int = 1024
    sequence_length: int = 128  # of the prompt
    decode_steps: int = 32  # tokens generated
    checkpoint: str | None = "openai-community/gpt2"


VARIANTS = {"gpt2": Config()}


class Block(nn.Module):
    """In two halves, because the prompt and the later steps attend differently."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def project(self, x: Tensor) -> list[Tensor]:
        """Queries, keys and values, each [B, heads, S, 64]."""
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=2)
        return [part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts]

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.feed_forward_norm(x)), approximate="tanh"))


class Transformer(nn.Module):
    """`forward` is one step. Its state is the last token, its position, then each block's keys and values."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.words = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.positions, config.width)
        self.blocks: Any = nn.ModuleList(Block(config.width, config.heads) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)

    def read(self, ids: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Run a whole text at once. Return its features and each block's keys and values."""
        x, cache = self.words(ids) + self.positions.weight[: ids.shape[1]], []
        for block in self.blocks:
            q, k, v = block.project(x)
            x = block(x, F.scaled_dot_product_attention(q, k, v, is_causal=True))
            cache += [k, v]
        return x, cache

    def logits(self, x: Tensor) -> Tensor:
        return F.linear(self.norm(x), self.words.weight)

    def forward(self, state: Tensors, context: Tensors) -> tuple[Tensor, Tensors]:
        token, position, *cache = state
        x = (self.words(token) + self.positions(position))[:, None]
        slots = torch.arange(cache[0].shape[2], device=x.device)
        unwritten = (slots > position).to(x.dtype)[None, None, None] * -10_000
        updated = []
        for block, keys, values in zip(self.blocks, cache[::2], cache[1::2], strict=True):
            q, k, v = block.project(x)
            keys, values = write(keys, k, slots, position), write(values, v, slots, position)
            x = block(x, F.scaled_dot_product_attention(q, keys, values, attn_mask=unwritten))
            updated += [keys, values]
        token = self.logits(x[:, 0]).argmax(1)
        return token.int(), (token, position + 1, *updated)


def write(cache: Tensor, entry: Tensor, slots: Tensor, position: Tensor) -> Tensor:
    if torch.compiler.is_exporting():  # ONNX cannot write in place
        return torch.where((slots == position)[:, None], entry, cache)
    return cache.index_copy_(2, position, entry)


class GPT2(Decoder):
    options = ("sequence_length", "decode_steps")
    precisions = ("fp32", "fp16", "fp8")
    step: Transformer

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.decode_steps < 2 or config.sequence_length + config.decode_steps > config.positions:
            raise ExportError(
                f"--sequence-length is {config.sequence_length} and --decode-steps is {config.decode_steps}, "
                f"but GPT-2 needs at least 2 steps, and has {config.positions} positions for both."
            )
        prompt = (config.sequence_length,)
        self.inputs = (TensorSpec("input_ids", "int32", prompt, low=0, high=config.vocabulary - 1),)
        self.outputs = (TensorSpec("output_ids", "int32", (config.decode_steps,)),)
        self.workload = Workload("tokens", config.decode_steps, (1, 8, 32, 128), latency_ms=500)
        self.step = Transformer(config)
        self.steps = config.decode_steps - 1  # reading the prompt gives the first token

    def start(self, *inputs: Tensor) -> tuple[Tensors, Tensors]:
        x, cache = self.step.read(inputs[0])
        token = self.step.logits(x[:, -1]).argmax(1)
        position = torch.full((1,), self.config.sequence_length, device=x.device)
        # The cache starts at its final length: a loop's state cannot grow in TensorRT or a CUDA graph.
        cache = [F.pad(entries, (0, 0, 0, self.steps)).contiguous() for entries in cache]
        return (token, position, *cache), (token.int()[:, None],)

    def finish(self, emitted: Tensor, context: Tensors) -> Tensors:
        return (torch.cat([context[0], emitted], dim=1),)

    def initialise(self) -> None:
        super().initialise()
        # Small, or the tied output layer would pick the last token again for ever.
        self.step.words.weight.mul_(0.05)
        self.step.positions.weight.mul_(0.05)

    def disagreement(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> float:
        generated = outputs[0][:, :-1].clamp(0, self.config.vocabulary - 1)
        x, _ = self.step.read(torch.cat([inputs[0], generated], dim=1))
        return regret(self.step.logits(x[:, -self.config.decode_steps :]), outputs[0])

    def from_checkpoint(self, checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
        state = {
            "step.words.weight": checkpoint["wte.weight"],
            "step.positions.weight": checkpoint["wpe.weight"],
        }
        sources = {"step.norm": "ln_f"}
        for index in range(self.config.layers):
            sources |= {
                f"step.blocks.{index}.{ours}": f"h.{index}.{theirs}" for ours, theirs in BLOCK_SOURCES.items()
            }
        for ours, theirs in sources.items():
            # The checkpoint stores its matrices as [in, out].
            state[f"{ours}.weight"] = checkpoint[f"{theirs}.weight"].t().contiguous()
            state[f"{ours}.bias"] = checkpoint[f"{theirs}.bias"]
        return state


BLOCK_SOURCES = {
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "feed_forward_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}

NETWORK = GPT2
