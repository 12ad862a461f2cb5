"""Engines save their values in their own precision, under their own names and with channels in their own order."""

import copy
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch import nn

import parity


@pytest.fixture
def dump(tmp_path):
    def dump(tensors):
        save_file({name: t.detach().contiguous().clone() for name, t in tensors.items()}, tmp_path / "d.safetensors")
        return tmp_path / "d.safetensors"

    return dump


def llama(base=1e4):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    rotary = {"rope_type": "default", "rope_theta": base}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=2, rope_parameters=rotary, initializer_range=0.15, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def interleaved(values, heads):
    return values.unflatten(-1, (heads, 2, -1)).mT.flatten(-3)


def run_engine(model, with_inputs=False):
    """It keeps queries and keys interleaved, as llama.cpp does."""
    saved = {"input.input_ids": torch.arange(24)[None] * 5 % 64}

    def record(name, module, inputs, output):
        heads = {"q_proj": 4, "k_proj": 2}.get(name.rpartition(".")[2])
        saved[name] = interleaved(output, heads) if heads else output
        if with_inputs and name.endswith("o_proj"):
            saved[f"{name}.input"] = inputs[0]

    for name, module in model.named_modules():
        if name.endswith(("proj", "norm")):
            module.register_forward_hook(lambda *args, name=name: record(name, *args))
    saved["output.logits"] = model(saved["input.input_ids"]).logits
    return saved


ATTENTION = ["model.layers.0.self_attn", "model.layers.1.self_attn"]


def findings(result):
    return {finding.kind: finding.text for finding in reversed(result.failure.findings)}


def test_inputs_and_reordered_channels_are_paired(dump):
    result = parity.check(llama(), dump(run_engine(llama(), with_inputs=True)))
    assert result.passed
    assert list(result.not_checked) == ["backward"]


@pytest.mark.parametrize("with_inputs", [False, True])
def test_a_wrong_rotary_base_is_blamed_on_the_attention(dump, with_inputs):
    result = parity.check(llama(), dump(run_engine(llama(500.0), with_inputs)))
    assert result.failure.modules == ATTENTION
    assert "rotary base" in findings(result)["attention"]


def test_a_wrong_output_projection_is_told_from_the_attention_by_its_input(dump):
    engine = llama()
    engine.model.layers[1].self_attn.o_proj.weight.data *= 1.05
    result = parity.check(llama(), dump(run_engine(engine, with_inputs=True)))
    assert result.failure.modules == ["model.layers.1.self_attn.o_proj"]


def test_keys_that_were_reordered_by_the_count_of_query_heads_are_named(dump):
    engine = llama()
    for layer in engine.model.layers:
        weight = layer.self_attn.k_proj.weight
        weight.data = interleaved(weight.data.T, 4).unflatten(-1, (2, -1, 2)).mT.flatten(-3).T.contiguous()
    result = parity.check(llama(), dump(run_engine(engine)))
    assert result.failure.modules == ATTENTION
    assert findings(result)["channel_order"].endswith("look at the conversion of model.layers.0.self_attn.k_proj.")


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(
        OrderedDict(up=nn.Linear(32, 64), act=nn.GELU(), mix=nn.Linear(64, 64), down=nn.Linear(64, 32))
    )


def saved_layers(model, x, operand=lambda values: values):
    saved = {"input": x}
    for name, layer in model.named_children():
        is_matrix = isinstance(layer, nn.Linear)
        saved[name] = x = F.linear(operand(x), operand(layer.weight), layer.bias) if is_matrix else layer(x)
    return saved | {"output": x}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_engine_that_multiplies_in_half_precision_is_told_so_first(dump, dtype):
    file = dump(saved_layers(mlp(), torch.randn(16, 32), lambda values: values.to(dtype).float()))
    result = parity.check(mlp(), file)
    assert result.status == "failed"
    assert not result.failure.modules
    assert f"noise=parity.Noise(arithmetic={dtype})" in result.gist
    assert parity.check(mlp(), file, noise=parity.Noise(arithmetic=dtype)).passed


def test_one_slightly_wrong_module_is_not_called_rounding(dump):
    engine = mlp()
    engine.act.approximate = "tanh"
    result = parity.check(mlp(), dump(saved_layers(engine, torch.randn(16, 32))))
    assert result.failure.modules == ["act"]
    assert "lower_precision" not in findings(result)


def test_results_that_were_only_widened_to_be_saved_are_told_their_dtype(dump):
    x = torch.randn(8, 32).bfloat16()
    file = dump({"input": x.float(), "output": mlp().bfloat16()(x).float()})
    assert "dtype=torch.bfloat16" in parity.check(mlp(), file).gist
    assert parity.check(mlp(), file, dtype=torch.bfloat16).passed


@pytest.mark.parametrize(("own", "saved"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)])
def test_a_dump_need_not_be_more_exact_than_the_reference_as_it_was_given(dump, own, saved):
    model, ids = nn.Sequential(nn.Embedding(50, 32), mlp()).to(own), torch.arange(12, dtype=torch.uint8)

    def call(model, ids):
        return model(ids).float().log_softmax(-1)

    right = call(copy.deepcopy(model), ids.long()).to(saved)
    assert parity.check(model, dump({"input": ids, "output": right}), call=call).passed
    assert parity.check(model, dump({"input": ids, "output": right * 1.05}), call=call).status == "failed"
    assert parity.check(model, dump({"input": ids, "output": right}), call=call, dtype=saved).status == "failed"
