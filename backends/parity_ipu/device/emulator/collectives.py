"""The ops between replicas. Their gradients are PopXL's, which are not those of the mathematics."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, Iterable, NoReturn

import numpy as np

from .errors import NotEmulated, popart_exception
from .graph import axis_of, current, record, require_here
from .tensor import Tensor, TensorSpec

if TYPE_CHECKING:
    from .dtypes import Array
    from .graph import Gradient, Value
    from .ir import ReplicaGrouping
    from .session import Machine

_OTHER_REDUCTIONS = ("mean", "mul", "min", "max", "and", "or", "square_add")


def _group_of(t: Tensor, group: ReplicaGrouping | None, op: str = "add") -> ReplicaGrouping:
    if op in _OTHER_REDUCTIONS:
        raise NotEmulated(f"The reduction {op!r}", "Use 'add'.")
    if op != "add":
        raise ValueError(f"There is no reduction {op!r}.")
    require_here(t)
    return group or current().ir.replica_grouping()


def _collective(
    name: str,
    t: Tensor,
    shape: Iterable[int],
    group: ReplicaGrouping,
    exchange: Callable[[Value], Iterable[Array]],
    gradient: Gradient | None,
) -> Tensor:
    """`exchange` goes from what a group's members hold to what each of them gets."""

    def run(machine: Machine, operands: list[Value]) -> list[Value]:
        results: dict[int, Array] = {}
        for members in group._members(machine.replicas):
            results.update(zip(members, exchange([operands[0][member] for member in members])))
        return [[results[replica] for replica in range(machine.replicas)]]

    return record(name, [t], [TensorSpec(shape, t.dtype)], run, gradient).outputs[0]


def _total(held: Value) -> Array:
    return functools.reduce(np.add, held)


def _plain_axis(name: str, t: Tensor, axis: int) -> int:
    if axis < 0:
        raise NotEmulated(f"{name} on a negative axis", "PopXL would use axis 0 in silence. Count from the front.")
    return axis_of(t, axis)


def replicated_all_reduce(t: Tensor, op: str = "add", group: ReplicaGrouping | None = None) -> Tensor:
    """No gradient flows through it. Where another path exists, nothing says so."""
    return _collective("all_reduce", t, t.shape, _group_of(t, group, op), lambda held: [_total(held)] * len(held), None)


def _gathered(t: Tensor, axis: int, group: ReplicaGrouping) -> Tensor:
    shape = (*t.shape[:axis], t.shape[axis] * group.group_size, *t.shape[axis + 1 :])
    return _collective(
        "all_gather",
        t,
        shape,
        group,
        lambda held: [np.concatenate(held, axis)] * len(held),
        lambda grads, *_: [_sliced(grads[0], axis, group)],
    )


def _sliced(t: Tensor, axis: int, group: ReplicaGrouping) -> Tensor:
    shape = (*t.shape[:axis], t.shape[axis] // group.group_size, *t.shape[axis + 1 :])
    return _collective(
        "replicated_slice",
        t,
        shape,
        group,
        lambda held: [np.split(own, len(held), axis)[place] for place, own in enumerate(held)],
        lambda grads, *_: [_gathered(grads[0], axis, group)],
    )


def replicated_all_gather(
    t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None, output_shape: str = "auto"
) -> Tensor:
    """Each replica's gradient is its own slice of its own incoming gradient, not summed over the group."""
    group = _group_of(t, group)
    if output_shape not in ("auto", "concat", "new_axis", "meta_shape"):
        raise ValueError(f"There is no output_shape {output_shape!r}.")
    if output_shape == "meta_shape" or (output_shape == "new_axis" and axis):
        raise NotEmulated(f"replicated_all_gather with output_shape={output_shape!r} on axis {axis}")
    source = t.reshape((1, *t.shape)) if output_shape == "new_axis" else t
    return _gathered(source, _plain_axis("replicated_all_gather", source, axis), group)


def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """An axis that is left with size 1 is dropped."""
    group, axis = _group_of(t, group), _plain_axis("replicated_slice", t, axis)
    if t.shape[axis] % group.group_size:
        raise ValueError(f"{group.group_size} replicas do not divide axis {axis} of {t}.")
    own = _sliced(t, axis, group)
    if own.shape[axis] > 1:
        return own
    if axis and t.rank > 2:
        raise NotEmulated("replicated_slice that drops a later axis", "PopXL would reorder the other axes in silence.")
    return own.reshape(own.shape[:axis] + own.shape[axis + 1 :])


def replicated_reduce_scatter(t: Tensor, op: str = "add", group: ReplicaGrouping | None = None) -> Tensor:
    """Each replica keeps a flat piece of the sum. The last is filled up with zeros."""
    group = _group_of(t, group, op)
    size = -(-t.nelms // group.group_size)

    def exchange(held: Value) -> Any:
        return np.split(np.pad(_total(held).reshape(-1), (0, size * len(held) - t.nelms)), len(held))

    def gradient(*_: object) -> NoReturn:
        raise popart_exception("replicated_reduce_scatter has no gradient. Keep it out of differentiated graphs.")

    return _collective("reduce_scatter", t, (size,), group, exchange, gradient)
