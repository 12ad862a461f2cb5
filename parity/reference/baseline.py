"""Everything that is expected of a candidate on one example."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from parity import dtypes
from parity.comparisons.expected import Expected, ExpectedExactly
from parity.errors import RunError, as_run_error
from parity.observations.execution import Execution
from parity.observations.job import Job
from parity.observations.observation import Observation
from parity.observations.subject import Subject
from parity.paths import grad_of, is_grad
from parity.reference.choices import Choices
from parity.reference.cuts import Cuts
from parity.reference.jitter import Jitter
from parity.reference.padding import padding_masks, token_positions, with_other_padding
from parity.reference.shadow import Shadow, is_inexact
from parity.reference.wire import wired
from parity.suite.budgets import Noise
from parity.values.inputs import incoming_gradient, rounded

MOST_DRAWS = 32
# Each lane holds the model's activations and gradients in float64, so a large model gets its draws one at a time.
_LANE_ELEMENTS = 2**24


@dataclass
class _Seen:
    """A value of the real run with its lanes."""

    real: Any
    lanes: list[torch.Tensor]


class _Run(Execution):
    side = "reference"

    def __init__(self, subject: Subject, job: Job, shadow: Shadow | None, noise: Noise) -> None:
        super().__init__(subject, job)
        self._shadow, self._noise = shadow, noise

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        noise, call = self._noise, super()._call
        if self._shadow is None or not self._shadow.jitters:
            return call(args, kwargs)
        if noise.weights:
            for weight in {id(p): p for p in self.subject.parameters.values() if p.ndim > 1}.values():
                self._shadow.disturb(weight, Jitter.quantize)
        device = next(
            iter([*self.subject.parameters.values(), *self.job.inputs.tensors().values(), torch.empty(0)])
        ).device
        with torch.autocast(device.type, noise.autocast) if noise.autocast else contextlib.nullcontext():
            return wired(call, args, kwargs, self.subject, self._shadow, noise) if noise.wire else call(args, kwargs)

    def _snapshot(self, value: Any, copy: bool = True) -> Any:
        shadow = self._shadow
        if isinstance(value, float):
            numbers = shadow.numbers.get(value, [value]) if shadow else [value]
            return _Seen(value, [torch.tensor(number, dtype=torch.float64) for number in numbers])
        if not isinstance(value, torch.Tensor):
            return value
        with Shadow.paused():
            real = super()._snapshot(value, copy)
            lanes = (
                shadow.read(value) if shadow else [real.to(torch.complex128 if real.is_complex() else torch.float64)]
            )
            return _Seen(real, [lane.to_dense().to("cpu", copy=copy) for lane in lanes])

    def observe(self, tokens: Callable[[str, Any], torch.Tensor | None]) -> Observation:
        """Both passes. The incoming gradients are drawn between them, once the outputs' shapes are known."""
        with self, torch.compiler.set_stance("force_eager"), self._shadow or contextlib.nullcontext():
            self.forward()
            if "backward" in self.job.checks and not self.job.output_grads:
                with Shadow.paused():
                    grads = {
                        path: incoming_gradient(
                            output, path, self.job.seed, tokens(path, self.observation.outputs[path])
                        )
                        for path, output in self._outputs.items()
                        if getattr(output, "requires_grad", False) and not self.job.case.ignores(grad_of(path))
                    }
                self.job = dataclasses.replace(self.job, output_grads=grads)
            if self._shadow is not None:
                self._shadow.going_backward = True
            return self.backward()


def _by_path(observation: Observation) -> dict[str, Any]:
    grads = {grad_of(name): grad for name, grad in (observation.input_grads | observation.weight_grads).items()}
    return observation.outputs | grads | observation.trace


