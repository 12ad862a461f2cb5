"""Copies of a statically quantized graph that show what its quantizers do."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array

from parity_onnx.activations import WIDER, Site
from parity_onnx.graph import Graph, inputs_of


def _copy(graph: Graph) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    return model


def with_values_before_rounding(graph: Graph, sites: Sequence[Site]) -> onnx.ModelProto:
    """The model with an output for each site outside its subgraphs, which is named by the site's `probe`."""
    model = _copy(graph)
    for site in [site for site in sites if site.is_outermost]:
        value, probe = site.value, site.probe
        if site.computes_on_codes:
            wider, given, scale = onnx.NodeProto(), inputs_of(site.node), f"{probe} scale"
            wider.CopyFrom(site.node)
            wider.name, wider.input[site.scale_at], wider.output[0] = "", scale, f"{probe} codes"
            model.graph.initializer.append(from_array(graph.array(given[site.scale_at]) * WIDER, scale))
            back = [wider.output[0], scale, given[site.scale_at + 1]]
            model.graph.node.extend([wider, make_node("DequantizeLinear", back, [value := f"{probe} values"])])
        model.graph.node.append(make_node("Cast", [value], [probe], to=onnx.TensorProto.FLOAT))
        model.graph.output.append(onnx.ValueInfoProto(name=probe))
    return model


def with_codes_as_values(graph: Graph, sites: Sequence[Site]) -> Graph:
    """An op on codes gives codes, and only the values that those stand for can be paired with the reference's."""
    if not (on_codes := [site for site in sites if site.is_outermost and site.computes_on_codes]):
        return graph
    model = _copy(graph)
    for site in on_codes:
        operands = [site.value, *site.node.input[site.scale_at : site.scale_at + 2]]
        model.graph.node.append(make_node("DequantizeLinear", operands, [f"{site.value} dequantized"]))
    return Graph(model, graph.name, graph.folder)


def can_undo_clipping(graph: Graph, sites: Sequence[Site]) -> bool:
    """That takes a graph in which all codes are turned back into floats at once."""
    return all(
        site.node.op_type == "QuantizeLinear"
        and site.node.output[0] not in graph.outputs
        and all(user.op_type == "DequantizeLinear" for user in graph.consumers[site.node.output[0]])
        for site in sites
        if site.grid and site.is_outermost
    )


def without_clipping(graph: Graph, sites: Sequence[Site]) -> Graph:
    """The same graph, in which each dequantized value gets back what its range cut off."""
    model = _copy(graph)
    added: list[onnx.NodeProto] = []
    restored: dict[str, str] = {}
    for site in [site for site in sites if site.grid and site.is_outermost]:
        added += _excess(graph, site, excess := f"{site.node.output[0]} excess")
        restored |= {user.output[0]: excess for user in graph.consumers[site.node.output[0]]}
    for node in model.graph.node:
        if (name := node.output[0]) in restored:
            node.output[0] = f"{name} clipped"
            added.append(make_node("Add", [node.output[0], restored[name]], [name]))
    model.graph.node.extend(added)
    return Graph(model, graph.name, graph.folder)


def _excess(graph: Graph, site: Site, name: str) -> Iterator[onnx.NodeProto]:
    assert site.grid is not None
    dtype = graph.array(site.node.input[1]).dtype
    for role, number in zip(("low", "high", "zero", "infinity"), (*site.calibrated_bounds, 0, np.inf), strict=True):
        yield make_node("Constant", [], [f"{name} {role}"], value=from_array(np.array(number, dtype)))
    yield make_node("Max", [site.value, f"{name} low"], [f"{name} raised"])
    yield make_node("Min", [f"{name} raised", f"{name} high"], [f"{name} kept"])
    yield make_node("Sub", [site.value, f"{name} kept"], [f"{name} cut"])
    # An infinity is no outlier. If it is that of a mask and comes out too small, that is for the verdict to find.
    yield make_node("Abs", [site.value], [f"{name} size"])
    yield make_node("Less", [f"{name} size", f"{name} infinity"], [f"{name} finite"])
    yield make_node("Where", [f"{name} finite", f"{name} cut", f"{name} zero"], [name])
