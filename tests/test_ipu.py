"""The IPU backend, on its emulator."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import parity
import parity_ipu
from parity import Sharded
from parity.search.item import Item, Settings
from parity_ipu import IPU, Graph, Program

SUITES = Path(__file__).parents[1] / "suites"
SUMS = ["output", "grad(input)"]
COLUMN = {"weight": Sharded(-1), "bias": Sharded(0), "output": Sharded(-1)}
SIZES = {"batch": 2, "seq": 5, "heads": 4, "head_size": 6, "rotary_dim": 4, "hidden": 6, "inner": 8}
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


def emulator(shards=4, **options):
    return IPU(shards, "emulator", **options)


def graph(name, **options):
    return Graph(f"ipu_graphs.py:{name}", **options)


def transposed(state):
    return {name: weight.t() for name, weight in state.items()}


def wrong(result):
    """The tensors that each check found wrong."""
    assert result.status == "failed", result
    found = {}
    for comparison in result.failure.comparisons:
        found.setdefault(comparison.check, set()).add(comparison.tensor)
    return found


@pytest.fixture
def linear(run):
    """Runs a candidate for nn.Linear on one example."""

    def linear(candidate, dims=None, inputs="rows hidden", bias=True, **options):
        options = {"backend": emulator(), "weights": transposed, "examples": 1} | options
        dims = {"rows": 3, "hidden": 8, "out": 12} | (dims or {})
        return run(
            lambda hidden, out: nn.Linear(hidden, out, bias), candidate, parity.normal(inputs), dims=dims, **options
        )

    return linear


@pytest.fixture
def gptj(tmp_path):
    """Runs a shipped case on one example, with an `edit` to its PopXL file or other options for its Graph."""
    suites = pytest.importorskip("test_gptj_ipu")

    def gptj(layer, dtype=torch.float32, backend=None, edit=("", ""), sizes=(), **options):
        source, file = (SUITES / "gptj_popxl.py").read_text(), tmp_path / "graphs.py"
        assert edit[0] in source
        file.write_text(source.replace(*edit))
        suite = suites.self_attention if layer == "attention" else suites.feed_forward
        case, backend = suite.cases[0], backend or emulator()
        then = f"{file}:mlp_bias" if layer == "mlp" else None
        options = {"all_reduce": SUMS, "then": then, "export": case.candidate.export} | options
        case = replace(case, candidate=Graph(f"{file}:{layer}", **options))
        small = parity.Suite([case], dims={n: (SIZES | dict(sizes))[n] for n in suite.dims}, backends=[backend])
        return small.run(Item("gptj", "gptj", case, backend, dtype), Settings(timeout=60, examples=1))

    gptj.suites = suites
    return gptj


@both_dtypes
@pytest.mark.parametrize("layer", ["attention", "mlp"])
def test_the_layers_that_faults_are_planted_in_pass_all_four_checks(gptj, layer, dtype):
    result = gptj(layer, dtype)
    assert (result.status, result.checks) == ("passed", ["forward", "backward", "replicas", "round_trip"])
    assert result.details["session_options"]["partialsTypeMatMuls"] == "float"


@both_dtypes
def test_no_rotary_embedding_fails(gptj, dtype):
    assert wrong(gptj("attention", dtype, edit=("rotate(t, rotary_dim)", "t")))["forward"] == {"output"}


@both_dtypes
def test_a_wrong_rotary_dim_in_the_export_fails_only_the_round_trip(gptj, dtype):
    def export(variables, heads, head_size):
        return gptj.suites.attention_to_hf(variables, heads, head_size, rotary_dim=head_size)

    result = gptj("attention", dtype, export=export)
    assert wrong(result) == {"round_trip": {"output"}}
    assert "the exported model does not give this. It has the right weights, so check its config." in str(result)


@both_dtypes
@pytest.mark.parametrize("layer", ["attention", "mlp"])
def test_no_all_reduce_of_the_input_gradient_fails(gptj, layer, dtype):
    assert wrong(gptj(layer, dtype, all_reduce=["output"])) == {
        "backward": {"grad(input)"},
        "replicas": {"grad(input)"},
    }


@both_dtypes
def test_a_bias_added_on_every_shard_fails(gptj, dtype):
    edit = '@ weights["fc_out.weight"]', '@ weights["fc_out.weight"] + weights["fc_out.bias"]'
    assert wrong(gptj("mlp", dtype, edit=edit, then=None)) == {"forward": {"output"}}


@both_dtypes
def test_one_replica_that_differs_in_the_last_bit_fails_only_replicas(gptj, dtype):
    own = f"ops.collectives.replicated_slice(popxl.constant([1, 1, {1 + torch.finfo(dtype).eps}, 1], output.dtype))"
    result = gptj("mlp", dtype, edit=("return output +", f"return output * {own} +"))
    assert set(wrong(result)) == {"replicas"}
    assert [c.ranks for c in result.failure.comparisons if c.tensor == "output"] == [[2]]


def test_a_softmax_over_the_wrong_axis_fails(gptj):
    assert "forward" in wrong(gptj("attention", edit=("axis=-1", "axis=2")))


@pytest.mark.parametrize(
    ("export", "check", "words"),
    [
        (lambda variables: transposed(variables) | {"extra": torch.ones(1)}, "exported state dict", "Unexpected key"),
        (lambda variables: {"weight": variables["weight"].t()}, "exported state dict", "Missing key"),
        (lambda variables: variables | {"weight": variables["weight"][:2]}, "exported state dict", "size mismatch"),
        (lambda variables: variables, "output", "It differs from the reference in weight."),
    ],
)
def test_an_export_is_loaded_strictly_and_must_agree(linear, export, check, words):
    result = linear(graph("linear", export=export), {"out": 8})
    assert wrong(result) == {"round_trip": {check}}
    assert words in str(result)


def test_half_partials_widen_only_the_float16_budget(gptj):
    backend, sizes = emulator(1, partials="half"), {"inner": 2048, "seq": 2}
    half, single = gptj("mlp", torch.float16, backend, sizes=sizes), gptj("mlp", torch.float32, backend)
    assert (half.status, half.notes) == ("passed", ["Declared noise widened the budget: accumulate=float16."])
    assert (single.status, single.notes) == ("passed", [])
    edit = (
        'ops.gelu(x @ weights["fc_in.weight"] + weights["fc_in.bias"]) @ weights["fc_out.weight"]',
        'ops.matmul(ops.gelu(x @ weights["fc_in.weight"] + weights["fc_in.bias"]), weights["fc_out.weight"], '
        "partials_type=popxl.float16)",
    )
    undeclared = gptj("mlp", torch.float16, emulator(1), edit=edit, sizes=sizes)
    assert "forward" in wrong(undeclared)
    assert "precision_only" in [finding.kind for finding in undeclared.failure.findings]


@pytest.mark.parametrize(
    ("candidate", "layout", "dims"),
    [
        (graph("linear"), {}, {}),
        (graph("linear", all_reduce=["grad(input)"]), COLUMN, {}),
        (graph("linear"), COLUMN | {"grad(input)": parity.Partial()}, {}),
        (graph("linear", all_reduce=["grad(input)"]), dict.fromkeys(COLUMN, Sharded(-1, uneven="pad")), {"out": 7}),
        (graph("gathered", all_reduce=["grad(input)"]), {"weight": Sharded(-1), "bias": Sharded(0)}, {}),
        (
            graph("product", all_reduce=["output"], then="ipu_graphs.py:add_bias"),
            {"input": Sharded(-1), "weight": Sharded(0)},
            {},
        ),
        (
            graph("linear", all_reduce=["grad(weight)", "grad(bias)"]),
            dict.fromkeys(["input", "output"], Sharded(0)),
            {"rows": 8},
        ),
    ],
    ids=["replicated", "column", "summed on the host", "padded", "gathered", "row", "data parallel"],
)
def test_the_layouts_of_tensor_parallelism_apply(linear, candidate, layout, dims):
    result = linear(candidate, dims, layout=layout)
    assert (result.status, result.notes) == ("passed", [])
    assert {"forward", "backward", "round_trip"} <= set(result.checks)


class Gated(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.gain, self.up, self.down = (
            nn.Parameter(torch.ones(hidden)),
            nn.Linear(hidden, 8, False),
            nn.Linear(8, hidden, False),
        )

    def forward(self, x, scale, shift, power):
        hidden = nn.functional.gelu(self.up(x * self.gain + shift) * scale, approximate="tanh")
        return self.down(hidden) + x * self.gain, x * power


def test_several_inputs_and_outputs_with_a_residual_after_the_sum(run):
    def check(all_reduce):
        return run(
            Gated,
            graph("gated", all_reduce=["output.mixed", "output.doubled", *all_reduce], then="ipu_graphs.py:residual"),
            (parity.normal("rows hidden"), parity.normal(""), parity.normal("hidden"), 2),
            dims={"rows": 3, "hidden": 5},
            backend=emulator(2),
            examples=1,
            weights=transposed,
            layout={"up": Sharded(-1), "down": Sharded(0)},
        )

    assert (result := check(["grad(input)", "grad(gain)"])).passed, result
    assert wrong(check(["grad(input)"]))["backward"] == {"grad(gain)"}


def test_a_tied_weight_is_one_variable(run):
    def tied(hidden):
        return nn.Sequential(*[nn.Linear(hidden, hidden, False)] * 2)

    result = run(tied, graph("twice", export=lambda variables: variables), backend=emulator(2), examples=2)
    assert (result.status, len(result.checks)) == ("passed", 4)


def test_integers_run_in_32_bits_and_must_fit(run):
    def check(largest):
        inputs = {"x": parity.normal("hidden"), "ids": torch.tensor([largest])}
        return run(
            lambda: lambda x, ids: (x * ids, ids + 1), graph("scaled_by_ids"), inputs, backend=emulator(), examples=1
        )

    assert check(7).status == "passed"
    assert "input.ids holds integers beyond 32 bits" in check(2**40).reason


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_check_takes_a_graph(dtype):
    def check(name):
        return parity.check(
            nn.Linear(4, 3), graph(name), torch.randn(2, 4), None, dtype, emulator(1), weights=transposed
        )

    assert (check("linear").status, check("linear").checks) == ("passed", ["forward", "backward"])
    assert wrong(check("product"))["backward"] == {"grad(bias)"}


def test_a_weight_that_the_graph_never_reads_is_named(linear):
    result = linear(graph("product"))
    assert wrong(result) == {"forward": {"output"}, "backward": {"grad(bias)"}, "round_trip": {"bias"}}
    assert "The Ir has nothing for the weights bias." in str(result)


def test_overflow_is_named_with_its_op(linear):
    result = linear(graph("overflowing"), dtype=torch.float16)
    assert "forward" in wrong(result)
    assert "sign of overflow" in str(result)
    assert "float16 overflow in mul at ipu_graphs.py" in result.describe()


def test_an_output_of_another_shape_or_dtype_fails(linear):
    assert [c.problem for c in linear(graph("transposed_output")).failure.comparisons] == ["shape"] * 4
    assert wrong(linear(graph("widened_output"), dtype=torch.float16)) == {"forward": {"output"}}
    assert linear(graph("widened_output"), dtype=torch.float16, noise=parity.Noise(output_dtype="float32")).passed


def own_ir(mistake=None, backend=None, dtype=torch.float16, **options):
    case = parity.Case(
        "own",
        lambda: nn.Linear(6, 8),
        Program("ipu_graphs.py:own_ir", export=lambda variables: transposed(variables)),
        parity.normal("2 3 6"),
        **{"weights": transposed, "layout": COLUMN} | options,
    )
    backend = backend or emulator()
    suite = parity.Suite([case], grid={"mistake": [mistake]}, backends=[backend])
    return suite.run(Item("own", "own", case, backend, dtype, {"mistake": mistake}), Settings(timeout=60, examples=1))


def test_a_users_own_ir_passes_and_fails():
    assert own_ir().checks == ["forward", "backward", "replicas", "round_trip"]
    assert own_ir(backend=emulator(1)).passed
    assert own_ir(checks=["forward"]).passed
    assert own_ir("partials", emulator(partials="half")).passed
    assert wrong(own_ir("unreduced"))["backward"] == {"grad(input)"}
    read = own_ir("empty accumulator").failure.comparisons
    assert [(c.tensor, c.problem, c.error) for c in read] == [("grad(bias)", "values", pytest.approx(1))]
    assert wrong(own_ir("inference")) == {"backward": {"grad(input)", "grad(weight)", "grad(bias)"}}


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("replicas", "The Ir has 1 replica(s) and 1 host transfer(s), but must have 4 and 1."),
        ("partials", "Say IPU(partials='half')"),
        ("dtype", "input is float32 in the Ir, but the case gives float16"),
        ("grouping", "The layout gives each shard its own weight"),
        ("unstored", "never stores to the stream of output"),
        ("name", "The case has no tensor 'x'. Known: input, weight"),
        ("unnamed", "The Ir names no stream for input"),
        ("kind", "output must be a DeviceToHostStream or a variable"),
        ("bare", "Return the Ir, and a dict"),
    ],
)
def test_a_mistake_in_a_users_own_ir_is_explained(mistake, words):
    result = own_ir(mistake)
    assert (result.status, words in result.reason) == ("error", True), result


def test_a_variable_that_cannot_be_written_is_still_read_from_each_replica(linear):
    def check(drift):
        program = Program("ipu_graphs.py:variable_of_each_replica")
        return linear(program, {"drift": drift}, bias=False, checks=["round_trip"])

    assert check(0).passed
    assert [c.ranks for c in check(1).failure.comparisons] == [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: IPU(0), "shards=0 must be a whole number"),
        (lambda: IPU(device="cpu"), "must be one of 'ipu_hw', 'ipu_model', 'emulator'"),
        (lambda: IPU(python=3.8), "python=3.8 must be the path"),
        (lambda: IPU(partials=torch.float16), "must be 'float' or 'half'"),
        (lambda: IPU(attach_timeout=0), "must be a positive number of seconds"),
        (lambda: Graph(transposed), "a file of its own that does not import torch"),
        (lambda: Graph("ipu_graphs.py"), "must name a file and a function"),
        (lambda: Program("absent.py:build"), f"There is no file {Path(__file__).parent / 'absent.py'}"),
        (lambda: graph("linear", all_reduce="output"), "must be a list of names"),
        (lambda: graph("linear", export="to_hf"), "must be a function"),
    ],
)
def test_bad_arguments_are_refused_where_they_are_given(make, words):
    with pytest.raises(parity.InvalidArgument) as raised:
        make()
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("candidate", "options", "words"),
    [
        (graph("lineer"), {}, "has no function 'lineer'. Did you mean 'linear'?"),
        (graph("mistyped"), {}, "weights has no 'wieght'. Known: weight, bias."),
        (graph("greedy"), {}, "greedy has the parameter 'width', which nothing provides"),
        (graph("nothing"), {}, "nothing returned no Tensor"),
        (graph("host_array"), {}, "returned a ndarray as output"),
        (graph("unemulated"), {}, "popxl.ops.layer_norm is outside the subset"),
        (graph("linear", all_reduce=["grad(x)"]), {}, "all_reduce names 'grad(x)', which matches no tensor"),
        (graph("linear", all_reduce=["output[1]"]), {}, "but the graph returns output."),
        (graph("linear"), {"layout": COLUMN, "dims": {"out": 7}}, "4 ranks do not divide the size 7"),
        (graph("linear"), {"layout": {"bias": Sharded(0, uneven="chunk")}, "dims": {"out": 7}}, "uneven='pad'"),
        (graph("linear"), {"backend": parity.Local()}, "only the backend parity_ipu.IPU can run"),
        (graph("linear", export=lambda variables: nn.Linear(8, 12)), {}, "Return a state dict, or (model, state_dict)"),
        (graph("linear", export=lambda state: state), {}, "has the parameter 'state', which nothing provides"),
        (graph("linear", export=lambda variables: variables["w"]), {}, "The export raised KeyError"),
        (graph("linear", export=lambda: (nn.Flatten(5), {})), {}, "The exported model raised IndexError"),
        (lambda hidden: nn.Linear(hidden, 12), {}, "The candidate is a Linear. On an IPU the candidate is a"),
        (graph("linear"), {"call": {"candidate": print}}, "call= cannot adapt PopXL code"),
        (lambda reference: reference, {}, "On an IPU the candidate is a"),
        (graph("linear"), {"backend": IPU(python="/absent/python")}, "/absent/python cannot be started"),
    ],
)
def test_bad_input_is_an_error_with_its_cause(linear, candidate, options, words):
    result = linear(candidate, **options)
    assert (result.status, words in result.reason) == ("error", True), result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dtypes_that_an_ipu_lacks_skip(linear, dtype):
    name = str(dtype).removeprefix("torch.")
    result = linear(graph("linear"), dtype=dtype)
    assert (result.status, result.reason) == ("skipped", f"the backend ipu has no {name}")
    native = parity.check(lambda x: x, graph("linear"), torch.ones(2, dtype=dtype), backend=emulator())
    assert (native.status, name in native.reason) == ("skipped", True)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dying", ["was killed by SIGKILL", "about to die"]),
        ("hanging", ["timed out after 1 s in building", "in hanging"]),
    ],
)
def test_a_worker_that_dies_or_hangs_is_an_error_and_is_replaced(linear, name, words):
    result = linear(graph(name), timeout=1)
    assert (result.status, [word in str(result) for word in words]) == ("error", [True, True]), result
    assert linear(graph("without_torch")).passed


@pytest.fixture
def sdk(tmp_path):
    """An interpreter with a `popxl` installed, whose Session first runs the given lines. It is the emulator."""

    def sdk(on_create="pass", on_attach="pass"):
        (tmp_path / "popxl.py").write_text(
            f"""
