"""torch tensors as JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import torch


def as_array(tensor: torch.Tensor, like: Any = None) -> Any:
    """A copy that is sharded `like` another array, or else that JAX is free to place where it is needed."""
    if tensor.dtype == torch.int64 and not jax.config.read("jax_enable_x64"):
        tensor = tensor.int()
    # An array that came through DLPack is tied to the CPU, so it is copied once more.
    values = jax.device_get(jnp.from_dlpack(tensor.detach().cpu().contiguous().clone()))
    return jax.device_put(values, like.sharding) if is_sharded(like) else jnp.array(values)


def is_sharded(array: Any) -> bool:
    return isinstance(array, jax.Array) and len(array.devices()) > 1


def cast(array: Any, dtype: torch.dtype | None) -> Any:
    is_floating = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(str(dtype).removeprefix("torch.")) if dtype and is_floating else array
