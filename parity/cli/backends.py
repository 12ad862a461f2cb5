"""`parity backends`: what can run here and, for the rest, why not."""

import argparse
import textwrap
from collections.abc import Iterator
from importlib import metadata

from parity.cli import PASSED
from parity.common.dtypes import name_of
from parity.recipes.options import backend_names

_NAME_WIDTH = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    for name in backend_names():
        try:
            first, *rest = _describe(name)
        except Exception as error:  # One broken package must not hide the others.
            first, rest = f"unavailable: {error}", []
        print(
            f"{name:{_NAME_WIDTH - 1}} {first}", *(textwrap.indent(line, " " * _NAME_WIDTH) for line in rest), sep="\n"
        )
    print("", *_machine(), sep="\n")
    return PASSED


def _describe(name: str) -> Iterator[str]:
    from parity.checks.backend import Backend
    from parity.checks.registry import backend_class
    from parity.recipes.backends import options_of

    kind = backend_class(name)
    try:
        backend = kind()
    except TypeError as error:
        yield f"installed, but only a suite can set it up: {error}"
        return
    why = backend.unavailable()
    yield f"unavailable: {why}" if why else "ready, emulated" if backend.emulated else "ready"
    yield f"checks: {', '.join(backend.checks)}"
    yield f"dtypes: {', '.join(map(name_of, backend.dtypes))}"
    if backend.runs_modules:
        yield " ".join([f"parity check --backend {name}", *(f"[--{o.replace('_', '-')}]" for o in options_of(kind))])
    elif type(backend).signature is not Backend.signature:
        yield f"parity check MODEL --candidate FILE.{name}"
    else:
        yield "It needs a candidate that was written for it, in a suite."


def _machine() -> Iterator[str]:
    import torch

    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    devices = "the CPU only" if accelerator is None else f"{torch.accelerator.device_count()} {accelerator} device(s)"
    yield f"torch {torch.__version__} finds {devices}."
    try:
        yield f"transformers {metadata.version('transformers')} is installed."
    except metadata.PackageNotFoundError:
        yield "parity check needs transformers: pip install 'pytest-parity[hf]'"
