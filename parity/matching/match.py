"""Pairs the reference's trace with the candidate's, and decides what it means if a tensor is left over."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from parity.common.keys import Key, Role
from parity.common.paths import grad_of
from parity.examples.weights import renamed
from parity.matching.counterparts import counterparts
from parity.matching.pair import Pair
from parity.matching.rules import Rules
from parity.matching.seen import Seen
from parity.reference.expectations import Expectations
from parity.reference.expected import Expected
from parity.results.coverage import Gap
from parity.results.notes import Note
from parity.results.parts import Comparison
from parity.trace.observation import Replica

Matched = Pair | Comparison | Gap | Note | str
"""A pair whose budget may still widen, a final comparison, something that could not be compared, or a note."""
Found = Iterator[Matched]
_MAP_IT = "Map its name with weights=, or leave it out with ignore=."
_UNPAIRED = (
    "the candidate has no parameter that is paired with this one by identity, name or value. "
    "Map it with weights=, or leave it out with ignore=."
)


def match(expected: Expectations, seen: Seen, rules: Rules, *roles: Role, step: int | None = 0) -> Found:
    """Every tensor of these `roles` ends as a pair, a failure or a gap, unless the case has waived it."""
    leftovers = _Leftovers(expected, seen, rules)
    for role in roles:
        for key, wanted in expected.trace.having(role, step=step).items():
            for own, replica in [] if key in seen.ranks[0].uncompared else counterparts(key, expected, seen):
                if rules.ignores(own):
                    continue
                if key.is_gradient and wanted is None:
                    yield from leftovers.of_candidate(own, replica)
                elif replica.absent or (key.is_gradient and replica.value is None):
                    yield from leftovers.of_reference(own, replica, wanted)
                else:
                    yield rules.pair(own, replica, wanted)
    for key in seen.trace.having("output") if "output" in roles else ():
        if not (key in expected.trace or key in seen.ranks[0].uncompared or rules.ignores(key)):
            yield from (item for replica in seen.replicas(key) for item in leftovers.of_candidate(key, replica))


@dataclass
class _Leftovers:
    expected: Expectations
    seen: Seen
    rules: Rules

    def _failure(self, key: Key, replica: Replica, problem: str, detail: str) -> Comparison:
        return Comparison.of(self.rules.check_of(key), key, replica.ranks, problem, detail)

    def of_candidate(self, key: Key, replica: Replica) -> Found:
        """The candidate has this output or gradient, and the reference has none."""
        if not key.is_gradient:
            if not replica.absent:
                yield self._failure(key, replica, "structure", "in the candidate's result, but not in the reference's")
            return
        parameter = self.expected.parameters.get(key.path)
        is_frozen = not key.step and parameter is not None and not parameter.requires_grad
        if not is_frozen and replica.value is not None and replica.value.any():
            yield self._failure(
                key, replica, "structure", "the candidate has this gradient, but the reference has none"
            )

    def of_reference(self, key: Key, replica: Replica, wanted: Any) -> Found:
        """The reference has this tensor, and the candidate has none."""
        # What one step lacks, every step lacks, so a gap does not name the step.
        subject = f"{key.role}({key.path})"
        if key.is_gradient:
            yield self._missing_gradient(key, replica, wanted)
        elif key.role == "after_call" and not key.is_input:
            if self.seen.ranks[0].ran_in_torch:
                why = "the reference changes it, and the candidate has nothing of that name"
                yield Gap.undecided(str(key), why, _MAP_IT)
            else:
                yield Gap.unavailable(str(key), "the backend does not show what a call leaves behind")
        elif key.role == "loss":
            yield Gap.unavailable(key.path, "only the reference's step returns it")
        elif key.role == "update":
            if wanted.size.peak:
                yield self._failure(key, replica, "structure", _UNPAIRED)
        elif key.role == "average":
            why = "the reference keeps an average of its weights, and none was found in the candidate"
            yield Gap.undecided(
                subject, why, "Have its optimizer function return that too, or say ignore=['average(*)']."
            )
        elif key.role == "state":
            # An optimizer shows no state in a step that its scaler skips.
            if self.expected.steps[key.step].stepped:
                yield Gap.unavailable(
                    f"state{key.part}", "the candidate's optimizer has no state of that name and shape"
                )
        elif key.role == "buffer":
            # A table that never changes shows in the loss, wherever the candidate keeps it. Running statistics do not.
            why = "the candidate has no buffer of that name and shape"
            changes = key.path in self.expected.steps[key.step].changed_buffers
            yield Gap.undecided(subject, why, _MAP_IT) if changes else Gap.unavailable(subject, why)
        else:
            yield self.rules.pair(key, replica, wanted)

    def _missing_gradient(self, key: Key, replica: Replica, wanted: Expected) -> Matched:
        rules = self.rules
        if key.step and replica.absent and not replica.ranks:
            why = "no torch optimizer of the candidate got it, so only the updates were judged, which hide its scale"
            return Gap.unavailable(grad_of(key.path), why)
        if rules.noise.weights and key.role == "grad" and not key.step and wanted.real.ndim > 1:
            return Gap.unavailable(str(key), f"a matrix that is stored as {rules.noise.weights} has no gradient")
        if rules.missing_grads == "zero" or (key.role == "input_grad" and not wanted.size.peak):
            return rules.pair(key, Replica(torch.zeros_like(wanted.real), replica.ranks), wanted)
        return self._failure(key, replica, "no_gradient", self._why_no_gradient(key, wanted.size.rms))

    def _why_no_gradient(self, key: Key, size: float) -> str:
        mapping, own = self.rules.weights, self.seen.ranks[0]
        if key.step:
            return f"the candidate's optimizer has none, where the reference's has one of RMS {size:.3g}"
        has_names = key.role == "grad" and own.parameters is not None and not callable(mapping)
        if has_names and renamed(key.path, self.rules.renames) not in (own.parameters or ()):
            return _UNPAIRED
        if tie := next((names for names in own.ties if key.path in names[1:]), None):
            return f"the candidate ties this to {tie[0]}, so it has no gradient of its own"
        if not size:
            return (
                "the candidate has no gradient where the reference has one of zeros. An optimizer skips the first and "
                "decays the second. If that is intended, say missing_grads='zero'."
            )
        return f"the candidate has no gradient, where the reference has one of RMS {size:.3g}"
