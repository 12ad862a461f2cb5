"""How often the verdict raises a false alarm, misses a fault, or names the wrong kind, beside the usual rules.

Run `python -m benchmarks.verdicts`. The exit code is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import torch

from benchmarks.catalog import Entry, caches, deep, effects, experts, faults, held_out, ranks, rewrites, training, wires
from benchmarks.catalog.rules import RIVALS, verdicts
from parity.checks.trial import Trial
from parity.common.dtypes import name_of
from parity.examples.example import Example, Space
from parity.examples.shrinking import Next, search
from parity.examples.variations import LARGE, Variation, of_drawn_example
from parity.reference.expected import Expected
from parity.results.result import Result
from parity.search.example_runs import ExampleRuns
from parity.search.item import Item, Settings
from parity.verdict.judge import judge

REWRITES = (
    rewrites.REWRITES
    + ranks.REWRITES
    + experts.REWRITES
    + caches.REWRITES
    + wires.REWRITES
    + effects.REWRITES
    + deep.REWRITES
)
FAULTS = faults.FAULTS + ranks.FAULTS + experts.FAULTS + caches.FAULTS + wires.FAULTS + effects.FAULTS + deep.FAULTS
ENTRIES = {
    entry.name: entry
    for entry in (*REWRITES, *FAULTS, *held_out.REWRITES, *held_out.FAULTS, experts.FLIPS, experts.SCALED_FLIPS)
}
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OURS = "parity"
KINDS = {
    "scaled", "offset", "permuted", "confined", "partial", "zeros", "ranks_disagree", "gradient_missing", "nonfinite",
    "nondeterministic", "precision_only", "lower_precision", "untied",
}  # fmt: skip
VISIBLE = 0.03


@dataclass
class Run:
    entry: str
    dtype: str
    example: Example
    variation: Variation
    passes: dict[str, bool]
    error: float
    """The candidate's largest relative RMS error against the truth, over the tensors that are not zero in theory."""
    usage: float
    floor_holds: bool | None
    """Whether the same outputs fail once they are off by twice their detection floor."""
    flips: int

    def __str__(self) -> str:
        return f"{self.entry}, {self.dtype}, {self.example.as_dict()}, {self.variation}"


def item_for(entry: Entry, dtype: torch.dtype) -> Item:
    return Item(entry.name, "verdicts", entry.suite(dtype).cases[0], entry.backend, dtype)


def run_examples(name: str, dtype: torch.dtype, count: int, seed: int) -> list[Run]:
    """Judge `count` examples, drawn as a suite draws them. Entries named alike up to a comma get the same ones."""
    entry, runs = ENTRIES[name], list[Run]()
    item = item_for(entry, dtype)

    space = Space(entry.suite(dtype).dims, entry.backend.sizes, [entry.backend.sizes.get("world_size", 1)])
    trials = ExampleRuns(item, Settings(timeout=600), space)

    def judge(example: Example) -> Next:
        """An example may have two runs. The first that fails stands for it, and otherwise the first of all."""
        judged = list(trials.of(example, of_drawn_example(example.seed, len(runs))))
        trial = next((trial for trial in judged if trial.mismatches), judged[0])
        passes = {OURS: not trial.mismatches} | verdicts(trial)
        usage = max((comparison.usage or 0 for comparison in trial.verdict.comparisons), default=0)
        flips = sum(len(routing.excused()) for routing in trial.routings)
        error = _error(trial)
        holds = _floor_holds(trial) if entry in REWRITES and len(runs) % 4 == 3 else None
        runs.append(Run(name, name_of(dtype), example, trial.job.variation, passes, error, usage, holds, flips))
        return Next.GO_ON

    stream = zlib.crc32(f"{seed} {name.partition(',')[0]} {dtype}".encode())
    # Hypothesis counts a repeated draw, which is not run again.
    while len(runs) < count:
        search(space, [], count - len(runs), stream + len(runs), judge)
    entry.backend.finish()
    return runs


def _error(trial: Trial) -> float:
    if any(comparison.problem not in (None, "values", "replicas") for comparison in trial.verdict.comparisons):
        return math.inf
    pairs = [pair for pair in trial.verdict.pairs if isinstance(pair.expected, Expected) and pair.check != "layers"]
    real = [pair for pair in pairs if pair.expected.own.rms < pair.expected.size.rms and pair.expected.size.rms > 1e-12]
    return max((pair.error.rms / pair.expected.size.rms for pair in real), default=0.0)


