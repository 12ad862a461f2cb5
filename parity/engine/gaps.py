"""Collects what the examples of an item left uncompared."""

from collections.abc import Iterator

from parity.execution.execution import wants_gradient
from parity.execution.observation import Opaque
from parity.paths import grad_of
from parity.results.coverage import Gap
from parity.running.trial import Trial


class Gaps:
    def __init__(self) -> None:
        self._gaps: dict[Gap, None] = {}
        self._compared: set[str] = set()

    def add(self, trial: Trial) -> None:
        self._gaps |= dict.fromkeys(_gaps_of(trial))
        self._compared |= {comparison.tensor for comparison in trial.verdict.comparisons if comparison.informative}

    def __iter__(self) -> Iterator[Gap]:
        """A tensor that one example left out is no gap if another has shown it."""
        return (gap for gap in self._gaps if gap.subject not in self._compared)


def _gaps_of(trial: Trial) -> Iterator[Gap]:
    job, expected, rules = trial.job, trial.runner.expected, trial.runner.rules
    unasked = [
        grad_of(path)
        for path, tensor in job.inputs.tensors().items()
        if "backward" in job.checks and tensor.is_floating_point() and not wants_gradient(job, path, tensor)
    ]
    yield from (Gap.waived(path) for path in (*expected.by_path, *unasked) if job.case.ignores(path))
    found = list(trial.runner.gaps)
    for observation in trial.observations[:1]:
        found += [
            *observation.gaps,
            *(Gap.unavailable(path, why) for path, why in observation.uncompared.items() if why),
        ]
    found += [
        Gap.undecided(
            path,
            f"it is a {value.kind}, which holds no tensor",
            "Have call= return what matters of it, or leave it out with ignore=.",
        )
        for path, value in expected.outputs.items()
        if isinstance(value, Opaque) and path not in trial.observations[0].uncompared
    ]
    for gap in found:
        if job.case.ignores(gap.subject):
            yield Gap.waived(gap.subject)
        elif not rules.ignores(gap.subject):
            yield gap
