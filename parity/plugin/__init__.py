"""The pytest plugin. It imports neither torch nor Hypothesis until it meets a suite."""

from pathlib import Path

import pytest

from parity.plugin.calls import Calls
from parity.plugin.collection import Collection
from parity.plugin.options import OPTIONS, add_options, read_options
from parity.plugin.session import REPORTER, Reporter
from parity.plugin.snapshots import parity_snapshot as parity_snapshot


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "parity(backend, dtype): an item of a parity suite")
    config.stash[OPTIONS] = read_options(config)
    config.stash[REPORTER] = Reporter(config)
    config.pluginmanager.register(config.stash[REPORTER], "parity-reporter")
    config.pluginmanager.register(Calls(), "parity-calls")
    config.pluginmanager.register(Collection(), "parity-collection")
    if config.stash[OPTIONS].torchrun:
        from parity.plugin.hosts import Hosts

        config.pluginmanager.register(Hosts(), "parity-hosts")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not file_path.name.lower().endswith(".parity.toml"):
        return None
    from parity.plugin.items import TomlFile

    return TomlFile.from_parent(parent, path=file_path)
