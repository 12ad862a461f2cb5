"""Replaces each `If` that an input decides by the branch that is taken, whose values can then be looked at."""

from collections.abc import Mapping
from typing import Any

import onnx

from parity_onnx.graph import Graph


def conditions(graph: Graph, feeds: Mapping[str, Any]) -> tuple[tuple[str, bool], ...]:
    """The inputs that choose a branch, as `use_cache_branch` does in Optimum's merged decoders, with their values."""
    names = dict.fromkeys(node.input[0] for node in graph.nodes if node.op_type == "If")
    return tuple((name, bool(feeds[name].all())) for name in names if name in feeds)


def along(graph: Graph, chosen: Mapping[str, bool]) -> Graph:
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    del model.graph.node[:]
    names = {*graph.producers, *graph.stored, *graph.inputs}
    for node in graph.nodes:
        if node.op_type != "If" or node.input[0] not in chosen:
            model.graph.node.append(node)
            continue
        wanted = "then_branch" if chosen[node.input[0]] else "else_branch"
        body = next(found.g for found in node.attribute if found.name == wanted)
        nodes, weights = _inlined(body, node, names)
        model.graph.node.extend(nodes)
        model.graph.initializer.extend(weights)
        names |= {name for inner in nodes for name in inner.output} | {weight.name for weight in weights}
    return Graph(model, graph.name, graph.folder)


def _inlined(
    body: onnx.GraphProto, node: onnx.NodeProto, taken: set[str]
) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """A branch has names of its own, which may occur outside it too. Then the `node` is left as it is."""
    results = [(inner.name, outer) for inner, outer in zip(body.output, node.output, strict=True)]
    own = {name for inner in body.node for name in inner.output if name} | {t.name for t in body.initializer}
    if (own & taken) - {inner for inner, outer in results if inner == outer}:
        return [node], []
    copies = [onnx.helper.make_node("Identity", [inner], [outer]) for inner, outer in results if inner != outer]
    return [*body.node, *copies], list(body.initializer)
