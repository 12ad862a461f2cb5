"""The hivemind swarm: what it catches, and how it fails."""

import contextlib
import ipaddress
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
from torch import nn

import parity
from bloom import tiny_bloom
from parity.adapter import FileFunction
from parity_swarm import Swarm, load_blocks, peers
from parity_swarm.network import warm_networks

pytestmark = pytest.mark.skipif(Swarm().unavailable() is not None, reason="needs hivemind")
ALL = ["forward", "backward", "decode", "generate"]


class Block(nn.Module):
    """Its `fault` shows only in a server, so that a test which sees it knows where the block ran."""

    def __init__(self, hidden, fault=""):
        super().__init__()
        self.linear, self.fault = nn.Linear(hidden, hidden), fault

    def forward(self, x):
        fault, y = self.fault if "PARITY_WORKER" in os.environ else "", self.linear(x).tanh()
        if fault == "raise":
            raise ValueError("planted")
        if fault in ("kill", "stop") or (fault == "kill going back" and self.__dict__.setdefault("calls", [])):
            os.kill(os.getpid(), signal.SIGSTOP if fault == "stop" else signal.SIGKILL)
        if fault == "daemon":
            psutil.Process().children()[0].kill()
        if fault in ("stop", "daemon"):
            time.sleep(0.5)  # A signal takes a moment, in which the reply could get out.
        if fault == "gradient":
            y = y + 0.5 * (self.linear.bias - self.linear.bias.detach())
        self.__dict__.setdefault("calls", []).append(1)
        return x + y * (1.01 if fault == "scale" else 1)


def stack(hidden, fault=""):
    return nn.Sequential(*(Block(hidden, fault if number == 2 else "") for number in range(4)))


def faulty(fault):
    return lambda hidden: stack(hidden, fault)


def failing(result):
    return {comparison.tensor for comparison in result.failure.comparisons}


def test_any_stack_passes_in_one_call_or_streamed(run):
    result = run(stack, stack, backend=Swarm(), pinned=[{"rows": 50_000, "hidden": 12}], examples=2, vary=[])
    assert (result.status, result.checks) == ("passed", ["forward", "backward"])
    assert {"grad(input)", "grad(3.linear.weight)"} <= {tensor.tensor for tensor in result.tensors}
    assert result.details["calls"] == {"streamed": 8, "unary": 16}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_tensors_arrive_whole_and_in_order(dtype):
    model, x = nn.Sequential(nn.Linear(3, 7)), torch.randn(400_001, 3)
    assert parity.check(model, model, x, dtype=dtype, backend=Swarm(), tolerance={"output": "exact"}).passed


def test_a_reply_too_large_for_one_call_is_streamed():
    model = nn.Sequential(nn.Linear(2, 3000), nn.Tanh())
    result = parity.check(model, model, torch.randn(200, 2), backend=Swarm(), checks=["forward"], vary=[])
    assert (result.status, result.details["calls"]) == ("passed", {"streamed": 2})


def test_a_fault_on_a_server_fails_and_its_block_is_named(run):
    result = run(stack, faulty("scale"), backend=Swarm(), dims={"rows": 3, "hidden": 8})
    assert result.status == "failed"
    assert "The first module whose output diverges is 2 (Block)" in str(result)


def test_a_wrong_gradient_of_a_served_parameter_fails(run):
    result = run(stack, faulty("gradient"), backend=Swarm(), dims={"rows": 3, "hidden": 8})
    assert failing(result) == {"grad(2.linear.bias)"}


def test_a_given_module_is_served_in_the_tested_dtype_and_left_as_it_was():
    model = stack(8)
    model[3].linear.weight = model[0].linear.weight
    assert parity.check(model, model, torch.randn(3, 8), dtype="bf16", backend=Swarm()).passed
    assert model[0].linear.weight.dtype == torch.float32
    assert ["forward" in vars(block) for block in model] == [False] * 4


