"""Everything that a backend needs to run one example."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from parity.common.paths import Inputs
from parity.examples.inputs import rounded_inputs
from parity.examples.variations import (
    AIMED,
    HARD_VALUES,
    HOLES,
    LARGE_INSIDE,
    LEFT_PADDING,
    RARE_BRANCHES,
    REPEATED_CALLS,
    Variation,
    without,
)
from parity.suite.case import TRAINING, Case, StateDict
from parity.suite.inputs import Spec


@dataclass(frozen=True, kw_only=True)
class Job:
    """One example, ready to run. It pickles, so that it can be sent to local workers."""

    case: Case
    options: Mapping[str, Any]
    """The dims, the grid options and the backend's sizes."""
    seed: int
    dtype: torch.dtype | None
    checks: tuple[str, ...]
    timeout: float
    """Seconds that one phase of the candidate may take: the user's limit, once for each call that the job makes."""
    inputs: Inputs
    """Already rounded to `dtype`, like `weights` and `output_grads`."""
    weights: StateDict = field(default_factory=dict)
    """The reference's weights, by its own names."""
    output_grads: StateDict = field(default_factory=dict)
    """The gradient to feed into each output, by path. Empty when there is to be no backward pass."""
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The full shape of each output, input and candidate weight."""
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    """The dtype of each of the reference's results."""
    changed: tuple[str, ...] = ()
    """The inputs, weights and buffers that the reference changes in place."""
    padding: tuple[str, ...] = ()
    """The inputs that are padding masks."""
    variation: Variation = ()
    """How this run departs from one plain call."""
    triggers: Mapping[str, str] = field(default_factory=dict)
    """The features that have been applied with the reference's help, each with a sentence on what was changed."""
    changed_weights: Mapping[str, StateDict] = field(default_factory=dict)
    """For each side of given models, the values that stand in for some of its weights during a run."""
    specs: Mapping[str, Spec] = field(default_factory=dict)
    """Those of the inputs that were drawn."""
    is_replayed: bool = False
    """The inputs and weights come from a replay bundle."""
    earlier: Inputs | None = None
    """The inputs of a call that the same candidate gets first, and whose results are not judged."""
    unbounded: tuple[str, ...] = ()
    """The inputs that were drawn with no given scale."""
    constants: tuple[str, ...] = ()
    """The floating inputs by which torch cannot differentiate the reference."""
    uncompared: tuple[str, ...] = ()
    """The tensors that cannot be judged, as patterns: in one stage of a streamed model, or of folded weights."""
    judged_earlier: tuple[str, ...] = ()
    """The modules whose inputs an earlier stage of a streamed model has judged."""
    reference_device: str | None = None
    """Where the reference is moved for its runs. With None it stays where its factory put it."""
    cast_buffers: bool = False
    rounded_to: torch.dtype | None = None
    """Given weights are rounded to this narrower dtype first, since one side may have been stored in it."""
    cached_reference: bool = False
    """The reference factory returns the same object each time, so a private one must be copied."""
    attempt: int = 0
    """Another attempt has the same values but other random streams, which shows a candidate that draws from them."""
    probe: bool = False
    """Record the candidate's discrete choices and the dtypes that it computes in."""
    hooked: bool = False
    """Record what goes into and out of each module, for the verdict layer by layer."""
    later_inputs: tuple[Inputs, ...] = ()
    """The batches of the training steps after the first."""
    extremes: Callable[[], tuple[Inputs, Inputs]] | None = None
    """For a backend that builds once, this draws the smallest and the largest inputs that the same model can get."""
    save_to: str | None = None
    """The folder in which training is to stop and save, in the check `resume`."""
    load_from: str | None = None
    """The folder from which it is to go on."""
    damping: float | None = None
    """In training, a factor on the gradient of every loss, to take the gradients below or above a clipping limit."""
    loss_scale: float | None = None
    """The scale that a `GradScaler` is set to in each step, in place of one at which the gradients overflow."""
    late_gradients: bool = False
    """Take the candidate's gradients as its optimizer leaves them, for one that reduces or clips inside its step."""
    displaces_averages: bool = False
    """Before each step the averages of the weights are halved, so that even a slow one has far to move."""
    may_be_idle: bool = False
    """The model itself can leave the `idle_weights` without a gradient."""
    idle_weights: tuple[str, ...] = ()
    """The weights that get no gradient in the second step."""
    forecast: int = 0
    """After training, for so many further steps the schedulers are stepped on their own."""
    looks_beyond: bool = False
    """Whether to compare what the steps do not reach, such as later rates. One example of an item is enough."""

    @property
    def is_training(self) -> bool:
        return any(check in TRAINING for check in self.checks)

    @property
    def is_given(self) -> bool:
        """Whether the two sides were handed to `check`, each with its own weights, and not built by factories."""
        return isinstance(self.case.inputs, Inputs)

    @property
    def mode(self) -> bool | None:
        """Whether modules are put in training mode. A training loop gets them as they are, unless the case says so."""
        return self.case.train or (None if self.is_training else False)

    @property
    def has_gradients(self) -> bool:
        return "backward" in self.checks or self.is_training

    @property
    def steps_before_saving(self) -> int:
        """Two steps or more are left where possible, since a scheduler that starts anew shows only in the second."""
        return max(1, len(self.later_inputs) // 2)

    def in_dtype(self, dtype: torch.dtype | None) -> "Job":
        """The same values in another dtype."""
        return replace(
            self,
            dtype=dtype,
            inputs=rounded_inputs(self.inputs, dtype),
            earlier=self.earlier and rounded_inputs(self.earlier, dtype),
            later_inputs=tuple(rounded_inputs(batch, dtype) for batch in self.later_inputs),
        )

    def without_earlier_calls(self) -> "Job":
        return replace(self, earlier=None, variation=without(self.variation, REPEATED_CALLS))

    @property
    def has_hard_values(self) -> bool:
        return not (HARD_VALUES | {LARGE_INSIDE, RARE_BRANCHES}).isdisjoint(self.variation)

    @property
    def may_be_undefined(self) -> bool:
        """Whether the reference may give NaN by no fault of its own, as attention does for a row that is all masked."""
        return not (HARD_VALUES | AIMED | {LEFT_PADDING, HOLES}).isdisjoint(self.variation)
