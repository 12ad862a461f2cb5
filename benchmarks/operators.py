"""torch's own databases of operators and modules, through `parity.check`.

Each is checked against itself, against its decomposition, and scaled by 1%. Run `python -m benchmarks.operators`. The
exit code is 1 if a target is missed.
"""

import argparse
import contextlib
import copy
import itertools
import multiprocessing
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

import parity
from parity.common.paths import leaves, map_tensors
from parity.common.torch_internals import DispatchMode

DTYPES = (torch.float32, torch.bfloat16)
# These return whatever is in memory, or read memory that lies outside their input.
UNDEFINED = ("empty", "new_empty", "as_strided", "resize_", "jiterator")
MOST_ERRORS = 3


@dataclass
class Outcome:
    name: str
    against: str
    status: str
    reason: str


class Decomposing(DispatchMode):
    """Runs each op as the simpler ops that torch.compile and torch.export would replace it with."""

    table: dict[Any, Callable[..., Any]] = {}  # noqa: RUF012

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.table[func](*args, **(kwargs or {})) if func in self.table else NotImplemented
        return func(*args, **(kwargs or {})) if result is NotImplemented else result


class Decomposed(parity.Local):
    """The backward pass is decomposed too, so the whole run is under that mode."""

    def run(self, candidate: Any, job: Any) -> Any:
        Decomposing.table = Decomposing.table or dict(import_module("torch._decomp").core_aten_decompositions())
        with Decomposing():  # type: ignore[no-untyped-call]
            return super().run(candidate, job)


def scaled(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        output = function(*args, **kwargs)
        return map_tensors(output, leaves(output, ""), lambda _, t: t * 1.01 if t.is_floating_point() else t)

    return run


def _largest(samples: Iterator[Any], arguments: Callable[[Any], Any]) -> Any:
    def size(sample: Any) -> int:
        return sum(leaf.numel() for _, leaf in leaves(arguments(sample), "") if isinstance(leaf, torch.Tensor))

    return max((s for s in itertools.islice(samples, 12) if size(s) < 10**5), key=size, default=None)


def cases(share: int, shares: int) -> Iterator[tuple[str, Callable[..., Any], Callable[..., Any], Any, Any]]:
    """The largest of the first samples of each operator and module, in each dtype that it has on the CPU."""
    operators = import_module("torch.testing._internal.common_methods_invocations").op_db
    modules = import_module("torch.testing._internal.common_modules").module_db
    for entry, dtype in itertools.product([*operators, *modules][share::shares], DTYPES):
        torch.manual_seed(0)
        name = f"{entry.formatted_name} in {str(dtype).removeprefix('torch.')}"
        if entry.name.startswith(UNDEFINED) or dtype not in entry.supported_dtypes("cpu"):
            continue
        if hasattr(entry, "op"):
            if sample := _largest(entry.sample_inputs("cpu", dtype), lambda s: (s.input, s.args)):
                yield name, entry.op, entry.op, (sample.input, *sample.args), sample.kwargs
        else:
            inputs = entry.module_inputs_func(entry, device="cpu", dtype=dtype, requires_grad=False, training=False)
            if sample := _largest((s for s in inputs if s.forward_input), lambda s: s.forward_input.args):
                built = sample.constructor_input
                module = entry.module_cls(*built.args, **built.kwargs).to(dtype)
                with contextlib.suppress(Exception):  # A lazy module gets its weights from its first call.
                    module(*copy.deepcopy(sample.forward_input.args), **sample.forward_input.kwargs)
                yield name, module, copy.deepcopy(module), sample.forward_input.args, sample.forward_input.kwargs


def sweep(share: int, shares: int, only: str) -> list[Outcome]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    outcomes = []
    for name, reference, candidate, args, kwargs in cases(share, shares):
        if only not in name:
            continue
        try:
            # A call may update a module's running statistics, so it is made on a copy.
            output = copy.deepcopy(reference)(*copy.deepcopy(args), **copy.deepcopy(kwargs))
        except Exception:  # torch itself cannot run this sample here.
            continue
        trials = {"itself": (candidate, None), "its decomposition": (candidate, Decomposed())}
        with contextlib.suppress(Exception):
            returned = [t for _, t in leaves(output, "") if torch.is_tensor(t)]
            if "float32" in name and any(t.is_floating_point() and t.nan_to_num(0, 0, 0).any() for t in returned):
                trials["1% more"] = scaled(candidate), None
        for against, (other, backend) in trials.items():
            try:
                result = parity.check(reference, other, args, kwargs, backend=backend)
            except Exception as error:
                outcomes.append(Outcome(name, against, "error", f"parity.check raised {error!r}"))
                continue
            wrong = result.failure.comparisons[:1] if result.failure else []
            reason = " ".join([result.reason, *(c.detail.splitlines()[0] for c in wrong)])
            outcomes.append(Outcome(name, against, result.status, reason))
    return outcomes


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the operators whose name contains this")
    only = parser.parse_args(arguments).only
    count = multiprocessing.cpu_count()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        outcomes = [o for found in pool.map(sweep, range(count), [count] * count, [only] * count) for o in found]
    for against, usual in (("itself", "passed"), ("its decomposition", "passed"), ("1% more", "failed")):
        group = [outcome for outcome in outcomes if outcome.against == against]
        print(f"\nAgainst {against}: {dict(Counter(outcome.status for outcome in group))} of {len(group)}")
        for outcome in sorted(group, key=lambda outcome: (outcome.status, outcome.name)):
            if outcome.status != usual:
                print(f"  {outcome.status}: {outcome.name}: {outcome.reason:.220}")
    own = Counter(outcome.status for outcome in outcomes if outcome.against == "itself")
    print(f"\nAgainst itself: {own['error']} errors (at most {MOST_ERRORS}) and {own['failed']} false alarms (none)")
    return int(own["error"] > MOST_ERRORS or own["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
