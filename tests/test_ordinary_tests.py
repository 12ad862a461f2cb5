"""`check` inside ordinary tests, fixtures in suites, and a result in a notebook."""

from pathlib import Path

import pytest
import torch
from torch import nn

import parity
from parity.cli import main

CALLS = """
import pytest, torch, parity
from torch import nn

X = torch.linspace(-2, 2, 24).view(4, 6)

def off(x):
    return x.sin() * 1.01

def test_several():
    parity.assert_parity(torch.sin, torch.sin, X)
    parity.assert_parity(torch.cos, torch.cos, X)
    parity.assert_parity(torch.exp, torch.exp, X, name="exp")

def test_expected():
    assert not parity.check(torch.sin, off, X)
    with pytest.raises(parity.ParityFailure):
        parity.assert_parity(torch.sin, off, X)

@pytest.mark.xfail(reason="Not mended yet")
def test_marked():
    parity.assert_parity(torch.sin, off, X)

def test_wrong():
    assert not parity.check(torch.sin, off, X, name="meant")
    parity.assert_parity(torch.sin, off, X)

@pytest.mark.parametrize("width", [3])
def test_drawn(width, tmp_path):
    def tiled(x):
        return x.sin() * (torch.arange(len(x)) < 5)[:, None]
    parity.assert_parity(torch.sin, tiled, (parity.normal(("rows", width)),), dims={"rows": (1, 30)})
"""


def by_name(outcome):
    return {result["id"].partition("::")[2]: result for result in outcome.report["results"]}


@pytest.mark.parametrize("options", [(), ("-n", "1")], ids=["alone", "xdist"])
def test_calls_reach_the_summary_and_the_report(pytester, project, options):
    pytester.makepyfile(test_it=CALLS)
    outcome = project(*options, "--parity-seed=7")
    outcome.assert_outcomes(passed=2, xfailed=1, failed=2)
    results = by_name(outcome)
    assert {name: result["status"] for name, result in results.items()} == {
        "test_several": "passed",
        "test_several::#2": "passed",
        "test_several::exp": "passed",
        "test_expected": "failed",
        "test_expected::#2": "failed",
        "test_marked": "known_fault",
        "test_wrong::meant": "failed",
        "test_wrong": "failed",
        "test_drawn[3]": "failed",
    }
    expected = {name for name, result in results.items() if result["expected"]}
    assert expected == {"test_expected", "test_expected::#2", "test_marked", "test_wrong::meant"}
    failure = results["test_wrong"]["failure"]
    assert (failure["example"], failure["command"]) == ({"seed": 7}, "pytest test_it.py::test_wrong --parity-seed=7")
    assert Path(failure["replay"]).parent == Path("out/replays")
    assert parity.load_replay(failure["replay"]).id == "test_it.py::test_wrong"
    assert "test_wrong" in outcome.stdout.str().partition("= parity (seed 7) =")[2]
    assert "test_several::exp" in Path("out/index.html").read_text()
    if not options:
        drawn = results["test_drawn[3]"]["failure"]
        again = by_name(project("test_it.py::test_drawn[3]", drawn["command"].split()[-1]))["test_drawn[3]"]
        assert drawn["example"]["rows"] in (6, 7)
        assert (again["status"], again["examples"], again["failure"]["example"]) == ("failed", 1, drawn["example"])


def test_an_expected_failure_is_not_red_and_the_options_reach_a_call(pytester, project):
    pytester.makepyfile(test_it=CALLS)
    assert project("-k", "expected").ret == 0
    assert main(["report", "out", "--strict", "-o", "merged"]) == 0
    pytester.makepyfile(
        test_it=CALLS
        + """
def test_slow():
    import time
    parity.assert_parity(torch.sin, lambda x: time.sleep(30), X)
"""
    )
    results = by_name(project("-k", "several or slow", "--parity-max-floor=1e-12", "--parity-timeout=1"))
    assert (results["test_several"]["status"], results["test_slow"]["status"]) == ("inconclusive", "error")
    assert main(["report", "out", "--strict", "-o", "merged"]) == 1


def test_specs_are_drawn_in_the_dtype_of_the_model():
    model = nn.Linear(6, 4).bfloat16()
    result = parity.check(model, model, (parity.normal("rows 6"),), dims={"rows": (1, 9)}, max_examples=5)
    assert (result.status, result.dtype, result.examples) == ("passed", "bfloat16", 5)
    assert len(result.shapes) > 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"args": torch.ones(2), "dims": {"rows": 3}}, "these are all given"),
        ({"args": (parity.normal("rows"),)}, "unknown dim 'rows'"),
        ({"args": torch.ones(2), "name": ""}, "tells this call"),
    ],
)
def test_what_cannot_be_drawn_is_explained(options, words):
    with pytest.raises(parity.InvalidArgument, match=words):
        parity.check(torch.sin, torch.sin, **options)


def test_factories_get_fixtures(pytester, project):
    pytester.makepyfile(
        test_it="""
import threading, pytest, torch, parity, parity_tp

@pytest.fixture
def factor():
    yield 3.0
    open("torn down", "w").close()

@pytest.fixture
def lock():
    return threading.Lock()

def scaled(factor):
    return lambda x: x * factor

def values(rows, factor):
    return torch.randn(rows) + factor

cases = [
    parity.Case("right", scaled, scaled, values),
    parity.Case("wrong", scaled, lambda: lambda x: x * 2, values),
    parity.Case("locked", scaled, lambda lock, factor: scaled(factor), values),
    parity.Case("unknown", scaled, lambda nowhere: abs, values),
]
suite = parity.Suite(cases, dims={"rows": 4}, backends=[parity.Local(), parity_tp.TensorParallel(2)], max_examples=1)
"""
    )
    outcome = project()
    statuses = {name.replace("-float32", ""): result["status"] for name, result in outcome.results.items()}
    assert statuses == {
        **dict.fromkeys(["right[local]", "right[tp2]", "locked[local]"], "passed"),
        **dict.fromkeys(["wrong[local]", "wrong[tp2]"], "failed"),
        **dict.fromkeys(["locked[tp2]", "unknown[local]", "unknown[tp2]"], "error"),
    }
    assert "pickle" in outcome.results["locked[tp2-float32]"]["reason"]
    assert "nowhere" in outcome.results["unknown[local-float32]"]["reason"]
    assert Path("torn down").exists()


def test_a_notebook_gets_the_diagnosis_and_the_pictures():
    html = parity.check(torch.sin, lambda x: x.sin() * 2, torch.randn(4, 6), name="<b>doubled")._repr_html_()
    assert "<svg" in html
    assert "Diagnosis" in html
    assert ("&lt;b&gt;doubled" in html, "<b>" in html, "<script" in html) == (True, False, False)
