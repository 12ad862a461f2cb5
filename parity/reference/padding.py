"""Which positions of an output belong to padding, and so have no defined value.

A shape alone cannot tell: a pooled output may have as many features as the sequence has tokens. So the reference runs
once more with other values in the padding, and an axis is the sequence only if just its padded positions change.
"""

import functools
from collections.abc import Iterator, Sequence

import torch

from parity.common import margins
from parity.common.paths import Inputs


def padding_masks(inputs: Inputs, declared: Sequence[str]) -> list[torch.Tensor]:
    """The masks that hold some padding: the `declared` ones, and any (batch, seq) input named `attention_mask`."""
    return [
        tensor.bool().cpu()
        for path, tensor in inputs.tensors().items()
        if (path in declared or (path.endswith(".attention_mask") and tensor.ndim == 2))
        and bool(((tensor == 0) | (tensor == 1)).all() and tensor.any() and not tensor.all())
    ]


def with_other_padding(inputs: Inputs, masks: Sequence[torch.Tensor]) -> Inputs:
    """`inputs` with other valid values at the padded positions of each (batch, seq, ...) tensor."""
    tokens = {
        path: (tensor, mask)
        for path, tensor in inputs.tensors().items()
        for mask in masks
        if tensor.shape[:2] == mask.shape
        and tensor.dtype != torch.bool
        and not torch.equal(tensor.cpu(), mask.to(tensor.dtype))
    }
    varied = {path for path, (tensor, _) in tokens.items() if tensor.is_floating_point() or tensor.min() < tensor.max()}
    varied = {path for path in varied if not path.endswith("type_ids")} or varied

    def change(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if path not in (varied or tokens):
            return tensor
        if tensor.is_floating_point():
            other = tensor.flip(-1) / 2 - tensor.abs().mean()
        elif varied:
            # The commonest token may stand for an image, and must not be added.
            values, counts = tensor.unique(return_counts=True)
            rarest, second = values[counts.argsort(stable=True)[:2]]
            other = torch.where(tensor == rarest, second, rarest)
        else:
            other = (tensor - 1).abs()
        mask = tokens[path][1].to(tensor.device)
        return tensor.where(mask.view(*mask.shape, *[1] * (tensor.ndim - 2)), other)

    return inputs.map(change)


def _readings(shape: Sequence[int], masks: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yield each way that a mask can fit `shape`: on the batch axis and a later one, or with one row per token."""
    for mask in masks:
        for axis in range(1, len(shape)):
            if (shape[0], shape[axis]) == mask.shape:
                yield mask.reshape([size if i in (0, axis) else 1 for i, size in enumerate(shape)]).expand(*shape)
        if shape and shape[0] == mask.numel():
            yield mask.reshape(-1, *[1] * (len(shape) - 1)).expand(*shape)


def token_positions(output: torch.Tensor, other: object, masks: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Mark where `output` belongs to real tokens, or return None if all does. `other` is it with changed padding."""
    if not (isinstance(other, torch.Tensor) and other.shape == output.shape and output.numel()):
        return None
    for valid in _readings(output.shape, masks):
        wide = torch.complex128 if output.is_complex() else torch.float64
        moved = (output.to(wide) - other.to(wide)).abs().nan_to_num(0.0, 0.0, 0.0)
        # A reference may also set its padding to zero, where another implementation leaves what it computed.
        padded = output[~valid]
        blanked = output.ndim > 2 and not (padded.nan_to_num() if padded.is_floating_point() else padded).any()
        if moved[valid].mean() < margins.PADDING_UNMOVED * moved[~valid].mean() or (blanked and output[valid].any()):
            return valid
    return None


def token_mask(shape: Sequence[int], masks: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """True where a tensor inside the model belongs to a token, going by its shape alone. None if all of it does."""
    readings = list(_readings(shape, masks))
    if len(shape) == 3:
        # The last axis holds features, however many there are. Some models put the sequence first.
        found = [m[..., None] for m in masks if m.shape == shape[:2]] or [
            m.T[..., None] for m in masks if m.T.shape == shape[:2]
        ]
        readings = [mask.expand(*shape) for mask in found] or readings
    return functools.reduce(torch.logical_and, readings) if readings else None
