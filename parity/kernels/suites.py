"""From the files of problems and solutions to a suite with one item for each solution."""

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from parity.common.errors import InvalidArgument, RunError, Skip, as_run_error
from parity.common.limits import require_memory
from parity.kernels import emulation, sources, weights
from parity.kernels.problems import Problem
from parity.kernels.solutions import Isolated, Solution
from parity.kernels.sources import Sizes
from parity.results.parts import Failure, Finding
from parity.results.result import Result
from parity.results.text import listing
from parity.search.item import Item, Settings
from parity.search.suite import Suite
from parity.suite.budgets import Noise
from parity.suite.case import Case

# Each element is held by both sides, and in float64 as the truth and a rounding sample.
_BYTES_EACH = 32
_SAMPLE = re.compile(r"level_(\d+)_problem_(\d+)_")


@dataclass(frozen=True, kw_only=True)
class Options:
    backward: bool = False
    shrink: int | None = None
    """The most elements that a problem may have."""
    sizes: Sizes = field(default_factory=dict)
    device: str | None = None
    dtypes: Sequence[str] = ("float32",)
    noise: Noise = field(default_factory=Noise)
    ignore: Sequence[str] = ()
    overwrites: Sequence[str] = ()
    max_floor: float | None = None
    examples: int = 10


def paired_files(problems: Path, solutions: Path) -> Iterator[tuple[Path | None, Path | None]]:
    """A solution's name begins with its problem's, or is one that KernelBench gives. Lone files come too."""
    ours, theirs = _files(problems, b"get_inputs"), _files(solutions, b"ModelNew")
    if problems.is_dir():
        ours = [file for file in ours if file not in theirs] or ours

    def fit(problem: Path, solution: Path) -> tuple[int, bool]:
        if sample := _SAMPLE.match(solution.name):
            is_level = (
                problem.resolve().parent.name == f"level{sample[1]}" or "level" not in problem.resolve().parent.name
            )
            return is_level and problem.name.startswith(f"{sample[2]}_"), True
        is_named = (
            re.match(rf"{re.escape(problem.stem)}($|[\W_])", solution.stem) or solution.parent.name == problem.stem
        )
        return len(problem.stem) if is_named else 0, problem.parent.name == solution.parent.name

    unsolved = ours
    for solution in theirs:
        best = max(fit(problem, solution) for problem in ours)
        found = [problem for problem in ours if problems.is_file() or (best[0] and fit(problem, solution) == best)]
        unsolved = [problem for problem in unsolved if [problem] != found]
        yield found[0] if len(found) == 1 else None, solution
    yield from ((problem, None) for problem in unsolved if solutions.is_dir())


def _files(path: Path, mark: bytes) -> list[Path]:
    """In a folder, files without the `mark` are helpers."""
    if path.is_file():
        return [path]
    if not (
        found := sorted(f for f in path.rglob("*.py") if f.is_file() and mark in f.read_bytes().replace(b"\0", b""))
    ):
        what = f"has no .py file with {mark.decode()} in it" if path.is_dir() else "does not exist"
        raise InvalidArgument(f"{path} {what}. Give the problems first, and then the solutions.")
    return found


