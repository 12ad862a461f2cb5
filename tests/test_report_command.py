"""`parity report`: merging, the Markdown summary, baselines, and the files that it refuses."""

import base64
import gzip
import json
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from parity.cli import main
from parity.reports import markdown, page
from parity.reports.files import read_report
from parity.reports.matrix import arrange
from parity.results.migrations import upgraded_result
from parity.results.result import Result


def result(case, status="passed", backend="tp", **fields):
    """Only the fields that every report has."""
    names = {"id": f"t.py::s::{case}[{backend}]", "suite": "s", "case": case, "backend": backend, "dtype": "float32"}
    rest = {"device": "cpu", "emulated": False, "status": status, "reason": "", "checks": ["forward"], "examples": 3}
    return names | rest | fields


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, *results, **fields):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps({"schema": 1, "environment": {}, "results": results} | fields))
    return name


@pytest.fixture
def report(capsys):
    def report(*arguments, status=0):
        assert main(["report", *arguments]) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else printed.out

    return report


def merged(folder="parity-report"):
    return json.loads(Path(folder, "report.json").read_text(), parse_constant=pytest.fail)


def test_a_pass_in_one_job_does_not_hide_a_failure_in_another(report):
    save("ci/py311/report.json", result("a", "failed"), environment={"python": "3.11", "torch": "2.13"})
    save("ci/py313/report.json", result("a"), result("b"), environment={"python": "3.13", "torch": "2.13"})
    assert report("ci/py311", "ci/py313/report.json", "ci/py313").startswith("1 of 3 results fails: 1 failed, 2 passed")
    assert [(r["job"], r["case"], r["status"]) for r in merged()["results"]] == [
        ("py311", "a", "failed"), ("py313", "a", "passed"), ("py313", "b", "passed"),
    ]  # fmt: skip
    assert (merged()["environment"], merged()["jobs"]["py313"]["python"]) == ({"torch": "2.13"}, "3.13")
    assert re.findall(r'pill \w+">(1 \w+)</span>', Path("parity-report/index.html").read_text()) == [
        "1 failed",
        "1 passed",
    ]


def test_merged_reports_merge_again_and_keep_their_jobs_apart(report):
    report(save("a.json", result("a")), save("b.json", result("b")), "-o", "first")
    report("first", "a.json", save("x/a.json", result("c")), "-o", "second")
    assert sorted(r["job"] for r in merged("second")["results"]) == ["a", "b", "first/a", "x/a"]


@pytest.mark.parametrize(
    ("results", "fields", "headline", "strict"),
    [
        ([result("a"), result("b")], {}, "All 2 results passed", 0),
        ([result("a"), result("b", "skipped")], {}, "No failure, and 1 of 2 results passed", 0),
        ([result("a", emulated=True)], {}, "No failure, but every pass was emulated", 0),
        ([result("a"), result("b", "inconclusive")], {}, "1 of 2 results fails", 1),
        ([result("a", "error")], {}, "1 of 1 result fails", 1),
        ([result("a", "skipped"), result("b", "known_fault")], {}, "None of 2 results passed", 1),
        ([result("a")], {"complete": False}, "No failure so far, but the report is incomplete", 1),
        ([], {}, "No parity item ran", 1),
    ],
)
def test_the_headline_and_strict_claim_no_more_than_was_shown(report, results, fields, headline, strict):
    assert report(save("a.json", *results, **fields), "--strict", status=strict).startswith(headline)
    assert f">{headline}</h1>" in Path("parity-report/index.html").read_text()


def test_a_job_that_was_cut_short_or_ran_nothing_is_named(report):
    text = report(save("a.json", result("a"), complete=False), save("b.json"), "--markdown")
    assert "**The job a was cut short. The job b has no results.**" in text
    assert merged()["complete"] is False


