"""Names the first step and the stage in which training goes wrong, and the factor if there is one."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from parity.checks.beyond_steps import was_clipped
from parity.checks.trial import Trial
from parity.common.errors import RunError, Skip
from parity.common.keys import Key
from parity.diagnosis.reruns import wrong_values
from parity.matching.pair import Pair
from parity.reference.norms import size_of
from parity.results.parts import Comparison, Finding
from parity.results.text import listing, percent, ranks_text
from parity.verdict.hyperparameters import differences

_OWN_STAGES = ("no_step", "not_restored", "setting", "schedule", "idle")


def training_findings(trial: Trial) -> Iterator[Finding]:
    wrong: dict[int, dict[str, list[Comparison]]] = {}
    for comparison in trial.mismatches:
        stage = comparison.problem if comparison.problem in _OWN_STAGES else comparison.key.role
        wrong.setdefault(comparison.key.step or 1, {}).setdefault(str(stage), []).append(comparison)
    number = min(wrong)
    yield from _FirstWrongStep(trial, number, wrong[number]).findings()


class _FirstWrongStep:
    def __init__(self, trial: Trial, number: int, wrong: dict[str, list[Comparison]]) -> None:
        self._trial, self._number, self._wrong = trial, number, wrong
        self._seen, self._expected = trial.runner.gather(trial.observations), trial.runner.expected
        self._theirs, self._ours = self._seen.steps[number], self._expected.steps[number]
        self._is_resumed = "resume" in trial.job.checks

    def findings(self) -> Iterator[Finding]:
        wrong = self._wrong
        if "not_restored" in wrong:
            names = self._names("not_restored")
            yield Finding(
                "not_restored",
                f"After loading, these are not what was saved: {listing(names)}. See that the checkpoint covers the "
                "model, all that the optimizer function returns, and the random generators that the steps draw from.",
            )
            return
        if "idle" in wrong:
            yield Finding("training_idle", f"As to {listing(self._names('idle'))}: {wrong['idle'][0].detail}")
            return
        untied = {
            n
            for stage in {"grad", "weight"} & {*wrong}
            for n in self._names(stage)
            if self._seen.is_untied(n, self._number)
        }
        for names in [names for names in self._trial.runner.expected.ties if names[0] in untied]:
            yield Finding(
                "untied",
                f"{' and '.join(names)} are tied in the reference but separate in the candidate, so each gets only a "
                "part of the gradient.",
            )
        stages: list[tuple[str, str]] = []
        if "loss" in wrong:
            stages.append(("loss", self._loss()))
        if "grad" in wrong:
            stages.append(self._gradients())
        if "no_step" in wrong:
            why = " Its gradients were not finite." if self._theirs.overflowed else ""
            stages.append(("update", f"the candidate's optimizer never steps.{why}"))
        elif "grad" in wrong and "weight" in wrong:
            pass  # The reference could follow only one rank's gradients, so the others' updates are bound to differ.
        elif "update" in wrong:
            stages.append(("update", self._updates()))
        elif "state" in wrong:
            keys = list(dict.fromkeys(c.key.part.removeprefix(".") for c in wrong["state"]))
            stages.append(
                (
                    "update",
                    f"the optimizer's {listing(keys)} of {self._which('state')} differs.{self._settings('state')}",
                )
            )
        elif "setting" in wrong:
            what = "a hyperparameter leaves the reference's, though by too little for these few updates to show."
            stages.append(("update", f"{what}{self._settings('setting')} Look at the scheduler too, if there is one."))
        elif "schedule" in wrong:
            rate = f"the learning rate of {self._which('schedule')}"
            yield Finding("training_schedule", f"The schedules part later. As to {rate}: {wrong['schedule'][0].detail}")
        if "average" in wrong:
            factor = self._common_factor(pairs) if (pairs := self._pairs("average")) else None
            how = f"is {factor}" if factor else "differs from the reference's"
            stages.append(("average", f"the change in the average of {self._which('average')} {how}."))
        if "copy" in wrong:
            is_stale = any(comparison.problem == "stale" for comparison in wrong["copy"])
            how = "not copied back" if is_stale else "truncated, and not rounded, on their way"
            stages.append(("update", f"the master weights are {how} into {self._which('copy')}."))
        if "buffer" in wrong:
            stages.append(("buffers", f"{listing(self._names('buffer'))} came out otherwise than in the reference."))
        if "weight" in wrong and not untied.issuperset(self._names("weight")):
            stages.append(("replicas", f"the ranks no longer agree about {self._which('weight')}."))
        resumed = f" after resuming from step {self._trial.job.steps_before_saving}" if self._is_resumed else ""
        for index, (stage, text) in enumerate(stages):
            start = f"Also wrong in that step, at the {stage}"
            if not index:
                start = f"Training first goes wrong in step {self._number}{resumed}, at the {stage}"
            yield Finding(f"training_{stage}", f"{start}: {text}")
        if self._is_resumed and {"update", "state", "setting"} & wrong.keys():
            yield Finding(
                "not_restored", "See that the state of the optimizer and of its scheduler is saved and loaded."
            )

    def _names(self, stage: str) -> list[str]:
        return list(dict.fromkeys(comparison.key.path for comparison in self._wrong[stage]))

    def _pairs(self, stage: str) -> list[Pair]:
        paths = {comparison.tensor for comparison in self._wrong[stage]}
        return [pair for pair in wrong_values(self._trial) if pair.path in paths]

    def _which(self, stage: str) -> str:
        names, total = self._names(stage), len(self._expected.trace.having("before", step=self._number))
        return f"all {total} parameters ({listing(names, 2)})" if len(names) == total > 2 else listing(names, 3)

    def _loss(self) -> str:
        if not (pairs := self._pairs("loss")) or pairs[0].actual.numel() != 1:
            return f"{self._wrong['loss'][0].detail.splitlines()[0].rstrip('.')}."
        got, wanted = float(pairs[0].actual), float(pairs[0].expected.truth)
        whole = self._whole_factor(pairs[:1])
        return f"got {got:.6g}, expected {wanted:.6g}." + (f" That is {whole}." if whole else "")

    def _gradients(self) -> tuple[str, str]:
        pairs, which = self._pairs("grad"), self._which("grad")
        if not pairs:
            return "gradient", f"for the gradient of {which}, {self._wrong['grad'][0].detail.rstrip('.')}."
        factor = self._common_factor(pairs)
        size = f"are {factor}" if factor else f"are off by up to {_worst(pairs)}"
        if self._is_clipping(pairs):
            hint = (
                " Ranks or tensors are scaled by different factors, so look at what the norm is taken over."
                if factor is None
                else ""
            )
            return "clipping", f"after clipping, the gradients {size}. This concerns {which}.{hint}"
        return "gradient", f"the gradients {size}. This concerns {which}.{self._cause_of_gradients(pairs)}"

    def _cause_of_gradients(self, pairs: Sequence[Pair]) -> str:
        pair = max(pairs, key=lambda pair: pair.actual.numel())
        for earlier in self._seen.replicas(replace(pair.key, step=self._number - 1))[:1]:
            if torch.is_tensor(earlier.value) and not pair.expected.exceeds(
                pair.expected.error_of(pair.actual - earlier.value) * 0.5
            ):
                return " They still hold those of the step before, so look for a missing zero_grad()."
        first, *others = self._seen.replicas(pair.key)
        for other in () if self._seen.is_untied(pair.key.path, self._number) else others:
            if (
                torch.is_tensor(other.value)
                and torch.is_tensor(first.value)
                and not torch.equal(other.value, first.value)
            ):
                return (
                    f" They differ between {ranks_text(first.ranks)} and {ranks_text(other.ranks)}, so look for a "
                    "reduction over the ranks that is missing."
                )
        return ""

    def _is_clipping(self, pairs: Sequence[Pair]) -> bool:
        """Whether only clipping can account for the gradients, or they were still right before it."""
        if not any(was_clipped(step) and step.shrinks_evenly for step in (self._ours, *self._theirs.parts)):
            return False
        # Clipping to a norm undoes a factor that all gradients had before it.
        if was_clipped(self._ours) and self._common_factor(pairs):
            return True
        with contextlib.suppress(RunError, Skip):
            runner = self._trial.runner
            theirs, ours = runner.gather(runner.observe(probe=True)), runner.run_reference(probe=True).expected.trace
            ratios = []
            for pair in [pair for pair in pairs if pair.expected.size.rms > pair.expected.allowed().rms] or pairs:
                key, budget = (
                    Key("unclipped", pair.key.path, step=self._number),
                    pair.expected.allowed().rms / (pair.expected.size.rms or 1),
                )
                found = [r.value.double() for r in theirs.replicas(key) if torch.is_tensor(r.value)]
                if key not in ours or not found or found[0].shape != ours[key].shape:
                    return False
                # The loop may yet reduce them over the ranks, or take out a loss scale, so only their direction counts.
                mean, wanted = torch.stack(found).mean(0), ours[key].double()
                if (mean / mean.norm() - wanted / wanted.norm()).norm() > 2 * budget:
                    return False
                ratios.append(float(mean.norm() / wanted.norm()))
            return max(ratios) < 1.1 * min(ratios) and (was_clipped(self._ours) or not self._whole_factor(pairs))
        return False

    def _updates(self) -> str:
        pairs, which = self._pairs("update"), self._which("update")
        if not pairs:
            return f"for {which}, {self._wrong['update'][0].detail.rstrip('.')}."
        if not any(pair.actual.any() for pair in pairs):
            what = "is missing: they do not move"
        elif not any(pair.expected.size.peak for pair in pairs):
            what = "should be zero: the reference leaves them alone"
        elif factor := self._common_factor(pairs):
            what = f"is {factor}"
        elif (decay := self._decay(pairs)) is not None:
            what = f"differs by {decay:.3g} times the weight itself, so look at the weight decay"
        else:
            what = f"is off by up to {_worst(pairs)}"
        same = "" if "grad" in self._wrong else "the gradients are right, but "
        return f"{same}the update of {which} {what}.{self._settings('update')}"

    def _settings(self, stage: str) -> str:
        """The hyperparameters that the two optimizers themselves disagree about."""
        for name in self._names(stage):
            ours, theirs = self._ours.settings.get(name, {}), self._theirs.settings.get(name, {})
            # A weight that is mapped or flattened may be held under another name, or under none.
            is_held = (
                theirs
                or self._seen.replicas(Key("grad", name, step=self._number))
                or any(p.strangers for p in self._theirs.parts)
            )
            if ours and self._theirs.settings and not is_held:
                return f" No optimizer of the candidate holds {name}."
            if found := ", ".join(differences(ours, theirs, self._number).values()):
                return f" For {name}, the candidate's optimizer has {found}."
        return ""

    def _decay(self, pairs: Sequence[Pair]) -> float | None:
        pair = max(pairs, key=lambda pair: pair.actual.numel())
        before, expected = self._expected.trace[pair.key.to("before")].double(), pair.expected
        gaps, weights = expected.gaps(pair.actual), before if expected.weight is None else before * expected.weight
        share = float((gaps * weights).sum() / weights.square().sum())
        return share if gaps.numel() > 3 and size_of(gaps - share * weights) / expected.allowed() <= 1 else None

    def _common_factor(self, pairs: Sequence[Pair]) -> str | None:
        if whole := self._whole_factor(pairs):
            return whole
        largest = max(pairs, key=lambda pair: pair.actual.numel())
        factor = _factor(largest)
        if factor and _fits(largest, simple := float(f"{factor:.2g}")) and abs(simple / factor - 1) < 0.005:
            factor = simple
        # Where a gradient is nearly zero, Adam's epsilon takes over, and its update follows no factor.
        fitting = sum(pair.actual.numel() for pair in pairs if _fits(pair, factor)) if factor else 0
        if largest.actual.numel() < 4 or fitting < 0.9 * sum(pair.actual.numel() for pair in pairs):
            return None
        return f"{factor:.4g} times the reference's" if factor < 0 else _times(factor)

    def _whole_factor(self, pairs: Sequence[Pair]) -> str | None:
        sizes = self._trial.runner.backend.sizes
        counts = {sizes.get("world_size", 1): "the world size"}
        for name, size in sizes.items():
            counts.setdefault(size, f"the size of the mesh axis {name.removesuffix('_size')}")
        passes = max(part.backward_passes for part in self._theirs.parts)
        counts[passes] = " and also ".join(
            filter(None, [counts.get(passes), "the number of backward passes in a step"])
        )
        for count, words in counts.items():
            for factor in (count, 1 / count) if count > 1 else ():
                if all(_fits(pair, factor) for pair in pairs):
                    return f"{_times(factor)}, which is {words}"
        return None


def _times(factor: float) -> str:
    return f"{factor:.4g} times too large" if factor > 1 else f"{1 / factor:.4g} times too small"


def _worst(pairs: Sequence[Pair]) -> str:
    seen = [pair for pair in pairs if pair.expected.size.rms > pair.expected.allowed().rms] or pairs
    worst = max(seen, key=lambda pair: pair.error.rms / (pair.expected.size.rms or pair.error.rms))
    size, allowed = worst.expected.size.rms or worst.error.rms, worst.expected.allowed().rms
    against = f", where {percent(allowed / size)} is allowed" if allowed < worst.error.rms else ""
    return f"{percent(worst.error.rms / size)}{against}"


def _factor(pair: Pair) -> float:
    actual, truth = pair.actual.double().flatten(), pair.expected.truth.flatten()
    return float(actual @ truth / (truth @ truth)) if truth.any() and actual.shape == truth.shape else 0.0


def _fits(pair: Pair, factor: float) -> bool:
    """Whether the tensor is right but for this factor. One that is all noise fits any."""
    expected = pair.expected
    left = expected.error_of(pair.actual.double() / factor)
    if expected.size.rms < expected.allowed().rms:
        return True
    share: float = left.rms * min(1.0, abs(factor)) / pair.error.rms
    return share < 0.02 or (share < 1 / 3 and bool(left / expected.allowed() <= 2 * max(1.0, 1 / abs(factor))))
