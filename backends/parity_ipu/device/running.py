"""Feeding an Ir and reading it back, by the names of its streams and variables."""

# mypy: disable-error-code="import-not-found"
from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np
import popxl
import popxl.ops
from popxl.tensor import Variable

from parity import InvalidArgument, Skip

from .building import Builder
from .request import Request, call, grad_of

if TYPE_CHECKING:
    from .request import Array, Parts

_OPTIONS = (
    "partialsTypeMatMuls",
    "enableStochasticRounding",
    "enableFloatingPointChecks",
    "enableNonStableSoftmax",
    "throwIfLog2ScaleTensorNotInRange",
)


def _users_ir(request: Request) -> tuple[Any, Mapping[str, Any]]:
    provided = {
        **request.options,
        "dtype": getattr(popxl, request.dtype),
        "shapes": request.shapes(),
        "weights": {name: np.stack(p) if len(p) > 1 else p[0] for name, p in request.weights.items()},
    }
    built = call(request.function, (), {}, provided)
    if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], popxl.Ir)) or not isinstance(
        built[1], Mapping
    ):
        raise InvalidArgument(
            f"{request.function.__name__} returned {built!r:.80}. Return the Ir, and a dict from tensor names such as "
            "'input', 'output' and 'grad(output)' to its streams and variables."
        )
    return built


