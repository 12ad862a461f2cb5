"""`report.json` and `index.html`."""

from __future__ import annotations

import datetime
import json
import os
import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from parity.reports.matrix import arrange, severity
from parity.results import text
from parity.results.model import Result

SCHEMA = 1
_PACKAGES = ("pytest-parity", "torch", "transformers", "numpy", "hypothesis", "pytest")


def environment(seed: int) -> dict[str, Any]:
    versions = {}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {
        "created": created,
        "seed": seed,
        "python": platform.python_version(),
        "platform": platform.platform(),
        **versions,
    }


def write_report(folder: Path, results: Sequence[Result], facts: Mapping[str, Any], complete: bool) -> Path:
    """Write both files, and return the page's path. `complete` is False for a run that was cut short."""
    results = sorted(results, key=lambda result: result.id)
    report = {
        "schema": SCHEMA,
        "complete": complete,
        "environment": dict(facts),
        "results": [r.to_dict() for r in results],
    }
    contents = {
        "report.json": json.dumps(report, indent=1, allow_nan=False),
        "index.html": _page(results, facts, complete),
    }
    folder.mkdir(parents=True, exist_ok=True)
    # Both are written in full before either replaces an earlier report.
    drafts = {name: folder / f".{name}.{os.getpid()}" for name in contents}
    try:
        for name, draft in drafts.items():
            draft.write_text(contents[name], encoding="utf-8", errors="replace")
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    return folder / "index.html"


def _page(results: Sequence[Result], facts: Mapping[str, Any], complete: bool) -> str:
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("parity.reports", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"percent": text.percent, "example": text.example_text, "tensor": text.title}
    ordered = sorted(results, key=severity)
    return templates.get_template("report.html").render(
        results=ordered,
        anchors={result.id: f"r{number}" for number, result in enumerate(ordered)},
        counts=Counter(result.status for result in ordered),
        matrix=arrange(results),
        environment=facts,
        complete=complete,
    )
