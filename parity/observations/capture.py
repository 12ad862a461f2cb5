"""Find the modules and tensors that a function closes over."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sysconfig
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType

import torch
from torch import nn

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DEPTH = 8
_STATE = (nn.Module, torch.Tensor)


def captured(target: object) -> dict[str, nn.Module | torch.Tensor]:
    """What `target` reaches through closures, defaults, globals and attributes, named after the variables."""
    found: dict[str, nn.Module | torch.Tensor] = {}
    seen: dict[int, object] = {}
    level: list[tuple[str, object, frozenset[str]]] = [("", target, frozenset())]
    for _ in range(_DEPTH):
        deeper = []
        for name, value, words in level:
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, _STATE):
                while name in found:
                    name += "'"
                found[name] = value
            else:
                if isinstance(value, FunctionType):
                    words = words | _words(value.__code__)
                deeper += [(child_name, child, words) for child_name, child in _children(name, value, words)]
        level = deeper
    return found


def _words(code: CodeType) -> frozenset[str]:
    """The globals and attributes that `code` mentions. Following only those keeps unrelated models out."""
    return frozenset(code.co_names).union(*(_words(c) for c in code.co_consts if isinstance(c, CodeType)))


def _children(name: str, value: object, words: frozenset[str]) -> Iterator[tuple[str, object]]:
    if isinstance(value, FunctionType):
        yield from _variables(value)
    elif inspect.ismethod(value):
        yield name, value.__self__
        if not isinstance(value.__self__, nn.Module):
            yield name, value.__func__
    elif isinstance(value, functools.partial):
        yield name, value.func
        yield from ((f"args.{i}", arg) for i, arg in enumerate(value.args))
        yield from value.keywords.items()
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        yield from ((f"{name}.{key}", item) for key, item in items if not isinstance(item, int | float | str))
    elif isinstance(value, type | ModuleType):
        yield from ((f"{name}.{k}", v) for k, v in vars(value).items() if k in words and isinstance(v, _STATE))
    elif hasattr(value, "__dict__"):
        # A callable object may use any of its attributes.
        yield from ((f"{name}.{k}".lstrip("."), v) for k, v in vars(value).items() if callable(value) or k in words)


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    if hasattr(function, "__wrapped__"):
        yield "", function.__wrapped__
    if code.co_filename.startswith(_LIBRARIES) and hasattr(function, "__wrapped__"):
        return
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is still empty.
            yield variable, cell.cell_contents
    defaults = function.__defaults__ or ()
    yield from zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    if not code.co_filename.startswith(_LIBRARIES):
        yield from ((word, function.__globals__[word]) for word in sorted(_words(code)) if word in function.__globals__)
