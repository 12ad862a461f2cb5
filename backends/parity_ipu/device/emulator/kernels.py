"""The arithmetic of the ops that take several steps. Float16 operands are widened for them, and rounded once after."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from .dtypes import Array

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_erf = np.vectorize(math.erf, otypes=[np.float32])


def matmul(lhs: Array, rhs: Array, half_partials: bool) -> Any:
    if not half_partials:
        return lhs @ rhs
    total = np.float16(0)
    for k in range(lhs.shape[-1]):
        total = (total + lhs[..., :, k : k + 1] * rhs[..., k : k + 1, :]).astype(np.float16)
    return total


def softmax(x: Array, axes: tuple[int, ...], stable: bool) -> Any:
    powers = np.exp(x - x.max(axes, keepdims=True) if stable else x)
    return powers / powers.sum(axes, keepdims=True)


def softmax_gradient(grad: Array, probabilities: Array, axes: tuple[int, ...]) -> Any:
    return probabilities * (grad - (grad * probabilities).sum(axes, keepdims=True))


def gelu(x: Array) -> Any:
    return 0.5 * x * (1 + np.tanh(_SLOPE * (x + _CUBIC * x * x * x)))


def gelu_gradient(grad: Array, x: Array) -> Any:
    tanh = np.tanh(_SLOPE * (x + _CUBIC * x * x * x))
    return grad * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * _SLOPE * (1 + 3 * _CUBIC * x * x))


def geluerf(x: Array) -> Any:
    return 0.5 * x * (1 + _erf(x / math.sqrt(2)))


def geluerf_gradient(grad: Array, x: Array) -> Any:
    return grad * (0.5 * (1 + _erf(x / math.sqrt(2))) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))
