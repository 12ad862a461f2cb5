"""Selects items, carries their results across xdist, and reports at the end."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Generator, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from parity.common.errors import suggest
from parity.common.progress import SLOW_SECONDS
from parity.plugin import bundles
from parity.plugin.options import FOR_WORKERS, OPTIONS

if TYPE_CHECKING:
    from parity.reports.autosave import Autosave
    from parity.results.parts import Failure
    from parity.results.result import Result
    from parity.search.item import Item

RESULT: pytest.StashKey[Result] = pytest.StashKey()
REPORTER = pytest.StashKey["Reporter"]()
NEXT_ITEM: pytest.StashKey[pytest.Item | None] = pytest.StashKey()
_UNREPORTED_CALLS = "parity_calls"
_COLOURS = {
    "passed": "green",
    "failed": "red",
    "error": "red",
    "inconclusive": "yellow",
    "skipped": "yellow",
    "known_fault": "purple",
    "expected": "purple",
}


def _is_of(result: Result, backends: tuple[str, ...]) -> bool:
    return result.backend in backends or result.backend_label in backends


def _as_reported(
    result: Result, report: pytest.TestReport, error: pytest.ExceptionInfo[BaseException] | None
) -> Result:
    """`result` with the status that pytest's marks and other plugins have left the item in."""
    mark = getattr(report, "wasxfail", None)
    if report.skipped and mark is None:
        assert isinstance(report.longrepr, tuple)
        return replace(result, status="skipped", reason=report.longrepr[2].removeprefix("Skipped: "))
    if report.skipped:
        if result.status == "known_fault":
            return result
        why = (mark or "").rstrip(". ") or "Marked xfail"
        return replace(result, status="known_fault", reason=f"{why}. {result.reason}".strip())
    if report.passed:
        return (
            result if mark is None else replace(result, notes=[f"Passed, though marked xfail. {mark}", *result.notes])
        )
    if error is None:  # A strict xfail mark.
        return replace(result, status="failed", reason=str(report.longrepr))
    if isinstance(error.value, pytest.FixtureLookupError):
        return replace(
            result, reason=f"A factory asks for {error.value.argname!r}, which is no dim, option or fixture."
        )
    if result.passed or not result.reason or report.when == "teardown":
        return replace(result, status="error", reason=error.exconly())
    # --runxfail makes a failure of a known fault.
    return replace(result, status="failed") if result.status == "known_fault" else result


def _machine(spec: Any) -> str:
    """What the xdist workers of one machine have in common."""
    return str(spec.ssh or spec.vagrant_ssh or spec.via or (spec.socket or "").rpartition(":")[0])


def _has_verdict(result: Result) -> bool:
    return result.status in ("passed", "failed") or (result.status == "known_fault" and result.failure is not None)


