"""Rewrites and faults that were written after the margins were fixed. No margin may be tuned on them."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parity
from benchmarks.catalog import functions
from benchmarks.catalog.deep import changed, with_weight

ROWS = parity.normal("batch seq hidden")
HALF: dict[str, Any] = {"dtype": torch.bfloat16}


def attend_in_base_two(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, temperature: float = 1.0) -> Tensor:
    """As FlashAttention does: exp2 in float32, and the division after the second product."""
    scores = q.float() @ k.float().mT * (temperature * math.log2(math.e) / math.sqrt(q.shape[-1]))
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    weights = (scores - scores.amax(-1, True).detach()).exp2()
    return ((weights.to(v.dtype) @ v).float() / weights.sum(-1, True)).to(v.dtype)


def base_two(block: Any, temperature: float = 1.0) -> None:
    block.attention.attend = partial(attend_in_base_two, temperature=temperature)


def fold_the_gain(block: Any) -> None:
    """The second norm's gain moves into the two matrices that follow it."""
    norm = block.norm2
    norm.forward = lambda x: F.rms_norm(x.float(), x.shape[-1:], eps=1e-6).to(x.dtype)
    for layer in (block.mlp.gate, block.mlp.up):
        with_weight(layer, lambda weight: weight * norm.weight)


def swap_the_heads(block: Any) -> None:
    attention = block.attention

    def swap(_: nn.Module, __: object, output: Tensor) -> Tensor:
        return output.roll(output.shape[-1] // 2, -1)

    for layer in (attention.q, attention.k, attention.v):
        layer.register_forward_hook(swap)
    with_weight(attention.out, lambda weight: weight.roll(weight.shape[1] // 2, 1))


def spell_out_silu(block: Any) -> None:
    block.mlp.act.forward = lambda x: x * x.sigmoid()


def flatten_the_tokens(block: Any) -> None:
    forward = block.mlp.forward
    block.mlp.forward = lambda x: forward(x.flatten(0, 1)).view_as(x)


def trade_query_for_key(block: Any) -> None:
    block.attention.q.register_forward_hook(lambda _, __, output: output * 2)
    block.attention.k.register_forward_hook(lambda _, __, output: output / 2)


def centre_the_norm(block: Any) -> None:
    block.norm1.register_forward_pre_hook(lambda _, args: args[0] - args[0].mean(-1, True))


def detach_the_scale(block: Any) -> None:
    def norm(x: Tensor) -> Any:
        return (x.float() * (x.float().square().mean(-1, True) + 1e-6).rsqrt().detach()).to(
            x.dtype
        ) * block.norm2.weight

    block.norm2.forward = norm


def lose_a_channel(block: Any) -> None:
    block.mlp.down.register_forward_pre_hook(lambda _, args: F.pad(args[0][..., :-1], (0, 1)))


def add_a_bias_twice(block: Any) -> None:
    block.attention.v.register_forward_hook(lambda layer, _, output: output + layer.bias)


def through_float8(block: Any) -> None:
    def rounded(_: nn.Module, __: object, output: Tensor) -> Tensor:
        return output + (output.to(torch.float8_e5m2).to(output.dtype) - output).detach()

    block.mlp.up.register_forward_hook(rounded)


def quick_gelu(block: Any) -> None:
    block.mlp.act.forward = lambda x: x * (1.702 * x).sigmoid()


def running_sum_by_product(x: Tensor) -> Tensor:
    return torch.ones(x.shape[1], x.shape[1], dtype=x.dtype).tril() @ x


REWRITES = [
    changed("held out: attention in base two", base_two),
    changed("held out: a gain folded into the next matrices", fold_the_gain),
    changed("held out: swapped heads", swap_the_heads),
    changed("held out: SiLU spelled out", spell_out_silu),
    changed("held out: flattened tokens", flatten_the_tokens),
    changed("held out: a factor traded between query and key", trade_query_for_key),
    functions("held out: a running sum as a product", lambda x: x.cumsum(1), running_sum_by_product, inputs=ROWS),
    functions("held out: softplus by logaddexp", F.softplus, lambda x: x.logaddexp(x.new_zeros(())), inputs=ROWS),
]
FAULTS = [
    changed("held out: a temperature 15% off", base_two, fault=partial(base_two, temperature=1.15), **HALF),
    changed("held out: a norm that centres", fault=centre_the_norm, **HALF),
    changed("held out: a norm's scale detached", fault=detach_the_scale, **HALF),
    changed("held out: one channel lost", fault=lose_a_channel, **HALF),
    changed("held out: a bias added twice", fault=add_a_bias_twice, kinds=("offset",), **HALF),
    changed("held out: one activation in float8", fault=through_float8, **HALF),
    changed("held out: quick GELU for SiLU", fault=quick_gelu, **HALF),
    functions(
        "held out: softplus that overflows", F.softplus, lambda x: x.exp().log1p(), inputs=ROWS, kinds=("nonfinite",)
    ),
]
