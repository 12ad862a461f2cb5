"""`parity check` on a machine that has a GPU."""

import json

import pytest
import torch
import transformers
from torch import nn

from parity.cli import main


@pytest.fixture
def check(tmp_path, capsys):
    def check(options):
        status = main(f"check llama --tiny --examples 0 --seq 5 --report {tmp_path} {options}".split())
        report = tmp_path / "report.json"
        return status, json.loads(report.read_text())["results"][0] if report.exists() else capsys.readouterr().err

    return check


def test_ranks_on_the_cpu_stay_there(check):
    status, result = check("--backend tp --device cpu --checks forward,backward")
    assert (status, result["device"], result["emulated"]) == (0, "cpu", False), result["reason"]


def test_the_reference_may_run_on_the_gpu_for_every_check(check):
    status, result = check("--device cuda --reference-device cuda")
    assert (status, result["details"]["reference_device"]) == (0, "cuda:0"), result["reason"]
    assert {"forward", "backward", "decode", "generate"} <= {*result["checks"]}


@pytest.mark.parametrize(
    "devices", ["--device cuda", "--device cuda --reference-device cuda", "--reference-device cuda"]
)
def test_a_streamed_check_with_either_side_on_the_gpu(tmp_path, devices):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).save_pretrained(tmp_path / "model")
    status = main(f"check {tmp_path}/model --stream --examples 0 --seq 5 --report {tmp_path} {devices}".split())
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (status, result["checks"][:2]) == (0, ["forward", "backward"]), result["reason"]
    assert ("cuda" in result["device"], "reference_device" in result["details"]) == (
        "--device" in devices,
        "reference" in devices,
    )


def test_an_eager_model_against_itself_on_one_device_shows_nothing(check):
    assert check("--device cuda --reference-device cuda --attn eager --checks forward")[1]["status"] == "inconclusive"


def test_a_reference_device_that_is_not_there_is_refused(check):
    status, message = check("--reference-device cuda:99")
    assert (status != 0, "The reference cannot run here: the device cuda:99" in message) == (True, True)


@pytest.mark.parametrize(("gain", "expected"), [(1.0, "passed"), (1.01, "failed")])
def test_hub_kernels_run_in_the_candidate_alone_and_are_recorded(check, monkeypatch, gain, expected):
    """The real `kernels` library swaps in a layer of ours, which transformers is told to use on CUDA."""
    kernels = pytest.importorskip("kernels")
    if not hasattr(transformers.PreTrainedModel, "kernels_mode"):
        pytest.skip("this transformers swaps in no kernels unless it is asked to")

    class Norm(nn.Module):
        can_torch_compile = True

        def forward(self, hidden_states):
            assert hidden_states.is_cuda
            return gain * torch.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)

    class Repository:
        layer_name = "Norm"

        def load(self):
            return Norm

        def __str__(self):
            return "our own norm"

    mapping = {"RMSNorm": {"cuda": {kernels.Mode.TRAINING: Repository()}}}
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_mapping_transformers", lambda: mapping)
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        _, result = check("--device cuda --reference-device cuda --attn eager --checks forward,backward")
    assert (result["status"], result["details"].get("kernels")) == (expected, ["RMSNorm: our own norm"]), result
