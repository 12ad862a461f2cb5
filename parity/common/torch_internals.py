"""Every private part of torch that parity uses. tests/test_torch_internals.py states what each must do."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
# torch.compile, activation checkpointing and FSDP put these into the names of the modules that they wrap.
WRAPPER_NAMES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\b\.?")
_HOOKS = {"register_hook": "_backward_hooks", "register_post_accumulate_grad_hook": "_post_accumulate_grad_hooks"}


def without_dispatch_modes() -> contextlib.AbstractContextManager[None]:
    manager: contextlib.AbstractContextManager[None] = _python_dispatch._disable_current_modes()
    return manager


def schema_of(operator: Any) -> Any:
    return operator._schema


def write_count(tensor: torch.Tensor) -> int:
    """How often an op has changed `tensor`, or another view of its memory, in place."""
    return tensor._version


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def gradient_hooks(tensor: torch.Tensor) -> dict[str, list[Callable[..., Any]]]:
    """The hooks on `tensor`, by the name of the method that registers them."""
    return {method: [*held.values()] for method, table in _HOOKS.items() if (held := getattr(tensor, table))}


@contextlib.contextmanager
def keeping_gradient_hooks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Afterwards, remove the hooks that were put on these `tensors` in the meantime."""
    before = [(tensor, table, set(getattr(tensor, table) or ())) for tensor in tensors for table in _HOOKS.values()]
    try:
        yield
    finally:
        for tensor, table, known in before:
            for added in set(getattr(tensor, table) or ()) - known:
                del getattr(tensor, table)[added]


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def uncompiled(target: Any) -> Any:
    """The module inside a `torch.compile` wrapper, or else `target` itself."""
    return getattr(target, "_orig_mod", target)


@contextlib.contextmanager
def without_recompile_limit() -> Iterator[None]:
    """Past its limit, torch.compile silently runs the eager code, and drawn shapes soon reach that limit."""
    with contextlib.ExitStack() as undo:
        # The config's own `patch` would leave a context variable behind on every run.
        for name in ("recompile_limit", "accumulated_recompile_limit") if "torch._dynamo" in sys.modules else ():
            undo.callback(setattr, torch._dynamo.config, name, getattr(torch._dynamo.config, name))
            setattr(torch._dynamo.config, name, 10**6)
        yield


@functools.cache
def cpu_has_products_in(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies matrices of this half-precision dtype here. Otherwise torch uses a slow loop."""
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)())


@contextlib.contextmanager
def own_pending_cuda_seeds() -> Iterator[None]:
    """For a block that begins before CUDA has started, when torch keeps its seeds until it does.

    The seeds that were pending before the block hold again after it, whether or not it started CUDA.
    """
    pending = torch.cuda._lazy_seed_tracker
    torch.cuda._lazy_seed_tracker = type(pending)()
    try:
        yield
    finally:
        torch.cuda._lazy_seed_tracker = pending
        if torch.cuda.is_initialized():
            torch.cuda.seed_all()
            for seed, _ in filter(None, pending.get_calls()):
                seed()


@contextlib.contextmanager
def cpu_as_accelerator() -> Iterator[None]:
    """transformers shards a model onto the machine's accelerator, whichever device the ranks are on."""
    ask = torch._C._get_accelerator
    torch._C._get_accelerator = lambda check=False: torch.device("cpu")
    try:
        yield
    finally:
        torch._C._get_accelerator = ask
