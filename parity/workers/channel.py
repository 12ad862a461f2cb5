"""Messages over a connected socket. Between processes of one machine, large frames go through shared memory."""

from __future__ import annotations

import array
import contextlib
import mmap
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    Frames = Sequence[bytes | bytearray | memoryview]

_COUNT = struct.Struct("<Q")
# A frame's size, and its offset in the shared memory or else -1.
_ENTRY = struct.Struct("<Qq")
SHARED_BYTES = 2**22


class Message:
    """A message for any number of receivers. Each maps its shared frames copy-on-write, so they exist only once.

    The memory has no name, and is freed when the last process lets go of it, however that process ends.
    """

    def __init__(self, frames: Frames, local: bool) -> None:
        self._frames = [memoryview(frame) for frame in frames]
        self._offsets = [-1] * len(frames)
        self._memory: int | None = None
        if local and hasattr(os, "memfd_create") and any(frame.nbytes >= SHARED_BYTES for frame in self._frames):
            try:
                self._share()
            except OSError:
                self.close()
                self._offsets = [-1] * len(frames)

    def _share(self) -> None:
        memory, end = os.memfd_create("parity"), 0
        self._memory = memory
        for position, frame in enumerate(self._frames):
            if frame.nbytes >= SHARED_BYTES:
                self._offsets[position], rest = end, frame.cast("B")
                while rest:
                    written = os.pwrite(memory, rest, end)
                    rest, end = rest[written:], end + written
                end += -end % mmap.PAGESIZE

    def shared(self) -> Iterator[tuple[memoryview, memoryview]]:
        """Each shared frame, with a mapping of it for this process."""
        if self._memory is not None:
            whole = _mapped(self._memory)
            for frame, offset in zip(self._frames, self._offsets):  # noqa: B905
                if offset >= 0:
                    yield frame, whole[offset : offset + frame.nbytes]

    def send(self, channel: socket.socket) -> None:
        entries = list(zip(self._frames, self._offsets))  # noqa: B905
        head = _COUNT.pack(len(entries)) + b"".join(_ENTRY.pack(frame.nbytes, offset) for frame, offset in entries)
        if self._memory is not None:
            attached = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [self._memory])
            head = head[channel.sendmsg([head], [attached]) :]
        for part in [memoryview(head), *(frame for frame, offset in entries if offset < 0)]:
            if len(part):
                channel.sendall(part)

    def close(self) -> None:
        if self._memory is not None:
            os.close(self._memory)
            self._memory = None


def send(channel: socket.socket, frames: Frames) -> None:
    with contextlib.closing(Message(frames, channel.family == socket.AF_UNIX)) as message:
        message.send(channel)


def receive(channel: socket.socket) -> list[bytearray | memoryview]:
    """The frames of the next message. Raises EOFError if the other end is gone."""
    start, descriptors = receive_descriptors(channel, _COUNT.size)
    try:
        whole = _mapped(descriptors[0]) if descriptors else memoryview(b"")
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    (count,) = _COUNT.unpack(start + read(channel, _COUNT.size - len(start)))
    entries = _ENTRY.iter_unpack(read(channel, _ENTRY.size * count))
    return [read(channel, size) if offset < 0 else whole[offset : offset + size] for size, offset in entries]


def receive_descriptors(channel: socket.socket, size: int) -> tuple[bytes, list[int]]:
    """Up to `size` bytes, and the file descriptor that came with them, if one did."""
    descriptors = array.array("i")
    data, attached, flags, _ = channel.recvmsg(size, socket.CMSG_LEN(descriptors.itemsize))
    if flags & socket.MSG_CTRUNC:
        raise OSError("too many open files to receive shared memory")
    descriptors.frombytes(b"".join(part for _, _, part in attached))
    return data, list(descriptors)


def _mapped(memory: int) -> memoryview:
    return memoryview(mmap.mmap(memory, 0, access=mmap.ACCESS_COPY))


def read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = channel.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return data
