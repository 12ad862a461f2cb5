"""From the smallest example that did not pass to its status, its diagnosis and its replay bundle."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass

from parity.checks.backend import Backend
from parity.checks.trial import Trial
from parity.common.errors import RunError
from parity.diagnosis.explain import explain
from parity.diagnosis.modules import wrong_modules
from parity.examples.example import Example
from parity.results.parts import Failure, Finding
from parity.results.result import Result
from parity.results.text import example_text, listing
from parity.search import replay
from parity.search.item import Settings


@dataclass
class Counterexample:
    """An example that did not pass, with what the backend knew at that moment."""

    example: Example
    outcome: Trial | RunError
    findings: list[Finding]
    logs: dict[str, str]


def state_verdict(result: Result, found: Counterexample) -> Failure:
    """All that can be said without another run."""
    outcome = found.outcome
    failure = result.failure = Failure(example=found.example.as_dict(), findings=list(found.findings))
    result.logs = found.logs
    if isinstance(outcome, RunError):
        result.status, result.reason, failure.traceback = "error", outcome.reason, outcome.detail
        return failure
    failure.comparisons = outcome.mismatches
    result.checks = list(dict.fromkeys(comparison.check for comparison in outcome.verdict.comparisons))
    if why := why_no_verdict(outcome):
        result.status, result.reason = "inconclusive", why
    elif outcome.layers is not None and (wrong := wrong_modules(outcome.layers)):
        places, failure.modules = [outcome.layers.place(pair.key) for pair in wrong.values()], list(wrong)
        result.status = "failed"
        result.reason = f"Mismatch in {len(wrong)} of {outcome.layers.paired + 1} modules: {listing(places)}."
    else:
        names = list(dict.fromkeys(comparison.tensor for comparison in failure.comparisons))
        total = len({comparison.tensor for comparison in outcome.verdict.comparisons})
        result.status, result.reason = "failed", f"Mismatch in {len(names)} of {total} tensors: {listing(names)}."
    return failure


def report(
    result: Result, found: Counterexample, backend: Backend, settings: Settings, larger: Callable[[], Trial] | None
) -> None:
    """`larger` judges a somewhat larger example, for the diagnosis."""
    outcome, failure = found.outcome, state_verdict(result, found)
    if isinstance(outcome, Trial) and result.status == "failed":
        explain(failure, outcome, backend, larger)
        if failure.modules and "layers" not in result.checks:
            result.checks.append("layers")
        owners = (c.key.path.rpartition(".")[0] for c in failure.comparisons if c.problem == "weight")
        failure.modules = list(dict.fromkeys([*failure.modules, *owners]))
    if isinstance(outcome, Trial) and settings.replay_folder is not None:
        name, files = replay.bundle(result, outcome)
        try:
            settings.save_bundle(settings.replay_folder / name, files)
            failure.replay = str(settings.replay_folder / name)
        except OSError as error:
            result.notes.append(f"No replay bundle could be saved in {settings.replay_folder}: {error}")
    failure.command = settings.command
    if settings.command and settings.can_replay:
        failure.command = (
            f"{settings.command} --parity-replay={shlex.quote(failure.replay or example_text(failure.example))}"
        )


def why_no_verdict(trial: Trial) -> str | None:
    """Why a mismatch says nothing about the candidate, if it does not."""
    oracle = trial.runner.oracle
    doubts = {path: why for observation in trial.observations for path, why in observation.doubts.items()}
    if trial.mismatches and all(c.tensor in doubts and c.problem != "nonfinite" for c in trial.mismatches):
        return doubts[trial.mismatches[0].tensor]
    if not any(comparison.problem == "values" for comparison in trial.mismatches):
        return None
    if oracle.unrepeatable:
        return (
            "The reference is not repeatable: two runs with the same inputs and seeds differ in "
            f"{oracle.unrepeatable}. Remove its source of chance or of state, such as an unseeded generator or a "
            "global counter."
        )
    theirs = {name.partition(":")[0] for observation in trial.observations for name in observation.devices}
    ours = {name.partition(":")[0] for name in oracle.devices}
    if trial.may_be_chance and (other := sorted(theirs - ours)):
        return (
            f"The reference draws random numbers ({listing(sorted(oracle.random))}) on {listing(sorted(ours))}, and "
            f"the candidate runs on {other[0]}, where the same seed gives other numbers. Run both there, with "
            f"reference_device={other[0]!r}, or turn the randomness off."
        )
    if trial.may_be_chance:
        return (
            f"The reference is not repeatable: it draws random numbers ({listing(sorted(oracle.random))}), and from "
            "the same seed the candidate gives other values. It may be wrong, or only draw them otherwise. Turn the "
            "randomness off, or pass the noise in as an input."
        )
    return None


def apply_known_fault(result: Result, known_fault: str | None) -> None:
    if known_fault and result.status == "failed":
        result.status, result.reason = "known_fault", f"{known_fault.rstrip('.')}. {result.reason}"
    elif known_fault and result.status == "passed":
        result.status = "failed"
        result.reason = f"The case passed, but is marked known_fault={known_fault!r}. If it is mended, remove the mark."
