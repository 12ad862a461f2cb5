"""One point in a suite's space of shapes."""

import bisect
import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parity.common.errors import InvalidArgument
from parity.suite.dims import Sizes, allowed_values

_MOST_VALUES = 1024


@dataclass(frozen=True)
class Example:
    """The value of each dim, and the seed that every weight, input and incoming gradient is drawn from."""

    dims: Mapping[str, int]
    seed: int

    @property
    def size(self) -> tuple[int, int]:
        return math.prod(value or 1 for value in self.dims.values()), sum(self.dims.values())

    def as_dict(self) -> dict[str, int]:
        return {**self.dims, "seed": self.seed}


@dataclass(frozen=True)
class Space:
    """The dims of a suite, with the grid options and backend sizes that they may be multiples of."""

    dims: Mapping[str, Sizes]
    known: Mapping[str, Any]
    world_sizes: Sequence[int] = (1,)
    """Those of all the suite's backends, so that each draws the same sizes and they can share the reference's runs."""

    def pick(self, choose: Callable[[Sequence[int]], int], given: Mapping[str, int] | None = None) -> dict[str, int]:
        """Settle the dims in order: the `given` ones as they are, the rest by choosing among the allowed values."""
        dims: dict[str, int] = {}
        for name, sizes in self.dims.items():
            if given and name in given:
                dims[name] = given[name]
            else:
                dims[name] = choose(allowed_values(name, sizes, {**self.known, **dims}))
        return dims

    def pinned(self, given: Mapping[str, int], seed: int) -> Example:
        """Dims that are not `given` take their smallest value."""
        return Example(self.pick(lambda values: values[0], given), given.get("seed", seed))

    def enlarged(self, example: Example) -> Example:
        """`example` with each dim raised to a few elements, since a 1 x 1 tensor shows no pattern."""
        large = {name: value for name, value in example.dims.items() if value >= 6}
        try:
            dims = self.pick(lambda values: next((value for value in values if value >= 6), values[-1]))
        except InvalidArgument:
            return example
        # A dim that depends on a raised one may keep its value only if that is still allowed.
        for name, value in large.items():
            if value > dims[name] and self._allows({**dims, name: value}):
                dims[name] = value
        return Example(dims, example.seed)

    def resized(self, example: Example, names: Collection[str], larger: bool) -> dict[str, int]:
        """The dims of `example`, with those in `names` about halved or doubled, as far as their ranges allow."""
        dims = dict(example.dims)
        for name in names:
            with contextlib.suppress(InvalidArgument):
                allowed, size = allowed_values(name, self.dims[name], {**self.known, **dims}), dims[name]
                at = (
                    bisect.bisect_left(allowed, 2 * size + 1) if larger else bisect.bisect_right(allowed, size // 2) - 1
                )
                other = allowed[min(max(at, 0), len(allowed) - 1)]
                if (
                    other != size
                    and (other > size) == larger
                    and (self._allows({**dims, name: other}) or not self._allows(dims))
                ):
                    dims[name] = other
        return dims

    def largest(self, names: Collection[str]) -> dict[str, int] | None:
        """The dims in `names` at their largest, and the others at a few elements. None if there is no choice."""
        with contextlib.suppress(InvalidArgument):
            small = self.enlarged(self.pinned({}, 0)).dims
            dims = self.pick(lambda values: values[-1], {name: small[name] for name in small if name not in names})
            return dims if self._allows(dims) and any(self.with_smaller(dims, name) for name in names) else None
        return None

    def with_smaller(self, dims: Mapping[str, int], name: str) -> list[dict[str, int]]:
        """`dims` with smaller values of one of them, ascending. Of many values, only some are taken."""
        values = allowed_values(name, self.dims[name], {**self.known, **dims})
        values = values[: bisect.bisect_left(values, dims[name]) : 1 + len(values) // _MOST_VALUES]
        return [smaller for value in values if self._allows(smaller := {**dims, name: value})]

    def _allows(self, dims: Mapping[str, int]) -> bool:
        try:
            return all(dims[n] in allowed_values(n, sizes, {**self.known, **dims}) for n, sizes in self.dims.items())
        except InvalidArgument:
            return False
