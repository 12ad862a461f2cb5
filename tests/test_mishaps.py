"""Whatever happens to a worker or to pytest, no run hangs, passes falsely, loses results or leaves anything behind."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import parity
from mishaps import MISHAPS, strike
from parity.adapter import RunError, Workers
from parity.reports.files import write_files
from parity_ipu import IPU, Graph
from parity_moe import MoE
from parity_swarm import Swarm
from parity_swarm.peers import Peer
from parity_tp import TensorParallel

ONE = {"dims": {"rows": 3, "hidden": 4}, "examples": 1}
PHASES = ("load", "forward", "backward")
HANGS = ("stopped", "flood", "hang")


class Unlucky(nn.Linear):
    def __init__(self, hidden, mishap=None, phase=None):
        super().__init__(hidden, hidden)
        self.mishap, self.phase = mishap, phase
        self.meet("load")

    def __setstate__(self, state):
        super().__setstate__(state)
        self.meet("load")

    def meet(self, phase):
        if phase == self.phase and os.environ.get("RANK", "1") == "1":
            strike(self.mishap)

    def forward(self, x):
        self.meet("forward")
        y = super().forward(x)
        if y.requires_grad:
            y.register_hook(lambda _: self.meet("backward"))
        return y


def model(hidden, mishap=None, phase=None):
    return nn.Sequential(Unlucky(hidden, mishap, phase))


def seconds_for(mishap):
    """A server that exits is missed only at the limit, since its child keeps the connection open."""
    return 2 if mishap in HANGS else 10 if mishap == "exit" else 60


def assert_error(result, mishap):
    assert (result.status, MISHAPS[mishap][1] in str(result)) == ("error", True), str(result)


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize("backend", [TensorParallel(2), MoE(2), Swarm(1)], ids=lambda backend: backend.label)
def test_a_mishap_is_an_error_with_its_cause_and_the_next_item_passes(run, backend, mishap, phase, monkeypatch):
    if why := backend.unavailable():
        pytest.skip(why)
    limit = seconds_for(mishap)
    assert run(model, model, backend=backend, **ONE).passed
    with monkeypatch.context() as patch:
        # A server loads its blocks by unpickling them, which shares the limit on imports.
        patch.setattr("parity.workers.deadline._START_EXTRA_SECONDS", 0)
        result = run(model, lambda hidden: model(hidden, mishap, phase), backend=backend, timeout=limit, **ONE)
    assert_error(result, mishap)
    assert run(model, model, backend=backend, **ONE).passed


@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize("kind", [TensorParallel, MoE])
def test_a_mishap_while_a_rank_starts_is_an_error_too(run, kind, mishap):
    backend = kind(2, setup=lambda rank: rank and strike(mishap))
    assert_error(run(model, model, backend=backend, timeout=seconds_for(mishap), **ONE), mishap)
    assert run(model, model, backend=kind(2), **ONE).passed


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_mishap_while_a_server_starts_is_an_error_and_leaves_no_peer(run, mishap, monkeypatch):
    pytest.importorskip("hivemind")
    started, call = [], Peer.call

    def unlucky(peer, function, *args, **options):
        started.extend(peer.workers.pids)
        if function == "server.py:start":
            return peer.workers.call(strike, mishap, **options | {"timeout": seconds_for(mishap)})
        return call(peer, function, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Peer, "call", unlucky)
        assert_error(run(model, model, backend=Swarm(7), **ONE), mishap)
    # The DHT and the first server were started, and the server once more if it hung.
    assert len(started) == (3 if mishap in HANGS else 2)
    assert not any(map(psutil.pid_exists, started))
    assert run(model, model, backend=Swarm(1), **ONE).passed


IPU_CODE = """
def good(x):
    return -x

def load(x):
    strike({mishap!r})

def run(x):
    import popxl

    popxl.Session.run = lambda *_: strike({mishap!r})
    return -x
