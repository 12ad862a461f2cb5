"""Backends by their entry points."""

import os
from importlib import metadata
from pathlib import Path

from parity.checks.backend import Backend
from parity.common.errors import InvalidArgument


def backend_class(name: str) -> type[Backend]:
    entry = metadata.entry_points(group="parity.backends")[name]
    try:
        kind: type[Backend] = entry.load()
    except Exception as error:
        package = entry.dist.name if entry.dist else entry.module
        raise InvalidArgument(
            f"The backend {name} cannot be imported ({type(error).__name__}: {error}). Install {package} again, with "
            "what it needs."
        ) from None
    return kind


def backend_for(file: str | os.PathLike[str]) -> str | None:
    """The backend that is named after the suffix of this file, if there is one."""
    name = Path(file).suffix.lower().removeprefix(".")
    return name if name in metadata.entry_points(group="parity.backends").names else None
