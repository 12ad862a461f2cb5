"""The ops that each replica runs on its own data, with their gradients."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any, Callable, Iterable, Sequence

import numpy as np

from . import kernels
from .dtypes import DTYPES, dtype, host_array
from .errors import NotEmulated, popart_exception
from .graph import axis_of, current, record, require_here
from .tensor import Constant, Tensor, TensorSpec

if TYPE_CHECKING:
    from .dtypes import Array
    from .graph import Saved, Value
    from .session import Machine

    Rule = Callable[[Tensor, Saved], Tensor]
    """One input's gradient, from the output's."""


def _local(
    name: str,
    inputs: Sequence[Tensor],
    shape: Iterable[int],
    kernel: Callable[..., Any],
    *rules: Rule,
    kind: dtype | None = None,
) -> Tensor:
    def run(_: Machine, operands: list[Value]) -> list[Value]:
        return [[kernel(*map(_widened, own)) for own in zip(*operands)]]

    def gradient(grads: list[Any], wanted: list[bool], saved: Saved) -> list[Tensor | None]:
        if not rules:
            raise NotEmulated(f"The gradient of {name}, which is a gradient itself,")
        return [rule(grads[0], saved) if wants else None for rule, wants in zip(rules, wanted)]

    return record(name, inputs, [TensorSpec(shape, kind or inputs[0].dtype)], run, gradient).outputs[0]


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def constant(
    data: Any,
    dtype: dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    array, kind = host_array(data, dtype, downcast, log2_scale, nan_on_overflow)
    made = Constant(current(), TensorSpec(array.shape, kind), name)
    made._data = array
    return made


def _require_arithmetic(name: str, *operands: Tensor, integers: bool = False) -> None:
    require_here(*operands)
    kind = operands[0].dtype
    if any(operand.dtype is not kind for operand in operands):
        raise popart_exception(f"{name} of {operands[0]} and {operands[-1]}: dtypes are never promoted. Cast one.")
    if not (kind.is_floating_point or (integers and kind.is_int)):
        raise NotEmulated(f"{name} of {kind}")


def _broadcast(name: str, lhs: Sequence[int], rhs: Sequence[int]) -> tuple[int, ...]:
    pairs = list(itertools.zip_longest(reversed(lhs), reversed(rhs), fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise popart_exception(f"{name}: the shapes {tuple(lhs)} and {tuple(rhs)} do not broadcast.")
    return tuple(max(pair) for pair in reversed(pairs))


def _summed_to(grad: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undo broadcasting."""
    if grad.shape == shape:
        return grad
    padded = (1,) * (grad.rank - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return _local("sum", [grad], shape, lambda values: values.sum(axes).reshape(shape))


def _binary(name: str, lhs: Tensor, rhs: Tensor, kernel: Callable[..., Any], left: Rule, right: Rule) -> Tensor:
    _require_arithmetic(name, lhs, rhs, integers=name != "div")
    return _local(
        name,
        [lhs, rhs],
        _broadcast(name, lhs.shape, rhs.shape),
        kernel,
        lambda grad, saved: _summed_to(left(grad, saved), lhs.shape),
        lambda grad, saved: _summed_to(right(grad, saved), rhs.shape),
    )


def add(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("add", lhs, rhs, np.add, lambda grad, _: grad, lambda grad, _: grad)


def sub(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("sub", lhs, rhs, np.subtract, lambda grad, _: grad, lambda grad, _: -grad)


def mul(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _binary("mul", lhs, rhs, np.multiply, lambda g, saved: g * saved(rhs), lambda g, saved: g * saved(lhs))


def div(lhs: Tensor, rhs: Tensor) -> Tensor:
    out: Tensor = _binary(
        "div", lhs, rhs, np.divide, lambda g, saved: g / saved(rhs), lambda g, saved: -(g * saved(out)) / saved(rhs)
    )
    return out


def negate(t: Tensor) -> Tensor:
    _require_arithmetic("negate", t, integers=True)
    return _local("negate", [t], t.shape, np.negative, lambda grad, _: -grad)


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtype | None = None,
    partials_type: dtype | None = None,
) -> Tensor:
    _require_arithmetic("matmul", lhs, rhs)
    # The option counts as it stands now, and the gradients inherit the choice.
    option = current().ir._pb_ir.getSessionOptions().partialsTypeMatMuls
    partials = partials_type or DTYPES.get(
        {"": "float32", "float": "float32", "half": "float16"}.get(option.lower(), "")
    )
    if partials not in (DTYPES["float16"], DTYPES["float32"]):
        raise ValueError(f"The partials type {partials_type or option!r} is neither float nor half.")
    if not (lhs.rank and rhs.rank) or lhs.shape[-1] != rhs.shape[-min(rhs.rank, 2)]:
        raise popart_exception(f"matmul: the shapes {lhs.shape} and {rhs.shape} do not fit.")
    shape = _broadcast("matmul", lhs.shape[:-2], rhs.shape[:-2]) + lhs.shape[-2:-1]
    if min(lhs.rank, rhs.rank) == 1:
        rows, columns = lhs if lhs.rank > 1 else lhs.reshape((1, -1)), rhs if rhs.rank > 1 else rhs.reshape((-1, 1))
        return matmul(rows, columns, None, output_type, partials).reshape(shape + rhs.shape[1:][-1:])
    half = partials is lhs.dtype is (output_type or lhs.dtype) is DTYPES["float16"]

    def product(a: Tensor, b: Tensor, like: Tensor) -> Tensor:
        return _summed_to(matmul(a, b, partials_type=partials), like.shape)

    def own(grad: Tensor) -> Tensor:
        return grad if grad.dtype is lhs.dtype else cast(grad, lhs.dtype)

    return _local(
        "matmul",
        [lhs, rhs],
        shape + rhs.shape[-1:],
        lambda a, b: kernels.matmul(a, b, half),
        lambda grad, saved: product(own(grad), _flipped(saved(rhs)), lhs),
        lambda grad, saved: product(_flipped(saved(lhs)), own(grad), rhs),
        kind=output_type,
    )


def _flipped(t: Tensor) -> Tensor:
    return t.transpose((*range(t.rank - 2), t.rank - 1, t.rank - 2))


def reshape(t: Tensor, shape: Sequence[int]) -> Tensor:
    require_here(t)
    if any(size == 0 or size < -1 for size in shape) or shape.count(-1) > 1:
        raise ValueError(f"The shape {shape} may hold only positive sizes and one -1.")
    sizes = tuple(t.nelms // abs(math.prod(shape)) if size == -1 else size for size in shape)
    if math.prod(sizes) != t.nelms:
        raise popart_exception(f"{t} cannot be reshaped to {shape}.")
    return _local("reshape", [t], sizes, lambda values: values.reshape(sizes), lambda grad, _: grad.reshape(t.shape))


def transpose(t: Tensor, permutation: Sequence[int] | None = None) -> Tensor:
    require_here(t)
    order = tuple(reversed(range(t.rank)) if permutation is None else permutation)
    if sorted(order) != list(range(t.rank)):
        error = ValueError if any(axis >= t.rank for axis in order) else popart_exception
        raise error(f"{order} is no permutation of all {t.rank} axes of {t}.")
    inverse = [order.index(axis) for axis in range(t.rank)]
    shape = [t.shape[axis] for axis in order]
    return _local("transpose", [t], shape, lambda x: x.transpose(order), lambda grad, _: grad.transpose(inverse))


def index(t: Tensor, key: Any) -> Tensor:
    """`t[key]`."""
    keys = key if isinstance(key, tuple) else (key,)
    if isinstance(key, (Tensor, np.ndarray, list)):
        raise NotEmulated("Indexing with a tensor or an array")
    if isinstance(key, bool) or not all(isinstance(part, (int, slice)) for part in keys):
        # PopXL tries to make an index array of such a tuple, and fails at that.
        error = ValueError if isinstance(key, tuple) else TypeError
        raise error(f"A tensor takes ints and slices as indices, not {key!r}.")
    require_here(t)
    if len(keys) > t.rank:
        raise popart_exception(f"{t} has fewer axes than the index {key!r}.")
    # PopXL turns i into i:i+1, which for -1 is empty.
    slices = tuple(slice(part, part + 1) if isinstance(part, int) else part for part in keys)
    sizes = [len(range(size)[part]) for size, part in zip(t.shape, slices)] + list(t.shape[len(keys) :])
    dropped = [axis for axis, part in enumerate(keys) if isinstance(part, int)]
    if not all(sizes[axis] for axis in dropped):
        raise ValueError(f"The index {key!r} selects nothing of {t}. An int must be in range, and not -1.")

    def spread(values: Array) -> Array:
        whole = np.zeros(t.shape, values.dtype)
        whole[slices] = values
        return whole

    out = _local("slice", [t], sizes, lambda x: x[slices], lambda grad, _: _local("pad", [grad], t.shape, spread))
    return out.reshape([size for axis, size in enumerate(sizes) if axis not in dropped]) if dropped else out


def _spans(axis: int, sizes: Sequence[int]) -> list[tuple[slice, ...]]:
    return [(slice(None),) * axis + (slice(end - size, end),) for size, end in zip(sizes, itertools.accumulate(sizes))]


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    parts = list(ts)
    require_here(*parts)
    if len({part.dtype for part in parts}) > 1:
        raise TypeError(f"concat takes tensors of one dtype, not {parts}.")
    if not parts:
        raise ValueError("concat was given no tensors.")
    axis, first = axis_of(parts[0], axis), parts[0].shape
    if len({(part.rank, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise popart_exception(f"{parts} differ in more than the axis {axis}.")
    sizes = [part.shape[axis] for part in parts]

    def taking(span: tuple[slice, ...]) -> Rule:
        return lambda grad, _: grad[span]

    shape = (*first[:axis], sum(sizes), *first[axis + 1 :])
    return _local("concat", parts, shape, lambda *x: np.concatenate(x, axis), *map(taking, _spans(axis, sizes)))


def split(t: Tensor, splits: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    require_here(t)
    axis = axis_of(t, axis)
    if isinstance(splits, int) and t.shape[axis] % splits:
        raise ValueError(f"Axis {axis} of {t} does not divide into {splits} pieces. An int counts the pieces.")
    sizes = [t.shape[axis] // splits] * splits if isinstance(splits, int) else list(splits)
    if sum(sizes) != t.shape[axis]:
        raise popart_exception(f"The sizes {sizes} do not add up to axis {axis} of {t}.")

    def run(_: Machine, operands: list[Value]) -> list[Value]:
        return [[own[span] for own in operands[0]] for span in _spans(axis, sizes)]

    def gradient(grads: list[Any], wanted: list[bool], saved: Saved) -> list[Tensor]:
        parts = [constant(np.zeros(s.shape), t.dtype) if grad is None else grad for grad, s in zip(grads, specs)]
        whole = concat(parts, axis)
        current()._nodes[-1].unlowered = f"The gradient of the split at {node.where} cannot be compiled. Slice instead."
        return [whole]

    specs = [TensorSpec((*t.shape[:axis], size, *t.shape[axis + 1 :]), t.dtype) for size in sizes]
    node = record("split", [t], specs, run, gradient)
    return list(node.outputs)


def softmax(t: Tensor, axis: int) -> Tensor:
    """Over `axis` and all later axes together."""
    _require_arithmetic("softmax", t)
    axes, options = tuple(range(axis_of(t, axis), t.rank)), current().ir._pb_ir.getSessionOptions()

    def rule(grad: Tensor, saved: Saved) -> Tensor:
        return _local("softmax_grad", [grad, saved(out)], t.shape, lambda g, p: kernels.softmax_gradient(g, p, axes))

    out = _local("softmax", [t], t.shape, lambda x: kernels.softmax(x, axes, not options.enableNonStableSoftmax), rule)
    return out


def _activation(name: str, t: Tensor, values: Callable[..., Any], slope: Callable[..., Any]) -> Tensor:
    _require_arithmetic(name, t)
    return _local(name, [t], t.shape, values, lambda g, saved: _local(f"{name}_grad", [g, saved(t)], t.shape, slope))


def gelu(t: Tensor) -> Tensor:
    return _activation("gelu", t, kernels.gelu, kernels.gelu_gradient)


def geluerf(t: Tensor) -> Tensor:
    return _activation("geluerf", t, kernels.geluerf, kernels.geluerf_gradient)


def cast(t: Tensor, data_type: dtype) -> Tensor:
    require_here(t)
    if not isinstance(data_type, dtype):
        raise TypeError(f"cast takes a popxl dtype, not {data_type!r}.")
    return _local("cast", [t], t.shape, lambda x: x, lambda grad, _: cast(grad, t.dtype), kind=data_type)
