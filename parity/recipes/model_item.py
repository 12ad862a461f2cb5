"""A run of a named model: what is refused before it, and what is added to its result after it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from parity.dtypes import name_of
from parity.engine.item import Item
from parity.errors import InvalidArgument, Skip
from parity.examples.seeds import seeded
from parity.execution.devices import unavailable_device
from parity.execution.stepping import Prompts
from parity.hf.checkpoint import EAGER, Outline, Unjoinable
from parity.hf.conversion import Difference, differences, misfits
from parity.hf.loading import headline, quietly
from parity.hf.sides import Candidate, Reference
from parity.hf.stepping import hands_out_its_cache, looks_ahead
from parity.limits import how_to_raise, limit
from parity.recipes.interpreter import OtherInterpreter
from parity.results.model import Failure, Finding, Result
from parity.results.text import listing
from parity.running.local import Local
from parity.suite.case import STEPPING, Case

# Peak bytes per parameter, without and with a backward pass: both sides, and the reference's float64 twin.
_FORWARD_BYTES, _BACKWARD_BYTES = 20, 40
# Each rank also gets the weights, and loads a reference of its own.
_RANK_BYTES = 8


class ModelCase(Case):
    reference: Reference
    candidate: Candidate


class DefaultChecks(tuple[str, ...]):
    """Checks that nobody asked for by name, so that one which a model cannot do is left out and is no error."""


class ModelItem(Item):
    case: ModelCase
    _outline: Outline | None = None
    _cacheless = False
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
        original = self.case.reference.checkpoint.outline(**EAGER)
        # Only the other environment knows which kernels it has.
        outline = candidate.checkpoint.outline(**({} if isinstance(backend, OtherInterpreter) else candidate.kernels))
        self._require_suited(outline)
        self._require_memory(original)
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

    def _require_memory(self, outline: Outline) -> None:
        backward, room = "backward" in self.checks, limit("memory")
        ranks = self.backend.sizes.get("world_size", 1) if "mesh" in self.backend.offers else 0
        needed = outline.parameters * ((_BACKWARD_BYTES if backward else _FORWARD_BYTES) + _RANK_BYTES * ranks)
        if needed > room:
            lighter = " --checks forward,decode,generate," * (outline.parameters * _FORWARD_BYTES < room)
            raise InvalidArgument(
                f"{self.case.reference.checkpoint.name} has {outline.parameters:,} parameters, so checking it takes "
                f"about {needed / 1e9:,.0f} GB of memory, and the limit is {room / 1e9:,.0f} GB. Use{lighter} --tiny, "
                "or its first layers only, as with --set num_hidden_layers=2, or "
                f"{how_to_raise('memory', f'{-(-needed // 10**9)}GB')}."
            )

    def _require_sound(self) -> None:
        original, converted = self.case.reference.checkpoint, self.case.candidate.checkpoint
        self.case.inputs(batch=1, seq=1, padding=0, seed=0)
        if converted != original:
            try:
                converted.load(torch.float32, **EAGER)
            except Unjoinable:
                self._misfits = misfits(original, converted)
                if not self._misfits:
                    raise
            if converted.vocab < original.vocab:
                raise InvalidArgument(
                    f"{converted.name} has {converted.vocab} tokens, and {original.name} has {original.vocab}. The "
                    "candidate must be a conversion of the same model."
                )
        with seeded(0), quietly():
            model = self.case.reference(torch.float32)
            try:
                acausal = looks_ahead(model, original.vocab)
            except Exception as error:
                raise InvalidArgument(f"{original.name} cannot run on token ids alone. {headline(error)}") from None
            self._cacheless = "decode" in self.checks and not hands_out_its_cache(model)
        if acausal and STEPPING & {*self.checks}:
            fix = "--set is_decoder=true, or " * (getattr(model.config, "is_decoder", None) is False)
            raise InvalidArgument(
                f"{original.name} is not causal: a token changes the logits before it, so it cannot be decoded step "
                f"by step. Use {fix}--checks forward,backward."
            )
        if self._cacheless and not isinstance(self.case.checks, DefaultChecks):
            raise InvalidArgument(f"{original.name} returns no cache, so it cannot decode. Leave that check out.")
        if self._cacheless:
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
            _add_differences(result, differences(original, converted))
        return result

    def _describe(self, result: Result, outline: Outline) -> None:
        candidate = self.case.candidate
        result.details |= {"architecture": outline.architecture, "parameters": outline.parameters}
        if self._cacheless:
            result.not_checked["decode"] = f"{outline.architecture} returns no cache"
        notes = []
        if candidate.checkpoint.tiny:
            notes.append(f"A tiny {outline.architecture} with drawn weights: {outline.layers} layers.")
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
