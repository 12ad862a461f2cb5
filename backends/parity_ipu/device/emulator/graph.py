"""The recorded program: graphs of nodes, each of which knows how to run on all replicas and how to differentiate."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Sequence

from .errors import NotEmulated, Strict, popart_exception
from .tensor import Tensor, TensorSpec

if TYPE_CHECKING:
    from .dtypes import Array
    from .ir import Ir
    from .session import Machine
    from .streams import Stream

    Value = list[Array]
    """A tensor's contents on each replica."""
    Run = Callable[[Machine, list[Value]], list[Value]]
    Saved = Callable[[Tensor], Tensor]
    """Brings a tensor of the forward graph into the backward graph."""
    Gradient = Callable[[list[Any], list[bool], Saved], Sequence[Any]]
    """From the outputs' gradients and which inputs want one, to the inputs' gradients. None stands for no gradient."""

_HERE = str(Path(__file__).parent)
_open: list[Graph] = []


@dataclass(eq=False)
class Node:
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    run: Run
    gradient: Gradient | None
    where: str
    callee: Graph | None = None
    stream: Stream | None = None
    unlowered: str | None = None
    """Why the compiler would refuse it, unless the default patterns are applied first."""


class Graph(Strict):
    def __init__(self, ir: Ir, name: str) -> None:
        self.ir, self.name = ir, name
        self.inputs: tuple[Tensor, ...] = ()
        self.outputs: tuple[Tensor, ...] = ()
        self._nodes: list[Node] = []
        self._calls: list[tuple[Graph, Node]] = []

    def __enter__(self) -> Graph:
        if _open and _open[0].ir is not self.ir:
            raise RuntimeError("A graph cannot be entered inside a graph of another Ir.")
        _open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _open.pop()

    def __repr__(self) -> str:
        return f"Graph[{self.name}]"


def current() -> Graph:
    if not _open:
        raise RuntimeError("No graph is active. Build inside `with ir.main_graph:` or `ir.create_graph`.")
    return _open[-1]


def require_here(*tensors: object) -> None:
    graph = current()
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"The operand {tensor!r:.60} is a {type(tensor).__name__}, not a Tensor.")
        if tensor._graph is not graph:
            raise ValueError(f"{tensor} belongs to {tensor._graph}, not to the active {graph}. Pass it in as an input.")


def axis_of(tensor: Tensor, axis: int) -> int:
    if not -tensor.rank <= axis < tensor.rank:
        raise popart_exception(f"{tensor} has no axis {axis}.")
    return axis % tensor.rank


def record(
    name: str, inputs: Sequence[Tensor], specs: Sequence[TensorSpec], run: Run, gradient: Gradient | None = None
) -> Node:
    require_here(*inputs)
    graph = current()
    if graph.ir._prepared:
        raise NotEmulated(f"Adding {name} to an Ir that has a Session", "Finish the Ir first.")
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_HERE):
        frame = frame.f_back
    where = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    node = Node(name, list(inputs), [Tensor(graph, spec, f"{name}_out") for spec in specs], run, gradient, where)
    graph._nodes.append(node)
    return node