def _floor_holds(trial: Trial) -> bool | None:
    trial.runner.oracle.measure_floor()
    measured = [judge(pair) for pair in trial.verdict.pairs]
    floors = {c.tensor: c.allowed for c in measured if c.check == "forward" and c.informative and c.allowed}
    if trial.mismatches or not floors or len(trial.observations) > 1:
        return None
    observed = replace(trial.observations[0])
    observed.outputs = {
        path: (value.double() * (1 + 2 * floors[path])).to(value.dtype) if path in floors else value
        for path, value in observed.outputs.items()
    }
    return not all(comparison.passed for comparison in trial.judge([observed]))


def run_suite(name: str, seed: int) -> tuple[str, str, set[str]]:
    """The status and the named kinds, from a suite with default settings."""
    entry = ENTRIES[name]
    result = entry.suite(entry.dtype).run(item_for(entry, entry.dtype), Settings(timeout=600, seed=seed))
    return (
        name,
        result.status,
        {finding.kind for finding in (result.failure.findings if result.failure else ())} & KINDS,
    )


def run_training(name: str, count: int, seed: int) -> tuple[str, Result]:
    entry = training.ENTRIES[name]
    settings = Settings(timeout=600, seed=seed, examples=count)
    return name, entry.suite(entry.dtype).run(item_for(entry, entry.dtype), settings)


def report_training(results: list[tuple[str, Result]]) -> bool:
    right, wrong = (
        [(n, r) for n, r in results if bool(training.ENTRIES[n].kinds) == faulty] for faulty in (False, True)
    )
    alarms = [(name, result) for name, result in right if not result.passed]
    caught = [(name, result) for name, result in wrong if result.status == "failed" and result.failure]
    placed = [(n, r) for n, r in caught if r.failure and r.failure.findings[0].kind in training.ENTRIES[n].kinds]
    for name, result in [*alarms, *(one for one in wrong if one not in placed)]:
        print(f"Wrong verdict or stage: {name}: {result.status}. {result.gist}")
    for autocast in (False, True):
        floors = [r.detection_floor or 0 for name, r in right if r.passed and name.endswith("autocast") == autocast]
        print(f"Training{' under autocast' * autocast}: floors up to {max(floors, default=0):.2%}")
    print(
        f"Training: {len(alarms)} of {len(right)} suites of rewrites raise a false alarm, in "
        f"{sum(result.examples for _, result in right)} examples (target: none). {len(caught)} of {len(wrong)} "
        f"suites of faults fail (target: all), and {len(placed)} name the right stage."
    )
    return not alarms and len(caught) == len(wrong)


def _share(runs: Sequence[Run], holds: Callable[[Run], bool]) -> str:
    return f"{100 * sum(map(holds, runs)) / len(runs):.2f}%" if runs else "-"


def print_table(correct: list[Run], visible: list[Run]) -> None:
    groups = [[run for run in correct if run.dtype == name_of(dtype)] for dtype in DTYPES]
    caught = [[run for run in visible if run.dtype == name_of(dtype)] for dtype in DTYPES[1:]]
    print("| rule | false alarms: fp32 | fp16 | bf16 | faults over 3% caught: fp16 | bf16 |\n|---|---|---|---|---|---|")
    for rule in (OURS, *RIVALS):
        cells = [_share(runs, lambda run: not run.passes[rule]) for runs in (*groups, *caught)]  # noqa: B023
        print(f"| {rule} | {' | '.join(cells)} |")
    print(f"| examples | {' | '.join(str(len(runs)) for runs in (*groups, *caught))} |\n")


