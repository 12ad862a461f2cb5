"""How a hand-sharded candidate spreads a tensor over ranks."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch

from parity.common.errors import InvalidArgument
from parity.common.paths import grad_of, is_grad, lookup

PADDING = -1


@dataclass(frozen=True)
class Replicated:
    """Every rank holds the whole tensor. This is the default."""


@dataclass(frozen=True)
class Partial:
    """The tensor is the sum of what the ranks hold."""


@dataclass(frozen=True, repr=False)
class Sharded:
    """Each rank holds a slice along `dim`.

    `uneven` says what happens to a size that the ranks do not divide: "chunk" shortens the last shards
    (`torch.chunk`, DTensor), "pad" fills those up with zeros, and "spread" gives the first shards one more
    (`torch.tensor_split`). `blocks` is for fused weights: the dim is first cut into that many equal blocks, or into
    blocks of those relative sizes, and a rank holds its slice of each.
    """

    dim: int
    _: KW_ONLY
    uneven: Literal["chunk", "pad", "spread"] | None = None
    blocks: int | tuple[int, ...] = 1

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int):
            raise InvalidArgument(f"Sharded(dim={self.dim!r}): give the index of a dimension, such as 0 or -1.")
        if self.uneven not in (None, "chunk", "pad", "spread"):
            raise InvalidArgument(f"uneven={self.uneven!r} must be 'chunk', 'pad', 'spread' or None.")
        if not self._shares or not all(isinstance(share, int) and share > 0 for share in self._shares):
            raise InvalidArgument(f"blocks={self.blocks!r} must be a positive count or a tuple of relative sizes.")

    @property
    def _shares(self) -> tuple[int, ...]:
        return (1,) * self.blocks if isinstance(self.blocks, int) else tuple(self.blocks)

    def __repr__(self) -> str:
        uneven = f", uneven={self.uneven!r}" if self.uneven else ""
        return f"Sharded({self.dim}{uneven}{f', blocks={self.blocks}' if self.blocks != 1 else ''})"

    def select(self, positions: torch.Tensor, rank: int, count: int) -> torch.Tensor:
        """The `positions` that `rank` of `count` holds, with `PADDING` for each padded slot."""
        unit, left = divmod(len(positions), sum(self._shares))
        if left:
            raise InvalidArgument(f"the size {len(positions)} cannot be cut into blocks={self.blocks}")
        held = []
        for block in positions.split([unit * share for share in self._shares]):
            if len(block) % count and self.uneven is None:
                raise InvalidArgument(
                    f"{count} ranks do not divide the size {len(block)}. Say how with uneven='chunk', 'pad' or "
                    "'spread', or draw only even sizes with parity.Dim(..., multiple_of='world_size')"
                )
            width = -(-len(block) // count)
            mine = block.tensor_split(count)[rank] if self.uneven == "spread" else block[rank * width :][:width]
            held.append(mine)
            if self.uneven == "pad":
                held.append(torch.full((width - len(mine),), PADDING))
        return torch.cat(held)


Placement = Replicated | Sharded | Partial
Layout = Placement | Mapping[str, Placement]
"""One placement, for the last axis of the mesh, or a placement for each named axis."""


def validate_layouts(layouts: object) -> None:
    if not isinstance(layouts, Mapping):
        raise InvalidArgument(f"layout={layouts!r} must be a dict such as {{'weight': parity.Sharded(0)}}.")
    for pattern, layout in layouts.items():
        if not all(isinstance(p, Placement) for p in (layout.values() if isinstance(layout, Mapping) else [layout])):
            raise InvalidArgument(
                f"layout[{pattern!r}] is {layout!r}. Give parity.Replicated(), parity.Sharded(dim) or "
                "parity.Partial(), or a dict from mesh axis names to those. DTensors need no declaration."
            )


def layout_of(layouts: Mapping[str, Layout], path: str) -> Layout | None:
    """The declared layout of `path`. A gradient is laid out like its tensor, but a partial tensor's is replicated."""
    declared = lookup(layouts, path)
    if declared is not None or not is_grad(path):
        return declared
    primal = lookup({grad_of(pattern): layout for pattern, layout in layouts.items()}, path)
    if isinstance(primal, Mapping):
        return {axis: placement for axis, placement in primal.items() if not isinstance(placement, Partial)}
    return None if isinstance(primal, Partial) else primal
