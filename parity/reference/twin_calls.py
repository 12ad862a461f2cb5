"""Repeat one op of the reference in float64: once exactly, and once for each rounding sample."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from parity.common import margins
from parity.common.dtypes import narrowest, rounding_unit
from parity.common.errors import TooLarge
from parity.reference import ops
from parity.reference.deferred import Deferred, deferred_call
from parity.reference.norms import size_of
from parity.reference.products import wide_product
from parity.reference.rounding import RoundingSample
from parity.reference.twins import Twins, is_inexact, widest
from parity.trace.model import is_plain

Operands = dict[int, torch.Tensor]
"""One twin of each operand of a call, by the id of the real operand."""
# From this input on, a sigmoid is 1 in float32.
_OPEN_GATE = 17.0
_LARGE = 2**16
_WIDENINGS: dict[str, Callable[[torch.dtype], torch.dtype]] = {
    "float64": widest,
    "float32": lambda dtype: dtype if widest(dtype) == dtype else torch.promote_types(dtype, torch.float32),
    "its own dtype": lambda dtype: dtype,
}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)) is not None


def _substitute(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_substitute(item, change) for item in value]
    return change(value) if isinstance(value, torch.Tensor | torch.dtype) else value


@dataclass
class Call:
    """One op as the real run called it. `may_narrow` allows narrower dtypes if the op has no float64 kernel."""

    func: Any
    op: ops.Op
    args: Sequence[Any]
    kwargs: dict[str, Any]
    bound: dict[str, Any]
    operands: list[torch.Tensor]
    written: list[torch.Tensor]
    results: list[torch.Tensor]
    may_narrow: bool
    narrow_weight: torch.Tensor | None = None
    """An operand whose twins have been left in its own dtype."""
    controls: Sequence[torch.Tensor] = ()
    """Arguments that have no twins, since the kernel takes them in one dtype only."""
    updates: Sequence[torch.Tensor] = ()
    """The weights that this op of an optimizer adds to. That rounds them once, however inexact its other work is."""
    defers: bool = False
    """Its results are to be `Deferred`, and so may its operands be."""
    going_backward: bool = False

    @property
    def jumps(self) -> bool:
        to_integer = self.op.name == "_to_copy" and not is_inexact(self.results[0])
        return self.op.jumps or to_integer or self.op.name == "relu"

    def repeat(self, values: Operands, is_truth: bool = False) -> tuple[list[Any], str]:
        """The results for these `values`, and the widest dtype that the op accepted. Without one there are none."""
        name = self.op.name
        if self.defers:
            return [deferred_call(name, self.func, *self._arguments(widest, values), self._exactness)], "float64"
        for label in _WIDENINGS if self.may_narrow else ["float64"]:
            args, kwargs = self._arguments(_WIDENINGS[label], values)
            # On CUDA the op would not raise, but fail an assert that no later op of this process survives.
            if self.op.takes_probabilities and not all(((t >= 0) & (t <= 1)).all() for t in args[:2]):
                continue
            try:
                results = list(tensors_in(self._run(args, kwargs))) or [values[id(t)] for t in self.written]
            except (RuntimeError, TypeError, ValueError, AssertionError) as error:
                if is_out_of_memory(error):
                    raise TooLarge(
                        f"There is no memory for the reference's {name} in float64. Use smaller dims."
                    ) from None
                # An op that fails in its own dtype too does not lack a kernel. A matrix may be singular by rounding.
                if is_truth and label == "its own dtype" and "LinAlgError" not in type(error).__name__:
                    raise
                continue
            if [t.shape for t in results] == [t.shape for t in self.results] or "attention" in name or "norm" in name:
                results = [t.to(widest(t.dtype)) for t in results]
                return self._within_domain(results) if self.op.partial else results, label
        return [], "its own dtype"

    @property
    def _exactness(self) -> torch.dtype:
        """The dtype for a large product. Float32 errs thousands of times less than half precision, which is enough."""
        return torch.float32 if self.results[0].element_size() == 2 and self.results[0].is_cpu else torch.float64

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.narrow_weight is None or not self.op.product:
            return self.func(*args, **kwargs)
        product = wide_product(args[-2], args[-1], self._exactness).double()
        return product.add_(args[0]) if self.op.name == "addmm" else product

    def _arguments(self, widen: Callable[[torch.dtype], torch.dtype], values: Operands) -> tuple[Any, dict[str, Any]]:
        def change(value: Any) -> Any:
            if any(value is control for control in self.controls):
                return value.clone()
            if isinstance(value, torch.dtype):
                return widen(value)
            twin = values.get(id(value), value)
            is_ready = twin is value or value is self.narrow_weight or isinstance(twin, Deferred)
            return twin if is_ready else twin.to(widen(value.dtype))

        args = _substitute(self.args, change)
        if self.bound.get("half_to_float"):
            args[-1] = False
        return args, {name: _substitute(value, change) for name, value in self.kwargs.items()}

    def _within_domain(self, twins: Twins) -> Twins:
        """Where only the twin has left the op's domain, as with the root of -1e-17, it takes the real value."""
        (twin,), (real,) = twins, self.results
        if not is_plain(real) or twin.sum().isfinite():
            return twins
        return [twin.where(twin.isfinite() | ~real.isfinite(), real.to(twin.dtype))]

    def with_rounding(
        self,
        samples: Sequence[RoundingSample],
        twins: dict[int, Twins],
        truths: Operands,
        exact: Twins,
        kept_in: torch.dtype | None,
    ) -> Iterator[list[Any]]:
        """The results in each sample. `truths` are the true operands, and `exact` are the true results.

        The terms of a sum may have been `kept_in` a narrower dtype than their own.
        """
        op, results = self.op, self.results
        rounds = [self.rounds(real, truth) for real, truth in zip(results, exact, strict=True)]
        floats = [t for t in self.operands if is_inexact(t)]
        sums = bool(floats) and ops.is_a_sum(op, self.bound) and any(map(is_inexact, results))
        terms = ops.terms(op, floats, results, self.bound) if sums else 1.0
        perturbed = (
            [(t, narrowest([t], kept_in or torch.float64)) for t in self._terms_to_perturb(floats)] if sums else []
        )
        scale = self._scale_of_terms({key: held[1] for key, held in twins.items()}, samples[0].any_scale)
        for index, sample in enumerate(samples, start=1):
            given = {key: held[index] for key, held in twins.items()}
            values = dict(given)
            # The error of a sum depends on the size of its terms and not of its result, so the terms are rounded too.
            for t, dtype in perturbed:
                unit = sample.unit(dtype, terms, op.product) / math.sqrt(min(len(perturbed), 2))
                values[id(t)] = sample.round(values[id(t)], dtype, unit)
            if self.jumps:
                self._reach_jumps(truths, values, -1 if index % 2 else 1)
            elif op.normalizes:
                scores = id(floats[0])
                error = (values[scores] - truths[scores]).nan_to_num(0.0, 0.0, 0.0)
                values[scores] = values[scores] + (margins.REACH_AT_JUMPS - 1) * torch.nn.functional.softshrink(
                    error, margins.LINEAR_SCORES
                )
            elif op.name == "add" and self.going_backward and index % 2 and len(floats) == 2 and not self.defers:
                # Where the errors of two paths cancel, as through a softmax's maximum, that is the luck of one formula.
                term, truth = values[id(floats[1])], truths[id(floats[1])]
                values[id(floats[1])] = term - 2 * (term - truth).nan_to_num(0.0, 0.0, 0.0)
            # An op may refuse perturbed operands, such as a probability above 1.
            found = self.repeat(values)[0] or self.repeat(given)[0] or exact
            if op.name == "_log_softmax":
                found = [found[0] + sample.of_normalizer(values[id(floats[0])], self.bound["dim"], results[0].dtype)]
            elif op.normalizes:
                # A kernel keeps its logsumexp in float32 at the least.
                kept = torch.promote_types(results[0].dtype, torch.float32)
                found = [found[0] * sample.of_normalizer(values[id(floats[0])], self.bound["dim"], kept).exp()]
            elif op.name == "_softmax_backward_data":
                (grad, weights), kept = (given[id(t)] for t in floats), narrowest(results, kept_in or torch.float64)
                found = [found[0] - weights * sample.of_row_mean(grad, weights, self.bound["dim"], kept)]
            elif op.name in ops.CENTRING and len(found) == 3 and found[1].numel():
                found[0] = found[0] + self._error_of_centre(sample, found, given)
            found = [
                self._rounded(value, real, sample, terms) if rounded else value
                for real, value, rounded in zip(results, found, rounds, strict=True)
            ]
            if op.gated and op.name.endswith("backward") and results[0].element_size() > 2:
                # These multiply the input by 1 - gate, which keeps the gate's rounding error as the gate nears 1.
                with sample.without_declared_noise():
                    error = sample.of_saturation(found[0], results[0].dtype)
                found[0] = found[0] * (1 + error * given[id(floats[1])].clamp(0, _OPEN_GATE))
            if scale is not None:
                found[0] = sample.at_scale_of(scale, found[0], results[0].dtype)
            for statistic in self.written:
                if is_inexact(statistic) and not any(statistic is result for result in results):
                    twin = given[id(statistic)]
                    twin.copy_(sample.round(twin, statistic.dtype, sample.unit(statistic.dtype)))
            yield [_within_one(value, mirrored=bool(index % 2)) for value in found] if op.bounded else found

    def _error_of_centre(self, sample: RoundingSample, found: Twins, given: Operands) -> torch.Tensor | float:
        """A norm's mean is a long sum. All its elements share that sum's error, so no later average removes it."""
        (output, mean, inverse_std), weight = found, self.bound.get("weight")
        if (terms := output.numel() // mean.numel()) < margins.LONG_MEAN:
            return 0.0
        kept = torch.promote_types(self.results[0].dtype, torch.float32)
        error = (sample.round(mean, kept, sample.unit(kept, terms)) - mean) * inverse_std
        gain = output.new_ones(()) if weight is None else given[id(weight)]
        if self.op.name == "native_layer_norm":
            return error * gain
        if self.op.name == "native_group_norm":
            error = error.repeat_interleave(output.shape[1] // error.shape[1], 1)
        return (error * gain).view(-1, output.shape[1], *[1] * (output.ndim - 2))

    def _scale_of_terms(self, values: Operands, any_scale: bool) -> torch.Tensor | None:
        """How large the terms of a formula for this op are, wherever its result is small only by their difference.

        That shows in what it gives for an operand of the other sign, or for an input that does not saturate it.
        What is far above the product of the operands is no term, but a pole that the other operand has met.
        """
        floats = [id(operand) for operand in self.operands if is_inexact(operand)]
        if not (self.op.compound and floats and all(values[key].is_floating_point() for key in floats)):
            return None
        if not self.results[0].is_floating_point():
            return None
        if self.op.saturates:
            return values[floats[0]].abs().clamp(float(any_scale), 1).nan_to_num(0.0)
        changes = [*({key: -values[key]} for key in floats), {floats[-1]: values[floats[-1]].clamp(-1, 1)}]
        others = (
            self.repeat(values | {id(t): values[id(t)].clone() for t in self.written} | one)[0] for one in changes
        )
        sizes = [found[0].abs().nan_to_num(0.0, 0.0, 0.0) for found in others if found]
        most = margins.POLE * math.prod(max(size_of(values[key].nan_to_num(0.0, 0.0, 0.0)).peak, 1) for key in floats)
        terms = [size.where(size <= most, 0.0) for size in sizes]
        return functools.reduce(torch.maximum, terms) if terms else None

    def _rounded(self, value: Any, result: torch.Tensor, sample: RoundingSample, terms: float) -> Any:
        is_update = any(result is weight for weight in self.updates)
        unit = rounding_unit(result.dtype) if is_update else sample.unit(result.dtype, terms)
        return (
            value.map(sample.rounding(result.dtype, unit)) if self.defers else sample.round(value, result.dtype, unit)
        )

    def _terms_to_perturb(self, floats: list[torch.Tensor]) -> list[torch.Tensor]:
        """Either factor of a product can carry the error of its terms, so a large weight matrix is left alone."""
        read = [t for t in floats if not any(t is target for target in self.written)]
        largest = max(read, key=torch.Tensor.numel, default=None)
        if self.op.product and len(read) > 1 and largest is not None and largest.numel() > _LARGE:
            return [t for t in read if t is not largest] or read
        return read

    def _reach_jumps(self, truths: Operands, values: Operands, sign: int) -> None:
        """Enlarge a sample's error in the operands that decide on which side of a jump an element falls."""
        for operand in self.operands[1:] if self.op.name.endswith("backward") else self.operands:
            if operand.is_floating_point():
                truth, value = truths[id(operand)], values[id(operand)]
                far = torch.lerp(truth, value, sign * margins.REACH_AT_JUMPS).where(value != truth, value)
                # A ReLU's gradient reads its output, so the sign must change here, and nothing else should.
                values[id(operand)] = value.abs() * far.sign() if self.op.name == "relu" else far

    def rounds(self, real: torch.Tensor, truth: torch.Tensor) -> bool:
        """Whether this result of the call carries a rounding error of its own."""
        if not is_inexact(real):
            return False
        if self.op.exact:
            accumulates = bool(self.bound.get("accumulate"))
            narrows = any(
                is_inexact(t) and torch.finfo(t.dtype).eps < torch.finfo(real.dtype).eps for t in self.operands
            )
            if not (accumulates or narrows):
                return False
        # Arithmetic on positions, masks and powers of two comes out exact. A few elements may do so by chance.
        exact = self.op.elementwise and not self.defers and real.dtype != truth.dtype and _is_equal(real, truth)
        return not (exact and (real.numel() >= 16 or (not real.is_complex() and torch.equal(truth, truth.round()))))


def _is_equal(real: torch.Tensor, truth: torch.Tensor) -> bool:
    """Nearly always the last row shows that they differ, which spares a float64 copy of the whole."""
    last = (-1,) * (real.ndim - 1) if real.numel() > _LARGE else ()
    return all(torch.equal(real[part].to(truth.dtype), truth[part]) for part in {last: None, (): None})


def _within_one(values: torch.Tensor, mirrored: bool) -> torch.Tensor:
    """Errors that lead past 1 in size end there, as when a kernel saturates, or are `mirrored` and keep their size."""
    if values.is_complex():
        return values
    inside = values.clamp(-1, 1)
    return inside + (inside - values) if mirrored else inside
