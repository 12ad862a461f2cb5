"""An ONNX model: what it takes and gives, and which of its values leave each of the exporter's modules."""

import ast
import graphlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from parity.adapter import Signature

_SHAPE_OPS = ("Shape", "Size")
_USUAL_NAMES = {
    **dict.fromkeys(("input_mask", "attention_masks"), "attention_mask"),
    **dict.fromkeys(("segment_ids", "input_type_ids"), "token_type_ids"),
}


class Graph:
    """Weights that are kept in files of their own stay there. Those are looked for in `folder`."""

    def __init__(
        self, model: onnx.ModelProto, name: str, folder: Path | None = None, body: onnx.GraphProto | None = None
    ) -> None:
        """With a `body`, it is that subgraph of the model."""
        self.model, self.name, self.folder = model, name, folder
        own = model.graph if body is None else body
        self.nodes = _in_order(list(own.node))
        self.stored = {tensor.name: tensor for tensor in own.initializer}
        self.stored |= {n.output[0]: n.attribute[0].t for n in self.nodes if _holds_a_tensor(n)}
        self.inputs = {value.name: value for value in own.input if value.name not in self.stored}
        # The earliest versions of the format list every weight as an input, and let none be fed.
        self.defaults = {v.name: v for v in own.input if v.name in self.stored and model.ir_version >= 4}
        """The inputs that have a stored value, which holds unless another is given."""
        self.outputs = {value.name: value for value in own.output}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.consumers[name].append(node)

    def with_bodies(self) -> Iterator["Graph"]:
        """The graph itself, and the subgraphs of its `If`, `Loop` and `Scan` nodes, which see its weights too."""
        yield self
        for body in [body for node in self.nodes for body in bodies_of(node)]:
            inner = Graph(self.model, self.name, self.folder, body)
            inner.stored = self.stored | inner.stored
            yield from inner.with_bodies()

    def signature(self) -> Signature:
        inputs = {usual_name(name): shape_of(value) for name, value in self.inputs.items()}
        return Signature(inputs, {name: shape_of(value) for name, value in self.outputs.items()})

    def array(self, name: str) -> Any:
        copy = onnx.TensorProto()
        copy.CopyFrom(self.stored[name])
        return np.asarray(numpy_helper.to_array(copy, str(self.folder or "")))

    @cached_property
    def computed(self) -> list[str]:
        """The values that depend on the values of the inputs, in the order of the nodes."""
        reached = set(self.inputs)
        for node in self.nodes:
            if node.op_type not in _SHAPE_OPS and (bodies_of(node) or not reached.isdisjoint(node.input)):
                reached.update(filter(None, node.output))
        return [name for name in self.producers if name in reached]

    def with_every_value_as_output(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.computed if name not in self.outputs)
        return model

    @cached_property
    def exits(self) -> dict[str, list[str]]:
        """For each module that the exporter noted, the values that it computes and that are used outside it."""
        scopes = {id(node): set(scopes_of(node)) for node in self.nodes}
        found = defaultdict(list)
        for name in self.computed:
            # A node that a quantizer or an optimizer added has no scope, and may stand inside the module.
            users = [scopes[id(user)] for user in self.consumers[name] if user.op_type not in _SHAPE_OPS]
            for scope in scopes[id(self.producers[name])]:
                if name in self.outputs or not all(scope in used for used in users):
                    found[scope].append(name)
        return dict(found)

    def nodes_before(self, values: Collection[str], known: Collection[str]) -> list[onnx.NodeProto]:
        """The nodes that compute these `values` from those that are `known`."""
        computed, seen, waiting = set(self.computed), set(), [name for name in values if name in self.producers]
        while waiting:
            node = self.producers[waiting.pop()]
            if id(node) not in seen:
                seen.add(id(node))
                waiting += [name for name in node.input if name in computed and name not in known]
        return [node for node in self.nodes if id(node) in seen]


def bodies_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [found.g for found in node.attribute if found.type == onnx.AttributeProto.GRAPH]


def attribute(node: onnx.NodeProto, name: str, default: int = 0) -> int:
    return next((found.i for found in node.attribute if found.name == name), default)


def inputs_of(node: onnx.NodeProto) -> dict[int, str]:
    """By position. An optional input that is left out has the empty name."""
    return defaultdict(str, enumerate(node.input))


def _in_order(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Each node after those that it reads. onnxruntime's own float16 converter leaves its casts at the end."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    sorter = graphlib.TopologicalSorter(
        {n: [makers[i] for i in node.input if i in makers] for n, node in enumerate(nodes)}
    )
    sorter.prepare()
    ordered, ready = [], list[int]()
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()])
        ordered.append(nodes[ready[0]])
        sorter.done(ready.pop(0))
    return ordered


def _holds_a_tensor(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and node.attribute[0].name == "value"


def usual_name(name: str) -> str:
    """What transformers calls an input that has its name from the original BERT."""
    return _USUAL_NAMES.get(name, name)


def shape_of(value: onnx.ValueInfoProto) -> tuple[int | None, ...]:
    return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor_type(value).shape.dim)


def tensor_type(value: onnx.ValueInfoProto) -> onnx.TypeProto.Tensor:
    """Of an optional value or a sequence, the type of the tensors in it."""
    kind = value.type
    while (wrapper := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
        kind = getattr(kind, wrapper).elem_type
    return kind.tensor_type


def scopes_of(node: onnx.NodeProto) -> Iterator[str]:
    """The modules that a node was exported from, the outermost first."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            # The last is the name of the op.
            yield from filter(None, ast.literal_eval(entry.value)[:-1])
            return
    # The TorchScript exporter writes names such as /encoder/layer.0/output/MatMul, and /net/net.0/Gemm in a Sequential.
    path = previous = ""
    for part in node.name.split("/")[1:-1] if node.name.startswith("/") else ():
        repeats = previous and re.fullmatch(rf"{re.escape(previous)}(\.\d+)+", part)
        path, previous = path + part.removeprefix(previous) if repeats else f"{path}.{part}".lstrip("."), part
        yield path
