"""Messages for workers in another environment: JSON, raw arrays, and functions named by their file.

Nothing is pickled, since the two sides may share no version of anything. This runs on Python 3.8, without torch.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

from parity.common.codec import Tagged, decode_tree, encode_tree
from parity.common.errors import ExpectedFailure, InvalidArgument, RunError, Skip, TooLarge, suggest

if TYPE_CHECKING:
    from parity.workers.channel import Frames

_ERRORS = {kind.__name__: kind for kind in (RunError, TooLarge, Skip, ExpectedFailure, KeyboardInterrupt)}


class _FromSource(importlib.machinery.SourceFileLoader):
    """Ignores cached bytecode, which is checked only by file size and whole seconds and so can miss a quick edit."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


@dataclass(frozen=True)
class FileFunction:
    """`"path/to/file.py:function"`, for a worker to load. This process need not be able to import the file."""

    location: str

    def __post_init__(self) -> None:
        file, _, name = str(self.location).rpartition(":")
        if not (file.endswith(".py") and name.isidentifier()):
            raise InvalidArgument(f"{self.location!r} must name a file and a function, as in 'graphs.py:attention'.")
        if not os.path.isfile(file):
            raise InvalidArgument(f"There is no file {os.path.abspath(file)}, which {self.location!r} names.")
        object.__setattr__(self, "location", f"{os.path.abspath(file)}:{name}")

    @property
    def file(self) -> Path:
        return Path(self.location.rpartition(":")[0])

    def load(self) -> Callable[..., Any]:
        """Import the file, once. It can import the files beside it, and their `__init__.py` does not run."""
        folder, name = str(self.file.parent), self.location.rpartition(":")[2]
        package = f"_parity_folder_{zlib.crc32(folder.encode()):08x}"
        if package not in sys.modules:
            spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
            spec.submodule_search_locations = [folder]
            compiled = importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES
            sys.path_importer_cache[folder] = importlib.machinery.FileFinder(folder, compiled, (_FromSource, [".py"]))
            sys.modules[package] = importlib.util.module_from_spec(spec)
            if not os.path.exists(os.path.join(folder, "__init__.py")):
                sys.path.append(folder)
        importlib.invalidate_caches()
        members = vars(importlib.import_module(f"{package}.{self.file.stem}"))
        if not callable(members.get(name)):
            functions = [key for key, value in members.items() if callable(value) and not key.startswith("_")]
            raise InvalidArgument(f"{self.file} has no function {name!r}. {suggest(name, functions)}")
        function: Callable[..., Any] = members[name]
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as the function itself, so that workers in this environment can take a `FileFunction` too."""
        return _loaded, (self.location,)


def _loaded(location: str) -> Callable[..., Any]:
    return FileFunction(location).load()


def enter(context: Mapping[str, Any]) -> None:
    """Get a worker ready for its caller's next message."""
    os.chdir(context["folder"])


def dumps(value: object, convert: Callable[[Any], Any] = lambda item: item) -> tuple[Frames, dict[str, str]]:
    """The frames of `value`, and the files of the functions in it. `convert` adds kinds, as for `encode_tree`."""
    buffers: list[memoryview] = []
    files: dict[str, str] = {}
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")

    def raw(array: Any) -> int:
        buffers.append(memoryview(array.reshape(-1).view("uint8")))
        return len(buffers)

    def tagged(item: Any) -> Any:
        item = convert(item)
        if isinstance(item, FileFunction):
            files[str(item.file)] = str(item.file)
            return Tagged("function", item.location)
        if type(item) in _ERRORS.values():
            return Tagged("error", (type(item).__name__, item.args))
        if numpy is not None and isinstance(item, numpy.generic):
            return item.item()
        if numpy is not None and isinstance(item, numpy.ndarray) and item.dtype.kind in "biufc":
            return Tagged("array", (item.dtype.str, item.shape, raw(numpy.ascontiguousarray(item))))
        if torch is not None and isinstance(item, torch.Tensor):
            dense = item.detach().cpu().resolve_conj().resolve_neg().contiguous()
            data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
            return Tagged("tensor", (str(item.dtype).split(".")[1], tuple(item.shape), raw(data)))
        return item

    return [json.dumps(encode_tree(value, tagged)).encode(), *buffers], files


def loads(frames: Frames, readers: Mapping[str, Callable[[Any], Any]] | None = None) -> Any:
    def array(dtype: str, shape: tuple[int, ...], position: int) -> Any:
        return importlib.import_module("numpy").frombuffer(frames[position], dtype).reshape(shape)

    def tensor(dtype: str, shape: tuple[int, ...], position: int) -> Any:
        torch = importlib.import_module("torch")
        if not len(frames[position]):
            return torch.empty(shape, dtype=getattr(torch, dtype))
        return torch.frombuffer(frames[position], dtype=getattr(torch, dtype)).view(shape).detach()

    known: dict[str, Callable[[Any], Any]] = {
        "function": _loaded,
        "error": lambda content: _ERRORS[content[0]](*content[1]),
        "array": lambda content: array(*content),
        "tensor": lambda content: tensor(*content),
    }
    return decode_tree(json.loads(bytes(frames[0])), {**known, **(readers or {})})
