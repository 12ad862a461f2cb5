"""`parity.Training`: correct loops pass, planted faults fail at their stage, and the user's objects are left alone."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from benchmarks.catalog import training as catalog
from benchmarks.verdicts import run_training
from training_loops import adamw, batch, diagnosis, network, step, trained


@pytest.mark.parametrize("change", catalog.REWRITES, ids=lambda change: change.name)
def test_a_correct_rewrite_passes(change):
    # The two precisions take turns, since the benchmark runs them all.
    _, result = run_training(change.entry(autocast=bool(catalog.REWRITES.index(change) % 2)).name, 1, 0)
    assert result.passed, result
    assert result.checks[0] == "training"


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
    assert "only the updates were judged" in "".join(result.not_checked.values())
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
