"""Gives each input of a graph its value."""

import contextlib
import inspect
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch

from parity.adapter import Job, RunError
from parity_onnx.graph import Graph, shape_of, tensor_type, usual_name


@dataclass
class Feeds:
    values: dict[str, Any]
    paths: dict[str, str]
    """For each input of the graph that was given, which of the reference's it is."""
    notes: list[str]
    unused: list[str]
    """The reference's tensors that the graph does not take."""


def feeds_for(graph: Graph, job: Job, modules: Mapping[str, torch.nn.Module]) -> Feeds:
    """By name, and then in order."""
    tensors, declared = job.inputs.tensors(), graph.inputs | graph.defaults
    given = _arguments(job)
    known = {path: _names_of(path, job, modules) for path in given}
    chosen = {name: path for name in declared for path in given if usual_name(name) in known[path]}
    chosen |= {name: path for path in given for name in known[path] if name in declared}
    chosen = {name: path for name, path in chosen.items() if _can_feed(declared[name], given[path])}
    first = next(iter(tensors.values()), torch.empty(1, 1))
    defaults = {name: _default(name, value, first) for name, value in graph.inputs.items() if name not in chosen}

    def in_order(names: Iterable[str], paths: Collection[str], must_fit: bool = False) -> None:
        for name in [name for name in names if name not in chosen]:
            spare = [path for path in paths if not _is_taken(path, chosen.values())]
            fitting = [path for path in spare if _can_feed(declared[name], given[path], must_fit)]
            # A tensor comes before a number, which may well have been built into the graph.
            if fitting := sorted(fitting, key=lambda path: isinstance(given[path], int | float)):
                chosen[name] = fitting[0]

    # A keyword that the graph does not know is left out, unless the graph's own names say nothing.
    unnamed = [name for name, default in defaults.items() if default is None and not _is_optional(declared[name])]
    in_order(unnamed, given)
    positional = [path for path in given if not path.startswith("input.")]
    in_order(defaults, [path for path in positional if not isinstance(given[path], int | float)])
    # Some exporters list every weight as an input with a default.
    weights = modules[""].state_dict().keys() if graph.defaults and "" in modules else ()
    in_order(
        [name for name in graph.defaults if name not in weights], [p for p in positional if p in tensors], must_fit=True
    )
    defaults |= {name: _default(usual_name(name), graph.inputs[name], first) for name in unnamed}
    if lacking := [name for name in unnamed if name not in chosen and defaults[name] is None]:
        raise RunError(
            f"{graph.name} takes {', '.join(graph.inputs)}, and nothing was given for {', '.join(lacking)}. Export "
            "each under the name of the reference's argument, and give its values with --inputs or to parity.check. "
            "For an input that the reference does not take, adapt it with parity.check(call=...)."
        )
    filled = {n: d for n, d in defaults.items() if n not in chosen and d is not None and not _is_optional(declared[n])}
    values = filled | {name: given[path] for name, path in chosen.items()}
    kinds = dict.fromkeys(name.split(".")[0] for name in filled)
    notes = [f"The graph's {', '.join(kinds)} got the default, as for a first pass over whole rows."] if kinds else []
    unused = [path for path in tensors if not _is_taken(path, chosen.values())]
    return Feeds({name: _converted(graph, declared[name], v) for name, v in values.items()}, chosen, notes, unused)


def _arguments(job: Job) -> dict[str, Any]:
    """All that may feed an input, by path: each tensor and number, and each list of those."""
    found: dict[str, Any] = {}
    for path, leaf in job.inputs.leaves():
        if not isinstance(leaf, torch.Tensor | np.ndarray | np.generic | int | float):
            continue
        leaf = torch.from_numpy(np.array(leaf)) if isinstance(leaf, np.ndarray | np.generic) else leaf
        # Several positional arguments are no list.
        if path.endswith("]") and ((holder := path.rpartition("[")[0]) != "input" or len(job.inputs.args) == 1):
            found.setdefault(holder, []).append(leaf)
        found[path] = leaf
    return found


def _is_taken(path: str, taken: Iterable[str]) -> bool:
    """A list and its members can feed the graph only once."""
    return any(path == other or path.startswith(f"{other}[") or other.startswith(f"{path}[") for other in taken)


def _is_optional(value: onnx.ValueInfoProto) -> bool:
    return bool(value.type.HasField("optional_type"))


def _is_sequence(value: onnx.ValueInfoProto) -> bool:
    held = value.type.optional_type.elem_type if _is_optional(value) else value.type
    return bool(held.HasField("sequence_type"))


def _can_feed(value: onnx.ValueInfoProto, given: Any, must_fit: bool = False) -> bool:
    sizes = shape_of(value)
    if isinstance(given, list):
        is_vector = len(sizes) == 1 and sizes[0] in (None, len(given)) and not any(map(torch.is_tensor, given))
        return _is_sequence(value) or is_vector
    if _is_sequence(value):
        return False
    if not torch.is_tensor(given):
        return sizes in ((), (1,), (None,))
    fits = len(sizes) == given.ndim and all(size in (None, own) for size, own in zip(sizes, given.shape, strict=True))
    return fits or not must_fit


def _names_of(path: str, job: Job, modules: Mapping[str, torch.nn.Module]) -> list[str]:
    names = [path, path.removeprefix("input.")]
    position = re.fullmatch(r"input\[(\d+)\]" if len(job.inputs.args) > 1 else "input()", path)
    given = getattr(job.case.reference, "model", None)
    if (
        position
        and job.case.call is None
        and (target := modules[""].forward if "" in modules else given and given.target)
    ):
        with contextlib.suppress(TypeError, ValueError):  # Functions that are written in C have no signature.
            names += list(inspect.signature(target).parameters)[int(position[1] or 0) :][:1]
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


def _converted(graph: Graph, declared: onnx.ValueInfoProto, given: Any) -> Any:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type(declared).elem_type)
    name, sizes = declared.name, shape_of(declared)
    if _is_sequence(declared):
        return [_array(torch.as_tensor(item), dtype) for item in given]
    if not torch.is_tensor(tensor := given):
        return np.array(given, dtype, ndmin=len(sizes))
    fixed = [(axis, size) for axis, size in enumerate(sizes[: tensor.ndim]) if size not in (None, tensor.shape[axis])]
    if fixed and len(sizes) == tensor.ndim:
        raise RunError(
            f"A size is baked into the graph: {graph.name} takes {name} only with {fixed[0][1]} elements along axis "
            f"{fixed[0][0]}, and this example has the shape {tuple(tensor.shape)}. Export that axis as dynamic, and "
            "look for a size that the model turns into a Python number.",
            shrinkable=True,
        )
    return _array(tensor, dtype)


def _array(tensor: torch.Tensor, dtype: Any) -> Any:
    """NumPy takes neither bfloat16 nor float8 from torch, so those go through float32, which holds them exactly."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return np.array((tensor.float() if is_narrow else tensor).detach().cpu().numpy(), dtype, order="C")
