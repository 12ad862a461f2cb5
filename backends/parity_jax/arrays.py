"""torch tensors as JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import torch

_NARROWED = {torch.int64: torch.int32, torch.uint64: torch.uint32}


def as_array(tensor: torch.Tensor, like: Any = None) -> Any:
    """A copy that is sharded `like` another array, or else that JAX is free to place where it is needed."""
    if tensor.dtype in _NARROWED and not jax.config.read("jax_enable_x64"):
        tensor = tensor.to(_NARROWED[tensor.dtype])
    # An array that came through DLPack is tied to the CPU, so it is copied once more.
    values = jax.device_get(jnp.from_dlpack(tensor.detach().cpu().resolve_conj().contiguous().clone()))
    return jax.device_put(values, like.sharding) if is_sharded(like) else jnp.array(values)


def fits_32_bits(tensor: torch.Tensor) -> bool:
    """Whether it holds no integer that JAX would wrap around."""
    return tensor.dtype not in _NARROWED or torch.equal(tensor.to(_NARROWED[tensor.dtype]).to(tensor.dtype), tensor)


def in_width_of(dtype: torch.dtype | None, tensor: torch.Tensor) -> torch.Tensor:
    """Whether JAX's integers have 32 or 64 bits is a setting, and says nothing about the port."""
    differs_in_width = any({dtype, tensor.dtype} == {*widths} for widths in _NARROWED.items())
    return tensor.to(dtype) if differs_in_width and fits_32_bits(tensor) else tensor


def is_sharded(array: Any) -> bool:
    return isinstance(array, jax.Array) and len(array.devices()) > 1


def cast(array: Any, dtype: torch.dtype | None) -> Any:
    is_floating = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(str(dtype).removeprefix("torch.")) if dtype and is_floating else array
