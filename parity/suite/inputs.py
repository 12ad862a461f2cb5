"""Descriptions of input tensors, whose shapes are written in terms of dims."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

from parity.common.errors import InvalidArgument

Shape = str | Sequence[int | str]
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def _parse(size: str) -> ast.expr:
    try:
        tree = ast.parse(size, mode="eval").body
    except SyntaxError:
        tree = ast.Constant(None)
    for node in ast.walk(tree):
        whole = isinstance(node, ast.Constant) and isinstance(node.value, int)
        if not (whole or isinstance(node, (ast.Name, ast.Load, ast.BinOp, *_OPERATORS))):
            raise InvalidArgument(
                f"{size!r} is not a size. Write dims and whole numbers joined by + - * or //, and put spaces only "
                "between sizes, as in 'batch seq 3*hidden'."
            )
    return tree


def _evaluate(node: ast.expr, dims: Mapping[str, Any]) -> int:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left, dims), _evaluate(node.right, dims))
    return int(dims[node.id] if isinstance(node, ast.Name) else ast.literal_eval(node))


class Spec:
    """One input tensor. `sizes` is the shape, then any other sizes that the distribution needs."""

    def __init__(self, kind: str, sizes: tuple[str, ...], settings: Mapping[str, Any]) -> None:
        self.kind, self.sizes, self.settings = kind, sizes, settings

    @property
    def is_unbounded(self) -> bool:
        """Whether it was given no scale, so that any values will do."""
        return self.kind == "normal" and self.settings["mean"] is None and self.settings["std"] is None

    def may_have(self, holes: bool) -> bool:
        """Whether a padding mask may have `holes`, or else padding on either side."""
        return bool(self.settings["holes"]) if holes else self.settings["side"] is None

    def names(self) -> list[str]:
        return [node.id for size in self.sizes for node in ast.walk(_parse(size)) if isinstance(node, ast.Name)]

    def resolve(self, dims: Mapping[str, Any]) -> list[int]:
        return [_evaluate(_parse(size), dims) for size in self.sizes]


def _sizes(shape: Shape) -> tuple[str, ...]:
    if not isinstance(shape, Sequence):
        raise InvalidArgument(f"The shape {shape!r} must be a string such as 'batch seq hidden', or a tuple of sizes.")
    sizes = tuple(shape.replace(",", " ").split() if isinstance(shape, str) else map(str, shape))
    for size in sizes:
        _parse(size)
    return sizes


def normal(shape: Shape, *, mean: float | None = None, std: float | None = None) -> Spec:
    """Gaussian values. Unless `mean` or `std` is given, they range from rows of zeros to the hundreds."""
    if std is not None and not std >= 0:
        raise InvalidArgument(f"std={std!r} must not be negative.")
    return Spec("normal", _sizes(shape), {"mean": mean, "std": std})


def uniform(shape: Shape, low: float = 0.0, high: float = 1.0) -> Spec:
    """Values spread evenly from `low` to `high`."""
    if not low < high:
        raise InvalidArgument(f"The range low={low!r}, high={high!r} is empty. Make low smaller than high.")
    return Spec("uniform", _sizes(shape), {"low": low, "high": high})


def token_ids(shape: Shape, vocab: int | str = "vocab") -> Spec:
    """Integers below `vocab`, a number or a dim. The first and last ids are favoured, as shards go wrong there."""
    if isinstance(vocab, int) and vocab < 1:
        raise InvalidArgument(f"vocab={vocab} leaves no id to draw. Give 1 or more.")
    return Spec("token_ids", _sizes(shape) + _sizes([vocab]), {})


def padding_mask(
    shape: Shape,
    *,
    side: Literal["left", "right"] | None = None,
    holes: bool | None = None,
    dtype: torch.dtype = torch.int64,
) -> Spec:
    """1 at tokens and 0 at padding, for a (batch, seq) shape. Outputs at padded positions are not compared.

    Unless a `side` is named, the padding comes on either side, and also as `holes` between the tokens.
    """
    sizes = _sizes(shape)
    if len(sizes) != 2:
        raise InvalidArgument(f"A padding mask has two sizes, as in 'batch seq', but {shape!r} has {len(sizes)}.")
    if side not in ("left", "right", None):
        raise InvalidArgument(f"side={side!r} must be 'left' or 'right'. Leave it out to have both.")
    if holes not in (True, False, None):
        raise InvalidArgument(f"holes={holes!r} must be True or False.")
    return Spec(
        "padding_mask", sizes, {"side": side, "holes": side is None if holes is None else holes, "dtype": dtype}
    )
