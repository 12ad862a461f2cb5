"""Turns what a stored candidate was found to differ in, before any example, into a result."""

import gc
from collections.abc import Sequence
from dataclasses import replace

from parity.checks.inspection import Difference, Inspection, is_setting
from parity.common.errors import as_run_error
from parity.common.paths import covers
from parity.examples.example import Space
from parity.results.coverage import Gap, account_for
from parity.results.parts import Failure, Finding
from parity.results.result import Result
from parity.results.text import listing
from parity.search.item import Item, Settings
from parity.search.summary import describe_cost
from parity.trace.scope import current_scope


def inspect(item: Item, settings: Settings, space: Space) -> Inspection:
    """The backend's inspection, in which what the case ignores has been waived."""
    if not item.backend.inspects or item.backend.unavailable():
        return Inspection()
    settings.on_step(item.label, "comparing the settings and the weights", None)
    try:
        found = item.backend.inspect(item.job(space.pinned({}, settings.seed), settings.timeout))
    except Exception as error:
        raise as_run_error(error, "Reading the candidate") from None
    current_scope().references.clear()  # The examples get another one, with the file's weights.
    gc.collect()
    waived = [Gap.waived(one.subject) if covers(item.case.ignore, one.subject) else one for one in found.found]
    return replace(found, found=waived)


def without_spent_patterns(item: Item, inspection: Inspection) -> Item:
    """The examples would report a pattern that was meant for the inspection as one that matches nothing."""
    subjects = [one.subject for one in inspection.found]
    spent = [p for p in item.case.ignore if is_setting(p) or any(covers([p], subject) for subject in subjects)]
    if not (spent and inspection.checks):
        return item
    return replace(item, case=replace(item.case, ignore=[p for p in item.case.ignore if p not in spent]))


def findings_of(differences: Sequence[Difference], place: str) -> list[Finding]:
    """One sentence for all the subjects that differ in one way, with the faults first."""
    groups: dict[tuple[str, str], list[str]] = {}
    for one in sorted(differences, key=lambda one: not one.fault):
        groups.setdefault(("setting" if is_setting(one.subject) else "weights", one.how), []).append(one.subject)
    return [
        Finding(kind, f"In {place}, {'each of ' * (len(names) > 1)}{listing(names)} {how}.")
        for (kind, how), names in groups.items()
    ]


def add_inspection(result: Result, inspection: Inspection, settings: Settings) -> None:
    """`result` is that of the examples, or a blank one if the inspection left none to be run."""
    faults = findings_of(inspection.faults, "the file")
    if faults:
        result.status, result.reason = "failed", faults[0].text
        result.failure = Failure(findings=faults, command=settings.command)
    elif not inspection.can_run:
        result.status = "passed"
    others = [one for one in inspection.found if isinstance(one, Difference) and not one.fault]
    result.checks[:0] = inspection.checks
    later, result.notes = result.notes, []
    if inspection.cost and not faults:
        describe_cost(result, inspection.cost)
    result.notes += [*inspection.notes, *(finding.text for finding in findings_of(others, "the file")), *later]
    account_for(result, [one for one in inspection.found if isinstance(one, Gap)])
