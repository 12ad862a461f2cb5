"""Reads the values that users type. The command, pytest's options and TOML suites all use these, and so agree."""

import contextlib
import random
import re
import unicodedata
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from parity.common.errors import InvalidArgument, suggest

T = TypeVar("T")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidArgument("Give some text, in quotes.")
    return value.strip()


def switch(value: object) -> bool:
    if str(value).strip().lower() not in _SWITCH:
        raise InvalidArgument("Give true or false.")
    return _SWITCH[str(value).strip().lower()]


def count(value: object, least: int = 0) -> int:
    """A whole number, also when it is written as 3.0 or 1e3."""
    number = Decimal(found[0]) if (found := re.fullmatch(r"\d+\.?\d*([eE]\+?\d\d?)?", str(value).strip())) else None
    if number is None or number != int(number) or number < least:
        raise InvalidArgument(f"Give a whole number, {least} or more.")
    return int(number)


def seed(value: object) -> int:
    return random.SystemRandom().randrange(10**6) if str(value).strip().lower() == "random" else count(value)


def seconds(value: object) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (number := float(str(value))) < 1e6:
            return number
    raise InvalidArgument("Give a number of seconds, above 0 and below a million.")


def share(value: object) -> float:
    """A share of a whole, as 5% or as 0.05."""
    written = str(value).strip()
    with contextlib.suppress(ValueError):
        if 0 < (number := float(written.removesuffix("%")) / (100 if written.endswith("%") else 1)) <= 1:
            return number
    raise InvalidArgument("Give a share above 0 and up to 100%, as in 5% or 0.05.")


def example(value: str) -> dict[str, int] | Path:
    """Sizes as in batch=1,seed=7, or else the path of a replay bundle."""
    if re.fullmatch(r"\w+=\d+([ ,]+\w+=\d+)*", value):
        return {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", value)}
    return Path(value)


def require_no_pointer(*files: Path) -> None:
    """A clone that was made without Git LFS has a few lines of text in the place of each large file."""
    for file in files:
        start = b""
        with contextlib.suppress(OSError), file.open("rb") as opened:
            start = opened.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            raise InvalidArgument(
                f"{file} is a Git LFS pointer, and not the file that it stands for. Fetch that with `git lfs pull`, or "
                "download it again."
            )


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
