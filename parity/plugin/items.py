"""Suites as pytest collectors, and experiments as pytest items."""

from __future__ import annotations

import itertools
import os
import shlex
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest
import torch

from parity.dtypes import name_of
from parity.errors import InvalidArgument, ParityError, ParityFailure
from parity.plugin.options import OPTIONS
from parity.plugin.session import RESULT
from parity.recipes.experiment import ModelExperiment
from parity.recipes.models import ModelCase
from parity.recipes.toml import load_suites
from parity.running.experiment import Experiment, Settings, option_text
from parity.suite.suite import Suite


class TomlFile(pytest.File):
    def collect(self) -> Iterator[SuiteCollector]:
        try:
            named = load_suites(self.path)
        except InvalidArgument as error:
            raise self.CollectError(str(error)) from None
        for name, suites in named.items():
            yield SuiteCollector.from_parent(self, name=name.replace("::", ":"), suites=suites)


class SuiteCollector(pytest.Collector):
    def __init__(self, *, suites: Sequence[Suite], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.suites = suites

    def collect(self) -> Iterator[SuiteItem]:
        names = Counter[tuple[str, str]]()
        for suite in self.suites:
            yield from self._items(suite, names)

    def _items(self, suite: Suite, names: Counter[tuple[str, str]]) -> Iterator[SuiteItem]:
        for case, backend, dtype, point in itertools.product(
            suite.cases, suite.backends, suite.dtypes, suite.grid_points()
        ):
            values = [f"{name}={option_text(value)}" for name, value in point.items()]
            title = case.name.replace("[", "(").replace("]", ")")
            options = "-".join([backend.label, name_of(dtype), *values])
            names[title, options] += 1
            name = f"{title}[{options}{f'-{names[title, options]}' * (names[title, options] > 1)}]".replace("::", ":")
            kind = ModelExperiment if isinstance(case, ModelCase) else Experiment
            experiment = kind(f"{self.nodeid}::{name}", self.name, case, backend, dtype, point)
            # Only an id that is given whole is split at its bracket, as those in the cache of --lf are.
            yield SuiteItem.from_parent(self, name=name, nodeid=experiment.id, suite=suite, experiment=experiment)


class SuiteItem(pytest.Item):
    def __init__(self, *, suite: Suite, experiment: Experiment, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.suite, self.experiment = suite, experiment
        self.stash[RESULT] = experiment.blank_result()
        self.add_marker(pytest.mark.parity(backend=experiment.backend.name, dtype=name_of(experiment.dtype)))
        for mark in experiment.case.marks:
            self.add_marker(mark)

    def runtest(self) -> None:
        # Thread pools that together outnumber the cores spend their time waiting for each other.
        threads, workers = torch.get_num_threads(), getattr(self.config, "workerinput", {}).get("workercount", 1)
        torch.set_num_threads(max(1, threads // workers))
        try:
            result = self.stash[RESULT] = self.experiment.run_suite(self.suite, self._settings())
        finally:
            torch.set_num_threads(threads)
        if result.status == "skipped":
            pytest.skip(result.reason)
        if result.status == "known_fault":
            pytest.xfail(result.reason)
        if not result.passed:
            raise ParityFailure(result)

    def _settings(self) -> Settings:
        config, options = self.config, self.config.stash[OPTIONS]
        here = config.invocation_params.dir
        if options.report is not None:
            folder = options.report / "replays"
        elif hasattr(config, "cache"):
            folder = config.cache.mkdir("parity-replays")
        else:
            folder = Path(tempfile.gettempdir(), "parity-replays")
        item = f"{os.path.relpath(self.path, here)}::{self.nodeid.partition('::')[2]}"
        return Settings(
            timeout=options.timeout,
            seed=options.seed,
            examples=options.examples,
            replay=options.replay,
            replay_folder=folder.relative_to(here) if folder.is_relative_to(here) and Path.cwd() == here else folder,
            command=f"pytest {shlex.quote(item)}",
        )

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, ParityFailure | ParityError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.experiment.suite_name}::{self.name}"
