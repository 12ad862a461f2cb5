"""The candidate as a client runs it: its own forward code, with each block's call going to a server."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn

from parity.adapter import Execution, Observation, RunError
from parity_swarm import trees
from parity_swarm.network import Network

# Past this many bytes of weights, their gradients surely need a stream.
_LARGE_REPLY = 2**20
# The client never runs a block, so it does not copy the blocks' weights that are larger than this.
_LARGE_WEIGHT = 2**20


class RemoteExecution(Execution):
    """`calls` counts the messages by how they were sent. All of them must be answered within `seconds`."""

    def __init__(
        self,
        *args: Any,
        network: Network,
        blocks: Sequence[nn.Module],
        codec: str,
        calls: Counter[str],
        seconds: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._network, self._blocks, self._codec, self._calls = network, blocks, codec, calls
        self.read_only = [weight for block in blocks for weight in block.parameters() if weight.nbytes > _LARGE_WEIGHT]
        self.remote = [tensor for block in blocks for tensor in (*block.parameters(), *block.buffers())]
        self._limit = time.monotonic() + seconds
        self._stepping = False
        self._caches: list[Any] = []
        self._filled: set[tuple[int, int]] = set()

    def __enter__(self) -> Self:
        super().__enter__()
        for index, block in enumerate(self._blocks):
            own = vars(block).get("forward")
            self._stack.callback(*((setattr, block, "forward", own) if own else (delattr, block, "forward")))
            block.forward = functools.partial(self._forward, index)
        return self

    def forward(self) -> Observation:
        before = self._calls.total()
        observation = super().forward()
        if self._calls.total() == before:
            raise RunError(
                "The candidate called none of the served blocks, so the swarm was not tested. Name the stack that it "
                "does call with Swarm(blocks=...)."
            )
        return observation

    def step(self) -> Observation:
        self._stepping = True
        return super().step()

    def _forward(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        try:
            call = trees.flatten((args, kwargs))
        except TypeError as error:
            raise RunError(f"Block {index} cannot be called remotely: {error}.") from None
        grad, block = torch.is_grad_enabled(), self._blocks[index]
        header = {
            "call": call.structure,
            "cache": None if call.cache is None else self._key(call.cache, index),
            "session": self._stepping and call.cache is not None,
            "grad": grad,
            "trained": [grad and tensor.requires_grad for tensor in call.tensors],
            "training": block.training,
            "codec": self._codec,
        }
        reply: dict[str, Any] = {}
        results = _Remote.apply(functools.partial(self._send, index), header, reply, *call.tensors, *block.parameters())  # type: ignore[no-untyped-call]
        for number, state in reply["layers"]:
            while len(call.cache.layers) <= number:
                call.cache.layers.append(call.cache.layer_class_to_replicate())
            vars(call.cache.layers[number]).update(trees.unflatten(state, results))
        return trees.unflatten(reply["output"], results, call.cache)

    def _key(self, cache: Any, index: int) -> int:
        """Return the number by which the servers know `cache`. They get a copy of it when it is first seen."""
        key = next((key for key, known in enumerate(self._caches) if known is cache), len(self._caches))
        if key == len(self._caches):
            self._caches.append(cache)
            self._network.expect_cache(key, cache, self._seconds_left())
        if (key, index) in self._filled and not self._stepping:
            raise RunError("The swarm keeps a cache between calls only in the checks decode and generate. Use those.")
        self._filled.add((key, index))
        return key

    def _seconds_left(self) -> float:
        return max(self._limit - time.monotonic(), 0.1)

    def _send(self, index: int, header: dict[str, Any], tensors: list[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        doing = "the backward pass" if "roots" in header else "a step" if self._stepping else "the forward pass"
        way, reply, results = self._network.call(index, header, tensors, self._seconds_left(), doing)
        self._calls[way] += 1
        return reply, results


class _Remote(torch.autograd.Function):
    """One call of a block. Its parameters are arguments only so that their gradients land on the client's."""

    @staticmethod
    def forward(ctx: Any, send: Any, header: dict[str, Any], reply: dict[str, Any], *tensors: torch.Tensor) -> Any:
        inputs, parameters = list(tensors[: len(header["trained"])]), tensors[len(header["trained"]) :]
        answer, results = send(header | {"hidden": 0}, inputs)
        reply.update(answer)
        large = sum(parameter.nbytes for parameter in parameters if parameter.requires_grad) > _LARGE_REPLY
        ctx.send, ctx.header, ctx.count = send, header | {"large_reply": large}, len(tensors)
        ctx.save_for_backward(*(tensor.clone() for tensor in inputs if header["grad"]))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(r for r, flag in zip(results, answer["differentiable"], strict=True) if not flag))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        roots, inputs = {i: grad for i, grad in enumerate(grads) if grad is not None}, ctx.saved_tensors
        header = ctx.header | {"roots": list(roots), "hidden": len(inputs) if 0 in roots else None}
        answer, results = ctx.send(header, [*inputs, *roots.values()]) if roots else ({"of": []}, [])
        found = dict(zip(answer["of"], results, strict=True))
        return None, None, None, *(found.get(position) for position in range(ctx.count))
