"""onnxruntime's sessions for one graph, and where their nodes really ran."""

import functools
import json
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from parity.adapter import RunError
from parity_onnx.graph import Graph
from parity_onnx.limits import require_room_for_values, supervised

CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4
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


class Sessions:
    def __init__(self, graph: Graph, providers: Sequence[Any], config: Mapping[str, str]) -> None:
        self._graph, self._providers, self._config = graph, list(providers), config
        self._first = providers[0] if isinstance(providers[0], str) else providers[0][0]
        self._sessions: dict[tuple[str, bool], Any] = {}
        self.placement: Counter[str] = Counter()
        """How many nodes each provider ran, if another than the CPU's was asked for."""
        onnxruntime.disable_telemetry_events()

    def run(self, feeds: Mapping[str, Any], level: str, exposed: bool, timeout: float) -> dict[str, Any]:
        """The outputs by name. If the intermediate values are `exposed`, those are among them."""
        require_room_for_values(self._graph, feeds, exposed)
        if self._first != CPU and not self.placement:
            self._find_placement(feeds, level, timeout)
        if (level, exposed) not in self._sessions:
            self._sessions[level, exposed] = self._start(level, exposed, timeout)
        session = self._sessions[level, exposed]
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, self._run(session, feeds, timeout), strict=True))

    def _start(self, level: str, exposed: bool, timeout: float, profile: Path | None = None) -> Any:
        graph, options = self._graph, onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, _LEVELS[level])
        options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, torch.get_num_threads()
        options.enable_profiling, options.profile_file_prefix = profile is not None, str(profile)
        # Threads that spin while they wait would take the cores that the reference needs.
        config = {"session.intra_op.allow_spinning": "0", **self._config}
        if graph.folder is not None:
            config["session.model_external_initializers_file_folder_path"] = str(graph.folder.absolute())
        for key, value in config.items():
            options.add_session_config_entry(key, value)
        model = graph.with_every_value_as_output() if exposed else graph.model

        def start() -> Any:
            try:
                return onnxruntime.InferenceSession(
                    model.SerializeToString(), options, self._providers, enable_fallback=0
                )
            except Exception as error:
                raise RunError(f"onnxruntime cannot load {graph.name}: {error}", shrinkable=exposed) from None

        return supervised(start, lambda: options.set_load_cancellation_flag(True), timeout, f"Loading {graph.name}")

    def _run(self, session: Any, feeds: Mapping[str, Any], timeout: float) -> list[Any]:
        options, name = onnxruntime.RunOptions(), self._graph.name

        def run() -> list[Any]:
            try:
                return list(session.run(None, dict(feeds), options))
            except Exception as error:
                text = " ".join(str(error).split())
                if any(word in text.lower() for word in ("shape", "broadcast", "dimension")):
                    text += (
                        " If it runs on inputs of other sizes, a size was baked into the graph when it was exported."
                    )
                raise RunError(f"onnxruntime cannot run {name}: {text}", shrinkable=True) from None

        return supervised(run, lambda: setattr(options, "terminate", True), timeout, f"Running {name}")

    def _find_placement(self, feeds: Mapping[str, Any], level: str, timeout: float) -> None:
        """onnxruntime gives the CPU whatever a provider cannot take, and tells of that only in its profile."""
        with tempfile.TemporaryDirectory() as folder:
            session = self._start(level, False, timeout, Path(folder, "profile"))
            self._run(session, feeds, timeout)
            events = json.loads(Path(session.end_profiling()).read_text())
        placement = Counter(event["args"]["provider"] for event in events if "provider" in event.get("args", {}))
        if not placement[self._first]:
            raise RunError(
                f"{self._first} was asked for, but onnxruntime fell back to {' and '.join(placement) or CPU} for every "
                "node, so nothing would be shown of it. See that its libraries load and that it has these ops."
            )
        self.placement = placement
