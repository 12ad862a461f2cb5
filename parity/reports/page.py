"""The report as one HTML file that needs nothing else."""

import base64
import functools
import gzip
import hashlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from parity.common import margins
from parity.reports import charts
from parity.reports.changes import KINDS, Change
from parity.reports.matrix import Matrix, arrange, short
from parity.reports.report import (
    OUTCOMES,
    Report,
    by_backend,
    counted,
    doubtful,
    outcome,
    reasons_to_skip,
    severity,
    tally,
    where_it_ran,
)
from parity.results import text
from parity.results.parts import Failure
from parity.results.result import Result

# The worst results are plain HTML, which any viewer shows. After MOST_PLAIN characters the rest are compressed, and the
# page unpacks one when it is opened. After MOST_PACKED compressed bytes, pictures and tables are left out too.
MOST_PLAIN = 1_000_000
MOST_PACKED = 4_000_000
_PACK = 50
_MOST_ROWS, _MOST_COLUMNS = 60, 7
_MOST_OPEN = 10


@dataclass
class _Bodies:
    """What each result shows when it is opened."""

    plain: list[str] = field(default_factory=list)
    packs: list[str] = field(default_factory=list)


def render(report: Report, changes: Mapping[str, Sequence[Change]] | None = None) -> str:
    """`changes` are those since a baseline, if there is one."""
    parts = arrange(report.results).split(_MOST_COLUMNS)
    tables = [Matrix(part.rows[i : i + _MOST_ROWS]) for part in parts for i in range(0, len(part.rows), _MOST_ROWS)]
    results = _in_order(tables)
    script = resources.files("parity.reports").joinpath("templates/report.js").read_text(encoding="utf-8")
    templates, anchors = _templates(), _anchors(results)
    body = templates.get_template("result.html").module.body  # type: ignore[attr-defined]
    return templates.get_template("page.html").render(
        report=report,
        results=results,
        tables=tables,
        counts=tally(results),
        backends=by_backend(results),
        skips=_skips(results),
        index=(index := _packed([_searchable(result) for result in results])),
        bodies=_bodies(results, lambda result, full: body(result, anchors[id(result)], full), len(index)),
        pack_size=_PACK,
        opened=sum(result.fails for result in results[:_MOST_OPEN]),
        anchor=anchors,
        changes=changes,
        new={id(change.result) for change in (changes or {}).get("failure", ())},
        choices={name: sorted({getattr(r, name) for r in results}) for name in ("dtype", "job")}
        | {"backend_label": sorted({name for r in results for name in (r.backend, r.backend_label)})},
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


class DisplayedResult(Result):
    """What `check` returns, which a notebook shows with its diagnosis and its pictures."""

    def _repr_html_(self) -> str:
        return _templates().get_template("alone.html").render(result=self)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("parity.reports", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Callable[..., Any]] = {
        "percent": text.percent,
        "example": text.example_text,
        "tensor": text.title,
        "without_bundle": text.command_without_bundle,
        "times": charts.times,
        "of_budget": charts.of_budget,
        "short": short,
        "breakable": _breakable,
        "tally": tally,
        "doubtful": doubtful,
        "where_it_ran": where_it_ran,
        "outcome": outcome,
        "identity": id,
        "fact": _fact,
        "emulation": _emulation,
    }
    templates.filters |= filters
    templates.globals.update(charts=charts, counted=counted, caveats=caveats, OUTCOMES=OUTCOMES, KINDS=KINDS)
    return templates


def caveats(results: Sequence[Result]) -> list[str]:
    """List the reasons why these results, which share an outcome, prove less than that outcome suggests."""
    floors = [result.detection_floor or 0 for result in results if result.is_blind]
    weak = f"floor {max(floors):.0%}" if floors and max(floors) > margins.SHARP_FLOOR else "gradients unseen"
    return [
        *(["emulated"] if any(result.emulated and not result.passed for result in results) else []),
        *(["partly checked"] if any(result.is_partial for result in results) else []),
        *([f"weak: {weak}"] if floors else []),
    ]


def _skips(results: Sequence[Result]) -> dict[str, list[Result]]:
    """By their reason, the commonest first."""
    groups: dict[str, list[Result]] = {reason: [] for reason, _ in reasons_to_skip(results)}
    for result in results:
        if result.status == "skipped":
            groups[result.reason].append(result)
    return groups


def _emulation(result: Result) -> str:
    """An earlier release stored only that something was emulated, and a case need not say what."""
    return result.emulation or f"The candidate of {result.case} is an emulation, on {result.device}"


def _fact(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _breakable(name: str) -> Markup:
    """A long name may wrap after an underscore, a dot or a slash, and nowhere within a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[_./:\[])", name))


def _searchable(result: Result) -> str:
    failure = result.failure or Failure()
    words = [
        result.id,
        result.reason,
        result.floor_at,
        *result.unseen,
        *failure.modules,
        *result.notes,
        result.emulation,
    ]
    words += [part for gap in result.not_checked.items() for part in gap]
    words += [part for finding in failure.findings for part in (finding.kind, finding.text)]
    return " ".join(dict.fromkeys([*words, *(comparison.tensor for comparison in failure.comparisons)])).lower()


def _packed(texts: Sequence[str]) -> str:
    return base64.b64encode(gzip.compress(json.dumps(texts).encode(), compresslevel=6, mtime=0)).decode()


def _in_order(tables: Sequence[Matrix]) -> list[Result]:
    """The worst first, and otherwise as the tables read, so that the results behind one link are neighbours."""
    cells = (cell for table in tables for row in table.rows for _, cell in sorted(row.cells.items()))
    return sorted((result for cell in cells for result in cell.results), key=severity)


def _anchors(results: Sequence[Result]) -> dict[int, str]:
    """A result keeps its anchor from run to run, so that links to it last."""
    anchors, uses = {}, Counter[str]()
    for result in results:
        name = hashlib.sha256(f"{result.job}\n{result.id}".encode(errors="replace")).hexdigest()[:8]
        uses[name] += 1
        anchors[id(result)] = f"r{name}" + (f"-{uses[name]}" if uses[name] > 1 else "")
    return anchors


def _bodies(results: Sequence[Result], body: Callable[[Result, bool], str], spent: int) -> _Bodies:
    bodies, rest, size = _Bodies(), iter(results), 0
    while size < MOST_PLAIN and (result := next(rest, None)) is not None:
        bodies.plain.append(body(result, True))
        size += len(bodies.plain[-1])
    size = spent
    while pack := list(itertools.islice(rest, _PACK)):
        bodies.packs.append(_packed([body(result, size < MOST_PACKED) for result in pack]))
        size += len(bodies.packs[-1])
    return bodies
