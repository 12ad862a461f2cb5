"""What would take too long or too much memory is refused, with the cause."""

import io
import time
import wave
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import parity

CASE = parity.Case("sin", lambda: torch.sin, lambda: torch.sin, parity.normal("3"))


def graph(text):
    onnx, backend = pytest.importorskip("onnx"), pytest.importorskip("parity_onnx").OnnxRuntime()
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> g (float[3] x) => (float[3] y) {text}')
    return {"reference": torch.abs, "candidate": model, "args": torch.ones(3), "backend": backend}


def loop(turns):
    body = "b (int64 i, bool c, float[3] a) => (bool d, float[3] e) { d = Identity(c) e = Abs(a) }"
    return graph(f"<int64 n = {{{turns}}}, bool t = {{1}}> {{ y = Loop <body = {body}> (n, t, x) }}")


def test_a_graph_that_never_ends_is_timed_out_and_the_next_one_runs():
    result = parity.check(**loop(2**62), timeout=1)
    assert (result.status, "timed out after 1 s" in result.reason) == ("error", True), result
    assert parity.check(**loop(2)).passed


def test_a_graph_with_a_huge_value_is_refused_before_it_runs():
    nodes = "huge = Expand(x, s) y = ReduceMax <axes = [0], keepdims = 0> (huge)"
    result = parity.check(**graph(f"<int64[2] s = {{{2**40}, 3}}> {{ {nodes} }}"))
    assert (result.status, "huge takes 12,288.0 GiB" in result.reason) == ("error", True), result


def test_files_that_are_larger_than_the_limit_are_not_read(tmp_path, monkeypatch):
    onnx, save_file = pytest.importorskip("onnx"), pytest.importorskip("safetensors.torch").save_file
    model = graph("{ y = Abs(x) }")["candidate"]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(2**18, np.float32), "unused"))
    onnx.save(model, tmp_path / "whole.onnx")
    onnx.save(model, tmp_path / "split.onnx", save_as_external_data=True)
    save_file({"input": torch.ones(2**18), "output": torch.ones(2**18)}, tmp_path / "a.safetensors")
    np.savez_compressed(tmp_path / "a.npz", input=np.ones(2**18), output=np.ones(2**18))
    monkeypatch.setenv("PARITY_LIMITS", "memory=1MiB")
    for name in ("whole.onnx", "split.onnx"):
        assert f"{name} holds" in parity.check(torch.abs, tmp_path / name, torch.ones(3)).reason
    for name in ("a.safetensors", "a.npz"):
        with pytest.raises(parity.ParityError, match=f"{name} holds"):
            parity.Dump(tmp_path / name)


def test_a_dump_is_refused_by_the_size_that_its_header_claims(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_2_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**25, 2**25)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("input.npy", header.getvalue())
    with pytest.raises(parity.ParityError, match="Save fewer or smaller ones"):
        parity.Dump(tmp_path / "a.npz")


def test_given_tokens_count_towards_the_memory_of_a_check(command, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2, n_positions=2000)
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    monkeypatch.setenv("PARITY_LIMITS", "memory=100MiB")
    for length, status in ((8, 0), (2000, 2)):
        np.savez("prompt.npz", input_ids=np.arange(length)[None] % 50)
        run = command("check model --checks forward --examples 0 --inputs prompt.npz")
        assert (run.status, "up to 2,000 tokens takes about" in run.err) == (status, bool(status)), run.err


def test_the_length_of_a_sound_counts_too(command, monkeypatch):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("soundfile")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    convolutions = {"conv_dim": (8,), "conv_stride": (10,), "conv_kernel": (10,), "num_conv_pos_embeddings": 4}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, **convolutions)).save_pretrained("model")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("model")
    with wave.open("talk.wav", "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(np.random.default_rng(0).bytes(2 * 160_000))
    for limit, words in (("100MiB", "its images or sounds takes about"), ("1MiB", "talk.wav holds 160,000 samples")):
        monkeypatch.setenv("PARITY_LIMITS", f"memory={limit}")
        run = command("check model --checks forward --inputs talk.wav")
        assert (run.status, words in run.err) == (2, True), run.err


def test_an_image_is_refused_by_its_header(command, monkeypatch):
    pytest.importorskip("transformers")
    pytest.importorskip("PIL.Image").new("1", (4000, 4000)).save("large.png")
    monkeypatch.setenv("PARITY_LIMITS", "memory=100MiB")
    run = command("check --tiny vit --inputs large.png")
    assert (run.status, "large.png holds 48,000,000 values" in run.err) == (2, True), run.err


def test_a_grid_has_a_limit_that_can_be_raised(monkeypatch):
    grid = {name: range(30) for name in "abc"}
    with pytest.raises(parity.InvalidArgument, match="The suite has 27,000 items"):
        parity.Suite([CASE], grid=grid)
    with pytest.raises(parity.InvalidArgument, match="10,001 entries or more"):
        parity.Suite([CASE], grid={"size": range(10**12)})
    with pytest.raises(parity.InvalidArgument, match=r"Give a \(low, high\) tuple"):
        parity.Suite([CASE], dims={"size": range(1, 10**12)})
    monkeypatch.setenv("PARITY_LIMITS", "items=30000")
    assert len(list(parity.Suite([CASE], grid=grid).grid_points())) == 27_000


def test_deeply_nested_values_are_refused_without_a_traceback(pytester, command):
    nested = "[" * 5000 + "]" * 5000
    assert "nested too deeply" in command(f"check --tiny gpt2 --set a={nested}").err
    Path(pytester.path, "deep.parity.toml").write_text(f"dtype = {nested}")
    printed = pytester.runpytest_inprocess(pytester.path).stdout.str()
    assert ("nested too deeply" in printed, "RecursionError" in printed) == (True, False)


def test_each_call_of_an_example_has_the_whole_time_limit():
    def slow(x):
        time.sleep(0.55)
        return x.sin()

    result = parity.check(torch.sin, slow, torch.ones(3), timeout=2, vary=["calls"])
    assert (result.status, "two backward passes" in result.variations) == ("passed", True), result
