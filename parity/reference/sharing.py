"""Lets the backends of a suite share the reference's runs."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from parity.limits import limit
from parity.observations.job import Job
from parity.observations.subject import Subject, is_plain
from parity.reference.baseline import Baseline
from parity.suite.budgets import Noise
from parity.suite.factories import asks_for

_SHARE_OF_MEMORY = 1 / 8
# An example's weights and inputs are held with the gradient of each, and its truth.
_HELD_PER_BYTE = 3


@dataclass
class _Entry:
    given: dict[str, Any]
    baseline: Baseline


class SharedBaselines:
    """The baselines of one case, dtype and grid point. Turn `keeping` off when no further backend will ask."""

    def __init__(self) -> None:
        self.keeping = True
        self._entries: dict[Hashable, list[_Entry]] = {}
        self._bytes = 0

    def clear(self) -> None:
        self._entries, self._bytes = {}, 0

    def baseline(self, reference: Subject, job: Job, noise: Noise, backend_sizes: Collection[str]) -> Baseline:
        """As `Baseline(reference, job, noise)`. A verdict never depends on whether an earlier run was found."""
        factories = [job.case.reference, *filter(callable, [job.case.inputs])]
        options = tuple(
            (name, value)
            for name, value in job.options.items()
            if type(value) is int and (name not in backend_sizes or any(asks_for(f, name) for f in factories))
        )
        key = options, job.seed, "backward" in job.checks, job.cast_buffers, noise.output_dtype
        given = {f"weight {name}": t for name, t in reference.state().items()} | dict(job.inputs.leaves())
        for entry in self._entries.get(key, ()):
            if entry.given.keys() == given.keys() and all(_same(entry.given[name], given[name]) for name in given):
                return entry.baseline.for_another(reference, job, noise)
        baseline = Baseline(reference, job, Noise(output_dtype=noise.output_dtype), draw=False)
        tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]
        if self.keeping and all(map(is_plain, tensors)):
            size = _HELD_PER_BYTE * sum(t.nbytes for t in (*tensors, *baseline.outputs().values()))
            if self._bytes + size <= _SHARE_OF_MEMORY * limit("memory"):
                self._entries.setdefault(key, []).append(_Entry(given, baseline))
                self._bytes += size
        return baseline.for_another(reference, job, noise)


def _same(a: object, b: object) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return is_plain(b) and (a.dtype, a.device, a.stride()) == (b.dtype, b.device, b.stride()) and torch.equal(a, b)
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes) and a == b)
