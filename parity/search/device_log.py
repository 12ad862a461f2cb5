"""What a result says of devices: where the tensors really were, and whether CUDA was still alive."""

import re
from typing import Any

import torch

from parity.checks.trial import Trial
from parity.common.errors import RunError
from parity.results.result import Result
from parity.trace.devices import cuda_is_emulated, dead_context, is_on

_OF_CUDA = re.compile("CUDA|CUBLAS|cuDNN")


class Devices:
    """Watches the examples of one item."""

    def __init__(self) -> None:
        self._candidate: set[str] = set()
        self._reference: set[str] = set()
        self._kernels: set[str] = set()
        self._dead_before = dead_context()

    def note(self, trial: Trial) -> None:
        self._candidate.update(name for observation in trial.observations for name in observation.devices)
        self._kernels.update(name for observation in trial.observations for name in observation.kernels)
        self._reference.update(trial.runner.oracle.devices)

    def explained(self, error: RunError) -> RunError:
        """An example that kills CUDA is not shrunk, since every later one would fail for that alone."""
        if self._dead_before or not (cause := dead_context()):
            return error
        return RunError(
            f"{error.reason.rstrip('.')}. The CUDA context of this process is now dead ({cause}), so later items "
            "cannot use the GPU here. With Local(isolated=True), a candidate can kill only its own worker.",
            error.detail,
        )

    def describe(self, result: Result, details: dict[str, Any]) -> None:
        """`details` are the backend's. Its word for the device stands if the tensors were there."""
        claimed, seen = details.pop("device", None), sorted(self._candidate)
        was_there = claimed and all(_is_named(claimed, name) for name in seen)
        result.device = claimed if was_there else ", ".join(seen) or result.device
        if claimed and not was_there:
            result.notes.append(f"The backend's device is {claimed}, but weights or outputs were on {result.device}.")
        result.details = details | ({"kernels": sorted(self._kernels)} if self._kernels else {})
        if self._reference - {"cpu"}:
            result.details["reference_device"] = ", ".join(sorted(self._reference))
        if any("cuda" in name for name in (result.device, *self._reference)) and cuda_is_emulated():
            result.emulated, result.emulation = True, result.emulation or "The CPU stands in for CUDA"
        if self._dead_before and result.status == "error" and _OF_CUDA.search(result.reason):
            result.status, result.failure = "inconclusive", None
            result.reason = (
                f"The CUDA context of this process was dead before this item began ({self._dead_before}), so it was "
                "not judged. Mend the earlier item that killed it, or run that one with Local(isolated=True)."
            )


def require_device(result: Result, device: str) -> None:
    """Make an error of a pass on another type of device, which showed nothing about this one."""
    kind = torch.device(device).type
    if result.passed and {name.partition(":")[0] for name in result.device.split(", ")} != {kind}:
        result.status = "error"
        result.reason = (
            f"--parity-device asks for {kind}, but the candidate ran on {result.device}. Move it there, or leave this "
            "item out."
        )


def _is_named(claimed: str, seen: str) -> bool:
    """A backend may name a device that torch does not know, and then its observations cannot contradict it."""
    try:
        return is_on(torch.device(seen), torch.device(claimed))
    except RuntimeError:
        return True
