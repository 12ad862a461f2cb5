import copy
import json
import math
from pathlib import Path

import pytest
import torch

import parity
from parity.logprobs import runs
from parity.reports.page import render
from parity.reports.report import Report

transformers = pytest.importorskip("transformers")

from benchmarks.samplers import faults, sample, truncated  # noqa: E402

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 500, "head_dim": 16}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
PROMPT, NEW = 8, 24


def build(kind="llama", **fields):
    """Its head is scaled up, so that it is about as sure of itself as a trained model."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | HEADS | fields, initializer_range=0.08)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.lm_head.weight.data *= 5
    return model


def in_dtype(model, dtype=torch.bfloat16):
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.data = weight.data.to(dtype)
    return other


def prompts(count=16, seed=0):
    return torch.randint(3, 500, (count, PROMPT), generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def model():
    return build()


@pytest.fixture(scope="module")
def lines(model):
    return sample(in_dtype(model), prompts(), NEW)


def save(lines, file="rollouts.jsonl"):
    Path(file).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return file


@pytest.fixture
def check(model, tmp_path):
    def check(lines, dtype="bf16", model=model, **options):
        return parity.check(model, save(lines, tmp_path / "rollouts.jsonl"), dtype=dtype, **options)

    return check


def kinds(result):
    assert result.status == "failed", result
    return [finding.kind for finding in result.failure.findings[:-1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_sound_samplers_pass(check, model, dtype, temperature):
    for seed, count in enumerate([16, 16, 1]):
        result = check(sample(in_dtype(model, dtype), prompts(count, seed), NEW, seed, temperature=temperature), dtype)
        assert result.passed, result
        assert (result.logprobs.tokens, result.examples) == (count * NEW, count)


@pytest.mark.parametrize("fault", faults(0))
def test_each_usual_cause_is_named(check, model, fault):
    kind, faulty = faults(20)[fault]
    result = check(faulty(in_dtype(model), prompts(), NEW))
    assert kinds(result)[0] == kind, result
    words = {"a temperature 3% off": "temperature 1.03", "after top-k": "top-k 50,", "after top-p": "top-p 0.9,"}
    assert (words | {"a cache that forgets": "position 20 "}).get(fault, "") in result.gist
    assert all(word in result.gist for word in ("lost", "doubled") if word in fault)


def test_further_causes(check, model, lines):
    sampler = in_dtype(model)
    defaults = sample(sampler, prompts(), NEW, process=lambda z: truncated(z / 0.7, top_k=20, top_p=0.8))
    assert "top-k 20 and top-p 0.8 and the temperature 0.7" in check(defaults).gist
    assert "top-k 1," in check(sample(sampler, prompts(), NEW, process=lambda z: truncated(z, top_k=1))).gist
    made = sampler.generate(
        prompts(), do_sample=True, top_k=0, repetition_penalty=1.2, max_new_tokens=NEW, eos_token_id=None,
        output_scores=True, return_dict_in_generate=True,
    )  # fmt: skip
    penalized = parity.Rollouts(
        made.sequences, sampler.compute_transition_scores(made.sequences, made.scores, None, True)
    )
    assert "repetition penalty of about 1.2" in parity.check(model, penalized, dtype="bf16").gist
    sharp = build()
    for layer in sharp.model.layers:
        layer.self_attn.q_proj.weight.data *= 4
    long = sample(copy.deepcopy(sharp).bfloat16(), torch.randint(500, (4, 2000)), NEW)
    assert "rotary frequencies were rounded" in check(long, model=sharp).gist
    with_bos = sample(sampler, prompts(), NEW, seen=lambda ids: torch.nn.functional.pad(ids, (1, 0)))
    assert "a first token, 0, that the prompts have lost" in check(with_bos).gist
    assert kinds(check([line | {"logprobs": [math.exp(v) for v in line["logprobs"]]} for line in lines])) == ["units"]
    for declared in ("fp32", "fp16"):
        assert "--dtype bfloat16" in check(lines, declared).gist


def test_one_bad_rollout_among_hundreds_is_found(check, model):
    sampler = in_dtype(model)
    many = sample(sampler, prompts(300), NEW)
    assert check(many).passed
    many[217] = sample(sampler, prompts(1), NEW, process=lambda logits: logits / 1.15)[0]
    result = check(many)
    assert kinds(result) == ["temperature", "rollouts"]
    assert "on their own: line 218." in str(result)


@pytest.mark.parametrize("value", [-30.0, 3.0, math.nan, -math.inf])
def test_one_bad_token_is_found(check, lines, value):
    lines = copy.deepcopy(lines)
    lines[3]["logprobs"][5] = value
    result = check(lines)
    assert kinds(result) == ["tokens"]
    assert f"at index {PROMPT + 5} of line 4" in str(result)
    assert "The worst tokens" in render(Report(environment={}, results=[parity.Result.from_dict(result.to_dict())]))


def test_the_stated_floors_hold_and_more_tokens_lower_them(check, model, lines):
    sound, sampler = check(lines), in_dtype(model)
    factor = 1 + 1.5 * sound.scale_floor
    assert kinds(check(sample(sampler, prompts(), NEW, process=lambda logits: logits * factor))) == ["temperature"]
    scattered = [
        line | {"logprobs": (torch.tensor(line["logprobs"]) + 1.5 * sound.detection_floor * torch.randn(NEW)).tolist()}
        for line in lines
    ]
    assert check(scattered).status == "failed"
    few = check(lines[:2])
    wanted = int(few.notes[1].partition("About ")[2].split()[0].replace(",", ""))
    assert check(sample(sampler, prompts(wanted // NEW + 1), NEW)).scale_floor < 0.65 * few.scale_floor
    assert check(lines, max_floor=1e-4).status == "inconclusive"


def test_copies_of_one_rollout_are_no_new_evidence(check, lines):
    once, often = check(lines[:1]), check(lines[:1] * 200)
    assert often.passed
    assert often.scale_floor == pytest.approx(once.scale_floor, rel=0.3)


def test_tokens_that_are_all_but_certain_show_nothing(check, model):
    sure = copy.deepcopy(model)
    sure.lm_head.weight.data *= 1000
    assert check(sample(sure, prompts(1), 3), "fp32", sure).status == "inconclusive"


def test_the_figures_are_those_of_the_field(check, model, lines):
    ids = torch.tensor([line["prompt_ids"] + line["token_ids"] for line in lines])
    truth = model(ids).logits.detach()[:, PROMPT - 1 : -1].log_softmax(-1).gather(2, ids[:, PROMPT:, None])[..., 0]
    log_ratio = truth.double() - torch.tensor([line["logprobs"] for line in lines])
    found = check(lines).logprobs
    assert found.mean_gap == pytest.approx(float(log_ratio.abs().mean()), rel=1e-3)
    assert found.k1 == pytest.approx(float(-log_ratio.mean()), abs=1e-5)
    assert found.k3 == pytest.approx(float((log_ratio.exp() - 1 - log_ratio).mean()), rel=1e-3)
    assert found.highest_ratio == pytest.approx(float(log_ratio.max().exp()), rel=1e-4)
    assert found.ratio_tail["1.05"] == pytest.approx(float((log_ratio.abs() > math.log(1.05)).double().mean()))
    assert [span.gap for span in found.by_position] == pytest.approx(log_ratio.abs().mean(0).tolist(), rel=1e-3)
    assert sum(found.counts) == log_ratio.numel()


def test_logits_that_come_in_pieces_are_the_same(check, monkeypatch):
    capped = build("gemma2", final_logit_softcapping=5.0)
    lines = sample(in_dtype(capped), prompts(), NEW)
    whole = check(lines, model=capped)
    monkeypatch.setattr(runs, "_MOST_LOGITS", 1)
    assert whole.passed
    assert check(lines, model=capped).logprobs.mean_gap == pytest.approx(whole.logprobs.mean_gap, rel=1e-3)


def test_a_router_that_tips_is_no_fault(check):
    experts = build("mixtral", num_local_experts=8, num_experts_per_tok=2)
    for seed in range(4):
        result = check(sample(in_dtype(experts), prompts(16, seed), NEW), model=experts)
        assert result.passed, result
    assert check(sample(experts, prompts(), NEW), "fp32", experts).passed
    for fault in ("a doubled first token", "after top-p"):
        assert check(faults(0)[fault][1](in_dtype(experts), prompts(), NEW), model=experts).status == "failed"
    (sampler := in_dtype(experts)).model.layers[0].mlp.experts.down_proj.data[3] = 0
    assert check(sample(sampler, prompts(), NEW), model=experts).status == "failed"


def test_quantization_counts_only_where_it_is_declared(check, model):
    sampler = in_dtype(model, torch.float16)
    for weight in [weight for weight in sampler.parameters() if weight.ndim == 2]:
        step = weight.data.abs().amax(1, True) / 127
        weight.data = (weight.data / step).round().nan_to_num() * step
    lines = sample(sampler, prompts(), NEW)
    assert check(lines, "fp16").status == "failed"
    assert check(lines, "fp16", noise=parity.Noise(weights="int8", group_size=64)).passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_trainers_padded_tensors(model, dtype):
    trainer, pad = in_dtype(model, dtype).train(), torch.nn.functional.pad
    before = copy.deepcopy(trainer.state_dict())
    lines = [sample(in_dtype(model), prompts(1, n)[:, n:], NEW - n, temperature=0.8)[0] for n in range(6)]
    ids = torch.stack(
        [pad(torch.tensor(x["prompt_ids"] + x["token_ids"]), (n, n), value=2) for n, x in enumerate(lines)]
    )
    real = torch.stack([pad(torch.ones(PROMPT + NEW - 2 * n), (n, n)) for n in range(6)])
    logprobs = torch.stack([pad(torch.tensor(line["logprobs"]), (0, n)) for n, line in enumerate(lines)]).to(dtype)
    mask = real[:, PROMPT:].clone()
    mask[:, 4], logprobs[:, 4] = 0, -99.0  # A tool wrote this token.

    def check(logprobs, mask, **options):
        return parity.check(trainer, parity.Rollouts(ids, logprobs, mask, temperature=0.8, **options), dtype="bf16")

    for more in (0, PROMPT - 1, PROMPT):
        result = check(pad(logprobs, (more, 0)), pad(mask, (more, 0)), attention_mask=real)
        assert (result.status, result.logprobs.tokens) == ("passed", int(mask.sum())), result
    assert check(logprobs, None, attention_mask=real).status == "failed"
    with pytest.raises(parity.InvalidArgument, match="attention_mask"):
        check(logprobs, mask)
    with pytest.raises(parity.InvalidArgument, match="nothing to judge"):
        check(logprobs, 0 * mask, attention_mask=real)
    with pytest.raises(parity.InvalidArgument, match="tolerance= does not apply"):
        parity.check(trainer, parity.Rollouts(ids, logprobs), tolerance="exact")
    assert trainer.training
    assert all(
        torch.equal(a, b) and a.dtype == b.dtype
        for a, b in zip(before.values(), trainer.state_dict().values(), strict=True)
    )


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


def test_the_command(command, folder, lines):
    rounded = [line | {"logprobs": [round(v, 4) for v in line["logprobs"]], "reward": 1} for line in lines]
    save([{"parity_rollouts_version": 1}, *rounded])
    sound = command(f"check {folder} --candidate rollouts.jsonl --dtype bf16")
    assert (sound.status, len(sound.results)) == (0, 1)
    assert all(words in sound.out for words in ("nats", "KL(", "importance ratio", "could have hidden"))
    page = Path("parity-report/index.html").read_text()
    assert all(title in page for title in ("Importance ratio", "Error by position", "The worst tokens"))
    assert command(f"check {folder} --candidate rollouts.jsonl").status == 1
    assert "--attn does not apply" in command(f"check {folder} --candidate rollouts.jsonl --attn sdpa").err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"logprobs": [-1.0]}, "line 2 cannot be used: it has 24 token_ids and 1 logprobs"),
        ({"logprobs": [None] * NEW}, "null is no log-probability"),
        ({"prompt_ids": None}, 'a list named "prompt_ids"'),
        ({"prompt_ids": []}, "prompt_ids are empty"),
        ({"prompt_ids": [-100]}, "-100 is no token id"),
        ({"prompt_ids": [500]}, "the model has 500 tokens"),
        ({"temperature": "hot"}, "its temperature is 'hot'"),
        ({"parity_rollouts_version": 2}, "Upgrade"),
    ],
)
def test_a_bad_line_is_named(command, folder, lines, change, words):
    outcome = command(f"check {folder} --candidate {save([lines[0], lines[1] | change])} --dtype bf16")
    assert outcome.status == 2
    assert words in outcome.out


def test_an_empty_or_cut_file_is_no_pass(command, folder, lines):
    for text, words in (("", "nothing to judge"), (json.dumps(lines[0])[:-9], "line 1 is not JSON")):
        Path("rollouts.jsonl").write_text(text)
        outcome = command(f"check {folder} --candidate rollouts.jsonl")
        assert outcome.status == 2
        assert words in outcome.out


def test_a_toml_suite(project, pytester, folder, lines):
    save(lines, pytester.path / "rollouts.jsonl")
    pytester.makefile(
        ".parity.toml", rl=f'[[case]]\nmodel = "{folder}"\ncandidate = "rollouts.jsonl"\ndtype = "bf16, fp16"'
    )
    project().assert_outcomes(passed=1, failed=1)


@pytest.mark.parametrize(("sound", "kind"), [(1, "weights"), (12, "position")])
def test_a_few_small_errors_at_the_start_do_not_name_a_position(check, lines, sound, kind):
    errors = 0.15 * torch.randn(10, NEW, generator=torch.Generator().manual_seed(0)) * (torch.arange(NEW) >= sound)
    moved = [(torch.tensor(line["logprobs"]) - own).clamp(max=0) for line, own in zip(lines[:10], errors, strict=True)]
    result = check([line | {"logprobs": own.tolist()} for line, own in zip(lines[:10], moved, strict=True)])
    assert kinds(result)[0] == kind, result
