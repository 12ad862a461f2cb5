"""A quick, seeded part of benchmarks/verdicts.py."""

import pytest
import torch

from benchmarks import verdicts


@pytest.mark.parametrize("name", [entry.name for entry in verdicts.REWRITES])
def test_a_correct_rewrite_passes(name):
    dtypes = [torch.bfloat16] if name == "torch.compile" else verdicts.DTYPES
    count = 2 if name.startswith("deep") else 3  # An example of these takes ten times as long.
    runs = [run for dtype in dtypes for run in verdicts.run_examples(name, dtype, count, seed=0)]
    assert len(runs) == count * len(dtypes)
    assert [run for run in runs if not run.passes[verdicts.OURS]] == []


def test_real_flips_among_64_experts_are_excused_and_hide_nothing():
    names = verdicts.experts.FLIPS.name, verdicts.experts.SCALED_FLIPS.name
    correct, scaled = (verdicts.run_examples(name, torch.bfloat16, count=10, seed=0) for name in names)
    assert [run.example for run in correct] == [run.example for run in scaled]
    assert sum(run.flips for run in correct) > 0
    assert [(a.passes[verdicts.OURS], b.passes[verdicts.OURS]) for a, b in zip(correct, scaled, strict=True)] == [
        (True, False)
    ] * 10


@pytest.mark.parametrize("entry", verdicts.FAULTS, ids=lambda entry: entry.name)
def test_a_default_suite_catches_a_fault_and_names_its_kind(entry):
    _, status, kinds = verdicts.run_suite(entry.name, seed=0)
    assert status == "failed"
    assert kinds <= set(entry.kinds)
    if entry.kinds and entry.nameable:
        assert entry.kinds[0] in kinds
