"""Pickling for local workers: closures by value, tensors without extra copies, test modules by their files."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import io
import json
import marshal
import os
import pickle
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle
import torch

from parity.examples.strides import is_packed

if TYPE_CHECKING:
    from parity.workers.channel import Frames, Message

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OUT_OF_BAND = 2**16


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffers: list[memoryview] | None) -> None:
        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if buffers is None or buffer.raw().nbytes < _OUT_OF_BAND:
                return True
            buffers.append(buffer.raw())
            return False

        super().__init__(file, protocol=5, buffer_callback=in_band)
        self.sources: dict[str, str] = {}

    def reducer_override(self, obj: Any) -> Any:
        if _is_raw(obj):
            raw: Any = obj.detach().as_strided((obj.numel(),), (1,)).view(torch.uint8).numpy()
            return _tensor, (pickle.PickleBuffer(raw), obj.dtype, tuple(obj.shape), type(obj), obj.requires_grad)
        if isinstance(obj, CodeType):
            # cloudpickle would drop the file name, which tracebacks and call sites need.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, FunctionType | type | ModuleType):
            name = obj.__name__ if isinstance(obj, ModuleType) else obj.__module__
            file = getattr(sys.modules.get(name), "__file__", None)
            if file and name != "__main__" and not file.startswith(_LIBRARIES):
                self.sources[name] = file
        return super().reducer_override(obj)


def _is_raw(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is fully described by its bytes, dtype and shape."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    if tensor.layout is torch.strided and type(tensor) is torch.Tensor and not is_packed(tensor):
        return False
    if not (tensor.is_cpu and tensor.layout is torch.strided) or tensor.is_quantized or tensor.is_nested:
        return False
    return tensor.numel() > 0 and tensor.is_contiguous() and not (vars(tensor) or tensor.is_conj() or tensor.is_neg())


def _tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], kind: type, requires_grad: bool) -> torch.Tensor:
    tensor = torch.frombuffer(buffer, dtype=dtype).view(shape).detach()
    if kind is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def dumps(value: object, out_of_band: bool = True) -> tuple[Frames, dict[str, str]]:
    """The frames of `value`, and the file of each of the user's modules that they refer to."""
    file = io.BytesIO()
    buffers: list[memoryview] = []
    pickler = _Pickler(file, buffers if out_of_band else None)
    pickler.dump(value)
    return [file.getbuffer(), *buffers], pickler.sources


def loads(frames: Frames) -> Any:
    return pickle.loads(frames[0], buffers=frames[1:])


def move_into(message: Message, tensors: Iterable[torch.Tensor]) -> None:
    """Point each of `tensors` that the message holds in shared memory at that memory, which frees its own."""
    mappings = {(torch.frombuffer(f, dtype=torch.uint8).data_ptr(), f.nbytes): m for f, m in message.shared()}
    for tensor in tensors:
        if _is_raw(tensor) and (mapping := mappings.get((tensor.data_ptr(), tensor.nbytes))) is not None:
            tensor.data = _tensor(mapping, tensor.dtype, tuple(tensor.shape), torch.Tensor, False)


class _SourceFinder:
    """Finds modules at the files where the parent has them, since pytest may import tests from outside sys.path."""

    def __init__(self) -> None:
        self.sources: dict[str, str] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name in self.sources:
            return importlib.util.spec_from_file_location(name, self.sources[name])
        is_parent = any(source.startswith(f"{name}.") for source in self.sources)
        if is_parent and importlib.machinery.PathFinder.find_spec(name, path) is None:  # type: ignore[arg-type]
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


_finder = _SourceFinder()


def context(sources: Mapping[str, str]) -> bytes:
    """Return what a worker must pass to `enter` before it loads a message that refers to these `sources`."""
    return json.dumps({"path": list(map(str, sys.path)), "folder": os.getcwd(), "sources": sources}).encode()


def enter(context: Mapping[str, Any]) -> None:
    """Give a worker its parent's working directory and import paths."""
    os.chdir(context["folder"])
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    sys.path[:] = context["path"]
    _finder.sources |= context["sources"]
