"""Finds where a graph quantizes its activations, and measures on one example what each of those places loses."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from parity.adapter import margins
from parity_onnx.graph import Graph, attribute, inputs_of, scopes_of

DYNAMIC = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")
# Where an op on codes has the scale of its result. The zero point follows it, and most ops have the two last.
_RESULT_SCALES = {"QuantizeLinear": 1, "QLinearConv": 6, "QGemm": 7, "QLinearConcat": 0}
# The operands of an op on codes come in threes: the codes, their scale and their zero point.
_FIRST_OPERANDS = {"QLinearWhere": 1, "QLinearConcat": 2}
# An op on codes does not show its result before clipping, so a copy of it is run with so many times the range.
WIDER = 4
_CLAMPS = re.compile("clip|clamp|hardtanh|relu6", re.IGNORECASE)


@dataclass(frozen=True)
class Grid:
    """The values that some codes stand for: from `low` to `high`, a `step` apart."""

    step: float
    low: float
    high: float
    relative: float = 0.0
    """The error of a floating format, which has no even steps."""

    @classmethod
    def of(cls, scale: Any, zero: Any) -> "Grid":
        """With a scale for each channel, it has the coarsest step and the widest range."""
        name, scale = str(zero.dtype.name), np.abs(scale.astype(np.float64)).reshape(-1)
        if name.startswith("float"):
            mantissa, largest = (2, 57344) if "e5m2" in name else (3, 448) if "e4m3" in name else (1, 6)
            return cls(0.0, -largest * scale.max(), largest * scale.max(), 2.0**-mantissa / math.sqrt(12))
        bits, zero = int(name.removeprefix("u").removeprefix("int")), zero.astype(np.float64).reshape(-1)
        first = 0 if name.startswith("u") else -(2 ** (bits - 1))
        return cls(scale.max(), ((first - zero) * scale).min(), ((first + 2**bits - 1 - zero) * scale).max())


@dataclass(frozen=True)
class Site:
    """A node that rounds a `value`. Without a `grid`, it takes its range from each value anew."""

    node: onnx.NodeProto
    value: str
    scopes: list[str]
    """The modules that compute the value, the outermost first."""
    readers: list[list[str]]
    """The same for each node that reads it afterwards. An output of the graph is read by the top-level module."""
    grid: Grid | None
    is_outermost: bool = True
    """It is in no subgraph, so that its value can be seen."""
    bits: int = 8
    scale_at: int = 0
    """The position of the grid's scale among the node's inputs."""

    @property
    def probe(self) -> str:
        return f"{self.node.output[0]} before rounding"

    @property
    def computes_on_codes(self) -> bool:
        return self.grid is not None and self.node.op_type != "QuantizeLinear"

    @property
    def calibrated_bounds(self) -> tuple[float, float]:
        """A quantizer drops a ReLU or a clamp, and lets the range do its work. Such an end counts as infinite here."""
        if (grid := self.grid) is None or _is_round(grid.high - grid.low, 1e-6 * (grid.high - grid.low)):
            return -math.inf, math.inf
        low, high = (
            end if end and not (_CLAMPS.search(self.value) and _is_round(end, grid.step / 2)) else side * math.inf
            for end, side in ((grid.low, -1), (grid.high, 1))
        )
        return low, high


def _is_round(number: float, within: float) -> bool:
    """Whether a person may have written it. The extremes of a calibration hardly ever are."""
    return abs(number - round(2 * number) / 2) <= within


@dataclass(frozen=True)
class Loss:
    """What a site does to one example, as shares of its value's size."""

    site: Site
    rounding: float
    clipping: float = 0.0
    worst_clipping: float = 0.0
    """The most that is cut off one element."""
    is_often_clipped: bool = False
    reach: tuple[float, float] = (0.0, 0.0)
    """The lowest and the highest element."""

    @property
    def is_clipped(self) -> bool:
        """Whether the value lies outside its range. To lose a few outliers is part of any calibration."""
        return self.clipping > (margins.OFTEN_CLIPPED if self.is_often_clipped else margins.MOST_CLIPPED)

    @property
    def is_lost(self) -> bool:
        """Whether the value is too small for its range."""
        if (grid := self.site.grid) is None:
            return False
        used = (self.reach[1] - self.reach[0]) / (grid.high - grid.low)
        return 0 < used < margins.LEAST_RANGE_USED and self.rounding > margins.COARSE_STEP

    def __str__(self) -> str:
        assert self.site.grid is not None
        return (
            f"{self.site.value} lies between {self.reach[0]:.3g} and {self.reach[1]:.3g}, and was calibrated for "
            f"{self.site.grid.low:.3g} to {self.site.grid.high:.3g}"
        )


