"""Finds the suites of a test file, and makes sure that none of those that it declares is left out."""

import sys
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import pytest

from parity.common.current_test import PYTEST

_DEEPEST = 4


def _is_suite(value: object) -> bool:
    suites = sys.modules.get("parity.search.suite")
    return suites is not None and issubclass(type(value), suites.Suite)


def _suites_in(name: str, value: object, depth: int = _DEEPEST) -> Iterator[tuple[str, object]]:
    """`value` if it is a suite, or else the suites in a list, tuple or dict, with names such as `ports.0`."""
    if _is_suite(value):
        yield name, value
    elif depth and issubclass(type(value), list | tuple | dict) and "parity.search.suite" in sys.modules:
        entries: Any = value
        for number, (key, entry) in enumerate(entries.items() if isinstance(value, Mapping) else enumerate(entries)):
            # Ids must be the same in every process, and pytest gives brackets and colons a meaning.
            label = key if isinstance(key, str) and not {*key} & {*"[]:"} else number
            yield from _suites_in(f"{name}.{label}", entry, depth - 1)


class Collection:
    def __init__(self) -> None:
        self._taken: dict[pytest.Collector, set[int]] = {}

    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: object) -> list[pytest.Collector] | None:
        if not (found := list(_suites_in(name, obj))):
            return None
        from parity.plugin.items import SuiteCollector

        # A suite that has a name of its own runs under that, and one that stands in several lists runs once.
        if collector not in self._taken:
            self._taken[collector] = {id(value) for value in vars(collector.obj).values() if _is_suite(value)}
        taken, collectors = self._taken[collector], list[pytest.Collector]()
        for label, suite in found:
            if suite is obj or id(suite) not in taken:
                taken.add(id(suite))
                collectors.append(SuiteCollector.from_parent(collector, name=label, suites=[suite]))
        return collectors

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        outer, declared = PYTEST.suites, list[tuple[object, str, int]]()
        PYTEST.suites = declared
        try:
            report = yield
        finally:
            PYTEST.suites = outer
        if report.passed and declared:
            classes = [vars(node.obj) for node in report.result if isinstance(node, pytest.Class)]
            values = [value for names in (vars(collector.obj), *classes) for value in names.values()]
            found = {id(suite) for value in values for _, suite in _suites_in("", value)}
            # A file may import only some of the suites that another one declares.
            lost = [line for suite, file, line in declared if id(suite) not in found and file == collector.obj.__file__]
            if lost:
                report.outcome, report.result = "failed", []
                report.longrepr = (
                    f"{collector.nodeid}:{lost[0]} declares a suite that would never run, since pytest cannot find "
                    "it. Give each suite a name of its own at the top level of the file, or put them in a list or a "
                    "dict that has one."
                )
        return report
