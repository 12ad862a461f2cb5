"""A Petals client with the swarm that it uses: a private one that stays warm, or the user's."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

from parity.adapter import RunError, Warm, start_seconds
from parity_swarm.peers import Peer, Peers, spans

_PRELOAD = ("hivemind", "peft", "tensor_parallel", "transformers.models.bloom.modeling_bloom")
_PRIVATE_PREFIX = "parity"
_LOOKUP_SECONDS = 30.0


@dataclass(frozen=True)
class Plan:
    python: str
    model: str
    blocks: range | None
    dtype: str
    servers: int
    initial_peers: tuple[str, ...]
    dht_prefix: str | None
    timeout: float = field(compare=False)
    """Each job has its own, which is no reason to start another swarm."""


class PetalsNetwork(Peers):
    def __init__(self, plan: Plan) -> None:
        super().__init__(_PRELOAD, plan.python)
        self.plan, self.addresses = plan, list(plan.initial_peers)
        self.servers: list[Peer] = []
        self._numbers = itertools.count()
        self._prefix = plan.dht_prefix or (None if plan.initial_peers else _PRIVATE_PREFIX)
        with self.closing_on_error():
            if not plan.initial_peers:
                self._start_swarm()
            self._client = self.start("The Petals client", "petals_worker.py:join", self.addresses)
            span = plan.blocks and (plan.blocks.start, plan.blocks.stop)
            settings = plan.model, self._prefix, span, plan.dtype, plan.timeout
            self._client.call("petals_worker.py:connect", *settings, timeout=start_seconds(), doing="loading the model")
            self.find()

    def _start_swarm(self) -> None:
        plan, first = self.plan, self.start("The DHT", "petals_worker.py:join", [])
        self.addresses = first.addresses
        count = first.call(
            "petals_worker.py:count_blocks", plan.model, timeout=start_seconds(), doing="reading a config"
        )
        if plan.blocks and plan.blocks.stop > count:
            raise RunError(f"{plan.blocks} is not within the {count} blocks of {plan.model}.")
        for span in filter(None, spans(plan.blocks or range(count), plan.servers)):
            self._start_server(span)

    def _start_server(self, span: range) -> None:
        settings = self.addresses, self.plan.model, self._prefix, (span.start, span.stop), self.plan.dtype
        self.servers.append(self.start(f"Server {next(self._numbers)}", "petals_worker.py:serve", *settings))
        self.servers[-1].span = span

    def find(self) -> None:
        """Have the client look up the servers. In a private swarm, it then uses only those that were not killed."""
        peers, limit = [server.id for server in self.servers] or None, max(self.plan.timeout, _LOOKUP_SECONDS)
        if missing := self._client.call("petals_worker.py:find", peers, limit, timeout=2 * limit, doing="a DHT lookup"):
            self.broken = True
            raise RunError(
                f"No server of the swarm at {', '.join(self.addresses)} announces {', '.join(missing)}. Check that "
                "its servers are online, and that dht_prefix is theirs."
            )

    def ensure_spare(self) -> None:
        """Have two servers for the last span."""
        last = max((server.span for server in self.servers), key=lambda span: span.start)
        if sum(server.span == last for server in self.servers) < 2:
            self._start_server(last)
            self.find()

    def kill(self, peer: str) -> Peer:
        server = next(server for server in self.servers if server.id == peer)
        self.servers.remove(server)
        self.members.remove(server)
        server.workers.close()
        return server

    def call(self, function: str, *args: Any, doing: str) -> Any:
        try:
            return self._client.call(f"petals_worker.py:{function}", *args, timeout=self.plan.timeout, doing=doing)
        except RunError as error:
            # A busy server may miss the check of its health, and must not be blamed for the client's own death.
            for server in () if error.worker_ended_by == "death" else self.servers:
                if trouble := server.trouble():
                    raise RunError(f"{server} was lost in {doing}. {trouble.reason}", str(error)) from None
            # The error is raised as not shrinkable, since each further example would start the whole swarm again.
            raise RunError(error.reason, "\n".join([error.detail, *map(str, self.servers)])) from None


warm_networks = Warm(PetalsNetwork, kept=2)
