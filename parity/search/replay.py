"""Replay bundles: a folder with `replay.json` and `tensors.safetensors`. Nothing in one is pickled."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from parity.checks.trial import Trial
from parity.common.codec import Tagged, decode_tree, encode_tree
from parity.common.errors import ReplayError, suggest
from parity.common.paths import Inputs, in_step
from parity.examples.example import Example, Space
from parity.examples.strides import is_packed, strided
from parity.examples.variations import FEATURES, Variation
from parity.reference.expected import Expected, ExpectedExactly
from parity.results.migrations import upgraded_bundle
from parity.results.result import Result
from parity.trace.job import Job

FORMAT, VERSION = "pytest-parity replay", 1
MOST_BYTES = 64 * 2**20
_WORST = 4
_INDEX, _TENSORS = "replay.json", "tensors.safetensors"
_GROUPS = ("inputs", "output_grads", "candidate", "reference", "truth", "weights")


@dataclass(frozen=True, repr=False)
class Replay:
    """A failing example. `candidate`, `reference` and `truth` hold the worst tensors, by name.

    `omitted` lists what was left out to keep the bundle small, and `message` is the failure as it was printed.
    """

    id: str
    dtype: str
    example: dict[str, int]
    message: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: dict[str, torch.Tensor]
    output_grads: dict[str, torch.Tensor]
    candidate: dict[str, torch.Tensor]
    reference: dict[str, torch.Tensor]
    truth: dict[str, torch.Tensor]
    weights: dict[str, torch.Tensor]
    omitted: list[str]
    variation: Variation = ()

    def __repr__(self) -> str:
        return f"<Replay of {self.id} at {self.example}, with {', '.join(self.candidate) or 'no mismatching tensor'}>"

    def applied_to(self, job: Job) -> Job:
        """`job` with the stored values, in case its seed no longer gives them."""
        inputs = job.inputs.map(lambda path, tensor: self.inputs.get(path, tensor))
        later = tuple(self._batch(batch, step) for step, batch in enumerate(job.later_inputs, start=2))
        grads = {} if job.is_training else self.output_grads
        return replace(
            job, inputs=inputs, later_inputs=later, weights=self.weights, output_grads=grads, is_replayed=True
        )

    def _batch(self, drawn: Inputs, step: int) -> Inputs:
        return drawn.map(lambda path, tensor: self.inputs.get(in_step(path, step), tensor))


def bundle(result: Result, trial: Trial) -> tuple[str, dict[str, bytes]]:
    """A name for the bundle of this failure, and its files."""
    tensors: dict[str, torch.Tensor] = {}
    omitted, room = [], MOST_BYTES
    for part in _parts(trial):
        size = sum(tensor.numel() * tensor.element_size() for tensor in part.values())
        if size > room or any(tensor.layout is not torch.strided for tensor in part.values()):
            omitted += list(part)
        else:
            room -= size
            tensors |= {key: _storable(tensor) for key, tensor in part.items()}
    data = safetensors.torch.save({key: torch.view_as_real(t) if t.is_complex() else t for key, t in tensors.items()})
    paths = {id(tensor): path for path, tensor in trial.job.inputs.tensors().items()}
    index = {
        "format": FORMAT,
        "version": VERSION,
        "id": result.id,
        "dtype": result.dtype,
        "example": result.failure.example if result.failure else {},
        "message": result.describe(),
        "args": encode_tree(trial.job.inputs.args, lambda value: _stored_form(value, paths)),
        "kwargs": encode_tree(trial.job.inputs.kwargs, lambda value: _stored_form(value, paths)),
        "complex": [key for key, tensor in tensors.items() if tensor.is_complex()],
        "omitted": omitted,
        "variation": trial.job.variation,
        "strides": {
            path: [tensor.stride(), tensor.storage_offset()]
            for path, tensor in trial.job.inputs.tensors().items()
            if not is_packed(tensor)
        },
        "sha256": hashlib.sha256(data).hexdigest(),
    }
    stem = re.sub(r"[^A-Za-z0-9_=.]+", "-", result.id.rpartition("::")[2]).strip("-.")[:60]
    name = f"{stem}-{hashlib.sha256((result.id + str(index['sha256'])).encode()).hexdigest()[:8]}"
    return name, {_TENSORS: data, _INDEX: json.dumps(index, indent=1, allow_nan=False).encode()}


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)


def _parts(trial: Trial) -> Iterator[dict[str, torch.Tensor]]:
    """What is worth storing, the most useful first. A part is stored whole or not at all."""
    job = trial.job
    yield from ({f"inputs/{path}": tensor} for path, tensor in job.inputs.tensors().items())
    for step, batch in enumerate(job.later_inputs, start=2):
        yield {f"inputs/{in_step(path, step)}": tensor for path, tensor in batch.tensors().items()}
    worst = {pair.path: pair for pair in sorted(trial.failing_pairs(), key=lambda pair: pair.excess() or math.inf)}
    for path, pair in sorted(worst.items(), key=lambda item: (item[1].check != "forward", -item[1].excess()))[:_WORST]:
        if isinstance(pair.actual, torch.Tensor) and isinstance(pair.expected, Expected | ExpectedExactly):
            real = pair.expected.real
            truth = pair.expected.truth if isinstance(pair.expected, Expected) else real
            truth = torch.view_as_complex(truth) if real.is_complex() else truth
            yield {f"candidate/{path}": pair.actual, f"reference/{path}": real, f"truth/{path}": truth}
    yield {f"output_grads/{path}": tensor for path, tensor in job.output_grads.items()}
    yield {f"weights/{name}": tensor for name, tensor in trial.reference.weights().items()}


def _stored_form(value: Any, paths: Mapping[int, str]) -> Any:
    """Tensors are stored apart and referred to by name. An object of any other class is left out."""
    if isinstance(value, torch.Tensor):
        return Tagged("tensor", paths[id(value)])
    return value if isinstance(value, Mapping | list | tuple) else f"<{type(value).__name__}, not stored>"


def load_replay(path: str | os.PathLike[str]) -> Replay:
    """Open the bundle that a failure saved, given its folder or a file in it."""
    folder = Path(path).parent if Path(path).name in (_INDEX, _TENSORS) else Path(path)
    again = "Run the failing test again to get a new one."
    if not folder.exists():
        raise ReplayError(f"There is no replay bundle at {folder}. {again}")
    if not (folder / _INDEX).is_file():
        raise ReplayError(
            f"{folder} is not a replay bundle: it is no folder with a {_INDEX}. Give the path that the failure printed."
        )
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        if not isinstance(index, dict) or index.get("format") != FORMAT:
            raise ReplayError(f"{folder} is not a replay bundle: its {_INDEX} was not written by pytest-parity.")
        if index["version"] > VERSION:
            raise ReplayError(
                f"{folder} is a bundle of version {index['version']}, newer than the version {VERSION} that this "
                "pytest-parity reads. Upgrade pytest-parity."
            )
        index = upgraded_bundle(index)
        data = (folder / _TENSORS).read_bytes()
        if hashlib.sha256(data).hexdigest() != index["sha256"]:
            raise ReplayError(f"{folder} is damaged: {_TENSORS} does not match its checksum. {again}")
        groups: dict[str, Any] = {group: {} for group in _GROUPS}
        for key, tensor in safetensors.torch.load(data).items():
            group, _, name = key.partition("/")
            groups[group][name] = torch.view_as_complex(tensor) if key in index["complex"] else tensor
        for name, layout in index["strides"].items():
            if name in groups["inputs"]:
                groups["inputs"][name] = strided(groups["inputs"][name], *layout)
        variation = tuple(feature for feature in index["variation"] if FEATURES[feature])
        example = {name: int(value) for name, value in index["example"].items()}
        args, kwargs = (decode_tree(index[name], {"tensor": groups["inputs"].get}) for name in ("args", "kwargs"))
        return Replay(
            index["id"],
            index["dtype"],
            example,
            index["message"],
            args,
            kwargs,
            omitted=index["omitted"],
            variation=variation,
            **groups,
        )
    except (
        OSError,
        ValueError,
        OverflowError,
        RuntimeError,
        KeyError,
        TypeError,
        AttributeError,
        safetensors.SafetensorError,
    ) as error:
        raise ReplayError(f"{folder} is damaged ({type(error).__name__}: {error}). {again}") from None


def resume(source: Mapping[str, int] | Path, space: Space, item: str) -> tuple[Example, Replay | None]:
    """The example that `--parity-replay` stands for, and its bundle if it names one."""
    stored = load_replay(source) if isinstance(source, Path) else None
    given = source if isinstance(source, Mapping) else stored.example if stored else {}
    if stored is not None and stored.id.partition("::")[2] != item.partition("::")[2]:
        raise ReplayError(f"{source} holds an example of {stored.id}, not of this item. Select that one.")
    for name in given:
        if name != "seed" and name not in space.dims:
            raise ReplayError(
                f"The example to replay sets {name!r}, which is not a dim of this suite. {suggest(name, space.dims)}"
            )
    return space.pinned(given, 0), stored
