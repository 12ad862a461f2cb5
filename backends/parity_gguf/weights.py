"""Judges each tensor of a file by what its own type must lose, and says how a wrong one is wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from parity.adapter import Difference, Gap, margins, percent
from parity_gguf.files import File, Stored
from parity_gguf.pairing import Pairing, Source, interleaving, order_by_value, pieces

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_UNKNOWN_LAYOUT = "If this architecture is converted in a way of its own, leave that out with --ignore."
_MOST_EXPLAINED = 4
_HALF_STEP = 2.0**-24
"""The smallest number of float16."""


@dataclass
class Loss:
    """Sums over one tensor. The first three are of squares."""

    size: float = 0.0
    error: float = 0.0
    due: float = 0.0
    """The error that the tensor's type usually makes."""
    product: float = 0.0
    count: int = 0
    worst: tuple[float, int, int] = (0.0, 0, 0)
    """The largest error of a block over its due, with the block's row and first column."""

    @property
    def factor(self) -> float:
        return self.product / self.size if self.size else 1.0

    def share(self, squares: float) -> float:
        return math.sqrt(squares / self.size) if self.size else math.inf if squares else 0.0

    @property
    def allowed_factor(self) -> float:
        due = min(self.share(self.due), 1.0)
        return margins.LEAST_GGUF_FACTOR + margins.OVER_SQUARED_LOSS * due**2 + 5 * due / math.sqrt(self.count)

    @property
    def usage(self) -> tuple[float, float, float]:
        """The shares of their budgets that the error, the factor and the worst block use."""
        error = math.sqrt(self.error / self.due) / margins.OVER_GGUF_LOSS
        return error, abs(self.factor - 1) / self.allowed_factor, self.worst[0] / margins.OVER_GGUF_LOSS_IN_A_BLOCK

    @property
    def is_sound(self) -> bool:
        return all(usage <= 1 for usage in self.usage)


def loss_of(source: Source, weight: torch.Tensor) -> Loss:
    loss, tensor = Loss(), source.tensor
    for rows in pieces(source.row_count(weight), source.as_matrix(weight).shape[1]):
        wanted, held = source.wanted(weight, rows), source.held(rows)
        errors = (held - wanted).unflatten(1, (-1, tensor.block_size)).square().mean(2)
        usual, of_blocks = _due(tensor, wanted)
        ratios = (errors / of_blocks).nan_to_num(math.inf)
        row, block = divmod(int(ratios.argmax()), ratios.shape[1])
        loss.worst = max(loss.worst, (math.sqrt(ratios[row, block]), rows.start + row, block * tensor.block_size))
        loss.size += float(wanted.square().sum())
        loss.error += float(errors.sum()) * tensor.block_size
        loss.due += float(usual.mean()) * wanted.numel()
        loss.product += float((held * wanted).sum())
        loss.count += wanted.numel()
    return loss


