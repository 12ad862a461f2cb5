"""Training on several ranks, and the stages of a pipeline."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import parity
from parity_tp import TensorParallel
from training_loops import adamw, diagnosis, network, trained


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
    assert all(note.startswith("Never reached") for note in result.notes)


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
