"""Calls of `parity.check` inside ordinary tests: giving them pytest's options, and collecting their results."""

import contextlib
import os
import shlex
import sys
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import pytest

from parity.current_test import PYTEST, RunningTest
from parity.plugin.options import FOR_WORKERS, OPTIONS
from parity.plugin.session import RESULT
from parity.progress import Progress

_MOST_CAPTURED_LINES = 5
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
        finally:
            PYTEST.test = outer

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report, test = (yield), PYTEST.test
        progress_of(item).clear()
        if report.failed and call.excinfo and call.excinfo.typename == "ParityFailure":
            report.sections = report.sections if item.config.get_verbosity() > 0 else _short_ones(report.sections)
        # A fixture may hand the test a result to look at.
        if test is not None and test.calls and not (call.when == "setup" and report.passed):
            raised = getattr(call.excinfo.value, "result", None) if call.excinfo else None
            report.parity_calls = [
                (_as_the_test_took_it(result, report, raised).to_dict(), bundle) for result, bundle in test.calls
            ]
            test.calls.clear()
        if test is not None and call.when == "teardown":
            test.names.clear()  # Another plugin may run the test again.
        return report


def _short_ones(sections: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """A compiler that fails may log hundreds of lines, which would bury the message."""
    counts = [len(text.splitlines()) for _, text in sections]
    return [
        (title, text if count <= _MOST_CAPTURED_LINES else f"Add -v to see these {count} lines.")
        for (title, text), count in zip(sections, counts, strict=True)
    ]


def _as_the_test_took_it(result: Any, report: pytest.TestReport, raised: object) -> Any:
    """A result that did not pass is a failure only if it may be what failed the test."""
    from parity.results.model import FAILING, Result

    is_the_cause = report.failed and (raised is result or not isinstance(raised, Result))
    if result.status not in FAILING or is_the_cause:
        return result
    why = (getattr(report, "wasxfail", "") or "").rstrip(". ") or "The test expects this call not to pass"
    return replace(result, status="known_fault", reason=f"{why}. {result.reason}", expected=True)
