"""A reference that computes outside torch, as in NumPy. Its truth is not known, and a more exact port must not fail."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parity.common.dtypes import rounding_unit
from parity.examples.seeds import generator
from parity.trace.execution import Execution
from parity.trace.job import Job
from parity.trace.model import Model

_WAYS_OUT = ("numpy", "__array__", "__dlpack__", "tolist", "data_ptr")
_NUDGED_RUNS = 2


class _Exits(TorchFunctionMode):
    way: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _WAYS_OUT and args[0].is_floating_point():
            self.way = self.way or f"Tensor.{name}"
        return func(*args, **(kwargs or {}))


class _Search(Execution):
    side = "reference"
    exits: _Exits

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.exits:
            return super()._call(args, kwargs)


def way_out_of_torch(reference: Model, job: Job) -> str | None:
    """The first method by which floating values leave torch in a forward pass, if any do."""
    search = _Search(reference, job)
    search.exits = _Exits()
    with contextlib.suppress(Exception), search, torch.compiler.set_stance("force_eager"):
        search.forward()
    return search.exits.way


def jobs_that_round_otherwise(job: Job) -> Iterator[Job]:
    """The same in float64, which foreign code may or may not follow, and with inputs that differ in their last bit."""
    yield replace(job.in_dtype(torch.float64), cast_buffers=True)

    def nudged(run: int, path: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        steps = torch.randint(-1, 2, tensor.shape, generator=generator(job.seed + run, f"nudge {path}"))
        return (tensor.double() * (1 + 2 * rounding_unit(tensor.dtype) * steps.to(tensor.device).double())).to(tensor)

    for run in range(_NUDGED_RUNS):
        yield replace(job, inputs=job.inputs.map(partial(nudged, run)))
