"""One test item: a case on a backend, at a dtype and a point of the suite's grid."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from parity.dtypes import name_of
from parity.errors import as_run_error
from parity.examples.example import Example
from parity.examples.inputs import draw_inputs, rounded
from parity.execution.job import Job
from parity.execution.loading import CPU, Prebuilt
from parity.reference.cache import OracleCache
from parity.reports.files import write_bundle
from parity.results.model import Result
from parity.running.backend import Backend
from parity.suite.case import CHECK_NAMES, PASSES, STEPPING, Case


@dataclass(frozen=True, kw_only=True)
class Settings:
    timeout: float
    seed: int = 0
    examples: int | None = None
    replay: Mapping[str, int] | Path | None = None
    """Run only this example, or the one in this bundle."""
    replay_folder: Path | None = None
    save_bundle: Callable[[Path, dict[str, bytes]], None] = write_bundle
    command: str | None = None
    """The command that runs this item alone."""
    can_replay: bool = True
    """Whether that command takes `--parity-replay`."""
    shared: OracleCache | None = None
    """The reference's runs for the same case on the suite's other backends."""
    on_example: Callable[[Item, Example], None] = lambda item, example: None


@dataclass
class Item:
    id: str
    suite_name: str
    case: Case
    backend: Backend
    dtype: torch.dtype | None
    point: Mapping[str, Any] = field(default_factory=dict)
    native_dtype: torch.dtype = torch.float32
    """What the models compute in when `dtype` is None."""

    @property
    def checks(self) -> tuple[str, ...]:
        default = PASSES if isinstance(self.case.reference, Prebuilt) else set(self.backend.checks) - STEPPING
        asked = default if self.case.checks is None else self.case.checks
        return tuple(check for check in CHECK_NAMES if check in asked and check in self.backend.checks)

    def blank_result(self) -> Result:
        backend = self.backend
        details = dict(backend.details())
        return Result(
            id=self.id,
            suite=self.suite_name,
            case=self.case.name,
            backend=backend.name,
            backend_label=backend.label,
            dtype=name_of(self.dtype or self.native_dtype),
            device=details.pop("device", "cpu"),
            emulated=backend.emulated or self.case.emulated,
            options={name: option_text(value) for name, value in self.point.items()},
            details=details,
        )

    def job(self, example: Example, timeout: float) -> Job:
        options = {**self.backend.sizes, **self.point, **example.dims}
        alike = self.backend.crowds_tokens and example.seed % 4 == 3
        try:
            inputs, padding = draw_inputs(
                self.case.inputs, {**options, "dtype": self.dtype, "device": CPU}, example.seed, alike
            )
        except BaseException as error:
            raise as_run_error(error, "Drawing the inputs") from None
        return Job(
            case=self.case,
            options=options,
            seed=example.seed,
            dtype=self.dtype,
            checks=self.checks,
            timeout=timeout,
            inputs=inputs.map(lambda _, tensor: rounded(tensor.detach(), self.dtype)),
            padding=tuple(padding),
        )


def option_text(value: object) -> str:
    """A grid value in test ids, which must be the same in every process."""
    text = getattr(value, "__name__", None) or name_of(value)
    return type(value).__name__ if " at 0x" in text else text
