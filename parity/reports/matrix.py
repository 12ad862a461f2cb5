"""Results arranged by case and by backend, for the terminal, the page and Markdown alike."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from parity.reports.report import OUTCOMES, outcome, severity
from parity.results.result import Result

Column = tuple[str, str]
"""Backend and dtype."""
_SHORT = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}


def short(dtype: str) -> str:
    return _SHORT.get(dtype, dtype)


@dataclass
class Cell:
    """The results of one case on one backend and dtype: one per grid point and job, the worst first."""

    results: list[Result]

    @property
    def status(self) -> str:
        return outcome(self.results[0]) if self.results[0].expected else self.results[0].status

    @property
    def text(self) -> str:
        counts = Counter(OUTCOMES[outcome(r) if r.expected else r.status] for r in self.results)
        words = [status if len(self.results) == 1 else f"{count} {status}" for status, count in counts.items()]
        return ", ".join(words) + (" (emulated)" if any(result.emulated for result in self.results) else "")

    def groups(self) -> list[list[Result]]:
        """The results of each outcome."""
        return [list(group) for _, group in itertools.groupby(self.results, severity)]


@dataclass
class Row:
    suite: str
    case: str
    cells: dict[Column, Cell]

    @property
    def name(self) -> str:
        return f"{self.suite}: {self.case}"


@dataclass
class Matrix:
    rows: list[Row]

    @property
    def columns(self) -> list[Column]:
        return _columns(self.rows)

    def split(self, most_columns: int) -> list[Matrix]:
        """A table for each suite, with only its own columns. Tables with failures come first.

        Cases of one suite that run on other backends get a table of their own, and one that is too wide is continued.
        """
        groups: dict[tuple[str, frozenset[str]], list[Row]] = {}
        for row in self.rows:
            groups.setdefault((row.suite, frozenset(backend for backend, _ in row.cells)), []).append(row)
        tables = []
        for rows in groups.values():
            columns = _columns(rows)
            width = -(-len(columns) // -(-len(columns) // most_columns))
            for start in range(0, len(columns), width):
                own = columns[start : start + width]
                parts = (Row(row.suite, row.case, {c: row.cells[c] for c in own if c in row.cells}) for row in rows)
                tables.append(Matrix([row for row in parts if row.cells]))
        return tables


def _columns(rows: Iterable[Row]) -> list[Column]:
    order = {dtype: place for place, dtype in enumerate(_SHORT)}
    found = {column for row in rows for column in row.cells}
    return sorted(found, key=lambda column: (column[0], order.get(column[1], len(order)), column[1]))


def arrange(results: Sequence[Result]) -> Matrix:
    """Rows with failures come first."""
    files = {(result.suite, result.id.partition("::")[0]) for result in results if "::" in result.id}
    repeated = {suite for suite, count in Counter(suite for suite, _ in files).items() if count > 1}
    rows: dict[tuple[str, str], Row] = {}
    for result in sorted(results, key=lambda result: (severity(result), result.id, result.job)):
        suite = f"{result.id.partition('::')[0]}::{result.suite}" if result.suite in repeated else result.suite
        file, _, test = result.id.partition("::")
        # Calls of `check` go by the file and the name of their test.
        suite, case = (file, test) if result.suite == "check" and test and file != "check" else (suite, result.case)
        row = rows.setdefault((suite, case), Row(suite, case, {}))
        row.cells.setdefault((result.backend_label, result.dtype), Cell([])).results.append(result)
    return Matrix(list(rows.values()))
