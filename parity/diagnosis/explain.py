"""Put the findings about one failure together."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch

from parity.checks.backend import Backend
from parity.checks.trial import Trial
from parity.common.dtypes import name_of
from parity.common.errors import RunError, Skip
from parity.common.paths import grad_of
from parity.diagnosis import pictures
from parity.diagnosis.modules import module_findings, wrong_modules
from parity.diagnosis.patterns import Mismatch
from parity.diagnosis.reruns import lower_precision, unrepeatable_candidate, wrong_values
from parity.diagnosis.wrong_step import training_findings
from parity.examples.variations import FEATURES, conditions
from parity.examples.weights import renamed
from parity.matching.pair import Pair
from parity.reference.norms import as_real
from parity.results.parts import Failure, Finding
from parity.results.text import example_text, listing, ranks_text
from parity.suite.case import PASSES

_HALF = (torch.float16, torch.bfloat16)
_MOST_TENSORS = 12
# A kernel that reads the wrong elements exceeds its budget by far more than this.
_NARROWLY = 2.0
# Inputs with so many elements, such as an image's, show patterns as they are, and a larger example would be slow.
_LARGE_INPUTS = 2**16
_WHERE_TO_LOOK = {
    "values": "Look for a clamp or a cap that only one side has, an unstable formula, or a value that overflows.",
    "masks": "Look for code that counts the tokens of a row, or that multiplies by zero what it should leave unread.",
    "weights": "Look for a gain, a bias, a gate or a statistic that is left out. A trained model would show it.",
    "strides": "Look for a kernel that ignores strides or offsets.",
    "calls": "Look for a table or a workspace that outlives a call, a gradient that is replaced, or a path that only "
    "inference takes.",
    "engine": "Turn that setting off, or try another build of the engine.",
}


def explain(failure: Failure, trial: Trial, backend: Backend, enlarged: Callable[[], Trial] | None) -> None:
    """Add the findings and the pictures to `failure`.

    `enlarged` runs a somewhat larger example, in which patterns are easier to see than in the shrunk one.
    """
    pictures.add_held(failure, trial)
    if trial.job.is_training:
        layers = trial.layers if trial.layers and wrong_modules(trial.layers) else None
        failure.findings += module_findings(trial, layers, explained=False) if layers else training_findings(trial)
        failure.profiles += pictures.by_step_and_stage(trial.verdict.comparisons)
        pictures.add_tensors(failure, trial)
        return
    failure.findings += [*_circumstances(trial), *_plain_facts(trial, pictures.add_decoding(failure, trial))]
    larger = None
    # A rerun may crash where the first run did not, and the failure must be reported all the same.
    with contextlib.suppress(RunError, Skip):
        if _names(trial, "values", "nonfinite", "token") and not _names(trial, "weight"):
            if finding := unrepeatable_candidate(trial):
                failure.findings.append(finding)
            else:
                with contextlib.suppress(RunError, Skip):
                    larger = enlarged() if enlarged and _input_size(trial) < _LARGE_INPUTS else None
                for finding in _from_reruns(trial, larger, failure):
                    failure.findings.append(finding)
    with contextlib.suppress(RunError, Skip):
        failure.findings += backend.diagnose(trial)
    pictures.add_tensors(failure, larger if larger and pictures.drawable(larger) else trial)


def _input_size(trial: Trial) -> int:
    return sum(tensor.numel() for tensor in trial.job.inputs.tensors().values())


def _names(trial: Trial, *problems: str) -> list[str]:
    return list(dict.fromkeys(c.tensor for c in trial.mismatches if c.problem in problems))


def _circumstances(trial: Trial) -> Iterator[Finding]:
    """What the failure needs, since the same example passes without it."""
    narrowly = all(c.problem == "values" and (c.usage or 0) < _NARROWLY for c in trial.mismatches)
    for kind, advice in _WHERE_TO_LOOK.items():
        if needed := tuple(feature for feature in trial.job.variation if FEATURES[feature][0] == kind):
            if kind == "strides" and narrowly:
                advice = "It fails narrowly, so those strides may only have changed how the two sides round."
            changes = filter(None, map(trial.job.triggers.get, needed))
            text = " ".join([f"The candidate fails only {conditions(needed)}.", *changes, advice])
            yield Finding(f"needs_{kind}", text)
    for comparison in [c for c in trial.mismatches if c.problem in ("overwritten", "aliased")][:1]:
        yield Finding(
            str(comparison.problem),
            f"{comparison.tensor} {'is ' * (comparison.problem != 'aliased')}{comparison.detail}",
        )


def _plain_facts(trial: Trial, first_step: tuple[str, int] | None) -> Iterator[Finding]:
    for weight in [comparison for comparison in trial.mismatches if comparison.problem == "weight"][:_MOST_TENSORS]:
        yield Finding("weights", f"{weight.tensor} loses more than its format must: {weight.detail}")
    for row in [comparison for comparison in trial.mismatches if comparison.problem == "batch"][:1]:
        yield Finding("batch", row.detail)
    if names := _names(trial, "detached"):
        yield Finding(
            "gradient_missing",
            f"Gradients are missing: the candidate's {listing(names)} is cut off from autograd. Look for .detach(), "
            "no_grad, or a collective or kernel that has no backward.",
        )
    overtied = _overtied(trial)
    for tie in overtied:
        yield Finding(
            "overtied",
            f"{' and '.join(tie)} are separate in the reference but tied in the candidate, so they share one value "
            "and one summed gradient.",
        )
    # A tied parameter's gradient is reported under its first name only, so the others just seem to have none.
    absent, groups = _names(trial, "no_gradient"), [{*map(grad_of, names)} for names in overtied]
    computed = {path for group in groups if not group <= set(absent) for path in group}
    if names := [name for name in absent if name not in computed]:
        trains_nothing = not any(grad is not None for o in trial.observations for grad in o.weight_grads.values())
        hint = " For an inference-only candidate, say checks=['forward']."
        hint *= bool(trial.runner.noise.weights) or trains_nothing
        yield Finding(
            "gradient_missing", f"A gradient is missing: the candidate never computes {listing(names)}.{hint}"
        )
    for names in trial.reference.ties():
        separate = [
            o
            for o in trial.observations
            if set(names) <= set(o.parameters or ()) and not any(set(names) <= set(t) for t in o.ties)
        ]
        if separate and (_names(trial, "untied") or {*map(grad_of, names)} & {*_names(trial, "values")}):
            yield Finding(
                "untied",
                f"{' and '.join(names)} are tied in the reference but separate in the candidate, so each gets only a "
                "part of the gradient.",
            )
    if names := _names(trial, "nonfinite"):
        values = [as_real(pair.actual) for pair in trial.failing_pairs() if pair.path in names]
        what = (
            "has NaN"
            if any(v.isnan().any() for v in values)
            else "overflows to infinity"
            if any(v.isinf().any() for v in values)
            else "lacks the reference's NaN or infinity"
        )
        yield Finding("nonfinite", f"The candidate {what} in {listing(names)}.")
    if first_step is not None:
        text = "{} first diverges at position {}.".format(*first_step)
        if "forward" in trial.job.checks and not any(c.check == "forward" for c in trial.mismatches):
            text += " The full forward pass is right, so look at the cache and at the positions of cached tokens."
        yield Finding("first_step", text)
    if numbers := [pair.path for pair in wrong_values(trial) if pair.expected.number and not pair.expected.own.rms]:
        yield Finding(
            "number",
            f"{listing(numbers)} left torch as a Python number, where its rounding cannot be followed, so its budget "
            "may be too tight. Return the tensor.",
        )
    if disagreement := _ranks_disagree(trial):
        yield disagreement
    choices = trial.runner.expected.choices
    for op, rows, first in [] if _names(trial, "route") else choices.disputes[:1]:
        yield Finding(
            "choice",
            f"The candidate's {op} chooses otherwise in {rows} row(s), and not at a near-tie. In row {first.row} it "
            f"took {first.candidate}, expected {first.reference}, against a margin of {first.margin:.3g} where noise "
            f"explains {first.allowed:.3g}.",
        )
    for route in [comparison for comparison in trial.mismatches if comparison.problem == "route"][:1]:
        yield Finding("choice", f"The routes differ beyond a near-tie, first in {route.tensor}: {route.detail}")
    if choices.unseen_ties and not _names(trial, "route"):
        yield Finding(
            "unseen_choice",
            f"The reference has {choices.unseen_ties} tie(s) or near-tie(s) in a top-k, max or argmax, and the "
            "candidate's choices there could not be seen. Either side may be right there, in its gradient too. Return "
            "the indices as an output, so that the reference can follow them.",
        )


def _overtied(trial: Trial) -> list[tuple[str, ...]]:
    """The groups of the reference's parameters that are one in the candidate, where that makes a difference."""
    parameters, mapping = trial.reference.parameters, trial.job.case.weights
    theirs = {name: renamed(name, mapping if isinstance(mapping, Mapping) else {}) for name in parameters}
    wrong, groups = {comparison.tensor for comparison in trial.mismatches}, []
    for tie in dict.fromkeys(tuple(tie) for observation in trial.observations for tie in observation.ties):
        names = tuple(name for name in parameters if theirs[name] in tie)
        distinct = list({id(parameters[name]): parameters[name] for name in names}.values())
        unequal = any(not torch.equal(distinct[0], other) for other in distinct[1:])
        if unequal or (len(distinct) > 1 and wrong & {*map(grad_of, names)}):
            groups.append(names)
    return groups


