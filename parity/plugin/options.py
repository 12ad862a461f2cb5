"""Command-line options and their ini twins."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pytest

from parity.common import limits, readers
from parity.common.dtypes import canonical_name
from parity.plugin import bundles

FOR_WORKERS = "parity"
"""The key of what xdist's controller tells its workers."""


@dataclass(frozen=True)
class Options:
    report: Path | None = None
    backend: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    examples: int | None = None
    seed: int = 0
    timeout: float = 120.0
    replay: dict[str, int] | Path | None = None
    max_floor: float | None = None
    device: str | None = None
    torchrun: bool = False
    update: bool = False


OPTIONS = pytest.StashKey[Options]()

_LISTS = ("backend", "dtype", "require", "limit")
_HELP = {
    "report": ("DIR", "write index.html, report.json and replay bundles to this folder"),
    "backend": ("NAME", "run only these backends, by name (tp) or label (tp2); repeat it or use commas"),
    "dtype": ("DTYPE", "run only these dtypes; repeat it or use commas"),
    "require": ("BACKEND", "fail if an item of this backend is skipped or xfails with no verdict, or if none runs"),
    "examples": ("N", "examples to draw per item, beside the pinned ones (default: the suite's, or 20)"),
    "seed": ("SEED", "a whole number, or 'random' (default: 0)"),
    "timeout": ("SECONDS", "the limit for each phase of a candidate (default: 120)"),
    "replay": ("EXAMPLE", "run only this example: a replay bundle's path, or sizes as in batch=1,seq=3,seed=7"),
    "device": ("DEVICE", "give Local() this device, and fail any item whose candidate passes on another"),
    "max_floor": ("SHARE", "make a pass inconclusive if its detection floor is higher than this, as in 0.05"),
    "limit": ("NAME=N", "change the limit on elements, depth, ranks, items, memory or gpu_memory, as in ranks=128"),
}


def _flag(name: str) -> str:
    return f"--parity-{name.replace('_', '-')}"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("parity", "parity suites")
    for name, (metavar, text) in _HELP.items():
        group.addoption(_flag(name), metavar=metavar, help=text, action="append" if name in _LISTS else "store")
        parser.addini(f"parity_{name}", help=text, default="")
    text = "spread ranks over the hosts on which torchrun started pytest; they listen on that network, so trust it"
    group.addoption("--parity-torchrun", action="store_true", help=text)
    parser.addini("parity_torchrun", help=text, type="bool", default=False)
    # This has no twin, since a project that always wrote its recordings would check nothing.
    group.addoption("--parity-update", action="store_true", help="write the recordings of the selected tests anew")


class _Ini:
    """Reads the ini twins. pytest holds a native TOML value to the one type that its option is declared with, so an
    option is declared anew until the type fits."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        config.pluginmanager.register(self)

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        self._parser = parser

    def text(self, name: str) -> str:
        kinds: tuple[Literal["args", "string", "int", "float"], ...]
        kinds = ("args", "string") if name in _LISTS else ("string", "int", "float")
        for kind in kinds:
            self._parser.addini(f"parity_{name}", help=_HELP[name][1], type=kind, default="")
            with contextlib.suppress(TypeError, ValueError, pytest.UsageError):
                value = self._config.getini(f"parity_{name}")
                return ",".join(value) if isinstance(value, list) else str(value)
        due = "a string or a list of strings" if name in _LISTS else "a string or a number"
        raise pytest.UsageError(f"parity_{name} in {self._config.inipath} must be {due}.")


def _folder(base: Path, text: str) -> Path:
    path = base / Path(text).expanduser()
    if blocker := next((part for part in (path, *path.parents) if part.exists() and not part.is_dir()), None):
        raise ValueError(f"{blocker} is a file. Give a folder.")
    return path


def read_options(config: pytest.Config) -> Options:
    values: dict[str, Any] = {}
    ini = _Ini(config)
    told = getattr(config, "workerinput", {}).get(FOR_WORKERS, {})
    for name in _HELP:
        if name == "replay" and "bundle" in told:
            values[name] = bundles.unpacked(told["bundle"], config)
            continue
        given = config.getoption(f"parity_{name}")
        # As with pytest's own options, a path in the ini file is relative to that file's project.
        base = config.rootpath if given is None else config.invocation_params.dir
        text = ",".join(given) if isinstance(given, list) else given or ini.text(name)
        read: dict[str, Callable[[str], Any]] = {
            "report": functools.partial(_folder, base),
            "dtype": readers.several(canonical_name),
            "examples": readers.count,
            "seed": readers.seed,
            "timeout": readers.seconds,
            "max_floor": readers.share,
            "device": _device,
            "limit": functools.partial(_set_limits, config),
            "replay": functools.partial(_replay, base),
        }
        try:
            if text.strip(", "):
                values[name] = read.get(name, readers.several(str))(text.strip())
        except ValueError as error:
            source = f"parity_{name} in the ini file" if given is None else _flag(name)
            raise pytest.UsageError(f"{source} is {text!r}. {error}") from None
    values.pop("limit", None)
    if told:
        values["seed"] = told["seed"]
    try:
        limits.limit("ranks")
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    return Options(**values, torchrun=_under_torchrun(config), update=config.getoption("parity_update"))


def _device(text: str) -> str:
    import torch

    try:
        return str(torch.device(text.lower()))
    except RuntimeError:
        raise ValueError("Give a torch device, such as cuda.") from None


def _set_limits(config: pytest.Config, text: str) -> None:
    """Through the environment they reach `parity.check` and the workers too."""
    limits.parse(text)
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setenv(limits.VARIABLE, f"{os.environ.get(limits.VARIABLE, '')} {text}")


def _under_torchrun(config: pytest.Config) -> bool:
    """The ini twin holds for every run of a project, so it asks for torchrun's hosts only where there are some."""
    launched = "GROUP_RANK" in os.environ
    if config.getoption("parity_torchrun") and not launched:
        raise pytest.UsageError(
            "--parity-torchrun is for a pytest that torchrun started. On each host, run torchrun --nnodes=N "
            "--node-rank=I --master-addr=FIRST_HOST -m pytest --parity-torchrun."
        )
    asked = launched and bool(config.getoption("parity_torchrun") or config.getini("parity_torchrun"))
    if asked and (config.getoption("numprocesses", None) or config.getoption("tx", None)):
        raise pytest.UsageError("--parity-torchrun runs one item at a time on all hosts. Leave out xdist's -n or --tx.")
    return asked


def _replay(base: Path, text: str) -> dict[str, int] | Path:
    if isinstance(example := readers.example(text), dict):
        return example
    from parity import ReplayError, load_replay

    try:
        load_replay(base / example)
    except ReplayError as error:
        raise ValueError(str(error)) from None
    return base / example
