"""Why a run of the reference raised: an input has no derivative, or parity itself is at fault."""

import re
from dataclasses import replace

from parity.common.errors import RunError
from parity.reference.run import ReferenceRun
from parity.suite.budgets import Noise
from parity.trace.execution import wants_gradient
from parity.trace.job import Job
from parity.trace.model import Model

_NO_DERIVATIVE = re.compile(
    "not differentiable with respect|derivative for .* not implemented|automatic differentiation|"
    "cannot have requires_grad",
    re.IGNORECASE,
)


def _error_of(reference: Model, job: Job) -> Exception | None:
    """What the reference raises when its ops are watched but get no twins."""
    try:
        ReferenceRun(reference, job, None, Noise()).observe(lambda *_: None)
    except Exception as error:
        return error
    return None


def constant_inputs(reference: Model, job: Job, error: RunError) -> tuple[str, ...]:
    """If `error` says that torch has no derivative, the inputs for which that is so, such as a loss's class weights."""
    if job.constants or not _NO_DERIVATIVE.search(error.reason):
        return ()
    wanted = [path for path, tensor in job.inputs.tensors().items() if wants_gradient(job, path, tensor)]
    alone = {path: replace(job, constants=tuple({*wanted} - {path})) for path in wanted}
    return tuple(path for path in wanted if _NO_DERIVATIVE.search(str(_error_of(reference, alone[path]))))


def require_not_our_fault(reference: Model, job: Job, error: RunError) -> None:
    """If the reference raises `error` only with its float64 twins, then nothing is wrong with the reference."""
    if _error_of(reference, job) is None:
        raise RunError(
            f"parity failed to follow the reference in float64, though the reference runs by itself. This is a bug in "
            f"parity, and says nothing about the candidate. ({error.reason.removeprefix('The reference raised ')})",
            error.detail,
        )
