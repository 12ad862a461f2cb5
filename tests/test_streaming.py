"""Checking a checkpoint a block at a time, from the command and from Python."""

import contextlib
import functools
import json
import shutil
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import parity
from benchmarks.catalog.deep import scale_gradient, scale_output
from parity.hf import attention, pretrained
from parity.hf.calling import outputs
from parity.hf.weight_files import ShardReader
from parity.search.streaming import candidates
from parity.trace.lazy import LazyWeights
from parity_swarm import Swarm
from parity_tp import TensorParallel

transformers = pytest.importorskip("transformers")
QUICK = "--examples 0 --seq 8"
IDS = {"input_ids": torch.arange(24).view(2, 12) * 7 % 100}
LATE = "model.layers.2.mlp.down_proj"


def saved(folder, kind="llama", **fields):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=100, num_hidden_layers=3, initializer_range=0.2, **sizes, **fields
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="20KB")
    return str(folder)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("original"))


def shard_of(folder, weight):
    return Path(folder, json.loads(Path(folder, "model.safetensors.index.json").read_text())["weight_map"][weight])


def altered(folder, target, changes):
    shutil.copytree(folder, target)
    for name, change in changes.items():
        weights = safetensors.torch.load(shard_of(target, name).read_bytes())
        weights[name] = change(weights[name]).contiguous()
        safetensors.torch.save_file(weights, shard_of(target, name), {"format": "pt"})
    return str(target)


def load(folder, dtype=torch.float32, lazy=False, attention="sdpa"):
    return pretrained(folder, dtype=dtype, lazy=lazy, attn_implementation=attention)


def streamed(folder, candidate, dtype=torch.float32, **options):
    result = parity.check(load(folder, dtype, True, "eager"), candidate, **{"kwargs": IDS, "call": outputs, **options})
    assert result.details["streamed"]
    return result


def test_a_sound_model_passes_and_its_folder_is_left_alone(command, original):
    before = {file.name: file.read_bytes() for file in Path(original).iterdir()}
    run = command(f"check {original} --stream --dtype bf16 {QUICK}")
    assert run.status == 0, run.out
    half, full = sorted(run.results, key=lambda result: result["dtype"])
    assert (full["checks"], half["checks"]) == (["forward", "backward"], ["forward", "backward", "layers"])
    assert list(full["not_checked"]) == ["decode", "generate"]
    assert half["detection_floor"] < 0.1
    assert "stage 2 of 4, model.layers.1: passed, about" in run.err
    assert before == {file.name: file.read_bytes() for file in Path(original).iterdir()}


@pytest.mark.parametrize("module", ["model.embed_tokens", LATE, "model.norm", "lm_head"])
def test_streaming_names_the_module_that_a_whole_check_names(command, original, module):
    altered(original, "copy", {f"{module}.weight": lambda weight: weight * 1.04})
    line = f"check {original} --candidate copy --checks forward {QUICK}"
    whole, staged = command(f"{line} --no-stream"), command(f"{line} --stream --dtype bf16")
    assert [r["failure"]["modules"] for r in (*whole.results, *staged.results)] == [[module]] * 3
    assert (whole.status, staged.status) == (1, 1)
    assert f"{module}.weight has other values" in staged.out


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_a_candidate_of_another_depth_is_told_so(command, original, stream):
    pretrained(original, num_hidden_layers=2).save_pretrained("short")
    run = command(f"check {original} --candidate short --checks forward {stream} --replay batch=1,seq=3,padding=0")
    assert (run.status, "model.layers has 2 layers, and the original's has 3" in run.out) == (1, True)
    assert "model.layers.2" not in run.out + str(run.results[0]["failure"]["modules"])


def test_a_conversion_that_permutes_the_hidden_channels_passes(command, original):
    names = json.loads(Path(original, "model.safetensors.index.json").read_text())["weight_map"]
    writers = ("o_proj.weight", "down_proj.weight")
    changes = {
        name: functools.partial(torch.roll, shifts=3, dims=0 if name.endswith(writers) else -1) for name in names
    }
    altered(original, "copy", changes)
    altered("copy", "wrong", {f"{LATE}.weight": lambda weight: weight * 1.04})
    run = command(f"check {original} --candidate copy --stream {QUICK}")
    assert (run.status, "so it was judged whole" in run.out) == (0, True)
    assert command(f"check {original} --candidate wrong --stream {QUICK}").status == 1


