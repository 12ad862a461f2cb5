"""The checks of a candidate that steps through a sequence with a cache."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from parity.comparisons.checks.common import Found, names_in, table, tolerance_for
from parity.comparisons.expected import Expected
from parity.comparisons.judge import Pair
from parity.comparisons.stepped import StepChoices
from parity.observations.observation import copies
from parity.observations.stepping import Prompts, per_token, prompts_of, schedules_of, sequence_of
from parity.reference.baseline import Baseline
from parity.results.model import Comparison

if TYPE_CHECKING:
    from parity.running.trial import Trial


class Decode:
    nothing = "no example had two or more tokens and an output other than zeros"

    def compare(self, trial: Trial) -> Found:
        shape = sequence_of(trial.job.inputs)[1].shape[:2]
        outputs = {path: trial.baseline.expected[path] for path in trial.baseline.observation.outputs}
        reals = {path: expected.real for path, expected in outputs.items() if isinstance(expected, Expected)}
        full = per_token(list(reals.values()), tuple(shape))[1]
        path = next(path for path, real in reals.items() if real is full)
        declared = (trial.noise.output_dtype, trial.noise.autocast)
        choices = StepChoices(trial)
        for schedule in schedules_of(trial.job.inputs):
            for copy in copies(table(trial.observations, "decoded"), schedule):
                name, tolerance = f"{path} decoded {schedule}", tolerance_for(trial, path)
                yield choices.judged(Pair("decode", name, copy, outputs[path], tolerance, declared), schedule, path)


class Generate:
    nothing = "no token was generated"

    def compare(self, trial: Trial) -> Found:
        held = table(trial.observations, "generated")
        groups = prompts_of(trial.job.inputs, batched=True)
        if held and "in a batch" not in names_in(held):
            trial.notes.append("No padded batch was generated: the case or the backend takes no attention_mask.")
        verdicts: dict[object, str | None] = {}
        choices = StepChoices(trial)
        for name in names_in(held) or ["alone"]:
            prompts = groups[name]
            for copy in copies(held, name):
                result = Comparison(check="generate", tensor=f"tokens generated {name}", ranks=list(copy.ranks))
                tokens = copy.value
                if not (
                    isinstance(tokens, torch.Tensor)
                    and tokens.ndim == 2
                    and len(tokens) == len(prompts.rows)
                    and tokens.numel()
                ):
                    yield replace(
                        result, problem="structure", detail=f"{tokens!r:.60} is not a row of tokens per prompt"
                    )
                    continue
                for number, (prompt, continuation) in enumerate(zip(prompts.rows, tokens, strict=True)):
                    key = tuple(prompt.tolist()), tuple(continuation.tolist())
                    if key not in verdicts:
                        routes = partial(choices.of_row, name, number)
                        verdicts[key] = _first_wrong_token(trial, prompts, prompt, continuation, routes)
                    if verdicts[key] and result.passed:
                        result.problem, result.detail = (
                            "token",
                            f"after prompt {number} ({len(prompt)} tokens), {verdicts[key]}",
                        )
                yield replace(result, informative=True)


def _first_wrong_token(
    trial: Trial,
    prompts: Prompts,
    prompt: torch.Tensor,
    tokens: torch.Tensor,
    routes: Callable[[int], list[torch.Tensor]],
) -> str | None:
    """One full forward pass of the reference, on this prompt alone and the candidate's own tokens, judges them all.

    So the comparison goes on from the candidate's token after a near-tie, and the reference needs no cache or padding.
    """
    ids, call = torch.cat([prompt, tokens[:-1].to(prompt)])[None], trial.job.case.caller("reference")

    def greedy(module: Any, *args: Any, **kwargs: Any) -> Any:
        output = module(*args, **kwargs) if call is None else call(module, *args, **kwargs)
        return per_token(output, tuple(ids.shape))[1][0, len(prompt) - 1 :].argmax(-1)

    case = replace(trial.job.case, call={"reference": greedy})
    job = replace(trial.job, case=case, inputs=prompts.inputs(ids), checks=("forward",), output_grads={}, padding=())
    if torch.equal(Baseline(trial.reference, job, trial.noise).expected["output"].real, tokens):
        return None
    choice = Baseline(trial.reference, job, trial.noise, [*routes(ids.shape[1]), tokens]).choices.made[-1]
    wrong = (choice.rows[:, 0].cpu() != tokens).nonzero()[:, 0].tolist()
    if not wrong:
        trial.notes.append("A generated token differed from the reference's at a near-tie, and was excused.")
        return None
    assert choice.contest is not None
    first = choice.contest.difference(tokens[:, None], wrong[0])
    return (
        f"new token {first.row} is {first.candidate[0]} for {first.reference[0]}, against a margin of "
        f"{first.margin:.3g} where noise explains {first.allowed:.3g}"
    )
