"""The results of one run, or of several that were merged."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from parity.results.result import Result

# The statuses as a reader sees them, the worst first. A pass in emulation is kept apart from a real one.
OUTCOMES = {
    "failed": "failed",
    "error": "error",
    "inconclusive": "inconclusive",
    "known_fault": "known fault",
    "expected": "expected failure",
    "skipped": "skipped",
    "emulated": "emulated pass",
    "passed": "passed",
}
_WORDS = OUTCOMES | {"weak": "weak pass", "partial": "partial pass"}
_PLURALS = {
    "error": "errors",
    "known_fault": "known faults",
    "expected": "expected failures",
    "emulated": "emulated passes",
    "weak": "weak passes",
    "partial": "partial passes",
}
_SEVERITY = {name: rank for rank, name in enumerate(OUTCOMES)}


def outcome(result: Result) -> str:
    if result.expected and result.status != "known_fault":
        return "expected"
    return "emulated" if result.passed and result.emulated else result.status


def severity(result: Result) -> int:
    return _SEVERITY[outcome(result)]


def tally(results: Iterable[Result]) -> dict[str, int]:
    counts = Counter(map(outcome, results))
    return {name: counts[name] for name in OUTCOMES if counts[name]}


def doubtful(results: Sequence[Result]) -> dict[str, int]:
    """How many passes are weak, and how many partial."""
    counts = {"weak": sum(r.is_blind for r in results), "partial": sum(r.is_partial for r in results)}
    return {name: count for name, count in counts.items() if count}


def counted(name: str, count: int) -> str:
    return f"{count:,} {_PLURALS[name] if count != 1 and name in _PLURALS else _WORDS[name]}"


def by_backend(results: Iterable[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: result.backend):
        groups.setdefault(result.backend, []).append(result)
    return groups


def where_it_ran(results: Iterable[Result]) -> str:
    """The devices of the results that ran at all."""
    emulated: dict[str, set[bool]] = {}
    for result in results:
        if result.status != "skipped":
            emulated.setdefault(result.device, set()).add(result.emulated)
    marks = {
        device: (f" ({'partly ' * (False in own)}emulated)" if True in own else "") for device, own in emulated.items()
    }
    return ", ".join(device + marks[device] for device in sorted(marks)) or "did not run"


def reasons_to_skip(results: Iterable[Result]) -> list[tuple[str, int]]:
    return Counter(result.reason for result in results if result.status == "skipped").most_common()


@dataclass(kw_only=True)
class Report:
    complete: bool = True
    environment: dict[str, Any]
    """In a merged report, what all the jobs have in common."""
    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """In a merged report, each job's own environment and whether it is `complete`."""
    results: list[Result]

    @property
    def verdict(self) -> tuple[str, str]:
        """The outcome that stands for the whole report, and its headline."""
        counts, total = tally(self.results), len(self.results)
        of_all = f"of {total:,} result{'s' * (total != 1)}"
        if failing := sum(result.fails for result in self.results):
            return next(iter(counts)), f"{failing:,} {of_all} {'fails' if failing == 1 else 'fail'}"
        if not total:
            return "inconclusive", "No parity item ran"
        if not self.shows_something:
            return "inconclusive", f"None {of_all} passed"
        if self.gaps:
            return "inconclusive", "No failure so far, but the report is incomplete"
        if counts.get("passed") == total:
            return "passed", f"All {total:,} results passed" if total > 1 else "The only result passed"
        if counts.keys().isdisjoint({"passed", "emulated"}):
            return next(iter(counts)), "No failure beside those that the tests expect"
        if "passed" not in counts:
            return "emulated", "No failure, but every pass was emulated"
        return "passed", f"No failure, and {counts['passed']:,} {of_all} passed"

    @property
    def shows_something(self) -> bool:
        return any(result.passed or result.expected for result in self.results)

    @property
    def gaps(self) -> list[str]:
        """Why results may be missing."""
        present = {result.job for result in self.results}
        gaps = [f"The job {name} was cut short." for name, job in self.jobs.items() if job.get("complete") is False]
        if not (self.complete or gaps):
            gaps.append("The run was cut short or could not collect a file, so this report is incomplete.")
        return gaps + [f"The job {name} has no results." for name in self.jobs if name not in present]


def merge(reports: Mapping[str, Report]) -> Report:
    """Each report becomes a job of the given name, unless it was itself merged from jobs. No result is dropped."""
    if len(reports) == 1:
        return next(iter(reports.values()))
    jobs: dict[str, dict[str, Any]] = {}
    results: list[Result] = []
    uses = Counter(job for name, report in reports.items() for job in report.jobs or [name])
    for name, report in reports.items():
        names = {job: job if uses[job] == 1 else f"{name}/{job}" for job in report.jobs}
        jobs |= {names[job]: facts for job, facts in report.jobs.items()}
        if not names:
            jobs[name] = report.environment | {"complete": report.complete}
        results += [replace(result, job=names.get(result.job, name)) for result in report.results]
    first, *others = (report.environment for report in reports.values())
    return Report(
        complete=all(report.complete for report in reports.values()),
        environment={name: value for name, value in first.items() if all(o.get(name) == value for o in others)},
        jobs=jobs,
        results=results,
    )
