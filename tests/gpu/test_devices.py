"""The local backend on CUDA. These run alike on a GPU and on the stand-in."""

import copy
import os
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import parity
from parity import Local
from parity.trace.devices import cuda_is_emulated, dead_context
from parity_moe import MoE

CUDA = Local("cuda")
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def linear(hidden):
    return nn.Linear(hidden, 3)


def same(reference):
    return reference


@pytest.fixture
def cudnn():
    yield torch.backends.cudnn
    torch.backends.cudnn.allow_tf32 = True


def test_a_right_candidate_passes_and_a_wrong_one_fails(run):
    result = run(linear, same, backend=CUDA)
    assert (result.status, result.device, result.emulated) == ("passed", "cuda", cuda_is_emulated())
    assert run(linear, lambda reference: lambda x: reference(x) * 1.001, backend=CUDA).status == "failed"
    assert (run(linear, same).device, run(linear, same).emulated) == ("cpu", False)


@pytest.mark.parametrize("api", ["neither", "old", "new"])
@pytest.mark.parametrize("declared", [False, True])
def test_cudnn_uses_tf32_only_if_that_is_declared_whichever_api_was_used(run, cudnn, api, declared):
    if api == "old":
        cudnn.allow_tf32 = False
    elif api == "new":
        cudnn.conv.fp32_precision = "ieee"
    before, seen = (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision), set()

    def watched(reference):
        def call(x):
            seen.add((cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision))
            assert declared or not cudnn.allow_tf32
            return reference(x)

        return call

    assert run(linear, watched, backend=CUDA, noise=parity.Noise(tf32=declared), examples=1).passed
    assert seen == {before} if declared else "tf32" not in {precision for both in seen for precision in both}
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == before


