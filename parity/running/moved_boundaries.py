"""Tells a module that is wrong from one whose boundary has moved, as when a scale is folded into the next matrix.

Both differ from the reference. But going on from a wrong module's value brings the reference closer to the candidate
afterwards, while going on from a value that only means something else takes it further away.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from parity.compare.pair import Pair
from parity.dtypes import rounding_unit
from parity.execution.tracing import is_boundary
from parity.paths import is_grad
from parity.reference.adoption import TentativeAdoption
from parity.reference.expected import Expected
from parity.running.runner import Runner

# Once a module is known to be wrong, further runs only sharpen the diagnosis.
_MOST_RUNS_AFTER_A_FAULT, _MOST_TRIES_TO_END_A_SPAN = 4, 6
# With this many elements, an error that grows by this factor has not done so by chance.
_STEADY_ELEMENTS, _WORSE, _MUCH_WORSE = 256, 1.25, 3.0
# A difference is shown to have no effect by amplifying it until it is large, and by trying a part of that at random.
_LARGE, _MOST_AMPLIFIED, _FRACTION = 0.5, 8.0, 0.25


def _kind(key: str) -> str:
    """What the same boundary in every layer has in common."""
    return re.sub(r"\d+", "", key)


def moved_boundaries(runner: Runner, pairs: Sequence[Pair], order: Sequence[str], backward: bool) -> set[str]:
    """The boundaries to leave out in one direction, given the `pairs` of a run that adopted all of them."""
    assert runner.adoption is not None
    judged = {p.path: p for p in pairs if isinstance(p.expected, Expected) and p.structure is None}
    failing = {path for path, pair in judged.items() if is_grad(path) == backward and pair.excess() > 1}
    suspects = [key for key in order if key in failing]
    if not suspects:
        return set()
    ends = {
        path: pair.actual
        for path, pair in judged.items()
        if not is_boundary(path) and path.removeprefix("grad(").startswith(("input", "output"))
    }
    values = {**runner.adoption.values, **ends}
    order = [key for key in (*order, *ends) if is_grad(key) == backward]
    tolerances = {key: _tolerance(judged.get(key), value) for key, value in values.items()}
    fixed = frozenset(key for key in values if is_grad(key) != backward)
    start = TentativeAdoption(runner.adoption.weights, values, tolerances, runner.expected.padding_masks)

    def run(forced: set[str], **changes: Any) -> TentativeAdoption:
        adoption = replace(start, forced=fixed | forced, errors={}, differing=set(), **changes)
        runner.oracle.try_out(adoption, backward)
        return adoption

    wrong, moved, runs_left = set[str](), set[str](), _MOST_RUNS_AFTER_A_FAULT
    current = run(wrong)
    while runs_left and (open_ := [key for key in suspects if key in current.differing and key not in wrong | moved]):
        tested = [key for key in open_ if _kind(key) == _kind(open_[0])]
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
        {key for key in current.differing - wrong - undecided if is_boundary(key) and is_grad(key) == backward}
        if moved
        else set()
    )


def _ends_match(adoption: TentativeAdoption) -> bool:
    return all(map(is_boundary, adoption.differing))


def _after_the_last_match(order: Sequence[str], adoption: TentativeAdoption) -> list[str]:
    met = [key for key in order if key in adoption.errors and is_boundary(key)]
    return list(itertools.takewhile(adoption.differing.__contains__, reversed(met)))[::-1]


def _tolerance(pair: Pair | None, value: torch.Tensor) -> float:
    least = 3 * rounding_unit(value.dtype)
    if pair is None or not pair.expected.size.rms:
        return least
    allowed = pair.expected.allowed().rms / pair.expected.size.rms
    return allowed if pair.excess() > 1 else max(least, 1.5 * allowed)


def _following(key: str, tested: Sequence[str], order: Sequence[str], current: TentativeAdoption) -> list[str]:
    """The matching boundaries from `key` up to the next one that is being tested and that comes after a match."""
    found: list[str] = []
    for other in order[order.index(key) + 1 :]:
        if other in tested and any(_kind(one).partition("@")[0] != _kind(key).partition("@")[0] for one in found):
            break
        if other in current.errors and other not in current.differing:
            found.append(other)
    return found


def _does_harm(
    key: str,
    tested: Sequence[str],
    order: Sequence[str],
    current: TentativeAdoption,
    forced: TentativeAdoption,
    suspects: Sequence[str],
) -> bool:
    """Whether adopting `key` made a later boundary worse that matches otherwise, or that is only slightly wrong."""
    values, later = current.values, [other for other in suspects if order.index(other) > order.index(key)]
    closing = next((other for other in later if other not in tested), None)
    if closing and forced.errors.get(closing, 0.0) > _MUCH_WORSE * current.errors[closing]:
        return True
    return any(
        other in forced.differing
        or (
            values[other].numel() >= _STEADY_ELEMENTS and forced.errors.get(other, 0.0) > _WORSE * current.errors[other]
        )
        for other in _following(key, tested, order, current)
    )


def _without_effect(
    keys: Sequence[str],
    order: Sequence[str],
    current: TentativeAdoption,
    run: Callable[..., TentativeAdoption],
) -> list[str]:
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
            or any(slight.errors[o] > _MUCH_WORSE * max(amplified.errors[o], current.errors[o]) for o in later)
            or all(huge.errors.get(other) == current.errors[other] for other in later)
        )
    ]
