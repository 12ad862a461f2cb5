"""One peer of our swarm, inside a worker: a libp2p daemon and a DHT node, on an event loop of their own."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from hivemind.dht.node import DHTNode

from . import loopback

T = TypeVar("T")
_loop: asyncio.AbstractEventLoop
dht: Any


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop).result()


def join(folder: str, threads: int, peers: list[str]) -> tuple[str, list[str]]:
    """Join the DHT at `peers`, or start a new one. Return this peer's id and addresses."""
    global _loop, dht
    loopback.settle(folder, threads)
    _loop = asyncio.new_event_loop()
    threading.Thread(target=_loop.run_forever, daemon=True).start()
    dht = run(DHTNode.create(initial_peers=peers, **loopback.OPTIONS))
    return str(dht.peer_id), [str(address) for address in run(dht.get_visible_maddrs())]
