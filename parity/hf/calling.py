"""How both sides of a named model are called, and which of their results are compared."""

import inspect
from typing import Any

import torch


def outputs(model: Any, **inputs: Any) -> dict[str, torch.Tensor]:
    """Caches are laid out as each implementation likes, so they are checked by what is decoded from them."""
    is_decoder = model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)
    if is_decoder or "use_cache" in inspect.signature(type(model).forward).parameters:
        inputs["use_cache"] = False
    result = model(**inputs)
    if is_decoder:
        return {"logits": result.logits}
    named = result.items() if hasattr(result, "items") else enumerate([result] if torch.is_tensor(result) else result)
    return _without_padded_frames(model, inputs, {str(name): value for name, value in named if torch.is_tensor(value)})


def _without_padded_frames(model: Any, inputs: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    """A sound's mask counts samples, and its outputs count frames. Only the model knows which of those are padding."""
    mask, frames_of = inputs.get("attention_mask"), getattr(model, "_get_feat_extract_output_lengths", None)
    if mask is None or frames_of is None or "input_ids" in inputs:
        return tensors
    lengths = frames_of(mask.sum(-1))
    real = torch.arange(int(lengths.max()), device=mask.device) < lengths[:, None]
    return {
        name: value.where(real[..., None], 0)
        if value.ndim == 3
        and value.shape[:2] == real.shape
        and not ("decoder_input_ids" in inputs and name == "logits")
        else value
        for name, value in tensors.items()
    }
