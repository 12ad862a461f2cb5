"""The sizes that a suite draws."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from parity.common.errors import InvalidArgument

_MOST_LISTED = 10**6


def is_size(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


@dataclass(frozen=True)
class Dim:
    """A size from `low` to `high`, both included.

    `multiple_of` is a number, a name (an earlier dim, a grid option, or a backend's size such as "world_size"), or a
    tuple of those, which stands for their product.
    """

    low: int
    high: int
    _: KW_ONLY
    multiple_of: int | str | tuple[int | str, ...] = 1

    def __post_init__(self) -> None:
        if not (is_size(self.low) and is_size(self.high)):
            raise InvalidArgument(f"The bounds ({self.low!r}, {self.high!r}) must be whole numbers, 0 or more.")
        if self.low > self.high:
            raise InvalidArgument(f"The range ({self.low}, {self.high}) is empty. Put the smaller bound first.")
        if not all(isinstance(factor, str) or (is_size(factor) and factor) for factor in self.factors):
            raise InvalidArgument(f"multiple_of={self.multiple_of!r} must hold positive whole numbers or names.")
        self.values(dict.fromkeys(self.names, 1))

    @property
    def factors(self) -> tuple[int | str, ...]:
        return self.multiple_of if isinstance(self.multiple_of, tuple) else (self.multiple_of,)

    @property
    def names(self) -> list[str]:
        return [factor for factor in self.factors if isinstance(factor, str)]

    def values(self, known: Mapping[str, Any]) -> range:
        step = math.prod(known[factor] if isinstance(factor, str) else factor for factor in self.factors) or 1
        values = range(-(-self.low // step) * step, self.high + 1, step)
        if not values:
            raise InvalidArgument(
                f"The range ({self.low}, {self.high}) is empty: it holds no multiple of {step} "
                f"(multiple_of={self.multiple_of!r}). Widen the range."
            )
        return values


Sizes = Dim | list[int]


def as_sizes(name: str, given: object) -> Sizes:
    """Read one entry of a suite's `dims`."""
    try:
        if isinstance(given, Dim):
            return given
        if isinstance(given, int):
            return Dim(given, given)
        if isinstance(given, tuple) and len(given) == 2:
            return Dim(*given)
    except InvalidArgument as error:
        raise InvalidArgument(f"Dim {name!r}: {error}") from None
    if isinstance(given, range) and given[_MOST_LISTED:]:
        raise InvalidArgument(
            f"Dim {name!r} lists over {_MOST_LISTED:,} sizes. Give a (low, high) tuple or a parity.Dim."
        )
    if isinstance(given, list | range) and given and all(map(is_size, given)):
        return sorted(set(given))
    raise InvalidArgument(
        f"Dim {name!r} is {given!r}. Give a size, a (low, high) tuple, a parity.Dim, or a non-empty list of sizes."
    )


def allowed_values(name: str, sizes: Sizes, known: Mapping[str, Any]) -> Sequence[int]:
    """The values that a dim may take, ascending, once the names that it depends on are `known`."""
    try:
        return sizes.values(known) if isinstance(sizes, Dim) else sizes
    except InvalidArgument as error:
        raise InvalidArgument(f"Dim {name!r}: {error}") from None
