"""Adds to a result what a converted checkpoint differs in, whether or not an example has reached that."""

import re
from collections.abc import Sequence

from parity.checks.inspection import Difference
from parity.common.paths import covers
from parity.hf.conversion import Changes
from parity.results.coverage import Gap, account_for
from parity.results.parts import Failure, Finding
from parity.results.result import Result
from parity.results.text import listing
from parity.search.inspection import findings_of


def add_changes(result: Result, changes: Changes, ignore: Sequence[str]) -> None:
    waived = [Gap.waived(one.subject) for one in changes.found if covers(ignore, one.subject)]
    found = [one for one in changes.found if not covers(ignore, one.subject)]
    _add_differences(result, [one for one in found if isinstance(one, Difference)])
    for stack, (depth, due) in changes.depths.items():
        _add_depth(result, stack, depth, due)
    account_for(result, [*waived, *(one for one in found if isinstance(one, Gap))])


def _add_differences(result: Result, found: Sequence[Difference]) -> None:
    findings = findings_of(found, "the candidate's checkpoint")
    if result.status in ("passed", "inconclusive") and (faults := [one.subject for one in found if one.fault]):
        result.status, result.failure = "failed", Failure()
        result.reason = (
            f"No example showed it, but the candidate's checkpoint is wrong in {listing(list(dict.fromkeys(faults)))}. "
            "A difference that is meant can be left out with --ignore."
        )
    if result.failure is None:
        result.notes[:0] = [f"{finding.text} No example showed an effect of that." for finding in findings]
    else:
        result.failure.findings[:0] = findings


def _add_depth(result: Result, stack: str, depth: int, due: int) -> None:
    """A layer that adds nothing may be put in or left out on purpose, so only the effect is judged."""
    text = (
        f"The candidate has another depth: {stack} has {depth} layer{'s' * (depth != 1)}, and the original's has {due}."
    )
    if (failure := result.failure) is None:
        result.notes.insert(0, text)
        return
    # Whatever was paired with a layer that the candidate lacks is not to blame.
    lacking = re.compile("|".join(rf"\b{re.escape(stack)}\.{number}\b" for number in range(depth, due)) or "(?!)")
    failure.findings = [Finding("weights", text), *(one for one in failure.findings if not lacking.search(one.text))]
    failure.modules = [module for module in failure.modules if not lacking.search(module)]
    if lacking.search(result.reason):
        result.reason = "Mismatch where the candidate lacks layers."
