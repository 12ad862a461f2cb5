"""What a converted checkpoint can get wrong that a few tokens do not reach."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
CHECK = "check original --candidate converted --checks forward --examples 0 --seq 6"
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
TEMPLATE = "{% for m in messages %}<|user|>{{ m.content }}{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"


def small_tokenizer():
    from parity.hf.texts import TEXT

    splitting = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = splitting.Sequence([splitting.Digits(True), splitting.ByteLevel(False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = splitting.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT, " zqx" * 99], trainer)
    special = {"eos_token": "<|end|>", "additional_special_tokens": ["<|user|>", "<|bot|>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    config = transformers.MixtralConfig(
        vocab_size=2000, num_key_value_heads=2, num_local_experts=32, sliding_window=64, initializer_range=0.2, **SIZES
    )
    torch.manual_seed(0)
    transformers.MixtralForCausalLM(config).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def folders(saved, command):
    for name in ("original", "converted"):
        shutil.copytree(saved, name)


def edited(file, change):
    def edit():
        fields = json.loads((path := Path("converted", file)).read_text())
        fields.update(change) if isinstance(change, dict) else change(fields)
        path.write_text(json.dumps(fields))

    return edit


def with_weights(change):
    def edit():
        weights = safetensors.torch.load(Path("converted/model.safetensors").read_bytes())
        change(weights)
        safetensors.torch.save_file(weights, "converted/model.safetensors", {"format": "pt"})

    return edit


def without_a_rare_merge(fields):
    fields["model"]["merges"] = [merge for merge in fields["model"]["merges"] if "".join(merge) != "\u0120zqx"]


def with_swapped_special_tokens(fields):
    user, bot = fields["added_tokens"][-2:]
    user["content"], bot["content"] = bot["content"], user["content"]


def with_swapped_rows(weights):
    table = weights["model.embed_tokens.weight"]
    table[[1500, 1501]] = table[[1501, 1500]]


EMBEDDING = "model.embed_tokens.weight"
FAULTS = {
    "tokenizer: merge": edited("tokenizer.json", without_a_rare_merge),
    "tokenizer: spaces": edited(
        "tokenizer.json", {"normalizer": {"type": "Strip", "strip_left": True, "strip_right": True}}
    ),
    "tokenizer: scripts": edited("tokenizer.json", {"normalizer": {"type": "NFKC"}}),
    "tokenizer: decoder": edited("tokenizer.json", {"decoder": None}),
    "tokenizer: special": edited("tokenizer.json", with_swapped_special_tokens),
    "tokenizer.eos_token_id": edited("tokenizer_config.json", {"eos_token": "<|bot|>"}),
    "tokenizer.chat_template: changed": lambda: Path("converted/chat_template.jinja").write_text(TEMPLATE + " "),
    "tokenizer.chat_template: lost": lambda: Path("converted/chat_template.jinja").unlink(),
    "tokenizer.model_input_names": edited("tokenizer_config.json", {"model_input_names": ["input_ids"]}),
    "generation_config.eos_token_id": edited("generation_config.json", {"eos_token_id": [2, 7]}),
    "generation_config.repetition_penalty": edited("generation_config.json", {"repetition_penalty": 1.3}),
    "config.eos_token_id": edited("config.json", {"eos_token_id": 7}),
    "config.sliding_window": edited("config.json", {"sliding_window": None}),
    "config.max_position_embeddings": edited("config.json", {"max_position_embeddings": 128}),
    f"{EMBEDDING}: zeros": with_weights(lambda weights: weights[EMBEDDING][-3:].zero_()),
    f"{EMBEDDING}: drawn anew": with_weights(lambda weights: weights[EMBEDDING][1000].normal_(std=0.2)),
    f"{EMBEDDING}: most rows": with_weights(lambda weights: weights[EMBEDDING][400:].mul_(1.1)),
    f"{EMBEDDING}: swapped": with_weights(with_swapped_rows),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_no_example_reaches_fails_until_it_is_waived(folders, command, fault):
    subject = fault.partition(":")[0]
    FAULTS[fault]()
    run = command(CHECK)
    assert (run.status, f"checkpoint is wrong in {subject}." in run.out) == (1, True), run.out + run.err
    run = command(f"{CHECK} --ignore {subject}")
    assert (run.status, f"Ignored, as asked: {subject}" in run.out) == (0, True), run.out
    assert "matches no tensor" not in run.out


def folded(weights):
    """A scale moves from a norm into the matrices that read it."""
    weights["model.layers.0.post_attention_layernorm.weight"] /= (scales := torch.linspace(0.5, 2, 16))
    for name in [name for name in weights if name.endswith(("w1.weight", "w3.weight", "gate.weight"))]:
        weights[name] *= scales


SOUND = {
    "bookkeeping": edited(
        "config.json", {"use_cache": False, "tool_version": "1", "note": 1, "attention_dropout": 0.1}
    ),
    "a list of one end token": edited("generation_config.json", {"eos_token_id": [2]}),
    "defaults written out": edited("generation_config.json", {"do_sample": False, "num_beams": 1, "pad_token_id": 0}),
    "a token to pad with": edited("tokenizer_config.json", {"pad_token": "<|end|>"}),
    "a template with a comment": lambda: Path("converted/chat_template.jinja").write_text("{# Same. #}" + TEMPLATE),
    "a folded norm": with_weights(folded),
}


@pytest.mark.parametrize("change", SOUND)
def test_a_change_that_alters_no_result_passes(folders, command, change):
    SOUND[change]()
    run = command(CHECK)
    assert (run.status, run.results[0]["not_checked"]) == (0, {}), run.out + run.err


def test_a_conversion_without_a_tokenizer_passes_in_part(folders, command):
    for file in Path("converted").glob("tokenizer*"):
        file.unlink()
    run = command(CHECK)
    assert (run.status, run.results[0]["not_checked"]) == (0, {"tokenizer": "the candidate has none"})


def test_one_wrong_expert_among_many_is_found():
    from parity.hf.lookups import wrong_rows

    due = torch.randn(32, 24, 16)
    assert wrong_rows("experts.up", (due * torch.rand(16).add(0.5)).bfloat16(), due) is None
    assert (
        "in expert 7,"
        in wrong_rows("experts.up", due * torch.where(torch.arange(32) == 7, 1.05, 1)[:, None, None], due).how
    )
    assert wrong_rows("experts.up", due.roll(1, 0), due).kind == "undecided"
    assert wrong_rows("experts.7.up.weight", due[7] * 1.05, due[7]).kind == "undecided"


def test_another_architecture_must_keep_the_window(command):
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": 50, "num_key_value_heads": 2, "max_position_embeddings": 256}
    original = transformers.MistralForCausalLM(transformers.MistralConfig(sliding_window=64, **sizes))
    converted = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    converted.load_state_dict(original.state_dict())
    converted.save_pretrained("converted")
    for window, status in ((64, 1), (256, 0)):
        original.config.sliding_window = window
        original.save_pretrained("original")
        run = command(CHECK)
        assert (run.status, "config.sliding_window is None and not 64" in run.out) == (status, bool(status)), run.out


def declare_pooling(folder, normalize=True, **modes):
    kinds = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalize else {})
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()]
    Path(folder, "1_Pooling").mkdir(exist_ok=True)
    Path(folder, "modules.json").write_text(json.dumps(modules))
    Path(folder, "1_Pooling/config.json").write_text(json.dumps(modes))


@pytest.fixture
def encoder(command):
    model = transformers.BertModel(transformers.BertConfig(vocab_size=30, initializer_range=0.5, **SIZES)).eval()
    for folder in ("original", "converted"):
        model.requires_grad_(False).save_pretrained(folder)
    declare_pooling("original", pooling_mode_mean_tokens=True, pooling_mode_cls_token=False)
    return model


def test_a_conversion_must_declare_the_same_pooling(encoder, command):
    assert "pooling" in command(CHECK).results[0]["not_checked"]
    for modes, status in (({"pooling_mode": "mean"}, 0), ({"pooling_mode": "cls"}, 1)):
        declare_pooling("converted", **modes)
        assert command(CHECK).status == status
    for folder, length in (("original", 256), ("converted", 64)):
        Path(folder, "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": length}))
    assert "pooling.max_seq_length is 64 and not 256" in command(CHECK).out
    declare_pooling("converted", normalize=False, pooling_mode="mean")
    assert "pooling is mean, and the original's is mean, then Normalize" in command(CHECK).out


@pytest.mark.parametrize("name", ["output.sentence_embedding", "output"])
def test_a_file_must_pool_as_the_checkpoint_declares(encoder, command, name):
    ids, mask = torch.arange(3, 13).view(2, 5), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    hidden, unit = encoder(ids, mask).last_hidden_state, torch.nn.functional.normalize
    total = (hidden * mask[..., None]).sum(1)
    for value, status in (
        (unit(total), 0),
        (unit(hidden[:, 0]), 1),
        (total / mask.sum(1, True), 1),
        (unit(hidden.sum(1)), 1),
    ):
        safetensors.torch.save_file(
            {"input.input_ids": ids, "input.attention_mask": mask, name: value}, "a.safetensors"
        )
        run = command("check original --candidate a.safetensors")
        assert run.status == status, run.out + run.err


def test_a_classifier_must_keep_its_labels(command):
    config = transformers.BertConfig(vocab_size=30, id2label={0: "bad", 1: "good"}, **SIZES)
    model = transformers.BertForSequenceClassification(config)
    for folder in ("original", "converted"):
        model.save_pretrained(folder)
    edited("config.json", {"id2label": {0: "good", 1: "bad"}})()
    run = command(CHECK)
    assert (run.status, "config.id2label" in run.out) == (1, True), run.out


def test_a_conversion_must_prepare_sounds_in_the_same_way(command):
    config = transformers.Wav2Vec2Config(
        conv_dim=(8,),
        conv_stride=(50,),
        conv_kernel=(50,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        **SIZES,
    )
    model = transformers.Wav2Vec2Model(config)
    for folder in ("original", "converted"):
        model.save_pretrained(folder)
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    assert command(CHECK).status == 0
    edited("preprocessor_config.json", {"do_normalize": False})()
    run = command(CHECK)
    assert (run.status, "processor.do_normalize is False and not True" in run.out) == (1, True), run.out


@pytest.mark.parametrize("damage", ["renamed", "one missing", "one more"])
def test_an_adapter_whose_weights_do_not_all_load_is_refused(command, damage):
    peft = pytest.importorskip("peft")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **SIZES)).save_pretrained("base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config).save_pretrained("adapter")
    weights = safetensors.torch.load((file := Path("adapter/adapter_model.safetensors")).read_bytes())
    last = max(weights)
    weights = {
        "renamed": {name.replace(".model.", ".model._orig_mod.", 1): one for name, one in weights.items()},
        "one missing": {name: one for name, one in weights.items() if name != last},
        "one more": weights | {last.replace("v_proj", "k_proj"): weights[last].clone()},
    }[damage]
    safetensors.torch.save_file(weights, file)
    run = command("check adapter --checks forward --examples 0 --seq 6")
    assert (run.status, "The weights of the adapter adapter do not load" in run.err) == (2, True), run.out + run.err


def test_a_wrong_row_is_found_behind_rotated_channels():
    from parity.hf.lookups import wrong_rows

    due = torch.randn(500, 32)
    rotated = (due @ torch.linalg.qr(torch.randn(32, 32)).Q).bfloat16()
    assert wrong_rows("embedding", rotated, due) is None
    rotated[[3, 400]] = rotated[[400, 3]]
    assert "in rows 3, 400," in wrong_rows("embedding", rotated, due).how
    assert wrong_rows("embedding", rotated.roll(1, 0), due).kind == "undecided"
