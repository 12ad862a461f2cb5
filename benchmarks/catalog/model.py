"""A tiny decoder in the style of Llama, in which each step can be swapped for another way of doing it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.catalog import Entry

Step = Callable[..., Any]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def causal(length: int) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool).tril()


def attention(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor, cap: float | None = None) -> Tensor:
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if cap is not None:
        scores = cap * torch.tanh(scores / cap)
    scores = scores.masked_fill(~allowed, torch.finfo(scores.dtype).min)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def fused_attention(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, attn_mask=allowed)


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = positions.float()[:, None] * frequencies.float()
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


@dataclass(frozen=True)
class Recipe:
    norm: Step = rms_norm
    attend: Step = attention
    rotate: Step = rotate
    linear: Step = F.linear
    activation: Step = lambda x: F.gelu(x, approximate="tanh")
    residual: Step = torch.add
    eps: float = 1e-6
    base: float = 10_000.0
    stride: int = 1
    """The distance between the positions of neighbouring tokens."""
    layers: int = 1


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, recipe: Recipe) -> None:
        super().__init__(inputs, outputs)
        self.recipe = recipe

    def forward(self, input: Tensor) -> Any:
        return self.recipe.linear(input, self.weight, self.bias)


class Norm(nn.Module):
    def __init__(self, hidden: int, recipe: Recipe) -> None:
        super().__init__()
        self.weight, self.recipe = nn.Parameter(torch.ones(hidden)), recipe

    def forward(self, x: Tensor) -> Any:
        return self.recipe.norm(x, self.weight, self.recipe.eps)


class Attention(nn.Module):
    frequencies: Tensor

    def __init__(self, hidden: int, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.q, self.k, self.v, self.out = (Linear(hidden, hidden, recipe) for _ in range(4))
        self.register_buffer(
            "frequencies", recipe.base ** -torch.arange(0, 1, 4 / hidden)[: hidden // 4], persistent=False
        )

    def forward(self, x: Tensor, mask: Tensor | None) -> Any:
        q, k, v = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        positions = torch.arange(x.shape[1]) * self.recipe.stride
        q, k = (self.recipe.rotate(t, positions, self.frequencies) for t in (q, k))
        allowed = causal(x.shape[1]) if mask is None else causal(x.shape[1]) & mask.bool()[:, None, None]
        return self.out(self.recipe.attend(q, k, v, allowed).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, hidden: int, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.norm1, self.attention, self.norm2 = Norm(hidden, recipe), Attention(hidden, recipe), Norm(hidden, recipe)
        self.up, self.down = Linear(hidden, 4 * hidden, recipe), Linear(4 * hidden, hidden, recipe)

    def forward(self, x: Tensor, mask: Tensor | None) -> Any:
        x = self.recipe.residual(x, self.attention(self.norm1(x), mask))
        return self.recipe.residual(x, self.down(self.recipe.activation(self.up(self.norm2(x)))))


class Decoder(nn.Module):
    def __init__(self, hidden: int, recipe: Recipe) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(hidden, recipe) for _ in range(recipe.layers))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        for block in self.blocks:
            x = block(x, mask)
        return x


def decoders(name: str, change: dict[str, Any], both: dict[str, Any] | None = None, **more: Any) -> Entry:
    """An entry for two decoders that share the settings `both`, and differ by `change`."""
    recipe = Recipe(**both or {})
    changed = replace(recipe, **change)
    return Entry(name, lambda hidden: Decoder(hidden, recipe), lambda hidden: Decoder(hidden, changed), **more)


class Experts(nn.Module):
    """Top-2 routing over linear experts, as a loop over the experts. It returns a balance loss too."""

    def __init__(self, hidden: int, experts: int, linear: Step = F.linear) -> None:
        super().__init__()
        self.linear = linear
        self.router = nn.Linear(hidden, experts)
        self.experts = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(experts))

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        probabilities = self.linear(tokens, self.router.weight, self.router.bias).softmax(-1, dtype=torch.float32)
        weights, chosen = probabilities.topk(2, dim=-1)
        return (weights / weights.sum(-1, keepdim=True)).to(tokens.dtype), chosen, probabilities

    def mix(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            mixed = mixed.index_add(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return mixed

    def balance(self, chosen: Tensor, probabilities: Tensor) -> Tensor:
        counts = torch.bincount(chosen.flatten(), minlength=len(self.experts))
        return (counts / chosen.numel() * probabilities.mean(0)).sum() * len(self.experts)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens = x.flatten(0, -2)
        weights, chosen, probabilities = self.route(tokens)
        return self.mix(tokens, weights, chosen).view_as(x), self.balance(chosen, probabilities)
