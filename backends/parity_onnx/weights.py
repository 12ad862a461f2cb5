"""Finds the quantized weights of a graph, and computes the values that they stand for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch

from parity.adapter import CODEBOOKS
from parity_onnx.graph import Graph, attribute, inputs_of, scopes_of

# For each op that takes a quantized weight: the positions of the weight, its scale and its zero point.
_WEIGHTED = {
    "DequantizeLinear": (0, 1, 2),
    "QLinearMatMul": (3, 4, 5),
    "QLinearConv": (3, 4, 5),
    "QGemm": (3, 4, 5),
    "DynamicQuantizeMatMul": (1, 2, 3),
    "MatMulIntegerToFloat": (1, 3, 5),
}
# These fuse several matrices or reorder their rows, so that the rounding of their weights has to be simulated.
_FUSED = ("DynamicQuantizeLSTM", "QAttention", "QEmbedLayerNormalization")
_SUFFIXES = ("_quantized", "_Q2", "_Q4", "_Q8", "_DQ", "_Bnb4")


@dataclass
class Stored:
    """A quantized weight, which is the graph's tensor `source`. `names` are those that it may have in the reference."""

    source: str
    values: torch.Tensor
    names: list[str]
    format: str
    group_size: int | None = None
    is_signed: bool = False
    is_table: bool = False
    """Its rows are looked up, as those of an embedding are."""
    is_readable: bool = True
    """Otherwise `values` holds the codes."""


def quantized_weights(graph: Graph) -> list[Stored]:
    """A tensor that several nodes read in the same way comes only once."""
    found: dict[tuple[str, bool], list[Stored]] = {}
    for part in graph.with_bodies():
        for stored in [stored for node in part.nodes for stored in _weights_of(part, node)]:
            others = found.setdefault((stored.source, stored.is_table), [])
            if same := next((other for other in others if torch.equal(other.values, stored.values)), None):
                same.names += stored.names
            else:
                others.append(stored)
    return [stored for group in found.values() for stored in group]


def _weights_of(graph: Graph, node: onnx.NodeProto) -> Iterator[Stored]:
    given = inputs_of(node)
    if node.op_type in _PACKED:
        position, read = _PACKED[node.op_type]
        if given[position] in graph.stored and given[2] in graph.stored:
            values, kind = read(graph, node)
            size = attribute(node, "block_size", 128) if "float" not in kind else 0
            names, is_table = _names(given[position], [node]), node.op_type.startswith("Gather")
            yield Stored(given[position], _tensor(values), names, kind, size or None, is_table=is_table)
    elif node.op_type in _FUSED:
        for name in [name for name in node.input if _is_matrix_of_codes(graph, name)]:
            if len(graph.stored[name].dims) > 2 or "LSTM" not in node.op_type:
                codes = graph.array(name)
                yield Stored(name, _tensor(codes), [], _format(codes), None, codes.dtype == np.int8, is_readable=False)
    elif node.op_type in ("MatMulInteger", "ConvInteger"):
        yield from _linear(graph, node, given[1], _scale_after(graph, node), given[3])
    elif node.op_type in _WEIGHTED:
        yield from _linear(graph, node, *(given[position] for position in _WEIGHTED[node.op_type]))


def _is_matrix_of_codes(graph: Graph, name: str) -> bool:
    wide = onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
    return name in graph.stored and len(graph.stored[name].dims) > 1 and graph.stored[name].data_type not in wide


def _scale_after(graph: Graph, node: onnx.NodeProto) -> str:
    """The integer product is cast, and multiplied by the product of the two operands' scales."""
    value = node.output[0]
    for _ in range(3):
        for user in graph.consumers[value][:1]:
            factors = [graph.producers.get(name) for name in user.input if name != value]
            if user.op_type == "Mul" and factors and factors[0] is not None:
                return next((name for name in factors[0].input if name in graph.stored), "")
            value = user.output[0]
    return ""


def _linear(graph: Graph, node: onnx.NodeProto, weight: str, scale: str, zero: str) -> Iterator[Stored]:
    """A weight that is its codes less a zero point, times a scale."""
    is_alone = node.op_type == "DequantizeLinear"
    users, before = graph.consumers[node.output[0]] if is_alone else [node], graph.producers.get(weight)
    if before is not None and before.op_type == "Gather":
        weight, users = before.input[0], [before]
    if scale not in graph.stored:
        return
    if _is_matrix_of_codes(graph, weight):
        codes = graph.array(weight)
    elif before is not None and (codes := _codes_made_by(graph, before)) is not None:
        weight = before.input[0]
    else:
        return
    by_rows = "Conv" in node.op_type or attribute(node, "transB")
    axis, block = attribute(node, "axis", 1) if is_alone else 0 if by_rows else -1, attribute(node, "block_size")
    values = _scaled(codes, graph.array(scale), graph.array(zero) if zero in graph.stored else 0, axis, block)
    kind = _format(codes)
    size = block if block > 1 and "float" not in kind else None
    # A tied matrix is both looked up and multiplied by.
    for is_table in sorted({user.op_type == "Gather" for user in users}):
        names = _names(weight, [user for user in users if (user.op_type == "Gather") == is_table])
        yield Stored(weight, _tensor(values), names, kind, size, codes.dtype == np.int8, is_table)


