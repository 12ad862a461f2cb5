"""Step through a transformers model with its cache. Whoever built such a model has imported transformers already."""

import inspect
import sys
from typing import Any

import torch

from parity.errors import RunError
from parity.torch_internals import uncompiled

# What models call their cache, by version and by architecture.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def is_model(target: object) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(uncompiled(target), transformers.PreTrainedModel)


def step(model: Any, cache: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """One cached call as a user would make it: no positions, and no mask unless there is padding."""
    accepted = inspect.signature(uncompiled(model).forward).parameters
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
    model = uncompiled(model)
    theirs = model.generation_config
    model.generation_config = sys.modules["transformers"].GenerationConfig(
        do_sample=False, max_new_tokens=count, use_cache=True
    )
    try:
        return model.generate(ids, attention_mask=ids.new_ones(ids.shape) if mask is None else mask)[:, ids.shape[1] :]
    finally:
        model.generation_config = theirs