def test_the_reference_never_uses_tf32(run, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    seen = set()

    def call(model, x):
        seen.update([torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision])
        return model(x)

    options = {"noise": parity.Noise(tf32=True), "reference_device": "cuda", "call": {"reference": call}}
    assert run(linear, same, backend=CUDA, examples=1, **options).passed
    assert (seen, torch.backends.cuda.matmul.fp32_precision) == ({"ieee"}, "tf32")


@two_cards
def test_every_card_is_seeded_and_gets_its_own_stream_back(run):
    drawn = []

    def drawing(reference):
        return lambda x: drawn.append(torch.rand((), device="cuda:1").item()) or reference(x)

    for seed in (1, 2):
        torch.cuda.manual_seed_all(seed)
        state = torch.cuda.get_rng_state(1)
        assert run(linear, drawing, backend=Local("cuda:0"), examples=1, vary=()).passed
        assert torch.equal(torch.cuda.get_rng_state(1), state)
    assert drawn[: len(drawn) // 2] == drawn[len(drawn) // 2 :]


class Tagged(nn.Parameter):
    pass


class OwnTo(nn.Linear):
    def __init__(self, hidden):
        super().__init__(hidden, 3)
        self.tables = [torch.arange(3.0)]

    def to(self, *args, **kwargs):
        self.tables[0] = self.tables[0].to(*args, **kwargs)
        return super().to(*args, **kwargs)

    def forward(self, x):
        return super().forward(x) + self.tables[0]


class OwnApply(nn.Linear):
    """Keeps its bias on the host, wherever the rest goes."""

    def __init__(self, hidden):
        super().__init__(hidden, 3)

    def _apply(self, change, recurse=True):
        self.weight.data = change(self.weight.data)
        return self

    def forward(self, x):
        assert self.bias.is_cpu
        return x @ self.weight.T + self.bias.to(x.device)


def with_a_subclass(hidden):
    layer = linear(hidden)
    layer.weight = Tagged(layer.weight.detach())
    return layer


def normed(hidden):
    return nn.Sequential(linear(hidden), nn.BatchNorm1d(3))


@pytest.mark.parametrize(
    ("reference", "candidate"), [(linear, with_a_subclass), (OwnTo, OwnTo), (linear, OwnApply), (normed, normed)]
)
def test_a_candidate_moves_as_module_to_would_move_it_and_comes_back(run, reference, candidate):
    result = run(reference, candidate, backend=CUDA, examples=2)
    assert result.passed, result
    plain, given = reference(4), candidate(4)
    given.load_state_dict(plain.state_dict())
    held = list(given.state_dict(keep_vars=True).values())
    result = parity.check(plain, given, torch.randn(5, 4), backend=CUDA)
    assert (result.status, "cuda" in result.device) == ("passed", True), result
    assert all(a is b and a.is_cpu for a, b in zip(held, given.state_dict(keep_vars=True).values(), strict=True))
    assert torch.equal(given.eval()(torch.ones(2, 4)), plain.eval()(torch.ones(2, 4)))


def test_statistics_that_moved_are_still_compared_after_the_call(run):
    def hasty(hidden):
        return nn.Sequential(linear(hidden), nn.BatchNorm1d(3, momentum=0.2))

    options = {"backend": CUDA, "train": True, "dims": {"rows": 6, "hidden": 4}, "examples": 1}
    assert run(normed, normed, **options).passed
    assert "running_mean after the call" in run(normed, hasty, **options).reason


def test_a_tensor_that_module_to_would_leave_behind_is_an_error_here_too(run):
    class Forgetful(OwnTo):
        to = nn.Linear.to

        def __init__(self, hidden):
            super().__init__(hidden)
            self.table = self.tables[0]

        def forward(self, x):
            return nn.Linear.forward(self, x) + self.table

    assert "same device" in run(OwnTo, Forgetful, backend=CUDA, examples=1).reason


def test_what_a_suite_captures_goes_back_to_the_cpu(run):
    table, shared = torch.randn(3), nn.LayerNorm(3).requires_grad_(False)

    def factory(hidden):
        layer = linear(hidden)
        return lambda x: shared(layer(x)) + table

    assert run(factory, same, backend=CUDA, redraw=False, examples=2).passed
    assert run(lambda: lambda x: x[:, :1] * table, lambda: lambda x: table * x[:, :1], backend=CUDA).passed
    assert (table.device.type, shared.weight.device.type) == ("cpu", "cpu")


@two_cards
def test_weights_on_the_first_card_reach_the_second_and_a_bare_cuda_means_the_second(run):
    def bare(hidden):
        layer, zeros = linear(hidden).to("cuda:0"), [torch.zeros(3, device="cuda")]
        assert zeros[0].device.index == 1
        return lambda x: layer(x) + zeros[0] + torch.zeros(3, device="cuda")

    result = run(linear, bare, backend=Local("cuda:1"), examples=1)
    assert (result.status, result.device, torch.cuda.current_device()) == ("passed", "cuda:1", 0), result


def test_a_result_says_where_the_tensors_really_were(run):
    result = run(linear, lambda hidden: linear(hidden).cuda(), examples=1)
    assert (result.status, result.device, result.emulated) == ("passed", "cuda:0", cuda_is_emulated())
    result = run(lambda: torch.sin, lambda: lambda x: x.cpu().sin(), backend=CUDA, examples=1)
    assert (result.status, result.device) == ("passed", "cpu")
    assert "The backend's device is cuda, but weights or outputs were on cpu." in result.notes


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_reference_on_the_gpu_gives_the_same_verdicts(run, device, dtype):
    seen = set()

    def call(model, x):
        seen.add(x.device.type)
        return model(x)

    options = {"backend": Local(device), "dtype": dtype, "reference_device": "cuda", "call": {"reference": call}}
    result = run(normed, same, examples=2, **options)
    assert (result.status, result.details["reference_device"], seen) == ("passed", "cuda:0", {"cuda"}), result
    assert result.emulated == cuda_is_emulated()
    wrong = run(normed, lambda reference: lambda x: reference(x) * 1.2, examples=1, **options)
    assert (wrong.status, bool(wrong.failure.findings)) == ("failed", True)


@pytest.mark.parametrize("reference_device", ["cpu", "cuda"])
def test_layers_are_judged_across_devices(run, reference_device):
    def deep(hidden):
        return nn.Sequential(nn.Linear(hidden, 16), nn.GELU(), nn.Linear(16, 16), nn.LayerNorm(16))

    def with_relu(reference):
        reference[1] = nn.ReLU()
        return reference

    options = {"backend": CUDA, "reference_device": reference_device, "dtype": torch.bfloat16, "examples": 1}
    options |= {"layers": True, "dims": {"rows": 8, "hidden": 8}}
    result = run(deep, same, **options)
    assert (result.status, "layers" in result.checks) == ("passed", True), result
    assert run(deep, with_relu, **options).status == "failed"


def test_check_puts_its_reference_back():
    model = normed(4)
    result = parity.check(model, copy.deepcopy(model), torch.randn(5, 4), reference_device="cuda")
    assert (result.status, result.device, result.details["reference_device"]) == ("passed", "cpu", "cuda:0")
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"cpu"}


def test_a_reference_on_the_gpu_follows_routes_and_names_wrong_ones(run):
    from moe_layers import DenseMoE, ScatterMoE

    def top_one(width, hidden, experts):
        return ScatterMoE(width, hidden, experts, 1)

    pair, dims = ({"x": parity.normal("40 width"), "y": parity.normal("40 width")},), {"width": 8, "hidden": 6}
    options = {"dims": dims | {"experts": 4, "top_k": 2}, "backend": MoE(), "reference_device": "cuda"}
    assert run(DenseMoE, ScatterMoE, pair, dtype=torch.bfloat16, **options).passed
    assert run(DenseMoE, top_one, pair, examples=1, **options).status == "failed"


def test_autocast_noise_follows_the_candidates_device(run):
    """CUDA's autocast narrows a product with a vector, and the CPU's does not."""

    def project(hidden):
        weight = nn.Parameter(torch.randn(hidden))
        return lambda x: torch.mv(x, weight)

    def narrowed(factor):
        return lambda reference: torch.autocast("cuda", torch.bfloat16)(lambda x: reference(x) * factor)

    options = {"backend": CUDA, "noise": parity.Noise(autocast=torch.bfloat16), "dims": {"rows": 32, "hidden": 32}}
    result = run(project, narrowed(1), examples=2, **options)
    assert (result.status, result.details["reference_device"]) == ("passed", "cuda:0"), result
    assert run(project, narrowed(1.2), examples=1, **options).status == "failed"
    assert run(project, narrowed(1), examples=1, reference_device="cpu", **options).status == "failed"


def test_dropout_against_a_cpu_reference_names_the_devices(run):
    def dropping(hidden):
        return nn.Sequential(nn.Linear(hidden, 32), nn.Dropout(0.5))

    options = {"backend": CUDA, "train": True, "examples": 1}
    result = run(dropping, same, **options)
    assert (result.status, "not repeatable" in result.reason) == ("inconclusive", False)
    assert "on cpu, and the candidate runs on cuda" in result.reason
    assert "reference_device='cuda'" in result.reason
    assert run(dropping, same, reference_device="cuda", **options).passed


class Recurrent(nn.RNN):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.5, self.training))


