"""Runs the two sides of one example, as often as judging and diagnosing it take."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from parity.checks.runtime import Runtime
from parity.common.errors import RunError, Skip, as_run_error
from parity.common.keys import IN_A_STEP, RESULTS
from parity.common.scratch import ScratchFolder
from parity.matching.outputs import with_reference_names
from parity.matching.rules import Rules
from parity.matching.seen import Seen, gather
from parity.reference.cache import OracleCache
from parity.reference.expectations import Expectations
from parity.reference.oracle import Oracle, run_reference
from parity.suite.budgets import Noise
from parity.trace.job import Job
from parity.trace.model import Model
from parity.trace.observation import Observation
from parity.trace.patches import code_unchanged
from parity.trace.pins import NO_PINS, Pins

_LARGE_BYTES = 2**27


@dataclass(frozen=True)
class Runner:
    """A job, and the `oracle` with what the reference gave for it under these `pins`.

    A runner never changes. Only the budgets in its oracle widen, as rounding samples are taken.
    """

    backend: Runtime
    job: Job
    reference: Model
    noise: Noise
    oracle: Oracle
    cache: OracleCache
    pins: Pins = NO_PINS
    assumes_no_state: bool = False
    """The reference skips the job's earlier calls, since most give the same on every call. A mismatch ends that."""
    notes: tuple[str, ...] = ()

    @property
    def expected(self) -> Expectations:
        return self.oracle.expected

    @cached_property
    def rules(self) -> Rules:
        return Rules.of(self.job, self.noise)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype under test, also where the models were left in their own."""
        tensors = (*self.reference.parameters.values(), *self.job.inputs.tensors().values())
        return self.job.dtype or next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)

    @property
    def is_large(self) -> bool:
        """Whether to free its garbage at once. Python's collector counts objects, and is blind to tensors' sizes."""
        tensors = (*self.reference.parameters.values(), *self.expected.tensors(*RESULTS, *IN_A_STEP).values())
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors) > _LARGE_BYTES

    def with_job(self, **changes: Any) -> Self:
        """The same with another job. The reference does not run for that until it is asked to."""
        return replace(self, job=replace(self.job, **changes))

    def following(self, pins: Pins) -> Self:
        """Run the reference again under other `pins`."""
        return replace(self, pins=pins, oracle=run_reference(self.reference, self.reference_job(), self.noise, pins))

    def with_earlier_calls(self) -> Self:
        """Have the reference make every call that the candidate makes."""
        return replace(self, assumes_no_state=False).following(self.pins)

    def run_reference(self, choices: Sequence[torch.Tensor] | None = None, **changes: Any) -> Oracle:
        """A run on the side, with these `changes` to the job. At near-ties it follows only the given `choices`."""
        return self.with_job(**changes).following(replace(self.pins, choices=choices)).oracle

    def reference_job(self) -> Job:
        return self.job.without_earlier_calls() if self.assumes_no_state else self.job

    def observe(self, **changes: Any) -> list[Observation]:
        """Load and run a fresh candidate, with these `changes` to the job."""
        job = replace(self.job, **changes)
        if job.reference_device is not None and self.is_large:
            # The candidate may run in another process, to which this one's cached memory is lost.
            torch.cuda.empty_cache()
        with code_unchanged(self.reference):
            observations = (_resumed if "resume" in job.checks else observe)(self.backend, job)
        if self.is_large:
            gc.collect()
        return [with_reference_names(o, self.expected, self.rules) if o.has_own_names else o for o in observations]

    def gather(self, observed: Sequence[Observation]) -> Seen:
        return gather(observed, self.expected, self.job.case.weights)

    def close(self) -> None:
        self.reference.cleanup.close()


def _resumed(backend: Runtime, job: Job) -> list[Observation]:
    """Train and save, then load that into a new candidate, which may be on another backend, and train on."""
    other: Runtime = getattr(job.case.training, "resume_on", None) or backend
    if why := other.unavailable():
        raise Skip(why)
    with ScratchFolder("checkpoint") as folder:
        saved = observe(backend, replace(job, save_to=str(folder)))
        try:
            resumed = observe(other, replace(job, load_from=str(folder), options={**job.options, **other.sizes}))
        finally:
            if other is not backend:
                other.finish()
    resumed[0].before_saving = saved
    return resumed


def observe(backend: Runtime, job: Job) -> list[Observation]:
    try:
        candidate = backend.load_candidate(job)
    except BaseException as error:
        raise as_run_error(error, f"Loading the candidate on the backend {backend.name!r}") from None
    try:
        observations = backend.run(candidate, job)
    except BaseException as error:
        raise as_run_error(error, "The candidate") from None
    if not (
        isinstance(observations, Sequence) and observations and all(isinstance(o, Observation) for o in observations)
    ):
        raise RunError(
            f"{type(backend).__name__}.run of the backend {backend.name!r} returned {observations!r:.80}. "
            "It must return a list with one Observation per rank."
        )
    return list(observations)
