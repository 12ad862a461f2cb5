"""Learning rate schedules, and resuming from a checkpoint."""

import functools

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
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
