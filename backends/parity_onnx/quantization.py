"""Reads from a graph how it rounds: its quantized weights and activations, and its use of half precision."""

import onnx
import torch

import parity
from parity_onnx.activations import constant_losses, sites_of
from parity_onnx.graph import Graph, attribute
from parity_onnx.weights import quantized_weights

_COARSEST_FIRST = (
    *("int2", "fp4", "int4", "nf4", "float8_e5m2", "float8_e5m2fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("int7", "int8", "int15", "int16"),
)
_HALVES = {onnx.TensorProto.BFLOAT16: torch.bfloat16, onnx.TensorProto.FLOAT16: torch.float16}
_WORDS = {"int7": "int8 (reduced to 7 bits)", "int15": "int16 (reduced to 15 bits)"}


def rounds_blocks(graph: Graph) -> bool:
    """Whether a kernel for packed weights quantizes its input too, with a scale for each block of each row."""
    nodes = [node for part in graph.with_bodies() for node in part.nodes]
    return any(node.op_type.startswith("MatMulNBits") and attribute(node, "accuracy_level") == 4 for node in nodes)


class Quantization:
    def __init__(self, graph: Graph) -> None:
        parts = list(graph.with_bodies())
        nodes = [node for part in parts for node in part.nodes]
        self.weights, self.sites = quantized_weights(graph), list(sites_of(graph))
        self.constants = list(constant_losses(graph))
        self.is_static = any(site.grid for site in self.sites)
        self.is_dynamic = any(node.op_type.startswith("DynamicQuantize") for node in nodes)
        self.rounds_blocks = rounds_blocks(graph)
        types = {tensor.data_type for part in parts for tensor in part.stored.values()}
        types |= {value.type.tensor_type.elem_type for value in graph.inputs.values()}
        # A cast that nothing computes with only narrows an output, which is for the verdict to judge.
        read = {name for node in nodes for name in node.input} | {name for part in parts[1:] for name in part.outputs}
        types |= {attribute(node, "to") for node in nodes if node.op_type == "Cast" and node.output[0] in read}
        self.half = next((dtype for kind, dtype in _HALVES.items() if kind in types), None)

    @property
    def can_saturate(self) -> bool:
        """Whether it multiplies integer activations by signed weights that use all eight bits."""
        full = any(weight.format == "int8" and weight.is_signed for weight in self.weights)
        return full and (self.is_dynamic or any(site.bits <= 8 for site in self.sites))

    def noise(self, by_optimizing: bool) -> parity.Noise:
        """All but the noise that depends on the example. Inputs may also come to be quantized `by_optimizing`."""
        by_blocks = self.rounds_blocks or by_optimizing
        coarsest = min((weight.format for weight in self.weights), key=_COARSEST_FIRST.index, default=None)
        sizes = [weight.group_size for weight in self.weights if weight.format == coarsest]
        return parity.Noise(
            weights=coarsest,
            group_size=max(filter(None, sizes)) if sizes and all(sizes) else None,
            activations="int8" if self.is_dynamic or by_blocks else None,
            per_token=by_blocks and not self.is_dynamic,
            arithmetic=self.half,
        )

    def __str__(self) -> str:
        counts = {name: sum(weight.format == name for weight in self.weights) for name in _COARSEST_FIRST}
        parts = [f"{n} weight{'s' if n > 1 else ''} in {_WORDS.get(name, name)}" for name, n in counts.items() if n]
        static = {f"{'float' if s.grid.relative else 'int'}{s.bits}" for s in self.sites if s.grid}
        if static:
            parts.append(f"static {' and '.join(sorted(static))} activations")
        if self.is_dynamic or self.rounds_blocks:
            parts.append("dynamic int8 activations")
        if self.half:
            parts.append(f"{str(self.half).removeprefix('torch.')} arithmetic")
        return ", ".join(parts)
