"""One block of Llama in Flax NNX. Each option but `config` turns on one of the classic porting faults."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx


def linear(inputs: int, outputs: int) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=nnx.Rngs(0))


class Attention(nnx.Module):
    def __init__(self, config: Any, interleaved: bool) -> None:
        hidden, self.size, self.interleaved = config.hidden_size, config.head_dim, interleaved
        self.base = config.rope_parameters["rope_theta"]
        self.q_proj, self.o_proj = linear(hidden, hidden), linear(hidden, hidden)
        self.k_proj, self.v_proj = (linear(hidden, config.num_key_value_heads * self.size) for _ in range(2))

    def rotate(self, x: jax.Array) -> jax.Array:
        """transformers pairs each channel with the one half a head away, and the original with its neighbour."""
        angles = jnp.arange(x.shape[1])[:, None, None] * self.base ** -(jnp.arange(0, self.size, 2) / self.size)
        cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        first, second = (x[..., ::2], x[..., 1::2]) if self.interleaved else jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = (layer(x).reshape(*x.shape[:2], -1, self.size) for layer in (self.q_proj, self.k_proj, self.v_proj))
        mixed = jax.nn.dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        return self.o_proj(mixed.reshape(x.shape))


class MLP(nnx.Module):
    def __init__(self, config: Any, tanh_gelu: bool) -> None:
        hidden, inner, self.tanh_gelu = config.hidden_size, config.intermediate_size, tanh_gelu
        self.gate_proj, self.up_proj, self.down_proj = (
            linear(hidden, inner),
            linear(hidden, inner),
            linear(inner, hidden),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        gate = self.gate_proj(x)
        return self.down_proj(
            (nnx.gelu(gate) if self.tanh_gelu else nnx.gelu(gate, approximate=False)) * self.up_proj(x)
        )


class Block(nnx.Module):
    def __init__(
        self, config: Any, *, tanh_gelu: bool = False, default_epsilon: bool = False, interleaved: bool = False
    ) -> None:
        epsilon: dict[str, Any] = {} if default_epsilon else {"epsilon": config.rms_norm_eps}
        self.input_layernorm = nnx.RMSNorm(config.hidden_size, **epsilon, rngs=nnx.Rngs(0))
        self.post_attention_layernorm = nnx.RMSNorm(config.hidden_size, **epsilon, rngs=nnx.Rngs(0))
        self.self_attn, self.mlp = Attention(config, interleaved), MLP(config, tanh_gelu)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))
