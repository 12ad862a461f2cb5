"""Finds the inputs that the reference hands straight to a softmax, where real models put minus infinity."""

from collections.abc import Mapping
from typing import Any

import torch

from parity.common.paths import Inputs
from parity.common.torch_internals import DispatchMode
from parity.examples.hard_values import with_minus_infinity
from parity.reference import ops
from parity.reference.probing import probe
from parity.reference.products import run_op
from parity.reference.twin_calls import tensors_in
from parity.trace.job import Job
from parity.trace.model import Model, is_plain

_SOFTMAXES = frozenset({"_softmax", "_safe_softmax", "_log_softmax", "logsumexp", "logcumsumexp"})
_COPIES = frozenset({"_to_copy", "clone"})


class _Uses(DispatchMode):
    """Follows some inputs through views and casts, and notes what else reads them."""

    def __init__(self, inputs: dict[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._inputs = inputs
        self._sources = {tensor.untyped_storage(): path for path, tensor in inputs.items()}
        self.dims: dict[str, int] = {}
        self.used_otherwise: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, result = ops.describe(func), run_op(func, args, kwargs or {})
        for operand in filter(is_plain, tensors_in([args, [*(kwargs or {}).values()]])):
            if op.passive or (path := self._sources.get(operand.untyped_storage())) is None:
                continue
            if op.name in _COPIES:
                self._sources[result.untyped_storage()] = path
            elif op.name in _SOFTMAXES:
                dim = op.bind(args, kwargs or {})["dim"]
                self.dims[path] = dim if isinstance(dim, int) else dim[-1]
                self.dims[path] = self.dims[path] if operand.shape == self._inputs[path].shape else -1
            else:
                self.used_otherwise.add(path)
        return result


def masked_inputs(reference: Model, job: Job) -> Inputs | None:
    """The job's inputs with minus infinity in those that only a softmax reads, or None if there are none such."""
    runs: list[_Uses] = []

    def watch(inputs: Mapping[str, torch.Tensor]) -> _Uses:
        runs.append(_Uses({path: inputs[path] for path in job.unbounded if inputs[path].ndim and inputs[path].numel()}))
        return runs[-1]

    probe(reference, job, watch)
    dims = {path: dim for path, dim in runs[-1].dims.items() if path not in runs[-1].used_otherwise}
    masked = job.inputs.map(lambda path, t: with_minus_infinity(t, dims[path], job.seed, path) if path in dims else t)
    return masked if dims else None
