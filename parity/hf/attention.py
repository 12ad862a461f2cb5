"""Eager attention over a long sequence, a few queries at a time, so that no whole matrix of scores is ever held."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity.common.margins import FILL_SIZE
from parity.common.torch_internals import without_dispatch_modes

_FUNCTION = "eager_attention_forward"
WHOLE_SCORES, _SCORES_AT_A_TIME = 2**24, 2**22


def attend_in_pieces(model: nn.Module) -> None:
    """The model's own function still computes each piece. It is wrapped only while one of the model's modules runs."""
    for module in model.modules():
        if "Attention" in type(module).__name__ and _FUNCTION in _home(module):
            module.register_forward_pre_hook(_wrap)
            module.register_forward_hook(_unwrap, always_call=True)


def _home(module: nn.Module) -> dict[str, Any]:
    return vars(sys.modules[type(module).__module__])


def _wrap(module: nn.Module, _: object) -> None:
    _home(module)[_FUNCTION] = partial(_in_pieces, _home(module)[_FUNCTION])


def _unwrap(module: nn.Module, *_: object) -> None:
    if isinstance(wrapper := _home(module)[_FUNCTION], partial) and wrapper.func is _in_pieces:
        _home(module)[_FUNCTION] = wrapper.args[0]


def _in_pieces(
    attend: Callable[..., Any],
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    mask, queries, keys = attention_mask, query.shape[-2], key.shape[-2]
    scores = query.shape[:-1].numel() * keys
    # Another tensor with an entry for each score, such as a position bias, would have to be split too.
    has_bias = any(getattr(other, "ndim", 0) > 2 for other in (*args, *kwargs.values()))
    if scores <= WHOLE_SCORES or has_bias or mask is None or mask.shape[2:] != (queries, keys):
        return attend(module, query, key, value, mask, *args, **kwargs)

    def piece(*tensors: torch.Tensor) -> Any:
        return attend(module, *tensors, *args, **kwargs)[0]

    outputs, step = [], max(queries * _SCORES_AT_A_TIME // scores, 1)
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        with without_dispatch_modes():
            visible = (mask[:, :, rows].amax((0, 1, 2)) > -FILL_SIZE).nonzero()
        seen = slice(int(visible[-1]) + 1 if len(visible) else None)
        tensors = query[:, :, rows], key[:, :, seen], value[:, :, seen], mask[:, :, rows, seen]
        # The scores are computed again going backward, so that they are not all kept until then.
        outputs.append(checkpoint(piece, *tensors, use_reentrant=False) if query.requires_grad else piece(*tensors))
    return torch.cat(outputs, 1), None
