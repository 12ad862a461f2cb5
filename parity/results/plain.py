"""Dataclasses to JSON values and back. The way back checks types, since the values may come from any file."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def to_plain(value: Any) -> Any:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, dict | Mapping):
        return {to_plain(str(key)): to_plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return str(value).encode(errors="replace").decode()


def from_plain(kind: type[T], value: object) -> T:
    """Raises a ValueError that gives the path to the first value that does not fit. A null field counts as absent."""
    # The interpreter of `parity check --python` imports this module, and need not have msgspec.
    import msgspec

    if isinstance(value, Mapping):
        value = {name: item for name, item in value.items() if item is not None}
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
