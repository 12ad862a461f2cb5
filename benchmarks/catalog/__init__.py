"""Correct rewrites and planted faults, all on tiny models of our own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import parity

DIMS: dict[str, Any] = {"batch": (1, 3), "seq": (1, 33), "hidden": parity.Dim(8, 64, multiple_of=8)}
X = parity.normal("batch seq hidden")


@dataclass
class Entry:
    """A case with the dims to draw. For a fault, `kinds` are the true statements about it, the best first."""

    name: str
    reference: Callable[..., Any]
    candidate: Callable[..., Any]
    inputs: Any = X
    dims: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    backend: parity.Backend = field(default_factory=parity.Local)
    kinds: tuple[str, ...] = ()
    nameable: bool = True
    """False for a fault whose `kinds` hold only at some shapes, so that no diagnosis is owed."""
    source: str = ""
    """The public report that a fault recreates."""
    dtype: torch.dtype = torch.float32
    """The dtype in which a fault exists."""

    def suite(self, dtype: torch.dtype) -> parity.Suite:
        case = parity.Case(self.name, self.reference, self.candidate, self.inputs, **self.options)
        return parity.Suite([case], dims={**DIMS, **self.dims}, backends=[self.backend], dtypes=[dtype])


def functions(name: str, reference: Callable[..., Any], candidate: Callable[..., Any], **more: Any) -> Entry:
    """An entry for two plain functions."""
    return Entry(name, lambda: reference, lambda: candidate, **more)
