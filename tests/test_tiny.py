"""Shrinking a config keeps what makes its architecture, and the sweep's witnesses tell right from wrong."""

import pytest

from benchmarks import architectures
from parity.hf.checkpoint import Checkpoint
from parity.hf.sizes import Target, narrowed

pytest.importorskip("transformers")


def tiny(name, parts=1, **overrides):
    return Checkpoint(name, tiny=True, overrides=overrides, parts=parts).config()


def test_each_kind_of_layer_stays_and_windows_are_shorter_than_the_sequence():
    config = tiny("gemma3_text")
    assert config.layer_types == ["sliding_attention"] * 5 + ["full_attention"]
    assert config.sliding_window == 8


def test_dense_layers_before_the_experts_stay_and_routing_still_chooses():
    config = tiny("deepseek_v3")
    assert config.num_hidden_layers == config.first_k_dense_replace + 1
    assert config.topk_group < config.n_group
    assert 1 < config.num_experts_per_tok < config.n_routed_experts // config.n_group


@pytest.mark.parametrize(("shared", "due"), [(48, 6), (6, 3), (1, 1)])
def test_the_way_that_heads_share_keys_stays_and_suits_the_ranks(shared, due):
    fields = {"hidden_size": 6144, "num_attention_heads": 48, "num_key_value_heads": shared, "vocab_size": 32001}
    assert narrowed(fields, Target(4, 16, parts=3)) == {
        "hidden_size": 96,
        "num_attention_heads": 6,
        "num_key_value_heads": due,
        "vocab_size": 129,
    }


def test_sizes_that_are_tied_stay_tied():
    mamba, latent = tiny("mamba2"), tiny("longcat_flash")
    assert mamba.num_heads * mamba.head_dim == mamba.expand * mamba.hidden_size == 128
    assert latent.qk_head_dim == latent.qk_nope_head_dim + latent.qk_rope_head_dim < 64


def test_heads_that_grow_by_stage_and_projections_between_towers_still_fit():
    swin, paligemma = tiny("swin"), tiny("paligemma")
    assert (swin.embed_dim, swin.num_heads) == (48, [3, 6, 12, 24])
    assert paligemma.vision_config.projection_dim == paligemma.text_config.hidden_size == 64


def test_what_is_set_is_not_shrunk():
    config = tiny("qwen3", num_hidden_layers=3, intermediate_size=1000)
    assert (config.num_hidden_layers, len(config.layer_types), config.intermediate_size) == (3, 3, 1000)


@pytest.mark.parametrize(
    ("model_type", "witness"),
    [
        *[("llama", name) for name in ("single_steps", "many_steps", "second_chunk", "left_padding")],
        ("bert", "right_padding"),
        ("clip", "pooled_padding"),
    ],
)
def test_no_witness_accuses_a_right_model(model_type, witness):
    assert architectures.gap(architectures.Architecture(model_type), getattr(architectures, witness)) < 1e-5


def test_a_known_fault_is_found_and_confirmed(monkeypatch):
    monkeypatch.setattr("parity.examples.shrinking._SHRINK_RUNS", -1)
    bart = next(a for a in architectures.FAMILIES["dense"] if a.fault)
    text, as_due = architectures.row("dense", bart)
    assert as_due, text
