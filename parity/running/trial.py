"""One example on one backend, as `Backend.compare` and the diagnosis see it."""

from __future__ import annotations

from typing import Any

from parity.compare.pair import Pair
from parity.compare.routes import Routing
from parity.execution.job import Job
from parity.execution.observation import Observation
from parity.execution.training.steps import GRADIENT, LOSS
from parity.paths import is_grad
from parity.reference.cache import OracleCache
from parity.reference.expected import Expected
from parity.results.model import Comparison
from parity.running.backend import Backend
from parity.running.checks import Verdict, run_checks
from parity.running.layers import LayerVerdict, judge_layers
from parity.running.runner import Runner


class Trial:
    """Making one runs the reference. `judge` runs the candidate, and has the backend compare the two."""

    def __init__(self, backend: Backend, job: Job, shared: OracleCache | None = None) -> None:
        self.runner = Runner(backend, job, shared)
        self.reference, self.notes, self.gaps = self.runner.reference, self.runner.notes, self.runner.gaps
        self.observations: list[Observation] = []
        self.verdict = Verdict()
        self.layers: LayerVerdict | None = None
        self.may_be_chance = False
        """There is a mismatch, and random numbers other than the reference's may account for it."""

    @property
    def job(self) -> Job:
        return self.runner.job

    @job.setter
    def job(self, job: Job) -> None:
        self.runner.job = job

    @property
    def routings(self) -> list[Routing]:
        return self.verdict.routings

    @property
    def mismatches(self) -> list[Comparison]:
        return [comparison for comparison in self.verdict.comparisons if not comparison.passed]

    def failing_pairs(self) -> list[Pair]:
        failing = {(c.check, c.tensor, tuple(c.ranks)) for c in self.mismatches}
        return [pair for pair in self.verdict.pairs if (pair.check, pair.path, pair.replica.ranks) in failing]

    def run_checks(self) -> list[Comparison]:
        """What `Backend.compare` does by default."""
        self.verdict = run_checks(self.runner, self.observations)
        return self.verdict.comparisons

    def judge(self, observations: list[Observation] | None = None) -> list[Comparison]:
        self.observations = observations or self.runner.observe()
        comparisons = self.runner.backend.compare(self)
        if self.runner.assumes_no_state and not all(comparison.passed for comparison in comparisons):
            self.runner.repeat_earlier_calls()
            comparisons = self.runner.backend.compare(self)
        self.verdict.comparisons = comparisons
        self.may_be_chance = bool(self.runner.oracle.random and self.mismatches) and not self._same_random_numbers()
        return comparisons

    def judge_layers(self) -> LayerVerdict:
        """Run both sides again with hooks, and add the comparisons at each module to the verdict."""
        if self.layers is None:
            self.layers = judge_layers(self.runner, self.observations, passed=not self.mismatches)
            if not self.mismatches:
                self.verdict.pairs += self.layers.pairs
                self.verdict.comparisons += [pair.comparison() for pair in self.layers.pairs]
        return self.layers

    def variant(self, **changes: Any) -> Trial:
        """The same example with some of its job changed."""
        return Trial(self.runner.backend, self.runner.changed_job(**changes))

    def _same_random_numbers(self) -> bool:
        """Whether the outputs agree, though they would not under other random numbers."""
        is_training = self.job.is_training
        first = [c for c in self.verdict.comparisons if c.check == "forward" or is_training]
        first = [c for c in first if not is_training or c.tensor.startswith((LOSS, GRADIENT))]
        # The reference updates from the candidate's own gradients, so chance plays no part in what follows from those.
        if is_training and all(comparison.passed for comparison in first):
            return True
        shown = [comparison for comparison in first if not is_grad(comparison.tensor)]
        if not (shown and all(comparison.passed for comparison in shown)):
            return False
        checks = self.job.checks if is_training else ("forward",)
        other = self.runner.consult(attempt=self.job.attempt + 1, checks=checks, output_grads={})
        return other.random == self.runner.oracle.random and any(
            isinstance(expected := self.runner.expected.outputs.get(path), Expected)
            and (real.shape != expected.real.shape or expected.exceeds(expected.error_of(real)))
            for path, real in other.expected.output_tensors().items()
            if not is_training or path.startswith(LOSS)
        )
