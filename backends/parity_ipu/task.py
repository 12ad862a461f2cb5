"""Between a job's tensors and the plain values that the worker takes and returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from parity import Skip
from parity.adapter import Finding, InvalidArgument, Job, Mesh, Observation, RankShards, matches
from parity_ipu.candidates import Candidate, Graph, Layer

DTYPES = (torch.float16, torch.float32)


class Task:
    def __init__(self, job: Job, candidate: Candidate, shards: int) -> None:
        self._job, self._candidate = job, candidate
        self._ranks = [RankShards(job, Mesh({"tp": shards}, rank)) for rank in range(shards)]

    def request(self) -> dict[str, Any]:
        """The fields of the worker's `Request`, but for the backend's own settings."""
        job, candidate, first = self._job, self._candidate, self._ranks[0]
        arguments = job.inputs.map(lambda path, _: {"parity_ipu.input": path})
        floating = [t.dtype for t in (first.weights | first.inputs).values() if t.is_floating_point()]
        return {
            "function": candidate.function,
            "whole_ir": not isinstance(candidate, Graph),
            "then": candidate.then if isinstance(candidate, Graph) else None,
            "all_reduce": self._reduced(candidate) if isinstance(candidate, Graph) else [],
            "dtype": str(job.dtype or next(iter(floating), torch.float32)).removeprefix("torch."),
            "options": {name: value for name, value in job.options.items() if _is_plain(value)},
            "args": arguments.args,
            "kwargs": arguments.kwargs,
            "inputs": self._arrays("inputs"),
            "weights": self._arrays("weights"),
            "output_grads": self._arrays("output_grads"),
            "output_shapes": first.output_shapes,
            "differentiated": first.differentiated,
        }

    def _reduced(self, graph: Graph) -> list[str]:
        """Patterns of gradients become names here. Only the worker can know what the function's outputs are."""
        grads = [f"grad({name})" for name in (*self._ranks[0].inputs, *self._ranks[0].weights)]
        names = []
        for pattern in graph.all_reduce:
            found = [pattern] if pattern.startswith("output") else [name for name in grads if matches(pattern, name)]
            if not found:
                raise InvalidArgument(
                    f"all_reduce names {pattern!r}, which matches no tensor. Known: {', '.join(['output', *grads])}."
                )
            names += found
        return names

    def _arrays(self, table: str) -> dict[str, list[Any]]:
        """For each name one array per shard, or just one if the case's layout gives every shard the same."""
        arrays = {}
        for name, first in getattr(self._ranks[0], table).items():
            parts = [getattr(own_shards, table)[name] for own_shards in self._ranks]
            if first.is_complex() or (first.is_floating_point() and first.dtype not in DTYPES):
                raise Skip(f"{name} is {first.dtype}, and PopXL computes only in float16 and float32")
            if any(part.shape != first.shape for part in parts):
                raise InvalidArgument(
                    f"The shards of {name} have the shapes {[tuple(part.shape) for part in parts]}, but all replicas "
                    "run one program. Declare it with uneven='pad', or draw only multiples of 'shards'."
                )
            shared = all(part.data_ptr() == first.data_ptr() for part in parts)
            arrays[name] = [part.cpu().numpy() for part in (parts[:1] if shared else parts)]
        return arrays

    def observations(self, results: Mapping[str, Mapping[str, list[Any]]]) -> list[Observation]:
        def own(table: str, rank: int) -> dict[str, torch.Tensor]:
            return {name: torch.from_numpy(parts[rank].copy()) for name, parts in results[table].items()}

        return [
            own_shards.observation(own("outputs", rank), own("grads", rank), own("weights", rank))
            for rank, own_shards in enumerate(self._ranks)
        ]

    def findings(self, results: Mapping[str, Mapping[str, list[Any]]]) -> list[Finding]:
        found = []
        if unused := [name for name in self._ranks[0].weights if name not in results["used"]]:
            found.append(Finding("unused_weight", f"The Ir has nothing for the weights {', '.join(unused)}."))
        if unset := results.get("unset"):
            found.append(Finding("weights", f"hf_mapping leaves the variables {', '.join(unset)} as they were drawn."))
        computed = {**results["outputs"], **{f"grad({name})": parts for name, parts in results["grads"].items()}}
        limit = torch.finfo(torch.float16).max
        if overflowed := [
            name
            for name, parts in computed.items()
            if any(part.dtype == "float16" and not (abs(part) < limit).all() for part in parts)
        ]:
            text = f"There is NaN or +-{limit:.0f} in {', '.join(overflowed)}. On an IPU either is a sign of overflow."
            found.append(Finding("overflow", text))
        return found


def layer_request(layer: Layer, job: Job, modules: Mapping[str, torch.nn.Module]) -> dict[str, Any]:
    """The layer's options, and what its conversions may read of the reference's `modules` beside their weights."""
    if job.case.weights is not None:
        raise InvalidArgument("A Layer gets its weights from its own hf_mapping. Leave weights= out of the case.")
    first: dict[int, str] = {}
    described = {}
    for path, module in modules.items():
        held = [*module.named_parameters(recurse=False, remove_duplicate=False), *module.named_buffers(recurse=False)]
        config = getattr(module, "config", None)
        described[path] = {
            "attributes": _plain_part({"bias": getattr(module, "bias", ...), **vars(module)}),
            "weights": {name: first.setdefault(id(t), f"{path}.{name}".lstrip(".")) for name, t in held},
            "config": None if config is None else _fields_of(config),
        }
    return layer.options | {"modules": described}


def _fields_of(config: object) -> dict[str, Any]:
    """transformers' configs also answer to common names, such as `hidden_size` for `n_embd`."""
    aliases = {name: getattr(config, name, ...) for name in getattr(config, "attribute_map", ())}
    return _plain_part({**getattr(config, "__dict__", {}), **aliases})


def _plain_part(attributes: Mapping[str, object]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if not name.startswith("_") and _is_plain(value)}


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)
