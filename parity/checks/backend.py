"""The adapter between parity and a place where candidates run."""

from collections.abc import Iterable

from parity.checks.runtime import Runtime
from parity.checks.trial import Trial
from parity.results.parts import Comparison, Finding


class Backend(Runtime):
    """Subclass this, set `name`, and write `load_candidate` and `run`. Everything else has a default."""

    def compare(self, trial: Trial) -> list[Comparison]:
        return trial.run_checks()

    def diagnose(self, trial: Trial) -> Iterable[Finding]:
        """What it can find out by running the smallest failing example again in other ways."""
        return ()
