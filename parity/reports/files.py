"""Reading and writing `report.json` and `index.html`."""

import contextlib
import datetime
import json
import math
import os
import platform
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from parity.common.errors import InvalidArgument
from parity.common.scratch import make_private, replay_folder
from parity.reports.page import render
from parity.reports.report import Report
from parity.results.migrations import upgraded_result
from parity.results.plain import from_plain, to_plain
from parity.results.result import Result

SCHEMA = 1
DATA, PAGE = "report.json", "index.html"
# How the two files have begun in every release. A formatter may have changed the white space, or sorted the keys.
_OUR_START = re.compile(
    rb'\W*schema": ?\d+,\s*"complete": ?\w+,\s*"environment"|\W*complete": ?\w+,\s*"environment".*"pytest-parity"'
    rb'|\s*<!doctype html>.*<meta http-equiv="Content-Security-Policy"[^>]*>\s*<title>Parity: ',
    re.DOTALL,
)
_PACKAGES = ("pytest-parity", "torch", "transformers", "hivemind", "triton", "numpy", "hypothesis", "pytest")


def environment(seed: int) -> dict[str, Any]:
    facts = {
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "seed": seed,
        "python": platform.python_version(),
        "platform": platform.platform(),
    }
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def write_report(folder: Path, results: Sequence[Result], facts: Mapping[str, Any], complete: bool) -> Path:
    """Write both files for one run, and return the page's path. `complete` is False for a run that was cut short."""
    # The page is made from what the file holds, so that `parity report` makes the same page from the file.
    stored = [Result.from_dict(result.to_dict()) for result in results]
    report = Report(complete=complete, environment=dict(facts), results=stored)
    write_files({folder / DATA: as_json(report), folder / PAGE: render(report)})
    return folder / PAGE


def as_line(result: Result) -> str:
    return json.dumps(result.to_dict(), allow_nan=False)


def as_json(report: Report, line: Callable[[Result], str] = as_line) -> str:
    """Write one result per line, which suits grep and diff."""
    head = {"schema": SCHEMA, "complete": report.complete, "environment": report.environment}
    head |= {"jobs": report.jobs} if report.jobs else {}
    fields = [f'"{name}": {json.dumps(to_plain(value), allow_nan=False)}' for name, value in head.items()]
    results = sorted(report.results, key=lambda result: (result.id, result.job))
    lines = ",\n".join(map(line, results))
    return "{" + ",\n".join([*fields, f'"results": [\n{lines}\n]']) + "}\n"


def require_replaceable(paths: Iterable[Path]) -> None:
    """Raise a FileExistsError if one of these files is there, and is not a report's. An empty one holds nothing."""
    for path in paths:
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(4096)
            if start and not _OUR_START.match(start):
                raise FileExistsError(f"{path} was not written by pytest-parity, and would be lost")


def require_writable(folder: Path) -> None:
    """Raise an OSError if the report cannot go there. Finding out afterwards would lose the run."""
    require_replaceable([folder / DATA, folder / PAGE])
    tempfile.TemporaryFile(dir=next(part for part in (folder, *folder.parents) if part.exists())).close()


def write_files(contents: Mapping[Path, str]) -> None:
    """Write all the files in full before any replaces an earlier one. Concurrent runs take turns at the replacing."""
    require_replaceable(contents)
    drafts = {path: path.with_name(f".{path.name}.{secrets.token_hex(4)}") for path in contents}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(contents[path], encoding="utf-8", errors="replace")
        with _locked(next(iter(contents)).parent):
            for path, draft in drafts.items():
                draft.replace(path)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def write_bundle(target: Path, files: Mapping[str, bytes]) -> None:
    """Make the folder `target`, whole or not at all."""
    if target.parent == replay_folder():
        make_private(target.parent)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        (draft := Path(scratch, "bundle")).mkdir()
        for name, data in files.items():
            (draft / Path(name).name).write_bytes(data)
        with _locked(target.parent):
            shutil.rmtree(target, ignore_errors=True)
            draft.rename(target)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder if the file system has locks. Without a lock, each single file is still replaced atomically."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


def read_report(path: Path) -> Report:
    try:
        data = json.loads(path.read_bytes(), parse_float=_finite, parse_constant=_finite)
    except OSError as error:
        raise InvalidArgument(
            f"{path} cannot be read: {error.strerror}. Give the {DATA} that pytest --parity-report wrote."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"{path} is truncated or is not JSON ({error}). Give a whole {DATA}, or run its job again."
        ) from None
    if not (isinstance(data, dict) and type(data.get("schema")) is int and data["schema"] >= 1):
        raise InvalidArgument(f"{path} is not a parity report: it has no schema number. Give a {DATA}.")
    if data["schema"] > SCHEMA:
        raise InvalidArgument(
            f"{path} has schema {data['schema']}, newer than the schema {SCHEMA} that this pytest-parity reads. "
            "Upgrade pytest-parity."
        )
    where = ""
    try:
        report = from_plain(Report, {"environment": {}, **data, "results": []})
        where = "results: "
        for number, result in enumerate(from_plain(list[Any], data.get("results")), start=1):
            where = f"result {number}: "
            report.results.append(Result.from_dict(upgraded_result(result)))
    except ValueError as error:
        raise InvalidArgument(f"{path} is damaged ({where}{error}). Run its job again.") from None
    return report
