"""Feeding a candidate its sequence in chunks, and letting it generate."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from parity.common.errors import RunError
from parity.common.paths import Inputs, leaves
from parity.examples.rows import Row
from parity.trace import transformers_cache

_BLOCKS, _MOST_EDGES = [2**power for power in range(2, 13)], 4
_DECODER_IDS = "decoder_input_ids"
TOKENS_AFTER_MEDIA = 3
"""The tokens that stand for an image must be fed with it, so only these last ones of such a prompt are stepped."""
Step = Callable[..., tuple[Any, Any]]


def _conditioned(inputs: Inputs) -> str | None:
    """The keyword of the tokens, if they continue something else: an encoder's input, an image or a sound."""
    if _DECODER_IDS in inputs.kwargs:
        return _DECODER_IDS
    return "input_ids" if "input_ids" in inputs.kwargs and inputs.kwargs.keys() & transformers_cache.MEDIA else None


def sequence_of(inputs: Inputs) -> tuple[str, torch.Tensor]:
    """Return the name and value of the first input of shape (batch, seq, ...) that is not a mask."""
    if name := _conditioned(inputs):
        return f"input.{name}", inputs.kwargs[name]
    for path, tensor in inputs.tensors().items():
        if tensor.ndim > 1 and not path.endswith("mask"):
            return path, tensor
    raise RunError("decode and generate need an input of shape (batch, seq, ...), but the case has none.")


def per_token(output: object, shape: tuple[int, ...]) -> tuple[str, Any]:
    """Find the logits or hidden states: the first floating output whose shape starts with `shape`, (batch, seq)."""
    for path, leaf in leaves(output, "output"):
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.ndim > 2 and leaf.shape[:2] == shape:
            return path, leaf
    raise RunError(f"decode and generate need a floating output of shape {(*shape, '...')}, but there is none.")


def step_for(target: object, step: Step | None) -> Step:
    if step is None and not transformers_cache.is_model(target):
        raise RunError(
            "decode and generate do not know how this candidate keeps its cache. Give the case "
            "step=lambda module, state, *inputs: (output, new_state), where the first state is None."
        )
    return step or transformers_cache.step


