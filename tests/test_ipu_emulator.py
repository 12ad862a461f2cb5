"""The emulator of PopXL: its values and gradients against torch's, the traps that it keeps, and what it refuses."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from parity_ipu.device.emulator import modules
from parity_ipu.device.emulator.errors import NotEmulated

MODULES = modules()
popxl, PE = MODULES["popxl"], MODULES["popart"].popart_exception
ops, collectives, autodiff = popxl.ops, popxl.ops.collectives, popxl.transforms.autodiff
f16, f32 = popxl.float16, popxl.float32


def run(function, *arrays, replicas=1, **options):
    """The tensors that `function` returns in the main graph, as host arrays."""
    ir = popxl.Ir(replication=replicas)
    for name, value in options.items():
        setattr(ir._pb_ir.getSessionOptions(), name, value)
    with ir.main_graph:
        fed = {popxl.h2d_stream(a.shape[replicas > 1 :], popxl.dtype.as_dtype(a.dtype)): a for a in arrays}
        results = function(ir, *map(ops.host_load, fed))
        streams = [popxl.d2h_stream(t.shape, t.dtype) for t in results]
        for stream, tensor in zip(streams, results, strict=True):
            ops.host_store(stream, tensor)
    with popxl.Session(ir, "ipu_model") as session:
        stored = session.run(fed)
    return [stored[stream] for stream in streams]


def both_passes(function):
    """For `run`: from the incoming gradient and the inputs, to the output and the inputs' gradients."""

    def main(ir, grad, *inputs):
        graph = ir.create_graph(function, *inputs)
        forward = ops.call_with_info(graph, *inputs)
        info = autodiff(graph)
        backward = ops.call_with_info(info.graph, grad, inputs_dict=info.inputs_dict(forward))
        grads = info.fwd_parent_ins_to_grad_parent_outs(forward, backward)
        return [forward.outputs[0], *(grads[tensor] for tensor in inputs)]

    return main


def normal(*shape, dtype=np.float32):
    return torch.randn(shape).numpy().astype(dtype)


def zeros(*shape, dtype=f32):
    return popxl.constant(np.zeros(shape), dtype)


def nested(a, b):
    inner = a._graph.ir.create_graph(lambda x, y: (ops.gelu(x * y) * x, y - x), a, b)
    return ops.call(inner, ops.call(inner, a, b)[0], a)[0] + ops.call(inner, b, a)[1]


def nested_in_torch(a, b):
    return F.gelu((x := F.gelu(a * b, approximate="tanh") * a) * a, approximate="tanh") * x + a - b


