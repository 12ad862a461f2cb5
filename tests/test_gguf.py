import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import parity
from parity.adapter import TEXT
from parity_gguf import LlamaCpp
from parity_gguf.running import run, schedule

pytest.importorskip("gguf")
transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")

from benchmarks.gguf_files import Conversion, interleaved, quantized  # noqa: E402

PREFIX = os.environ.get("PARITY_LLAMA_CPP")
needs_llama_cpp = pytest.mark.skipif(not PREFIX, reason="PARITY_LLAMA_CPP does not name a llama.cpp")
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 400, "head_dim": 64}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
GATE, UP, DOWN = (f"blk.1.ffn_{part}.weight" for part in ("gate", "up", "down"))
TEMPLATE = "{% for turn in messages %}<s>{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
# Each of these stands in for one of ggml's functions, as a broken build would have it.
BROKEN_BUILDS = {
    "flash attention": """void *ggml_flash_attn_ext(void *c, void *q, void *k, void *v, void *m,
                                                    float s, float b, float l) {
        return REAL(ggml_flash_attn_ext)(c, q, k, v, m, s * 1.03f, b, l); }""",
    "single steps": """void *ggml_rms_norm(void *c, void *x, float eps) {
        return REAL(ggml_rms_norm)(c, x, ggml_nrows(x) == 1 ? 100 * eps : eps); }""",
    "large batches": """void *ggml_rms_norm(void *c, void *x, float eps) {
        return REAL(ggml_rms_norm)(c, x, ggml_nrows(x) >= 32 ? 100 * eps : eps); }""",
}


def tiny(kind="llama", **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | HEADS | fields, initializer_range=0.06)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight) * (weight.ndim == 1)
    return model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder, steps = tmp_path_factory.mktemp("original"), tokenizers.pre_tokenizers
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer, bpe.decoder = steps.ByteLevel(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    options = {"vocab_size": 400, "special_tokens": ["<s>", "</s>"], "initial_alphabet": steps.ByteLevel.alphabet()}
    bpe.train_from_iterator([TEXT, " 123" * 20], tokenizers.trainers.BpeTrainer(**options, show_progress=False))
    # Like SmolLM2's, it splits digits, which its class in transformers does not.
    bpe.pre_tokenizer = steps.Sequence([steps.Digits(individual_digits=True), bpe.pre_tokenizer])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", unk_token="<s>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    settings = folder / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("TokenizersBackend", "GPT2Tokenizer"))
    (model := tiny(rope_theta=1e5, rms_norm_eps=1e-5, tie_word_embeddings=True)).save_pretrained(folder)
    return folder, Conversion.of(model, tokenizer, "smollm")


@pytest.fixture
def sound(original):
    return original[1]


@pytest.fixture
def no_llama_cpp(monkeypatch):
    kept = [folder for folder in os.get_exec_path() if not list(Path(folder).glob("llama-*"))]
    monkeypatch.setenv("PATH", os.pathsep.join(kept))


@pytest.fixture
def on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{PREFIX}/bin")


@pytest.fixture
def check(command, original, no_llama_cpp):
    def check(file, options=""):
        file = file.save(Path("model.gguf"), "Q8_0") if isinstance(file, Conversion) else file
        outcome = command(f"check {original[0]} --candidate {file} {options}")
        outcome.result = parity.Result.from_dict(outcome.results[0]) if outcome.results else None
        return outcome

    return check


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["F16", "BF16", "Q4_1", "Q8_0", "Q4_K_M"])
def test_a_sound_file_passes_sharply(check, on_path, sound, tmp_path, kind):
    outcome = check(quantized(sound.save(tmp_path / "half.gguf"), kind))
    result = outcome.result
    assert outcome.status == 0, outcome.out
    assert result.checks == ["settings", "tokenizer", "weights", "forward", "layers"]
    assert result.variations == ["float16 cache", "quantized cache", "flash attention"]
    assert (result.details["batches"], [*result.not_checked]) == ([33, 8, 1, 1, 1], ["backward"])
    assert result.detection_floor < (1e-2 if kind == "Q4_1" else 1e-4)
    assert result.quantization["kl_divergence"] > 0
    assert len(result.quantization["layers_that_lose_most"]) == 5


