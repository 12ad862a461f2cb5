import re
import shlex
import xml.etree.ElementTree as ET

import pytest

from parity.plugin.options import OPTIONS, Options

HEADER = """
import pytest, torch, parity
from torch import nn
from parity_tp import TensorParallel

def linear(hidden):
    return nn.Linear(hidden, 5)

def case(name, change=lambda y: y, **options):
    candidate = lambda reference: lambda x: change(reference(x))
    return parity.Case(name, linear, candidate, parity.normal("rows hidden"), **options)

DIMS = {"rows": (1, 40), "hidden": (2, 20)}
"""
MIXED = (
    HEADER
    + """
suite = parity.Suite(
    [case("good", marks=[pytest.mark.skipif(False, reason="")]), case("bad", lambda y: y + (len(y) > 6))],
    dims=DIMS, dtypes=["fp32", "bf16"], max_examples=6,
)
"""
)


def test_planted_faults_fail_with_useful_messages(pytester, project):
    pytester.makepyfile(
        HEADER
        + """
def gradient_fault(reference, rank):
    reference.weight.register_hook(lambda grad: grad * (1.5 if rank == 1 else 1))
    return reference

def two(hidden):
    return lambda x: [x + 1, x * 2]

local = parity.Suite([
    case("forward", lambda y: y * 1.001),
    case("nan", lambda y: y * float("nan")),
    case("broadcast", lambda y: y[:1]),
    case("detached", lambda y: y.detach()),
    parity.Case("short", two, lambda: lambda x: [x + 1], parity.normal("rows hidden")),
], dims=DIMS)
ranks = parity.Suite(
    [parity.Case("one_rank", linear, gradient_fault, parity.normal("rows hidden"))],
    dims=DIMS, backends=[TensorParallel(2, device="cpu")],
)
"""
    )
    outcome = project()
    outcome.assert_outcomes(failed=6)
    assert {result["status"] for result in outcome.results.values()} == {"failed"}
    outcome.stdout.fnmatch_lines([
        "FAILED: forward [[]local, float32 on cpu]",
        "*output is the reference scaled by a constant, 1.001.",
        "output: Its RMS error is 0.1%, where 0.000*% is allowed (*x the *",
        "Worst element at (0, ?) of (1, 5): got *, expected *. That is off by *, where * is allowed*",
        "Smallest example found: rows=1,hidden=2,seed=*",
        "Repeat it: pytest '*::local::forward[[]local-float32]' --parity-replay=*",
        "*The candidate has NaN in output*",
        "*output: NaN or infinity differs at 5 of 5 elements*",
        "output: *(1, 5)*(2, 5).",
        "Smallest example found: rows=2,hidden=2,*",
        "*output: detached from autograd*",
        "*output[[]1]: missing from the candidate's result*",
        "*grad(weight) is right on rank 0 but not on rank 1.",
        "grad(weight) on rank 1: Its RMS error is 50%, *",
        "*= parity (seed 0) =*",
        "local  5 failed, on cpu",
        "tp     1 failed, on cpu",
        "FAILED *::ranks::one_rank*: The ranks disagree*",
    ])  # fmt: skip
    wrong = outcome.results["one_rank[tp2-cpu-float32]"]["failure"]["comparisons"]
    assert {(c["tensor"], *c["ranks"]) for c in wrong} == {("grad(weight)", 1)}


def test_a_project_without_suites_imports_neither_torch_nor_hypothesis(pytester, project):
    pytester.makeconftest(
        """
import sys
def pytest_unconfigure(config):
    heavy = sorted({"torch", "hypothesis", "numpy"} & set(sys.modules))
    print("plugin:", config.pluginmanager.has_plugin("parity"), "heavy:", heavy)
"""
    )
    pytester.makepyfile("def test_plain(): assert 1 + 1 == 2")
    outcome = project()
    outcome.assert_outcomes(passed=1)
    assert "plugin: True heavy: []" in outcome.outlines


def test_xdist_gives_the_same_complete_report_and_junit(pytester, project):
    pytester.makepyfile(MIXED)
    alone = project("--parity-seed=7")
    spread = project("--parity-seed=7", "-n", "2", "--junitxml=junit.xml")
    spread.assert_outcomes(passed=2, failed=2)
    for result in (*alone.results.values(), *spread.results.values()):
        assert result.pop("seconds") > 0
    assert spread.results == alone.results
    assert (spread.report["schema"], spread.report["complete"], spread.report["environment"]["seed"]) == (1, True, 7)
    good = spread.results["good[local-bfloat16]"]
    assert good | {"suite": "suite", "case": "good", "backend": "local", "dtype": "bfloat16", "device": "cpu"} == good
    assert (good["status"], good["checks"], good["examples"], good["emulated"]) == (
        "passed",
        ["forward", "backward"],
        6,
        False,
    )
    assert spread.results["bad[local-float32]"]["failure"]["example"] | {"seed": 0} == {
        "rows": 7,
        "hidden": 2,
        "seed": 0,
    }
    page = (pytester.path / "out" / "index.html").read_text()
    assert all(name in page for name in spread.results)
    assert len(ET.parse(pytester.path / "junit.xml").findall(".//testcase/failure")) == 2
    assert project("--parity-seed=8", "-k", "good").results["good[local-bfloat16]"]["shapes"] != good["shapes"]


