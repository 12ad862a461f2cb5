"""Checkpoints and prompts in the forms in which their libraries and users save them."""

import copy
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from parity.common.errors import InvalidArgument

transformers = pytest.importorskip("transformers")
FEW = "--checks forward --examples 0 --seq 6"
CHECK = f"check original --candidate converted {FEW}"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def llama(**fields):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=0.2, **sizes | fields)
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


@pytest.fixture
def model(command):
    (model := llama()).save_pretrained("original")
    return model


def save_in_fp8(model, wrong_scale=1.0, method="fp8"):
    weights = dict(model.state_dict())
    for name in [name for name in weights if name.endswith("proj.weight")]:
        tiles = weights[name].view(len(weights[name]) // 16, 16, -1, 16)
        scales = tiles.abs().amax((1, 3), True) / torch.finfo(torch.float8_e4m3fn).max
        weights[name] = (tiles / scales).view(weights[name].shape).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scales[:, 0, :, 0].clone()
    weights["model.layers.0.mlp.up_proj.weight_scale_inv"][2, 1] *= wrong_scale
    config = copy.deepcopy(model.config)
    config.quantization_config = {"quant_method": method, "weight_block_size": [16, 16]}
    config.save_pretrained("converted")
    safetensors.torch.save_file(weights, "converted/model.safetensors", {"format": "pt"})


def test_an_fp8_checkpoint_is_judged_as_its_config_declares(model, command):
    save_in_fp8(model)
    run = command(CHECK)
    assert run.status == 0, run.out + run.err
    save_in_fp8(model, wrong_scale=1.1)
    run = command(CHECK)
    assert (run.status, "block from row 32 and column 16" in run.out) == (1, True), run.out + run.err
    save_in_fp8(model, method="awq")
    run = command(CHECK)
    assert (run.status, "quantized by awq" in run.err) == (2, True), run.out + run.err


def test_a_copy_that_was_saved_in_bfloat16_is_held_to_the_rounded_weights(model, command):
    model.bfloat16().save_pretrained("converted")
    run = command(CHECK)
    assert (run.status, "rounded alike" in str(run.results[0]["notes"])) == (0, True), run.out + run.err
    model.model.layers[0].mlp.up_proj.weight.mul_(1.01)
    model.save_pretrained("converted")
    assert command(CHECK).status == 1


def test_a_padded_vocabulary_passes_unless_the_padding_would_be_generated(model, command):
    model.resize_token_embeddings(64, mean_resizing=False)
    model.lm_head.weight[50:] = model.lm_head.weight[:50].mean(0)
    model.save_pretrained("converted")
    run = command(CHECK)
    assert run.status == 0, run.out + run.err
    model.lm_head.weight[50:].normal_(std=9)
    model.save_pretrained("converted")
    run = command(CHECK)
    assert (run.status, "would generate" in run.out) == (1, True), run.out + run.err


def test_the_command_can_declare_noise(model, command):
    ids, narrow = torch.arange(3, 15)[None], copy.deepcopy(model)
    with torch.autocast("cpu", torch.float16):
        logits = narrow(ids).logits.float() * (1 + 1e-7)
    safetensors.torch.save_file({"input.input_ids": ids, "output.logits": logits}, "dump.safetensors")
    run = command("check original --candidate dump.safetensors")
    assert (run.status, "--noise arithmetic=float16" in run.out) == (1, True), run.out + run.err
    assert command("check original --candidate dump.safetensors --noise arithmetic=float16").status == 0
    assert "Did you mean 'arithmetic'" in command("check original --noise aritmetic=float16").err


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_tied_weight_is_streamed_under_either_of_its_names(command, file):
    (model := llama(tie_word_embeddings=True)).config.save_pretrained("model")
    left_out = "lm_head.weight" if file.endswith("bin") else "model.embed_tokens.weight"
    weights = {name: weight for name, weight in model.state_dict().items() if name != left_out}
    (torch.save if file.endswith("bin") else safetensors.torch.save_file)(weights, f"model/{file}")
    run = command(f"check model --stream {FEW}")
    assert run.status == 0, run.out + run.err


def test_an_adapter_gets_the_revision_of_its_base_that_it_names(command, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache := Path("cache").absolute()))
    (cache / "models--team--base/refs").mkdir(parents=True)
    for digit, branch in enumerate(("main", "old")):
        (base := llama()).save_pretrained(cache / "models--team--base/snapshots" / (str(digit) * 40))
        (cache / "models--team--base/refs" / branch).write_text(str(digit) * 40)
    base.name_or_path = "team/base"
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, config, revision="old")
    adapted.save_pretrained("original", save_embedding_layers=False)
    adapted.merge_and_unload().save_pretrained("converted")
    run = command(CHECK)
    assert run.status == 0, run.out + run.err
    file = Path("original/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"revision": "main"}))
    assert command(CHECK).status == 1


@pytest.mark.parametrize(
    ("file", "option"),
    [
        ("original/model.safetensors", ""),
        ("a.safetensors", "--candidate a.safetensors"),
        ("a.onnx", "--candidate a.onnx"),
        ("a.jsonl", "--inputs a.jsonl"),
    ],
)
def test_a_git_lfs_pointer_is_called_that(model, command, file, option):
    Path(file).write_text(POINTER)
    run = command(f"check original {option}")
    assert (run.status, "is a Git LFS pointer" in run.out + run.err) == (2, True), run.out + run.err


def prompts(tmp_path, *lines):
    from parity.hf.given import batches_in

    (file := tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    return batches_in([str(file)], rows=9)[0].texts


def test_prompts_may_be_texts_or_chats(tmp_path):
    chat = [{"role": "user", "content": "Hello"}]
    entries = ({"text": "a"}, {"prompt": "b", "answer": 1}, {"messages": chat}, {"prompt": chat})
    first, second, *chats = prompts(tmp_path, *map(json.dumps, entries))
    assert (first, second, [one.messages for one in chats]) == ("a", "b", [chat, chat])


@pytest.mark.parametrize("bad", ['{"text": "a"', '{"question": "a"}', '{"messages": [{"content": "a"}]}'])
def test_a_bad_line_is_named_by_its_number(tmp_path, bad):
    with pytest.raises(InvalidArgument, match="line 3"):
        prompts(tmp_path, '"fine"', "", bad)
