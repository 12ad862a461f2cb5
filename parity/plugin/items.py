"""Suites as pytest collectors, and experiments as pytest items."""

from __future__ import annotations

import itertools
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

from parity.dtypes import name_of
from parity.errors import InvalidArgument, ParityError, ParityFailure
from parity.plugin import bundles
from parity.plugin.options import FOR_WORKERS, OPTIONS
from parity.plugin.session import NEXT_ITEM, RESULT
from parity.recipes.experiment import ModelExperiment
from parity.recipes.models import ModelCase
from parity.recipes.toml import load_suites
from parity.reference.sharing import SharedBaselines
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
        # The backends come last, so that those which share the reference's runs follow each other.
        for case, dtype, point in itertools.product(suite.cases, suite.dtypes, suite.grid_points()):
            shared = SharedBaselines()
            values = [f"{name}={option_text(value)}" for name, value in point.items()]
            title = case.name.replace("[", "(").replace("]", ")")
            for backend in suite.backends:
                options = "-".join([backend.label, name_of(dtype), *values])
                names[title, options] += 1
                number = f"-{names[title, options]}" * (names[title, options] > 1)
                name = f"{title}[{options}{number}]".replace("::", ":")
                kind = ModelExperiment if isinstance(case, ModelCase) else Experiment
                experiment = kind(f"{self.nodeid}::{name}", self.name, case, backend, dtype, point)
                # Only an id that is given whole is split at its bracket, as those in the cache of --lf are.
                yield SuiteItem.from_parent(
                    self, name=name, nodeid=experiment.id, suite=suite, experiment=experiment, shared=shared
                )


class SuiteItem(pytest.Item):
    def __init__(self, *, suite: Suite, experiment: Experiment, shared: SharedBaselines, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.suite, self.experiment, self.shared = suite, experiment, shared
        self._told = getattr(self.config, "workerinput", {}).get(FOR_WORKERS, {})
        self.stash[RESULT] = experiment.blank_result()
        self.add_marker(pytest.mark.parity(backend=experiment.backend.name, dtype=name_of(experiment.dtype)))
        for mark in experiment.case.marks:
            self.add_marker(mark)

    def runtest(self) -> None:
        # Thread pools that together outnumber the cores spend their time waiting for each other.
        threads = torch.get_num_threads()
        torch.set_num_threads(max(1, threads // self._told.get("neighbours", 1)))
        self.shared.keeping = self._is_followed()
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

    def teardown(self) -> None:
        if not self._is_followed():
            self.shared.clear()

    def _is_followed(self) -> bool:
        """Whether the next item is the same but for its backend."""
        return getattr(self.stash.get(NEXT_ITEM, None), "shared", None) is self.shared

    def _settings(self) -> Settings:
        config, options = self.config, self.config.stash[OPTIONS]
        file, _, names = self.nodeid.partition("::")
        if "root" in self._told:
            file = os.path.normpath(os.path.join(self._told["root"], file))
        else:
            file = os.path.relpath(self.path, config.invocation_params.dir)
        kept = [f"--parity-limit={limit}" for limit in config.getoption("parity_limit") or ()]
        kept += [f"--parity-timeout={options.timeout:g}"] * bool(config.getoption("parity_timeout"))
        settings = Settings(
            timeout=options.timeout,
            seed=options.seed,
            examples=options.examples,
            replay=options.replay,
            command=shlex.join(["pytest", f"{file}::{names}", *kept]),
            shared=self.shared,
        )
        if self._told:
            return replace(settings, replay_folder=Path(self._told["replays"]), save_bundle=self._send_later)
        return replace(settings, replay_folder=bundles.shown(bundles.folder_for(config, options.report), config))

    def _send_later(self, target: Path, files: dict[str, bytes]) -> None:
        self.stash[bundles.UNSENT] = target.name, files

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, ParityFailure | ParityError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.experiment.suite_name}::{self.name}"