def test_every_wrong_block_is_named_when_it_is_found_and_can_be_replayed(command, original):
    wrong = ["model.layers.0.self_attn.o_proj", LATE]
    altered(original, "copy", {f"{module}.weight": lambda weight: weight * 1.04 for module in wrong})
    run = command(f"check {original} --candidate copy --stream {QUICK}")
    assert run.results[0]["failure"]["modules"] == wrong
    assert run.err.index("model.layers.0: failed") < run.err.index("model.layers.1: passed")
    again = command(run.results[0]["failure"]["command"].removeprefix("parity "))
    assert (again.results[0]["examples"], again.results[0]["failure"]["modules"]) == (1, wrong)


@pytest.mark.parametrize(("change", "status"), [(1.04, (1, ["failed"])), (1.0, (2, ["inconclusive"]))])
def test_the_report_so_far_survives_an_interruption(command, original, monkeypatch, change, status):
    def read(reader, names, usual=ShardReader.__call__):
        if LATE + ".weight" in names and "lm_head.weight" not in names:
            raise KeyboardInterrupt
        return usual(reader, names)

    altered(original, "copy", {"model.layers.0.mlp.up_proj.weight": lambda weight: weight * change})
    monkeypatch.setattr(ShardReader, "__call__", read)
    run = command(f"check {original} --candidate copy --stream {QUICK}")
    assert (run.status, [result["status"] for result in run.results]) == status


def test_each_side_holds_one_block_at_a_time_and_reads_it_once(command, original, monkeypatch):
    reads, sides = [], []

    def read(reader, names, usual=ShardReader.__call__):
        # Loading looks at the shapes of all weights, which reads none of them.
        reads.extend(() if "lm_head.weight" in names else names)
        for side in sides:
            assert sum(not next(block.parameters()).is_meta for block in side.blocks.values()) <= 1
        return usual(reader, names)

    def init(weights, *args, usual=LazyWeights.__init__):
        usual(weights, *args)
        sides.append(weights)

    monkeypatch.setattr(ShardReader, "__call__", read)
    monkeypatch.setattr(LazyWeights, "__init__", init)
    run = command(f"check {original} --stream --seq 8")
    assert (run.status, run.results[0]["examples"], reads.count(f"{LATE}.weight")) == (0, 4, 2)


@pytest.mark.parametrize("change", [1, 1.5], ids=["sound", "faulty"])
@pytest.mark.parametrize("options", ["--checks forward", "--dtype bf16"])
def test_nothing_keeps_the_weights_of_a_block_that_is_done(command, original, monkeypatch, options, change):
    seen, kept = [], set()

    def holding(weights, modules=None, *args, usual=LazyWeights.holding, **kwargs):
        if blocks := weights.blocks.keys() & set(modules or ()):
            kept.update(block for block, weight in seen if block not in blocks and weight() is not None)
        with usual(weights, modules, *args, **kwargs):
            seen.extend((block, weakref.ref(w)) for block in blocks for w in weights.blocks[block].parameters())
            yield

    altered(original, "copy", {"model.layers.0.mlp.up_proj.weight": lambda weight: weight * change})
    monkeypatch.setattr(LazyWeights, "holding", contextlib.contextmanager(holding))
    run = command(f"check {original} --candidate copy --stream {QUICK} {options}")
    assert (run.status, len({block for block, _ in seen}), kept) == (int(change != 1), 3, set())


