"""A time limit for code that runs in this process."""

import contextlib
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType

from parity.common.errors import RunError

RAISE_THE_LIMIT = "If it is only slow, raise --parity-timeout (or timeout= of parity.check)."
# Imports are no fault of a candidate, and are slow on a busy machine, so starting gets more time than a phase does.
_START_FACTOR, _START_EXTRA_SECONDS = 2, 30.0
_timeout: ContextVar[float] = ContextVar("parity timeout", default=120.0)


def start_seconds() -> float:
    """The limit for starting a worker, importing and unpickling. It follows the time-out of the running item."""
    return _START_FACTOR * _timeout.get() + _START_EXTRA_SECONDS


@contextlib.contextmanager
def under_timeout(seconds: float) -> Iterator[None]:
    token = _timeout.set(seconds)
    try:
        yield
    finally:
        _timeout.reset(token)


class _Expired(BaseException):
    """No `except Exception` in the interrupted code can swallow this."""


@contextlib.contextmanager
def deadline(seconds: float, what: str) -> Iterator[None]:
    """Interrupt the block after `seconds`. This needs SIGALRM and the main thread, and cannot stop a stuck kernel."""
    usable = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    outer = signal.getitimer(signal.ITIMER_REAL)[0] if usable else 0.0
    if not usable or 0 < outer <= seconds:
        yield
        return

    def expire(_: int, frame: FrameType | None) -> None:
        raise _Expired("".join(traceback.format_stack(frame, limit=6)))

    started, previous = time.monotonic(), signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _Expired as expired:
        raise RunError(f"{what} timed out after {seconds:g} s. {RAISE_THE_LIMIT}", f"It was at:\n{expired}") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        if outer:
            signal.setitimer(signal.ITIMER_REAL, max(outer - (time.monotonic() - started), 1e-3))
