"""The parent's handle on the template process."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from parity.errors import RunError
from parity.workers import channel

START_SECONDS = 300.0
"""The limit for imports and start-up, which are no fault of a candidate and are slow on a busy machine."""


class Launcher:
    """Forks and ends workers. Its `folder` is removed when this process ends, however that happens."""

    def __init__(self, preload: tuple[str, ...]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="parity-"))
        self._control, theirs = socket.socketpair()
        self._control.settimeout(START_SECONDS)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])),
            # Any other way of asking whether there is a GPU starts CUDA, which does not survive a fork.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
        with theirs, (self.folder / "template.log").open("wb") as log:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-P",
                    "-m",
                    "parity.workers.template",
                    str(theirs.fileno()),
                    self.folder,
                    *preload,
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        self._owner = os.getpid()
        atexit.register(self.close)

    @property
    def alive(self) -> bool:
        return self._owner == os.getpid() and self._control.fileno() >= 0 and self._process.poll() is None

    def start(self, connection: socket.socket, **request: Any) -> int:
        """Fork a worker that serves `connection`, and return its process id."""
        try:
            return self._ask(request, [connection.fileno()])
        except (OSError, EOFError) as error:
            log = self.folder / "template.log"
            raise RunError(
                f"No worker process could be started ({error!r}).", log.read_text() if log.exists() else ""
            ) from None

    def end(self, pid: int) -> int | None:
        """Kill a worker if it still runs, and return its exit code."""
        with contextlib.suppress(OSError, EOFError):
            return self._ask({"end": pid}, []) if self.alive else None
        return None

    def _ask(self, request: dict[str, Any], descriptors: list[int]) -> int:
        try:
            socket.send_fds(self._control, [b"."], descriptors)
            channel.send(self._control, [json.dumps(request).encode()])
            return int(channel.receive(self._control)[0])
        except BaseException:
            # Half an exchange would put every later one out of step.
            self._control.close()
            raise

    def close(self) -> None:
        if self._owner == os.getpid():
            self._control.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)


_launchers: dict[tuple[str, ...], Launcher] = {}


def shared_launcher(preload: tuple[str, ...]) -> Launcher:
    """Each set of preloaded modules has its own template, so that what an import does reaches no other worker."""
    if preload not in _launchers or not _launchers[preload].alive:
        _launchers[preload] = Launcher(preload)
    return _launchers[preload]
