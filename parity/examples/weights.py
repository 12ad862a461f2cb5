"""Drawing weights that expose faults, and carrying weights and gradients between the two sides' names."""

import math
from collections.abc import Mapping

import torch

from parity.common.errors import RunError, as_run_error
from parity.examples.seeds import generator
from parity.suite.case import StateDict, WeightMapping

_SPREAD = 0.3
_WORDS_OF_WEIGHTS = ("weight", "bias", "mean", "var")
# A gain that starts below this, as a layer scale does, would hide its whole branch.
_FAINT_GAIN = 0.01


def replaceable(first: Mapping[str, torch.Tensor], second: Mapping[str, torch.Tensor]) -> set[str]:
    """Which parameters hold a mere initial value, judged by two builds under different seeds.

    Random and constant-filled ones do. Anything else was put there on purpose, and where such parameters make up most
    of a model it is pretrained, so none is replaced.
    """
    fixed = {
        name
        for name, value in first.items()
        if name in second and torch.equal(value, second[name]) and not _is_constant(value)
    }
    if 2 * sum(first[name].numel() for name in fixed) > sum(value.numel() for value in first.values()):
        return set()
    return set(first) - fixed


def _is_constant(value: torch.Tensor) -> bool:
    return value.numel() == 0 or bool((value == value.flatten()[0]).all())


def is_blank(buffer: torch.Tensor) -> bool:
    """Whether a stored buffer is filled with one number, for training or a checkpoint to replace.

    Scalars are settings, and a table may be constant by chance where it has one row, as cosines are at position 0.
    """
    table = buffer.is_floating_point() and buffer.layout is torch.strided and buffer.ndim > 0 and min(buffer.shape) > 1
    return table and buffer.element_size() > 1 and _is_constant(buffer) and bool(buffer.isfinite().all())


def hides_its_omission(name: str, weight: torch.Tensor) -> bool:
    """Whether it is a gain, a bias, a gate or a statistic that still has the one number that it was filled with."""
    if not (weight.is_floating_point() and weight.element_size() > 1 and weight.numel()):
        return False
    is_learned = weight.requires_grad or isinstance(weight, torch.nn.Parameter)
    first, last = (float(weight.detach()[(end,) * weight.ndim]) for end in (0, -1))
    is_named = any(word in name.rpartition(".")[2] for word in _WORDS_OF_WEIGHTS)
    if not (is_learned or is_named or (weight.ndim == 1 < len(weight) and first == 0)):
        return False  # A mask or a table may be constant too.
    # Any other single number is a setting, such as a temperature.
    return first == last and (first in (0, 1) or (weight.numel() > 1 and math.isfinite(first))) and _is_constant(weight)


def redrawn(name: str, initial: torch.Tensor, seed: int, buffer: bool = False) -> torch.Tensor:
    """Values that keep activations of order one, and under which no gain is 1 and no bias is 0."""
    wide = torch.promote_types(initial.dtype, torch.float32)
    noise = torch.randn(initial.shape, generator=generator(seed, name), dtype=wide).to(initial.device)
    leaf = name.rpartition(".")[2]
    if leaf == "running_var":
        return (_SPREAD * noise).exp()
    if initial.numel() > 1 and _is_constant(initial) and initial.abs().max() > (0 if buffer else _FAINT_GAIN):
        # A buffer may be a variance or a divisor, which must keep its sign.
        return initial * ((_SPREAD * noise).exp() if buffer else 1 + _SPREAD * noise)
    if buffer and not initial.any():
        # A correction that training has built up is not centred, and may turn all of a router's scores negative.
        return _SPREAD * noise + (seed // 2 % 3 - 1)
    if initial.ndim < 2 or "bias" in leaf:
        return initial + _SPREAD * noise
    # Stacked experts, (experts, out, in), have three dims too, but a convolution's last dims are its small kernel.
    fan_in = math.prod(initial.shape[1:]) if initial.ndim > 3 else max(initial.shape[1:])
    return noise / math.sqrt(max(fan_in, 1))


def to_candidate(weights: StateDict, mapping: WeightMapping | None) -> StateDict:
    """The reference's `weights` under the candidate's names and shapes."""
    if mapping is None:
        return weights
    if isinstance(mapping, Mapping):
        return {renamed(name, mapping): value for name, value in weights.items()}
    try:
        mapped = mapping(dict(weights))
    except Exception as error:
        raise as_run_error(error, "The weight mapping") from None
    if not isinstance(mapped, Mapping) or not all(isinstance(value, torch.Tensor) for value in mapped.values()):
        raise RunError(f"The weight mapping returned a {type(mapped).__name__}. Return a dict from names to tensors.")
    return dict(mapped)


def renamed(name: str, renames: Mapping[str, str]) -> str:
    """`name` with its longest prefix that `renames` lists replaced. The empty prefix stands for the whole module."""
    parts = name.split(".")
    for length in range(len(parts), -1, -1):
        prefix = ".".join(parts[:length])
        if prefix in renames:
            return ".".join(filter(None, [renames[prefix], *parts[length:]]))
    return name


def to_reference(grads: StateDict, weights: StateDict, mapping: WeightMapping | None) -> StateDict:
    """Gradients of the candidate's weights as gradients of the reference's `weights`.

    This differentiates the mapping, so fusing, transposing and rescaling need no inverse from the user.
    """
    if mapping is None:
        return grads
    if isinstance(mapping, Mapping):
        return {name: grads[renamed(name, mapping)] for name in weights if renamed(name, mapping) in grads}
    sources = {
        name: value.detach().cpu().requires_grad_() for name, value in weights.items() if value.is_floating_point()
    }
    with torch.enable_grad():
        mapped = to_candidate({**weights, **sources}, mapping)
    names = [name for name in grads if name in mapped and mapped[name].requires_grad]
    for name in names:
        if grads[name].shape != mapped[name].shape:
            raise RunError(
                f"The weight mapping gives {name} the shape {tuple(mapped[name].shape)}, but the candidate's has "
                f"{tuple(grads[name].shape)}. Correct the mapping."
            )
    if not names:
        return {}
    pulled = torch.autograd.grad(
        [mapped[name] for name in names],
        list(sources.values()),
        [grads[name].to(mapped[name].dtype) for name in names],
        allow_unused=True,
    )
    return {name: grad for name, grad in zip(sources, pulled, strict=True) if grad is not None}