def sites_of(graph: Graph) -> Iterator[Site]:
    for part in graph.with_bodies():
        for node in part.nodes:
            given, position = inputs_of(node), _result_scale(node)
            if node.op_type in DYNAMIC:
                yield Site(node, given[0], _scopes(part, given[0]), _readers(part, node), None, part is graph)
            elif position is not None and given[position] in part.stored and not _is_matrix(part, node):
                zero = _zero_point(part, node, given[position + 1])
                grid = Grid.of(part.array(given[position]), zero)
                bits = round(math.log2((grid.high - grid.low) / grid.step)) if grid.step else 8
                value = given[0] if node.op_type == "QuantizeLinear" else node.output[0]
                yield Site(node, value, _scopes(part, value), _readers(part, node), grid, part is graph, bits, position)


def _result_scale(node: onnx.NodeProto) -> int | None:
    return _RESULT_SCALES.get(node.op_type, len(node.input) - 2 if node.op_type.startswith("QLinear") else None)


def _is_matrix(graph: Graph, node: onnx.NodeProto) -> bool:
    return node.op_type == "QuantizeLinear" and len(getattr(graph.stored.get(node.input[0]), "dims", ())) > 1


def _zero_point(graph: Graph, node: onnx.NodeProto, name: str) -> Any:
    kind = attribute(node, "output_dtype") or onnx.TensorProto.UINT8
    return graph.array(name) if name in graph.stored else np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(kind))


def _scopes(graph: Graph, value: str) -> list[str]:
    return list(scopes_of(graph.producers[value])) if value in graph.producers else []


def _readers(graph: Graph, node: onnx.NodeProto) -> list[list[str]]:
    found: list[list[str]] = [[]] if node.output[0] in graph.outputs else []
    for user in graph.consumers[node.output[0]]:
        found += _readers(graph, user) if user.op_type == "DequantizeLinear" else [list(scopes_of(user))]
    return [list(scopes_of(node))] if node.op_type == "DynamicQuantizeMatMul" else found


def constant_losses(graph: Graph) -> Iterator[Loss]:
    """Biases, the weights of norms and scalars are quantized too, and the reference keeps its own."""
    for part in graph.with_bodies():
        for node in part.nodes:
            if node.op_type != "DequantizeLinear" and (node.op_type == "QuantizeLinear" or _result_scale(node) is None):
                continue
            given = inputs_of(node)
            users = part.consumers[node.output[0]] if node.op_type == "DequantizeLinear" else [node]
            for position in range(len(node.input) - 1):
                codes, scale = (part.stored.get(given[position + offset]) for offset in (0, 1))
                is_operand = position % 3 == _FIRST_OPERANDS.get(node.op_type, 0) and position != _result_scale(node)
                if is_operand and codes and scale and len(codes.dims) < 2 and len(scale.dims) < 2:
                    zero = _zero_point(part, node, given[position + 2]).astype(np.float64)
                    steps = _rms(part.array(given[position]).astype(np.float64) - zero)
                    for user in users if steps else ():
                        site = Site(node, given[position], list(scopes_of(user)), [], None)
                        yield Loss(site, min(1 / math.sqrt(12) / steps, margins.MOST_STEP_ERROR))


def losses_at(sites: list[Site], values: Mapping[str, Any]) -> list[Loss]:
    """`values` are the outputs of `with_values_before_rounding`."""
    return [loss for site in sites if (loss := _loss(site, values.get(site.probe))) is not None]


def _loss(site: Site, value: Any) -> Loss | None:
    grid = site.grid
    if value is None:  # It is inside a subgraph, and is taken to fill its range as in calibration.
        relative = margins.RANGE_IN_SIGMAS / 2**site.bits / math.sqrt(12)
        return Loss(site, (grid and grid.relative) or relative)
    value = value[np.isfinite(value)].astype(np.float64)
    if not value.any():
        return None
    reach = float(value.min()), float(value.max())
    grid = grid or Grid((max(reach[1], 0) - min(reach[0], 0)) / 255, min(reach[0], 0), max(reach[1], 0))
    if not (size := _rms(kept := value.clip(grid.low, grid.high))):
        return None
    uncertain = grid.step * (WIDER if site.computes_on_codes else 1) / 2
    excess = (np.abs(value - value.clip(*site.calibrated_bounds)) - uncertain).clip(0, None)
    # A value that is on the grid already, as after a reshape of quantized values, loses nothing more.
    if grid.step and not excess.any() and _is_on_grid(site, kept / grid.step):
        return None
    rounding = min(grid.relative or grid.step / math.sqrt(12) / size, margins.MOST_STEP_ERROR)
    is_often = np.count_nonzero(excess) > max(margins.FEW_CLIPPED, margins.OFTEN_CLIPPED * value.size)
    return Loss(site, rounding, _rms(excess) / size, float(excess.max()) / size, bool(is_often), reach)


def _is_on_grid(site: Site, steps: Any) -> bool:
    return site.node.op_type == "QuantizeLinear" and bool(np.abs(steps - np.rint(steps)).max() < 0.01)


def _rms(values: Any) -> float:
    return float(np.sqrt(np.square(values).mean())) if values.size else 0.0
