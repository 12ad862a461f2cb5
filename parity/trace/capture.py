"""Find the modules and tensors that a function closes over."""

import contextlib
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DEPTH = 8
_STATE = (nn.Module, torch.Tensor)


@dataclass(frozen=True, eq=False)
class Binding:
    """An attribute of a function, class or named module. A worker that imports the owner would get a new value."""

    owner: object
    name: str
    value: object

    def enforce(self, undo: contextlib.ExitStack) -> None:
        owner = sys.modules.get(self.owner) if isinstance(self.owner, str) else self.owner
        # getattr on a class would bind its methods, so classes and modules are read statically.
        read = getattr if isinstance(owner, FunctionType) else inspect.getattr_static
        if (present := read(owner, self.name, self.value)) is not self.value:
            undo.callback(setattr, owner, self.name, present)
            setattr(owner, self.name, self.value)


class _Child(NamedTuple):
    name: str
    value: object
    binding: Binding | None = None


def captured(target: object) -> tuple[dict[str, nn.Module | torch.Tensor], list[Binding]]:
    """The modules and tensors that `target` reaches."""
    return reachable(target, _STATE)


def reachable(target: object, kinds: tuple[type, ...]) -> tuple[dict[str, Any], list[Binding]]:
    """Return the objects of these `kinds` that `target` reaches, by variable name, and the bindings that lead to them.

    The search follows closures, defaults, globals and attributes.
    """
    found: dict[str, Any] = {}
    bindings: dict[Binding | None, None] = {}
    seen: dict[int, object] = {}
    level = [(_Child("", target), frozenset[str]())]
    for _ in range(_DEPTH):
        deeper = []
        for (name, value, binding), words in level:
            if isinstance(value, kinds):
                bindings[binding] = None
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, kinds):
                while name in found:
                    name += "'"
                found[name] = value
            elif not isinstance(value, _STATE):
                if isinstance(value, FunctionType):
                    words = words | _words(value.__code__)
                deeper += [(c._replace(binding=c.binding or binding), words) for c in _children(name, value, words)]
        level = deeper
    return found, list(filter(None, bindings))


def _words(code: CodeType) -> frozenset[str]:
    """The globals and attributes that `code` mentions. Following only those keeps unrelated models out."""
    return frozenset(code.co_names).union(*(_words(c) for c in code.co_consts if isinstance(c, CodeType)))


def _children(name: str, value: object, words: frozenset[str]) -> Iterator[_Child]:
    if isinstance(value, FunctionType):
        yield from _variables(value)
    elif inspect.ismethod(value):
        yield _Child(name, value.__self__)
        if not isinstance(value.__self__, nn.Module):
            yield _Child(name, value.__func__)
    elif isinstance(value, staticmethod | classmethod):
        yield _Child(name, value.__func__)
    elif isinstance(value, functools.partial):
        yield _Child(name, value.func)
        yield from (_Child(f"args.{i}", arg) for i, arg in enumerate(value.args))
        yield from (_Child(key, item) for key, item in value.keywords.items())
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        yield from (_Child(f"{name}.{key}", item) for key, item in items if not isinstance(item, int | float | str))
    elif isinstance(value, type | ModuleType):
        yield from _members(name, value, words)
    elif hasattr(value, "__dict__"):
        # A callable object may use any of its attributes.
        own = {key: item for key, item in vars(value).items() if callable(value) or key in words}
        yield from (_Child(f"{name}.{key}".lstrip("."), item) for key, item in own.items())
        inherited = {key for key in dir(type(value)) if not key.startswith("__")} | {"__call__"}
        yield from _members(name, type(value), frozenset(inherited if callable(value) else words).difference(own))


def _members(name: str, space: type | ModuleType, words: frozenset[str]) -> Iterator[_Child]:
    """Yield the members whose names are in `words`. From a library, only modules and tensors are taken, not code."""
    for owner in space.__mro__ if isinstance(space, type) else [space]:
        home = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
        file = getattr(home, "__file__", None) or ""
        followed = not file.startswith(_LIBRARIES) and getattr(home, "__name__", "") not in sys.stdlib_module_names
        for key, item in list(vars(owner).items()):
            if key in words and (followed or isinstance(item, _STATE)):
                binding = Binding(owner if isinstance(owner, type) else owner.__name__, key, item)
                yield _Child(f"{name}.{key}".lstrip("."), item, binding)


def _variables(function: FunctionType) -> Iterator[_Child]:
    code, known = function.__code__, function.__globals__
    if hasattr(function, "__wrapped__"):
        yield _Child("", function.__wrapped__)
    if code.co_filename.startswith(_LIBRARIES) and hasattr(function, "__wrapped__"):
        return
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is still empty.
            yield _Child(variable, cell.cell_contents)
    defaults = function.__defaults__ or ()
    positional = dict(zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False))
    for attribute, table in (("__defaults__", positional), ("__kwdefaults__", function.__kwdefaults__ or {})):
        binding = Binding(function, attribute, getattr(function, attribute))
        yield from (_Child(variable, item, binding) for variable, item in table.items())
    if not code.co_filename.startswith(_LIBRARIES):
        for word in sorted(_words(code) & known.keys()):
            yield _Child(word, known[word], Binding(known.get("__name__", ""), word, known[word]))
