"""A result in words."""

import shlex
import textwrap
from collections.abc import Mapping, Sequence

from parity.results.model import Comparison, Failure, Result

_SHOWN = 12
_LOG_LINES = 15


def percent(share: float | None) -> str:
    if share is None:
        return "n/a"
    return f"{share:.1e}" if 0 < share < 1e-4 else f"{share * 100:.3g}%" if share < 10 else f"{share:.3g}x"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def example_text(example: Mapping[str, int]) -> str:
    return ",".join(f"{name}={value}" for name, value in example.items())


def ranks_text(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def listing(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def title(comparison: Comparison) -> str:
    return comparison.tensor + (f" on {ranks_text(comparison.ranks)}" if comparison.ranks else "")


def gist(result: Result) -> str:
    """The one sentence that says most about a result that did not pass."""
    findings = result.failure.findings if result.failure and result.status == "failed" else []
    # That a fault is one of logic only prepares the finding that says which.
    return next((finding.text for finding in findings if finding.kind != "logic"), result.reason)


def command_without_bundle(failure: Failure) -> str | None:
    """The command for a reader on another machine, who can draw the example again from its sizes and seed."""
    option = f"--parity-replay={shlex.quote(failure.replay or '')}"
    return failure.command and failure.command.replace(option, f"--parity-replay={example_text(failure.example)}")


def describe(result: Result) -> str:
    where = f"{result.backend_label}, {result.dtype} on {result.device}{' (emulated)' if result.emulated else ''}"
    lines = [f"{result.status.replace('_', ' ').upper()}: {result.case} [{where}]"]
    if result.reason:
        lines.append(result.reason)
    if result.passed:
        lines.append(
            f"Checked {', '.join(result.checks)} on {result.examples} example{'s' * (result.examples != 1)}, using "
            f"{percent(result.budget_used)} of the budget. Detection floor: {percent(result.detection_floor)}"
            + (f", in {result.floor_at}." if result.floor_at else ".")
        )
    if result.is_blind:
        advice = " Test float32 as well." if result.dtype.endswith("16") else ""
        lines.append(f"Warning: an error below the detection floor would have gone unnoticed.{advice}")
    if result.passed and result.unseen:
        lines.append(f"These could have been all zeros: {listing(result.unseen)}.")
    failure = result.failure
    if failure is not None:
        if set(failure.example) - {"seed"}:
            lines.append(f"Smallest example found: {example_text(failure.example)}")
        lines += _section("Diagnosis", [finding.text for finding in failure.findings])
        shown = [f"[{c.check}] {title(c)}: {c.detail}" for c in failure.comparisons[:_SHOWN]]
        if rest := failure.comparisons[_SHOWN:]:
            shown.append(f"Also: {listing(list(dict.fromkeys(c.tensor for c in rest)), most=40)}.")
        lines += _section("Mismatches", shown)
        if failure.traceback:
            lines += ["", failure.traceback.rstrip()]
    lines += _section("Not checked", [f"{name}: {why}" for name, why in result.not_checked.items()])
    lines += _section("Notes", result.notes)
    if failure is not None:
        for name, log in result.logs.items():
            lines += ["", f"Output of {name}:", textwrap.indent("\n".join(log.splitlines()[-_LOG_LINES:]), "  ")]
        if failure.command:
            lines += ["", f"Repeat it: {failure.command}"]
        if failure.replay:
            lines += [*([] if failure.command else [""]), f"Open it:   parity.load_replay({failure.replay!r})"]
    return "\n".join(lines)


def _section(heading: str, items: Sequence[str]) -> list[str]:
    return ["", f"{heading}:", *("  - " + item.replace("\n", "\n    ") for item in items)] if items else []
