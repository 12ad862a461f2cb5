"""Holds a model to the recording in a file, or writes that file, as snapshot tests do."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from parity.checks.dump import Dump
from parity.common.errors import InvalidArgument, suggest
from parity.search.direct import check
from parity.search.recorded import record

_OF_RECORDING = ("kwargs", "checks", "dtype", "call", "train")
_OF_CHECK = inspect.signature(check).parameters


def recording_at(
    file: Path, flag: str, update: bool, model: Callable[..., Any], args: Any, options: Mapping[str, Any]
) -> Dump:
    """`flag` is the option that sets `update`. The `options` are those of `check`."""
    __tracebackhide__ = True
    if unknown := [name for name in options if name not in _OF_CHECK]:
        raise InvalidArgument(f"There is no option {unknown[0]}=. {suggest(unknown[0], _OF_CHECK)}")
    if update:
        own = {name: options[name] for name in _OF_RECORDING if options.get(name) is not None}
        return record(model, args, file, **own, layers=options.get("layers") is not False, update=True)
    if not file.exists():
        raise InvalidArgument(
            f"There is no recording {file}, so nothing was checked. Run once with {flag} to write it."
        )
    return Dump(file)
