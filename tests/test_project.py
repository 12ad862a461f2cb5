"""The docs' examples, what importing parity loads, and loading from the hub."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import parity
import parity.adapter

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in p.read_text()],
    ids=lambda p: p.name,
)
def test_the_examples_in_the_docs_pass(pytester, project, page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    pytester.makepyfile(**{f"test_{number}": block for number, block in enumerate(blocks)})
    outcome = project()
    assert outcome.ret == 0
    assert outcome.parseoutcomes()["passed"] >= len(blocks)
    assert {result["status"] for result in outcome.results.values()} == {"passed"}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_of_the_manual_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose):
        file, _, section = link.partition("#")
        target = page.parent / (file or page.name)
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if section else [""]
        assert section in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link
    assert page.name == "README.md" or f"(docs/{page.name})" in (ROOT / "README.md").read_text()


def test_reporting_does_not_import_torch():
    code = "import sys, parity.cli.report, parity.reports.terminal; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("module", [parity, parity.adapter])
def test_every_public_name_loads_and_is_documented(module):
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in module.__all__ if not (getattr(module, name) and name in manual)] == []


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
