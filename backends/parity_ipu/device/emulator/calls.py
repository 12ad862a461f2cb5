"""Calling a graph, and differentiating one."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

import numpy as np

from .errors import NotEmulated, Strict, popart_exception
from .graph import Graph, Node, current, record, require_here
from .ir import graph_input
from .ops import constant
from .tensor import Constant, Tensor

if TYPE_CHECKING:
    from .graph import Saved


class CallSiteInfo(Strict):
    def __init__(self, node: Node, graph: Graph) -> None:
        self._node, self.called_graph, self.inputs = node, graph, tuple(node.inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._node.outputs)

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        inner = self.called_graph.inputs + self.called_graph.outputs
        if graph_tensor not in inner:
            raise ValueError(f"{graph_tensor} is no input or output of {self.called_graph}.")
        return (self.inputs + self.outputs)[inner.index(graph_tensor)]


def call(graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None) -> tuple[Tensor, ...]:
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None, check_inputs: bool = True
) -> CallSiteInfo:
    flat = [item for given in inputs for item in (given if isinstance(given, Iterable) else [given])]
    if len(flat) > len(graph.inputs):
        raise ValueError(f"{graph} has {len(graph.inputs)} inputs, but was given {len(flat)}.")
    bound = dict(zip(graph.inputs, flat))
    for inner, given in (inputs_dict or {}).items():
        if inner not in graph.inputs or inner in bound:
            raise ValueError(f"{inner} is {'given twice' if inner in bound else f'no input of {graph}'}.")
        bound[inner] = given
    lacking = [inner for inner in graph.inputs if inner not in bound]
    if lacking:
        raise (
            ValueError(f"{graph} was not given {lacking}.")
            if check_inputs
            else NotEmulated("A call without all inputs")
        )
    operands = [bound[t] if isinstance(bound[t], Tensor) else constant(bound[t], t.dtype) for t in graph.inputs]
    require_here(*operands)
    for inner, operand in zip(graph.inputs, operands):
        if inner.spec != operand.spec:
            raise popart_exception(f"{graph} takes {inner}, but was given {operand}.")
    specs = [output.spec for output in graph.outputs]
    node = record("call", operands, specs, lambda machine, values: machine.call(graph, values))
    node.callee = graph
    graph._calls.append((current(), node))
    return CallSiteInfo(node, graph)


class ExpectedConnectionType(enum.Enum):
    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


@dataclass(frozen=True)
class ExpectedConnection(Strict):
    fwd_tensor: Tensor
    connection_type: ExpectedConnectionType


@dataclass(frozen=True)
class GradGraphInfo(Strict):
    graph: Graph
    forward_graph: Graph
    expected_inputs: tuple[ExpectedConnection, ...]
    expected_outputs: tuple[ExpectedConnection, ...]

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        if fwd_call_info.called_graph is not self.forward_graph:
            raise TypeError(f"This is a call of {fwd_call_info.called_graph}, not of {self.forward_graph}.")
        return {
            inner: fwd_call_info.graph_to_parent(expected.fwd_tensor)
            for inner, expected in zip(self.graph.inputs, self.expected_inputs)
            if expected.connection_type is ExpectedConnectionType.Fwd
        }

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        sources = (fwd_call_info.graph_to_parent(expected.fwd_tensor) for expected in self.expected_outputs)
        return dict(zip(sources, grad_call_info.outputs))


def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> GradGraphInfo | dict[Graph, GradGraphInfo]:
    """Record the backward graph. The activations that it needs become further outputs of `graph`, and of its calls."""
    provided = list(graph.outputs if grads_provided is None else grads_provided)
    required = list(graph.inputs if grads_required is None else grads_required)
    strangers = [t for t in provided if t not in graph.outputs] + [t for t in required if t not in graph.inputs]
    if strangers:
        raise popart_exception(f"{strangers} must be {graph}'s own outputs and inputs, not the caller's tensors.")
    transform = _Autodiff(called_graphs_grad_info or {})
    info = transform.apply(graph, provided, required)
    reached = [expected.fwd_tensor for expected in info.expected_outputs]
    if reached != required:
        raise popart_exception(
            f"No gradient reaches {[t for t in required if t not in reached]} of {graph}. It is unused, it is not "
            "floating, or it reaches the outputs only through an op without a gradient, such as an all-reduce."
        )
    return transform.made if return_all_grad_graphs else info


class _Autodiff:
    def __init__(self, given: Mapping[Graph, GradGraphInfo]) -> None:
        self._given, self.made = given, dict(given)

    def apply(self, graph: Graph, provided: Sequence[Tensor], wanted: Sequence[Tensor]) -> GradGraphInfo:
        """The backward graph, whose outputs are the gradients of those of `wanted` that can be reached."""
        live = {tensor for tensor in wanted if tensor.dtype.is_floating_point}
        for node in graph._nodes:
            if live.intersection(node.inputs):
                live.update(output for output in node.outputs if output.dtype.is_floating_point)
        grads: dict[Tensor, Tensor] = {}
        stashed: dict[Tensor, Tensor] = {}

        def accumulate(tensor: Tensor, grad: Tensor | None) -> None:
            if grad is not None and tensor in live:
                grads[tensor] = grads[tensor] + grad if tensor in grads else grad

        def saved(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Constant):
                return constant(tensor._data, tensor.dtype)
            if tensor not in stashed:
                stashed[tensor] = graph_input(tensor.shape, tensor.dtype, tensor.name)
                _expose(graph, tensor)
            return stashed[tensor]

        with Graph(graph.ir, f"{graph.name}_grad") as backward:
            for output in provided:
                accumulate(output, graph_input(output.shape, output.dtype, f"grad_of_{output.name}"))
            for node in reversed(graph._nodes):
                incoming, wants = [grads.get(t) for t in node.outputs], [t in live for t in node.inputs]
                if any(grad is not None for grad in incoming):
                    first = len(backward._nodes)
                    for tensor, grad in zip(node.inputs, self._through(node, incoming, wants, saved)):
                        accumulate(tensor, grad)
                    for made in backward._nodes[first:]:
                        made.where = f"the gradient of {node.where}"
        reached = [tensor for tensor in wanted if tensor in grads]
        backward.outputs = tuple(grads[tensor] for tensor in reached)
        kinds = ExpectedConnectionType
        inputs = _connections(provided, kinds.FwdGrad) + _connections(stashed, kinds.Fwd)
        self.made[graph] = GradGraphInfo(backward, graph, inputs, _connections(reached, kinds.FwdGrad))
        return self.made[graph]

    def _through(self, node: Node, incoming: list[Any], wants: list[bool], saved: Saved) -> Sequence[Tensor | None]:
        callee = node.callee
        if callee is None:
            return [] if node.gradient is None else node.gradient(incoming, wants, saved)
        arriving: dict[Tensor, Tensor] = {}
        for output, grad in zip(callee.outputs, incoming):
            if grad is not None:
                arriving[output] = arriving[output] + grad if output in arriving else grad
        wanted = [inner for inner, wanting in zip(callee.inputs, wants) if wanting]
        info = self._given.get(callee) or self.apply(callee, list(arriving), wanted)

        def operand(expected: ExpectedConnection) -> Tensor:
            inner = expected.fwd_tensor
            if expected.connection_type is ExpectedConnectionType.Fwd:
                return saved(CallSiteInfo(node, info.forward_graph).graph_to_parent(inner))
            return arriving[inner] if inner in arriving else constant(np.zeros(inner.shape), inner.dtype)

        results = call(info.graph, *map(operand, info.expected_inputs))
        by_input = {expected.fwd_tensor: grad for expected, grad in zip(info.expected_outputs, results)}
        return [by_input.get(inner) for inner in callee.inputs]


def _connections(tensors: Iterable[Tensor], kind: ExpectedConnectionType) -> tuple[ExpectedConnection, ...]:
    return tuple(ExpectedConnection(tensor, kind) for tensor in tensors)


def _expose(graph: Graph, tensor: Tensor) -> None:
    if tensor not in graph.inputs + graph.outputs:
        graph.outputs += (tensor,)
        for caller, node in graph._calls:
            node.outputs.append(Tensor(caller, tensor.spec, tensor.name))
