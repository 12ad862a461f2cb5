"""The Ir around a shard's graph.

PopXL has no gradient for an all-reduce. So only local graphs are differentiated, and all sums stand in the main graph.
"""

# mypy: disable-error-code="import-not-found"
from __future__ import annotations

import re
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import popxl
import popxl.ops as ops

from parity import InvalidArgument

from .request import Request, call, grad_of


def identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_")


def rebuilt(tree: Any, path: str, change: Callable[[str, Any], Any]) -> Any:
    """`tree` with each leaf changed. The paths are parity's tensor names."""
    if isinstance(tree, dict) and "parity_ipu.input" not in tree:
        return {key: rebuilt(item, f"{path}.{key}", change) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [rebuilt(item, f"{path}[{i}]", change) for i, item in enumerate(tree)]
        return items if isinstance(tree, list) else tuple(items)
    return change(path, tree)


class _OnDemand(Mapping[str, Any]):
    """Tensors that become inputs of the graph when they are read, since autodiff refuses an input that is unused."""

    def __init__(self, what: str, names: Mapping[str, object], take: Callable[[str], Any]) -> None:
        self._what, self._names, self._take = what, names, take

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(f"{self._what} has no {name!r}. Known: {', '.join(self._names) or 'none'}.")
        return self._take(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _Stage:
    """One of the user's functions as a graph, called from the main graph. Its inputs and outputs go by name."""

    result: Any

    def __init__(self, builder: Builder, function: Callable[..., Any], before: _Stage | None) -> None:
        request, self._ir = builder.request, builder.ir
        self._inputs: dict[str, Any] = {}
        inner: dict[str, Any] = {}

        def take(name: str) -> Any:
            if name not in self._inputs:
                spec = before.outputs[name] if before and name in before.outputs else builder.spec(name)
                self._inputs[name] = popxl.graph_input(spec.shape, spec.dtype, identifier(name))
            return self._inputs[name]

        def collect(path: str, leaf: Any) -> Any:
            if not (leaf is None or isinstance(leaf, popxl.Tensor)):
                raise InvalidArgument(f"{function.__name__} returned a {type(leaf).__name__} as {path}, not a Tensor.")
            inner.update({} if leaf is None else {path: leaf})
            return leaf

        def stage() -> list[Any]:
            if before is None:
                args, kwargs = rebuilt(
                    (request.args, request.kwargs),
                    "",
                    lambda _, leaf: take(leaf["parity_ipu.input"]) if isinstance(leaf, dict) else leaf,
                )
            else:
                args, kwargs = [rebuilt(before.result, "output", lambda p, t: None if t is None else take(p))], {}
            provided = {
                **request.options,
                "dtype": getattr(popxl, request.dtype),
                "weights": _OnDemand("weights", request.weights, take),
                "inputs": _OnDemand("inputs", request.inputs, take),
            }
            self.result = rebuilt(call(function, args, kwargs, provided), "output", collect)
            if not inner:
                raise InvalidArgument(f"{function.__name__} returned no Tensor. Return the shard's output.")
            return list(inner.values())

        self._graph, self._inner = self._ir.create_graph(stage), inner
        outer = [before.outputs[n] if before and n in before.outputs else builder.source(n) for n in self._inputs]
        self._call = ops.call_with_info(self._graph, *outer)
        self.outputs: dict[str, Any] = dict(zip(inner, self._call.outputs))

    def backward(self, incoming: Mapping[str, Any], wanted: list[str]) -> dict[str, Any]:
        """The gradients of those of `wanted` that this graph reads."""
        required = [name for name in wanted if name in self._inputs]
        if not (required and incoming):
            return {}
        info = popxl.transforms.autodiff(
            self._graph,
            grads_provided=[self._inner[path] for path in incoming],
            grads_required=[self._inputs[name] for name in required],
        )
        return dict(zip(required, ops.call(info.graph, *incoming.values(), inputs_dict=info.inputs_dict(self._call))))


class Builder:
    """Makes `ir`, and `names` for its streams and variables, as a user's own Ir would come."""

    def __init__(self, request: Request) -> None:
        self.request, self.ir = request, popxl.Ir(replication=request.shards)
        self.names: dict[str, Any] = {}
        self._sources: dict[str, Any] = {}
        self.ir._pb_ir.getSessionOptions().partialsTypeMatMuls = request.partials
        with self.ir.main_graph:
            self._build()

    def spec(self, name: str) -> Any:
        part = self.request.fed[name][0]
        return popxl.TensorSpec(part.shape, popxl.dtype.as_dtype(part.dtype))

    def source(self, name: str) -> Any:
        """The main graph's tensor for what the host feeds: a variable for a weight, and otherwise a stream's."""
        if name not in self._sources:
            spec, parts = self.spec(name), self.request.fed[name]
            if name in self.request.weights:
                grouping = self.ir.replica_grouping(group_size=self.request.shards // len(parts))
                blank = np.zeros((len(parts),) * (len(parts) > 1) + spec.shape, parts[0].dtype)
                self.names[name] = popxl.variable(blank, spec.dtype, identifier(name), replica_grouping=grouping)
                self._sources[name] = self.names[name]
            else:
                self.names[name] = popxl.h2d_stream(spec.shape, spec.dtype, identifier(name))
                self._sources[name] = ops.host_load(self.names[name])
        return self._sources[name]

    def _store(self, name: str, tensor: Any) -> None:
        self.names[name] = popxl.d2h_stream(tensor.shape, tensor.dtype, identifier(name))
        ops.host_store(self.names[name], tensor)

    def _summed(self, tensor: Any) -> Any:
        return ops.collectives.replicated_all_reduce(tensor) if self.request.shards > 1 else tensor

    def _build(self) -> None:
        request = self.request
        local = _Stage(self, request.function, None)
        reduced = {name for name in request.all_reduce if name.startswith("output")}
        for name in reduced - {"output", *local.outputs}:
            raise InvalidArgument(f"all_reduce names {name!r}, but the graph returns {', '.join(local.outputs)}.")
        local.outputs.update({p: self._summed(t) for p, t in local.outputs.items() if reduced & {"output", p}})
        last = local if request.then is None else _Stage(self, request.then, local)
        for path, output in last.outputs.items():
            self._store(path, output)
        # An output that is missing or misshapen is for the forward check to report.
        fits = [getattr(last.outputs.get(p), "shape", None) == g[0].shape for p, g in request.output_grads.items()]
        if request.differentiated and all(fits):
            self._backward(local, last)

    def _backward(self, local: _Stage, last: _Stage) -> None:
        request, late = self.request, {}
        incoming = {path: self.source(grad_of(path)) for path in request.output_grads}
        for path, grad in incoming.items():
            if grad.dtype != last.outputs[path].dtype:
                incoming[path] = ops.cast(grad, last.outputs[path].dtype)
        if last is not local:
            between = [path for path, output in local.outputs.items() if output.dtype.is_floating_point]
            late = last.backward(incoming, between + request.differentiated)
            # Each shard's term of a sum has the gradient of the sum.
            incoming = {path: late.pop(path) for path in between if path in late}
        early = local.backward(incoming, request.differentiated)
        for name in request.differentiated:
            if name in early and grad_of(name) in request.all_reduce:
                early[name] = self._summed(early[name])
            # What `then` contributes is whole on every shard already, so it joins after the sum.
            terms = [grads[name] for grads in (early, late) if name in grads]
            if terms:
                self._store(grad_of(name), sum(terms[1:], terms[0]))
