"""Input tensors, and which positions of an output they make padding."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from parity.common import dtypes
from parity.common.limits import require_memory, require_within
from parity.common.paths import Inputs, covers, leaves
from parity.examples.hard_values import hardened
from parity.examples.seeds import generator, seeded
from parity.examples.strides import laid_out, strided_like
from parity.examples.variations import HARD_VALUES, POISON, Variation, strides_of
from parity.suite.factories import call_by_name
from parity.suite.inputs import Spec

# (std, mean in units of std), taken in turn. Small inputs show a wrong norm epsilon, large ones a missing soft-cap or
# an unstable softmax, and an offset shows a lost mean.
REGIMES = ((1.0, 0.0), (0.02, 0.0), (1.0, 1.0), (4.0, 0.0), (0.25, -0.5))


def draw_inputs(
    declared: Any, provided: Mapping[str, Any], seed: int, alike: bool, variation: Variation = ()
) -> tuple[Inputs, dict[str, Spec]]:
    """The inputs of one example, and the spec of each that was drawn. `alike` makes all drawn tokens nearly equal."""
    if isinstance(declared, Inputs) and not has_specs(declared):
        return declared, {}
    if callable(declared):
        with seeded(seed):
            declared = call_by_name(declared, {**provided, "seed": seed})
    if isinstance(declared, Inputs):
        inputs = declared
    elif isinstance(declared, Mapping):
        inputs = Inputs((), dict(declared))
    else:
        inputs = Inputs(declared if isinstance(declared, tuple) else (declared,), {})
    named = inputs.leaves()
    specs = {path: leaf for path, leaf in named if isinstance(leaf, Spec)}
    require_room_for_inputs(
        [tuple(spec.resolve(provided)[: -1 if spec.kind == "token_ids" else None]) for spec in specs.values()]
    )

    def varied(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if path not in specs:
            return tensor
        if specs[path].kind == "padding_mask":
            # There must be some padding to poison.
            return _draw(specs[path], provided, 3 * seed + 1, path) if POISON in variation else tensor
        tensor = _like_the_first(tensor) if alike else tensor
        if specs[path].is_unbounded and HARD_VALUES & {*variation}:
            tensor = hardened(tensor, variation, generator(seed, f"hard {path}"))
        return laid_out(tensor, strides_of(variation, "inputs"))

    return _replace_specs(inputs, named, provided, seed).map(varied), specs


def has_specs(inputs: Inputs) -> bool:
    return any(isinstance(leaf, Spec) for _, leaf in inputs.leaves())


def require_room_for_inputs(shapes: Sequence[tuple[int, ...]]) -> None:
    if elements := sum(map(math.prod, shapes)):
        what = f"The inputs have {elements:,} elements, the largest in the shape {max(shapes, key=math.prod)}"
        require_within("elements", elements, what, "Use smaller dims")
        # They are drawn in 8 bytes each, and then held for the job and for the side that runs.
        require_memory(12 * elements, what)


def _replace_specs(inputs: Inputs, named: list[tuple[str, Any]], dims: Mapping[str, Any], seed: int) -> Inputs:
    # One spec object may stand in several places, and each place gets values of its own.
    paths = iter(path for path, leaf in named if isinstance(leaf, Spec))

    def replace(value: Any) -> Any:
        if isinstance(value, Spec):
            return _draw(value, dims, seed, next(paths))
        if not any(isinstance(leaf, Spec) for _, leaf in leaves(value, "")):
            return value
        if isinstance(value, Mapping):
            return {key: replace(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return getattr(type(value), "_make", type(value))(map(replace, value))
        clone = copy.copy(value)
        vars(clone).update(replace(vars(value)))
        return clone

    return Inputs(replace(inputs.args), replace(inputs.kwargs))


def _like_the_first(tokens: torch.Tensor) -> torch.Tensor:
    if not tokens.is_floating_point():
        return tokens.flatten()[:1].expand(tokens.numel()).reshape(tokens.shape).clone()
    return tokens.lerp(tokens.flatten(0, -2)[0], 0.98) if tokens.ndim > 1 and tokens.numel() else tokens


def has_extreme_rows(seed: int) -> bool:
    """Whether masks get a full row, and a row of one token, all of whose further blocks are empty."""
    return seed % 3 == 1


def _draw(spec: Spec, dims: Mapping[str, Any], seed: int, path: str) -> torch.Tensor:
    shape, settings, stream = spec.resolve(dims), spec.settings, generator(seed, path)
    if spec.kind == "normal":
        std, mean = settings["std"], settings["mean"]
        if std is None and mean is None:
            std, offset = REGIMES[seed % len(REGIMES)]
            mean = offset * std
        values = torch.randn(shape, generator=stream, dtype=torch.float64)
        return values.mul_(1.0 if std is None else std).add_(mean or 0.0)
    if spec.kind == "uniform":
        return torch.empty(shape, dtype=torch.float64).uniform_(settings["low"], settings["high"], generator=stream)
    if spec.kind == "token_ids":
        vocab = shape.pop()
        margin = max(1, vocab // 16)
        return torch.randint(-margin, vocab + margin, shape, generator=stream).clamp_(0, vocab - 1)
    batch, seq = shape
    # Every third example has no padding at all, since kernels take another path then.
    lengths = (
        torch.randint(1, max(seq, 1) + 1, (batch, 1), generator=stream) if seed % 3 else torch.full((batch, 1), seq)
    )
    if has_extreme_rows(seed) and batch > 1:
        lengths[seed % batch], lengths[(seed + 1) % batch] = 1, seq
    mask = torch.arange(seq) < lengths
    return (mask.flip(1) if settings["side"] == "left" else mask).to(settings["dtype"])


def rounded(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """`tensor` in the tested dtype, if it is floating. A huge finite mask value stays finite."""
    if dtype is None or tensor.dtype == dtype or dtypes.name_of(tensor.dtype) not in dtypes.TESTABLE:
        return tensor
    limit = torch.finfo(dtype).max
    result = tensor.to(dtype)
    if limit < torch.finfo(tensor.dtype).max and not result.isfinite().all():
        result = torch.where(tensor.isfinite(), result.clamp(-limit, limit), result)
    return result


def rounded_inputs(inputs: Inputs, dtype: torch.dtype | None, kept: Collection[str] = ()) -> Inputs:
    """All but the `kept` inputs in the tested dtype, with the strides and offsets that they had."""

    def cast(path: str, tensor: torch.Tensor) -> torch.Tensor:
        values = rounded(given := tensor.detach(), None if covers(kept, path) else dtype)
        return given if values is given else strided_like(values, given)

    return inputs.map(cast)


def is_mask(path: str, tensor: torch.Tensor) -> bool:
    """Whether a floating input is an attention mask, which no kernel is expected to differentiate."""
    if path.endswith("mask"):
        return True
    is_ordered = not tensor.is_complex() and (tensor.element_size() > 1 or not tensor.is_floating_point())
    return is_ordered and bool((tensor <= -1e4).any() and ((tensor == 0) | (tensor <= -1e4)).all())


def incoming_gradient(
    output: torch.Tensor, path: str, seed: int, valid: torch.Tensor | None = None, how: str | None = None
) -> torch.Tensor:
    """A random gradient for one output: the constant one of `.sum()` would hide whatever permutes or averages."""
    wide = torch.complex64 if output.is_complex() else torch.float32
    values = torch.randn(output.shape, generator=generator(seed, path), dtype=wide)
    if valid is not None:
        return (values * valid).to(output.dtype)
    return laid_out(values.to(output.dtype), how)
