"""Pairs intermediate values that come after a large fault, where all are far from the reference's own.

The first of them is only a little like its module's output. Once the reference goes on from it, the rest match again.
"""

from collections.abc import Callable, Iterator

import torch

from parity.checks.runner import Runner
from parity.common import margins
from parity.common.keys import Key
from parity.matching.boundaries import Pairing, distance, whole_values
from parity.reference.padding import token_mask
from parity.trace.observation import Observation, Replica
from parity.trace.trace import Trace

_MOST_FAULTS, _MOST_GUESSES, _MOST_BLIND_GUESSES = 3, 12, 48
# A guess that makes this many more values match is not one to improve on.
_CONVINCING = 3


def realigned(runner: Runner, observation: Observation, ours: Trace, pair: Callable[[Trace], Pairing]) -> Pairing:
    """`pair` pairs the candidate's values with the given ones of the reference, which are `ours` at first."""
    masks = runner.expected.padding_masks

    def gap(value: torch.Tensor, real: torch.Tensor) -> float:
        return distance(value, real, token_mask(real.shape, masks))

    def matching(values: Trace, pairing: Pairing) -> set[Key | None]:
        """The candidate's values that are the reference's. Its output may be all that comes after a fault."""
        last = [real for key, real in values.items() if not key.is_gradient][-3:]
        return {found[0].key for key, found in pairing.items() if gap(found[0].value, values[key]) <= margins.SAME} | {
            path
            for path, output in observation.trace.having("output").items()
            for real in last
            if torch.is_tensor(output) and output.shape == real.shape and gap(output, real) <= margins.SAME
        }

    pairing, anchors = pair(ours), Pairing()
    for _ in range(_MOST_FAULTS):
        known = matching(ours, pairing) | {found[0].key for found in anchors.values()}
        settled = {key for key, found in (pairing | anchors).items() if found[0].key in known}
        best: tuple[int, Pairing, Trace, Pairing] | None = None
        for key, replica, is_blind in _guesses(observation, ours, known, settled, gap):
            if is_blind and best is not None and best[0] >= _CONVINCING:
                break
            tried = anchors | {key: [replica]}
            values = runner.oracle.boundaries(values=Trace({key: found[0].value for key, found in tried.items()})).trace
            again = pair(values)
            gained = len(matching(values, again) - known - {replica.key})
            if gained > (best[0] if best else 0):
                best = gained, tried, values, again
        if best is None:
            break
        _, anchors, ours, pairing = best
    taken = {found[0].key for found in anchors.values()}
    pairing = {key: found for key, found in pairing.items() if found[0].key not in taken} | anchors
    return {key: pairing[key] for key in ours if key in pairing}


def _guesses(
    observation: Observation,
    ours: Trace,
    known: set[Key | None],
    settled: set[Key],
    gap: Callable[[torch.Tensor, torch.Tensor], float],
) -> Iterator[tuple[Key, Replica, bool]]:
    """For each of the next outputs after the last that matched, the candidate's open value that is most like it.

    A value may be like nothing at all. So blind guesses follow, for the next output of a kind that has matched before.
    """
    order = [key for key in ours if key.is_leaving and not key.is_gradient]
    start = max((index + 1 for index, key in enumerate(order) if key in settled), default=0)
    open_ = {
        key: v for key, v in observation.trace.having("boundary").items() if key not in known and torch.is_tensor(v)
    }

    def shaped(key: Key) -> list[Replica]:
        return [
            Replica(whole.value, (), whole.dtype, key=own)
            for own, value in open_.items()
            for whole in whole_values([Replica(value, (), value.dtype)], ours[key].shape)
        ]

    guesses = []
    for key in order[start : start + 4 * _MOST_GUESSES]:
        # A wrong scale leaves the direction as it was.
        unit = ours[key] / ours[key].norm()
        guesses += sorted(((gap(r.value / r.value.norm(), unit), key, r) for r in shaped(key)), key=lambda g: g[0])[:1]
    nearest = {key for _, key, _ in sorted(guesses, key=lambda guess: guess[0])[:_MOST_GUESSES]}
    yield from ((key, replica, False) for _, key, replica in guesses if key in nearest)
    kinds = {key.in_any_layer for key in settled}
    for key in [key for key in order[start:] if key.in_any_layer in kinds][:1]:
        yield from ((key, replica, True) for replica in shaped(key)[:_MOST_BLIND_GUESSES])
