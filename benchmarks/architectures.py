"""Run `parity check --tiny` over transformers' model types, and print the table of docs/architectures.md.

    python -m benchmarks.architectures [MODEL_TYPE ...]

Each must pass, or fail for a known cause that plain transformers code shows too. The exit status is 1 otherwise.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from parity.cli import main as parity
from parity.hf.checkpoint import Checkpoint
from parity.recipes.options import READERS
from parity.results.result import Result
from parity.results.text import percent

# Rounding in float32 leaves the two results of a right model about 1e-6 apart.
CONFIRMED = 1e-4
Witness = Callable[[Any, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def _fed(model: Any, ids: torch.Tensor, sizes: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    cache: dict[str, Any] = {}
    parts = []
    for chunk in ids.split(sizes, 1):
        output = model(chunk, use_cache=True, **cache)
        cache = {name: value for name, value in output.items() if name != "logits"}
        parts.append(output.logits)
    return torch.cat(parts, 1), model(ids, use_cache=False).logits


def single_steps(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return _fed(model, ids, [8, 1, 1, 1, 1])


def many_steps(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For a small error that a recurrent state gathers."""
    return _fed(model, ids.repeat(1, 5), [1] * 5 * ids.shape[1])


def second_chunk(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return _fed(model, ids, [8, 4])


def left_padding(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    def next_logits(ids: torch.Tensor, padding: int) -> Any:
        mask = (torch.arange(ids.shape[1]) >= padding).long().expand_as(ids)
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(ids, attention_mask=mask, do_sample=False, **options).logits[0]

    return next_logits(ids, 4), next_logits(ids[:, 4:], 0)


def right_padding(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mask = (torch.arange(ids.shape[1]) < 8).long().expand_as(ids)
    return model(ids, attention_mask=mask).logits[:, :8], model(ids[:, :8]).logits


def pooled_padding(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mask = (torch.arange(ids.shape[1]) < 8).long().expand_as(ids)
    return model.get_text_features(ids, mask).pooler_output, model.get_text_features(ids[:, :8]).pooler_output


def masked_step_after_an_image(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    ids, types = ids[:1].clone(), (torch.arange(12) == 1).long()[None]
    ids[0, :2] = torch.tensor([model.config.vision_start_token_id, model.config.image_token_id])
    image = {"pixel_values": torch.randn(4, 3 * 2 * 14 * 14), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    whole = model(ids, mm_token_type_ids=types, **image).logits[:, -1:]
    first = model(ids[:, :-1], mm_token_type_ids=types[:, :-1], use_cache=True, **image)
    cache = {name: value for name, value in first.items() if name in ("cache", "past_key_values")}
    try:
        return model(ids[:, -1:], attention_mask=torch.ones_like(ids), **cache).logits, whole
    except RuntimeError as error:
        if "size" not in str(error):
            raise
        return torch.empty(0), whole


@dataclass(frozen=True)
class Fault:
    cause: str
    witness: Witness
    """Two results that must be equal, computed without parity."""


NO_STATE = Fault("A cached chunk of several tokens starts its scan from a zero state", second_chunk)
NO_MASK = Fault("It ignores the attention mask, so padding changes what a batch generates", left_padding)
POSITIONS = Fault("Positions count the padding, which changes what a batch generates", left_padding)


@dataclass(frozen=True)
class Architecture:
    name: str
    set: tuple[str, ...] = ()
    """What the type's default config lacks, but its checkpoints have."""
    fault: Fault | None = None
    model_class: str | None = None


def _plain(names: str) -> list[Architecture]:
    return [Architecture(name) for name in names.split()]


_MROPE = '{"rope_type":"default","rope_theta":1e6,"mrope_section":[2,3,3]}'
FAMILIES = {
    "dense": [
        *_plain("llama qwen3 phi phi3 olmo2 falcon bloom mpt opt gpt2 gptj gpt_neox"),
        Architecture("bart", fault=POSITIONS, model_class="BartForCausalLM"),
    ],
    "sliding window": _plain("mistral gpt_neo cohere2 gemma3_text"),
    "soft-capped": _plain("gemma2 vaultgemma"),
    "experts": _plain("mixtral qwen2_moe qwen3_moe olmoe phimoe granitemoe jetmoe gpt_oss llama4_text glm4_moe"),
    "latent attention": [
        Architecture("deepseek_v2", ("num_experts_per_tok=2",)),
        *_plain("deepseek_v3 deepseek_v32 minicpm3"),
    ],
    "recurrent": [
        Architecture("mamba", fault=NO_STATE),
        Architecture("falcon_mamba", fault=NO_STATE),
        Architecture("mamba2"),
        Architecture("rwkv", fault=Fault("A cached step mixes up the rows of a batch", single_steps)),
        Architecture("xlstm", fault=NO_MASK),
    ],
    "hybrid": [
        *_plain("falcon_h1 nemotron_h minimax qwen3_next"),
        Architecture("recurrent_gemma", fault=Fault("Its convolution reads the padding", left_padding)),
        Architecture("lfm2", ("full_attn_idxs=[1]",)),
        Architecture("jamba", fault=NO_STATE),
        Architecture(
            "bamba",
            ("attn_layer_indices=[1]",),
            Fault("Without `position_ids`, each cached step starts again at position 0", single_steps),
        ),
        Architecture("zamba2", fault=Fault("A full pass clamps the time step, and a cached step does not", many_steps)),
    ],
    "text encoder": [
        *_plain("bert roberta distilbert albert electra deberta-v2 mpnet modernbert"),
        Architecture("xlm-roberta", model_class="AutoModelForSequenceClassification"),
        Architecture("roformer", model_class="AutoModelForQuestionAnswering"),
        Architecture("convbert", fault=Fault("Its convolution reads the padding", right_padding)),
    ],
    "encoder-decoder": _plain("t5 mt5 mbart marian pegasus m2m_100"),
    "vision": _plain("vit deit beit dinov2 swin resnet convnext"),
    "audio": _plain("whisper wav2vec2 hubert wavlm audio-spectrogram-transformer"),
    "vision and language": [
        *_plain("clip llava gemma3 paligemma"),
        Architecture(
            "siglip", fault=Fault("By design, it pools the last position even if it is padding", pooled_padding)
        ),
        Architecture(
            "qwen2_vl",
            ("vision_config.hidden_size=64", f"text_config.rope_parameters={_MROPE}"),
            Fault(
                "A cached step with a mask and no `position_ids` gets positions for the whole mask",
                masked_step_after_an_image,
            ),
        ),
    ],
}


def check(architecture: Architecture) -> tuple[int, list[dict[str, Any]]]:
    """The exit status and the results. A fault that float32 shows needs no second showing."""
    arguments = [f"--set={assignment}" for assignment in architecture.set] + ["--dtype=bf16"] * (not architecture.fault)
    arguments += [f"--model-class={architecture.model_class}"] * bool(architecture.model_class)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        status = parity(["check", "--tiny", architecture.name, "--report", folder, *arguments])
        report = Path(folder, "report.json")
        return status, json.loads(report.read_text())["results"] if report.exists() else []


def gap(architecture: Architecture, witness: Witness) -> float:
    """How far apart the witness's two results are, with the eager kernels and random weights."""
    overrides = READERS["set"](list(architecture.set)) if architecture.set else {}
    torch.manual_seed(0)
    model = Checkpoint(architecture.name, True, overrides, model_class=architecture.model_class).sketch(runnable=True)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3))
        actual, due = witness(model.eval(), torch.randint(3, 100, (2, 12)))
    return float((actual - due).norm() / due.norm()) if actual.shape == due.shape else float("inf")


def row(family: str, architecture: Architecture) -> tuple[str, bool]:
    status, results = check(architecture)
    cells = {r["dtype"]: percent(r["detection_floor"]) if r["status"] == "passed" else r["status"] for r in results}
    remarks = [f"`--set {assignment}`" for assignment in architecture.set]
    remarks += [f"`--model-class {architecture.model_class}`"] * bool(architecture.model_class)
    if results and any("is eager too" in note for note in results[0]["notes"]):
        remarks.append("Eager by default")
    remarks += [f"No `{check}`" for check in results[0]["not_checked"]] if results else ["Refused"]
    as_due = status == 0
    for result in [result for result in results if result["status"] != "passed" and not architecture.fault]:
        print(Result.from_dict(result), file=sys.stderr)
    if fault := architecture.fault:
        size = gap(architecture, fault.witness)
        remarks.append(f"{fault.cause} ({'wrong shape' if size == float('inf') else percent(size)})")
        as_due = status != 0 and bool(results) and size > CONFIRMED and (status == 1 or size == float("inf"))
    dtypes = " | ".join(cells.get(dtype, "") for dtype in ("float32", "bfloat16"))
    return f"| `{architecture.name}` | {family} | {dtypes} | {'. '.join(remarks)} |", as_due


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE", help="only these")
    names = parser.parse_args().names
    chosen = [(f, a) for f, members in FAMILIES.items() for a in members if not names or a.name in names]
    if unknown := set(names) - {architecture.name for _, architecture in chosen}:
        parser.error(f"not in the table: {', '.join(sorted(unknown))}")
    print("| Model type | Kind | float32 | bfloat16 | Remarks |\n|---|---|---|---|---|")
    surprises = []
    for family, architecture in chosen:
        text, as_due = row(family, architecture)
        print(text, flush=True)
        surprises += [architecture.name] * (not as_due)
    if surprises:
        print(f"\nNot as expected: {', '.join(surprises)}")
    return int(bool(surprises))


if __name__ == "__main__":
    sys.exit(main())
