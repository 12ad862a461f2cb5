"""A block's arguments or results as JSON and a list of tensors, since nothing from a peer may be unpickled."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Flat:
    """`structure` is JSON that refers to `tensors` by position, and to transformers' `cache` by a mark."""

    structure: Any = None
    tensors: list[torch.Tensor] = field(default_factory=list)
    cache: Any = None

    def add(self, value: Any, hollow: bool = False) -> Any:
        """The structure of `value`. With `hollow`, its floating tensors keep only their shapes."""
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, torch.Tensor):
            if hollow and value.is_floating_point():
                return {"hollow": [list(value.shape), self.add(value.dtype)]}
            if not any(value is held for held in self.tensors):
                self.tensors.append(value)
            return {"tensor": next(i for i, held in enumerate(self.tensors) if held is value)}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [self.add(item, hollow) for item in value]}
        if type(value) is dict:
            return {"dict": [[self.add(key), self.add(item, hollow)] for key, item in value.items()]}
        if isinstance(value, torch.dtype | torch.device):
            return {type(value).__name__: str(value).removeprefix("torch.")}
        caches = sys.modules.get("transformers.cache_utils")
        if caches is not None and isinstance(value, caches.Cache) and hasattr(value, "layers"):
            self.cache = value
            return {"cache": None}
        raise TypeError(
            f"a {type(value).__name__} cannot cross the wire. Blocks may take and return tensors, numbers, strings, "
            "transformers' caches, and tuples, lists and dicts of those"
        )


def flatten(value: Any) -> Flat:
    flat = Flat()
    flat.structure = flat.add(value)
    return flat


def unflatten(structure: Any, tensors: Sequence[torch.Tensor], cache: Any = None) -> Any:
    def build(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(build, content))
        if kind == "dict":
            return {build(key): build(item) for key, item in content}
        if kind == "hollow":
            # NaN, so that it shows if the client ever computes with what only the server has.
            return torch.full((), torch.nan, dtype=build(content[1])).expand(content[0])
        if kind in ("dtype", "device"):
            return getattr(torch, content) if kind == "dtype" else torch.device(content)
        return tensors[content] if kind == "tensor" else cache

    return build(structure)
