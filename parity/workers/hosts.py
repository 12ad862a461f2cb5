"""Other hosts, as the first one sees them. It asks each to start and end workers, which then connect to it."""

import contextlib
import hmac
import itertools
import json
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from parity.common.errors import RunError
from parity.trace.job import Job
from parity.workers import channel, named
from parity.workers.deadline import start_seconds

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
ANSWER_SECONDS = 30.0


class Listener:
    """Listens for the other hosts, which know its `token` from torchrun's store."""

    def __init__(self, address: str, token: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        self.port: int = self._listener.getsockname()[1]
        self._token = token.encode()

    def admit(self, seconds: float) -> socket.socket:
        limit = time.monotonic() + seconds
        while True:
            self._listener.settimeout(max(limit - time.monotonic(), 0.01))
            connection = self._listener.accept()[0]
            connection.settimeout(ANSWER_SECONDS / 10)
            with contextlib.suppress(OSError, EOFError):
                if hmac.compare_digest(bytes(channel.read(connection, len(self._token))), self._token):
                    return tuned(connection)
            connection.close()

    def close(self) -> None:
        self._listener.close()


def tuned(connection: socket.socket) -> socket.socket:
    """Make the socket send without delay, and notice within a minute if the other host silently disappears."""
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return connection


class HostConnection:
    """The connection to the pytest process of another host."""

    def __init__(self, name: str, connection: socket.socket, listener: Listener) -> None:
        self.name, self.listener, self._connection = name, listener, connection

    def ask(self, *request: Any, seconds: float = ANSWER_SECONDS) -> Any:
        try:
            self._connection.settimeout(seconds)
            channel.send(self._connection, [json.dumps(request).encode()])
            answer = json.loads(bytes(channel.receive(self._connection)[0]))
        except BaseException as error:
            # After half an exchange, every later request would get the wrong answer.
            self._connection.close()
            if isinstance(error, OSError | EOFError):
                raise RunError(f"The host {self.name} was lost ({error!r}). See what torchrun printed there.") from None
            raise
        if "error" in answer:
            raise RunError(f"On the host {self.name}: {answer['error']}", answer["detail"])
        return answer["value"]


@dataclass(frozen=True)
class Host:
    """A machine for workers. Others reach it at `address`, and `variables` name that interface for gloo and NCCL."""

    name: str
    address: str
    gpus: int
    variables: Mapping[str, str] = field(compare=False)
    link: HostConnection | None = None
    """None for this machine."""


joined: list[Host] = []
"""All hosts of a run that torchrun started, this one first."""


def hosts_for(workers: int, job: Job | None = None) -> tuple[Host, ...]:
    """Return the host of each worker. That is this machine's loopback, unless the run spans hosts.

    The workers also stay on this machine if the other hosts do not have the case of `job`, as under `parity.check`.
    """
    count = min(len(joined), workers) if job is None or named.is_known(job.case.candidate) else 1
    if count > 1:
        return tuple(joined[number * count // workers] for number in range(workers))
    variables = dict.fromkeys(INTERFACE_VARIABLES, "lo0" if sys.platform == "darwin" else "lo")
    return (Host(socket.gethostname(), "127.0.0.1", torch.cuda.device_count(), variables),) * workers


class RemoteProcesses:
    """Stands for a `LocalProcesses` on another host. If the host is lost, workers count as dead and files as empty."""

    _keys = itertools.count()

    def __init__(self, link: HostConnection, preload: Sequence[str]) -> None:
        self._link, self._key = link, next(self._keys)
        self._items: set[str] = set()
        link.ask("open", self._key, list(preload))

    def start(self, number: int, name: str, environment: Mapping[str, str]) -> socket.socket:
        self._link.ask("start", self._key, number, name, dict(environment), seconds=start_seconds() + ANSWER_SECONDS)
        try:
            return self._link.listener.admit(ANSWER_SECONDS)
        except OSError as error:
            raise RunError(f"{name} did not connect ({error!r}).") from None

    def expect(self, items: Sequence[str]) -> None:
        """Ask the host to make the user's objects in these items available to its workers."""
        for item in set(items) - self._items:
            self._link.ask("expect", self._key, item)
            self._items.add(item)

    def _try(self, method: str, *args: Any) -> Any:
        with contextlib.suppress(RunError):
            return self._link.ask(method, self._key, *args)
        return None

    def status(self, number: int) -> str:
        return str(self._try("status", number) or "dead")

    def dump_stacks(self, number: int) -> None:
        self._try("dump_stacks", number)

    def read(self, name: str, last: int | None = None) -> str:
        return str(self._try("read", name, last) or "")

    def clear(self, name: str) -> None:
        self._try("clear", name)

    def end(self, number: int) -> int | None:
        code: int | None = self._try("end", number)
        return code

    def close(self) -> None:
        self._try("close")
