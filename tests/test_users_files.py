"""No run replaces a file that it did not write, loses a result, or leaves weights or secrets where others can read."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import parity
from parity.cli import main
from parity.common.errors import without_secrets
from parity.common.scratch import replay_folder

SOUND = "import parity, torch\ndef test_it():\n    parity.assert_parity(torch.sin, torch.sin, torch.ones(3))\n"
RELEASED = Path(__file__).with_name("released") / "report.json"


@pytest.mark.parametrize(("name", "text"), [("index.html", "<h1>Home</h1>"), ("report.json", '{"schema": 1}')])
def test_a_file_that_is_not_a_report_is_never_replaced(pytester, capsys, name, text):
    (file := pytester.mkdir("site") / name).write_text(text)
    outcome = pytester.runpytest_inprocess("--parity-report=site")
    assert (outcome.ret, "was not written by pytest-parity" in outcome.stderr.str()) == (4, True)
    assert main(["report", str(RELEASED), "-o", "site"]) == 2
    assert main(["check", "--tiny", "gpt2", "--report", "site"]) == 2
    assert capsys.readouterr().err.count(f"{name} was not written by pytest-parity") >= 2
    assert {path.name: path.read_text() for path in file.parent.iterdir()} == {name: text}


def test_a_released_report_may_be_replaced(pytester, project):
    assert main(["report", str(RELEASED), "-o", "out"]) == 0
    Path("out/report.json").write_bytes(RELEASED.read_bytes())
    pytester.makepyfile(SOUND)
    assert list(project().results) == ["test_it"]


def test_a_run_that_did_not_start_leaves_the_report(pytester):
    assert main(["report", str(RELEASED), "-o", "out"]) == 0
    before = Path("out/report.json").read_text()
    pytester.makepyfile(test_sound="def test_it(): pass", test_broken="import nowhere")
    for options in (["test_typo.py"], ["test_broken.py"], ["test_sound.py", "-k", "none"], ["test_sound.py", "--co"]):
        pytester.runpytest_inprocess("--parity-report=out", *options)
        assert Path("out/report.json").read_text() == before, options


@pytest.mark.parametrize("options", [(), ("-n", "1")], ids=["alone", "xdist"])
def test_ctrl_c_keeps_the_calls_that_have_finished(pytester, project, options):
    pytester.makepyfile(SOUND + "    raise KeyboardInterrupt")
    outcome = project(*options)
    assert (outcome.report["complete"], outcome.results["test_it"]["status"]) == (False, "passed")


def test_passwords_and_tokens_stay_out_of_a_result():
    token = "hf_" + "a1" * 17

    def refused(x):
        raise OSError(f"401 for https://me:p@ss-word@mirror.test/model, with {token}")

    result = parity.check(torch.sin, refused, torch.ones(3))
    shown = json.dumps(result.to_dict()) + result.describe()
    assert ("ss-word" in shown, token in shown, "https://***@mirror.test/model" in shown) == (False, False, True)
    harmless = "x @ w at https://mirror.test/a@b, in hf_mapping"
    assert without_secrets(harmless) == harmless


def test_bundles_in_the_shared_temporary_folder_are_private(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (folder := replay_folder()).mkdir(0o755)
    bundle = Path(parity.check(nn.Linear(4, 4), nn.Linear(4, 4), torch.ones(3, 4)).failure.replay)
    assert (bundle.parent, folder.stat().st_mode & 0o777) == (folder, 0o700)


def test_a_link_in_place_of_the_bundles_folder_is_not_followed(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (elsewhere := tmp_path / "elsewhere").mkdir()
    replay_folder().symlink_to(elsewhere)
    result = parity.check(torch.sin, torch.cos, torch.ones(3))
    assert (result.failure.replay, list(elsewhere.iterdir())) == (None, [])
    assert "belongs to someone else" in result.notes[-1]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_scratch_folder_goes_with_a_process_that_is_terminated(tmp_path, ending):
    code = (
        "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); "  # The tests may be running under nohup.
        "from parity.common.scratch import ScratchFolder; kept = ScratchFolder('weights'); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as child:
        child.stdout.readline()
        assert len(list(tmp_path.iterdir())) == 1
        child.send_signal(ending)
        assert (child.wait(30), list(tmp_path.iterdir())) == (-ending, [])
