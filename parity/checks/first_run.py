"""Builds the reference of one example, and runs it for the first time."""

from dataclasses import replace

import torch

from parity.checks.placement import reference_device, require_room_on_gpus
from parity.checks.runner import Runner
from parity.checks.runtime import Runtime
from parity.checks.triggers import with_triggers
from parity.common.errors import RunError, as_run_error
from parity.common.keys import RESULTS
from parity.examples.strides import laid_out
from parity.examples.variations import REPEATED_CALLS, strides_of
from parity.examples.weights import to_candidate
from parity.reference.cache import OracleCache
from parity.reference.oracle import Oracle
from parity.trace.job import Job
from parity.trace.lazy import LazyWeights
from parity.trace.loading import Prebuilt, require_room_for, survey
from parity.trace.model import Model


class LazyReference(Exception):
    """The reference has its weights on disk, so that it cannot be run whole."""

    def __init__(self, model: Model) -> None:
        self.model = model


def start_runner(backend: Runtime, job: Job, cache: OracleCache | None = None) -> Runner:
    """Build the reference and run it once. That completes the job, since gradients take the outputs' shapes."""
    # A backend that loads the reference in its own way may get other results from it.
    cache = cache if cache and type(backend).load_reference is Runtime.load_reference else OracleCache()
    job = replace(job, reference_device=reference_device(backend, job))
    try:
        return _first_run(backend, job, cache)
    except RunError as error:
        if job.cast_buffers or job.dtype in (None, torch.float32) or not error.shrinkable:
            raise
        try:
            runner = _first_run(backend, replace(job, cast_buffers=True), cache)
        except RunError:
            raise error from None
    note = "All buffers were cast to the tested dtype, because the reference cannot run otherwise."
    return replace(runner, notes=(*runner.notes, note))


def _first_run(backend: Runtime, job: Job, cache: OracleCache) -> Runner:
    reference, job, notes = _load_reference(backend, job)
    try:
        job = backend.fitted(job, reference.modules)
        noise = backend.noise_for(job, reference.modules) | job.case.noise
    except BaseException as error:
        raise as_run_error(error, f"Loading the candidate on the backend {backend.name!r}") from None
    try:
        job = with_triggers(backend, reference, job, noise)
    except BaseException:
        reference.cleanup.close()
        raise
    assumes_no_state = "backward" in job.checks and bool(REPEATED_CALLS & {*job.variation})
    # Training is judged on a later run that follows the candidate, so this one need only show that a step works.
    first = replace(job.without_earlier_calls() if assumes_no_state else job, later_inputs=())
    oracle = cache.oracle(reference, first, noise, backend.sizes)
    job = _completed(job, oracle)
    runner = Runner(backend, job, reference, noise, oracle, cache, assumes_no_state=assumes_no_state, notes=notes)
    has_state = any(name in oracle.expected.weights for name in oracle.expected.overwritten)
    return runner.with_earlier_calls() if assumes_no_state and has_state else runner


def _load_reference(backend: Runtime, job: Job) -> tuple[Model, Job, tuple[str, ...]]:
    """The reference, the job with its weights, and notes on those."""
    notes: tuple[str, ...] = ()
    try:
        reference = backend.load_reference(job)
        is_lazy = not reference.is_streamed and LazyWeights.of(reference.modules)
        if not (is_lazy or isinstance(job.case.reference, Prebuilt)):
            found = survey(job, reference)
            job = replace(job, weights=reference.weights(), cached_reference=found.is_cached)
            if reference.parameters and not (found.redrawn or backend.inspects):
                notes = ("The reference's own weights were used, not redrawn.",)
    except BaseException as error:
        raise as_run_error(error, "The reference's factory", of_reference=True) from None
    if is_lazy and job.is_training:
        raise RunError("A lazy reference cannot be trained, since it holds only one block at a time. Load it whole.")
    if is_lazy:
        raise LazyReference(reference)
    if "backward" in job.checks or not reference.is_streamed:
        require_room_for(reference.parameters.values(), job.has_gradients)
    require_room_on_gpus(backend, job, reference)
    return reference, job, notes


def _completed(job: Job, oracle: Oracle) -> Job:
    """The job with what only a run of the reference can tell."""
    results = oracle.expected.tensors(*RESULTS)
    tensors = job.inputs.tensors() | {str(key): tensor for key, tensor in results.items()}
    if job.case.layout:
        tensors |= to_candidate(job.weights, job.case.weights)
    how = strides_of(job.variation, "gradients")
    return replace(
        job,
        output_grads={p: laid_out(g, None if how == "expanded" else how) for p, g in oracle.job.output_grads.items()},
        constants=oracle.job.constants,
        shapes={path: tuple(tensor.shape) for path, tensor in tensors.items()},
        dtypes={str(key): tensor.dtype for key, tensor in results.items()},
        changed=tuple(key.path for key in results if key.role == "after_call"),
    )
