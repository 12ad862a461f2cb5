"""A private swarm that stays warm across examples and test items: a DHT, servers, and the client's peer."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from parity.adapter import RunError, Warm, start_seconds
from parity_swarm.peers import Peer, Peers, spans

_PRELOAD = ("hivemind", "transformers.modeling_utils")
_GRACE_SECONDS = 10.0


class Network(Peers):
    def __init__(self, servers: int) -> None:
        super().__init__(_PRELOAD)
        self._loads = itertools.count()
        self._route: list[tuple[str, Peer]] = []
        with self.closing_on_error():
            first = self.start("The DHT", "node.py:join", [])
            self.servers = [self.start(f"Server {n}", "server.py:start", first.addresses) for n in range(servers)]
            self.client = self.start("The client", "node.py:join", first.addresses)

    def host(self, blocks: Sequence[nn.Module], timeout: float) -> None:
        """Give each server its span and no other weights, then look the blocks up as a client would."""
        load = next(self._loads)
        ids = [f"load{load}.{index}" for index in range(len(blocks))]
        for server, span in zip(self.servers, spans(range(len(blocks)), len(self.servers)), strict=True):
            server.span = span
            server.workers.clear_logs()
            hosted, weights = {ids[i]: blocks[i] for i in span}, [p for i in span for p in blocks[i].parameters()]
            try:
                server.call("server.py:host", hosted, timeout=timeout, doing="loading", share=weights)
            except RunError as error:
                raise RunError(f"{server} could not load. {error.reason}", error.detail) from None
        found = self.client.call("client.py:find", ids, timeout=start_seconds(), doing="a DHT lookup")
        by_id = {server.id: server for server in self.servers}
        if missing := [str(index) for index, block in enumerate(ids) if found.get(block) not in by_id]:
            self.broken = True
            raise RunError(f"The DHT knows no server for the blocks {', '.join(missing)}.")
        self._route = [(block, by_id[found[block]]) for block in ids]

    def expect_cache(self, key: int, blank: Any, timeout: float) -> None:
        for server in self.servers:
            try:
                server.call("server.py:expect_cache", key, blank, timeout=timeout, doing="opening a session")
            except RunError as error:
                raise RunError(f"{server} was lost. {error.reason}", error.detail) from None

    def call(
        self, index: int, header: dict[str, Any], tensors: list[torch.Tensor], seconds: float, doing: str
    ) -> tuple[str, dict[str, Any], list[torch.Tensor]]:
        """Call one block. Return how the message was sent, and the reply's header and tensors."""
        block, server = self._route[index]
        message = header | {"block": block}, [tensor.detach() for tensor in tensors]
        way, (reply, results) = self.client.call(
            "client.py:call", server.id, message, seconds, timeout=seconds + _GRACE_SECONDS, doing=f"calling {server}"
        )
        if way == "lost":
            self.broken, trouble = True, server.trouble()
            what = f"was lost ({reply['error']})" if reply["error"] else "timed out"
            raise RunError(f"{server} {what} in {doing} of block {index}.", str(trouble or ""))
        if "error" in reply:
            reason = f"{server} raised, in {doing} of block {index}, {reply['error']}"
            raise RunError(reason, reply["traceback"], shrinkable=True)
        return way, reply, results


warm_networks = Warm(Network, kept=2)
