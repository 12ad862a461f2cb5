"""A candidate that has already run, somewhere else, and left its tensors in a file."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from parity.checks import dump_files
from parity.checks.backend import Backend
from parity.checks.runtime import Signature
from parity.checks.trial import Trial
from parity.common.dtypes import TESTABLE, name_of, narrowest, rounding_unit
from parity.common.errors import InvalidArgument
from parity.common.paths import Inputs, grad_of
from parity.results.coverage import Gap
from parity.results.parts import Comparison, Finding
from parity.results.text import listing
from parity.trace.job import Job
from parity.trace.loading import require_options_for_file
from parity.trace.observation import Observation

_OF_ANY_DUMP = re.compile(r"\S+(: output)?")
_BYTES = (torch.int8, torch.uint8)


class Dump:
    """The inputs, outputs and intermediate values of one run of any engine, from a .safetensors or .npz file.

    Give it to `parity.check` as the candidate, or one that `parity.record` wrote as the reference.
    docs/dumps.md describes the format.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        __tracebackhide__ = True
        self.path = Path(path).expanduser()
        tensors, index = dump_files.read(self.path), dump_files.recording_in(self.path)
        self.recorded = (tensors, index) if index else None
        """For a recording, all its tensors and the JSON that says what each is."""
        self.how_to_update = "record it again with update=True"
        if index:
            # As a candidate it has the outputs of its modules' first calls, without its budgets.
            tensors = {n.removesuffix(": output"): t for n, t in tensors.items() if _OF_ANY_DUMP.fullmatch(n)}
        inputs = {name: t for name, t in tensors.items() if re.fullmatch(r"input(\[\d+\]|\.[A-Za-z_]\w*)?", name)}
        self.outputs = {name: t for name, t in tensors.items() if re.fullmatch(r"output([.\[].*)?", name)}
        self.gradients = {name[5:-1]: t for name, t in tensors.items() if re.fullmatch(r"grad\(.*\)", name)}
        others = tensors.keys() - inputs.keys() - self.outputs.keys() - {*map(grad_of, self.gradients)}
        self.layers = {name: t for name, t in tensors.items() if name in others}
        held = f"It holds {listing(list(tensors), 8)}." if tensors else "It is empty."
        if not (inputs or index):
            raise InvalidArgument(
                f"The dump {self.path} has no inputs, so the reference cannot be run on them. Name them input, "
                f"input[1] or input.<keyword>. {held}"
            )
        if not (self.outputs or index):
            raise InvalidArgument(
                f"The dump {self.path} has no outputs, so there is nothing to judge. Name them output, output[0] or "
                f"output.<name>. {held}"
            )
        self.inputs = self._arguments(inputs, is_whole=not index)
        self.dtype: torch.dtype = _dtype_of(self.outputs.values(), self.layers.values(), inputs.values())

    def __repr__(self) -> str:
        return f"Dump({str(self.path)!r})"

    def _arguments(self, tensors: dict[str, torch.Tensor], is_whole: bool) -> Inputs:
        # Engines keep indices in whatever integers they like, and torch insists on int64 for some.
        narrow = (torch.int16, torch.int32, torch.uint16, torch.uint32, torch.uint64)
        tensors = {
            name: t.long() if t.dtype in narrow or (t.dtype in _BYTES and name.endswith("ids")) else t
            for name, t in tensors.items()
        }
        keywords = {name.removeprefix("input."): tensor for name, tensor in tensors.items() if "." in name}
        given = sorted((int(name[6:-1] or 0), name) for name in tensors if "." not in name)
        if is_whole and [position for position, _ in given] != list(range(len(given))):
            raise InvalidArgument(
                f"The dump {self.path} has {listing([name for _, name in given])}. Number its positional inputs from "
                "input[0] on, with none left out or given twice."
            )
        return Inputs(tuple(tensors[name] for _, name in given), keywords)


