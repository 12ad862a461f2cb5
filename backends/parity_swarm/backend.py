"""The backend that serves a candidate's blocks from a private hivemind swarm."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

import parity
from parity.adapter import Backend, Execution, InvalidArgument, Job, Observation, RunError
from parity_swarm.network import Network, warm_networks
from parity_swarm.remote import RemoteExecution

# The relative RMS error of each of hivemind's codecs on Gaussian values.
_CODECS = {
    "none": 0.0,
    "float16": 2.1e-4,
    "meanstd_16bit": 2.1e-4,
    "uniform_8bit": 1.7e-2,
    "quantile_8bit": 2.9e-2,
    "blockwise_8bit": 1.3e-2,
}
# The client's own time limit is this much longer than that of its calls to servers, since their errors say more.
_CLIENT_SECONDS = 20.0
# Above this many bytes, servers drop their weights right after a run, to leave memory for the reference's next run.
_LARGE_BYTES = 2**27


class Swarm(Backend):
    """Serves the candidate's stack of blocks from a private hivemind swarm on loopback.

    The blocks are shared out over `world_size` servers, and the rest of the candidate runs in this process. `blocks`
    names the stack, by default the `ModuleList` or `Sequential` with the most weights. `compression` is one of
    hivemind's codecs, for hidden states and their gradients.
    """

    name = "swarm"
    checks = ("forward", "backward", "decode", "generate", "batch")

    def __init__(self, world_size: int = 2, *, blocks: str | None = None, compression: str = "none") -> None:
        if type(world_size) is not int or world_size < 1:
            raise InvalidArgument(f"world_size={world_size!r} is the number of servers: a whole number, 1 or more.")
        if not (blocks is None or isinstance(blocks, str)):
            raise InvalidArgument(f"blocks={blocks!r} must name a module of the candidate, such as 'transformer.h'.")
        self._codec = str(compression).lower()
        if self._codec not in _CODECS:
            raise InvalidArgument(f"compression={compression!r} is no codec of hivemind. Known: {', '.join(_CODECS)}.")
        self.sizes, self.noise = {"world_size": world_size}, parity.Noise(wire=_CODECS[self._codec])
        self._stack, self._client = blocks, parity.Local("cpu")
        self._network: Network | None = None
        self._calls: Counter[str] = Counter()

    @property
    def label(self) -> str:
        return f"swarm{self.sizes['world_size']}" + (f"-{self._codec}" if self._codec != "none" else "")

    def unavailable(self) -> str | None:
        return None if importlib.util.find_spec("hivemind") else "needs hivemind: pip install 'pytest-parity[swarm]'"

    def details(self) -> dict[str, Any]:
        facts = {"device": "cpu", "transport": "hivemind on loopback", "compression": self._codec, **self.sizes}
        return facts | ({"calls": dict(self._calls)} if self._calls else {})

    def noise_for(self, job: Job, modules: Mapping[str, nn.Module]) -> parity.Noise:
        if not self.noise.wire:
            return self.noise
        return replace(self.noise, wire_after=tuple(stack_of(modules, self._stack if self._stack in modules else None)))

    def load_candidate(self, job: Job) -> tuple[Any, list[nn.Module]]:
        network = self._network = warm_networks[self.sizes["world_size"]]
        codec, dtype = self._codec.upper(), job.dtype or torch.float32
        if why := network.client.call("wire.py:refusal", codec, dtype, timeout=job.timeout, doing="trying the codec"):
            raise parity.Skip(f"hivemind's codec {self._codec} cannot send {dtype} with the packages here ({why})")
        model = self._client.load_candidate(job)
        blocks = list(stack_of(model.modules, self._stack).values())
        if not blocks:
            raise RunError("The candidate has no blocks to serve. Keep them in an nn.ModuleList or nn.Sequential.")
        # A module that was given to parity.check has the tested dtype only while it runs.
        with Execution(model, replace(job, hooked=False)) if model.given else contextlib.nullcontext():
            network.host(blocks, job.timeout)
        return model, blocks

    def run(self, candidate: tuple[Any, list[nn.Module]], job: Job) -> list[Observation]:
        model, blocks = candidate
        assert self._network is not None
        client = parity.Local("cpu")
        client.execution = functools.partial(
            RemoteExecution,
            network=self._network,
            blocks=blocks,
            codec=self._codec.upper(),
            calls=self._calls,
            seconds=job.timeout,
        )
        observations = client.run(model, replace(job, timeout=job.timeout + _CLIENT_SECONDS))
        if sum(weight.nbytes for block in blocks for weight in block.parameters()) > _LARGE_BYTES:
            self._network.host([], _CLIENT_SECONDS)
        return observations

    def logs(self) -> dict[str, str]:
        return self._network.logs() if self._network else {}

    def finish(self) -> None:
        network, self._network, self._calls = self._network, None, Counter()
        if network is not None and network.alive:
            network.host([], _CLIENT_SECONDS)
        elif network is not None:
            network.close()


def stack_of(modules: Mapping[str, nn.Module], name: str | None) -> dict[str, nn.Module]:
    """The blocks of the stack, by name."""
    stacks = {key: module for key, module in modules.items() if isinstance(module, nn.ModuleList | nn.Sequential)}
    if name is not None and name not in stacks:
        raise RunError(f"blocks={name!r} is no ModuleList or Sequential of the candidate. These are: {list(stacks)}.")
    if name is None:
        name = max(stacks, key=lambda key: sum(p.numel() for p in stacks[key].parameters()), default=None)
    return {} if name is None else {f"{name}.{key}".lstrip("."): block for key, block in stacks[name].named_children()}