"""


@pytest.mark.parametrize("phase", ["start-up", "load", "run"])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_mishap_of_the_ipu_worker_is_an_error_too(run, mishap, phase, tmp_path, monkeypatch):
    """One run of a session holds the forward and the backward pass."""
    source = Path(__file__).with_name("mishaps.py").read_text()
    (file := tmp_path / "graph.py").write_text(source + IPU_CODE.format(mishap=mishap))
    backend, good = IPU(1, "emulator"), Graph(f"{file}:good")
    with monkeypatch.context() as patch:
        if phase == "start-up":
            (tmp_path / "popxl.py").write_text(f"{source}\nstrike({mishap!r})")
            (python := tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}" exec {sys.executable} "$@"')
            python.chmod(0o755)
            patch.setattr("parity_ipu.backend.start_seconds", lambda: seconds_for(mishap))
            result = run(lambda: torch.neg, good, backend=IPU(1, python=python), **ONE)
        else:
            assert run(lambda: torch.neg, good, backend=backend, **ONE).passed
            bad = Graph(f"{file}:{phase}")
            result = run(lambda: torch.neg, bad, backend=backend, timeout=seconds_for(mishap), **ONE)
    assert_error(result, mishap)
    assert run(lambda: torch.neg, good, backend=backend, **ONE).passed


def test_a_worker_stopped_between_calls_times_out():
    workers = Workers({"The worker": {}})
    os.kill(workers.call(os.getpid, timeout=60, doing="it")[0], signal.SIGSTOP)
    with pytest.raises(RunError, match=r"timed out after 1 s(.|\n)*stopped by a signal"):
        workers.call(os.getpid, timeout=1, doing="it")
    workers.close()


def test_a_hang_in_unpickling_names_the_limit_that_ran_out(monkeypatch):
    workers = Workers({"The worker": {}})
    workers.call(repr, model(1), timeout=60, doing="it")
    monkeypatch.setattr("parity.workers.supervisor.start_seconds", lambda: 2)
    with pytest.raises(RunError, match="timed out after 2 s in importing and unpickling, before it"):
        workers.call(repr, model(1, "hang", "load"), timeout=1, doing="it")
    workers.close()


@pytest.mark.parametrize("where", ["interpreter", "preload"])
def test_a_hang_at_start_up_is_reported_within_the_time_out(run, where, tmp_path, monkeypatch):
    monkeypatch.setattr("parity.workers.deadline._START_EXTRA_SECONDS", 1)
    (tmp_path / "stuck.py").write_text("import time\ntime.sleep(1000)")
    (tmp_path / "graph.py").write_text("def good(x):\n    return -x")
    (python := tmp_path / "python").write_text("#!/bin/sh\nexec sleep 1000")
    python.chmod(0o755)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    if where == "preload":
        result = run(model, model, backend=TensorParallel(1, preload=["stuck"]), timeout=1, **ONE)
    else:
        graph = Graph(f"{tmp_path / 'graph.py'}:good")
        result = run(lambda: torch.neg, graph, backend=IPU(1, "emulator", python=python), timeout=1, **ONE)
    assert (result.status, "timed out after 3 s. If it is only slow" in result.reason) == ("error", True)


def test_a_flood_does_not_stay_on_the_disk():
    workers = Workers({"The worker": {}})
    workers.call(lambda: print("chatter " * 2**21, "the end"), timeout=60, doing="it")
    assert eventually(lambda: sum(file.stat().st_size for file in workers.folder.iterdir()) <= 2**22)
    assert workers.logs()["the worker"].endswith("chatter  the end")
    workers.close()


def eventually(holds, seconds=60):
    limit = time.monotonic() + seconds
    while not holds() and time.monotonic() < limit:
        time.sleep(0.05)
    return holds()


SUITE = """
import pathlib, time, torch, parity
from parity_tp import TensorParallel

def stall(x):
    pathlib.Path("stalled").touch()
    time.sleep(1000)

cases = [parity.Case(f.__name__, lambda: torch.sin, lambda f=f: f, parity.normal("3")) for f in (torch.sin, stall)]
suite = parity.Suite(cases, backends=[TensorParallel(2)], max_examples=1)
"""


@pytest.mark.parametrize("ending", ["Ctrl-C", "SIGKILL", "crashed xdist worker"])
def test_a_run_that_is_cut_short_keeps_its_results_and_leaves_nothing(tmp_path, ending):
    (tmp_path / "test_it.py").write_text(SUITE)
    (scratch := tmp_path / "scratch").mkdir()
    xdist = ["-n1", "--max-worker-restart=0"] * ("xdist" in ending)
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "--parity-report=out", *xdist],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        # A job that a shell put in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as parent:
        assert eventually((tmp_path / "stalled").exists, 300)
        family = psutil.Process(parent.pid).children(recursive=True)
        if ending == "SIGKILL":
            assert eventually(lambda: (file := tmp_path / "out/report.json").exists() and "stall" in file.read_text())
        family[0].kill() if xdist else parent.send_signal(signal.SIGINT if ending == "Ctrl-C" else signal.SIGKILL)
    assert len(family) == 3 + bool(xdist)
    assert eventually(lambda: not [p for p in family if p.is_running() and p.status() != "zombie"])
    assert eventually(lambda: not list(scratch.glob("parity-*")))
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert [(result["case"], result["status"]) for result in report["results"]] == [
        ("sin", "passed"),
        ("stall", "error"),
    ]
    assert report["complete"] is False


def test_two_runs_at_once_do_not_collide(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE.replace("sin, stall)]", "sin, torch.tanh)]"))
    command = [sys.executable, "-m", "pytest", "--parity-report=out"]
    runs = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert ["1 failed, 1 passed" in run.communicate()[0] for run in runs] == [True, True]
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (report["complete"], [result["status"] for result in report["results"]]) == (True, ["passed", "failed"])
    assert parity.load_replay(tmp_path / report["results"][1]["failure"]["replay"]).candidate
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["index.html", "replays", "report.json"]


def test_the_two_files_of_a_report_come_from_one_writer(tmp_path):
    files, start = [tmp_path / "one", tmp_path / "other"], '{"schema": 1, "complete": true, "environment": '
    with ThreadPoolExecutor(4) as pool:
        for _ in range(100):
            list(pool.map(lambda text: write_files(dict.fromkeys(files, start + text)), "abcd"))
            assert files[0].read_text() == files[1].read_text()


def test_a_folder_that_cannot_be_written_is_a_clear_error(pytester):
    pytester.makepyfile("def test_it(): pass")
    # Not even root can make a folder there.
    outcome = pytester.runpytest("--parity-report=/dev/fd/report")
    assert outcome.ret == 1
    outcome.stdout.fnmatch_lines(["The report could not be written to /dev/fd/report: *choose another folder."])


def test_a_full_disk_is_a_clear_error_and_leaves_the_earlier_report_whole(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it(): pass")

    def pytest_with(most_bytes):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))

        command = [sys.executable, "-B", "-m", "pytest", "-s", "-p", "no:cacheprovider", "--parity-report=out"]
        return subprocess.run(command, cwd=tmp_path, preexec_fn=limit, capture_output=True, text=True)

    assert pytest_with(2**30).returncode == 0
    before = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    outcome = pytest_with(len(before["report.json"]) + 100)
    assert (outcome.returncode, "The report could not be written" in outcome.stdout) == (1, True)
    assert {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()} == before
