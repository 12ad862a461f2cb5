"""The inputs of a diffusers model, from its config and the names of its arguments, as a pipeline would give them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from parity.common.errors import InvalidArgument
from parity.examples.seeds import generator
from parity.hf.calling import grid_of, input_names

Shape = tuple[int, ...]
_STEPS, _SIDE, _PIXELS = 1000, 8, 512
# The first of these that a config has is the width of the text encoder's output.
_TEXT_WIDTHS = (
    *("encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim", "cap_feat_dim"),
    *("cross_attention_dim", "cross_attention_input_dim"),
)
_MASKS = ("encoder_attention_mask", "encoder_hidden_states_mask")
_STAGES = ("block_out_channels", "encoder_block_out_channels", "dim_mult")
# The pipelines of these divide the scheduler's timestep by the number of steps.
_TAKES_A_SHARE = re.compile("Flux|Chroma|Qwen|Aura|Lumina|ZImage")


def _first(config: Mapping[str, Any], *names: str) -> Any:
    return next((config[name] for name in names if config.get(name)), None)


def _last(size: Any) -> int:
    return int(size[-1] if isinstance(size, list | tuple) else size)


def sample_shapes(config: Mapping[str, Any]) -> list[Shape]:
    """Those that one row of the main input may have: an image, packed patches, a video or a sound.

    They are small, but last through all the stages that halve them. The size that it was trained at comes last.
    """
    channels = _first(config, "in_channels", "audio_channels") or 3
    halvings = len(_first(config, *_STAGES) or [0]) - 1
    side = max(_SIDE // 2, 2 ** (halvings + 1)) * _last(config.get("patch_size") or 2) // (2 if halvings > 1 else 1)
    # A video's VAE takes one frame, and then groups of them.
    frames = 1 + (_first(config, "temporal_compression_ratio", "scale_factor_temporal") or 1)
    trained = config.get("sample_size") or side
    return [
        (channels, side, side),
        (channels, frames, side, side),
        (frames, channels, side, side),
        (_SIDE * 2, channels),
        (channels, side**2),
        (channels, *(trained if isinstance(trained, list | tuple) else (trained, trained))),
    ]


def larger(shape: Shape) -> list[Shape]:
    """Unequal sides show a height that was taken for the width."""
    if len(shape) == 2:
        return [(shape[0] * 3 // 2, shape[1]), (shape[0], shape[1] * 3 // 2)]
    return [(*shape[:-2], shape[-2] * height // 2, shape[-1] * width // 2) for height, width in ((2, 3), (3, 3))]


@dataclass(frozen=True)
class Conditions:
    kind: str
    config: Mapping[str, Any]
    takes: tuple[str, ...]

    @classmethod
    def of(cls, model: Any) -> "Conditions":
        return cls(type(model).__name__, dict(model.config), tuple(input_names(model)))

    def drawn(self, sample: torch.Tensor, seq: int, padding: int, seed: int) -> dict[str, torch.Tensor]:
        """All that the config calls for. The last row's text has so much `padding`, where that can be masked."""
        config, batch = self.config, len(sample)

        def normal(name: str, *shape: int) -> dict[str, torch.Tensor]:
            return {name: torch.randn(batch, *shape, generator=generator(seed, f"input.{name}"))}

        def uniform(name: str) -> torch.Tensor:
            return torch.rand(batch, generator=generator(seed, f"input.{name}"))

        inputs = dict.fromkeys(("timestep", "timesteps"), self._timesteps(uniform("timestep")))
        # A mask of the sample's own length would be taken for the sample's.
        seq += seq == sample.shape[1] and not {*_MASKS}.isdisjoint(self.takes) and "sample" not in self.takes
        if width := _first(config, *_TEXT_WIDTHS):
            inputs |= normal("encoder_hidden_states", seq, _last(width))
            # The pipelines of UNets, which take a `sample`, attend to the padding too.
            for name in () if "sample" in self.takes else _MASKS:
                inputs[name] = torch.ones(batch, seq, dtype=torch.long)
                inputs[name][-1, seq - padding % seq :] = 0
        for name, field in (("pooled_projections", "pooled_projection_dim"), ("timestep_cond", "time_cond_proj_dim")):
            inputs |= normal(name, config[field]) if config.get(field) else {}
        if config.get("guidance_embeds"):
            inputs["guidance"] = 1 + 6 * uniform("guidance")
        if config.get("image_dim"):
            inputs |= normal("encoder_hidden_states_image", _SIDE, config["image_dim"])
        if classes := config.get("num_class_embeds") or (not width and config.get("num_embeds_ada_norm")):
            inputs["class_labels"] = (classes * uniform("class_labels")).long()
        elif (how := config.get("class_embed_type")) is not None:
            if how not in ("timestep", "projection", "simple_projection"):
                raise InvalidArgument(f"its class_embed_type is {how}")
            size = config.get("projection_class_embeddings_input_dim") if how != "timestep" else None
            inputs |= normal("class_labels", size) if size else {"class_labels": (_STEPS * uniform("class")).long()}
        if config.get("addition_embed_type") == "text_time":
            # Any split of this width will do. SDXL has six numbers: a size, a crop's corner and a target size.
            pooled = config["projection_class_embeddings_input_dim"] - 6 * config["addition_time_embed_dim"]
            sizes = torch.tensor([[1.0, 1.5, 0, 0.125, 1, 1.5]] * batch) * _PIXELS
            inputs |= normal("text_embeds", pooled) | {"time_ids": sizes}
        if "added_time_ids" in self.takes:
            inputs["added_time_ids"] = torch.tensor([[6, 127, 0.03125]] * batch)
            inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"][:, :1]
        if "caption_channels" in config and config.get("use_additional_conditions") is not False:
            inputs |= {"resolution": torch.full((batch, 2), 2.0 * _PIXELS), "aspect_ratio": torch.ones(batch, 1)}
        if "controlnet_cond" in self.takes and (stages := config.get("conditioning_embedding_out_channels")):
            sides = (side * 2 ** (len(stages) - 1) for side in sample.shape[2:])
            inputs |= normal("controlnet_cond", config["conditioning_channels"], *sides)
        if "img_ids" in self.takes:
            inputs |= self._positions(batch, sample.shape[1], seq)
        return {name: tensor for name, tensor in inputs.items() if name in self.takes}

    def _timesteps(self, shares: torch.Tensor) -> torch.Tensor:
        """DDPM and its heirs count steps in whole numbers. A flow-matching scheduler gives float32."""
        if "sample" in self.takes or "num_embeds_ada_norm" in self.config:
            return (shares * (self.config.get("num_train_timesteps") or _STEPS)).long()
        return shares if _TAKES_A_SHARE.match(self.kind) else shares * _STEPS

    def _positions(self, batch: int, patches: int, seq: int) -> dict[str, torch.Tensor]:
        """Each patch has its row and column. A text's tokens are counted on a fourth axis, if there is one."""
        axes = len(self.config["axes_dims_rope"])
        image, text = (torch.zeros(batch, count, axes, dtype=torch.long) for count in (patches, seq))
        image[..., 1:3] = torch.cartesian_prod(*map(torch.arange, grid_of(patches)))
        text[..., 3:] = torch.arange(seq)[:, None]
        return {"img_ids": image, "txt_ids": text}
