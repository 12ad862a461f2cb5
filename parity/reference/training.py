"""The reference's training loop. It adopts the candidate's gradients before each update, and its weights after it.

So each step starts from the same weights on both sides, and each update from the same gradients. Errors cannot pile up,
and Adam cannot turn a difference in rounding noise into one of a full step.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from parity.dtypes import rounding_unit
from parity.execution.model import is_plain
from parity.execution.training.steps import (
    AFTER,
    AVERAGE,
    AVERAGE_BEFORE,
    BEFORE,
    BUFFER,
    COPY,
    GRADIENT,
    LOSS,
    STATE,
    UNCLIPPED,
    UPDATE,
    Quantity,
    Step,
    numbered,
)
from parity.execution.training.trainer import Held, Trainer
from parity.reference.adoption import Adoption, Twinned
from parity.reference.norms import size_of
from parity.reference.shadow import Shadow

# Weights up to this many times the size of a typical update count in full. Larger ones round more coarsely.
_SMALL_WEIGHT = 4.0


class ReferenceTrainer(Trainer):
    def __init__(self, *args: Any, shadow: Shadow | None, adoption: Adoption, noisy: Callable[[], Any]) -> None:
        """`noisy` gives the context in which a step makes the rounding errors that the case has declared."""
        super().__init__(*args)
        self._shadow, self._adoption, self._noisy = shadow, adoption, noisy
        self._updating = contextlib.ExitStack()
        self._rates: set[float] = set()
        self._unadopted: dict[str, torch.Tensor] = {}
        """For each weight whose gradient the candidate did not show, the sum of its squares so far."""
        self.results: dict[str, Any] = {}
        """What is expected of each step, by the name of each `Quantity`."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._shadow is not None:
            self._shadow.numbers.clear()
        with self._noisy(), self._updating:
            return function(*args, **kwargs)

    def before_update(self, held: list[Held], scale: float) -> None:
        step, adoption = self.step, self._adoption
        theirs = adoption.steps.get(step.number, Step(0))
        self._updating.close()
        if step.number in adoption.skipped:
            step.stepped = False
            for kind in [kind for kind in step.tables if kind.startswith(GRADIENT)]:
                del step.tables[kind]
            for one in held:  # torch's optimizers leave out a weight that has no gradient.
                one.tensor.grad = None
            return
        for name, tensor, group in held:
            kind = [kind for kind, table in step.tables.items() if kind.startswith(GRADIENT) and name in table][-1]
            if tensor.grad is not None and not self._adopt(tensor.grad, theirs.table(kind).get(name), scale):
                squares = step.tables[kind][name].twins[0].abs().square()
                self._unadopted[name] = squares + self._unadopted.get(name, 0)
            rate = theirs.settings.get(name, {}).get("lr")
            # Some loops advance their scheduler in a step that the scaler skips, and some do not.
            if rate in self._rates and min(adoption.skipped, default=step.number) < step.number:
                self._updating.callback(group.__setitem__, "lr", group["lr"])
                group["lr"] = rate
            for key, value in adoption.settings.get(step.number, {}).get(name, {}).items():
                self._updating.callback(group.__setitem__, key, group[key])
                group[key] = value
        if self._shadow is not None:
            ours = min(one.tensor.element_size() for one in held)
            narrower = any(
                torch.is_tensor(value) and value.element_size() < ours
                for kind, table in theirs.tables.items()
                if kind.startswith(STATE)
                for value in table.values()
            )
            self._updating.enter_context(self._shadow.updating([one.tensor for one in held], declared_noise=narrower))

    def after_update(self) -> None:
        self._updating.close()

    def after_step(self) -> None:
        step, theirs = self.step, self._adoption.steps.get(self.step.number, Step(0))
        self._rates |= {settings["lr"] for settings in step.settings.values() if "lr" in settings}
        for kind, table in step.tables.items():
            for name, value in table.items():
                if kind == AFTER:
                    self.results[str(Quantity(step.number, UPDATE, name))] = self._change(name, BEFORE, AFTER)
                elif kind.startswith(AVERAGE):
                    start = kind.replace(AVERAGE, AVERAGE_BEFORE)
                    start = start if name in step.tables.get(start, {}) else BEFORE
                    self.results[str(Quantity(step.number, kind, name))] = self._change(name, start, kind)
                elif kind == LOSS:
                    self.results[str(Quantity(step.number, kind, name))] = self._loss(value)
                elif kind.startswith(STATE) and isinstance(value, Twinned):
                    self.results[str(Quantity(step.number, kind, name))] = replace(value, slack=self._slack(name))
                elif kind.startswith((GRADIENT, STATE, BUFFER)):
                    self.results[str(Quantity(step.number, kind, name))] = value
        step.tables[AFTER] = {name: step.tables[AFTER][name] for name in step.table(COPY)}
        step.tables = {
            kind: {name: value.real for name, value in step.table(kind).items()}
            for kind in (BEFORE, AFTER, COPY, UNCLIPPED)
        }
        for kind, tensors in (
            (AFTER, self.weights.of_model()),
            (AFTER, self.weights.held),
            (BUFFER, self.weights.buffers()),
            *((numbered(AVERAGE, number), average) for number, average in enumerate(self.averages)),
        ):
            for name, tensor in tensors.items():
                self._adopt(tensor, theirs.table(kind).get(name))

    def _adopt(self, tensor: torch.Tensor, value: Any, scale: float = 1.0) -> bool:
        if not (torch.is_tensor(value) and is_plain(tensor) and value.shape == tensor.shape and value.isfinite().all()):
            return False
        value = value if scale == 1 else value * scale
        # Going through `data` keeps this from autograd, which counts the writes to what it has saved.
        tensor.data.copy_(value)
        if self._shadow is not None and tensor.is_floating_point():
            for twin in self._shadow.twins.writable(tensor):
                twin.copy_(value)
        return True

    def _change(self, name: str, *kinds: str) -> Twinned:
        """That of a weight or its average. The error is mostly the new value's rounding, so small weights show most."""
        before, after = (self.step.tables[kind][name] for kind in kinds)
        twins = [new - old for new, old in zip(after.twins, before.twins, strict=True)]
        wide = torch.promote_types(after.real.dtype, torch.float32)
        real = after.real.to(wide) - before.real.to(wide)
        if not (after.real.is_floating_point() and 0 < (typical := size_of(twins[0]).rms) < float("inf")):
            return Twinned(real, twins)
        weight = 1 / (1 + before.twins[0].abs() / (_SMALL_WEIGHT * typical))
        if (squares := self._unadopted.get(name)) is not None and squares.any():
            # Adam divides by the gradient's size, and so magnifies the rounding of each element that has a small one.
            weight *= (squares / squares.mean()).sqrt().clamp(max=1).where(squares > 0, 1.0)
        return Twinned(real, twins, weight=weight / size_of(weight).rms, slack=self._slack(name))

    def _slack(self, name: str) -> float:
        """A kernel that takes its decay rates in float32 loses digits when it subtracts them from 1."""
        settings = self.step.settings.get(name, {})
        rates = [*settings.get("betas", ()), settings.get("alpha", 0), settings.get("rho", 0)]
        return 2 * rounding_unit(torch.float32) / (1 - max((rate for rate in rates if rate < 1), default=0))

    def _loss(self, loss: Twinned) -> Twinned:
        """A loss that was added up as Python numbers is taken to err as much as the worst of its terms."""
        if isinstance(loss.real, torch.Tensor):
            return loss if loss.real.numel() != 1 else Twinned(loss.real.view(()), [t.view(()) for t in loss.twins])
        numbers = self._shadow.numbers if self._shadow else {}
        if loss.real in numbers or self._shadow is None:
            return loss
        terms = [[twin / real - 1 for twin in twins] for real, twins in numbers.items() if real and abs(real) < 1e300]
        worst = max(terms, key=lambda errors: max(map(abs, errors)), default=[0.0] * self._shadow.twins.count)
        return Twinned(loss.real, [torch.tensor(loss.real * (1 + error), dtype=torch.float64) for error in worst])
