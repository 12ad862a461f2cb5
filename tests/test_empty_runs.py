"""A run is not green if one of its checks failed unseen, or if one of its suites never ran."""

import re

import pytest

LOOKS = """
import logging, pytest, torch, parity

def wrong(candidate=torch.cos):
    return parity.check(torch.sin, candidate, torch.ones(3))

@pytest.fixture(scope="class")
def shared():
    return wrong()

def test_ignored():
    wrong()

def test_ignored_crash():
    wrong(lambda x: 1 / 0)

def test_only_printed():
    print(result := wrong())
    logging.warning("%s", result)

def test_one_of_two_ignored():
    wrong()
    assert not wrong()

def test_ignored_before_a_skip():
    wrong()
    pytest.skip("The rest needs a GPU.")

def test_sound_and_ignored():
    wrong(torch.sin)

def test_status():
    assert wrong().status == "failed"

def test_truth():
    assert not wrong()

def test_message():
    assert "Mismatch" in str(wrong())

class TestReadLater:
    def test_first(self, shared):
        pass

    def test_second(self, shared):
        assert not shared.passed

class TestNeverRead:
    def test_only(self, shared):
        pass
"""


@pytest.mark.parametrize("options", [(), ("-n", "1")], ids=["alone", "xdist"])
def test_a_check_that_did_not_pass_fails_its_test_unless_that_looks_at_it(pytester, project, options):
    pytester.makepyfile(test_it=LOOKS)
    outcome = project("-rfE", *options)
    summary = outcome.stdout.str().partition("short test summary info")[2]
    red = set(re.findall(r"^(?:FAILED|ERROR) test_it\.py::(\S+)", summary, re.MULTILINE))
    assert red == {
        "test_ignored",
        "test_ignored_crash",
        "test_only_printed",
        "test_one_of_two_ignored",
        "test_ignored_before_a_skip",
        "TestNeverRead::test_only",
    }
    outcome.assert_outcomes(passed=7, failed=5, errors=1)
    assert "the test never looked at it" in outcome.stdout.str()
    seen = {name: (result["status"], result["expected"]) for name, result in outcome.results.items()}
    assert (seen["test_status"], seen["test_first"]) == (("failed", True),) * 2
    assert (seen["test_ignored"], seen["test_ignored_crash"]) == (("failed", False), ("error", False))


SUITES = """
import parity, torch

def suite(port):
    return parity.Suite([parity.Case("c", lambda: torch.sin, lambda: port, parity.normal("3"))], max_examples=1)
"""


def test_suites_in_lists_and_dicts_each_run_once(pytester, project):
    pytester.makepyfile(
        test_it=SUITES
        + """
named = suite(torch.sin)
ports = [named, suite(torch.cos)]
by_name = {"tan": suite(torch.tan), "more": (ports[1], suite(torch.sin))}
"""
    )
    results = project().report["results"]
    assert {result["id"].split("::")[1]: result["status"] for result in results} == {
        "named": "passed",
        "ports.1": "failed",
        "by_name.tan": "failed",
        "by_name.more.1": "passed",
    }
    assert len(results) == 4


@pytest.mark.parametrize(
    "declaration",
    ["parity.Suite(sound.cases)", "for port in (torch.cos, torch.sin): one = suite(port)", "held = {suite(torch.cos)}"],
    ids=["no name", "a name that is used again", "in a set"],
)
def test_a_suite_that_pytest_cannot_find_is_a_collection_error(pytester, project, declaration):
    pytester.makepyfile(test_it=f"{SUITES}sound = suite(torch.sin)\n{declaration}")
    outcome = project()
    outcome.assert_outcomes(errors=1)
    assert "test_it.py:6 declares a suite that would never run" in outcome.stdout.str()


def test_a_suite_of_an_imported_file_need_not_run(pytester, project):
    pytester.makepyfile(other=f"{SUITES}theirs = parity.Suite(suite(torch.cos).cases)")
    pytester.makepyfile(test_it="import torch\nfrom other import suite\nmine = suite(torch.sin)")
    project().assert_outcomes(passed=1)


def test_a_model_that_cannot_be_downloaded_is_an_error(pytester, project, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pytester.makefile(".parity.toml", models='[[case]]\nmodel = "acme/absent"')
    pytester.makepyfile(
        test_it="""
import parity, parity.hf
def load():
    return parity.hf.pretrained("acme/absent")
suite = parity.Suite([parity.Case("c", load, load, parity.normal("3"))])
"""
    )
    outcome = project()
    outcome.assert_outcomes(failed=2)
    for result in outcome.results.values():
        assert (result["status"], "Check its name and the network" in result["reason"]) == ("error", True)
