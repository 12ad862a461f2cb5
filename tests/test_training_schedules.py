"""Learning rate schedules, and resuming from a checkpoint."""

import functools
import math

import pytest
import torch
from torch.optim.lr_scheduler import (
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    SequentialLR,
    StepLR,
)
from torch.optim.swa_utils import AveragedModel

from training_loops import adamw, diagnosis, step, trained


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
    assert "step 2, at the update: a hyperparameter leaves" in text
    assert "lr=0.01 (expected 0.0099999753)" in text
    in_float32 = with_schedule(CosineAnnealingLR, 1000, functools.partial(adamw, lr=torch.tensor(1e-2)))
    result = trained(in_float32, reference=(make, scheduled_step))
    assert (result.passed, result.notes) == (True, []), result


def warmed(length):
    def make(optimizer, warmup):
        parts = [LinearLR(optimizer, 0.1, total_iters=warmup), CosineAnnealingLR(optimizer, length)]
        return SequentialLR(optimizer, parts, [warmup])

    return make


def clamped_cosine(number):
    if number < 50:
        return 0.1 + 0.9 * number / 50
    return (1 + math.cos(math.pi * min((number - 50) / 3000, 1))) / 2


LATER = {
    "step 11": ((StepLR, 100), (StepLR, 10)),
    "step 20,001": ((StepLR, 20_000), (StepLR, 30_000)),
    "step 101": ((StepLR, 100), (functools.partial(StepLR, gamma=0.5), 100)),
    "step 5,001": ((MultiStepLR, [100, 5000]), (MultiStepLR, [100])),
    "step 7,001": ((LambdaLR, lambda number: 1 if number < 7000 else 0.5), (LambdaLR, lambda number: 1)),
    "step ": ((warmed(3000), 50), (warmed(2000), 50)),
}


@pytest.mark.parametrize("where", LATER)
def test_schedules_that_part_only_later_fail(where):
    ours, theirs = (with_schedule(*side) for side in LATER[where])
    text = diagnosis(trained(theirs, reference=(ours, scheduled_step)))
    assert "The schedules part later. As to the learning rate of all 4 parameters" in text
    assert f"(0.weight, 0.bias and 2 more): in {where}" in text
    assert trained(theirs, reference=(ours, scheduled_step), ignore=["lr(*)"]).passed


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ((StepLR, 100), (LambdaLR, lambda number: 0.1 ** (number // 100))),
        ((warmed(3000), 50), (LambdaLR, clamped_cosine)),
        ((functools.partial(OneCycleLR, total_steps=500), 0.1),) * 2,
    ],
    ids=["steps", "warm-up and cosine", "one cycle"],
)
def test_the_same_schedule_in_another_form_passes(ours, theirs):
    result = trained(with_schedule(*theirs), reference=(with_schedule(*ours), scheduled_step))
    assert (result.passed, result.not_checked) == (True, {}), result


def early_step(model, prepared, x, y):
    prepared[1].step()
    return step(model, prepared[0], x, y)


def double_step(model, prepared, x, y):
    loss = scheduled_step(model, prepared, x, y)
    prepared[1].step()
    return loss


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(("take_step", "where"), [(early_step, 100), (double_step, 51), (unscheduled_step, 101)])
def test_a_scheduler_that_is_stepped_in_another_way_fails(take_step, where):
    make = with_schedule(StepLR, 100)
    assert f"in step {where} it will be" in diagnosis(trained(make, take_step, reference=(make, scheduled_step)))


def test_a_scheduler_may_take_two_steps_of_a_schedule_that_is_twice_as_long():
    assert trained(
        with_schedule(StepLR, 200), double_step, reference=(with_schedule(StepLR, 100), scheduled_step)
    ).passed


def test_schedulers_that_are_left_to_the_end_of_an_epoch_are_compared_too():
    def on_plateau(patience):
        return with_schedule(lambda optimizer, patience: ReduceLROnPlateau(optimizer, patience=patience), patience)

    assert trained(on_plateau(5), reference=(on_plateau(5), unscheduled_step)).passed
    assert "part later" in diagnosis(trained(on_plateau(50), reference=(on_plateau(5), unscheduled_step)))


def test_a_candidate_without_a_scheduler():
    result = trained(adamw, step, reference=(with_schedule(StepLR, 100), scheduled_step))
    assert (result.status, "only the reference has a scheduler" in result.reason) == ("inconclusive", True), result

    def by_hand(model, optimizer, x, y):
        loss = step(model, optimizer, x, y)
        optimizer.param_groups[0]["lr"] *= 0.5
        return loss

    assert trained(adamw, by_hand, reference=(with_schedule(ExponentialLR, 0.5), scheduled_step)).is_partial


def test_a_setting_that_differs_by_too_little_for_the_updates_fails():
    other = functools.partial(adamw, weight_decay=0.010001)
    assert "weight_decay=0.010001 (expected 0.01)" in diagnosis(trained(other))
    assert trained(other, ignore=["weight_decay(*)"]).passed


def test_a_candidate_may_make_up_for_a_setting():
    def decaying(model, optimizer, x, y):
        (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
        for weight in model.parameters():
            weight.data.mul_(1 - 1e-2 * 0.5)
        optimizer.step(), optimizer.zero_grad()
        return loss

    reference = functools.partial(adamw, weight_decay=0.5), step
    result = trained(functools.partial(adamw, weight_decay=0), decaying, reference=reference)
    assert (result.passed, "makes up for that elsewhere" in str(result.notes)) == (True, True), result
    plain = trained(
        lambda model: torch.optim.Adam(model.parameters(), 1e-2),
        reference=(functools.partial(adamw, weight_decay=0), step),
    )
    assert plain.passed, plain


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


class Drop:
    def __init__(self, optimizer, when):
        self.optimizer, self.when, self.count = optimizer, when, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] *= 0.1 if self.count == self.when else 1


def test_a_scheduler_of_a_plain_class_is_stepped_on_its_own():
    reference = with_schedule(Drop, 100), scheduled_step
    assert trained(with_schedule(MultiStepLR, [100]), reference=reference).not_checked == {}
    assert "in step 101 it will be" in diagnosis(trained(with_schedule(Drop, 200), reference=reference))


def test_a_rate_that_is_set_by_hand_leaves_the_later_steps_unchecked():
    def by_hand(model, optimizer, x, y):
        optimizer.param_groups[0]["lr"] *= 0.5
        return step(model, optimizer, x, y)

    result = trained(reference=(adamw, by_hand))
    assert (result.passed, [*result.not_checked]) == (True, ["the later learning rates"]), result