def _due(tensor: Stored, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean squared error that the type makes, by the nearest values and by all that share a block."""
    if dtype := _FLOATS.get(tensor.kind.name):
        # A file is often made from one in float16, which has rounded its tiny values.
        least = 1e-18 if dtype == torch.float32 else _HALF_STEP / 2
        due = (wanted.abs() * torch.finfo(dtype).eps / 2).clamp(min=least).square()
        return due, due
    # Scales are kept in float16, whose smallest step limits those of tiny values.
    peaks = wanted.abs().unflatten(1, (-1, 32)).amax(2)
    due = (margins.GGUF_LOSS * 2**-tensor.bits * peaks + _HALF_STEP * 2 ** min(tensor.bits, 8)).square()
    neglected = (peaks * margins.NEGLECTED_PEAKS / margins.OVER_GGUF_LOSS_IN_A_BLOCK).square() * tensor.is_weighted
    return due, due.maximum(neglected).unflatten(1, (-1, max(tensor.block_size // 32, 1))).amax(2)


def weight_differences(pairing: Pairing) -> Iterator[Difference | Gap]:
    unpaired = [tensor.name for tensor in pairing.unpaired_tensors]
    for name in unpaired:
        yield Gap.undecided(name, "it was made from no weight of the reference in a known way", _UNKNOWN_LAYOUT)
    for name in pairing.unpaired_weights:
        if name not in pairing.missing or unpaired:
            yield Gap.undecided(name, "no tensor of the file is known to hold it", _UNKNOWN_LAYOUT)
    if not unpaired:
        yield from (Difference(own, f"({weight}) is missing") for weight, own in pairing.missing.items())
    wrong = 0
    for source in {source.tensor.name: source for source in pairing.sources}.values():
        weight, name = pairing.weights[source.weight], source.tensor.name
        if not source.fits(weight):
            yield Difference(name, f"has the shape {source.tensor.shape}, and its original {tuple(weight.shape)}")
        elif not (loss := loss_of(source, weight)).is_sound:
            wrong += 1
            if wrong <= _MOST_EXPLAINED:
                yield Difference(name, f"({source.weight}) {_cause(source, pairing, loss)}")
            else:
                yield Difference(name, "is wrong too")


def vocabulary_differences(file: File, pairing: Pairing, tokenizer: Any) -> Iterator[Difference]:
    """A converter may drop the rows that no token has, or add some that are never chosen."""
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    for source in {source.tensor.name: source for source in pairing.sources if source.has_tokens}.values():
        name, rows, original = source.tensor.name, source.tensor.shape[0], len(pairing.weights[source.weight])
        if rows < (due := min(original, len(tokenizer) if tokenizer else original)):
            yield Difference(name, f"has {rows:,} rows, and the original has {due:,} tokens")
        elif tokens is not None and rows != len(tokens):
            yield Difference(name, f"has {rows:,} rows, and the file has {len(tokens):,} tokens")
        elif rows > original and source.held(slice(original, None)).any():
            yield Difference(name, f"has rows after the original's {original:,} that are not zeros")


def _cause(source: Source, pairing: Pairing, loss: Loss) -> str:
    weight, kind = pairing.weights[source.weight], source.tensor.kind.name
    usual = f"where {kind} loses about {percent(loss.share(loss.due))}"
    if not math.isfinite(loss.error):
        return "has NaN or infinity"
    is_scaled = (
        loss.error - (loss.factor - 1) ** 2 * loss.size <= margins.OVER_GGUF_LOSS**2 * loss.due + loss.error / 1e4
    )
    if loss.usage[1] > 1 and is_scaled:
        return f"is {loss.factor:.4g} times the original" if loss.factor else "is all zeros"
    if loss.share(loss.error) > margins.NEAR and (mistake := _mistake(source, pairing)):
        return mistake
    if loss.usage[0] > 1 or loss.usage[2] <= 1:
        return f"is off by {percent(loss.share(loss.error))}, {usual}"
    return f"is wrong in row {loss.worst[1]}" + (f", from column {loss.worst[2]}" if weight.ndim > 1 else "")


def _mistake(source: Source, pairing: Pairing) -> str | None:
    """What a tensor that is far from its original holds instead."""
    weights, weight = pairing.weights, pairing.weights[source.weight]

    def is_held(other: Source) -> bool:
        original = weights[other.weight]
        return other.fits(original) and other.distance(original) <= margins.NEAR and loss_of(other, original).is_sound

    if weight.ndim == 1 and is_held(replace(source, offset=1 - source.offset)):
        return "lacks the 1 that this model adds to its gains" if source.offset else "has 1 added to it"
    if weight.ndim == 2 and is_held(replace(source, is_transposed=not source.is_transposed)):
        return "is transposed"
    if (order := order_by_value(source, weight)) is not None and is_held(replace(source, rows=order)):
        own, due = _order_in_words(order), _order_in_words(source.rows)
        return f"has the wrong permutation: its rows are {own}, and should be {due}"
    for other in pairing.sources:
        if other.tensor.shape == source.tensor.shape and is_held(replace(other, tensor=source.tensor)):
            swapped = "is swapped with" if is_held(replace(source, tensor=other.tensor)) else "holds the values of"
            return f"{swapped} {other.tensor.name}"
    return None


def _order_in_words(order: torch.Tensor | None) -> str:
    if order is None or torch.equal(order, torch.arange(len(order))):
        return "in the original's order"
    counts = [heads for heads in range(1, len(order) // 2) if not len(order) % (2 * heads)]
    heads = next((heads for heads in counts if torch.equal(order, interleaving(len(order), heads))), None)
    return "in another order" if heads is None else f"interleaved within {heads} head{'s' * (heads > 1)}"