def test_compression_enters_the_budget_and_hides_no_large_fault(run):
    options = {"backend": Swarm(compression="float16"), "dims": {"rows": 9, "hidden": 16}, "examples": 2}
    result = run(stack, stack, **options)
    assert result.passed
    assert "wire=0.00021, wire_after=('0', '1', '2', '3')" in " ".join(result.notes)
    assert max(tensor.error for tensor in result.tensors) > 1e-4
    assert run(stack, faulty("gradient"), **options).status == "failed"
    assert "cannot send torch.bfloat16" in run(stack, stack, dtype=torch.bfloat16, **options).reason


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", "raised, in the forward pass of block 2, ValueError: planted"),
        ("kill", "in the forward pass of block 2"),
        ("kill going back", "in the backward pass of block 2"),
        ("stop", "timed out in the forward pass of block 2"),
        ("daemon", "in the forward pass of block 2"),
    ],
)
def test_a_server_in_trouble_is_an_error_that_names_it_and_the_next_item_runs(run, fault, words):
    assert run(stack, stack, backend=Swarm(), examples=1).passed
    peer = warm_networks[2].servers[1].id
    result = run(stack, faulty(fault), backend=Swarm(), timeout=5, dims={"rows": 3, "hidden": 8}, examples=1)
    assert result.status == "error"
    assert f"Server 1 (peer {peer}, blocks 2 to 3)" in result.reason
    assert words in result.reason
    assert ("SIGKILL" in result.failure.traceback) == fault.startswith("kill")
    assert run(stack, stack, backend=Swarm(), examples=1).passed


def test_a_stream_that_ends_early_is_no_message():
    code = """
        import asyncio, torch
        from hivemind.proto.runtime_pb2 import ExpertRequest
        from parity_swarm import wire

        async def stream(parts):
            for part in parts:
                yield part

        parts = list(wire.parts(ExpertRequest, ({}, [torch.ones(3), torch.ones(2**19)])))
        for count in range(len(parts) + 1):
            try:
                print(len(asyncio.run(wire.receive(stream(parts[:count])))[1]))
            except EOFError:
                print("short")
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True).split() == [
        *["short"] * 4,
        "2",
    ]


class Bypassing(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.blocks = stack(hidden)

    def forward(self, x):
        return self.blocks[0].linear(x)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (Bypassing, {}, "called none of the served blocks"),
        (lambda hidden: nn.Linear(hidden, 2), {}, "no blocks to serve"),
        (Bypassing, {"blocks": "layers"}, "blocks='layers' is no ModuleList or Sequential of the candidate"),
    ],
)
def test_a_candidate_that_would_not_use_the_swarm_is_refused(run, model, options, words):
    result = run(model, model, backend=Swarm(**options))
    assert (result.status, words in result.reason) == ("error", True)


@pytest.mark.parametrize("options", [{"world_size": 0}, {"compression": "zip"}, {"blocks": 3}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(parity.InvalidArgument, match=next(iter(options))):
        Swarm(**options)


def language_model(family, **sizes):
    transformers = pytest.importorskip("transformers")
    shared = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **shared, **sizes))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt2", {}),
        ("mistral", {"sliding_window": 3, "num_key_value_heads": 1, "intermediate_size": 8}),
        ("mamba2", {"num_heads": 2, "head_dim": 16, "n_groups": 1, "state_size": 4, "use_cache": False}),
    ],
)
def test_each_kind_of_cache_lives_on_the_servers(family, sizes):
    model, ids = language_model(family, **sizes), torch.randint(32, (2, 6))
    result = parity.check(model, model, kwargs={"input_ids": ids}, backend=Swarm(), checks=ALL)
    assert (result.status, result.checks) == ("passed", ALL), str(result)
    assert result.details["calls"]["session"] > 30


def forget(attention, args, kwargs):
    cache = next((value for value in kwargs.values() if hasattr(value, "layers")), None)
    if cache is not None and cache.layers[attention.layer_idx].is_initialized:
        cache.layers[attention.layer_idx].values *= 0


def test_a_server_that_loses_its_cache_fails_only_decoding():
    reference, candidate = (language_model("gpt2", use_cache=False) for _ in range(2))
    candidate.load_state_dict(reference.state_dict())
    candidate.transformer.h[2].attn.register_forward_pre_hook(forget, with_kwargs=True)
    ids = torch.randint(32, (1, 5))
    result = parity.check(reference, candidate, kwargs={"input_ids": ids}, backend=Swarm(), checks=ALL[:3])
    assert {comparison.check for comparison in result.failure.comparisons} == {"decode"}


@pytest.mark.parametrize("family", ["bloom", "gpt2", "llama"])
def test_a_span_is_those_blocks_and_reads_no_other_file(tmp_path, family):
    model = language_model(family, intermediate_size=8).eval()
    model.save_pretrained(tmp_path, max_shard_size=1)
    for file in tmp_path.glob("*.safetensors"):
        if not any(".1." in name for name in safetensors.torch.load_file(file)):
            file.unlink()
    states = model(torch.randint(32, (2, 5)), output_hidden_states=True).hidden_states
    span = load_blocks(tmp_path, range(1, 2))
    torch.testing.assert_close(span(inputs_embeds=states[1]).last_hidden_state, states[2])
    assert {name.split(".")[1] for name in span.state_dict()} == {"0"}


def test_a_span_outside_the_checkpoint_is_refused():
    with pytest.raises(parity.InvalidArgument, match="within the 6 blocks"):
        load_blocks(tiny_bloom(), range(4, 7))


SCRIPT = """
import sys, torch, parity
from parity_swarm import Swarm

