"""Pairs intermediate values that come after a large fault, where all are far from the reference's own.

The first of them is only a little like its module's output. Once the reference goes on from it, the rest match again.
"""

import re
from collections.abc import Callable, Iterator, Mapping

import torch

from parity.compare.pairing import Pairing, distance, whole_values
from parity.execution.observation import Observation, Replica
from parity.execution.tracing import Boundary
from parity.reference.adoption import Adoption
from parity.reference.padding import token_mask
from parity.running.runner import Runner

_MOST_FAULTS, _MOST_GUESSES, _MOST_BLIND_GUESSES = 3, 12, 48
# Two values this close are the same tensor, whereas neighbours in a residual stream are merely near.
_SAME = 0.05
# A guess that makes this many more values match is not one to improve on.
_CONVINCING = 3
Values = Mapping[str, torch.Tensor]


def realigned(runner: Runner, observation: Observation, ours: Values, pair: Callable[[Values], Pairing]) -> Pairing:
    """`pair` pairs the candidate's values with the given ones of the reference, which are `ours` at first."""
    weights, masks = runner.adoption.weights if runner.adoption else {}, runner.expected.padding_masks

    def gap(value: torch.Tensor, real: torch.Tensor) -> float:
        return distance(value, real, token_mask(real.shape, masks))

    def matching(values: Values, pairing: Pairing) -> set[str]:
        """The candidate's values that are the reference's. Its output may be all that comes after a fault."""
        last = [real for key, real in values.items() if not Boundary.of(key).is_gradient][-3:]
        return {found[0].name for key, found in pairing.items() if gap(found[0].value, values[key]) <= _SAME} | {
            path
            for path, output in observation.outputs.items()
            for real in last
            if torch.is_tensor(output) and output.shape == real.shape and gap(output, real) <= _SAME
        }

    pairing, anchors = pair(ours), Pairing()
    for _ in range(_MOST_FAULTS):
        known = matching(ours, pairing) | {found[0].name for found in anchors.values()}
        settled = {key for key, found in (pairing | anchors).items() if found[0].name in known}
        best: tuple[int, Pairing, Values, Pairing] | None = None
        for key, replica, is_blind in _guesses(observation, ours, known, settled, gap):
            if is_blind and best is not None and best[0] >= _CONVINCING:
                break
            tried = anchors | {key: [replica]}
            adoption = Adoption(weights, {key: found[0].value for key, found in tried.items()}, notes_all=True)
            values = runner.oracle.boundaries(adoption)[0]
            again = pair(values)
            gained = len(matching(values, again) - known - {replica.name})
            if gained > (best[0] if best else 0):
                best = gained, tried, values, again
        if best is None:
            break
        _, anchors, ours, pairing = best
    taken = {found[0].name for found in anchors.values()}
    pairing = {key: found for key, found in pairing.items() if found[0].name not in taken} | anchors
    return {key: pairing[key] for key in ours if key in pairing}


def _guesses(
    observation: Observation,
    ours: Values,
    known: set[str],
    settled: set[str],
    gap: Callable[[torch.Tensor, torch.Tensor], float],
) -> Iterator[tuple[str, Replica, bool]]:
    """For each of the next outputs after the last that matched, the candidate's open value that is most like it.

    A value may be like nothing at all. So blind guesses follow, for the next output of a kind that has matched before.
    """
    order = [key for key in ours if (boundary := Boundary.of(key)).is_leaving and not boundary.is_gradient]
    start = max((index + 1 for index, key in enumerate(order) if key in settled), default=0)
    open_ = {name: value for name, value in observation.trace.items() if name not in known and torch.is_tensor(value)}

    def shaped(key: str) -> list[Replica]:
        return [
            Replica(whole.value, (), whole.dtype, name=name)
            for name, value in open_.items()
            for whole in whole_values([Replica(value, (), value.dtype)], ours[key].shape)
        ]

    guesses = []
    for key in order[start : start + 4 * _MOST_GUESSES]:
        # A wrong scale leaves the direction as it was.
        unit = ours[key] / ours[key].norm()
        guesses += sorted(((gap(r.value / r.value.norm(), unit), key, r) for r in shaped(key)), key=lambda g: g[0])[:1]
    nearest = {key for _, key, _ in sorted(guesses, key=lambda guess: guess[0])[:_MOST_GUESSES]}
    yield from ((key, replica, False) for _, key, replica in guesses if key in nearest)
    kinds = {re.sub(r"\d+", "", key) for key in settled}
    for key in [key for key in order[start:] if re.sub(r"\d+", "", key) in kinds][:1]:
        yield from ((key, replica, True) for replica in shaped(key)[:_MOST_BLIND_GUESSES])