def _ranks_disagree(trial: Trial) -> Finding | None:
    """Ranks that should hold the same values and differ by more than rounding, or just in bits if that is all."""
    for pair in trial.failing_pairs():
        others = [p for p in trial.verdict.pairs if p.path == pair.path and p is not pair and p.check == pair.check]
        failing = {id(p) for p in trial.failing_pairs()}
        if right := [rank for p in others if id(p) not in failing for rank in p.replica.ranks]:
            return Finding(
                "ranks_disagree",
                f"The ranks disagree: {pair.path} is right on {ranks_text(right)} but not on "
                f"{ranks_text(pair.replica.ranks)}.",
            )
        if any(pair is p for p in wrong_values(trial)) and any(
            p.structure is None
            and pair.expected.error_of(p.actual, as_real(pair.actual).double()) / pair.expected.allowed() > 1
            for p in others
        ):
            return Finding(
                "ranks_disagree",
                f"The ranks disagree: each has its own value of {pair.path}, which should be replicated.",
            )
    if names := _names(trial, "replicas"):
        return Finding("ranks_disagree", f"The ranks disagree about {listing(names)}, which should be replicated.")
    return None


def _from_reruns(trial: Trial, larger: Trial | None, failure: Failure) -> Iterator[Finding]:
    dtype, at, rerun = trial.runner.dtype, "", ""
    if larger is not None and wrong_values(larger):
        sizes = {name: value for name, value in larger.job.options.items() if value != trial.job.options[name]}
        trial, at, rerun = larger, f"At {example_text(sizes)}: ", f"at {example_text(sizes)}"
    precise = None
    with contextlib.suppress(RunError, Skip):
        if dtype in _HALF and not (trial.reference.is_streamed or trial.runner.backend.builds_once):
            precise = _in_float32(trial)
    explained = False
    if precise is not None and not precise.mismatches:
        yield Finding(
            "precision_only",
            "Precision only: the same example passes in float32, so the logic is right, but the candidate loses more "
            f"in {name_of(dtype)} than the reference does.",
        )
        floating = {path: t for path, t in trial.job.inputs.tensors().items() if t.is_floating_point()}
        if wider := [path for path, tensor in floating.items() if tensor.element_size() > dtype.itemsize]:
            yield Finding("input_dtype", f"Both sides got {listing(wider)} in full precision. Look for a cast of that.")
        explained = True
    elif precise is not None:
        if not precise.runner.expected.choices.unseen_ties:
            yield Finding("logic", "The same example fails in float32 too, so this is not a matter of precision.")
        if not _has_named_modules(trial):
            trial, rerun = precise, f"in float32 {rerun}".strip()
    elif dtype not in _HALF and (finding := lower_precision(trial)):
        yield finding
        if trial.runner.backend.builds_once:
            return  # The rounding is everywhere, and no module is to blame.
        explained = True
    if not explained:
        pairs = wrong_values(trial)
        for finding in _patterns(
            trial,
            [p for p in pairs if p.check == "forward"] or [p for p in pairs if p.check not in ("decode", "layers")],
            at,
        ):
            explained = True
            yield finding
    if (
        trial.job.case.layers is not False
        and len(trial.reference.modules) > 1
        and (layers := trial.judge_layers()).pairs
    ):
        pictures.add_layers(failure, trial, layers)
        failure.modules = list(wrong_modules(layers))
        yield from module_findings(trial, layers, explained, rerun)


