"""Compares every row of a graph's embedding tables, since an example looks up only a few of them."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import torch

from parity.adapter import Comparison, Key, margins
from parity_onnx.graph import Graph, attribute

_UNITS = {onnx.TensorProto.FLOAT: 2.0**-24, onnx.TensorProto.FLOAT16: 2.0**-11, onnx.TensorProto.BFLOAT16: 2.0**-8}


def wrong_rows(graph: Graph, modules: Mapping[str, torch.nn.Module]) -> Iterator[Comparison]:
    """A table is the reference's if most of its rows are, so one with a scale folded in is left to the outputs."""
    ours = {f"{name}.weight".lstrip("."): m.weight for name, m in modules.items() if isinstance(m, torch.nn.Embedding)}
    for part, table in _tables(graph) if ours else ():
        fitting = {name: w.detach().cpu() for name, w in ours.items() if list(w.shape) == part.stored[table].dims}
        if not fitting:
            continue
        theirs, unit = torch.from_numpy(part.array(table).astype(np.float32)), _UNITS[part.stored[table].data_type]
        wrong = {name: _differing(weight, theirs, unit) for name, weight in fitting.items()}
        name = min(wrong, key=lambda name: len(wrong[name]))
        if 0 < 2 * len(rows := wrong[name]) < len(theirs):
            detail = (
                f"In the graph's {table}, {len(rows)} of {len(theirs)} rows differ from the reference's, and the first "
                f"is row {rows[0]}. Look for tokens that were added or trained after the export, and export it again."
            )
            yield Comparison.of("weights", Key("dequantized", name), problem="weight", detail=detail)


def _tables(graph: Graph) -> Iterator[tuple[Graph, str]]:
    for part in graph.with_bodies():
        for node in [node for node in part.nodes if node.op_type == "Gather" and not attribute(node, "axis")]:
            before = part.producers.get(name := node.input[0])
            name = before.input[0] if before is not None and before.op_type == "Cast" else name
            if name in part.stored and part.stored[name].data_type in _UNITS:
                yield part, name


def _differing(ours: torch.Tensor, theirs: torch.Tensor, unit: float) -> list[int]:
    """A row of tiny values is held to the size of the others, since half precision may flush or clamp it."""
    unit, sizes = max(unit, torch.finfo(ours.dtype).eps / 2), ours.float().norm(dim=1)
    allowed = margins.OVER_USUAL_ROW * unit * sizes.clamp(min=sizes.nanmedian())
    is_right = ((theirs - ours).norm(dim=1) <= allowed) | ~sizes.isfinite()
    rows: list[int] = (~is_right).nonzero()[:, 0].tolist()
    return rows