def test_selection_and_rerunning(pytester, project):
    pytester.makepyfile(MIXED)
    stopped = project("-x")
    stopped.assert_outcomes(passed=2, failed=1)
    assert stopped.report["complete"] is False
    assert list(project("--lf").results) == ["bad[local-float32]"]
    assert list(project("-k", "good", "-m", "parity(dtype='bfloat16')").results) == ["good[local-bfloat16]"]


def test_the_printed_command_reruns_exactly_that_example(pytester, project):
    pytester.makepyfile(MIXED)
    limits = ["--parity-limit=depth=200", "--parity-timeout=500"]
    first = project("-k", "bad and float32", *limits).results["bad[local-float32]"]["failure"]
    command = shlex.split(first["command"])
    assert command[2:4] == limits
    inline = ",".join(f"{name}={value}" for name, value in first["example"].items())
    for arguments in (command[1:], [command[1], f"--parity-replay={inline}"]):
        (again,) = project(*arguments).results.values()
        assert (again["examples"], again["failure"]["comparisons"]) == (1, first["comparisons"])


def test_ini_twins_and_the_command_line_overrides_them(pytester):
    pytester.makepyfile(MIXED + "\nranks = parity.Suite([case('far')], dims=DIMS, backends=[TensorParallel(2)])")
    pytester.makeini(
        "[pytest]\nparity_report = from-ini\nparity_backend = local\nparity_dtype = bf16\nparity_examples = 2\n"
        "parity_seed = 3\nparity_timeout = 30\nparity_require = local"
    )
    outcome = pytester.runpytest_subprocess("-k", "not bad", "--parity-examples=3")
    outcome.assert_outcomes(passed=1)
    outcome.stdout.fnmatch_lines(["*parity (seed 3)*", "local  1 passed, on cpu"])
    assert re.findall(r'"examples": (\d+)', (pytester.path / "from-ini" / "report.json").read_text()) == ["3"]


def test_require_turns_every_kind_of_skip_into_a_failure(pytester, project):
    pytester.makepyfile(
        HEADER
        + """
absent = parity.Case("import", linear, lambda: pytest.importorskip("no_such_package"), parity.normal("rows hidden"))
suite = parity.Suite([absent, case("marked", marks=[pytest.mark.skip(reason="not today")])], dims=DIMS)
device = parity.Suite([case("device")], dims=DIMS, backends=[parity.Local("cuda:99")])
"""
    )
    relaxed = project()
    relaxed.assert_outcomes(skipped=3)
    assert [result["status"] for result in relaxed.results.values()] == ["skipped"] * 3
    relaxed.stdout.fnmatch_lines(["Skipped: *no_such_package*", "Skipped: not today", "Skipped: the device cuda:99 *"])
    strict = project("--parity-require=local")
    assert strict.ret == 1
    assert [result["status"] for result in strict.results.values()] == ["failed"] * 3


XFAILS = (
    HEADER
    + """
xfail, twice = pytest.mark.xfail, lambda y: 2 * y
suite = parity.Suite([
    case("marked", twice, marks=[xfail(reason="twice")]),
    case("known", twice, known_fault="twice"),
    case("xpass", marks=[xfail(reason="was twice")]),
    case("strict", marks=[xfail(reason="was twice", strict=True)]),
    case("not_run", marks=[xfail(reason="hangs", run=False)]),
    case("crashes", lambda y: 1 / 0, marks=[xfail]),
    parity.Case("factory", linear, lambda: pytest.xfail("no kernel"), parity.normal("rows hidden")),
], dims=DIMS, max_examples=2)
"""
)


def statuses(outcome):
    return {result["case"]: result["status"] for result in outcome.results.values()}


def test_the_report_agrees_with_pytest_on_xfail_and_require_wants_a_verdict(pytester, project):
    pytester.makepyfile(XFAILS)
    relaxed = project()
    relaxed.assert_outcomes(xfailed=5, xpassed=1, failed=1)
    due = dict.fromkeys(["marked", "known", "not_run", "crashes", "factory"], "known_fault")
    due |= {"xpass": "passed", "strict": "failed"}
    assert statuses(relaxed) == due
    assert relaxed.results["marked[local-float32]"]["reason"].startswith("twice. Mismatch in")
    assert relaxed.results["not_run[local-float32]"]["reason"] == "[NOTRUN] hangs."
    required = project("--parity-require=local", "-k", "not strict")
    assert required.ret == 1
    required.assert_outcomes(xfailed=2, xpassed=1, failed=2, errors=1)
    assert statuses(required) | {"strict": "failed"} == due | dict.fromkeys(["not_run", "crashes", "factory"], "failed")


