"""What differs from a baseline, such as the report of the main branch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from parity.reports.report import OUTCOMES, outcome, severity
from parity.results.result import Result
from parity.results.text import percent

KINDS = {
    "failure": "New failures",
    "unchecked": "No longer checked",
    "headroom": "Shrinking headroom",
    "floor": "Rising detection floor",
    "fixed": "Fixed",
}
# Another processor rounds differently, so small changes say nothing about the code.
_LEAST_LOSS = 0.10
_FLOOR_FACTOR = 2.0


@dataclass(frozen=True)
class Change:
    result: Result
    """The new result, or the baseline's if the item is gone."""
    text: str


def changes(results: Sequence[Result], baseline: Sequence[Result]) -> dict[str, list[Change]]:
    """Return the changes by kind, leaving out the kinds that have none."""
    earlier: dict[str, list[Result]] = {}
    for result in baseline:
        earlier.setdefault(result.id, []).append(result)
    found: dict[str, list[Change]] = {kind: [] for kind in KINDS}
    for result in sorted(results, key=lambda result: (severity(result), result.id, result.job)):
        for kind, text in _differences(result, _counterpart(result, earlier.get(result.id, []))):
            found[kind].append(Change(result, text))
    # Where the two reports name their jobs alike, an item must still be in its own job.
    by_job = bool({result.job for result in results} & {result.job for result in baseline})
    present = {(result.id, result.job * by_job) for result in results}
    for key, old in {(old.id, old.job * by_job): old for old in baseline if old.status != "skipped"}.items():
        if key not in present:
            found["unchecked"].append(Change(old, f"Before: {OUTCOMES[outcome(old)]}. Now missing."))
    found["headroom"].sort(key=lambda change: -(change.result.budget_used or 0))
    return {kind: items for kind, items in found.items() if items}


def _counterpart(result: Result, olds: Sequence[Result]) -> Result | None:
    """Find the item's old result in the same job, or else its best one in any job, so that no new failure is missed."""
    same_job = [old for old in olds if old.job == result.job]
    return max(same_job or olds, key=lambda old: (old.status != "skipped", severity(old)), default=None)


def _differences(new: Result, old: Result | None) -> Iterator[tuple[str, str]]:
    was = "Not in the baseline." if old is None else f"Before: {OUTCOMES[outcome(old)]}."
    if new.fails and (old is None or not old.fails):
        yield "failure", f"{was} Now {new.status}: {new.gist}"
    elif old is None:
        return
    elif new.status != old.status and (new.status == "skipped" or (old.passed and not new.passed)):
        yield "unchecked", f"{was} Now {OUTCOMES[outcome(new)]}: {new.reason}"
    elif new.passed and old.status not in ("passed", "skipped"):
        yield "fixed", was
    elif new.passed and old.passed:
        yield from _between_passes(new, old)


def _between_passes(new: Result, old: Result) -> Iterator[tuple[str, str]]:
    if new.emulated and not old.emulated:
        yield "unchecked", f"Ran on {old.device}, and is now emulated."
    if lost := [check for check in old.checks if check not in new.checks]:
        yield "unchecked", f"Passes without {', '.join(lost)}."
    if new.budget_used is not None and old.budget_used is not None and new.budget_used - old.budget_used >= _LEAST_LOSS:
        worst = max(new.tensors, key=lambda tensor: tensor.usage or 0, default=None)
        where = f", in {worst.tensor}" if worst else ""
        yield "headroom", f"Used {percent(old.budget_used)} of its budget, and now {percent(new.budget_used)}{where}."
    if old.detection_floor and (new.detection_floor or 0) >= _FLOOR_FACTOR * old.detection_floor:
        yield "floor", f"Could miss an error of {percent(old.detection_floor)}, and now {percent(new.detection_floor)}."
