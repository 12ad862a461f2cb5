"""Finds the smallest config that keeps a model's architecture, by proposing sizes and trying them."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from parity.common.errors import InvalidArgument
from parity.hf.calling import config_of
from parity.hf.input_layouts import InputLayout
from parity.hf.loading import headline
from parity.hf.sizes import Fields, Target, depth_of, narrowed, shallower
from parity.hf.texts import Text

# Pairs of head count and head size. The larger ones are for configs whose ratios the smaller ones cannot keep.
_PROPOSALS = ((4, 16), (4, 32), (8, 16), (8, 64), (16, 64))
_MOST_PARAMETERS = 30_000_000
_MOST_TRIES = 4

Build = Callable[[Fields], Any]


def shrunk(fields: Fields, build: Build, parts: int, is_causal: bool) -> Fields:
    """Small sizes for the config `fields`, with every kind of layer that it has and at least `parts` layers.

    `build` makes a model of such fields.
    """
    problems = []
    # A cache may constrain the sizes too. If it works at no size, we shrink without it and the check reports it.
    trials: Sequence[Callable[[Any], None]] = (
        [partial(_run_on_text, cached=cached) for cached in (True, False)] if is_causal else [_run_on_anything]
    )
    for trial, (heads, size), halving in itertools.product(trials, _PROPOSALS, (False, True)):
        try:
            return _fewest_layers(narrowed(fields, Target(heads, size, parts, halving)), build, max(2, parts), trial)
        except Exception as error:
            problems.append(error)
    raise _unshrinkable(problems[0])


def _unshrinkable(problem: Exception) -> InvalidArgument:
    return InvalidArgument(
        f"no tiny form of it could be built and run ({headline(problem)}). Give the sizes at fault with "
        "--set NAME=VALUE, or check it at its full size."
    )


def first_that_runs(proposals: Iterable[Fields], build: Build) -> Fields:
    problems = []
    for fields in proposals:
        try:
            with torch.device("meta"):
                _require_small(build(fields))
            _run_on_anything(build(fields))
        except Exception as error:
            problems.append(error)
        else:
            return fields
    raise _unshrinkable(problems[0])


def smaller_diffusers_models(fields: Fields) -> Iterator[Fields]:
    """Every stage stays, and so does the size of a transformer's heads, which its rotary axes add up to."""
    heads, size = fields.get("num_attention_heads") or 0, fields.get("attention_head_dim")
    has_stages = any(name.endswith("block_out_channels") for name in fields)
    width = None if has_stages or not heads else fields.get("hidden_size") or heads * (size or 0) or None

    def smaller(name: str, value: Any, base: int) -> Any:
        if isinstance(value, list | tuple) and name.endswith("_out_channels"):
            return [min(one, base * (1 + (one > value[0]))) for one in value]
        if name.endswith("attention_layers"):  # These list the layers of one kind.
            return [layer for layer in value or () if layer < 1]
        if isinstance(value, list | tuple):
            return [smaller(name, one, base) for one in value]
        if type(value) is not int:
            return value
        if width and value == width:
            return 2 * width // heads
        if width and name == "cross_attention_head_dim":
            return width // heads
        limits = {
            r"_per_block$|num_res_blocks": 1,
            r"^num_(\w+_)?(layers|blocks)$|heads$": 2,
            r"^attention_head_dim$|norm_num_groups$": 4 if has_stages else value,
            r"^(ffn|base|decoder_base|cross_attention|joint_attention|text|text_embed|cap_feat)_dim$": 32,
            r"^(pooled_projection_dim|caption_channels|num_vq_embeddings)$": 32,
        }
        return min(value, next((limit for pattern, limit in limits.items() if re.search(pattern, name)), value))

    for base in (16, 32, 64):
        yield {name: smaller(name, value, base) for name, value in fields.items()}


def smaller_timm_models(fields: Fields, takes: Collection[str]) -> Iterator[Fields]:
    """A config does not list the arguments of a timm model, so those that its class `takes` are tried."""
    card = fields["pretrained_cfg"]
    depths = {"depth": 2, "depths": [2] * 4, "layers": [2] * 4}
    narrow = {"embed_dim": 48, "num_heads": 2, "dims": [16, 32, 48, 64], "channels": [16, 32, 48, 64]}
    for side, sizes in itertools.product((64, None), (depths | narrow, depths, {})):
        sizes = {"num_classes": 16} | {
            name: size for name, size in (sizes | {"img_size": side}).items() if name in takes and size
        }
        image = {"input_size": (card.get("input_size", [3])[0], side, side)} if side else {}
        yield fields | sizes | {"pretrained_cfg": card | image}


def _require_small(model: nn.Module) -> None:
    if (count := sum(parameter.numel() for parameter in model.parameters())) > _MOST_PARAMETERS:
        name = max(model.named_parameters(), key=lambda named: named[1].numel())[0]
        raise InvalidArgument(f"it still has {count:,} parameters, and {name} is the largest")


def _run_on_text(model: Any, cached: bool) -> None:
    with torch.no_grad():
        model.eval()(input_ids=torch.arange(3, 15).view(1, -1), use_cache=cached)


def _run_on_anything(model: Any) -> None:
    InputLayout.of(model, Text.of(config_of(model), None, is_causal=False)).fitted(model)


def _fewest_layers(fields: Fields, build: Build, least: int, trial: Callable[[Any], None]) -> Fields:
    def sketch(fields: Fields) -> Any:
        with torch.device("meta"):
            return build(fields)

    full, wanted, problems = depth_of(fields), _kinds_of_layer(sketch(fields)), list[Exception]()
    for depth in range(min(least, full), full + 1):
        fewer = shallower(fields, depth)
        try:
            model = sketch(fewer)
        except Exception:  # Its pattern of layers needs more layers. The full depth is known to build.
            continue
        if not wanted <= _kinds_of_layer(model):
            continue
        _require_small(model)
        try:
            trial(build(fewer))
        except Exception as error:
            problems.append(error)
            if len(problems) == _MOST_TRIES:
                break
        else:
            return fewer
    raise problems[0]


def _kinds_of_layer(model: nn.Module) -> set[object]:
    """Tell layers apart by their modules, those modules' flags and string settings, and their types in the config."""
    stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList) and any(any(c.children()) for c in m)]
    kinds: set[object] = {
        frozenset(
            (re.sub(r"\d+", "", name), type(module), key, value)
            for name, module in layer.named_modules()
            for key, value in vars(module).items()
            if isinstance(value, bool | str | None)
        )
        for stack in stacks
        for layer in stack
    }
    config: Any = model.config
    return kinds | set(getattr(config.get_text_config(decoder=True), "layer_types", None) or ())
