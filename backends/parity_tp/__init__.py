"""Tensor parallelism on torch.distributed, for pytest-parity."""

from parity_tp.backend import TensorParallel

__all__ = ["TensorParallel"]
