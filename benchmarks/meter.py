"""The memory of this process and all below it. This needs Linux."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil


def _kib(file: str, field: str) -> int:
    lines = Path(file).read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith(f"{field}:")), 0) * 1024


def memory() -> tuple[int, int]:
    """In bytes: with each page counted once, and as the sum of the resident sizes.

    Shared memory that no process has touched yet is in nobody's size, so the first figure takes the machine's.
    """
    once, summed = _kib("/proc/meminfo", "Shmem") - _SHARED_AT_FIRST, 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(OSError):
            once += sum(_kib(f"/proc/{process.pid}/smaps_rollup", field) for field in ("Pss_Anon", "Pss_File"))
            summed += _kib(f"/proc/{process.pid}/status", "VmRSS")
    return once, summed


def anonymous_memory() -> int:
    """What the processes below this one hold and the system cannot take back, as it can the pages of a mapped file."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            total += sum(_kib(f"/proc/{process.pid}/status", field) for field in ("RssAnon", "RssShmem"))
    return total


@contextlib.contextmanager
def peak(every: float = 0.1, memory: Callable[[], tuple[int, ...]] = memory) -> Iterator[list[int]]:
    """The highest of each figure of `memory` while the block runs, from a sample `every` so many seconds."""
    highest, over = list(memory()), threading.Event()

    def watch() -> None:
        while not over.wait(every):
            highest[:] = map(max, highest, memory())

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield highest
    finally:
        over.set()
        watcher.join()


_SHARED_AT_FIRST = _kib("/proc/meminfo", "Shmem")
