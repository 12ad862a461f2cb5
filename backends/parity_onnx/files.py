"""Reads an ONNX file, and finds the files that hold its weights."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from parity.adapter import RunError, require_memory
from parity_onnx.graph import Graph, bodies_of


def read_graph(file: Path) -> Graph:
    try:
        _require_room(file, size := file.stat().st_size)
        _require_protobuf(file)
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except OSError as error:
        raise RunError(f"{file} cannot be read: {error.strerror}.") from None
    except DecodeError:
        raise RunError(f"{file} is cut short, or is no ONNX model. Export or download it again.") from None
    if not model.graph.output:
        raise RunError(f"{file} holds no graph with outputs. Export or download it again.")
    tensors = list(filter(uses_external_data, _tensors_in(model.graph)))
    places = [_data_file(file, tensor) for tensor in tensors]
    size += sum(ExternalDataInfo(t).length or data.stat().st_size for t, data in zip(tensors, places, strict=True))
    _require_room(file, size)
    # onnxruntime follows no link out of the folder that it is given, so it gets the places that the links lead to.
    folder = Path(os.path.commonpath([data.parent for data in places])) if places else file.parent
    for tensor, data in zip(tensors, places, strict=True):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = data.relative_to(folder).as_posix()
    return Graph(model, file.name, folder)


def _require_protobuf(file: Path) -> None:
    with file.open("rb") as stream:
        start = stream.read(32)
    if start[4:8] == b"ORTM":
        raise RunError(
            f"{file} is in onnxruntime's own .ort format, from which neither layers nor quantization can be read. "
            "Check the .onnx file that it was converted from."
        )
    if start.startswith(b"version https://git-lfs"):
        raise RunError(f"{file} is a Git LFS pointer, and not the model. Fetch the model with `git lfs pull`.")


def _tensors_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (tensor for attribute in node.attribute for tensor in (attribute.t, *attribute.tensors))
        for body in bodies_of(node):
            yield from _tensors_in(body)


def _data_file(file: Path, tensor: onnx.TensorProto) -> Path:
    """In the hub's cache, the model and its data are both links into one other folder. No other way out is followed."""
    info = ExternalDataInfo(tensor)
    data = file.parent / info.location
    if not any(data.resolve().is_relative_to(home) for home in (file.parent.resolve(), file.resolve().parent)):
        raise RunError(
            f"{file} keeps its weights in {data}, which leads out of the model's folder, and onnxruntime refuses that. "
            "Put a copy of that file beside the model."
        )
    if not data.is_file() or data.stat().st_size < (info.offset or 0) + (info.length or 0):
        raise RunError(
            f"{file} keeps its weights in {data}, which is {'cut short' if data.is_file() else 'missing'}. "
            "Copy that file along with the model."
        )
    return data.resolve()


def _require_room(file: Path, size: int) -> None:
    """The weights are held here, and again by onnxruntime."""
    require_memory(2 * size, f"{file} holds {size / 2**30:,.2f} GiB", fix="Check a part of the model")
