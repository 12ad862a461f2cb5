"""A server, inside a worker: it hosts a span of blocks, announces them, and answers calls of them.

As in hivemind's and Petals' servers, backward computes the forward pass again, and codecs may work in place on replies.
"""

import copy
import gc
import traceback
from typing import Any, AsyncIterator  # noqa: UP035  hivemind recognises a stream only by this spelling.

import torch
from hivemind.p2p import P2PContext, ServicerBase
from hivemind.proto.runtime_pb2 import ExpertRequest, ExpertResponse
from hivemind.utils.timed_storage import get_dht_time
from torch import nn

from parity.adapter import write_count

from . import node, trees, wire

_ANNOUNCED_SECONDS = 600
_blocks: dict[str, nn.Module] = {}
_blank_caches: dict[int, Any] = {}


class Blocks(ServicerBase):  # type: ignore[misc]
    async def rpc_call(self, request: ExpertRequest, context: P2PContext) -> ExpertResponse:
        reply = _answer(wire.unpack(request), {})
        return wire.pack(ExpertResponse, reply if wire.fits_one_call(reply[1]) else ({"too_large": True}, []), True)

    async def rpc_stream(
        self, requests: AsyncIterator[ExpertRequest], context: P2PContext
    ) -> AsyncIterator[ExpertResponse]:
        """Any number of calls. The cache of an inference session lasts as long as its stream."""
        session: dict[str, Any] = {}
        while True:
            try:
                message = await wire.receive(requests)
            except EOFError:
                return
            for part in wire.parts(ExpertResponse, _answer(message, session), True):
                yield part


def start(folder: str, threads: int, peers: list[str]) -> tuple[str, list[str]]:
    identity = node.join(folder, threads, peers)
    node.run(Blocks().add_p2p_handlers(node.dht.p2p))
    return identity


def host(blocks: dict[str, nn.Module]) -> None:
    """Serve these blocks, by their ids, in place of the earlier ones."""
    _blocks.clear()
    _blank_caches.clear()
    _blocks.update(blocks)
    if not blocks:
        gc.collect()
    else:
        peer, expiry = str(node.dht.peer_id), get_dht_time() + _ANNOUNCED_SECONDS
        node.run(node.dht.store_many(list(blocks), [peer] * len(blocks), expiry))


def expect_cache(key: int, blank: Any) -> None:
    _blank_caches[key] = blank


def _answer(message: wire.Message, session: dict[str, Any]) -> wire.Message:
    try:
        with torch.set_grad_enabled(message[0]["grad"]):
            return _compute(*message, session)
    except Exception as error:
        headline = next(iter(str(error).strip().splitlines()), "")
        return {"error": f"{type(error).__name__}: {headline}", "traceback": traceback.format_exc()}, []


def _compute(header: dict[str, Any], tensors: list[torch.Tensor], session: dict[str, Any]) -> wire.Message:
    block, trained = _blocks[header["block"]], header["trained"]
    if block.training != header["training"]:
        block.train(header["training"])
    if header["cache"] is not None and "cache" not in session:
        session["cache"] = copy.deepcopy(_blank_caches[header["cache"]])
    inputs = [tensor.requires_grad_(flag) for tensor, flag in zip(tensors, trained, strict=False)]
    cache = session.get("cache")
    # Autograd refuses in-place changes to a leaf, and the block may make them.
    args, kwargs = trees.unflatten(header["call"], [t.clone() if t.requires_grad else t for t in inputs], cache)
    before = [_state(layer) for layer in cache.layers] if cache is not None else []
    result = trees.flatten(block.forward(*args, **kwargs))
    # The client's model needs the lengths of the cache for its masks and positions, but in a session not the values.
    layers = [
        [number, result.add(vars(layer), hollow=header["session"])]
        for number, layer in enumerate(cache.layers if cache is not None else ())
        if number >= len(before) or _state(layer)[0] != before[number][0]
    ]
    if "roots" not in header:
        differentiable = [tensor.requires_grad for tensor in result.tensors]
        reply = {"output": result.structure, "layers": layers, "differentiable": differentiable}
        return reply | {"codec": header["codec"], "hidden": 0}, result.tensors
    sources = {i: t for i, t in enumerate([*inputs, *block.parameters()]) if t.requires_grad}
    roots = [result.tensors[position] for position in header["roots"]]
    grads = torch.autograd.grad(roots, list(sources.values()), tensors[len(trained) :], allow_unused=True)
    found = {position: grad.to_dense() for position, grad in zip(sources, grads, strict=True) if grad is not None}
    return {"of": list(found), "codec": header["codec"], "hidden": 0 if 0 in found else None}, list(found.values())


def _state(layer: Any) -> tuple[Any, Any]:
    """Return a value that changes when this cache layer does, and its tensors, which must live to keep their ids."""
    flat = trees.flatten(vars(layer))
    return (flat.structure, [(id(tensor), write_count(tensor)) for tensor in flat.tensors]), flat.tensors
