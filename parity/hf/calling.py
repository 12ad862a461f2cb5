"""How both sides of a named model are called, and which of their results are compared."""

import inspect
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from parity.common.paths import leaves

# diffusers takes these tensors in a dict, under the argument `added_cond_kwargs`.
_ADDED_CONDITIONS = ("text_embeds", "time_ids", "image_embeds", "resolution", "aspect_ratio")
LATENTS = "latent_sample"
"""The input of a VAE of which only the decoder runs."""


class PlainConfig(SimpleNamespace):
    """The config of a model from another library, with the two methods of transformers' that are needed here."""

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def get_text_config(self, decoder: bool = False) -> "PlainConfig":
        return PlainConfig()


def config_of(model: Any) -> Any:
    return PlainConfig(**model.config) if isinstance(model.config, Mapping) else model.config


def is_of_transformers(model: Any) -> bool:
    return not isinstance(model.config, Mapping | PlainConfig)


def generates(model: Any) -> bool:
    return is_of_transformers(model) and bool(model.can_generate())


def is_autoencoder(model: Any) -> bool:
    return isinstance(model.config, Mapping) and hasattr(model, "encode") and hasattr(model, "decode")


def input_names(model: Any) -> list[str]:
    """Those of its arguments, in their order."""
    parameters = inspect.signature(model.forward).parameters
    names = [name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD]
    return [
        *names,
        *(_ADDED_CONDITIONS if "added_cond_kwargs" in names else [LATENTS] if is_autoencoder(model) else ()),
    ]


def main_input(model: Any) -> str:
    return str(model.main_input_name) if is_of_transformers(model) else input_names(model)[0]


def grid_of(tokens: int) -> tuple[int, int]:
    """The height and width of the image whose patches are packed into so many tokens."""
    height = max(side for side in range(1, math.isqrt(tokens) + 1) if not tokens % side)
    return height, tokens // height


def outputs(model: Any, **inputs: Any) -> dict[str, torch.Tensor]:
    """Caches are laid out as each implementation likes, so they are checked by what is decoded from them."""
    if not is_of_transformers(model):
        return _round_trip(model, inputs) if is_autoencoder(model) else _plain_outputs(model, inputs)
    is_decoder = model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)
    if is_decoder or "use_cache" in inspect.signature(type(model).forward).parameters:
        inputs["use_cache"] = False
    result = model(**inputs)
    if is_decoder:
        return {"logits": result.logits}
    named = result.items() if hasattr(result, "items") else enumerate([result] if torch.is_tensor(result) else result)
    return _without_padded_frames(model, inputs, {str(name): value for name, value in named if torch.is_tensor(value)})


def _plain_outputs(model: Any, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """A pipeline passes the layout of packed patches as numbers, which here follow from the count of those patches."""
    takes, main = input_names(model), inputs.get(main_input(model))
    if "added_cond_kwargs" in takes and (added := {n: inputs.pop(n) for n in _ADDED_CONDITIONS if n in inputs}):
        inputs["added_cond_kwargs"] = added
    if main is not None and main.ndim == 3:
        height, width = grid_of(main.shape[1])
        layout = {"img_shapes": [[(1, height, width)]] * len(main), "num_frames": 1, "height": height, "width": width}
        inputs = {name: value for name, value in layout.items() if name in takes} | inputs
    result = model(**inputs)
    if torch.is_tensor(result):
        return {"logits" if isinstance(model.config, PlainConfig) else "sample": result}
    return {path.lstrip("."): value for path, value in leaves(result, "") if torch.is_tensor(value)}


def _round_trip(model: Any, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Pipelines call `encode` and `decode`. `forward` would hide the latents, and never use their variance."""
    if LATENTS in inputs:
        return {"sample": model.decode(inputs[LATENTS], return_dict=False)[0]}
    encoded = model.encode(inputs[main_input(model)], return_dict=False)[0]
    found = {LATENTS: encoded} if torch.is_tensor(encoded) else {LATENTS: encoded.mode()}
    if hasattr(encoded, "parameters"):
        found["latent_parameters"] = encoded.parameters
    return found | {"sample": model.decode(found[LATENTS], return_dict=False)[0]}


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
