"""Stepping through a transformers model with its cache."""

from __future__ import annotations

import inspect
import sys
from typing import TYPE_CHECKING, Any

from parity.errors import RunError

if TYPE_CHECKING:
    import torch

# What models call their cache, by version and by architecture.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# Regrouped sums may move the earlier logits a little, but by far less than the later ones move.
_UNMOVED = 1e-4


def is_model(target: object) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(getattr(target, "_orig_mod", target), transformers.PreTrainedModel)


def step(model: Any, cache: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """One cached call as a user would make it: no positions, and no mask unless there is padding."""
    accepted = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
    name = next((name for name in _CACHE_NAMES if name in accepted), None)
    kwargs.pop("labels", None)
    if (mask := kwargs.pop("attention_mask", None)) is not None:
        if set(getattr(model.config, "layer_types", None) or ["attention"]) == {"linear_attention"}:
            # With no layer that attends to earlier tokens, a model takes the mask of the new ones only.
            tokens = next(value for value in (*args, *kwargs.values()) if getattr(value, "ndim", 0) > 1)
            mask = mask[:, -tokens.shape[1] :]
        kwargs |= {} if mask.all() else {"attention_mask": mask}
    output = model(*args, **kwargs, use_cache=True, **({name: cache} if name else {}))
    cache = next((output[key] for key in _CACHE_NAMES if key in output), None)
    if name is None or cache is None:
        raise RunError(f"{type(model).__name__} takes or returns no cache, so it cannot decode. Leave that check out.")
    return output, cache


def generate(model: Any, ids: torch.Tensor, mask: torch.Tensor | None, count: int) -> Any:
    """Exactly `count` greedy tokens, whatever sampling, penalties and end tokens the checkpoint asks for."""
    import transformers

    model = getattr(model, "_orig_mod", model)
    theirs = model.generation_config
    model.generation_config = transformers.GenerationConfig(do_sample=False, max_new_tokens=count, use_cache=True)
    try:
        return model.generate(ids, attention_mask=ids.new_ones(ids.shape) if mask is None else mask)[:, ids.shape[1] :]
    finally:
        model.generation_config = theirs


def hands_out_its_cache(model: Any) -> bool:
    import torch

    try:
        with torch.no_grad():
            step(model, None, input_ids=torch.tensor([[1, 2]]))
    except Exception as error:
        # Any other error is for the check to report.
        return not isinstance(error, RunError)
    return True


def looks_ahead(model: Any, vocab: int) -> bool:
    """Whether a token changes the logits before it, as in an encoder. No cache could give those."""
    import torch

    ids = torch.arange(3, 11).view(1, -1) % vocab
    other = torch.cat([ids[:, :4], (ids[:, 4:] + 17) % vocab], 1)
    with torch.no_grad():
        one, two = (model(input_ids=row, use_cache=False).logits for row in (ids, other))
    moved = (one - two).abs()
    return bool(moved[:, :4].max() > _UNMOVED * moved[:, 4:].max())
