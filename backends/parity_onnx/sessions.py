"""A session of onnxruntime, and where its nodes really ran."""

import functools
import json
import re
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from parity.adapter import RunError, ScratchFolder
from parity_onnx.graph import Graph
from parity_onnx.limits import require_room_for_values, supervised

CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4
_BEYOND_NUMPY, _WIDENED = re.compile(r"bfloat16|float[48]|int[24]\b"), " as float32"
_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


@functools.cache
def products_saturate() -> bool:
    """Whether this CPU adds pairs of uint8 times int8 in 16 bits, as x86 does without VNNI."""
    header = '<ir_version: 8, opset_import: ["" : 13]>'
    model = onnx.parser.parse_model(
        f"{header} probe (uint8[2, 2] a, int8[2, 2] b) => (int32[2, 2] y) {{ y = MatMulInteger(a, b) }}"
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CPU])
    feeds = {"a": np.full((2, 2), 255, np.uint8), "b": np.full((2, 2), 127, np.int8)}
    return bool((session.run(None, feeds)[0] != 2 * 255 * 127).any())


@dataclass(frozen=True)
class Settings:
    providers: Sequence[Any]
    names: list[str]
    """The providers without their options."""
    config: Mapping[str, str]


class Session:
    """Runs the `graph` at one level of optimization, or else the model with further outputs that `exposing` makes."""

    def __init__(
        self, graph: Graph, settings: Settings, level: str, exposing: Callable[[], onnx.ModelProto] | None = None
    ) -> None:
        self.graph, self._settings, self._level, self._exposing = graph, settings, level, exposing
        self._session: Any = None
        self.placement: Counter[str] = Counter()
        """How many nodes each provider ran, if another than the CPU's was asked for."""
        types = {name: value.type.tensor_type.elem_type for name, value in graph.outputs.items()}
        self._narrow = {name: kind for name, kind in types.items() if kind > onnx.TensorProto.COMPLEX128}
        """onnxruntime cannot return outputs whose types NumPy lacks, so these are cast to float32 and back."""
        onnxruntime.disable_telemetry_events()

    def run(self, feeds: Mapping[str, Any], timeout: float) -> dict[str, Any]:
        """The outputs by name."""
        require_room_for_values(self.graph, feeds, self._exposing is not None)
        if self._settings.names[0] != CPU and not (self.placement or self._exposing):
            self._find_placement(feeds, timeout)
        self._session = self._session or self._start(timeout)
        values = self._run(self._session, feeds, timeout)
        for name, kind in self._narrow.items():
            values[name] = values.pop(name + _WIDENED).astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
        return values

    def optimized(self, timeout: float) -> Graph:
        """The graph that onnxruntime really runs at this level."""
        folder = ScratchFolder("onnx")
        try:
            self._start(timeout, saved=folder.path / "optimized.onnx")
            graph = Graph(
                onnx.load(folder.path / "optimized.onnx", load_external_data=False), self.graph.name, folder.path
            )
        except BaseException:
            folder.cleanup()
            raise
        weakref.finalize(graph, folder.cleanup)
        return graph

    def _model(self) -> bytes:
        model = self._exposing() if self._exposing else self.graph.model
        more = onnx.ModelProto()
        for name in self._narrow:
            more.graph.node.append(onnx.helper.make_node("Cast", [name], [name + _WIDENED], to=onnx.TensorProto.FLOAT))
            more.graph.output.append(onnx.ValueInfoProto(name=name + _WIDENED))
        # Two messages in a row are read as one, so the weights need not be copied.
        return bytes(model.SerializeToString() + more.SerializeToString())

    def _start(self, timeout: float, profile: Path | None = None, saved: Path | None = None) -> Any:
        graph, options = self.graph, onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, _LEVELS[self._level])
        options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, torch.get_num_threads()
        options.enable_profiling, options.profile_file_prefix = profile is not None, str(profile)
        # Threads that spin while they wait would take the cores that the reference needs.
        config = {"session.intra_op.allow_spinning": "0", **self._settings.config}
        if graph.folder is not None:
            config["session.model_external_initializers_file_folder_path"] = str(graph.folder.absolute())
        if saved is not None:
            options.optimized_model_filepath = str(saved)
            config["session.optimized_model_external_initializers_file_name"] = f"{saved.name}.data"
        for key, value in config.items():
            options.add_session_config_entry(key, value)
        model = graph.model.SerializeToString() if saved else self._model()

        def start() -> Any:
            try:
                return onnxruntime.InferenceSession(model, options, list(self._settings.providers), enable_fallback=0)
            except Exception as error:
                is_ours = bool(self._exposing or saved)
                raise RunError(f"onnxruntime cannot load {graph.name}: {error}", shrinkable=is_ours) from None

        return supervised(start, lambda: options.set_load_cancellation_flag(True), timeout, f"Loading {graph.name}")

    def _run(self, session: Any, feeds: Mapping[str, Any], timeout: float) -> dict[str, Any]:
        options, name = onnxruntime.RunOptions(), self.graph.name
        names = [output.name for output in session.get_outputs() if not _BEYOND_NUMPY.search(output.type)]

        def run() -> list[Any]:
            try:
                return list(session.run(names, {name: _as_feed(value) for name, value in feeds.items()}, options))
            except Exception as error:
                text = " ".join(str(error).split())
                if any(word in text.lower() for word in ("shape", "broadcast", "dimension")):
                    text += (
                        " If it runs on inputs of other sizes, a size was baked into the graph when it was exported."
                    )
                raise RunError(f"onnxruntime cannot run {name}: {text}", shrinkable=True) from None

        values = supervised(run, lambda: setattr(options, "terminate", True), timeout, f"Running {name}")
        return dict(zip(names, values, strict=True))

    def _find_placement(self, feeds: Mapping[str, Any], timeout: float) -> None:
        """onnxruntime gives the CPU whatever a provider cannot take, and tells of that only in its profile."""
        with tempfile.TemporaryDirectory() as folder:
            session = self._start(timeout, Path(folder, "profile"))
            self._run(session, feeds, timeout)
            events = json.loads(Path(session.end_profiling()).read_text())
        placement = Counter(event["args"]["provider"] for event in events if "provider" in event.get("args", {}))
        if not placement[first := self._settings.names[0]]:
            raise RunError(
                f"{first} was asked for, but onnxruntime fell back to {' and '.join(placement) or CPU} for every "
                "node, so nothing would be shown of it. See that its libraries load and that it has these ops."
            )
        self.placement = placement


def _as_feed(value: Any) -> Any:
    """onnxruntime takes an array of bfloat16 or float8 only as its bits."""
    if not (isinstance(value, np.ndarray) and _BEYOND_NUMPY.search(value.dtype.name)):
        return value
    kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(value.view(f"u{value.itemsize}"), kind)
