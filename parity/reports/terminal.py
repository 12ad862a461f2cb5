"""The summary that ends a run: a line for each backend, then the failures and the weak and partial passes."""

import textwrap
from collections.abc import Iterator, Sequence

from parity.reports.matrix import arrange, short
from parity.reports.report import by_backend, counted, reasons_to_skip, severity, tally, where_it_ran
from parity.results.result import Result

_MOST_FAILURES, _MOST_OTHERS = 10, 5

Line = list[tuple[str, str | None]]
"""Pieces of text, each with the status that colours it."""


def summary(results: Sequence[Result], width: int, verbose: bool = False) -> Iterator[Line]:
    """If `verbose`, the whole matrix comes first, and no list is cut short."""
    if verbose:
        yield from _matrix(results, width)
    groups = by_backend(results)
    for backend, own in groups.items():
        line: Line = [(backend.ljust(max(map(len, groups)) + 2), None)]
        for name, count in tally(own).items():
            line += [
                ((", " if len(line) > 1 else ""), None),
                (counted(name, count), "passed" if name == "emulated" else name),
            ]
        place = where_it_ran(own)
        yield [*line, ((f", on {place}" if any(result.status != "skipped" for result in own) else ""), None)]

    def some(lines: Sequence[str], most: int, status: str | None) -> Iterator[Line]:
        yield from ([(line, status)] for line in lines[: None if verbose else most])
        if not verbose and lines[most:]:
            yield [(f"  And {len(lines) - most} more, which -v lists.", None)]

    failing = sorted((r for r in results if r.fails), key=lambda r: (severity(r), r.id))
    causes = [
        f"{r.status.upper()} {r.id}: {textwrap.shorten(r.gist, max(width, 100), placeholder='...')}" for r in failing
    ]
    yield from some(causes, _MOST_FAILURES, "failed")
    if weak := sorted((r for r in results if r.is_blind), key=lambda r: (-(r.detection_floor or 0), r.id)):
        yield [(f"{counted('weak', len(weak))}, where a large error could have gone unnoticed:", "inconclusive")]
        yield from some([f"  {result.id}: {result.weakness}" for result in weak], _MOST_OTHERS, None)
    if partial := sorted((r for r in results if r.is_partial), key=lambda r: r.id):
        yield [(f"{counted('partial', len(partial))}, where something could not be checked:", "inconclusive")]
        yield from some([f"  {r.id}: {'; '.join(r.not_checked)}" for r in partial], _MOST_OTHERS, None)
    skips = [
        f"Skipped: {reason}" + (f" ({count} items)" if count > 1 else "") for reason, count in reasons_to_skip(results)
    ]
    yield from some(skips, _MOST_OTHERS, "skipped")


def _matrix(results: Sequence[Result], width: int) -> Iterator[Line]:
    matrix = arrange(results)
    rows = {row.name: row.cells for row in matrix.rows}
    first = max(len(name) for name in ("case", *rows))
    titles = {column: f"{column[0]} {short(column[1])}" for column in matrix.columns}
    widths = {c: 2 + max(len(titles[c]), *(len(row[c].text) for row in rows.values() if c in row)) for c in titles}
    # Backends that do not fit side by side continue in another table below.
    tables: list[list[tuple[str, str]]] = [[]]
    for backend in dict.fromkeys(backend for backend, _ in titles):
        columns = [column for column in titles if column[0] == backend]
        if tables[-1] and first + sum(widths[column] for column in tables[-1] + columns) > width:
            tables.append([])
        tables[-1] += columns
    for columns in tables:
        yield [("case".ljust(first), None), *((titles[column].rjust(widths[column]), None) for column in columns)]
        for name, row in rows.items():
            if any(column in row for column in columns):
                cells = [(row[c].text, row[c].status) if c in row else ("-", None) for c in columns]
                yield [
                    (name.ljust(first), None),
                    *((text.rjust(widths[c]), status) for c, (text, status) in zip(columns, cells, strict=True)),
                ]
        yield []
