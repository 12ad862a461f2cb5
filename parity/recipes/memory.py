"""How much memory the check of a named model takes, whole or streamed, and which check would fit if it does not."""

import itertools
from dataclasses import replace

from parity.common.dtypes import resolve
from parity.common.errors import InvalidArgument
from parity.common.limits import how_to_raise, limit
from parity.hf.attention import WHOLE_SCORES
from parity.hf.extent import Extent
from parity.hf.outline import Outline
from parity.recipes.options import Recipe, command_of
from parity.search.streaming.candidates import HEAD_LOGITS, HEAD_WEIGHTS
from parity.suite.case import ON_REQUEST

# Peak bytes per parameter of a whole model, without and with a backward pass: both sides, and the gradients' truth.
_FORWARD_BYTES, _BACKWARD_BYTES = 12, 22
# Each rank also gets the weights, and loads a reference of its own.
_RANK_BYTES = 8
# A value that passes between modules is held by both sides, with its truth, with and without hooks.
_ACTIVATION_BYTES, _LOGIT_BYTES, _SCORE_BYTES = 24, 48, 48
# The reference's attention mask has a twin, and the candidate has a mask too.
_MASK_BYTES = 16


def needed(recipe: Recipe, outline: Outline, streamed: bool, ranks: int, extent: Extent) -> int:
    """In bytes, beside what Python and the libraries take, for the recipe's widest dtype and largest example."""
    backward, tokens = "backward" in recipe.wanted_checks, extent.rows * extent.tokens
    # An encoder of images or sounds is held whole, also where the rest is streamed.
    media = extent.largest_value * _SCORE_BYTES + extent.media_values * _ACTIVATION_BYTES * backward
    masks = tokens * extent.tokens * _MASK_BYTES
    scores = min(tokens * extent.tokens * outline.heads, WHOLE_SCORES) * _SCORE_BYTES
    per_block = tokens * outline.block_width * _ACTIVATION_BYTES * (3 if backward else 1) + scores * backward
    logits = tokens * outline.vocab * (2 if backward else 1)
    if not streamed:
        weights = outline.parameters * ((_BACKWARD_BYTES if backward else _FORWARD_BYTES) + _RANK_BYTES * ranks)
        return weights + media + outline.layers * per_block + scores + masks + logits * _LOGIT_BYTES
    size = max(resolve(dtype).itemsize for dtype in recipe.dtype)
    # Weights in the dtype in which they are stored are only mapped from their files.
    cast = max(resolve(dtype).itemsize * (dtype != outline.stored_dtype) for dtype in recipe.dtype)
    head, whole = outline.vocab * outline.hidden, 0
    if recipe.streams_the_candidate:
        head, logits = min(head, HEAD_WEIGHTS), min(logits, 2 * HEAD_LOGITS)
    else:
        on_the_cpu = (recipe.device or "cpu") == "cpu"
        examples = 2 + recipe.max_examples
        per_parameter = size * (on_the_cpu * (1 + backward) + examples * backward) + _RANK_BYTES * bool(ranks)
        whole = outline.parameters * per_parameter + outline.layers * per_block // 4

    def stage(parameters: int, largest: int) -> int:
        """A gradient is held by both sides with a correction, twice over in half precision, and one as two twins."""
        return parameters * 2 * cast + backward * (parameters * 12 + largest * 20)

    # transformers casts each weight once as it loads, to find out what is missing.
    loading = cast * max(outline.vocab * outline.hidden, outline.largest_in_block)
    block = stage(outline.block_parameters, outline.largest_in_block) + per_block + scores
    return whole + media + max(loading, masks + block, masks + stage(head, head) + logits * _LOGIT_BYTES)


def must_stream(recipe: Recipe, outline: Outline, ranks: int, extent: Extent) -> bool:
    """Whether to check the model a block at a time. If it fits in no way that the recipe allows, this raises."""
    room = limit("memory")
    ways = [False] if recipe.tiny else [False, True] if recipe.stream is None else [recipe.stream]
    for streamed in ways:
        if (least := needed(recipe, outline, streamed, ranks, extent)) <= room:
            return streamed
    shorter = "give smaller inputs, " if recipe.inputs else ""
    raise InvalidArgument(
        f"{_too_large(recipe, outline, extent, least, ways[-1])}, {shorter}or run a check that fits:\n"
        f"  {command_of(_lighter(recipe, outline, ranks, extent, room))}"
    )


def require_room_beside_file(recipe: Recipe, outline: Outline, extent: Extent) -> None:
    """For a file that cannot be checked a block at a time."""
    if (least := needed(recipe, outline, False, 0, extent)) > limit("memory"):
        raise InvalidArgument(f"{_too_large(recipe, outline, extent, least, False)}, or use smaller inputs.")


def _too_large(recipe: Recipe, outline: Outline, extent: Extent, least: int, streamed: bool) -> str:
    inputs = "its images or sounds" if extent.media_values else f"up to {extent.tokens:,} tokens"
    return (
        f"{recipe.model[0]} has {outline.parameters:,} parameters, so checking it {'a block at a time ' * streamed}on "
        f"{inputs} takes about {least / 1e9:,.1f} GB of memory, and the limit is {limit('memory') / 1e9:,.1f} GB. You "
        f"can {how_to_raise('memory', f'{-(-least // 10**9)}GB')}"
    )


def _lighter(recipe: Recipe, outline: Outline, ranks: int, extent: Extent, room: int) -> Recipe:
    """The check that gives up least, with some room to spare. Given inputs keep their length."""
    halvings = range(0 if recipe.inputs else recipe.seq.bit_length())
    lengths = [recipe.seq >> count for count in halvings if recipe.seq >> count >= 8]
    passes = tuple(check for check in recipe.checks or () if check not in ON_REQUEST) or None
    for seq, checks in itertools.product(lengths or [recipe.seq], (passes, ("forward",))):
        option = replace(recipe, seq=seq, checks=checks, stream=None if recipe.tiny else outline.streams or None)
        shorter = extent._replace(tokens=max(extent.tokens - recipe.seq + seq, 1))
        if needed(option, outline, outline.streams and not recipe.tiny, ranks, shorter) <= 0.9 * room:
            return option
    return replace(recipe, tiny=True, stream=None, candidate=None, inputs=(), seq=min(recipe.seq, Recipe.seq))