import os, sys, time
sys.path.append({str(Path(parity_ipu.__file__).parent / "device")!r})
import emulator
sys.modules.update(emulator.modules())
popxl = sys.modules["popxl"]

class Session(popxl.Session):
    def __init__(self, ir, device):
        {on_create}
        super().__init__(ir, "ipu_model")

    def __enter__(self):
        {on_attach}
        return super().__enter__()

popxl.Session, popxl.__version__ = Session, "stand-in"
"""
        )
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"\n')
        python.chmod(0o755)
        return python

    return sdk


@pytest.mark.parametrize("device", ["ipu_hw", "ipu_model"])
def test_without_the_sdk_a_real_device_skips_and_does_not_fall_back(linear, sdk, device, tmp_path):
    python = sdk()
    (tmp_path / "popxl.py").write_text("raise ImportError('libpoplar.so is missing')")
    assert linear(graph("linear"), backend=emulator(python=python)).passed
    result = linear(graph("linear"), backend=IPU(4, device, python=python))
    assert (result.status, result.emulated, result.examples) == ("skipped", False, 0)
    assert "cannot import popxl (ImportError: libpoplar.so is missing)" in result.reason


def test_the_emulator_leaves_an_installed_popxl_to_the_real_devices(linear, sdk, monkeypatch):
    python = sdk(on_create="assert device == 'ipu_hw'")
    monkeypatch.setenv("PARITY_POPXL_PYTHON", str(python))
    emulated, real = (linear(graph("linear"), backend=backend) for backend in (emulator(python=python), IPU()))
    assert (emulated.status, emulated.emulated, emulated.details.get("popxl")) == ("passed", True, None)
    assert (real.status, real.emulated, real.details["popxl"], real.device) == ("passed", False, "stand-in", "ipu_hw")


def test_a_machine_without_enough_ipus_skips(linear, sdk):
    python = sdk(on_create="raise RuntimeError('Failed to acquire device with 4 IPUs.')")
    result = linear(graph("linear"), backend=IPU(python=python))
    assert (result.status, "no IPUs for 4 replica(s)" in result.reason) == ("skipped", True)


def test_attaching_to_busy_ipus_has_its_own_deadline(linear, sdk):
    python = sdk(on_attach="print(os.getpid()); time.sleep(10000)")
    result = linear(graph("linear"), backend=IPU(python=python, attach_timeout=0.5), timeout=600, examples=5)
    assert (result.status, result.examples) == ("error", 1)
    assert "could be attached within 0.5 s" in result.reason
    assert not psutil.pid_exists(int(*result.logs.values()))


@both_dtypes
def test_the_worker_runs_on_python_38_without_torch(gptj, dtype):
    python = os.environ.get("PARITY_PYTHON38") or pytest.skip("PARITY_PYTHON38 names no Python 3.8 with NumPy")
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode
    backend = emulator(python=python, partials="half")
    for result in (gptj("attention", dtype, backend), gptj("mlp", dtype, backend), own_ir("partials", backend, dtype)):
        assert (result.status, len(result.checks)) == ("passed", 4), result
        assert (result.details["worker_python"][:4], result.details["worker_numpy"][:2]) == ("3.8.", "1.")
    assert "backward" in wrong(gptj("mlp", dtype, backend, all_reduce=["output"]))
    assert "outside the subset" in gptj("mlp", dtype, backend, edit=("ops.gelu", "ops.relu")).reason


def test_results_say_emulated_in_the_terminal_the_json_and_the_html(pytester, project):
    pytester.makepyfile(
        graphs="def double(x):\n    return x + x",
        test_it="""
        import parity, parity_ipu

        case = parity.Case("double", lambda: lambda x: x * 2, parity_ipu.Graph("graphs.py:double"), parity.normal("5"))
        suite = parity.Suite([case], backends=[parity_ipu.IPU(2, "emulator")], max_examples=1)
        """,
    )
    outcome = project()
    outcome.assert_outcomes(passed=1)
    outcome.stdout.fnmatch_lines(["ipu  1 emulated pass, on emulator*"])
    result = outcome.results["double[ipu2-emulator-float32]"]
    assert (result["backend"], result["device"], result["emulated"]) == ("ipu", "emulator", True)
    assert "emulated" in (pytester.path / "out" / "index.html").read_text()
