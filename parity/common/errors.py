"""Every exception that parity raises. Workers in other environments import this, so it runs on Python 3.8."""

from __future__ import annotations

import contextlib
import dis
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from types import TracebackType
from typing import Literal
from unittest import SkipTest

_SECRETS = re.compile(r"(?<=://)[^/\s]+(?=@)|\bhf_[A-Za-z0-9]{30,}")
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
# What a slip in Python code raises. Errors of torch's ops and of the machine have other kinds.
_SLIPS = (AttributeError, LookupError, NameError, TypeError, ValueError, ArithmeticError, StopIteration)
_REFUSING = (ValueError, TypeError, AssertionError)
_LAYOUT_WORDS = re.compile(r"contiguous|stride|storage.offset|(?<!mis)align", re.IGNORECASE)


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
    `worker_ended_by` is set where a worker process did not raise. `refuses` is "input" where the code turned its input
    down on purpose, and "layout" where it objects to how a tensor lies in memory.
    """

    def __init__(
        self,
        reason: str,
        detail: str = "",
        shrinkable: bool = False,
        *,
        worker_ended_by: Literal["timeout", "death"] | None = None,
        refuses: Literal["input", "layout"] | None = None,
    ) -> None:
        super().__init__(reason, detail, shrinkable)
        self.reason, self.detail, self.shrinkable, self.worker_ended_by = reason, detail, shrinkable, worker_ended_by
        self.refuses, self.of_reference = refuses, False

    def __str__(self) -> str:
        return f"{self.reason}\n{self.detail}".strip()


class TooLarge(RunError, InvalidArgument):
    """An example is past one of the limits. No other way of running it is to be tried."""


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    known = list(known)
    close = get_close_matches(str(name), known, n=1)
    return (f"Did you mean {close[0]!r}? " if close else "") + f"Known: {', '.join(known) or 'none'}."


def without_secrets(text: str) -> str:
    """`text` without the passwords in its URLs and without Hugging Face tokens, which libraries quote in errors."""
    return _SECRETS.sub("***", text) if "@" in text or "hf_" in text else text


def is_plumbing(file: str) -> bool:
    """Whether a traceback reads better without the frames of this file."""
    return file.startswith((_PACKAGE, "<frozen")) or file.endswith("torch/nn/modules/module.py")


@contextlib.contextmanager
def our_own_work() -> Iterator[None]:
    """For code that only looks at the user's objects. If one of them objects, it is parity that has misused it."""
    try:
        yield
    except ParityError:
        raise
    except Exception as error:
        raise _as_our_fault(error) from None


def _as_our_fault(error: BaseException) -> RunError:
    reason = (
        f"parity itself raised {type(error).__name__}: {_headline(error)}. This is a bug in parity, and says nothing "
        "about the model."
    )
    detail = "".join(traceback.TracebackException.from_exception(error).format())
    return RunError(without_secrets(reason), without_secrets(detail), shrinkable=True)


def as_run_error(error: BaseException, culprit: str, of_reference: bool = False) -> BaseException:
    """What to raise in place of `error`, which came out of our running the code that `culprit` names."""
    # pytest.skip and importorskip raise a BaseException, which only the plugin may import.
    if isinstance(error, ExpectedFailure) or type(error).__name__ == "XFailed":
        return ExpectedFailure(str(error))
    if isinstance(error, SkipTest) or type(error).__name__ == "Skipped":
        return Skip(str(error))
    if isinstance(error, (RunError, KeyboardInterrupt)):
        return error
    if isinstance(error, InvalidArgument):
        return RunError(without_secrets(str(error)))
    if _is_our_slip(error):
        return _as_our_fault(error)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not is_plumbing(frame.filename)] or report.stack
    reason, detail = f"{culprit} raised {type(error).__name__}: {_headline(error)}", "".join(report.format())
    failure = RunError(without_secrets(reason), without_secrets(detail), shrinkable=True, refuses=_refusal(error))
    failure.of_reference = of_reference
    return failure


def _headline(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    # A compiler's error opens with a line that only announces the real one.
    return " ".join(lines[: 1 + lines[0].endswith(":")])


def _origin(error: BaseException) -> tuple[TracebackType | None, str]:
    """The innermost entry of its traceback, and the name of the instruction that raised there."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return last, "" if last is None else dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]


def _is_our_slip(error: BaseException) -> bool:
    """Whether a line of parity failed by itself.

    The user's functions and ops may have no frame of their own, but they are passed their arguments with a star. A
    TypeError at any call may come from their signatures, and a `raise` only hands on what they have raised.
    """
    last, instruction = _origin(error)
    if last is None or not last.tb_frame.f_code.co_filename.startswith(_PACKAGE) or not isinstance(error, _SLIPS):
        return False
    is_bad_call = isinstance(error, TypeError) and "CALL" in instruction
    return not (is_bad_call or instruction in ("CALL_FUNCTION_EX", "RAISE_VARARGS"))


def _refusal(error: BaseException) -> Literal["input", "layout"] | None:
    """Tell a guard that was written to turn an input down from a crash.

    A guard is a `raise` or an `assert` of the kinds in `_REFUSING`. The same exceptions are accidents where they come
    out of `math.log(0)`, say, or out of a check inside torch that a NaN has tripped.
    """
    last, instruction = _origin(error)
    if isinstance(error, NotImplementedError):
        return "input"
    if isinstance(error, _REFUSING) and last is not None:
        frame = last.tb_frame
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_standard = os.path.dirname(frame.f_code.co_filename) == os.path.dirname(os.__file__)
        if instruction == "RAISE_VARARGS" and not is_standard and package not in ("torch", "numpy"):
            return "input"
    # Guards in C++, torch's own among them, all raise a RuntimeError.
    return "layout" if isinstance(error, RuntimeError) and _LAYOUT_WORDS.search(str(error)) else None
