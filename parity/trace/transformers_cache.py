"""Step through a transformers model with its cache. Whoever built such a model has imported transformers already."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch

from parity.common.errors import RunError
from parity.common.torch_internals import uncompiled

# What models call their cache, by version and by architecture.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
MEDIA = ("pixel_values", "input_features", "input_values")
"""What models call an image or a sound."""


def is_model(target: object) -> bool:
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(uncompiled(target), transformers.PreTrainedModel)


def step(model: Any, cache: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """One cached call as a user would make it: no positions, and no mask unless there is padding."""
    accepted = inspect.signature(uncompiled(model).forward).parameters
    name = next((name for name in _CACHE_NAMES if name in accepted), None)
    kwargs.pop("labels", None)
    if "decoder_input_ids" in kwargs:
        return _step_of_the_decoder(model, cache, *args, **kwargs)
    if cache is not None and "input_ids" in kwargs and kwargs.keys() & MEDIA:
        # The first call has put the image into the cache.
        kwargs = {key: value for key, value in kwargs.items() if key.endswith("_ids") or key == "attention_mask"}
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


def _step_of_the_decoder(model: Any, state: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """The encoder runs only in the first call, which also fills the cache of the cross-attention."""
    if state is not None:
        args, main = (), uncompiled(model).main_input_name
        kwargs = {name: value for name, value in kwargs.items() if name != main} | state
    output = model(*args, **kwargs, use_cache=True)
    if output.get("past_key_values") is None:
        raise RunError(f"{type(model).__name__} returns no cache, so it cannot decode. Leave that check out.")
    outputs = sys.modules["transformers.modeling_outputs"]
    encoded = outputs.BaseModelOutput(last_hidden_state=output["encoder_last_hidden_state"])
    return output, {"past_key_values": output["past_key_values"], "encoder_outputs": encoded}


def start_token(target: object) -> Any:
    """The token with which an encoder-decoder's own `generate` starts the decoder. None for any other target."""
    model = uncompiled(target)
    if not (is_model(model) and model.can_generate() and getattr(model.config, "is_encoder_decoder", False)):
        return None
    settings = model.generation_config
    return settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id


def generate(
    model: Any, ids: torch.Tensor, mask: torch.Tensor | None, count: int, context: Mapping[str, Any] | None = None
) -> Any:
    """Exactly `count` greedy tokens, whatever sampling, penalties and end tokens the checkpoint asks for.

    `context` holds the inputs that the tokens continue, such as those of an encoder.
    """
    model, transformers = uncompiled(model), sys.modules["transformers"]
    theirs, is_decoder = model.generation_config, bool(context) and model.config.is_encoder_decoder
    given = dict(context or {})
    # Any other start token would be put before the prompt. The model's own is judged by itself, as `start_token`.
    start = {"decoder_start_token_id": int(ids[0, 0])} if is_decoder else {}
    model.generation_config = transformers.GenerationConfig(
        do_sample=False, max_new_tokens=count, use_cache=True, **start
    )
    try:
        if is_decoder:
            # A speech model's own method would put tokens for the language and the task before the prompt.
            return transformers.GenerationMixin.generate(model, decoder_input_ids=ids, **given)[:, ids.shape[1] :]
        given["attention_mask"] = ids.new_ones(ids.shape) if mask is None else mask
        return model.generate(ids, **given)[:, ids.shape[1] :]
    finally:
        model.generation_config = theirs
