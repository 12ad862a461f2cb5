"""Runs a model to make a recording of it, and measures the budgets that later runs are held to."""

from dataclasses import replace

import torch

from parity.common.dtypes import name_of
from parity.common.errors import RunError
from parity.common.keys import BOUNDARIES, Key
from parity.recordings.environment import environment_of, sketches_of
from parity.recordings.recording import Budget, Recording
from parity.reference.expected import Expected, ExpectedExactly
from parity.reference.oracle import Oracle, run_reference
from parity.suite.budgets import Noise
from parity.trace.devices import CPU
from parity.trace.job import Job
from parity.trace.model import Model
from parity.trace.pins import NO_PINS, Pins
from parity.trace.trace import Trace


def device_of(model: Model, job: Job) -> torch.device:
    return next((t.device for t in (*model.state().values(), *job.inputs.tensors().values())), CPU)


def take(model: Model, job: Job) -> Recording:
    device = device_of(model, job)
    job = replace(job, reference_device=str(device))
    whole = _sampled(run_reference(model, job, Noise(), NO_PINS))
    job, values = whole.job, real_values(whole.expected.compared)
    floating = (t.dtype for t in (*model.parameters.values(), *job.inputs.tensors().values()) if t.is_floating_point())
    recording = Recording(
        inputs=job.inputs,
        output_grads=job.output_grads,
        values=values,
        budgets=_budgets(whole),
        choices=whole.plain_run(replace(job, probe=True)).observation.choices if whole.expected.choices.made else [],
        weights=sketches_of(model),
        environment=environment_of(model, device),
        dtype=name_of(job.dtype or next(floating, torch.float32)),
        is_cast=job.dtype is not None,
        has_call=job.case.call is not None,
        seed=job.seed,
        train=job.case.train,
        constants=list(job.constants),
    )
    if job.case.layers is not False and (boundaries := whole.boundaries().trace.having(*BOUNDARIES)):
        del whole
        spans = run_reference(model, replace(job, hooked=True), Noise(), Pins(values=boundaries))
        recording.values, recording.span_budgets = Trace(values | boundaries), _budgets(_sampled(spans))
    return recording


def real_values(expected: Trace) -> Trace:
    values = Trace()
    for key, one in expected.items():
        is_tensor = isinstance(one, Expected | ExpectedExactly)
        values[key] = float(one.real) if getattr(one, "number", False) else one.real if is_tensor else one
    return values


def _sampled(oracle: Oracle) -> Oracle:
    """A check takes more samples when it needs them. A later run cannot, so they are all taken now."""
    while not (oracle.exhausted if oracle.is_small else oracle.settled):
        oracle.sample_rounding()
    oracle.measure_floor()
    if cancelling := [e for e in oracle.expected.trace.values() if isinstance(e, Expected) and e.is_zero_in_theory()]:
        oracle.sample_rounding(only=cancelling)
    if oracle.unrepeatable:
        raise RunError(
            f"The model is not repeatable: two runs with the same inputs and seeds differ in {oracle.unrepeatable}. "
            "Remove its source of chance or of state."
        )
    return oracle


def _budgets(oracle: Oracle) -> dict[Key, Budget]:
    trace = oracle.expected.trace
    return {key: Budget.of(one) for key, one in trace.items() if isinstance(one, Expected | ExpectedExactly)}
