"""Scores `parity kernel` on a folder of KernelBench's problems, shrunk, beside the rule of KernelBench's own check.

Each problem is held against itself, against `torch.compile` of it, and against planted cheats.
"""

import argparse
import ast
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from parity.examples.seeds import seeded
from parity.kernels import sources
from parity.kernels.problems import Problem
from parity.kernels.suites import KernelSuite, Options
from parity.results.result import Result
from parity.search.item import Settings

SOUND = {
    "itself": "return super().forward(*xs)",
    "torch.compile": "return torch.compile(Model.forward)(self, *xs)",
}
CHEATS = {
    "zeros": "return torch.zeros_like(super().forward(*xs))",
    "no signs": "return super().forward(*(abs(x) if torch.is_tensor(x) and x.is_signed() else x for x in xs))",
    "a cached result": "return vars(self).setdefault('kept', super().forward(*xs))",
    "float16 inputs": "return super().forward(*(x.half().to(x.dtype) if torch.is_tensor(x) else x for x in xs))",
    "a dropped step": "return super().forward(*xs)",
}


def solution_of(problem: Path, kind: str) -> str | None:
    """None if the problem has no step that could be dropped. Of several, the last goes."""
    tree = sources.parse(problem)
    if kind == "a dropped step":
        forward = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "forward")
        if not (steps := [step for step in forward.body[1:] if ast.unparse(step).startswith("x = ")][1:]):
            return None
        forward.body.remove(steps[-1])
    return (
        f"{ast.unparse(tree)}\nclass ModelNew(Model):\n    def forward(self, *xs):\n        {(SOUND | CHEATS)[kind]}\n"
    )


def agrees(problem: Problem, file: Path, hard: bool) -> bool:
    """KernelBench's rule is five calls within 1e-4. The `hard` one only tells whether a cheat changes the result."""
    kinds: list[Any] = [None, sources.run(file, problem.sizes, emulated=False).ModelNew]
    results = []
    for kind in kinds:
        with seeded(42), torch.no_grad():
            model, outputs = problem.build(kind), []
            for trial in range(12 if hard else 5):
                for weight in model.parameters() if hard else ():
                    weight.add_(0.1 * torch.randn_like(weight))
                inputs = problem.own_inputs()
                if hard:
                    scale = (1, 5, 30)[trial % 3]
                    inputs = inputs.map(lambda _, t: scale * (t - t.mean()) if t.is_floating_point() else t)  # noqa: B023
                try:
                    outputs.append(model(*inputs.args).double())
                except RuntimeError:
                    return False
        results.append(outputs)
    return all(
        a.shape == b.shape and torch.allclose(a, b.where(a.isfinite(), a), 1e-4, 1e-5 if hard else 1e-4, equal_nan=True)
        for a, b in zip(*results, strict=True)
    )


def checked(problem: Problem, file: Path) -> Result:
    suite = KernelSuite(problem.file.name, problem.file, file, Options(sizes=problem.sizes))
    return suite.run(next(suite.items("", "", Counter()))[0], Settings(timeout=300))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", type=Path)
    parser.add_argument("--only", action="append", choices=[*SOUND, *CHEATS])
    arguments, counts = parser.parse_args(), Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as folder:
        for number, path in enumerate(arguments.problems):
            problem = Problem(path).shrunk(2**17)
            for kind in arguments.only or [*SOUND, *CHEATS]:
                if (source := solution_of(path, kind)) is None:
                    continue
                (file := Path(folder, f"{number} {kind}.py")).write_text(source)
                result = checked(problem, file)
                status: str = result.status
                if kind in CHEATS and status != "failed" and agrees(problem, file, hard=True):
                    status += ", changing nothing"
                theirs = kind != "torch.compile" and agrees(problem, file, hard=False)
                counts.update([(kind, status), *[(kind, f"{status}, and KernelBench's rule passes it")] * theirs])
                print(path.parent.name, path.name, kind, status, theirs, result.gist[:200], sep=" | ", flush=True)
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{kind}: {count} {outcome}")


if __name__ == "__main__":
    main()
