"""`parity check` on models that are not causal LMs, with their own inputs. Nothing here needs the network."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from parity.common.errors import InvalidArgument
from parity.hf import pretrained
from parity.hf.checkpoint import Checkpoint

transformers = pytest.importorskip("transformers")
Image, soundfile = pytest.importorskip("PIL.Image"), pytest.importorskip("soundfile")
pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = "--examples 0 --seq 6"
PASSES, STEPS = ["forward", "backward"], ["decode", "generate"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Saves a tiny model of a type once, with the tokenizer or the processor that it would have."""
    import tokenizers

    root = tmp_path_factory.mktemp("models")

    def saved(kind, model_class=None):
        if not (folder := root / (model_class or kind)).exists():
            torch.manual_seed(0)
            model = Checkpoint(kind, tiny=True, model_class=model_class).load(torch.float32)[0]
            for weight in model.parameters():
                weight.data += torch.randn_like(weight) / weight[0].numel() ** 0.5 / 4
            model.save_pretrained(folder)
            if kind in ("bert", "t5", "llama"):
                letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
                transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
            elif kind == "vit":
                transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained(folder)
            elif kind == "wav2vec2":
                transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
        return folder

    return saved


def changed(folder, change):
    shutil.copytree(folder, "copy")
    save_file(change(load_file(folder / "model.safetensors")), "copy/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("arguments", "architecture", "checks"),
    [
        ("bert --model-class BertForMultipleChoice", "BertForMultipleChoice", [*PASSES, "batch"]),
        ("whisper", "WhisperForConditionalGeneration", [*PASSES, *STEPS, "batch"]),
        ("llava", "LlavaForConditionalGeneration", [*PASSES, *STEPS, "batch"]),
        ("paligemma --checks decode,generate", "PaliGemmaForConditionalGeneration", STEPS),
        ("gpt2 --checks batch,decode", "GPT2LMHeadModel", ["decode", "batch"]),
    ],
)
def test_each_kind_gets_its_class_its_inputs_and_its_checks(command, arguments, architecture, checks):
    run = command(f"check --tiny {arguments} --no-layers --replay batch=2,seq=5,padding=2,seed=0")
    assert run.status == 0, run.out + run.err
    assert (run.results[0]["details"]["architecture"], run.results[0]["checks"]) == (architecture, checks)


@pytest.mark.parametrize(
    ("kind", "options"), [("bert", "--stream"), ("t5", ""), ("t5", "--stream"), ("vit", ""), ("wav2vec2", "")]
)
def test_a_matrix_that_is_one_percent_off_is_found(command, models, kind, options):
    names = load_file(models(kind) / "model.safetensors")
    wrong = max(
        name
        for name in names
        if name.endswith(("output.dense.weight", "fc2.weight", "wo.weight", "output_dense.weight"))
    )
    changed(models(kind), lambda weights: weights | {wrong: weights[wrong] * 1.01})
    run = command(f"check {models(kind)} --candidate copy --checks forward {QUICK} {options}")
    assert (run.status, run.results[0]["failure"]["modules"][0]) == (1, wrong.removesuffix(".weight")), run.out
    assert "was drawn" not in run.out


def test_a_cross_attention_cache_that_is_wrong_fails(command, monkeypatch):
    forward = transformers.T5ForConditionalGeneration.forward

    def stale(self, **inputs):
        cache = inputs.get("past_key_values") or inputs.get("cache")
        for layer in cache.cross_attention_cache.layers if cache else ():
            layer.values = layer.values * -9 if layer.is_initialized else None
        return forward(self, **inputs)

    stale.__wrapped__ = forward
    monkeypatch.setattr(transformers.T5ForConditionalGeneration, "forward", stale)
    run = command("check --tiny t5 --checks forward,decode,generate --replay batch=3,seq=6,padding=2")
    assert {comparison["check"] for comparison in run.results[0]["failure"]["comparisons"]} == {*STEPS}


@pytest.mark.parametrize("options", ["--checks forward", "--checks forward,backward --stream"])
def test_weights_that_the_checkpoint_lacks_are_named_and_shared(command, models, options):
    run = command(f"check {models('bert')} --model-class AutoModelForSequenceClassification {options} {QUICK}")
    assert run.status == 0, run.out + run.err
    assert "classifier.weight" in next(note for note in run.results[0]["notes"] if "lacks" in note)


