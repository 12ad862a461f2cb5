"""Results arranged by case and by backend, for the terminal, the page and Markdown alike."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from parity.reports.report import severity
from parity.results.model import FAILING, Result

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
        return self.results[0].status

    @property
    def text(self) -> str:
        counts = Counter(result.status.replace("_", " ") for result in self.results)
        words = [status if len(self.results) == 1 else f"{count} {status}" for status, count in counts.items()]
        return ", ".join(words) + " (emulated)" * any(result.emulated for result in self.results)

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

    @property
    def fails(self) -> bool:
        return any(cell.status in FAILING for cell in self.cells.values())


@dataclass
class Matrix:
    rows: list[Row]

    @property
    def columns(self) -> list[Column]:
        return _columns(self.rows)

    def split(self, most_columns: int) -> list[Matrix]:
        """Split by suite, since suites on different backends make one table wide and empty. Failing rows stay first."""
        if len(self.columns) <= most_columns:
            return [self] if self.rows else []
        parts: list[Matrix] = []
        for _, rows in itertools.groupby(self.rows, lambda row: row.fails):
            suites: dict[str, list[Row]] = {}
            for row in rows:
                suites.setdefault(row.suite, []).append(row)
            tables: list[tuple[set[Column], set[str]]] = []
            for suite, own in suites.items():
                needed = set(_columns(own))
                fits = (t for t in tables if len(t[0] | needed) <= max(most_columns, len(t[0])))
                if (table := next(fits, None)) is None:
                    tables.append(table := (set(), set()))
                table[0].update(needed)
                table[1].add(suite)
            parts += [Matrix([row for s in suites if s in names for row in suites[s]]) for _, names in tables]
        return parts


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
        row = rows.setdefault((suite, result.case), Row(suite, result.case, {}))
        row.cells.setdefault((result.backend_label, result.dtype), Cell([])).results.append(result)
    return Matrix(list(rows.values()))
