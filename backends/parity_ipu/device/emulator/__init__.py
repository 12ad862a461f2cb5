"""A strict NumPy emulator of the part of PopXL that docs/ipu.md lists. It is no `popxl` package, and hides none."""

from __future__ import annotations

import functools
from types import ModuleType

from . import addon_ops, addons, calls, collectives, dtypes, errors, graph, ir, ops, session, streams, tensor


def _from(module: ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


def _importable(names: str) -> dict[str, object]:
    """A layer's file may import these for options that it does not use. Calling one is the error."""
    return {name: lambda *_, name=name, **__: errors.reject("popxl_addons.layers", name) for name in names.split()}


def modules() -> dict[str, ModuleType]:
    """The modules that a graph file may import, by name, for the emulator's own worker to put into `sys.modules`."""
    contents = {
        "popart": _from(errors, "popart_exception"),
        "popxl": {
            **dtypes.DTYPES,
            **_from(dtypes, "dtype"),
            **_from(graph, "Graph"),
            "gcg": graph.current,
            **_from(ir, "Ir Module ReplicaGrouping gir graph_input variable"),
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
        "popxl.utils": _from(addons, "to_numpy"),
        "popxl_addons": _from(addons, "GraphWithNamedArgs Module NamedTensors autodiff"),
        "popxl_addons.layers": {**_from(addons, "Linear"), **_importable("Conv2D Embedding GroupNorm LayerNorm")},
        "popxl_addons.layers.linear_gq": _importable("LinearGQ group_quantize_compress_numpy"),
        "popxl_addons.named_tensors": _from(addons, "NamedTensorData NamedTensors"),
        "popxl_addons.ops": {},
        "popxl_addons.ops.replicated_all_reduce_TP": _from(
            addon_ops,
            "replicated_all_reduce replicated_all_reduce_identical_grad_inputs replicated_all_reduce_identical_inputs",
        ),
        "popxl_addons.ops.rotary_pos_embed": _from(addon_ops, "rotary_pos_embed trig_table_constants"),
        "popxl_addons.patterns": _from(addons, "apply_pre_alias_patterns"),
    }
    made = {name: ModuleType(name, __doc__) for name in contents}
    for name, module in made.items():
        vars(module).update(contents[name], __path__=[], __getattr__=functools.partial(errors.reject, name))
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(made[parent], child, module)
    return made
