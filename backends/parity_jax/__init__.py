"""Candidates that are JAX functions or Flax NNX modules."""

from parity_jax.backend import Jax

__all__ = ["Jax"]
