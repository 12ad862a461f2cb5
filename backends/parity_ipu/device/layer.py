"""Running a `popxl_addons.Module` as Graphcore's applications do, with its own conversions of the weights."""

# mypy: disable-error-code="import-not-found"
from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np
import popxl
import popxl.ops as ops
import popxl_addons
import torch
from popxl_addons.named_tensors import NamedTensorData
from popxl_addons.patterns import apply_pre_alias_patterns

from parity import InvalidArgument

from .building import identifier, rebuilt
from .hf_model import hf_config, hf_model
from .origins import Origins
from .request import call, grad_of
from .running import Run

if TYPE_CHECKING:
    from .request import Array


class LayerRun(Run):
    def _build(self) -> tuple[Any, Mapping[str, Any]]:
        request, kind = self._request, self._request.function
        self._layer: Mapping[str, Any] = request.layer or {}
        if not (isinstance(kind, type) and issubclass(kind, popxl_addons.Module)):
            raise InvalidArgument(f"{kind.__name__} is no popxl_addons.Module. For a function, use parity_ipu.Graph.")
        if "" not in self._layer["modules"]:
            raise InvalidArgument("The reference holds no single nn.Module, which hf_mapping could read. Return one.")
        for name in (name for name, parts in request.weights.items() if len(parts) > 1):
            raise InvalidArgument(f"layout= shards {name}, but a Layer's hf_mapping does that. Leave it out.")
        self._hf_weights = {name: parts[0] for name, parts in request.weights.items()}
        self._provided = {**request.options, "dtype": getattr(popxl, request.dtype)}
        self._ends: dict[str, Any] = {}
        self._variable_grads: dict[str, Any] = {}
        self._origins: Origins | None = None
        ir = popxl.Ir(replication=request.shards)
        ir._pb_ir.getSessionOptions().partialsTypeMatMuls = request.partials
        with ir.main_graph:
            self._forward()
        apply_pre_alias_patterns(ir, level="default")
        return ir, self._ends

    def _load(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        self._ends[name] = popxl.h2d_stream(shape, dtype, identifier(name))
        return ops.host_load(self._ends[name])

    def _forward(self) -> None:
        request, inputs = self._request, {}
        for name in request.inputs:
            part = request.fed[name][0]
            shape = _flattened(part) if self._layer["flatten"] else part.shape
            inputs[name] = self._load(name, shape, popxl.dtype.as_dtype(part.dtype))
        self._config = self._layer["config"] and call(self._layer["config"], (), {}, self._provided)
        layer = call(request.function, [self._config] if self._layer["config"] else [], {}, self._provided)
        args, kwargs = rebuilt(
            (request.args, request.kwargs),
            "",
            lambda _, leaf: inputs[leaf["parity_ipu.input"]] if isinstance(leaf, dict) else leaf,
        )
        factories, graph = layer.create_graph(*args, **kwargs)
        self._named = factories.init()
        self._variables: dict[str, Any] = self._named.to_dict()
        self._written = self._mapped(self._hf_weights)
        # The graph's first inputs are the tensors among the arguments, in the order of build's parameters.
        operands: list[Any] = []
        bound = dict(inspect.signature(layer.build).bind(*args, **kwargs).arguments)
        rebuilt(bound, "", lambda _, leaf: operands.append(leaf) if isinstance(leaf, popxl.Tensor) else None)
        forward = graph.bind(self._named).call_with_info(*operands)
        paths = list(filter(request.is_output, request.output_shapes))
        if len(paths) != len(forward.outputs):
            raise InvalidArgument(
                f"{request.function.__name__} returns {len(forward.outputs)} tensor(s), and the reference returns "
                f"{', '.join(paths) or 'none'}. They are paired in order, so pick the reference's with call=."
            )
        self._ends.update({path: _stored(path, output) for path, output in zip(paths, forward.outputs)})
        outputs = dict(zip(paths, graph.graph.outputs))
        # An output of the wrong size is for the forward check to report.
        if request.differentiated and all(outputs[p].nelms == g[0].size for p, g in request.output_grads.items()):
            inner = {name: graph.graph.inputs[operands.index(tensor)] for name, tensor in inputs.items()}
            self._backward(graph, forward, inner, {path: outputs[path] for path in request.output_grads})

    def _backward(self, graph: Any, forward: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        request, held = self._request, graph.args.to_dict()
        fed = [name for name in inputs if name in request.differentiated]
        trained = self._trained_variables()
        if not (fed or trained):
            return
        required = [*(inputs[name] for name in fed), *(held[name] for name in trained)]
        backward = graph.autodiff(grads_provided=list(outputs.values()), grads_required=required)
        incoming = []
        for path, output in outputs.items():
            grad = self._load(grad_of(path), output.shape, popxl.dtype.as_dtype(request.output_grads[path][0].dtype))
            incoming.append(grad if grad.dtype == output.dtype else ops.cast(grad, output.dtype))
        grads = backward.call(*incoming, args=backward.grad_graph_info.inputs_dict(forward))
        self._ends.update({grad_of(name): _stored(grad_of(name), grad) for name, grad in zip(fed, grads)})
        self._variable_grads = {name: _stored(grad_of(name), grad) for name, grad in zip(trained, grads[len(fed) :])}

    def _trained_variables(self) -> list[str]:
        due = self._hf_weights.keys() & self._request.differentiated
        if not due:
            return []
        origins = self._origins = Origins(self._mapped, self._hf_weights)
        if origins.untraced:
            raise InvalidArgument(
                f"hf_mapping does more than move and scale elements to make {', '.join(origins.untraced)}, so the "
                "gradients of the variables cannot be turned into those of the reference's weights. Leave those out, "
                f"as with ignore={[grad_of(name) for name in sorted(due)]}."
            )
        return [name for name in self._written if origins.sources(name) & due]

    def _convert(self, option: str, config: Any, variables: Any, weights: Mapping[str, Array]) -> Mapping[Any, Any]:
        """Call `hf_mapping` or `to_hf`. Some take a config first, and some only the variables and the model."""
        function, owner = self._layer[option], self._request.function
        if isinstance(function, str) and not callable(getattr(owner, function, None)):
            fix = ", or say to_hf=None" if option == "to_hf" else ""
            raise InvalidArgument(f"{owner.__name__} has no {function}. Name it as {option}='file.py:function'{fix}.")
        function = getattr(owner, function) if isinstance(function, str) else function
        parameters = inspect.signature(function).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.name not in self._provided]
        args = [config, variables, hf_model(self._layer["modules"], weights, self._request.dtype)]
        result = call(function, args if len(required) > 2 else args[1:], {}, self._provided)
        if not isinstance(result, Mapping):
            raise InvalidArgument(f"{option} returned a {type(result).__name__}. It must return a dict.")
        return result

    def _mapped(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        names, arrays = {variable: name for name, variable in self._variables.items()}, {}
        for variable, data in self._convert("hf_mapping", self._config, self._named, weights).items():
            if variable not in names:
                raise InvalidArgument(f"hf_mapping returned the key {variable!r:.80}. Its keys must be the variables.")
            array = arrays[names[variable]] = np.asarray(data)
            due = tuple(variable.shape_on_host), np.dtype(variable.dtype.as_numpy())
            if (array.shape, array.dtype) != due:
                raise InvalidArgument(
                    f"hf_mapping gives {names[variable]} {array.dtype} {array.shape}, but the variable takes {due[1]} "
                    f"{due[0]}. Make the layer's config from `shards`, `dtype` and the reference's dims. On one shard "
                    "a variable has no axis for the shards."
                )
        return arrays

    def _weights(self) -> dict[Any, Array]:
        return {self._variables[name]: data for name, data in self._written.items()}

    def _results(self, stored: Mapping[Any, Array]) -> dict[str, Any]:
        request, results = self._request, super()._results(stored)
        self._held = self._read(self._variables)
        if changed := [name for name, data in self._written.items() if data.tobytes() != self._held[name].tobytes()]:
            raise InvalidArgument(f"The run changed {', '.join(changed)}. The layer must not update its variables.")
        results["unset"] = [name for name in self._variables if name not in self._written]
        results["used"] = list(self._hf_weights)
        if self._origins is not None:
            results["used"] = sorted({weight for name in self._written for weight in self._origins.sources(name)})
            results["used"] += [name for name, weight in self._hf_weights.items() if weight.dtype.kind != "f"]
            grads = {name: self._on_replicas(stored[stream]) for name, stream in self._variable_grads.items()}
            whole = [
                self._origins.gradients({n: _seen_from(replica, self._variables[n], g) for n, g in grads.items()})
                for replica in range(request.shards)
            ]
            for name in set(request.differentiated).intersection(results["used"]):
                results["grads"][name] = [own[name] for own in whole]
        # The variables hold what was written, and so the weights that they were made from.
        results["weights"] = {name: [self._hf_weights[name]] * request.shards for name in results["used"]}
        return results

    def export(self) -> dict[str, Any]:
        """What `to_hf` makes of the variables that were read back. Its model is blank, so it cannot copy from that."""
        blank = {name: np.zeros_like(weight) for name, weight in self._hf_weights.items()}
        config = hf_config(self._layer["modules"], "", self._request.dtype)
        state = self._convert("to_hf", config, NamedTensorData.from_dict(self._held), blank)
        return {name: torch.as_tensor(value) for name, value in state.items()}


def _flattened(part: Array) -> tuple[int, ...]:
    """Token ids become one axis, and activations one row per token."""
    if part.dtype.kind != "f":
        return (part.size,) if part.ndim else ()
    return (part.size // part.shape[-1], part.shape[-1]) if part.ndim > 2 else tuple(part.shape)


def _stored(name: str, tensor: Any) -> Any:
    stream = popxl.d2h_stream(tensor.shape, tensor.dtype, identifier(name))
    ops.host_store(stream, tensor)
    return stream


def _seen_from(replica: int, variable: Any, parts: list[Array]) -> Array:
    """The gradient of all the variable's groups, each from the member whose place in it is that of `replica`."""
    assignment = list(variable.replica_grouping.assignment)
    place = assignment[:replica].count(assignment[replica])
    groups = [[part for part, own in zip(parts, assignment) if own == group] for group in sorted(set(assignment))]
    return np.stack([members[place] for members in groups]).reshape(variable.shape_on_host)
