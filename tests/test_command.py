"""`parity check` and `parity backends`, as a user runs them. Nothing here needs the network."""

import functools
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import safetensors.torch
import torch

from parity.hf.checkpoint import Checkpoint

transformers = pytest.importorskip("transformers")
QUICK = "--examples 0 --seq 6"


@pytest.fixture
def parity(command):
    return command


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=300, initializer_range=0.2, **sizes)
    folder = tmp_path_factory.mktemp("original")
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def copy(original, tmp_path):
    """Makes the folder `copy`, with these weights changed or, by None, removed."""

    def copy(changes=None, **fields):
        folder = Path(shutil.copytree(original, tmp_path / "copy"))
        weights = safetensors.torch.load_file(original / "model.safetensors")
        weights |= {name: change and change(weights[name]).contiguous() for name, change in (changes or {}).items()}
        kept = {name: weight for name, weight in weights.items() if weight is not None}
        safetensors.torch.save_file(kept, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(json.loads((original / "config.json").read_text()) | fields))
        return folder

    return copy


def test_a_folder_passes_and_float32_is_always_checked(parity, original):
    run = parity(f"check {original} --dtype BF16 {QUICK}")
    assert run.status == 0
    assert sorted(result["dtype"] for result in run.results) == ["bfloat16", "float32"]
    checks = ["forward", "backward", "decode", "generate"]
    assert {r["dtype"]: r["checks"] for r in run.results} == {"float32": checks, "bfloat16": [*checks, "layers"]}
    assert run.results[0]["details"]["attention"] == "sdpa"
    assert "Token ids were drawn" in run.out
    assert "batch=1,seq=6" in run.err
    assert Path("parity-report/index.html").exists()


def test_a_tokenizer_in_the_folder_is_used(parity, copy):
    import tokenizers

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(256)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder := copy())
    run = parity(f"check copy --checks forward {QUICK}")
    assert (run.status, "Token ids were drawn" in run.out) == (0, False)
    (folder / "tokenizer.json").write_text("{")
    assert "its tokenizer cannot be loaded" in parity("check copy").err


@pytest.mark.parametrize(
    ("layer", "change", "words"),
    [
        ("model.layers.1.self_attn.o_proj", torch.t, "is transposed"),
        ("model.layers.0.mlp.up_proj", torch.t, "(16, 24) where the model needs (24, 16), so it is transposed"),
        ("model.layers.1.mlp.down_proj", None, "is missing"),
        ("model.layers.0.self_attn.v_proj", lambda weight: weight.bfloat16().float(), "is rounded to bfloat16"),
    ],
)
def test_a_wrong_conversion_fails_and_its_layer_is_named(parity, original, copy, layer, change, words):
    copy({f"{layer}.weight": change})
    run = parity(f"check {original} --candidate copy --checks forward {QUICK}")
    findings = {finding["kind"]: finding["text"] for finding in run.results[0]["failure"]["findings"]}
    assert run.status == 1
    assert f"{layer}.weight" in findings["weights"]
    assert words in findings["weights"]
    assert f"diverges is {layer} " in findings["first_forward"]


def test_a_wrong_config_fails_and_the_printed_command_repeats_it(parity, original, copy):
    copy(rms_norm_eps=1e-3)
    first = parity(f"check {original} --candidate copy --checks forward {QUICK}")
    again = parity(first.results[0]["failure"]["command"].removeprefix("parity "))
    assert (first.status, again.status, again.results[0]["examples"]) == (1, 1, 1)
    assert again.results[0]["failure"]["comparisons"] == first.results[0]["failure"]["comparisons"]


def test_a_right_conversion_passes_though_its_weights_differ(parity, original, copy):
    copy({"model.norm.weight": lambda weight: weight * 2, "lm_head.weight": lambda weight: weight / 2})
    run = parity(f"check {original} --candidate copy {QUICK}")
    assert (run.status, run.results[0]["checks"]) == (0, ["forward", "decode", "generate"])
    assert "model.norm.weight, lm_head.weight has other values" in run.out


def test_a_transposed_weight_fails_even_where_no_example_reaches_it(parity, copy):
    silenced = {"model.layers.1.self_attn.o_proj.weight": torch.zeros_like}
    copy(silenced).rename("silenced")
    copy(silenced | {"model.layers.1.self_attn.q_proj.weight": torch.t})
    run = parity(f"check silenced --candidate copy --checks forward {QUICK}")
    assert run.status == 1
    assert "model.layers.1.self_attn.q_proj.weight is transposed" in run.out


@pytest.mark.parametrize(("value", "words"), [(torch.nan, "holds NaNs"), (-torch.inf, "holds infinities")])
def test_a_weight_that_is_not_finite_fails_unless_the_original_s_is_so_too(parity, original, copy, value, words):
    copy({"model.embed_tokens.weight": lambda weight: weight.index_fill(0, torch.tensor(299), value)})
    shutil.copytree("copy", "same")
    options = "--checks forward --replay batch=1,seq=2,padding=0"
    run, alike = (
        parity(f"check {original} --candidate copy {options}"),
        parity(f"check same --candidate copy {options}"),
    )
    assert (run.status, "No example showed it" in run.out, f"embed_tokens.weight {words}" in run.out) == (1, True, True)
    assert (alike.status, "embed_tokens" in alike.out) == (0, False)


