"""What is known for the length of one item, to code that its factories call."""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from parity.results.coverage import Gap
from parity.trace.model import Model


@dataclass
class Scope:
    asked: set[Hashable] = field(default_factory=set)
    """The models that the hub has been asked about. Factories run many times, and one answer serves them all."""
    gaps: list[Gap] = field(default_factory=list)
    references: dict[Hashable, Model] = field(default_factory=dict)
    """The latest pretrained reference, by what it was built for. Each run leaves it as it was."""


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