# The shapes of the inputs, the function in PopXL, and the function in torch where it is spelled otherwise.
FUNCTIONS = {
    "add": ([(2, 1, 4), (3, 1)], lambda a, b: a + b, None),
    "sub": ([(4,), (2, 3, 4)], lambda a, b: 1 - a - b, None),
    "mul": ([(2, 3), ()], lambda a, b: -a * b * a * 0.5, None),
    "div": ([(2, 3), (1, 3)], lambda a, b: a / (b * b + 1) + 2 / (a * a + 1), None),
    "array operand": ([(3,)], lambda a: np.arange(3) * a, lambda a: torch.arange(3) * a),
    "matmul": ([(2, 1, 3, 5), (4, 5, 2)], lambda a, b: a @ b, None),
    "matrix by vector": ([(2, 3, 5), (5,)], lambda a, b: a @ b, None),
    "vector by matrix": ([(5,), (2, 5, 3)], lambda a, b: a @ b, None),
    "dot": ([(5,), (5,)], lambda a, b: a @ b, None),
    "reshape": ([(2, 3, 4)], lambda a: a.reshape((4, -1)), None),
    "transpose": ([(2, 3, 4)], lambda a: a.transpose((1, 2, 0)), lambda a: a.permute(1, 2, 0)),
    "reversed axes": ([(2, 3, 4)], lambda a: a.transpose(), lambda a: a.permute(2, 1, 0)),
    "index": ([(3, 4, 7)], lambda a: a[1, -3:, 1::2] + a[-2, 0, :3], None),
    "backward slice": ([(5, 2)], lambda a: a[::-2], lambda a: a.flip(0)[::2]),
    "concat": ([(2, 3), (2, 1)], lambda a, b: ops.concat([a, b, a], -1), lambda a, b: torch.cat([a, b, a], -1)),
    "softmax": ([(3, 4, 5)], lambda a: ops.softmax(a, -1), lambda a: a.softmax(-1)),
    "joint softmax": ([(3, 4, 5)], lambda a: ops.softmax(a, 1), lambda a: a.flatten(1).softmax(1).view(3, 4, 5)),
    "gelu": ([(40,)], lambda a: ops.gelu(a * 2), lambda a: F.gelu(a * 2, approximate="tanh")),
    "geluerf": ([(40,)], lambda a: ops.geluerf(a * 2), lambda a: F.gelu(a * 2)),
    "cast": ([(9,)], lambda a: ops.cast(ops.cast(a, f32) * 3, a.dtype), lambda a: a * 3),
    "nested calls": ([(6,), (6,)], nested, nested_in_torch),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-6), (np.float16, 6e-3)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_torchs(name, dtype, tolerance):
    shapes, function, in_torch = FUNCTIONS[name]
    inputs = [normal(*shape, dtype=dtype) for shape in shapes]
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in inputs]
    output = (in_torch or function)(*leaves)
    grad = normal(*output.shape, dtype=dtype)
    truths = [output.detach(), *torch.autograd.grad(output, leaves, torch.tensor(grad).double())]
    for actual, truth in zip(run(both_passes(function), grad, *inputs), truths, strict=True):
        assert (actual.dtype, actual.shape) == (dtype, truth.shape)
        assert abs(actual - truth.numpy()).max() <= tolerance * truth.abs().max()


def test_float16_rounds_after_each_op():
    assert run(lambda _, x: [x + 1 + 1, x + 2], np.array(2048, np.float16)) == [2048, 2050]


def test_partials_are_chosen_as_a_matmul_is_built_and_its_gradients_inherit_them():
    def main(ir, grad, a, b):
        graph = ir.create_graph(lambda a, b: a @ b, a, b)
        ir._pb_ir.getSessionOptions().partialsTypeMatMuls = "float"
        forward, info = ops.call_with_info(graph, a, b), autodiff(graph)
        backward = ops.call(info.graph, grad, inputs_dict=info.inputs_dict(forward))
        return [forward.outputs[0], backward[1], a @ b, ops.matmul(a, b, partials_type=f16)]

    # A float16 total of 2048 does not grow by adding 1.
    a = np.ones((5, 5), np.float16)
    a[0, 0] = 2048
    results = run(main, np.ones_like(a), a, np.ones_like(a), partialsTypeMatMuls="half")
    assert [result[0, 0] for result in results] == [2048, 2048, 2052, 2048]


def test_float16_overflow_gives_nan_and_says_where(capsys):
    doubled, masked = run(lambda _, x: [x * 2, x - np.inf], np.array([1, 60000], np.float16))
    assert (doubled[0], np.isnan(doubled[1]), list(masked)) == (2, True, [-np.inf] * 2)
    assert "float16 overflow in mul at test_ipu_emulator.py:" in capsys.readouterr().err


def test_the_unstable_softmax_is_unstable():
    def main(_, x):
        return [ops.softmax(x, 0)]

    x = np.full(2, 200, np.float32)
    assert list(run(main, x)[0]) == [0.5, 0.5]
    assert np.isnan(run(main, x, enableNonStableSoftmax=True)[0]).all()


@pytest.mark.parametrize(
    ("arguments", "assignment", "transposed"),
    [
        ({}, [0, 0, 0, 0], [0, 1, 2, 3]),
        ({"group_size": 1}, [0, 1, 2, 3], [0] * 4),
        ({"stride": 2}, [0, 1] * 2, [0, 0, 1, 1]),
    ],
)
def test_replica_groups(arguments, assignment, transposed):
    grouping = popxl.Ir(replication=4).replica_grouping(**arguments)
    assert (grouping.assignment, grouping.transpose().assignment) == (assignment, transposed)


