"""One example on one backend, as `Backend.compare` and the diagnosis see it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from parity.checks.example import match_example
from parity.checks.first_run import start_runner
from parity.checks.folding import folded_gradients
from parity.checks.layers import LayerVerdict, judge_layers
from parity.checks.quantized import cost_of_format, with_declared_weights
from parity.checks.runner import Runner
from parity.checks.verdicts import Verdict, judge_example
from parity.common.errors import RunError
from parity.common.keys import RESULTS
from parity.matching.pair import Pair
from parity.matching.routes import Routing
from parity.reference.expected import Expected
from parity.results.coverage import Gap
from parity.results.parts import Comparison
from parity.trace.job import Job
from parity.trace.observation import Observation
from parity.verdict.judge import judge


class Trial:
    """`judge` runs the candidate, and has the backend's `compare` hold it against the reference."""

    def __init__(self, runner: Runner, compare: Callable[[Trial], list[Comparison]]) -> None:
        self._first, self._compare = runner, compare
        self.runner, self.reference = runner, runner.reference
        """Once the trial is judged, the runner has all that the reference took from the candidate."""
        self.notes: list[str] = []
        self.gaps: list[Gap] = []
        self.observations: list[Observation] = []
        self.verdict = Verdict()
        self.layers: LayerVerdict | None = None
        self.quantization: dict[str, Any] = {}
        """What a quantized candidate loses against the original weights."""
        self.may_be_chance = False
        """There is a mismatch, and random numbers other than the reference's may account for it."""

    @property
    def job(self) -> Job:
        return self.runner.job

    @property
    def routings(self) -> list[Routing]:
        return self.verdict.routings

    @property
    def mismatches(self) -> list[Comparison]:
        return [comparison for comparison in self.verdict.comparisons if not comparison.passed]

    def failing_pairs(self) -> list[Pair]:
        failing = {(c.check, c.key, tuple(c.ranks)) for c in self.mismatches}
        return [pair for pair in self.verdict.pairs if (pair.check, pair.key, pair.replica.ranks) in failing]

    def judge(self, observations: list[Observation] | None = None) -> list[Comparison]:
        self.observations = observations or self._first.observe()
        self.verdict.comparisons = self._compare(self)
        if self.mismatches and self._first.assumes_no_state:
            self._first = self._first.with_earlier_calls()
            self.verdict.comparisons = self._compare(self)
        if self._wrong_gradients() and any(step.has_own_optimizer for own in self.observations for step in own.steps):
            self._try_late_gradients()
        is_random = bool(self.runner.oracle.random and self.mismatches)
        self.may_be_chance = is_random and not (self._same_random_numbers() or self._same_draws())
        return self.verdict.comparisons

    def _wrong_gradients(self) -> int:
        return sum(comparison.key.role == "grad" for comparison in self.mismatches)

    def _try_late_gradients(self) -> None:
        """An optimizer may reduce or clip inside its step. The updates show whether it then used those gradients."""
        late = Trial(self._first.with_job(late_gradients=True), self._compare)
        late.observations = late._first.observe()
        late.verdict.comparisons = late._compare(late)
        has_all = all(mismatch.problem == "values" for mismatch in late.mismatches if mismatch.key.role == "grad")
        if has_all and late._wrong_gradients() < self._wrong_gradients():
            vars(self).update(vars(late))

    def run_checks(self) -> list[Comparison]:
        """What `Backend.compare` does by default."""
        seen = with_declared_weights(self.job, self._first.gather(self.observations))
        matches = match_example(self._first, seen)
        self.runner, self.verdict = matches.runner, judge_example(matches)
        if folded := folded_gradients(self.runner, self.verdict):
            runner = self._first.with_job(uncompared=(*self.job.uncompared, *(gap.subject for gap in folded)))
            matches = match_example(runner, seen)
            self.runner, self.verdict = matches.runner, judge_example(matches)
            self.verdict.gaps += folded
        self.quantization = cost_of_format(self._first, seen)
        return self.verdict.comparisons

    def judge_layers(self) -> LayerVerdict:
        """Run both sides again with hooks, and add the comparisons at each module to the verdict."""
        if self.layers is None:
            self.layers = judge_layers(self.runner, self.observations, passed=not self.mismatches)
            if self.layers.losses:
                self.quantization["layers_that_lose_most"] = self.layers.losses
            if not self.mismatches:
                self.verdict.pairs += self.layers.pairs
                self.verdict.comparisons += map(judge, self.layers.pairs)
        return self.layers

    def variant(self, **changes: Any) -> Trial:
        """The same example with some of its job changed. A new `dtype` keeps the values of the inputs."""
        job = replace(self.job, **changes)
        if job.dtype != self.job.dtype:
            job = replace(job.in_dtype(job.dtype), output_grads={})
        return Trial(start_runner(self.runner.backend, job), self._compare)

    def _same_draws(self) -> bool:
        """Whether both sides are seen to make the same calls of a generator that is in the same state."""
        try:
            ours = self.runner.oracle.plain_run(replace(self.job, probe=True)).observation.draws
            return bool(ours) and all(own.draws == ours for own in self.runner.observe(probe=True))
        except RunError:
            return False

    def _same_random_numbers(self) -> bool:
        """Whether the outputs agree, though they would not under other random numbers."""
        job, expected, comparisons = self.job, self.runner.expected, self.verdict.comparisons
        # The reference updates from the candidate's own gradients, so chance plays no part in what follows from those.
        if job.is_training and all(c.passed for c in comparisons if c.key.role in ("loss", "grad")):
            return True
        shown = [c for c in comparisons if c.check == "forward" or c.key.role == "loss"]
        if not (shown and all(comparison.passed for comparison in shown)):
            return False
        checks = job.checks if job.is_training else ("forward",)
        other = self.runner.run_reference(attempt=job.attempt + 1, checks=checks, output_grads={})
        return other.random == self.runner.oracle.random and any(
            isinstance(wanted := expected.trace.get(key), Expected)
            and (real.shape != wanted.real.shape or wanted.exceeds(wanted.error_of(real)))
            for key, real in other.expected.tensors(*RESULTS, "loss").items()
        )