class KernelSuite(Suite):
    """The files are read only when an item runs, so that whatever is wrong with them ends that item alone."""

    def __init__(self, title: str, problem: Path | None, solution: Path | None, options: Options) -> None:
        self._files, self._options = (problem, solution), options
        device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
        case = Case(
            title,
            lambda: None,
            lambda: None,
            (),
            checks=["forward", "backward"] if options.backward else ["forward"],
            noise=options.noise,
            overwrites=options.overwrites,
            max_floor=options.max_floor,
            reference_device=None if device == "cpu" else device,
            # A solution may count on the shapes and on the layout of the problem's inputs.
            vary=["values", "weights", "calls"],
        )
        super().__init__(
            [case],
            dims={"wider": [0, 1]},
            examples=[{"wider": 0}, *[{"wider": 1}] * options.examples],
            max_examples=0,
            backends=[Isolated(device, interprets=device == "cpu")],
            dtypes=options.dtypes,
        )

    def run(self, item: Item, settings: Settings) -> Result:
        try:
            problem, solution, notes = self._read(item)
            item.case = self._case(item.case, problem, solution)
        except BaseException as raised:
            error = as_run_error(raised, "The problem", of_reference=True)
            if isinstance(error, Skip):
                return replace(item.blank_result(), status="skipped", reason=str(error))
            if not isinstance(error, RunError):
                raise
            return replace(item.blank_result(), reason=error.reason, failure=Failure(traceback=error.detail))
        result = super().run(item, settings)
        if result.status == "failed":
            result = self._with_its_own_weights(item, settings, solution, result)
        if result.status == "failed" and result.failure and result.failure.example.get("wider"):
            text = "It passes on the problem's own inputs, and fails on wider ones or on other weights."
            result.failure.findings.append(Finding("wider_inputs", text))
        if result.passed and not problem.has_wider_inputs:
            result.not_checked["wider inputs"] = "get_inputs draws none with torch.rand that the reference can take"
        if result.failure is not None and problem.sizes:
            result.reason += f"\n{notes.pop(0)}"
        if not self._options.ignore:
            result.notes = [note.replace("Ignored, as asked", "Left out, as in KernelBench") for note in result.notes]
        result.notes[:0] = notes
        return result

    def _read(self, item: Item) -> tuple[Problem, Solution, list[str]]:
        (file, solved), options, notes = self._files, self._options, []
        if solved is None:
            raise Skip("No solution is named after this problem.")
        if file is None:
            raise InvalidArgument(f"The name of {solved} fits no one problem. Begin it with the name of its problem.")
        problem = Problem(file.resolve()).resized(options.sizes)
        tree = ast.Module([node for one in sources.with_helpers(solved) for node in sources.parse(one).body], [])
        problem = problem.shrunk(options.shrink) if options.shrink else problem
        if problem.sizes:
            sizes = ", ".join(f"{name}={size}" for name, size in problem.sizes.items())
            notes.append(f"The problem was shrunk to {sizes}, so this says nothing of its own sizes.")
        elements = problem.outline.elements * (1 + options.backward)
        require_memory(_BYTES_EACH * elements, f"The problem has {elements:,} elements", fix="Add --shrink")
        is_emulated = False
        if item.case.reference_device is None:
            if emulation.has_cuda_source(tree):
                raise Skip("The solution has CUDA C++ in it, which cannot be emulated. Run it where there is a GPU.")
            (changes := emulation.OnTheCpu()).visit(tree)
            is_emulated = changes.has_changed or emulation.imports_triton(tree)
        if problem.outline.has_dropout:
            notes.append("Both sides ran in eval mode, since the problem has dropout.")
        return problem, Solution(solved.resolve(), problem, is_emulated, options.backward), notes

    def _case(self, case: Case, problem: Problem, solution: Solution) -> Case:
        """KernelBench leaves a model in training mode, and looks only at its output."""
        emulated = solution.emulated and "The CPU stands in for CUDA, and Triton's interpreter runs any Triton kernel"
        statistics = [name for name in problem.outline.buffers if re.search(r"running_|num_batches_tracked", name)]
        return replace(
            case,
            reference=functools.partial(Problem.build, problem, None),
            candidate=solution,
            inputs=problem.inputs,
            train=not problem.outline.has_dropout,
            ignore=[*self._options.ignore, *(() if problem.outline.has_dropout else statistics)],
            redraw=True,
            emulated=emulated,
        )

    def _with_its_own_weights(self, item: Item, settings: Settings, solution: Solution, failed: Result) -> Result:
        """A solution that has folded its weights cannot take others. Those that it makes vary with the seed, though."""
        assert isinstance(item.backend, Isolated)
        try:
            ((own, constants),) = item.backend.worker().call(
                solution.unpaired, timeout=settings.timeout, doing="building it"
            )
        except RunError:
            return failed
        finally:
            item.backend.finish()
        if not (own or constants):
            return failed
        reference = functools.partial(weights.with_other_gains, solution.problem.build)
        case = replace(item.case, reference=reference, candidate=replace(solution, folds=True), redraw=False)
        result = super().run(replace(item, case=case), settings)
        why = f"the solution fixes {listing(own or constants)} as it is built, so only the seed and gains varied"
        result.not_checked["weights that are loaded later"] = why
        return result if own or result.passed else failed


def kernel_suites(problems: Path, solutions: Path, options: Options) -> Iterator[KernelSuite]:
    def shown(file: Path | None, root: Path) -> str:
        return "nothing" if file is None else file.name if root.is_file() else str(file.relative_to(root))

    for problem, solution in paired_files(problems, solutions):
        names = dict.fromkeys([shown(problem, problems), shown(solution, solutions)])
        yield KernelSuite(" vs ".join(names), problem, solution, options)
