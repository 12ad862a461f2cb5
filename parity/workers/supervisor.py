"""A set of warm worker processes that are called together, under a deadline that the parent enforces."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from parity.errors import RunError, is_plumbing
from parity.workers import channel, plain, shipping
from parity.workers.deadline import RAISE_THE_LIMIT
from parity.workers.launcher import START_SECONDS, shared_launcher

T = TypeVar("T")
# After one worker fails, how long to wait for a peer whose failure may have been the cause.
_GRACE_SECONDS = 0.25
_POLL_SECONDS = 0.5
_LOG_BYTES = 2**15
_STACK_FRAMES = 10


@dataclass(eq=False)
class _Worker:
    name: str
    pid: int
    connection: socket.socket
    log: Path
    stacks: Path


class Workers:
    """One process per entry of `environments`, which maps its name ("Rank 0") to its extra environment variables.

    After any error the processes are ended, since their state is then unknown, and `alive` is False. They also end
    with this process. `folder` is scratch space that lasts until `close`. The modules in `preload` are imported
    once, in the process that workers are forked from. With `python`, they run in that interpreter, and take only
    `FileFunction`s, JSON values, tuples, arrays and tensors.
    """

    def __init__(
        self,
        environments: Mapping[str, Mapping[str, str]],
        preload: Sequence[str] = (),
        python: str | os.PathLike[str] | None = None,
    ) -> None:
        if "PARITY_WORKER" in os.environ:
            raise RunError(
                "A worker was asked to start workers while it imported your module. Move the call of parity.check "
                "from the module's top level into a function."
            )
        # Following a symbolic link would lead out of its virtual environment.
        interpreter = None if python is None else os.path.abspath(shutil.which(python) or os.path.expanduser(python))
        self._launcher = shared_launcher(tuple(preload), interpreter)
        self._messages = shipping if python is None else plain
        self.folder = Path(tempfile.mkdtemp(dir=self._launcher.folder))
        self._workers: list[_Worker] = []
        self._sources: dict[str, tuple[str, int]] = {}
        self._ended = False
        with self._ending_on_error():
            for number, (name, environment) in enumerate(environments.items()):
                ours, theirs = socket.socketpair()
                log, stacks = self.folder / f"{number}.log", self.folder / f"{number}.stacks"
                with theirs:
                    request = {"name": name, "log": str(log), "stacks": str(stacks)}
                    pid = self._launcher.start(theirs, environment={**os.environ, **environment}, **request)
                self._workers.append(_Worker(name, pid, ours, log, stacks))

    @property
    def alive(self) -> bool:
        """Whether the workers can take a call: none has failed or died, and no module that they hold has changed."""
        if self._ended or not self._launcher.alive:
            return False
        with selectors.DefaultSelector() as selector:
            for worker in self._workers:
                selector.register(worker.connection, selectors.EVENT_READ)
            if selector.select(0) or any(_status(pid) == psutil.STATUS_ZOMBIE for pid in self.pids):
                return False
        now = {
            name: file if name == file else getattr(sys.modules.get(name), "__file__", None)
            for name, (file, _) in self._sources.items()
        }
        return all(file is None or _stamp(file) == self._sources[name] for name, file in now.items())

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers if worker.pid]

    def call(self, function: Callable[..., T] | plain.FileFunction, *args: Any, timeout: float, doing: str) -> list[T]:
        """Run `function(*args)` on every worker. A failure raises the first worker's own error, as a `RunError`."""
        try:
            frames, sources = self._messages.dumps((function, args))
        except Exception as error:
            fix = (
                "Another interpreter takes only plain values."
                if self._messages is plain
                else "Create locks, files and process groups inside the candidate or its factory, not around them."
            )
            raise RunError(f"The case cannot be sent to worker processes: {error}. {fix}") from None
        self._sources |= {name: _stamp(file) for name, file in sources.items() if name not in self._sources}
        header = json.dumps({"path": list(map(str, sys.path)), "folder": os.getcwd(), "sources": sources}).encode()
        with self._ending_on_error():
            for worker in self._workers:
                worker.connection.settimeout(timeout)
                # A worker that is gone or stuck shows as such when its reply is due.
                with contextlib.suppress(OSError):
                    channel.send(worker.connection, [header, *frames])
            return self._collect(timeout, doing)

    def _collect(self, timeout: float, doing: str) -> list[Any]:
        results: dict[_Worker, Any] = {}
        failures: list[tuple[float, _Worker, BaseException | None]] = []
        importing, limit = set(self._workers), time.monotonic() + max(timeout, START_SECONDS)
        with selectors.DefaultSelector() as selector:
            for worker in self._workers:
                selector.register(worker.connection, selectors.EVENT_READ, worker)
            while selector.get_map() and (left := limit - time.monotonic()) > 0:
                # Imports may take long, but a stopped worker will never finish them.
                if importing and all(_is_stopped(worker.pid) for worker in importing):
                    importing, limit = set(), min(limit, time.monotonic() + timeout)
                ready = selector.select(min(left, _POLL_SECONDS))
                for key in [] if ready else selector.get_map().values():
                    # A process that it forked may hold a dead worker's end of the connection open.
                    if _status(key.data.pid) == psutil.STATUS_ZOMBIE:
                        key.data.connection.shutdown(socket.SHUT_RD)
                for key, _ in ready:
                    worker = key.data
                    try:
                        frames = channel.receive(worker.connection)
                    except (EOFError, OSError):
                        # A death comes first: the others' errors are only its echo.
                        failures.append((0.0, worker, None))
                    else:
                        if not frames:
                            importing.discard(worker)
                            limit = limit if importing else min(limit, time.monotonic() + timeout)
                            continue
                        failed_at, value = self._messages.loads(frames)
                        if failed_at is None:
                            results[worker] = value
                        else:
                            failures.append((failed_at, worker, value))
                    selector.unregister(worker.connection)
                    if failures:
                        limit = min(limit, time.monotonic() + _GRACE_SECONDS)
            waiting = [key.data for key in selector.get_map().values()]
        if len(results) == len(self._workers):
            return [results[worker] for worker in self._workers]
        raise self._explain(sorted(failures, key=lambda failure: failure[0]), waiting, timeout, doing)

    def _explain(
        self,
        failures: Sequence[tuple[float, _Worker, BaseException | None]],
        waiting: Sequence[_Worker],
        timeout: float,
        doing: str,
    ) -> BaseException:
        for worker in waiting:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGUSR1)
        patience = time.monotonic() + 1
        while waiting and time.monotonic() < patience:
            written = all(_tail(worker.stacks) or _is_stopped(worker.pid) for worker in waiting)
            time.sleep(0.02)
            if written:
                break
        places = [
            f"{w.name} has been stopped by a signal." if _is_stopped(w.pid) else f"{w.name} was at:\n{_stack(w)}"
            for w in waiting
        ]
        if not failures:
            done = [worker.name for worker in self._workers if worker not in waiting]
            names = ", ".join(worker.name for worker in waiting)
            places += [f"{', '.join(done)} had finished."] if done else []
            return RunError(f"{names} timed out after {timeout:g} s in {doing}. {RAISE_THE_LIMIT}", "\n".join(places))
        _, first, error = failures[0]
        if error is None:
            code = self._launcher.end(first.pid)
            first.pid = 0
            how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
            error = RunError(f"{first.name} died in {doing}: it {how}.", f"{first.name} was at:\n{_stack(first)}")
        if not isinstance(error, RunError):
            return error
        if others := [worker.name for _, worker, _ in failures[1:]]:
            places.append(f"{', '.join(others)} failed after that.")
        return RunError(error.reason, "\n".join(filter(None, [error.detail, *places])), error.shrinkable)

    def logs(self) -> dict[str, str]:
        """The end of what each worker has printed since `clear_logs`."""
        return {worker.name.lower(): text for worker in self._workers if (text := _tail(worker.log))}

    def clear_logs(self) -> None:
        for worker in self._workers:
            with contextlib.suppress(FileNotFoundError):
                os.truncate(worker.log, 0)

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._end()
            raise

    def _end(self) -> None:
        self._ended = True
        for worker in self._workers:
            if worker.pid:
                self._launcher.end(worker.pid)
                worker.pid = 0
            worker.connection.close()

    def close(self) -> None:
        self._end()
        shutil.rmtree(self.folder, ignore_errors=True)


def _status(pid: int) -> str | None:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status()
    return None


def _is_stopped(pid: int) -> bool:
    return _status(pid) == psutil.STATUS_STOPPED


def _stamp(file: str) -> tuple[str, int]:
    return file, os.stat(file).st_mtime_ns if os.path.exists(file) else 0


def _tail(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_BYTES))
        return file.read(_LOG_BYTES).decode(errors="replace").strip()
    return ""


def _stack(worker: _Worker) -> str:
    """The worker's main thread as faulthandler dumped it, innermost call last and without parity's own frames."""
    threads = _tail(worker.stacks).split("most recent call first")
    frames = [
        line for line in threads[-1].splitlines() if line.startswith('  File "') and not is_plumbing(line.split('"')[1])
    ]
    return "\n".join(reversed(frames[:_STACK_FRAMES])) or "  (it left no stack)"
