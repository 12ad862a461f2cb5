"""Writes the report while the run goes on, so that a run which is killed or crashes leaves its results too."""

import contextlib
import functools
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from parity.reports.files import DATA, PAGE, as_json, as_line, write_files
from parity.reports.page import render
from parity.reports.report import Report
from parity.results.result import Result

# If rendering the page takes longer than _QUICK_SECONDS, the next rendering waits for _PAUSE times as long as it took.
_QUICK_SECONDS, _PAUSE = 0.05, 100


class Autosave:
    def __init__(self, folder: Path, facts: Mapping[str, Any]) -> None:
        self._folder, self._facts = folder, dict(facts)
        self._lines: dict[int, tuple[Result, str]] = {}
        self._next_page = 0.0

    def save(self, finished: Sequence[Result], running: Sequence[Result] = ()) -> None:
        """`running` holds the results to report for the items in progress, in case the run goes no further."""
        report = functools.partial(Report, complete=False, environment=self._facts)
        results = [*finished, *running]
        self._lines = {id(result): self._lines.get(id(result)) or (result, as_line(result)) for result in results}
        files = {self._folder / DATA: as_json(report(results=results), lambda result: self._lines[id(result)][1])}
        if time.monotonic() >= self._next_page:
            started = time.thread_time()
            # The page may be stale when the run is killed, so it leaves out running items, lest it blame the wrong one.
            files[self._folder / PAGE] = render(report(results=list(finished)))
            took = time.thread_time() - started
            self._next_page = time.monotonic() + _PAUSE * took * (took > _QUICK_SECONDS and len(finished) > 20)
        # If writing fails, the last write at the end of the run reports it.
        with contextlib.suppress(OSError):
            write_files(files)
