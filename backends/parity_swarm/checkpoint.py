"""A few blocks of a checkpoint that is too large to load."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

import parity


class _NoEmbedding(nn.Module):
    """Adds nothing to the hidden states, where a table of positions would."""

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.zeros((), device=ids.device)


def load_blocks(model: str | os.PathLike[str], blocks: range, dtype: torch.dtype = torch.float32, **config: Any) -> Any:
    """A transformers model that is just these `blocks` of a checkpoint. No other weight is read or downloaded.

    Call it with `inputs_embeds=`, the hidden states that enter the first block. Its `last_hidden_state` is what leaves
    the last. `config` overrides the checkpoint's, as in `attn_implementation="eager"`.
    """
    try:
        import accelerate
        import transformers
    except ImportError:
        raise parity.Skip("load_blocks needs transformers: pip install 'pytest-parity[hf]'") from None
    settings = transformers.AutoConfig.from_pretrained(model, **{"use_cache": False, **config})
    count = settings.num_hidden_layers
    if not (isinstance(blocks, range) and blocks and blocks.step == 1 and 0 <= blocks.start < blocks.stop <= count):
        raise parity.InvalidArgument(f"blocks={blocks!r} must be a range within the {count} blocks of {model}.")
    with accelerate.init_empty_weights(include_buffers=False):
        base = transformers.AutoModel.from_config(settings, dtype=dtype)
    stacks = [name for name, child in base.named_children() if isinstance(child, nn.ModuleList) and len(child) == count]
    if not stacks:
        raise parity.InvalidArgument(f"{type(base).__name__} has no list of {count} blocks at its top level.")
    stack = base.get_submodule(stacks[0])[blocks.start : blocks.stop]
    _load(stack, model, stacks[0], blocks)
    for name, child in base.named_children():
        if any(parameter.is_meta for parameter in child.parameters()):
            setattr(base, name, _NoEmbedding() if isinstance(child, nn.Embedding) else nn.Identity())
    setattr(base, stacks[0], stack)
    # Caches and masks are laid out by the number of each block, which now counts from the first one kept.
    for module in stack.modules():
        if isinstance(getattr(module, "layer_idx", None), int):
            module.layer_idx -= blocks.start
    for name, value in list(vars(base.config).items()):
        if isinstance(value, list) and len(value) == count and "layer" in name:
            setattr(base.config, name, value[blocks.start : blocks.stop])
    base.config.num_hidden_layers = len(blocks)
    return base.eval()


def _load(stack: nn.ModuleList, model: str | os.PathLike[str], name: str, blocks: range) -> None:
    wanted = stack.state_dict()

    def place(key: str) -> str | None:
        match = re.fullmatch(rf"(?:\w+\.)?{name}\.(\d+)\.(.+)", key)
        here = match and f"{int(match[1]) - blocks.start}.{match[2]}"
        return here if here in wanted else None

    found = {}
    for file in _files(model, place):
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                if here := place(key):
                    found[here] = tensors.get_tensor(key).to(wanted[here].dtype)
    if missing := [key for key in wanted if key not in found]:
        raise parity.InvalidArgument(
            f"{model} lacks {len(missing)} weights of {name}[{blocks.start}:{blocks.stop}], such as "
            f"{missing[0].partition('.')[2]}. If transformers renames them as it loads, load the whole model instead."
        )
    stack.load_state_dict(found, assign=True)


def _files(model: str | os.PathLike[str], wanted: Any) -> Iterator[str]:
    """The checkpoint's files that hold a `wanted` key."""
    from transformers.utils.hub import cached_file

    index = cached_file(model, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
    names = {"model.safetensors"}
    if index is not None:
        with open(index, encoding="utf-8") as file:
            names = {name for key, name in json.load(file)["weight_map"].items() if wanted(key)}
    yield from (str(cached_file(model, name)) for name in sorted(names))
