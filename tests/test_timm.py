"""`parity check` on timm's names and folders. `tox run -e timm` installs what this needs."""

import pytest

timm = pytest.importorskip("timm")
pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"depth": 2, "embed_dim": 24, "num_heads": 2}


def save(model, folder):
    timm.models.save_for_hf(model, folder, model_args=SIZES, safe_serialization=True)


def test_a_name_is_checked_with_drawn_weights(command, monkeypatch):
    line = "check --tiny vit_tiny_patch16_224 --examples 0"
    run = command(line)
    assert run.status == 0, run.out + run.err
    fused = timm.models.vision_transformer.F.scaled_dot_product_attention
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda *a, **k: fused(*a, **k, scale=1.0))
    assert command(line).status == 1


def test_a_wrong_copy_of_a_folder_is_named(command):
    save(model := timm.create_model("vit_tiny_patch16_224", **SIZES), "model")
    assert command("check model --examples 0").status == 0
    model.blocks[1].mlp.fc1.weight.data *= 1.01
    save(model, "wrong")
    run = command("check model --candidate wrong --examples 0")
    assert (run.status, run.results[0]["failure"]["modules"]) == (1, ["blocks.1.mlp.fc1"]), run.out + run.err


def test_misspelled_weights_get_the_nearest_name(command):
    run = command("check resnet18.a1_in1kk")
    assert (run.status, "resnet18.a1_in1k'" in run.err) == (2, True), run.err
