"""Tensors and their operators."""

from __future__ import annotations

import math
from importlib import import_module
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping, NoReturn, Sequence

from .errors import NotEmulated, Strict

if TYPE_CHECKING:
    from .dtypes import Array, dtype
    from .graph import Graph
    from .ir import ReplicaGrouping


class TensorSpec(Strict, Mapping[str, Any]):
    def __init__(self, shape: Iterable[int], dtype: dtype) -> None:
        self.shape, self.dtype = tuple(map(int, shape)), dtype

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __repr__(self) -> str:
        return f"{self.dtype} {self.shape}"


def _op(name: str, *args: Any) -> Tensor:
    # The ops make tensors, so they cannot be imported before this module is.
    result: Tensor = getattr(import_module(".ops", __package__), name)(*args)
    return result


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(tensor: Tensor, other: Any) -> Tensor:
        operand = other if isinstance(other, Tensor) else _op("constant", other, tensor.dtype)
        return _op(name, operand, tensor) if reflected else _op(name, tensor, operand)

    return apply


def _rejected(symbol: str, instead: str = "") -> Callable[..., NoReturn]:
    def reject(*_: object) -> NoReturn:
        raise NotEmulated(f"The operator {symbol}", instead)

    return reject


class Tensor(Strict):
    """A value in a graph. Like PopXL's it is not iterable, and `==` compares identity."""

    # Without the last, NumPy would take `array * tensor` apart element by element.
    __iter__ = __contains__ = __array_ufunc__ = None
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __iadd__ = _rejected("+=", "In PopXL it changes the tensor in place. Write `a = a + b`.")
    __pow__ = __rpow__ = _rejected("**")
    __mod__ = __rmod__ = _rejected("%")
    __and__ = __rand__ = _rejected("&")
    __or__ = __ror__ = _rejected("|")
    __invert__ = _rejected("~")

    def __init__(self, graph: Graph, spec: TensorSpec, name: str | None) -> None:
        self._graph, self.spec, self.name = graph, spec, name or "t"
        self.shape, self.dtype, self.rank, self.nelms = spec.shape, spec.dtype, len(spec.shape), math.prod(spec.shape)
        if not self.nelms:
            raise NotEmulated(f"The empty {self}", "Leave it out of the graph.")

    def __neg__(self) -> Tensor:
        return _op("negate", self)

    def __getitem__(self, key: Any) -> Tensor:
        return _op("index", self, key)

    def reshape(self, shape: Sequence[int]) -> Tensor:
        return _op("reshape", self, shape)

    def transpose(self, permutation: Sequence[int] | None = None) -> Tensor:
        return _op("transpose", self, permutation)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError(f"{self} is a scalar, which has no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.name} {self.spec}]"


class Constant(Tensor):
    _data: Array


class Variable(Tensor):
    _data: Array
    """Of the shape `shape_on_host`."""
    replica_grouping: ReplicaGrouping
    retrieval_mode: str
    shape_on_host: tuple[int, ...]
