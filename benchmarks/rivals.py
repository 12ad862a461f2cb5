"""parity beside `torch.testing.assert_close` and Polygraphy, on the same ONNX graphs and half-precision models.

Run `python -m benchmarks.rivals`, with `pip install polygraphy`. Each tool gets the same input and the same two sides.
The other two judge the outputs, with their defaults and with the looser tolerance that people then reach for. The last
column is the best that either could do: the tightest `atol = rtol` that passes every sound candidate of its row.
"""

import argparse
import logging
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import parity
import parity_onnx  # noqa: F401  It turns onnxruntime's telemetry off.

LOOSE = 1e-2
# The size of the planted fault, in one matrix of one block, for each kind of candidate.
FAULTS = {"ONNX, float32": 1.002, "ONNX, float16": 1.02, "ONNX, int8": 1.25, "PyTorch, bfloat16": 1.05}


class Block(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.fused, self.norm1, self.norm2 = fused, nn.LayerNorm(64), nn.LayerNorm(64)
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(64, 192),
            nn.Linear(64, 64),
            nn.Linear(64, 256),
            nn.Linear(256, 64),
        )

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v) if self.fused else (q @ k.mT / 4).softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


def sides(kind: str, seed: int, factor: float, file: Path) -> tuple[nn.Module, Any, Tensor]:
    """The reference, the candidate and the input."""
    torch.manual_seed(seed)
    reference, port = (nn.Sequential(*(Block(fused) for _ in range(8))).eval() for fused in (False, True))
    port.load_state_dict(reference.state_dict())
    port.get_parameter(f"{seed % 8}.down.weight").data *= factor
    x = torch.randn(2, 16, 64)
    if "ONNX" not in kind:
        return reference.bfloat16(), port.bfloat16(), x.bfloat16()
    torch.onnx.export(port, (x,), file, input_names=["x"], dynamo=False)
    onnx = import_module("onnx")
    if "float16" in kind:
        convert = import_module("onnxruntime.transformers.float16").convert_float_to_float16
        onnx.save(convert(onnx.load(file), keep_io_types=True), file)
    if "int8" in kind:
        import_module("onnxruntime.quantization").quantize_dynamic(file, file, reduce_range=True)
    return reference, file, x


def by_torch(actual: Tensor, expected: Tensor, **tolerances: Any) -> bool:
    try:
        torch.testing.assert_close(actual, expected, **tolerances)
    except AssertionError:
        return False
    return True


def by_polygraphy(actual: Tensor, expected: Tensor, **tolerances: Any) -> bool:
    comparator, logger = import_module("polygraphy.comparator"), import_module("polygraphy.logger").G_LOGGER
    logger.module_severity = logger.CRITICAL
    results = (comparator.IterationResult({"y": t.float().numpy()}, runner_name="run") for t in (actual, expected))
    return all(comparator.CompareFunc.simple(**tolerances)(*results).values())


RULES: dict[str, Callable[[Tensor, Tensor], bool]] = {
    "`assert_close`": by_torch,
    f"`assert_close`, {LOOSE}": partial(by_torch, atol=LOOSE, rtol=LOOSE),
    "Polygraphy": by_polygraphy,
    f"Polygraphy, {LOOSE}": partial(by_polygraphy, atol=LOOSE, rtol=LOOSE),
}


def outputs(reference: nn.Module, candidate: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The candidate's and the reference's."""
    with torch.no_grad():
        if not isinstance(candidate, Path):
            return candidate(x), reference(x)
        session = import_module("onnxruntime").InferenceSession(candidate, providers=["CPUExecutionProvider"])
        return torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), reference(x)


def row(kind: str, seeds: range, file: Path) -> str:
    right: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    tolerances: tuple[list[float], list[float]] = ([], [])
    for seed, is_faulty in product(seeds, (False, True)):
        reference, candidate, x = sides(kind, seed, FAULTS[kind] if is_faulty else 1.0, file)
        result = parity.check(reference, candidate, x, checks=["forward"])
        right["parity"][is_faulty] += result.status == ("failed" if is_faulty else "passed")
        actual, expected = outputs(reference, candidate, x)
        for name, rule in RULES.items():
            right[name][is_faulty] += rule(actual, expected) != is_faulty
        tolerances[is_faulty].append(float(((actual.double() - expected).abs() / (1 + expected.abs())).max()))
    right["hindsight"] = [len(seeds), sum(needed > max(tolerances[False]) for needed in tolerances[True])]
    cells = " | ".join(f"{sound} / {faulty}" for sound, faulty in right.values())
    return f"| {kind} | {100 * (FAULTS[kind] - 1):.3g}% | {cells} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    seeds = range(parser.parse_args().seeds)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    import_module("onnxruntime").set_default_logger_severity(3)
    print(f"Sound candidates passed / faulty ones failed, of {len(seeds)} each\n")
    print(
        f"| Candidate | Fault | parity | {' | '.join(RULES)} | Tuned in hindsight |\n" + "|---" * (4 + len(RULES)) + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for kind in FAULTS:
            print(row(kind, seeds, Path(folder, "it.onnx")), flush=True)


if __name__ == "__main__":
    main()
