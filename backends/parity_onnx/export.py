"""Exports a module once, with every axis left open whose size the suite can draw in more than one way."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from parity.adapter import Job, RunError, leaves, load_candidate


class _Flattened(torch.nn.Module):
    """Takes the tensors among the inputs in order, and returns those among the outputs. Other values are built in."""

    def __init__(self, target: Any, modules: Mapping[str, torch.nn.Module], job: Job, inputs: Any) -> None:
        super().__init__()
        self.model = modules.get("") or torch.nn.ModuleList(modules.values())
        self._call = (target, job.case.caller("candidate"), inputs)
        self.paths: list[str] = []

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        target, call, example = self._call
        given = dict(zip(example.tensors(), tensors, strict=True))
        inputs = example.map(lambda path, _: given[path])
        output = call(target, *inputs.args, **inputs.kwargs) if call else target(*inputs.args, **inputs.kwargs)
        found = {path: leaf for path, leaf in leaves(output, "output") if isinstance(leaf, torch.Tensor)}
        self.paths[:] = found
        return tuple(found.values())


def export(job: Job, file: Path, options: Mapping[str, Any]) -> None:
    """The graph's inputs and outputs get the names that the manual gives to tensors."""
    smallest, largest = job.extremes() if job.extremes else (job.inputs, job.inputs)
    tensors = largest.tensors()
    open_axes = tuple(
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(tensor.shape) if size != small.shape[axis]}
        for tensor, small in zip(tensors.values(), smallest.tensors().values(), strict=True)
    )
    subject = load_candidate(job)
    with subject.borrowed(), subject.cleanup, _quietly(), torch.no_grad():
        subject.cast(job.dtype if job.is_given else None, job.cast_buffers)
        subject.set_mode(job.case.train)
        flattened = _Flattened(subject.target, subject.modules, job, largest)
        flattened.training = job.case.train
        flattened(*copy.deepcopy(list(tensors.values())))
        shapes = {"dynamic_shapes": (open_axes,)} if any(open_axes) else {}
        names = {"input_names": list(tensors), "output_names": list(flattened.paths)}
        try:
            torch.onnx.export(
                flattened, tuple(tensors.values()), file, **{"verbose": False, **names, **shapes, **options}
            )
        except Exception as error:
            cause = error.__cause__ or error
            raise RunError(
                f"torch.onnx.export cannot export the candidate: {type(cause).__name__}: "
                f"{next(iter(str(cause).strip().splitlines()), '')}",
                str(error),
            ) from None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of much that is no fault, and the check is about to show whether anything is."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)
