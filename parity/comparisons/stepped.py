"""Near-ties in cached steps. Those round otherwise than a full pass does, so they may route otherwise too."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from parity.comparisons.judge import Pair, widen_budgets
from parity.errors import RunError
from parity.reference.baseline import Baseline
from parity.results.model import Comparison

if TYPE_CHECKING:
    from parity.running.trial import Trial


class StepChoices:
    """What the candidate's top-k calls returned while it stepped. It is run again for them only if they are needed."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    @cached_property
    def _recorded(self) -> dict[str, list[torch.Tensor]]:
        if self._trial.baseline.choices.made:
            with contextlib.suppress(RunError):
                return self._trial.observe(probe=True, output_grads={})[0].step_choices
        return {}

    def of_row(self, group: str, row: int, length: int) -> list[torch.Tensor]:
        """For the last `length` tokens that one row of a generated group was fed."""
        return [choice[row, None, -length:] for choice in self._recorded.get(group, ())]

    def judged(self, pair: Pair, schedule: str, path: str) -> Pair | Comparison:
        """The verdict on a decoded `pair` if it passes once the reference follows its schedule, or else the pair."""
        trial = self._trial
        # Until the reference has followed the full pass, this comparison is only a first look.
        if pair.excess() <= 1 or not any(choice.contest for choice in trial.baseline.choices.made):
            return pair
        widen_budgets([pair], trial.baseline)
        if pair.excess() <= 1 or schedule not in self._recorded:
            return pair
        job = replace(trial.job, checks=("forward",), output_grads={})
        baseline = Baseline(trial.reference, job, trial.noise, self._recorded[schedule])
        followed = replace(pair, expected=baseline.expected[path])
        widen_budgets([followed], baseline)
        if not (verdict := followed.comparison()).passed:
            return pair
        trial.notes.append("A cached step chose otherwise than the full pass at a near-tie, and was followed there.")
        return verdict
