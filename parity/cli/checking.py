"""`parity check`: running its suite, with progress on stderr, results on stdout, and the plugin's report."""

import argparse
import dataclasses
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from parity.cli import FAILED, NO_VERDICT, PASSED
from parity.common.errors import InvalidArgument, ReplayError
from parity.common.progress import on_stderr
from parity.recipes.files import FileItem, is_file, write_inputs
from parity.recipes.model_item import ModelItem
from parity.recipes.models import model_suite
from parity.recipes.options import Recipe
from parity.recipes.samplers import is_sampler
from parity.reports.autosave import Autosave
from parity.reports.files import environment, require_writable, write_report
from parity.reports.terminal import summary
from parity.results.result import Result
from parity.search.item import Item, Settings
from parity.search.replay import load_replay
from parity.trace.scope import item_scope

_SUITE = "check"


def _say(item: Item, text: str) -> None:
    print(f"{item.label}: {text}", file=sys.stderr, flush=True)


def check(recipe: Recipe, arguments: argparse.Namespace) -> int:
    if arguments.write_inputs is not None:
        written = write_inputs(recipe, arguments.write_inputs.expanduser(), arguments.seed)
        print(f"Wrote {', '.join(written)} to {arguments.write_inputs}. Save your engine's tensors beside that.")
        return PASSED
    if is_sampler(recipe.candidate) and arguments.replay is not None:
        raise InvalidArgument("--replay does not apply to rollouts, which are judged as they are. Leave it out.")
    if not (is_file(recipe.candidate) or is_sampler(recipe.candidate)):
        # Faults of a few percent hide in half precision's rounding.
        recipe = dataclasses.replace(recipe, dtype=tuple(dict.fromkeys(["float32", *recipe.dtype])))
    suite, folder = model_suite(recipe), arguments.report.expanduser()
    items = [item for group in suite.items(_SUITE, _SUITE, Counter()) for item in group]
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
        _say(item, news)

    settings = Settings(
        timeout=arguments.timeout,
        seed=arguments.seed,
        replay=arguments.replay,
        replay_folder=folder / "replays",
        command=shlex.join(["parity", *arguments.argv]),
        on_step=progress.step,
        on_progress=on_progress,
    )
    for item in items if len(recipe.model) == 1 else ():
        _prepare_alone(item)
    try:
        for item in items:
            if len(recipe.model) > 1:
                _say(item, "loading")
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


def _prepare_alone(item: Item) -> None:
    """With one model, a refusal ends the command before anything runs. With several, it is that model's result."""
    _say(item, "loading")
    if isinstance(item, ModelItem | FileItem):
        with item_scope():
            item.prepare()


def _of_bundle(items: list[Item], bundle: Path) -> list[Item]:
    stored = load_replay(bundle).id
    if not (chosen := [item for item in items if item.id == stored]):
        raise ReplayError(f"{bundle} holds an example of {stored}. Run the command that its failure printed.")
    return chosen


def _message(result: Result, verbose: bool) -> str:
    return f"{result.describe() if verbose else result}\n"


def _report(results: Sequence[Result], folder: Path, arguments: argparse.Namespace, complete: bool) -> None:
    if len(results) > 1:
        for line in summary(results, shutil.get_terminal_size().columns, arguments.verbose):
            print("".join(text for text, _ in line))
    try:
        print(f"Report: {write_report(folder, results, environment(arguments.seed), complete=complete)}")
    except OSError as error:
        raise InvalidArgument(
            f"The report could not be written to {folder}: {error}. Free some space, or choose another with --report."
        ) from None
