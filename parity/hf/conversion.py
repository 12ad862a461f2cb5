"""How a converted checkpoint differs from the original, in its weights and settings."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from parity.checks.inspection import Difference
from parity.common.dtypes import name_of
from parity.hf.calling import generates, outputs
from parity.hf.checkpoint import EAGER, Checkpoint
from parity.hf.loading import quietly
from parity.hf.lookups import lookup_tables, wrong_rows
from parity.hf.settings import config_differences, generation_differences, pooling_differences, processor_differences
from parity.hf.storage import PIECE, are_equal, fault_in_fp8, weights_of
from parity.hf.tokenizing import tokenizer_differences
from parity.hf.weight_files import wrong_shape
from parity.results.coverage import Gap


@dataclass(frozen=True)
class Changes:
    found: Sequence[Difference | Gap]
    depths: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """For each list of layers that has another length, that length and the original's."""


def changes(original: Checkpoint, converted: Checkpoint, lazy: bool, inputs: Mapping[str, torch.Tensor]) -> Changes:
    (before, drawn), (after, faults) = (
        side.load(None, merged=True, lazy=lazy, **EAGER) for side in (original, converted)
    )
    with quietly():
        converted.read_json("generation_config.json")  # transformers would fall back on its defaults for a damaged one.
        found = [
            *_differences(before, after, faults, drawn, _fp8_blocks(after, original, converted)),
            *(_generated_padding(after, original.vocab, inputs) if converted.vocab > original.vocab else ()),
            *config_differences(before, after),
            *generation_differences(before, after),
            *tokenizer_differences(original, converted),
            *processor_differences(original, converted),
            *pooling_differences(original, converted),
        ]
    return Changes(found, _other_depths(before, after))


def _fp8_blocks(model: Any, original: Checkpoint, converted: Checkpoint) -> dict[str, tuple[int, int] | None]:
    """For each matrix of a conversion to FP8, the size of its blocks. None if it is stored as it was."""
    if converted.quantization in ({}, original.quantization):
        return {}
    rows, columns = converted.quantization.get("weight_block_size") or (128, 128)
    kept, state = {name for name, stored in converted.stored().items() if not stored.is_fp8}, model.state_dict()
    return {name: None if name in kept else (rows, columns) for name, weight in state.items() if weight.ndim > 1}


def _generated_padding(model: Any, vocab: int, inputs: Mapping[str, torch.Tensor]) -> Iterator[Difference]:
    """The examples compare only the real tokens' logits, but `generate` chooses among all."""
    given = {name: tensor.to(model.dtype) if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
    with torch.no_grad():
        logits = outputs(model, **given).get("logits") if generates(model) else None
    if logits is not None and logits.shape[-1] > vocab and (best := int(logits.argmax(-1).max())) >= vocab:
        how = f"is padded with tokens that it would generate, since {best:,} can score above all {vocab:,} real ones"
        yield Difference("config.vocab_size", how)


def _other_depths(before: Any, after: Any) -> dict[str, tuple[int, int]]:
    wanted, own = (
        {name: len(module) for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)}
        for model in (before, after)
    )
    return {name: (depth, wanted[name]) for name, depth in own.items() if wanted.get(name, depth) != depth}


def _differences(
    before: Any,
    after: Any,
    faults: Mapping[str, str],
    drawn: Collection[str],
    fp8: Mapping[str, tuple[int, int] | None],
) -> Iterator[Difference | Gap]:
    faults = {name: how for name, how in faults.items() if name not in drawn}
    yield from (Difference(name, how) for name, how in faults.items())
    originals, lookups = weights_of(before), lookup_tables(after)
    # Another architecture has its own names and layouts, but the same tokens.
    is_same_kind, names = type(before) is type(after), {_embedding_of(after): _embedding_of(before)}
    for name, value in weights_of(after).items():
        wanted = originals.get(names.get(name, name)) if is_same_kind or name in lookups else None
        if name in faults or name in drawn or (wanted is not None and are_equal(value, wanted)):
            continue
        if kinds := _not_finite([value]):
            kinds -= _not_finite(originals.values() if wanted is None else [wanted])
        is_alike = wanted is not None and wanted.shape == value.shape
        if kinds:
            yield Difference(name, f"holds {' and '.join(kinds)} that the original lacks")
        elif wanted is None:
            yield from [Gap.unavailable(name, "the original has no weight of that name")] if name in lookups else ()
        elif is_alike and value.ndim > 1 and _is_transposed(value, wanted):
            yield Difference(name, "is transposed")
        elif dtype := next((d for d in (torch.bfloat16, torch.float16) if are_equal(value, wanted, d)), None):
            yield Difference(name, f"is rounded to {name_of(dtype)}", fault=False)
        elif name in fp8 and value[: len(wanted)].shape == wanted.shape:
            how = _fault_beside_fp8(value[: len(wanted)], wanted, fp8[name])
            yield from [Difference(name, how)] if how else ()
        elif name in lookups and (wrong := wrong_rows(name, value, wanted)):
            yield wrong
        elif name in lookups and len(value) > len(wanted):
            yield Difference(name, f"is padded from {len(wanted):,} rows to {len(value):,}", fault=False)
        elif is_alike:
            yield Difference(name, "has other values", fault=False)


def _fault_beside_fp8(value: torch.Tensor, wanted: torch.Tensor, block: tuple[int, int] | None) -> str | None:
    """The reference takes over the matrices of a quantized candidate, so no example would show a fault in one."""
    if block is not None:
        return fault_in_fp8(value, wanted, block)
    is_kept = any(are_equal(value, wanted, dtype) for dtype in (None, torch.bfloat16, torch.float16))
    return None if is_kept else "has other values, though it is not quantized"


def _embedding_of(model: Any) -> str:
    """The name of the weight that holds its tokens' embeddings, if there is one."""
    with contextlib.suppress(NotImplementedError, AttributeError, StopIteration):  # A convolutional network has none.
        embedding = model.get_input_embeddings()
        return next(f"{name}.weight" for name, module in model.named_modules() if module is embedding)
    return ""


def _not_finite(weights: Iterable[torch.Tensor]) -> Counter[str]:
    counts = Counter[str]()
    for weight in weights:
        for piece in weight.reshape(-1).split(PIECE) if weight.is_floating_point() else ():
            counts += Counter(NaNs=int(piece.isnan().sum()), infinities=int(piece.double().isinf().sum()))
    return counts


def misfits(original: Checkpoint, converted: Checkpoint) -> list[Difference]:
    """Compare only the shapes in the files' headers, for a checkpoint that one odd expert keeps from loading."""
    wanted, stored = ({name: weight.shape for name, weight in side.stored().items()} for side in (original, converted))
    # If the conversion renamed weights, we cannot tell which ones to compare.
    if not (stored and stored.keys() <= wanted.keys()):
        return []
    return [
        Difference(name, wrong_shape(stored[name], shape) if name in stored else "is missing")
        for name, shape in wanted.items()
        if stored.get(name) != shape
    ]


def _is_transposed(value: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Whether each matrix of `value` either equals that of `wanted` or holds its elements in transposed order."""
    pairs = zip(value.reshape(-1, *value.shape[-2:]), wanted.reshape(-1, *wanted.shape[-2:]), strict=True)
    return all(torch.equal(one, other) or torch.equal(one.flatten(), other.T.flatten()) for one, other in pairs)
