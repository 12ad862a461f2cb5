"""What a pass owes: whatever was not compared is waived, makes the pass partial, or keeps it from being one."""

import copy
import enum
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
import parity_tp
from parity.reports.terminal import summary
from parity.results.coverage import Gap, account_for

ROWS = {"args": (parity.normal("rows 16"),), "dims": {"rows": (2, 4)}}


def test_each_kind_of_gap_has_its_own_effect():
    def accounted(*gaps):
        result = copy.deepcopy(parity.check(torch.sin, torch.sin, torch.randn(3)))
        account_for(result, gaps)
        return result

    assert not accounted().is_partial
    waived = accounted(Gap.waived("a"), Gap.waived("b"))
    assert (waived.passed, waived.is_partial, waived.notes) == (True, False, ["Ignored, as asked: a, b."])
    partial = accounted(Gap.unavailable("a", "it has none"))
    assert (partial.passed, partial.not_checked) == (True, {"a": "it has none"})
    assert "1 partial pass" in "".join(text for line in summary([partial], 80) for text, _ in line)
    undecided = accounted(Gap.undecided("a", "it is odd", "Say ignore=."))
    assert undecided.status == "inconclusive"
    assert undecided.reason.endswith("a could not be judged, since it is odd. Say ignore=.")


class Verdict:
    def __init__(self, word):
        self.word = word


def test_an_output_that_cannot_be_looked_into_is_no_pass_until_it_is_waived():
    sides, x = (lambda x: (x.sin(), Verdict("yes")), lambda x: (x.sin(), Verdict("no"))), torch.randn(3)
    result = parity.check(*sides, x)
    assert (result.status, "ignore=" in result.reason) == ("inconclusive", True)
    assert parity.check(*sides, x, ignore=["output[1]"]).notes == ["Ignored, as asked: output[1]."]
    mode = enum.Enum("Mode", "ON OFF")
    assert parity.check(lambda x: (x.sin(), mode.ON), lambda x: (x.sin(), mode.ON), x).passed
    assert parity.check(lambda x: (x.sin(), mode.ON), lambda x: (x.sin(), mode.OFF), x).status == "failed"


def test_running_statistics_that_the_candidate_does_not_keep_are_no_pass():
    norm, x = nn.BatchNorm1d(4, affine=False), torch.randn(8, 4)

    def forgetful(x):
        return F.batch_norm(x, None, None, training=True)

    result = parity.check(norm, forgetful, x, train=True)
    assert (result.status, "running_mean after the call" in result.reason) == ("inconclusive", True), result
    assert parity.check(norm, forgetful, x, train=True, ignore=["running_*", "num_batches_tracked"]).passed


def test_a_step_function_that_no_check_would_call_is_refused():
    with pytest.raises(parity.InvalidArgument, match="only if checks names them"):
        parity.check(torch.sin, torch.sin, torch.randn(3), step=lambda *_: None)


def raising(error):
    def guard(x):
        raise error

    return guard


def asserting(x):
    assert x.abs().max() <= 50, "the table ends at 50"


@pytest.mark.parametrize("isolated", [False, True], ids=["here", "in a worker"])
@pytest.mark.parametrize(
    ("on_large_values", "is_refusal"),
    [
        (raising(ValueError("values above 50 are not supported")), True),
        (raising(NotImplementedError()), True),
        (asserting, True),
        (raising(IndexError("index 9031 is out of bounds")), False),
        (raising(RuntimeError("CUDA error: misaligned address")), False),
        (lambda x: torch.zeros(50)[x.abs().long()], False),
        (lambda x: math.log(0), False),
        (lambda x: torch.distributions.Normal(x * torch.nan, 1, validate_args=True), False),
    ],
    ids=["ValueError", "not implemented", "assert", "IndexError", "CUDA", "lookup", "domain", "inside torch"],
)
def test_only_a_deliberate_refusal_of_hard_values_is_no_crash(on_large_values, is_refusal, isolated):
    def kernel(x):
        if x.abs().max() > 50:
            on_large_values(x)
        return x.softmax(-1)

    result = parity.check(lambda x: x.softmax(-1), kernel, backend=parity.Local(isolated=isolated), **ROWS)
    if is_refusal:
        assert result.passed, result
        assert "calls with input values in the hundreds" in "".join(result.not_checked)
        assert "large values" not in result.variations
    else:
        assert (result.status, "have it raise a ValueError" in result.reason) == ("error", True), result


def test_a_view_that_torch_refuses_is_a_refusal_of_strides():
    result = parity.check(lambda x: x.reshape(-1).sin(), lambda x: x.view(-1).sin(), **ROWS)
    assert result.passed, result
    assert "calls with inputs that are transposed in memory" in "".join(result.not_checked)


