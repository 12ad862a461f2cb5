"""PopXL code for test_ipu.py, right and wrong. Only the worker imports this."""

import os
import signal
import sys
import time

import numpy as np
import popxl
import popxl.ops as ops


def linear(x, weights):
    return x @ weights["weight"] + weights["bias"]


def product(x, weights):
    return x @ weights["weight"]


def add_bias(output, weights):
    return output + weights["bias"]


def gathered(x, weights):
    return ops.collectives.replicated_all_gather(linear(x, weights), axis=1)


def gated(x, scale, shift, power, weights, shards):
    hidden = ops.gelu((x * weights["gain"] + shift) @ weights["up.weight"] * scale)
    return {"mixed": hidden @ weights["down.weight"], "doubled": x * power / shards}


def residual(output, weights, inputs):
    return output["mixed"] + inputs["input[0]"] * weights["gain"], output["doubled"]


def twice(x, weights):
    return x @ weights["0.weight"].transpose() @ weights["0.weight"].transpose()


def scaled_by_ids(x, ids):
    return x * ops.cast(ids, x.dtype), ids + 1


def overflowing(x, weights):
    return linear(x * 60000 * 60000 / 60000 / 60000, weights)


def transposed_output(x, weights):
    return linear(x, weights).transpose()


def widened_output(x, weights):
    return ops.cast(linear(x, weights), popxl.float32)


def mistyped(x, weights):
    return x @ weights["wieght"]


def greedy(x, weights, width):
    return x


def nothing(x):
    pass


def host_array(x):
    return np.zeros(3)


def unemulated(x):
    return ops.layer_norm(x)


def dying(x):
    print("about to die")
    os.kill(os.getpid(), signal.SIGKILL)


def hanging(x):
    time.sleep(600)


def without_torch(x, weights):
    assert "torch" not in sys.modules
    return linear(x, weights)


def own_ir(shards, dtype, shapes, weights, mistake):
    """A column-parallel linear layer on (batch * seq, hidden) rows, as popxl-addons' models take them."""
    ir, names = popxl.Ir(replication=1 if mistake == "replicas" else shards), {}
    ir._pb_ir.getSessionOptions().partialsTypeMatMuls = "half" if mistake == "partials" else ""
    dtype = popxl.float32 if mistake == "dtype" else dtype

    def load(name):
        names[name] = popxl.h2d_stream((int(np.prod(shapes[name][:-1])), shapes[name][-1]), dtype)
        return ops.host_load(names[name])

    def store(name, tensor):
        names[name] = popxl.d2h_stream(tensor.shape, tensor.dtype)
        if (mistake, name) != ("unstored", "output"):
            ops.host_store(names[name], tensor)

    with ir.main_graph:
        grouping = ir.replica_grouping(group_size=None if mistake == "grouping" else 1)
        for name in ("weight", "bias"):
            shape = (grouping.num_groups,) * (grouping.num_groups > 1) + shapes[name]
            names[name] = popxl.variable(np.zeros(shape), dtype, replica_grouping=grouping)
        operands = load("input"), names["weight"], names["bias"]
        graph = ir.create_graph(lambda x, weight, bias: x @ weight + bias, *operands)
        forward = ops.call_with_info(graph, *operands)
        store("output", forward.outputs[0])
        if mistake != "inference":
            info = popxl.transforms.autodiff(graph)
            dx, dw, db = ops.call(info.graph, load("grad(output)"), inputs_dict=info.inputs_dict(forward))
            store("grad(input)", dx if mistake == "unreduced" else ops.collectives.replicated_all_reduce(dx))
            store("grad(weight)", dw)
            store("grad(bias)", db)
        if mistake == "empty accumulator":
            names["grad(bias)"] = popxl.variable(np.zeros((shards, *db.shape)), dtype, replica_grouping=grouping)
    if mistake == "name":
        names["x"] = names.pop("input")
    if mistake == "unnamed":
        del names["input"]
    if mistake == "kind":
        names["output"] = forward.outputs[0]
    return ir if mistake == "bare" else (ir, names)


def variable_of_each_replica(shards, dtype, shapes, weights, drift):
    ir = popxl.Ir(replication=shards)
    with ir.main_graph:
        weight = popxl.variable(weights["weight"] + drift, dtype, retrieval_mode="all_replicas")
        source, sink = popxl.h2d_stream(shapes["input"], dtype), popxl.d2h_stream(shapes["output"], dtype)
        ops.host_store(sink, ops.host_load(source) @ weight)
    return ir, {"input": source, "output": sink, "weight": weight}
