"""Finds the smallest config that keeps a model's architecture, by proposing sizes and trying them."""

import itertools
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from parity.common.errors import InvalidArgument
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
    raise InvalidArgument(
        f"no tiny form of it could be built and run ({headline(problems[0])}). Give the sizes at fault with "
        "--set NAME=VALUE, or check it at its full size."
    )


def _run_on_text(model: Any, cached: bool) -> None:
    with torch.no_grad():
        model.eval()(input_ids=torch.arange(3, 15).view(1, -1), use_cache=cached)


def _run_on_anything(model: Any) -> None:
    InputLayout.of(model, Text.of(model.config, None, is_causal=False)).fitted(model)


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
        if (count := sum(parameter.numel() for parameter in model.parameters())) > _MOST_PARAMETERS:
            name = max(model.named_parameters(), key=lambda named: named[1].numel())[0]
            raise InvalidArgument(f"it still has {count:,} parameters, and {name} is the largest")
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
