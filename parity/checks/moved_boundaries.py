"""Tells a module that is wrong from one whose boundary has moved, as when a scale is folded into the next matrix.

Both differ from the reference. But going on from a wrong module's value brings the reference closer to the candidate
afterwards, while going on from a value that only means something else takes it further away.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from parity.checks.runner import Runner
from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.common.keys import BOUNDARIES, Key
from parity.examples.seeds import generator
from parity.matching.pair import Pair
from parity.reference.expectations import Twinned
from parity.reference.expected import Expected
from parity.reference.norms import size_of
from parity.reference.padding import token_mask
from parity.trace.trace import Trace

# Once a module is known to be wrong, further runs only sharpen the diagnosis.
_MOST_RUNS_AFTER_A_FAULT, _MOST_TRIES_TO_END_A_SPAN = 4, 6
# A difference is shown to have no effect by amplifying it until it is large, and by trying a part of that at random.
_LARGE, _MOST_AMPLIFIED, _FRACTION = 0.5, 8.0, 0.25


@dataclass
class _Tryout:
    """A run in which the reference goes on only from the `values` that match its own, or that are `forced`."""

    values: Trace
    tolerances: Mapping[Key, float]
    """The relative error up to which each value matches, beside what the reference's own error allows."""
    masks: list[torch.Tensor]
    forced: frozenset[Key] = frozenset()
    disturbed: Mapping[Key, float] = field(default_factory=dict)
    """At these boundaries the reference goes on from its own value, with a random error of this relative size."""
    amplified: Mapping[Key, float] = field(default_factory=dict)
    """At these it goes on from a value that differs from its own so many times as much as the candidate's does."""
    errors: dict[Key, float] = field(default_factory=dict)
    differing: set[Key] = field(default_factory=set)

    def choose(self, key: Key, own: Twinned) -> torch.Tensor | None:
        value: torch.Tensor = self.values[key]
        truth: torch.Tensor = own.twins[0]
        valid = token_mask(truth.shape, self.masks)
        counted = truth.isfinite() & (truth.abs() < 1e30) & (True if valid is None else valid)
        weight = None if counted.all() else counted.double()
        size, error = size_of(truth, weight=weight).rms, size_of(value, [truth], weight).rms
        self.errors[key] = error / size if size else float(error > 0)
        if error > max(self.tolerances[key] * size, 3 * size_of(torch.as_tensor(own.real), [truth], weight).rms):
            self.differing.add(key)
        if key in self.amplified:
            return truth + self.amplified[key] * (value - truth)
        if key in self.disturbed:
            noise = torch.randn(truth.shape, generator=generator(0, str(key)))
            return truth + self.disturbed[key] * noise * truth.square().mean(-1, True).sqrt().nan_to_num(0, 0, 0)
        return value if key in self.forced or key not in self.differing else None


def moved_boundaries(runner: Runner, pairs: Sequence[Pair], order: Sequence[Key], backward: bool) -> set[Key]:
    """The boundaries to leave out in one direction, given the `pairs` of a run that pinned all of them."""
    judged = {p.key: p for p in pairs if isinstance(p.expected, Expected) and p.structure is None}
    suspects = [key for key in order if key in judged and key.is_gradient == backward and judged[key].excess() > 1]
    if not suspects:
        return set()
    ends = {key: pair.actual for key, pair in judged.items() if _is_an_end(key)}
    values = Trace(runner.pins.values.having(*BOUNDARIES) | ends)
    order = sorted((key for key in (*order, *ends) if key.is_gradient == backward), key=lambda key: key.step)
    tolerances = {key: _tolerance(judged.get(key), value) for key, value in values.items()}
    fixed = frozenset(key for key in values if key.is_gradient != backward)

    def run(forced: set[Key], **changes: Any) -> _Tryout:
        tryout = _Tryout(values, tolerances, runner.expected.padding_masks, fixed | forced, **changes)
        runner.oracle.try_out(values, tryout.choose, backward)
        return tryout

    wrong, moved, runs_left = set[Key](), set[Key](), _MOST_RUNS_AFTER_A_FAULT
    current = run(wrong)
    while runs_left and (open_ := [key for key in suspects if key in current.differing and key not in wrong | moved]):
        tested = [key for key in open_ if key.in_any_layer == open_[0].in_any_layer]
        forced = run(wrong | {*tested})
        moved |= {key for key in tested if _does_harm(key, tested, order, current, forced, open_)}
        # A fault of another kind that comes first may hide the harm, so later ones are tried again afterwards.
        first_other = next((n for n, key in enumerate(open_) if key not in tested), len(open_))
        if found := [key for key in open_[:first_other] if key not in moved]:
            idle = [] if backward or wrong else _without_effect(found, order, current, partial(run, set()))
            moved |= {*idle}
            wrong |= {*found} - {*idle}
            current = forced if {*tested} <= wrong else run(wrong) if {*found} - {*idle} else current
        runs_left -= bool(wrong)
    # What differs only because of a suspect that is still open is no moved boundary.
    undecided = {key for key in suspects if key in current.differing} - wrong - moved
    if undecided:
        current = run(wrong | undecided)
    if moved and not _ends_match(current):
        # A span that has a fault beside its moved boundary would otherwise reach to the end of the model.
        for key in _after_the_last_match(order, current)[:_MOST_TRIES_TO_END_A_SPAN]:
            if _ends_match(ended := run(wrong | undecided | {key})):
                current, wrong = ended, wrong | {key}
                break
    return (
        {key for key in current.differing - wrong - undecided if key.is_boundary and key.is_gradient == backward}
        if moved
        else set()
    )


