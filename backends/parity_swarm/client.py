"""The client's peer, which runs inside a worker. It finds blocks in the DHT and calls their servers."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from hivemind.p2p import PeerID
from hivemind.proto.runtime_pb2 import ExpertRequest

from . import node, wire
from .server import Blocks

_sessions: dict[tuple[str, int], _Stream] = {}


class _Stream:
    def __init__(self, stub: Any) -> None:
        self._stub = stub
        self._outbox: asyncio.Queue[wire.Message | None] = asyncio.Queue()
        self._replies: AsyncIterator[Any] | None = None

    async def _requests(self) -> AsyncIterator[Any]:
        while (message := await self._outbox.get()) is not None:
            for part in wire.parts(ExpertRequest, message):
                yield part

    async def exchange(self, message: wire.Message) -> wire.Message:
        self._replies = self._replies or await self._stub.rpc_stream(self._requests())
        self._outbox.put_nowait(message)
        return await wire.receive(self._replies)

    async def close(self) -> None:
        self._outbox.put_nowait(None)
        if self._replies is not None:
            await anext(self._replies, None)


def find(blocks: list[str]) -> dict[str, str]:
    """The peer that announces each of these blocks, if any does. Sessions with earlier blocks end."""
    while _sessions:
        node.run(_sessions.popitem()[1].close())
    found = node.run(node.dht.get_many(blocks))
    return {block: record.value for block, record in found.items() if record is not None}


def call(peer: str, message: wire.Message, seconds: float) -> tuple[str, wire.Message]:
    """Return how the message was sent ("unary", "streamed" or "session") or that it was "lost", and the reply."""
    try:
        return node.run(asyncio.wait_for(_exchange(peer, message), seconds))
    except TimeoutError:
        return "lost", ({"error": None}, [])
    except Exception as error:
        return "lost", ({"error": f"{type(error).__name__}: {error}"}, [])


async def _exchange(peer: str, message: wire.Message) -> tuple[str, wire.Message]:
    header, stub = message[0], Blocks.get_stub(node.dht.p2p, PeerID.from_base58(peer))
    if header["session"]:
        return "session", await _sessions.setdefault((peer, header["cache"]), _Stream(stub)).exchange(message)
    if wire.fits_one_call(message[1]) and not header.get("large_reply"):
        reply = wire.unpack(await stub.rpc_call(wire.pack(ExpertRequest, message)))
        if "too_large" not in reply[0]:
            return "unary", reply
    stream = _Stream(stub)
    reply = await stream.exchange(message)
    await stream.close()
    return "streamed", reply
