"""`parity check --stream` on full-size checkpoints with drawn weights. It is a part of `benchmarks.sizes`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.meter import anonymous_memory, peak

GIB, FAULT = 2**30, 1.04


@dataclass(frozen=True)
class Llama:
    title: str
    blocks: int
    hidden: int
    inner: int
    heads: int
    key_value_heads: int
    vocab: int
    options: tuple[str, ...] = ("--checks=forward",)


TWO_BILLION = Llama("2B parameters, forward", 32, 2048, 8192, 16, 4, 32_000)
EIGHT_BILLION = Llama("Llama-3-8B, forward", 32, 4096, 14336, 32, 8, 128_256)
SHAPES = {
    "2b": TWO_BILLION,
    "8b": EIGHT_BILLION,
    "8b-backward": replace(EIGHT_BILLION, title="Llama-3-8B, both passes", options=("--checks=forward,backward",)),
    "70b": Llama("Llama-3-70B, forward", 2, 8192, 28672, 64, 8, 128_256),
    "shallow": Llama("A width of 1,024, forward", 4, 1024, 4096, 16, 4, 8000),
    "deep": Llama("A width of 1,024, forward", 40, 1024, 4096, 16, 4, 8000),
    "long": Llama(
        "SmolLM2-135M, 8,192 tokens, forward", 30, 576, 1536, 9, 3, 49_152, ("--checks=forward", "--seq=8192")
    ),
}


def write(shape: Llama, folder: Path) -> None:
    """One file for each block. Drawing billions of values takes minutes, so the weights are cut from one long draw."""
    import transformers

    config = transformers.AutoConfig.for_model(
        "llama",
        num_hidden_layers=shape.blocks,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_value_heads,
        vocab_size=shape.vocab,
        max_position_embeddings=8192,
        dtype=torch.bfloat16,
    )
    with torch.device("meta"):
        blanks = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    if (needed := 2 * sum(blank.numel() for blank in blanks.values())) * 1.2 > shutil.disk_usage(folder.parent).free:
        sys.exit(f"{shape.title} needs {needed / GIB:.0f} GiB of disk. Set TMPDIR to a folder that has it.")
    config.save_pretrained(folder)
    stream = torch.Generator().manual_seed(0)
    values = torch.randn(2**24 - 3, generator=stream)

    def drawn(size: torch.Size) -> torch.Tensor:
        row = values.roll(int(torch.randint(len(values), (), generator=stream)))
        row = (row / size[-1] ** 0.5 if len(size) > 1 else 1 + row / 4).bfloat16()
        return row.repeat(size.numel() // len(row) + 1)[: size.numel()].view(size)

    files = {name: ".".join(name.split(".")[:3]) + ".safetensors" for name in blanks}
    for file in set(files.values()):
        save_file(
            {name: drawn(blanks[name].shape) for name in files if files[name] == file}, folder / file, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def plant(folder: Path, module: str) -> None:
    file = folder / f"{'.'.join(module.split('.')[:3])}.safetensors"
    weights = load_file(file)
    weights[f"{module}.weight"] = weights[f"{module}.weight"] * FAULT
    file.unlink()
    save_file(weights, file, {"format": "pt"})


def check(folder: Path, options: list[str]) -> tuple[list[dict[str, object]], str]:
    """The results of the command, with its time and the peak of its anonymous memory."""
    command = [sys.executable, "-m", "parity", "check", "original", "--candidate=copy", "--stream", "--dtype=bf16"]
    started = time.perf_counter()
    with peak(0.05, lambda: (anonymous_memory(),)) as highest:
        subprocess.run([*command, *options], cwd=folder, stdout=sys.stderr, check=False)
    results = json.loads((folder / "parity-report/report.json").read_text())["results"]
    return results, f"{time.perf_counter() - started:.0f} s, {highest[0] / GIB:.1f} GiB"


def streaming(names: list[str], most_blocks: int | None, examples: int | None) -> Iterator[str]:
    yield "| Shape, in bfloat16 | Blocks | A sound copy | One late matrix 4% off |\n|---|---|---|---|"
    for shape in (SHAPES[name] for name in names):
        shape = replace(shape, blocks=min(shape.blocks, most_blocks or shape.blocks))
        options = [*shape.options, *[f"--examples={examples}"] * (examples is not None)]
        with tempfile.TemporaryDirectory() as name:
            folder, module = Path(name), f"model.layers.{shape.blocks * 7 // 8}.mlp.down_proj"
            write(shape, folder / "original")
            shutil.copytree(folder / "original", folder / "copy", copy_function=os.link)
            sound, first = check(folder, options)
            plant(folder / "copy", module)
            faulty, second = check(folder, options)
        statuses = " and ".join(dict.fromkeys(str(result["status"]) for result in sound))
        named = all(isinstance(r["failure"], dict) and r["failure"]["modules"] == [module] for r in faulty)
        found = "named" if named else "NOT NAMED"
        yield f"| {shape.title} | {shape.blocks} | {statuses}: {first} | {found}: {second} |"
