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
from parity_tp import TensorParallel

ONE = {"dims": {"rows": 3, "hidden": 4}, "examples": 1}
PHASES = ("load", "forward", "backward")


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


def assert_error(result, mishap):
    assert (result.status, MISHAPS[mishap][1] in str(result)) == ("error", True), str(result)


# A new swarm takes seconds to start, and MoE has the ranks of TensorParallel, so those two meet each mishap once.
EACH_ONCE = list(zip(MISHAPS, PHASES * 2, strict=True))


@pytest.mark.parametrize(
    ("backend", "mishap", "phase"),
    [
        *((TensorParallel(2), mishap, phase) for mishap in MISHAPS for phase in PHASES),
        *((backend, *pair) for backend in (MoE(2), Swarm(1)) for pair in EACH_ONCE),
    ],
    ids=lambda value: getattr(value, "label", value),
)
def test_a_mishap_is_an_error_with_its_cause_and_the_next_item_passes(run, backend, mishap, phase):
    if why := backend.unavailable():
        pytest.skip(why)
    limit = 3 if mishap in ("stopped", "flood", "hang") else 60
    assert run(model, model, backend=backend, **ONE).passed
    assert_error(run(model, lambda hidden: model(hidden, mishap, phase), backend=backend, timeout=limit, **ONE), mishap)
    assert run(model, model, backend=backend, **ONE).passed


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_mishap_at_start_up_is_an_error_too(run, mishap):
    backend = TensorParallel(2, setup=lambda rank: rank and strike(mishap))
    assert_error(run(model, model, backend=backend, timeout=2, **ONE), mishap)
    assert run(model, model, backend=TensorParallel(2), **ONE).passed


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_mishap_of_the_ipu_worker_is_an_error_too(run, mishap, tmp_path):
    (file := tmp_path / "graph.py").write_text(
        Path(__file__).with_name("mishaps.py").read_text() + f"\ndef bad(x): strike({mishap!r})\ndef good(x): return -x"
    )
    backend = IPU(1, "emulator")
    assert_error(run(lambda: torch.neg, Graph(f"{file}:bad"), backend=backend, timeout=2, **ONE), mishap)
    assert run(lambda: torch.neg, Graph(f"{file}:good"), backend=backend, **ONE).passed


def test_a_worker_stopped_between_calls_times_out():
    workers = Workers({"The worker": {}})
    os.kill(workers.call(os.getpid, timeout=60, doing="it")[0], signal.SIGSTOP)
    with pytest.raises(RunError, match=r"timed out after 1 s(.|\n)*stopped by a signal"):
        workers.call(os.getpid, timeout=1, doing="it")
    workers.close()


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
    files = [tmp_path / "one", tmp_path / "other"]
    with ThreadPoolExecutor(4) as pool:
        for _ in range(100):
            list(pool.map(lambda text: write_files(dict.fromkeys(files, text)), "abcd"))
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