def test_one_transposed_expert_fails_though_the_checkpoint_cannot_load(parity):
    tiny = Checkpoint("mixtral", tiny=True)
    for folder in ("original", "converted"):
        tiny.save(tiny.load(torch.float32)[0].state_dict(), Path(folder))
    weights = safetensors.torch.load_file("original/model.safetensors")
    name = "model.layers.1.block_sparse_moe.experts.3.w1.weight"
    safetensors.torch.save_file(weights | {name: weights[name].T.contiguous()}, "converted/model.safetensors")
    run, alone = parity("check original --candidate converted"), parity("check converted")
    assert (run.status, f"{name} has the shape" in run.out, "transposed" in run.out) == (1, True, True)
    assert (alone.status, "missing or misshapen" in alone.err) == (2, True)


def test_a_sequence_longer_than_the_model_allows_is_explained(parity):
    run = parity("check gpt2 --tiny --set n_positions=16 --replay batch=1,seq=24")
    assert (run.status, "only 16 positions, so lower --seq" in run.out) == (2, True)


def test_ranks_that_do_not_divide_the_heads_are_explained(parity):
    run = parity("check llama --tiny --backend tp --world-size 3 --checks forward --replay batch=1,seq=1")
    assert (run.status, "3 ranks do not divide its 4 key-value heads" in run.out) == (2, True)


def test_a_refusal_comes_before_any_backend_runs(parity):
    run = parity("check llama --tiny --backend local,moe")
    assert (run.status, "no experts" in run.err, run.results) == (2, True, [])


def test_the_report_is_written_after_each_result(parity, monkeypatch):
    def brief(result, verbose):
        stored.append(json.loads(Path("parity-report/report.json").read_text()))

    stored = []
    monkeypatch.setattr("parity.cli.running._message", brief)
    assert parity("check gpt2 --tiny --dtype bf16 --checks forward --replay batch=1,seq=2").status == 0
    assert (stored[0]["complete"], [result["status"] for result in stored[0]["results"]]) == (False, ["passed"])


def test_the_candidate_is_really_compiled(parity, monkeypatch):
    def scaling(graph, _):
        return lambda *inputs: [out * 1.01 if out.is_floating_point() else out for out in graph(*inputs)]

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=scaling))
    monkeypatch.setattr("parity.search.failure.explain", lambda *args: [])
    assert parity("check gpt2 --tiny --compile --checks forward --replay batch=1,seq=3").status == 1


def test_comparing_eager_with_itself_is_no_pass(parity, original):
    run = parity(f"check {original} --attn eager --checks forward {QUICK}")
    assert (run.status, run.results[0]["status"]) == (2, "inconclusive")


def test_tiny_needs_only_the_config_of_a_huge_model(parity):
    sizes = {"hidden_size": 16384, "num_attention_heads": 128, "num_key_value_heads": 8, "num_hidden_layers": 126}
    transformers.LlamaConfig(intermediate_size=53248, **sizes).save_pretrained("huge")
    refused, run = parity("check huge --no-stream"), parity(f"check huge --tiny --checks forward {QUICK}")
    assert (refused.status, "GB of memory" in refused.err, "parity check huge" in refused.err) == (2, True, True)
    assert (run.status, run.results[0]["details"]["parameters"] < 200_000) == (0, True)


def test_a_faulty_attention_kernel_fails(parity, monkeypatch):
    def windowless(module, query, key, value, attention_mask, **kwargs):
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "windowless", windowless)
    run = parity("check mistral --tiny --attn windowless --checks forward --replay batch=1,seq=12")
    assert (run.status, "self_attn.o_proj" in run.out) == (1, True)


@pytest.mark.parametrize(
    ("options", "label"),
    [
        ("llama --backend tp", "tp2"),
        ("mixtral --backend moe --experts batched_mm", "moe"),
        ("mixtral --backend moe --world-size 2", "moe2"),
    ],
)
def test_other_backends(parity, options, label):
    run = parity(f"check --tiny {options} --checks forward,backward {QUICK}")
    assert (run.status, run.results[0]["backend_label"]) == (0, label)


def test_with_several_models_a_refusal_does_not_stop_the_rest(parity):
    run = parity(f"check --tiny vit openai-gpt --checks forward,generate {QUICK}")
    assert (run.status, {r["case"]: r["status"] for r in run.results}) == (
        2,
        {"vit, tiny": "error", "openai-gpt, tiny": "passed"},
    )


