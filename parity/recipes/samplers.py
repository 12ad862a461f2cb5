"""From a recipe whose candidate is a file of rollouts or a running server to a suite."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from parity.common import dtypes
from parity.common.errors import InvalidArgument, Skip
from parity.common.limits import require_memory
from parity.hf.checkpoint import EAGER, Checkpoint
from parity.hf.samples import Samples
from parity.hf.sides import Reference
from parity.logprobs.connection import Connection, is_address
from parity.logprobs.rollouts import Rollout, Rollouts, is_rollouts_file
from parity.logprobs.server import Server
from parity.recipes.factories import noise_of
from parity.recipes.options import Recipe
from parity.recipes.single import RecipeCase, SingleSuite, checkpoint_of
from parity.results.result import Result
from parity.search.item import Settings
from parity.search.sampling import Sampler, SamplerItem
from parity.search.suite import Suite
from parity.trace.devices import unavailable_device

_OF_ANY = {"model", "candidate", "dtype", "noise", "set", "trust_remote_code", "model_class", "known_fault"}
_OF_ANY |= {"max_floor", "reference_device"}
_OF_SERVERS = {"inputs", "seq", "tokens"}
_NEW_TOKENS = 64
# The prompts are these multiples of --seq long, in turn, so that some reach past a short window.
_LENGTHS = (1, 4, 1, 16)


def is_sampler(candidate: str | None) -> bool:
    return candidate is not None and (is_address(candidate) or is_rollouts_file(candidate))


class NamedSamplerItem(SamplerItem):
    case: RecipeCase

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return checkpoint_of(self.case.recipe)

    def model(self) -> torch.nn.Module:
        checkpoint, device = self._checkpoint, torch.device(self.case.reference_device or "cpu")
        if why := unavailable_device(device):
            raise Skip(f"The reference cannot run here: {why}")
        checkpoint.require_sound_files()
        outline = checkpoint.outline(**EAGER)
        if not outline.generates or getattr(checkpoint.config(), "is_encoder_decoder", False):
            raise InvalidArgument(f"{checkpoint.name} is no causal language model, so it has no rollouts.")
        size = 6 if (self.dtype or self.native_dtype).itemsize == 2 else 12
        require_memory(size * outline.parameters, f"The model has {outline.parameters:,} parameters")
        model: torch.nn.Module = Reference(checkpoint)(torch.float32).to(device)
        return model

    def tokenizer(self) -> Any:
        return self._checkpoint.tokenizer()

    def rollouts(self, settings: Settings, result: Result) -> Iterable[Rollout]:
        recipe = self.case.recipe
        if not is_address(recipe.candidate):
            rollouts = Rollouts.from_file(str(recipe.candidate))
            # A mistake in the last line should not take an hour to show.
            if empty := Counter(len(rollout.positions) for rollout in rollouts)[0]:
                result.notes.append(f"{empty:,} of the rollouts have no tokens.")
            return rollouts
        server = Server(Connection(str(recipe.candidate), settings.timeout), recipe.model[0], self.tokenizer())
        result.details["server"] = server.kind or "OpenAI-compatible"
        dtype, noise = server.precision
        self.case = replace(self.case, noise=self.case.noise or noise)
        if not recipe.dtype:
            self.dtype = dtypes.resolve(dtype)
            result.notes.append(f"The server was taken to compute in {dtype}. If it does not, say so with --dtype.")
        return self._generated(server, self._prompts(server, settings.seed), settings.seed)

    def _generated(self, server: Server, prompts: list[list[int]], seed: int) -> Iterator[Rollout]:
        """Every prompt is used, and then all of them again until there are enough tokens."""
        wanted, tokens = self.case.recipe.tokens, 0
        for number, prompt in enumerate(itertools.cycle(prompts)):
            if (tokens >= wanted and number >= len(prompts) * bool(self.case.recipe.inputs)) or number > wanted + len(
                prompts
            ):
                return
            count = min(_NEW_TOKENS, self._room(server) - len(prompt))
            rollout = server.rollout(f"request {number + 1}", prompt, count, (seed * 2**16 + number) % 2**31)
            tokens += int((rollout.positions >= len(prompt)).sum())
            yield rollout

    def _room(self, server: Server) -> int:
        positions = getattr(self._checkpoint.config().get_text_config(), "max_position_embeddings", None)
        return min(filter(None, (positions, server.most_positions, 2**31))) - 1

    def _prompts(self, server: Server, seed: int) -> list[list[int]]:
        recipe, room = self.case.recipe, self._room(server)
        samples = Samples(self._checkpoint, recipe.inputs)
        if not recipe.inputs:
            longest = max(room - _NEW_TOKENS, room // 2)
            lengths = [min(recipe.seq * factor, longest) for factor in _LENGTHS * 4]
            return [samples.layout.text.run_of(1, length, seed + n)[0].tolist() for n, length in enumerate(lengths)]
        prompts = []
        for inputs in (samples(seed, part=part) for part in range(len(samples.batches))):
            masks = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
            prompts += [row[mask].tolist() for row, mask in zip(inputs["input_ids"], masks, strict=True)]
        if (longest := max(map(len, prompts))) >= room:
            raise InvalidArgument(
                f"A prompt has {longest:,} tokens, and there is room for {room:,} in all. Shorten it."
            )
        return prompts


class SamplerSuite(SingleSuite):
    _item_class = NamedSamplerItem


def sampler_suite(recipe: Recipe, title: str) -> Suite:
    """`recipe.dtype` is empty where none was asked for."""
    candidate, is_server = str(recipe.candidate), is_address(recipe.candidate)
    name = Connection(candidate).name if is_server else Rollouts.from_file(candidate).name
    allowed = _OF_ANY | _OF_SERVERS if is_server else _OF_ANY
    recipe.require_only(allowed, "a server" if is_server else "a file of rollouts")
    case = RecipeCase.of(f"{title} vs {name}", recipe, checks=["forward"], noise=noise_of(recipe.noise))
    backend = Sampler("server" if is_server else "rollouts")
    return SamplerSuite([case], backends=[backend], dtypes=recipe.dtype or ["bfloat16" if is_server else "float32"])
