"""A block's arguments or results as JSON and a list of tensors, since nothing from a peer may be unpickled."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from parity.adapter import Tagged, decode_tree, encode_tree


@dataclass
class Flat:
    """`structure` is JSON that refers to `tensors` by position, and to transformers' `cache` by a mark."""

    structure: Any = None
    tensors: list[torch.Tensor] = field(default_factory=list)
    cache: Any = None

    def add(self, value: Any, hollow: bool = False) -> Any:
        """The structure of `value`. With `hollow`, its floating tensors keep only their shapes."""
        return encode_tree(value, lambda part: self._tagged(part, hollow))

    def _tagged(self, value: Any, hollow: bool) -> Any:
        if isinstance(value, torch.Tensor):
            if hollow and value.is_floating_point():
                return Tagged("hollow", (list(value.shape), value.dtype))
            if not any(value is held for held in self.tensors):
                self.tensors.append(value)
            return Tagged("tensor", next(i for i, held in enumerate(self.tensors) if held is value))
        if isinstance(value, torch.dtype | torch.device):
            return Tagged(type(value).__name__, str(value).removeprefix("torch."))
        caches = sys.modules.get("transformers.cache_utils")
        if caches is not None and isinstance(value, caches.Cache) and hasattr(value, "layers"):
            self.cache = value
            return Tagged("cache", None)
        if isinstance(value, list | tuple) or type(value) is dict:
            return value
        raise TypeError(
            f"a {type(value).__name__} cannot cross the wire. Blocks may take and return tensors, numbers, strings, "
            "transformers' caches, and tuples, lists and dicts of those"
        )


def flatten(value: Any) -> Flat:
    flat = Flat()
    flat.structure = flat.add(value)
    return flat


def unflatten(structure: Any, tensors: Sequence[torch.Tensor], cache: Any = None) -> Any:
    readers: dict[str, Callable[[Any], Any]] = {
        "tensor": tensors.__getitem__,
        # It is filled with NaN, so that it shows if the client ever computes with what only the server has.
        "hollow": lambda content: torch.full((), torch.nan, dtype=content[1]).expand(content[0]),
        "dtype": lambda name: getattr(torch, name),
        "device": torch.device,
        "cache": lambda _: cache,
    }
    return decode_tree(structure, readers)
