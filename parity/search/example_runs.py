"""Judges one example under its variations, and finds out which features a refusal or a mismatch depends on."""

import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from parity.checks.first_run import start_runner
from parity.checks.given_weights import halved_weights, own_vectors, with_weights
from parity.checks.input_precision import needing_full_precision
from parity.checks.layers import would_help
from parity.checks.trial import Trial
from parity.checks.triggers import NothingToTry
from parity.common.errors import RunError, Skip
from parity.common.garbage import quick_collections
from parity.common.limits import require_within
from parity.examples.example import Example, Space
from parity.examples.variations import (
    AIMED,
    ENGINE,
    FEATURES,
    HARSH,
    NO_GRADIENTS,
    OTHER_VALUES,
    REPEATED_CALLS,
    TWO_PASSES,
    Variation,
    conditions,
    without,
)
from parity.results.coverage import Gap
from parity.results.text import listing
from parity.search.item import Item, Settings
from parity.search.replay import Replay
from parity.suite.case import PASSES, TRAINING, StateDict
from parity.trace.job import Job

# The smallest example may be too small to pair anything by value.
_MOST_IDLE_TRIES = 3


class _CallsOnce(Exception):
    """The backend made none of the job's earlier calls."""


class ExampleRuns:
    def __init__(self, item: Item, settings: Settings, space: Space) -> None:
        self._item, self._settings, self._space = item, settings, space
        self._refused: set[str] = set()
        self._collections = contextlib.ExitStack()
        self.is_large = self._has_layers = self._has_chosen_dtypes = False
        self._tried_layers, self._looks_beyond = 0, True
        self.notes: dict[str, str] = {}
        """What could not be tried, and why."""
        self.gaps: dict[str, Gap] = {}
        """The features that the candidate has refused."""

    def close(self) -> None:
        self._collections.close()
        if self.is_large:
            gc.collect()

    def of(self, example: Example, variations: Sequence[Variation], stored: Replay | None = None) -> Iterator[Trial]:
        """A judged trial for each distinct variation. Features that a side refuses with an exception are left out."""
        self._choose_input_dtypes(example)
        done: set[Variation] = set()
        for variation in variations if self._item.plain_checks else ():
            job = self._job(example, without(variation, self._refused))
            if job.variation not in done and AIMED & {*variation} <= {*job.variation}:
                # Decoding, reading weights back and judging layers are done once for each example.
                if later := bool(done):
                    job = replace(job, checks=tuple(check for check in job.checks if check in PASSES) or job.checks)
                done.add(job.variation)
                layers = not later or not ENGINE.isdisjoint(job.variation)
                with contextlib.suppress(NothingToTry):
                    yield self._tolerantly(example, stored.applied_to(job) if stored else job, stored is None, layers)
        for check in [check for check in self._item.checks if check in TRAINING]:
            self._make_room()
            job = replace(
                self._item.training_job(example, self._settings.timeout, check), looks_beyond=self._looks_beyond
            )
            trial = self._judged(job if stored is None else stored.applied_to(job))
            self._looks_beyond &= bool(trial.mismatches)
            yield trial
            del trial

    def _choose_input_dtypes(self, example: Example) -> None:
        """Once for the item, so that a candidate gets each input in the same dtype every time."""
        item = self._item
        if self._has_chosen_dtypes or not item.may_keep_dtypes:
            return
        self._has_chosen_dtypes, example = True, Example(self._space.enlarged(example).dims, 0)
        with contextlib.suppress(RunError, Skip):
            job = item.job(example, self._settings.timeout)
            if kept := needing_full_precision(item.backend, job, item.unrounded_inputs(example)):
                self._item = replace(item, full_precision=kept)
                self.notes["dtypes"] = (
                    f"Kept in full precision, since the reference takes it so and rounding would change its result: "
                    f"{listing(kept)}."
                )

    def judged(self, example: Example, variation: Variation) -> Trial:
        return self._judged(self._job(example, variation))

    def simplest(self, example: Example, failed: Trial) -> Trial:
        """The same mismatch with as few features as it needs."""
        for dropped in [failed.job.variation, *([feature] for feature in failed.job.variation)]:
            if (fewer := without(failed.job.variation, dropped)) != failed.job.variation and (
                fewer or dropped == failed.job.variation
            ):
                with contextlib.suppress(RunError, Skip):
                    trial = self.judged(example, fewer)
                    failed = trial if trial.mismatches else failed
        return failed

    def _job(self, example: Example, variation: Variation) -> Job:
        self._make_room()
        return self._item.job(example, self._settings.timeout, variation, self._space)

    def _make_room(self) -> None:
        backend = self._item.backend
        size = backend.sizes.get("world_size", 1)
        require_within("ranks", size, f"The backend {backend.label} has {size:,} ranks", "Use fewer")
        if self.is_large:
            self._collections.enter_context(quick_collections())

    def _wants_layers(self, trial: Trial) -> bool:
        asked = self._item.case.layers
        if asked is False or not {*PASSES, *TRAINING} & {*trial.job.checks}:
            return False
        # Such inputs hide what a module's error does further on, which is what tells it from a moved boundary.
        if HARSH.intersection(trial.job.variation):
            return False
        hopeless = self._tried_layers >= _MOST_IDLE_TRIES and not self._has_layers
        helps = self._item.always_tries_layers or would_help(trial.runner, trial.verdict.comparisons)
        return asked or (helps and not hopeless)

    def _judged(self, job: Job, layers: bool = True) -> Trial:
        backend = self._item.backend
        trial = Trial(start_runner(backend, job, self._settings.shared), backend.compare)
        self.is_large = trial.runner.is_large
        with contextlib.closing(trial.runner):
            observed = trial.runner.observe()
            if job.earlier is not None and observed[0].calls == 1:
                raise _CallsOnce
            trial.judge(observed)
            if layers and not trial.mismatches and self._wants_layers(trial):
                self._has_layers |= bool(trial.judge_layers().pairs)
                self._tried_layers += 1
        return trial

    def _tolerantly(self, example: Example, job: Job, drawn: bool, layers: bool) -> Trial:
        try:
            trial = self._judged(job, layers)
            if trial.mismatches and trial.job.changed_weights and (why := _why_weights_are_fixed(trial)):
                self.notes["weights"] = f"No other weights were tried, since {why}."
                case = replace(self._item.case, vary=[kind for kind in self._item.case.vary if kind != "weights"])
                self._item = replace(self._item, case=case)
                return self._tolerantly(example, self._job(example, job.variation), drawn, layers)
            return trial
        except _CallsOnce:
            self._refused |= REPEATED_CALLS | {OTHER_VALUES}
            self.notes["calls"] = "No second call was tried, since this backend calls each candidate only once."
            return self._tolerantly(example, self._job(example, without(job.variation, self._refused)), drawn, layers)
        except RunError as error:
            if self._item.full_precision and error.shrinkable and not job.variation:
                # The candidate may take all its inputs in one dtype.
                kept, self._item = listing(self._item.full_precision), replace(self._item, full_precision=())
                self.gaps["dtypes"] = Gap.unavailable(f"{kept} in full precision", f"it is refused ({error.reason})")
                del self.notes["dtypes"]
                return self._tolerantly(example, self._job(example, ()), drawn, layers)
            if not (drawn and error.shrinkable and job.variation):
                raise
        trial = self.judged(example, ())
        for feature in job.variation:
            if trial.mismatches:
                break
            try:
                trial = self.judged(example, (*trial.job.variation, feature))
            except _CallsOnce:
                continue
            except RunError as error:
                self._note_refusal(feature, error)
        return trial

    def _note_refusal(self, feature: str, error: RunError) -> None:
        by_candidate = not error.of_reference
        if not error.shrinkable or (by_candidate and not _is_refusal(feature, error)):
            reason = f"{error.reason.rstrip('.')}, {conditions((feature,))}."
            if error.shrinkable and feature not in (TWO_PASSES, NO_GRADIENTS):
                reason += " If it is not meant for that, have it raise a ValueError of its own there, or narrow vary=."
            raise RunError(reason, error.detail, error.shrinkable)
        if by_candidate:
            why = f"it refuses them ({error.reason.rstrip('.')})"
            self.gaps.setdefault(feature, Gap.unavailable(f"calls {FEATURES[feature][1]}", why))
        else:
            self.notes.setdefault(feature, f"Nothing was compared {FEATURES[feature][1]}. {error.reason}")
        if by_candidate or feature == NO_GRADIENTS:
            self._refused.add(feature)


def _why_weights_are_fixed(trial: Trial) -> str | None:
    """A sound candidate may have copied or folded its weights when it was made, and so cannot follow a change."""

    def fails_with(weights: Mapping[str, StateDict]) -> bool:
        control = trial.variant(changed_weights=weights, output_grads={})
        return not all(comparison.passed for comparison in control.judge())

    if fails_with({}):
        return None
    if names := own_vectors(trial.job):
        return f"the two sides then differ, and the candidate may have the old values in its {listing(names, 3)}"
    if (halved := halved_weights(trial.job)) and fails_with(with_weights(trial.job, halved).changed_weights):
        return "the candidate does not follow a change of its weights, as if it had copied them"
    return None


def _is_refusal(feature: str, error: RunError) -> bool:
    """A candidate that turns an input down on purpose has told no lie. One that crashes on it is broken."""
    if feature == TWO_PASSES:  # The same call made twice is no other input.
        return False
    if feature == NO_GRADIENTS:
        return "grad" in error.reason.lower()
    return error.refuses == "input" or (error.refuses == "layout" and FEATURES[feature][0] == "strides")
