"""SmolLM2-135M-Instruct in bfloat16, with sdpa against eager attention: its floor, and planted errors of 1%.

Run `python -m benchmarks.layers`. The exit code is 1 if a target is missed.
"""

import argparse
import contextlib
import random
import sys
import time
from typing import Any

import torch
import transformers

import parity
from benchmarks.catalog.deep import scale_gradient, scale_output
from parity.hf import pretrained
from parity.hf.calling import outputs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The ferry leaves at seven, so we packed the night before and set two alarms in case the first one failed to ring."
)
PARTS = (
    "input_layernorm", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj",
    "post_attention_layernorm", "mlp", "mlp.gate_proj", "mlp.up_proj", "mlp.act_fn", "mlp.down_proj",
)  # fmt: skip
FACTOR, MOST_FLOOR, LEAST_NAMED = 1.01, 0.04, 0.99


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=4, help="half of them plant errors in outputs, half in gradients")
    parser.add_argument("--faults", type=int, default=30, help="per run, each in a block of its own")
    options = parser.parse_args()
    reference, candidate = (
        pretrained(MODEL, dtype=torch.bfloat16, attn_implementation=name) for name in ("eager", "sdpa")
    )
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids

    def timed(**more: Any) -> tuple[parity.Result, float]:
        start = time.perf_counter()
        result = parity.check(reference, candidate, kwargs={"input_ids": ids}, call=outputs, timeout=900, **more)
        return result, time.perf_counter() - start

    layered, seconds = timed()
    print(f"{layered}\n{ids.numel()} tokens in {seconds:.0f} s. The target for the floor is {MOST_FLOOR:.0%}.")

    draw, trials, named, others = random.Random(0), 0, 0, 0
    for run in range(options.runs):
        blocks = draw.sample(range(len(candidate.model.layers)), options.faults)
        planted = {f"model.layers.{block}.{draw.choice(PARTS)}" for block in blocks}
        plant = scale_gradient if run % 2 else scale_output
        with contextlib.ExitStack() as hooks:
            for name in planted:
                hooks.enter_context(plant(candidate.get_submodule(name), FACTOR))
            result, seconds = timed(seed=run)
        found = set(result.failure.modules if result.failure else ())
        print(f"{plant.__name__}, {seconds:.0f} s: missed {sorted(planted - found)}, blamed {sorted(found - planted)}")
        trials, named, others = trials + len(planted), named + len(planted & found), others + len(found - planted)
    print(f"{named} of {trials} named (target: {LEAST_NAMED:.0%}), and {others} modules that were right")
    low = layered.passed and (layered.detection_floor or 0) <= MOST_FLOOR
    return 0 if low and named >= LEAST_NAMED * trials else 1


if __name__ == "__main__":
    sys.exit(main())