def test_a_model_that_does_not_fit_is_streamed_and_a_refusal_gives_a_command_that_fits(command, original, monkeypatch):
    monkeypatch.setenv("PARITY_LIMITS", "memory=3MB")
    assert command(f"check {original} {QUICK}").results[0]["details"].get("streamed") is None
    monkeypatch.setenv("PARITY_LIMITS", "memory=1MB")
    assert command(f"check {original} {QUICK}").results[0]["details"]["streamed"]
    for options in (f"--no-stream {QUICK}", "--seq 512 --dtype bf16 --set rms_norm_eps=1e-4"):
        refused = command(f"check {original} {options}")
        assert (refused.status, refused.results) == (2, [])
        advice = refused.err.splitlines()[-1].strip()
        assert "--tiny" not in advice
        assert command(advice.removeprefix("parity ")).status == 0


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda file, other: file.unlink(), "is missing"),
        (lambda file, other: file.write_bytes(file.read_bytes()[:-9]), "is cut short"),
        (lambda file, other: shutil.copy(other, file), "does not hold"),
    ],
)
def test_a_bad_shard_is_named_before_any_work(command, original, damage, words, stream):
    shutil.copytree(original, "copy")
    damage(file := shard_of("copy", f"{LATE}.weight"), shard_of("copy", "model.embed_tokens.weight"))
    for line in ("check copy", f"check {original} --candidate copy"):
        run = command(f"{line} {stream}")
        assert (run.status, run.results, f"{file} {words}" in run.err) == (2, [], True)
    with pytest.raises(parity.InvalidArgument, match=file.name):
        pretrained("copy", lazy=True)


def test_a_weight_of_the_wrong_shape_is_named_with_its_file(command, original):
    altered(original, "copy", {f"{LATE}.weight": lambda weight: weight.T})
    run = command("check copy --stream")
    assert (run.status, f"{LATE}.weight in {shard_of('copy', f'{LATE}.weight').name} has" in run.err) == (2, True)
    run = command(f"check {original} --candidate copy --stream")
    assert (run.status, "so it is transposed" in run.out) == (1, True)
    with pytest.raises(parity.InvalidArgument, match="safetensors has the shape"):
        pretrained("copy", lazy=True)


def test_long_sequences_are_attended_in_pieces_and_show_a_wrong_window(command, tmp_path, monkeypatch):
    def softmax(scores, *args, usual=nn.functional.softmax, **kwargs):
        sizes.append(scores.numel())
        return usual(scores, *args, **kwargs)

    sizes = []
    saved(tmp_path / "model", "mistral", sliding_window=40)
    saved(tmp_path / "copy", "mistral", sliding_window=41)
    monkeypatch.setattr(attention, "WHOLE_SCORES", 2048)
    monkeypatch.setattr(attention, "_SCORES_AT_A_TIME", 2048)
    monkeypatch.setattr(attention, "_FEWEST_QUERIES", 1)
    monkeypatch.setattr(nn.functional, "softmax", softmax)
    assert command("check model --stream --seq 64 --examples 0").status == 0
    assert 1024 < max(sizes) <= 2048
    assert command(f"check model --candidate copy --stream {QUICK} --ignore config.sliding_window").status == 0
    run = command("check model --candidate copy --stream --seq 64 --examples 0")
    assert run.results[0]["failure"]["modules"] == [f"model.layers.{n}.self_attn" for n in range(3)]


def test_a_large_head_is_judged_in_pieces(command, original, monkeypatch):
    def last_row_off(weight):
        return torch.cat([weight[:-1], weight[-1:] * 1.04])

    monkeypatch.setattr(candidates, "HEAD_WEIGHTS", 32 * 40)
    altered(original, "copy", {"lm_head.weight": last_row_off})
    assert command(f"check {original} --stream {QUICK}").status == 0
    run = command(f"check {original} --candidate copy --stream {QUICK}")
    assert run.results[0]["failure"]["modules"] == ["lm_head"]
    assert ("rows 40 to 79 of the head: passed" in run.err, "rows 80 to 99 of the head: failed" in run.err) == (
        True,
        True,
    )


def test_experts_tied_weights_and_decoding(command, tmp_path):
    saved(tmp_path / "model", "mixtral", num_local_experts=4, tie_word_embeddings=True)
    run = command(f"check model --stream --checks forward,backward,decode,generate {QUICK}")
    assert (run.status, run.results[0]["checks"]) == (0, ["forward", "backward", "decode", "generate"]), run.out


