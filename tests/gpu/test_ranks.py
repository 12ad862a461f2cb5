"""More ranks than GPUs, and ranks that are to stay off the GPU."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import parity
from parity_tp import TensorParallel

SIZE = torch.cuda.device_count() + 1 if torch.cuda.device_count() < 4 else 2
CROWDED = TensorParallel(SIZE, device="cuda")
DIMS = {"rows": 3, "hidden": 5}


def linear(hidden):
    return nn.Linear(hidden, 12)


def test_dtensor_gathers_on_a_shared_gpu_and_the_result_says_how(run):
    def sharded(reference, mesh):
        return parallelize_module(reference, mesh, ColwiseParallel(output_layouts=Replicate()))

    result = run(linear, sharded, backend=CROWDED, dims=DIMS, examples=1)
    assert (result.status, result.device) == ("passed", "cuda"), result
    staged = any("staged through the host" in note for note in result.notes)
    assert staged == (result.details["transport"] == "gloo") == (torch.cuda.device_count() < SIZE)


def through_every_collective(x):
    """Sends `x` through each in such a way that every rank ends up with it again."""
    rank, size = dist.get_rank(), dist.get_world_size()

    def blank(*leading):
        return x.new_full((*leading, *x.shape), torch.nan)

    dist.all_gather_into_tensor((stacked := blank(size)).flatten(0, 1), x + rank)
    dist.reduce_scatter_tensor(x := blank(), stacked.flatten(0, 1) / size)
    dist.all_gather(parts := [blank() for _ in range(size)], x - rank, async_op=True).wait()
    dist.all_to_all_single(stacked := blank(size), torch.stack(parts))
    dist.reduce(x := stacked.mean(0) / size, 0)
    dist.scatter(received := blank(), [x] * size if rank == 0 else None, 0)
    dist.gather(received, parts := [blank() for _ in range(size)] if rank == 0 else None, 0)
    dist.broadcast(x := parts[-1] if rank == 0 else blank(), 0)
    # Each rank posts its receive first, so a receive that waited at once would hang them all.
    ring = [
        dist.P2POp(dist.irecv, received := blank(), (rank - 1) % size),
        dist.P2POp(dist.isend, x, (rank + 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    dist.all_reduce(received)
    dist.barrier()
    return received / size


def test_every_collective_carries_cuda_tensors(run):
    options = {"backend": CROWDED, "dims": DIMS, "checks": ["forward"], "examples": 1, "vary": (), "timeout": 30}
    options["tolerance"] = parity.Tolerance(atol=1e-5)
    result = run(lambda: torch.sin, lambda: lambda x: through_every_collective(x.sin()), **options)
    assert result.passed, result
    assert run(lambda: torch.sin, lambda: lambda x: through_every_collective(x.cos()), **options).status == "failed"


def test_a_preloaded_module_may_start_cuda(run, tmp_path, monkeypatch):
    (tmp_path / "starts_cuda.py").write_text("import torch\ntorch.cuda.init()")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    monkeypatch.syspath_prepend(tmp_path)
    backend = TensorParallel(1, device="cuda", preload=["json", "starts_cuda"])
    result = run(linear, linear, backend=backend, dims=DIMS, examples=1)
    assert (result.status, any("preload=" in note for note in result.notes)) == ("passed", False), result
