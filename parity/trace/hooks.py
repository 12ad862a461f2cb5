"""Hooks on the boundaries of modules: the floating inputs of each call, its outputs, and their gradients."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from parity.common.keys import Boundary, Key
from parity.common.torch_internals import without_dispatch_modes, write_count
from parity.trace.model import Model, is_plain

Visit = Callable[[Key, torch.Tensor], torch.Tensor]


class _Input(NamedTuple):
    given: torch.Tensor
    passed: torch.Tensor
    writes: tuple[int, int]
    """How often those two had been written to before the call."""


class _Call(NamedTuple):
    module: str
    number: int | None
    inputs: list[_Input]


class Tracer:
    """`visit(key, tensor)` sees each tensor going forward, and returns the tensor that the model goes on with."""

    def __init__(self, visit: Visit, step: int = 0) -> None:
        self._visit: Visit = lambda key, tensor: visit(replace(key, step=step), tensor)
        self._inputs: dict[str, list[torch.Tensor | None]] = defaultdict(list)
        self._open: list[_Call] = []
        self.callers: dict[tuple[str, int], str] = {}
        """For each call of a module, the module that made it."""
        self.recomputing = False
        """A forward pass is over, so a module that runs now is being recomputed for a checkpoint."""

    @contextlib.contextmanager
    def watching(self, model: Model) -> Iterator[None]:
        named = {id(module): (name, module) for name, module in reversed(model.modules.items())}
        with contextlib.ExitStack() as hooks:
            for name, module in named.values():
                if name and not isinstance(module, torch.jit.ScriptModule):
                    before, after = partial(self._before, name), partial(self._after, name)
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
                    hooks.enter_context(module.register_forward_hook(after, always_call=True))
            yield

    def _number(self, name: str, given: torch.Tensor | None) -> int | None:
        """Which call of the module this is. A recomputed call is known by its input."""
        earlier = self._inputs[name]
        with without_dispatch_modes():
            sample = given.detach().flatten()[-64:].clone() if given is not None and is_plain(given) else None
            if not self.recomputing:
                earlier.append(sample)
                self.callers[name, len(earlier) - 1] = self._open[-1].module if self._open else ""
                return len(earlier) - 1
            same = (n for n, other in enumerate(earlier) if len(earlier) == 1 or _equal(sample, other))
            return next(same, None)

    def _before(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Attention takes another path if its query, key and value are not one object.
        distinct = list({id(arg): arg for arg in (*args, *kwargs.values()) if _is_activation(arg)}.values())
        number, inputs = self._number(name, next(iter(distinct), None)), []
        for index, given in enumerate(distinct):
            # Further inputs matter for the gradient that the module sends back through them.
            if number is None or (index and not given.requires_grad):
                continue
            passed = self._visit(Boundary(name, number, f"input[{index}]" if index else "input"), given)
            if passed.requires_grad and getattr(module, "inplace", False) is True:
                # Writing into a view would take the gradient around this boundary, and around the one before it.
                passed = passed.clone()
            inputs.append(_Input(given, passed, (write_count(given), write_count(passed))))
        self._open.append(_Call(name, number, inputs))
        if not inputs:
            return None
        instead = {id(one.given): one.passed for one in inputs}
        return tuple(instead.get(id(a), a) for a in args), {k: instead.get(id(a), a) for k, a in kwargs.items()}

    def _after(self, name: str, _: nn.Module, args: object, output: Any) -> Any:
        if not self._open or self._open[-1].module != name:  # An earlier hook raised.
            return None
        number, inputs = self._open.pop()[1:]
        # Callers may rely on what the module wrote into its input, which here was a copy.
        for given, passed, writes in inputs:
            if write_count(passed) != writes[1] and write_count(given) == writes[0]:
                given.copy_(passed)
        if number is None:
            return None
        return _replaced(output, "output", lambda path, tensor: self._visit(Boundary(name, number, path), tensor))


def _equal(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return one is not None and other is not None and torch.equal(one, other)


def _is_activation(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or isinstance(value, nn.Parameter) or value.is_nested:
        return False
    return (
        value.is_floating_point() and value.layout is torch.strided and value.element_size() > 1 and value.numel() > 0
    )


def _replaced(value: Any, path: str, change: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """A cache or another object among a module's outputs must stay the same object, so it is not entered."""
    if _is_activation(value):
        return change(path, value)
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [_replaced(item, f"{path}[{index}]", change) for index, item in enumerate(value)]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", type(value))(items)
    elif isinstance(value, MutableMapping):
        for key, item in list(value.items()):
            if (new := _replaced(item, f"{path}.{key}", change)) is not item:
                value[key] = new
    return value
