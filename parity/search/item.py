"""One test item: a case on a backend, at a dtype and a point of the suite's grid."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from parity.checks.backend import Backend
from parity.common.dtypes import name_of
from parity.common.errors import as_run_error
from parity.common.paths import Inputs, covers
from parity.common.progress import SLOW_SECONDS
from parity.examples.example import Example, Space
from parity.examples.inputs import draw_inputs, rounded, rounded_inputs
from parity.examples.other_values import other_values
from parity.examples.strides import is_packed, strided_like
from parity.examples.variations import (
    AFTER_LONGER,
    BLANK_WEIGHTS,
    CALL_BETWEEN,
    EARLIER_CALLS,
    FEATURES,
    HARD_VALUES,
    LARGE_INSIDE,
    NO_GRADIENTS,
    OTHER_VALUES,
    POISON,
    REPEATED_CALLS,
    SECOND_CALL,
    TWO_PASSES,
    Variation,
    without,
)
from parity.reference.cache import OracleCache
from parity.reports.files import write_bundle
from parity.results.result import Result
from parity.suite.case import CHECK_NAMES, ON_REQUEST, PASSES, TRAINING, Case
from parity.suite.factories import asks_for
from parity.suite.inputs import Spec
from parity.suite.training import DEFAULT_STEPS
from parity.trace.devices import CPU
from parity.trace.job import Job
from parity.trace.loading import Prebuilt

# Added to an example's seed, this gives the seed of the call before it.
_EARLIER_SEED = 1_000_003
# The same for the batch of each training step. As a multiple of 20, it leaves the scale of the drawn values as it is.
_STEP_SEED = 1_000_020


def print_if_slow(item: Item, news: str, so_far: Result) -> None:
    if so_far.seconds > SLOW_SECONDS:
        print(f"{item.case.name}: {news}", file=sys.stderr, flush=True)


@dataclass(frozen=True, kw_only=True)
class Settings:
    timeout: float
    seed: int = 0
    examples: int | None = None
    max_floor: float | None = None
    replay: Mapping[str, int] | Path | None = None
    """Run only this example, or the one in this bundle."""
    update: bool = False
    """Write recordings anew."""
    replay_folder: Path | None = None
    save_bundle: Callable[[Path, dict[str, bytes]], None] = write_bundle
    command: str | None = None
    """The command that runs this item alone."""
    can_replay: bool = True
    """Whether that command takes `--parity-replay`."""
    shared: OracleCache | None = None
    """The reference's runs for the same case on the suite's other backends."""
    on_step: Callable[[str, str, float | None], None] = lambda name, what, done: None
    """Called as each example or run begins, with the item's name, a few words, and the share of the work done."""
    total: int = 1
    """How many examples a pass takes."""
    on_progress: Callable[[Item, str, Result], None] = print_if_slow
    """Called at the first mismatch and after each stage of a streamed item, with news and the result so far."""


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
    tries_layers: bool = False
    """Judge layer by layer even where the plain floor is low."""
    batches: Sequence[Inputs] = field(default=(), kw_only=True)
    """The inputs of each training step, if they are given and not drawn."""
    rounded_to: torch.dtype | None = field(default=None, kw_only=True)
    """The dtype that was asked for, if this item only stands in for it with a wider one."""
    has_guessed_dtype: bool = field(default=False, kw_only=True)
    """Nobody asked for `dtype`. It is the one that a stored candidate's results were saved in."""
    full_precision: Sequence[str] = field(default=(), kw_only=True)
    """The inputs that were found to need their own dtype, where the case does not say which do."""

    @property
    def checks(self) -> tuple[str, ...]:
        default = (
            PASSES if isinstance(self.case.reference, Prebuilt) else {*self.backend.checks} - ON_REQUEST - {*TRAINING}
        )
        asked = default if self.case.checks is None else self.case.checks
        return tuple(check for check in CHECK_NAMES if check in asked and check in self.backend.checks)

    @property
    def is_half_precision(self) -> bool:
        return (self.dtype or self.native_dtype).itemsize == 2

    @property
    def may_keep_dtypes(self) -> bool:
        """Whether to look for inputs that need their full precision."""
        return self.is_half_precision and self.case.keep_dtype is None

    @property
    def always_tries_layers(self) -> bool:
        """Whether layers are judged, and count, even where the floor is low without them."""
        return bool(self.case.layers) or self.tries_layers or self.backend.lists_layers or self.backend.shows_layers

    @property
    def label(self) -> str:
        """The item's id without its file."""
        return self.id.partition("::")[2] or self.id

    @property
    def plain_checks(self) -> tuple[str, ...]:
        return tuple(check for check in self.checks if check not in TRAINING)

    def blank_result(self) -> Result:
        backend = self.backend
        details, emulated = dict(backend.details()), backend.emulated or self.case.emulated
        return Result(
            id=self.id,
            suite=self.suite_name,
            case=self.case.name,
            backend=backend.name,
            backend_label=backend.label,
            dtype=name_of(self.dtype or self.native_dtype),
            device=details.pop("device", "cpu"),
            emulated=bool(emulated),
            emulation=emulated if isinstance(emulated, str) else "",
            options={name: option_text(value) for name, value in self.point.items()},
            details=details,
        )

    def job(self, example: Example, timeout: float, variation: Variation = (), space: Space | None = None) -> Job:
        """The job has those features of `variation` that the case allows and that apply to its inputs and checks."""
        case, checks = self.case, self.plain_checks
        variation = tuple(
            feature for feature in variation if FEATURES[feature][0] in {*case.vary} & {*self.backend.varies}
        )
        if NO_GRADIENTS in variation and {*PASSES} <= {*checks}:
            checks = ("forward",)
        else:
            variation = without(variation, [NO_GRADIENTS])
        if not {LARGE_INSIDE, POISON}.isdisjoint(variation) and "forward" in checks:
            checks = ("forward",)  # Saturated gradients show nothing, and those of ignored values mean nothing.
        else:
            variation = without(variation, [LARGE_INSIDE, POISON])
        if "backward" not in checks:
            incoming = [feature for feature in variation if feature.endswith(" gradients") and feature != NO_GRADIENTS]
            variation = without(variation, [TWO_PASSES, CALL_BETWEEN, *incoming])
        if not (isinstance(case.reference, Prebuilt) and self.backend.runs_modules):
            variation = without(variation, [BLANK_WEIGHTS])
        inputs, specs = self._inputs(example, variation)
        unbounded = tuple(path for path, spec in specs.items() if spec.is_unbounded)
        variation = without(variation, [] if unbounded else HARD_VALUES)
        # A mask, lengths or a table of pages must say which of the drawn values count.
        kinds = {(t.is_floating_point(), path in specs) for path, t in inputs.tensors().items()}
        variation = without(
            variation, [] if (True, True) in kinds and kinds & {(False, True), (False, False)} else [POISON]
        )
        # A scalar has no strides to vary, and a pass must list only what was really tried.
        is_strided = any(not is_packed(tensor) for path, tensor in inputs.tensors().items() if path in specs)
        variation = tuple(feature for feature in variation if is_strided or not feature.endswith(" inputs"))
        earlier = None
        if not {*PASSES} & {*checks}:
            variation = without(variation, REPEATED_CALLS | {OTHER_VALUES})
        elif isinstance(case.inputs, Inputs) and not specs and (SECOND_CALL in variation or OTHER_VALUES in variation):
            earlier = other_values(inputs)
            inputs, earlier = (earlier, inputs) if OTHER_VALUES in variation else (inputs, earlier)
            earlier = earlier if SECOND_CALL in variation else None
        elif EARLIER_CALLS & {*variation}:
            dims = dict(example.dims)
            if space is not None and SECOND_CALL not in variation:
                dims = space.resized(example, self.free_dims(example.dims), larger=AFTER_LONGER in variation)
            if dims == example.dims:
                variation = tuple(SECOND_CALL if feature in EARLIER_CALLS else feature for feature in variation)
            earlier = self._inputs(Example(dims, example.seed + _EARLIER_SEED), ())[0]
        return Job(
            case=case,
            options=self._options(example),
            seed=example.seed,
            dtype=self.dtype,
            checks=checks,
            timeout=timeout * (1 + len(REPEATED_CALLS.intersection(variation))),
            inputs=inputs,
            padding=tuple(path for path, spec in specs.items() if spec.kind == "padding_mask"),
            variation=variation,
            earlier=earlier,
            unbounded=unbounded,
            specs=specs,
            rounded_to=self.rounded_to,
            extremes=partial(self._extremes, example, space) if space and self.backend.builds_once else None,
        )

    def free_dims(self, names: Iterable[str]) -> list[str]:
        """A dim that a factory asks for is built into the model."""
        return [n for n in names if not (asks_for(self.case.reference, n) or asks_for(self.case.candidate, n))]

    def _extremes(self, example: Example, space: Space) -> tuple[Inputs, Inputs]:
        fixed = {name: size for name, size in example.dims.items() if name not in self.free_dims(example.dims)}
        smallest, largest = (Example(space.pick(itemgetter(end), fixed), example.seed) for end in (0, -1))
        return self._inputs(smallest, ())[0], self._inputs(largest, ())[0]

    def training_job(self, example: Example, timeout: float, check: str) -> Job:
        """Each step has a batch of its own, of the same sizes. Given batches are gone through in turn."""
        assert self.case.training is not None
        count = self.case.training.steps or (len(self.batches) if len(self.batches) > 1 else DEFAULT_STEPS)
        if self.batches:
            batches = [
                rounded_inputs(self.batches[n % len(self.batches)], self.dtype, self._kept) for n in range(count)
            ]
        else:
            seeds = [(example.seed + n * _STEP_SEED) % 2**32 for n in range(count)]
            batches = [self._inputs(Example(example.dims, seed), ())[0] for seed in seeds]
        return Job(
            case=self.case,
            options=self._options(example),
            seed=example.seed,
            dtype=self.dtype,
            checks=(check,),
            timeout=timeout,
            inputs=batches[0],
            later_inputs=tuple(batches[1:]),
            rounded_to=self.rounded_to,
        )

    def unrounded_inputs(self, example: Example) -> Inputs:
        return replace(self, full_precision=["input"])._inputs(example, ())[0]

    @property
    def _kept(self) -> Sequence[str]:
        return self.full_precision if self.case.keep_dtype is None else self.case.keep_dtype

    def _options(self, example: Example) -> dict[str, Any]:
        return {**self.backend.sizes, **self.point, **example.dims}

    def _inputs(self, example: Example, variation: Variation) -> tuple[Inputs, dict[str, Spec]]:
        alike = self.backend.crowds_tokens and example.seed % 4 == 3
        provided = {**self._options(example), "dtype": self.dtype, "device": CPU}
        try:
            inputs, specs = draw_inputs(self.case.inputs, provided, example.seed, alike, variation)
        except BaseException as error:
            raise as_run_error(error, "Drawing the inputs") from None

        def cast_if_drawn(path: str, tensor: torch.Tensor) -> torch.Tensor:
            dtype = self.dtype or self.native_dtype
            dtype = torch.promote_types(dtype, torch.float32) if covers(self._kept, path) else dtype
            return (
                strided_like(values, tensor)
                if path in specs and (values := rounded(tensor, dtype)) is not tensor
                else tensor
            )

        return rounded_inputs(inputs.map(cast_if_drawn) if specs else inputs, self.dtype, self._kept), specs


class SingleItem(Item):
    """It draws no examples, and judges what it was given by itself."""

    def run(self, settings: Settings) -> Result:
        raise NotImplementedError


def option_text(value: object) -> str:
    """A grid value in test ids, which must be the same in every process."""
    text = getattr(value, "__name__", None) or name_of(value)
    return type(value).__name__ if " at 0x" in text else text
