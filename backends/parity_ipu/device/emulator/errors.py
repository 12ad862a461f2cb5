"""What the emulator raises beside Python's own errors."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn


class popart_exception(Exception):
    """An error of PopXL's compiled part, under the name that it has there."""


class NotEmulated(NotImplementedError):
    """Something that the real PopXL may well do. It is no AttributeError, so that `hasattr` cannot steer around it."""

    def __init__(self, what: str, instead: str = "") -> None:
        advice = instead or "Write it with the emulated subset, or run it with device='ipu_model' or 'ipu_hw'."
        super().__init__(f"{what} is outside the subset of PopXL that is emulated. {advice}")


def reject(owner: str, name: str) -> NoReturn:
    # Python and NumPy probe for special names, and need the usual answer.
    raise AttributeError(f"{owner} has no {name}") if name.startswith("_") else NotEmulated(f"{owner}.{name}")


class Strict:
    """Rejects by name each attribute that its class does not emulate."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            reject(type(self).__name__, name)
