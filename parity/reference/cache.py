"""Lets the backends of a suite share the reference's runs."""

from collections.abc import Collection, Hashable
from typing import Any

import torch

from parity.common.arrays import same_values
from parity.common.keys import RESULTS
from parity.common.limits import limit
from parity.examples.variations import CALL_BETWEEN, HARD_VALUES, TWO_PASSES
from parity.reference.oracle import Oracle
from parity.suite.budgets import Noise
from parity.suite.factories import asks_for
from parity.trace.job import Job
from parity.trace.model import Model, is_plain
from parity.trace.pins import NO_PINS

_SHARE_OF_MEMORY = 1 / 8
# An example's weights and inputs are held with the gradient of each, and its truth.
_HELD_PER_BYTE = 3


class OracleCache:
    """Hands out the oracles of one case, dtype and grid point, and keeps their runs while `keeping` is on.

    A verdict never depends on whether an earlier run was found.
    """

    def __init__(self, keeping: bool = False) -> None:
        self.keeping = keeping
        self._kept: dict[Hashable, list[tuple[dict[str, Any], Oracle]]] = {}
        self._bytes = 0

    def clear(self) -> None:
        self._kept, self._bytes = {}, 0

    def oracle(self, reference: Model, job: Job, noise: Noise, backend_sizes: Collection[str]) -> Oracle:
        """One without pins, since a run that follows one candidate is of no use to the next."""
        key = _key(job, backend_sizes), noise.output_dtype, job.reference_device
        given = {f"weight {name}": t for name, t in reference.state().items()} | dict(job.inputs.leaves())
        given |= {f"weight {name}": t for name, t in job.changed_weights.get("reference", {}).items()}
        given |= {f"earlier {path}": leaf for path, leaf in (job.earlier.leaves() if job.earlier else ())}
        for values, oracle in self._kept.get(key, ()):
            if values.keys() == given.keys() and all(_same(values[name], given[name]) for name in given):
                return oracle.for_candidate(reference, job, noise)
        oracle = Oracle(reference, job, noise, NO_PINS).run()
        tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]
        if self.keeping and all(map(is_plain, tensors)):
            size = _HELD_PER_BYTE * sum(
                t.nbytes for t in (*tensors, *oracle.expected.tensors(*RESULTS, "update").values())
            )
            if self._bytes + size <= _SHARE_OF_MEMORY * limit("memory"):
                self._kept.setdefault(key, []).append((given, oracle))
                self._bytes += size
        return oracle.for_candidate(reference, job, noise)


def _key(job: Job, backend_sizes: Collection[str]) -> Hashable:
    """A backend's sizes count only if the reference or its inputs depend on them."""
    factories = [job.case.reference, *filter(callable, [job.case.inputs])]
    options = tuple(
        (name, value)
        for name, value in job.options.items()
        if type(value) is int and (name not in backend_sizes or any(asks_for(f, name) for f in factories))
    )
    variation = frozenset(job.variation) & (HARD_VALUES | {TWO_PASSES, CALL_BETWEEN, "expanded gradients"})
    passes = "backward" in job.checks, job.is_training, job.may_be_undefined, job.has_hard_values
    return variation, job.case, options, job.seed, job.attempt, job.dtype, passes, job.cast_buffers


def _same(a: object, b: object) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        alike = is_plain(b) and (a.dtype, a.device, a.stride()) == (b.dtype, b.device, b.stride())
        return a is b or (alike and same_values(a, b))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes) and a == b)
