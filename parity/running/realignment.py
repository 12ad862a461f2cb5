"""Pairs intermediate values that come after a large fault, where all are far from the reference's own.

The first of them is only a little like its module's output. Once the reference goes on from it, the rest match again.
"""

from collections.abc import Callable, Mapping, Sequence

import torch

from parity.compare.pairing import Pairing, distance, whole_values
from parity.execution.observation import Observation, Replica
from parity.execution.tracing import Boundary
from parity.reference.adoption import Adoption
from parity.reference.padding import token_mask
from parity.running.runner import Runner

_MOST_FAULTS, _MOST_GUESSES = 3, 12
# Two values this close are the same tensor, whereas neighbours in a residual stream are merely near.
_SAME = 0.05
Values = Mapping[str, torch.Tensor]


def realigned(runner: Runner, observation: Observation, ours: Values, pair: Callable[[Values], Pairing]) -> Pairing:
    """`pair` pairs the candidate's values with the given ones of the reference, which are `ours` at first."""
    weights, masks = runner.adoption.weights if runner.adoption else {}, runner.expected.padding_masks

    def gap(value: torch.Tensor, real: torch.Tensor) -> float:
        return distance(value, real, token_mask(real.shape, masks))

    def matching(values: Values, pairing: Pairing) -> set[str]:
        return {found[0].name for key, found in pairing.items() if gap(found[0].value, values[key]) <= _SAME}

    pairing, anchors = pair(ours), Pairing()
    for _ in range(_MOST_FAULTS):
        known = matching(ours, pairing) | {found[0].name for found in anchors.values()}
        settled = {key for key, found in (pairing | anchors).items() if found[0].name in known}
        best: tuple[int, Pairing, Values, Pairing] | None = None
        for key, replica in _guesses(observation, ours, known, settled, gap):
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
) -> Sequence[tuple[str, Replica]]:
    """For each of the next outputs after the last that matched, the candidate's open value that is most like it."""
    order = [key for key in ours if (boundary := Boundary.of(key)).is_leaving and not boundary.is_gradient]
    start = max((index + 1 for index, key in enumerate(order) if key in settled), default=0)
    open_ = {name: value for name, value in observation.trace.items() if name not in known and torch.is_tensor(value)}
    guesses = []
    for key in order[start : start + 4 * _MOST_GUESSES]:
        real = ours[key]
        shaped = [
            Replica(whole.value, (), whole.dtype, name=name)
            for name, value in open_.items()
            for whole in whole_values([Replica(value, (), value.dtype)], real.shape)
        ]
        if shaped:
            # A wrong scale leaves the direction as it was.
            unit = real / real.norm()
            guesses.append(min(((gap(r.value / r.value.norm(), unit), key, r) for r in shaped), key=lambda g: g[0]))
    nearest = {key for _, key, _ in sorted(guesses, key=lambda guess: guess[0])[:_MOST_GUESSES]}
    return [(key, replica) for _, key, replica in guesses if key in nearest]
