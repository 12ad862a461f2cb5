"""What differs when a candidate is one stage of a pipeline, or runs its own backward pass as a schedule does."""

from collections.abc import Callable
from typing import Any

import torch

from parity.common.errors import RunError
from parity.examples.weights import to_candidate
from parity.suite.case import StateDict
from parity.suite.factories import asks_for
from parity.trace.job import Job
from parity.trace.loading import Prebuilt
from parity.trace.model import Model
from parity.trace.observation import output_leaves


class Pipeline:
    """For any other candidate, this only makes the call."""

    def __init__(self, subject: Model, job: Job, *, is_candidate: bool, has_peers: bool) -> None:
        self._subject, self._job = subject, job
        call = job.case.caller("candidate")
        self.is_stage = is_candidate and has_peers and _lacks_weights(subject, job)
        self.takes_gradients = is_candidate and call is not None and asks_for(call, "output_grads")
        """The case's `call` is handed the incoming gradients, and goes backward by itself."""
        self.went_backward = self.takes_gradients
        self.is_early = False
        """This stage has no output."""
        self._dummies: StateDict = {}

    def can_be_called_at_other_sizes(self) -> bool:
        """Stages fix the shapes that they exchange at their first call."""
        return not (self.is_stage or self.takes_gradients)

    def outputs_of(self, call: Callable[[], Any]) -> dict[str, Any]:
        """An early stage returns None, or a dummy from which its part of the backward pass starts."""
        if not self.is_stage:
            return output_leaves(call())
        untouched = [weight for weight in self._subject.parameters.values() if weight.is_leaf and weight.grad is None]
        outputs = output_leaves(call())
        self.went_backward |= any(weight.grad is not None for weight in untouched)
        self._dummies = {
            path: value
            for path, value in outputs.items()
            if torch.is_tensor(value) and value.numel() <= 1 and self._job.shapes.get(path) != tuple(value.shape)
        }
        self.is_early = all(value is None or path in self._dummies for path, value in outputs.items())
        return {} if self.is_early else outputs

    def roots(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Where the backward pass of an early stage starts."""
        dummies = self._dummies if self.is_early else {}
        return {path: (dummy, torch.ones_like(dummy)) for path, dummy in dummies.items() if dummy.requires_grad}

    def scale_of_gradients(self) -> float:
        """A call that was not handed the incoming gradient went backward from 1, which will do for a single loss."""
        if self.takes_gradients:
            return 1.0
        incoming, *others = self._job.output_grads.values()
        if others or incoming.numel() != 1:
            raise RunError(
                "The candidate runs its own backward pass, but the reference does not return a single loss. Return "
                "the loss on both sides, or give the candidate's call a parameter named output_grads, and go backward "
                "from those."
            )
        return float(incoming)


def _lacks_weights(candidate: Model, job: Job) -> bool:
    weights = job.case.reference.model.weights() if isinstance(job.case.reference, Prebuilt) else job.weights
    buffers = {id(weight) for weight in weights.values() if not isinstance(weight, torch.nn.Parameter)}
    wanted = {name for name, weight in to_candidate(weights, job.case.weights).items() if id(weight) not in buffers}
    return bool(wanted - candidate.state().keys())