def _has_named_modules(trial: Trial) -> bool:
    """Whether a large model's own layers show where it is wrong. Those in float32 would take twice as long again."""
    return trial.runner.is_large and trial.job.case.layers is not False and bool(wrong_modules(trial.judge_layers()))


def _in_float32(trial: Trial) -> Trial:
    has_wrong_output = _has_named_modules(trial) and any(not c.key.is_gradient for c in trial.mismatches)
    is_forward_enough = has_wrong_output and {c.check for c in trial.mismatches} <= {*PASSES, "layers"}
    widened = trial.variant(dtype=torch.float32, checks=("forward",) if is_forward_enough else trial.job.checks)
    widened.judge()
    if trial.layers is not None and not widened.mismatches:
        widened.judge_layers()
    return widened


def _patterns(trial: Trial, pairs: list[Pair], at: str) -> Iterator[Finding]:
    found: dict[Finding | None, list[str]] = {}
    for path, pair in list({pair.path: pair for pair in reversed(pairs)}.items())[::-1][:_MOST_TENSORS]:
        others = [
            p.replica for p in trial.verdict.pairs if (p.check, p.path) == (pair.check, path) and p.structure is None
        ]
        found.setdefault(Mismatch(pair.replica, pair.expected, others, len(trial.observations)).pattern(), []).append(
            path
        )
    for finding, paths in list(found.items())[:3]:
        if finding is not None:
            yield Finding(finding.kind, f"{at}{listing(paths)} {'is' if len(paths) == 1 else 'are'} {finding.text}.")
