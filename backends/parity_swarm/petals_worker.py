"""The peers of a Petals swarm, each inside a worker in Petals' own environment."""

from __future__ import annotations

import contextlib
import importlib
import re
import threading
import time
from typing import Any

import hivemind
import torch

from . import loopback

# Petals was written for an older hivemind, which exported the contents of these modules at its top level.
for _name in (
    "p2p", "compression", "moe.server.runtime", "utils.tensor_descr", "utils.serializer", "utils.timed_storage",
    "utils.logging", "utils.asyncio", "utils.nested", "utils.mpfuture",
):  # fmt: skip
    for _key, _value in vars(importlib.import_module(f"hivemind.{_name}")).items():
        for _home in (hivemind, hivemind.utils):
            if not _key.startswith("_"):
                vars(_home).setdefault(_key, _value)

import petals  # noqa: E402
from petals.client import inference_session  # noqa: E402
from petals.client.routing import sequence_manager  # noqa: E402

# This finalizer waits for the event loop, for ever if the garbage collector happens to call it from that loop.
inference_session._ServerInferenceSession.__del__ = lambda self: None

# Petals would retry for ever, and routes around a lost server only after its next look at the DHT.
_PATIENCE = {"max_retries": 12, "max_backoff": 1, "update_period": 3}
_dht: Any
_model: Any
_blocks: Any
_session = contextlib.ExitStack()


def _identity(dht: Any) -> tuple[str, list[str]]:
    return str(dht.peer_id), [str(address) for address in dht.get_visible_maddrs()]


def join(folder: str, threads: int, peers: list[str]) -> tuple[str, list[str]]:
    """Start a new DHT, or join one as a client."""
    global _dht
    loopback.settle(folder, threads)
    _dht = hivemind.DHT(initial_peers=peers, start=True, client_mode=bool(peers), **loopback.OPTIONS)
    return _identity(_dht)


def count_blocks(model: str) -> int:
    return int(petals.AutoDistributedConfig.from_pretrained(model).num_hidden_layers)


def serve(
    folder: str, threads: int, peers: list[str], model: str, prefix: str, span: tuple[int, int], dtype: str
) -> tuple[str, list[str]]:
    """Petals' own command is never used: it calls PyPI, listens on every address and joins the public swarm."""
    from petals.server.server import Server
    from petals.utils.convert_block import QuantType

    # Petals forks its handlers after torch has run, and a pool of threads does not survive that.
    loopback.settle(folder, 1)
    server = Server(
        initial_peers=peers,
        dht_prefix=prefix,
        converted_model_name_or_path=model,
        block_indices="{}:{}".format(*span),
        torch_dtype=dtype,
        device="cpu",
        num_handlers=1,
        throughput=1.0,
        skip_reachability_check=True,
        reachable_via_relay=False,
        quant_type=QuantType.NONE,
        **loopback.OPTIONS,
    )
    failures: list[BaseException] = []
    threading.excepthook = lambda hook: failures.append(hook.exc_value or RuntimeError())
    threading.Thread(target=server.run, daemon=True).start()
    while server.module_container is None and not failures:
        time.sleep(0.05)
    if failures:
        raise failures[0]
    return _identity(server.dht)


def connect(model: str, prefix: str | None, span: tuple[int, int] | None, dtype: str, seconds: float) -> None:
    """Build the client: for the whole causal LM, or for just this `span` of blocks."""
    global _model, _blocks
    # The model classes take no DHT, and would make one with the defaults, which contact other machines.
    sequence_manager.DHT = _Ours
    options = {"dht_prefix": prefix, "request_timeout": seconds / 2, "initial_peers": ["unused"], **_PATIENCE}
    if span is None:
        _model = petals.AutoDistributedModelForCausalLM.from_pretrained(
            model, torch_dtype=getattr(torch, dtype), use_chunked_forward=False, **options
        ).requires_grad_()
        _blocks = _model.transformer.h
    else:
        config = petals.AutoDistributedConfig.from_pretrained(model, **options)
        _model = _blocks = petals.RemoteSequential(config, start_block=span[0], end_block=span[1])


class _Reusing(type):
    def __call__(cls, **_: Any) -> Any:
        return _dht

    def __instancecheck__(cls, value: object) -> bool:
        return value is _dht


class _Ours(metaclass=_Reusing):
    """Stands for the class `hivemind.DHT`, and gives this worker's DHT."""


def find(peers: list[str] | None, seconds: float) -> list[str]:
    """Wait for the DHT to list all these `peers`, and use no others. Return the blocks that nobody serves."""
    manager, limit = _blocks.sequence_manager, time.monotonic() + seconds
    manager.allowed_servers = manager._peer_ids_to_set(peers)
    with contextlib.suppress(sequence_manager.MissingBlocksError):
        manager.make_sequence(mode="max_throughput")
    while True:
        manager.update(wait=True)
        known = manager.state.sequence_info
        online = {str(span.peer_id) for span in known.spans_by_priority}
        if peers is None or online >= set(peers) or time.monotonic() > limit:
            return [uid for uid, spans in zip(known.block_uids, known.spans_containing_block, strict=True) if not spans]
        time.sleep(0.1)


def _call(given: torch.Tensor) -> Any:
    if _model is _blocks:
        return _model(given)
    return _model(**{"inputs_embeds" if given.is_floating_point() else "input_ids": given}).logits


def forward_backward(given: torch.Tensor, grad: torch.Tensor | None) -> tuple[Any, Any, dict[str, Any]]:
    """The output, the gradient of the input, and those of the weights that the client holds."""
    _model.zero_grad()
    with torch.set_grad_enabled(grad is not None):
        output = _call(given.requires_grad_(given.is_floating_point()))
    if grad is not None and grad.shape == output.shape:
        output.backward(grad)
    return output, given.grad, {name: parameter.grad for name, parameter in _model.named_parameters()}


def step(given: torch.Tensor, length: int | None, recovering: bool) -> tuple[Any, list[str]]:
    """Run one decoding step, and also return the peers that served it. A `length` opens a new session of that size.

    If Petals is `recovering` from the loss of a server and gives up, the output is its error as text.
    """
    if length is not None:
        _session.close()
        _session.enter_context(_blocks.inference_session(max_length=length))
    try:
        with torch.no_grad():
            return _call(given), [str(each.span.peer_id) for each in _blocks.active_session._server_sessions]
    except Exception as error:
        if not recovering:
            raise
        return re.sub(r"RemoteSpanInfo\(.*\)\)", "...", f"{type(error).__name__}: {error}"), []


def end_session() -> None:
    _session.close()


def generate(ids: torch.Tensor, count: int) -> Any:
    import transformers

    _model.generation_config = transformers.GenerationConfig(do_sample=False)
    return _model.generate(ids, max_new_tokens=count)[:, ids.shape[1] :]
