"""Programs and files from a released version keep working.

The files in `released/` were written by the first release, and must never be written again. A later release adds
files of its own beside them. `surface.json` lists only the names that the manual showed.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import parity
from parity.adapter import Observation, load_candidate
from parity.cli import main
from parity.reports.files import read_report
from released import surface

RELEASED = Path(__file__).with_name("released")
OFFERED = json.loads((RELEASED / "surface.json").read_text())


def breaks(before, now):
    """Whether some call that the parameters `before` accepted would now be refused, or mean something else."""

    def by_position(parameters):
        return parameters[: next((i for i, text in enumerate(parameters) if text.startswith("*")), None)]

    required = [text for text in now if text not in before and "=" not in text and not text.startswith("*")]
    kept = by_position(now)[: len(by_position(before))] == by_position(before)
    return bool(required or not kept or set(before) - {"*"} - set(now))


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (["a", "b=1", "*", "c=2", "d=3"], False),
        (["a", "b=1", "c=2"], False),
        (["a", "*", "b=1", "c=2"], True),
        (["a", "d=3", "b=1", "*", "c=2"], True),
        (["a", "b=1", "*", "c=5"], True),
        (["a", "b=1", "*", "c=2", "d"], True),
    ],
)
def test_a_changed_signature_is_noticed(now, broken):
    assert breaks(["a", "b=1", "*", "c=2"], now) == broken


def test_every_released_name_takes_its_released_arguments():
    now = surface.names()
    # These are still the defaults, unless pytest is given others.
    released = {"seed=None": "seed=0", "timeout=None": "timeout=120.0"}
    now["parity.check"] = [released.get(text, text) for text in now["parity.check"]]
    # CHANGELOG.md gives the upgrade step for this default.
    now["parity.padding_mask"] = [text.replace("side=None", "side='right'") for text in now["parity.padding_mask"]]
    assert OFFERED["names"].keys() - now.keys() == set()
    # The manual names some classes without showing how to make one. Those have no parameters here.
    assert [name for name, before in OFFERED["names"].items() if before is not None and breaks(before, now[name])] == []


def test_every_released_flag_and_entry_point_is_still_there():
    now = surface.options()
    assert {where: lost for where, flags in OFFERED["options"].items() if (lost := {*flags} - {*now[where]})} == {}


def test_a_backend_can_use_a_trial_as_released():
    class Inspecting(parity.Backend):
        name, crowds_tokens = "inspecting", True

        def load_candidate(self, job):
            return load_candidate(job).target

        def run(self, candidate, job):
            return [Observation.of(candidate(*job.inputs.args))]

        def compare(self, trial):
            comparisons = trial.run_checks()
            trial.notes.append(f"Saw {[*trial.observations[0].outputs]}, {trial.routings} at seed {trial.job.seed}.")
            return comparisons

    def check(candidate):
        return parity.check(torch.sin, candidate, torch.ones(3), backend=Inspecting(), checks=["forward"], seed=5)

    result = check(torch.sin)
    assert (result.status, "Saw ['output'], [] at seed 5." in result.notes) == ("passed", True)
    assert check(torch.cos).status == "failed"


def is_kept(before, now):
    if isinstance(before, dict):
        return all(key in now and is_kept(value, now[key]) for key, value in before.items())
    if isinstance(before, list):
        return len(before) == len(now) and all(map(is_kept, before, now))
    return before == now


def test_a_released_report_opens_whole(tmp_path):
    assert main(["report", str(RELEASED / "report.json"), "-o", str(tmp_path)]) == 0
    before, now = (json.loads((folder / "report.json").read_text()) for folder in (RELEASED, tmp_path))
    assert is_kept([before["results"], before["environment"]], [now["results"], now["environment"]])
    assert "The first module whose output diverges is down" in (tmp_path / "index.html").read_text()


def test_a_released_pass_gets_the_tensor_that_sets_its_floor():
    passes = [result for result in read_report(RELEASED / "report.json").results if result.passed]
    floors = [{tensor.tensor: tensor.allowed for tensor in result.tensors}[result.floor_at] for result in passes]
    assert floors == [result.detection_floor for result in passes] != []


@pytest.mark.parametrize(
    ("case", "name", "upgraded"),
    [
        ("gpt2 vs out/gpt2, sdpa", "out/gpt2 against gpt2, sdpa", "gpt2 vs out/gpt2, sdpa"),
        ("gpt2 vs model.onnx", "model.onnx against gpt2", "gpt2 vs model.onnx"),
        ("fused against plain", "fused against plain", "fused against plain"),
    ],
)
def test_the_id_of_a_conversion_is_upgraded_in_reports_and_bundles(tmp_path, case, name, upgraded):
    old, new = (f"a.parity.toml::models::{title}[local-float32]" for title in (name, upgraded))
    report = json.loads((RELEASED / "report.json").read_text())
    report["results"] = [report["results"][0] | {"id": old, "case": case}]
    (tmp_path / "report.json").write_text(json.dumps(report))
    index = shutil.copytree(RELEASED / "bundle", tmp_path / "bundle") / "replay.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"id": old, "message": f"FAILED: {case} [local]"}))
    assert (read_report(tmp_path / "report.json").results[0].id, parity.load_replay(index).id) == (new, new)


def test_a_released_bundle_opens_whole():
    stored = parity.load_replay(RELEASED / "bundle")
    x, settings = stored.args
    assert (stored.example, stored.kwargs, stored.omitted) == ({"rows": 2, "hidden": 3, "seed": 885440}, {}, [])
    assert settings == {"scale": 0.5, "limit": torch.inf, 3: [None, (True, "text")], "own": "<object, not stored>"}
    weights = stored.weights
    hidden = (x @ weights["up.weight"].T + weights["up.bias"]).tanh()
    for output, factor in ((stored.reference["output"], 1), (stored.candidate["output"], 1.5)):
        torch.testing.assert_close(output, factor * hidden @ weights["down.weight"].T + weights["down.bias"])
    assert (stored.truth["output"].dtype, [*stored.output_grads]) == (torch.float64, ["output"])


def test_a_released_toml_suite_runs_and_its_bundle_replays(pytester, project):
    shutil.copytree(RELEASED, pytester.path, dirs_exist_ok=True)
    outcome = project("suite.parity.toml", "-k", "not models")
    outcome.assert_outcomes(passed=2, failed=1, deselected=4)
    before = json.loads((RELEASED / "report.json").read_text())["results"]
    assert {(r["id"], r["status"]) for r in outcome.results.values()} == {(r["id"], r["status"]) for r in before}
    (again,) = project("suite.parity.toml", "-k", "wrong", "--parity-replay=bundle").results.values()
    assert (again["status"], again["examples"], again["failure"]["example"]["seed"]) == ("failed", 1, 885440)
