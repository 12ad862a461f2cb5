"""The features of a variation that only the reference can tell how to apply. Each may turn out to have no use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from parity.checks.given_weights import other_blank_values, paired_weights, with_weights
from parity.checks.runtime import Runtime
from parity.common.errors import Skip, TooLarge
from parity.examples import variations
from parity.examples.hard_values import moved_padding
from parity.examples.inputs import is_mask
from parity.examples.strides import strided_like
from parity.examples.variations import AIMED, HOLES, LEFT_PADDING, without
from parity.reference.ignoring import ignores_its_padding, poisoned
from parity.reference.softmax_inputs import masked_inputs
from parity.reference.steering import Factors, for_large_values, for_rare_branches
from parity.results.text import listing
from parity.suite.budgets import Noise, as_tolerances
from parity.suite.case import ON_REQUEST, STEPPING
from parity.trace.job import Job
from parity.trace.loading import Prebuilt, survey
from parity.trace.model import Model, under_first_names

# Scaling takes a further copy of the weights, and several passes.
_MOST_SCALED = 2**26


class NothingToTry(Skip):
    """A run was to be made only for a feature that has no use in this example."""


def with_triggers(backend: Runtime, reference: Model, job: Job, noise: Noise) -> Job:
    """The job with those features applied, and without the ones that could not be."""
    for feature in [feature for feature in job.variation if feature in _APPLY and feature not in job.triggers]:
        try:
            changed = None if reference.is_streamed else _APPLY[feature](_Triggers(backend, reference, job, noise))
        except TooLarge:
            raise
        except Exception:
            changed = None  # The reference does not take such values. If it takes none, its first run says so.
        if changed is not None:
            job = replace(changed[0], triggers={**job.triggers, feature: changed[1]})
        elif feature in AIMED and not job.is_replayed:
            raise NothingToTry(feature)
        elif not job.is_replayed:
            job = replace(job, variation=without(job.variation, [feature]))
    if job.changed_weights and not isinstance(job.case.reference, Prebuilt):
        # A candidate that is built anew takes its weights from the reference's.
        for name, value in job.changed_weights["reference"].items():
            reference.parameters[name].data.copy_(value)
        job = replace(job, changed_weights={})
    return job


_Applied = tuple[Job, str] | None
"""The changed job, and a sentence on what was changed."""


@dataclass
class _Triggers:
    backend: Runtime
    reference: Model
    job: Job
    noise: Noise

    @property
    def _in_float16(self) -> bool:
        held = (*self.reference.parameters.values(), *self.job.inputs.tensors().values())
        dtypes = {self.job.dtype} if self.job.dtype else {tensor.dtype for tensor in held}
        return torch.float16 in {*dtypes, self.noise.autocast, self.noise.arithmetic, self.noise.accumulate}

    @property
    def _has_calibrated_noise(self) -> bool:
        """A quantizer's or a codec's error follows the largest value, so extreme ones leave nothing to be seen."""
        return bool(self.noise.weights or self.noise.activations or self.noise.wire)

    @property
    def _may_change_weights(self) -> bool:
        backend, case = self.backend, self.job.case
        if "weights" not in {*case.vary} & {*backend.varies} or backend.builds_once or self._has_calibrated_noise:
            return False
        return backend.runs_modules or not isinstance(case.reference, Prebuilt)

    @cached_property
    def _scalable(self) -> list[str]:
        """Scaled weights would take a model out of a domain that bounded inputs or a fixed tolerance have declared."""
        job, parameters = self.job, under_first_names(self.reference.parameters)
        is_bounded = not job.unbounded and any(
            tensor.is_floating_point() and not is_mask(path, tensor) for path, tensor in job.inputs.tensors().items()
        )
        if (
            is_bounded
            or not self._may_change_weights
            or any(t.atol for t in as_tolerances(job.case.tolerance).values())
        ):
            return []
        if sum(weight.numel() for weight in parameters.values()) > _MOST_SCALED:
            return []
        is_given = isinstance(job.case.reference, Prebuilt)
        names = paired_weights(job) if is_given else survey(job, self.reference).redrawn
        return [name for name, weight in parameters.items() if name in names and weight.is_floating_point()]

    def _scaled(self, factors: Factors) -> Job:
        parameters = self.reference.parameters
        job = with_weights(self.job, {n: parameters[n].detach() * f for n, f in factors.items() if n in self._scalable})
        inputs = job.inputs.map(lambda path, t: t * factors[path] if path in factors and path in job.unbounded else t)
        return replace(
            job, inputs=inputs, changed_weights=job.changed_weights if job.changed_weights["reference"] else {}
        )

    def minus_infinity(self) -> _Applied:
        masked = masked_inputs(self.reference, self.job)
        return (replace(self.job, inputs=masked), "") if masked else None

    def large_inside(self) -> _Applied:
        factors = self._scalable and for_large_values(self.reference, self.job, self._scalable, self._in_float16)
        return (self._scaled(factors), _told(factors)) if factors else None

    def rare_branches(self) -> _Applied:
        if not (self._scalable or self.job.unbounded) or self._has_calibrated_noise:
            return None
        factors, branches = for_rare_branches(self.reference, self.job, self._scalable, self._scaled, self._in_float16)
        reached = listing(list(dict.fromkeys(map(str, branches))), 3)
        return (self._scaled(factors), f"{_told(factors)} That reached {reached}.") if factors else None

    def blank_weights(self) -> _Applied:
        is_given = isinstance(self.job.case.reference, Prebuilt)
        values = other_blank_values(self.job) if is_given and self._may_change_weights else {}
        told = f"Both sides got other values for {listing(list(values), 4)}."
        return (with_weights(self.job, values), told) if values else None

    def poison(self) -> _Applied:
        inputs, poisons = poisoned(self.reference, self.job, self._in_float16)
        told = listing([f"{poison} in {path}" for path, poison in poisons.items()])
        told = f"The reference gives the same with {told} there."
        return (replace(self.job, inputs=inputs), told) if poisons and not self._has_calibrated_noise else None

    def padding(self, feature: str) -> _Applied:
        job = self.job
        paths = [path for path in job.padding if job.specs[path].may_have(feature == HOLES)]

        def move(path: str, mask: torch.Tensor) -> torch.Tensor:
            return strided_like(moved_padding(mask, feature == HOLES, job.seed, path), mask) if path in paths else mask

        # A row by itself has other positions, and a cached step takes its token to be real.
        can_step = feature == LEFT_PADDING and paths == ["input.attention_mask"]
        checks = tuple(check for check in job.checks if check not in ON_REQUEST or (can_step and check in STEPPING))
        moved = replace(job, inputs=job.inputs.map(move), checks=checks)
        if not checks or all(torch.equal(job.inputs.tensors()[p], moved.inputs.tensors()[p]) for p in paths):
            return None
        return (moved, "") if ignores_its_padding(self.reference, moved) else None


def _told(factors: Factors) -> str:
    return f"Both sides had {listing([f'{name} times {factor:g}' for name, factor in factors.items()], 3)}."


_APPLY: dict[str, Callable[[_Triggers], _Applied]] = {
    variations.MINUS_INFINITY: _Triggers.minus_infinity,
    variations.LARGE_INSIDE: _Triggers.large_inside,
    variations.RARE_BRANCHES: _Triggers.rare_branches,
    variations.BLANK_WEIGHTS: _Triggers.blank_weights,
    variations.POISON: _Triggers.poison,
    LEFT_PADDING: partial(_Triggers.padding, feature=LEFT_PADDING),
    HOLES: partial(_Triggers.padding, feature=HOLES),
}
