"""What parity relies on in the private API of torch. If a new torch breaks one of these, mend `torch_internals`."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import parity
from parity.common import torch_internals as internals
from parity.reference import products

ROOT = Path(__file__).parents[1]


def private_names_of_torch(source):
    owners = (torch, torch.ones(1), nn.Identity(), torch.compile(nn.Identity()), torch.ops.aten.mm.default, torch.utils)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and not (isinstance(node.value, ast.Name) and node.value.id == "self"):
            if node.attr[0] == "_" != node.attr[1] and any(hasattr(owner, node.attr) for owner in owners):
                yield node.attr
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
            yield from (name for name in names if name.startswith("_"))


def test_no_other_module_uses_a_private_part_of_torch():
    assert set(private_names_of_torch("from torch._C import a\nx._version")) == {"_C", "_version"}
    files = [file for folder in ("parity", "backends") for file in (ROOT / folder).rglob("*.py")]
    users = [
        file.name for file in files if "emulator" not in file.parts and any(private_names_of_torch(file.read_text()))
    ]
    assert users == ["torch_internals.py"]


def test_a_dispatch_mode_sees_the_ops_of_both_passes_unless_it_is_paused():
    seen = []

    class Watching(internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(internals.schema_of(func).name)
            return func(*args, **(kwargs or {}))

    x = torch.ones((), requires_grad=True)
    with Watching():
        x.tanh().backward()
        with internals.without_dispatch_modes():
            x.exp()
    assert ({"aten::tanh", "aten::tanh_backward"} <= {*seen}, "aten::exp" in seen) == (True, False)


def test_a_schema_says_which_arguments_are_written():
    first, second, *_ = internals.schema_of(torch.ops.aten.add_.Tensor).arguments
    assert (first.name, first.alias_info.is_write, second.alias_info) == ("self", True, None)


def test_writes_through_a_view_are_counted():
    x = torch.ones(3)
    before = internals.write_count(x)
    x[:1].zero_()
    assert internals.write_count(x) == before + 1


def test_a_negated_view_shares_memory():
    x = torch.ones(2)
    view = internals.negated_view(x)
    x += 1
    assert (view.is_neg(), view.tolist()) == (True, [-2, -2])


def test_gradient_hooks_are_listed_by_the_method_that_registers_them():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(abs)
    x.register_post_accumulate_grad_hook(print)
    assert internals.gradient_hooks(x) == {"register_hook": [abs], "register_post_accumulate_grad_hook": [print]}


def test_buffers_that_a_checkpoint_leaves_out_are_known():
    module = nn.BatchNorm1d(2)
    module.register_buffer("table", torch.ones(1), persistent=False)
    assert [internals.is_persistent(module, name) for name in ("running_mean", "table")] == [True, False]


def test_wrappers_can_be_seen_through():
    inner = nn.Sequential(checkpoint_wrapper(nn.Linear(1, 1)))
    compiled = torch.compile(inner)
    assert (internals.uncompiled(compiled), internals.uncompiled(inner)) == (inner, inner)
    assert "0" in {
        internals.WRAPPER_NAMES.sub("", name).rstrip(".")
        for name, m in compiled.named_modules()
        if type(m) is nn.Linear
    }


def test_without_its_limit_torch_compile_compiles_every_shape():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    with internals.without_recompile_limit():
        for size in range(2, 14):
            compiled(torch.ones(size))
    assert len(graphs) == 12


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_products_go_through_float32_on_a_cpu_that_lacks_them(monkeypatch, dtype):
    assert isinstance(internals.cpu_has_products_in(dtype), bool)
    model = nn.Sequential(nn.Conv1d(64, 64, 3), nn.Flatten(), nn.Linear(128, 128))
    x, asked = torch.randn(2, 64, 4), []
    monkeypatch.setattr(products, "cpu_has_products_in", asked.append)
    assert parity.check(model, model, x, dtype=dtype).passed
    assert parity.check(model, lambda x: model(x) * 1.1, x, dtype=dtype).status == "failed"
    a = torch.randn(128, 128).to(dtype)
    assert torch.equal(products.run_op(torch.ops.aten.mm.default, (a, a), {}), (a.float() @ a.float()).to(dtype))
    assert set(asked) == {dtype}


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA may have started; gpu/test_devices.py covers it there")
def test_seeds_for_a_cuda_that_has_not_started_are_kept_apart():
    def pending():
        return torch.cuda._lazy_seed_tracker.get_calls()

    torch.cuda.manual_seed_all(1)
    before = pending()
    with internals.own_pending_cuda_seeds():
        torch.cuda.manual_seed_all(2)
        assert [callable(seed) for seed, _ in filter(None, pending())] == [True]
        assert pending() != before
    assert pending() == before


def test_the_accelerator_that_transformers_asks_for_can_be_the_cpu(monkeypatch):
    assert isinstance(torch._C._get_accelerator(), torch.device)
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cuda"))
    with internals.cpu_as_accelerator():
        assert torch._C._get_accelerator().type == "cpu"
    assert torch._C._get_accelerator().type == "cuda"
