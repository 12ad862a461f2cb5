"""The arguments that the commands which run items have in common. This imports no torch."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from parity.common import readers
from parity.common.errors import InvalidArgument


def add_run_options(parser: argparse.ArgumentParser, examples: int, timeout: float) -> None:
    group = parser.add_argument_group("the run")
    group.add_argument("-v", "--verbose", action="store_true", help="print every finding, mismatch, note and log")

    def add(name: str, metavar: str, read: Callable[[str], Any], default: Any, text: str) -> None:
        # Results tell of these by their names in pytest.
        flags = f"--{name}", f"--parity-{name}"
        group.add_argument(*flags, metavar=metavar, type=explaining(read), default=default, help=text)

    add("report", "DIR", Path, Path("parity-report"), "where to write the report (default: %(default)s)")
    add("examples", "N", readers.count, examples, "how many to draw, beside the fixed ones (default: %(default)s)")
    add("seed", "SEED", readers.seed, 0, "a whole number, or 'random' (default: 0)")
    add(
        "timeout",
        "SECONDS",
        readers.seconds,
        timeout,
        "the limit for each phase of the candidate (default: %(default)g)",
    )
    add("replay", "EXAMPLE", readers.example, None, "run only this example: a bundle, or sizes as in batch=1,seed=7")


def explaining(read: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return read(text)
        except InvalidArgument as error:
            raise argparse.ArgumentTypeError(f"{text!r} will not do. {error}") from None

    return convert


@contextlib.contextmanager
def run_environment() -> Iterator[None]:
    """Import torch and Hypothesis only inside this."""
    # Huge pages spare large tensors most of their page faults. torch reads this as it starts.
    huge_pages = {"THP_MEM_ALLOC_ENABLE": "1"} if sys.platform == "linux" else {}
    # Hypothesis would leave a cache in the current folder.
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, {**huge_pages, **os.environ, "HYPOTHESIS_STORAGE_DIRECTORY": cache}),
    ):
        yield
