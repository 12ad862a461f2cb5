"""Checks sound and faulty samplers of a pretrained model, and times the check against one forward pass."""

import argparse
import copy
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import parity
from benchmarks.meter import peak
from benchmarks.samplers import Line, faults, sample
from parity.hf.loading import pretrained, quietly
from parity.hf.texts import Text

_ROLLOUTS, _PROMPT, _NEW = 16, 16, 48


def checked(model: Any, lines: list[Line], dtype: str = "bf16") -> parity.Result:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rollouts.jsonl")
        file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        return parity.check(model, file, dtype=dtype)


def sound_sets(name: str, text: Text, count: int) -> Iterator[list[Line]]:
    """Fused and eager attention take turns, and so do two temperatures."""
    samplers = [pretrained(name, dtype=torch.bfloat16, attn_implementation=kind) for kind in ("sdpa", "eager")]
    for start in range(0, count, 5):
        prompts, turn = text.run_of(5 * _ROLLOUTS, _PROMPT, start), start // 5
        lines = sample(samplers[turn % 2], prompts, _NEW, start, temperature=(1.0, 0.7)[turn // 2 % 2])
        yield from (lines[n::5] for n in range(min(5, count - start)))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sets", type=int, default=100)
    arguments = parser.parse_args()
    model = pretrained(arguments.model, dtype=torch.float32)
    text = Text.of(model.config, pretrained(arguments.model, "AutoTokenizer"), is_causal=True)
    sampler, prompts = pretrained(arguments.model, dtype=torch.bfloat16), text.run_of(_ROLLOUTS, _PROMPT, 0)
    lines = sample(sampler, prompts, _NEW)
    print(checked(model, lines))
    ids = torch.tensor([line["prompt_ids"] + line["token_ids"] for line in lines])
    with torch.no_grad():
        forward = min(seconds(lambda: model(ids, use_cache=False).logits) for _ in range(2))
    print(f"The check takes {seconds(lambda: checked(model, lines)) / forward:.1f} times one forward pass.")
    with peak() as few:
        checked(model, lines * 2)
    with peak() as many:
        checked(model, lines * 16)
    print(f"With 8 times the tokens, its peak memory is {many[0] / few[0]:.2f} times as high.")
    for fault, (kind, make) in faults(_PROMPT + _NEW // 2).items():
        result = checked(model, make(copy.deepcopy(sampler), prompts, _NEW))
        named = result.failure is not None and result.failure.findings[0].kind == kind
        gap = result.logprobs.mean_gap if result.logprobs else 0.0
        print(f"{fault}: {result.status}, {'' if named else 'NOT '}named, {gap:.3f} nats. {result.gist}", flush=True)
    print(f"declared as float32: {checked(model, lines, 'fp32').gist}")
    results = [checked(model, lines) for lines in sound_sets(arguments.model, text, arguments.sets)]
    most = max((result.budget_used or 0 for result in results), default=0)
    print(
        f"False alarms: {sum(not r.passed for r in results)} of {len(results)}, using at most {most:.0%} of a budget."
    )


if __name__ == "__main__":
    with quietly():
        main()
