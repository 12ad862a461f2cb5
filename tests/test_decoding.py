import copy
import functools

import pytest
import torch

import parity
from benchmarks.catalog.caches import CachingModel
from parity.trace.stepping import schedules
from parity_tp import TensorParallel

IDS = parity.token_ids("batch seq")
DIMS = {"batch": (1, 3), "seq": (1, 9), "hidden": 16, "vocab": 50}


@pytest.fixture
def stepped(run):
    return functools.partial(run, CachingModel, inputs=IDS, dims=DIMS, step=CachingModel.step)


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 300,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.3))


@pytest.mark.parametrize("length", range(1, 14))
def test_every_schedule_feeds_all_tokens_through_the_cache(length):
    found = list(schedules(length, seed=length).values())
    assert all(sum(sizes) == length and len(sizes) > 1 for sizes in found)
    assert len(found) >= min(length - 1, 3)


@pytest.mark.parametrize("backend", [parity.Local(), TensorParallel(2, device="cpu")], ids=lambda backend: backend.name)
def test_wrong_default_positions_fail_decode_at_the_first_cached_step(stepped, backend):
    options = {"checks": ["forward", "decode"], "backend": backend}
    assert stepped(CachingModel, **options).checks == ["forward", "decode"]
    result = stepped(functools.partial(CachingModel, fault="positions"), **options)
    assert {comparison.check for comparison in result.failure.comparisons} == {"decode"}
    assert "first diverges at position 1. The full forward pass is right" in str(result)


def test_a_fault_in_chunks_of_several_tokens_is_caught(stepped):
    def step(model, cache, ids):
        return model.step(None if ids.shape[1] > 1 else cache, ids)

    result = stepped(CachingModel, checks=["decode"], step=step, examples=10)
    assert [comparison.tensor for comparison in result.failure.comparisons] == ["output decoded in uneven chunks"]


def test_single_tokens_show_nothing_about_decoding(stepped):
    assert stepped(CachingModel, checks=["forward", "decode"], dims=DIMS | {"seq": 1}).status == "inconclusive"


def test_a_model_that_cannot_step_is_an_error_with_the_fix(stepped):
    assert "step=lambda module, state" in stepped(CachingModel, checks=["decode"], step=None).reason


def test_generation_that_ignores_the_padding_mask_fails_only_in_a_batch(llama):
    ids = torch.randint(1, 300, (2, 9))
    assert parity.assert_parity(llama, copy.deepcopy(llama), (ids,), checks=["decode", "generate"]).checks == [
        "decode",
        "generate",
    ]
    careless = copy.deepcopy(llama)
    careless.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    (wrong,) = parity.check(llama, careless, (ids,), checks=["generate"]).failure.comparisons
    assert wrong.tensor == "tokens generated in a batch"
    assert "against a margin of" in wrong.detail


def test_a_token_is_excused_only_at_a_near_tie_and_the_comparison_goes_on():
    model, ids = CachingModel(16, 50), torch.randint(50, (1, 5))
    model.head.weight.data[25:], model.head.bias.data[25:] = model.head.weight.data[:25], model.head.bias.data[:25]

    def prefers_twins(module, cache, ids, late_fault=False):
        logits, cache = module.step(cache, ids)
        logits = logits + 1e-7 * logits.abs() * (torch.arange(50) >= 25)
        return logits.roll(1, -1) if late_fault and cache[0].shape[1] == 8 else logits, cache

    result = parity.assert_parity(model, model, (ids,), checks=["generate"], step=prefers_twins)
    assert any("near-tie" in note for note in result.notes)
    faulty = parity.check(
        model, model, (ids,), checks=["generate"], step=functools.partial(prefers_twins, late_fault=True)
    )
    assert "new token 3: got" in faulty.failure.comparisons[0].detail
