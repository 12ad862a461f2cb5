"""Calls of `parity.check` inside ordinary tests: giving them pytest's options, and collecting their results."""

import contextlib
import os
import shlex
import sys
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import pytest

from parity.common.current_test import PYTEST, Call, RunningTest
from parity.common.progress import Progress
from parity.plugin.options import FOR_WORKERS, OPTIONS
from parity.plugin.session import REPORTER, RESULT

_MOST_CAPTURED_LINES = 5
_IGNORED = (
    "parity.check returned a result that did not pass, and the test never looked at it. Call parity.assert_parity "
    "instead, or assert on the result."
)
_PROGRESS = pytest.StashKey[Progress]()


def command_for(item: pytest.Item, *options: str) -> str:
    """The command that runs this item alone, with those of the named `options` that were given."""
    config, (file, _, names) = item.config, item.nodeid.partition("::")
    if root := getattr(config, "workerinput", {}).get(FOR_WORKERS, {}).get("root"):
        file = os.path.normpath(os.path.join(root, file))
    else:
        file = os.path.relpath(item.path, config.invocation_params.dir)
    kept = [f"--parity-limit={limit}" for limit in config.getoption("parity_limit") or ()]
    for name in options:
        if config.getoption(f"parity_{name}"):
            value = getattr(config.stash[OPTIONS], name)
            kept.append(f"--parity-{name.replace('_', '-')}={f'{value:g}' if isinstance(value, float) else value}")
    return shlex.join(["pytest", f"{file}::{names}" if names else file, *kept])


def progress_of(item: pytest.Item) -> Progress:
    """It writes past pytest's capture. xdist's workers share one terminal, so they write whole lines."""

    def write(text: str) -> None:
        capture = item.config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            print(text, end="", file=sys.stderr, flush=True)

    terminal = item.config.pluginmanager.get_plugin("terminalreporter")
    in_place = terminal is not None and bool(terminal.isatty) and not hasattr(item.config, "workerinput")
    return item.stash.setdefault(_PROGRESS, Progress(write, in_place, is_mid_line=True))


class Calls:
    def __init__(self) -> None:
        self._waiting: list[Call] = []
        """The failing calls of shared fixtures, which a later test may yet look at."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        options, outer = item.config.stash[OPTIONS], PYTEST.test
        test = RunningTest(
            item.nodeid,
            command_for(item, "timeout", "seed", "max_floor"),
            *(options.seed, options.timeout, options.max_floor, options.examples, options.replay),
            keeps_bundles=options.report is not None,
            is_verbose=item.config.get_verbosity() > 0,
            on_step=progress_of(item).step,
        )
        PYTEST.test = None if RESULT in item.stash else test
        try:
            return (yield)
        except BaseException:
            # After Ctrl-C, pytest makes no report of the running test.
            finished = [(call.result.to_dict(), call.bundle) for call in (*self._waiting, *test.calls)]
            item.config.stash[REPORTER].keep_calls(finished)
            raise
        finally:
            PYTEST.test = outer

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        calls = PYTEST.test.calls if PYTEST.test and fixturedef.scope != "function" else []
        earlier = len(calls)
        value = yield
        for call in calls[earlier:]:
            call.fixture = call.fixture or fixturedef
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        for call in (*self._waiting, *(PYTEST.test.calls if PYTEST.test else ())):
            call.fixture = None if call.fixture is fixturedef else call.fixture

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report, test = (yield), PYTEST.test
        progress_of(item).clear()
        if report.failed and call.excinfo and call.excinfo.typename == "ParityFailure":
            report.sections = report.sections if item.config.get_verbosity() > 0 else _short_ones(report.sections)
        # A fixture may hand the test a result to look at.
        if not (call.when == "setup" and report.passed):
            self._report(test.calls if test else [], report, call.excinfo.value if call.excinfo else None)
        if test is not None and call.when == "teardown":
            test.names.clear()  # Another plugin may run the test again.
        return report

    def _report(self, new: list[Call], report: pytest.TestReport, raised: BaseException | None) -> None:
        """Put the calls into the test's report, and fail the test for one that did not pass and that it ignored."""
        if not (calls := [*self._waiting, *new]):
            return
        new.clear()
        printed = "".join(text for _, text in report.sections)
        unseen = [call for call in calls if call.result.fails and not call.looks.count(printed)]
        self._waiting = [call for call in unseen if call.fixture is not None]
        report.parity_calls = [  # type: ignore[attr-defined]
            ((call.result if call in unseen else _as_the_test_took_it(call, report, raised)).to_dict(), call.bundle)
            for call in calls
            if call not in self._waiting
        ]
        ignored = [call.result for call in unseen if call.fixture is None]
        if ignored and not report.failed:
            report.outcome = "failed"
            report.longrepr = "\n\n".join([_IGNORED, *map(str, ignored)])
            vars(report).pop("wasxfail", None)  # pytest does not count a failure that carries this.


def _short_ones(sections: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """A compiler that fails may log hundreds of lines, which would bury the message."""
    counts = [len(text.splitlines()) for _, text in sections]
    return [
        (title, text if count <= _MOST_CAPTURED_LINES else f"Add -v to see these {count} lines.")
        for (title, text), count in zip(sections, counts, strict=True)
    ]


def _as_the_test_took_it(call: Call, report: pytest.TestReport, raised: BaseException | None) -> Any:
    """A result that the test has looked at is a failure only if it may be what failed the test."""
    result = call.result
    is_about_another = type(raised).__name__ == "ParityFailure" and vars(raised)["result"] is not call.returned
    if not result.fails or (report.failed and not is_about_another):
        return result
    if report.skipped and (mark := getattr(report, "wasxfail", None)) is not None:
        why = mark.rstrip(". ") or "Marked xfail"
        return replace(result, status="known_fault", reason=f"{why}. {result.reason}", expected=True)
    return replace(result, expected=True)