class Recorded(Backend):
    """Hands out what a `Dump` holds, in place of running anything."""

    name = "dump"
    varies = ()
    runs_modules = False
    builds_once = lists_layers = True

    def __init__(self, dump: Dump) -> None:
        self.inputs, self._outputs, self._layers, self._path = dump.inputs, dump.outputs, dump.layers, dump.path
        self._gradients, self._reference_ran = dump.gradients, False
        self.checks = ("forward", "backward") if self._gradients else ("forward",)
        self._trial: Trial | None = None

    def inputs_for(self, modules: Iterable[torch.nn.Module]) -> Inputs:
        """Bytes are ids for a model that begins with an embedding. For any other they may be pixels."""
        first = next((module for module in modules if [*module.parameters(recurse=False)]), None)
        takes_ids = isinstance(first, torch.nn.Embedding | torch.nn.EmbeddingBag)
        return self.inputs.map(lambda _, t: t.long() if takes_ids and t.dtype in _BYTES and t.ndim < 3 else t)

    def details(self) -> dict[str, Any]:
        return {"device": "an unknown device", "file": self._path.name}

    def signature(self, file: Path) -> Signature:
        outputs = {name.removeprefix("output."): tuple(tensor.shape) for name, tensor in self._outputs.items()}
        return Signature({name: tuple(tensor.shape) for name, tensor in self.inputs.kwargs.items()}, outputs)

    def load_candidate(self, job: Job) -> None:
        """It has run already. The reference runs before this is called."""
        self._reference_ran = True
        require_options_for_file(job, self._path.name, takes_weights=bool(self._gradients))

    def run(self, candidate: None, job: Job) -> list[Observation]:
        # A tensor that was widened to be saved still has the rounding of the dtype that it was computed in.
        layers = {name: t.to(job.dtype) if _is_wider(t, job.dtype) else t for name, t in self._layers.items()}
        outputs = self._outputs
        if job.dtype and all(t.dtype == torch.float64 for t in outputs.values() if t.is_floating_point()):
            outputs = {name: t.to(job.dtype) if t.is_floating_point() else t for name, t in outputs.items()}
        observation = Observation.of(outputs, layers=layers if job.hooked else None, own_names=True)
        if "backward" in job.checks:
            incoming = {name: t for name, t in self._gradients.items() if name.startswith("output")}
            observation.output_grads = incoming
            # Which of them are the inputs' shows only beside the reference's.
            observation.weight_grads = {n: t for n, t in self._gradients.items() if n not in {*incoming, *layers}}
        return [observation]

    def compare(self, trial: Trial) -> list[Comparison]:
        self._trial = self._trial or trial
        return trial.run_checks()

    def gaps(self) -> Iterator[Gap]:
        """Every value that was saved and has not been judged."""
        if (trial := self._trial) is None:
            return
        judged = trial.layers.their_names.values() if trial.layers else ()
        for name in [name for name in self._layers if name not in judged]:
            if trial.job.case.layers is False or trial.job.case.ignores(name):
                yield Gap.waived(name)
            elif name in trial.reference.modules or f"output.{name}" in trial.runner.expected.outputs:
                why = "it has the name of a module or an output of the reference, and could not be paired with that"
                remedy = f"Save an output as output.{name}. Leave a value that is meant to differ out with ignore=."
                yield from () if trial.mismatches else [Gap.undecided(name, why, remedy)]
            elif trial.layers is not None or not trial.mismatches:
                yield Gap.unavailable(name, "it matches the output or input of no module of the reference")
        if not self._gradients and "backward" in (trial.job.case.checks or ("backward",)):
            yield Gap.unavailable("backward", "no gradients were saved")
        for name in self._gradients:
            if "backward" not in (trial.job.case.checks or self.checks):
                yield Gap.waived(grad_of(name))
            elif name in self._layers:
                yield Gap.unavailable(grad_of(name), "the gradients of intermediate values are not paired")

    def finish(self) -> None:
        self._trial = None

    def findings(self) -> list[Finding]:
        if self._reference_ran:
            return []
        given = [f"{name} of shape {tuple(t.shape)} in {name_of(t.dtype)}" for name, t in self.inputs.tensors().items()]
        text = (
            f"The dump gives the reference {listing(given, 8)}. Save each input as the reference takes it, under "
            "input[<position>] or input.<keyword>, or adapt them with call=."
        )
        return [Finding("inputs", text)]

    def diagnose(self, trial: Trial) -> Iterator[Finding]:
        dtype = trial.runner.dtype
        if (saved := narrowest([*self._layers.values(), *self._outputs.values()], dtype)) != dtype:
            yield Finding(
                "dtype",
                f"The dump was judged in {name_of(dtype)}, though it has values in {name_of(saved)}. If "
                f"the engine computes in that, say so with --dtype {name_of(saved)} or dtype=.",
            )

    def locate(self, value: str | None, before: Sequence[str]) -> str:
        earlier = [name for name in before if name != value]
        start = f"after {earlier[-1]}, the last value that was paired before it," if earlier else "between its inputs"
        return f"In the dump, the fault lies {start} and {'no later than ' * bool(earlier)}{value or 'its output'}."


def _dtype_of(outputs: Iterable[Any], layers: Iterable[Any], inputs: Iterable[Any]) -> torch.dtype:
    """An engine may widen its outputs or narrow its intermediate values to save them. Widening adds no digits.

    One output in a narrower dtype than the others is a fault, unless the engine is seen to compute in that.
    """
    floating = [tensor for tensor in outputs if name_of(tensor.dtype) in TESTABLE]
    own, inner, given = ({t.dtype for t in held if name_of(t.dtype) in TESTABLE} for held in (floating, layers, inputs))
    exact = [dtype for dtype in own | inner if all(((t.to(dtype) == t) | t.isnan()).all() for t in floating)]
    options: list[torch.dtype] = [*exact, *(own & (inner | given))] or [torch.float32]
    return max(options, key=rounding_unit)


def _is_wider(tensor: torch.Tensor, dtype: torch.dtype | None) -> bool:
    return dtype is not None and tensor.is_floating_point() and tensor.element_size() > dtype.itemsize
