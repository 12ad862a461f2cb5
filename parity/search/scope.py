"""What is known for the length of one item, to code that its factories call."""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from parity.results.coverage import Gap


@dataclass
class Scope:
    asked: set[Hashable] = field(default_factory=set)
    """The models that the hub has been asked about. Factories run many times, and one answer serves them all."""
    gaps: list[Gap] = field(default_factory=list)


_current: ContextVar[Scope | None] = ContextVar("parity item", default=None)


def current_scope() -> Scope:
    """Outside an item, nothing is remembered from one call to the next."""
    return _current.get() or Scope()


@contextlib.contextmanager
def item_scope() -> Iterator[None]:
    """Begin an item, unless one has begun."""
    token = _current.set(current_scope())
    try:
        yield
    finally:
        _current.reset(token)
