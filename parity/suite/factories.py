"""Functions that ask for what they need by parameter name, as pytest tests ask for fixtures."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from parity.common.errors import InvalidArgument, suggest

Factory = Callable[..., Any]


def _named(factory: Factory) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(factory).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def asks_for(factory: Factory, name: str) -> bool:
    return any(parameter.name == name for parameter in _named(factory))


def unprovided(factory: Factory, provided: Collection[str]) -> list[str]:
    return [p.name for p in _named(factory) if p.name not in provided and p.default is p.empty]


def bound(factory: Any, values: Mapping[str, Any]) -> Any:
    """`factory` with those of the `values` that it asks for filled in."""
    own = {name: values[name] for name in (unprovided(factory, ()) if callable(factory) else ()) if name in values}
    return functools.partial(factory, **own) if own else factory


def require_provided(factory: Factory, provided: Collection[str], what: str, fix: str) -> None:
    for name in unprovided(factory, provided):
        raise InvalidArgument(
            f"{what} ({getattr(factory, '__name__', factory)}) has the parameter {name!r}, which nothing provides. "
            f"{suggest(name, provided)} {fix}"
        )


def call_by_name(factory: Factory, provided: Mapping[str, Any]) -> Any:
    return factory(**{p.name: provided[p.name] for p in _named(factory) if p.name in provided})
