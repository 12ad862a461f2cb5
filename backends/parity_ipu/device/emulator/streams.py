"""Streams between the host and the replicas."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterable

from .errors import Strict
from .graph import current, record, require_here
from .tensor import Tensor, TensorSpec

if TYPE_CHECKING:
    from .dtypes import dtype
    from .graph import Value
    from .session import Machine


class Stream(Strict):
    def __init__(self, shape: Iterable[int], dtype: dtype, name: str | None = None) -> None:
        self._ir, self.spec, self.tensor_id = current().ir, TensorSpec(shape, dtype), name or "stream"
        self.shape, self.dtype = self.spec.shape, dtype

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.tensor_id} {self.spec}]"


class HostToDeviceStream(Stream):
    pass


class DeviceToHostStream(Stream):
    pass


def h2d_stream(shape: Iterable[int], dtype: dtype, name: str | None = None) -> HostToDeviceStream:
    return HostToDeviceStream(shape, dtype, name)


def d2h_stream(shape: Iterable[int], dtype: dtype, name: str | None = None) -> DeviceToHostStream:
    return DeviceToHostStream(shape, dtype, name)


def _require(stream: Stream, kind: type) -> None:
    if not isinstance(stream, kind) or stream._ir is not current().ir:
        raise ValueError(f"{stream!r} is no {kind.__name__} of this Ir.")


def host_load(h2d_stream: Stream, name: str | None = None) -> Tensor:
    _require(h2d_stream, HostToDeviceStream)
    node = record("host_load", [], [h2d_stream.spec], lambda machine, _: [machine.loads[h2d_stream].pop(0)])
    node.stream, node.outputs[0].name = h2d_stream, name or h2d_stream.tensor_id
    return node.outputs[0]


def host_store(d2h_stream: Stream, t: Tensor) -> None:
    require_here(t)
    _require(d2h_stream, DeviceToHostStream)
    if d2h_stream.spec != t.spec:
        raise ValueError(f"{t} does not fit {d2h_stream}.")

    def run(machine: Machine, operands: list[Value]) -> list[Value]:
        machine.stores.setdefault(d2h_stream, []).append(operands[0])
        return []

    record("host_store", [t], [], run).stream = d2h_stream