class Baseline:
    """Runs the reference once for its truth and its own error, and again for simulated rounding only on demand."""

    def __init__(
        self, reference: Subject, job: Job, noise: Noise, proposals: Sequence[torch.Tensor] | None = None
    ) -> None:
        """`proposals` are the candidate's discrete choices, which the reference is to follow at near-ties."""
        self.reference, self.noise = reference, noise
        self.job = dataclasses.replace(job, checks=tuple(check for check in job.checks if check != "round_trip"))
        self.choices, self._cuts = Choices(proposals or ()), Cuts(proposals)
        self.draws = 0
        self.notes: list[str] = []
        self.unrepeatable: str | None = None
        """A tensor that differed between two runs of the reference by more than rounding."""
        self.masks = padding_masks(job.inputs, job.padding)
        self._narrow: set[str] = set()
        self._shadowed = True
        self.random: set[str] = set()
        self._met_steps = False
        self._other_padding = self._run_with_other_padding()
        # Judging a near-tie takes the noise of the scores, and so some jittered lanes.
        self.observation = self._first_run(lanes=0 if proposals is None else 8)
        self.expected = {path: self._expect(path, seen) for path, seen in _by_path(self.observation).items()}
        elements = sum(e.real.numel() for e in self.expected.values() if isinstance(e, Expected))
        self._lanes = max(1, min(8, _LANE_ELEMENTS // max(elements, 1)))
        for table in (self.observation.outputs, self.observation.input_grads, self.observation.weight_grads):
            table.update(dict.fromkeys(table))
        self.observation.trace.update(dict.fromkeys(self.observation.trace))
        if noise:
            self.draw()

    def _run_with_other_padding(self) -> dict[str, Any]:
        if not self.masks:
            return {}
        inputs = with_other_padding(self.job.inputs, self.masks)
        job = dataclasses.replace(self.job, inputs=inputs, checks=("forward",), output_grads={})
        with contextlib.suppress(RunError):
            return _by_path(self._observe(job, None, Noise()))
        return {}

    def _tokens(self, path: str, seen: _Seen) -> torch.Tensor | None:
        other = self._other_padding.get(path)
        return token_positions(seen.real, other.real, self.masks) if isinstance(other, _Seen) else None

    def _expect(self, path: str, seen: Any) -> Any:
        if not isinstance(seen, _Seen):
            return seen
        if isinstance(seen.real, float):
            real = torch.tensor(seen.real, dtype=torch.float64)
            return Expected(real, seen.lanes[0], None, self.job.dtype or torch.float32, number=True)
        valid = self._tokens(path, seen)
        if not is_inexact(seen.real):
            return ExpectedExactly(seen.real, valid)
        declared = None if is_grad(path) else self.noise.output_dtype
        coarsest = max(filter(None, (seen.real.dtype, declared)), key=dtypes.rounding_unit)
        return Expected(seen.real, seen.lanes[0], valid, coarsest)

    @property
    def settled(self) -> bool:
        """Whether there are enough draws to call a large excess a failure."""
        return not self._shadowed or self.draws >= (16 if self._met_steps else max(self._lanes, 4))

    @property
    def exhausted(self) -> bool:
        return not self._shadowed or self.draws >= MOST_DRAWS

    def draw(self, only: Sequence[Expected] = ()) -> None:
        """Add some runs with simulated rounding to the budget of every tensor.

        With `only`, just those tensors get them, and every op rounds to their dtype, also those kept in a wider one.
        """
        if not self._shadowed:
            return
        noise = self.noise | Noise(arithmetic=only[0].dtype) if only else self.noise
        for path, seen in _by_path(self._run(self._lanes, noise)).items():
            expected = self.expected.get(path)
            if only and not any(expected is chosen for chosen in only):
                continue
            if not (isinstance(seen, _Seen) and isinstance(expected, Expected | ExpectedExactly)):
                continue
            if seen.lanes[0].shape != expected.real.shape:
                self.unrepeatable = self.unrepeatable or path
                continue
            for lane in seen.lanes[1:]:
                expected.add_draw(lane, seen.lanes[0])
            if not self.noise.autocast and self._moved(expected, torch.as_tensor(seen.real, dtype=expected.real.dtype)):
                self.unrepeatable = self.unrepeatable or path
        self.draws += 0 if only else self._lanes

    @staticmethod
    def _moved(expected: Expected | ExpectedExactly, again: torch.Tensor) -> bool:
        if isinstance(expected, ExpectedExactly):
            return bool(expected.wrong(again).any())
        return expected.error_of(again) / expected.allowed() > 1

    def _first_run(self, lanes: int) -> Observation:
        try:
            observation = self._run(lanes, dataclasses.replace(self.noise, autocast=None) if lanes else Noise())
            if lanes and self.noise.autocast:
                # The near-ties are those of the run under autocast, whose outputs may have other dtypes.
                self.choices, self._cuts = Choices(self.choices.proposals), Cuts(self.choices.proposals)
                self._run(lanes, self.noise)
                observation = self._run(0, Noise())
            return observation
        except RunError as error:
            return self._run_unshadowed(error.reason)

    def _run(self, lanes: int, noise: Noise) -> Observation:
        jitters = [Jitter(self.job.seed * MOST_DRAWS + self.draws + lane, noise) for lane in range(lanes)]
        shadow = Shadow(jitters, self.choices, self._cuts, persist=bool(self._narrow))
        self.choices.rewind()
        self._cuts.rewind()
        with _kernels_without(self._narrow):
            observation = self._observe(self.job, shadow, noise)
        if shadow.narrow and not self._narrow:
            self._narrow = set(shadow.narrow)
            return self._run(lanes, noise)
        if not self.draws:
            self.notes = [
                f"The reference's {op} has no float64 kernel, so its truth was computed in {dtype}."
                for op, dtype in shadow.narrow.items()
            ]
        self.random |= shadow.random
        self._met_steps |= shadow.met_steps
        return observation

    def _observe(self, job: Job, shadow: Shadow | None, noise: Noise) -> Observation:
        run = _Run(self.reference, job, shadow, noise)
        try:
            observation = run.observe(self._tokens)
        except BaseException as error:
            blamed = as_run_error(error, "The reference")
            if isinstance(blamed, RunError) and "not differentiable with respect to" in blamed.reason:
                blamed.reason += (
                    " Every floating input gets a gradient unless it is listed, as in ignore=['grad(input[1])']."
                )
            raise blamed from None
        self.job = dataclasses.replace(self.job, output_grads=self.job.output_grads or run.job.output_grads)
        return observation

    def _run_unshadowed(self, reason: str) -> Observation:
        """For a reference that cannot be followed op by op. If it cannot run at all, this raises its own error."""
        observation = self._observe(self.job, None, Noise())
        self._shadowed, widest = False, "its own dtype"
        for dtype in (torch.float64, torch.float32):
            inputs = self.job.inputs.map(lambda _, tensor, dtype=dtype: rounded(tensor, dtype))  # type: ignore[misc]
            with contextlib.suppress(RunError):
                wide = _by_path(
                    self._observe(
                        dataclasses.replace(self.job, dtype=dtype, inputs=inputs, cast_buffers=True), None, Noise()
                    )
                )
                for path, seen in _by_path(observation).items():
                    if isinstance(seen, _Seen) and isinstance(wide.get(path), _Seen):
                        seen.lanes = wide[path].lanes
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
                stack.callback(setattr, library, "enabled", library.enabled)
                library.enabled = False
        yield
