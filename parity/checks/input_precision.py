"""Finds the inputs that a model in half precision takes in full precision, and that rounding would destroy."""

import contextlib
from dataclasses import replace

import torch

from parity.checks.placement import reference_device
from parity.checks.runtime import Runtime
from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.common.paths import Inputs
from parity.examples.inputs import is_mask
from parity.reference.probing import probe
from parity.trace.job import Job
from parity.trace.lazy import LazyWeights
from parity.trace.model import Model


def needing_full_precision(backend: Runtime, job: Job, unrounded: Inputs) -> list[str]:
    """Such as a timestep of 981, which is 980 in bfloat16. `unrounded` has the job's inputs in float32 or wider."""
    tensors, exact = job.inputs.tensors(), unrounded.tensors()
    rounded = [
        path
        for path, tensor in tensors.items()
        if tensor.element_size() < exact[path].element_size() and tensor.numel() and not is_mask(path, tensor)
    ]
    kept: list[str] = []
    if candidates := [path for path in rounded if path not in job.unbounded]:
        # Whatever keeps the reference from running is reported by its first run.
        with contextlib.suppress(Exception), (reference := backend.load_reference(job)).cleanup:
            if not (reference.is_streamed or LazyWeights.of(reference.modules)):
                job = replace(job, reference_device=reference_device(backend, job))
                kept = [path for path in candidates if _is_destroyed(reference, job, path, exact[path])]
            if kept == rounded and not reference.parameters:
                return []  # Nothing would be left in the dtype that is to be tested.
    # Keys and values go with their queries, even into a reference that widens all three.
    others = {(tensors[path].ndim, tensors[path].shape[-1]) for path in {*rounded} - {*kept} if tensors[path].ndim > 1}
    return [path for path in kept if (tensors[path].ndim, *tensors[path].shape[-1:]) not in others]


def _is_destroyed(reference: Model, job: Job, path: str, exact: torch.Tensor) -> bool:
    def given(base: Job, value: torch.Tensor) -> dict[str, torch.Tensor]:
        return probe(reference, replace(base, inputs=base.inputs.map(lambda own, t: value if own == path else t)))

    half = job.inputs.tensors()[path]
    try:
        if [out.dtype for out in given(job, exact).values()] != [out.dtype for out in given(job, half).values()]:
            return False
    except Exception:
        return False  # The model does not take it in full precision.
    unit, wide = rounding_unit(half.dtype), replace(job.in_dtype(torch.float32), cast_buffers=True)
    signs = torch.randint(2, exact.shape, generator=torch.Generator().manual_seed(0)).to(exact.device) * 2 - 1
    before, after = given(wide, exact), given(wide, exact * (1 + unit * signs))
    return any(
        (after[name] - output).nan_to_num(0, 0, 0).norm()
        > margins.AMPLIFYING * unit * output.nan_to_num(0, 0, 0).norm()
        for name, output in before.items()
        if output.is_floating_point()
    )
