"""Sums up the examples of one item, or of all its stages, and decides whether they showed anything."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from parity.checks.layers import NO_LAYERS, LayerVerdict, would_help
from parity.checks.trial import Trial
from parity.common import margins
from parity.diagnosis import pictures
from parity.examples.variations import ENGINE, FEATURES, conditions
from parity.results.coverage import account_for
from parity.results.parts import Comparison
from parity.results.result import Result
from parity.results.text import listing, percent
from parity.search.floors import Floors
from parity.search.gaps import Gaps
from parity.search.reach import Reach
from parity.search.remarks import Remarks
from parity.suite.case import ON_REQUEST, TRAINING, Case

_AGAINST_THE_REFERENCE = ("forward", "backward", "decode", "generate", "batch", *TRAINING)
_NOTHING_SHOWN = {
    "forward": "the reference's outputs hold no tensor that differs from zero by more than its noise",
    "backward": "no input or parameter of the reference gets a gradient that differs from zero by more than its noise",
    "replicas": "no tensor that several ranks hold is both other than zeros and the same from run to run",
    "round_trip": "the reference has no weights to read back",
    "decode": "no example had two or more tokens and an output other than zeros",
    "generate": "no token was generated",
    "batch": "no example had two or more rows, with an output other than zeros for each",
    "training": "no step had a loss, a gradient or an update that differs from zero by more than its noise",
    "resume": "no step after loading had a loss, a gradient or an update that differs from zero by more than its noise",
}
_MOST_BOUNDARIES, _MOST_SPANS = 40, 100


class Summary:
    def __init__(
        self, case: Case, checks: tuple[str, ...], max_floor: float | None, tries_layers: bool, is_half: bool
    ) -> None:
        """`tries_layers` says that layers count even where the floor is low without them."""
        self.checks = checks
        # The case is not kept: that of a streamed stage holds a block's weights, and the summary outlives the stage.
        self._asked_checks, self._insists_on_layers = case.checks or (), case.layers
        self._asked_floor = min(filter(None, (case.max_floor, max_floor)), default=None)
        is_half |= any(dtype and dtype.itemsize == 2 for dtype in (case.noise.autocast, case.noise.arithmetic))
        self._max_floor = self._asked_floor or (margins.HALF_PRECISION_FLOOR if is_half else 1.0)
        self._layered, self._plain = Floors(with_layers=True), Floors(with_layers=False)
        self._tries_layers = self._needs_layers = tries_layers
        self._features: set[str] = set()
        self._layers: dict[str, Any] = {}
        self._engine_floors: dict[str, float] = {}
        """The floor under each of an engine's other settings, in words, which the sharpest one would hide."""
        self._no_layers = ""
        self._quantization: dict[str, Any] = {}
        self.remarks, self.gaps, self.reach = Remarks(case), Gaps(), Reach()

    @property
    def _floors(self) -> Floors:
        """An odd example may call for layers where the others are sharp without. Its spans then set no floor."""
        return self._layered if self._needs_layers else self._plain

    def add(self, trial: Trial) -> None:
        self.remarks.add(trial)
        self.gaps.add(trial)
        if trial.mismatches:
            return
        self.reach.add(trial)
        self._layered.add(trial)
        if not self._tries_layers:
            self._plain.add(trial)
            self._needs_layers = would_help(trial.runner, list(self._plain.tensors.values()))
        self._features |= {*trial.job.variation}
        if ENGINE.intersection(trial.job.variation):
            layers = [c for c in trial.verdict.comparisons if c.check == "layers"] or trial.verdict.comparisons
            self._add_engine_floor(conditions(trial.job.variation), max((c.allowed or 0 for c in layers), default=0))
        if trial.layers is not None:
            self._no_layers = trial.layers.why_not or self._no_layers
            if trial.layers.paired + bool(trial.layers.pairs) > self._layers.get("paired", -1) + 1:
                self._layers = _facts_of(trial.layers)
        if trial.layers or not self._quantization.get("layers_that_lose_most"):
            found = trial.quantization
            self._quantization = max(found, self._quantization, key=lambda facts: (len(facts), facts.get("tokens", 0)))

    def _add_engine_floor(self, when: str, floor: float) -> None:
        self._engine_floors[when] = min(max(floor, self._engine_floors.get(when, 0.0)), 1.0)

    def measure_floors(self) -> None:
        """This runs the reference, so it is only for an item whose examples have all passed."""
        self._floors.measure()

    @property
    def tensors(self) -> dict[tuple[str, str], Comparison]:
        return self._floors.tensors

    @property
    def floor(self) -> float:
        return min(max((tensor.allowed or 0.0 for tensor in self._with_a_floor(self.tensors.values())), default=0.0), 1)

    def _with_a_floor(self, tensors: Iterable[Comparison]) -> list[Comparison]:
        return [tensor for tensor in tensors if self._floors.has_floor(tensor) and not self._apart(tensor)]

    def _apart(self, tensor: Comparison) -> str | None:
        """Some runs are judged at the model's end only. Their floor is stated apart, lest it hide what layers show."""
        if not self._floors.places:
            return None
        is_further_run = tensor.key.role == "grad" and bool(tensor.key.part)
        return tensor.check if tensor.check in ON_REQUEST else "The run on a scaled loss" if is_further_run else None

    def sharpen(self, wider: Floors, least: float) -> None:
        """Take in a run in float32. That cannot make up for a tested dtype in which zeros would have passed."""
        before = self.floor
        if not self._why_nothing_shown():
            self._floors.sharpen(wider, least)
        if self.floor < before:
            why = f"In the tested dtype an error of {percent(before)} could have gone unnoticed"
            self.remarks.extend(
                [f"{why}, so an example also ran in float32. The floor is that of the logic it showed."]
            )

    def forget_trials(self) -> None:
        self._layered.forget_trials()
        self._plain.forget_trials()

    def absorb(self, stage: Self) -> None:
        """Take in a later stage of the same streamed model."""
        self.remarks.absorb(stage.remarks)
        self.gaps.extend(stage.gaps)
        self.reach.absorb(stage.reach)
        self._needs_layers |= stage._needs_layers
        self._features |= stage._features
        for when, floor in stage._engine_floors.items():
            self._add_engine_floor(when, floor)
        for floors in (self._layered, self._plain):
            floors.absorb(stage._floors)
        self._no_layers = stage._no_layers or self._no_layers
        if stage._needs_layers and stage._layers:
            layers = {
                name: self._layers[name] + facts if self._layers else facts for name, facts in stage._layers.items()
            }
            self._layers = layers | {"spans": layers["spans"][:_MOST_SPANS]}

    def completed(self, outcome: Result) -> Result:
        """`outcome` counts as passed if no example failed. This adds all that the examples have shown, or left out."""
        result = replace(
            outcome, notes=[*self.remarks.sentences(), *outcome.notes], not_checked={**outcome.not_checked}
        )
        if result.passed:
            self._conclude(result)
        account_for(result, self.gaps)
        return result

    def _conclude(self, result: Result) -> None:
        """Every example passed. That is a pass only if it would have noticed a candidate that gives zeros."""
        tensors = list(self._floors.tensors.values())
        result.checks = self._informative_checks
        result.not_checked |= {check: _NOTHING_SHOWN[check] for check in self.checks if check not in result.checks}
        self._describe_layers(result)
        describe_cost(result, self._quantization)
        if why := self._why_nothing_shown():
            result.status, result.reason = "inconclusive", why
            return
        result.variations = [feature for feature in FEATURES if feature in self._features]
        self.reach.describe(result)
        result.budget_used = max((tensor.usage or 0.0 for tensor in tensors), default=0.0)
        result.tensors = [tensor for tensor in tensors if tensor.check in self._core_checks]
        silent = [t for t in result.tensors if not t.informative and t.usage is not None and t.check in result.checks]
        # A frozen weight, or one in a skipped step, was due to stay exactly as it was, and did.
        silent = [t for t in silent if not (t.check in TRAINING and t.allowed is None)]
        if unmoved := [tensor.tensor for tensor in silent if tensor.key.role == "update"]:
            result.notes.append(
                f"These show nothing, since the reference moves the weight too little to tell from its rounding: "
                f"{listing(unmoved)}."
            )
        if others := [tensor.tensor for tensor in silent if tensor.tensor not in unmoved]:
            result.notes.append(f"Zero, or no larger than its noise, in every example: {listing(others)}.")
        result.unseen = [tensor.tensor for tensor in silent if self._floors.has_floor(tensor)]
        result.profiles = [*pictures.by_depth(self._floors.boundaries.values()), *pictures.by_step_and_stage(tensors)]
        self._state_floor(result)

    @property
    def _informative_checks(self) -> list[str]:
        return [check for check in self.checks if any(t.informative for t in self.tensors.values() if t.check == check)]

    @property
    def _core_checks(self) -> list[str]:
        return [check for check in self.checks if check in _AGAINST_THE_REFERENCE] or list(self.checks)

    def _why_nothing_shown(self) -> str | None:
        empty = [check for check in self._core_checks if check not in self._informative_checks]
        if empty == self._core_checks or {*empty} & {*self._asked_checks} & {*_AGAINST_THE_REFERENCE}:
            why = _NOTHING_SHOWN[empty[0]]
            return f"Nothing was shown by {empty[0]}: {why}, so a candidate that gives zeros would pass too."
        outputs = [
            t for t in self._floors.tensors.values() if t.check == "forward" and t.tensor in self._floors.must_be_seen
        ]
        if unseen := [output.tensor for output in outputs if not output.informative]:
            return (
                f"Nothing was shown of {listing(unseen)}: in every example it was zero or no larger than its noise, so "
                "a candidate that gives zeros there would pass too. Test a wider dtype or other inputs, or leave it "
                "out with ignore=."
            )
        for check in [check for check in self.checks if check in TRAINING]:
            updates = [t for t in self._floors.tensors.values() if t.check == check and t.key.role == "update"]
            if not any(update.informative for update in updates):
                return _why_no_update(updates)
        if self._insists_on_layers and not self._layers:
            return (
                f"layers=True asks for a verdict layer by layer, but there was nothing to pair: {self._no_layers}. "
                "Map the modules' names with modules=, or leave layers out."
            )
        return None

    def _state_floor(self, result: Result) -> None:
        boundaries = [t for t in self._floors.tensors.values() if t.check == "layers" and self._floors.has_floor(t)]
        result.tensors += sorted(boundaries, key=lambda tensor: -(tensor.allowed or 0))[:_MOST_BOUNDARIES]
        floors = self._with_a_floor(result.tensors)
        for run in sorted(set(filter(None, map(self._apart, result.tensors)))):
            if own := [t.allowed or 0 for t in result.tensors if self._apart(t) == run and self._floors.has_floor(t)]:
                result.notes.append(
                    f"{run} is not judged layer by layer. Its own floor is {percent(min(max(own), 1))}."
                )
        if others := [f"{percent(floor)} {when}" for when, floor in self._engine_floors.items()]:
            result.notes.insert(0, f"The engine's other settings have floors of their own: {'; '.join(others)}.")
        worst = max(floors, key=lambda tensor: tensor.allowed or 0, default=None)
        result.detection_floor = min(worst.allowed or 0.0, 1.0) if worst else 0.0
        scales = [min(t.allowed or 0.0, t.allowed_scale or 1.0) for t in self._with_a_floor(self.tensors.values())]
        result.scale_floor = min(max(scales, default=0.0), result.detection_floor)
        if worst and worst.allowed:
            place = self._floors.places.get(worst.tensor)
            is_elsewhere = place and not worst.tensor.startswith(f"{place}:")
            result.floor_at = f"{place}, at {worst.tensor}" if is_elsewhere else worst.tensor
        if result.detection_floor > self._max_floor:
            limit = "the most that was asked for" if self._asked_floor else "the most for a pass in half precision"
            result.status = "inconclusive"
            result.reason = (
                f"No mismatch was found, but an error of {percent(result.detection_floor)} in {result.floor_at} could "
                f"have gone unnoticed, and {limit} is {percent(self._max_floor)}. Test a wider dtype, or raise the "
                "maximum floor with max_floor= or --max-floor."
            )

    def _describe_layers(self, result: Result) -> None:
        if not self._needs_layers:
            return
        if not (facts := self._layers):
            if self._no_layers not in ("", NO_LAYERS):
                result.notes.append(f"Not judged layer by layer: {self._no_layers}.")
            return
        result.checks.append("layers")
        result.layers = facts
        spans = f" Judged as one: {listing(facts['spans'], 3)}." if facts["spans"] else ""
        result.notes.append(
            f"Judged layer by layer, with {facts['paired']} of {facts['modules']} modules paired.{spans}"
        )
        if not self._floors.places:
            result.notes.append(
                "With hooks the candidate gave other bits, as a compiled, an optimized or a nondeterministic one does. "
                "So its modules passed as they run with hooks, and the floor is still that of the run without."
            )