def test_collectives_stay_within_their_group():
    def main(ir, x):
        group = ir.replica_grouping(stride=2)
        return [
            collectives.replicated_all_reduce(x, group=group),
            collectives.replicated_all_gather(x, 1, group),
            collectives.replicated_all_gather(x, 0, group, "new_axis"),
            collectives.replicated_slice(x, 0, group),
            collectives.replicated_reduce_scatter(x, group=group),
        ]

    x = normal(4, 2, 3)
    summed, joined, stacked, sliced, scattered = (result[3] for result in run(main, x, replicas=4))
    assert np.array_equal(summed, x[1] + x[3])
    assert np.array_equal(joined, np.concatenate([x[1], x[3]], 1))
    assert np.array_equal(stacked, x[1::2])
    assert np.array_equal(sliced, x[3, 1])
    assert np.array_equal(scattered, summed[1])


def test_the_gradient_through_an_all_reduce_is_lost_in_silence_beside_a_residual():
    grad, x = normal(2, 3), normal(2, 3)
    _, dx = run(both_passes(lambda x: x + collectives.replicated_all_reduce(x * 5)), grad, x, replicas=2)
    assert np.array_equal(dx, grad)


def test_the_gradient_of_a_gather_is_not_summed_and_that_of_a_slice_is_gathered():
    wide, narrow = normal(2, 4), normal(2, 2)
    _, dx = run(both_passes(lambda x: collectives.replicated_all_gather(x)), wide, narrow, replicas=2)
    assert np.array_equal(dx, [wide[0, :2], wide[1, 2:]])
    _, dx = run(both_passes(lambda x: collectives.replicated_slice(x)), narrow, wide, replicas=2)
    assert np.array_equal(dx, [narrow.ravel()] * 2)


def test_autodiff_appends_activations_to_calls_that_exist():
    ir = popxl.Ir()
    with ir.main_graph:
        graph = ir.create_graph(lambda a, b: ops.gelu(a + b), zeros(2), zeros(2))
        forward = ops.call_with_info(graph, zeros(2), zeros(2))
        before = len(forward.outputs)
        info = autodiff(graph, grads_required=graph.inputs[::-1])
    assert (before, len(forward.outputs), len(graph.outputs)) == (1, 2, 2)
    assert [e.connection_type.name for e in info.expected_inputs] == ["FwdGrad", "Fwd"]
    assert tuple(e.fwd_tensor for e in info.expected_outputs) == graph.inputs[::-1]


@pytest.mark.parametrize(("transfers", "replicas", "leading"), [(1, 1, ()), (1, 4, (4,)), (3, 1, (3,)), (3, 2, (3, 2))])
def test_a_host_axis_of_size_one_is_absent(transfers, replicas, leading):
    ir = popxl.Ir(replication=replicas)
    ir.num_host_transfers = transfers
    with ir.main_graph:
        source, sink = popxl.h2d_stream((2, 5), f32), popxl.d2h_stream((2, 5), f32)
        for _ in range(transfers):
            ops.host_store(sink, -ops.host_load(source))
    x = normal(*leading, 2, 5)
    with popxl.Session(ir, "ipu_model") as session:
        assert np.array_equal(session.run({source: x})[sink], -x)


class Small:
    """An Ir of four replicas with a stream each way and two variables."""

    def __init__(self):
        self.ir = ir = popxl.Ir(replication=4)
        with ir.main_graph:
            self.w = popxl.variable(np.zeros((2, 3)), replica_grouping=ir.replica_grouping(stride=2))
            self.each = popxl.variable(np.zeros(3), retrieval_mode="all_replicas")
            self.source, self.sink = popxl.h2d_stream((3,), f32), popxl.d2h_stream((3,), f32)
            self.x = ops.host_load(self.source)
            ops.host_store(self.sink, self.x + self.w + self.each)
        self.session = popxl.Session(ir, "ipu_model")

    def run(self, data):
        with self.session:
            return self.session.run({self.source: data})[self.sink]


