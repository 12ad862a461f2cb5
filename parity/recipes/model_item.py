"""A run of a named model: what is refused before it, and what is added to its result after it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType

import torch

from parity.dtypes import name_of
from parity.engine.item import Item
from parity.errors import InvalidArgument, Skip
from parity.examples.inputs import require_room_for_inputs
from parity.examples.seeds import seeded
from parity.execution.devices import unavailable_device
from parity.execution.stepping import Prompts
from parity.hf.checkpoint import EAGER, Outline, Unjoinable
from parity.hf.conversion import Difference, differences, misfits
from parity.hf.loading import headline, quietly
from parity.hf.sides import Candidate, Reference, StandaloneCandidate
from parity.hf.stepping import hands_out_its_cache, looks_ahead
from parity.recipes.interpreter import OtherInterpreter
from parity.recipes.memory import must_stream
from parity.recipes.options import Recipe
from parity.results.model import Failure, Finding, Result
from parity.results.text import listing
from parity.running.local import Local
from parity.suite.case import STEPPING, Case


@dataclass(frozen=True, eq=False)
class ModelCase(Case):
    reference: Reference
    candidate: Candidate
    recipe: Recipe = field(kw_only=True)


class ModelItem(Item):
    case: ModelCase
    _outline: Outline | None = None
    _not_checked: Mapping[str, str] = MappingProxyType({})
    _misfits: Sequence[Difference] = ()

    def prepare(self) -> Outline:
        """Raise for what cannot be checked as asked. Weights are fetched last, and outside any time limit."""
        if self._outline is not None:
            return self._outline
        backend, candidate = self.backend, self.case.candidate
        if why := backend.unavailable():
            raise Skip(f"The backend {backend.name} cannot run here: {why}")
        if why := unavailable_device(torch.device(self.case.reference_device or "cpu")):
            raise Skip(f"The reference cannot run here: {why}")
        if self.dtype not in backend.dtypes:
            raise Skip(f"The backend {backend.name} has no {name_of(self.dtype)}. Choose another dtype.")
        require_room_for_inputs([(1, self.case.recipe.seq)] * 2)
        for checkpoint in (self.case.reference.checkpoint, candidate.checkpoint):
            checkpoint.require_sound_files()
        original = self.case.reference.checkpoint.outline(**EAGER)
        # Only the other environment knows which kernels it has.
        outline = candidate.checkpoint.outline(**({} if isinstance(backend, OtherInterpreter) else candidate.kernels))
        self._require_suited(outline)
        self._stream_if_needed(original)
        self._require_sound()
        self._outline = outline
        return outline

    def _require_suited(self, outline: Outline) -> None:
        backend, kind = self.backend, outline.architecture
        if backend.mixture_of_experts and outline.experts is None:
            raise InvalidArgument(f"{kind} has no experts for the backend {backend.name} to check. Choose another.")
        if "mesh" in backend.offers and (axis := "ep" if backend.mixture_of_experts else "tp") not in outline.plans:
            raise InvalidArgument(
                f"transformers has no {axis} plan for {kind}, so each rank would run the whole model. Shard it in a "
                "suite of your own, or choose another backend."
            )

    def _stream_if_needed(self, outline: Outline) -> None:
        case, recipe = self.case, self.case.recipe
        ranks = self.backend.sizes.get("world_size", 1) if "mesh" in self.backend.offers else 0
        if not must_stream(recipe, outline, ranks):
            return
        if recipe.checks is None:
            why = "a streamed check would read the checkpoint again for each token. Name it in --checks to have it"
            self._not_checked = {check: why for check in self.checks if check in STEPPING}
        self.case = replace(
            case,
            reference=replace(case.reference, lazy=True),
            candidate=replace(StandaloneCandidate(**vars(case.candidate)), lazy=recipe.streams_the_candidate),
            checks=[check for check in self.checks if check not in self._not_checked],
        )

    def _require_sound(self) -> None:
        original, converted = self.case.reference.checkpoint, self.case.candidate.checkpoint
        lazy = self.case.reference.lazy
        self.case.inputs(batch=1, seq=1, padding=0, seed=0)
        if converted != original:
            try:
                faults = converted.load(None, lazy=lazy, **EAGER)[1]
                # A weight that is not on disk cannot be read when its block is reached.
                self._misfits = [Difference(name, how, fault=True) for name, how in faults.items() if lazy]
            except Unjoinable:
                self._misfits = misfits(original, converted)
                if not self._misfits:
                    raise
            if converted.vocab < original.vocab:
                raise InvalidArgument(
                    f"{converted.name} has {converted.vocab} tokens, and {original.name} has {original.vocab}. The "
                    "candidate must be a conversion of the same model."
                )
        if lazy and not STEPPING & {*self.checks}:
            self.case.reference(None)
        else:
            self._require_decodable()

    def _require_decodable(self) -> None:
        original = self.case.reference.checkpoint
        with seeded(0), quietly():
            model = self.case.reference(torch.float32)
            try:
                acausal = looks_ahead(model, original.vocab)
            except Exception as error:
                raise InvalidArgument(f"{original.name} cannot run on token ids alone. {headline(error)}") from None
            cacheless = "decode" in self.checks and not hands_out_its_cache(model)
        if acausal and STEPPING & {*self.checks}:
            fix = "--set is_decoder=true, or " * (getattr(model.config, "is_decoder", None) is False)
            raise InvalidArgument(
                f"{original.name} is not causal: a token changes the logits before it, so it cannot be decoded step "
                f"by step. Use {fix}--checks forward,backward."
            )
        if cacheless and self.case.recipe.checks is not None:
            raise InvalidArgument(f"{original.name} returns no cache, so it cannot decode. Leave that check out.")
        if cacheless:
            self._not_checked = {"decode": f"{type(model).__name__} returns no cache"}
            self.case = replace(self.case, checks=[check for check in self.checks if check != "decode"])

    def run(self, search: Callable[[], Result]) -> Result:
        """`search` runs the examples."""
        try:
            outline = self.prepare()
        except (Skip, InvalidArgument) as error:
            self.backend.finish()
            return replace(
                self.blank_result(), status="skipped" if isinstance(error, Skip) else "error", reason=str(error)
            )
        if self._misfits:
            result = replace(self.blank_result(), status="failed", failure=Failure())
            result.reason = "The candidate's weights do not fit the model, so it cannot be loaded."
            _add_differences(result, self._misfits)
            return result
        with quietly():
            result = search()
        self._describe(result, outline)
        original, converted = self.case.reference.checkpoint, self.case.candidate.checkpoint
        if converted != original and result.status in ("passed", "failed", "known_fault"):
            _add_differences(result, differences(original, converted, self.case.reference.lazy))
        return result

    def _describe(self, result: Result, outline: Outline) -> None:
        candidate = self.case.candidate
        result.details |= {"architecture": outline.architecture, "parameters": outline.parameters}
        result.not_checked |= self._not_checked
        notes = []
        if candidate.checkpoint.tiny:
            notes.append(f"A tiny {outline.architecture} with drawn weights: {outline.layers} layers.")
        if candidate.checkpoint.tiny and self.case.recipe.stream:
            notes.append("A tiny model has no checkpoint to stream, so it was held whole.")
        if self.case.inputs.text is None and not candidate.checkpoint.tiny:
            notes.append("Token ids were drawn, since the model has no tokenizer that fits it.")
        if not isinstance(self.backend, OtherInterpreter):
            result.details |= {"attention": outline.attention} | (
                {"experts": outline.experts} if outline.experts else {}
            )
        if self._is_the_reference(outline, result):
            own = "Only the cache was put to the test." if STEPPING & {*self.checks} else "Nothing was put to the test."
            notes.append(f"The candidate is eager too, so its full passes run the reference's own code. {own}")
            if result.passed and not STEPPING & {*self.checks}:
                result.status, result.reason = "inconclusive", f"{notes.pop()} Add a check or an option that differs."
        seq = result.failure.example.get("seq", 0) if result.status == "error" and result.failure else 0
        if seq and outline.positions and seq + Prompts.new_tokens > outline.positions > 0:
            result.reason += f". The model has only {outline.positions} positions, so lower --seq."
        heads, ranks = outline.key_value_heads, self.backend.sizes.get("tp_size", 1)
        if result.status == "error" and isinstance(heads, int) and heads % ranks:
            result.reason += f". {ranks} ranks do not divide its {heads} key-value heads, so change --world-size."
        result.notes[:0] = notes

    def _is_the_reference(self, outline: Outline, result: Result) -> bool:
        backend, candidate = self.backend, self.case.candidate
        alone = isinstance(backend, Local) or (backend.mixture_of_experts and "mesh" not in backend.offers)
        kinds = {name.partition(":")[0] for name in (result.device, result.details.get("reference_device", "cpu"))}
        here = alone and len(kinds) == 1 and "kernels" not in result.details
        same = candidate.checkpoint == self.case.reference.checkpoint and not candidate.compile
        return here and same and {outline.attention, outline.experts} <= {"eager", None}


def _add_differences(result: Result, found: Sequence[Difference]) -> None:
    """A weight that no example reached, such as a rare expert's, can be wrong too."""
    groups: dict[str, list[str]] = {}
    for difference in sorted(found, key=lambda difference: not difference.fault):
        groups.setdefault(difference.how, []).append(difference.weight)
    texts = [
        f"In the candidate's checkpoint, {'each of ' * (len(names) > 1)}{listing(names)} {how}."
        for how, names in groups.items()
    ]
    if result.passed and any(difference.fault for difference in found):
        result.status, result.failure = "failed", Failure()
        result.reason = "No example showed it, but the candidate's weights are wrong."
    if result.failure is None:
        result.notes[:0] = [f"{text} No example showed an effect of that." for text in texts]
    else:
        result.failure.findings[:0] = [Finding("weights", text) for text in texts]
