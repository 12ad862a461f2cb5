"""Runs the two sides of one example, as often as judging and diagnosing it take."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from parity.compare.outputs import with_reference_names
from parity.compare.rules import Rules
from parity.errors import RunError, Skip, as_run_error
from parity.examples.strides import laid_out
from parity.examples.variations import MINUS_INFINITY, REPEATED_CALLS, strides_of, without
from parity.examples.weights import to_candidate
from parity.execution.job import Job
from parity.execution.lazy import LazyWeights
from parity.execution.loading import Prebuilt, require_room_for, survey
from parity.execution.model import Model
from parity.execution.observation import Observation
from parity.execution.patches import code_unchanged
from parity.reference.adoption import Adoption
from parity.reference.cache import OracleCache
from parity.reference.oracle import Oracle
from parity.reference.record import Expectations
from parity.reference.softmax_inputs import masked_inputs
from parity.results.coverage import Gap
from parity.running.backend import Backend
from parity.running.placement import reference_device, require_room_on_gpus
from parity.scratch import ScratchFolder
from parity.suite.budgets import Noise

_LARGE_BYTES = 2**27


class LazyReference(Exception):
    """The reference has its weights on disk, so that it cannot be run whole."""

    def __init__(self, model: Model) -> None:
        self.model = model


class Runner:
    """Making one builds and runs the reference. `observe` runs the candidate."""

    def __init__(self, backend: Backend, job: Job, cache: OracleCache | None = None) -> None:
        self.backend = backend
        # A backend that loads the reference in its own way may get other results from it.
        self.cache = cache if cache and type(backend).load_reference is Backend.load_reference else OracleCache()
        self.notes: list[str] = []
        self.gaps: list[Gap] = []
        self.quantization: dict[str, Any] = {}
        """What a quantized candidate loses against the original weights."""
        self.adoption: Adoption | None = None
        """The candidate's values that the reference goes on from."""
        job = replace(job, reference_device=reference_device(backend, job))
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
            is_lazy = not self.reference.is_streamed and LazyWeights.of(self.reference.modules)
            if not (is_lazy or isinstance(job.case.reference, Prebuilt)):
                redrawn, cached = survey(job, self.reference)
                job = replace(job, weights=self.reference.weights(), cached_reference=cached)
                if self.reference.parameters and not redrawn:
                    self.notes[:] = ["The reference's own weights were used, not redrawn."]
        except BaseException as error:
            raise as_run_error(error, "The reference's factory") from None
        if is_lazy and job.is_training:
            raise RunError(
                "A lazy reference cannot be trained, since it holds only one block at a time. Load it whole."
            )
        if is_lazy:
            raise LazyReference(self.reference)
        if "backward" in job.checks or not self.reference.is_streamed:
            require_room_for(self.reference.parameters.values(), job.has_gradients)
        require_room_on_gpus(self.backend, job, self.reference)
        self.noise = self._backend_noise(job) | job.case.noise
        if MINUS_INFINITY in job.variation:
            try:
                masked = masked_inputs(self.reference, job)
            except Exception as error:
                raise as_run_error(error, "The reference") from None
            job = (
                replace(job, inputs=masked)
                if masked
                else replace(job, variation=without(job.variation, [MINUS_INFINITY]))
            )
        self.job = job
        self.assumes_no_state = "backward" in job.checks and bool(REPEATED_CALLS & {*job.variation})
        """The reference skips the earlier calls, since most give the same on every call. A mismatch ends that."""
        # Training is judged on a later run that follows the candidate, so this one need only show that a step works.
        first = self.reference_job(later_inputs=())
        self.oracle = self.cache.oracle(self.reference, first, self.noise, None, self.backend.sizes)
        tensors = job.inputs.tensors() | self.expected.output_tensors()
        if job.case.layout:
            tensors |= to_candidate(job.weights, job.case.weights)
        how = strides_of(job.variation, "gradients")
        self.job = replace(
            job,
            output_grads={
                p: laid_out(g, None if how == "expanded" else how) for p, g in self.oracle.job.output_grads.items()
            },
            constants=self.oracle.job.constants,
            shapes={path: tuple(t.shape) for path, t in tensors.items()},
        )
        if self.assumes_no_state and any(name in self.expected.weights for name in self.expected.overwritten):
            self.repeat_earlier_calls()

    def _backend_noise(self, job: Job) -> Noise:
        try:
            return self.backend.noise_for(job, self.reference.modules)
        except BaseException as error:
            raise as_run_error(error, f"Loading the candidate on the backend {self.backend.name!r}") from None

    def reference_job(self, **changes: Any) -> Job:
        job = replace(self.job, **changes)
        if not self.assumes_no_state:
            return job
        return replace(job, earlier=None, variation=without(job.variation, REPEATED_CALLS))

    def repeat_earlier_calls(self) -> None:
        """Have the reference make every call that the candidate makes."""
        self.assumes_no_state = False
        self.oracle = self.consult()

    @property
    def expected(self) -> Expectations:
        return self.oracle.expected

    @property
    def rules(self) -> Rules:
        rules = Rules.of(self.job.case, self.noise, self.job.dtype)
        return replace(rules, ignore=[*rules.ignore, *self.job.uncompared])

    @property
    def dtype(self) -> torch.dtype:
        """The dtype under test, also where the models were left in their own."""
        tensors = (*self.reference.parameters.values(), *self.job.inputs.tensors().values())
        return self.job.dtype or next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)

    @property
    def is_large(self) -> bool:
        """Whether to free its garbage at once. Python's collector counts objects, and is blind to tensors' sizes."""
        tensors = (*self.reference.parameters.values(), *self.expected.output_tensors().values())
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors) > _LARGE_BYTES

    def close(self) -> None:
        self.reference.cleanup.close()

    def changed_job(self, **changes: Any) -> Job:
        """The job with these changes. A new `dtype` keeps the values of the inputs."""
        job = replace(self.job, **changes)
        if job.dtype == self.job.dtype:
            return job
        return replace(job.in_dtype(job.dtype), output_grads={})

    def consult(self, proposals: Sequence[torch.Tensor] | None = None, **changes: Any) -> Oracle:
        """Run the reference again, on a changed job or following the candidate's `proposals` at near-ties."""
        return OracleCache().oracle(
            self.reference, self.reference_job(**changes), self.noise, proposals, (), self.adoption
        )

    def observe(self, **changes: Any) -> list[Observation]:
        """Load and run a fresh candidate."""
        job = replace(self.job, **changes)
        if job.reference_device is not None and self.is_large:
            # The candidate may run in another process, to which this one's cached memory is lost.
            torch.cuda.empty_cache()
        with code_unchanged(self.reference):
            observations = (_resumed if "resume" in job.checks else observe)(self.backend, job)
        if self.is_large:
            gc.collect()
        return [with_reference_names(o, self.expected, self.rules) if o.has_own_names else o for o in observations]


def _resumed(backend: Backend, job: Job) -> list[Observation]:
    """Train and save, then load that into a new candidate, which may be on another backend, and train on."""
    other: Backend = getattr(job.case.training, "resume_on", None) or backend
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


def observe(backend: Backend, job: Job) -> list[Observation]:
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
