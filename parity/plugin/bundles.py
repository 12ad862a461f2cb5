"""Replay bundles under xdist, whose workers may share no disk with the process that writes the report."""

from collections.abc import Mapping
from pathlib import Path

import pytest

from parity.common.scratch import ScratchFolder, replay_folder

Files = Mapping[str, bytes]
UNSENT: pytest.StashKey[tuple[str, dict[str, bytes]]] = pytest.StashKey()


def folder_for(config: pytest.Config, report: Path | None) -> Path:
    """Where the controller keeps bundles."""
    if report is not None:
        return report / "replays"
    if hasattr(config, "cache"):
        return config.cache.mkdir("parity-replays")
    return replay_folder()


def shown(folder: Path, config: pytest.Config) -> Path:
    here = config.invocation_params.dir
    return folder.relative_to(here) if folder.is_relative_to(here) and Path.cwd() == here else folder


def packed(bundle: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (bundle if bundle.is_dir() else bundle.parent).iterdir()}


def unpacked(files: Files, config: pytest.Config) -> Path:
    """A folder with these files, for as long as pytest runs."""
    folder = ScratchFolder("bundle")
    config.add_cleanup(folder.cleanup)
    for name, data in files.items():
        (folder.path / Path(name).name).write_bytes(data)
    return folder.path
