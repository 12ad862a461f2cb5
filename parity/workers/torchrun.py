"""A run that torchrun started on several hosts. The first leads, and the others start the workers that it asks for."""

import contextlib
import dataclasses
import json
import os
import secrets
import socket
from datetime import timedelta
from importlib import metadata
from typing import Any

import psutil
import torch
import torch.distributed as dist

from parity.common.errors import RunError
from parity.workers import channel, hosts, named
from parity.workers.hosts import ANSWER_SECONDS, INTERFACE_VARIABLES, Host, HostConnection, Listener
from parity.workers.processes import LocalProcesses

# Libraries would take these to mean that the reference is a rank too.
_LAUNCHED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "GROUP_RANK")
_MEETING_SECONDS = 300.0
_PROCESS_METHODS = ("status", "dump_stacks", "read", "clear", "end", "close")


def take_part() -> int | None:
    """On the first host, connect to the others and return None. On the others, serve it and return its exit status."""
    node, nodes, first = int(os.environ["GROUP_RANK"]), int(os.environ["GROUP_WORLD_SIZE"]), os.environ["MASTER_ADDR"]
    spare = os.environ["LOCAL_RANK"] != "0"
    try:
        store = next(dist.rendezvous("env://", timeout=timedelta(seconds=_MEETING_SECONDS)))[0]  # type: ignore[attr-defined]
        store = dist.PrefixStore(f"parity/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)  # type: ignore[attr-defined]
        for name in [name for name in os.environ if name in _LAUNCHED or name.startswith("TORCHELASTIC_")]:
            del os.environ[name]
        if spare:
            return 0
        if node:
            return _Follower(store, node, first).serve()
        if nodes > 1:
            _lead(store, nodes)
        return None
    except (OSError, EOFError, dist.DistError) as error:
        whom = "the first host" if node else "the other hosts"
        raise RunError(f"There is no connection to {whom} ({error!r}). See what torchrun printed there.") from None


def dismiss(status: int) -> None:
    """Let the other hosts end with this exit status."""
    links = [host.link for host in hosts.joined if host.link is not None]
    hosts.joined.clear()
    for link in links:
        with contextlib.suppress(RunError):
            link.ask("exit", status)
        link.listener.close()


def _this_host(toward: str) -> Host:
    family, _, _, _, there = socket.getaddrinfo(toward, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(there)  # This chooses a route, and sends nothing.
        address = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    interface = next((name for name, own in interfaces if address in [a.address.split("%")[0] for a in own]), "lo")
    variables = {name: os.environ.get(name, interface) for name in INTERFACE_VARIABLES}
    return Host(f"{socket.gethostname()} ({address})", address, torch.cuda.device_count(), variables)


def _lead(store: Any, nodes: int) -> None:
    others = [json.loads(store.get(f"host{node}")) for node in range(1, nodes)]
    # The name by which torchrun knows this host may resolve to loopback here, so use the route to another host.
    me, token = _this_host(others[0]["host"]["address"]), secrets.token_hex()
    listener = Listener(me.address, token)
    store.set("listener", json.dumps([me.address, listener.port, token]))
    connections = {}
    for _ in others:
        connection = listener.admit(_MEETING_SECONDS)
        connections[int(bytes(channel.receive(connection)[0]))] = connection
    hosts.joined[:] = [me] + [
        Host(**other["host"] | {"link": HostConnection(other["host"]["name"], connections[node], listener)})
        for node, other in enumerate(others, start=1)
    ]
    for other in others:
        if other["version"] != (ours := metadata.version("pytest-parity")):
            raise RunError(
                f"The host {other['host']['name']} has pytest-parity {other['version']}, and this one has {ours}. "
                "Install the same on all."
            )


class _Follower:
    def __init__(self, store: Any, node: int, first: str) -> None:
        me = {"host": dataclasses.asdict(_this_host(first)), "version": metadata.version("pytest-parity")}
        store.set(f"host{node}", json.dumps(me))
        self._address, self._port, self._token = json.loads(store.get("listener"))
        self._processes: dict[int, LocalProcesses] = {}
        self._control = self._connect()
        channel.send(self._control, [str(node).encode()])

    def _connect(self) -> socket.socket:
        connection = socket.create_connection((self._address, self._port), ANSWER_SECONDS)
        connection.sendall(self._token.encode())
        return hosts.tuned(connection)

    def serve(self) -> int:
        with self._control:
            while True:
                method, key, *args = json.loads(bytes(channel.receive(self._control)[0]))
                try:
                    answer = {"value": None if method == "exit" else self._answer(method, key, *args)}
                except RunError as error:
                    answer = {"error": error.reason, "detail": error.detail}
                except Exception as error:
                    answer = {"error": f"{type(error).__name__}: {error}", "detail": ""}
                channel.send(self._control, [json.dumps(answer).encode()])
                if method == "exit":
                    return int(key)

    def _answer(self, method: str, key: int, *args: Any) -> Any:
        if method == "open":
            self._processes[key] = LocalProcesses(args[0], None)
        elif method == "start":
            with self._connect() as connection:
                self._processes[key].attach(connection, *args)
        elif method == "expect" and not named.share_item(self._processes[key].folder, args[0]):
            raise RunError(
                "pytest did not collect this item, or its file differs from the first host's. Give every host the "
                "same files and the same arguments."
            )
        elif method in _PROCESS_METHODS:
            return getattr(self._processes.pop(key) if method == "close" else self._processes[key], method)(*args)
        return None
