"""Limits that turn a slip of the pen into an error at once, where it would otherwise exhaust the machine."""

import contextlib
import functools
import os
import re
from pathlib import Path

from parity.common.errors import InvalidArgument, TooLarge, suggest

VARIABLE = "PARITY_LIMITS"
_DEFAULTS = {"elements": 2**32, "depth": 100, "ranks": 64, "items": 10_000}
_MEMORIES = ("memory", "gpu_memory")
_UNITS = {"": 1, "mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_SMALLER = "Use smaller dims or fewer layers"
_CONTAINER_MEMORY = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.lru_cache(maxsize=1)
def parse(text: str) -> dict[str, int]:
    """Read limits as in "ranks=128,memory=200GiB"."""
    limits = {}
    for entry in text.replace(",", " ").split():
        name, _, value = entry.lower().partition("=")
        if name not in (*_DEFAULTS, *_MEMORIES):
            raise InvalidArgument(f"There is no limit {name!r}. {suggest(name, [*_DEFAULTS, *_MEMORIES])}")
        match = re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?)([a-z]*)", value)
        if not (match and match[2] in (_UNITS if name in _MEMORIES else [""]) and float(match[1]) > 0):
            example = "200GiB" if name in _MEMORIES else 2 * _DEFAULTS[name]
            raise InvalidArgument(f"{entry!r} sets no limit. Give a positive number, as in {name}={example}.")
        limits[name] = int(float(match[1]) * _UNITS[match[2]])
    return limits


def limit(name: str, default: int | None = None) -> int:
    try:
        given = parse(os.environ.get(VARIABLE, ""))
    except InvalidArgument as error:
        raise InvalidArgument(f"{VARIABLE} is {os.environ[VARIABLE]!r}. {error}") from None
    return given.get(name) or default or _DEFAULTS.get(name) or _machines_memory()


@functools.cache
def _machines_memory() -> int:
    import psutil

    sizes = [psutil.virtual_memory().total]
    for file in _CONTAINER_MEMORY:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(file).read_text()))
    return min(sizes)


def how_to_raise(name: str, value: object) -> str:
    return f"raise the limit with --parity-limit {name}={value} ({VARIABLE}={name}={value} outside pytest)"


def require_within(name: str, amount: int, what: str, fix: str) -> None:
    """`what` says that there is this `amount`, and `fix` how to have less."""
    if amount > (most := limit(name)):
        raise TooLarge(f"{what}, and the limit is {most:,}. {fix}, or {how_to_raise(name, amount)}.")


def require_memory(needed: int, what: str, gpu: int | None = None, fix: str = _SMALLER) -> None:
    """`needed` is a lower bound in bytes, so that only what plainly cannot fit is refused. `gpu` is a card's size."""
    name, kind = ("memory", "memory") if gpu is None else ("gpu_memory", "GPU memory")
    if needed > (most := limit(name, gpu)):
        raise TooLarge(
            f"{what}, so the example needs at least {needed / 2**30:,.1f} GiB of {kind}, and the limit is "
            f"{most / 2**30:,.1f} GiB. {fix}, or "
            f"{how_to_raise(name, f'{-(-needed // 2**30)}GiB')}."
        )
