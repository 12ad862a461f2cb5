"""Instruments for a second look at a candidate. They run only after a failure, so a pass keeps its fusions."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from parity.observations.subject import Subject, is_plain
from parity.paths import Inputs, grad_of, leaves

_CHOOSERS = frozenset({"argmax", "argmin", "argsort", "max", "min", "sort", "topk"})
_COMPARISONS = frozenset({"lt", "le", "gt", "ge"})


class Probe(TorchFunctionMode):
    """Records the indices that top-k and the like return, and the floating dtypes of all results.

    A mask that holds the latest such scores against a threshold is a choice too. It is kept as +1 and -1.
    """

    def __init__(self) -> None:
        super().__init__()
        self.choices: list[torch.Tensor] = []
        self.dtypes: set[torch.dtype] = set()
        self._ranked: torch.Size | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        last = result[-1] if isinstance(result, tuple) and result else result
        if isinstance(last, torch.Tensor):
            if last.is_floating_point():
                self.dtypes.add(last.dtype)
            elif (name := getattr(func, "__name__", "").strip("_")) in _CHOOSERS and is_plain(last):
                self.choices.append(last.clone())
                self._ranked = getattr(args[0], "shape", None) if args else None
            elif name in _COMPARISONS and is_plain(last) and last.shape == self._ranked and _are_scores(args):
                self.choices.append(last.to(torch.int8) * 2 - 1)
        return result


def _are_scores(operands: tuple[Any, ...]) -> bool:
    return all(isinstance(operand, torch.Tensor) and operand.is_floating_point() for operand in operands)


def module_of(event: str) -> str:
    """The module that a key of a trace belongs to."""
    return event.removeprefix("grad(").partition("@")[0]


@contextlib.contextmanager
def tracing(subject: Subject, record: Callable[[str, torch.Tensor], None]) -> Iterator[None]:
    """Pass each module's outputs, and the gradients that leave it, to `record` in the order in which they arise.

    The keys are `fc@0:output`, `grad(fc@0:input)` and `grad(fc@:weight)`, where 0 counts the module's calls.
    """
    calls: Counter[str] = Counter()

    def watch_gradient(key: str, tensor: torch.Tensor) -> Any:
        return tensor.register_hook(lambda grad: None if grad is None else record(grad_of(key), grad))

    def before(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        aliases: dict[int, torch.Tensor] = {}

        def alias(path: str, value: Any) -> Any:
            # A view gets only this module's share of the gradient, not that of a residual path around it.
            if not (isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()):
                return value
            if id(value) not in aliases:
                aliases[id(value)] = value.view_as(value)
                watch_gradient(f"{name}@{calls[name]}:{path}", aliases[id(value)])
            return aliases[id(value)]

        paths = {id(leaf): path for path, leaf in reversed(Inputs(args, kwargs).leaves())}
        return (
            tuple(alias(paths.get(id(arg), ""), arg) for arg in args),
            {key: alias(paths.get(id(arg), ""), arg) for key, arg in kwargs.items()},
        )

    def after(name: str, _: nn.Module, args: object, output: object) -> None:
        for path, leaf in leaves(output, "output"):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
                record(f"{name}@{calls[name]}:{path}", leaf)
        calls[name] += 1

    with contextlib.ExitStack() as hooks:
        for name, module in subject.modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(before, name), with_kwargs=True, prepend=True)
                )
                hooks.enter_context(module.register_forward_hook(partial(after, name)))
        for name, parameter in subject.parameters.items():
            if parameter.requires_grad:
                owner, _, leaf = name.rpartition(".")
                hooks.enter_context(watch_gradient(f"{owner}@:{leaf}", parameter))
        yield
