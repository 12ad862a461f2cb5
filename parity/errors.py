"""Every exception that parity raises. Workers in other environments import this, so it runs on Python 3.8."""

from __future__ import annotations

import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Literal
from unittest import SkipTest


class ParityError(Exception):
    """Base class of parity's errors."""


class InvalidArgument(ParityError, ValueError):
    """A suite, case or call is malformed."""


class ReplayError(ParityError):
    """A replay bundle is missing, damaged, foreign or too new."""


class Skip(ParityError, SkipTest):
    """Raise this in a factory to skip the example, with the reason as the message."""


class ExpectedFailure(Skip):
    """A factory called `pytest.xfail`."""


class RunError(ParityError):
    """An example could not be run, so there is no verdict on its numbers.

    `detail` holds tracebacks and the like. `shrinkable` says that trying smaller examples is cheap and may help.
    `mishap` is set where a worker process did not raise, but ran out of time or died.
    """

    def __init__(
        self,
        reason: str,
        detail: str = "",
        shrinkable: bool = False,
        *,
        mishap: Literal["timeout", "death"] | None = None,
    ) -> None:
        super().__init__(reason, detail, shrinkable)
        self.reason, self.detail, self.shrinkable, self.mishap = reason, detail, shrinkable, mishap

    def __str__(self) -> str:
        return f"{self.reason}\n{self.detail}".strip()


class TooLarge(RunError, InvalidArgument):
    """An example is past one of the limits. No other way of running it is to be tried."""


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    known = list(known)
    close = get_close_matches(str(name), known, n=1)
    return (f"Did you mean {close[0]!r}? " if close else "") + f"Known: {', '.join(known) or 'none'}."


def is_plumbing(file: str) -> bool:
    """Whether a traceback reads better without the frames of this file."""
    return file.startswith((f"{Path(__file__).parent}/", "<frozen")) or file.endswith("torch/nn/modules/module.py")


def as_run_error(error: BaseException, culprit: str) -> BaseException:
    """What to raise in place of `error`, which came out of code that `culprit` ("The reference") names."""
    # pytest.skip and importorskip raise a BaseException, which only the plugin may import.
    if isinstance(error, ExpectedFailure) or type(error).__name__ == "XFailed":
        return ExpectedFailure(str(error))
    if isinstance(error, SkipTest) or type(error).__name__ == "Skipped":
        return Skip(str(error))
    if isinstance(error, (RunError, KeyboardInterrupt)):
        return error
    if isinstance(error, InvalidArgument):
        return RunError(str(error))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not is_plumbing(frame.filename)] or report.stack
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    # A compiler's error opens with a line that only announces the real one.
    headline = " ".join(lines[: 1 + lines[0].endswith(":")])
    return RunError(f"{culprit} raised {type(error).__name__}: {headline}", "".join(report.format()), shrinkable=True)
