"""The pytest plugin. It imports neither torch nor Hypothesis: a test file that declares a suite has done that."""

from __future__ import annotations

import sys

import pytest

from parity.plugin.options import OPTIONS, add_options, read_options
from parity.plugin.session import Reporter


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "parity(backend, dtype): an item of a parity suite")
    config.stash[OPTIONS] = read_options(config)
    config.pluginmanager.register(Reporter(config), "parity-reporter")


def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: object) -> pytest.Collector | None:
    suites = sys.modules.get("parity.suite.suite")
    if suites is None or not issubclass(type(obj), suites.Suite):
        return None
    from parity.plugin.items import SuiteCollector

    return SuiteCollector.from_parent(collector, name=name, suite=obj)
