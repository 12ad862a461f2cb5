"""A summary for a pull request or a CI job, in GitHub's Markdown."""

import re
from collections.abc import Iterator, Mapping, Sequence

from parity.common import margins
from parity.reports.changes import KINDS, Change
from parity.reports.matrix import arrange, short
from parity.reports.report import Report, counted, severity, tally
from parity.results.result import Result
from parity.results.text import command_without_bundle, example_text, percent

MOST_CHARACTERS = 65_000
"""GitHub refuses a comment of more than 65,536."""
_MARKS = {
    "failed": "❌",
    "error": "💥",
    "inconclusive": "❓",
    "known_fault": "🚩",
    "expected": "☑️",
    "skipped": "⏭️",
    "emulated": "🧪",
    "passed": "✅",
}
_MOST_ITEMS = 15
_LONGEST = 400


def summary(report: Report, changes: Mapping[str, Sequence[Change]] | None = None) -> str:
    kept, size = [], 0
    for block in _blocks(report, changes):
        size += len(block) + 2
        if size > MOST_CHARACTERS - 100:
            kept.append("The rest is in the HTML report.")
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST else text[:_LONGEST] + "…"


def _plain(text: str) -> str:
    """Users' text must not become markup, a link or a mention."""
    text = re.sub(r"([\\`*_\[\]|~$!#&<>])", r"\\\1", _line(text))
    return re.sub(r"(@|:(?=//)|(?<=www)\.)", "\\1\u200b", text)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = _line(text)
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text else f"`{text}`"


def _name(result: Result) -> str:
    return _code(result.id) + (f" in {_plain(result.job)}" if result.job else "")


def _list(items: Sequence[str], total: int) -> str:
    more = [f"And {total - len(items):,} more."] if total > len(items) else []
    return "\n".join(f"- {item}" for item in [*items, *more])


def _counts(results: Sequence[Result]) -> str:
    return ", ".join(f"{_MARKS[name]} {counted(name, count)}" for name, count in tally(results).items())


def _failure(result: Result) -> str:
    lines = [f"{_MARKS[result.status]} {_name(result)}", f"**{result.status}:** {_plain(result.gist)}"]
    failure = result.failure
    if failure and set(failure.example) - {"seed"}:
        lines.append(f"Smallest example: {_code(example_text(failure.example))}")
    text = "\\\n  ".join(lines)
    if failure and (command := command_without_bundle(failure)):
        command = " ".join(command.splitlines())
        text += f"\n  {_fence(command, 3)}sh\n  {command}\n  {_fence(command, 3)}"
    return text


def _blocks(report: Report, changes: Mapping[str, Sequence[Change]] | None) -> Iterator[str]:
    results, (worst, headline) = sorted(report.results, key=lambda r: (severity(r), r.id, r.job)), report.verdict
    yield f"## {_MARKS[worst]} Parity: {headline[0].lower()}{headline[1:]}"
    if report.gaps:
        yield f"**{_plain(' '.join(report.gaps))}**"
    if not results:
        return
    yield _counts(results)
    if changes is not None and "failure" not in changes:
        yield "No new failure since the baseline."
    for kind, found in (changes or {}).items():
        yield f"### {KINDS[kind]} ({len(found):,})"
        yield _list([f"{_name(c.result)}: {_plain(c.text)}" for c in found[:_MOST_ITEMS]], len(found))
    if failing := [result for result in results if result.fails]:
        yield f"### Failures ({len(failing):,})"
        yield _list([_failure(result) for result in failing[:_MOST_ITEMS]], len(failing))
    yield "### By backend"
    yield _table(results)
    if blind := sum(result.is_blind for result in results):
        yield f"{blind:,} passed with a detection floor above {percent(margins.SHARP_FLOOR)}."
    if partial := sum(result.is_partial for result in results):
        yield f"{counted('partial', partial)}, where something could not be checked."
    if reasons := list(dict.fromkeys(result.reason for result in results if result.status == "skipped")):
        yield "### Skipped"
        yield _list([_plain(reason) for reason in reasons[:_MOST_ITEMS]], len(reasons))


def _table(results: Sequence[Result]) -> str:
    columns = arrange(results).columns
    dtypes = list(dict.fromkeys(dtype for _, dtype in columns))
    cells: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        cells.setdefault((result.backend_label, result.dtype), []).append(result)
    rows = [["Backend", *(_plain(short(dtype)) for dtype in dtypes)], ["---"] * (len(dtypes) + 1)]
    for backend in dict.fromkeys(backend for backend, _ in columns):
        rows.append([_plain(backend), *(_counts(cells.get((backend, dtype), [])) for dtype in dtypes)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
