"""How a converted checkpoint differs from the original, in its weights and settings."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from parity.dtypes import name_of
from parity.execution.lazy import LazyWeights
from parity.hf.checkpoint import EAGER, Checkpoint
from parity.hf.shards import wrong_shape

_PIECE = 2**22


@dataclass(frozen=True)
class Difference:
    weight: str
    how: str
    fault: bool
    """True if no conversion would do this on purpose. Others may be intended, such as a norm folded into a matrix."""


@dataclass(frozen=True)
class Changes:
    weights: Sequence[Difference]
    settings: Sequence[str] = ()
    """The settings for generation that differ, each with both values."""
    depths: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """For each list of layers that has another length, that length and the original's."""


def changes(original: Checkpoint, converted: Checkpoint, lazy: bool) -> Changes:
    (before, drawn), (after, faults) = (
        side.load(None, merged=True, lazy=lazy, **EAGER) for side in (original, converted)
    )
    return Changes(
        _differences(before, after, faults, drawn), _other_settings(before, after), _other_depths(before, after)
    )


def _other_depths(before: Any, after: Any) -> dict[str, tuple[int, int]]:
    due, own = (
        {name: len(module) for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)}
        for model in (before, after)
    )
    return {name: (depth, due[name]) for name, depth in own.items() if due.get(name, depth) != depth}


def _other_settings(before: Any, after: Any) -> list[str]:
    if not (before.can_generate() and after.can_generate()):
        return []
    due, own = (model.generation_config.to_dict() for model in (before, after))
    # A switch that is off may be written out or left unset.
    return [
        f"{name} is {own.get(name)} and not {due.get(name)}"
        for name in sorted(due.keys() | own.keys())
        if not name.startswith(("_", "transformers_version", "use_cache"))
        and due.get(name) != own.get(name)
        and not all(side.get(name) is None or side[name] is False for side in (due, own))
    ]


def _differences(before: Any, after: Any, faults: Mapping[str, str], drawn: Collection[str]) -> list[Difference]:
    faults = {name: how for name, how in faults.items() if name not in drawn}
    found = [Difference(name, how, fault=True) for name, how in faults.items()]
    originals = _weights(before)
    for name, value in _weights(after).items():
        # Another architecture has its own names and layouts.
        due = originals.get(name) if type(before) is type(after) else None
        if name in faults or name in drawn or (due is not None and _are_equal(value, due)):
            continue
        if kinds := _not_finite([value]):
            kinds -= _not_finite(originals.values() if due is None else [due])
        if kinds:
            found.append(Difference(name, f"holds {' and '.join(kinds)} that the original lacks", fault=True))
        elif due is None or due.shape != value.shape:
            continue
        elif value.ndim > 1 and _is_transposed(value, due):
            found.append(Difference(name, "is transposed", fault=True))
        elif dtype := next((d for d in (torch.bfloat16, torch.float16) if _are_equal(value, due, d)), None):
            found.append(Difference(name, f"is rounded to {name_of(dtype)}", fault=False))
        else:
            found.append(Difference(name, "has other values", fault=False))
    return found


def _weights(model: Any) -> dict[str, torch.Tensor]:
    lazy = LazyWeights.of({"": model})
    return {name: weight.detach() for name, weight in (lazy.state() if lazy else model.state_dict()).items()}


def _are_equal(value: torch.Tensor, due: torch.Tensor, rounded_to: torch.dtype | None = None) -> bool:
    """The two may have different dtypes, and be too large to cast whole."""
    pieces = zip(*(tensor.reshape(-1).split(_PIECE) for tensor in (value, due)), strict=True)
    return value.shape == due.shape and all(_match(one, other.to(rounded_to or other.dtype)) for one, other in pieces)


def _match(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def _not_finite(weights: Iterable[torch.Tensor]) -> Counter[str]:
    counts = Counter[str]()
    for weight in weights:
        for piece in weight.reshape(-1).split(_PIECE) if weight.is_floating_point() else ():
            counts += Counter(NaNs=int(piece.isnan().sum()), infinities=int(piece.double().isinf().sum()))
    return counts


def misfits(original: Checkpoint, converted: Checkpoint) -> list[Difference]:
    """Compare only the shapes in the files' headers, for a checkpoint that one odd expert keeps from loading."""
    due, stored = ({name: weight.shape for name, weight in side.stored().items()} for side in (original, converted))
    # If the conversion renamed weights, we cannot tell which ones to compare.
    if not (stored and stored.keys() <= due.keys()):
        return []
    return [
        Difference(name, wrong_shape(stored[name], shape) if name in stored else "is missing", fault=True)
        for name, shape in due.items()
        if stored.get(name) != shape
    ]


def _is_transposed(value: torch.Tensor, due: torch.Tensor) -> bool:
    """Whether each matrix of `value` either equals that of `due` or holds its elements in transposed order."""
    pairs = zip(value.reshape(-1, *value.shape[-2:]), due.reshape(-1, *due.shape[-2:]), strict=True)
    return all(torch.equal(one, other) or torch.equal(one.flatten(), other.T.flatten()) for one, other in pairs)