def test_without_llama_cpp_three_answers_still_come(check, sound):
    outcome = check(sound)
    assert (outcome.status, outcome.result.checks) == (0, ["settings", "tokenizer", "weights"])
    assert "conda install" in outcome.result.not_checked["llama.cpp's arithmetic"]
    assert "exact" not in outcome.out
    assert "KL divergence" in outcome.out


def with_row(weight, row, values):
    return weight.index_put((torch.tensor(row),), values)


FAULTS = {
    "the norms' epsilon) is 1e-06": lambda t: {"llama.attention.layer_norm_rms_epsilon": 1e-6},
    "rotary base) is 10000,": lambda t: {"llama.rope.freq_base": None},
    "rotary scaling) slows frequency 31 by 2": lambda t: {"llama.rope.scaling.factor": 2.0},
    "rotary scaling) slows frequency 31 by 8": lambda t: {"rope_freqs.weight": torch.tensor([1.0] * 30 + [8.0] * 2)},
    "rotated channels of a head) is 32": lambda t: {"llama.rope.dimension_count": 32},
    "key-value heads) is 4": lambda t: {"llama.attention.head_count_kv": None},
    "attention window) is 8": lambda t: {"llama.attention.sliding_window": 8},
    "end token) is 0": lambda t: {"tokenizer.ggml.eos_token_id": 0},
    "has the ordinary token 300": lambda t: {"tokenizer.ggml.eot_token_id": 300},
    "bos_token_id is 7 and not 0": lambda t: {"tokenizer.ggml.bos_token_id": 7},
    "epsilon) is not set": lambda t: {"llama.attention.layer_norm_rms_epsilon": None},
    "has 390 rows": lambda t: {"token_embd.weight": t["token_embd.weight"][:390]},
    "has 800 rows": lambda t: {"token_embd.weight": t["token_embd.weight"].repeat(2, 1)},
    "pre-tokenizer 'gpt-2') encodes": lambda t: {"tokenizer.ggml.pre": "gpt-2"},
    "encodes '' as [0]": lambda t: {"tokenizer.ggml.add_bos_token": True},
    "chat_template gives": lambda t: {"tokenizer.chat_template": TEMPLATE.replace(": ", ":")},
    "interleaved within 1 head, and should be interleaved within 2 heads": lambda t: {
        "blk.0.attn_k.weight": interleaved(tiny().model.layers[0].self_attn.k_proj.weight.detach(), 1)
    },
    "are in the original's order": lambda t: {
        "blk.0.attn_q.weight": tiny().model.layers[0].self_attn.q_proj.weight.detach()
    },
    f"is swapped with {UP}": lambda t: {GATE: t[UP], UP: t[GATE]},
    "holds the values of blk.0.ffn_up": lambda t: {UP: t["blk.0.ffn_up.weight"]},
    "is 1.02 times the original": lambda t: {DOWN: t[DOWN] * 1.02},
    "is transposed": lambda t: {DOWN: t[DOWN].T},
    "is off by 2": lambda t: {DOWN: t[DOWN] + 0.02 * t[DOWN].std() * torch.randn(256, 256)},
    "is wrong in row 399": lambda t: {
        "token_embd.weight": with_row(t["token_embd.weight"], 399, 1.1 * t["token_embd.weight"][399])
    },
    "has 1 added to it": lambda t: {"output_norm.weight": t["output_norm.weight"] + 1},
    "has NaN": lambda t: {"output_norm.weight": with_row(t["output_norm.weight"], 3, torch.tensor(torch.nan))},
    "has the shape (128, 256)": lambda t: {UP: t[UP][:128]},
    "is missing": lambda t: {UP: None},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_of_the_file_fails_with_its_cause_first(check, sound, cause):
    outcome = check(sound.changed(**FAULTS[cause](sound.tensors)))
    assert outcome.status == 1
    assert cause in outcome.out.splitlines()[1]


@needs_llama_cpp
def test_llama_cpp_itself_shows_a_wrong_pre_tokenizer(check, sound):
    outcome = check(sound.changed(**{"tokenizer.ggml.pre": "deepseek-llm"}), f"--llama-cpp {PREFIX}")
    assert "pre-tokenizer 'deepseek-llm') encodes" in outcome.result.reason


def test_what_cannot_be_compared_is_listed(check, sound):
    result = check(sound.changed(**{"tokenizer.ggml.pre": "deepseek-llm", "tokenizer.chat_template": None})).result
    assert {"how the tokenizer splits text", "tokenizer.chat_template"} < result.not_checked.keys()


def test_a_tensor_of_unknown_origin_leaves_no_verdict_until_it_is_waived(check, sound):
    extended = sound.changed(**{"blk.0.other.weight": torch.randn(32)})
    assert check(extended).result.status == "inconclusive"
    assert check(extended, "--ignore blk.0.other.weight").status == 0


@needs_llama_cpp
@pytest.mark.parametrize("streamed", ["", "--stream"])
def test_arithmetic_finds_what_no_setting_shows(check, sound, streamed):
    result = check(
        sound.changed(**{"llama.rope.scaling.attn_factor": 1.001}), f"--llama-cpp {PREFIX} {streamed}"
    ).result
    assert result.status == "failed"
    assert result.failure.modules[0] == "model.layers.0.self_attn"


@needs_llama_cpp
@pytest.mark.parametrize("where", BROKEN_BUILDS)
def test_a_broken_build_fails(check, sound, monkeypatch, where):
    head = "#define _GNU_SOURCE\n#include <dlfcn.h>\nlong ggml_nrows(void *);\n"
    real = "#define REAL(name) ((__typeof__(&name)) dlsym(RTLD_NEXT, #name))\n"
    Path("broken.c").write_text(head + real + BROKEN_BUILDS[where])
    subprocess.run(["cc", "-shared", "-fPIC", "broken.c", "-o", "broken.so"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(Path("broken.so").resolve()))
    outcome = check(sound, f"--llama-cpp {PREFIX}")
    assert outcome.status == 1
    assert ("fails only with flash attention." in outcome.out) == (where == "flash attention")
    module = "self_attn" if where == "flash attention" else "input_layernorm"
    assert outcome.result.failure.modules[0] == f"model.layers.0.{module}"


@needs_llama_cpp
def test_a_split_file_is_streamed(check, sound, monkeypatch):
    monkeypatch.setattr("parity_gguf.backend.run", counted := Mock(wraps=run))
    sound.save(Path("model.gguf"), "Q8_0", split_max_tensors=8)
    outcome = check("model-00002-of-00003.gguf", f"--llama-cpp {PREFIX} --stream")
    assert outcome.status == 0, outcome.out
    assert outcome.result.details["streamed"]
    assert counted.call_count == len(LlamaCpp.variations)
    assert [*outcome.result.not_checked] == ["backward"]
    assert "output.logits" in [tensor.tensor for tensor in outcome.result.tensors]
    assert outcome.result.detection_floor < 1e-4
    assert "quantized cache" in outcome.result.variations
    Path("model-00003-of-00003.gguf").unlink()
    assert "model-00003-of-00003.gguf is not beside it" in check("model-00001-of-00003.gguf").result.reason


@pytest.mark.parametrize(("kept", "cause"), [(0, "no GGUF file"), (30, "cut"), (2000, "cut"), (-40, "cut")])
def test_a_truncated_file_is_a_clear_error(check, sound, kept, cause):
    file = sound.save(Path("model.gguf"))
    file.write_bytes(file.read_bytes()[:kept])
    outcome = check(file)
    assert outcome.status == 2
    assert cause in outcome.result.reason


def test_a_llama_cpp_that_was_named_must_be_there(check, sound):
    outcome = check(sound, "--llama-cpp nowhere")
    assert outcome.status == 2
    assert "does not have the shared library libllama" in outcome.out


@needs_llama_cpp
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("qwen3", {}),
        ("gemma2", {"sliding_window": 512, "query_pre_attn_scalar": 64}),
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True},
        ),
    ],
)
def test_other_architectures_in_python(tmp_path, kind, fields):
    model, ids = tiny(kind, **fields).bfloat16(), torch.randint(400, (2, 44))
    before, sound = model.lm_head.weight.clone(), Conversion.of(model)
    result = parity.check(model, sound.save(tmp_path / "a.gguf", "Q8_0"), ids, backend=LlamaCpp(PREFIX))
    assert result.passed, result
    assert (result.dtype, result.detection_floor < 0.01) == ("float32", True)
    assert torch.equal(model.lm_head.weight, before)
    gate, up = (name.replace(".weight", "_exps.weight" if "moe" in kind else ".weight") for name in (GATE, UP))
    swapped = sound.changed(**{gate: sound.tensors[up], up: sound.tensors[gate]})
    assert "is swapped with" in parity.check(model, swapped.save(tmp_path / "b.gguf"), ids).reason


