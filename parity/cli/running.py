"""Runs a command's suites, with progress on stderr, results on stdout, and the plugin's report."""

import argparse
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from parity.cli import FAILED, NO_VERDICT, PASSED
from parity.common.errors import InvalidArgument, ReplayError
from parity.common.progress import on_stderr
from parity.reports.autosave import Autosave
from parity.reports.files import environment, require_writable, write_report
from parity.reports.terminal import summary
from parity.results.result import Result
from parity.search.item import Item, Settings
from parity.search.replay import load_replay
from parity.search.suite import Suite


def say(item: Item, text: str) -> None:
    print(f"{item.label}: {text}", file=sys.stderr, flush=True)


def run_suites(
    name: str,
    suites: Sequence[Suite],
    arguments: argparse.Namespace,
    prepare: Callable[[Item], None] | None = None,
    update: bool = False,
) -> int:
    """Return the exit status. `prepare` sees every item before any runs, and may end the command."""
    folder, seen = arguments.report.expanduser(), Counter[str]()
    items = [(suite, item) for suite in suites for group in suite.items(name, name, seen) for item in group]
    if isinstance(arguments.replay, Path):
        items = _of_bundle(items, arguments.replay)
    try:
        require_writable(folder)
    except OSError as error:
        raise InvalidArgument(
            f"The report cannot be written to {folder}: {error.strerror or error}. Choose another folder with --report."
        ) from None
    results: list[Result] = []
    running: list[Result] = []
    autosave = Autosave(folder, environment(arguments.seed))

    progress = on_stderr(at_once=True)

    def on_progress(item: Item, news: str, so_far: Result) -> None:
        running[:] = [so_far]
        autosave.save([*results, so_far])
        progress.clear()
        say(item, news)

    settings = Settings(
        timeout=arguments.timeout,
        seed=arguments.seed,
        replay=arguments.replay,
        update=update,
        replay_folder=folder / "replays",
        command=shlex.join(["parity", *arguments.argv]),
        on_step=progress.step,
        on_progress=on_progress,
    )
    for _, item in items:
        if prepare is not None:
            prepare(item)
    try:
        for suite, item in items:
            if prepare is None:
                say(item, "loading")
            results.append(suite.run(item, settings))
            running.clear()
            progress.clear()
            autosave.save(results)
            print(_message(results[-1], arguments.verbose), flush=True)
    except KeyboardInterrupt:
        if not any(result.status == "failed" for result in (*results, *running)):
            raise
        print("parity: interrupted", file=sys.stderr)
    finally:
        progress.clear()
        for result in running:
            print(_message(result, arguments.verbose))
        if results or running:
            _report([*results, *running], folder, arguments, complete=len(results) == len(items))
    statuses = {result.status for result in (*results, *running)}
    return FAILED if "failed" in statuses else PASSED if statuses == {"passed"} else NO_VERDICT


def _of_bundle(items: list[tuple[Suite, Item]], bundle: Path) -> list[tuple[Suite, Item]]:
    stored = load_replay(bundle).id
    if not (chosen := [(suite, item) for suite, item in items if item.id == stored]):
        raise ReplayError(f"{bundle} holds an example of {stored}. Run the command that its failure printed.")
    return chosen


def _message(result: Result, verbose: bool) -> str:
    return f"{result.describe() if verbose else result}\n"


def _report(results: Sequence[Result], folder: Path, arguments: argparse.Namespace, complete: bool) -> None:
    try:
        page = write_report(folder, results, environment(arguments.seed), complete=complete)
    except OSError as error:
        raise InvalidArgument(
            f"The report could not be written to {folder}: {error}. Free some space, or choose another with --report."
        ) from None
    if len(results) > 1:
        for line in summary(results, shutil.get_terminal_size().columns, arguments.verbose):
            print("".join(text for text, _ in line))
    print(f"Report: {page}")