def test_remote_code_runs_only_if_asked(parity, copy, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = copy(model_type="mine", auto_map={"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"})
    (folder / "mine.py").write_text(
        "import transformers\n"
        "open('ran', 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'mine'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    refused = parity("check copy")
    assert (refused.status, "--trust-remote-code" in refused.err, Path("ran").exists()) == (2, True, False)
    run = parity(f"check copy --trust-remote-code --checks forward {QUICK}")
    assert (run.status, run.results[0]["details"]["architecture"]) == (0, "Model")


def test_another_environment_runs_its_own_code(parity, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("other", symlinks=True)
    bare = parity("check llama --tiny --python other/bin/python")
    assert (bare.status, "cannot import torch" in bare.err) == (2, True)
    # It gets the same packages, but its GELU has regressed.
    venv.create("regressed", symlinks=True)
    packages = next(Path("regressed").glob("lib/*/site-packages"))
    (packages / "shared.pth").write_text(str(Path(torch.__file__).parents[1]))
    (packages / "zz.pth").write_text("import torch; torch.nn.functional.gelu = torch.nn.functional.silu")
    run = parity(f"check llama gpt_neox --tiny --python regressed/bin/python {QUICK} --replay batch=2,seq=4,padding=1")
    results = {result["case"]: result for result in run.results}
    assert (run.status, results["llama, tiny"]["status"], len(results["llama, tiny"]["checks"])) == (1, "passed", 4)
    assert results["llama, tiny"]["details"]["transformers"] == transformers.__version__
    assert "diverges is gpt_neox.layers.0.mlp.act" in run.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("./nowhere", "There is no folder nowhere"),
        ("nobody/nothing", "Check its name and the network"),
        (".", "has no config.json"),
        ("t5 --tiny --model-class T5Modell", "Did you mean 'T5Model'?"),
        ("bert --tiny --checks decode", "generates no tokens"),
        ("bert --tiny --model-class AutoModelForCausalLM --checks decode", "is not causal"),
        ("openai-gpt --tiny --checks decode", "returns no cache"),
        ("llama --tiny --backend tpp", "Did you mean 'tp'?"),
        ("llama --tiny --dtype bfloat", "Did you mean 'bfloat16'?"),
        ("llama --tiny --checks forwards", "Did you mean 'forward'?"),
        ("llama --tiny --checks ''", "nothing to check"),
        ("llama --tiny --world-size 2", "local cannot honour --world-size"),
        ("llama --tiny --world-size 0", "1 or more"),
        ("llama --tiny --backend tp --python python", "tp cannot honour --python"),
        ("llama --tiny --python nowhere/python", "cannot be started"),
        ("llama --tiny --device cuda:99", "cuda:99 was asked for"),
        ("llama --tiny --device gpu", "is not a torch device"),
        ("llama --tiny --backend moe", "has no experts"),
        ("llama --tiny --experts grouped_mm", "does not support setting experts"),
        ("gpt2 --tiny --backend tp", "has no tp plan"),
        ("llama --tiny --attn spda", "Choose another implementation"),
        ("llama --tiny --candidate other", "--tiny draws its own weights"),
        ("mistral --tiny --set sliding_windw=3", "Did you mean 'sliding_window'?"),
        ("llama --tiny --set 3", "Give NAME=VALUE"),
        ("llama --tiny --timeout soon", "number of seconds"),
        ("llama --tiny --replay nowhere", "no replay bundle"),
        (f"llama --tiny --report {os.devnull}/report", "Choose another folder"),
    ],
)
def test_bad_input_exits_2_with_the_cause(parity, arguments, words):
    run = parity(f"check {arguments}")
    assert (run.status, run.results) == (2, [])
    assert words in run.err


@pytest.mark.parametrize("side", ["copy", "{original} --candidate copy"])
@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_damaged_checkpoint_exits_2(parity, original, copy, side, file):
    damaged = copy() / file
    damaged.write_bytes(damaged.read_bytes()[:-40])
    run = parity(f"check {side.format(original=original)}")
    named = "copy: its config" if file == "config.json" else "copy/model.safetensors is cut short"
    assert (run.status, named in run.err, "save the model again" in run.err) == (2, True, True)


def test_a_reference_that_lacks_a_weight_is_refused(parity, copy):
    copy({"model.norm.weight": None})
    run = parity("check copy")
    assert (run.status, "model.norm.weight is missing" in run.err) == (2, True)


def test_without_transformers_the_extra_is_named(parity, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    run = parity("check llama --tiny")
    assert (run.status, "pytest-parity[hf]" in run.err) == (2, True)


def test_backends_says_what_runs_and_why_the_rest_does_not(parity, monkeypatch):
    monkeypatch.setattr("torch.distributed.is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "parity_moe", None)
    run = parity("backends")
    states = dict(line.split(None, 1) for line in run.out.splitlines() if line[:1].strip())
    assert (run.status, states["local"]) == (0, "ready")
    assert "built without torch.distributed" in states["tp"]
    assert "cannot be imported" in states["moe"]


def test_mistakes_in_the_arguments_need_no_torch():
    code = "import sys; from parity.cli import main; print(main(['check', 'x', '--dtype=q']), 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "2 False\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("check --tiny llama --seq 5000000000", "10,000,000,000 elements"),
        ("check --tiny LLAMA", "Did you mean 'llama'?"),
        ("check --tiny gpt2 --checks forward --examples 0 --max-floor 0.00001%", "the most that was asked for"),
    ],
)
def test_what_cannot_be_shown_as_asked_gives_no_verdict(parity, line, words):
    run = parity(line)
    assert (run.status, words in run.out + run.err) == (2, True)