@pytest.mark.parametrize("options", [["--continue-on-collection-errors"], ["-n", "1"], ["no_such_file.py"]])
def test_the_report_is_not_complete_after_a_collection_error(pytester, project, options):
    pytester.makepyfile(test_broken="import no_such_package", test_plain="def test_plain(): assert 1 + 1 == 2")
    assert project(*options).report["complete"] is False


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML needs pytest 9")
def test_native_toml_takes_numbers_and_lists(pytester):
    def read(text):
        pytester.makepyprojecttoml("[tool.pytest]\n" + text)
        return pytester.parseconfigure().stash[OPTIONS]

    native = 'parity_examples = 0\nparity_seed = 3\nparity_timeout = 1.5\nparity_dtype = ["bf16", "fp32"]'
    assert read(native) == Options(examples=0, seed=3, timeout=1.5, dtype=("bfloat16", "float32"))
    assert read('parity_examples = "2"\nparity_backend = "tp, moe"') == Options(examples=2, backend=("tp", "moe"))
    for text, message in [("parity_examples = 1.5", "Give a whole number"), ("parity_backend = 2", "list of strings")]:
        with pytest.raises(pytest.UsageError, match=message):
            read(text)


@pytest.mark.parametrize(
    ("option", "message"),
    [("--parity-require=tp", "*no item of that backend ran*"), ("--parity-backend=locl", "*Did you mean 'local'?*")],
)
def test_a_backend_that_never_ran_cannot_leave_the_run_green(pytester, project, option, message):
    pytester.makepyfile("def test_plain(): assert 1 + 1 == 2")
    outcome = project(option)
    assert outcome.ret == 1
    outcome.stdout.fnmatch_lines([message])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--parity-dtype=bf17", "*'bf17' is not a dtype*"),
        ("--parity-examples=-1", "*--parity-examples is '-1'. Give a whole number*"),
        ("--parity-timeout=0", "*Give a number of seconds*"),
        ("--parity-seed=soon", "*--parity-seed is 'soon'*"),
        ("--parity-replay=nowhere", "*no replay bundle at*"),
    ],
)
def test_bad_options_are_usage_errors(project, option, message):
    outcome = project(option)
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.stderr.fnmatch_lines([message])


def test_a_bad_suite_is_refused_at_collection(pytester, project):
    pytester.makepyfile(HEADER + "\nempty = parity.Suite([])")
    outcome = project()
    assert outcome.ret == pytest.ExitCode.INTERRUPTED
    outcome.stdout.fnmatch_lines(["*empty = parity.Suite*", "*InvalidArgument: The suite has no cases*"])


def test_known_faults_inconclusive_items_and_blind_passes(pytester, project):
    pytester.makepyfile(
        HEADER
        + """
zero = lambda: lambda x: x * 0
noisy = lambda: lambda x: (x + 12) - 12
suite = parity.Suite([
    case("known", lambda y: 2 * y, known_fault="<b>twice</b>"),
    case("mended", known_fault="was twice"),
    case("crashes", lambda y: 1 / 0, known_fault="not this"),
    parity.Case("zero", zero, zero, parity.normal("rows hidden")),
    parity.Case("blind", noisy, noisy, parity.normal("rows hidden", std=1)),
], dims={"rows": (8, 9), "hidden": (8, 9)}, dtypes=["bf16"], max_examples=3)
"""
    )
    outcome = project()
    outcome.assert_outcomes(passed=1, failed=3, xfailed=1)
    assert {result["case"]: result["status"] for result in outcome.results.values()} == {
        "known": "known_fault", "mended": "failed", "crashes": "error", "zero": "inconclusive", "blind": "passed",
    }  # fmt: skip
    outcome.stdout.fnmatch_lines(["1 weak pass, where a large error could*", "*blind*: floor *% in output"])
    page = (pytester.path / "out" / "index.html").read_text()
    assert "&lt;b&gt;twice" in page
    assert "scaled by a constant, 2" in page
    assert not re.search(r"<b>|https?://|<link|src=", page)


def test_a_crashed_xdist_worker_leaves_an_error_in_the_report(pytester, project):
    pytester.makepyfile(
        HEADER + "import os\nsuite = parity.Suite([case('dies', lambda y: os._exit(1)), case('next')], dims=DIMS)"
    )
    outcome = project("-n", "1")
    assert (statuses(outcome), outcome.report["complete"]) == ({"dies": "error", "next": "passed"}, False)


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_ranks_find_test_modules_in_any_import_mode(pytester, project, mode):
    source = HEADER + "suite = parity.Suite([case('far')], dims=DIMS, backends=[TensorParallel(2)], max_examples=2)"
    pytester.makepyfile(**{"deep/er/test_far": source})
    project(f"--import-mode={mode}").assert_outcomes(passed=1)


def test_a_segfault_without_xdist_is_blamed_on_its_own_item_and_loses_no_result(pytester, project):
    source = """
import ctypes
suite = parity.Suite(
    [case("first"), case("second"), case("third", lambda y: ctypes.string_at(0)), case("fourth")],
    dims={"rows": 2, "hidden": 2}, max_examples=1,
)
"""
    pytester.makepyfile(HEADER + source)
    outcome = project()
    statuses = {result["case"]: result["status"] for result in outcome.results.values()}
    assert (statuses, outcome.report["complete"]) == ({"first": "passed", "second": "passed", "third": "error"}, False)
    assert "second" in (pytester.path / "out" / "index.html").read_text()
