"""What the parent asks of the worker, and how the user's functions are called with it."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

import numpy as np

from parity import InvalidArgument

if TYPE_CHECKING:
    Array = np.ndarray[Any, Any]
    Parts = list[Array]
    """One array per replica, or just one if they all get the same."""


@dataclass
class Request:
    function: Callable[..., Any]
    whole_ir: bool
    then: Callable[..., Any] | None
    all_reduce: list[str]
    shards: int
    dtype: str
    partials: str
    options: dict[str, Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: dict[str, Parts]
    weights: dict[str, Parts]
    output_grads: dict[str, Parts]
    output_shapes: dict[str, tuple[int, ...]]
    differentiated: list[str]
    layer: dict[str, Any] | None = None
    """If `function` is a popxl_addons.Module: the options of its `Layer`, and the reference's `modules`."""

    def __post_init__(self) -> None:
        incoming = {grad_of(path): parts for path, parts in self.output_grads.items()}
        self.fed = {name: _for_device(name, p) for name, p in {**self.inputs, **self.weights, **incoming}.items()}

    def is_output(self, name: str) -> bool:
        """A weight's name may begin as an output's does, as `output.weight` and `output_bias` do."""
        return name not in self.weights and re.match(r"output($|[.\[])", name) is not None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """On one replica, of every tensor that the case has."""
        primal = {name: parts[0].shape for name, parts in {**self.inputs, **self.weights}.items()}
        primal.update(self.output_shapes)
        return {**primal, **{grad_of(name): shape for name, shape in primal.items()}}


def grad_of(name: str) -> str:
    return f"grad({name})"


def _for_device(name: str, parts: Parts) -> Parts:
    if parts[0].dtype != np.int64:
        return parts
    narrow = [part.astype(np.int32) for part in parts]
    if not all(map(np.array_equal, narrow, parts)):
        raise InvalidArgument(f"{name} holds integers beyond 32 bits, which an IPU would cut off.")
    return narrow


def call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], provided: Mapping[str, Any]
) -> Any:
    """The first parameters take `args`. The others ask for what they need by name."""
    asked = dict(kwargs)
    for parameter in list(inspect.signature(function).parameters.values())[len(args) :]:
        name = parameter.name
        if name in provided:
            asked.setdefault(name, provided[name])
        elif parameter.kind is parameter.VAR_POSITIONAL or parameter.kind is parameter.VAR_KEYWORD:
            continue
        elif name not in asked and parameter.default is parameter.empty:
            raise InvalidArgument(
                f"{getattr(function, '__name__', function)} has the parameter {name!r}, which nothing provides. Its "
                f"first {len(args)} take the inputs, and the others may be: {', '.join(provided)}. A grid option "
                "arrives only if it is a JSON value."
            )
    return function(*args, **asked)
