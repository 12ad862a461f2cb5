"""How large the largest example of a named model is, measured on its inputs and without its weights."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from parity.common.paths import leaves
from parity.hf.attention import WHOLE_SCORES
from parity.hf.calling import is_of_transformers, outputs
from parity.hf.checkpoint import Checkpoint
from parity.hf.loading import quietly

_INDICES = ("_ids", "timestep", "labels")


class Extent(NamedTuple):
    rows: int
    tokens: int
    """In each row."""
    media_values: int = 0
    """How many values its modules return in all, if it takes images or sounds."""
    largest_value: int = 0
    """The size of the largest of those tensors."""


def extent_of(batches: Sequence[Mapping[str, torch.Tensor]], checkpoint: Checkpoint) -> Extent:
    """That of the longest text together with that of the largest medium."""
    texts = [t.shape for batch in batches for name, t in batch.items() if name.endswith(("input_ids", "inputs_embeds"))]
    rows, tokens = max(((shape[0], shape[1]) for shape in texts if len(shape) > 1), key=_scores, default=(1, 1))
    largest = max(batches, key=_media_size)
    sizes = _sizes_of_activations(checkpoint.sketch(), largest) if _media_size(largest) else []
    return Extent(rows, tokens, sum(sizes), max(sizes, default=0))


def _scores(shape: tuple[int, int]) -> int:
    return shape[0] * shape[1] ** 2


def _media_size(batch: Mapping[str, torch.Tensor]) -> int:
    return sum(
        t.numel() for name, t in batch.items() if t.is_floating_point() and not name.endswith(("mask", "embeds"))
    )


def _sizes_of_activations(model: Any, inputs: Mapping[str, torch.Tensor]) -> list[int]:
    """Run a model on the meta device, which knows only shapes. Where it needs a value, what came before counts."""
    seen: dict[int, tuple[torch.Tensor, int]] = {}

    def note(module: object, args: object, output: object) -> None:
        for position, tensor in enumerate(leaf for _, leaf in leaves(output, "") if torch.is_tensor(leaf)):
            # Attention returns its scores second, and large ones are computed in pieces.
            seen.setdefault(id(tensor), (tensor, min(tensor.numel(), WHOLE_SCORES) if position else tensor.numel()))

    for module in model.modules():
        module.register_forward_hook(note)
    given = {
        # The few integers that describe an image are read as numbers.
        name: t.to("meta", torch.float32) if t.is_floating_point() else t.to("meta") if name.endswith(_INDICES) else t
        for name, t in inputs.items()
        if not name.endswith("mask")
    }
    with contextlib.suppress(Exception), quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        model.eval()(**given) if is_of_transformers(model) else outputs(model.eval(), **given)
    return [size for _, size in seen.values()]
