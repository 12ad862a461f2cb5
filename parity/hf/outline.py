"""What can be told about a model without its weights."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from parity.common.dtypes import name_of
from parity.hf.attention import fused_attention_in
from parity.hf.calling import config_of, generates, is_of_transformers
from parity.trace.lazy import blocks_of


@dataclass(frozen=True)
class Outline:
    architecture: str
    parameters: int
    layers: int
    attention: str
    experts: str | None
    """How its experts are computed. None for a dense model."""
    positions: int | None
    key_value_heads: int | None
    vocab: int
    hidden: int
    heads: int
    block_parameters: int
    largest_in_block: int
    block_width: int
    """About how many values pass between the modules of one block for each token."""
    generates: bool
    streams: bool
    stored_dtype: str
    plans: frozenset[str]
    """The axes, "tp" and "ep", that transformers knows how to shard it along."""

    @classmethod
    def of(cls, model: Any, layers: int, vocab: int, stored_dtype: torch.dtype) -> "Outline":
        routed = is_of_transformers(model) and any("expert" in n or "router" in n for n, _ in model.named_parameters())
        config, parameters = config_of(model), sum(weight.numel() for weight in model.parameters())
        text, hidden = config.get_text_config(decoder=True), 0
        with contextlib.suppress(NotImplementedError, AttributeError):  # A convolutional network has none.
            hidden = model.get_input_embeddings().embedding_dim
        blocks = [list(block.parameters()) for block in blocks_of(model).values()]
        sizes = [sum(weight.numel() for weight in block) for block in blocks]
        heads = getattr(text, "num_attention_heads", None)
        return cls(
            architecture=type(model).__name__,
            parameters=parameters,
            layers=layers,
            attention=getattr(config, "_attn_implementation", "sdpa" if fused_attention_in(model) else "eager"),
            experts=(getattr(config, "_experts_implementation", None) or "eager") if routed else None,
            positions=getattr(text, "max_position_embeddings", None),
            key_value_heads=getattr(text, "num_key_value_heads", None) or heads,
            vocab=vocab,
            hidden=hidden,
            heads=max(heads) if isinstance(heads, list) else heads or 1,
            # An encoder or a vision tower is held whole, together with the first block.
            block_parameters=max(sizes, default=0) + max(parameters - sum(sizes) - 2 * vocab * hidden, 0),
            largest_in_block=max((weight.numel() for block in blocks for weight in block), default=0),
            block_width=max((sum(sum(weight.shape[-2:]) for weight in block) for block in blocks), default=0),
            generates=generates(model),
            streams=is_of_transformers(model),
            stored_dtype=name_of(stored_dtype),
            plans=frozenset(axis for axis in ("tp", "ep") if getattr(text, f"base_model_{axis}_plan", None)),
        )
