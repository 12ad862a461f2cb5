"""What one run of a candidate produced, on one rank and over all ranks."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from parity.arrays import as_tensor, is_foreign_array
from parity.execution.shards import Shard, join
from parity.execution.tracing import Boundary
from parity.execution.training.steps import Step
from parity.paths import leaves
from parity.results.coverage import Gap


@dataclass(frozen=True)
class Opaque:
    """An output that holds no tensor and is no plain value, so that nothing in it can be compared."""

    kind: str


def output_leaves(output: object) -> dict[str, Any]:
    """The leaves of a call's result by path: tensors, plain values and `Opaque` marks."""
    return {path: _comparable(leaf) for path, leaf in leaves(output, "output")}


def _comparable(leaf: object) -> object:
    if isinstance(leaf, np.generic):
        leaf = leaf.item()
    if is_foreign_array(leaf):
        return as_tensor(leaf)
    if leaf is None or isinstance(leaf, torch.Tensor | int | float | str | bytes):
        return leaf
    if isinstance(leaf, enum.Enum | torch.dtype | range | slice):
        return str(leaf)
    return Opaque(type(leaf).__name__)


@dataclass
class Observation:
    """What a candidate produced on one rank. Each table goes from a tensor's name to its value on the CPU."""

    outputs: dict[str, Any] = field(default_factory=dict)
    input_grads: dict[str, Any] = field(default_factory=dict)
    weight_grads: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Any] = field(default_factory=dict)
    """Read back from the candidate, for `round_trip`."""
    decoded: dict[str, Any] = field(default_factory=dict)
    """The per-token output of the whole sequence, by the schedule on which it was fed."""
    generated: dict[str, Any] = field(default_factory=dict)
    """The new tokens, by the group of prompts."""
    rank: int | None = None
    detached: list[str] = field(default_factory=list)
    """Outputs that autograd cannot see, though the reference's carry a gradient."""
    overwritten: list[str] = field(default_factory=list)
    """The inputs, weights, incoming gradients and earlier outputs that the two passes changed in place."""
    parameters: list[str] | None = None
    ties: list[list[str]] = field(default_factory=list)
    routes: list[torch.Tensor] = field(default_factory=list)
    """For each call of a router, the experts of each token. They must be the reference's, except at near-ties."""
    choices: list[torch.Tensor] = field(default_factory=list)
    """What its calls of top-k and the like returned, when it was probed."""
    step_choices: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    """The same for each schedule and group of prompts, as (batch, seq, picks)."""
    trace: dict[str, Any] = field(default_factory=dict)
    """The tensors at the boundaries of its modules, in the order in which they arose, when the job asks for that."""
    dtypes: set[torch.dtype] = field(default_factory=set)
    """The floating dtypes that the candidate was seen to compute in, when it was probed."""
    aliases: dict[str, str] = field(default_factory=dict)
    """For each output that shares memory with an input or a weight, the name of that."""
    calls: int = 1
    """How often the same candidate was called, counting the job's earlier calls."""
    start_token: Any = field(default=None, kw_only=True)
    """What an encoder-decoder's own `generate` starts with."""
    callers: list[tuple[str, int, str]] = field(default_factory=list)
    """For each traced call, the module, the number of the call, and the module that made it."""
    dequantized: dict[str, Any] = field(default_factory=dict)
    """The values of its weight matrices by the reference's names, if they are declared to be quantized."""
    devices: list[str] = field(default_factory=list)
    """Where its weights and outputs were."""
    kernels: list[str] = field(default_factory=list)
    """The kernels from the hub that stood in for its layers."""
    steps: list[Step] = field(default_factory=list)
    """What each step of training did."""
    before_saving: list[Observation] = field(default_factory=list)
    """If this run was resumed, what each rank of the run that saved it had done."""
    has_own_names: bool = False
    """`outputs` are under the runtime's own names, and are still to be paired with the reference's."""
    uncompared: dict[str, str] = field(default_factory=dict)
    """The reference's tensors that this runtime cannot give, such as `grad(fc.weight)`, each with the reason.

    The reason is empty for one that another has stood in for.
    """
    doubts: dict[str, str] = field(default_factory=dict)
    """The outputs whose partner may mean something else, each with why a mismatch there gives no verdict."""
    notes: list[str] = field(default_factory=list)
    is_stage: bool = False
    """This rank holds only some of the weights, as a stage of a pipeline does. What it lacks is left to the others."""

    ran_in_torch: bool = field(default=False, kw_only=True)
    """An `Execution` ran it, and so could see its weights and buffers."""
    has_ordered_outputs: bool = field(default=False, kw_only=True)
    """The runtime returns its own `outputs` in this order, as a graph does. A file of tensors has no order."""
    output_grads: dict[str, Any] | None = field(default=None, kw_only=True)
    """The gradients that were fed into its outputs, if it had run already and so did not get the job's."""
    gaps: list[Gap] = field(default_factory=list, kw_only=True)
    """Whatever else could not be compared."""

    @property
    def ranks(self) -> list[int]:
        return [] if self.rank is None else [self.rank]

    @classmethod
    def of(
        cls,
        output: Any,
        *,
        input_grads: Mapping[str, Any] | None = None,
        weight_grads: Mapping[str, Any] | None = None,
        rank: int | None = None,
        layers: Mapping[str, Any] | None = None,
        own_names: bool = False,
    ) -> Observation:
        """From a nested output, and gradients by input path ("input") and by weight name. Any DLPack array will do.

        `layers` holds intermediate values under any names. A list stands for the calls of one module, in order, and a
        dict for values of which any may be its output. With `own_names`, `output` is a flat dict under the runtime's
        names, whose values (arrays, or lists of them) are paired with the reference's outputs by name and then
        by value.
        """

        def table(grads: Mapping[str, Any] | None) -> dict[str, Any]:
            found = {name: _comparable(grad) for name, grad in (grads or {}).items()}
            return {name: value.detach() if torch.is_tensor(value) else value for name, value in found.items()}

        trace = {
            Boundary(name, call, path).key: leaf
            for name, given in (layers or {}).items()
            for call, value in enumerate(given if isinstance(given, list) else [given])
            for path, leaf in leaves(value, "output")
        }
        outputs = table(output if own_names else dict(leaves(output, "output")))
        if own_names:
            outputs |= {name: [*map(_comparable, value)] for name, value in output.items() if isinstance(value, list)}
        grads = table(input_grads), table(weight_grads)
        return cls(outputs, *grads, rank=rank, trace=table(trace), has_own_names=own_names)


