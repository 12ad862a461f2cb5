"""The parent's handle on a peer of either kind of swarm."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from parity.adapter import FileFunction, RunError, Workers, start_seconds

_PROBE_SECONDS = 2.0


def spans(blocks: range, servers: int) -> list[range]:
    """Split `blocks` into one consecutive span per server. Some spans are empty if there are too few blocks."""
    bounds = [-(-len(blocks) * number // servers) for number in range(servers + 1)]
    return [blocks[bounds[number] : bounds[number + 1]] for number in range(servers)]


class Peer:
    """A worker with its libp2p daemon. Each is a process group of its own, so that one can fail alone."""

    def __init__(self, name: str, preload: Sequence[str], python: str | None = None) -> None:
        self.name, self.id, self.span = name, "", range(0)
        self.addresses: list[str] = []
        self.workers = Workers({name: {}}, preload, python)

    def call(self, function: str, *args: Any, timeout: float, doing: str, share: Sequence[torch.Tensor] = ()) -> Any:
        """`function` is named as in "server.py:host", since this process does not import hivemind."""
        there = FileFunction(str(Path(__file__).with_name(function)))
        results: list[Any] = self.workers.call(there, *args, timeout=timeout, doing=doing, share=share)
        return results[0]

    def trouble(self) -> RunError | None:
        """What is wrong with its process, if that is dead or stopped."""
        try:
            self.call("loopback.py:answer", timeout=_PROBE_SECONDS, doing="a check of its health")
        except RunError as error:
            return error
        return None

    def __str__(self) -> str:
        blocks = f"blocks {self.span.start} to {self.span[-1]}" if len(self.span) > 1 else f"block {self.span.start}"
        return f"{self.name} (peer {self.id}, {blocks if self.span else 'no blocks'})"


class Peers:
    """The peers of one swarm, which start and end together."""

    def __init__(self, preload: Sequence[str], python: str | None = None) -> None:
        self.members: list[Peer] = []
        self.broken = False
        self._preload, self._python = preload, python

    def start(self, name: str, function: str, *args: Any) -> Peer:
        """Start a peer with `function`, which takes its folder, its threads and `args`, and returns its identity."""
        try:
            return self._start(name, function, args)
        except RunError as error:
            if error.worker_ended_by != "timeout":
                raise
        # Now and then a peer hangs as it starts. That says nothing about the candidate, so it gets a second try.
        self.members.pop().workers.close()
        return self._start(name, function, args)

    def _start(self, name: str, function: str, args: Sequence[Any]) -> Peer:
        self.members.append(peer := Peer(name, self._preload, self._python))
        settings = str(peer.workers.folder), torch.get_num_threads()
        peer.id, peer.addresses = peer.call(function, *settings, *args, timeout=start_seconds(), doing="start-up")
        return peer

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return not self.broken and all(peer.workers.alive for peer in self.members)

    def logs(self) -> dict[str, str]:
        return {name: text for peer in self.members for name, text in peer.workers.logs().items()}

    def close(self) -> None:
        for peer in self.members:
            peer.workers.close()
