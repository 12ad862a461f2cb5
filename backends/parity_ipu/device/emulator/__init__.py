"""A strict NumPy emulator of the part of PopXL that docs/ipu.md lists. It is no `popxl` package, and hides none."""

from __future__ import annotations

import functools
from types import ModuleType

from . import calls, collectives, dtypes, errors, graph, ir, ops, session, streams, tensor


def _from(module: ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


def modules() -> dict[str, ModuleType]:
    """The modules that a graph file may import, by name, for the emulator's own worker to put into `sys.modules`."""
    contents = {
        "popart": _from(errors, "popart_exception"),
        "popxl": {
            **dtypes.DTYPES,
            **_from(dtypes, "dtype"),
            **_from(graph, "Graph"),
            **_from(ir, "Ir Module ReplicaGrouping graph_input variable"),
            **_from(ops, "constant"),
            **_from(session, "Session"),
            **_from(streams, "DeviceToHostStream HostToDeviceStream d2h_stream h2d_stream"),
            **_from(tensor, "Tensor TensorSpec"),
        },
        "popxl.ops": {
            **_from(calls, "CallSiteInfo call call_with_info"),
            **_from(ops, "add cast concat div gelu geluerf matmul mul negate reshape softmax split sub transpose"),
            **_from(streams, "host_load host_store"),
        },
        "popxl.ops.collectives": _from(
            collectives, "replicated_all_gather replicated_all_reduce replicated_reduce_scatter replicated_slice"
        ),
        "popxl.tensor": _from(tensor, "Constant Tensor TensorSpec Variable"),
        "popxl.transforms": _from(calls, "ExpectedConnection ExpectedConnectionType GradGraphInfo autodiff"),
    }
    made = {name: ModuleType(name, __doc__) for name in contents}
    for name, module in made.items():
        vars(module).update(contents[name], __path__=[], __getattr__=functools.partial(errors.reject, name))
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(made[parent], child, module)
    return made
