"""The backend that drives the real Petals client, in Petals' own environment."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch

import parity
from parity.adapter import (
    Backend,
    Finding,
    InvalidArgument,
    Job,
    Observation,
    RunError,
    call_by_name,
    decode,
    prompts_of,
)
from parity_swarm.backend import stack_of
from parity_swarm.petals_network import PetalsNetwork, Plan, warm_networks

_INPUTS = ("input_ids", "inputs_embeds", "attention_mask")
_NO_MASKS = "Petals refuses an attention mask with padding"


class _GaveUp(Exception):
    """Petals raised where it should have moved to another server."""


class Petals(Backend):
    """Runs a checkpoint through Petals, on a private swarm or on yours.

    The candidate factory returns the checkpoint's name or folder, or that and a range of blocks. `python` is an
    interpreter that has Petals, by default the one that PARITY_PETALS_PYTHON names. With `initial_peers` the client
    joins a running swarm, and otherwise `world_size` servers are started on loopback. `failover` adds a spare server,
    and kills the one in use in the middle of each `decode`.
    """

    name = "petals"
    checks = ("forward", "backward", "decode", "generate")
    runs_modules = False

    def __init__(
        self,
        world_size: int = 2,
        *,
        python: str | os.PathLike[str] | None = None,
        initial_peers: Sequence[str] = (),
        dht_prefix: str | None = None,
        failover: bool = False,
    ) -> None:
        if type(world_size) is not int or world_size < 1:
            raise InvalidArgument(f"world_size={world_size!r} is the number of servers: a whole number, 1 or more.")
        self._peers = tuple(
            initial_peers.replace(",", " ").split() if isinstance(initial_peers, str) else initial_peers
        )
        if wrong := [peer for peer in self._peers if not (str(peer).startswith("/") and "/p2p/" in str(peer))]:
            raise InvalidArgument(f"initial_peers holds {wrong[0]!r}. Give addresses like /ip4/HOST/tcp/PORT/p2p/ID.")
        if failover and self._peers:
            raise InvalidArgument("failover kills a server, so it needs a private swarm. Leave out initial_peers.")
        self._python = os.fspath(python or os.environ.get("PARITY_PETALS_PYTHON", ""))
        self._servers, self._prefix, self._failover = world_size, dht_prefix, failover
        # Petals' servers have no float16 on the CPU, and no float64 anywhere.
        self.dtypes = (torch.bfloat16, torch.float32, *([torch.float16] if self._peers else []))
        self._network: PetalsNetwork | None = None
        self._left_out: dict[str, str] = {}
        self._findings: list[Finding] = []
        self._kills = 0

    @property
    def label(self) -> str:
        return "petals-joined" if self._peers else f"petals{self._servers}" + "-failover" * self._failover

    def unavailable(self) -> str | None:
        if self._python:
            return None
        return "needs an interpreter that has Petals: name it with Petals(python=...) or PARITY_PETALS_PYTHON"

    def details(self) -> dict[str, Any]:
        if self._peers:
            return {"device": "remote", "initial_peers": list(self._peers)}
        facts = {"device": "cpu", "transport": "hivemind on loopback", "world_size": self._servers}
        return facts | ({"servers_killed": self._kills} if self._failover else {})

    def not_checked(self) -> dict[str, str]:
        return self._left_out

    def load_reference(self, job: Job) -> Any:
        reference = super().load_reference(job)
        if reference.given:
            raise RunError("Petals serves checkpoints, not modules in memory. Write a Suite, or use Swarm.")
        if "backward" in job.checks:
            self._left_out["gradients of the blocks' parameters"] = "Petals' servers do not compute them"
            for block in stack_of(reference.modules, None).values():
                block.requires_grad_(False)
        return reference

    def load_candidate(self, job: Job) -> PetalsNetwork:
        case, inputs, self._findings = job.case, job.inputs, []
        if case.caller("candidate") or case.step or case.train or inputs.args or not {*inputs.kwargs} <= {*_INPUTS}:
            raise RunError(
                f"Petals takes only the keyword inputs {', '.join(_INPUTS)}, and no call=, step= or train= for the "
                "candidate."
            )
        if not inputs.kwargs.get("attention_mask", torch.ones(1)).all():
            self._left_out["padded inputs"] = _NO_MASKS
            raise parity.Skip(_NO_MASKS)
        named = call_by_name(case.candidate, {**job.options, "dtype": job.dtype, "device": torch.device("cpu")})
        model, blocks = named if isinstance(named, tuple) and len(named) == 2 else (named, None)
        if not (isinstance(model, str | os.PathLike) and (blocks is None or (isinstance(blocks, range) and blocks))):
            raise RunError(
                f"The candidate factory returned {named!r:.80}. For Petals, return a checkpoint's name or folder, or "
                "that and a range of blocks."
            )
        if blocks and ("generate" in job.checks or "inputs_embeds" not in inputs.kwargs):
            raise RunError("A range of blocks takes inputs_embeds, and cannot generate.")
        model = os.path.abspath(model) if os.path.isdir(model) else os.fspath(model)
        dtype = str(job.dtype).removeprefix("torch.")
        plan = Plan(self._python, model, blocks, dtype, self._servers, self._peers, self._prefix, job.timeout)
        self._network = warm_networks[plan]
        self._network.plan = plan
        return self._network

    def run(self, candidate: PetalsNetwork, job: Job) -> list[Observation]:
        name = "input_ids" if "input_ids" in job.inputs.kwargs else "inputs_embeds"
        given, key = job.inputs.kwargs[name], "last_hidden_state" if candidate.plan.blocks else "logits"
        grad = job.output_grads.get(f"output.{key}")
        output, input_grad, weight_grads = candidate.call("forward_backward", given, grad, doing="forward and backward")
        observation = Observation.of(
            {key: output}, input_grads={f"input.{name}": input_grad}, weight_grads=weight_grads
        )
        if "decode" in job.checks:
            observation.decoded = self._decode(candidate, job, name)
        if "generate" in job.checks:
            self._left_out["generation in a padded batch"] = _NO_MASKS
            prompts = prompts_of(job.inputs, batched=False)["alone"]
            tokens = candidate.call("generate", prompts.padded()[0], prompts.new_tokens, doing="generation")
            observation.generated["alone"] = tokens
        return [observation]

    def _decode(self, network: PetalsNetwork, job: Job, name: str) -> dict[str, Any]:
        length, killed = job.inputs.kwargs[name].shape[1], None

        def step(_: object, position: int | None, **inputs: torch.Tensor) -> tuple[Any, int]:
            nonlocal killed
            arguments = inputs[name], None if position else length, killed is not None
            output, peers = network.call("step", *arguments, doing="a decoding step")
            if isinstance(output, str):
                raise _GaveUp(f"After {killed} was killed, Petals did not go on with its spare. It raised {output}")
            position = (position or 0) + inputs[name].shape[1]
            if self._failover and killed is None and length // 2 <= position < length:
                killed, self._kills = network.kill(peers[-1]), self._kills + 1
            return output, position

        if self._failover and length > 1:
            network.ensure_spare()
        decoded: dict[str, Any] = {}
        try:
            decoded.update(decode(None, step, job.inputs, job.seed))
        except _GaveUp as failure:
            # Surviving the kill is what is being checked, so this is a failure, not an error. The outputs are missing.
            self._findings = [Finding("failover", str(failure))]
        network.call("end_session", doing="ending a session")
        if killed is not None:
            network.find()
        return decoded

    def findings(self) -> list[Finding]:
        return self._findings

    def logs(self) -> dict[str, str]:
        return self._network.logs() if self._network else {}

    def finish(self) -> None:
        network, self._network, self._left_out, self._kills = self._network, None, {}, 0
        if network is not None and not network.alive:
            network.close()
