"""A quick, seeded part of benchmarks/verdicts.py."""

import pytest
import torch

from benchmarks import verdicts


@pytest.mark.parametrize("name", [entry.name for entry in verdicts.REWRITES])
def test_a_correct_rewrite_passes(name):
    dtypes = [torch.bfloat16] if name == "torch.compile" else verdicts.DTYPES
    runs = [run for dtype in dtypes for run in verdicts.run_examples(name, dtype, count=3, seed=0)]
    assert len(runs) == 3 * len(dtypes)
    assert [run for run in runs if not run.passes[verdicts.OURS]] == []


@pytest.mark.parametrize("entry", verdicts.FAULTS, ids=lambda entry: entry.name)
def test_a_default_suite_catches_a_fault_and_names_its_kind(entry):
    _, status, kinds = verdicts.run_suite(entry.name, seed=0)
    assert status == "failed"
    assert kinds <= set(entry.kinds)
    if entry.kinds and entry.nameable:
        assert entry.kinds[0] in kinds
