"""Shrinks the sizes in a config. Fields are recognised by the words in their names, never by the model.

Head counts shrink by one ratio, sizes within a head by another, and widths by both. So a relation such as
`heads * head_dim == expand * hidden` survives without being known.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

Fields = dict[str, Any]

_VOCAB, _EXPERTS, _WINDOW, _STATE = 128, 8, 8, 8
_PATCHES, _PIXELS, _FRAMES, _POSITIONS = 4, 64, 48, 64
# The patches along each side of an image that are left after four stages. A window must fit into them.
_LAST_STAGE = 2
# torch's grouped products need rows of whole 16-byte words.
_ALIGNMENT = 8

_HIDDEN = r"hidden_size|d_model|n_embd|n_embed|emb_dim|embed_dim"
_PROJECTION = r"^projection_(size|dim)$"
_HEADS = r"(num_|n_)?(decoder_)?attention_heads|num_heads|n_heads?|num_decoder_attention_heads"
# The first pattern that is found in a field's name says what it counts.
_KINDS = {
    "media_token": r"(image|video|audio|vision|boi|eoi).*_token_(id|index)$",
    "token": r"token_(id|index)s?$",
    "positions": r"^max_position_embeddings$",
    "pixels": r"^(image|img)_size$",
    "pooled_patches": r"tokens_per_image$",
    "stage_depths": r"^depths$",
    "vocab": r"vocab(_size|$)(?!_divisible)",
    "depth": r"^(num|n)_(hidden_|decoder_|encoder_)?(layers?|blocks)$|^(de|en)coder_layers$|^depth$",
    "last_layers": r"shared_layers$",
    "layer_index": r"layer_end_index$",
    "window": r"window(_size|_len)?$|chunk_(size|length)$|^local_attention$|^index_topk$",
    # An indexer sums rectified heads. With few heads its scores would often be zero, and ties would decide its choice.
    "kept": r"^index(er)?_.*heads$",
    "picks": r"experts_per_tok|^moe_(k|top_?k)$|top_k_experts",
    "picked_groups": r"topk_group",
    "groups": r"^(mamba_)?(n_?groups?|num_expert_group)$",
    "experts": r"(num|n)_(local_|routed_)?experts$|expert_num$",
    "shared_heads": r"(key_value|kv|kv_n)_heads$|query_groups$",
    "state": r"(state_size|d_state)$",
    "within_head": r"head_?(dim|size)$|d_head$|dim_head$|^(rotary_dim|d_kv|kv_channels|query_pre_attn_scalar)$",
    "heads": r"heads?(_per_layer)?$",
    "inner": r"intermediate|ffn_(hidden_size|dim)|[nd]_inner$|^d(|_|im_)ff$|feed_forward_size|rank$|per_layer_input$",
    "width": rf"{_HIDDEN}|embed(ding)?_(proj_)?(size|dim)$|_width$|d_ssm$|conv_dim$|latent_size$|{_PROJECTION}",
}


def kind_of(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), None)


def _find(fields: Mapping[str, Any], pattern: str) -> int | None:
    return next((v for name, v in fields.items() if re.fullmatch(pattern, name) and type(v) is int and v > 0), None)


def _round_up(size: Fraction | int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


@dataclass(frozen=True)
class Target:
    """The number and size of heads to aim for. A size that splits into `parts` in the real config must still do so."""

    heads: int
    head_size: int
    parts: int
    halving: bool = False
    """Whether to shrink the size of a head by a power of two, which also preserves sums of such sizes."""


@dataclass(frozen=True)
class _Scale:
    target: Target
    heads: int
    """The number of heads in the real config."""
    of_heads: Fraction
    within_head: Fraction

    @classmethod
    def of(cls, fields: Mapping[str, Any], target: Target) -> _Scale:
        by_stage = fields.get("num_heads")
        heads = _find(fields, _HEADS) or (by_stage[0] if isinstance(by_stage, list) else target.heads)
        # A convolutional network has only the widths of its stages.
        hidden = (
            _find(fields, "embed_dim")
            or _find(fields, _HIDDEN)
            or 4 * next(iter(fields.get("hidden_sizes") or ()), 0)
            or heads
        )
        fewer = min(heads, _round_up(target.heads, 2 * math.gcd(heads, target.parts)))
        within = min(Fraction(target.head_size * heads, hidden), Fraction(1))
        if target.halving:
            within = Fraction(1, 2 ** int(math.log2(1 / within)))
        return cls(target, heads, Fraction(fewer, heads), within)

    def size(self, kind: str | None, value: int) -> int:
        parts = math.gcd(value, self.target.parts)
        match kind:
            case "vocab":
                smaller = _round_up(_VOCAB, parts)
            case "experts":
                smaller = _round_up(_EXPERTS, 2 * parts)
            case "window":
                smaller = _WINDOW
            case "state":
                smaller = _STATE
            case "pooled_patches":
                smaller = _PATCHES
            case "picks" | "groups" | "stage_depths":
                smaller = 2
            case "picked_groups":
                smaller = 1
            case "heads":
                smaller = _exactly(value * self.of_heads, 2)
            case "shared_heads":
                # Whether each head has keys of its own, or shares them, is a part of the architecture.
                smaller = math.ceil(self.heads * self.of_heads / (1 if value >= self.heads else 2))
                smaller = smaller if value >= smaller else 1
            case "within_head":
                smaller = _exactly(value * self.within_head, 8)
            case "positions":
                smaller = max(self.size("width", value), _POSITIONS)
            case "width":
                smaller = _exactly(value * self.of_heads * self.within_head, _ALIGNMENT)
            case "inner":
                smaller = _round_up(value * self.of_heads * self.within_head, _ALIGNMENT * parts)
            case _:
                smaller = value
        return min(value, smaller)


def _exactly(size: Fraction, multiple: int) -> int:
    """Round up only a fractional size. An integer may stand in a fixed relation to other sizes, so it is kept."""
    return int(size) if size.denominator == 1 else _round_up(size, multiple)


def narrowed(fields: Mapping[str, Any], target: Target, outer: _Scale | None = None) -> Fields:
    """`fields` with smaller widths, heads, experts, windows and vocabulary, at the full depth."""
    # A part of a config that has no heads and width of its own shrinks as the whole does.
    scale = _Scale.of(fields, target) if outer is None or (_find(fields, _HEADS) and _find(fields, _HIDDEN)) else outer
    result: Fields = {}
    for name, value in fields.items():
        kind = kind_of(name)
        if isinstance(value, Mapping):
            named = all(isinstance(key, str) for key in value)
            result[name] = narrowed(value, target, scale if _find(fields, _HIDDEN) else outer) if named else value
        elif kind == "media_token" and type(value) is int:
            # It must not become the id of another special token, and those are usually the lowest.
            result[name] = _VOCAB - 1 - value % 29
        elif kind == "pixels" and type(value) is int:
            patch = None if "depths" in fields else _find(fields, "patch_size")
            result[name] = min(value, _PATCHES * patch if patch else _PIXELS)
        elif kind == "window" and type(value) is int and "depths" in fields:
            result[name] = min(value, _LAST_STAGE)
        elif name in ("max_source_positions", "max_length") and "num_mel_bins" in fields and type(value) is int:
            result[name] = min(value, _FRAMES)
        elif kind == "token":
            result[name] = [_token(one) for one in value] if isinstance(value, list) else _token(value)
        elif isinstance(value, list) and name.endswith("_factor"):  # One for each rotary frequency.
            result[name] = value[:: math.ceil(1 / scale.within_head)]
        elif isinstance(value, list) and name == "mrope_section":  # The rotary frequencies of each axis.
            parts = [math.ceil(part * scale.within_head) for part in value[1:]]
            result[name] = [math.ceil(sum(value) * scale.within_head) - sum(parts), *parts]
        elif isinstance(value, list):
            result[name] = [scale.size(kind, one) if type(one) is int else one for one in value]
        else:
            result[name] = scale.size(kind, value) if type(value) is int and value > 0 else value
    return _with_towers_fitted(fields, result)


def _with_towers_fitted(before: Mapping[str, Any], after: Fields) -> Fields:
    """A vision tower that has two widths may end in that of the language model, and must still do so."""
    if not all(isinstance(before.get(part), Mapping) for part in ("text_config", "vision_config")):
        return after
    old, new = (_find(fields["text_config"], _HIDDEN) for fields in (before, after))
    pattern = f"({_HIDDEN})$|{_PROJECTION}"
    widths = {name: size for name, size in before["vision_config"].items() if re.search(pattern, name)}
    if len({*widths.values()}) > 1:
        after["vision_config"] |= {name: new for name, size in widths.items() if size == old}
    return after


def _token(token: Any) -> Any:
    return token % _VOCAB if type(token) is int and token > 0 else token


def depth_of(fields: Mapping[str, Any]) -> int:
    """The layers of the deepest stack."""
    inner = [depth_of(value) for value in fields.values() if isinstance(value, Mapping)]
    return max([_own_depth(fields), *inner])


def _own_depth(fields: Mapping[str, Any]) -> int:
    depths = [v for name, v in fields.items() if type(v) is int and kind_of(str(name)) == "depth"]
    # Some configs only list their layers.
    listed = [len(v) for name, v in fields.items() if isinstance(v, list) and re.match(r"layers?_.*types?$", str(name))]
    return max(depths or listed or [0])


def shallower(fields: Mapping[str, Any], depth: int) -> Fields:
    """`fields` with only the first `depth` layers of each stack."""
    full = _own_depth(fields)
    result: Fields = {}
    for name, value in fields.items():
        kind = kind_of(str(name))
        if isinstance(value, Mapping) and "layer" in str(name) and all(str(key).isdigit() for key in value):
            value = {key: item for key, item in value.items() if int(key) < depth}
        elif isinstance(value, Mapping):
            value = shallower(value, depth)
        elif isinstance(value, list) and full > depth:
            value = _first_layers(name, value, full, depth)
        elif type(value) is int and kind in ("depth", "layer_index", "last_layers") and full > depth:
            value = min(value, {"depth": depth, "layer_index": depth - 1, "last_layers": depth // 2}[kind])
        result[name] = value
    return result


def _first_layers(name: str, values: list[Any], full: int, depth: int) -> list[Any]:
    if len(values) == full:
        return values[:depth]
    if re.search("layer|idx", name) and all(type(value) is int for value in values):
        return [index for index in values if index < depth]
    if all(isinstance(run, list) and [type(part) for part in run] == [list, int] for run in values):  # Repeated runs.
        return [[[kind for kinds, times in values for kind in kinds * times][:depth], 1]] if values else []
    return values
