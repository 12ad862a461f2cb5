"""The `decode` and `generate` checks, of a candidate that steps through a sequence with a cache."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from parity.checks.runner import Runner
from parity.checks.widening import widen_budgets
from parity.common.errors import RunError
from parity.common.keys import Key
from parity.matching.match import Found
from parity.matching.seen import Seen
from parity.results.parts import Comparison
from parity.trace.observation import replicas_of
from parity.trace.stepping import Prompts, per_token, prompts_of, schedules_of, sequence_of
from parity.trace.transformers_cache import start_token
from parity.verdict.judge import judge


def _step_choices(runner: Runner) -> dict[str, list[torch.Tensor]]:
    """What the candidate's top-k calls returned while it stepped. This runs the candidate again."""
    if runner.expected.choices.made:
        with contextlib.suppress(RunError):
            return runner.observe(probe=True, output_grads={})[0].step_choices
    return {}


def decode(runner: Runner, seen: Seen) -> Found:
    outputs, step_choices = runner.expected.tensors("output"), cache(partial(_step_choices, runner))
    full = per_token(list(outputs.values()), tuple(sequence_of(runner.job.inputs)[1].shape[:2]))[1]
    key = next(key for key, real in outputs.items() if real is full)
    for schedule in schedules_of(runner.job.inputs, runner.job.seed):
        for replica in replicas_of(seen.ranks, Key("decoded", schedule)):
            pair = runner.rules.pair(key, replica, runner.expected.trace[key])
            pair = replace(pair, check="decode", key=replace(key, part=f" decoded {schedule}"))
            # A cached step rounds differently from a full pass, so at a near-tie it may also choose differently. That
            # is looked into only once the reference has followed the candidate's full pass.
            if pair.excess() > 1 and any(choice.ranked for choice in runner.expected.choices.made):
                widen_budgets([pair], runner.oracle)
                if pair.excess() > 1 and schedule in step_choices():
                    oracle = runner.run_reference(step_choices()[schedule], checks=("forward",), output_grads={})
                    followed = replace(pair, expected=oracle.expected.trace[key])
                    widen_budgets([followed], oracle)
                    if (comparison := judge(followed)).passed:
                        yield "A cached step chose otherwise than the full pass at a near-tie, and was followed there."
                        yield comparison
                        continue
            yield pair


def generate(runner: Runner, seen: Seen) -> Found:
    observed, names = seen.ranks, list(seen.trace.named("generated"))
    groups = prompts_of(runner.job.inputs, batched=True)
    step_choices = cache(partial(_step_choices, runner))
    if "in a batch" not in names:
        yield "No padded batch was generated: the case or the backend takes no attention_mask."
    wanted = start_token(runner.reference.target)
    if wanted is not None and (wrong := [own.start_token for own in observed if own.start_token not in (None, wanted)]):
        detail = (
            f"got {wrong[0]}, expected {wanted}. Correct decoder_start_token_id in the candidate's generation config"
        )
        yield Comparison.of("generate", Key("other", "the token that starts the decoder"), (), "token", detail)

    def choices_in(name: str, row: int, length: int) -> list[torch.Tensor]:
        return [choice[row, None, -length:] for choice in step_choices().get(name, ())]

    verdicts: dict[object, tuple[str | None, bool]] = {}
    for name in names or ["alone"]:
        prompts = groups[name]
        for replica in replicas_of(observed, Key("generated", name)):
            result = Comparison.of("generate", Key("other", f"tokens generated {name}"), replica.ranks)
            tokens = replica.value
            if not (
                torch.is_tensor(tokens) and tokens.ndim == 2 and len(tokens) == len(prompts.rows) and tokens.numel()
            ):
                yield replace(result, problem="structure", detail=f"{tokens!r:.60} is not a row of tokens per prompt")
                continue
            for row, (prompt, new) in enumerate(zip(prompts.rows, tokens, strict=True)):
                key = tuple(prompt.tolist()), tuple(new.tolist()), row if prompts.context else None
                if key not in verdicts:
                    verdicts[key] = _first_wrong_token(runner, prompts.row(row), new, partial(choices_in, name, row))
                wrong_token, was_near_tie = verdicts[key]
                if was_near_tie:
                    yield "A generated token differed from the reference's at a near-tie, and was excused."
                if wrong_token and result.passed:
                    result.problem = "token"
                    result.detail = f"after prompt {row} ({len(prompt)} tokens), {wrong_token}"
            yield replace(result, informative=True)


def _first_wrong_token(
    runner: Runner,
    prompts: Prompts,
    tokens: torch.Tensor,
    choices: Callable[[int], list[torch.Tensor]],
) -> tuple[str | None, bool]:
    """One full forward pass of the reference, on this prompt alone and the candidate's own tokens, judges them all.

    So the comparison goes on from the candidate's token after a near-tie, and the reference needs no cache or padding.
    This returns the first wrong token in words, and whether some token was excused at a near-tie.
    """
    (prompt,) = prompts.rows
    ids, call = torch.cat([prompt, tokens[:-1].to(prompt)])[None], runner.job.case.caller("reference")

    def greedy(module: Any, *args: Any, **kwargs: Any) -> Any:
        output = module(*args, **kwargs) if call is None else call(module, *args, **kwargs)
        return per_token(output, tuple(ids.shape))[1][0, len(prompt) - 1 :].argmax(-1)

    case = replace(runner.job.case, call={"reference": greedy})
    alone = runner.with_job(
        case=case, inputs=prompts.inputs(ids), checks=("forward",), output_grads={}, padding=(), earlier=None
    )
    # Twins are needed only to tell a near-tie from a wrong token.
    with contextlib.suppress(Exception):
        if torch.equal(runner.oracle.plain_run(alone.reference_job()).observation.outputs["output"], tokens):
            return None, False
    choice = alone.run_reference([*choices(ids.shape[1]), tokens]).expected.choices.made[-1]
    wrong = (choice.rows[:, 0].cpu() != tokens).nonzero()[:, 0].tolist()
    if not wrong:
        return None, True
    assert choice.ranked is not None
    first = choice.ranked.difference(tokens[:, None], wrong[0])
    return (
        f"new token {first.row}: got {first.candidate[0]}, expected {first.reference[0]}, against a margin of "
        f"{first.margin:.3g} where noise explains {first.allowed:.3g}"
    ), False