def _codes_made_by(graph: Graph, node: onnx.NodeProto) -> Any:
    """Quantization-aware training leaves a matrix as floats, with a node that quantizes it."""
    if node.op_type != "QuantizeLinear" or len(node.input) < 3 or not all(name in graph.stored for name in node.input):
        return None
    weight, scale, zero = map(graph.array, node.input)
    if weight.ndim < 2 or zero.dtype.kind not in "iu":
        return None
    axis, block, limits = attribute(node, "axis", 1), attribute(node, "block_size"), np.iinfo(zero.dtype)
    steps = np.rint(weight.astype(np.float32) / _spread(scale, weight.shape, axis, block))
    return (steps + _spread(zero, weight.shape, axis, block)).clip(limits.min, limits.max).astype(zero.dtype)


def _spread(factors: Any, shape: tuple[int, ...], axis: int, block: int) -> Any:
    """The scale or the zero point of each element."""
    factors = np.asarray(factors).astype(np.float32)
    if factors.size == 1:
        return factors.reshape(())
    if block:
        return factors.repeat(block, axis).take(range(shape[axis]), axis)
    return factors.reshape([-1 if number == axis % len(shape) else 1 for number in range(len(shape))])


def _scaled(codes: Any, scale: Any, zero: Any, axis: int, block: int) -> Any:
    zeros, scales = (_spread(factors, codes.shape, axis, block) for factors in (zero, scale))
    return (codes.astype(np.float32) - zeros) * scales


def _format(codes: Any) -> str:
    name = str(codes.dtype.name)
    if name.startswith("float"):
        return "fp4" if name.startswith("float4") else name
    bits = int(name.removeprefix("u").removeprefix("int"))
    if bits < 8:
        return f"int{bits}"
    # A quantizer's reduce_range leaves one bit unused, which keeps some CPUs from overflowing.
    quarter, peak = 2 ** (bits - 2), max(int(codes.max()), -int(codes.min()))
    is_reduced = quarter * 15 // 16 <= peak <= (2 * quarter - 1 if name.startswith("u") else quarter)
    return f"int{bits - is_reduced}"


def _unpacked(packed: Any, bits: int) -> Any:
    """Each byte along the last axis holds several codes, the first in its lowest bits."""
    codes = np.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1)
    return codes.reshape(*packed.shape[:-1], -1)


def _in_n_bits(graph: Graph, node: onnx.NodeProto) -> tuple[Any, str]:
    rows, columns, block = (attribute(node, name) for name in ("N", "K", "block_size"))
    given, bits = inputs_of(node), attribute(node, "bits", 4)
    codes = _unpacked(graph.array(given[1]).reshape(rows, -1), bits)[:, :columns]
    scales = graph.array(given[2]).astype(np.float32).reshape(rows, -1)
    zeros = graph.array(given[3]).reshape(rows, -1) if given[3] else np.full(scales.shape, 2.0 ** (bits - 1))
    zeros = _unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros
    # GPTQ may take the columns in another order, and then says which group each belongs to.
    groups = graph.array(given[4])[:columns] if given[4] else np.arange(columns) // block
    return (codes - zeros.astype(np.float32)[:, groups]) * scales[:, groups], f"int{bits}"


def _in_bnb4(graph: Graph, node: onnx.NodeProto) -> tuple[Any, str]:
    """Its blocks run on from one row into the next, and the first code of a byte is in the highest bits."""
    rows, columns, block = (attribute(node, name) for name in ("N", "K", "block_size"))
    packed, peaks = (graph.array(name).reshape(-1) for name in node.input[1:3])
    codes = np.stack([packed >> 4, packed & 15], -1).reshape(-1)[: rows * columns]
    kind = "nf4" if attribute(node, "quant_type") else "fp4"
    return _scaled(np.array(CODEBOOKS[kind], np.float32)[codes], peaks, 0, 0, block).reshape(rows, columns), kind


def _in_blocks(graph: Graph, node: onnx.NodeProto) -> tuple[Any, str]:
    given, axis, bits = inputs_of(node), attribute(node, "quantize_axis", 1), attribute(node, "bits", 4)
    codes, scales, zeros = graph.array(given[0]), graph.array(given[2]), graph.array(given[3]) if given[3] else None
    kind = _format(codes)
    if codes.dtype == np.uint8:
        codes, kind = _unpacked(codes, bits), f"int{bits}"
        zeros = 2 ** (bits - 1) if zeros is None else _unpacked(zeros, bits)[..., : scales.shape[-1]]
    block = attribute(node, "block_size", 128) or codes.shape[axis]
    return _scaled(codes, scales, 0 if zeros is None else zeros, axis, block), kind


# For each op that packs its weight in a way of its own: the position of the weight, and how to read it.
_PACKED = {"MatMulNBits": (1, _in_n_bits), "MatMulBnb4": (1, _in_bnb4), "GatherBlockQuantized": (0, _in_blocks)}


def _tensor(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))


def _names(weight: str, users: list[onnx.NodeProto]) -> list[str]:
    for suffix in _SUFFIXES:
        weight = weight.removesuffix(suffix)
    return [weight, *(f"{scope}.weight" for user in users for scope in list(scopes_of(user))[-1:])]
