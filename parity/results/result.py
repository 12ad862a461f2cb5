"""The outcome of one test item or `check` call, and its message. docs/reports.md describes each field."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from parity.common import margins
from parity.common.current_test import PYTEST
from parity.common.errors import is_plumbing, without_secrets
from parity.results.parts import Comparison, Failure, LogprobGaps, Profile
from parity.results.plain import from_plain, to_plain
from parity.results.text import example_text, listing, percent, title

Status = Literal["passed", "failed", "known_fault", "inconclusive", "error", "skipped"]
FAILING: tuple[Status, ...] = ("failed", "error", "inconclusive")
"""The statuses that fail a test."""
MOST_LINES = 12
_MOST_MISMATCHES, _LOG_LINES, _REASON_LINES = 12, 15, 4
_FRAME = re.compile(r'^ *File "(.+)", line \d+.*(?:\n {4}\S.*)?', re.MULTILINE)
_LIBRARY = re.compile(r"(site|dist)-packages|/lib/python\d")


@dataclass(kw_only=True, repr=False, eq=False)
class Result:
    id: str
    suite: str
    case: str
    backend: str
    backend_label: str
    dtype: str
    device: str
    emulated: bool = False
    emulation: str = ""
    """A sentence on what stands in for what."""
    status: Status = "error"
    reason: str = ""
    expected: bool = False
    """This call of `check` did not pass, and its test, which looked at it, did not fail for that."""
    checks: list[str] = field(default_factory=list)
    examples: int = 0
    options: dict[str, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    not_checked: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    shapes: list[dict[str, int]] = field(default_factory=list)
    detection_floor: float | None = None
    floor_at: str = ""
    """The tensor or the span of modules that has that floor."""
    scale_floor: float | None = None
    """The floor for an error that is one wrong factor on a tensor."""
    unseen: list[str] = field(default_factory=list)
    """The gradients of a pass that could have been all zeros in every example."""
    variations: list[str] = field(default_factory=list)
    """The hard values, strides and repeated calls that a pass covers."""
    branches: dict[str, int] = field(default_factory=dict)
    """Of `all` the sides of the reference's clamps, thresholds and masks, how many a pass has `reached`."""
    unreached: list[str] = field(default_factory=list)
    """What no example of a pass did, in words."""
    layers: dict[str, Any] = field(default_factory=dict)
    """How many `modules` ran, how many of them were `paired`, and the `spans` that were judged as one."""
    quantization: dict[str, Any] = field(default_factory=dict)
    """What a quantized candidate loses against the original weights."""
    logprobs: LogprobGaps | None = None
    budget_used: float | None = None
    tensors: list[Comparison] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    """For a pass, the share of the budget that was used along the model and in each step of training."""
    failure: Failure | None = None
    logs: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    job: str = ""
    """In a merged report, the run that this came from."""

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def fails(self) -> bool:
        """Whether it makes a run red."""
        return self.status in FAILING and not self.expected

    @property
    def is_partial(self) -> bool:
        return self.passed and bool(self.not_checked)

    @property
    def is_blind(self) -> bool:
        return self.passed and ((self.detection_floor or 0) > margins.SHARP_FLOOR or bool(self.unseen))

    @property
    def gist(self) -> str:
        """The one sentence that says most about a result that did not pass."""
        findings = self.failure.findings if self.failure and self.status == "failed" else []
        # That a fault is one of logic only prepares the finding that says which.
        return next((finding.text for finding in findings if finding.kind != "logic"), self.reason)

    @property
    def weakness(self) -> str:
        """Why a pass is weak, in a few words."""
        if (self.detection_floor or 0) > margins.SHARP_FLOOR:
            return f"floor {percent(self.detection_floor)}" + (f" in {self.floor_at}" if self.floor_at else "")
        return f"{listing(self.unseen, 2)} could have been all zeros"

    def __bool__(self) -> bool:
        """So that `assert parity.check(...)` cannot pass by accident."""
        return self.passed

    def __str__(self) -> str:
        """The verdict and its cause, in a dozen lines at most."""
        return without_secrets(in_brief(self))

    def describe(self) -> str:
        """Every finding, mismatch, note and log."""
        return without_secrets(in_full(self))

    def __repr__(self) -> str:
        return f"<Result {self.status}{': ' if self.reason else ''}{self.reason}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and vars(self) == vars(other)

    def to_dict(self) -> dict[str, Any]:
        """Exact builtin types and finite numbers only, as xdist and strict JSON need."""
        return dict(to_plain(self))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Unknown fields are left out. A field that is needed and missing, or of the wrong type, is a ValueError."""
        if isinstance(data, Mapping) and data.get("status") is None:
            raise ValueError("status: missing")
        return from_plain(cls, data)


class ParityFailure(AssertionError):
    """`assert_parity` did not pass. `result` is what `check` would have returned."""

    __module__ = "parity"  # A traceback prints this before the message.

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.describe() if PYTEST.test and PYTEST.test.is_verbose else str(self.result)


def in_brief(result: Result) -> str:
    """The verdict, the cause and its place, its size, the smallest example, and the command to run next."""
    opening, failure = _opening(result), result.failure
    head = "\n".join(opening).splitlines()[: 1 + _REASON_LINES]
    notes = [f"Not checked: {name}, since {why}." for name, why in result.not_checked.items()] + result.notes
    if failure is None:
        lines = [*"\n".join(opening).splitlines(), *(f"  - {note.splitlines()[0]}" for note in notes)]
        more = f"Add -v, or print result.describe(), for {len(lines) - MOST_LINES + 1} more notes."
        return "\n".join(lines if len(lines) <= MOST_LINES else [*lines[: MOST_LINES - 1], more])
    tail = [*_size(failure), *_example(failure), *_next_step(failure)[:1]]
    tail.append("Add -v, or print result.describe(), for the rest.")
    causes, room = _causes(result, failure), MOST_LINES - len(head) - len(tail)
    if len(causes) > room and len(failure.modules) > 1:
        modules = listing([module or "the top-level module" for module in failure.modules], 12)
        causes = [*causes[: room - 1], f"  - These modules are wrong: {modules}."]
    return "\n".join([*head, *causes[:room], *tail])


def in_full(result: Result) -> str:
    lines, failure = _opening(result), result.failure
    if failure is not None:
        lines += _example(failure)
        lines += _section("Diagnosis", [finding.text for finding in failure.findings])
        shown = [f"[{c.check}] {title(c)}: {c.detail}" for c in failure.comparisons[:_MOST_MISMATCHES]]
        if rest := failure.comparisons[_MOST_MISMATCHES:]:
            shown.append(f"Also: {listing(list(dict.fromkeys(c.tensor for c in rest)), most=40)}.")
        lines += _section("Mismatches", shown)
        if failure.traceback:
            lines += ["", failure.traceback.rstrip()]
    lines += _section("Not checked", [f"{name}: {why}" for name, why in result.not_checked.items()])
    lines += _section("Notes", result.notes)
    if failure is not None:
        for name, log in result.logs.items():
            lines += ["", f"Output of {name}:", textwrap.indent("\n".join(log.splitlines()[-_LOG_LINES:]), "  ")]
        lines += ["", *steps] if (steps := _next_step(failure)) else []
    return "\n".join(lines)


def _opening(result: Result) -> list[str]:
    where = f"{result.backend_label}, {result.dtype} on {result.device}{' (emulated)' if result.emulated else ''}"
    lines = [f"{result.status.replace('_', ' ').upper()}: {result.case} [{where}]", *filter(None, [result.reason])]
    if not result.passed:
        return lines
    lines += [f"Emulated: {result.emulation}."] if result.emulation else []
    examples = f"{result.examples} {'rollout' if result.logprobs else 'example'}{'s' * (result.examples != 1)}"
    checked = f"Checked {', '.join(result.checks)} on {examples}."
    if not result.examples:
        lines.append(f"Checked {', '.join(result.checks)}. No example was run.")
    elif not result.detection_floor:
        lines.append(f"{checked} The match is exact.")
    else:
        place = f", in {result.floor_at}" if result.floor_at else ""
        if result.scale_floor and result.scale_floor < 0.8 * result.detection_floor:
            place += f", and {percent(result.scale_floor)} for a wrong factor"
        lines += [
            checked,
            f"Detection floor: {percent(result.detection_floor)}{place}. A clearly larger error would have failed.",
        ]
    if result.is_blind:
        advice = " Test float32 as well." if result.dtype.endswith("16") and not result.logprobs else ""
        lines.append(f"Warning: this is a weak pass, since a large error could have gone unnoticed.{advice}")
    return lines + ([f"These could have been all zeros: {listing(result.unseen)}."] if result.unseen else [])


def _causes(result: Result, failure: Failure) -> list[str]:
    """That a fault is one of logic only prepares the finding that says which, and further modules can be listed."""
    kinds = [finding.kind for finding in failure.findings]
    further = kinds.index("wrong_module") if "wrong_module" in kinds else len(kinds)

    def rank(number: int) -> int:
        return 2 if kinds[number] == "logic" else number >= further and kinds[number] in ("wrong_module", "place")

    findings = [failure.findings[number] for number in sorted(range(len(kinds)), key=rank)]
    lines = [f"  - {line}" for finding in findings for line in finding.text.splitlines() if line != result.reason]
    lines += [f"  - {note}" for note in result.notes if "matches no tensor" in note]
    has_exception = "Traceback" in failure.traceback
    if not has_exception:
        # Between the stacks of processes that died or hang stand sentences on what became of them.
        lines += [f"  - {line}" for line in failure.traceback.splitlines() if re.fullmatch(r"\S.*[^:]", line)][:2]
    if frames := [frame for frame in _FRAME.finditer(failure.traceback) if not is_plumbing(frame[1])]:
        own = [frame for frame in frames if not _LIBRARY.search(frame[1])]
        lines += (own or frames)[-1][0].splitlines()
    if result.status == "error" and not has_exception:
        last = {name: log.strip().rpartition("\n")[2] for name, log in result.logs.items() if log.strip()}
        lines += [f"  - The last line from {name}: {line[:200]}" for name, line in last.items()]
    return lines


def _size(failure: Failure) -> list[str]:
    """The first mismatch, unless a finding has told of it already. The others mostly follow from it."""
    told = " ".join(finding.text for finding in failure.findings)
    firsts = [first for first in failure.comparisons[:1] if first.detail not in told]
    return [line for first in firsts for line in f"{title(first)}: {first.detail}".splitlines()[:2]]


def _example(failure: Failure) -> list[str]:
    return [f"Smallest example found: {example_text(failure.example)}"] if failure.example.keys() - {"seed"} else []


def _next_step(failure: Failure) -> list[str]:
    steps = [f"Repeat it: {failure.command}"] if failure.command else []
    return steps + ([f"Open it: parity.load_replay({failure.replay!r})"] if failure.replay else [])


def _section(heading: str, items: Sequence[str]) -> list[str]:
    return ["", f"{heading}:", *("  - " + item.replace("\n", "\n    ") for item in items)] if items else []
