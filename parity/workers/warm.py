"""Keeps the sets of workers that were used last, so that the next test item need not start them again."""

from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar


class Closable(Protocol):
    @property
    def alive(self) -> bool: ...

    def close(self) -> None: ...


K = TypeVar("K", bound=Hashable)
T = TypeVar("T", bound=Closable)


class Warm(Generic[K, T]):
    """`warm[key]` caches `start(key)`, and starts it again if it is no longer `alive`. At most `kept` stay open."""

    def __init__(self, start: Callable[[K], T], kept: int) -> None:
        self._start, self._kept = start, kept
        self._open: dict[K, T] = {}

    def __getitem__(self, key: K) -> T:
        found = self._open.pop(key, None)
        if found is not None and not found.alive:
            found.close()
            found = None
        while len(self._open) >= self._kept:
            self._open.pop(next(iter(self._open))).close()
        self._open[key] = self._start(key) if found is None else found
        return self._open[key]