def describe_cost(result: Result, facts: Mapping[str, Any]) -> None:
    result.quantization = dict(facts)
    if "kl_divergence" in facts:
        result.notes.append(
            f"Against the original weights, on {facts['tokens']} tokens: the KL divergence is "
            f"{facts['kl_divergence']:.3g}, and {percent(facts['top_token_agreement'])} of the top tokens agree."
        )
    if losses := facts.get("layers_that_lose_most"):
        most = ", ".join(f"{name} ({percent(loss)})" for name, loss in losses.items())
        result.notes.append(f"The layers whose outputs lose most to quantization: {most}.")


def _why_no_update(updates: list[Comparison]) -> str:
    if any(update.allowed for update in updates):
        return (
            "Nothing was shown of the updates: in this dtype the reference does not move its weights by more than "
            "their rounding, so an optimizer that does nothing would pass too. Raise the learning rate, or keep "
            "float32 master weights."
        )
    return (
        "Nothing was shown of the updates: the reference did not change a weight in any step that was compared. If a "
        "gradient scaler skipped them all, lower its init_scale or take more steps. Otherwise see that the step "
        "function calls optimizer.step(), with a learning rate above 0."
    )


def _facts_of(layers: LayerVerdict) -> dict[str, Any]:
    forward = [key for key, span in layers.spans.items() if span and not key.is_gradient]
    spans = list(
        dict.fromkeys(
            f"{' + '.join(layers.spans[key])} in {layers.owners[key] or 'the top-level module'}" for key in forward
        )
    )
    return {"paired": layers.paired, "modules": layers.modules, "spans": spans[:_MOST_SPANS]}
