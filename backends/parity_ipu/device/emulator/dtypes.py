"""PopXL's element types, and how host data is converted to them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import NotEmulated, Strict

if TYPE_CHECKING:
    Array = np.ndarray[Any, Any]

_NARROWED = {"float64": "float32", "int64": "int32", "uint64": "uint32"}


class dtype(Strict):
    def __init__(self, name: str) -> None:
        self.name, self.is_floating_point, self.is_int = name, "float" in name, "int" in name

    @staticmethod
    def as_dtype(type_value: Any) -> dtype:
        described = type_value.dtype if isinstance(type_value, np.ndarray) else type_value
        try:
            name = "float32" if described is float else np.dtype(described).name
        except TypeError:
            name = str(described)
        if name.startswith(("complex", "float8_1")):
            raise NotEmulated(f"The dtype {name}")
        if name not in DTYPES:
            raise ValueError(f"PopXL has no dtype for {described!r}.")
        return DTYPES[name]

    def as_numpy(self) -> np.dtype[Any]:
        return np.dtype(self.name)

    def __repr__(self) -> str:
        return f"popxl.{self.name}"


_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = {name: dtype(name) for name in ("bool", "float16", "float32", "float64", *_INTEGERS)}


def narrowed(array: Array) -> Array:
    return array.astype(_NARROWED.get(array.dtype.name, array.dtype), copy=False)


def host_array(data: Any, kind: dtype | None, downcast: bool, *float8_options: object) -> tuple[Array, dtype]:
    """A copy of `data`, and its dtype. Given no dtype, 64-bit data is narrowed in silence."""
    if any(option is not None for option in float8_options):
        raise RuntimeError("log2_scale and nan_on_overflow apply only to float8 data.")
    array = np.array(data, dtype=None if kind is None else kind.as_numpy())
    array = narrowed(array) if kind is None and downcast else array
    return array, dtype.as_dtype(array)
