"""A tiny Llama with a GPU's own kernels. The stand-in has none of them, and only shows that this code runs."""

import contextlib

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import parity
from parity.hf.library import reloaded
from parity.trace.devices import cuda_is_emulated

EMULATED = cuda_is_emulated()
IDS = {"input_ids": parity.token_ids("batch seq", 96)}
DIMS = {"batch": (1, 3), "seq": (2, 64)}


def llama(dtype):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, use_cache=False, **sizes))
    return reloaded(model, dtype=dtype, attn_implementation="eager", use_kernels=False)


def fused(kernel):
    """With one kernel allowed, sdpa raises where it would otherwise fall back on its plain form."""

    def candidate(reference):
        reference.set_attn_implementation("sdpa")
        with sdpa_kernel(SDPBackend.MATH if EMULATED else kernel):
            yield reference

    return parity.Case(kernel.name.lower(), llama, candidate, IDS)


def under_autocast(model, input_ids):
    with torch.autocast("cuda", torch.bfloat16):
        return model(input_ids)


def with_tf32(reference):
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, torch.backends.cuda.matmul, "fp32_precision", torch.backends.cuda.matmul.fp32_precision)
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        yield reference


def compiled(reference):
    reference.forward = torch.compile(reference.forward, backend="eager" if EMULATED else "inductor")
    return reference


def same(reference):
    return reference


def suite(cases, dtypes, dims=DIMS):
    return parity.Suite(cases, dims=dims, backends=[parity.Local("cuda")], dtypes=dtypes, max_examples=2)


AUTOCAST = {"call": {"candidate": under_autocast}}
half = suite([fused(SDPBackend.FLASH_ATTENTION), fused(SDPBackend.EFFICIENT_ATTENTION)], ["float16", "bfloat16"])
full = suite(
    [
        fused(SDPBackend.EFFICIENT_ATTENTION),
        parity.Case("autocast", llama, same, IDS, noise=parity.Noise(autocast=torch.bfloat16), **AUTOCAST),
        parity.Case("tf32", llama, with_tf32, IDS, noise=parity.Noise(tf32=True)),
        parity.Case("reference on the GPU", llama, same, IDS, reference_device="cuda"),
    ],
    ["float32"],
)
# Each shape, stride and kind of call would be compiled anew.
compiling = suite([parity.Case("compiled", llama, compiled, IDS, vary=())], ["float32"], {"batch": 2, "seq": 16})


def test_autocast_that_is_not_declared_fails(run):
    options = {"dims": {"batch": 1, "seq": 4}, "backend": parity.Local("cuda"), "examples": 1}
    assert run(llama, same, IDS, **options, **AUTOCAST).status == "failed"


@pytest.mark.skipif(EMULATED or torch.cuda.get_device_capability() < (8, 0), reason="this device has no TF32")
def test_tf32_that_is_not_declared_fails(run):
    options = {"dims": {"batch": 2, "seq": 64}, "backend": parity.Local("cuda"), "examples": 1}
    assert run(llama, with_tf32, IDS, **options).status == "failed"
