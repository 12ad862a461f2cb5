"""The backend. It imports onnx and onnxruntime only when it runs, so that it can say how to install them."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import parity
from parity.adapter import (
    Backend,
    Boundary,
    Comparison,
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
    has_specs,
    margins,
    require_options_for_file,
)

if TYPE_CHECKING:
    from parity_onnx.activations import Loss
    from parity_onnx.feeds import Feeds
    from parity_onnx.graph import Graph
    from parity_onnx.program import Candidate, Program

LEVELS = ("none", "basic", "extended", "all")
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_FLOATS = ("float16", "float32", "float64")
_MOST_KEPT, _MOST_NODES = 4, 8
_UNCLIPPED = (
    "The graph clipped some outliers to its calibrated ranges. The effect of that was measured and taken out of its "
    "results, so that it widens no budget. The details give its size as moved_by_clipping."
)
_FUSED = (
    "When it optimizes this graph, onnxruntime quantizes the inputs of its products to int8. To turn that off, set "
    "session.qdq_matmulnbits_accuracy_level to 1 in its configuration."
)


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
        self._kept: dict[Hashable, Candidate] = {}
        self._are_files: dict[Hashable, bool] = {}
        self._latest: Program | None = None
        self._exposed: Graph | None = None
        self._has_fitted_inputs = self._was_inside_ranges = False
        self._outside: Loss | None = None
        self._clipping_cost = 0.0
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
        facts |= {"moved_by_clipping": float(f"{self._clipping_cost:.2g}")} if self._clipping_cost else {}
        return facts | ({"quantization": words} if self._latest and (words := str(self._latest.quantization)) else {})

    def signature(self, file: Path) -> Signature:
        from parity_onnx.files import read_graph

        return read_graph(file).signature()

    def load_reference(self, job: Job) -> Any:
        """A file that was not made from `reference` has weights of its own, so the reference must keep its own too."""
        if job.case.redraw is None and not job.is_given and not asks_for(job.case.candidate, "reference"):
            if (key := self._key(job)) not in self._are_files:
                self._are_files[key] = not callable(build_candidate(job))
            if self._are_files[key]:
                job = replace(job, case=replace(job.case, redraw=False))
        return super().load_reference(job)

    def _prepared(self, job: Job) -> tuple[Program, Feeds]:
        from parity_onnx.feeds import feeds_for

        candidate = self.load_candidate(job)
        feeds = feeds_for(candidate.graph, job, self._modules)
        self._latest = candidate.program(feeds, self._modules)
        return self._latest, feeds

    def _losses(self, job: Job) -> list[Loss]:
        program, feeds = self._prepared(job)
        return program.losses(feeds, job)

    def _is_arbitrary(self, job: Job) -> bool:
        """Whether nobody chose these inputs, so that it is no fault of a graph if they leave its ranges."""
        has_floats = any(tensor.is_floating_point() for tensor in job.inputs.tensors().values())
        return self._has_fitted_inputs or (_has_drawn_inputs(job) and not has_floats)

    def _excuses_clipping(self, job: Job, losses: Sequence[Loss]) -> bool:
        is_slight = not any(loss.is_clipped for loss in losses)
        return any(loss.clipping for loss in losses) and (is_slight or self._is_arbitrary(job))

    def fitted(self, job: Job, modules: Mapping[str, torch.nn.Module]) -> Job:
        from parity_onnx.calibration import within_ranges

        self._modules = modules
        program, feeds = self._prepared(job)
        if not (job.unbounded and program.quantization.is_static):
            return job
        self._has_fitted_inputs = True
        return within_ranges(job, program.grids(feeds), self._losses)

    def noise_for(self, job: Job, modules: Mapping[str, torch.nn.Module]) -> parity.Noise:
        from parity_onnx.calibration import noise_of

        self._modules = modules
        program, losses = self._prepared(job)[0], self._losses(job)
        excused = self._excuses_clipping(job, losses)
        outside = next((loss for loss in losses if loss.is_lost or (loss.is_clipped and excused)), None)
        self._outside, self._was_inside_ranges = outside or self._outside, self._was_inside_ranges or outside is None
        noise = program.quantization.noise(program.optimizing_rounds_inputs(self._level, job.timeout))
        noise |= noise_of(losses, modules, with_clipping=excused and not program.can_undo_clipping)
        # onnxruntime's CUDA kernels use TF32 unless they are told not to.
        options = self._providers[0][1] if not isinstance(self._providers[0], str) else {}
        tf32 = self._names[0] == _PROVIDERS["cuda"] and str(options.get("use_tf32", 1)) != "0"
        return replace(noise, tf32=tf32, arithmetic=None if job.dtype == noise.arithmetic else noise.arithmetic)

    def _key(self, job: Job) -> Hashable:
        factories = job.case.reference, job.case.candidate
        built_in = {name: value for name, value in job.options.items() if any(asks_for(f, name) for f in factories)}
        return *factories, job.dtype, repr(built_in)

    def load_candidate(self, job: Job) -> Candidate:
        from parity_onnx.program import Candidate
        from parity_onnx.sessions import Settings

        if (key := self._key(job)) not in self._kept:
            graph = self._graph_of(job)
            self._kept = dict(list(self._kept.items())[1 - _MOST_KEPT :])
            self._kept[key] = Candidate(graph, Settings(self._providers, self._names, self._config))
        return self._kept[key]

    def _graph_of(self, job: Job) -> Graph:
        import onnx

        from parity_onnx.export import export
        from parity_onnx.files import read_graph
        from parity_onnx.graph import Graph

        given = build_candidate(job)
        if not callable(given) or hasattr(given, "model_proto"):
            require_options_for_file(job, "a graph")
        if isinstance(given, str | os.PathLike):
            return read_graph(Path(given).expanduser())
        if isinstance(given := getattr(given, "model_proto", given), onnx.ModelProto):
            return Graph(given, "the graph")
        if not callable(given):
            raise RunError(
                f"The candidate is a {type(given).__name__}. It must be the path of an .onnx file, a ModelProto, or a "
                "module to export."
            )
        self._folders.append(ScratchFolder("onnx"))
        export(job, file := self._folders[-1].path / "export.onnx", self._export)
        return read_graph(file)

    def run(self, candidate: Candidate, job: Job) -> list[Observation]:
        program, feeds = self._prepared(job)
        unclips = program.can_undo_clipping and self._excuses_clipping(job, program.losses(feeds, job))
        session = program.exposed(self._level, job.timeout, unclips) if job.hooked else program.session(self._level)
        values = session.run(feeds.values, job.timeout)
        if unclips and not job.hooked:
            corrected, cost = program.without_clipping(values, feeds, job)
            self._clipping_cost = max(self._clipping_cost, cost)
            if unclips := cost <= margins.MOST_CLIPPED or self._is_arbitrary(job):
                values = corrected
        layers = _layers(program.graph, session.graph, values) if job.hooked else {}
        outputs = {name: values[name] for name in candidate.graph.outputs}
        observation = Observation.of(outputs, layers=layers, own_names=True)
        observation.dequantized, observation.formats = program.dequantized, program.formats
        observation.notes, observation.has_ordered_outputs = feeds.notes, True
        observation.gaps = [Gap.unavailable(f"the effect of {p}", "the graph has no such input") for p in feeds.unused]
        if job.hooked:
            roundings = program.roundings(session.graph, feeds.values | values)
            observation.roundings = {Boundary(module, 0, "input"): found for module, found in roundings.items()}
            self._exposed = session.graph
        if words := str(program.quantization):
            observation.notes.append(f"The graph has {words}.")
        observation.notes += [_UNCLIPPED] if unclips else []
        observation.notes += [_FUSED] if program.optimizing_rounds_inputs(self._level, job.timeout) else []
        if self._has_fitted_inputs:
            observation.notes.append("The drawn inputs were scaled into the ranges that the graph was calibrated on.")
        if len(session.placement) > 1:
            counts = ", ".join(f"{count} on {name}" for name, count in session.placement.items())
            observation.notes.append(f"Not every node ran on {self._names[0]}: {counts}.")
        return [observation]

    def compare(self, trial: Trial) -> list[Comparison]:
        comparisons, rows = trial.run_checks(), self._latest.wrong_rows if self._latest else []
        return [*(wrong for wrong in rows if not trial.runner.rules.ignores(wrong.key.path)), *comparisons]

    def gaps(self) -> Iterator[Gap]:
        if self._outside is not None and not self._was_inside_ranges:
            yield Gap.undecided(
                "the graph's accuracy",
                f"no example suited its calibration: {self._outside}",
                "Check it on inputs like those of its calibration, with --inputs or as the arguments of parity.check. "
                "If these are such inputs, calibrate it again.",
            )

    def locate(self, value: str | None, before: Sequence[str]) -> str | None:
        if self._latest is None:
            return None
        graph = self._latest.graph
        if value and value not in graph.producers and self._exposed is not None:
            graph = self._exposed
        nodes = graph.nodes_before([value] if value else graph.outputs, set(before) - {value})
        names = [f"{node.name or node.output[0]} ({node.op_type})" for node in nodes]
        more = f" and {len(names) - _MOST_NODES} more" if len(names) > _MOST_NODES else ""
        return f"In the graph, that is {', '.join(names[:_MOST_NODES])}{more}." if names else None

    def diagnose(self, trial: Trial) -> Iterator[Finding]:
        are_off = any(comparison.problem == "values" for comparison in trial.mismatches)
        program = self._prepared(trial.job)[0]
        if are_off and program.may_saturate:
            yield Finding(
                "saturation",
                "This CPU has no VNNI, so onnxruntime's products of uint8 and int8 can overflow here, even in a sound "
                "graph. Quantize with reduce_range=True or with QUInt8 weights, and check again.",
            )
        clipped = max(self._losses(trial.job), key=lambda loss: (loss.is_clipped, loss.clipping), default=None)
        if (
            are_off
            and clipped
            and (clipped.is_clipped or (clipped.clipping and self._clipping_cost > margins.MOST_CLIPPED))
        ):
            text = f"The graph clips its activations to the ranges that it was calibrated on: {clipped}."
            if _has_drawn_inputs(trial.job):
                yield Finding(
                    "calibration",
                    f"{text} These inputs were drawn, so even a sound graph can fail on them. Check it on inputs like "
                    "those of its calibration, with --inputs or as the arguments of parity.check.",
                )
            else:
                yield Finding("clipping", f"{text} Calibrate it again, on more inputs and on some like these.")
        if (first := self._first_failing_level(trial, program)) and first != "none":
            yield Finding(
                "optimization",
                "Only onnxruntime's optimizations are at fault: the graph passes with "
                f"optimization={LEVELS[LEVELS.index(first) - 1]!r}, and fails from {first!r} on.",
            )

    def _first_failing_level(self, trial: Trial, program: Program) -> str | None:
        """A wrong weight is wrong at the lowest level, and so is a layer that was judged without optimizations."""
        by_layers = program.shows_optimized_values
        if any(c.problem == "weight" or (c.check == "layers" and not by_layers) for c in trial.mismatches):
            return "none"
        asked = self._level
        try:
            for self._level in LEVELS[: LEVELS.index(asked) + 1]:
                again = trial.variant()
                again.judge()
                if (by_layers or self._level == "none") and not again.mismatches and trial.job.case.layers is not False:
                    again.judge_layers()
                if again.mismatches:
                    return self._level
        finally:
            self._level = asked
        return None

    def finish(self) -> None:
        self._kept, self._are_files, self._latest, self._modules = {}, {}, None, {}
        self._exposed, self._outside, self._has_fitted_inputs, self._was_inside_ranges = None, None, False, False
        self._clipping_cost = 0.0
        while self._folders:
            self._folders.pop().cleanup()


def _layers(graph: Graph, exposed: Graph, values: Mapping[str, Any]) -> dict[str, Any]:
    """Each floating value under its own name, and those that leave a module under that module's name too."""
    floating = {name: value for name, value in values.items() if str(getattr(value, "dtype", "")) in _FLOATS}
    layers: dict[str, Any] = {name: floating[name] for name in exposed.computed if name in floating}
    for scope, names in graph.exits.items():
        # If optimizing has fused away one of them, what is left may be only a lesser result of the module.
        if all(name in values for name in names):
            layers[scope] = {name: floating[name] for name in names if name in floating}
    return layers


def _has_drawn_inputs(job: Job) -> bool:
    """The command goes through the files of --inputs one `part` at a time."""
    if job.is_given:
        return has_specs(job.case.inputs)
    return "part" not in job.options