model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
print(parity.check(model, model, torch.randn(3, 2), backend=Swarm()).status, "hivemind" in sys.modules, flush=True)
sys.stdin.read()
"""


def listeners(processes):
    return [c.laddr.ip for p in processes for c in p.net_connections("inet") if c.status in ("LISTEN", "NONE")]


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_every_listener_is_on_loopback_and_nothing_is_left_behind(tmp_path_factory, ending):
    scratch, before = tmp_path_factory.mktemp("t", numbered=True), set(Path("/tmp").glob("hivemind-*"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=os.environ | {"TMPDIR": str(scratch)}, **pipes) as parent:
        assert parent.stdout.readline() == "passed False\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        assert [process.name() for process in family].count("p2pd") == 4
        assert len(listeners(family)) >= 4
        assert all(ipaddress.ip_address(address).is_loopback for address in listeners(family))
        if ending == "kill":
            parent.kill()
    limit = time.monotonic() + 30

    def left():
        running = [process for process in family if process.is_running() and process.status() != "zombie"]
        return running + list(scratch.glob("parity-*")) + list(set(Path("/tmp").glob("hivemind-*")) - before)

    while left() and time.monotonic() < limit:
        time.sleep(0.1)
    assert left() == []


@pytest.mark.parametrize("hangs", [1, 2])
def test_a_peer_that_hangs_as_it_starts_gets_one_more_try(monkeypatch, tmp_path, hangs):
    (tmp_path / "peer.py").write_text(
        "import os, time\n"
        "def start(folder, threads, tries, hangs):\n"
        "    os.mkdir(os.path.join(tries, str(number := len(os.listdir(tries)))))\n"
        "    time.sleep(600 * (number < hangs))\n"
        "    return 'id', []\n"
    )
    (tries := tmp_path / "tries").mkdir()
    monkeypatch.setattr(peers, "__file__", str(tmp_path / "peers.py"))
    monkeypatch.setattr(peers, "start_seconds", lambda: 3)
    with contextlib.closing(peers.Peers(())) as swarm:
        with pytest.raises(parity.ParityError, match="timed out") if hangs == 2 else contextlib.nullcontext():
            swarm.start("The DHT", "peer.py:start", str(tries), hangs)
        assert (len(list(tries.iterdir())), len(swarm.members), swarm.alive) == (2, 1, hangs == 1)


def test_a_peer_that_is_killed_holding_a_lock_of_hivemind_does_not_hang_later_peers(tmp_path):
    (script := tmp_path / "locks.py").write_text(
        "from hivemind.utils.mpfuture import MPFuture\n\n"
        "def take():\n"
        "    return MPFuture._update_lock.acquire(timeout=5)\n"
    )
    for _ in range(2):
        with contextlib.closing(peers.Peers(("hivemind",))) as swarm:
            peer = swarm.start("The DHT", "node.py:join", [])
            assert peer.workers.call(FileFunction(f"{script}:take"), timeout=30, doing="locking") == [True]