def test_blocks_that_share_keys_and_values(command, tmp_path):
    sizes = {"head_dim": 16, "global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 100}
    folder = saved(
        tmp_path / "model", "gemma4_text", num_kv_shared_layers=1, layer_types=["full_attention"] * 3, **sizes
    )
    altered(folder, "copy", {f"{LATE}.weight": lambda weight: weight.roll(1, 0)})
    assert command(f"check model --candidate copy --stream {QUICK}").results[0]["failure"]["modules"] == [LATE]
    result = streamed(folder, load(folder))
    assert (result.status, "backward" in result.checks) == ("passed", True), str(result)


def test_a_model_that_asks_for_the_device_of_its_embedding(original):
    def ask(module, args):
        devices.append(lazy.model.embed_tokens.weight.device.type)

    lazy, devices = load(original, lazy=True), []
    lazy.model.register_forward_pre_hook(ask)
    lazy(**IDS)
    assert devices == ["cpu"]


SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}


def test_a_weight_that_is_used_without_a_call_of_its_module_is_read_and_judged(tmp_path):
    config = transformers.DebertaV2Config(vocab_size=100, relative_attention=True, pos_att_type=["c2p"], **SMALL)
    transformers.DebertaV2Model(config).save_pretrained(tmp_path)
    reference, candidate = (pretrained(str(tmp_path), "AutoModel", lazy=True) for _ in range(2))
    whole = pretrained(str(tmp_path), "AutoModel")
    assert torch.equal(reference(**IDS)[0], whole(**IDS)[0])
    result = parity.assert_parity(reference, candidate, kwargs=IDS)
    assert "grad(encoder.rel_embeddings.weight)" in {tensor.tensor for tensor in result.tensors} - {*result.unseen}
    assert parity.assert_parity(reference, whole, kwargs=IDS).checks == ["forward", "backward"]
    whole.encoder.rel_embeddings.weight.data *= 9
    whole.save_pretrained(tmp_path / "wrong")
    assert (
        parity.check(reference, pretrained(str(tmp_path / "wrong"), "AutoModel", lazy=True), kwargs=IDS).status
        == "failed"
    )


