"""Ranks that stay warm, with their process group, across examples and test items."""

from __future__ import annotations

import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from parity.adapter import Host, RunError, Warm, Workers, start_seconds
from parity_tp import collectives, rank
from parity_tp.rank import Plan

_KEPT = 4
_MOST_LEAKED_THREADS = 60
_JOIN_SECONDS = 60.0


class Pool:
    def __init__(self, plan: Plan, hosts: tuple[Host, ...]) -> None:
        self.plan, self.transport = plan, plan.transport
        self._timeout: float | None = None
        self._threads: list[int] = []
        self.notes: list[str] = []
        self.out_of_step: str | None = None
        """Where the ranks' collectives differed in a run that ended. Later ones would pair up with the wrong call."""
        # A store that a rank started would listen on every interface. Like torchrun, we host it, on our own socket.
        address = hosts[0].address
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store: object = dist.TCPStore(  # type: ignore[attr-defined]
            address, port, is_master=True, wait_for_workers=False, timeout=timedelta(seconds=_JOIN_SECONDS),
            master_listen_fd=listener.detach(),
        )  # fmt: skip
        environments = {}
        for number, host in enumerate(hosts):
            # Libraries take LOCAL_RANK for the index of the GPU, which ranks share when they outnumber the GPUs.
            local = hosts[:number].count(host)
            environments[f"Rank {number}"] = {
                **host.variables,
                "MASTER_ADDR": address,
                "MASTER_PORT": str(port),
                "TORCHELASTIC_USE_AGENT_STORE": "True",
                "RANK": str(number),
                "WORLD_SIZE": str(len(hosts)),
                "LOCAL_RANK": str(local % host.gpus if plan.device == "cuda" else local),
                "LOCAL_WORLD_SIZE": str(hosts.count(host)),
            }
        self.workers = Workers(environments, plan.preload, hosts=hosts)

    def prepare(self, timeout: float) -> None:
        """Get ready for one run: join the ranks if they are new, and otherwise drop what the last run printed."""
        if self._timeout is None:
            if self.plan.preload:
                self.notes = self.workers.call(
                    rank.preload, self.plan.preload, timeout=start_seconds(), doing="importing the preloaded modules"
                )[0]
            limit = timeout if self.plan.setup else max(timeout, _JOIN_SECONDS)
            self.transport = self.workers.call(
                rank.join, self.plan, torch.get_num_threads(), timeout=limit, doing="setup"
            )[0]
        else:
            self.workers.clear_logs()
        self._timeout = timeout

    @property
    def alive(self) -> bool:
        return self.workers.alive

    def count_threads(self, threads: int) -> None:
        self._threads = [*self._threads[:1], threads]

    @property
    def bloated(self) -> bool:
        """A candidate that makes process groups leaves their threads behind, and those poll even when idle.

        They cannot be destroyed from outside, since the candidate's library may have cached them.
        """
        return bool(self._threads) and self._threads[-1] > self._threads[0] + _MOST_LEAKED_THREADS

    def disagreement(self) -> str | None:
        return collectives.first_disagreement(self.workers.read(collectives.LOG))

    def leave(self) -> bool:
        """End the item on every rank, and say whether the ranks can serve another."""
        if not self.workers.alive or self._timeout is None:
            return False
        intact = all(self.workers.call(rank.leave, timeout=self._timeout, doing="teardown"))
        # Whatever a user's hooks set up must not reach the next item, and only a new process is sure to be rid of it.
        return intact and not (self.plan.setup or self.plan.teardown or self.bloated) and self.disagreement() is None

    def close(self) -> None:
        self.workers.close()
        self._store = None


_pools: Warm[tuple[Plan, tuple[Host, ...]], Pool] = Warm(lambda key: Pool(*key), _KEPT)


def warm_pool(plan: Plan, hosts: tuple[Host, ...]) -> Pool:
    try:
        return _pools[plan, hosts]
    except (OSError, dist.DistError) as error:
        raise RunError(f"The ranks' rendezvous could not be started on {hosts[0].address}: {error}") from None


def release(pool: Pool) -> None:
    reusable = False
    try:
        reusable = pool.leave()
    finally:
        if not reusable:
            pool.close()