@needs_llama_cpp
def test_a_window_in_the_wrong_layers_fails_though_no_input_is_that_long(tmp_path):
    model = tiny("gemma2", query_pre_attn_scalar=64, layer_types=["full_attention", "sliding_attention"])
    file = Conversion.of(model).save(tmp_path / "a.gguf")
    result = parity.check(model, file, torch.randint(400, (1, 44)), backend=LlamaCpp(PREFIX))
    assert result.failure.modules == ["model.layers.0.self_attn", "model.layers.1.self_attn"]
    assert model.config.sliding_window == 4096


LONG_ROPE = {"rope_type": "longrope", "factor": 8.0, "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
LONG_FACTORS = {"rope_factors_short.weight": torch.ones(32), "rope_factors_long.weight": torch.full((32,), 2.0)}
YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 8.0}
SWITCH = "llama.rope.scaling.original_context_length"


@pytest.mark.parametrize(
    ("scaling", "stored", "fault", "cause"),
    [
        (LONG_ROPE, LONG_FACTORS, {SWITCH: 2048}, "long rotary factors begin) is 2048"),
        (LONG_ROPE, LONG_FACTORS, {"rope_factors_long.weight": None}, "slows frequency 31 by 1,"),
        ({"rope_type": "yarn", "factor": 8.0}, YARN, {"llama.rope.scaling.factor": 4.0}, "factor (of the rotary"),
    ],
)
@pytest.mark.usefixtures("no_llama_cpp")
def test_scaling_for_long_contexts_is_compared(tmp_path, scaling, stored, fault, cause):
    model = tiny(rope_parameters={**scaling, "rope_theta": 1e4, "original_max_position_embeddings": 256})
    sound, ids = Conversion.of(model).changed(**stored, **{SWITCH: 256}), torch.randint(400, (1, 44))
    assert parity.check(model, sound.save(tmp_path / "a.gguf"), ids).passed
    assert cause in parity.check(model, sound.changed(**fault).save(tmp_path / "b.gguf"), ids).reason


