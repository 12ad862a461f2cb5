"""The backend. It imports JAX only when it runs, so that it can say how to install it."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

import parity
from parity.adapter import Backend, Finding, InvalidArgument, Job, Observation, RunError, Trial, deadline

if TYPE_CHECKING:
    from parity_jax.programs import Program

_PRECISIONS = ("highest", "high", "default")
# Weights that were drawn apart give an error of at least this share.
_UNRELATED = 0.5


class Jax(Backend):
    """Runs a JAX function or a Flax NNX module on JAX's default device, under `jax.jit` unless `jit` is False.

    On accelerators JAX multiplies float32 matrices in less than float32. `precision="highest"` pins that. With "high"
    or "default" it is left to do so, and the loss is declared as noise.
    """

    name = "jax"
    checks = ("forward", "backward", "batch")
    varies = ("values", "masks", "weights")
    runs_modules = False

    def __init__(self, *, precision: str = "highest", jit: bool = True) -> None:
        if precision not in _PRECISIONS:
            raise InvalidArgument(f"precision={precision!r} must be one of {', '.join(map(repr, _PRECISIONS))}.")
        self._precision, self._jit = precision, jit
        self._platform: str | None = None
        self._most_devices = 1
        self._has_own_weights = self._tries_64_bits = False

    @property
    def label(self) -> str:
        return (
            self.name
            + (f"-{self._precision}" if self._precision != "highest" else "")
            + ("-eager" if not self._jit else "")
        )

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("jax") is None:
            return "jax is not installed. Install it: pip install 'pytest-parity[jax]'"
        return None

    def details(self) -> dict[str, Any]:
        """This does not start JAX, since it is also asked of items that never run."""
        facts = {"device": self._platform or "cpu", "matmul_precision": self._precision, "jit": self._jit}
        return facts | ({"devices": self._most_devices} if self._most_devices > 1 else {})

    def noise_for(self, job: Job, modules: Mapping[str, torch.nn.Module]) -> parity.Noise:
        # JAX would otherwise take three quarters of a GPU's memory, which the reference may need too.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self._platform = importlib.import_module("jax").default_backend()
        if self._precision == "highest" or self._platform == "cpu":
            return parity.Noise()
        one_pass = self._platform == "tpu" and self._precision == "default"
        return parity.Noise(arithmetic=torch.bfloat16) if one_pass else parity.Noise(tf32=True)

    def load_candidate(self, job: Job) -> Program:
        from parity_jax.programs import program_of
        from parity_jax.running import configured, why_64_bits

        with configured(self._precision, self._tries_64_bits or bool(why_64_bits(job))):
            program = program_of(job)
        self._has_own_weights = job.is_given and program.keeps_own_weights and bool(program.params)
        return program

    def run(self, candidate: Program, job: Job) -> list[Observation]:
        from parity_jax.running import configured, observe, why_64_bits

        why = why_64_bits(job)
        with configured(self._precision, self._tries_64_bits or bool(why)), deadline(job.timeout, "The candidate"):
            observation, devices = observe(candidate, job, self._jit)
        if why:
            observation.notes.append(f"JAX ran with jax_enable_x64, since {why}. The port needs that wherever it runs.")
        self._most_devices = max(self._most_devices, devices)
        return [observation]

    def diagnose(self, trial: Trial) -> Iterator[Finding]:
        is_far_off = any((comparison.error or 0) > _UNRELATED for comparison in trial.mismatches)
        if self._has_own_weights and is_far_off:
            yield Finding("weights", "The NNX module kept its own weights. To give it the reference's, say weights={}.")
        elif any(t.dtype == torch.int64 for t in trial.job.inputs.tensors().values()) and self._passes_in_64_bits(
            trial
        ):
            yield Finding(
                "x64",
                "It passes with jax_enable_x64. Without that JAX computes in int32 where torch computes in int64, so "
                "look for integers that overflow, or turn that setting on.",
            )

    def _passes_in_64_bits(self, trial: Trial) -> bool:
        if any(comparison.check == "layers" for comparison in trial.mismatches):
            return False
        self._tries_64_bits = True
        try:
            return all(comparison.passed for comparison in trial.variant().judge())
        except RunError:
            return False
        finally:
            self._tries_64_bits = False

    def finish(self) -> None:
        self._most_devices = 1
