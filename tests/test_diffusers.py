"""`parity check` on the folders that diffusers writes."""

import copy
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import parity

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("ignore")
FEW = "--examples 0 --seq 6"
STAGES = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
MODELS = {
    "unet": lambda: diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=12,
        attention_head_dim=2,
        **STAGES,
    ),
    "transformer": lambda: diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=12,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    ),
    "vae": lambda: diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **STAGES
    ),
}
WRONG = {"unet": "mid_block.resnets.0.conv1", "transformer": "context_embedder", "vae": "decoder.conv_in"}


@pytest.mark.parametrize("kind", MODELS)
def test_a_folder_passes_and_a_wrong_copy_of_it_is_named(command, kind):
    (model := MODELS[kind]()).save_pretrained("model")
    run = command(f"check model {FEW} --checks forward,backward")
    assert run.status == 0, run.out + run.err
    model.get_submodule(WRONG[kind]).weight.data *= 1.01
    model.save_pretrained("wrong")
    run = command(f"check model --candidate wrong {FEW}")
    assert (run.status, run.results[0]["failure"]["modules"]) == (1, [WRONG[kind]]), run.out + run.err


def test_a_model_passes_against_its_own_copy_in_python():
    model, x = MODELS["vae"]().eval(), torch.randn(1, 3, 8, 8)
    assert parity.check(model, copy.deepcopy(model), x, checks=["forward"], vary=[]).passed


def test_a_setting_that_only_the_pipeline_reads_must_be_kept(command):
    for folder in ("model", "converted"):
        torch.manual_seed(0)
        MODELS["vae"]().save_pretrained(folder)
    file = Path("converted/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"scaling_factor": 0.13025}))
    run = command(f"check model --candidate converted {FEW}")
    assert (run.status, "config.scaling_factor" in run.out) == (1, True), run.out + run.err


def test_a_whole_pipeline_is_refused_with_the_names_of_its_models(command):
    unet = diffusers.UNet2DModel(down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2, **STAGES)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("pipeline")
    run = command("check pipeline")
    assert (run.status, "pipeline/unet" in run.err) == (2, True), run.err


def test_an_engine_gets_its_inputs_and_hands_back_a_dump(command):
    (model := MODELS["unet"]().eval()).save_pretrained("model")
    assert command("check model --write-inputs inputs.safetensors").status == 0
    saved = safetensors.torch.load_file("inputs.safetensors")
    inputs = {name.removeprefix("input."): tensor for name, tensor in saved.items()}
    for shift, status in ((0, 0), (1, 1)):
        output = model(**inputs | {"timestep": inputs["timestep"] + shift}).sample.detach().contiguous()
        safetensors.torch.save_file(saved | {"output.sample": output}, "dump.safetensors")
        run = command("check model --candidate dump.safetensors")
        assert run.status == status, run.out + run.err
