"""Which examples the suite of a named model runs."""

from typing import Any

from parity.hf.given import batches_in
from parity.hf.samples import MOST_ROWS
from parity.recipes.options import Recipe


def drawn_sizes(recipe: Recipe, is_one_sequence: bool = False) -> dict[str, Any]:
    """The arguments for the suite. Given inputs are gone through once, a `part` of a few rows at a time."""
    if recipe.inputs:
        count = len(batches_in(recipe.inputs, MOST_ROWS))
        return {"dims": {"part": (0, count - 1)}, "examples": [{"part": n} for n in range(count)], "max_examples": 0}
    seq = recipe.seq
    if is_one_sequence:
        # The engine takes it in batches of several sizes, so other lengths are drawn only on request.
        asked = 0 if recipe.max_examples == Recipe.max_examples else recipe.max_examples
        return {"dims": {"seq": (1, seq)}, "examples": [{"seq": seq}], "max_examples": asked}
    return {
        "dims": {"batch": (1, MOST_ROWS), "seq": (1, seq), "padding": (0, seq - 1)},
        # Kernels take one path where there is a mask and another where there is none.
        "examples": [
            {"batch": 1, "seq": seq, "padding": 0},
            {"batch": 2, "seq": seq // 2 + 1, "padding": -(-seq // 8)},
        ],
        "max_examples": recipe.max_examples,
    }
