"""The options that `parity check` and TOML suites share, and how their values are read. This imports no torch."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, TypeVar

from parity.dtypes import canonical_name
from parity.errors import InvalidArgument, suggest

T = TypeVar("T")

MODEL_CHECKS = ("forward", "backward", "decode", "generate")
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where and how candidates run: each backend, at each world size that it takes, in each dtype."""

    backend: tuple[str, ...] = ("local",)
    world_size: tuple[int, ...] = ()
    device: str | None = None
    python: str | None = None
    dtype: tuple[str, ...] = ("float32",)


@dataclass(frozen=True, kw_only=True)
class Recipe(Placement):
    """Which causal LMs to check, and how their candidates differ from them."""

    model: tuple[str, ...]
    candidate: str | None = None
    attn: str | None = None
    experts: str | None = None
    compile: bool = False
    tiny: bool = False
    set: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    checks: tuple[str, ...] | None = None
    seq: int = 24
    max_examples: int = 2
    known_fault: str | None = None


def backend_names() -> list[str]:
    return sorted(metadata.entry_points(group="parity.backends").names)


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidArgument("Give some text, in quotes.")
    return value.strip()


def switch(value: object) -> bool:
    if str(value).strip().lower() not in _SWITCH:
        raise InvalidArgument("Give true or false.")
    return _SWITCH[str(value).strip().lower()]


def count(value: object, least: int = 0) -> int:
    if not re.fullmatch(r"\d+(\.0+)?", str(value).strip(), re.ASCII) or int(float(str(value))) < least:
        raise InvalidArgument(f"Give a whole number, {least} or more.")
    return int(str(value).partition(".")[0])


def one_of(what: str, known: Callable[[], Iterable[str]]) -> Callable[[object], str]:
    def read(value: object) -> str:
        name = unicodedata.normalize("NFKC", str(value)).strip().lower().replace("-", "_")
        spellings = {other.lower().replace("-", "_"): other for other in known()}
        if name not in spellings:
            raise InvalidArgument(f"There is no {what} {value!r}. {suggest(name, known())}")
        return spellings[name]

    return read


def several(read: Callable[[Any], T], split: bool = True) -> Callable[[object], tuple[T, ...]]:
    """A reader of one value or a list. With `split`, commas and spaces separate values too."""

    def read_all(given: object) -> tuple[T, ...]:
        values = given if isinstance(given, list) else [given]
        if split:
            values = [w for v in values for w in (re.findall(r"[^\s,;]+", v) if isinstance(v, str) else [v])]
        if not values:
            raise InvalidArgument("That leaves nothing to check. Give one value or more.")
        return tuple(dict.fromkeys(map(read, values)))

    return read_all


def _kernel(value: object) -> str:
    """A kernel on the hub has a slash in its name, and keeps its letter case."""
    name = text(value)
    return name if "/" in name else name.lower().replace("-", "_")


def _overrides(given: object) -> dict[str, Any]:
    """From a table, or from a list of NAME=VALUE whose values are JSON or else text."""
    if isinstance(given, Mapping):
        nested = {name: _overrides(value) for name, value in given.items() if isinstance(value, Mapping)}
        flat = {f"{name}.{inner}": value for name, table in nested.items() for inner, value in table.items()}
        return {name: value for name, value in given.items() if name not in nested} | flat
    overrides = {}
    for assignment in several(text, split=False)(given):
        name, equals, value = (part.strip() for part in assignment.partition("="))
        if not (name and equals):
            raise InvalidArgument("Give NAME=VALUE, such as sliding_window=8.")
        try:
            overrides[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        except ValueError:
            overrides[name] = value
    return overrides


READERS: dict[str, Callable[[Any], Any]] = {
    "model": several(text, split=False),
    "candidate": text,
    "backend": several(one_of("backend", backend_names)),
    "world_size": several(lambda value: count(value, least=1)),
    "device": lambda value: text(value).lower(),
    "python": text,
    "dtype": several(canonical_name),
    "attn": _kernel,
    "experts": _kernel,
    "compile": switch,
    "tiny": switch,
    "set": _overrides,
    "trust_remote_code": switch,
    "checks": several(one_of("check", lambda: MODEL_CHECKS)),
    "seq": lambda value: count(value, least=2),
    "max_examples": count,
    "known_fault": text,
}