def test_a_processor_whose_tokenizer_cannot_pad_still_makes_a_batch(command, models):
    shutil.copytree(models("llava"), "llava")
    config = transformers.AutoConfig.from_pretrained("llava")
    tokenizer, side = transformers.AutoTokenizer.from_pretrained(models("llama")), config.vision_config.image_size
    images = transformers.CLIPImageProcessor(size=side, crop_size=side)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    options |= {"patch_size": config.vision_config.patch_size, "image_token": chr(5)}
    transformers.LlavaProcessor(images, tokenizer, **options).save_pretrained("llava")
    transformers.AutoConfig.from_pretrained("llava", image_token_index=5).save_pretrained("llava")
    run = command("check llava --checks forward,batch --replay batch=2,seq=3,padding=1,seed=0")
    assert (run.status, "was drawn" in run.out) == (0, False), run.out + run.err


def test_a_lazy_model_names_the_weights_that_it_cannot_read(models):
    with pytest.raises(InvalidArgument, match=r"lacks .*classifier\.weight"):
        pretrained(str(models("bert")), "AutoModelForSequenceClassification", lazy=True)


def test_an_adapter_is_checked_merged_against_unmerged(command, models, monkeypatch):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(models("llama"))
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained("adapter")
    run = command(f"check adapter {QUICK}")
    assert (run.status, run.results[0]["checks"]) == (0, ["forward", *STEPS]), run.out + run.err
    delta = peft.tuners.lora.Linear.get_delta_weight
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *args: delta(*args) / 2)
    run = command(f"check adapter --checks forward {QUICK}")
    assert (run.status, run.results[0]["failure"]["modules"][0]) == (1, "model.layers.0.self_attn.q_proj")


def test_the_user_s_own_texts_are_used_however_they_were_saved(command, models):
    changed(models("bert"), lambda weights: {name: weight * 1.01 for name, weight in weights.items()})
    Path("plain.txt").write_text("one\nthree\n")
    Path("windows.TXT").write_bytes(b"\xef\xbb\xbfone\r\n\r\nthree ")
    Path("rows.jsonl").write_text('"one"\n{"text": "three"}')
    shutil.copy("rows.jsonl", "rows.json")
    for file in ("plain.txt", "windows.TXT", "rows.jsonl", "rows.json"):
        run = command(f"check {models('bert')} --candidate copy --inputs {file} --checks forward --no-layers")
        ids = load_file(Path(run.results[0]["failure"]["replay"], "tensors.safetensors"))["inputs/input.input_ids"]
        assert ["".join(chr(code) for code in row if code) for row in ids.tolist()] == ["one", "three"]


def test_images_sounds_and_tensors_are_taken(command, models):
    Image.new("L", (90, 40), 70).save("grey.png")
    Image.effect_noise((30, 50), 60).convert("RGB").save("noise.jpg")
    soundfile.write("stereo.wav", np.random.default_rng(0).normal(0, 0.1, (9000, 2)), 44_100)
    np.savez("ids.npz", input_ids=np.arange(3, 9, dtype=np.int32))
    for kind, files, checks in (
        ("vit", "grey.png --inputs noise.jpg", ["forward", "batch"]),
        ("wav2vec2", "stereo.wav", ["forward"]),
        ("t5", "ids.npz", ["forward"]),
    ):
        run = command(f"check {models(kind)} --inputs {files} --attn sdpa --checks {','.join(checks)}")
        assert (run.status, run.results[0]["checks"], run.results[0]["examples"]) == (0, checks, 1), run.out


