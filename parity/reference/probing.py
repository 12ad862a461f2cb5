"""Plain forward passes of the reference, which find out what an example could do to it before anything is judged."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from parity.common.paths import Inputs
from parity.common.torch_internals import DispatchMode
from parity.reference.watching import Watcher
from parity.trace.execution import Execution
from parity.trace.job import Job
from parity.trace.model import Model

Watch = Callable[[Mapping[str, torch.Tensor]], DispatchMode]
"""Takes the inputs as the model is about to get them, and gives the mode that is to see its ops."""


class _Probe(Execution):
    side = "reference"
    watch: Watch

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.watch(Inputs(args, kwargs).tensors()):
            return super()._call(args, kwargs)


def probe(reference: Model, job: Job, watch: Watch = lambda _: Watcher()) -> dict[str, torch.Tensor]:
    """The outputs that are tensors."""
    job = replace(job, checks=("forward",), output_grads={}, hooked=False)
    run = _Probe(reference, job, device=torch.device(job.reference_device) if job.reference_device else None)
    run.watch = watch
    with run:
        outputs = run.forward().outputs
    return {path: output for path, output in outputs.items() if isinstance(output, torch.Tensor)}
