"""Ranks on two hosts under torchrun, and items on xdist workers that share no folder with the controller."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import parity
from parity.adapter import Observation, Tagged
from parity.workers import named, plain
from parity.workers.hosts import Listener

ADDRESSES = ("10.77.0.1", "10.77.0.2")
SUITE = """
import os, signal, time, psutil, torch, parity
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from parity_moe import MoE
from parity_tp import TensorParallel

def head(hidden, activation=nn.Identity):
    return nn.Sequential(nn.Linear(hidden, 7), activation())

def sharded(reference, mesh, rank, world_size):
    assert os.environ["WHICH_HOST"] == str(2 * rank // world_size)
    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    assert listening == {os.environ["OWN_ADDRESS"]}, listening
    return parallelize_module(reference, mesh, {"0": ColwiseParallel(output_layouts=Replicate())})

def on_the_second(name, what):
    def candidate(reference):
        return lambda x: what(reference(x)) if os.environ["WHICH_HOST"] == "1" else reference(x)
    return parity.Case(name, head, candidate, X)

def stall(y):
    print("about to stall")
    torch.distributed.all_reduce(y.detach())
    time.sleep(1000)

X, DIMS = parity.normal("rows hidden"), {"rows": (1, 9), "hidden": (2, 9)}
faults = parity.Suite(
    [
        on_the_second("scaled", lambda y: y * 1.01),
        on_the_second("killed", lambda y: os.kill(os.getpid(), signal.SIGKILL)),
        on_the_second("stalls", stall),
        parity.Case("object", lambda: lambda x, _: x, lambda: lambda x, _: x, (X, object())),
    ],
    dims=DIMS, backends=[TensorParallel(2)], max_examples=2,
)
right = parity.Suite(
    [parity.Case("right", head, sharded, X)],
    dims=DIMS, grid={"activation": [nn.Tanh]}, max_examples=3,
    backends=[TensorParallel(3, setup=lambda rank: None), MoE(2, routers=[])],
)

def test_check_stays_here():
    result = parity.assert_parity(torch.sin, torch.sin, torch.ones(3), backend=TensorParallel(2))
    assert "All ranks ran on this host" in " ".join(result.notes)
"""


def ip(text):
    return subprocess.run(["ip", *text.split()], capture_output=True).returncode == 0


@pytest.fixture
def two_hosts():
    """For each host, the start of a command that runs a module there as torchrun's, and its address."""
    names = [f"parity{os.getpid()}{end}" for end in "ab"]
    with contextlib.ExitStack() as stack:
        if shutil.which("ip") and ip(f"netns add {names[0]}"):
            stack.callback(lambda: [ip(f"netns delete {name}") for name in names])
            assert ip(f"netns add {names[1]}")
            assert ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
            for name, address in zip(names, ADDRESSES, strict=True):
                for step in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
                    assert ip(f"-n {name} {step}")
            torchrun = f"{sys.executable} -m torch.distributed.run --nnodes=2 --master-addr={ADDRESSES[0]}"
            yield [(f"ip netns exec {names[n]} {torchrun} --node-rank={n} -m", ADDRESSES[n]) for n in range(2)]
            return
        # torchrun's own store would listen on every interface, so without namespaces this stands in for its agents.
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        _store = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach())
        shared = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={port} WORLD_SIZE=2 GROUP_WORLD_SIZE=2 LOCAL_RANK=0"
        start = f"env {shared} TORCHELASTIC_USE_AGENT_STORE=True"
        yield [(f"{start} RANK={n} GROUP_RANK={n} {sys.executable} -m", "127.0.0.1") for n in range(2)]


def test_ranks_span_the_hosts_of_torchrun(two_hosts, tmp_path):
    processes = []
    for number, (start, address) in enumerate(two_hosts):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "test_it.py").write_text(SUITE)
        (folder / "test_stale.py").write_text(SUITE.partition("faults =")[0] + STALE + f"# {number}")
        command = f"{start} pytest --parity-torchrun --parity-report=out --parity-timeout=10"
        environment = os.environ | {"WHICH_HOST": str(number), "OWN_ADDRESS": address}
        processes.append(subprocess.Popen(shlex.split(command), cwd=folder, env=environment))
    try:
        assert [process.wait(600) for process in processes] == [1, 1]
    finally:
        for process in processes:
            process.terminate()
    assert not (tmp_path / "1" / "out").exists()
    assert not (tmp_path / "0" / ".pytest_cache/v/cache/lastfailed").read_text().count("test_check_stays_here")
    report = json.loads((tmp_path / "0" / "out" / "report.json").read_text())
    results = {(r["case"], r["backend"]): parity.Result.from_dict(r) for r in report["results"]}
    for backend, hosts in (("tp", [0, 0, 1]), ("moe", [0, 1])):
        result = results["right", backend]
        assert (result.status, result.examples) == ("passed", 3), str(result)
        assert [two_hosts[h][1] in name for h, name in zip(hosts, result.details["hosts"], strict=True)] == [
            True
        ] * len(hosts)
    assert {(*c.ranks,) for c in results["scaled", "tp"].failure.comparisons if c.check == "forward"} == {(1,)}
    for case, words in {
        "killed": [f"Rank 1 on {socket.gethostname()} ({two_hosts[1][1]}) died", "SIGKILL"],
        "stalls": ["timed out after 10 s", "in stall", "about to stall", "rank 1: all_reduce"],
        "object": ["a object cannot cross the network"],
        "stale": ["its file differs from the first host's"],
    }.items():
        result = results[case, "tp"]
        assert (result.status, [word for word in words if word not in result.describe()]) == ("error", []), str(result)