def _is_an_end(key: Key) -> bool:
    """Nothing follows the model's outputs, and going backward its inputs, so those can only match or differ."""
    return key.role in ("output", "loss") or (key.is_input and not key.is_boundary)


def _ends_match(tryout: _Tryout) -> bool:
    return all(key.is_boundary for key in tryout.differing)


def _after_the_last_match(order: Sequence[Key], tryout: _Tryout) -> list[Key]:
    met = [key for key in order if key in tryout.errors and key.is_boundary]
    return list(itertools.takewhile(tryout.differing.__contains__, reversed(met)))[::-1]


def _tolerance(pair: Pair | None, value: torch.Tensor) -> float:
    least = 3 * rounding_unit(value.dtype)
    if pair is None or not pair.expected.size.rms:
        return least
    allowed = pair.expected.allowed().rms / pair.expected.size.rms
    return allowed if pair.excess() > 1 else max(least, 1.5 * allowed)


def _following(key: Key, tested: Sequence[Key], order: Sequence[Key], current: _Tryout) -> list[Key]:
    """The matching boundaries from `key` up to the next one that is being tested and that comes after a match."""
    found: list[Key] = []
    for other in order[order.index(key) + 1 :]:
        if other in tested and any(one.in_any_layer[1] != key.in_any_layer[1] for one in found):
            break
        if other in current.errors and other not in current.differing:
            found.append(other)
    return found


def _does_harm(
    key: Key,
    tested: Sequence[Key],
    order: Sequence[Key],
    current: _Tryout,
    forced: _Tryout,
    suspects: Sequence[Key],
) -> bool:
    """Whether going on from `key` made a later boundary worse that is otherwise right, or only slightly wrong."""
    values, later = current.values, [other for other in suspects if order.index(other) > order.index(key)]
    closing = next((other for other in later if other not in tested), None)
    if closing and forced.errors.get(closing, 0.0) > margins.MUCH_WORSE * current.errors[closing]:
        return True
    return any(
        other in forced.differing
        or (
            values[other].numel() >= margins.STEADY_ELEMENTS
            and forced.errors.get(other, 0.0) > margins.WORSE * current.errors[other]
        )
        for other in _following(key, tested, order, current)
    )


def _without_effect(
    keys: Sequence[Key],
    order: Sequence[Key],
    current: _Tryout,
    run: Callable[..., _Tryout],
) -> list[Key]:
    """Those of `keys` whose difference changes nothing later, as that of a key's bias before a softmax does not.

    That counts only if a much smaller random error there would have been seen, or if no error at all can be.
    """
    large = [key for key in keys if _LARGE / _MOST_AMPLIFIED <= current.errors[key] < float("inf")]
    if not large or not _ends_match(current):
        return []
    amplified = run(amplified={key: max(_LARGE / current.errors[key], 1) for key in large})
    slight, huge = (run(disturbed=dict.fromkeys(large, size)) for size in (_FRACTION * _LARGE, 100.0))
    return [
        key
        for key in large
        if (later := _following(key, large, order, current))
        and amplified.differing.isdisjoint(later)
        and (
            any(other in slight.differing for other in later)
            or any(slight.errors[o] > margins.MUCH_WORSE * max(amplified.errors[o], current.errors[o]) for o in later)
            or all(huge.errors.get(other) == current.errors[other] for other in later)
        )
    ]
