"""The parent's handle on the template process."""

import atexit
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from parity.common.errors import RunError
from parity.workers import channel
from parity.workers.deadline import RAISE_THE_LIMIT, start_seconds

_GIVE_A_PYTHON = "Give the path of an interpreter, such as venv/bin/python."
# This makes our package importable and nothing that is installed beside it, which another environment must not see.
_BOOT = """
import importlib.util, os, sys
sys.path[:] = filter(None, sys.path)
spec = importlib.util.spec_from_file_location("parity", sys.argv[1])
spec.loader.exec_module(sys.modules.setdefault("parity", importlib.util.module_from_spec(spec)))
importlib.import_module("parity.workers.template").main(*sys.argv[2:])
os._exit(0)
"""


class Launcher:
    """Forks and ends workers. Its `folder` is removed when this process ends, however that happens."""

    def __init__(self, preload: tuple[str, ...], python: str | None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="parity-"))
        self._python = python or sys.executable
        self._control, theirs = socket.socketpair()
        # Any other way of asking whether there is a GPU starts CUDA, which does not survive a fork.
        environment = os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        # Huge pages spare large tensors most of their page faults.
        environment["GLIBC_TUNABLES"] = ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.getenv("GLIBC_TUNABLES")]))
        arguments = [str(theirs.fileno()), str(self.folder), "plain" if python else "shipping", *preload]
        with theirs, (self.folder / "template.log").open("wb") as log:
            try:
                self._process = subprocess.Popen(
                    [self._python, "-u", "-c", _BOOT, Path(__file__).parents[1] / "__init__.py", *arguments],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=environment,
                    start_new_session=True,
                )
            except OSError as error:
                self._control.close()
                shutil.rmtree(self.folder)
                raise RunError(f"{self._python} cannot be started: {error.strerror}. {_GIVE_A_PYTHON}") from None
        self._owner = os.getpid()
        atexit.register(self.close)

    @property
    def alive(self) -> bool:
        return self._owner == os.getpid() and self._control.fileno() >= 0 and self._process.poll() is None

    def start(self, connection: socket.socket, **request: Any) -> int:
        """Fork a worker that serves `connection`, and return its process id."""
        try:
            return self._ask(request, [connection.fileno()])
        except TimeoutError:
            os.killpg(self._process.pid, signal.SIGKILL)
            raise RunError(
                f"Starting {self._python} timed out after {start_seconds():g} s. {RAISE_THE_LIMIT}"
            ) from None
        except (OSError, EOFError) as error:
            log = self.folder / "template.log"
            hint = "" if self._python == sys.executable else f" {_GIVE_A_PYTHON}"
            raise RunError(
                f"No worker process could be started with {self._python} ({error!r}).{hint}",
                log.read_text(errors="replace") if log.exists() else "",
            ) from None

    def end(self, pid: int) -> int | None:
        """Kill a worker if it still runs, and return its exit code."""
        with contextlib.suppress(OSError, EOFError):
            return self._ask({"end": pid}, []) if self.alive else None
        return None

    def _ask(self, request: dict[str, Any], descriptors: list[int]) -> int:
        try:
            self._control.settimeout(start_seconds())
            socket.send_fds(self._control, [b"."], descriptors)
            channel.send(self._control, [json.dumps(request).encode()])
            return int(bytes(channel.receive(self._control)[0]))
        except BaseException:
            # Half an exchange would put every later one out of step.
            self._control.close()
            raise

    def close(self) -> None:
        if self._owner == os.getpid():
            self._control.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
                shutil.rmtree(self.folder, ignore_errors=True)


_launchers: dict[tuple[tuple[str, ...], str | None], Launcher] = {}


def shared_launcher(preload: tuple[str, ...], python: str | None) -> Launcher:
    """Each set of preloaded modules has its own template, so that what an import does reaches no other worker."""
    key = preload, python
    if key not in _launchers or not _launchers[key].alive:
        _launchers[key] = Launcher(*key)
    return _launchers[key]
