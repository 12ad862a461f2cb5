"""The table that ends a pytest run."""

from collections.abc import Iterator, Sequence

from parity.reports.matrix import arrange, short
from parity.results.model import BLIND_FLOOR, Result
from parity.results.text import percent

_MOST_WARNINGS = 10

Line = list[tuple[str, str | None]]
"""Pieces of text, each with the status that colours it."""


def summary(results: Sequence[Result], width: int) -> Iterator[Line]:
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
    for reason in dict.fromkeys(result.reason for result in results if result.status == "skipped"):
        yield [(f"Skipped: {reason}", "skipped")]
    blind = sorted((result for result in results if result.is_blind), key=lambda r: (-(r.detection_floor or 0), r.id))
    if blind:
        yield [(f"Warning: {len(blind)} passed with a detection floor above {percent(BLIND_FLOOR)}:", "inconclusive")]
    for result in blind[:_MOST_WARNINGS]:
        worst = max(
            (t for t in result.tensors if t.allowed and min(t.allowed, 1.0) == result.detection_floor),
            key=lambda t: -(t.allowed or 0),
            default=None,
        )
        yield [(f"  {percent(result.detection_floor)}{f' in {worst.tensor}' if worst else ''}: {result.id}", None)]
