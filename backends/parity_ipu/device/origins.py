"""Which element of the reference's weights each element of a variable holds.

A layer's `hf_mapping` goes through NumPy, so it cannot be differentiated. It is run on weights whose values spell out
their own positions instead, a few bits at a time so that float16 holds them. `to_hf` has no part in this, so a
fault in it can neither hide a wrong gradient nor fail a right one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Mapping

import numpy as np

if TYPE_CHECKING:
    from .request import Array

_BITS = 6


class Origins:
    """Each element of a variable is taken to be `offset + scale * weight[position]`, which is then put to the test."""

    def __init__(self, mapping: Callable[[Mapping[str, Array]], dict[str, Array]], weights: Mapping[str, Array]):
        self._weights = {name: weight for name, weight in weights.items() if weight.dtype.kind == "f"}
        self._ends = np.cumsum([weight.size for weight in self._weights.values()])
        flat = np.concatenate([weight.ravel() for weight in self._weights.values()])

        def mapped(values: Array) -> dict[str, Array]:
            return {name: data.astype(np.float64) for name, data in mapping({**weights, **self._split(values)}).items()}

        with np.errstate(all="ignore"):
            offsets = mapped(np.zeros_like(flat))
            self._scales = {name: ones - offsets[name] for name, ones in mapped(np.ones_like(flat)).items()}
            self._positions = {name: np.zeros(offset.shape, np.int64) for name, offset in offsets.items()}
            for shift in range(0, flat.size.bit_length(), _BITS):
                for name, data in mapped((np.arange(flat.size) >> shift) % 2**_BITS).items():
                    digits = np.nan_to_num((data - offsets[name]) / self._scales[name], posinf=0, neginf=0)
                    self._positions[name] += np.rint(digits).astype(np.int64) << shift
        self.untraced: list[str] = []
        """The variables that mix several elements of the weights, or that are no linear function of one."""
        for name, data in mapping(weights).items():
            self._positions[name] = self._positions[name].clip(0, flat.size - 1)
            term, kind = self._scales[name] * flat[self._positions[name]], np.finfo(np.result_type(data, np.float16))
            slack = 4 * float(kind.eps) * (abs(term) + abs(offsets[name]) + float(kind.tiny))
            if not np.all(abs(offsets[name] + term - data) <= slack):
                self.untraced.append(name)

    def _split(self, flat: Array) -> dict[str, Array]:
        pieces = zip(self._weights.items(), np.split(flat, self._ends[:-1]))
        return {name: piece.reshape(weight.shape).astype(weight.dtype) for (name, weight), piece in pieces}

    def sources(self, variable: str) -> set[str]:
        """The weights that this variable holds elements of."""
        held = self._positions[variable][self._scales[variable] != 0]
        return {list(self._weights)[index] for index in np.unique(np.searchsorted(self._ends, held, side="right"))}

    def gradients(self, grads: Mapping[str, Array]) -> dict[str, Array]:
        """The weights' gradients from the variables'. An element that several shards hold gets the sum of theirs."""
        total = np.zeros(self._ends[-1])
        for name, grad in grads.items():
            held = self._scales[name] != 0
            total += np.bincount(self._positions[name][held], (self._scales[name] * grad)[held], total.size)
        return self._split(total)
