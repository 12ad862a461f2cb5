"""pytest under torchrun: the first host runs the items, and the others lend it workers."""

import dataclasses
import zlib
from collections.abc import Iterator
from typing import Any

import pytest

from parity.checks.backend import Backend
from parity.common.errors import RunError
from parity.plugin.items import SuiteItem
from parity.workers import named, torchrun


class Hosts:
    def __init__(self) -> None:
        self._keys: dict[pytest.Item, str] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if session.config.option.collectonly:
            return
        for item in session.items:
            if isinstance(item, SuiteItem):
                self._keys[item] = f"{item.nodeid} {zlib.crc32(item.path.read_bytes())}"
                named.register(self._keys[item], dict(_parts(item)))
        try:
            status = torchrun.take_part()
        except RunError as error:
            pytest.exit(error.reason, pytest.ExitCode.INTERNAL_ERROR)
        if status is not None:
            pytest.exit("the first host has the results", status)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        named.choose(self._keys.get(item, ""))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        torchrun.dismiss(session.exitstatus)


def _parts(item: SuiteItem) -> Iterator[tuple[str, Any]]:
    """What the user wrote: the case, the values of the grid, and the backend's hooks."""
    case = item.item.case
    yield "case", case
    yield from ((f"case.{field.name}", getattr(case, field.name)) for field in dataclasses.fields(case))
    yield from ((f"grid.{name}", value) for name, value in item.item.point.items())
    yield from _hooks("backend", item.item.backend)


def _hooks(path: str, backend: Backend) -> Iterator[tuple[str, Any]]:
    for name, value in vars(backend).items():
        if isinstance(value, Backend):
            yield from _hooks(f"{path}.{name}", value)
        elif callable(value):
            yield f"{path}.{name}", value
