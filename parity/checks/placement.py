"""Where the two sides of an example run, and whether they fit there."""

import re

import torch

from parity.checks.runtime import Runtime
from parity.common.errors import Skip
from parity.trace.devices import require_gpu_memory, unavailable_device
from parity.trace.job import Job
from parity.trace.loading import Prebuilt
from parity.trace.model import Model, is_plain


def _candidates_gpu(backend: Runtime, job: Job) -> torch.device | None:
    """The GPU of this machine that the candidate is known to run on, before it has run."""
    name = backend.details().get("device")
    if name is None and isinstance(job.case.candidate, Prebuilt):
        tensors = [*job.case.candidate.model.parameters.values(), *job.inputs.tensors().values()]
        name = next((str(tensor.device) for tensor in tensors if tensor.is_cuda), None)
    gpu = torch.device(name) if isinstance(name, str) and re.fullmatch(r"cuda(:\d+)?", name) else None
    return None if gpu is None or unavailable_device(gpu) else gpu


def reference_device(backend: Runtime, job: Job) -> str | None:
    """Where to move the reference, or None to leave it where it is.

    Autocast narrows other ops on CUDA than on the CPU, so its rounding can be measured only on the candidate's device.
    """
    if job.case.reference_device is None:
        gpu = _candidates_gpu(backend, job) if (backend.noise | job.case.noise).autocast else None
        return None if gpu is None else str(gpu)
    if why := unavailable_device(torch.device(job.case.reference_device)):
        raise Skip(f"for the reference, {why}")
    return str(torch.device(job.case.reference_device))


def require_room_on_gpus(backend: Runtime, job: Job, reference: Model) -> None:
    """The sides take turns on a GPU. Each holds its weights and their gradients, and the reference a float64 twin."""
    weights = list({id(weight): weight for weight in reference.parameters.values() if is_plain(weight)}.values())
    needed = sum(weight.nbytes * (1 + ("backward" in job.checks and weight.requires_grad)) for weight in weights)
    parameters = f"{sum(weight.numel() for weight in weights):,} parameters"
    if job.reference_device is not None:
        twin = 8 * max((weight.numel() for weight in weights), default=0)
        require_gpu_memory(needed + twin, f"The reference has {parameters}", torch.device(job.reference_device))
    if (gpu := _candidates_gpu(backend, job)) is not None and not job.case.noise.weights:
        ranks = backend.sizes.get("world_size", 1)
        cards = ranks if "hosts" in backend.details() else min(ranks, torch.cuda.device_count())
        require_gpu_memory(needed // cards, f"The candidate has {parameters} on {cards} GPU(s)", gpu)
