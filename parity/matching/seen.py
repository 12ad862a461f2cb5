"""Joins what the ranks did into whole tensors, under the reference's names."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from parity.common.arrays import same_values
from parity.common.keys import Key, Role
from parity.examples.weights import renamed, to_candidate, to_reference
from parity.reference.expectations import Expectations
from parity.suite.case import WeightMapping
from parity.trace.observation import Observation, Replica, replicas_of
from parity.trace.trace import Trace
from parity.trace.training.steps import Step

Table = dict[str, list[Replica]]
_OF_WEIGHTS = ("grad", "unclipped", "before", "after", "copy", "state", "average", "average_before")


@dataclass
class JoinedStep:
    """One training step of the candidate. `parts` are the ranks' own records of it."""

    number: int
    parts: list[Step]
    settings: dict[str, dict[str, Any]]
    forecast: dict[str, Any]

    @property
    def stepped(self) -> bool:
        return any(part.stepped for part in self.parts)

    @property
    def skipped(self) -> bool:
        """Whether an optimizer that had a gradient which is not finite took no step. A scaler decides for each."""
        return (self.overflowed and not self.stepped) or any(part.skipped for part in self.parts)

    @property
    def overflowed(self) -> bool:
        return any(part.overflowed for part in self.parts)


@dataclass
class Seen:
    """One run of the candidate. Its `trace` has a list of replicas for each key."""

    ranks: Sequence[Observation]
    trace: Trace = field(default_factory=Trace)
    steps: dict[int, JoinedStep] = field(default_factory=dict)

    def replicas(self, key: Key) -> list[Replica]:
        return list(self.trace.get(key, ()))

    def first_values(self, *roles: Role) -> Trace:
        """The reference can go on from only one replica of each."""
        return Trace({key: found[0].value for key, found in self.trace.having(*roles).items() if found})

    def is_untied(self, name: str, step: int) -> bool:
        """Whether one rank trains several parameters for this weight of the reference."""
        return any(name in part.untied for part in self.steps[step].parts) or any(
            one.ranks == other.ranks and not same_values(one.value, other.value)
            for key in (Key("grad", name, step=step), Key("after", name, step=step))
            for one, other in itertools.combinations(self.replicas(key), 2)
        )


def gather(observed: Sequence[Observation], expected: Expectations, mapping: WeightMapping | None) -> Seen:
    """The boundaries of modules are left out, since only the reference's own values tell how to join those."""
    seen = gather(observed[0].before_saving, expected, mapping) if observed[0].before_saving else Seen(observed)
    seen.ranks, ranks = observed, _without_idle_weights(observed)
    # Tensors of one kind, such as all the gradients of one step, go through the mapping together.
    tables: dict[Key, Table] = {}
    for key in dict.fromkeys(key for own in ranks for key in own.trace if not key.is_boundary):
        tables.setdefault(replace(key, path=""), {})[key.path] = replicas_of(ranks, key)
    for kind, table in tables.items():
        named = _by_reference_names(kind, table, ranks, expected, mapping)
        seen.trace.update({replace(kind, path=name): found for name, found in named.items()})
    for parts in zip(*(own.steps for own in observed), strict=True):
        settings = _of_each_weight([part.settings for part in parts], expected, mapping)
        forecast = _of_each_weight([part.forecast for part in parts], expected, mapping)
        seen.steps[parts[0].number] = JoinedStep(parts[0].number, list(parts), settings, forecast)
    return seen


def _without_idle_weights(observed: Sequence[Observation]) -> list[Observation]:
    """A rank may keep the whole model, and train only its own stage of it."""
    idle = [{Key("after", name, step=step.number) for step in own.steps for name in step.idle} for own in observed]
    trained = {key for own, left in zip(observed, idle, strict=True) for key in own.trace.having("after").keys() - left}

    def active(own: Observation, left: set[Key]) -> Observation:
        unmoved = {key for key in left & trained if _is_unmoved(own.trace, key)}
        kept = {key: value for key, value in own.trace.items() if Key("after", key.path, step=key.step) not in unmoved}
        return replace(own, trace=Trace(kept))

    return [active(own, left) if left else own for own, left in zip(observed, idle, strict=True)]


def _is_unmoved(trace: Trace, after: Key) -> bool:
    before, now = (getattr(trace[key], "local", trace[key]) for key in (after.to("before"), after))
    return torch.equal(before, now)


def _by_reference_names(
    kind: Key, table: Table, ranks: Sequence[Observation], expected: Expectations, mapping: WeightMapping | None
) -> Table:
    if kind.role == "buffer" and isinstance(mapping, Mapping):
        return table | {
            name: table[renamed(name, mapping)] for name in expected.visible if renamed(name, mapping) in table
        }
    if kind.role not in _OF_WEIGHTS:
        return table
    if isinstance(mapping, Mapping):
        table = {name: table[renamed(name, mapping)] for name in expected.parameters if renamed(name, mapping) in table}
    elif mapping is not None and any(torch.is_tensor(replica.value) for found in table.values() for replica in found):
        table = _pulled_back(kind, table, ranks, expected, mapping)
    # Each stage of a pipeline may train a tied weight under another of its names.
    for first, *others in expected.ties if kind.step else ():
        if found := [replica for name in (first, *others) for replica in table.pop(name, [])]:
            table[first] = found
    return table


def _pulled_back(
    kind: Key, table: Table, ranks: Sequence[Observation], expected: Expectations, mapping: WeightMapping
) -> Table:
    """Differentiating the mapping turns the candidate's gradients into the reference's.

    For a mapping that only moves elements about that is the same as undoing it, so it serves for weights too.
    """
    weights, found = expected.weights, Table()
    dtypes = {replica.value.dtype for held in table.values() for replica in held if torch.is_tensor(replica.value)}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float64
    if kind.step:  # Master weights and an optimizer's state may be wider than the model.
        weights = {name: weight.double() if weight.is_floating_point() else weight for name, weight in weights.items()}
    for holders, view in _views(table, ranks, is_partial=bool(kind.step)):
        pulled = to_reference({name: value for name, value in view.items() if torch.is_tensor(value)}, weights, mapping)
        for name in pulled if kind.step else expected.parameters:
            found.setdefault(name, []).append(
                Replica(pulled[name].to(dtype) if kind.step else pulled.get(name), holders)
            )
    return found


def _views(
    table: Table, ranks: Sequence[Observation], is_partial: bool
) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
    """A mapping may mix several tensors, so it gets each distinct set of replicas that some ranks belong to."""
    views: dict[tuple[int, ...], tuple[list[int], dict[str, Replica]]] = {}
    for own in ranks:
        view = {name: found[0] for name, found in table.items() if found and (is_partial or own.is_stage)}
        view |= {name: r for name, found in table.items() for r in found if own.rank is None or own.rank in r.ranks}
        views.setdefault(tuple(map(id, view.values())), ([], view))[0].extend(own.ranks)
    for holders, view in views.values():
        yield tuple(holders), {name: replica.value for name, replica in view.items()}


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
