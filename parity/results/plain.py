"""Dataclasses to JSON values and back. The way back checks types, since the values may come from any file.

This uses the standard library alone, because jobs that only merge reports install nothing but Jinja2.
"""

import dataclasses
import functools
import math
import types
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from parity.common.errors import without_secrets

T = TypeVar("T")
_Reader = Callable[[Any], Any]
_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", list: "a list"}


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
        return {
            field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare
        }
    return without_secrets(str(value).encode(errors="replace").decode())


def from_plain(kind: type[T], value: object) -> T:
    """Raises a ValueError that gives the path to the first value that does not fit."""
    return cast(T, _reader(cast(Any, kind))(value))


def _expect(value: Any, kind: type) -> Any:
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{value!r:.40} is not {_WORDS.get(kind, 'an object')}")


def _within(name: str, read: _Reader, value: object) -> Any:
    try:
        return read(value)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


@functools.cache
def _reader(kind: Any) -> _Reader:
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin is Literal:
        return functools.partial(_one_of, parts)
    if origin is types.UnionType:
        present = _reader(parts[0])
        return lambda value: None if value is None else present(value)
    if origin is list:
        item = _reader(parts[0])
        return lambda value: [item(each) for each in _expect(value, list)]
    if origin is dict:
        entry = _reader(parts[1])
        return lambda value: {key: _within(key, entry, each) for key, each in _expect(value, dict).items()}
    if dataclasses.is_dataclass(kind):
        return _record(kind)
    return lambda value: _expect(value, kind)


def _one_of(choices: tuple[str, ...], value: object) -> object:
    if value not in choices:
        raise ValueError(f"{value!r:.40} is not one of {', '.join(choices)}")
    return value


def _record(kind: Any) -> _Reader:
    readers = {name: _reader(hint) for name, hint in get_type_hints(kind).items()}
    needed = [f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is dataclasses.MISSING]

    def read(value: Any) -> Any:
        given = {
            name: _within(name, readers[name], item)
            for name, item in _expect(value, dict).items()
            if item is not None and name in readers
        }
        for name in needed:
            if name not in given:
                raise ValueError(f"{name}: missing")
        return kind(**given)

    return read
