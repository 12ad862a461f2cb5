"""What importing parity loads, the contract of a backend, and loading from the hub."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import parity

ROOT = Path(__file__).parents[1]


def test_reporting_does_not_import_torch():
    code = "import sys, parity.cli.report, parity.reports.terminal; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_any_public_name_may_be_the_first_to_load():
    code = """
import importlib, sys, parity
for name in parity.__all__:
    for loaded in [module for module in sys.modules if module.split(".")[0] == "parity"]:
        del sys.modules[loaded]
    print(getattr(importlib.import_module("parity"), name).__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == parity.__all__


def test_a_backend_that_breaks_the_contract_is_named(run):
    class Forgetful(parity.Backend):
        name = "forgetful"

        def load_candidate(self, job):
            return None

        def run(self, candidate, job):
            return []

    result = run(lambda: abs, lambda: abs, backend=Forgetful())
    assert (result.status, "Forgetful.run of the backend 'forgetful' returned []" in result.reason) == ("error", True)


def test_the_pretrained_suite_skips_without_a_way_to_download(pytester, project, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("HF_HUB_CACHE", str(pytester.mkdir("empty")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pytester.makepyfile((ROOT / "suites" / "test_distilgpt2.py").read_text())
    outcome = project()
    outcome.assert_outcomes(skipped=2)
    outcome.stdout.fnmatch_lines(["Skipped: distilbert/distilgpt2 is not in the cache and cannot be downloaded*"])


def test_every_tox_environment_has_a_valid_configuration(tmp_path):
    pytest.importorskip("tox")
    command = [sys.executable, "-m", "tox", "config", "-e", "ALL", "-k", "pass_env", "set_env", "commands"]
    shown = subprocess.check_output([*command, "--workdir", tmp_path], cwd=ROOT, text=True)
    assert "[testenv:ipu-hw]" in shown
    assert "Exception" not in shown


def test_tox_installs_each_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [wanted for name, wanted in project["optional-dependencies"].items() if name != "dev"]
    bounds = set(re.findall(r"([\w-]+)>=([\d.]+)", str([project["dependencies"], extras])))
    pins = set(re.findall(r"([\w-]+)==([\d.]+?)(?:\.0)*$", (ROOT / "tox.ini").read_text(), re.MULTILINE))
    assert len(bounds) > 15
    assert {(name, re.sub(r"(\.0)+$", "", version)) for name, version in bounds} <= pins
