"""Run `parity check` on real checkpoints of each kind, and on a copy of each with one matrix 1% off.

    python -m benchmarks.pretrained [MODEL ...]

It prints the first table of docs/architectures.md. The exit status is 1 unless each passes and each copy fails.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path

from parity.cli import main as parity
from parity.hf.checkpoint import Checkpoint
from parity.hf.loading import pretrained
from parity.reports.files import read_report
from parity.results.result import Result
from parity.results.text import percent

MODELS = (
    "google-t5/t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "facebook/dinov2-small",
    "microsoft/resnet-50",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
)


def check(folder: str, *arguments: str) -> tuple[Result, float]:
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        parity(["check", *arguments, "--report", folder])
    (result,) = read_report(Path(folder, "report.json")).results
    print(result, file=sys.stderr)
    return result, time.perf_counter() - started


def damage(name: str, folder: Path) -> str:
    """Save a copy whose middle matrix is scaled, and return the name of its module."""
    model = pretrained(name, Checkpoint(name).class_name)
    matrices = [(key, weight) for key, weight in model.named_parameters() if weight.ndim > 1]
    key, weight = matrices[len(matrices) // 2]
    weight.data = weight.data * 1.01
    model.save_pretrained(folder)
    return str(key).removesuffix(".weight")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    print("| Model | Checks | Floor | Time | The copy |\n|---|---|---|---|---|")
    surprises = 0
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            sound, seconds = check(folder, name)
            module = damage(name, Path(folder, "copy"))
            wrong, more = check(folder, name, "--candidate", f"{folder}/copy")
        named = "named" if wrong.failure and module in wrong.failure.modules else wrong.status
        floor = percent(sound.detection_floor) if sound.passed else sound.status
        print(
            f"| `{name}` | {', '.join(sound.checks)} | {floor} | {seconds:.0f} s | {named} in {more:.0f} s |",
            flush=True,
        )
        surprises += not sound.passed or wrong.status != "failed"
    return int(bool(surprises))


if __name__ == "__main__":
    sys.exit(main())
