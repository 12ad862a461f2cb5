"""Check sound and faulty GGUF files of SmolLM2, with the llama.cpp on PATH.

    python -m benchmarks.gguf [--types]

It prints the tables of docs/gguf.md. With --types it quantizes the model to every type that llama-quantize has, with
and without an importance matrix, and prints how much of their budgets the sound tensors use. The exit status is 1 if a
verdict is wrong.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.gguf_files import Conversion, interleaved, quantized
from parity.adapter import TEXT, percent
from parity.hf.loading import pretrained
from parity.reports.files import read_report
from parity.results.result import Result
from parity_gguf.files import File
from parity_gguf.pairing import Pairing
from parity_gguf.weights import loss_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TYPES = ["Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "Q3_K", "IQ3_S", "Q2_K"]
_NEEDING_IMPORTANCE = ["IQ3_XXS", "IQ2_M", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]


def check(file: Path) -> tuple[Result, float, float]:
    """The result of the command, its seconds, and its peak memory in GiB."""
    started, folder = time.perf_counter(), file.parent / "report"
    command = [sys.executable, "-m", "parity", "check", MODEL, "--candidate", str(file), "--report", str(folder)]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        peak = os.wait4(process.pid, 0)[2].ru_maxrss / 2**20
    file.unlink()
    return read_report(folder / "report.json").results[0], time.perf_counter() - started, peak


def faults_in(sound: Conversion, model: Any) -> dict[str, Conversion]:
    gate, up, down = (f"blk.12.ffn_{part}.weight" for part in ("gate", "up", "down"))
    keys = model.model.layers[3].self_attn.k_proj.weight.detach().float()
    changes: dict[str, dict[str, Any]] = {
        "Epsilon 1e-6": {"llama.attention.layer_norm_rms_epsilon": 1e-6},
        "Rotary base 1e4": {"llama.rope.freq_base": 1e4},
        "The pre-tokenizer of GPT-2": {"tokenizer.ggml.pre": "gpt-2"},
        "Keys interleaved for another number of heads": {"blk.3.attn_k.weight": interleaved(keys, 1)},
        "Two matrices swapped": {gate: sound.tensors[up], up: sound.tensors[gate]},
        "One matrix 2% off": {down: sound.tensors[down] * 1.02},
    }
    return {name: sound.changed(**change) for name, change in changes.items()}


def verdicts(sound: Conversion, model: Any, folder: Path) -> bool:
    half, are_right = sound.save(folder / "model.gguf"), True
    print("| File | Status | Floor | KL divergence | Same top token | Seconds | GiB |\n|---|---|---|---|---|---|---|")
    for kind in ("F16", "BF16", "Q8_0", "Q4_K_M"):
        result, seconds, peak = check(quantized(half, kind))
        cost, are_right = result.quantization, are_right and result.passed
        losses = f"{cost.get('kl_divergence', 0):.2g} | {percent(cost.get('top_token_agreement'))}"
        print(
            f"| {kind} | {result.status} | {percent(result.detection_floor)} | {losses} | {seconds:.0f} | {peak:.1f} |"
        )
    print("\n| Fault in a Q8_0 file | Status | Seconds | Reason |\n|---|---|---|---|")
    for name, faulty in faults_in(sound, model).items():
        result, seconds, _ = check(faulty.save(folder / "faulty.gguf", "Q8_0"))
        are_right &= result.status == "failed"
        print(f"| {name} | {result.status} | {seconds:.0f} | {result.reason} |")
    return are_right


def types(sound: Conversion, model: Any, folder: Path) -> bool:
    """Four blocks are enough. Only their down projections are wide enough for the types with blocks of 256."""
    dropped = {name: None for name in sound.tensors if name.startswith("blk.") and int(name.split(".")[1]) > 3}
    half = sound.changed(**dropped, **{"llama.block_count": 4}).save(folder / "model.gguf")
    (text := folder / "text.txt").write_text(TEXT * 4)
    measuring = ["llama-imatrix", "-m", str(half), "-f", str(text), "-c", "128", "-o", str(folder / "importance.gguf")]
    subprocess.run(measuring, check=True, capture_output=True)
    weights, most = {name: weight.detach() for name, weight in model.state_dict().items()}, 0.0
    runs: list[tuple[str, list[str]]] = [(kind, []) for kind in _TYPES]
    runs += [(kind, ["--imatrix", measuring[-1]]) for kind in _TYPES + _NEEDING_IMPORTANCE]
    print("| Type | Importance matrix | Error | Factor | Worst block |\n|---|---|---|---|---|")
    for kind, options in runs:
        file = File(quantized(half, kind, *options))
        sources = [source for source in Pairing(file, model, weights).sources if source.tensor.block_size > 1]
        usage = torch.tensor([loss_of(source, weights[source.weight]).usage for source in sources]).amax(0).tolist()
        print(f"| {kind} | {bool(options)} | {' | '.join(f'{share:.2f}' for share in usage)} |", flush=True)
        most = max(most, *usage)
        file.path.unlink()
    return most <= 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--types", action="store_true")
    measure = types if parser.parse_args().types else verdicts
    model = pretrained(MODEL, "AutoModelForCausalLM")
    with tempfile.TemporaryDirectory() as folder:
        return int(not measure(Conversion.of(model, pretrained(MODEL, "AutoTokenizer"), "smollm"), model, Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