def test_a_cache_that_crashes_at_another_size_is_an_error(run):
    def cached():
        tables = []

        def kernel(x):
            tables[:] = tables or [torch.ones(len(x), 1)]
            return torch.cat([x, tables[0]], 1)

        return kernel

    result = run(lambda: lambda x: F.pad(x, (0, 1), value=1), cached, examples=12)
    assert (result.status, "on a second call" in result.reason) == ("error", True), result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_a_dtype_every_layout_that_is_listed_reaches_the_candidate(dtype):
    layer, seen = nn.Linear(16, 4).to(dtype), set()

    def candidate(x):
        seen.add((x.stride(), x.storage_offset()))
        return layer(x)

    result = parity.check(layer, candidate, parity.normal("3 16"), max_examples=30)
    layouts = {"transposed": ((1, 3), 0), "sliced": ((32, 1), 16), "expanded": ((0, 1), 0), "offset": ((16, 1), 3)}
    assert {how for how in layouts if f"{how} inputs" in result.variations} == layouts.keys()
    assert seen >= {*layouts.values()}


def test_a_scalar_is_not_said_to_have_had_strides():
    result = parity.check(torch.sin, torch.sin, parity.normal(""))
    assert result.passed
    assert not [feature for feature in result.variations if feature.endswith(" inputs")]


class OwnDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


@pytest.mark.parametrize(
    ("module", "is_said"),
    [
        (nn.Dropout(0.1), True),
        (nn.BatchNorm1d(8), True),
        (OwnDropout(), True),
        (nn.TransformerEncoderLayer(8, 2, 8), True),
        (nn.Dropout(0.0), False),
        (nn.LayerNorm(8), False),
    ],
    ids=["dropout", "batch norm", "functional", "attention", "no dropout", "layer norm"],
)
def test_the_result_says_when_eval_mode_has_left_something_out(module, is_said):
    model, x = nn.Sequential(nn.Linear(8, 8), module), torch.randn(6, 8)
    assert ("Checked in eval mode" in str(parity.check(model, copy.deepcopy(model), x))) == is_said
    assert "eval mode" not in str(parity.check(model, copy.deepcopy(model), x, train=True))


@pytest.mark.parametrize("switch", ["old", "new", "inherited"])
def test_the_reference_multiplies_in_full_precision_and_the_switches_are_put_back(switch, request):
    onednn, seen = torch.backends.mkldnn, set()

    def reset():
        torch.set_float32_matmul_precision("highest")
        for one in (torch.backends, torch.backends.cuda.matmul, onednn.matmul, onednn.conv):
            one.fp32_precision = "none"

    def reference(x):
        seen.update({onednn.matmul.fp32_precision, onednn.conv.fp32_precision})
        seen.update({torch.get_float32_matmul_precision()} if switch == "old" else ())
        return x.sin()

    request.addfinalizer(reset)
    reset()
    if switch == "old":
        torch.set_float32_matmul_precision("medium")
    else:
        (onednn.conv if switch == "new" else torch.backends).fp32_precision = "bf16"
    before = onednn.matmul.fp32_precision, onednn.conv.fp32_precision
    assert "bf16" in before
    assert parity.check(reference, torch.sin, torch.randn(3)).passed
    assert seen <= {"ieee", "none", "highest"}
    assert (onednn.matmul.fp32_precision, onednn.conv.fp32_precision) == before
    if switch == "inherited":
        torch.backends.fp32_precision = "ieee"
        assert onednn.conv.fp32_precision == "ieee"


def with_own_mesh(reference):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    return parallelize_module(reference, init_device_mesh("cpu", (2,)), {"typo": ColwiseParallel()})


def only_replicated(reference, mesh):
    from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor

    def fed(_, inputs, mesh):
        return distribute_tensor(inputs[0].detach(), mesh, [Replicate()], src_data_rank=None)

    return distribute_module(reference, mesh, input_fn=fed, output_fn=lambda _, output, mesh: output.to_local())


def test_ranks_that_shard_nothing(run):
    def checked(candidate, **options):
        backend = parity_tp.TensorParallel(2)
        return run(lambda hidden: nn.Linear(hidden, 4), candidate, backend=backend, checks=["forward"], **options)

    for candidate in (with_own_mesh, only_replicated):
        result = checked(candidate)
        assert (result.status, "sharded execution" in result.reason) == ("inconclusive", True), result
    assert not checked(with_own_mesh, layout={"output": parity.Replicated()}).is_partial
    plain = checked(lambda reference: reference)
    assert (plain.passed, [*plain.not_checked]) == (True, ["sharded execution"])
