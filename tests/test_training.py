"""`parity.Training`: correct loops pass, planted faults fail at their stage, and the user's objects are left alone."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
from torch.optim.swa_utils import AveragedModel

import parity
from benchmarks.catalog import training as catalog
from benchmarks.verdicts import run_training
from parity_tp import TensorParallel


def network():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def batch():
    return torch.randn(8, 6), torch.randn(8, 3)


def adamw(model, lr=1e-2, **options):
    return torch.optim.AdamW(model.parameters(), lr, **options)


def step(model, optimizer, x, y, scale=1.0):
    loss = F.mse_loss(model(x), y)
    (loss * scale).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def trained(optimizer=adamw, candidate_step=None, *, reference=(adamw, step), model=None, args=None, **options):
    """Checks a loop against the `reference` one, on two copies of one model."""
    model = model or network()
    resuming = {key: options.pop(key) for key in ("steps", "resume", "save", "load") if key in options}
    training = parity.Training(
        {"reference": reference[0], "candidate": optimizer},
        {"reference": reference[1], "candidate": candidate_step or reference[1]},
        **resuming,
    )
    candidate = options.pop("candidate", None) or copy.deepcopy(model)
    return parity.check(model, candidate, args or batch(), training=training, **options)


def diagnosis(result):
    assert result.status == "failed", result
    return " ".join(finding.text for finding in result.failure.findings)


@pytest.mark.parametrize("change", catalog.REWRITES, ids=lambda change: change.name)
def test_a_correct_rewrite_passes(change):
    # The two precisions take turns, since the benchmark runs them all.
    _, result = run_training(change.entry(autocast=bool(catalog.REWRITES.index(change) % 2)).name, 1, 0)
    assert result.passed, result
    assert result.checks == ["training"]


@pytest.mark.parametrize("change", catalog.FAULTS, ids=lambda change: change.name)
def test_a_fault_is_found_at_its_stage(change):
    _, result = run_training(change.entry(autocast=bool(catalog.FAULTS.index(change) % 2)).name, 1, 0)
    assert result.status == "failed", result
    assert result.failure.findings[0].kind == f"training_{change.stage}"


def test_the_update_is_judged_and_not_the_weight():
    slow = functools.partial(adamw, lr=1e-4)
    assert trained(slow, reference=(slow, step)).detection_floor < 0.01
    text = diagnosis(trained(functools.partial(adamw, lr=1.02e-4), reference=(slow, step)))
    assert "step 1, at the update" in text
    assert "1.02 times too large" in text
    assert "lr=0.000102 (expected 0.0001)" in text


def test_adam_does_not_hide_the_scale_of_the_gradients():
    text = diagnosis(trained(candidate_step=functools.partial(step, scale=3.0)))
    assert "at the gradient: the gradients are 3 times too large" in text


def test_a_gradient_of_pure_noise_raises_no_alarm():
    """A bias before a batch norm has no gradient in theory, and Adam makes a full step of what rounding leaves."""

    def reversed_rows(model, optimizer, x, y):
        return step(model, optimizer, x.flip(0), y.flip(0))

    keen = functools.partial(adamw, eps=1e-12)
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
    result = trained(keen, reversed_rows, reference=(keen, step), model=model)
    assert result.passed, result
    assert "buffer(1.running_mean) in step 3" in [tensor.tensor for tensor in result.tensors]


def test_buffers_are_compared():
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))
    other = copy.deepcopy(model)
    other[1].momentum = 0.2
    assert "at the buffers: 1.running_mean" in diagnosis(trained(model=model, candidate=other))


def test_a_loop_without_a_torch_optimizer_is_judged_by_its_updates():
    def by_hand(model, state, x, y, rate=1e-2):
        F.mse_loss(model(x.flip(0)), y.flip(0)).backward()
        state["step"] = count = state.get("step", 0) + 1
        with torch.no_grad():
            for weight in model.parameters():
                mean, square = state.get(weight, (0, 0))
                state[weight] = mean, square = 0.9 * mean + 0.1 * weight.grad, 0.999 * square + 0.001 * weight.grad**2
                weight -= rate * (
                    mean / (1 - 0.9**count) / ((square / (1 - 0.999**count)).sqrt() + 1e-8) + weight / 100
                )
        model.zero_grad()

    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
    result = trained(lambda model: {}, by_hand, model=model)
    assert result.passed, result
    assert any("judged by their updates alone" in note for note in result.notes)
    assert "at the update" in diagnosis(trained(lambda model: {}, functools.partial(by_hand, rate=1.1e-2), model=model))


@pytest.mark.parametrize(
    "make",
    [
        lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, foreach=True),
        lambda model: torch.optim.Adafactor(model.parameters()),
        lambda model: torch.optim.RMSprop(model.parameters()),
        lambda model: torch.optim.Muon([weight for weight in model.parameters() if weight.ndim == 2], 0.02),
        functools.partial(adamw, fused=True),
        functools.partial(adamw, amsgrad=True, foreach=True),
    ],
    ids=["sgd", "adafactor", "rmsprop", "muon", "fused", "amsgrad"],
)
def test_any_optimizer_can_be_the_reference(make):
    def twice_as_fast(model):
        optimizer = make(model)
        optimizer.param_groups[0]["lr"] *= 2
        return optimizer

    result = trained(make, reference=(make, step))
    assert result.passed, result
    assert not result.unseen
    assert "2 times too large" in diagnosis(trained(twice_as_fast, reference=(make, step)))


def test_only_a_weight_that_no_optimizer_holds_is_said_to_be_so():
    class WithoutDefaults(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data -= weight.grad

    class Renamed(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.kernel, self.bias = copy.deepcopy([linear.weight, linear.bias])

        def forward(self, x):
            return F.linear(x, self.kernel, self.bias)

    def without_defaults(model):
        return WithoutDefaults(model.parameters(), {})

    model, mapping = nn.Linear(6, 3), lambda own: {"kernel": own["weight"], "bias": own["bias"]}
    assert "No optimizer" not in diagnosis(trained(without_defaults, model=model, steps=1))
    options = {"model": model, "candidate": Renamed(model), "weights": mapping, "steps": 1}
    assert "No optimizer" not in diagnosis(trained(functools.partial(adamw, lr=0.1), **options))
    text = diagnosis(trained(lambda model: torch.optim.AdamW([model.weight], 1e-2), model=model, steps=1))
    assert "No optimizer of the candidate holds bias." in text


def test_gradients_that_a_closure_computes_are_seen():
    def with_closure(model, optimizer, x, y, scale=1.0):
        optimizer.zero_grad()
        return optimizer.step(lambda: ((loss := F.mse_loss(model(x), y)) * scale).backward() or loss)

    assert trained(candidate_step=with_closure).passed
    assert "gradients are 2 times" in diagnosis(trained(candidate_step=functools.partial(with_closure, scale=2.0)))


def test_an_optimizer_that_never_steps_fails_in_bfloat16():
    slow = functools.partial(adamw, lr=1e-7)

    def idle(model, optimizer, x, y):
        F.mse_loss(model(x), y).backward()
        optimizer.zero_grad()

    assert "never steps" in diagnosis(trained(slow, idle, reference=(slow, step), dtype=torch.bfloat16))


def test_weights_that_bfloat16_does_not_move_show_nothing():
    slow = functools.partial(adamw, lr=1e-8)
    result = trained(slow, reference=(slow, step), dtype=torch.bfloat16)
    assert result.status == "inconclusive"
    assert "does not move its weights" in result.reason
    usual = functools.partial(adamw, lr=1e-3)
    result = trained(usual, reference=(usual, step), model=nn.Sequential(network(), nn.LayerNorm(3)), dtype="bfloat16")
    assert result.is_blind
    assert "update(1.weight) in step 1" in result.unseen
    assert any("moves the weight too little" in note for note in result.notes)


def with_masters(model, lr=1e-4):
    return torch.optim.AdamW([weight.detach().float().requires_grad_() for weight in model.parameters()], lr)


def step_on_masters(model, optimizer, x, y, copies_back=True, rounded=lambda master: master):
    loss = F.mse_loss(model(x), y)
    loss.backward()
    pairs = list(zip(model.parameters(), optimizer.param_groups[0]["params"], strict=True))
    for weight, master in pairs:
        master.grad, weight.grad = weight.grad.float(), None
    optimizer.step()
    for weight, master in pairs if copies_back else ():
        weight.data.copy_(rounded(master.detach()))
    return loss


def test_master_weights_show_what_bfloat16_hides():
    options = {"reference": (with_masters, step_on_masters), "dtype": torch.bfloat16}
    result = trained(with_masters, **options)
    assert result.passed, result
    assert max(t.allowed for t in result.tensors if t.tensor.startswith("update")) < 0.01
    assert "1.05 times too large" in diagnosis(trained(functools.partial(with_masters, lr=1.05e-4), **options))
    stale = functools.partial(step_on_masters, copies_back=False)
    assert "not copied back" in diagnosis(trained(with_masters, stale, **options))


def truncated(master, dither=0):
    return ((master.view(torch.int32) + dither) & -(2**16)).view(torch.float32)


def stochastic(master):
    return truncated(master, torch.randint(2**16, master.shape, dtype=torch.int32))


def test_master_weights_may_be_rounded_stochastically_but_not_truncated():
    def checked(ours, theirs):
        ours, theirs = (functools.partial(step_on_masters, rounded=way) for way in (ours, theirs))
        return trained(with_masters, theirs, reference=(with_masters, ours), dtype=torch.bfloat16, steps=2)

    assert "at the update: the master weights are truncated" in diagnosis(checked(torch.clone, truncated))
    assert checked(torch.clone, stochastic).passed
    assert checked(truncated, truncated).passed


def with_scaler(model, scale=2.0**18, **options):
    return adamw(model, **options), torch.amp.GradScaler("cpu", init_scale=scale, backoff_factor=0.01)


def scaled_step(model, prepared, x, y, unscales=True, half=True):
    optimizer, scaler = prepared
    with torch.autocast("cpu", torch.float16, enabled=half):
        loss = F.mse_loss(model(x), y)
    scaler.scale(loss).backward()
    if unscales:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 100.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return loss


@pytest.mark.parametrize("fused", [False, True])
def test_the_reference_skips_the_steps_that_a_scaler_skips(fused):
    make = functools.partial(with_scaler, scale=2.0**21, fused=fused)
    result = trained(make, scaled_step, noise=parity.Noise(autocast=torch.float16))
    assert result.passed, result
    assert "The candidate's gradient scaler skipped step 1, and so did the reference." in result.notes
    assert not any("no state named" in note for note in result.notes)
    assert trained(make, reference=(make, scaled_step)).passed


class Normalized(nn.Linear):
    """Where it is `naive`, a row of zeros has a gradient of NaN."""

    def __init__(self, naive):
        torch.manual_seed(0)
        super().__init__(6, 3, bias=False)
        self.naive = naive

    def forward(self, x):
        y = super().forward(x).float()
        return y / (1 + (y.square().sum(-1, True).sqrt() if self.naive else y.norm(dim=-1, keepdim=True)))


@pytest.mark.parametrize(("half", "scale"), [(False, 2.0**10), (True, 2.0**21)], ids=["float32", "float16"])
def test_a_scaler_does_not_hide_a_gradient_of_nan(half, scale):
    make, take_step = functools.partial(with_scaler, scale=scale), functools.partial(scaled_step, half=half)
    batches = [batch() for _ in range(3)]
    batches[1][0][-1] = 0
    options = {"reference": (make, take_step), "candidate": Normalized(naive=True), "args": batches}
    text = diagnosis(trained(make, model=Normalized(naive=False), **options))
    assert "step 2, at the gradient: for the gradient of weight, the candidate has NaN" in text
    assert trained(make, model=Normalized(naive=True), **options).passed


def test_an_overflow_in_a_gradient_penalty_is_excused():
    def penalized(model, prepared, x, y):
        optimizer, scaler = prepared
        with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
            loss = F.mse_loss(model(x), y)
        (grad,) = torch.autograd.grad(scaler.scale(loss), model[0].weight, create_graph=True)
        scaler.scale(loss + (grad / scaler.get_scale()).square().sum()).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    def unscaled(model):
        return adamw(model), torch.amp.GradScaler("cpu", enabled=False)

    make, noise = functools.partial(with_scaler, scale=2.0**21), parity.Noise(autocast=torch.float16)
    result = trained(make, reference=(unscaled, penalized), noise=noise)
    assert result.passed, result
    assert "skipped step 1" in result.notes[0]


def test_clipping_before_unscaling_fails():
    make = functools.partial(with_scaler, scale=2.0**12)
    result = trained(make, functools.partial(scaled_step, unscales=False), reference=(make, scaled_step))
    assert "step 1, at the clipping" in diagnosis(result)


def test_a_run_whose_steps_are_all_skipped_shows_nothing():
    result = trained(functools.partial(with_scaler, scale=2.0**60), scaled_step, noise=parity.Noise(autocast="float16"))
    assert result.status == "inconclusive"
    assert "lower its init_scale" in result.reason


def test_a_step_that_is_skipped_without_a_scaler_is_a_fault():
    def overflowing(model, optimizer, x, y):
        (F.mse_loss(model(x), y) * torch.inf).backward()
        optimizer.zero_grad()

    assert "Its gradients were not finite" in diagnosis(trained(candidate_step=overflowing))


def test_frozen_and_tied_weights():
    model = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[0].requires_grad_(False)
    model[3].weight = model[1].weight
    result = trained(model=model)
    assert result.passed, result
    assert not result.is_blind
    thawed, untied = copy.deepcopy(model), copy.deepcopy(model)
    thawed.requires_grad_(True)
    untied[3].weight = nn.Parameter(untied[1].weight.detach().clone())
    assert "0.weight" in diagnosis(trained(model=model, candidate=thawed))
    result = trained(model=model, candidate=untied)
    assert diagnosis(result).startswith("1.weight and 3.weight are tied in the reference but separate")
    assert [finding.kind for finding in result.failure.findings] == ["untied", "training_gradient"]
    assert "rank" not in result.describe()


def test_weights_that_the_optimizer_function_unties_are_named():
    def untying(model):
        model[2].weight = nn.Parameter(model[1].weight.detach().clone())
        return adamw(model)

    model = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[2].weight = model[1].weight
    assert trained(untying, model=model, steps=1).failure.findings[0].kind == "untied"


def test_weights_of_another_shape_are_mapped():
    class Transposed(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.kernel = nn.Parameter(linear.weight.detach().T.clone())

        def forward(self, x):
            return x @ self.kernel

    model = nn.Linear(6, 3, bias=False)
    options = {"model": model, "candidate": Transposed(model), "weights": lambda own: {"kernel": own["weight"].T}}
    result = trained(**options)
    assert result.passed, result
    assert "state(weight).exp_avg_sq in step 3" in [tensor.tensor for tensor in result.tensors]
    assert "2 times too large" in diagnosis(trained(functools.partial(adamw, lr=2e-2), **options))


def test_the_users_objects_are_left_as_they_were():
    model, (x, y) = network(), batch()
    optimizer, scaler = adamw(model), torch.amp.GradScaler("cpu", growth_interval=1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    step(model, optimizer, x, y)

    def own_optimizer(model):
        model[0].bias.requires_grad_(False)
        model[2].bias.register_hook(lambda grad: grad * 2)
        return optimizer

    def own_step(model, optimizer, x, y):
        scaler.scale(F.mse_loss(model(x), y)).backward()
        scaler.step(optimizer), scaler.update(), scheduler.step(), optimizer.zero_grad()

    def state():
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], scheduler.get_last_lr()])

    before = state()
    assert parity.check(model, model, (x, y), training=parity.Training(own_optimizer, own_step)).passed
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (scaler.get_scale(), optimizer.param_groups[0]["lr"]) == (65536, 1e-2)
    model(x).sum().backward()
    assert model[0].bias.grad is not None
    assert model[2].bias.grad.tolist() == [8, 8, 8]


def test_each_step_gets_its_own_batch(run):
    def remembering(model, optimizer, x, y):
        return step(model, optimizer, *vars(optimizer).setdefault("first", (x, y)))

    assert trained(candidate_step=remembering).passed
    batches = [batch() for _ in range(4)]
    assert "in step 2, at the loss" in diagnosis(trained(candidate_step=remembering, args=batches))
    assert "loss in step 4" in [tensor.tensor for tensor in trained(args=batches).tensors]
    training = parity.Training(adamw, {"reference": step, "candidate": remembering})
    inputs = parity.normal("rows 6"), parity.normal("rows 3")
    result = run(network, network, inputs, dims={"rows": (1, 9)}, training=training)
    assert "in step 2" in diagnosis(result)
    assert "input[0] in step 3" in parity.load_replay(result.failure.replay).inputs


def test_dropout_that_is_drawn_otherwise_gives_no_verdict():
    def reseeding(model, optimizer, x, y):
        torch.rand(5)
        return step(model, optimizer, x, y)

    model = nn.Sequential(network(), nn.Dropout())
    assert trained(model=model).passed
    assert trained(candidate_step=reseeding, model=model).status == "inconclusive"
    assert "at the update" in diagnosis(trained(functools.partial(adamw, lr=0.1), model=model))


def scheduled_step(model, prepared, x, y):
    loss = step(model, prepared[0], x, y)
    prepared[1].step()
    return loss


def with_schedule(kind, length, make=adamw):
    return lambda model: (optimizer := make(model), kind(optimizer, length))


def unscheduled_step(model, prepared, x, y):
    return step(model, prepared[0], x, y)


def test_a_long_schedule_must_be_stepped():
    make = with_schedule(CosineAnnealingLR, 1000)
    text = diagnosis(trained(make, unscheduled_step, reference=(make, scheduled_step)))
    assert "step 2, at the update: the learning rate leaves" in text
    assert "lr=0.01 (expected 0.0099999753)" in text
    in_float32 = with_schedule(CosineAnnealingLR, 1000, functools.partial(adamw, lr=torch.tensor(1e-2)))
    result = trained(in_float32, reference=(make, scheduled_step))
    assert (result.passed, result.notes) == (True, [])


def test_a_pass_names_the_settings_that_differ():
    make = with_schedule(StepLR, 100)
    other = with_schedule(StepLR, 100, functools.partial(adamw, weight_decay=0.010001))
    result = trained(other, unscheduled_step, reference=(make, scheduled_step))
    assert result.passed, result
    assert "weight_decay=0.010001 (expected 0.01) for 0.weight" in result.notes[0]
    assert "StepLR has taken 0 step(s) and the reference's 3" in result.notes[1]


def test_the_learning_rate_may_make_up_for_a_loss_scale():
    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.1)

    def rescaling(model, optimizer, x, y):
        loss = step(model, optimizer, x, y, scale=0.1 / optimizer.param_groups[0]["lr"])
        optimizer.param_groups[0]["lr"] /= 2
        return loss

    result = trained(sgd, rescaling, reference=(sgd, step), ignore=["grad(*)"])
    assert result.passed, result
    assert any("lr=0.05 (expected 0.1)" in note for note in result.notes)


def with_average(model):
    optimizer = adamw(model)
    return [optimizer, StepLR(optimizer, 100), AveragedModel(model)]


def averaging_step(model, prepared, x, y):
    loss = scheduled_step(model, prepared, x, y)
    prepared[2].update_parameters(model)
    return loss


def save_all(model, prepared, folder):
    torch.save([part.state_dict() for part in (model, *prepared)], folder / "state.pt")


def load_all_but(forgotten, model, prepared, folder):
    for index, (part, state) in enumerate(zip((model, *prepared), torch.load(folder / "state.pt"), strict=True)):
        if index != forgotten:
            part.load_state_dict(state)


@pytest.mark.parametrize(
    ("forgotten", "words"),
    [
        (0, "not what was saved: 0.weight"),
        (1, "step 2 after resuming from step 1, at the update"),
        (2, "not what was saved: StepLR.last_epoch."),
        (3, "not what was saved: AveragedModel.n_averaged, AveragedModel.module.0.weight"),
    ],
    ids=["model", "optimizer", "scheduler", "average"],
)
def test_resuming_must_restore_everything(forgotten, words):
    load = functools.partial(load_all_but, forgotten)
    assert words in diagnosis(trained(with_average, reference=(with_average, averaging_step), save=save_all, load=load))


def test_resuming_uses_state_dicts_by_default():
    result = trained(with_average, reference=(with_average, averaging_step), resume=True)
    assert result.passed, result
    assert result.checks == ["training", "resume"]


def test_a_scheduler_may_be_rebuilt_from_the_number_of_the_step():
    def rebuilding(model, prepared, x, y):
        loss = step(model, prepared[0], x, y)
        prepared[1] = StepLR(prepared[0], 100, last_epoch=int(prepared[0].state[model[0].bias]["step"]) - 1)
        return loss

    load = functools.partial(load_all_but, 2)
    result = trained(with_average, rebuilding, reference=(with_average, scheduled_step), save=save_all, load=load)
    assert result.passed, result


def own_rows(model, optimizer, x, y, divisor=None):
    loss = F.mse_loss(model(x.chunk(2)[dist.get_rank()]), y.chunk(2)[dist.get_rank()])
    loss.backward()
    for weight in model.parameters() if divisor else ():
        dist.all_reduce(weight.grad)
        weight.grad /= divisor
    optimizer.step()
    optimizer.zero_grad()
    return loss


def test_the_factor_of_a_sum_over_ranks_is_named():
    result = trained(candidate_step=functools.partial(own_rows, divisor=1), backend=TensorParallel(2))
    assert "the gradients are 2 times too large, which is the world size" in diagnosis(result)


def test_a_given_model_can_be_sharded_where_its_optimizer_is_made():
    result = trained(lambda model: adamw(fully_shard(model)), own_rows, backend=TensorParallel(2))
    assert result.passed, result
    assert not result.notes


def test_replicas_must_agree_to_the_bit():
    def drifting(model, optimizer, x, y):
        own_rows(model, optimizer, x, y, divisor=2)
        if dist.get_rank():
            model[0].bias.data[0] = model[0].bias.data[0].nextafter(torch.tensor(9.0))

    assert "no longer agree about 0.bias" in diagnosis(trained(candidate_step=drifting, backend=TensorParallel(2)))


def own_stage(reference, rank):
    return reference[2 * rank : 2 * rank + 2]


def through_schedule(stage, x, output_grads, scale_grads=False):
    rank = dist.get_rank()
    loss = (lambda y, grad: (y * grad).sum()) if output_grads else None
    schedule = ScheduleGPipe(PipelineStage(stage, rank, 2, x.device), 2, loss_fn=loss, scale_grads=scale_grads)
    return schedule.step(target=output_grads.get("output")) if rank else schedule.step(x)


class Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        ctx.shape = hidden.shape
        dist.send(hidden.contiguous(), 1)
        return hidden.new_zeros(())

    @staticmethod
    def backward(ctx, _):
        dist.recv(grad := torch.empty(ctx.shape), 1)
        return grad


def by_hand(stage, x, factor=1.0):
    if not dist.get_rank():
        return Send.apply(stage(x))
    dist.recv(hidden := torch.empty(len(x), 16), 0)
    hidden.requires_grad_().register_hook(lambda grad: dist.send(grad * factor, 0))
    return stage(hidden)


@pytest.mark.parametrize(
    ("call", "fault"),
    [(through_schedule, {"scale_grads": True}), (by_hand, {"factor": 1.1})],
    ids=["schedule", "by hand"],
)
def test_the_plain_checks_handle_the_stages_of_a_pipeline(run, call, fault):
    options = {"dims": {"rows": parity.Dim(2, 8, multiple_of=2)}, "backend": TensorParallel(2)}
    result = run(network, own_stage, parity.normal("rows 6"), call={"candidate": call}, **options)
    assert result.passed, result
    assert {"forward", "backward", "round_trip"} <= {*result.checks}
    assert {"grad(input)", "grad(0.weight)", "grad(2.bias)"} <= {tensor.tensor for tensor in result.tensors}
    wrong = {"candidate": functools.partial(call, **fault)}
    assert "grad(0.weight)" in diagnosis(run(network, own_stage, parity.normal("rows 6"), call=wrong, **options))


def test_a_layer_that_no_stage_holds_is_missed(run):
    def padded():
        return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3), nn.Tanh(), nn.Linear(3, 3))

    options = {"dims": {"rows": 4}, "backend": TensorParallel(2), "call": {"candidate": by_hand}}
    result = run(padded, own_stage, parity.normal("rows 6"), **options)
    assert "grad(4.weight)" in [comparison.tensor for comparison in result.failure.comparisons]


def test_training_in_toml(project, pytester):
    pytester.makepyfile(
        loops="""
        import torch

        def model():
            return torch.nn.Linear(4, 2)

        def sgd(model):
            return torch.optim.SGD(model.parameters(), 0.1)

        def step(model, optimizer, x, zeroes=True):
            model(x).square().mean().backward()
            optimizer.step()
            if zeroes:
                optimizer.zero_grad()

        def forgetful(model, optimizer, x):
            step(model, optimizer, x, zeroes=False)
        """
    )
    pytester.makefile(
        ".parity.toml",
        loops="""
        reference = "loops:model"
        candidate = "loops:model"
        inputs = "normal(8 4)"
        dtype = "float32"
        max_examples = 1

        [[case]]
        name = "right"
        training = { optimizer = "loops:sgd", step = "loops:step", steps = 4, resume = true }

        [[case]]
        name = "wrong"
        training.optimizer = "loops:sgd"
        training.step = { reference = "loops:step", candidate = "loops:forgetful" }
        """,
    )
    right, wrong = project().report["results"]
    assert (right["status"], right["checks"]) == ("passed", ["training", "resume"])
    assert "missing zero_grad()" in wrong["failure"]["findings"][0]["text"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: parity.Training(adamw(network()), step), "must be a function that makes one"),
        (lambda: parity.Training(torch.optim.AdamW, step), "must be a function that makes one"),
        (lambda: parity.Training(adamw, {"candidate": step}), "one for 'candidate'"),
        (lambda: parity.Training(adamw, step, steps=0), "from 1 to"),
        (lambda: parity.Training(adamw, step, 1, resume=True), "steps=2 or more"),
        (lambda: parity.Training(adamw, step, save=print), "Give both"),
        (lambda: parity.Training(adamw, step, resume_on=4), "must be a backend"),
        (lambda: parity.check(network(), network(), checks=["training"]), "must be a parity.Training"),
        (lambda: trained(checks=["forward"]), "Add 'training'"),
        (lambda: trained(args=[batch()] * 2, kwargs=[{}] * 3), "as many of each"),
    ],
)
def test_a_mistake_is_explained(make, words):
    with pytest.raises(parity.InvalidArgument, match=words):
        make()


def test_an_optimizer_function_that_returns_nothing_is_an_error():
    result = trained(lambda model: None)
    assert result.status == "error"
    assert "must return the optimizer" in result.reason
