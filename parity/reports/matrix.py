"""Results arranged by case and by backend, for the terminal and the page alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from parity.results.model import STATUSES, Result


@dataclass
class Cell:
    """The results of one case on one backend and dtype: one per grid point, the worst first."""

    results: list[Result]

    @property
    def status(self) -> str:
        return self.results[0].status

    @property
    def text(self) -> str:
        counts = Counter(result.status.replace("_", " ") for result in self.results)
        words = [status if len(self.results) == 1 else f"{count} {status}" for status, count in counts.items()]
        return ", ".join(words) + " (emulated)" * any(result.emulated for result in self.results)


@dataclass
class Matrix:
    columns: list[tuple[str, str]]
    """Backend and dtype."""
    rows: dict[str, dict[tuple[str, str], Cell]]


def severity(result: Result) -> int:
    return STATUSES.index(result.status)


def arrange(results: Sequence[Result]) -> Matrix:
    """Rows with failures come first."""
    files = {(result.suite, result.id.partition("::")[0]) for result in results}
    repeated = {suite for suite, count in Counter(suite for suite, _ in files).items() if count > 1}
    rows: dict[str, dict[tuple[str, str], Cell]] = {}
    for result in sorted(results, key=lambda result: (severity(result), result.id)):
        suite = f"{result.id.partition('::')[0]}::{result.suite}" if result.suite in repeated else result.suite
        cells = rows.setdefault(f"{suite}: {result.case}", {})
        cells.setdefault((result.backend_label, result.dtype), Cell([])).results.append(result)
    return Matrix(sorted({column for cells in rows.values() for column in cells}), rows)
