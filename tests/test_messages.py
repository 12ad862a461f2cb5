"""What a result prints, what hides behind -v, and the progress of long work."""

import copy
import re

import pytest
import torch
from torch import nn

import parity
from parity.common import progress
from parity.reports.terminal import summary
from parity.results.result import Result
from parity.results.text import percent
from parity_tp import TensorParallel


def planted(*wrong):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(16)))
    port = copy.deepcopy(model)
    for number in wrong:
        port[number][1].register_forward_hook(lambda module, args, output: output * 1.03)
    return parity.check(model, port, args=(parity.normal("rows 8"),), dims={"rows": (1, 4)}, max_examples=2)


@pytest.mark.parametrize("wrong", [(5,), range(5, 15)], ids=["one", "ten"])
def test_a_failure_takes_at_most_a_dozen_lines(wrong):
    result = planted(*wrong)
    brief = str(result)
    assert len(brief.splitlines()) <= 12 < len(result.describe().splitlines())
    assert re.search(r"diverges is 5.1 .LayerNorm.: its output is off by 3%.*, where 0.000\d+% is allowed", brief)
    for words in ("FAILED", "got ", ", expected ", "Smallest example found: rows=1", "Repeat it: pytest", "-v"):
        assert words in brief
    assert [number for number in wrong if f" {number}.1" not in brief] == []


def test_a_pass_names_the_tensor_of_its_floor_and_not_its_budget():
    result = planted()
    assert f"Detection floor: {percent(result.detection_floor)}, in {result.floor_at}." in str(result)
    assert result.floor_at
    assert "budget" not in str(result)


def test_an_error_of_the_reference_shows_its_own_line_and_one_traceback():
    def mistaken(x):
        return x.view(3, 5)

    result = parity.check(mistaken, torch.neg, torch.randn(4))
    assert "return x.view(3, 5)" in str(result)
    assert result.describe().count("Traceback") == 1
    assert "File" not in str(parity.check(mistaken, torch.neg, kwargs={"y": torch.randn(4)}))


def test_the_reference_comes_first_and_a_lambda_goes_by_its_line():
    def square(x):
        return x * x

    assert re.fullmatch(
        r"square vs the lambda at test_messages.py:\d+", parity.check(square, lambda x: x**2, torch.randn(4)).case
    )


@pytest.mark.parametrize(
    ("share", "text"),
    [(4.9e-7, "0.000049%"), (1.96e-4, "0.0196%"), (0.25, "25%"), (12.5, "1,250%"), (2e-15, "2e-13%"), (0.0, "0%")],
)
def test_every_share_is_a_percentage(share, text):
    assert percent(share) == text


def test_a_module_that_is_wrong_on_one_rank_does_not_blame_those_after_it(run):
    def model(hidden):
        return nn.Sequential(nn.Linear(hidden, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    def candidate(reference, rank):
        reference[1].register_forward_hook(lambda module, args, output: output * (1 + rank))
        return reference

    assert run(model, candidate, backend=TensorParallel(2, device="cpu")).failure.modules == ["1"]


def test_the_log_of_a_failed_compilation_is_behind_the_verbose_flag(pytester, project):
    pytester.makepyfile("""
        import sys, torch, parity

        def compiler(graph, inputs):
            print("\\n".join(f"debug line {n}" for n in range(700)), file=sys.stderr)
            raise RuntimeError("no such kernel")

        case = parity.Case("sin", lambda: torch.sin, lambda: torch.compile(lambda x: x.sin(), backend=compiler),
                           parity.normal("4"))
        suite = parity.Suite([case])
    """)
    brief, full = project().stdout.str(), project("-v").stdout.str()
    assert ("no such kernel" in brief, "debug line" in brief, len(brief.splitlines()) < 40) == (True, False, True)
    assert "debug line 699" in full


def test_the_summary_has_a_line_for_each_backend_and_then_only_what_needs_a_look():
    sound = planted()

    def like(id, **changes):
        return Result.from_dict(sound.to_dict() | {"id": id, "case": id} | changes)

    results = [like(f"fine{number}", backend=name) for number in range(100) for name in ("local", "tp")]
    results += [like("broken", status="error", reason="It crashed."), like("blurred", detection_floor=0.5)]
    lines = ["".join(text for text, _ in line) for line in summary(results, 100)]
    assert lines[:3] == ["local  1 error, 101 passed, on cpu", "tp     100 passed, on cpu", "ERROR broken: It crashed."]
    assert lines[4:] == [f"  blurred: floor 50% in {sound.floor_at}"]


@pytest.mark.parametrize(("in_place", "count"), [(True, 99), (False, 7)])
def test_progress_gives_a_count_and_the_time_left(monkeypatch, in_place, count):
    written, clock = [], iter(range(1000, 2000, 2))
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    shown = progress.Progress(written.append, in_place)
    for step in range(100):
        shown.step("model", f"example {step + 1} of 100", step / 100)
    assert len(written) == count
    assert any("model: example 66 of 100, about 70 s left" in line for line in written)
    assert all(line.endswith("\n") != in_place for line in written)


def test_an_item_tells_of_its_progress(pytester, project):
    pytester.makeconftest("import parity.common.progress; parity.common.progress.SLOW_SECONDS = 0.0")
    pytester.makepyfile("""
        import torch, parity
        suite = parity.Suite([parity.Case("sin", lambda: torch.sin, lambda: torch.sin, parity.normal("4"))])
    """)
    project("--parity-examples=3").stderr.fnmatch_lines(["*sin*: example 1 of 3*"])
