"""Running a recorded Ir."""

from __future__ import annotations

import numbers
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Mapping

import numpy as np

from .dtypes import narrowed
from .errors import NotEmulated, Strict, popart_exception
from .streams import HostToDeviceStream, Stream
from .tensor import Constant, Tensor, Variable

if TYPE_CHECKING:
    from .dtypes import Array
    from .graph import Graph, Node, Value
    from .ir import Ir


class Machine:
    """One run. All replicas take each op together, so that a collective finds its operands."""

    def __init__(self, replicas: int, loads: dict[Stream, list[Value]]) -> None:
        self.replicas, self.loads = replicas, loads
        self.stores: dict[Stream, list[Value]] = {}

    def call(self, graph: Graph, inputs: list[Value]) -> list[Value]:
        values = dict(zip(graph.inputs, inputs))

        def read(tensor: Tensor) -> Value:
            if isinstance(tensor, Variable):
                return _on_replicas(tensor)
            return [narrowed(tensor._data)] * self.replicas if isinstance(tensor, Constant) else values[tensor]

        for node in graph._nodes:
            operands = [read(tensor) for tensor in node.inputs]
            for tensor, value in zip(node.outputs, node.run(self, operands)):
                values[tensor] = _rounded(value, tensor, node, operands)
        return [read(tensor) for tensor in graph.outputs]


def _on_replicas(variable: Variable) -> Value:
    grouping, data = variable.replica_grouping, narrowed(variable._data)
    return [data[group, ...] if grouping.num_groups > 1 else data for group in grouping.assignment]


def _rounded(value: Value, tensor: Tensor, node: Node, operands: list[Value]) -> Value:
    """An IPU's float16 never overflows to infinity: it clips or gives NaN, by a mode bit. NaN is the one that shows."""
    value = [narrowed(np.asarray(own).astype(tensor.dtype.as_numpy(), copy=False)) for own in value]
    if tensor.dtype.name != "float16" or not operands or not any(np.isinf(own).any() for own in value):
        return value
    if any(np.isinf(own).any() for operand in operands for own in operand):
        return value
    print(f"float16 overflow in {node.name} at {node.where}", file=sys.stderr)
    return [np.where(np.isinf(own), np.float16("nan"), own) for own in value]


def _executed(graph: Graph) -> Iterator[Node]:
    for node in graph._nodes:
        yield node
        if node.callee is not None:
            yield from _executed(node.callee)


class Session(Strict):
    def __init__(self, ir: Ir, device_desc: str = "cpu", weights_to_host_on_exit: bool = True) -> None:
        nodes, replicas = list(_executed(ir.main_graph)), ir.replication_factor
        if not nodes:
            raise RuntimeError("The Ir has no ops.")
        if device_desc == "ipu_hw":
            raise RuntimeError("The emulator has no IPUs. Let the backend make the Session.")
        if device_desc not in ("cpu", "ipu_model") or (device_desc == "cpu" and replicas > 1):
            raise ValueError(f"There is no device {device_desc!r} for {replicas} replica(s).")
        for node in nodes:
            if node.unlowered:
                raise popart_exception(node.unlowered)
            if any(tensor.dtype.name == "float64" for tensor in (*node.inputs, *node.outputs)):
                raise popart_exception(f"{node.name} at {node.where} uses float64, which no device has.")
        for variable in ir._variables:
            variable.replica_grouping._members(replicas)
        transfers = Counter(node.stream for node in nodes if node.stream is not None)
        for stream, count in transfers.items():
            if count != ir.num_host_transfers:
                raise NotEmulated(
                    f"Using {stream} {count} time(s) with num_host_transfers={ir.num_host_transfers}",
                    "The option only sizes buffers: the graph itself must load and store that often.",
                )
        for option in ("enableStochasticRounding", "enableFloatingPointChecks"):
            if getattr(ir._pb_ir.getSessionOptions(), option):
                print(f"{option} has no effect, since it needs hardware.", file=sys.stderr)
        self.ir, self._entered = ir, 0
        self._inputs = {stream for stream in transfers if isinstance(stream, HostToDeviceStream)}
        self._leading = tuple(size for size in (ir.num_host_transfers, replicas) if size > 1)
        ir._prepared = True

    def __enter__(self) -> Session:
        self._entered += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._entered -= 1

    def run(self, inputs: Mapping[Stream, Any] | None = None, downcast_inputs: bool = True) -> dict[Stream, Array]:
        if not self._entered:
            raise ValueError("The Session is not attached. Call run inside `with session:`.")
        given = {stream: np.array(data) for stream, data in (inputs or {}).items()}
        if set(given) != self._inputs:
            lacking, surplus = self._inputs - set(given), set(given) - self._inputs
            raise ValueError(f"Missing inputs: {list(lacking)}. Unexpected inputs: {list(surplus)}.")
        loads = {s: self._transfers(s, narrowed(data) if downcast_inputs else data) for s, data in given.items()}
        machine = Machine(self.ir.replication_factor, loads)
        with np.errstate(all="ignore"):
            machine.call(self.ir.main_graph, [])
        return {
            stream: np.array(stored, stream.dtype.as_numpy()).reshape(self._leading + stream.shape)
            for stream, stored in machine.stores.items()
        }

    def _transfers(self, stream: Stream, data: Array) -> list[Value]:
        count = self.ir.num_host_transfers
        data = data[:count] if count > 1 else data
        if data.shape != self._leading + stream.shape:
            raise ValueError(f"{stream} takes the shape {self._leading + stream.shape}, not {data.shape}.")
        if data.dtype not in (stream.dtype.as_numpy(), narrowed(np.zeros(0, stream.dtype.as_numpy())).dtype):
            raise popart_exception(f"{stream} was given {data.dtype}, and host data is not converted.")
        return [list(transfer) for transfer in data.reshape(count, self.ir.replication_factor, *stream.shape)]

    def write_variable_data(self, tensor: Tensor, data: Any) -> None:
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Tensor, Any]) -> None:
        for tensor, given in tensors.items():
            if not isinstance(tensor, Variable):
                raise TypeError(f"{tensor} is no variable, so it cannot be written.")
            data = np.array(given, tensor.dtype.as_numpy()) if isinstance(given, numbers.Number) else given
            if data.dtype != tensor.dtype.as_numpy():
                raise TypeError(f"{tensor} was given {data.dtype}, and host data is not converted.")
            if data.shape != tensor.shape_on_host:
                raise ValueError(f"{tensor} takes the shape {tensor.shape_on_host}, not {data.shape}.")
            if _reads_each_replica(tensor):
                raise NotImplementedError(f"{tensor} cannot be written, since its retrieval mode is 'all_replicas'.")
            tensor._data[...] = data

    def get_tensor_data(self, tensor: Tensor) -> Array:
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Tensor]) -> dict[Tensor, Array]:
        """As in PopXL, the results alias the session's memory, and a generator is used up before anything is read."""
        for tensor in tensors:
            if not isinstance(tensor, (Constant, Variable)):
                raise TypeError(f"{tensor} is neither a variable nor a constant. Store it to a stream.")
        return {tensor: _read(tensor) for tensor in tensors}


def _reads_each_replica(variable: Variable) -> bool:
    return variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1


def _read(tensor: Any) -> Any:
    return (
        np.stack(_on_replicas(tensor)) if isinstance(tensor, Variable) and _reads_each_replica(tensor) else tensor._data
    )
