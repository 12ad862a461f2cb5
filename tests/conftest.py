import gc
import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import parity
from parity.cli import main
from parity.search.item import Item, Settings

# It builds environments of its own, so it runs only when it is named. The released suite is data for a test.
# The tests in gpu/ need a GPU or the stand-in for one, and gpu/run.py runs them.
collect_ignore = ["test_packaging.py", "released", "gpu"]
# With torch and transformers loaded, Python's default would spend a tenth of the time on looking for garbage.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def run(tmp_path):
    """Runs one case as the plugin would, and returns its result."""

    def run(reference, candidate, inputs=None, *, dims=None, backend=None, dtype=torch.float32, **options):
        settings = {"examples": 4, "timeout": 60, "replay_folder": tmp_path}
        settings |= {name: options.pop(name) for name in ("examples", "timeout", "seed", "replay") if name in options}
        pinned = options.pop("pinned", ())
        case = parity.Case("case", reference, candidate, inputs or parity.normal("rows hidden"), **options)
        backend = backend or parity.Local()
        dims = {"rows": (1, 9), "hidden": (2, 12)} if dims is None else dims
        suite = parity.Suite([case], dims=dims, backends=[backend], examples=pinned)
        return suite.run(Item("test.py::suite::case", "suite", case, backend, dtype), Settings(**settings))

    return run


@pytest.fixture
def project(pytester):
    """Runs pytest in a process of its own, and returns the outcome with the report's results by item name."""

    def project(*args):
        # That plugin collects the garbage several times over at the end.
        outcome = pytester.runpytest_subprocess("-pno:unraisableexception", "--parity-report=out", *args, timeout=600)
        file = pytester.path / "out" / "report.json"
        if file.exists():
            outcome.report = json.loads(file.read_text(), parse_constant=pytest.fail)
            outcome.results = {result["id"].rpartition("::")[2]: result for result in outcome.report["results"]}
        return outcome

    return project


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the `parity` command in an empty folder, with no network."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "HF_HUB_OFFLINE", True)

    def run(line):
        Path("parity-report/report.json").unlink(missing_ok=True)
        capsys.readouterr()
        try:
            status = main(shlex.split(line))
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        report = Path("parity-report/report.json")
        results = json.loads(report.read_text())["results"] if report.exists() else []
        assert "Traceback" not in out + err
        return SimpleNamespace(status=status, out=out, err=err, results=results)

    return run