def test_variables_are_written_and_read_by_group():
    small, data = Small(), normal(2, 3)
    assert (small.w.shape, small.w.shape_on_host, small.w.dtype) == ((3,), (2, 3), f32)
    small.session.write_variable_data(small.w, data)
    assert np.array_equal(small.run(np.zeros((4, 3))), data[[0, 1, 0, 1]])
    assert np.array_equal(small.session.get_tensor_data(small.w), data)
    assert small.session.get_tensor_data(small.each).shape == (4, 3)
    assert small.session.get_tensors_data(variable for variable in [small.w]) == {}


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (ValueError, lambda s: s.session.run({s.source: normal(4, 3)})),
        (ValueError, lambda s: s.session.__enter__().run({})),
        (ValueError, lambda s: s.run(normal(3))),
        (ValueError, lambda s: s.run(normal(4, 2))),
        (PE, lambda s: s.run(normal(4, 3, dtype=np.float16))),
        (TypeError, lambda s: s.session.write_variable_data(s.w, np.zeros((2, 3)))),
        (TypeError, lambda s: s.session.write_variable_data(s.x, normal(3))),
        (ValueError, lambda s: s.session.write_variable_data(s.w, normal(4, 3))),
        (NotImplementedError, lambda s: s.session.write_variable_data(s.each, normal(3))),
        (TypeError, lambda s: s.session.get_tensor_data(s.x)),
        (RuntimeError, lambda s: setattr(s.ir, "replication_factor", 2)),
        (ValueError, lambda s: popxl.Session(s.ir, "cpu")),
        (ValueError, lambda s: popxl.Session(s.ir, "gpu")),
        (RuntimeError, lambda s: popxl.Session(s.ir, "ipu_hw")),
        (RuntimeError, lambda s: popxl.Session(popxl.Ir(), "cpu")),
        (RuntimeError, lambda s: s.x + s.x),
    ],
)
def test_a_session_raises_what_popxls_does(error, misuse):
    small = Small()
    with pytest.raises(error) as raised:
        misuse(small)
    assert raised.type is error


def double(ir, x):
    return ir.create_graph(lambda t: t * 2, x)


def differentiate(function):
    return lambda ir, x: both_passes(function)(ir, ops.call(ir.create_graph(function, x), x)[0], x)


def regroup(ir, x):
    ir.replication_factor = 2
    group = ir.replica_grouping()
    ir.replication_factor = 4
    return [collectives.replicated_all_reduce(x, group=group)]


