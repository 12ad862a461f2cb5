"""GPT-J's layers in PopXL: what one shard computes. This runs beside the Poplar SDK, on Python 3.8 without torch."""

# mypy: disable-error-code="import-not-found"
from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import popxl
import popxl.ops as ops
from popxl import Tensor


def rotate(x: Tensor, rotary_dim: int) -> Tensor:
    """Turn the adjacent pairs among the first `rotary_dim` features of (batch, heads, seq, head_size)."""
    batch, heads, seq, head_size = x.shape
    # Angles in float16 would be off by most of a turn at long range, so the tables are cast last.
    angles = np.outer(np.arange(seq), 10000.0 ** (-np.arange(0, rotary_dim, 2) / rotary_dim))[:, :, None]
    sin, cos = popxl.constant(np.sin(angles), x.dtype), popxl.constant(np.cos(angles), x.dtype)
    pairs = x[:, :, :, :rotary_dim].reshape((batch, heads, seq, rotary_dim // 2, 2))
    even, odd = pairs[:, :, :, :, 0:1], pairs[:, :, :, :, 1:2]
    turned = ops.concat([even * cos - odd * sin, odd * cos + even * sin], axis=4)
    turned = turned.reshape((batch, heads, seq, rotary_dim))
    return turned if rotary_dim == head_size else ops.concat([turned, x[:, :, :, rotary_dim:]], axis=3)


def attention(x: Tensor, weights: Mapping[str, Tensor], head_size: int, rotary_dim: int) -> Tensor:
    batch, seq, hidden = x.shape
    rows = x.reshape((batch * seq, hidden))
    q, k, v = (
        (rows @ weights[f"{name}_proj.weight"]).reshape((batch, seq, -1, head_size)).transpose((0, 2, 1, 3))
        for name in "qkv"
    )
    # transformers takes the scores and the softmax in float32.
    q, k = (ops.cast(rotate(t, rotary_dim), popxl.float32) for t in (q, k))
    causal = np.triu(np.full((seq, seq), -1e9), 1)
    scores = q @ k.transpose((0, 1, 3, 2)) * head_size**-0.5 + causal
    mixed = ops.cast(ops.softmax(scores, axis=-1), x.dtype) @ v
    return (mixed.transpose((0, 2, 1, 3)).reshape((batch * seq, -1)) @ weights["out_proj.weight"]).reshape(x.shape)


def mlp(x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    return ops.gelu(x @ weights["fc_in.weight"] + weights["fc_in.bias"]) @ weights["fc_out.weight"]


def mlp_bias(output: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """Added once, after the sum over the shards."""
    return output + weights["fc_out.bias"]
