"""The Ir, with its options, replica groups, subgraphs and variables."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, Callable, Iterable

from .dtypes import dtype, host_array
from .errors import NotEmulated, Strict, popart_exception
from .graph import Graph, current, require_here
from .tensor import Tensor, TensorSpec, Variable


@dataclass
class SessionOptions(Strict):
    partialsTypeMatMuls: str = ""
    enableStochasticRounding: bool = False
    enableFloatingPointChecks: bool = False
    enableNonStableSoftmax: bool = False
    throwIfLog2ScaleTensorNotInRange: bool = True

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__annotations__:
            raise NotEmulated(f"The session option {name}")
        super().__setattr__(name, value)


class CompiledIr(Strict):
    def __init__(self) -> None:
        self._options = SessionOptions()

    def getSessionOptions(self) -> SessionOptions:
        return self._options


class ReplicaGrouping(Strict):
    def __init__(self, replicas: int, stride: int, group_size: int | None) -> None:
        if not 1 <= stride <= replicas or replicas % stride:
            raise ValueError(f"The stride {stride} must divide the number of replicas, {replicas}.")
        self.group_size = replicas // stride if group_size is None else group_size
        if not 1 <= self.group_size <= replicas:
            raise ValueError(f"The group size {self.group_size} must be from 1 to the number of replicas, {replicas}.")
        self.stride = stride if self.group_size > 1 else 1
        span = self.stride * self.group_size
        if replicas % span:
            raise ValueError(f"Groups of {self.group_size} at stride {stride} do not tile {replicas} replicas.")
        self.num_groups = replicas // self.group_size
        self.assignment = [replica // span * self.stride + replica % self.stride for replica in range(replicas)]

    def transpose(self) -> ReplicaGrouping:
        replicas = len(self.assignment)
        if self.stride > 1 and self.stride * self.group_size != replicas:
            raise NotEmulated(f"The transpose of {self}, which has no constant stride,")
        return ReplicaGrouping(replicas, 1 if self.stride > 1 else self.group_size, self.num_groups)

    def _members(self, replicas: int) -> list[list[int]]:
        if replicas != len(self.assignment):
            raise popart_exception(
                f"{self} was made for {len(self.assignment)} replicas, but the Ir has {replicas}. "
                "Set replication_factor before making groupings and variables."
            )
        return [[r for r, own in enumerate(self.assignment) if own == group] for group in range(self.num_groups)]

    def __repr__(self) -> str:
        return f"ReplicaGrouping(stride={self.stride}, group_size={self.group_size})"


class Module:
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `build`.")


class Ir(Strict):
    def __init__(self, replication: int = 1) -> None:
        self._prepared, self._pb_ir = False, CompiledIr()
        self.replication_factor, self.num_host_transfers = replication, 1
        self.main_graph = Graph(self, "main")
        self._variables: list[Variable] = []

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("replication_factor", "num_host_transfers"):
            if self._prepared:
                raise RuntimeError(f"{name} cannot change once the Ir has a Session.")
            if not (isinstance(value, int) and value >= 1):
                raise NotEmulated(f"{name}={value!r}", "Give a whole number, 1 or more.")
        super().__setattr__(name, value)

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        return ReplicaGrouping(self.replication_factor, stride, group_size)

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        build = fn.build if isinstance(fn, Module) else fn
        if not (callable(build) and hasattr(build, "__qualname__")):
            raise TypeError(f"{fn!r} is neither a function nor a popxl.Module.")
        signature = inspect.signature(build)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(f"The arguments do not fit {build.__qualname__}: {error}.") from None
        with Graph(self, build.__qualname__) as graph:
            for name, value in bound.arguments.items():
                # Tensors in a dict become inputs only as **kwargs.
                if not isinstance(value, dict) or signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                    bound.arguments[name] = _as_inputs(name, value)
            result = fn(*bound.args, **bound.kwargs)
            outputs = () if result is None else tuple(result) if isinstance(result, Iterable) else (result,)
            if not all(isinstance(output, Tensor) for output in outputs):
                raise ValueError(f"{graph} must return None, a Tensor or a sequence of Tensors, not {result!r:.80}.")
            require_here(*outputs)
            graph.outputs = outputs
        return graph


def gir() -> Ir:
    return current().ir


def _as_inputs(name: str, value: Any) -> Any:
    if isinstance(value, (Tensor, TensorSpec)):
        return graph_input(value.shape, value.dtype, name)
    if not isinstance(value, (tuple, list, dict)):
        return value
    items = value if isinstance(value, dict) else {f"{name}_{i}": item for i, item in enumerate(value)}
    kinds = {isinstance(item, (Tensor, TensorSpec)) for item in items.values()}
    if len(kinds) > 1:
        raise TypeError(f"The argument {name} mixes Tensors with other values.")
    if kinds != {True}:
        return value
    inputs = {key: _as_inputs(key, item) for key, item in items.items()}
    return inputs if isinstance(value, dict) else list(inputs.values())


def graph_input(shape: Iterable[int], dtype: dtype, name: str | None = None) -> Tensor:
    graph = current()
    if graph is graph.ir.main_graph or graph._calls:
        raise NotEmulated("An input of the main graph, or of a graph that was already called,")
    graph.inputs += (Tensor(graph, TensorSpec(shape, dtype), name),)
    return graph.inputs[-1]


def variable(
    data: Any,
    dtype: dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    graph = current()
    if graph is not graph.ir.main_graph:
        raise ValueError(f"A variable belongs in the main graph, not in {graph}. Pass it in as an input.")
    if retrieval_mode not in (None, "one_per_group", "all_replicas"):
        raise ValueError(f"retrieval_mode={retrieval_mode!r} must be 'one_per_group' or 'all_replicas'.")
    array, kind = host_array(data, dtype, downcast, log2_scale, nan_on_overflow)
    grouping = replica_grouping or graph.ir.replica_grouping()
    grouped = grouping.num_groups > 1
    if grouped and array.shape[:1] != (grouping.num_groups,):
        raise popart_exception(f"The data of shape {array.shape} needs a first axis for {grouping.num_groups} groups.")
    made = Variable(graph, TensorSpec(array.shape[grouped:], kind), name)
    made._data, made.shape_on_host = array, array.shape
    made.replica_grouping, made.retrieval_mode = grouping, retrieval_mode or "one_per_group"
    graph.ir._variables.append(made)
    return made