class Reporter:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._options = config, config.stash[OPTIONS]
        self._results: dict[str, Result] = {}
        self._problems: list[str] = []
        self._notice: str | None = None
        self._all_reached, self._has_started = True, False
        self._running: set[str] = set()
        self._autosave: Autosave | None = None
        # Of the processes that xdist or torchrun starts, only one reports.
        self._leads = not hasattr(config, "workerinput") and not (self._options.torchrun and os.environ["RANK"] != "0")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        config, options, spec = self._config, self._options, node.gateway.spec
        told = node.workerinput[FOR_WORKERS] = {
            "seed": options.seed,
            "replays": str(bundles.shown(bundles.folder_for(config, options.report), config)),
            "neighbours": sum(_machine(other) == _machine(spec) for other in node.nodemanager.specs),
        }
        if not spec.popen or spec.chdir:
            told["root"] = os.path.relpath(config.rootpath, config.invocation_params.dir)
        if isinstance(options.replay, Path):
            told["bundle"] = bundles.packed(options.replay)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        item.stash[NEXT_ITEM] = nextitem

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._all_reached &= error is None
        self.keep_calls(getattr(node, "workeroutput", {}).pop(_UNREPORTED_CALLS, ()))

    def pytest_sessionstart(self) -> None:
        if self._leads and self._options.report is not None:
            from parity.reports.files import DATA, PAGE, require_replaceable

            try:
                require_replaceable([self._options.report / DATA, self._options.report / PAGE])
            except OSError as error:
                raise pytest.UsageError(f"{error}. Give --parity-report another folder, or move that file.") from None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._all_reached &= not report.failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        options = self._options
        results = {item: item.stash[RESULT] for item in items if RESULT in item.stash}
        unwanted = [
            item
            for item, result in results.items()
            if (options.backend and not _is_of(result, options.backend))
            or (options.dtype and result.dtype not in options.dtype)
        ]
        if unwanted:
            self._config.hook.pytest_deselected(items=unwanted)
            items[:] = [item for item in items if item not in set(unwanted)]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        result = item.stash.get(RESULT, None)
        if result is None or (report.when == "teardown" and report.passed):
            return report
        if report.when == "setup" and report.passed:
            # This stands if the process dies before it can send the real result.
            result = replace(
                result, status="error", reason="The item did not finish: its process ended or was interrupted."
            )
        elif report.skipped and _is_of(result, self._options.require) and not _has_verdict(result):
            what = "xfailed with no verdict" if hasattr(report, "wasxfail") else "been skipped"
            why = _as_reported(result, report, call.excinfo).reason
            reason = f"--parity-require names {result.backend}, but this item would have {what}: {why}"
            result, report.outcome, report.longrepr = replace(result, status="failed", reason=reason), "failed", reason
            # pytest does not count a failure that carries this.
            vars(report).pop("wasxfail", None)
        else:
            result = _as_reported(result, report, call.excinfo)
        report.parity_result = result.to_dict()
        if bundles.UNSENT in item.stash:
            report.parity_bundle = item.stash[bundles.UNSENT]
            del item.stash[bundles.UNSENT]
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data, calls = getattr(report, "parity_result", None), getattr(report, "parity_calls", ())
        self._has_started = True
        getattr(self._config, "workeroutput", {}).pop(_UNREPORTED_CALLS, None)
        if not self._leads or not (data or calls) or self._only_lists_tests:
            return
        from parity.results.result import Result

        if data is not None:
            result = self._results[report.nodeid] = Result.from_dict(data)
            if bundle := vars(report).pop("parity_bundle", None):
                self._save(result, *bundle)
            (self._running.add if report.when == "setup" and report.passed else self._running.discard)(report.nodeid)
        self.keep_calls(vars(report).pop("parity_calls", ()))
        if self._options.report is not None:
            self._save_so_far(self._options.report)

    def keep_calls(self, calls: Sequence[tuple[dict[str, Any], Any]]) -> None:
        """Take in the results of calls of `check`, each with its bundle. An xdist worker sends them as it ends."""
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput.setdefault(_UNREPORTED_CALLS, []).extend(calls)
            return
        for fields, bundle in calls:
            from parity.results.result import Result

            self._has_started = True
            result = self._results[fields["id"]] = Result.from_dict(fields)
            if bundle and result.failure:
                self._move(result.failure, bundle[0])
                self._save(result, *bundle)
            if result.status == "skipped" and _is_of(result, self._options.require):
                self._problems.append(f"--parity-require names {result.backend}, but {result.id} was skipped.")

    @property
    def _only_lists_tests(self) -> bool:
        return any(getattr(self._config.option, name, False) for name in ("collectonly", "setuponly"))

    def _move(self, failure: Failure, bundle: str) -> None:
        """A call keeps its bundle in a temporary folder, for the test's own use. The report gets a copy."""
        folder = bundles.shown(bundles.folder_for(self._config, self._options.report), self._config)
        before, failure.replay = shlex.quote(failure.replay or bundle), str(folder / bundle)
        failure.command = failure.command and failure.command.replace(before, shlex.quote(failure.replay))

    def on_progress(self, item: Item, news: str, so_far: Result) -> None:
        """An item may run for long after it has found something, so that is shown, and kept if it is interrupted."""
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_UNREPORTED_CALLS] = [(so_far.to_dict(), None)]
        if not self._leads:
            return
        terminal, capture = map(self._config.pluginmanager.get_plugin, ("terminalreporter", "capturemanager"))
        if terminal is not None and so_far.seconds > SLOW_SECONDS:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                terminal.write_line(f"{item.case.name}: {news}")
        for nodeid in self._running:
            self._results[nodeid] = so_far
        if self._options.report is not None:
            self._save_so_far(self._options.report)

    def _save_so_far(self, folder: Path) -> None:
        from parity.reports.autosave import Autosave
        from parity.reports.files import environment

        self._autosave = self._autosave or Autosave(folder, environment(self._options.seed))
        finished = [result for name, result in self._results.items() if name not in self._running]
        self._autosave.save(finished, [self._results[name] for name in self._running])

    def _save(self, result: Result, name: str, files: bundles.Files) -> None:
        from parity.reports.files import write_bundle

        folder = bundles.folder_for(self._config, self._options.report)
        try:
            write_bundle(folder / Path(name).name.lstrip("."), files)
        except OSError as error:
            result.notes.append(f"No replay bundle could be saved in {folder}: {error}")

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        options, results = self._options, list(self._results.values())
        if not self._leads or self._only_lists_tests:
            return
        cut_short = (
            exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR)
            or session.shouldfail
            or session.shouldstop
        )
        if not cut_short:
            self._problems += self._unmet(results)
        if options.report is not None and not self._has_started and (options.report / "report.json").exists():
            self._notice = f"No test ran, so the report in {options.report} is still that of an earlier run."
        elif options.report is not None:
            from parity.reports.files import environment, write_report

            try:
                complete = self._all_reached and not cut_short
                page = write_report(options.report, results, environment(options.seed), complete=complete)
                self._notice = f"Report: {page}"
            except OSError as error:
                self._problems.append(
                    f"The report could not be written to {options.report}: {error}. Free some space or choose another "
                    "folder."
                )
        if self._problems and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _unmet(self, results: list[Result]) -> list[str]:
        """A misspelled backend would otherwise select or require nothing, and the run would stay green."""
        options, problems = self._options, []
        ran = {name for result in results for name in (result.backend, result.backend_label)}
        if {*options.require, *options.backend} <= ran:
            return []
        known = sorted(ran | set(metadata.entry_points(group="parity.backends").names))
        for option, names in (("require", options.require), ("backend", options.backend)):
            for name in names:
                if name not in (ran if option == "require" else known):
                    hint = "Check the paths and filters that select items." if name in known else suggest(name, known)
                    problems.append(f"--parity-{option} names {name!r}, but no item of that backend ran. {hint}")
        return problems

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self._results or self._problems or self._notice):
            return
        terminalreporter.section(f"parity (seed {self._options.seed})")
        if self._results:
            import shutil

            from parity.reports.terminal import summary

            width = shutil.get_terminal_size().columns
            for line in summary(list(self._results.values()), width, self._config.get_verbosity() > 0):
                for text, status in line:
                    terminalreporter.write(text, **({_COLOURS[status]: True} if status else {}))
                terminalreporter.write("\n")
        for problem in self._problems:
            terminalreporter.write_line(problem, red=True)
        if self._notice:
            terminalreporter.write_line(self._notice)
