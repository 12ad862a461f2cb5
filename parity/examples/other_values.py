"""Inputs for a second call, made from the only ones that `parity.check` was given."""

import torch

from parity.common.paths import Inputs
from parity.examples.inputs import is_mask
from parity.examples.strides import strided_like


def other_values(inputs: Inputs) -> Inputs:
    """Other inputs that are as valid as the given ones, whose meaning is not known.

    Rolling each dim keeps a range, a symmetry and the sum of each row. Masks, positions, sorted values and triangular
    matrices would not survive that, so they stay in place.
    """

    def change(path: str, tensor: torch.Tensor) -> torch.Tensor:
        floating = tensor.is_floating_point() and tensor.element_size() > 1
        usable = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        if not usable or tensor.is_nested or not tensor.numel() or not tensor.ndim or path.endswith("mask"):
            return tensor
        if not floating:
            is_text = tensor.dtype in (torch.int32, torch.int64) and tensor.ndim == 2 and not _is_sorted(tensor)
            return strided_like(tensor.roll(1, -1), tensor) if is_text and tensor.max() > 1 else tensor
        if torch.equal(tensor, tensor.round()) or is_mask(path, tensor):
            return tensor
        triangular = tensor.ndim > 1 and not (tensor.triu(1).any() and tensor.tril(-1).any()) and tensor.shape[-2] > 1
        if not (triangular or _is_sorted(tensor)):
            values = tensor.roll([1] * tensor.ndim, list(range(tensor.ndim)))
        else:
            values = tensor
        return strided_like(values if _is_normalized(tensor) else values * 0.75, tensor)

    return inputs.map(change)


def _is_sorted(tensor: torch.Tensor) -> bool:
    steps = tensor.diff()
    return tensor.numel() > 3 and tensor.shape[-1] > 1 and bool((steps >= 0).all() or (steps <= 0).all())


def _is_normalized(tensor: torch.Tensor) -> bool:
    """Whether its rows are probabilities, their logarithms, or unit vectors."""
    rows = tensor.float()
    return any(
        bool(((total - 1).abs() < 0.02).all()) for total in (rows.sum(-1), rows.exp().sum(-1), rows.norm(dim=-1))
    )
