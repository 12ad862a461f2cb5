"""Training on PyTorch's own parallel libraries, each used as its tutorial shows, against one plain loop."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import parity
from parity_tp import TensorParallel

FEATURES, CLASSES = 12, 5
BATCH = parity.normal("rows 12"), parity.token_ids("rows", vocab=CLASSES)
DIMS = {"rows": parity.Dim(4, 24, multiple_of=4), "hidden": parity.Dim(8, 48, multiple_of=4)}


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 2 * hidden),
            nn.Linear(2 * hidden, hidden),
        )

    def forward(self, x: Tensor) -> Any:
        return x + self.down(F.gelu(self.up(self.norm(x))))


def classifier(hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(FEATURES, hidden), Block(hidden), Block(hidden), nn.Linear(hidden, CLASSES))


def adamw(model: nn.Module, **options: Any) -> Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1, **options)


def step(model: nn.Module, optimizer: Optimizer, x: Tensor, y: Tensor, limit: float | None = None) -> Tensor:
    loss = F.cross_entropy(model(x).float(), y)
    loss.backward()
    if limit is not None:
        nn.utils.clip_grad_norm_(model.parameters(), limit)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def clipped_step(model: nn.Module, optimizer: Optimizer, x: Tensor, y: Tensor) -> Tensor:
    return step(model, optimizer, x, y, limit=1.0)


def case(name: str, candidate: Any, steps: tuple[Any, Any] = (step, step), **options: Any) -> parity.Case:
    """`steps` are the step functions of the reference and of the candidate."""
    resuming = {key: options.pop(key) for key in ("save", "load", "resume_on") if key in options}
    optimizer = {"reference": adamw, "candidate": options.pop("optimizer", adamw)}
    training = parity.Training(optimizer, {"reference": steps[0], "candidate": steps[1]}, **resuming)  # type: ignore[arg-type]
    return parity.Case(name, classifier, candidate, BATCH, training=training, **options)


def suite(backend: parity.Backend, *cases: parity.Case, examples: int = 3) -> parity.Suite:
    return parity.Suite(cases, dims=DIMS, backends=[backend], max_examples=examples)


optimizers = suite(
    parity.Local(),
    case("fused_adamw", classifier, optimizer=lambda model: adamw(model, fused=True)),
    case("foreach_adamw", classifier, optimizer=lambda model: adamw(model, foreach=True)),
)

# Each rank gets its own rows of the batch, as from a DistributedSampler.
OWN_ROWS = {"input": {"dp": parity.Sharded(0)}}


def ddp(reference: nn.Module) -> nn.Module:
    return DistributedDataParallel(reference)


def accumulating_step(model: DistributedDataParallel, optimizer: Optimizer, x: Tensor, y: Tensor) -> Tensor:
    losses = []
    for number, (part, labels) in enumerate(zip(x.chunk(2), y.chunk(2), strict=True)):
        with model.no_sync() if number == 0 else contextlib.nullcontext():
            losses.append(F.cross_entropy(model(part), labels) / 2)
            losses[-1].backward()
    optimizer.step()
    optimizer.zero_grad()
    return losses[0] + losses[1]


def fsdp(reference: nn.Sequential, mesh: DeviceMesh, **options: Any) -> Any:
    for layer in reference:
        if isinstance(layer, Block):
            fully_shard(layer, mesh=mesh["dp"], **options)
    return fully_shard(reference, mesh=mesh["dp"], **options)


def mixed_precision(reference: nn.Sequential, mesh: DeviceMesh) -> Any:
    return fsdp(reference, mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32))


def save(model: nn.Module, optimizer: Optimizer, folder: Path) -> None:
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)  # type: ignore[attr-defined]


def load(model: nn.Module, optimizer: Optimizer, folder: Path) -> None:
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)  # type: ignore[attr-defined]
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


data_parallel = suite(
    TensorParallel(mesh={"dp": 2}),
    case("ddp", ddp, layout=OWN_ROWS),
    case("ddp_no_sync", ddp, (step, accumulating_step), layout=OWN_ROWS),
    case(
        "fsdp2_mixed_precision",
        mixed_precision,
        (clipped_step, clipped_step),
        layout=OWN_ROWS,
        noise=parity.Noise(arithmetic=torch.bfloat16),
    ),
    case(
        "resumed_on_four_ranks", fsdp, layout=OWN_ROWS, save=save, load=load, resume_on=TensorParallel(mesh={"dp": 4})
    ),
)


def fsdp_over_tensor_parallel(reference: nn.Sequential, mesh: DeviceMesh) -> Any:
    for layer in reference:
        if isinstance(layer, Block):
            parallelize_module(layer, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return fsdp(reference, mesh)


two_by_two = suite(
    TensorParallel(mesh={"dp": 2, "tp": 2}),
    case("fsdp2_with_tp", fsdp_over_tensor_parallel, layout=OWN_ROWS),
    examples=2,
)


def own_stage(reference: nn.Sequential, rank: int) -> nn.Module:
    return reference[2 * rank : 2 * rank + 2]


def scheduled(kind: Any, stage: nn.Module, x: Tensor, y: Tensor) -> Tensor | None:
    """One forward and backward pass in two microbatches. Only the last stage has a loss."""
    rank, losses = dist.get_rank(), list[Tensor]()
    schedule = kind(PipelineStage(stage, rank, 2, x.device), n_microbatches=2, loss_fn=F.cross_entropy)
    if rank == 0:
        schedule.step(x)
        return None
    schedule.step(target=y, losses=losses)
    return torch.stack(losses).mean()


def pipelined_step(kind: Any) -> Callable[..., Tensor | None]:
    def take_step(stage: nn.Module, optimizer: Optimizer, x: Tensor, y: Tensor) -> Tensor | None:
        loss = scheduled(kind, stage, x, y)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return take_step


pipelines = suite(
    TensorParallel(mesh={"pp": 2}),
    case("gpipe", own_stage, (step, pipelined_step(ScheduleGPipe))),
    case("1f1b", own_stage, (step, pipelined_step(Schedule1F1B))),
    parity.Case(
        "gpipe_without_optimizer",
        classifier,
        own_stage,
        BATCH,
        checks=["forward", "backward"],
        call={
            "reference": lambda model, x, y: F.cross_entropy(model(x), y),
            "candidate": lambda stage, x, y: scheduled(ScheduleGPipe, stage, x, y),
        },
    ),
)


def tiny_llama() -> Any:
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, use_cache=False, **sizes))


def language_step(model: Any, optimizer: Optimizer, ids: Tensor, mask: Tensor) -> Any:
    loss = model(ids, mask, labels=ids.masked_fill(mask == 0, -100)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def prepared(model: nn.Module) -> tuple[Any, Optimizer]:
    cpu = next(model.parameters()).is_cpu
    accelerator = pytest.importorskip("accelerate").Accelerator(gradient_accumulation_steps=2, cpu=cpu)
    return accelerator, accelerator.prepare(model, adamw(model))[1]


def accelerated_step(by_tokens: bool) -> Callable[..., None]:
    """With `by_tokens`, each part's summed loss is divided by the tokens of the whole batch, as accelerate advises."""

    def take_step(model: Any, prepared: tuple[Any, Optimizer], ids: Tensor, mask: Tensor) -> None:
        accelerator, optimizer = prepared
        labels = ids.masked_fill(mask == 0, -100)
        counted = {"num_items_in_batch": (labels[:, 1:] != -100).sum()} if by_tokens else {}
        for part in zip(ids.chunk(2), mask.chunk(2), labels.chunk(2), strict=True):
            with accelerator.accumulate(model):
                loss = model(part[0], part[1], labels=part[2], **counted).loss
                accelerator.backward(loss * accelerator.gradient_accumulation_steps if by_tokens else loss)
                optimizer.step()
                optimizer.zero_grad()

    return take_step


def unevenly_padded(rows: int, seq: int) -> tuple[Tensor, Tensor]:
    lengths = torch.randint(2, seq + 1, (rows, 1))
    return torch.randint(50, (rows, seq)), (torch.arange(seq) < lengths).long()


def accelerate_case(name: str, by_tokens: bool, known_fault: str | None = None) -> parity.Case:
    training = parity.Training(
        optimizer={"reference": adamw, "candidate": prepared},
        step={"reference": language_step, "candidate": accelerated_step(by_tokens)},
    )
    return parity.Case(name, tiny_llama, tiny_llama, unevenly_padded, training=training, known_fault=known_fault)


accelerate_accumulation = parity.Suite(
    cases=[
        accelerate_case("by_tokens", by_tokens=True),
        accelerate_case("mean_of_means", False, "the mean of the parts' mean losses overweights short sequences"),
    ],
    dims={"rows": parity.Dim(2, 6, multiple_of=2), "seq": (6, 16)},
    max_examples=2,
)
