"""Reads from a graph how it rounds: its quantized weights and activations, and whether it computes in float16."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx.helper import get_attribute_value

import parity
from parity_onnx.graph import Graph, scopes_of

# For each op that takes a quantized weight: the positions of the weight, its scale and its zero point.
_WEIGHTED = {
    "DequantizeLinear": (0, 1, 2),
    "QLinearMatMul": (3, 4, 5),
    "QLinearConv": (3, 4, 5),
    "QGemm": (3, 4, 5),
    "DynamicQuantizeMatMul": (1, 2, 3),
    "MatMulIntegerToFloat": (1, 3, 5),
}
_FOUR_BITS = (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
# The relative error of 8 bits over a range that was calibrated to hold all of a few batches, with room to spare.
_STATIC_ERROR = 0.02


@dataclass
class Stored:
    """A quantized weight. `names` are those that it may have in the reference."""

    values: torch.Tensor
    names: list[str]
    format: str
    group_size: int | None = None
    is_signed: bool = False


class Quantization:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        ops = {node.op_type for node in graph.nodes}
        self.weights = [found for node in graph.nodes for found in self._weights_of(node) if found.values.ndim > 1]
        rounds_inputs = any(
            node.op_type == "MatMulNBits" and _attribute(node, "accuracy_level") == 4 for node in graph.nodes
        )
        self.is_static = any(
            node.op_type == "QuantizeLinear" and node.input[0] in graph.computed for node in graph.nodes
        )
        self.is_static |= any(
            node.op_type == "QuantizeLinear" and node.input[0] in graph.inputs for node in graph.nodes
        )
        self.is_dynamic = rounds_inputs or any(op.startswith("DynamicQuantize") for op in ops)
        types = {tensor.data_type for tensor in graph.stored.values()}
        types |= {value.type.tensor_type.elem_type for value in graph.inputs.values()}
        # A cast that nothing computes with only narrows an output, which is for the verdict to judge.
        types |= {_attribute(n, "to") for n in graph.nodes if n.op_type == "Cast" and graph.consumers[n.output[0]]}
        self.is_half = onnx.TensorProto.FLOAT16 in types

    @property
    def format(self) -> str | None:
        """The coarsest format of any weight."""
        formats = {weight.format for weight in self.weights}
        return next(
            (name for name in ("int4", "float8_e5m2", "float8_e4m3fn", "int7", "int8") if name in formats), None
        )

    @property
    def can_saturate(self) -> bool:
        """Whether it multiplies integer activations by signed weights that use all eight bits."""
        full = any(weight.format == "int8" and weight.is_signed for weight in self.weights)
        return full and (self.is_static or self.is_dynamic)

    def noise(self, modules: Mapping[str, torch.nn.Module]) -> parity.Noise:
        sizes = [weight.group_size for weight in self.weights if weight.format == self.format]
        # A statically quantized graph rounds the result of nearly every op, and not just the inputs of its products.
        leaves = [name for name, module in modules.items() if name and not any(module.children())]
        return parity.Noise(
            weights=self.format,
            group_size=max(filter(None, sizes)) if sizes and all(sizes) else None,
            activations="int8" if self.is_static or self.is_dynamic else None,
            arithmetic=torch.float16 if self.is_half else None,
            wire=_STATIC_ERROR * self.is_static,
            wire_after=tuple(leaves) * self.is_static,
        )

    def __str__(self) -> str:
        words = {"int7": "int8 (reduced to 7 bits)"}.get(self.format or "", self.format)
        parts = [f"{len(self.weights)} weights in {words}"] if self.weights else []
        parts += (
            [f"{'static' if self.is_static else 'dynamic'} int8 activations"]
            if self.is_static or self.is_dynamic
            else []
        )
        return ", ".join(parts + ["float16 arithmetic"] * self.is_half)

    def dequantized(self, modules: Mapping[str, torch.nn.Module]) -> dict[str, torch.Tensor]:
        """The graph's weight matrices by the reference's names: paired by name, and then by value."""
        ours = {
            f"{prefix}.{name}".lstrip("."): weight.detach().cpu().float()
            for prefix, module in modules.items()
            for name, weight in module.named_parameters(recurse=False)
            if weight.ndim > 1
        }
        # An exporter folds a batch norm into the convolution before it, whose weight is then another one.
        folds = any(hasattr(module, "running_var") for module in modules.values())
        found: dict[str, torch.Tensor] = {}
        unpaired = []
        for stored in self.weights:
            options = {name: weight for name, weight in ours.items() if name not in found and _layouts(stored, weight)}
            named = [name for name in options if any(f".{name}".endswith(f".{own}") for own in stored.names)]
            scores = {
                (name, index): _likeness(layout, options[name])
                for name in named or options
                for index, layout in enumerate(_layouts(stored, options[name]))
            }
            name, index = max(scores, key=scores.__getitem__, default=("", 0))
            is_folded = folds and name and _likeness(_layouts(stored, ours[name])[index], ours[name]) < 0.999
            if (
                name
                and (len(named) == 1 or scores[name, index] > 0.5)
                and not (is_folded or (folds and stored.values.ndim > 2))
            ):
                found[name] = _layouts(stored, ours[name])[index]
            else:
                unpaired.append(stored)
        # What no quantized weight stands for is stored as it was.
        sizes = [stored.values.numel() for stored in unpaired]
        plain = {name: weight for name, weight in ours.items() if not any(size % weight.numel() == 0 for size in sizes)}
        return plain | found

    def _weights_of(self, node: onnx.NodeProto) -> Iterator[Stored]:
        graph, given = self._graph, [*node.input, *[""] * 6]
        if node.op_type == "MatMulNBits" and _attribute(node, "bits", 4) == 4:
            yield self._unpacked(node)
            return
        if node.op_type in ("MatMulInteger", "ConvInteger"):
            weight, scale, zero = given[1], self._scale_after(node), given[3]
        elif node.op_type in _WEIGHTED:
            weight, scale, zero = (given[position] for position in _WEIGHTED[node.op_type])
        else:
            return
        users = [node] if node.op_type != "DequantizeLinear" else graph.consumers[node.output[0]]
        if (before := graph.producers.get(weight)) is not None and before.op_type == "Gather":
            weight, users = before.input[0], [before]
        if (
            weight in graph.stored
            and scale in graph.stored
            and graph.stored[weight].data_type != onnx.TensorProto.INT32
        ):
            by_rows = "Conv" in node.op_type or _attribute(node, "transB")
            axis = _attribute(node, "axis", 1) if node.op_type == "DequantizeLinear" else 0 if by_rows else -1
            yield self._stored(weight, scale, zero, axis, _attribute(node, "block_size"), users)

    def _scale_after(self, node: onnx.NodeProto) -> str:
        """The integer product is cast, and multiplied by the product of the two operands' scales."""
        graph, value = self._graph, node.output[0]
        for _ in range(3):
            for user in graph.consumers[value][:1]:
                factors = [graph.producers.get(name) for name in user.input if name != value]
                if user.op_type == "Mul" and factors and factors[0] is not None:
                    return next((name for name in factors[0].input if name in graph.stored), "")
                value = user.output[0]
        return ""

    def _stored(self, weight: str, scale: str, zero: str, axis: int, block: int, users: list[onnx.NodeProto]) -> Stored:
        graph = self._graph
        raw = graph.array(weight)

        def spread(factors: Any) -> Any:
            factors = factors.astype(np.float32)
            if block:
                return factors.repeat(block, axis).take(range(raw.shape[axis]), axis)
            return (
                factors.reshape([-1 if n == axis % raw.ndim else 1 for n in range(raw.ndim)])
                if factors.size > 1
                else factors
            )

        codes = raw.astype(np.float32)
        values = (codes - (spread(graph.array(zero)) if zero in graph.stored else 0)) * spread(graph.array(scale))
        if graph.stored[weight].data_type in _FOUR_BITS:
            kind = "int4"
        elif raw.dtype.name.startswith("float8"):
            kind = "float8_e5m2" if "e5m2" in raw.dtype.name else "float8_e4m3fn"
        else:  # A quantizer's reduce_range leaves one bit unused, which keeps some CPUs from overflowing.
            kind = "int7" if 60 <= np.abs(codes).max() <= (127 if raw.dtype == np.uint8 else 64) else "int8"
        return Stored(torch.from_numpy(values), _names(weight, users), kind, block or None, raw.dtype == np.int8)

    def _unpacked(self, node: onnx.NodeProto) -> Stored:
        graph = self._graph
        rows, columns, block = (_attribute(node, name) for name in ("N", "K", "block_size"))

        def nibbles(packed: Any) -> Any:
            return np.stack([packed & 15, packed >> 4], -1).reshape(rows, -1).astype(np.float32)

        scales = graph.array(node.input[2]).astype(np.float32).reshape(rows, -1)
        zeros = graph.array(node.input[3]) if len(node.input) > 3 and node.input[3] else np.full(scales.shape, 8.0)
        zeros = nibbles(zeros)[:, : scales.shape[1]] if zeros.dtype == np.uint8 else zeros.reshape(scales.shape)
        values = (nibbles(graph.array(node.input[1])) - zeros.repeat(block, 1)) * scales.repeat(block, 1)
        return Stored(torch.from_numpy(values[:, :columns]).float(), _names(node.input[1], [node]), "int4", block)


def _attribute(node: onnx.NodeProto, name: str, default: int = 0) -> int:
    return next((int(get_attribute_value(found)) for found in node.attribute if found.name == name), default)


def _names(weight: str, users: list[onnx.NodeProto]) -> list[str]:
    owners = [f"{scope}.weight" for user in users for scope in list(scopes_of(user))[-1:]]
    return [weight.removesuffix("_quantized").removesuffix("_Q4"), *owners]


def _layouts(stored: Stored, weight: torch.Tensor) -> list[torch.Tensor]:
    """A product's weight may be stored either way round."""
    both = [stored.values, stored.values.T] if stored.values.ndim == 2 else [stored.values]
    return [values for values in both if values.shape == weight.shape]


def _likeness(one: torch.Tensor, other: torch.Tensor) -> float:
    return float(torch.cosine_similarity(one[:64].flatten(), other[:64].flatten(), dim=0))
