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
# hivemind makes several copies of what it serializes, so a large tensor is sent in slabs of this many elements.
_SLAB_ELEMENTS = 2**20


def _codec(header: dict[str, Any], position: int, tensor: torch.Tensor) -> str:
    """The tensor at `header["hidden"]` goes through the codec. Masks, positions and weights' gradients do not."""
    lossy = position == header.get("hidden") and tensor.is_floating_point() and tensor.numel()
    return header["codec"] if lossy else "NONE"


def _serialized(tensor: torch.Tensor, codec: str, in_place: bool) -> Any:
    plain = tensor.detach().contiguous()
    own = plain.clone() if codec != "NONE" and in_place else plain
    return serialize_torch_tensor(own, CompressionType.Value(codec), allow_inplace=in_place)


def fits_one_call(tensors: list[torch.Tensor]) -> bool:
    # hivemind sends bfloat16 as float32.
    return bool(sum(tensor.numel() * max(tensor.element_size(), 4) for tensor in tensors) <= MAX_UNARY_PAYLOAD_SIZE)


def pack(kind: Any, message: Message, in_place: bool = False) -> Any:
    header, tensors = message
    serialized = (_serialized(t, _codec(header, position, t), in_place) for position, t in enumerate(tensors))
    return kind(metadata=json.dumps(header).encode(), tensors=serialized)


def unpack(packed: Any) -> Message:
    return json.loads(packed.metadata), [deserialize_torch_tensor(tensor) for tensor in packed.tensors]


def parts(kind: Any, message: Message, in_place: bool = False) -> Iterator[Any]:
    """This empties the message's list of tensors, so that each is freed once it has been sent."""
    header, tensors = message
    yield kind(metadata=json.dumps([header, [tensor.shape for tensor in tensors]]).encode())
    for position in range(len(tensors)):
        codec = _codec(header, position, tensor := tensors.pop(0))
        # A codec works on the whole tensor.
        whole = codec != "NONE" or tensor.numel() <= _SLAB_ELEMENTS
        for slab in [tensor] if whole else tensor.flatten().split(_SLAB_ELEMENTS):
            serialized = _serialized(slab, codec, in_place)
            yield from (kind(tensors=[part]) for part in split_for_streaming(serialized, _PART_BYTES))


async def receive(stream: AsyncIterator[Any]) -> Message:
    """The next message. A stream that breaks just ends, with no error, so the parts are counted."""
    try:
        header, shapes = json.loads((await anext(stream)).metadata)
        return header, [await _tensor(stream, torch.Size(shape)) for shape in shapes]
    except StopAsyncIteration:
        raise EOFError("the stream ended before the whole message had come") from None


async def _tensor(stream: AsyncIterator[Any], shape: torch.Size) -> torch.Tensor:
    first = await _slab(stream)
    if first.numel() == shape.numel():
        return first
    whole = first.new_empty(shape)
    for number, place in enumerate(whole.view(-1).split(len(first))):
        place.copy_(await _slab(stream) if number else first)
    return whole


async def _slab(stream: AsyncIterator[Any]) -> torch.Tensor:
    first = (await anext(stream)).tensors[0]
    rest = [(await anext(stream)).tensors[0] for _ in range(first.chunks - 1)]
    slab: torch.Tensor = deserialize_torch_tensor(combine_from_streaming([first, *rest]))
    return slab


def refusal(codec: str, dtype: torch.dtype) -> str | None:
    """Why the installed hivemind cannot send `dtype` with this codec, if it cannot."""
    try:
        deserialize_torch_tensor(serialize_torch_tensor(torch.randn(4, 8).to(dtype), CompressionType.Value(codec)))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
