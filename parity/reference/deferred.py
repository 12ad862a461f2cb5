"""Large float64 matrices that are cheaper to compute again than to keep.

The gradient of a weight is the product of two thin matrices, or for an embedding mostly zeros. Its twins would be the
largest tensors of a run, and are read only once. So they are kept as a recipe, and computed a few rows at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_PIECE = 2**17


@dataclass(frozen=True, eq=False)
class Deferred:
    shape: torch.Size
    rows: Callable[[slice], torch.Tensor]
    """Computes these rows, always to the same values."""

    @classmethod
    def of(cls, matrix: torch.Tensor | Deferred) -> Deferred:
        return matrix if isinstance(matrix, Deferred) else cls(matrix.shape, lambda rows: matrix[rows].double())

    def map(self, function: Callable[..., torch.Tensor], *others: Deferred) -> Deferred:
        """The result of a `function` that works element by element."""
        return Deferred(self.shape, lambda rows: function(*(matrix.rows(rows) for matrix in (self, *others))))

    def pieces(self) -> Iterator[tuple[slice, torch.Tensor]]:
        count = self.shape[0]
        step = max(_PIECE * count // self.shape.numel(), 1)
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            yield rows, self.rows(rows)


def whole(matrix: torch.Tensor | Deferred) -> torch.Tensor:
    if not isinstance(matrix, Deferred):
        return matrix
    result = torch.empty(matrix.shape, dtype=torch.float64)
    for rows, piece in matrix.pieces():
        result[rows] = piece
    return result


def deferred_call(
    name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], exactness: torch.dtype
) -> Deferred:
    """One call of an op on twins. A product is computed in `exactness`. Thin operands are copied, lest they change."""
    if name == "mm":
        left, right = (operand.to(exactness, copy=True) for operand in args)
        return Deferred(torch.Size([len(left), right.shape[1]]), lambda rows: (left[rows] @ right).double())
    if name == "add":
        return Deferred.of(args[0]).map(lambda *terms: func(*terms, **kwargs), args[1])
    if name == "_to_copy":
        return Deferred.of(args[0])
    grad, indices, count, padding, scaled = args
    grad, indices = grad.reshape(-1, grad.shape[-1]).clone(), indices.flatten().clone()

    def of_embedding(rows: slice) -> torch.Tensor:
        inside = (indices >= rows.start) & (indices < rows.stop)
        own_padding = padding - rows.start if rows.start <= padding < rows.stop else -1
        result: torch.Tensor = func(
            grad[inside], indices[inside] - rows.start, rows.stop - rows.start, own_padding, scaled
        )
        return result

    return Deferred(torch.Size([count, grad.shape[1]]), of_embedding)
