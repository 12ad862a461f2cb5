"""A set of warm worker processes that are called together, under a deadline that the parent enforces."""

import contextlib
import os
import selectors
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from parity.common.errors import RunError, is_plumbing
from parity.workers import channel, named, plain, shipping
from parity.workers.deadline import RAISE_THE_LIMIT, start_seconds
from parity.workers.hosts import Host, HostConnection, RemoteProcesses
from parity.workers.processes import LocalProcesses

T = TypeVar("T")
# After one worker fails, how long to wait for a peer whose failure may have been the cause.
_GRACE_SECONDS = 0.25
_POLL_SECONDS = 0.5
_LOG_BYTES = 2**15
_STACK_FRAMES = 10
_FIXES = {
    shipping: "Create locks, files and process groups inside the candidate or its factory, not around them.",
    plain: "Another interpreter takes only plain values.",
    named: "Inputs for another host take tensors and plain values in lists, tuples and dicts. Build more in call=.",
}


@dataclass(eq=False)
class _Worker:
    name: str
    number: int
    processes: LocalProcesses | RemoteProcesses
    connection: socket.socket
    codec: Any
    """The module that writes and reads its messages."""

    @property
    def status(self) -> str:
        return self.processes.status(self.number)

    def tail(self, kind: str) -> str:
        return self.processes.read(f"{self.number}.{kind}", _LOG_BYTES).strip()


