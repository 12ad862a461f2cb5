"""Suites as pytest collectors, and their items as pytest items."""

from __future__ import annotations

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

from parity.checks.local import Local
from parity.common.dtypes import name_of
from parity.common.errors import InvalidArgument, ParityError
from parity.plugin import bundles
from parity.plugin.calls import command_for, progress_of
from parity.plugin.options import FOR_WORKERS, OPTIONS
from parity.plugin.session import NEXT_ITEM, REPORTER, RESULT
from parity.recipes.toml import load_suites
from parity.reference.cache import OracleCache
from parity.results.result import ParityFailure
from parity.search.device_log import require_device
from parity.search.item import Item, Settings
from parity.search.suite import Suite
from parity.suite.factories import bound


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
        seen = Counter[str]()
        for suite in self.suites:
            # The items of a group follow each other, so that they can share the reference's runs.
            for group in suite.items(self.nodeid, self.name, seen):
                shared = OracleCache()
                for item in group:
                    # Only an id that is given whole is split at its bracket, as those in the cache of --lf are.
                    name = item.id.removeprefix(f"{self.nodeid}::")
                    if fixtures := suite.fixtures_of(item.case, item.backend):
                        options = {"callobj": _asking_for(fixtures), "shared": OracleCache()}
                        yield ItemWithFixtures.from_parent(self, name=name, suite=suite, item=item, **options)
                    else:
                        yield SuiteItem.from_parent(
                            self, name=name, nodeid=item.id, suite=suite, item=item, shared=shared
                        )


class SuiteItem(pytest.Item):
    def __init__(self, *, suite: Suite, item: Item, shared: OracleCache, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._device = self.config.stash[OPTIONS].device
        if self._device and isinstance(item.backend, Local) and item.backend.device is None:
            item.backend = copy.copy(item.backend)
            item.backend.device = torch.device(self._device)
        self.suite, self.item, self.shared = suite, item, shared
        self._told = getattr(self.config, "workerinput", {}).get(FOR_WORKERS, {})
        self.stash[RESULT] = item.blank_result()
        self.add_marker(pytest.mark.parity(backend=item.backend.name, dtype=name_of(item.dtype)))
        for mark in item.case.marks:
            self.add_marker(mark)

    def runtest(self) -> None:
        # Thread pools that together outnumber the cores spend their time waiting for each other.
        threads = torch.get_num_threads()
        torch.set_num_threads(max(1, threads // self._told.get("neighbours", 1)))
        self.shared.keeping = self._is_followed()
        try:
            result = self.stash[RESULT] = self.suite.run(self._ready_item(), self._settings())
        finally:
            torch.set_num_threads(threads)
        if self._device:
            require_device(result, self._device)
        if result.status == "skipped":
            pytest.skip(result.reason)
        if result.status == "known_fault":
            pytest.xfail(result.reason)
        if not result.passed:
            raise ParityFailure(result)

    def _ready_item(self) -> Item:
        return self.item

    def teardown(self) -> None:
        if not self._is_followed():
            self.shared.clear()

    def _is_followed(self) -> bool:
        """Whether the next item is the same but for its backend."""
        return getattr(self.stash.get(NEXT_ITEM, None), "shared", None) is self.shared

    def _settings(self) -> Settings:
        config, options = self.config, self.config.stash[OPTIONS]
        settings = Settings(
            timeout=options.timeout,
            seed=options.seed,
            examples=options.examples,
            max_floor=options.max_floor,
            replay=options.replay,
            update=options.update,
            command=command_for(self, "timeout", "device"),
            shared=self.shared,
            on_step=progress_of(self).step,
            on_progress=config.stash[REPORTER].on_progress,
        )
        if self._told:
            return replace(settings, replay_folder=Path(self._told["replays"]), save_bundle=self._send_later)
        return replace(settings, replay_folder=bundles.shown(bundles.folder_for(config, options.report), config))

    def _send_later(self, target: Path, files: dict[str, bytes]) -> None:
        self.stash[bundles.UNSENT] = target.name, files

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, ParityFailure) and self.config.get_verbosity() > 0:
            return excinfo.value.result.describe()
        if isinstance(excinfo.value, ParityFailure | ParityError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.item.suite_name}::{self.name}"


class ItemWithFixtures(SuiteItem, pytest.Function):
    """pytest sets up fixtures only for a test function, so this stands for one that asks for the factories'."""

    def _ready_item(self) -> Item:
        case, names = self.item.case, self.suite.fixtures_of(self.item.case, self.item.backend)
        values = {name: self.funcargs[name] for name in names}
        factories = {side: bound(getattr(case, side), values) for side in ("reference", "candidate", "inputs")}
        return replace(self.item, case=replace(case, **factories))


def _asking_for(names: Sequence[str]) -> Callable[..., None]:
    def factories() -> None:
        """Only its signature is used."""

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(factories)["__signature__"] = inspect.Signature(parameters)
    return factories
