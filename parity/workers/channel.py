"""Messages over one end of a socket pair. No other process can connect to it, so unpickling them is safe."""

from __future__ import annotations

import socket
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    Frames = Sequence[bytes | bytearray | memoryview]

_LENGTH = struct.Struct("<Q")


def send(channel: socket.socket, frames: Frames) -> None:
    sizes = [memoryview(frame).nbytes for frame in frames]
    channel.sendall(b"".join(map(_LENGTH.pack, [len(sizes), *sizes])))
    for frame in frames:
        channel.sendall(frame)


def receive(channel: socket.socket) -> list[bytearray]:
    """The frames of the next message. Raises EOFError if the other end is gone."""
    (count,) = _LENGTH.unpack(_read(channel, _LENGTH.size))
    return [_read(channel, size) for (size,) in _LENGTH.iter_unpack(_read(channel, _LENGTH.size * count))]


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = channel.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data
