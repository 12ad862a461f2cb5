"""A tiny language model with a key-value cache, and the reported faults of cached decoding."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import parity
from benchmarks.catalog import Entry
from benchmarks.catalog.model import attention, rotate

Cache = tuple[Tensor, Tensor] | None
# Past this many tokens the rotary frequencies are stretched.
SHORT_CONTEXT = 6


class CachingModel(nn.Module):
    def __init__(self, hidden: int, vocab: int, long_rope: bool = False, fault: str = "") -> None:
        super().__init__()
        self.long_rope, self.fault = long_rope, fault
        self.embed, self.qkv, self.head = (
            nn.Embedding(vocab, hidden),
            nn.Linear(hidden, 3 * hidden),
            nn.Linear(hidden, vocab),
        )

    def _rotated(self, x: Tensor, start: int, length: int) -> Tensor:
        """`x` at its positions from `start`, when the sequence has `length` tokens."""
        frequencies = 100.0 ** -torch.linspace(0, 1, x.shape[-1] // 2)
        stretch = 4 if self.long_rope and length > SHORT_CONTEXT else 1
        return rotate(x, torch.arange(start, start + x.shape[1]), frequencies / stretch)

    def step(self, cache: Cache, ids: Tensor) -> tuple[Tensor, Cache]:
        x = self.embed(ids) * self.embed.embedding_dim**0.5
        q, k, v = self.qkv(x).chunk(3, -1)
        past = 0 if cache is None else cache[0].shape[1]
        start, length = 0 if self.fault == "positions" else past, past + ids.shape[1]
        # The right way keeps the keys unrotated, since their rotation depends on the length.
        k = self._rotated(k, start, length) if self.fault else k
        keys, values = (k, v) if cache is None else (torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1))
        turned = keys if self.fault else self._rotated(keys, 0, length)
        allowed = torch.ones(ids.shape[1], length, dtype=torch.bool).tril(past)
        return self.head(x + attention(self._rotated(q, start, length), turned, values, allowed)), (keys, values)

    def forward(self, ids: Tensor) -> Tensor:
        if not self.long_rope:
            return self.step(None, ids)[0]
        # Each token's output is that of the sequence which ends with it.
        return torch.cat([self.step(None, ids[:, : end + 1])[0][:, -1:] for end in range(ids.shape[1])], 1)


def by_token(model: CachingModel, cache: Cache, ids: Tensor) -> tuple[Tensor, Cache]:
    outputs = []
    for token in ids.split(1, 1):
        output, cache = model.step(cache, token)
        outputs.append(output)
    return torch.cat(outputs, 1), cache


def _entry(name: str, long_rope: bool, fault: str = "", **more: Any) -> Entry:
    return Entry(
        name,
        partial(CachingModel, long_rope=long_rope),
        partial(CachingModel, long_rope=long_rope, fault=fault),
        parity.token_ids("batch seq"),
        dims={"seq": (1, 10), "vocab": (2, 200)},
        options={"checks": ["decode", "generate"], "step": by_token if long_rope else CachingModel.step},
        **more,
    )


REWRITES = [_entry("cached decoding and greedy tokens", False), _entry("long-rope decoding", True)]
FAULTS = [
    _entry("positions restart at each step", False, "positions", source="Blaizzy/mlx-vlm#1983"),
    _entry("cached keys keep their old rotation", True, "stale", source="huggingface/transformers#33129"),
]