def misuse_in_main_graph(function):
    run(function, normal(4, 2, 3), replicas=4)


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (ValueError, lambda ir, x: ir.replica_grouping(stride=3)),
        (ValueError, lambda ir, x: ir.replica_grouping(group_size=5)),
        (PE, regroup),
        (ValueError, lambda ir, x: popxl.dtype.as_dtype(torch.bfloat16)),
        (PE, lambda ir, x: [ops.cast(x, popxl.float64)]),
        (PE, lambda ir, x: x + zeros(3, dtype=f16)),
        (PE, lambda ir, x: x + zeros(2)),
        (PE, lambda ir, x: x @ x),
        (TypeError, lambda ir, x: ops.matmul(x, np.ones((3, 3)))),
        (ValueError, lambda ir, x: ops.matmul(x, zeros(3, 3), partials_type=popxl.int32)),
        (TypeError, lambda ir, x: list(x)),
        (TypeError, lambda ir, x: x.reshape(3, 2)),
        (ValueError, lambda ir, x: x.reshape((0, 6))),
        (ValueError, lambda ir, x: x.reshape((-1, -1))),
        (PE, lambda ir, x: x.reshape((4, -1))),
        (TypeError, lambda ir, x: x.transpose(0, 1)),
        (ValueError, lambda ir, x: x.transpose((0, 2))),
        (PE, lambda ir, x: zeros(2, 3, 4).transpose((1, 0))),
        (TypeError, lambda ir, x: x[...]),
        (ValueError, lambda ir, x: x[..., 0]),
        (TypeError, lambda ir, x: x[None]),
        (ValueError, lambda ir, x: x[-1]),
        (TypeError, lambda ir, x: ops.concat([x, zeros(2, 3, dtype=f16)])),
        (PE, lambda ir, x: ops.concat([x, zeros(2, 2)])),
        (ValueError, lambda ir, x: ops.split(x, 2, 1)),
        (PE, differentiate(lambda t: ops.split(t, 3, 1)[0])),
        (PE, differentiate(lambda t: collectives.replicated_all_reduce(t))),
        (PE, differentiate(lambda t: collectives.replicated_reduce_scatter(t))),
        (ValueError, lambda ir, x: collectives.replicated_all_reduce(x, "sum")),
        (ValueError, lambda ir, x: collectives.replicated_slice(x)),
        (ValueError, lambda ir, x: ir.create_graph(lambda: popxl.variable(np.zeros(2)))),
        (PE, lambda ir, x: popxl.variable(np.zeros((3, 2)), replica_grouping=ir.replica_grouping(group_size=1))),
        (ValueError, lambda ir, x: popxl.variable(np.zeros(2), retrieval_mode="all")),
        (ValueError, lambda ir, x: ops.host_store(popxl.d2h_stream((3, 2), f32), x)),
        (ValueError, lambda ir, x: ops.host_store(popxl.d2h_stream((2, 3), f16), x)),
        (ValueError, lambda ir, x: ir.create_graph(lambda t: t + x, x)),
        (ValueError, lambda ir, x: ir.create_graph(lambda t: {"y": t}, x)),
        (ValueError, lambda ir, x: ops.call(double(ir, x))),
        (ValueError, lambda ir, x: ops.call(double(ir, x), x, x)),
        (ValueError, lambda ir, x: ops.call(g := double(ir, x), x, inputs_dict={g.inputs[0]: x})),
        (PE, lambda ir, x: ops.call(double(ir, x), zeros(3, 2))),
        (PE, lambda ir, x: autodiff(double(ir, x), grads_required=[x])),
        (PE, lambda ir, x: autodiff(ir.create_graph(lambda a, unused: a * 2, x, x))),
        (TypeError, lambda ir, x: autodiff(double(ir, x)).inputs_dict(ops.call_with_info(double(ir, x), x))),
    ],
)
def test_a_graph_raises_what_popxls_does(error, misuse):
    with pytest.raises(error) as raised:
        misuse_in_main_graph(misuse)
    assert raised.type is error
    # A misuse that was accepted would fail later, in `run` itself.
    assert raised.traceback[-1].name != "run" or raised.traceback[-1].path.name != "test_ipu_emulator.py"


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("popxl.ops.layer_norm", lambda ir, x: ops.layer_norm),
        ("popxl.ops.relu", lambda ir, x: hasattr(ops, "relu")),
        ("popxl.ops.gelu_", lambda ir, x: ops.gelu_),
        ("popxl.ops.collectives.all_reduce", lambda ir, x: collectives.all_reduce),
        ("popxl.float8_143", lambda ir, x: popxl.float8_143),
        ("popxl.remote_buffer", lambda ir, x: popxl.remote_buffer),
        ("popxl.transforms.decompose_sum", lambda ir, x: popxl.transforms.decompose_sum),
        ("Tensor.reshape_", lambda ir, x: x.reshape_),
        ("Ir.dot_checkpoint", lambda ir, x: ir.dot_checkpoint),
        ("enableOutlining", lambda ir, x: setattr(ir._pb_ir.getSessionOptions(), "enableOutlining", True)),
        ("+=", lambda ir, x: x.__iadd__(1)),
        ("**", lambda ir, x: x**2),
        ("Indexing with a tensor", lambda ir, x: x[np.array([0])]),
        ("The empty", lambda ir, x: x[:, 3:]),
        ("'mul'", lambda ir, x: collectives.replicated_all_reduce(x, "mul")),
        ("negative axis", lambda ir, x: collectives.replicated_all_gather(x, -1)),
        ("drops a later axis", lambda ir, x: collectives.replicated_slice(zeros(2, 4, 3), 1)),
        ("num_host_transfers=2", lambda ir, x: setattr(ir, "num_host_transfers", 2) or [x]),
    ],
)
def test_what_is_outside_the_subset_is_rejected_by_name(name, use):
    with pytest.raises(NotEmulated, match="outside the subset") as raised:
        misuse_in_main_graph(use)
    assert name in str(raised.value)


def test_importing_the_emulator_provides_no_popxl():
    assert all(sys.modules.get(name) is not module for name, module in MODULES.items())
