"""Keeps onnxruntime within the limits on time and memory. Its calls are native code, which no signal interrupts."""

import contextlib
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import onnx
import psutil

from parity.adapter import deadline, require_memory
from parity_onnx.graph import Graph

T = TypeVar("T")
# Larger tensors are weights, whose values decide no shape.
_MOST_SHAPE_BYTES = 1024
_POLL_SECONDS, _SECONDS_TO_STOP = 0.05, 2.0
_SMALLER = "Give it smaller inputs"


def supervised(work: Callable[[], T], stop: Callable[[], object], seconds: float, what: str) -> T:
    """Do the `work` in a thread, and `stop` it on a time-out, on Ctrl-C, or once it has taken too much memory."""
    outcome, process = Future[T](), psutil.Process()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    # One node that never ends cannot be stopped, and must not keep Python from exiting.
    thread, before = threading.Thread(target=run, daemon=True), process.memory_info().rss
    thread.start()
    try:
        with deadline(seconds, what):
            while thread.is_alive():
                thread.join(_POLL_SECONDS)
                require_memory(process.memory_info().rss - before, f"{what} keeps taking memory", fix=_SMALLER)
    finally:
        if not outcome.done():
            stop()
            thread.join(_SECONDS_TO_STOP)
    return outcome.result()


def require_room_for_values(graph: Graph, feeds: Mapping[str, Any], exposed: bool) -> None:
    """Refuse a run by the shapes that ONNX can infer. Only `exposed` values are all held at once."""
    model, whole = onnx.ModelProto(ir_version=graph.model.ir_version), graph.model.graph
    model.opset_import.extend(graph.model.opset_import)
    weights = {name: t for name, t in graph.stored.items() if _bytes(t.data_type, t.dims) > _MOST_SHAPE_BYTES}
    model.graph.node.extend(node for node in graph.nodes if weights.keys().isdisjoint(node.output))
    model.graph.initializer.extend(tensor for tensor in whole.initializer if tensor.name not in weights)
    known = {name: (tensor.data_type, list(tensor.dims)) for name, tensor in weights.items()}
    types = {name: value.type.tensor_type.elem_type for name, value in graph.inputs.items()}
    known |= {name: (kind, feeds[name].shape) for name, kind in types.items() if kind}
    model.graph.input.extend(value for name, value in graph.inputs.items() if name not in known)
    model.graph.input.extend(onnx.helper.make_tensor_value_info(name, *kind) for name, kind in known.items())
    sizes = {}
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        for value in onnx.shape_inference.infer_shapes(model).graph.value_info:
            kind = value.type.tensor_type
            sizes[value.name] = _bytes(kind.elem_type, [dim.dim_value for dim in kind.shape.dim])
    if sizes:
        largest = max(sizes, key=sizes.__getitem__)
        needed = sum(sizes.get(name, 0) for name in graph.computed) if exposed else sizes[largest]
        require_memory(needed, f"In {graph.name}, {largest} takes {sizes[largest] / 2**30:,.1f} GiB", fix=_SMALLER)


def _bytes(kind: int, shape: Any) -> int:
    return int(math.prod(shape) * onnx.helper.tensor_dtype_to_np_dtype(kind).itemsize) if kind else 0