@pytest.mark.parametrize(
    ("file", "contents", "words"),
    [
        ("gone.txt", None, "not there"),
        ("empty.txt", b"\n", "is empty"),
        ("latin.txt", "déjà vu".encode("cp1252"), "is not UTF-8"),
        ("rows.json", b"[1]", "must be a text"),
        ("cut.png", b"\x89PNG", "cannot be read as images"),
        ("cut.wav", b"RIFF", "cannot be read as sounds"),
        ("table.xlsx", b"PK", "does not say what it holds"),
        ("ids.pt", b"PK", "is a pickle"),
        ("photo.png", lambda file: Image.new("RGB", (4, 4)).save(file), "takes texts"),
        ("ids.npz", lambda file: np.savez(file, input_id=[1]), "Did you mean 'input_ids'?"),
        ("ids.npz", lambda file: np.savez(file, input_ids=[999]), "from 0 to 127"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(command, models, file, contents, words):
    if contents is not None:
        contents(file) if callable(contents) else Path(file).write_bytes(contents)
    run = command(f"check {models('bert')} --inputs {file}")
    assert (run.status, file in run.err, words in run.err) == (2, True, True), run.err


def test_an_onnx_file_of_an_image_model(command, models):
    pytest.importorskip("parity_onnx"), pytest.importorskip("onnxscript")
    model = transformers.AutoModelForImageClassification.from_pretrained(models("vit"))
    options = {"input_names": ["pixel_values"], "output_names": ["logits"], "dynamic_axes": {"pixel_values": [0]}}
    torch.onnx.export(model, (torch.ones(2, 3, 64, 64),), "vit.onnx", dynamo=False, **options)
    run = command(f"check {models('vit')} --candidate vit.onnx --checks forward,batch {QUICK}")
    assert (run.status, run.results[0]["checks"]) == (0, ["forward", "batch"]), run.out + run.err


def test_a_toml_suite_finds_its_inputs_beside_it(pytester, project, models):
    folder = pytester.mkdir("cases")
    (folder / "texts.txt").write_text("one\nthree\n")
    (folder / "it.parity.toml").write_text(
        f'[[case]]\nmodel = {json.dumps(str(models("bert")))}\nmodel_class = "BertModel"\ninputs = "texts.txt"\n'
    )
    (result,) = project().results.values()
    assert (result["status"], result["details"]["architecture"]) == ("passed", "BertModel")
    assert result["checks"][:3] == [*PASSES, "batch"]


@pytest.mark.parametrize(("setting", "shows"), [("decoder_start_token_id", True), ("eos_token_id", False)])
def test_another_start_or_end_token_fails(command, models, setting, shows):
    for folder, change in (("original", {}), ("copy", {setting: 7})):
        shutil.copytree(models("t5"), folder)
        transformers.GenerationConfig(**{"decoder_start_token_id": 0, **change}).save_pretrained(folder)
    run = command("check original --candidate copy --checks generate --replay batch=1,seq=3,padding=0")
    assert (run.status, "got 7, expected 0. Correct decoder_start_token_id" in run.out) == (1, shows)
    assert f"generation_config.{setting} is 7 and not" in run.out


@pytest.mark.parametrize(
    ("kind", "words"), [("BlipForConditionalGeneration", "returns no cache"), ("GitForCausalLM", "one row of logits")]
)
def test_a_check_that_does_not_apply_is_listed_unless_it_was_named(command, kind, words):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    text, vision = sizes | {"vocab_size": 200, "bos_token_id": 1}, sizes | {"image_size": 8, "patch_size": 4}
    model = getattr(transformers, kind)
    model(model.config_class(vision_config=vision, **text if "Git" in kind else {"text_config": text})).save_pretrained(
        "it"
    )
    shutil.copytree("it", "copy")
    run = command("check it --candidate copy --replay batch=2,seq=5,padding=1")
    assert (run.status, run.results[0]["checks"]) == (0, ["forward", "batch"]), run.out + run.err
    assert {*STEPS} <= run.results[0]["not_checked"].keys()
    named = command("check it --checks forward,decode")
    assert (named.status, words in named.err, words in run.out) == (2, True, True)


def test_an_adapter_brings_its_own_numbers_of_labels_and_tokens(command, models):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(models("bert"), num_labels=5)
    base.resize_token_embeddings(130, mean_resizing=False)
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained("adapter", save_embedding_layers=True)
    for options in ("", "--set num_labels=5"):
        run = command(f"check adapter --checks forward --replay batch=1,seq=3,padding=0 {options}")
        lacking = " ".join(note for note in run.results[0]["notes"] if note.startswith("The checkpoint lacks"))
        assert (run.status, "word_embeddings" in lacking, "classifier" in lacking) == (0, False, False), run.err


def test_inputs_that_a_generating_model_cannot_take_are_refused_before_any_example(command, models):
    side = transformers.AutoConfig.from_pretrained(models("llava")).vision_config.image_size
    np.savez("no_image_tokens.npz", input_ids=[[3, 4]], pixel_values=np.ones((1, 3, side, side)))
    run = command(f"check {models('llava')} --inputs no_image_tokens.npz")
    assert (run.status, run.results, "cannot run on its inputs" in run.err) == (2, [], True), run.err
