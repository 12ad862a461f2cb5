"""The code that runs in the other interpreter. It imports inside functions, so that it can report what is missing."""

from __future__ import annotations

import dataclasses
import importlib
import platform
import sys
from typing import Any

from parity.common.errors import RunError

_loaded: dict[str, Any] = {}


def versions(device: str) -> dict[str, str]:
    found = {"python": platform.python_version()}
    if tuple(sys.version_info) < (3, 11):
        raise RunError(f"{sys.executable} is Python {found['python']}, but --python needs 3.11 or later.")
    for package in ("torch", "transformers"):
        try:
            found[package] = str(importlib.import_module(package).__version__)
        except Exception as error:
            raise RunError(
                f"{sys.executable} cannot import {package} ({error}). Install it in that environment."
            ) from None
    import torch

    from parity.trace.devices import unavailable_device

    if why := unavailable_device(torch.device(device)):
        raise RunError(f"In {sys.executable}, {why}.")
    return found


def load(described: dict[str, Any], dtype_name: str, seed: int, device: str) -> dict[str, str]:
    import torch

    from parity.common.dtypes import resolve
    from parity.examples.seeds import seeded
    from parity.hf.checkpoint import Checkpoint
    from parity.hf.sides import Candidate

    candidate = Candidate(Checkpoint(**described.pop("checkpoint")), **described)
    with seeded(seed):
        model, faults = candidate.load(None, resolve(dtype_name), device=torch.device(device))
    _loaded.update(candidate=candidate, dtype=resolve(dtype_name), model=model)
    return faults


def run(fields: dict[str, Any], inputs: dict[str, Any], device: str) -> dict[str, Any]:
    import torch

    from parity.common.dtypes import name_of
    from parity.common.paths import Inputs
    from parity.hf.calling import outputs
    from parity.suite.case import Case
    from parity.trace.execution import Execution
    from parity.trace.job import Job
    from parity.trace.model import Model

    case = Case("guest", _loaded["candidate"], _loaded["candidate"], inputs, call=outputs)
    fields["earlier"] = fields["earlier"] and Inputs((), fields["earlier"])
    job = Job(case=case, dtype=_loaded["dtype"], inputs=Inputs((), inputs), **fields)
    observation = Execution(Model(_loaded.pop("model")), job, device=torch.device(device)).run()
    trace = [(dataclasses.astuple(key), value) for key, value in observation.trace.items()]
    return vars(observation) | {"dtypes": [name_of(dtype) for dtype in observation.dtypes], "trace": trace}