def _same_rows(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether the shapes differ only in how leading axes are merged, as (batch * seq, hidden) does."""
    return math.prod(one) == math.prod(other) and (one[-1:] == other[-1:] or 1 in (len(one), len(other)))


def _reads_each_replica(variable: Any) -> bool:
    return bool(variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1)


class Run:
    """Making one compiles the Ir and writes its variables."""

    def __init__(self, request: Request, device: str) -> None:
        self._request, self._shapes = request, request.shapes()
        ir, self._names = self._build()
        self.options = {name: getattr(ir._pb_ir.getSessionOptions(), name) for name in _OPTIONS}
        self._validate_ir(ir)
        self._validate_names()
        self._streams = {s: self._stream_data(n, s) for n, s in self._of_kind(popxl.HostToDeviceStream).items()}
        data = self._weights()
        try:
            self._session = popxl.Session(ir, device)
        except RuntimeError as error:
            if device == "ipu_hw" and "Failed to acquire device" in str(error):
                raise Skip(f"this machine has no IPUs for {request.shards} replica(s): {error}") from None
            raise
        # PopXL cannot write such a variable, so it must have been made from `weights`.
        self._session.write_variables_data({v: array for v, array in data.items() if not _reads_each_replica(v)})
        self._attached = contextlib.ExitStack()

    def _build(self) -> tuple[Any, Mapping[str, Any]]:
        """The Ir, and its streams and variables by the names of the case's tensors."""
        if self._request.whole_ir:
            return _users_ir(self._request)
        builder = Builder(self._request)
        return builder.ir, builder.names

    def _weights(self) -> dict[Any, Array]:
        """What to write into each variable."""
        return {v: self._variable_data(n, v) for n, v in self._of_kind(Variable).items() if n in self._request.fed}

    def _of_kind(self, kind: type) -> dict[str, Any]:
        return {name: end for name, end in self._names.items() if isinstance(end, kind)}

    def _validate_ir(self, ir: Any) -> None:
        request, partials = self._request, self.options["partialsTypeMatMuls"].lower() or "float"
        if (ir.replication_factor, ir.num_host_transfers) != (request.shards, 1):
            raise InvalidArgument(
                f"The Ir has {ir.replication_factor} replica(s) and {ir.num_host_transfers} host transfer(s), but must "
                f"have {request.shards} and 1. Ask for `shards`, and make it with popxl.Ir(replication=shards)."
            )
        if request.dtype == "float16" and partials != request.partials:
            raise InvalidArgument(
                f"The Ir's partialsTypeMatMuls is {partials!r}, but the budget is that of {request.partials!r}. Say "
                f"IPU(partials={partials!r}), or change the option."
            )

    def _validate_names(self) -> None:
        request = self._request
        for name, end in self._names.items():
            # An output that the reference lacks is for the forward check to report.
            if not (name in self._shapes or request.is_output(str(name))):
                raise InvalidArgument(f"The case has no tensor {name!r}. Known: {', '.join(self._shapes)}.")
            is_fed = name in request.fed or (name.startswith("grad(") and request.is_output(name[5:-1]))
            stream = popxl.HostToDeviceStream if is_fed else popxl.DeviceToHostStream
            if not isinstance(end, (stream, Variable)):
                raise InvalidArgument(f"{name} must be a {stream.__name__} or a variable, not {end!r:.80}.")
        for name in request.inputs.keys() - self._names.keys():
            raise InvalidArgument(
                f"The Ir names no stream for {name}. Add it to the dict that is returned with the Ir."
            )

    def _parts(self, name: str, end: Any, flattens: bool) -> Parts:
        """One array per replica. PopXL's own checks of host data have gaps, which end in reading stray memory."""
        shape, dtype = tuple(end.shape), np.dtype(end.dtype.as_numpy())
        # An Ir takes its incoming gradient also when only the forward pass is checked.
        parts = self._request.fed.get(name) or [np.zeros(shape, dtype)]
        given = parts[0]
        if not (given.shape == shape or (flattens and _same_rows(given.shape, shape))):
            raise InvalidArgument(
                f"{name} has the shape {shape} in the Ir, but the case gives each replica {given.shape}. Convert it "
                "with Case(weights=...), declare its shards with layout=, or correct the Ir."
            )
        converted = [part.astype(dtype, copy=False).reshape(shape) for part in parts]
        lossless = "f" not in dtype.kind + given.dtype.kind and all(
            np.array_equal(new.ravel(), old.ravel()) for new, old in zip(converted, parts)
        )
        if given.dtype != dtype and not lossless:
            raise InvalidArgument(f"{name} is {dtype} in the Ir, but the case gives {given.dtype}. Ask for `dtype`.")
        return converted * (self._request.shards // len(parts))

    def _stream_data(self, name: str, stream: Any) -> Array:
        parts = self._parts(name, stream, flattens=True)
        return np.stack(parts) if len(parts) > 1 else parts[0]

    def _variable_data(self, name: str, variable: Any) -> Array:
        groups: dict[int, Array] = {}
        for group, part in zip(variable.replica_grouping.assignment, self._parts(name, variable, flattens=False)):
            if groups.setdefault(group, part) is not part and groups[group].tobytes() != part.tobytes():
                raise InvalidArgument(
                    f"The layout gives each shard its own {name}, but its variable is equal within each group of "
                    f"{variable.replica_grouping}. Make it with ir.replica_grouping(group_size=1)."
                )
        return np.stack([groups[group] for group in sorted(groups)]) if len(groups) > 1 else groups[0]

    def attach(self) -> None:
        self._attached.enter_context(self._session)

    def run(self) -> dict[str, Any]:
        with self._attached:
            return self._results(self._session.run(self._streams))

    def _read(self, variables: Mapping[str, Any]) -> dict[str, Array]:
        held = self._session.get_tensors_data(list(variables.values()))
        return {name: np.array(held[variable]) for name, variable in variables.items()}

    def _on_replicas(self, stored: Array) -> Parts:
        shards = self._request.shards
        return [stored[replica, ...] for replica in range(shards)] if shards > 1 else [stored]

    def _results(self, stored: Mapping[Any, Array]) -> dict[str, Any]:
        request, variables = self._request, self._of_kind(Variable)
        read = {name: _by_replica(variables[name], data) for name, data in self._read(variables).items()}
        for name, stream in self._of_kind(popxl.DeviceToHostStream).items():
            if stream not in stored:
                raise InvalidArgument(f"The Ir never stores to the stream of {name}. Add ops.host_store for it.")
            read[name] = [self._unflattened(name, part) for part in self._on_replicas(stored[stream])]
        backward = all(grad_of(path) in self._names for path in request.output_grads)
        return {
            "outputs": {name: _for_host(parts) for name, parts in read.items() if request.is_output(name)},
            "grads": {n: read[grad_of(n)] for n in request.differentiated if backward and grad_of(n) in read},
            "weights": {name: _for_host(read[name]) for name in request.weights if name in read},
            "used": list(self._names),
        }

    def _unflattened(self, name: str, part: Array) -> Array:
        due = self._shapes.get(name) or tuple(part.shape)
        return part.reshape(due) if self._request.whole_ir and _same_rows(part.shape, due) else part


def _by_replica(variable: Any, data: Array) -> Parts:
    grouping = variable.replica_grouping
    if _reads_each_replica(variable):
        return [data[replica, ...] for replica in range(len(grouping.assignment))]
    return [data[group, ...] if grouping.num_groups > 1 else data for group in grouping.assignment]


def _for_host(parts: Parts) -> Parts:
    """An IPU holds torch's 64-bit integers in 32 bits."""
    return [part.astype(np.int64) if part.dtype == np.int32 else part for part in parts]
