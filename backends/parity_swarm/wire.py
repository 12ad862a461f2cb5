"""A message, which is a JSON header and tensors, in hivemind's protobufs and codecs: whole, or in parts."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import torch
from hivemind.compression import deserialize_torch_tensor, serialize_torch_tensor
from hivemind.p2p.p2p_daemon_bindings.control import MAX_UNARY_PAYLOAD_SIZE
from hivemind.proto.runtime_pb2 import CompressionType
from hivemind.utils.streaming import combine_from_streaming, split_for_streaming

Message = tuple[dict[str, Any], list[torch.Tensor]]
_PART_BYTES = 2**20


def _serialized(message: Message, in_place: bool) -> Iterator[Any]:
    """The tensor at `header["hidden"]` goes through the codec. Masks, positions and weights' gradients do not."""
    header, tensors = message
    for position, tensor in enumerate(tensors):
        lossy = position == header.get("hidden") and tensor.is_floating_point() and tensor.numel()
        codec = CompressionType.Value(header["codec"] if lossy else "NONE")
        plain = tensor.detach().contiguous()
        yield serialize_torch_tensor(plain.clone() if lossy and in_place else plain, codec, allow_inplace=in_place)


def fits_one_call(tensors: list[torch.Tensor]) -> bool:
    # hivemind sends bfloat16 as float32.
    return bool(sum(tensor.numel() * max(tensor.element_size(), 4) for tensor in tensors) <= MAX_UNARY_PAYLOAD_SIZE)


def pack(kind: Any, message: Message, in_place: bool = False) -> Any:
    return kind(metadata=json.dumps(message[0]).encode(), tensors=_serialized(message, in_place))


def unpack(packed: Any) -> Message:
    return json.loads(packed.metadata), [deserialize_torch_tensor(tensor) for tensor in packed.tensors]


def parts(kind: Any, message: Message, in_place: bool = False) -> Iterator[Any]:
    yield kind(metadata=json.dumps([message[0], len(message[1])]).encode())
    for tensor in _serialized(message, in_place):
        yield from (kind(tensors=[part]) for part in split_for_streaming(tensor, _PART_BYTES))


async def receive(stream: AsyncIterator[Any]) -> Message:
    """The next message. A stream that breaks just ends, with no error, so the parts are counted."""
    try:
        header, count = json.loads((await anext(stream)).metadata)
        tensors = []
        for _ in range(count):
            first = (await anext(stream)).tensors[0]
            rest = [(await anext(stream)).tensors[0] for _ in range(first.chunks - 1)]
            tensors.append(deserialize_torch_tensor(combine_from_streaming([first, *rest])))
    except StopAsyncIteration:
        raise EOFError("the stream ended before the whole message had come") from None
    return header, tensors


def refusal(codec: str, dtype: torch.dtype) -> str | None:
    """Why the installed hivemind cannot send `dtype` with this codec, if it cannot."""
    try:
        deserialize_torch_tensor(serialize_torch_tensor(torch.randn(4, 8).to(dtype), CompressionType.Value(codec)))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
