import copy

import pytest
import torch

import parity
from parity_mlx import MLX

mx, nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")
transformers = pytest.importorskip("transformers")


def mlp(hidden=8):
    return torch.nn.Sequential(torch.nn.Linear(hidden, 16), torch.nn.GELU(), torch.nn.Linear(16, 4))


def ported_mlp(hidden=8, approx="none"):
    return nn.Sequential(nn.Linear(hidden, 16), nn.GELU(approx), nn.Linear(16, 4))


class Attention(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(128, 128, bias=False) for _ in range(4))
        self.rope = nn.RoPE(64, base=base)

    def __call__(self, x):
        q, k, v = (mx.unflatten(p(x), -1, (2, 64)).swapaxes(1, 2) for p in (self.q_proj, self.k_proj, self.v_proj))
        mixed = mx.fast.scaled_dot_product_attention(self.rope(q), self.rope(k), v, scale=1 / 8, mask="causal")
        return self.o_proj(mixed.swapaxes(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(128, 128, bias=False) for _ in range(3))

    def __call__(self, x):
        return self.down_proj(nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.self_attn, self.mlp = Attention(base), Gated()
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(128, 1e-6), nn.RMSNorm(128, 1e-6)

    def __call__(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self, base=1e5):
        super().__init__()
        self.model = nn.Module()
        self.model.embed_tokens, self.model.norm = nn.Embedding(64, 128), nn.RMSNorm(128, 1e-6)
        self.model.layers = [Block(base), Block(base)]

    def __call__(self, ids):
        x = self.model.embed_tokens(ids)
        for block in self.model.layers:
            x = block(x)
        return self.model.embed_tokens.as_linear(self.model.norm(x))


@pytest.fixture
def llama():
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, rope_theta=1e5, tie_word_embeddings=True, initializer_range=0.1
    )
    return transformers.LlamaForCausalLM(config).eval()


def ported(llama, base=1e5, **quantization):
    port = Llama(base)
    port.load_weights([(name, mx.array(weight)) for name, weight in llama.named_parameters()])
    if quantization:
        nn.quantize(port, **quantization)
    return port


def check(reference, port, *args, **options):
    return parity.check(reference, port, args or (torch.randint(64, (1, 24)),), backend=MLX(), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_module_in_a_suite_gets_the_drawn_weights(run, dtype):
    result = run(mlp, ported_mlp, backend=MLX(), dtype=dtype)
    assert result.passed, result
    assert {"grad(0.weight)", "grad(input)"} <= {tensor.tensor for tensor in result.tensors}


def test_a_wrong_activation_is_named(run):
    result = run(mlp, lambda hidden: ported_mlp(hidden, "fast"), backend=MLX())
    assert (result.status, result.failure.modules) == ("failed", ["1"])


def test_a_wrong_gradient_fails():
    x = torch.randn(4, 8)
    assert check(lambda x: x * x, lambda x: x * x, x).passed
    result = check(lambda x: x * x, lambda x: x * mx.stop_gradient(x), x)
    assert [comparison.tensor for comparison in result.failure.comparisons] == ["grad(input)"]


def test_a_convolution_gets_its_kernel_in_its_own_layout():
    port = nn.Conv1d(3, 5, 2)
    before, call = copy.deepcopy(port.weight), {"candidate": lambda conv, x: conv(x.swapaxes(1, 2)).swapaxes(1, 2)}
    result = check(torch.nn.Conv1d(3, 5, 2), port, torch.randn(2, 3, 7), weights={}, call=call)
    assert result.passed, result
    assert mx.array_equal(before, port.weight)


def test_a_weight_that_the_reference_lacks_is_named():
    result = check(torch.nn.Linear(8, 4, bias=False), nn.Linear(8, 4), torch.randn(2, 8), weights={})
    assert result.status == "error"
    assert "no weight for the candidate's bias" in result.reason


def test_a_function_around_a_module_is_told_what_to_give():
    port = ported_mlp()
    assert "Give the module itself" in check(mlp(), lambda x: port(x), torch.randn(2, 8)).reason


def test_a_language_model_passes_forward_and_backward(llama):
    result = check(llama, ported(llama), layers=True)
    assert result.passed, result
    assert {"forward", "backward", "layers"} <= {*result.checks}
    assert result.detection_floor < 1e-4


@pytest.mark.parametrize("quantization", [{"bits": 3}, {"bits": 4}, {"bits": 8}, {"mode": "mxfp4"}], ids=str)
def test_a_quantized_port_is_judged_on_its_dequantized_weights(llama, quantization):
    result = check(llama, ported(llama, **quantization))
    assert result.passed, result
    assert result.detection_floor < (1e-3 if "bits" in quantization else 1e-2)  # mxfp4 embeds in bfloat16.
    assert result.quantization["kl_divergence"] > 0


def test_a_wrong_rotary_base_fails_in_four_bits(llama):
    result = check(llama, ported(llama, base=1e4, bits=4), checks=["forward"])
    assert result.status == "failed"
    assert result.failure.modules[0] == "model.layers.0.self_attn"


def test_a_wrong_scale_fails_in_four_bits(llama):
    port = ported(llama)
    port.model.layers[1].mlp.up_proj.weight *= 1.05
    nn.quantize(port, bits=4)
    result = check(llama, port, checks=["forward"])
    assert [c.tensor for c in result.failure.comparisons] == ["model.layers.1.mlp.up_proj.weight"]
