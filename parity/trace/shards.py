"""Tensors spread over ranks. DTensor placements and declared layouts both come down to a `Shard`."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from parity.common.errors import InvalidArgument, RunError, suggest
from parity.suite.layouts import PADDING, Layout, Partial, Placement, Replicated, Sharded


@dataclass
class Shard:
    """One rank's part of a tensor. The shards of all the `ranks` together make one replica."""

    local: torch.Tensor
    shape: tuple[int, ...]
    ranks: tuple[int, ...]
    positions: dict[int, torch.Tensor] = field(default_factory=dict)
    """For each sharded dim, the index in the whole tensor of each local index."""
    share: float | None = None
    """If the shard is one term of a sum over ranks, the factor of that term."""


def join(shards: Sequence[Shard]) -> torch.Tensor:
    """The whole tensor. A sum over ranks is taken in float64, so that it adds no rounding of ours."""
    first = shards[0]
    is_sum = first.share is not None and first.local.is_floating_point()
    whole = torch.zeros(first.shape, dtype=torch.float64 if is_sum else first.local.dtype)
    for shard in shards:
        values = shard.local.to(whole.dtype)
        if shard.share not in (None, 1.0):
            values = values * shard.share
        for count, (dim, positions) in enumerate(shard.positions.items(), start=1):
            if not (real := positions != PADDING).all():
                values, positions = values.index_select(dim, real.nonzero()[:, 0]), positions[real]
            shape = (*values.shape[:dim], first.shape[dim], *values.shape[dim + 1 :])
            target = whole if count == len(shard.positions) else values.new_zeros(shape)
            values = target.index_add_(dim, positions, values)
        if not shard.positions:
            whole += values
    return whole


@dataclass(frozen=True)
class Mesh:
    """One rank's place in a device mesh. `axes` gives the size of each named axis, outermost first."""

    axes: Mapping[str, int]
    rank: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.axes.values())

    def split(self, whole: torch.Tensor, layout: Layout, path: str) -> torch.Tensor:
        """This rank's part of `whole`."""
        for dim, positions in self._positions(tuple(whole.shape), layout, path).items():
            padded = torch.cat([whole, whole.new_zeros((*whole.shape[:dim], 1, *whole.shape[dim + 1 :]))], dim)
            whole = padded.index_select(dim, positions.remainder(padded.shape[dim]).to(whole.device))
        for axis, placement in self._placements(layout, path).items():
            if isinstance(placement, Partial):
                # Each element goes to one rank, so that the sum is exact and no rank can be left out of it.
                owner = torch.arange(whole.numel(), device=whole.device).view(whole.shape) % self.axes[axis]
                whole = whole.masked_fill(owner != self._coordinates()[axis], 0)
        return whole

    def shard(self, local: torch.Tensor, shape: tuple[int, ...], layout: Layout, path: str) -> Shard:
        positions = self._positions(shape, layout, path)
        wanted = tuple(len(positions[dim]) if dim in positions else size for dim, size in enumerate(shape))
        if tuple(local.shape) != wanted:
            raise RunError(
                f"{path} is declared {layout}: of the full shape {shape}, rank {self.rank} of {self} should hold "
                f"{wanted}, but it holds {tuple(local.shape)}. Correct the case's layout, or the candidate.",
                shrinkable=True,
            )
        placements = self._placements(layout, path)
        grid = torch.arange(self.size).view(*self.axes.values())
        spread = [not isinstance(placement, Replicated) for placement in placements.values()]
        share = 1.0 if any(isinstance(placement, Partial) for placement in placements.values()) else None
        return Shard(local, shape, _group(grid, list(self._coordinates().values()), spread), positions, share)

    def __str__(self) -> str:
        return " x ".join(f"{axis}={size}" for axis, size in self.axes.items())

    def _coordinates(self) -> dict[str, int]:
        sizes = list(self.axes.values())
        return {axis: self.rank // math.prod(sizes[i + 1 :]) % sizes[i] for i, axis in enumerate(self.axes)}

    def _placements(self, layout: Layout, path: str) -> dict[str, Placement]:
        named = layout if isinstance(layout, Mapping) else {list(self.axes)[-1]: layout}
        for axis in named:
            if axis not in self.axes:
                raise RunError(f"The layout of {path} names the mesh axis {axis!r}. {suggest(axis, self.axes)}")
        return {axis: named.get(axis, Replicated()) for axis in self.axes}

    def _positions(self, shape: tuple[int, ...], layout: Layout, path: str) -> dict[int, torch.Tensor]:
        positions: dict[int, torch.Tensor] = {}
        for axis, placement in self._placements(layout, path).items():
            if isinstance(placement, Sharded):
                try:
                    if not -len(shape) <= placement.dim < len(shape):
                        raise InvalidArgument(f"it has no dim {placement.dim}. Correct the case's layout")
                    dim = placement.dim % len(shape)
                    held = positions.get(dim, torch.arange(shape[dim]))
                    positions[dim] = placement.select(held, self._coordinates()[axis], self.axes[axis])
                except InvalidArgument as error:
                    message = f"{path}, of shape {shape}, cannot be laid out as {layout} over {self}: {error}."
                    raise RunError(message, shrinkable=True) from None
        return positions


def _group(grid: torch.Tensor, coordinates: Sequence[int], spread: Sequence[bool]) -> tuple[int, ...]:
    index = tuple(slice(None) if along else at for at, along in zip(coordinates, spread, strict=True))
    return tuple(sorted(grid[index].flatten().tolist()))


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> torch.Tensor:
    """What this rank holds of a tensor that may be a DTensor."""
    local: torch.Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()
    return local


def distributed_like(whole: torch.Tensor, dtensor: Any) -> Any:
    """`whole` as a DTensor sharded like `dtensor` and otherwise replicated. This does not communicate."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = [Replicate() if placement.is_partial() else placement for placement in dtensor.placements]
    return distribute_tensor(whole, dtensor.device_mesh, placements, src_data_rank=None)


def dtensor_shard(dtensor: Any) -> Shard:
    """This rank's shard. Gathering is left to the parent, where a rank that misbehaved cannot stall the others."""
    from torch.distributed.tensor import Partial, Replicate, distribute_tensor

    dtensor, mesh = dtensor.detach(), dtensor.device_mesh
    plain = [
        Replicate() if p.is_partial() and not (type(p) is Partial and p.reduce_op in ("sum", "avg")) else p
        for p in dtensor.placements
    ]
    if plain != list(dtensor.placements):
        dtensor = dtensor.redistribute(mesh, plain)
    positions = {}
    for dim in sorted({p.dim % dtensor.ndim for p in plain if hasattr(p, "dim")}):
        # Sharding a range of indices in the same way shows where the local indices belong, for any kind of placement.
        indices = torch.arange(dtensor.shape[dim]).view([-1 if i == dim else 1 for i in range(dtensor.ndim)])
        along = [p if hasattr(p, "dim") and p.dim % dtensor.ndim == dim else Replicate() for p in plain]
        positions[dim] = distribute_tensor(indices, mesh, along, src_data_rank=None).to_local().flatten().cpu()
    shares = [1 / mesh.size(i) if p.reduce_op == "avg" else 1.0 for i, p in enumerate(plain) if isinstance(p, Partial)]
    ranks = _group(mesh.mesh, mesh.get_coordinate(), [not p.is_replicate() for p in plain])
    local = dtensor.to_local().clone().cpu()
    return Shard(local, tuple(dtensor.shape), ranks, positions, math.prod(shares) if shares else None)
