"""Collects what the examples of an item left uncompared."""

from collections.abc import Iterable, Iterator

from parity.checks.trial import Trial
from parity.common.paths import grad_of
from parity.results.coverage import Gap
from parity.trace.execution import wants_gradient
from parity.trace.observation import Opaque


class Gaps:
    def __init__(self) -> None:
        self._gaps: dict[Gap, None] = {}
        self._compared: set[str] = set()

    def add(self, trial: Trial) -> None:
        self.extend(_gaps_of(trial))
        self._compared |= {comparison.tensor for comparison in trial.verdict.comparisons if comparison.informative}

    def extend(self, gaps: Iterable[Gap]) -> None:
        self._gaps |= dict.fromkeys(gaps)

    def __iter__(self) -> Iterator[Gap]:
        """A tensor that one example left out is no gap if another has shown it."""
        return (gap for gap in self._gaps if gap.subject not in self._compared)


def _gaps_of(trial: Trial) -> Iterator[Gap]:
    job, expected, own = trial.job, trial.runner.expected, trial.observations[0]
    unasked = [
        grad_of(path)
        for path, tensor in job.inputs.tensors().items()
        if "backward" in job.checks and tensor.is_floating_point() and not wants_gradient(job, path, tensor)
    ]
    yield from (Gap.waived(path) for path in (*map(str, expected.compared), *unasked) if job.case.ignores(path))
    found = [*trial.verdict.gaps, *trial.gaps, *own.gaps]
    overwritten = {
        key for key in own.uncompared if key.role == "after_call" and trial.runner.rules.may_overwrite(key.path)
    }
    found += [Gap.unavailable(str(key), why) for key, why in own.uncompared.items() if why and key not in overwritten]
    remedy = "Have call= return what matters of it, or leave it out with ignore=."
    found += [
        Gap.undecided(key.path, f"it is a {value.kind}, which holds no tensor", remedy)
        for key, value in expected.trace.items()
        if isinstance(value, Opaque) and key not in own.uncompared
    ]
    for gap in found:
        if job.case.ignores(gap.subject):
            yield Gap.waived(gap.subject)
        elif not (trial.reference.is_streamed and trial.runner.rules.ignores(gap.subject)):
            yield gap
