"""`parity backends`."""

from __future__ import annotations

import argparse
from importlib import metadata


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    for entry in metadata.entry_points(group="parity.backends"):
        try:
            why = entry.load()().unavailable()
        except Exception as error:
            why = f"{type(error).__name__}: {error}"
        print(f"{entry.name:8}{'ready' if why is None else f'unavailable: {why}'}")
    return 0