def test_a_lazy_model_keeps_the_weights_that_transformers_computes(tmp_path):
    sizes = {f"{part}coder_{name}": 2 for part in ("en", "de") for name in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.MarianConfig(vocab_size=100, d_model=8, pad_token_id=0, decoder_start_token_id=0, **sizes)
    transformers.MarianMTModel(config).save_pretrained(tmp_path)
    lazy, whole = (pretrained(str(tmp_path), "MarianMTModel", lazy=lazy) for lazy in (True, False))
    inputs = IDS | {"decoder_input_ids": 99 - IDS["input_ids"]}
    assert torch.equal(lazy(**inputs).logits, whole(**inputs).logits)
    parity.assert_parity(lazy, whole, kwargs=inputs, call=outputs)


def test_an_error_between_two_stages_is_no_pass(original):
    def refuse(module, args):
        raise ValueError("no head today")

    reference = load(original, lazy=True)
    reference.lm_head.register_forward_pre_hook(refuse)
    result = parity.check(reference, load(original, lazy=True), kwargs=IDS, call=outputs)
    assert (result.status, result.reason) == ("error", "In the head: The reference raised ValueError: no head today")


def test_a_toml_case_streams(project, pytester, original):
    pytester.makefile(
        ".parity.toml", models=f"[[case]]\nmodel = '{original}'\nstream = true\nseq = 6\nmax_examples = 0"
    )
    outcome = project()
    assert [(result["status"], result["details"]["streamed"]) for result in outcome.results.values()] == [
        ("passed", True)
    ]


def test_a_lazy_model_computes_what_a_loaded_one_does(original):
    lazy = load(original, lazy=True)
    assert torch.equal(lazy(**IDS).logits, load(original)(**IDS).logits)
    assert all(weight.is_meta for weight in lazy.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("plant", [scale_output, scale_gradient])
def test_a_whole_candidate_against_a_lazy_reference(original, dtype, plant):
    candidate = load(original, dtype)
    assert streamed(original, candidate, dtype).checks[:2] == ["forward", "backward"]
    plant(candidate.get_submodule(LATE), 1.05)
    assert streamed(original, candidate, dtype).failure.modules == [LATE]


def test_blocks_of_other_names_are_paired_by_value(original):
    model = load(original)
    port = nn.ModuleDict({"stack": model.model.layers, "whole": model})
    options = {"call": {"reference": outputs, "candidate": lambda port, **inputs: outputs(port.whole, **inputs)}}
    port.forward = None
    assert "Streamed in 4 stage(s)" in streamed(original, port, **options, checks=["forward"]).notes[0]
    scale_output(model.get_submodule(LATE), 1.05)
    assert streamed(original, port, **options, checks=["forward"]).failure.modules == [LATE]


def test_a_candidate_without_blocks_is_judged_whole(original):
    traced = torch.jit.trace(_Logits(load(original, attention="eager")), IDS["input_ids"])
    options = {"call": {"reference": outputs}, "checks": ["forward"]}
    assert streamed(original, lambda input_ids: {"logits": traced(input_ids)}, **options).passed
    assert streamed(original, lambda input_ids: {"logits": traced(input_ids) * 1.01}, **options).status == "failed"


class _Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        return self.model(input_ids, use_cache=False).logits


def test_a_fault_that_hooks_would_hide_is_found(original):
    candidate = load(original)
    mlp = candidate.model.layers[1].mlp
    mlp.forward = lambda x, usual=mlp.forward: usual(x) * (1 if mlp.down_proj._forward_hooks else 1.05)
    assert streamed(original, candidate).status == "failed"


def test_outputs_that_draw_on_several_blocks_are_left_out_and_named(original):
    result = streamed(original, load(original), call=None, kwargs={**IDS, "labels": IDS["input_ids"]})
    assert result.passed, str(result)
    assert any(name.startswith("output.") and "no single stage" in why for name, why in result.not_checked.items())


def test_a_quantized_candidate_is_judged_on_its_own_weights(original):
    candidate, options = load(original), {"noise": parity.Noise(weights="int8"), "checks": ["forward"]}
    for weight in (weight.data for weight in candidate.parameters() if weight.ndim > 1):
        step = weight.abs().amax(1, True) / 127
        weight.copy_((weight / step).round() * step)
    sound = streamed(original, candidate, **options)
    assert (sound.status, sound.detection_floor < 1e-3) == ("passed", True), str(sound)
    candidate.get_submodule(LATE).weight.data *= 1.1
    assert streamed(original, candidate, **options).failure.modules == [LATE]


def test_a_lazy_encoder(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=100, **sizes)).save_pretrained(tmp_path)
    reference, candidate = (pretrained(str(tmp_path), "AutoModel", lazy=True) for _ in range(2))
    assert parity.assert_parity(reference, candidate, kwargs=IDS).checks == ["forward", "backward"]
    scale_output(candidate.pooler.dense, 1.01)
    assert parity.check(reference, candidate, kwargs=IDS).failure.modules == ["pooler.dense"]


def sharded(reference, mesh):
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for block in reference.model.layers:
        parallelize_module(block.mlp, mesh, plan)
    return reference


def copied(reference):
    return reference


@pytest.mark.parametrize(
    ("backend", "candidate"), [(TensorParallel(2), sharded), (Swarm(2), copied)], ids=["tp", "swarm"]
)
def test_a_suite_with_a_lazy_reference_on_other_backends(run, original, backend, candidate):
    def wrong(reference, mesh=None):
        with torch.no_grad():
            reference.get_submodule(LATE).weight.mul_(1.05)
        return reference if mesh is None else sharded(reference, mesh)

    def judged(factory):
        inputs, dims = {"input_ids": parity.token_ids("2 seq", vocab=100)}, {"seq": (2, 9)}
        reference = lambda: load(original, lazy=True, attention="eager")  # noqa: E731
        return run(reference, factory, inputs, dims=dims, backend=backend, call=outputs, examples=2)

    sound = judged(candidate)
    assert (sound.status, sound.checks, sound.examples) == ("passed", ["forward", "backward"], 2), str(sound)
    assert [LATE.startswith(module) for module in judged(wrong).failure.modules] == [True]


def test_what_cannot_be_streamed_says_why(original):
    lazy = load(original, lazy=True)
    assert "only beside a lazy reference" in parity.check(load(original), lazy, kwargs=IDS).reason
    assert "only a part of the model" in parity.check(_Logits(lazy), _Logits(load(original)), kwargs=IDS).reason
    with pytest.raises(parity.InvalidArgument, match="cannot go with device_map="):
        pretrained(original, lazy=True, device_map="auto")
