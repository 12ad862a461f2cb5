"""The inputs of the reference's modules before and after dynamic quantization, for the reference to go on from."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
import torch

from parity.adapter import margins
from parity_onnx.graph import Graph, inputs_of
from parity_onnx.weights import Stored

_PRODUCTS = ("MatMulInteger", "ConvInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul")
Rounding = tuple[torch.Tensor, torch.Tensor]


def simple_modules(paired: Mapping[str, Stored], modules: Mapping[str, torch.nn.Module]) -> dict[str, list[str]]:
    """For each tensor of the graph, the modules that do nothing but multiply their input by it."""
    found: dict[str, list[str]] = {}
    for name, stored in paired.items():
        module = modules[owner := name.rpartition(".")[0]]
        matrices = [weight for weight in module.parameters() if weight.ndim > 1]
        if len(matrices) == 1 and not any(module.children()) and not isinstance(module, torch.nn.Embedding):
            found.setdefault(stored.source, []).append(owner)
    return found


def feeds_only(graph: Graph, quantizer: onnx.NodeProto, weights: Collection[str]) -> bool:
    """Whether all that this dynamic `quantizer` gives is multiplied by one of these `weights`."""
    is_fused = quantizer.op_type in _PRODUCTS
    users = [quantizer] if is_fused else graph.consumers[quantizer.output[0]]
    return all(user.op_type in _PRODUCTS and user.input[1] in weights for user in users)


def roundings_in(
    graph: Graph, values: Mapping[str, Any], owners: Mapping[str, list[str]], weights: Mapping[str, Stored]
) -> dict[str, list[Rounding]]:
    """`values` are those of one run, and `owners` and `weights` go by the names of the graph's tensors."""
    found: dict[str, list[Rounding]] = {}
    for node in graph.nodes:
        if node.op_type not in _PRODUCTS or node.input[1] not in owners:
            continue
        quantizer = node if node.op_type == "DynamicQuantizeMatMul" else graph.producers.get(node.input[0])
        if quantizer is None or not quantizer.op_type.startswith("DynamicQuantize") or quantizer.input[0] not in values:
            continue
        before = np.array(values[quantizer.input[0]], np.float32)
        after = _quantized(before)
        if quantizer is not node or _gave_product_of(after, weights[node.input[1]], graph, node, values):
            for owner in owners[node.input[1]]:
                found.setdefault(owner, []).append((torch.from_numpy(before), torch.from_numpy(after)))
    return found


def _quantized(values: Any) -> Any:
    """What DynamicQuantizeLinear's codes stand for, by ONNX's definition of it."""
    low, high = values.min(initial=0), values.max(initial=0)
    scale = (high - low) / np.float32(255) or np.float32(1)
    zero = np.rint(np.clip(-low / scale, 0, 255))
    return ((np.rint(values / scale) + zero).clip(0, 255) - zero) * scale


def _gave_product_of(after: Any, weight: Stored, graph: Graph, node: onnx.NodeProto, values: Mapping[str, Any]) -> bool:
    """A fused kernel is free to quantize in another way, as those for some ARM CPUs do with a scale for each row."""
    bias, result = inputs_of(node)[4], values.get(node.output[0])
    if result is None or (bias and bias not in graph.stored):
        return False
    product = (torch.from_numpy(after) @ weight.values).numpy() + (graph.array(bias) if bias else 0)
    return bool(np.linalg.norm(product - result) <= margins.SAME_PRODUCT * np.linalg.norm(result))
