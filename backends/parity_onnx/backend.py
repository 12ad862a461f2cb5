"""The backend. It imports onnx and onnxruntime only when it runs, so that it can say how to install them."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import parity
from parity.adapter import (
    Backend,
    Finding,
    Gap,
    InvalidArgument,
    Job,
    Observation,
    RunError,
    ScratchFolder,
    Signature,
    Trial,
    asks_for,
    build_candidate,
    require_options_for_file,
)

if TYPE_CHECKING:
    from parity_onnx.graph import Graph
    from parity_onnx.quantization import Quantization
    from parity_onnx.sessions import Sessions

LEVELS = ("none", "basic", "extended", "all")
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_FLOATS = ("float16", "float32", "float64")
_MOST_KEPT, _MOST_NODES = 4, 8


@dataclass
class _Loaded:
    graph: Graph
    quantization: Quantization
    sessions: Sessions
    dequantized: dict[str, torch.Tensor]


class OnnxRuntime(Backend):
    """Runs an ONNX file or `ModelProto`, or else exports the candidate module once, with the options in `export`.

    `providers` are onnxruntime's, and `device` ("cpu" or "cuda") is short for the usual one. `optimization` is "none",
    "basic", "extended" or "all", and `config` holds a session's configuration entries.
    """

    name = "onnx"
    checks = ("forward", "batch")
    dtypes = (torch.float16, torch.float32, torch.float64)
    varies = ("values", "masks")
    runs_modules, builds_once = False, True

    def __init__(
        self,
        providers: Sequence[Any] | str | None = None,
        *,
        device: str | None = None,
        optimization: str = "all",
        config: Mapping[str, str] | None = None,
        export: Mapping[str, Any] | None = None,
    ) -> None:
        if optimization not in LEVELS:
            raise InvalidArgument(f"optimization={optimization!r} must be one of {', '.join(map(repr, LEVELS))}.")
        if device is not None and (providers or device not in _PROVIDERS):
            raise InvalidArgument(f"device={device!r} must be 'cpu' or 'cuda', and stands in place of providers.")
        providers = providers or _PROVIDERS[device or "cpu"]
        self._providers = [providers] if isinstance(providers, str) else list(providers)
        self._names = [provider if isinstance(provider, str) else provider[0] for provider in self._providers]
        self._level, self._config, self._export = optimization, dict(config or {}), dict(export or {})
        self._kept: dict[Hashable, _Loaded] = {}
        self._are_files: dict[Hashable, bool] = {}
        self._latest: _Loaded | None = None
        self._modules: Mapping[str, torch.nn.Module] = {}
        self._folders: list[ScratchFolder] = []

    @property
    def label(self) -> str:
        where = self._names[0].removesuffix("ExecutionProvider").lower()
        return "-".join(part for part in (self.name, where, self._level) if part not in ("cpu", "all"))

    def unavailable(self) -> str | None:
        if lacking := [name for name in ("onnx", "onnxruntime", "onnxscript") if not importlib.util.find_spec(name)]:
            return f"{lacking[0]} is not installed. Install it: pip install 'pytest-parity[onnx]'"
        present = importlib.import_module("onnxruntime").get_available_providers()
        if absent := [name for name in self._names if name not in present]:
            return f"this onnxruntime has no {absent[0]}, and would fall back to the CPU. It has {', '.join(present)}"
        return None

    def details(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"device": self._names[0].removesuffix("ExecutionProvider").lower()}
        facts |= {"providers": self._names, "optimization": self._level}
        return facts | ({"quantization": words} if self._latest and (words := str(self._latest.quantization)) else {})

    def signature(self, file: Path) -> Signature:
        from parity_onnx.graph import Graph

        return Graph.read(file).signature()

    def load_reference(self, job: Job) -> Any:
        """A file that was not made from `reference` has weights of its own, so the reference must keep its own too."""
        if job.case.redraw is None and not job.is_given and not asks_for(job.case.candidate, "reference"):
            if (key := self._key(job)) not in self._are_files:
                self._are_files[key] = not callable(build_candidate(job))
            if self._are_files[key]:
                job = replace(job, case=replace(job.case, redraw=False))
        return super().load_reference(job)

    def noise_for(self, job: Job, modules: Mapping[str, torch.nn.Module]) -> parity.Noise:
        self._modules = modules
        noise = self.load_candidate(job).quantization.noise(modules)
        # onnxruntime's CUDA kernels use TF32 unless they are told not to.
        options = self._providers[0][1] if not isinstance(self._providers[0], str) else {}
        tf32 = self._names[0] == _PROVIDERS["cuda"] and str(options.get("use_tf32", 1)) != "0"
        return replace(noise, tf32=tf32, arithmetic=None if job.dtype == torch.float16 else noise.arithmetic)

    def _key(self, job: Job) -> Hashable:
        factories = job.case.reference, job.case.candidate
        built_in = {name: value for name, value in job.options.items() if any(asks_for(f, name) for f in factories)}
        return *factories, job.dtype, repr(built_in)

    def load_candidate(self, job: Job) -> _Loaded:
        from parity_onnx.quantization import Quantization
        from parity_onnx.sessions import Sessions

        if (key := self._key(job)) not in self._kept:
            graph = self._graph_of(job)
            quantization = Quantization(graph)
            weights = quantization.dequantized(self._modules) if quantization.weights else {}
            self._kept = dict(list(self._kept.items())[1 - _MOST_KEPT :])
            self._kept[key] = _Loaded(graph, quantization, Sessions(graph, self._providers, self._config), weights)
        self._latest = self._kept[key]
        return self._latest

    def _graph_of(self, job: Job) -> Graph:
        import onnx

        from parity_onnx.export import export
        from parity_onnx.graph import Graph

        given = build_candidate(job)
        if not callable(given) or hasattr(given, "model_proto"):
            require_options_for_file(job, "a graph")
        if isinstance(given, str | os.PathLike):
            return Graph.read(Path(given).expanduser())
        if isinstance(given := getattr(given, "model_proto", given), onnx.ModelProto):
            return Graph(given, "the graph")
        if not callable(given):
            raise RunError(
                f"The candidate is a {type(given).__name__}. It must be the path of an .onnx file, a ModelProto, or a "
                "module to export."
            )
        self._folders.append(ScratchFolder("onnx"))
        export(job, file := self._folders[-1].path / "export.onnx", self._export)
        return Graph.read(file)

    def run(self, candidate: _Loaded, job: Job) -> list[Observation]:
        from parity_onnx.feeds import feeds_for

        graph = candidate.graph
        feeds, notes, unused = feeds_for(graph, job, self._modules)
        # Optimizing would fuse away the values that are to be looked at.
        values = candidate.sessions.run(feeds, "none" if job.hooked else self._level, job.hooked, job.timeout)
        floating = {name: value for name, value in values.items() if str(getattr(value, "dtype", "")) in _FLOATS}
        layers: dict[str, Any] = (
            {name: floating[name] for name in graph.computed if name in floating} if job.hooked else {}
        )
        for scope, names in graph.exits.items() if job.hooked else ():
            layers[scope] = {name: floating[name] for name in names if name in floating}
        observation = Observation.of({name: values[name] for name in graph.outputs}, layers=layers, own_names=True)
        observation.dequantized, observation.notes = candidate.dequantized, notes
        observation.has_ordered_outputs = True
        observation.gaps = [Gap.unavailable(f"the effect of {path}", "the graph has no such input") for path in unused]
        if words := str(candidate.quantization):
            observation.notes.append(f"The graph has {words}.")
        if len(placement := candidate.sessions.placement) > 1:
            counts = ", ".join(f"{count} on {name}" for name, count in placement.items())
            observation.notes.append(f"Not every node ran on {self._names[0]}: {counts}.")
        return [observation]

    def locate(self, value: str | None, before: Sequence[str]) -> str | None:
        if self._latest is None:
            return None
        graph = self._latest.graph
        nodes = graph.nodes_before([value] if value else graph.outputs, set(before) - {value})
        names = [f"{node.name or node.output[0]} ({node.op_type})" for node in nodes]
        more = f" and {len(names) - _MOST_NODES} more" if len(names) > _MOST_NODES else ""
        return f"In the graph, that is {', '.join(names[:_MOST_NODES])}{more}." if names else None

    def diagnose(self, trial: Trial) -> Iterator[Finding]:
        from parity_onnx.sessions import CPU, products_saturate

        are_off = any(comparison.problem == "values" for comparison in trial.mismatches)
        quantization = self._latest.quantization if self._latest and are_off else None
        if quantization and quantization.can_saturate and CPU in self._names and products_saturate():
            yield Finding(
                "saturation",
                "This CPU has no VNNI, so onnxruntime's products of uint8 and int8 can overflow here, even in a sound "
                "graph. Quantize with reduce_range=True or with QUInt8 weights, and check again.",
            )
        if quantization and quantization.is_static and _has_drawn_inputs(trial.job):
            yield Finding(
                "calibration",
                "The graph clips its activations to the ranges that it was calibrated on, and these inputs were "
                "drawn, so even a sound graph can fail on them. Check it on inputs like those of its calibration, with "
                "--inputs or as the arguments of parity.check.",
            )
        if (first := self._first_failing_level(trial)) and first != "none":
            yield Finding(
                "optimization",
                "Only onnxruntime's optimizations are at fault: the graph passes with "
                f"optimization={LEVELS[LEVELS.index(first) - 1]!r}, and fails from {first!r} on.",
            )

    def _first_failing_level(self, trial: Trial) -> str | None:
        """Layers are judged without optimizations, so a fault in one is a fault at the lowest level."""
        if any(comparison.check == "layers" or comparison.problem == "weight" for comparison in trial.mismatches):
            return "none"
        asked = self._level
        try:
            for self._level in LEVELS[: LEVELS.index(asked) + 1]:
                again = trial.variant()
                again.judge()
                if self._level == "none" and not again.mismatches and trial.job.case.layers is not False:
                    again.judge_layers()
                if again.mismatches:
                    return self._level
        finally:
            self._level = asked
        return None

    def finish(self) -> None:
        self._kept, self._are_files, self._latest, self._modules = {}, {}, None, {}
        while self._folders:
            self._folders.pop().cleanup()


def _has_drawn_inputs(job: Job) -> bool:
    """The command goes through the files of --inputs one `part` at a time."""
    return not job.is_given and "part" not in job.options
