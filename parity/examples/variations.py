"""The ways in which an example departs from one plain call on well-behaved, contiguous values.

A variation is a tuple of the features below. Each belongs to a kind, which a case can turn off with `vary=`.
"""

from collections.abc import Collection, Iterable

Variation = tuple[str, ...]

LARGE, UNEVEN_ROWS, ZERO_ROWS, MINUS_INFINITY = "large values", "uneven rows", "zero rows", "minus infinity"
SECOND_CALL, AFTER_SHORTER, AFTER_LONGER = "second call", "after shorter", "after longer"
OTHER_VALUES, TWO_PASSES, NO_GRADIENTS = "other values", "two backward passes", "no gradients"
CALL_BETWEEN = "call between the passes"
LARGE_INSIDE, RARE_BRANCHES, POISON = "large values inside", "rare branches", "poisoned padding"
LEFT_PADDING, HOLES, BLANK_WEIGHTS = "left padding", "holes in the mask", "other gains and biases"
HALF_CACHE, QUANTIZED_CACHE, FLASH_ATTENTION = "float16 cache", "quantized cache", "flash attention"
ENGINE = frozenset({HALF_CACHE, QUANTIZED_CACHE, FLASH_ATTENTION})
"""Settings of an inference engine. They are tried only by a backend that lists them in its `variations`."""
AIMED = frozenset({LARGE_INSIDE, RARE_BRANCHES, POISON})
"""Each of these has a run of its own, which is made only where the feature has a use."""
HARD_VALUES = frozenset({LARGE, UNEVEN_ROWS, ZERO_ROWS, MINUS_INFINITY})
EARLIER_CALLS = frozenset({SECOND_CALL, AFTER_SHORTER, AFTER_LONGER})
REPEATED_CALLS = EARLIER_CALLS | {TWO_PASSES, CALL_BETWEEN}

_STRIDES = {
    "transposed": "that are transposed in memory",
    "sliced": "that are slices of a wider tensor",
    "expanded": "that are expanded, with a stride of 0",
    "narrowed": "that are slices along their inner axes",
    "permuted": "whose inner axes are swapped in memory",
    "offset": "that have a storage offset",
}
FEATURES: dict[str, tuple[str, str]] = {
    LARGE: ("values", "with input values in the hundreds"),
    UNEVEN_ROWS: ("values", "with input rows on very different scales"),
    ZERO_ROWS: ("values", "with input rows of zeros"),
    MINUS_INFINITY: ("values", "with minus infinity among the scores of a softmax"),
    LARGE_INSIDE: ("values", "with large values inside the model"),
    RARE_BRANCHES: ("values", "with values that take a rare branch"),
    POISON: ("masks", "with other values in the positions that the reference ignores"),
    LEFT_PADDING: ("masks", "with padding on the left"),
    HOLES: ("masks", "with padding between the tokens"),
    BLANK_WEIGHTS: ("weights", "with other values in the weights that were filled with one number"),
    **{f"{how} inputs": ("strides", f"with inputs {text}") for how, text in _STRIDES.items()},
    **{f"{how} gradients": ("strides", f"with incoming gradients {text}") for how, text in _STRIDES.items()},
    SECOND_CALL: ("calls", "on a second call, after one with other values"),
    AFTER_SHORTER: ("calls", "on a second call, after one with smaller sizes"),
    AFTER_LONGER: ("calls", "on a second call, after one with larger sizes"),
    OTHER_VALUES: ("calls", "on other values than those of its first call"),
    TWO_PASSES: ("calls", "when the gradients of two backward passes should add up"),
    CALL_BETWEEN: ("calls", "when another call comes between a forward pass and its backward pass"),
    NO_GRADIENTS: ("calls", "with gradients turned off"),
    HALF_CACHE: ("engine", "with a float16 cache"),
    QUANTIZED_CACHE: ("engine", "with a quantized cache"),
    FLASH_ATTENTION: ("engine", "with flash attention"),
}
"""The kind of each feature, and the words that say when a candidate fails."""

# Consecutive seeds go through each cycle. Their lengths have no common factor, so that all combinations come up.
_VALUE_CYCLE: tuple[Variation, ...] = (
    (LARGE,), (), (UNEVEN_ROWS, ZERO_ROWS), (), (), (ZERO_ROWS,), (), (LARGE,), (), (UNEVEN_ROWS, ZERO_ROWS), (),
)  # fmt: skip
_STRIDE_CYCLE = (None, "transposed", "sliced", "offset", "permuted", "expanded", "narrowed")
# A seed that is a multiple of three draws no padding.
_PADDING_CYCLE = (None, LEFT_PADDING, None, None, HOLES, LEFT_PADDING, None, None, HOLES)
_AIMED_CYCLE = (None, RARE_BRANCHES, POISON, LARGE_INSIDE, None, None)
_CALL_CYCLE: tuple[Variation, ...] = ((), (AFTER_SHORTER,), (SECOND_CALL, TWO_PASSES, CALL_BETWEEN), (AFTER_LONGER,))
# These leave less of an ordinary fault to be seen, so the first few examples of an item go without them.
HARSH = HARD_VALUES | AIMED | {"expanded inputs", "expanded gradients"}
_GENTLE_EXAMPLES = 3

OF_GIVEN_INPUTS: tuple[Variation, ...] = (
    (),
    (SECOND_CALL, OTHER_VALUES, NO_GRADIENTS, BLANK_WEIGHTS),
    (SECOND_CALL, TWO_PASSES, CALL_BETWEEN, "transposed gradients"),
)
"""The runs of `parity.check`, which has only one example to try everything on."""


def of_drawn_example(seed: int, position: int) -> list[Variation]:
    """The runs of the example that comes at this `position` in its item. The first example is a plain one."""
    if not position:
        return [()]
    features = [*_VALUE_CYCLE[seed % len(_VALUE_CYCLE)], *([MINUS_INFINITY] if seed % 3 == 1 else [])]
    for shift, tensors in ((0, "inputs"), (3, "gradients")):
        how = _STRIDE_CYCLE[(seed + shift) % len(_STRIDE_CYCLE)]
        features += [f"{how} {tensors}"] if how else []
    features += filter(None, [_PADDING_CYCLE[seed % len(_PADDING_CYCLE)], BLANK_WEIGHTS if seed % 2 else None])
    variation = without(features, HARSH if position < _GENTLE_EXAMPLES else ())
    calls = _CALL_CYCLE[seed % len(_CALL_CYCLE)]
    runs = [(*variation, *calls)] if calls else [variation, (*variation, SECOND_CALL, NO_GRADIENTS)]
    aimed = _AIMED_CYCLE[position % len(_AIMED_CYCLE)]
    return [*runs, (aimed,)] if aimed else runs


def of_replayed_example(seed: int) -> list[Variation]:
    """Every run that an example with this seed can have had, wherever it came in its item."""
    return [variation for position in range(1 + _GENTLE_EXAMPLES) for variation in of_drawn_example(seed, position)]


def without(variation: Iterable[str], features: Collection[str]) -> Variation:
    return tuple(feature for feature in variation if feature not in features)


def strides_of(variation: Variation, tensors: str) -> str | None:
    """How the "inputs" or the incoming "gradients" are laid out."""
    return next((how for how in _STRIDES if f"{how} {tensors}" in variation), None)


def conditions(variation: Variation) -> str:
    return ", and ".join(FEATURES[feature][1] for feature in variation)