class Workers:
    """One process per entry of `environments`, which maps its name ("Rank 0") to its extra environment variables.

    After any error the processes are ended, since their state is then unknown, and `alive` is False. They also end
    with this process. `folder` is scratch space that lasts until `close`, and a worker finds its host's in the variable
    PARITY_WORKER. The modules in `preload` are imported once, in the process that workers are forked from. With
    `python`, they run in that interpreter, and take only `FileFunction`s, JSON values, tuples, arrays and tensors.
    `hosts`, from `hosts_for`, says where each runs.
    """

    def __init__(
        self,
        environments: Mapping[str, Mapping[str, str]],
        preload: Sequence[str] = (),
        python: str | os.PathLike[str] | None = None,
        hosts: Sequence[Host] = (),
    ) -> None:
        if "PARITY_WORKER" in os.environ:
            raise RunError(
                "A worker was asked to start workers while it imported your module. Move the call of parity.check "
                "from the module's top level into a function."
            )
        # Following a symbolic link would lead out of its virtual environment.
        interpreter = None if python is None else os.path.abspath(shutil.which(python) or os.path.expanduser(python))
        self._here = LocalProcesses(preload, interpreter)
        self._remote: dict[HostConnection, RemoteProcesses] = {}
        self.folder = self._here.folder
        self._workers: list[_Worker] = []
        self._sources: dict[str, tuple[str, int]] = {}
        self._ended = False
        with self._ending_on_error():
            for number, (name, environment) in enumerate(environments.items()):
                processes: LocalProcesses | RemoteProcesses = self._here
                codec: Any = shipping if python is None else plain
                if hosts and (link := hosts[number].link) is not None:
                    processes = self._remote[link] = self._remote.get(link) or RemoteProcesses(link, preload)
                    name, codec = f"{name} on {link.name}", named
                self._workers.append(
                    _Worker(name, number, processes, processes.start(number, name, environment), codec)
                )

    @property
    def alive(self) -> bool:
        """Whether the workers can take a call: none has failed or died, and no module that they hold has changed."""
        if self._ended:
            return False
        with selectors.DefaultSelector() as selector:
            for worker in self._workers:
                selector.register(worker.connection, selectors.EVENT_READ)
            if selector.select(0) or any(worker.status == "dead" for worker in self._workers):
                return False
        now = {
            name: file if name == file else getattr(sys.modules.get(name), "__file__", None)
            for name, (file, _) in self._sources.items()
        }
        return all(file is None or _stamp(file) == self._sources[name] for name, file in now.items())

    @property
    def pids(self) -> list[int]:
        """Of the workers on this machine."""
        return list(self._here.pids.values())

    def call(
        self,
        function: Callable[..., T] | plain.FileFunction,
        *args: Any,
        timeout: float,
        doing: str,
        share: Sequence[torch.Tensor] = (),
    ) -> list[T]:
        """Run `function(*args)` on every worker. A failure raises the first worker's own error, as a `RunError`.

        Large tensors reach local workers through shared memory. Those listed in `share` move there in this process too.
        """
        with contextlib.ExitStack() as stack:
            outgoing = {
                codec: stack.enter_context(contextlib.closing(self._message(codec, (function, args))))
                for codec in {worker.codec for worker in self._workers}
            }
            if share and shipping in outgoing:
                shipping.move_into(outgoing[shipping], share)
            with self._ending_on_error():
                for worker in self._workers:
                    worker.connection.settimeout(timeout)
                    # A worker that is gone or stuck shows as such when its reply is due.
                    with contextlib.suppress(OSError):
                        outgoing[worker.codec].send(worker.connection)
            outgoing.clear()
        with self._ending_on_error():
            return self._collect(timeout, doing)

    def _message(self, codec: Any, value: object) -> channel.Message:
        try:
            frames, sources = codec.dumps(value)
        except Exception as error:
            raise RunError(f"The case cannot be sent to worker processes: {error}. {_FIXES[codec]}") from None
        if codec is named:
            for processes in self._remote.values():
                processes.expect(sources)
            return channel.Message([b"{}", *frames], local=False)
        self._sources |= {name: _stamp(file) for name, file in sources.items() if name not in self._sources}
        return channel.Message([shipping.context(sources), *frames], local=True)

    def _collect(self, timeout: float, doing: str) -> list[Any]:
        results: dict[_Worker, Any] = {}
        failures: list[tuple[float, _Worker, BaseException | None]] = []
        importing, limit = set(self._workers), time.monotonic() + max(timeout, start_seconds())
        with selectors.DefaultSelector() as selector:
            for worker in self._workers:
                selector.register(worker.connection, selectors.EVENT_READ, worker)
            while selector.get_map() and (left := limit - time.monotonic()) > 0:
                # Imports may take long, but a stopped worker will never finish them.
                ready = selector.select(min(left, _POLL_SECONDS))
                if importing and not ready and all(worker.status == "stopped" for worker in importing):
                    importing, limit = set(), min(limit, time.monotonic() + timeout)
                for key in [] if ready else selector.get_map().values():
                    # A process that it forked may hold a dead worker's end of the connection open.
                    if key.data.status == "dead":
                        with contextlib.suppress(OSError):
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
                        failed_at, value = worker.codec.loads(frames)
                        if failed_at is None:
                            results[worker] = value
                        else:
                            # Hosts' clocks differ, so there the order of arrival must do.
                            failures.append((time.time() if self._remote else failed_at, worker, value))
                    selector.unregister(worker.connection)
                    if failures:
                        limit = min(limit, time.monotonic() + _GRACE_SECONDS)
            waiting = [key.data for key in selector.get_map().values()]
        if len(results) == len(self._workers):
            return [results[worker] for worker in self._workers]
        late = f"{timeout:g} s in {doing}. {RAISE_THE_LIMIT}"
        if importing:
            late = f"{max(timeout, start_seconds()):g} s in importing and unpickling, before {doing}. {RAISE_THE_LIMIT}"
        raise self._explain(sorted(failures, key=lambda failure: failure[0]), waiting, late, doing)

    def _explain(
        self,
        failures: Sequence[tuple[float, _Worker, BaseException | None]],
        waiting: Sequence[_Worker],
        late: str,
        doing: str,
    ) -> BaseException:
        for worker in waiting:
            worker.processes.dump_stacks(worker.number)
        patience = time.monotonic() + 1
        while waiting and time.monotonic() < patience:
            written = all(worker.tail("stacks") or worker.status == "stopped" for worker in waiting)
            time.sleep(0.02)
            if written:
                break
        places = [
            f"{w.name} has been stopped by a signal." if w.status == "stopped" else f"{w.name} was at:\n{_stack(w)}"
            for w in waiting
        ]
        if not failures:
            done = [worker.name for worker in self._workers if worker not in waiting]
            names = ", ".join(worker.name for worker in waiting)
            places += [f"{', '.join(done)} had finished."] if done else []
            return RunError(f"{names} timed out after {late}", "\n".join(places), worker_ended_by="timeout")
        _, first, error = failures[0]
        if error is None:
            code = first.processes.end(first.number)
            how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
            how = "was lost with the process or the host that started it" if code is None else how
            place = f"{first.name} was at:\n{_stack(first)}"
            error = RunError(f"{first.name} died in {doing}: it {how}.", place, worker_ended_by="death")
        if not isinstance(error, RunError):
            return error
        if others := [worker.name for _, worker, _ in failures[1:]]:
            places.append(f"{', '.join(others)} failed after that.")
        detail = "\n".join(filter(None, [error.detail, *places]))
        return RunError(
            error.reason, detail, error.shrinkable, worker_ended_by=error.worker_ended_by, refuses=error.refuses
        )

    def logs(self) -> dict[str, str]:
        """The end of what each worker has printed since `clear_logs`."""
        return {worker.name.lower(): text for worker in self._workers if (text := worker.tail("log"))}

    def clear_logs(self) -> None:
        for worker in self._workers:
            worker.processes.clear(f"{worker.number}.log")

    def read(self, pattern: str) -> list[str]:
        """For each worker, the text of a file in its folder, also after it has died. "{}" stands for its number."""
        return [worker.processes.read(pattern.format(worker.number)) for worker in self._workers]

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
            worker.processes.end(worker.number)
            worker.connection.close()

    def close(self) -> None:
        self._end()
        self._here.close()
        for processes in self._remote.values():
            processes.close()


def _stamp(file: str) -> tuple[str, int]:
    return file, os.stat(file).st_mtime_ns if os.path.exists(file) else 0


def _stack(worker: _Worker) -> str:
    """The worker's main thread as faulthandler dumped it, innermost call last and without parity's own frames."""
    threads = worker.tail("stacks").split("most recent call first")
    frames = [
        line for line in threads[-1].splitlines() if line.startswith('  File "') and not is_plumbing(line.split('"')[1])
    ]
    return "\n".join(reversed(frames[:_STACK_FRAMES])) or "  (it left no stack)"
