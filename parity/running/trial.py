"""One example on one backend: the reference's baseline, the candidate's observations, and their comparison."""

from __future__ import annotations

import contextlib
import copy
import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from parity.comparisons.checks import CHECKS
from parity.comparisons.expected import Expected
from parity.comparisons.judge import Pair, widen_budgets
from parity.comparisons.routes import Routing, match_routes, over_ranks, proposed, sift
from parity.errors import RunError, as_run_error
from parity.observations.job import Job
from parity.observations.loading import Given, require_room_for, survey
from parity.observations.observation import Observation
from parity.observations.patches import code_unchanged
from parity.observations.pieces import Piece
from parity.reference.baseline import Baseline
from parity.reference.sharing import SharedBaselines
from parity.results.model import Comparison
from parity.running.backend import Backend
from parity.suite.budgets import Noise
from parity.values.inputs import rounded
from parity.values.weights import to_candidate

_LARGE_BYTES = 2**27


class Trial:
    """Making one runs the reference. `judge` runs the candidate."""

    def __init__(self, backend: Backend, job: Job, shared: SharedBaselines | None = None) -> None:
        self.backend = backend
        # A backend that loads the reference in its own way may get other results from it.
        self._shared = shared if type(backend).load_reference is Backend.load_reference else None
        self.observations: list[Observation] = []
        self.pairs: list[Pair] = []
        self.comparisons: list[Comparison] = []
        self.routings: list[Routing] = []
        self.notes: list[str] = []
        self.drew_otherwise = False
        """There is a mismatch, and other random numbers than the reference's may account for it."""
        try:
            self._run_reference(job)
        except RunError as error:
            if job.cast_buffers or job.dtype in (None, torch.float32) or not error.shrinkable:
                raise
            try:
                self._run_reference(replace(job, cast_buffers=True))
            except RunError:
                raise error from None
            self.notes.append("All buffers were cast to the tested dtype, because the reference cannot run otherwise.")

    def _run_reference(self, job: Job) -> None:
        try:
            self.reference = self.backend.load_reference(job)
            if not isinstance(job.case.reference, Given):
                redrawn, cached = survey(job, self.reference)
                job = replace(job, weights=self.reference.weights(), cached_reference=cached)
                if self.reference.parameters and not redrawn:
                    self.notes = ["The reference's own weights were used, not redrawn."]
        except BaseException as error:
            raise as_run_error(error, "The reference's factory") from None
        require_room_for(self.reference.parameters.values(), "backward" in job.checks)
        self.noise = self.backend.noise_for(job, self.reference.modules) | job.case.noise
        if self._shared is None:
            self.baseline = Baseline(self.reference, job, self.noise)
        else:
            self.baseline = self._shared.baseline(self.reference, job, self.noise, self.backend.sizes)
        tensors = job.inputs.tensors() | self.baseline.outputs()
        if job.case.layout:
            tensors |= to_candidate(job.weights, job.case.weights)
        shapes = {path: tuple(t.shape) for path, t in tensors.items()}
        self.job = replace(job, output_grads=self.baseline.job.output_grads, shapes=shapes)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype under test, also where the subjects were left in their own."""
        tensors = (*self.reference.parameters.values(), *self.job.inputs.tensors().values())
        return self.job.dtype or next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)

    @property
    def is_large(self) -> bool:
        """Whether to free its garbage at once. Python's collector counts objects, and is blind to tensors' sizes."""
        tensors = (*self.reference.parameters.values(), *self.baseline.outputs().values())
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors) > _LARGE_BYTES

    def close(self) -> None:
        self.reference.cleanup.close()

    def variant(self, **changes: Any) -> Trial:
        """The same example with some of its job changed. A new `dtype` keeps the values."""
        job = replace(self.job, **changes)
        if job.dtype != self.job.dtype:
            job = replace(job, inputs=job.inputs.map(lambda _, tensor: rounded(tensor, job.dtype)), output_grads={})
        plain_pass = job.case is self.job.case and job.checks == ("forward",) and not (job.trace or job.probe)
        return Trial(self.backend, job, self._shared if plain_pass and job.dtype == self.job.dtype else None)

    def observe(self, **changes: Any) -> list[Observation]:
        """Load and run a fresh candidate."""
        job, backend = replace(self.job, **changes), self.backend
        with code_unchanged(self.reference):
            try:
                candidate = backend.load_candidate(job)
            except BaseException as error:
                raise as_run_error(error, f"Loading the candidate on the backend {backend.name!r}") from None
            try:
                observations = backend.run(candidate, job)
            except BaseException as error:
                raise as_run_error(error, "The candidate") from None
        del candidate
        if self.is_large:
            gc.collect()
        if not (
            isinstance(observations, Sequence)
            and observations
            and all(isinstance(o, Observation) for o in observations)
        ):
            raise RunError(
                f"{type(backend).__name__}.run of the backend {backend.name!r} returned {observations!r:.80}. "
                "It must return a list with one Observation per rank."
            )
        return list(observations)

    def judge(self, observations: list[Observation] | None = None) -> list[Comparison]:
        self.observations = observations or self.observe()
        self.comparisons = self.backend.compare(self)
        self.drew_otherwise = bool(self.baseline.random and self.mismatches) and not self._outputs_show_same_draws()
        return self.comparisons

    def _outputs_show_same_draws(self) -> bool:
        """Whether the outputs agree, though they would not under other random numbers."""
        forward = [comparison.passed for comparison in self.comparisons if comparison.check == "forward"]
        if not (forward and all(forward)):
            return False
        job = replace(self.job, attempt=self.job.attempt + 1, checks=("forward",), output_grads={})
        other = Baseline(self.reference, job, Noise())
        return other.random == self.baseline.random and any(
            isinstance(expected := self.baseline.expected[path], Expected)
            and (real.shape != expected.real.shape or expected.exceeds(expected.error_of(real)))
            for path, real in other.outputs().items()
            if path in self.baseline.expected
        )

    @property
    def mismatches(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if not comparison.passed]

    def failing_pairs(self) -> list[Pair]:
        failing = {(c.check, c.tensor, tuple(c.ranks)) for c in self.mismatches}
        return [pair for pair in self.pairs if (pair.check, pair.path, pair.copy.ranks) in failing]

    def run_checks(self) -> list[Comparison]:
        """What `Backend.compare` does by default."""
        found, pairings = self._collect(), match_routes(self.observations, self.baseline)
        differs = any(routing.wrong for routing in pairings[0]) or any(pair.excess() > 1 for pair in self.pairs)
        if differs and self.baseline.choices.made:
            self.follow(self._choices(pairings))
            found, pairings = self._collect(), match_routes(self.observations, self.baseline)
        widen_budgets(self.pairs, self.baseline)
        if any(pair.tolerance is None for pair in self.pairs):
            self.baseline.measure_steps()
        comparisons = [item.comparison() if isinstance(item, Pair) else item for item in found]
        self.routings, notes = sift(pairings[0], failing=not all(comparison.passed for comparison in comparisons))
        self.notes += notes
        return [*(routing.comparison(self.job.checks[0]) for routing in self.routings), *comparisons]

    def follow(self, choices: Sequence[torch.Tensor]) -> None:
        """Run the reference again, making the candidate's `choices` wherever they are near-ties."""
        self.baseline = Baseline(self.reference, self.job, self.noise, choices)

    def again(self, **changes: Any) -> Trial:
        """A copy with the `pairs` of another run of the candidate, which are not judged."""
        other = copy.copy(self)
        other.job = replace(self.job, checks=tuple(c for c in self.job.checks if c in ("forward", "backward")))
        other.observations = other.observe(**changes)
        other._collect()
        return other

    def _collect(self) -> list[Pair | Comparison]:
        found = [item for name in self.job.checks for item in CHECKS[name].compare(self)]
        self.pairs = [item for item in found if isinstance(item, Pair)]
        return found

    def _choices(self, pairings: Sequence[Sequence[Routing]]) -> list[torch.Tensor]:
        """Whatever shows what the candidate chose: its routes, its integer outputs, and its calls of top-k."""
        calls: list[torch.Tensor] = []
        with contextlib.suppress(RunError):
            calls = over_ranks([run.choices for run in self.observe(probe=True, output_grads={})])
        outputs = [[o.local if isinstance(o, Piece) else o for o in run.outputs.values()] for run in self.observations]
        integers = [[o for o in run if getattr(o, "dtype", None) in (torch.int32, torch.int64)] for run in outputs]
        # The calls are in the order of the reference's own, so they are kept where they show the same.
        direct = proposed(pairings[0]) + over_ranks(integers)
        direct = [one for one in direct if not any(torch.equal(one.flatten(), call.flatten()) for call in calls)]
        # Where many tokens flip at once, the right pairing looks best only after the reference has followed it.
        return [*direct, *calls, *(routes for pairing in pairings[1:] for routes in proposed(pairing))]
