"""Runs the reference to find out what is expected of a candidate on one example."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from parity.common import dtypes, margins
from parity.common.errors import RunError, TooLarge, as_run_error
from parity.common.keys import BOUNDARIES, GRADIENTS, RESULTS, Key
from parity.reference.blame import constant_inputs, require_not_our_fault
from parity.reference.branches import Counts
from parity.reference.choices import Choices
from parity.reference.expectations import Expectations, Twinned
from parity.reference.expected import Expected, ExpectedExactly
from parity.reference.outside import other_results, way_out_of_torch
from parity.reference.padding import padding_masks, token_mask, token_positions, with_other_padding
from parity.reference.rounding import RoundingSample
from parity.reference.run import Choose, Reduce, ReferenceRun
from parity.reference.shadow import Shadow, Unfollowable
from parity.reference.slopes import Leaning
from parity.reference.thresholds import Thresholds
from parity.reference.twin_calls import is_out_of_memory
from parity.reference.twins import is_inexact
from parity.suite.budgets import Noise
from parity.trace.job import Job
from parity.trace.model import Model, is_large
from parity.trace.observation import Observation
from parity.trace.pins import Pins
from parity.trace.trace import Trace

# Each sample holds the model's activations and gradients in float64, so a large model gets one sample per run.
_SAMPLED_ELEMENTS = 2**24
# Up to this many elements in all, samples are cheap enough to be taken for the detection floor alone.
_MEASURED_ELEMENTS = 2**20


@dataclass
class _Sampled:
    """What one run showed of a tensor: each sample's error or integers, and how far the real result moved.

    `moved` is None if the result did not even keep its shape.
    """

    samples: list[Any]
    moved: Any


def run_reference(reference: Model, job: Job, noise: Noise, pins: Pins) -> Oracle:
    return Oracle(reference, job, noise, pins).run().for_candidate(reference, job, noise).with_declared_noise()


class Oracle:
    """Runs the reference once for the truth and its own error, and again for rounding samples when those are needed."""

    def __init__(self, reference: Model, job: Job, noise: Noise, pins: Pins) -> None:
        self._reference, self._noise, self._pins = reference, noise, pins
        self.job = dataclasses.replace(job, checks=tuple(check for check in job.checks if check != "round_trip"))
        self._choices, self._thresholds = Choices(pins.choices or ()), Thresholds(pins.choices)
        self.samples = 0
        self.notes: list[str] = []
        self.unrepeatable: str | None = None
        """A tensor that differed between two runs of the reference by more than rounding."""
        self.random: set[str] = set()
        """The ops with which the reference draws random numbers."""
        self.devices: list[str] = []
        """Where the reference's weights and outputs were."""
        self.branches: Counts = {}
        self._masks = padding_masks(job.inputs, job.padding)
        self._narrow: set[str] = set()
        self._coarsest = torch.float64
        self._shadowed = self._reduces_early = True
        self._runs: dict[Hashable, tuple[dict[Key, _Sampled], set[str], bool]] = {}
        self._met_jumps = self.has_products = self._has_sampled_all = self._may_leave_torch = False
        self._doubtful: frozenset[Key] | None = None
        """The only tensors that the latest samples were taken for."""

    def run(self) -> Oracle:
        """Make the first run, which gives `expected`."""
        self._other_padding = self._run_with_other_padding()
        # Judging a near-tie takes the noise of the scores, and so some rounding samples.
        self.expected = self._record(self._first_run(samples=0 if self._pins.choices is None else 8))
        elements = sum(e.real.numel() for e in self.expected.trace.values() if isinstance(e, Expected))
        weights = sum(weight.numel() for weight in self._reference.parameters.values())
        self.is_small = elements <= _MEASURED_ELEMENTS and weights <= _SAMPLED_ELEMENTS
        most = 8 if weights <= _SAMPLED_ELEMENTS else 2
        self._samples_per_run = max(1, min(most, _SAMPLED_ELEMENTS // max(elements, 1)))
        if self._shadowed and self._coarsest.itemsize > 2 and not self.is_small:
            for expected in self.expected.trace.values():
                if isinstance(expected, Expected) and expected.dtype.itemsize > 2:
                    expected.presume_samples()
        return self

    def for_candidate(self, reference: Model, job: Job, noise: Noise) -> Oracle:
        """A copy with budgets of its own, so that one candidate cannot widen another's. Only the runs are shared."""
        other = copy.copy(self)
        other._reference, other._noise, other.random = reference, noise, set(self.random)
        other.job = dataclasses.replace(
            job, checks=self.job.checks, output_grads=self.job.output_grads, constants=self.job.constants
        )
        other.expected = self.expected.with_own_budgets(parameters=reference.parameters, weights=reference.weights())
        if noise:
            for expected in other.expected.trace.values():
                if isinstance(expected, Expected):
                    expected.declare(noise)
        return other

    def with_declared_noise(self) -> Oracle:
        """Take the first samples of any declared noise. A run that is never judged can do without them."""
        if self._noise and not self.samples:
            self.sample_rounding()
        return self

    def plain_run(self, job: Job, records_all: bool = False, **pins: Any) -> ReferenceRun:
        """A finished run without twins, under these other `pins`. Its trace holds the real values."""
        changed = dataclasses.replace(self._pins, **pins)
        run = ReferenceRun(self._reference, job, None, Noise(), changed, records_all=records_all)
        trace = run.observe(self._tokens).trace
        run.observation.trace = Trace({key: value.real for key, value in trace.items() if isinstance(value, Twinned)})
        return run

    def boundaries(self, **pins: Any) -> Observation:
        """The real values at all the boundaries of modules, and who made each call."""
        observation = self.plain_run(dataclasses.replace(self.job, hooked=True), records_all=True, **pins).observation
        return dataclasses.replace(observation, trace=observation.trace.having(*BOUNDARIES))

    def try_out(self, values: Trace, choose: Choose, backward: bool) -> None:
        """Run once more with other `values` pinned. `choose` sees each such boundary, and each result among them."""
        job = self.job
        if not (backward or job.is_training):
            job = dataclasses.replace(job, checks=("forward",), output_grads={})
        self._choices.rewind()
        self._thresholds.rewind()
        shadow = Shadow([], self._choices, self._thresholds, may_narrow=bool(self._narrow)) if self._shadowed else None
        pins = dataclasses.replace(self._pins, values=Trace(self._pins.values | values))
        with _kernels_without(self._narrow):
            run = ReferenceRun(self._reference, job, shadow, Noise(), pins, choose=choose)
            trace = run.observe(self._tokens, lambda *_: None).trace
        for key, own in trace.items():
            if isinstance(own, Twinned) and key in values and values[key].shape == own.twins[0].shape:
                choose(key, own)

    def _record(self, run: Observation) -> Expectations:
        return Expectations(
            trace=Trace({key: self._expect(key, value) for key, value in run.trace.items()}),
            overwritten=run.overwritten,
            aliases=run.aliases,
            visible=[*self.job.inputs.tensors(), *self._reference.persistent_state()],
            ties=run.ties,
            steps={step.number: step for step in run.steps},
            choices=self._choices,
            padding_masks=self._masks,
        )

    def _run_with_other_padding(self) -> dict[Key, Any]:
        if not self._masks or self.job.is_training:
            return {}
        inputs = with_other_padding(self.job.inputs, self._masks)
        job = dataclasses.replace(
            self.job, inputs=inputs, checks=("forward",), output_grads={}, earlier=None, hooked=False
        )
        with contextlib.suppress(RunError):
            return self._observe(job, None, Noise()).trace
        return {}

    def _tokens(self, key: Key, value: Twinned) -> torch.Tensor | None:
        if key.is_boundary:
            return token_mask(value.real.shape, self._masks)
        other = self._other_padding.get(key)
        return token_positions(value.real, other.real, self._masks) if isinstance(other, Twinned) else None

    def _expect(self, key: Key, value: Any) -> Any:
        if not isinstance(value, Twinned):
            return value
        if isinstance(value.real, float):
            real = torch.tensor(value.real, dtype=torch.float64)
            expected = Expected(real, value.twins[0], None, self.job.dtype or torch.float32, number=True)
            expected.constant = True
            return expected
        valid = self._tokens(key, value)
        if not is_inexact(value.real):
            return ExpectedExactly(value.real, valid)
        declared = None if key.is_gradient else self._noise.output_dtype
        if key.is_boundary and key in self._pins.values:
            # Either side may keep a value inside the model in the wider dtype.
            declared = self._pins.values[key].dtype
        coarsest = max(filter(None, (value.real.dtype, declared)), key=dtypes.rounding_unit)
        # Looking at each row of a large weight's gradient would take as long as all the rest of the verdict.
        by_slices = not (key.role == "grad" and is_large(value.real))
        # Ranks may add up a gradient inside the model in parts, whose rounding shows wherever the parts cancel.
        by_slices &= key.role != "boundary_grad"
        expected = Expected(
            *(value.real, value.twins[0], valid, coarsest),
            by_slices=by_slices and value.weight is None,
            finite_only=self.job.may_be_undefined,
            weight=value.weight,
            leaning=self._leaning(key, value, coarsest),
        )
        expected.slack = value.slack
        if self.job.unbounded and key.is_gradient:
            expected.allow_saturation(throughout=self.job.has_hard_values)
        expected.spans_one_module = self.job.hooked
        expected.constant = value.constant
        return expected

    def _leaning(self, key: Key, value: Twinned, dtype: torch.dtype) -> Leaning | None:
        """An optimizer's state may lean by design, since a running sum in a narrow dtype stalls."""
        if value.constants is None or key.role not in (*RESULTS, *GRADIENTS, *BOUNDARIES):
            return None
        return Leaning(dtype.to_real(), value.coarsest, value.constants)

    @property
    def settled(self) -> bool:
        """Whether there are enough rounding samples to call a large excess a failure."""
        return not self._shadowed or self.samples >= (16 if self._met_jumps or self.is_small else 2)

    @property
    def exhausted(self) -> bool:
        return not self._shadowed or self.samples >= margins.MOST_SAMPLES

    def measure_jumps(self) -> None:
        """Crossing a jump can widen a budget a hundredfold, so then the detection floor is not left to an estimate."""
        if self._met_jumps and not self._has_sampled_all:
            self._doubtful = None
            self.sample_rounding()

    def allow_for_foreign_code(self, tensors: Sequence[Expected]) -> None:
        """Twins cannot follow values out of torch, so what the reference errs there is estimated from plain runs."""
        if not (self._may_leave_torch or any(tensor.constant for tensor in tensors)) or self.job.is_training:
            return
        if (way := way_out_of_torch(self._reference, self.job)) is None:
            return
        self.notes = [*self.notes, f"The reference leaves torch through {way}, so its own error is only estimated."]
        for other in other_results(self.job, self._keys_of(tensors), lambda job: self.plain_run(job).observation.trace):
            for key, value in other.items():
                if (expected := self.expected.trace[key]).real.shape == value.shape:
                    expected.add_sample(expected.error_of(value))

    def doubt(self, tensors: Sequence[object]) -> None:
        """In a large example, only these `tensors` are to get the next samples. The count starts anew for new ones."""
        if not self.is_small:
            keys = self._keys_of(tensors)
            if self._doubtful is not None and not keys <= self._doubtful:
                self.samples = 0
            self._doubtful = keys

    def _keys_of(self, tensors: Iterable[object]) -> frozenset[Key]:
        ids = {id(tensor) for tensor in tensors if isinstance(tensor, Expected | ExpectedExactly)}
        return frozenset(key for key, expected in self.expected.trace.items() if id(expected) in ids)

    def measure_floor(self) -> None:
        """Take the samples that a wrong candidate would have led to, so that the floor need not be estimated."""
        while not self.exhausted and (self._met_jumps or not self.samples):
            self.sample_rounding()

    def sample_rounding(self, only: Sequence[Expected] = ()) -> None:
        """Add some rounding samples to the budget of every tensor.

        With `only`, just those tensors get them, and they are coarse: every op rounds to the tensors' dtype.
        """
        if not self._shadowed:
            return
        noise = self._noise | Noise(arithmetic=only[0].dtype) if only else self._noise
        keys = self._keys_of(only) or self._doubtful or self._keys_of(self.expected.trace.values())
        self._has_sampled_all |= not (only or self._doubtful)
        if (run := (self.samples, noise, keys, bool(only))) not in self._runs:
            self._runs[run] = self._sample(noise, keys, bool(only)), set(self.random), self._met_jumps
        found, random, met_jumps = self._runs[run]
        self.random |= random
        self._met_jumps |= met_jumps
        # Under declared autocast the real run is a sample too, which shows what torch's own kernels err there.
        shows_autocast = self._noise.autocast and not self.random
        for key, sampled in found.items():
            expected = self.expected.trace[key]
            for sample in sampled.samples:
                expected.add_sample(sample, coarse=bool(only))
            if sampled.moved is None or (not self._noise.autocast and expected.exceeds(sampled.moved)):
                self.unrepeatable = self.unrepeatable or str(key)
            elif (
                shows_autocast
                and isinstance(expected, Expected)
                and sampled.moved.rms < margins.NEAR * expected.size.rms
            ):
                expected.add_sample(sampled.moved)
        self.samples += 0 if only else self._samples_per_run

    def _sample(self, noise: Noise, keys: frozenset[Key], coarse: bool) -> dict[Key, _Sampled]:
        def reduce(key: Key, value: Any) -> _Sampled | None:
            if key not in keys or not isinstance(value, Twinned):
                return value if isinstance(value, _Sampled) else None
            expected, (truth, *samples) = self.expected.trace[key], value.twins
            if truth.shape != expected.real.shape:
                return _Sampled([], None)
            again = torch.as_tensor(value.real, dtype=expected.real.dtype)
            if isinstance(expected, ExpectedExactly):
                return _Sampled(samples, again)
            return _Sampled([expected.error_of_sample(sample, truth) for sample in samples], expected.error_of(again))

        backward = any(key.role not in ("output", "boundary") for key in keys)
        found = self._run(self._samples_per_run, noise, reduce, coarse, backward).trace
        return {key: sampled for key, value in found.items() if (sampled := reduce(key, value))}

    def _first_run(self, samples: int) -> Observation:
        try:
            noise = dataclasses.replace(self._noise, autocast=None) if samples else Noise()
            observation = self._run(samples, noise, self._expect)
            if samples and self._noise.autocast:
                # The near-ties are those of the run under autocast, whose outputs may have other dtypes.
                self._choices, self._thresholds = Choices(self._choices.proposals), Thresholds(self._choices.proposals)
                self._run(samples, self._noise, lambda *_: None)
                observation = self._run(0, Noise(), self._expect)
            return observation
        except TooLarge:
            raise
        except RunError as error:
            failure = error
        # Inside the handler, the tracebacks of further runs would come chained to that of the first.
        if not isinstance(failure, Unfollowable):
            if constants := constant_inputs(self._reference, self.job, failure):
                self.job = dataclasses.replace(self.job, constants=constants)
                return self._first_run(samples)
            require_not_our_fault(self._reference, self.job, failure)
        return self._run_unshadowed(failure.reason)

    def _run(
        self, count: int, noise: Noise, reduce: Reduce, coarse: bool = False, backward: bool = True
    ) -> Observation:
        any_scale = coarse or bool(self.job.unbounded)
        samples = [
            RoundingSample(self.job.seed * margins.MOST_SAMPLES + self.samples + n, noise, any_scale)
            for n in range(count)
        ]
        shadow = Shadow(samples, self._choices, self._thresholds, may_narrow=bool(self._narrow))
        self._choices.rewind()
        self._thresholds.rewind()
        early = self._reduces_early
        with _kernels_without(self._narrow):
            observation = self._observe(self.job, shadow, noise, reduce if early else None, backward)
        if (shadow.narrow and not self._narrow) or early != self._reduces_early:
            self._narrow = self._narrow or set(shadow.narrow)
            del observation, shadow
            return self._run(count, noise, reduce, coarse, backward)
        if not self.samples:
            self.notes = [
                f"The reference's {op} has no float64 kernel, so its truth was computed in {dtype}."
                for op, dtype in shadow.narrow.items()
            ]
        self.random |= shadow.random
        self._met_jumps |= shadow.met_jumps
        self.has_products |= shadow.met_products
        self._coarsest = shadow.coarsest
        self._may_leave_torch |= shadow.met_foreign_values
        return observation

    def _observe(
        self, job: Job, shadow: Shadow | None, noise: Noise, reduce: Reduce | None = None, backward: bool = True
    ) -> Observation:
        run = ReferenceRun(self._reference, job, shadow, noise, self._pins, watches_ops=self._shadowed)
        try:
            observation = run.observe(self._tokens, reduce, backward)
        except BaseException as error:
            raise as_run_error(error, "The reference", of_reference=True) from None
        self.devices, self.branches = observation.devices, self.branches or run.branches.counts
        self._reduces_early &= not run.reduced_too_early
        self.job = dataclasses.replace(self.job, output_grads=self.job.output_grads or run.job.output_grads)
        return observation

    def _run_unshadowed(self, reason: str) -> Observation:
        """For a reference whose ops torch does not show. If it cannot run at all, this raises its own error."""
        self._shadowed, widest = False, "its own dtype"
        observation = self._observe(self.job, None, Noise())
        for dtype in (torch.float64, torch.float32):
            job = dataclasses.replace(self.job.in_dtype(dtype), cast_buffers=True)
            try:
                wide = self._observe(job, None, Noise()).trace
            except RunError as error:
                if is_out_of_memory(error):
                    raise
                continue
            for key, value in observation.trace.items():
                if isinstance(value, Twinned) and isinstance(wide.get(key), Twinned):
                    value.twins = wide[key].twins
            widest = dtypes.name_of(dtype)
            break
        self.notes = [
            f"The reference cannot be followed op by op, so its truth is a plain run in {widest} and no rounding is "
            f"simulated. ({reason})"
        ]
        return observation


@contextlib.contextmanager
def _kernels_without(narrow: set[str]) -> Iterator[None]:
    """Steer torch away from the fused kernels that have no float64 form, where it has plainer ones."""
    with contextlib.ExitStack() as stack:
        if any("attention" in op for op in narrow):
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for name in ("mkldnn", "cudnn"):
            library = getattr(torch.backends, name)
            if any(name in op for op in narrow):
                stack.enter_context(library.flags(enabled=False, allow_tf32=None))
        yield
