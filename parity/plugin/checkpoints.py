"""Writes the report while the run goes on, so that one which is killed leaves its results too."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

_SOONEST_SECONDS = 1.0
# The pause between two writes, as a multiple of the time that one takes.
_PAUSE = 100


class Checkpoints:
    def __init__(self, write: Callable[[], object]) -> None:
        self._write, self._pause = write, _SOONEST_SECONDS
        self._changed, self._over = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="parity-checkpoints", daemon=True)

    def changed(self) -> None:
        self._changed.set()
        if self._thread.ident is None:
            self._thread.start()

    def _run(self) -> None:
        while not self._over.wait(self._pause):
            if self._changed.is_set():
                self._changed.clear()
                started = time.thread_time()
                # The last write, at the end of the run, says what went wrong.
                with contextlib.suppress(OSError):
                    self._write()
                self._pause = max(_SOONEST_SECONDS, _PAUSE * (time.thread_time() - started))

    def close(self) -> None:
        self._over.set()
        if self._thread.ident is not None:
            self._thread.join()
