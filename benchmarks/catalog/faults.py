"""Candidates with a planted fault that one process can show. Passing one is a miss."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parity
from benchmarks.catalog import Entry, X, functions
from benchmarks.catalog.model import Decoder, Experts, Recipe, attention, decoders, fused_attention, rotate
from benchmarks.catalog.rewrites import LOGITS, QKV, VOCAB, decoder, layer_norm, split_linear, tf32_linear

BF16 = torch.bfloat16


def backward_as(value: Tensor, stand_in: Tensor) -> Tensor:
    """`value`, with the gradient of `stand_in`."""
    return value.detach() + (stand_in - stand_in.detach())


def after(name: str, change: Callable[[Tensor], Tensor], **more: Any) -> Entry:
    """A decoder whose output goes through `change`."""
    return Entry(name, decoder, lambda reference: lambda x: change(reference(x)), **more)


def linear(name: str, faulty: Callable[..., Tensor], **more: Any) -> Entry:
    return Entry(
        name,
        lambda hidden: nn.Linear(hidden, hidden),
        lambda reference: lambda x: faulty(x, reference.weight, reference.bias),
        **more,
    )


def skips_a_span(reference: Any) -> Callable[[Tensor], Tensor]:
    first, second = reference.blocks

    def run(x: Tensor) -> Any:
        middle = first(x, None)
        return second(middle.detach(), None) + (middle - middle.detach())

    return run


class SecondChoicesCountTwice(Experts):
    def balance(self, chosen: Tensor, probabilities: Tensor) -> Tensor:
        return super().balance(chosen, probabilities) * chosen.shape[1]


class IdleExpertsGetNoGradient(Experts):
    def mix(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        mixed = torch.zeros_like(tokens)
        for number in chosen.unique().tolist():
            rows, slots = torch.where(chosen == number)
            mixed = mixed.index_add(0, rows, self.experts[number](tokens[rows]) * weights[rows, slots, None])
        return mixed


class ScaledExperts(Experts):
    def mix(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return 1.1 * super().mix(tokens, weights, chosen)


def one_pass_variance(x: Tensor) -> Tensor:
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x.square().mean(-1, keepdim=True) - mean.square()).clamp_min(0) + 1e-5)


def two_pass_variance(x: Tensor) -> Tensor:
    return F.layer_norm(x.float(), x.shape[-1:]).to(x.dtype)


def narrow_running_sum(x: Tensor) -> Tensor:
    return sum(x.unbind(-1)[1:], x[..., 0].clone())


def narrow_angles(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = positions.to(x.dtype)[:, None] * frequencies.to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


def wide_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return ((q.float() @ k.float().mT).softmax(-1) @ v.float()).to(q.dtype)


def unstable_softmax(x: Tensor) -> Tensor:
    return (30 * x).exp() / (30 * x).exp().sum(-1, keepdim=True)


def under_autocast(reference: nn.Module) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Any:
        with torch.autocast("cpu", BF16):
            return reference(x).to(x.dtype)

    return run


def without_last_tile(y: Tensor) -> Tensor:
    return y * (torch.arange(y.shape[-1]) < y.shape[-1] - 3)


def frozen_gain(reference: Any) -> Any:
    reference.blocks[0].norm2.weight.requires_grad_(False)
    return reference


EXPERTS = {"experts": (3, 16)}
OFFSET = parity.normal("batch seq hidden", mean=8.0, std=1.0)

REPORTED = [
    decoders(
        "soft-cap left out",
        {"attend": fused_attention},
        {"attend": partial(attention, cap=30.0)},
        source="huggingface/transformers#32865",
    ),
    decoders(
        "causal mask lost without padding",
        {
            "attend": lambda q, k, v, allowed: fused_attention(
                q, k, v, allowed if not allowed[..., -1, :].all() else allowed | True
            )
        },
        inputs=(X, parity.padding_mask("batch seq")),
        kinds=("confined",),
        nameable=False,
        source="huggingface/transformers#48769",
    ),
    Entry(
        "rotary table rounded by .to()",
        lambda hidden: Decoder(hidden, Recipe(stride=256)),
        lambda hidden, dtype: Decoder(hidden, Recipe(stride=256)).to(dtype),
        dtype=BF16,
        kinds=("precision_only",),
        source="NVIDIA-NeMo/Automodel#2549",
    ),
    decoders("erf GELU for tanh GELU", {"activation": F.gelu}, source="huggingface/transformers#29402"),
    decoders("built-in norm epsilon", {"eps": 1e-5}, source="NVIDIA-NeMo/Megatron-Bridge#5712"),
    decoders("default rotary base", {"base": 1e4}, {"base": 1e6}, source="sgl-project/SpecForge@1712b656"),
    Entry(
        "balance loss doubled",
        Experts,
        SecondChoicesCountTwice,
        dims=EXPERTS,
        kinds=("scaled",),
        source="laekov/fastmoe@5f8e399",
    ),
    Entry(
        "idle experts get no gradient",
        Experts,
        IdleExpertsGetNoGradient,
        dims=EXPERTS,
        kinds=("gradient_missing",),
        source="NVIDIA-NeMo/Automodel#2995",
    ),
    after(
        "codec loses the mean",
        lambda y: y - y.mean().detach(),
        kinds=("offset",),
        source="learning-at-home/hivemind@1f54faf8",
    ),
    after(
        "codec drops requires_grad", Tensor.detach, kinds=("gradient_missing",), source="learning-at-home/hivemind#591"
    ),
    after("codec returns float32", Tensor.float, dtype=BF16, source="learning-at-home/hivemind#591"),
    Entry(
        "a span's backward skipped",
        lambda hidden: Decoder(hidden, Recipe(layers=2)),
        skips_a_span,
        source="bigscience-workshop/petals@a59facc",
    ),
]

PLANTED = [
    decoders("no rotary embedding", {"rotate": lambda x, *_: x}),
    decoders(
        "positions stretched by 5%",
        {"rotate": lambda x, positions, frequencies: rotate(x, positions * 1.05, frequencies)},
    ),
    decoders(
        "scores not scaled", {"attend": lambda q, k, v, allowed: attention(q * math.sqrt(q.shape[-1]), k, v, allowed)}
    ),
    decoders(
        "mask sees one token ahead",
        {"attend": lambda q, k, v, allowed: attention(q, k, v, torch.ones_like(allowed).tril(1))},
        kinds=("confined",),
        nameable=False,
    ),
    decoders("layer norm for RMS norm", {"norm": layer_norm}),
    decoders("SiLU for GELU", {"activation": F.silu}),
    decoders("residual branch 10% too large", {"residual": partial(torch.add, alpha=1.1)}),
    decoders(
        "activation's gradient is ReLU's",
        {"activation": lambda x: backward_as(F.gelu(x, approximate="tanh"), x.relu())},
    ),
    after("output 5% too large", lambda y: 1.05 * y, kinds=("scaled",)),
    after("gradient doubled", lambda y: backward_as(y, 2 * y), kinds=("scaled",)),
    after("constant added", lambda y: y + 0.25, kinds=("offset",)),
    after("features rolled", lambda y: y.roll(1, -1), kinds=("permuted",)),
    after("tokens and features swapped", lambda y: y.mT.reshape(y.shape), kinds=("permuted",)),
    after("last tile not written", without_last_tile, kinds=("confined",)),
    after("last token repeats the first", lambda y: torch.cat([y[:, :-1], y[:, :1]], 1), kinds=("confined",)),
    after("dropout left on", lambda y: F.dropout(y, 0.1), kinds=("nondeterministic",)),
    Entry(
        "experts 10% too large",
        Experts,
        lambda hidden, experts: ScaledExperts(hidden, experts, split_linear),
        dims={"experts": [16, 64]},
        kinds=("scaled",),
    ),
    Entry("frozen norm gain", decoder, frozen_gain, kinds=("gradient_missing",)),
    linear(
        "bias left out", lambda x, weight, bias: F.linear(x, weight, backward_as(0 * bias, bias)), kinds=("offset",)
    ),
    linear("weight transposed", lambda x, weight, bias: F.linear(x, weight.T, bias)),
    linear(
        "weight gradient transposed",
        lambda x, weight, bias: F.linear(x, backward_as(weight, weight.T), bias),
        kinds=("permuted",),
    ),
    functions(
        "softmax without the maximum",
        lambda x: (30 * x).softmax(-1),
        unstable_softmax,
        kinds=("nonfinite", "precision_only"),
    ),
    functions("biased variance", lambda x: x.var(-1), lambda x: x.var(-1, correction=0), kinds=("scaled",)),
    functions(
        "label smoothing left out",
        lambda x, y: F.cross_entropy(x.mT, y, label_smoothing=0.1),
        lambda x, y: F.cross_entropy(x.mT, y),
        inputs=LOGITS,
        dims=VOCAB,
    ),
    decoders("undeclared TF32 (emulated)", {"linear": tf32_linear}, kinds=("lower_precision",)),
    Entry("undeclared autocast", decoder, under_autocast, kinds=("lower_precision",)),
    # These lower a precision that the reference keeps high.
    decoders(
        "rotary angles in half precision",
        {"rotate": narrow_angles},
        {"stride": 16},
        dtype=BF16,
        kinds=("precision_only",),
    ),
    functions(
        "one-pass variance in half precision",
        two_pass_variance,
        one_pass_variance,
        inputs=OFFSET,
        dtype=BF16,
        kinds=("precision_only",),
    ),
    functions(
        "running sum in half precision",
        lambda x: x.sum(-1),
        narrow_running_sum,
        inputs=parity.uniform("batch terms"),
        dims={"terms": (1, 1500)},
        dtype=BF16,
        kinds=("precision_only",),
    ),
    functions(
        "attention scores in half precision",
        wide_attention,
        lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
        inputs=QKV,
        dtype=BF16,
        kinds=("precision_only",),
    ),
]

FAULTS = REPORTED + PLANTED
