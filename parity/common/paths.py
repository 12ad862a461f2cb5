"""Names for the tensors in nested values, such as `output.logits`, `input[1]` and `grad(fc.weight)`."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from parity.common.arrays import is_foreign_array
from parity.common.errors import TooLarge
from parity.common.limits import how_to_raise, limit

T = TypeVar("T")


def leaves(tree: object, path: str, _within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every leaf of `tree` with its path. Tuples and lists are alike, and so are mappings and dataclasses."""
    if id(tree) in _within:
        return
    within = (*_within, id(tree))
    if len(_within) > (most := limit("depth")):
        raise TooLarge(
            f"{path:.60}... is nested more than {most} levels deep, which is the limit. Pass or return the tensors in "
            f"a flatter form, or {how_to_raise('depth', 2 * most)}."
        )
    children: Iterable[tuple[str, object]]
    if isinstance(tree, Mapping):
        children = ((f"{path}.{key}", value) for key, value in tree.items())
    elif isinstance(tree, list | tuple):
        children = ((f"{path}[{i}]", value) for i, value in enumerate(tree))
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        children = ((f"{path}.{field.name}", getattr(tree, field.name)) for field in dataclasses.fields(tree))
    else:
        yield from _tensors_of_object(tree, path, within) or [(path, tree)]
        return
    for child_path, child in children:
        yield from leaves(child, child_path, within)


def _tensors_of_object(value: object, path: str, within: tuple[int, ...]) -> list[tuple[str, Any]]:
    """The tensors in an object of any other class, such as a key-value cache or a distribution."""
    if _is_array(value) or isinstance(value, torch.nn.Module | type | type(torch)) or not hasattr(value, "__dict__"):
        return []
    found = leaves(vars(value), path, within)
    return [(inner, leaf) for inner, leaf in found if _is_array(leaf) and not isinstance(leaf, np.ndarray)]


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) or is_foreign_array(value)


def map_tensors(tree: T, tensors: Iterable[tuple[str, Any]], change: Callable[[str, torch.Tensor], object]) -> T:
    """A copy of `tree`, whose named leaves are `tensors`, with each tensor changed. A repeated tensor stays one."""
    memo: dict[int, object] = {}
    for path, leaf in tensors:
        if id(leaf) not in memo and not isinstance(leaf, np.ndarray):
            memo[id(leaf)] = change(path, leaf) if isinstance(leaf, torch.Tensor) else leaf
    return copy.deepcopy(tree, memo)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The arguments of one call. A lone positional argument is named `input`, several are `input[0]` and so on."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self) -> list[tuple[str, Any]]:
        return [*leaves(self.args[0] if len(self.args) == 1 else self.args, "input"), *leaves(self.kwargs, "input")]

    def tensors(self) -> dict[str, torch.Tensor]:
        return {path: leaf for path, leaf in self.leaves() if isinstance(leaf, torch.Tensor)}

    def map(self, change: Callable[[str, torch.Tensor], object]) -> Inputs:
        return map_tensors(self, self.leaves(), change)


def grad_of(path: str) -> str:
    return f"grad({path})"


def in_step(path: str, number: int) -> str:
    return f"{path} in step {number}"


def is_grad(path: str) -> bool:
    return path.startswith("grad(")


def matches(pattern: str, path: str) -> bool:
    """Whether `pattern` names `path` or a container around it. `*` is the only wildcard."""
    if pattern == path:
        return True
    path = re.sub(r" in step \d+$", "", path)
    if is_grad(pattern) != is_grad(path):
        return False
    if is_grad(path):
        pattern, path = pattern[5:].removesuffix(")"), path[5:-1]
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))) + r"([.\[].*)?", path) is not None


def covers(patterns: Iterable[str], path: str) -> bool:
    """Whether one of the `patterns` names `path`, or the tensor whose gradient or later value it is."""
    names = {path, path.removesuffix(" after the call")}
    return any(matches(p, name) or matches(grad_of(p), name) for p in patterns for name in names)


def lookup(table: Mapping[str, T], path: str) -> T | None:
    """The value of the first pattern in `table` that matches `path`."""
    return next((value for pattern, value in table.items() if matches(pattern, path)), None)
