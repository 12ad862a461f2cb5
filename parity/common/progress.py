"""Shows how far long work has come: in place on a terminal, and as an occasional line elsewhere."""

import shutil
import sys
import time
from collections.abc import Callable

SLOW_SECONDS = 10.0
"""A log is told of work once it has run for this long."""
_SECONDS_IN_PLACE, _SECONDS_BETWEEN_LINES = 2.0, 30.0
_ERASE = "\r\x1b[K"


def duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


class Progress:
    def __init__(
        self, write: Callable[[str], object], in_place: bool, is_mid_line: bool = False, at_once: bool = False
    ) -> None:
        """`is_mid_line` says that something stands on the cursor's line, as pytest's dots do."""
        self._write, self._in_place, self._is_mid_line = write, in_place, is_mid_line
        self._delay = 0.0 if at_once else _SECONDS_IN_PLACE if in_place else SLOW_SECONDS
        self._started = self._due = 0.0
        self._is_shown = False

    def step(self, name: str, what: str, done: float | None) -> None:
        """`done` is the share of the work that came before this step, if that is known. With 0, new work begins."""
        now = time.monotonic()
        if done == 0 or not self._started:
            self._started, self._due = now, now + self._delay
        if now < self._due:
            return
        left = f", about {duration((now - self._started) * (1 - done) / done)} left" if done else ""
        line, gap = f"{name}: {what}{left}", ("\n" if self._is_mid_line and not self._is_shown else "")
        if self._in_place:
            self._write(f"{gap}{_ERASE}{line[1 - shutil.get_terminal_size().columns :]}")
        else:
            self._write(f"{gap}{line}\n")
            self._due = now + _SECONDS_BETWEEN_LINES
        self._is_shown = True

    def clear(self) -> None:
        if self._is_shown and self._in_place:
            self._write(_ERASE)
        self._is_shown = False


def on_stderr(at_once: bool = False) -> Progress:
    return Progress(lambda text: print(text, end="", file=sys.stderr, flush=True), sys.stderr.isatty(), at_once=at_once)