def schedules(length: int, seed: int, start: int = 0) -> dict[str, list[int]]:
    """Return the chunk sizes of each schedule for the `length` tokens after `start` others.

    Which schedules there are does not depend on the seed. A single chunk uses no cache and is left out.
    """
    stream = random.Random(seed)

    def between(ends: Iterable[int]) -> list[int]:
        inner = sorted({min(max(end, 1), length - 1) for end in ends})
        return [end - begin for begin, end in itertools.pairwise([0, *inner, length])]

    ways = {"one token at a time": [1] * length} if length > 1 else {}
    if length > 2:
        ways["after a prefill"] = [-(-length // 2)] + [1] * (length // 2)
        ways["in uneven chunks"] = between(stream.sample(range(1, length - 1), stream.randint(1, length // 3)))
    if length > 2 and (blocks := [size for size in _BLOCKS if size < start + length]):
        # Caches and scans work in blocks. Chunks end at the edge of one, just before it, and just after it.
        edges = range(block := stream.choice(blocks[-4:]), start + length, block)
        ends = stream.sample(edges, stream.randint(1, min(len(edges), _MOST_EDGES)))
        ways["in chunks around the edges of blocks"] = between(end - start + stream.choice((-1, 0, 1)) for end in ends)
    return ways


def schedules_of(inputs: Inputs, seed: int) -> dict[str, list[int]]:
    """All left padding goes into the first chunk, as in generation, since a cached step assumes its token is real."""
    length, keyword = sequence_of(inputs)[1].shape[1], _conditioned(inputs)
    mask = inputs.kwargs.get(("decoder_" if keyword == _DECODER_IDS else "") + "attention_mask")
    padded = isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.numel()
    skipped = int((mask != 0).int().argmax(1).max()) if padded and mask is not None else 0
    skipped = max(skipped, length - TOKENS_AFTER_MEDIA - 1) if keyword == "input_ids" else skipped
    found = schedules(length - skipped, seed, skipped)
    return {name: [sizes[0] + skipped, *sizes[1:]] for name, sizes in found.items()}


def _chunk(inputs: Inputs, shape: torch.Size, start: int, end: int) -> Inputs:
    """The inputs for the tokens from `start` to `end`. A mask covers the earlier tokens too."""

    def part(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if _DECODER_IDS in inputs.kwargs and not path.startswith("input.decoder_"):
            return tensor
        return tensor[:, 0 if path.endswith("mask") else start : end].clone() if tensor.shape[:2] == shape else tensor

    return inputs.map(part)


def decode(target: object, step: Step, inputs: Inputs, seed: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """The per-token output of the whole sequence, for each schedule. The job's `seed` draws the chunks."""
    shape = sequence_of(inputs)[1].shape[:2]
    for name, sizes in schedules_of(inputs, seed).items():
        state, parts = None, []
        for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)]):
            chunk = _chunk(inputs, shape, start, end)
            output, state = step(target, state, *chunk.args, **chunk.kwargs)
            parts.append(per_token(output, (shape[0], end - start))[1].clone())
        yield name, torch.cat(parts, 1)


@dataclass(frozen=True)
class Prompts:
    """Rows of token ids of different lengths. The case passes ids by `keyword`, or else as its first argument."""

    rows: list[torch.Tensor]
    keyword: str | None
    new_tokens: int = 4
    context: Mapping[str, Any] = field(default_factory=dict)
    """The other inputs of all rows, where the tokens continue those."""

    def row(self, number: int) -> "Prompts":
        context = Inputs((), dict(self.context))
        row = replace(Row.of(context, number), batch=len(self.rows))
        return replace(self, rows=[self.rows[number]], context=row.inputs(context).kwargs)

    def inputs(self, ids: torch.Tensor, mask: torch.Tensor | None = None) -> Inputs:
        masks = {} if mask is None else {"attention_mask": mask}
        others = dict(self.context)
        if self.keyword != _DECODER_IDS:
            others.pop("attention_mask", None)
            # New tokens have the type of the last one.
            types = {name: value for name, value in others.items() if name.endswith("type_ids")}
            others |= {name: t[:, torch.arange(ids.shape[1]).clamp(max=t.shape[1] - 1)] for name, t in types.items()}
        return Inputs((), {self.keyword: ids} | others | masks) if self.keyword else Inputs((ids,), masks)

    def padded(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The rows padded on the left, as generation needs, with their mask if there is any padding."""
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
            for rows in (self.rows, [torch.ones_like(row) for row in self.rows])
        )
        return ids, None if mask.all() else mask


def prompts_of(inputs: Inputs, batched: bool) -> dict[str, Prompts]:
    """One prompt, and if the candidate takes a mask, a batch of three whose lengths differ where they can."""
    path, ids = sequence_of(inputs)
    if ids.is_floating_point() or ids.ndim != 2 or not ids.numel():
        raise RunError(f"generate needs token ids of shape (batch, seq), but {path} is {tuple(ids.shape)} {ids.dtype}.")
    mask = None if _DECODER_IDS in inputs.kwargs else inputs.kwargs.get("attention_mask")
    rows = list(ids) if mask is None else [row[keep.bool()] for row, keep in zip(ids, mask, strict=True)]
    keyword = next((name for name, value in inputs.kwargs.items() if value is ids), None)
    if _conditioned(inputs):
        whole = Prompts(rows, keyword, context={name: v for name, v in inputs.kwargs.items() if name != keyword})
        return {"alone": whole.row(0), "in a batch": whole}
    longest = sorted(rows, key=len, reverse=True)
    thirds = [row[: max(1, -(-len(row) * share // 3))] for share, row in zip((3, 1, 2), itertools.cycle(longest))]
    groups = {"alone": longest[:1]} | ({"in a batch": thirds} if batched or mask is not None else {})
    return {name: Prompts(group, keyword) for name, group in groups.items()}


def generate(target: object, step: Step | None, prompts: Prompts) -> Any:
    """The greedy continuation of each row, by the model's own `generate` unless the case says how to step."""
    ids, mask = prompts.padded()
    if step is None and transformers_cache.is_model(target):
        return transformers_cache.generate(target, ids, mask, prompts.new_tokens, prompts.context)
    step, state, tokens = step_for(target, step), None, []
    for _ in range(prompts.new_tokens):
        inputs = prompts.inputs(ids, mask)
        output, state = step(target, state, *inputs.args, **inputs.kwargs)
        ids = per_token(output, tuple(ids.shape))[1][:, -1:].argmax(-1)
        mask = None if mask is None else torch.nn.functional.pad(mask, (0, 1), value=1)
        tokens.append(ids)
    return torch.cat(tokens, 1)