@dataclass
class Replica:
    """One whole value, and the ranks that held it. `value` is None where they have none."""

    value: Any
    ranks: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    shards: tuple[Shard, ...] = ()
    absent: bool = False
    name: str = ""
    """The candidate's own name for it, where that had to be looked for."""


def names_in(observations: Iterable[Observation], table: str) -> list[str]:
    """The names that any rank has in its field `table`."""
    return list(dict.fromkeys(name for observation in observations for name in getattr(observation, table)))


def replicas_of(observations: Iterable[Observation], table: str, name: str) -> list[Replica]:
    """Every whole value of `name` in the field `table`: one per rank if it is replicated, and one if it is sharded."""
    found: list[Replica] = []
    groups: dict[tuple[int, ...], list[Shard]] = {}
    observations = list(observations)
    if any(name in getattr(observation, table) for observation in observations):
        observations = [one for one in observations if not one.is_stage or name in getattr(one, table)]
    for observation in observations:
        held = getattr(observation, table)
        value = held.get(name)
        if isinstance(value, Shard):
            groups.setdefault(value.ranks, []).append(value)
        else:
            found.append(
                Replica(value, tuple(observation.ranks), getattr(value, "dtype", None), absent=name not in held)
            )
    for ranks, shards in groups.items():
        if len(shards) == len(ranks) and len({shard.shape for shard in shards}) == 1:
            odd = next((p.local.dtype for p in shards if p.local.dtype != shards[0].local.dtype), None)
            found.append(Replica(join(shards), ranks, odd or shards[0].local.dtype, tuple(shards)))
        elif not any(replica.value is None for replica in found):
            found.append(Replica(None, ranks, absent=True))
    return found
