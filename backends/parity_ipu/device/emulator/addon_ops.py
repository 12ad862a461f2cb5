"""The custom ops of popxl-addons that tensor-parallel layers are built from."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import collectives, ops
from .dtypes import DTYPES, dtype
from .graph import current, record
from .ir import ReplicaGrouping
from .tensor import Tensor


def _exchange(t: Tensor, op: str, group: ReplicaGrouping | None, forward: bool, backward: bool) -> Tensor:
    """The sum over the group, or else the identity, in each direction."""

    def gradient(grads: list[Any], *_: object) -> list[Tensor]:
        return [_exchange(grads[0], op, group, backward, forward)]

    if forward:
        result = collectives.replicated_all_reduce(t, op, group)
        current()._nodes[-1].gradient = gradient
        return result
    node = record("identity", [t], [t.spec], lambda _, operands: operands, gradient)
    node.unlowered = f"The all-reduce at {node.where} is an identity. Call apply_pre_alias_patterns(ir) to remove it."
    return node.outputs[0]


def replicated_all_reduce(t: Tensor, op: str = "add", group: ReplicaGrouping | None = None) -> Tensor:
    return _exchange(t, op, group, forward=True, backward=True)


def replicated_all_reduce_identical_inputs(t: Tensor, op: str = "add", group: ReplicaGrouping | None = None) -> Tensor:
    return _exchange(t, op, group, forward=False, backward=True)


def replicated_all_reduce_identical_grad_inputs(
    t: Tensor, op: str = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    return _exchange(t, op, group, forward=True, backward=False)


def trig_table_constants(
    seq_len: int, rotary_dim: int, base: int = 10000, dtype: dtype = DTYPES["float32"]
) -> tuple[Tensor, Tensor]:
    """As in popxl-addons, the angles are computed in `dtype`, which in float16 spoils those of late positions."""
    positions, features = (np.arange(*span).astype(dtype.as_numpy()) for span in ((seq_len,), (0, rotary_dim, 2)))
    angles = positions[:, None] * base ** (-features / rotary_dim)
    return ops.constant(np.sin(angles), dtype), ops.constant(np.cos(angles), dtype)


def rotary_pos_embed(t: Tensor, sin: Tensor, cos: Tensor, rotary_dim: int | None = None) -> Tensor:
    """Rotates adjacent pairs among the first `rotary_dim` features of (batch, seq, heads, features)."""
    *leading, width = t.shape
    turned = rotary_dim or width
    sin, cos = (table.reshape((-1, leading[1], 1, turned // 2, 1)) for table in (sin, cos))
    pairs = t[:, :, :, :turned].reshape((*leading, turned // 2, 2))
    even, odd = pairs[:, :, :, :, 0:1], pairs[:, :, :, :, 1:2]
    rotated = ops.concat([even * cos - odd * sin, odd * cos + even * sin], 4).reshape((*leading, turned))
    return rotated if turned == width else ops.concat([rotated, t[:, :, :, turned:]], 3)