def test_unknown_fields_nulls_and_odd_details_load(report):
    failure = {"novel": 1, "comparisons": [{"check": "forward", "tensor": "output", "problem": "shape", "novel": 2}]}
    failure["heat_maps"] = [{"tensor": "output", "shape": [], "block": [], "cells": []}]
    failure["profiles"] = [{"kind": "novel", "points": {"a": 0, "b": 1e300}}, {"kind": "rank", "points": {}}]
    odd = result("b", reason=None, budget_used=float("nan"), details={"tokens_per_expert": "many"}, notes=["\ud800"])
    report(save("a.json", result("a", "failed", failure=failure, novel=[1]), odd, novel=True), "--markdown")
    assert [(r["backend_label"], r["budget_used"]) for r in merged()["results"]] == [("tp", None)] * 2
    assert "Error by novel" in Path("parity-report/index.html").read_text()


def whole(*results, **fields):
    return json.dumps({"schema": 1, "results": results} | fields)


@pytest.mark.parametrize("role", [[], ["--baseline"]])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (whole(result("a"))[:-20], "is truncated or is not JSON"),
        ("", "is truncated or is not JSON"),
        ("<!doctype html>", "is truncated or is not JSON"),
        (whole(schema=2), "has schema 2, newer than the schema 1 .* Upgrade"),
        ("[]", "is not a parity report"),
        (whole(schema="1"), "is not a parity report"),
        ('{"schema": 1}', r"is damaged \(results: None is not a list"),
        (whole(result("a"), result("b", "fine")), r"is damaged \(result 2: status: 'fine' is not one of passed,"),
        (whole(result("a", None)), r"is damaged \(result 1: status: missing"),
        (whole(result("a", failure={"findings": [{"kind": "x"}]})), "is damaged .*failure: findings: text: missing"),
        (whole(result("a", examples="3")), "is damaged .*examples: '3' is not a whole number"),
        (whole(7), "is damaged .*7 is not an object"),
        (None, "cannot be read: No such file"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_nothing_is_written(report, role, content, message):
    if content is not None:
        Path("bad.json").write_text(content)
    assert re.match(f"parity: bad.json {message}", report(save("a.json", result("a")), *role, "bad.json", status=2))
    assert not Path("parity-report").exists()


def test_no_input_is_overwritten(report):
    before = Path(save("out/report.json", result("a", novel=1))).read_text()
    save("b.json", result("b"))
    assert "would be overwritten" in report("out", "b.json", "-o", "out", status=2)
    assert "would be overwritten" in report("b.json", "--baseline", "out", "-o", "out", status=2)
    assert "cannot be written" in report("out", "-o", "b.json", status=2)
    report("out", "-o", "out")
    report("out", "b.json", "-o", "out/both.html")
    assert Path("out/report.json").read_text() == before
    assert sorted(path.name for path in Path("out").iterdir()) == ["both.html", "index.html", "report.json"]


CHANGES = {
    "broke": ({}, {"status": "failed"}, "New failures"),
    "crashes": ({"status": "known_fault"}, {"status": "error"}, "New failures"),
    "added": (None, {"status": "inconclusive"}, "New failures"),
    "still": ({"status": "failed"}, {"status": "failed"}, None),
    "mended": ({"status": "failed"}, {}, "Fixed"),
    "hushed": ({"status": "failed"}, {"status": "skipped"}, "No longer checked"),
    "excused": ({}, {"status": "known_fault"}, "No longer checked"),
    "gone": ({}, None, "No longer checked"),
    "fewer": ({"checks": ["forward", "backward"]}, {}, "No longer checked"),
    "moved": ({}, {"emulated": True}, "No longer checked"),
    "tighter": ({"budget_used": 0.3}, {"budget_used": 0.8}, "Shrinking headroom"),
    "steady": ({"budget_used": 0.3}, {"budget_used": 0.33}, None),
    "roomier": ({"budget_used": 0.8}, {"budget_used": 0.3}, None),
    "blinder": ({"detection_floor": 0.01}, {"detection_floor": 0.05}, "Rising detection floor"),
}


def test_a_baseline_shows_each_kind_of_change(report):
    for side, name in enumerate(["old.json", "new.json"]):
        save(name, *(result(case, **sides[side]) for case, sides in CHANGES.items() if sides[side] is not None))
    text = report("new.json", "--baseline", "old.json", "--strict", status=1)
    sections = [section.partition(":\n") for section in text.split("\n\n")]
    found = {case: title for title, _, lines in sections for case in re.findall(r"s::(\w+)", lines)}
    assert found == {case: title for case, (_, _, title) in CHANGES.items() if title}
    assert "Used 30% of its budget, and now 80%" in text
    assert "### New failures (3)" in report("new.json", "--baseline", "old.json", "--markdown")
    assert "No new failure" in report("new.json", "--baseline", "new.json", "--markdown", "--strict")


def test_a_baseline_is_compared_job_by_job(report):
    for run, statuses in {"old": ["failed", "passed", "passed"], "new": ["failed", "failed"]}.items():
        report(*(save(f"{run}-jobs/{i}.json", result("a", status)) for i, status in enumerate(statuses)), "-o", run)
    assert re.findall(r" in (\d): Before: (\w+)", report("new", "--baseline", "old")) == [
        ("1", "passed"), ("2", "passed"),
    ]  # fmt: skip


def test_markdown_keeps_users_text_as_text(report):
    text = "a|b <img src=x> *c* [d](e) `f` ``` &amp;\n# g"
    failure = {"findings": [{"kind": "scaled", "text": text + " @name"}], "command": f"pytest {text}"}
    save("a.json", result(text, "failed", backend=text, failure=failure), result("b", "skipped", reason=text))
    html = MarkdownIt().enable("table").render(printed := report("a.json", "--markdown"))
    assert not re.search("<(img|em|a|h1)[ >]", html)
    assert html.count("a|b &lt;img src=x&gt; *c* [d](e) `f` ``` &amp;amp; # g") == 6
    assert "@name" not in printed


def test_the_command_in_markdown_needs_no_file_of_the_ci_machine(report):
    failure = {
        "example": {"seq": 3, "seed": 7},
        "replay": "out/a b",
        "command": "pytest t.py --parity-replay='out/a b'",
    }
    text = report(save("a.json", result("a", "failed", failure=failure)), "--markdown")
    assert "  pytest t.py --parity-replay=seq=3,seed=7\n" in text


def test_many_results_stay_within_the_size_of_a_comment_and_a_page(report, monkeypatch):
    monkeypatch.setattr(page, "MOST_PLAIN", 1)
    monkeypatch.setattr(page, "MOST_PACKED", 1000)  # The search's index and the first pack use that up.
    failure = {"command": "pytest " + "x" * 9000}
    save("a.json", *(result(f"c{i}", "failed", failure=failure, logs={"rank 0": "log"}) for i in range(120)))
    text = report("a.json", "--markdown")
    assert len(text) <= markdown.MOST_CHARACTERS
    assert text.startswith("## ❌ Parity: 120 of 120 results fail")
    html = Path("parity-report/index.html").read_text()
    assert (html.count("<details id="), html.count('class="body"'), html.count('class="pack"')) == (120, 1, 3)
    packs = [json.loads(gzip.decompress(base64.b64decode(pack))) for pack in re.findall('"pack">(.*?)<', html)]
    assert [("Output of rank 0" in pack[0], "left out here" in pack[0]) for pack in packs[:2]] == [
        (True, False), (False, True),
    ]  # fmt: skip
    assert all(failure["command"] in body for pack in packs for body in pack)
    assert len(read_report(Path("parity-report/report.json")).results) == 120


def test_a_wide_matrix_is_split_by_suite_with_the_failures_on_top():
    results = [result("c", suite=s, backend=f"{s}{n}") for s in "abc" for n in range(4)]
    results += [result("bad", "failed", suite="c", backend="c0"), result("d", suite="d", backend="a0")]
    tables = arrange([Result.from_dict(upgraded_result(each)) for each in results]).split(most_columns=8)
    assert [[row.name for row in table.rows] for table in tables] == [
        ["c: bad"],
        ["a: c"],
        ["b: c"],
        ["c: c"],
        ["d: d"],
    ]
