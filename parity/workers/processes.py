"""The workers of one set that run on this machine: their processes, and the folder with their files."""

import contextlib
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from parity.workers.launcher import shared_launcher


class LocalProcesses:
    """Workers are known by number. Except for `start`, methods use plain values, so that another host can call them."""

    def __init__(self, preload: Sequence[str], python: str | None) -> None:
        self._launcher = shared_launcher(tuple(preload), python)
        self.folder = Path(tempfile.mkdtemp(dir=self._launcher.folder))
        self.pids: dict[int, int] = {}

    def start(self, number: int, name: str, environment: Mapping[str, str]) -> socket.socket:
        """Start a worker, and return the connection to it."""
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as undo, theirs:
            undo.enter_context(ours)
            self.attach(theirs, number, name, environment)
            undo.pop_all()
        return ours

    def attach(self, connection: socket.socket, number: int, name: str, environment: Mapping[str, str]) -> None:
        """Start a worker that serves `connection`."""
        files = {kind: str(self.folder / f"{number}.{kind}") for kind in ("log", "stacks")}
        variables = {**os.environ, **environment, "PARITY_WORKER": str(self.folder)}
        self.pids[number] = self._launcher.start(connection, name=name, environment=variables, **files)

    def status(self, number: int) -> str:
        """Whether it is "running", "stopped" by a signal, or "dead"."""
        with contextlib.suppress(psutil.Error, KeyError):
            status = psutil.Process(self.pids[number]).status() if self._launcher.alive else psutil.STATUS_ZOMBIE
            return {psutil.STATUS_ZOMBIE: "dead", psutil.STATUS_STOPPED: "stopped"}.get(status, "running")
        return "dead"

    def dump_stacks(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, KeyError):
            os.kill(self.pids[number], signal.SIGUSR1)

    def read(self, name: str, last: int | None = None) -> str:
        """Return the text of a file in the folder, or only its `last` bytes."""
        with contextlib.suppress(FileNotFoundError), (self.folder / Path(name).name).open("rb") as file:
            file.seek(0 if last is None else max(0, os.fstat(file.fileno()).st_size - last))
            return file.read(last).decode(errors="replace")
        return ""

    def clear(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self.folder / Path(name).name, 0)

    def end(self, number: int) -> int | None:
        """Kill a worker if it still runs, and return its exit code."""
        return self._launcher.end(self.pids.pop(number)) if number in self.pids else None

    def close(self) -> None:
        for number in list(self.pids):
            self.end(number)
        shutil.rmtree(self.folder, ignore_errors=True)
