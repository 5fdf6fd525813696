"""Attention with a padding mask, as one GPU kernel written in OpenAI's Triton language.

It is FlashAttention-2 (Dao, 2023). The library kernels take a mask only as a full matrix of scores, which
they then read for every head; this one reads one value for each key.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

HEAD_WIDTH = 64
QUERY_TILE, KEY_TILE, WARPS, STAGES = 128, 64, 4, 3


@torch.library.custom_op("fleetmark::padded_attention", mutates_args=())
def padded_attention(qkv: Tensor, padding: Tensor, heads: int) -> Tensor:
    """`qkv` is [B, S, 3 * width]. `padding`, [B, 1, 1, S], is added to each key's scores. Gives [B, S, width]."""
    batch, length, _ = qkv.shape
    out = _empty_output(qkv, padding, heads)
    _attend[(batch * heads * triton.cdiv(length, QUERY_TILE),)](
        *(qkv.contiguous(), padding.contiguous(), out, math.log2(math.e)),
        *(length, heads, HEAD_WIDTH, QUERY_TILE, KEY_TILE),
        num_warps=WARPS,
        num_stages=STAGES,
    )
    return out


def _empty_output(qkv: Tensor, padding: Tensor, heads: int) -> Tensor:
    return qkv.new_empty(qkv.shape[0], qkv.shape[1], heads * HEAD_WIDTH)


padded_attention.register_fake(_empty_output)


@triton.jit
def _attend(
    qkv: tl.tensor,
    padding: tl.tensor,
    out: tl.tensor,
    log2_e: tl.constexpr,
    length: tl.constexpr,
    heads: tl.constexpr,
    head_width: tl.constexpr,
    query_tile: tl.constexpr,
    key_tile: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (length + query_tile - 1) // query_tile
    width: tl.constexpr = heads * head_width
    program = tl.program_id(0)
    first_token = (program // (tiles * heads)).to(tl.int64) * length
    columns = (program // tiles % heads * head_width + tl.arange(0, head_width))[None, :]
    qkv += first_token * 3 * width
    padding += first_token
    # Rows past the end wrap round. They compute a real row again, and store the same result.
    queries = ((program % tiles * query_tile + tl.arange(0, query_tile)) % length)[:, None]
    q = tl.load(qkv + queries * 3 * width + columns)

    best = tl.full((query_tile,), -float("inf"), tl.float32)
    total = tl.zeros((query_tile,), tl.float32)
    weighted = tl.zeros((query_tile, head_width), tl.float32)
    for start in range(0, length, key_tile):
        keys = start + tl.arange(0, key_tile)
        if length % key_tile == 0:
            bias = tl.load(padding + keys).to(tl.float32)
        else:
            bias = tl.load(padding + keys, keys < length, -float("inf")).to(tl.float32)
            keys %= length
        k = tl.load(qkv + keys[:, None] * 3 * width + width + columns)
        v = tl.load(qkv + keys[:, None] * 3 * width + 2 * width + columns)
        # In base 2, for which the GPU has an instruction.
        scores = tl.dot(q, tl.trans(k)) * (log2_e * head_width**-0.5) + (bias * log2_e)[None, :]
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None])
        best = new_best
    result = weighted * (1 / total)[:, None]
    tl.store(out + first_token * width + queries * width + columns, result.to(q.dtype))
