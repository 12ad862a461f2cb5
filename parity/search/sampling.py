"""Items whose candidate is a sampler, which shows only the log-probabilities of the tokens that it has drawn."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from parity.checks.local import Local
from parity.common.dtypes import narrowest, resolve
from parity.common.errors import InvalidArgument, RunError
from parity.examples.seeds import seeded
from parity.logprobs.outcome import judge_rollouts
from parity.logprobs.rollouts import Rollout, Rollouts
from parity.logprobs.runs import Runs
from parity.results.parts import Failure
from parity.results.result import Result
from parity.search.failure import apply_known_fault
from parity.search.item import Settings, SingleItem
from parity.suite.budgets import Noise
from parity.suite.case import Case


class Sampler(Local):
    """The sampler has run elsewhere, and only the reference runs here."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.checks = name, ("forward",)

    def details(self) -> dict[str, Any]:
        return {"device": "an unknown device"}


@dataclass
class SamplerItem(SingleItem):
    """The case's factories take no arguments. The candidate's gives `Rollouts`."""

    def rollouts(self, settings: Settings, result: Result) -> Iterable[Rollout]:
        rollouts: Rollouts = self.case.candidate()
        return rollouts

    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self.case.reference()
        return model

    def tokenizer(self) -> Any:
        """That of the checkpoint which the model came from, if it is on this machine."""
        with contextlib.suppress(Exception):
            name = self.case.reference().name_or_path
            return (
                name
                and sys.modules["transformers"].AutoTokenizer.from_pretrained(
                    name, local_files_only=True, trust_remote_code=False
                )
            ) or None
        return None

    def run(self, settings: Settings) -> Result:
        """This raises for rollouts that cannot be had or do not fit the model."""
        started, result = time.monotonic(), self.blank_result()
        rollouts = self.rollouts(settings, result)
        runs = Runs(self.model(), self.dtype or self.native_dtype, self.case.noise)
        if isinstance(rollouts, Rollouts):
            _require_no_padding(rollouts, runs)
        result.dtype = self.blank_result().dtype
        result.details["reference_device"] = str(runs.device)
        max_floor = min(filter(None, (self.case.max_floor, settings.max_floor)), default=None)

        def tell(count: int) -> None:
            settings.on_step(self.label, f"{count:,} rollouts judged", None)

        try:
            with seeded(settings.seed):
                judge_rollouts(result, _fitting(rollouts, runs), runs, self.tokenizer(), max_floor, tell)
        except RunError as error:
            result.status, result.reason, result.failure = "error", error.reason, Failure(traceback=error.detail)
        if self.case.noise:
            result.notes.append(f"The budget includes the noise of quantization: {self.case.noise}.")
        if result.failure is not None:
            result.failure.command = settings.command
        apply_known_fault(result, self.case.known_fault)
        return replace(result, seconds=time.monotonic() - started)


def sampler_item(id: str, title: str, model: object, rollouts: Rollouts, options: Mapping[str, Any]) -> SamplerItem:
    """For `check`, whose `options` these are. Unless they say otherwise, the sampler ran in the model's own dtype."""
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgument(f"reference={model!r:.80} must be the language model that the rollouts are held to.")
    case = Case(
        title, lambda: model, lambda: rollouts, (), noise=options["noise"] or Noise(), max_floor=options["max_floor"]
    )
    own = narrowest(model.parameters(), torch.float32)
    return SamplerItem(id, "check", case, Sampler("rollouts"), resolve(options["dtype"] or own))


def _fitting(rollouts: Iterable[Rollout], runs: Runs) -> Iterator[Rollout]:
    for rollout in rollouts:
        if len(rollout.positions) and not 0 <= rollout.ids.min() <= rollout.ids.max() < runs.vocabulary:
            raise InvalidArgument(
                f"In {rollout.name}, the token ids run from {int(rollout.ids.min())} to {int(rollout.ids.max())}, and "
                f"the model has {runs.vocabulary:,} tokens. Name the sampler's model, and leave padding out."
            )
        if len(rollout.positions) and rollout.positions[-1] > runs.most_positions:
            raise InvalidArgument(
                f"{rollout.name.capitalize()} has {len(rollout.ids):,} tokens, and the model only "
                f"{runs.most_positions:,} positions. Give the model the sampler's settings, as with --set."
            )
        yield rollout


def _require_no_padding(rollouts: Rollouts, runs: Runs) -> None:
    """Padding on the left would be read as part of the prompts, and the sampler would get the blame."""
    if (ids := rollouts.unmasked_ids) is None:
        return
    for role in ("pad_token_id", "eos_token_id"):
        if isinstance(token := getattr(getattr(runs.model, "config", None), role, None), int):
            runs_of_it = (ids == token).cumprod(1).sum(1)
            if runs_of_it.max() > max(int(runs_of_it.min()), 1):
                raise InvalidArgument("Some rows of input_ids begin with padding. Give Rollouts their attention_mask.")
