"""Catch a candidate that patches the reference's own code, after which it would be compared with itself."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from parity.common.errors import RunError
from parity.trace.model import Model


@contextlib.contextmanager
def code_unchanged(reference: Model) -> Iterator[None]:
    """Restore any function or class that the block replaces in the reference's classes or their modules, and raise."""
    classes = {kind for module in reference.modules.values() for kind in type(module).__mro__} - {nn.Module, object}
    homes = {getattr(owner, "__module__", "") for owner in (*classes, reference.target)} - {"builtins", "torch"}
    owners: list[Any] = [*classes, nn.functional, *(sys.modules[name] for name in homes if name in sys.modules)]
    before = [(owner, {name: value for name, value in vars(owner).items() if callable(value)}) for owner in owners]
    try:
        yield
    finally:
        changed = [
            (owner, name, value)
            for owner, held in before
            for name, value in held.items()
            if vars(owner).get(name) is not value and not isinstance(value, nn.Module)
        ]
        for owner, name, value in changed:
            setattr(owner, name, value)
    if changed:
        raise RunError(
            f"The candidate replaced {', '.join(f'{owner.__name__}.{name}' for owner, name, _ in changed)}, which the "
            "reference uses too, so it would be compared with itself. Patch for the candidate alone: in its factory, "
            "write `with mock.patch(...): yield model`."
        )
