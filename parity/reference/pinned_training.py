"""The reference's training loop. It adopts the candidate's gradients before each update, and its weights after it.

So each step starts from the same weights on both sides, and each update from the same gradients. Errors cannot pile up,
and Adam cannot turn a difference in rounding noise into one of a full step.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from parity.common import margins
from parity.common.dtypes import rounding_unit
from parity.common.keys import BOUNDARIES, Key
from parity.reference.expectations import Twinned
from parity.reference.norms import size_of
from parity.reference.shadow import Shadow
from parity.trace.model import is_plain
from parity.trace.pins import Pins
from parity.trace.trace import Trace
from parity.trace.training.steps import RATE, start_of
from parity.trace.training.trainer import Held, Trainer


class ReferenceTrainer(Trainer):
    def __init__(self, *args: Any, shadow: Shadow | None, pins: Pins, noisy: Callable[[], Any]) -> None:
        """`noisy` gives the context in which a step makes the rounding errors that the case has declared."""
        super().__init__(*args)
        self._shadow, self._pins, self._noisy = shadow, pins, noisy
        self._updating = contextlib.ExitStack()
        self._rates: set[float] = set()
        self._unadopted: dict[str, torch.Tensor] = {}
        """For each weight whose gradient the candidate did not show, the sum of its squares so far."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._shadow is not None:
            self._shadow.numbers.clear()
        with self._noisy(), self._updating:
            return function(*args, **kwargs)

    def before_update(self, held: list[Held], scale: float) -> None:
        step, pins = self.step, self._pins
        self._updating.close()
        if (stepped := pins.skipped_steps.get(step.number)) is not None:
            step.stepped, skipped = bool(stepped), {one.name: one for one in held if one.name not in stepped}
            for key in [key for key in self.trace.having("grad", step=step.number) if key.path in skipped]:
                del self.trace[key]
            for one in skipped.values():  # torch's optimizers leave out a weight that has no gradient.
                one.tensor.grad = None
            if not (held := [one for one in held if one.name in stepped]):
                return
        for name, tensor, group in held:
            key = Key("grad", name, call=self.gradients_seen(name) - 1, step=step.number)
            if tensor.grad is not None and not self._adopt(tensor.grad, pins.values.get(key), scale):
                self._unadopted[name] = self.trace[key].twins[0].abs().square() + self._unadopted.get(name, 0)
            settings = {part: Key("setting", name, step=step.number, part=part) for part in group}
            changes = {part: pins.settings[key] for part, key in settings.items() if key in pins.settings}
            # Some loops advance their scheduler in a step that the scaler skips, and some do not.
            rate = pins.values.get(Key("setting", name, step=step.number, part=RATE))
            if rate in self._rates and min(pins.skipped_steps, default=step.number) < step.number:
                changes.setdefault(RATE, rate)
            self._updating.callback(group.update, {part: group[part] for part in changes})
            group.update(changes)
        if self._shadow is not None:
            ours = min(one.tensor.element_size() for one in held)
            theirs = pins.values.having("state", step=step.number).values()
            narrower = any(torch.is_tensor(value) and value.element_size() < ours for value in theirs)
            self._updating.enter_context(self._shadow.updating([one.tensor for one in held], declared_noise=narrower))

    def after_update(self) -> None:
        self._updating.close()

    def after_step(self) -> None:
        """Turn the step's records into what is expected, and then go on from the candidate's weights and buffers."""
        number = self.step.number
        self._rates |= {settings[RATE] for settings in self.step.settings.values() if RATE in settings}
        records = Trace({key: self.trace.pop(key) for key in self.trace.without(*BOUNDARIES) if key.step == number})
        for key, value in records.without("average_before").items():
            if key.role in ("after", "average"):
                changed = key.to("update") if key.role == "after" else key
                self.trace[changed] = self._change(key.path, records[start_of(key, records)], value)
            elif key.role == "loss":
                self.trace[key] = self._loss(value)
            elif key.role == "state" and isinstance(value, Twinned):
                self.trace[key] = replace(value, slack=self._slack(key.path))
            elif key.role in ("grad", "state", "buffer"):
                self.trace[key] = value
            # These only explain a failure, which takes no twins.
            if key.role in ("before", "copy", "unclipped") or (key.role == "after" and key.to("copy") in records):
                self.trace[key] = value.real
        held = Trace()
        held.add("buffer", self.weights.buffers(), step=number)
        for call, average in enumerate(self.averages):
            held.add("average", average, step=number, call=call)
        weights = (*self.weights.of_model().items(), *self.weights.held.items())
        for key, tensor in (*((Key("after", name, step=number), weight) for name, weight in weights), *held.items()):
            self._adopt(tensor, self._pins.values.get(key))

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

    def _change(self, name: str, before: Twinned, after: Twinned) -> Twinned:
        """That of a weight or its average. The error is mostly the new value's rounding, so small weights show most."""
        twins = [new - old for new, old in zip(after.twins, before.twins, strict=True)]
        wide = torch.promote_types(after.real.dtype, torch.float32)
        real = after.real.to(wide) - before.real.to(wide)
        if not (after.real.is_floating_point() and 0 < (typical := size_of(twins[0]).rms) < float("inf")):
            return Twinned(real, twins)
        weight = 1 / (1 + before.twins[0].abs() / (margins.SMALL_WEIGHT * typical))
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
