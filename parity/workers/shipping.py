"""Pickling for local workers: closures by value, tensors without extra copies, test modules by their files."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import io
import pickle
import sys
import sysconfig
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from parity.workers.channel import Frames

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OUT_OF_BAND = 2**16


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffers: list[memoryview]) -> None:
        super().__init__(
            file, protocol=5, buffer_callback=lambda b: b.raw().nbytes < _OUT_OF_BAND or buffers.append(b.raw())
        )
        self.sources: dict[str, str] = {}

    def reducer_override(self, obj: Any) -> Any:
        if (
            type(obj) is torch.Tensor
            and obj.is_cpu
            and obj.layout is torch.strided
            and not (obj.is_quantized or obj.is_nested)
        ):
            if (
                obj.is_contiguous()
                and obj.numel()
                and not (obj.requires_grad or vars(obj) or obj.is_conj() or obj.is_neg())
            ):
                raw = obj.as_strided((obj.numel(),), (1,)).view(torch.uint8).numpy()
                return _tensor, (pickle.PickleBuffer(raw), obj.dtype, tuple(obj.shape))  # type: ignore[arg-type]
        if isinstance(obj, FunctionType | type | ModuleType):
            name = obj.__name__ if isinstance(obj, ModuleType) else obj.__module__
            file = getattr(sys.modules.get(name), "__file__", None)
            if file and name != "__main__" and not file.startswith(_LIBRARIES):
                self.sources[name] = file
        return super().reducer_override(obj)


def _tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


def dumps(value: object) -> tuple[Frames, dict[str, str]]:
    """The frames of `value`, and the file of each of the user's modules that they refer to."""
    file = io.BytesIO()
    buffers: list[memoryview] = []
    pickler = _Pickler(file, buffers)
    pickler.dump(value)
    return [file.getbuffer(), *buffers], pickler.sources


def loads(frames: Frames) -> Any:
    return pickle.loads(frames[0], buffers=frames[1:])


class SourceFinder:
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
