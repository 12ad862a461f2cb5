"""What one run of a candidate produced, on one rank and over all ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from parity.observations.pieces import Piece, join
from parity.paths import leaves


@dataclass(frozen=True)
class Opaque:
    """An output that holds no tensor and is no plain value, so that nothing in it can be compared."""

    kind: str


def output_leaves(output: object) -> dict[str, Any]:
    """The leaves of a call's result by path: tensors, plain values and `Opaque` marks."""
    return {path: _comparable(leaf) for path, leaf in leaves(output, "output")}


def _comparable(leaf: object) -> object:
    if isinstance(leaf, np.generic):
        leaf = leaf.item()
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf.copy())
    if leaf is None or isinstance(leaf, torch.Tensor | int | float | str | bytes):
        return leaf
    return Opaque(type(leaf).__name__)


@dataclass
class Observation:
    """What a candidate produced on one rank. Each table goes from a tensor's name to its value on the CPU."""

    outputs: dict[str, Any] = field(default_factory=dict)
    input_grads: dict[str, Any] = field(default_factory=dict)
    weight_grads: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Any] = field(default_factory=dict)
    """Read back from the candidate, for `round_trip`."""
    decoded: dict[str, Any] = field(default_factory=dict)
    """The per-token output of the whole sequence, by the schedule on which it was fed."""
    generated: dict[str, Any] = field(default_factory=dict)
    """The new tokens, by the group of prompts."""
    rank: int | None = None
    detached: list[str] = field(default_factory=list)
    """Outputs that autograd cannot see, though the reference's carry a gradient."""
    overwritten: list[str] = field(default_factory=list)
    """Inputs that the forward pass changed in place."""
    parameters: list[str] | None = None
    ties: list[list[str]] = field(default_factory=list)
    routes: list[torch.Tensor] = field(default_factory=list)
    """For each routing step, the experts of each token. They must be the reference's, except at near-ties."""
    choices: list[torch.Tensor] = field(default_factory=list)
    """What its calls of top-k and the like returned, when it was probed."""
    step_choices: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    """The same for each schedule and group of prompts, as (batch, seq, picks)."""
    trace: dict[str, Any] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    """The floating dtypes that the candidate was seen to compute in, when it was probed."""

    @classmethod
    def of(
        cls,
        output: object,
        *,
        input_grads: Mapping[str, Any] | None = None,
        weight_grads: Mapping[str, Any] | None = None,
        rank: int | None = None,
    ) -> Observation:
        """From a nested output, and gradients by input path ("input") and by weight name. NumPy arrays will do."""

        def table(grads: Mapping[str, Any] | None) -> dict[str, Any]:
            return {name: _comparable(grad) for name, grad in (grads or {}).items()}

        return cls(output_leaves(output), table(input_grads), table(weight_grads), rank=rank)


@dataclass
class Copy:
    """One complete copy of a value, and the ranks that held it. `value` is None where they have none."""

    value: Any
    ranks: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    pieces: tuple[Piece, ...] = ()
    absent: bool = False


def copies(held: Iterable[tuple[int | None, Mapping[str, Any]]], name: str) -> list[Copy]:
    """Every complete copy of `name` in the ranks' tables: one per rank if it is replicated, one in all if sharded."""
    found: list[Copy] = []
    groups: dict[tuple[int, ...], list[Piece]] = {}
    for rank, table in held:
        value = table.get(name)
        if isinstance(value, Piece):
            groups.setdefault(value.ranks, []).append(value)
        else:
            found.append(
                Copy(value, () if rank is None else (rank,), getattr(value, "dtype", None), absent=name not in table)
            )
    for ranks, pieces in groups.items():
        if len(pieces) == len(ranks) and len({piece.shape for piece in pieces}) == 1:
            odd = next((p.local.dtype for p in pieces if p.local.dtype != pieces[0].local.dtype), None)
            found.append(Copy(join(pieces), ranks, odd or pieces[0].local.dtype, tuple(pieces)))
        elif not any(copy.value is None for copy in found):
            found.append(Copy(None, ranks, absent=True))
    return found
