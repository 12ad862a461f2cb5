"""What one run of a candidate produced, on one rank and over all ranks."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from parity.common.arrays import as_tensor, is_foreign_array, same_values
from parity.common.keys import RESULTS, Key, Role
from parity.common.paths import leaves
from parity.results.coverage import Gap
from parity.suite.budgets import Noise
from parity.trace.pins import Roundings
from parity.trace.shards import Shard, join
from parity.trace.trace import RoleView, Trace
from parity.trace.training.steps import Step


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


def _local(value: Any) -> Any:
    return value.local if isinstance(value, Shard) else value


class _ByPath:
    """An attribute of an observation that reads and writes one role of its trace."""

    def __init__(self, role: Role) -> None:
        self._role = role

    def __get__(self, observation: Observation, _: object) -> RoleView:
        return RoleView(observation.trace, self._role)

    def __set__(self, observation: Observation, values: Mapping[str, Any]) -> None:
        given = dict(values)
        observation.trace = observation.trace.without(self._role)
        observation.trace.add(self._role, given)


@dataclass(kw_only=True)
class Observation:
    """What a candidate did on one rank: its tensors, on the CPU, and what else could be seen of its run."""

    trace: Trace = field(default_factory=Trace)
    outputs, input_grads, weight_grads = _ByPath("output"), _ByPath("input_grad"), _ByPath("grad")
    decoded, generated, dequantized = _ByPath("decoded"), _ByPath("generated"), _ByPath("dequantized")
    rank: int | None = None
    is_stage: bool = False
    """This rank holds only some of the weights, as a stage of a pipeline does. What it lacks is left to the others."""
    uncompared: dict[Key, str] = field(default_factory=dict)
    """The reference's tensors that this runtime cannot give, each with the reason, or with none if another stood in."""
    gaps: list[Gap] = field(default_factory=list)
    """Whatever else could not be compared."""
    notes: list[str] = field(default_factory=list)
    formats: dict[str, Noise] = field(default_factory=dict)
    """The format of each dequantized weight, if they are not all in the one that was declared."""
    roundings: dict[Key, Roundings] = field(default_factory=dict)
    """How it rounded at the inputs and outputs of the reference's modules, as far as that is known."""

    # What an `Execution` sees of a torch model.
    ran_in_torch: bool = False
    calls: int = 1
    """How often the same candidate was called, counting the job's earlier calls."""
    parameters: list[str] | None = None
    ties: list[list[str]] = field(default_factory=list)
    detached: list[str] = field(default_factory=list)
    """Outputs that autograd cannot see, though the reference's carry a gradient."""
    overwritten: list[str] = field(default_factory=list)
    """The inputs, weights, incoming gradients and earlier outputs that the two passes changed in place."""
    aliases: dict[str, str] = field(default_factory=dict)
    """For each output that shares memory with an input or a weight, the name of that."""
    callers: list[tuple[str, int, str]] = field(default_factory=list)
    """For each traced call, the module, the number of the call, and the module that made it."""
    devices: list[str] = field(default_factory=list)
    """Where its weights and outputs were."""
    kernels: list[str] = field(default_factory=list)
    """The kernels from the hub that stood in for its layers."""
    dtypes: set[torch.dtype] = field(default_factory=set)
    """The floating dtypes that the candidate was seen to compute in, when it was probed."""
    other_weights: dict[str, float | None] = field(default_factory=dict)
    """Then also how far each of its weights is from the reference's, as a share, or None for one that it lacks."""
    draws: list[tuple[Any, ...]] = field(default_factory=list)
    """Then also each call that drew random numbers, in a form that is equal only where the numbers are."""
    start_token: Any = None
    """What an encoder-decoder's own `generate` starts with."""
    steps: list[Step] = field(default_factory=list)
    before_saving: list[Observation] = field(default_factory=list)
    """If training was resumed, what each rank of the run that saved it had done."""

    # Discrete choices, which the reference follows at near-ties.
    routes: list[torch.Tensor] = field(default_factory=list)
    """For each call of a router, the experts of each token."""
    choices: list[torch.Tensor] = field(default_factory=list)
    """What its calls of top-k and the like returned, when it was probed."""
    step_choices: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    """The same for each schedule and group of prompts, as (batch, seq, picks)."""

    # A file or a foreign runtime names its outputs in its own way.
    has_own_names: bool = False
    """The outputs are still to be paired with the reference's."""
    has_ordered_outputs: bool = False
    """The runtime returns them in this order, as a graph does. A file of tensors has no order."""
    doubts: dict[str, str] = field(default_factory=dict)
    """The outputs whose partner may mean something else, each with why a mismatch there gives no verdict."""
    output_grads: dict[str, Any] | None = None
    """The gradients that were fed into its outputs, if it had run already and so did not get the job's."""

    def __post_init__(self) -> None:
        self.trace = Trace(self.trace)

    @property
    def ranks(self) -> list[int]:
        return [] if self.rank is None else [self.rank]

    def local_results(self) -> list[torch.Tensor]:
        """What this rank itself holds of each tensor that the call returned or changed."""
        return [value for value in map(_local, self.trace.having(*RESULTS).values()) if torch.is_tensor(value)]

    def has_results_of(self, other: Observation) -> bool:
        """Whether two runs gave the same, bit for bit. In training that is the first loss, or else all gradients."""
        keys = list(self.trace.having("loss"))[:1] or self.trace.having(*(["grad"] if self.steps else RESULTS))
        pairs = ([_local(run.trace.get(key)) for run in (self, other)] for key in keys)
        return all(same_values(one, two) if torch.is_tensor(one) else repr(one) == repr(two) for one, two in pairs)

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

        def detached(value: Any) -> Any:
            if own_names and isinstance(value, list):
                return [*map(detached, value)]
            return value.detach() if torch.is_tensor(value := _comparable(value)) else value

        trace = Trace()
        trace.add("output", output if own_names else dict(leaves(output, "output")))
        trace.add("input_grad", input_grads or {})
        trace.add("grad", weight_grads or {})
        for name, given in (layers or {}).items():
            for call, value in enumerate(given if isinstance(given, list) else [given]):
                trace.add("boundary", dict(leaves(value, "output")), module=name, call=call)
        return cls(
            trace=Trace(zip(trace, map(detached, trace.values()), strict=True)), rank=rank, has_own_names=own_names
        )


