"""The time and peak memory of `parity check` on real checkpoints, beside a plain script and beside its own estimate.

Run `python -m benchmarks.commands`. Each figure is that of a process of its own, with its imports. This needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

GIB, SMOL = 2**30, "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {"text": "distilbert/distilgpt2", "audio": "openai/whisper-tiny", "image": "facebook/dinov2-small"}


class Cost(NamedTuple):
    seconds: float
    peak: float
    """In GiB."""

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.peak:.1f} GiB"


def cost_of(*arguments: str, status: int = 0) -> Cost:
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=log, stderr=log)
        _, ended, usage = os.wait4(process.pid, 0)
        log.seek(0)
        assert os.waitstatus_to_exitcode(ended) == status, log.read()
    return Cost(time.perf_counter() - started, usage.ru_maxrss * 1024 / GIB)


def in_a_process(function: str, argument: str, status: int = 0) -> Cost:
    return cost_of("benchmarks.commands", "--call", function, argument, status=status)


def plain(name: str) -> None:
    """Load both sides, run each once forward and backward, and call `assert_close`."""
    import torch
    import transformers

    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    ids, results = torch.randint(1000, (1, 24)), []
    inputs: dict[str, Any] = {
        "input_ids": {"input_ids": ids},
        "input_features": {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": ids},
        "pixel_values": {"pixel_values": torch.randn(1, 3, 224, 224)},
    }
    for model in [kind.from_pretrained(name, attn_implementation=how) for how in ("eager", "sdpa")]:
        (output := model(**inputs[kind.main_input_name])[0]).square().mean().backward()
        results.append([output.detach(), *(weight.grad for weight in model.parameters() if weight.grad is not None)])
    torch.testing.assert_close(*results, atol=1e3, rtol=1)


def in_bfloat16(factor: str) -> None:
    import torch

    import parity
    from benchmarks.catalog.deep import scale_output
    from parity.hf import pretrained
    from parity.hf.calling import outputs

    sides = [pretrained(SMOL, dtype=torch.bfloat16, attn_implementation=how) for how in ("eager", "sdpa")]
    scale_output(sides[1].model.layers[12].mlp, float(factor))
    ids = torch.randint(1000, (1, 25), generator=torch.Generator().manual_seed(0))
    sys.exit(not parity.check(sides[0], sides[1], kwargs={"input_ids": ids}, call=outputs, timeout=900).passed)


def dump_under_autocast(folder: str) -> None:
    import torch
    from safetensors.torch import save_file

    import parity
    from parity.hf import pretrained

    model, ids = pretrained(SMOL, dtype=torch.float32, use_cache=False), torch.randint(1000, (1, 25))
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        save_file({"input": ids, "output.logits": model(ids).logits}, file := Path(folder, "dump.safetensors"))
    sys.exit(not parity.check(model, file, noise=parity.Noise(autocast=torch.float16)).passed)


def estimate(name: str) -> float:
    """What the command expects to need, in GiB, beside Python and the libraries."""
    from parity.recipes.memory import needed
    from parity.recipes.model_item import ModelItem
    from parity.recipes.models import model_suite
    from parity.recipes.options import Recipe

    ((item,),) = model_suite(recipe := Recipe(model=(name,))).items("", "", Counter())
    assert isinstance(item, ModelItem)
    return needed(recipe, item.prepare(), False, 0, item.extent()) / GIB


def rows(parts: list[str], folder: str) -> Iterator[tuple[str, Cost, str]]:
    for name in [MODELS[part] for part in parts if part in MODELS]:
        expected, baseline = estimate(name), in_a_process("plain", name)
        ours = cost_of("parity", "check", name, "--report", folder)
        against = f"plain: {baseline}, so {ours.seconds / baseline.seconds:.1f}x the time"
        yield f"`parity check {name}`", ours, f"{against}. Estimate: {expected:.1f} GiB"
    if "bfloat16" in parts:
        sound, wrong = in_a_process("in_bfloat16", "1"), in_a_process("in_bfloat16", "1.05", status=1)
        yield (
            "A failing check of SmolLM2 in bfloat16",
            wrong,
            f"a pass: {sound}, so {wrong[0] / sound[0]:.1f}x the time",
        )
    if "dump" in parts:
        yield "A dump of SmolLM2 under float16 autocast", in_a_process("dump_under_autocast", folder), ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default=",".join([*MODELS, "bfloat16", "dump"]))
    parser.add_argument("--call", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        globals()[options.call[0]](options.call[1])
    else:
        print("| Work | parity | Beside |\n|---|---|---|")
        with tempfile.TemporaryDirectory() as scratch:
            for row in rows(options.parts.split(","), scratch):
                print("| {} | {} | {} |".format(*row), flush=True)
