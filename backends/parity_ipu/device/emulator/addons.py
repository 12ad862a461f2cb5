"""The modules of popxl-addons: graphs whose variables are inputs with names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping

import numpy as np

from . import calls, ir
from .dtypes import DTYPES, dtype, host_array
from .errors import NotEmulated, Strict
from .graph import Graph
from .tensor import Tensor

if TYPE_CHECKING:
    from .dtypes import Array


def to_numpy(x: Any, dtype: dtype | None = None, downcast: bool = True, copy: bool = True) -> Array:
    return np.array(host_array(x.detach().numpy() if hasattr(x, "detach") else x, dtype, downcast, None, None)[0])


class _Named:
    """Values under dotted names, which are also reached one part at a time, as attributes or items."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Any:
        return cls(values)

    def to_dict(self) -> dict[str, Any]:
        return dict(self._values)

    def keys(self) -> list[str]:
        return list(dict.fromkeys(name.partition(".")[0] for name in self._values))

    def __getitem__(self, key: str | int) -> Any:
        prefix = f"{key}."
        inner = {name[len(prefix) :]: value for name, value in self._values.items() if name.startswith(prefix)}
        return type(self)(inner) if inner else self._values[str(key)]

    def __contains__(self, key: object) -> bool:
        return any(f"{name}.".startswith(f"{key}.") for name in self._values)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self:
            raise AttributeError(f"There is no {key!r} among {', '.join(vars(self).get('_values', ()))}.")
        return self[key]


class NamedTensors(_Named):
    pass


class NamedTensorData(_Named):
    pass


class NamedVariableFactories(_Named):
    def init(self) -> NamedTensors:
        return NamedTensors({name: make(name) for name, make in self._values.items()})


class GraphWithNamedArgs(Strict):
    def __init__(self, graph: Graph, args: NamedTensors | None = None, bound: Mapping[Tensor, Tensor] | None = None):
        self.graph, self.args, self._bound = graph, args or NamedTensors({}), bound or {}
        self.grad_graph_info: calls.GradGraphInfo

    def bind(self, args: NamedTensors) -> GraphWithNamedArgs:
        bound = {inner: args[name] for name, inner in self.args.to_dict().items() if name in args}
        return GraphWithNamedArgs(self.graph, self.args, bound)

    def call_with_info(self, *inputs: Any, args: Mapping[Tensor, Tensor] | None = None) -> calls.CallSiteInfo:
        return calls.call_with_info(self.graph, *inputs, inputs_dict={**self._bound, **(args or {})})

    def call(self, *inputs: Any, args: Mapping[Tensor, Tensor] | None = None) -> tuple[Tensor, ...]:
        return self.call_with_info(*inputs, args=args).outputs

    def autodiff(
        self, grads_provided: Iterable[Tensor] | None = None, grads_required: Iterable[Tensor] | None = None
    ) -> GraphWithNamedArgs:
        info = calls.autodiff(self.graph, grads_provided, grads_required)
        assert isinstance(info, calls.GradGraphInfo)
        _apply_default_patterns(info.graph)
        backward = GraphWithNamedArgs(info.graph)
        backward.grad_graph_info = info
        return backward


autodiff = GraphWithNamedArgs.autodiff


def _apply_default_patterns(graph: Graph) -> None:
    for node in graph._nodes:
        node.unlowered = None
        if node.callee is not None:
            _apply_default_patterns(node.callee)


def apply_pre_alias_patterns(ir: ir.Ir, level: str = "default") -> None:
    if level != "default":
        raise NotEmulated(f"The level of patterns {level!r}")
    _apply_default_patterns(ir.main_graph)


class Module(ir.Module):
    def __init__(self, cache: bool = False) -> None:
        if hasattr(type(self), "build_grad"):
            raise NotEmulated("A module's own build_grad")
        self._variables: dict[str, tuple[Tensor, Callable[[str], Tensor]]] = {}

    def add_variable_input(
        self,
        name: str,
        data_iter: Callable[[], Any] | Iterable[Any],
        dtype: dtype | None = None,
        by_ref: bool = False,
        replica_grouping: ir.ReplicaGrouping | None = None,
    ) -> Tensor:
        if name in self._variables:
            raise ValueError(f"{type(self).__name__} has a variable {name!r} already. Build each module once.")
        draw = data_iter if callable(data_iter) else iter(data_iter).__next__
        groups = replica_grouping.num_groups if replica_grouping else 1
        values = [to_numpy(draw(), dtype) for _ in range(groups)]
        data, kind = np.stack(values) if groups > 1 else values[0], DTYPES[values[0].dtype.name]
        tensor = ir.graph_input(values[0].shape, kind, name)
        self._variables[name] = tensor, lambda path: ir.variable(data, kind, path, replica_grouping=replica_grouping)
        return tensor

    def _taken(self, prefix: str = "") -> Iterator[tuple[str, Tensor, Callable[[str], Tensor]]]:
        """The variables of this module and of those in it, which are then ready to be built again."""
        variables, self._variables = self._variables, {}
        yield from ((prefix + name, *variable) for name, variable in variables.items())
        for name, child in vars(self).items():
            if isinstance(child, Module):
                yield from child._taken(f"{prefix}{name}.")

    def create_graph(self, *args: Any, **kwargs: Any) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
        graph, taken = ir.gir().create_graph(self, *args, **kwargs), list(self._taken())
        inputs = NamedTensors({name: tensor for name, tensor, _ in taken})
        return NamedVariableFactories({name: make for name, _, make in taken}), GraphWithNamedArgs(graph, inputs)


class Linear(Module):
    def __init__(self, out_features: int, bias: bool = True, replica_grouping: ir.ReplicaGrouping | None = None):
        super().__init__()
        self.out_features, self.bias, self.replica_grouping = out_features, bias, replica_grouping

    def build(self, x: Tensor) -> Tensor:
        def variable(name: str, draw: Callable[[], Array]) -> Tensor:
            return self.add_variable_input(name, draw, x.dtype, replica_grouping=self.replica_grouping)

        product = x @ variable("weight", lambda: np.random.normal(0, 0.02, (x.shape[-1], self.out_features)))
        return product + variable("bias", lambda: np.zeros(self.out_features)) if self.bias else product