@dataclass
class Replica:
    """One whole value, and the ranks that held it. `value` is None where they have none."""

    value: Any
    ranks: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    shards: tuple[Shard, ...] = ()
    absent: bool = False
    key: Key | None = None
    """The candidate's own key for it, where that had to be looked for."""


def keys_in(observations: Iterable[Observation], *roles: Role) -> list[Key]:
    """The keys of these `roles` that any rank has."""
    return list(dict.fromkeys(key for observation in observations for key in observation.trace if key.role in roles))


def replicas_of(observations: Sequence[Observation], key: Key) -> list[Replica]:
    """Every whole value of `key`: one per rank if it is replicated, and one if it is sharded."""
    found: list[Replica] = []
    groups: dict[tuple[int, ...], list[Shard]] = {}
    if any(key in observation.trace for observation in observations):
        # In training, and in a pipeline, a rank need not hold every weight.
        observations = [one for one in observations if key in one.trace or not (one.is_stage or key.step)]
    for observation in observations:
        if isinstance(value := observation.trace.get(key), Shard):
            groups.setdefault(value.ranks, []).append(value)
        else:
            dtype = getattr(value, "dtype", None)
            found.append(Replica(value, tuple(observation.ranks), dtype, absent=key not in observation.trace))
    for ranks, shards in groups.items():
        if len(shards) == len(ranks) and len({shard.shape for shard in shards}) == 1:
            odd = next((p.local.dtype for p in shards if p.local.dtype != shards[0].local.dtype), None)
            found.append(Replica(join(shards), ranks, odd or shards[0].local.dtype, tuple(shards)))
        elif not any(replica.value is None for replica in found):
            found.append(Replica(None, ranks, absent=True))
    return found
