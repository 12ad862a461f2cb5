"""`parity check`: running its suite, with progress on stderr, results on stdout, and the plugin's report."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from parity.cli import FAILED, NO_VERDICT, PASSED
from parity.dtypes import name_of
from parity.errors import InvalidArgument, ReplayError, Skip
from parity.examples.example import Example
from parity.observations.job import Job
from parity.recipes.experiment import ModelExperiment
from parity.recipes.models import model_suite
from parity.recipes.options import Recipe
from parity.reports.files import environment, write_report
from parity.reports.terminal import summary
from parity.results.model import Result
from parity.results.text import example_text
from parity.running.experiment import Settings
from parity.running.replay import load_replay
from parity.suite.suite import Suite

_SUITE = "check"


class _Watched(ModelExperiment):
    def say(self, text: str) -> None:
        print(f"{time.strftime('%X')} {self.id.partition('::')[2]}: {text}", file=sys.stderr, flush=True)

    def job(self, example: Example, timeout: float) -> Job:
        self.say(example_text(example.as_dict()))
        return super().job(example, timeout)


def check(recipe: Recipe, arguments: argparse.Namespace) -> int:
    suite, folder = model_suite(recipe), arguments.report.expanduser()
    experiments, replay = _experiments(suite), _replay(arguments.replay)
    if isinstance(replay, Path):
        experiments = _of_bundle(experiments, replay)
    _require_writable(folder)
    settings = Settings(
        timeout=arguments.timeout,
        seed=arguments.seed,
        replay=replay,
        replay_folder=folder / "replays",
        command=shlex.join(["parity", *arguments.argv]),
    )
    for experiment in experiments if len(recipe.model) == 1 else ():
        _prepare_alone(experiment)
    results: list[Result] = []
    try:
        for experiment in experiments:
            if len(recipe.model) > 1:
                experiment.say("loading")
            results.append(experiment.run_suite(suite, settings))
            if len(results) < len(experiments):
                # A command that is killed keeps what it has. The last write says what went wrong.
                with contextlib.suppress(OSError):
                    write_report(folder, results, environment(arguments.seed), complete=False)
            print(f"\n{_brief(results[-1])}\n", flush=True)
    finally:
        if results:
            _report(results, folder, arguments.seed, complete=len(results) == len(experiments))
    statuses = {result.status for result in results}
    return FAILED if "failed" in statuses else PASSED if statuses == {"passed"} else NO_VERDICT


def _experiments(suite: Suite) -> list[_Watched]:
    return [
        _Watched(f"{_SUITE}::{case.name}[{backend.label}-{name_of(dtype)}]", _SUITE, case, backend, dtype)
        for case, backend, dtype in itertools.product(suite.cases, suite.backends, suite.dtypes)
    ]


def _prepare_alone(experiment: _Watched) -> None:
    """With one model, a refusal ends the command before anything runs. With several, it is that model's result."""
    experiment.say("loading")
    try:
        experiment.prepare()
    except Skip as skip:
        if "cannot be downloaded" in str(skip):
            raise Skip(f"{skip}. Check its name and the network, or give a folder that holds it.") from None
        raise


def _replay(text: str | None) -> dict[str, int] | Path | None:
    if text is not None and re.fullmatch(r"\w+=\d+([ ,]+\w+=\d+)*", text):
        return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", text)}
    return None if text is None else Path(text)


def _of_bundle(experiments: list[_Watched], bundle: Path) -> list[_Watched]:
    stored = load_replay(bundle).id
    if not (chosen := [experiment for experiment in experiments if experiment.id == stored]):
        raise ReplayError(f"{bundle} holds an example of {stored}. Run the command that its failure printed.")
    return chosen


def _require_writable(folder: Path) -> None:
    """Finding out afterwards would lose the run."""
    try:
        tempfile.TemporaryFile(dir=next(part for part in (folder, *folder.parents) if part.exists())).close()
    except OSError as error:
        raise InvalidArgument(
            f"The report cannot be written to {folder}: {error.strerror}. Choose another folder with --report."
        ) from None


def _brief(result: Result) -> str:
    """Tracebacks are for the report."""
    if result.failure is None or not result.failure.traceback:
        return str(result)
    failure = dataclasses.replace(result.failure, traceback="The report shows where.")
    return str(dataclasses.replace(result, failure=failure, logs={}))


def _report(results: Sequence[Result], folder: Path, seed: int, complete: bool) -> None:
    if len(results) > 1:
        for line in summary(results, shutil.get_terminal_size().columns):
            print("".join(text for text, _ in line))
    try:
        print(f"Report: {write_report(folder, results, environment(seed), complete=complete)}")
    except OSError as error:
        raise InvalidArgument(
            f"The report could not be written to {folder}: {error}. Free some space, or choose another with --report."
        ) from None