STALE = """
stale = parity.Suite([parity.Case("stale", head, head, X)], dims=DIMS, backends=[TensorParallel(2)], max_examples=1)
"""


@pytest.mark.parametrize(
    ("variables", "options", "words"),
    [({}, [], "for a pytest that torchrun started"), ({"GROUP_RANK": "0"}, ["-n1"], "Leave out xdist's")],
)
def test_the_flag_is_refused_where_it_would_do_nothing(pytester, monkeypatch, variables, options, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    outcome = pytester.runpytest_subprocess("--parity-torchrun", *options)
    assert (outcome.ret, words in outcome.stderr.str()) == (pytest.ExitCode.USAGE_ERROR, True)


def test_messages_for_other_hosts_keep_ties_strides_and_kinds():
    weight, x = torch.nn.Parameter(torch.randn(2, 3)), torch.randn(3, 4, dtype=torch.bfloat16).T
    sent = Observation(dtypes={torch.float16})
    sent.outputs = {"x": x, "text": b"ab", "a": weight, "b": weight}
    got = named.loads([bytearray(frame) for frame in named.dumps(sent)[0]])
    assert got.outputs["a"] is got.outputs["b"]
    assert (type(got.outputs["a"]), got.dtypes, got.outputs["text"]) == (torch.nn.Parameter, {torch.float16}, b"ab")
    torch.testing.assert_close(got.outputs["x"], x, check_stride=True, rtol=0, atol=0)


@pytest.mark.parametrize(
    "node",
    [
        Tagged("ours", ("os", "getpid")),
        Tagged("ours", ("parity.common.limits", "Path")),
        Tagged("dataclass", (Tagged("ours", ("parity.common.errors", "Skip")), {})),
    ],
)
def test_a_message_from_another_host_can_name_only_our_own_code(node):
    with pytest.raises(ValueError, match="which none of ours would"):
        named.loads(plain.dumps(node)[0])


def test_a_connection_without_the_token_is_turned_away():
    with contextlib.closing(Listener("127.0.0.1", "right")) as listener, contextlib.ExitStack() as stack:
        for words in (b"wrong1", b"right2"):
            stack.enter_context(socket.create_connection(("127.0.0.1", listener.port))).sendall(words)
        assert stack.enter_context(listener.admit(10)).recv(1) == b"2"


@pytest.mark.filterwarnings("ignore:.*rsync")
def test_results_and_bundles_come_back_from_remote_xdist_workers(pytester, project, tmp_path):
    pytester.makeini("[pytest]")
    pytester.makepyfile(
        test_it="import parity, torch\n"
        "case = parity.Case('off', lambda: torch.sin, lambda: torch.tanh, parity.normal('rows'))\n"
        "suite = parity.Suite([case], dims={'rows': (1, 9)})"
    )
    remote = ["-d", f"--tx=popen//chdir={tmp_path / 'far'}", f"--rsyncdir={pytester.path}", "--rsyncignore=out"]
    (first,) = project(*remote, str(pytester.path)).results.values()
    assert [*(tmp_path / "far").rglob("test_it.py")]
    assert not [*(tmp_path / "far").rglob("*.safetensors")]
    stored = parity.load_replay(pytester.path / first["failure"]["replay"])
    torch.testing.assert_close(stored.candidate["output"], stored.args[0].tanh())
    command = shlex.split(first["failure"]["command"])
    assert command[1] == "test_it.py::suite::off[local-float32]"
    (again,) = project(*remote, str(pytester.path), command[2]).results.values()
    assert (again["examples"], again["failure"]["comparisons"]) == (1, first["failure"]["comparisons"])
