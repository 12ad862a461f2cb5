"""A reference that computes outside torch, as in NumPy. Its truth is not known, and a more exact port must not fail."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parity.common.dtypes import rounding_unit
from parity.common.keys import Key
from parity.examples.seeds import generator
from parity.trace.execution import Execution
from parity.trace.job import Job
from parity.trace.model import Model
from parity.trace.trace import Trace

_WAYS_OUT = ("numpy", "__array__", "__dlpack__", "tolist", "data_ptr")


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
    with contextlib.suppress(Exception), search:
        search.forward()
    return search.exits.way


def other_results(job: Job, keys: Collection[Key], run: Callable[[Job], Trace]) -> Iterator[dict[Key, torch.Tensor]]:
    """Estimates of the truth of these tensors, which are about as far from the real results as the truth is.

    One is a run in float64, which foreign code may or may not follow. The other is the mean of two runs on inputs that
    are moved in opposite directions: far enough to round otherwise, and too little for any curvature to show.
    """

    def moved(sign: int, path: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        steps = torch.rand(tensor.shape, generator=generator(job.seed, f"nudge {path}")).to(tensor.device) - 0.5
        return (tensor.double() * (1 + sign * math.sqrt(rounding_unit(tensor.dtype)) * steps.double())).to(tensor)

    wide = [replace(job.in_dtype(torch.float64), cast_buffers=True)]
    for jobs in (wide, [replace(job, inputs=job.inputs.map(partial(moved, sign))) for sign in (-1, 1)]):
        with contextlib.suppress(Exception):
            traces = [run(one) for one in jobs]
            yield {key: torch.stack([trace[key] for trace in traces]).double().mean(0) for key in keys}
