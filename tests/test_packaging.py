"""The package as a user installs it, in a new environment and outside the checkout. Run this with `make package`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


class Environment:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)

    def run(self, program, *arguments, status=0):
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))}
        command = [self.folder / "bin" / program, *arguments]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1200)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def install(self, *arguments):
        self.run("pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", *arguments)

    def results(self, source, *options, status=0):
        Path("test_mine.py").write_text(source)
        self.run("pytest", "--parity-report=out", "--parity-examples=2", *options, status=status)
        assert "<h1" in Path("out/index.html").read_text()
        return sorted(json.loads(Path("out/report.json").read_text())["results"], key=lambda result: result["backend"])


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One environment serves all the tests, because installing torch takes most of their time."""
    return Environment(tmp_path_factory.mktemp("venv"))


@pytest.fixture
def bare(shared, wheel):
    shared.run("pip", "uninstall", "-y", "pytest-parity", "transformers")
    shared.install(wheel)
    return shared


def example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_without_an_extra_its_backend_skips_and_names_the_install_command(bare):
    suite = """
import parity, parity_gguf, parity_ipu, parity_jax, parity_mlx, parity_moe, parity_onnx, parity_swarm, parity_tp, torch

def stack():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))

case = parity.Case("stack", stack, stack, parity.normal((1, 2, 4)))
backends = [parity.Local(), parity_swarm.Swarm(2), parity_onnx.OnnxRuntime(), parity_jax.Jax()]
suite = parity.Suite([case], backends=backends)
"""
    jax, local, onnx, swarm = bare.results(suite)
    assert "pytest-parity[onnx]" in onnx["reason"]
    assert "pytest-parity[jax]" in jax["reason"]
    assert (local["status"], swarm["status"]) == ("passed", "skipped")
    assert re.search(r"pip install .*\[swarm\]", swarm["reason"])
    assert bare.results(suite, "--parity-require=swarm", status=1)[-1]["status"] == "failed"
    assert re.search(
        r"(?i)install .*pytest-parity.*\bhf\b", bare.run("parity", "check", "distilbert/distilgpt2", status=2)
    )


def test_a_separate_package_adds_a_backend_through_its_entry_point(bare):
    source = example("docs/backends.md")
    package = Path("parity-exported")
    package.mkdir()
    (package / "parity_exported.py").write_text(source)
    (package / "pyproject.toml").write_text(
        '[project]\nname = "parity-exported"\nversion = "1"\n'
        '[project.entry-points."parity.backends"]\nexported = "parity_exported:Exported"\n'
    )
    assert "exported" not in bare.run("parity", "backends")
    bare.install(package.resolve())
    assert re.search(r"^exported +ready", bare.run("parity", "backends"), re.MULTILINE)
    suite = """
import parity, torch
from parity_exported import Exported, mlp

def other(hidden):
    return torch.nn.Sequential(torch.nn.Linear(hidden, 8), torch.nn.SiLU())

cases = [parity.Case(factory.__name__, mlp, factory, parity.normal("3 hidden")) for factory in (mlp, other)]
suite = parity.Suite(cases, dims={"hidden": 4}, backends=[parity.Local(), Exported()])
"""
    results = bare.results(suite, "--parity-backend=exported", "--parity-require=exported", status=1)
    assert [(r["backend"], r["status"]) for r in results] == [("exported", "passed"), ("exported", "failed")]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_tutorials_suite_and_parity_check_run(shared, wheel, source):
    """The git URL gives what is committed."""
    shared.run("pip", "uninstall", "-y", "pytest-parity")
    # Older pips take a URL without a host for a path.
    url = wheel.as_uri() if source == "wheel" else f"git+{ROOT.as_uri().replace('://', '://localhost')}"
    shared.install(f"pytest-parity[hf] @ {url}")
    tiny = """
import parity, transformers
print(parity.__file__)
config = transformers.GPT2Config(vocab_size=64, n_positions=256, n_embd=16, n_layer=2, n_head=2)
transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
"""
    assert str(shared.folder) in shared.run("python", "-c", tiny)
    assert [result["status"] for result in shared.results(example("docs/tutorial.md"))] == ["passed", "passed"]
    assert "PASSED: tiny" in shared.run("parity", "check", "tiny", "--dtype=float32")


def test_reports_merge_where_only_jinja_is_installed(wheel, tmp_path):
    """A CI job that only merges reports need not download torch."""
    slim = Environment(tmp_path / "slim")
    slim.install("--no-deps", wheel, "jinja2", "markupsafe")
    result = {"id": "a", "suite": "s", "case": "c", "backend": "tp", "dtype": "float32", "device": "cpu"}
    for status in ("passed", "failed"):
        Path(f"{status}.json").write_text(json.dumps({"schema": 1, "results": [result | {"status": status}]}))
    assert "1 of 2 results fails" in slim.run("parity", "report", "passed.json", "failed.json", "--markdown")
