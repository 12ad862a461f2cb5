"""A chain of spans with a wire between them, in one process, and the reported faults of swarms."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import parity
from benchmarks.catalog import Entry
from benchmarks.catalog.model import attention
from benchmarks.catalog.ranks import exchange

History = list[Tensor] | None


class Span(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden)

    def forward(self, x: Tensor) -> Tensor:
        causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        return x + attention(*self.qkv(self.norm(x)).chunk(3, -1), causal)  # type: ignore[call-arg]


class Chain(nn.Module):
    def __init__(self, hidden: int, send: Callable[[Tensor], Tensor] = torch.clone, fault: str = "") -> None:
        super().__init__()
        self.send, self.fault = send, fault
        self.spans = nn.ModuleList(Span(hidden) for _ in range(3)).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        for number, span in enumerate(self.spans):
            y = span(x)
            x = self.send(y.detach() + (x - x.detach()) if self.fault == "skipped" and number == 1 else y)
        return x

    def step(self, histories: History, x: Tensor) -> tuple[Tensor, History]:
        """Each span is given all that it has seen, as a replacement for a lost server must be."""
        seen = []
        for number, span in enumerate(self.spans):
            lost = histories is None or (self.fault == "history" and number == 2 and histories[0].shape[1] == 3)
            seen.append(x if lost or histories is None else torch.cat([histories[number], x], 1))
            x = span(seen[-1])[:, -x.shape[1] :]
        return x, seen


def eight_bits(values: Tensor, keep_mean: bool = True) -> Tensor:
    wide = values.float()
    mean = wide.mean()
    step = (wide - mean).abs().max().clamp(min=1e-30) / 127
    return (((wide - mean) / step).round() * step + mean * keep_mean).to(values.dtype)


def half(values: Tensor) -> Tensor:
    return values.half().to(values.dtype)


def _entry(name: str, codec: Callable[[Tensor], Tensor], wire: float, **more: Any) -> Entry:
    noise = parity.Noise(wire=wire, wire_after=("spans.0", "spans.1"))
    return Entry(
        name, Chain, partial(Chain, send=lambda x: exchange(x, codec, codec)), options={"noise": noise}, **more
    )


STEPPING: dict[str, Any] = {"dims": {"seq": (1, 10)}, "options": {"checks": ["decode"], "step": Chain.step}}
PETALS, HIVEMIND = "bigscience-workshop/petals@", "learning-at-home/hivemind@"

REWRITES = [
    _entry("a float16 wire", half, 2.1e-4),
    _entry("an 8-bit wire", eight_bits, 1e-2),
    Entry("history replayed to every span", Chain, Chain, **STEPPING),
]
FAULTS = [
    _entry(
        "8-bit codec loses the mean",
        partial(eight_bits, keep_mean=False),
        1e-2,
        kinds=("offset",),
        nameable=False,
        source=f"{HIVEMIND}1f54faf8",
    ),
    Entry("backward skips a rebuilt span", Chain, partial(Chain, fault="skipped"), source=f"{PETALS}a59facc"),
    Entry(
        "a replacement gets no history", Chain, partial(Chain, fault="history"), source=f"{PETALS}226fe91", **STEPPING
    ),
    Entry(
        "codec returns float32",
        Chain,
        lambda reference: lambda x: reference(x).float(),
        dtype=torch.bfloat16,
        source=f"{HIVEMIND}a63f1017",
    ),
    Entry(
        "codec drops requires_grad",
        Chain,
        partial(Chain, send=Tensor.detach),
        kinds=("gradient_missing",),
        source=f"{HIVEMIND}a63f1017",
    ),
]