@pytest.mark.parametrize("reference_device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", [nn.RNN, Recurrent, nn.LSTM])
def test_an_rnn_in_eval_mode_has_a_backward_pass_and_no_dropout(run, kind, reference_device):
    if kind is nn.LSTM and cuda_is_emulated():
        pytest.skip("the stand-in has no LSTM")

    def as_cudnn_demands(rnn, _):
        assert rnn.training or not (torch.backends.cudnn.enabled and torch.is_grad_enabled() and rnn.bias_ih_l0.is_cuda)

    def rnn(hidden):
        layer = kind(hidden, 5, num_layers=2, dropout=0.5)
        layer.register_forward_pre_hook(as_cudnn_demands)
        return layer

    result = run(rnn, same, backend=CUDA, reference_device=reference_device, examples=2)
    assert (result.status, result.checks, torch.backends.cudnn.enabled) == ("passed", ["forward", "backward"], True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_simulated_rounding_never_hands_cuda_a_probability_above_one(run, dtype):
    def loss():
        return lambda p: F.binary_cross_entropy(p, torch.ones_like(p), reduction="sum")

    options = {"inputs": parity.uniform("64", 0.999, 1.0), "dims": {}, "dtype": dtype, "examples": 1}
    options |= {"backend": CUDA, "reference_device": "cuda"}
    # A mismatch is what makes the reference take rounding samples.
    assert run(loss, lambda reference: lambda p: reference(p) * 2, **options).status == "failed"
    assert dead_context() is None


@torch.library.custom_op("parity_tests::hungry", mutates_args=())
def hungry(x: torch.Tensor) -> torch.Tensor:
    if x.dtype == torch.float64:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 TiB.")
    return x * 3


def test_running_out_of_memory_in_float64_is_an_error(run):
    result = run(lambda: hungry, lambda: hungry, backend=CUDA, reference_device="cuda", checks=["forward"])
    assert (result.status, "There is no memory for the reference's" in result.reason) == ("error", True), result


@pytest.mark.parametrize(
    ("options", "shape", "what"),
    [
        ({"backend": CUDA}, (1, 1024), "The candidate has 1,049,600 parameters"),
        ({"reference_device": "cuda"}, (1, 1024), "The reference has 1,049,600 parameters"),
        ({"reference_device": "cuda"}, (2**16, 64), "gives a tensor of shape (65536, 64)"),
    ],
)
def test_gpu_memory_has_a_limit(run, monkeypatch, options, shape, what):
    monkeypatch.setenv("PARITY_LIMITS", "gpu_memory=5MB")
    dims = dict(zip(("rows", "hidden"), shape, strict=True))
    result = run(lambda hidden: nn.Linear(hidden, hidden), same, dims=dims, examples=1, **options)
    assert (result.status, what in result.reason, "of GPU memory" in result.reason) == ("error", True, True), result
    assert run(linear, same, examples=1, **options).passed


def out_of_range(reference):
    return lambda x: reference(x).index_select(1, torch.tensor([0, 1, 99], device=x.device))


@pytest.mark.parametrize(
    ("candidate", "reason"),
    [
        (out_of_range, "device-side assert"),
        (lambda reference: lambda x: os.kill(os.getpid(), signal.SIGSEGV), "was killed by SIGSEGV"),
    ],
)
def test_an_isolated_candidate_harms_only_its_own_item(run, candidate, reason):
    backend = Local("cuda", isolated=True)
    result = run(linear, candidate, backend=backend, dims={"rows": 2, "hidden": 3}, examples=1)
    assert (result.status, reason in result.reason) == ("error", True), result
    result = run(linear, same, backend=backend, examples=1)
    assert (result.status, result.device, dead_context()) == ("passed", "cuda", None)


def test_a_new_process_from_its_first_use_of_cuda_to_a_dead_context(pytester, project):
    pytester.makepyfile("""
        import parity, torch
        from torch import nn

        def case(name, candidate):
            return parity.Case(name, lambda: nn.Linear(4, 3), candidate, parity.normal("2 4"), vary=())

        def test_the_first_run_is_like_the_second():
            seen = []

            def late(x):
                seen.append((torch.rand((), device="cuda").item(), torch.backends.cudnn.conv.fp32_precision))
                return x.sin()

            torch.manual_seed(7)
            assert parity.check(torch.sin, torch.sin, torch.ones(3)) and not torch.cuda.is_initialized()
            for _ in range(2):
                assert parity.check(torch.sin, late, torch.ones(3), vary=())
            assert len(set(seen)) == 1 and seen[0][1] == "ieee"
            assert torch.cuda.initial_seed() == 7

        def asserting(reference):
            return lambda x: reference(x).index_select(1, torch.tensor([0, 1, 99], device=x.device))

        cases = [case("before", lambda reference: reference), case("kills", asserting)]
        cases += [case("after", lambda reference: reference)]
        first = parity.Suite(cases, max_examples=1)
        then = parity.Suite([case("cpu", lambda reference: reference)], backends=[parity.Local("cpu")], max_examples=1)
    """)
    outcome = project("--parity-device=cuda")
    outcome.assert_outcomes(passed=2, failed=3)
    by_case = {result["case"]: result for result in outcome.results.values()}
    before, kills, after, cpu = (by_case[name] for name in ("before", "kills", "after", "cpu"))
    assert (before["status"], before["device"]) == ("passed", "cuda")
    assert (kills["status"], kills["examples"], "is now dead" in kills["reason"]) == ("error", 1, True)
    assert (after["status"], "was dead before this item began" in after["reason"]) == ("inconclusive", True)
    assert (cpu["status"], "asks for cuda, but the candidate ran on cpu" in cpu["reason"]) == ("error", True)
