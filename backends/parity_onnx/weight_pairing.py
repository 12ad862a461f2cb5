"""Tells which of the reference's matrices each quantized weight of a graph stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from parity_onnx.weights import Stored

_ALIKE, _UNFOLDED = 0.5, 0.999


def _matrices(modules: Mapping[str, torch.nn.Module]) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{name}".lstrip("."): weight.detach().cpu().float()
        for prefix, module in modules.items()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim > 1
    }


def pair_weights(
    weights: Sequence[Stored], modules: Mapping[str, torch.nn.Module]
) -> tuple[dict[str, Stored], dict[str, torch.Tensor]]:
    """By the reference's names: the quantized weights in its layout, and the matrices that are stored as they were.

    Weights are paired by name, and then by value.
    """
    ours = _matrices(modules)
    # An exporter folds a batch norm into the convolution before it, whose weight is then another one.
    folds = any(hasattr(module, "running_var") for module in modules.values())
    tables = {f"{name}.weight".lstrip(".") for name, m in modules.items() if isinstance(m, torch.nn.Embedding)}
    ties = _ties(modules)
    found: dict[str, Stored] = {}
    sizes = []
    for stored in weights:
        options = {name: weight for name, weight in ours.items() if name not in found and _layouts(stored, weight)}
        # A quantizer may take only one use of a tied matrix, such as the head and not the embedding.
        for name in [name for name in options if (name in tables) != stored.is_table]:
            if any((other in tables) == stored.is_table for other in ties[name]):
                del options[name]
        named = [name for name in options if any(f".{name}".endswith(f".{own}") for own in stored.names)]
        scores = {
            (name, index): _likeness(layout, options[name])
            for name in named or options
            for index, layout in enumerate(_layouts(stored, options[name]))
        }
        name, index = max(scores, key=scores.__getitem__, default=("", 0))
        is_folded = folds and name and (stored.values.ndim > 2 or scores[name, index] < _UNFOLDED)
        if name and (len(named) == 1 or scores[name, index] > _ALIKE) and not is_folded:
            found[name] = replace(stored, values=_layouts(stored, ours[name])[index])
        else:
            sizes.append(stored.values.numel())
    for name, stored in list(found.items()):
        found |= {other: stored for other in ties[name] if other not in found and (other in tables) == (name in tables)}
    plain = {name: w for name, w in ours.items() if name not in found and all(size % w.numel() for size in sizes)}
    return found, plain


def _ties(modules: Mapping[str, torch.nn.Module]) -> dict[str, list[str]]:
    """For each parameter, all the names that it has."""
    names: dict[int, list[str]] = {}
    for prefix, module in modules.items():
        for name, weight in module.named_parameters(prefix, recurse=False):
            names.setdefault(id(weight), []).append(name)
    return {name: group for group in names.values() for name in group}


def _layouts(stored: Stored, weight: torch.Tensor) -> list[torch.Tensor]:
    """A product's weight may be stored either way round."""
    both = [stored.values, stored.values.T] if stored.values.ndim == 2 else [stored.values]
    return [values for values in both if values.shape == weight.shape and stored.is_readable]


def _likeness(one: torch.Tensor, other: torch.Tensor) -> float:
    return float(torch.cosine_similarity(one[:64].flatten(), other[:64].flatten(), dim=0))
