"""Rounding errors as another correct implementation might have made them."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator

import torch

from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.suite.budgets import INTEGER_LEVELS, Noise

_TF32_UNIT = 2.0**-11
_CHUNK = 2**15


class RoundingSample:
    """One random set of rounding errors, which is applied to float64 values."""

    def __init__(self, seed: int, noise: Noise, any_scale: bool = False) -> None:
        """`any_scale` says that tiny inputs are none of the user's, so that digits need not be kept there."""
        self.any_scale = any_scale
        self._random = random.Random(seed)
        self._noise, self._quantizes = noise, seed % 2 == 1

    @contextlib.contextmanager
    def without_declared_noise(self) -> Iterator[None]:
        declared, self._noise = self._noise, Noise()
        try:
            yield
        finally:
            self._noise = declared

    def unit(self, dtype: torch.dtype, terms: float = 1.0, product: bool = False) -> float:
        """The relative error of an op that returns `dtype` and sums so many `terms`."""
        noise = self._noise
        unit = rounding_unit(dtype)
        running = min(unit, rounding_unit(torch.float32))
        if unit == running:
            unit *= margins.KERNEL_UNITS
        if noise.arithmetic is not None:
            unit = max(unit, rounding_unit(noise.arithmetic))
        if noise.tf32 and product and dtype == torch.float32:
            unit = max(unit, _TF32_UNIT)
        if noise.accumulate is not None:
            running = max(running, rounding_unit(noise.accumulate))
        return math.sqrt(unit**2 + (terms - 1) / margins.TERMS_PER_ROUNDING * running**2)

    def round(self, values: torch.Tensor, dtype: torch.dtype, unit: float) -> torch.Tensor:
        """`values` with relative errors of size `unit`.

        They are really rounded, to a grid of random scale. So equal values get equal errors, zeros stay zeros, and
        float16 loses its subnormals, all as in a real run.
        """
        if values.is_complex():
            return torch.complex(self.round(values.real, dtype, unit), self.round(values.imag, dtype, unit))
        rounded = self.rounding(dtype, unit)
        if values.numel() <= _CHUNK:
            return rounded(values)
        # Full-size temporaries would cost more in page faults than in arithmetic.
        result = values.clone()
        for part in result.as_strided((result.numel(),), (1,)).split(_CHUNK):
            part.copy_(rounded(part))
        return result

    def rounding(self, dtype: torch.dtype, unit: float) -> Callable[[torch.Tensor], torch.Tensor]:
        """A function that rounds to one newly drawn grid, for a tensor that comes in pieces."""
        grid = torch.float16 if torch.float16 in (dtype, self._noise.arithmetic) else torch.float32
        scale = 2 ** self._random.uniform(-0.5, 0.5)

        def rounded(values: torch.Tensor) -> torch.Tensor:
            scaled = values * scale
            error = scaled.to(grid).double().sub_(scaled).nan_to_num_(0.0, 0.0, 0.0)
            return torch.add(values, error, alpha=unit / rounding_unit(grid) / scale)

        return rounded

    def of_normalizer(self, scores: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
        """The error in each row's logsumexp.

        A log-softmax may be written as the scores less that, and then errs by their size even where it is near zero.
        """
        normalizer = scores.logsumexp(dim, keepdim=True)
        return (
            (self.round(normalizer, dtype, self.unit(dtype)) - normalizer)
            .where(normalizer > -margins.FILL_SIZE, 0.0)
            .nan_to_num(0.0, 0.0, 0.0)
        )

    def of_row_mean(self, grad: torch.Tensor, weights: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
        """The error in the mean of each row of `grad` under a softmax's `weights`, which its backward pass subtracts.

        Fused attention gets that mean from its rounded output, so the errors of the row's terms do not average out.
        """
        scale = (weights * grad.square()).nan_to_num(0.0, 0.0, 0.0).sum(dim, keepdim=True).abs().sqrt()
        return self.round(scale, dtype, self.unit(dtype)) - scale

    def of_saturation(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The error of a form such as `(1 + tanh(x)) / 2`, which does not shrink with the result."""
        return self.unit(dtype) * (2 * torch.rand(values.shape, generator=self._stream()).to(values) - 1)

    def at_scale_of(self, scale: torch.Tensor, result: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`result`, which where it is tiny errs at the `scale` of the terms of a formula such as `exp(x) - 1`."""
        error = self.of_saturation(result, dtype if self.any_scale else torch.promote_types(dtype, torch.float32))
        return result + (error * scale).where(result.abs() < margins.TINY_RESULT * scale, 0.0)

    def quantize(self, weight: torch.Tensor) -> torch.Tensor:
        """`weight` as the declared format would store it, with one scale for each group or for the whole tensor."""
        size = self._noise.group_size
        grouped = size is not None and weight.shape[-1] % size == 0
        rows = weight.reshape(-1, size if size and grouped else weight.numel())
        return self._in_format(rows, str(self._noise.weights), rows.abs().amax(1, True)).view(weight.shape)

    def quantize_activations(self, values: torch.Tensor) -> torch.Tensor:
        # With one scale for the tensor, torch's own kernels spread seven bits from its lowest to its highest value.
        spread = values.amax().clamp(min=0) - values.amin().clamp(max=0)
        peak = values.abs().amax(-1, True) if self._noise.per_token else spread
        return self._in_format(values, str(self._noise.activations), peak)

    def _in_format(self, values: torch.Tensor, name: str, peak: torch.Tensor) -> torch.Tensor:
        if name not in INTEGER_LEVELS:
            return self.round(values, torch.float32, rounding_unit(getattr(torch, name)))
        error = torch.rand(values.shape, generator=self._stream()).to(values) - 0.5
        return values + error * peak / INTEGER_LEVELS[name]

    def transmit(self, values: torch.Tensor, error: float | None = None) -> torch.Tensor:
        """`values` after the declared wire codec, or after one with another relative `error`."""
        error = error or self._noise.wire
        # A float codec errs in proportion to each element, and a quantiser in proportion to them all.
        squares = values.nan_to_num(0.0, 0.0, 0.0).abs().square()
        if self._quantizes and values.numel() and not values.is_complex() and squares.any():
            # A quantiser's steps follow the largest element, which is about 4 RMS in the values that `wire` is for.
            # It gives all the elements of a small row the same value, which added noise never does.
            step = error * (12 * torch.maximum(squares.mean(), squares.max() / 16)).sqrt()
            offset = self._random.random()
            return ((values / step + offset).round() - offset) * step
        size = error * ((squares + squares.mean()) / 2).sqrt()
        return values + size * torch.randn(values.shape, generator=self._stream()).to(values)

    def _stream(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._random.getrandbits(32))
