"""What the checks share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from parity.comparisons.judge import Pair
from parity.observations.observation import Observation
from parity.paths import lookup
from parity.results.model import Comparison
from parity.suite.budgets import Tolerance, as_tolerances

if TYPE_CHECKING:
    from parity.running.trial import Trial


Found = Iterator[Pair | Comparison]


class Check(Protocol):
    nothing: str
    """Why it has shown nothing, when it has not."""

    def compare(self, trial: Trial) -> Found: ...


def table(observations: list[Observation], field: str) -> list[tuple[int | None, Mapping[str, Any]]]:
    return [(observation.rank, getattr(observation, field)) for observation in observations]


def names_in(held: list[tuple[int | None, Mapping[str, Any]]]) -> list[str]:
    return list(dict.fromkeys(name for _, values in held for name in values))


def tolerance_for(trial: Trial, path: str) -> Tolerance | None:
    return lookup(as_tolerances(trial.job.case.tolerance), path)
