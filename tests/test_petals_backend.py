"""The Petals backend. All but its refusals need the interpreter that PARITY_PETALS_PYTHON names."""

import contextlib
import ipaddress
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import torch

import parity
from bloom import tiny_bloom
from parity.hf import pretrained
from parity_swarm import Petals
from parity_swarm.petals_network import PetalsNetwork, Plan

PYTHON = os.environ.get("PARITY_PETALS_PYTHON")
SUITES = Path(__file__).parents[1] / "suites"
IDS = {"input_ids": parity.token_ids("batch seq", 64)}
SHAPE = {"dims": {"batch": 2, "seq": 6}, "examples": 1}
needs_petals = pytest.mark.skipif(not PYTHON, reason="PARITY_PETALS_PYTHON names no interpreter")


def local():
    return pretrained(tiny_bloom(), use_cache=False)


@pytest.fixture(scope="module")
def swarm():
    plan = Plan(PYTHON, tiny_bloom(), None, "float32", 2, (), "theirs", 120.0)
    with contextlib.closing(PetalsNetwork(plan)) as network:
        yield network


@needs_petals
def test_the_shipped_suite_joins_the_swarm_that_the_environment_names(swarm, pytester, project, monkeypatch):
    for name in ("test_petals.py", "bloom.py"):
        shutil.copy(SUITES / name, pytester.path)
    monkeypatch.setenv("INITIAL_PEERS", " ".join(swarm.addresses))
    monkeypatch.setenv("MODEL_NAME", tiny_bloom())
    monkeypatch.setenv("REF_NAME", str(shutil.copytree(tiny_bloom(), pytester.path / "reference")))
    monkeypatch.setenv("BLOCK_UID", "theirs.2")
    outcome = project("-k", "joined and float32", "--parity-examples=0")
    outcome.assert_outcomes(passed=2, deselected=3)
    whole = outcome.results["whole[petals-joined-float32]"]
    assert whole["checks"] == ["forward", "backward", "decode", "generate"]
    assert set(whole["not_checked"]) == {"gradients of the blocks' parameters", "generation in a padded batch"}
    assert "rpc_backward(blocks=2:3" in swarm.logs()["server 0"]


@needs_petals
def test_a_swarm_with_other_weights_fails_and_padding_is_not_checked(swarm, run):
    def other():
        model = local()
        model.transformer.h[4].mlp.dense_4h_to_h.bias.data *= 1.01
        return model

    backend = Petals(initial_peers=swarm.addresses, dht_prefix="theirs")
    result = run(other, tiny_bloom, IDS, backend=backend, checks=["forward", "backward", "decode"], **SHAPE)
    assert {comparison.check for comparison in result.failure.comparisons} == {"forward", "backward", "decode"}
    masked = IDS | {"attention_mask": parity.padding_mask("batch seq")}
    result = run(local, tiny_bloom, masked, backend=backend, dims=SHAPE["dims"], examples=3)
    assert (result.status, "padded inputs" in result.not_checked) == ("passed", True)


@needs_petals
def test_a_wrong_prefix_is_an_error_that_says_so(swarm, run):
    result = run(local, tiny_bloom, IDS, backend=Petals(initial_peers=swarm.addresses, dht_prefix="typo"), **SHAPE)
    assert (result.status, "announces typo.0, typo.1" in result.reason) == ("error", True)


@needs_petals
def test_every_listener_is_on_loopback_and_a_lost_server_is_named(swarm):
    workers = [psutil.Process(pid) for peer in swarm.members for pid in peer.workers.pids]
    family = [*workers, *(child for worker in workers for child in worker.children(recursive=True))]
    addresses = [c.laddr.ip for p in family for c in p.net_connections("inet") if c.status in ("LISTEN", "NONE")]
    assert len(addresses) >= 4
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
    os.killpg(swarm.servers[1].workers.pids[0], 9)
    with pytest.raises(parity.ParityError, match=rf"Server 1 \(peer {swarm.servers[1].id}, blocks 3 to 5\) was lost"):
        swarm.call("forward_backward", torch.ones(1, 2, dtype=torch.long), None, doing="the test")


@needs_petals
def test_a_stopped_server_and_a_crashed_client_are_errors_and_the_next_item_passes(run):
    class Unlucky(Petals):
        def run(self, network, job):
            for peer, number in mishaps.pop() if mishaps else ():
                os.kill(network.members[peer].workers.pids[0], number)
            return super().run(network, job)

    # A server that does not answer is not to blame for the death of its client.
    mishaps, backend = [[(1, signal.SIGSTOP), (-1, signal.SIGSEGV)], [(1, signal.SIGSTOP)]], Unlucky(1)
    for words in (r"Server 0 .* was lost.*timed out", r"The Petals client died .* SIGSEGV", r"^$"):
        result = run(local, tiny_bloom, IDS, backend=backend, timeout=20, **SHAPE)
        assert re.search(words, result.reason), result.describe()
        assert result.status == ("passed" if words == "^$" else "error")


@needs_petals
def test_failover_passes_once_petals_carries_the_position_over(run, tmp_path):
    where = "import importlib.util as u; print(u.find_spec('petals').submodule_search_locations[0])"
    mended = shutil.copytree(subprocess.check_output([PYTHON, "-c", where], text=True).strip(), tmp_path / "petals")
    file, line = mended / "client" / "inference_session.py", "updated_sessions[0].history = "
    position = "updated_sessions[0]._position = self._server_sessions[server_idx]._position; "
    file.write_text(file.read_text().replace(line, position + line))
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec "{PYTHON}" "$@"\n')
    python.chmod(0o755)
    result = run(local, tiny_bloom, IDS, backend=Petals(python=python, failover=True), checks=["decode"], **SHAPE)
    assert (result.status, result.details["servers_killed"]) == ("passed", 1), str(result)


def test_without_an_interpreter_it_skips_and_says_how(run, monkeypatch):
    monkeypatch.delenv("PARITY_PETALS_PYTHON", raising=False)
    result = run(local, tiny_bloom, IDS, backend=Petals(), **SHAPE)
    assert (result.status, "PARITY_PETALS_PYTHON" in result.reason) == ("skipped", True)


@pytest.mark.parametrize(
    ("candidate", "options", "words"),
    [
        (local, {}, "return a checkpoint's name or folder"),
        (lambda: (tiny_bloom(), range(2)), {}, "A range of blocks takes inputs_embeds"),
        (tiny_bloom, {"train": True}, "no call=, step= or train="),
        (tiny_bloom, {}, "Give the path of an interpreter"),
    ],
)
def test_what_petals_cannot_take_is_refused(run, candidate, options, words):
    result = run(local, candidate, IDS, backend=Petals(python="/no/python"), **SHAPE, **options)
    assert (result.status, words in result.reason) == ("error", True)


@pytest.mark.parametrize(
    "options", [{"initial_peers": ["localhost:80"]}, {"initial_peers": "/ip4/127.0.0.1/tcp/1/p2p/a", "failover": True}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(parity.InvalidArgument, match="initial_peers"):
        Petals(**options)
