"""Gives each input of a graph its value."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch

from parity.adapter import Job, RunError
from parity_onnx.graph import Graph, shape_of, usual_name


def feeds_for(
    graph: Graph, job: Job, modules: Mapping[str, torch.nn.Module]
) -> tuple[dict[str, Any], list[str], list[str]]:
    """By name, and then in order. Also returns notes on the defaults, and the inputs that the graph does not take."""
    tensors = job.inputs.tensors()
    known = {path: _names_of(path, job, modules) for path in tensors}
    chosen = {name: path for name in graph.inputs for path in tensors if usual_name(name) in known[path]}
    chosen |= {name: path for path in tensors for name in known[path] if name in graph.inputs}
    spare = [path for path in tensors if path not in chosen.values()]
    first = next(iter(tensors.values()), torch.empty(1, 1))
    defaults = {name: _default(name, value, first) for name, value in graph.inputs.items() if name not in chosen}
    # A keyword that the graph does not know is left out, unless the graph's own names say nothing.
    unnamed = [name for name, default in defaults.items() if default is None]
    chosen |= dict(zip(unnamed, spare, strict=False))
    positional = [path for path in spare if path not in chosen.values() and not path.startswith("input.")]
    chosen |= dict(zip([name for name in defaults if name not in chosen], positional, strict=False))
    defaults |= {name: _default(usual_name(name), graph.inputs[name], first) for name in unnamed}
    if lacking := [name for name in unnamed if name not in chosen and defaults[name] is None]:
        raise RunError(
            f"{graph.name} takes {', '.join(graph.inputs)}, and nothing was given for {', '.join(lacking)}. Export "
            "each under the name of the reference's argument, and give its values with --inputs or to parity.check. "
            "For an input that the reference does not take, adapt it with parity.check(call=...)."
        )
    feeds = {name: _converted(graph, name, tensors[path]) for name, path in chosen.items()}
    filled = {name: _converted(graph, name, d) for name, d in defaults.items() if name not in chosen and d is not None}
    unused = [path for path in tensors if path not in chosen.values()]
    kinds = dict.fromkeys(name.split(".")[0] for name in filled)
    notes = [f"The graph's {', '.join(kinds)} got the default, as for a first pass over whole rows."] if kinds else []
    return feeds | filled, notes, unused


def _names_of(path: str, job: Job, modules: Mapping[str, torch.nn.Module]) -> list[str]:
    names = [path, path.removeprefix("input.")]
    position = re.fullmatch(r"input(?:\[(\d+)\])?", path)
    if position and "" in modules and job.case.call is None:
        parameters = list(inspect.signature(modules[""].forward).parameters)
        names += parameters[int(position[1] or 0) :][:1]
    return names


def _default(name: str, value: onnx.ValueInfoProto, first: torch.Tensor) -> torch.Tensor | None:
    """What transformers takes for an input that is left out."""
    rows = first.shape[:2]
    if name.startswith("past"):
        sizes = shape_of(value)
        batch_axis = sizes.index(None) if None in sizes else -1
        return torch.zeros([size or (rows[0] if axis == batch_axis else 0) for axis, size in enumerate(sizes)])
    return {
        "attention_mask": torch.ones(rows),
        "token_type_ids": torch.zeros(rows),
        "position_ids": torch.ones(rows).cumsum(-1) - 1,
        "use_cache_branch": torch.zeros(1),
    }.get(name)


def _converted(graph: Graph, name: str, tensor: torch.Tensor) -> Any:
    declared = graph.inputs[name].type.tensor_type
    sizes = shape_of(graph.inputs[name])
    fixed = [(axis, size) for axis, size in enumerate(sizes[: tensor.ndim]) if size not in (None, tensor.shape[axis])]
    if fixed and len(sizes) == tensor.ndim:
        raise RunError(
            f"A size is baked into the graph: {graph.name} takes {name} only with {fixed[0][1]} elements along axis "
            f"{fixed[0][0]}, and this example has the shape {tuple(tensor.shape)}. Export that axis as dynamic, and "
            "look for a size that the model turns into a Python number.",
            shrinkable=True,
        )
    values = tensor.detach().cpu().numpy()
    return np.array(values, onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type), order="C")
