"""Everything that is expected of a candidate on one example."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from parity import dtypes
from parity.comparisons.expected import Expected, ExpectedExactly
from parity.errors import RunError, TooLarge, as_run_error
from parity.observations.job import Job
from parity.observations.observation import Observation
from parity.observations.subject import Subject
from parity.paths import grad_of, is_grad
from parity.reference.choices import Choices
from parity.reference.cuts import Cuts
from parity.reference.jitter import Jitter
from parity.reference.padding import padding_masks, token_positions, with_other_padding
from parity.reference.run import Reduce, ReferenceRun, Seen
from parity.reference.shadow import Shadow, is_inexact
from parity.suite.budgets import Noise
from parity.values.inputs import rounded

MOST_DRAWS = 32
# Each lane holds the model's activations and gradients in float64, so a large model gets its draws one at a time.
_LANE_ELEMENTS = 2**24


@dataclass
class _Drawn:
    """What one simulated run showed of a tensor: each lane's error or integers, and how far the real run moved.

    `moved` is None if it did not even keep its shape.
    """

    lanes: list[Any]
    moved: Any


def _without_round_trip(job: Job) -> Job:
    return dataclasses.replace(job, checks=tuple(check for check in job.checks if check != "round_trip"))


def _by_path(observation: Observation) -> dict[str, Any]:
    grads = {grad_of(name): grad for name, grad in (observation.input_grads | observation.weight_grads).items()}
    return observation.outputs | grads | observation.trace


class Baseline:
    """Runs the reference once for its truth and its own error, and again for simulated rounding only on demand."""

    def __init__(
        self,
        reference: Subject,
        job: Job,
        noise: Noise,
        proposals: Sequence[torch.Tensor] | None = None,
        draw: bool = True,
    ) -> None:
        """`proposals` are the candidate's discrete choices, which the reference is to follow at near-ties.

        `draw` says to simulate declared noise at once.
        """
        self.reference, self.job, self.noise = reference, _without_round_trip(job), noise
        self.choices, self._cuts = Choices(proposals or ()), Cuts(proposals)
        self.draws = 0
        self.notes: list[str] = []
        self.unrepeatable: str | None = None
        """A tensor that differed between two runs of the reference by more than rounding."""
        self.masks = padding_masks(job.inputs, job.padding)
        self._narrow: set[str] = set()
        self._shadowed = self._reduces_early = True
        self._simulated: dict[Hashable, tuple[dict[str, _Drawn], set[str], bool]] = {}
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
        if noise and draw:
            self.draw()

    def for_another(self, reference: Subject, job: Job, noise: Noise) -> Baseline:
        """A copy for another candidate on the same example, made before any draw.

        It has a budget of its own, so what one candidate sets off cannot widen another's. Only the runs are shared.
        """
        other = copy.copy(self)
        other.reference, other.noise, other.random = reference, noise, set(self.random)
        other.job = dataclasses.replace(_without_round_trip(job), output_grads=self.job.output_grads)
        other.expected = {path: copy.copy(expected) for path, expected in self.expected.items()}
        if noise:
            other.draw()
        return other

    def outputs(self) -> dict[str, torch.Tensor]:
        """The tensors that the real run returned."""
        found = {path: self.expected[path] for path in self.observation.outputs}
        return {path: e.real for path, e in found.items() if isinstance(e, Expected | ExpectedExactly)}

    def _run_with_other_padding(self) -> dict[str, Any]:
        if not self.masks:
            return {}
        inputs = with_other_padding(self.job.inputs, self.masks)
        job = dataclasses.replace(self.job, inputs=inputs, checks=("forward",), output_grads={})
        with contextlib.suppress(RunError):
            return _by_path(self._observe(job, None, Noise()))
        return {}

    def _tokens(self, path: str, seen: Seen) -> torch.Tensor | None:
        other = self._other_padding.get(path)
        return token_positions(seen.real, other.real, self.masks) if isinstance(other, Seen) else None

    def _expect(self, path: str, seen: Any) -> Any:
        if not isinstance(seen, Seen):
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
        return not self._shadowed or self.draws >= (16 if self._met_steps else max(2 * self._lanes, 4))

    @property
    def exhausted(self) -> bool:
        return not self._shadowed or self.draws >= MOST_DRAWS

    def measure_steps(self) -> None:
        """Crossing a step can widen a budget a hundredfold, so the detection floor is not left to an estimate then."""
        if self._met_steps and not self.draws:
            self.draw()

    def draw(self, only: Sequence[Expected] = ()) -> None:
        """Add some runs with simulated rounding to the budget of every tensor.

        With `only`, just those tensors get them, and every op rounds to their dtype, also those kept in a wider one.
        """
        if not self._shadowed:
            return
        noise = self.noise | Noise(arithmetic=only[0].dtype) if only else self.noise
        paths = frozenset(
            path
            for path, expected in self.expected.items()
            if isinstance(expected, Expected | ExpectedExactly) and (not only or any(expected is e for e in only))
        )
        if (key := (self.draws, noise, paths)) not in self._simulated:
            self._simulated[key] = self._simulate(noise, paths), set(self.random), self._met_steps
        found, random, met_steps = self._simulated[key]
        self.random |= random
        self._met_steps |= met_steps
        for path, drawn in found.items():
            expected = self.expected[path]
            for lane in drawn.lanes:
                expected.add_draw(lane)
            if drawn.moved is None or (not self.noise.autocast and expected.exceeds(drawn.moved)):
                self.unrepeatable = self.unrepeatable or path
        self.draws += 0 if only else self._lanes

    def _simulate(self, noise: Noise, paths: frozenset[str]) -> dict[str, _Drawn]:
        def reduce(path: str, seen: Any) -> _Drawn | None:
            if path not in paths or not isinstance(seen, Seen):
                return seen if isinstance(seen, _Drawn) else None
            expected, (truth, *lanes) = self.expected[path], seen.lanes
            if truth.shape != expected.real.shape:
                return _Drawn([], None)
            again = torch.as_tensor(seen.real, dtype=expected.real.dtype)
            if isinstance(expected, ExpectedExactly):
                return _Drawn(lanes, again)
            return _Drawn([expected.error_of(lane, truth) for lane in lanes], expected.error_of(again))

        found = _by_path(self._run(self._lanes, noise, reduce))
        return {path: drawn for path, seen in found.items() if (drawn := reduce(path, seen))}

    def _first_run(self, lanes: int) -> Observation:
        try:
            noise = dataclasses.replace(self.noise, autocast=None) if lanes else Noise()
            observation = self._run(lanes, noise, self._expect)
            if lanes and self.noise.autocast:
                # The near-ties are those of the run under autocast, whose outputs may have other dtypes.
                self.choices, self._cuts = Choices(self.choices.proposals), Cuts(self.choices.proposals)
                self._run(lanes, self.noise, lambda *_: None)
                observation = self._run(0, Noise(), self._expect)
            return observation
        except TooLarge:
            raise
        except RunError as error:
            return self._run_unshadowed(error.reason)

    def _run(self, lanes: int, noise: Noise, reduce: Reduce) -> Observation:
        jitters = [Jitter(self.job.seed * MOST_DRAWS + self.draws + lane, noise) for lane in range(lanes)]
        shadow = Shadow(jitters, self.choices, self._cuts, persist=bool(self._narrow))
        self.choices.rewind()
        self._cuts.rewind()
        early = self._reduces_early
        with _kernels_without(self._narrow):
            observation = self._observe(self.job, shadow, noise, reduce if early else None)
        if (shadow.narrow and not self._narrow) or early != self._reduces_early:
            self._narrow = self._narrow or set(shadow.narrow)
            del observation, shadow
            return self._run(lanes, noise, reduce)
        if not self.draws:
            self.notes = [
                f"The reference's {op} has no float64 kernel, so its truth was computed in {dtype}."
                for op, dtype in shadow.narrow.items()
            ]
        self.random |= shadow.random
        self._met_steps |= shadow.met_steps
        return observation

    def _observe(self, job: Job, shadow: Shadow | None, noise: Noise, reduce: Reduce | None = None) -> Observation:
        run = ReferenceRun(self.reference, job, shadow, noise)
        try:
            observation = run.observe(self._tokens, reduce)
        except BaseException as error:
            blamed = as_run_error(error, "The reference")
            if isinstance(blamed, RunError) and "not differentiable with respect to" in blamed.reason:
                blamed.reason += (
                    " Every floating input gets a gradient unless it is listed, as in ignore=['grad(input[1])']."
                )
            raise blamed from None
        self._reduces_early &= not run.reduced_too_early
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
                    if isinstance(seen, Seen) and isinstance(wide.get(path), Seen):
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
