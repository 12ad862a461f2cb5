"""Functions that ask for what they need by parameter name, as pytest tests ask for fixtures."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from parity.errors import InvalidArgument, suggest

Factory = Callable[..., Any]


def _named(factory: Factory) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(factory).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def asks_for(factory: Factory, name: str) -> bool:
    return any(parameter.name == name for parameter in _named(factory))


def require_provided(factory: Factory, provided: Collection[str], what: str, fix: str) -> None:
    for parameter in _named(factory):
        if parameter.name not in provided and parameter.default is parameter.empty:
            raise InvalidArgument(
                f"{what} ({getattr(factory, '__name__', factory)}) has the parameter {parameter.name!r}, which nothing "
                f"provides. {suggest(parameter.name, provided)} {fix}"
            )


def call_by_name(factory: Factory, provided: Mapping[str, Any]) -> Any:
    return factory(**{p.name: provided[p.name] for p in _named(factory) if p.name in provided})
