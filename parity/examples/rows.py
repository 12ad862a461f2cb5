"""One row of a batch by itself: its inputs without their padding, and its part of what the whole batch gave."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from parity.common.paths import Inputs


@dataclass(frozen=True)
class Row:
    number: int
    batch: int
    masks: Sequence[torch.Tensor]
    """The batch's padding masks, each of the shape (batch, seq)."""

    @classmethod
    def of(cls, inputs: Inputs, number: int | None = None, declared: Sequence[str] = ()) -> "Row":
        """By default the row with the most padding, or else the last. `declared` names masks beside the usual one."""
        tensors = inputs.tensors()
        masks = [
            tensor.bool().cpu()
            for path, tensor in tensors.items()
            if tensor.ndim == 2 and (path in declared or path.endswith("attention_mask"))
        ]
        batch = min((len(tensor) for tensor in masks or [t for t in tensors.values() if t.ndim][:1]), default=0)
        if number is None:
            number = min(reversed(range(batch)), key=lambda row: sum(int(mask[row].sum()) for mask in masks), default=0)
        return cls(number, batch, masks)

    def inputs(self, inputs: Inputs) -> Inputs:
        """A tensor that has several entries for each row, as the patches of images do, is split evenly."""

        def own(_: str, tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.ndim or len(tensor) % self.batch:
                return tensor
            part = tensor.chunk(self.batch)[self.number]
            # An image may have as many channels as the text has tokens.
            mask = next((mask for mask in self.masks if mask.shape == tensor.shape[:2] and tensor.ndim < 4), None)
            return (part if mask is None else part[:, mask[self.number].to(part.device)]).clone()

        return inputs.map(own)

    def part_of(self, output: torch.Tensor, shape: Sequence[int]) -> torch.Tensor | None:
        """What belongs to this row in an `output` of the batch, if that has the `shape` which the row gives alone."""
        if output.ndim != len(shape) or not shape or len(output) != self.batch * shape[0]:
            return None
        part = output.chunk(self.batch)[self.number]
        for axis, size in enumerate(shape):
            if (whole := part.shape[axis]) == size:
                continue
            kept = [mask[self.number] for mask in self.masks if mask.shape[1] == whole]
            if kept := [real for real in kept if real.sum() == size]:
                part = part.index_select(axis, kept[0].nonzero()[:, 0])
            elif (whole, size) == (self.batch, 1):  # Every row is scored against every other.
                part = part.narrow(axis, self.number, 1)
            elif whole > size and self.masks:
                # Frames of audio are fewer than its samples, and are padded on the same side.
                part = part.narrow(axis, 0 if self.masks[0][self.number, 0] else whole - size, size)
            else:
                return None
        return part