@pytest.mark.parametrize("padding", [0.0, 1.0])
@pytest.mark.usefixtures("no_llama_cpp")
def test_a_vocabulary_may_be_padded_only_with_zeros(tmp_path, padding):
    sound = Conversion.of(model := tiny(tie_word_embeddings=True))
    rows = torch.cat([sound.tensors["token_embd.weight"], torch.full((16, 256), padding)])
    file = sound.changed(**{"token_embd.weight": rows}).save(tmp_path / "a.gguf")
    result = parity.check(model, file, torch.randint(400, (1, 44)))
    assert (result.passed, "that are not zeros" in result.reason) == (not padding, bool(padding))


@needs_llama_cpp
def test_what_short_inputs_and_narrow_heads_cannot_reach_is_listed(tmp_path):
    file = Conversion.of(model := tiny(head_dim=16)).save(tmp_path / "a.gguf")
    result = parity.check(model, file, torch.randint(400, (1, 12)), backend=LlamaCpp(PREFIX))
    assert result.passed, result
    assert {"batches of 32 tokens or more", "calls with a quantized cache"} < result.not_checked.keys()


@needs_llama_cpp
def test_in_a_toml_suite(pytester, project, original, sound):
    sound.save(pytester.path / "model.gguf")
    shutil.copytree(original[0], pytester.path / "original")
    pytester.makefile(
        ".parity.toml", a=f'[[case]]\nmodel = "original"\ncandidate = "model.gguf"\nllama_cpp = "{PREFIX}"'
    )
    (result,) = project().results.values()
    assert (result["status"], result["checks"][-1]) == ("passed", "layers")


def test_a_schedule_covers_its_tokens():
    assert all(sum(schedule(tokens)) == tokens for tokens in range(1, 80))