def report(correct: list[Run], faulty: list[Run], suites: list[tuple[str, str, set[str]]]) -> bool:
    visible = [run for run in faulty if run.error > VISIBLE]
    alarms, misses = [run for run in correct if not run.passes[OURS]], [run for run in visible if run.passes[OURS]]
    owed = [(name, kinds) for name, _, kinds in suites if ENTRIES[name].kinds and ENTRIES[name].nameable]
    unnamed = [name for name, kinds in owed if ENTRIES[name].kinds[0] not in kinds]
    wrong = [f"{name}: {', '.join(extra)}" for name, _, kinds in suites if (extra := kinds - set(ENTRIES[name].kinds))]
    uncaught = [f"{name}: {status}" for name, status, _ in suites if status != "failed"]
    floors = [run for run in correct if run.floor_holds is not None]
    for heading, lines in {
        "False alarm": [f"{r}: {r.usage:.2f}x the budget" for r in alarms],
        "Missed": [f"{r}: error {r.error:.1%}, {r.usage:.2f}x the budget" for r in misses],
        "Not caught by its suite": uncaught,
        "Kind not named": unnamed,
        "Wrong kind": wrong,
    }.items():
        for line in lines:
            print(f"{heading}: {line}")
    print()
    print_table(correct, visible)
    targets = [
        (f"false alarms on {len({r.entry for r in correct})} rewrites", len(alarms), len(correct), 0, 0.001),
        ("half-precision runs with an error over 3% caught", len(visible) - len(misses), len(visible), 0.95, 1),
        ("faults caught by a default suite", len(suites) - len(uncaught), len(suites), 1, 1),
        ("right kind named", len(owed) - len(unnamed), len(owed), 0.8, 1),
        ("wrong kind named", len(wrong), len(suites), 0, 0.05),
        (
            "outputs off by twice their detection floor caught",
            sum(bool(r.floor_holds) for r in floors),
            len(floors),
            0.995,
            1,
        ),
    ]
    met = True
    for what, count, total, low, high in targets:
        if total:
            target = f" (target: at most {high:.1%})" if high < 1 else f" (target: at least {low:.1%})" if low else ""
            print(f"{what}: {count} of {total}, {count / total:.2%}{target}")
            met &= low <= count / total <= high
    return met


def report_flips(correct: list[Run], scaled: list[Run]) -> bool:
    """With inputs in the hundreds, a router's logits round by whole units, and right outputs are far off."""
    large, scaled = ([run for run in scaled if (LARGE in run.variation) == wanted] for wanted in (True, False))
    alarms, misses = [run for run in correct if not run.passes[OURS]], [run for run in scaled if run.passes[OURS]]
    for run in (*alarms, *misses):
        print(f"Wrong verdict: {run}: {run.usage:.2f}x the budget")
    print(
        f"64 experts in bfloat16: {len(correct)} examples, {sum(run.flips for run in correct)} excused flips in "
        f"{sum(run.flips > 0 for run in correct)} of them, {len(alarms)} false alarms (target: 0). Scaled by 10%: "
        f"{len(scaled) - len(misses)} of {len(scaled)} caught (target: all), and with inputs in the hundreds "
        f"{sum(not run.passes[OURS] for run in large)} of {len(large)}"
    )
    return not (alarms or misses)


def main(arguments: Iterable[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=40, help="per rewrite and dtype; faults get half as many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="run the entries whose name contains this")
    parser.add_argument("--parts", default="rewrites,faults,suites,flips,training")
    parser.add_argument("--held-out", action="store_true", help="run the entries that no margin was tuned on")
    options = parser.parse_args(list(arguments))
    harmless, harmful = (held_out.REWRITES, held_out.FAULTS) if options.held_out else (REWRITES, FAULTS)
    right, wrong, suites = (
        [entry.name for entry in entries if options.only in entry.name and part in options.parts]
        for part, entries in (("rewrites", harmless), ("faults", harmful), ("suites", harmful))
    )
    with ProcessPoolExecutor(
        mp_context=multiprocessing.get_context("spawn"), initializer=torch.set_num_threads, initargs=(1,)
    ) as pool:
        correct = [
            pool.submit(run_examples, name, dtype, options.examples, options.seed) for name in right for dtype in DTYPES
        ]
        faulty = [
            pool.submit(run_examples, name, dtype, options.examples // 2, options.seed)
            for name in wrong
            for dtype in DTYPES[1:]
        ]
        judged = [pool.submit(run_suite, name, options.seed) for name in suites]
        flips = [
            [pool.submit(run_examples, entry.name, torch.bfloat16, 125, options.seed * 4 + part) for part in range(4)]
            for entry in (experts.FLIPS, experts.SCALED_FLIPS)
            if "flips" in options.parts and options.only in experts.FLIPS.name and not options.held_out
        ]
        loops = [
            pool.submit(run_training, name, options.examples, options.seed)
            for name in training.ENTRIES
            if "training" in options.parts and options.only in name and not options.held_out
        ]
        runs = [[run for job in jobs for run in job.result()] for jobs in (correct, faulty)]
        met = report(runs[0], runs[1], [job.result() for job in judged])
        if flips:
            met &= report_flips(*([run for job in jobs for run in job.result()] for jobs in flips))
        if loops:
            met &= report_training([job.result() for job in loops])
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
