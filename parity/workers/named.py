"""Messages for workers on other hosts. No code and no pickle crosses the network.

Every host collects the same suites, so a user's function is sent as its place in an item. Besides that there are plain
values, and the functions and dataclasses of parity and its backends, by name.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib
import json
import os
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch

from parity.common.codec import Tagged
from parity.common.dtypes import name_of
from parity.examples.strides import is_packed, strided
from parity.workers import plain, shipping

if TYPE_CHECKING:
    from parity.workers.channel import Frames

_items: dict[str, dict[str, Any]] = {}
_places: dict[int, tuple[str, str]] = {}


def register(item: str, parts: Mapping[str, Any]) -> None:
    """`parts` are the user's objects that an item's messages may refer to, under the same names on every host."""
    _items[item] = dict(parts)


def choose(item: str) -> None:
    """From now on, let messages refer to the parts of this item. If it is not registered, they can refer to none."""
    _places.clear()
    _places.update({id(part): (item, name) for name, part in _items.get(item, {}).items()})


def is_known(part: object) -> bool:
    return id(part) in _places


def _file(folder: Path, item: str) -> Path:
    return folder / hashlib.sha256(item.encode()).hexdigest()


def share_item(folder: Path, item: str) -> bool:
    """Pickle an item's parts for the workers of this host, if it has collected that item."""
    if item not in _items:
        return False
    frames, sources = shipping.dumps(_items[item], out_of_band=False)
    _file(folder, item).write_bytes(shipping.context(sources) + b"\n" + bytes(frames[0]))
    return True


def enter(context: Mapping[str, Any]) -> None:
    """Do nothing, since the folders of a caller on another host do not exist here."""


def _parts(item: str) -> dict[str, Any]:
    if "PARITY_WORKER" not in os.environ:
        return _items[item]
    context, _, pickled = _file(Path(os.environ["PARITY_WORKER"]), item).read_bytes().partition(b"\n")
    shipping.enter(json.loads(context))
    parts: dict[str, Any] = shipping.loads([pickled])
    return parts


@functools.cache
def _packages() -> set[str]:
    return {"parity", *(point.module.split(".")[0] for point in metadata.entry_points(group="parity.backends"))}


def _ours(module: str, name: str) -> Any:
    """A function or class that one of our own modules defines, or None."""
    found = getattr(importlib.import_module(module), name, None) if module.split(".")[0] in _packages() else None
    return found if isinstance(found, type | FunctionType) and found.__module__ == module else None


def dumps(value: object) -> tuple[Frames, dict[str, str]]:
    """The frames of `value`, and the items that they refer to."""
    items: dict[str, str] = {}
    tensors: dict[int, tuple[int, torch.Tensor]] = {}

    def convert(part: Any) -> Any:
        if is_known(part):
            item, name = _places[id(part)]
            items[item] = item
            return Tagged("part", (item, name))
        if isinstance(part, torch.Tensor):
            if id(part) in tensors:
                return Tagged("same", tensors[id(part)][0])
            if any(part is data for _, data in tensors.values()):
                return part
            tensors[id(part)] = len(tensors), (data := part.detach())
            strides = None if is_packed(part) else (part.stride(), part.storage_offset())
            return Tagged("laid out", (data, strides, part.requires_grad, isinstance(part, torch.nn.Parameter)))
        if isinstance(part, set | bytes):
            return Tagged(type(part).__name__, list(part))
        if isinstance(part, torch.dtype):
            return Tagged("dtype", name_of(part))
        if isinstance(part, functools.partial):
            return Tagged("partial", (part.func, part.args, part.keywords))
        if isinstance(part, type | FunctionType) and _ours(part.__module__, part.__name__) is part:
            return Tagged("ours", (part.__module__, part.__name__))
        if dataclasses.is_dataclass(part) and _ours(type(part).__module__, type(part).__name__):
            fields = {field.name: getattr(part, field.name) for field in dataclasses.fields(part) if field.init}
            return Tagged("dataclass", (type(part), fields))
        if isinstance(part, list | tuple | Mapping | BaseException):
            return part
        raise TypeError(f"a {type(part).__name__} cannot cross the network")

    return plain.dumps(value, convert)[0], items


def loads(frames: Frames) -> Any:
    tensors: list[torch.Tensor] = []
    parts = functools.cache(_parts)

    def read(tag: str, content: Any) -> Any:
        match tag, content:
            case "part", (item, name):
                return parts(item)[name]
            case "laid out", (tensor, strides, trained, is_parameter):
                if strides is not None:
                    tensor = strided(tensor, *strides)
                tensors.append(torch.nn.Parameter(tensor, trained) if is_parameter else tensor.requires_grad_(trained))
                return tensors[-1]
            case "dtype", name if isinstance(getattr(torch, name), torch.dtype):
                return getattr(torch, name)
            case "partial", (function, args, keywords):
                return functools.partial(function, *args, **keywords)
            case "ours", (module, name) if found := _ours(module, name):
                return found
            case "dataclass", (kind, fields) if dataclasses.is_dataclass(kind) and callable(kind):
                return kind(**fields)
        raise ValueError(f"A message from another host holds {tag} {content!r:.80}, which none of ours would.")

    tags = "part", "laid out", "dtype", "partial", "ours", "dataclass"
    readers = {tag: functools.partial(read, tag) for tag in tags}
    return plain.loads(frames, {**readers, "same": tensors.__getitem__, "set": set, "bytes": bytes})
