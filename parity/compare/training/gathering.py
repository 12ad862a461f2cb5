"""Joins what the ranks did in each step, under the reference's names."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from parity.compare.passes import pulled_back
from parity.compare.sharding import same_values
from parity.examples.weights import renamed, to_candidate, to_reference
from parity.execution.observation import Observation, Replica, names_in, replicas_of
from parity.execution.training.steps import AFTER, BEFORE, BUFFER, GRADIENT, LOADED, LOSS, SAVED, Step
from parity.reference.record import Expectations
from parity.suite.case import WeightMapping

Table = dict[str, list[Replica]]


@dataclass
class Gathered:
    """One step of the candidate. `parts` are the ranks' own records of it."""

    number: int
    parts: list[Step]
    tables: dict[str, Table] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    forecast: dict[str, Any] = field(default_factory=dict)

    @property
    def stepped(self) -> bool:
        return any(part.stepped for part in self.parts)

    @property
    def overflowed(self) -> bool:
        return any(part.overflowed for part in self.parts)

    def replicas(self, kind: str, name: str) -> list[Replica]:
        return self.tables.get(kind, {}).get(name, [])

    def is_untied(self, name: str) -> bool:
        """Whether one rank trains several parameters for this weight of the reference."""
        return any(name in part.untied for part in self.parts) or any(
            one.ranks == other.ranks and not _same(one.value, other.value)
            for kind in (GRADIENT, AFTER)
            for one, other in itertools.combinations(self.replicas(kind, name), 2)
        )

    def as_one_rank(self) -> Step:
        tables = {kind: {name: found[0].value for name, found in t.items() if found} for kind, t in self.tables.items()}
        return Step(self.number, tables, self.settings)


def gather(observed: Sequence[Observation], expected: Expectations, mapping: WeightMapping | None) -> list[Gathered]:
    """Every step in order, also those that came before the run was saved and resumed."""
    steps = gather(observed[0].before_saving, expected, mapping) if observed[0].before_saving else []
    for parts in zip(*(own.steps for own in observed), strict=True):
        step = Gathered(parts[0].number, list(parts))
        # A rank may keep the whole model and train only its own stage of it.
        elsewhere = {name for part in parts for name in part.table(AFTER) if name not in part.idle}
        for kind in dict.fromkeys(kind for part in parts for kind in part.tables):
            ranks = [
                Observation(
                    weights={
                        n: v
                        for n, v in part.table(kind).items()
                        if not (n in part.idle and n in elsewhere and _is_unmoved(part, n))
                    },
                    rank=own.rank,
                    is_stage=True,
                )
                for own, part in zip(observed, parts, strict=True)
            ]
            table = {name: replicas_of(ranks, "weights", name) for name in names_in(ranks, "weights")}
            own_names = kind in (LOSS, SAVED, LOADED)
            step.tables[kind] = table if own_names else _by_reference_names(kind, table, ranks, expected, mapping)
        step.settings = _of_each_weight([part.settings for part in parts], expected, mapping)
        step.forecast = _of_each_weight([part.forecast for part in parts], expected, mapping)
        steps.append(step)
    return steps


def _of_each_weight(
    tables: Sequence[Mapping[str, Any]], expected: Expectations, mapping: WeightMapping | None
) -> dict[str, Any]:
    """What the ranks know of their weights' parameter groups, by the reference's names."""
    known = {name: value for table in tables for name, value in table.items()}
    if not callable(mapping):
        return {n: known[renamed(n, mapping or {})] for n in expected.parameters if renamed(n, mapping or {}) in known}
    groups: dict[object, dict[str, torch.Tensor]] = {}
    for name, weight in to_candidate(expected.weights, mapping).items():
        if (value := known.get(name)) is not None:
            groups.setdefault(id(value) if torch.is_tensor(value) else repr(value), {})[name] = torch.ones_like(weight)
    # A function makes a weight from those that its gradient reaches.
    return {
        source: known[next(iter(members))]
        for members in groups.values()
        for source, reached in to_reference(members, expected.weights, mapping).items()
        if reached.any()
    }


def _same(one: Any, other: Any) -> bool:
    return same_values(one, other) if torch.is_tensor(one) and torch.is_tensor(other) else one is other


def _is_unmoved(step: Step, name: str) -> bool:
    before, after = (getattr(value, "local", value) for value in (step.table(BEFORE)[name], step.table(AFTER)[name]))
    return torch.equal(before, after)


def _by_reference_names(
    kind: str, table: Table, ranks: Sequence[Observation], expected: Expectations, mapping: WeightMapping | None
) -> Table:
    tensors = {name: found for name, found in table.items() if all(torch.is_tensor(r.value) for r in found)}
    if callable(mapping) and kind != BUFFER and tensors:
        # For a mapping that only moves elements about, taking its gradient is the same as undoing it.
        wide = {
            name: weight.double() if weight.is_floating_point() else weight for name, weight in expected.weights.items()
        }
        dtypes = {found[0].value.dtype for found in tensors.values()}
        dtype, table = dtypes.pop() if len(dtypes) == 1 else torch.float64, {}
        for holders, pulled in pulled_back(tensors, ranks, wide, mapping):
            for name, value in pulled.items():
                table.setdefault(name, []).append(Replica(value.to(dtype), holders))
    elif isinstance(mapping, Mapping) and kind != BUFFER:
        table = {name: table[renamed(name, mapping)] for name in expected.parameters if renamed(name, mapping) in table}
    elif isinstance(mapping, Mapping):
        table = {name: table.get(renamed(name, mapping)) or table.get(name, []) for name in expected.lasting}
    # Each stage of a pipeline may hold a tied weight under another of its names.
    for first, *others in expected.ties:
        if found := [replica for name in (first, *others) for replica in table.pop(name, [])]:
            table[first] = found
    return table
