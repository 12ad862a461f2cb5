"""The reference's attention: without fused kernels, and over a long sequence a few queries at a time."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from parity.common.dtypes import rounding_unit
from parity.common.margins import FILL_SIZE
from parity.common.torch_internals import without_dispatch_modes
from parity.examples.seeds import seeded

_FUNCTION = "eager_attention_forward"
WHOLE_SCORES, _SCORES_AT_A_TIME = 2**22, 2**20
# Each piece makes a gradient for all the keys, which should not outweigh its scores.
_FEWEST_QUERIES = 128
_FUSED = {"scaled_dot_product_attention", "dispatch_attention_fn"}
_entered: list[Any] = []


def fused_attention_in(model: nn.Module) -> list[nn.Module]:
    """The modules of a timm or diffusers model that call a fused kernel, or whose processor does."""

    def is_fused(module: Any) -> bool:
        call = type(module.processor).__call__ if hasattr(module, "processor") else module.forward
        names = getattr(getattr(call, "__code__", None), "co_names", ())
        return bool(getattr(module, "fused_attn", not _FUSED.isdisjoint(names)))

    return list(filter(is_fused, model.modules()))


def attend_plainly(model: nn.Module) -> None:
    """Use a module's own eager code where it has some, and otherwise torch's formula in plain ops."""
    for module in fused_attention_in(model):
        module.register_forward_pre_hook(_enter_plain_attention)
        module.register_forward_hook(_leave_plain_attention, always_call=True)
        vars(module)["fused_attn"] = False


def _enter_plain_attention(*_: object) -> None:
    _entered.append(sdpa_kernel(SDPBackend.MATH))
    _entered[-1].__enter__()


def _leave_plain_attention(*_: object) -> None:
    _entered.pop().__exit__(None, None, None)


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

    def piece(rows: slice, seen: slice, *tensors: torch.Tensor) -> Any:
        own_mask = None if mask is None else mask[:, :, rows, seen]
        return attend(module, *tensors, own_mask, *args, **kwargs)[0]

    def of(rows: slice, seen: slice, call: Callable[..., Any] = piece) -> Any:
        return call(rows, seen, query[:, :, rows], key[:, :, seen], value[:, :, seen])

    fits = not has_bias and (mask is None or mask.shape[2:] == (queries, keys))
    if scores <= WHOLE_SCORES or not fits or not _can_be_split(of):
        return attend(module, query, key, value, mask, *args, **kwargs)
    # The scores are computed again going backward, so that they are not all kept until then.
    call = partial(checkpoint, piece, use_reentrant=False) if query.requires_grad else piece
    outputs, step = [], max(queries * _SCORES_AT_A_TIME // scores, _FEWEST_QUERIES)
    for rows in (slice(start, start + step) for start in range(0, queries, step)):
        outputs.append(of(rows, slice(None if mask is None else _last_visible(mask[:, :, rows])), call))
    return torch.cat(outputs, 1), None


def _can_be_split(attend: Callable[[slice, slice], torch.Tensor]) -> bool:
    """Not if the function drops scores at random, or takes positions or a causal mask from the shape of its scores."""
    with without_dispatch_modes(), torch.no_grad(), seeded(0):
        whole, keys = attend(slice(0, 8), slice(0, 8)).float(), slice(0, 8)
        parts = torch.cat([attend(slice(start, start + 4), keys) for start in (0, 4)], 1)
        return bool((parts - whole).norm() <= max(4 * rounding_unit(parts.dtype), 1e-5) * whole.norm())


def _last_visible(mask: torch.Tensor) -> int | None:
    """The number of keys up to the last one that any of these queries may see."""
    with without_dispatch_modes():
        visible = (mask.amax((0, 1, 2)) > -FILL_SIZE).nonzero()
    return int(visible[-1]) + 1 if len(visible) else None
