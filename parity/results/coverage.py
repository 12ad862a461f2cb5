"""What a pass owes: whatever was not compared is a `Gap`, and `account_for` alone decides what that means."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from parity.results.result import Result
from parity.results.text import listing


@dataclass(frozen=True)
class Gap:
    """An output, gradient, state or setting that was not compared, or something given that was not used.

    `reason` completes the sentence "`subject` was not compared, since ...".
    """

    kind: Literal["waived", "unavailable", "undecided"]
    subject: str
    reason: str = ""
    remedy: str = ""

    @classmethod
    def waived(cls, subject: str) -> Self:
        """The user asked to leave it out. The result lists it."""
        return cls("waived", subject)

    @classmethod
    def unavailable(cls, subject: str, reason: str) -> Self:
        """This kind of candidate has no such thing, as an ONNX file has no gradients. A pass is then partial."""
        return cls("unavailable", subject, reason)

    @classmethod
    def undecided(cls, subject: str, reason: str, remedy: str) -> Self:
        """It may well be wrong, so there is no pass. The `remedy` says how to have it compared, or to waive it."""
        return cls("undecided", subject, reason, remedy)


def account_for(result: Result, gaps: Iterable[Gap]) -> None:
    """List the `gaps` in the result. One that is undecided makes a pass inconclusive."""
    subjects: dict[Gap, list[str]] = {}
    for gap in dict.fromkeys(gaps):
        subjects.setdefault(Gap(gap.kind, "", gap.reason, gap.remedy), []).append(gap.subject)
    for gap, names in subjects.items():
        if gap.kind == "waived":
            result.notes.insert(0, f"Ignored, as asked: {listing(names)}.")
            continue
        result.not_checked[listing(names)] = gap.reason
        if gap.kind == "undecided" and result.passed:
            result.status = "inconclusive"
            result.reason = f"No mismatch was found, but {listing(names)} could not be judged, since {gap.reason}. "
            result.reason += gap.remedy
