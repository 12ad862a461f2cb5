"""A run of a named model: what is refused before it, and what is added to its result after it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType

import torch

from parity.checks.inspection import Difference
from parity.checks.local import Local
from parity.common.dtypes import name_of
from parity.common.errors import InvalidArgument, Skip
from parity.common.paths import Inputs
from parity.examples.inputs import require_room_for_inputs
from parity.examples.rows import Row
from parity.examples.seeds import seeded
from parity.hf.checkpoint import EAGER, Unjoinable
from parity.hf.conversion import Changes, changes, misfits
from parity.hf.extent import Extent, extent_of
from parity.hf.loading import headline, quietly
from parity.hf.outline import Outline
from parity.hf.samples import MOST_ROWS
from parity.hf.sides import Candidate, Reference
from parity.hf.stepping import looks_ahead, unfit_checks
from parity.hf.storage import Rounding, declared_noise, drop_padding
from parity.recipes.conversions import add_changes
from parity.recipes.interpreter import OtherInterpreter
from parity.recipes.memory import must_stream
from parity.recipes.options import Recipe
from parity.results.parts import Failure
from parity.results.result import Result
from parity.results.text import listing
from parity.search.failure import apply_known_fault
from parity.search.item import Item
from parity.suite.budgets import Noise
from parity.suite.case import ON_REQUEST, STEPPING, Case
from parity.trace.devices import unavailable_device
from parity.trace.stepping import Prompts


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
        self._require_comparable()
        original = self.case.reference.checkpoint.outline(**EAGER)
        # Only the other environment knows which kernels it has.
        outline = candidate.checkpoint.outline(**({} if isinstance(backend, OtherInterpreter) else candidate.kernels))
        self._require_suited(outline)
        self._choose_checks(original)
        self._stream_if_needed(original)
        self._require_sound(original)
        self._outline = outline
        return outline

    def _require_comparable(self) -> None:
        case = self.case
        original, converted = case.reference.checkpoint, case.candidate.checkpoint
        if original.library.name != converted.library.name:
            wraps = {original.library.name, converted.library.name} == {"timm", "transformers"}
            fix = "Add --model-class AutoModelForImageClassification, or call" if wraps else "Call"
            raise InvalidArgument(
                f"{original.name} is a model of {original.library.name} and {converted.name} one of "
                f"{converted.library.name}, so they are not called alike. {fix} parity.check with call=."
            )
        self.case = replace(case, noise=declared_noise(original, converted, case.recipe.device) | case.noise)

    def _require_suited(self, outline: Outline) -> None:
        backend, kind, checkpoint = self.backend, outline.architecture, self.case.reference.checkpoint
        if not checkpoint.is_of_transformers and not isinstance(backend, Local | OtherInterpreter):
            raise InvalidArgument(
                f"The backend {backend.name} takes only transformers' models by name, and {kind} is one of "
                f"{checkpoint.library.name}. Leave --backend out, or write a suite."
            )
        if backend.mixture_of_experts and outline.experts is None:
            raise InvalidArgument(f"{kind} has no experts for the backend {backend.name} to check. Choose another.")
        if "mesh" in backend.offers and (axis := "ep" if backend.mixture_of_experts else "tp") not in outline.plans:
            raise InvalidArgument(
                f"transformers has no {axis} plan for {kind}, so each rank would run the whole model. Shard it in a "
                "suite of your own, or choose another backend."
            )

    def _choose_checks(self, outline: Outline) -> None:
        """Which checks apply shows only once the model's class is known."""
        case, checkpoint, asked = self.case, self.case.reference.checkpoint, self.case.recipe.checks
        unfit = {} if outline.generates else dict.fromkeys(STEPPING, f"{outline.architecture} generates no tokens")
        if checkpoint.adapter is not None or case.candidate.checkpoint.adapter is not None:
            unfit["backward"] = "a merged adapter has no gradients to compare with an unmerged one's"
        if "backward" in unfit or not checkpoint.is_of_transformers:
            if case.recipe.stream:
                what = (
                    "An adapter is merged into the whole model"
                    if "backward" in unfit
                    else f"{checkpoint.library.name} loads a model whole"
                )
                raise InvalidArgument(f"{what}, so it cannot be streamed. Leave --stream out.")
            case = replace(case, recipe=replace(case.recipe, stream=False))
        self._refuse_if_asked(unfit)
        checks = [check for check in case.recipe.wanted_checks if check not in unfit]
        if asked is None and not checkpoint.is_causal and "batch" in self.backend.checks:
            checks.append("batch")
        # A conversion is loaded as the original is, unless it is of another architecture.
        converted = case.candidate.checkpoint
        if (
            converted != checkpoint
            and checkpoint.is_of_transformers
            and type(converted.config()) is type(checkpoint.config())
        ):
            case = replace(
                case,
                candidate=replace(case.candidate, checkpoint=replace(converted, model_class=checkpoint.class_name)),
            )
        self.case = replace(case, checks=checks)

    def _stream_if_needed(self, outline: Outline) -> None:
        case, recipe = self.case, self.case.recipe
        ranks = self.backend.sizes.get("world_size", 1) if "mesh" in self.backend.offers else 0
        if not must_stream(recipe, outline, ranks, self.extent()):
            return
        if recipe.checks is None:
            why = "a streamed check would read the checkpoint again for each {}. Name it in --checks to have it"
            self._not_checked = {
                check: why.format("token" if check in STEPPING else "row")
                for check in self.checks
                if check in ON_REQUEST
            }
        self.case = replace(
            case,
            reference=replace(case.reference, lazy=True),
            candidate=replace(Candidate(**vars(case.candidate)), lazy=recipe.streams_the_candidate),
            checks=[check for check in self.checks if check not in self._not_checked],
        )

    def extent(self) -> Extent:
        recipe, samples = self.case.recipe, self.case.inputs
        rows = MOST_ROWS if recipe.max_examples else 1
        if samples.checkpoint.is_causal and not samples.files:
            return Extent(rows, recipe.seq)
        given = [samples(0, batch=rows, seq=recipe.seq, part=part) for part in range(len(samples.batches) or 1)]
        return extent_of(given, samples.checkpoint)

    def _require_sound(self, outline: Outline) -> None:
        original, converted = self.case.reference.checkpoint, self.case.candidate.checkpoint
        lazy = self.case.reference.lazy
        self._require_usable_inputs()
        drawn = tuple(self.case.reference.load(None)[1])
        self.case = replace(self.case, candidate=replace(self.case.candidate, drawn=drawn))
        if converted != original:
            try:
                after, faults = converted.load(None, merged=True, lazy=lazy, **EAGER)
                self._follow_storage(after)
                # A weight that is not on disk cannot be read when its block is reached.
                self._misfits = [Difference(name, how) for name, how in faults.items() if lazy and name not in drawn]
            except Unjoinable:
                self._misfits = misfits(original, converted)
                if not self._misfits:
                    raise
            if converted.vocab < original.vocab:
                raise InvalidArgument(
                    f"{converted.name} has {converted.vocab} tokens, and {original.name} has {original.vocab}. The "
                    "candidate must be a conversion of the same model."
                )
        if outline.generates and (not lazy or ON_REQUEST & {*self.checks}):
            self._require_decodable()

    def _follow_storage(self, after: torch.nn.Module) -> None:
        """Padding and a narrower dtype are how a conversion stores the model, and no part of what that computes."""
        case = self.case
        original, converted = case.reference.checkpoint, case.candidate.checkpoint
        vocab = original.vocab if converted.vocab > original.vocab else 0
        drop_padding(after, vocab)
        rounding = Rounding.of(original.load(None, merged=True, lazy=case.reference.lazy, **EAGER)[0], after, converted)
        self.case = replace(
            case,
            reference=replace(case.reference, conversion=converted, rounding=rounding),
            candidate=replace(case.candidate, vocab=vocab),
        )

    def _require_usable_inputs(self) -> None:
        samples = self.case.inputs
        given = [samples(0, part=part) for part in range(len(samples.batches) or 1)]
        if samples.files and self.case.recipe.checks is None and all(Row.of(Inputs((), g)).batch < 2 for g in given):
            self._leave_out({"batch": "the inputs have only one row"})

    def _require_decodable(self) -> None:
        original, samples = self.case.reference.checkpoint, self.case.inputs
        with seeded(0), quietly():
            model = self.case.reference(torch.float32)
            try:
                acausal = original.is_causal and looks_ahead(model, original.vocab)
                inputs = Inputs((), samples(0, seq=min(8, self.case.recipe.seq)))
                inputs = inputs.map(lambda _, t: t.float() if t.is_floating_point() else t)
                unfit = unfit_checks(model, inputs) if ON_REQUEST & {*self.checks} else {}
            except Exception as error:
                if original.is_causal and not samples.files:
                    raise InvalidArgument(f"{original.name} cannot run on token ids alone. {headline(error)}") from None
                fix = "Check that its processor's files are complete and fit it, or give other inputs with --inputs."
                lines = [f"{original.name} cannot run on its inputs. {headline(error)}", fix, *samples.notes]
                raise InvalidArgument("\n".join(lines)) from None
        if unfit.keys() == STEPPING and not original.is_causal:
            self.case = replace(self.case, inputs=replace(samples, are_prompts=False))
        if acausal:
            fix = (
                " (--set is_decoder=true would make it so)"
                if getattr(model.config, "is_decoder", None) is False
                else ""
            )
            why = f"{original.name} is not causal{fix}: a token changes the logits before it"
            unfit = dict.fromkeys(sorted(STEPPING), why)
        self._leave_out(unfit)

    def _leave_out(self, unfit: Mapping[str, str]) -> None:
        """A default check that does not apply is listed with the reason. One that was asked for is refused."""
        unfit = {check: why for check, why in unfit.items() if check in self.checks}
        self._refuse_if_asked(unfit)
        self._not_checked = {**self._not_checked, **unfit}
        self.case = replace(self.case, checks=[check for check in self.checks if check not in unfit])

    def _refuse_if_asked(self, unfit: Mapping[str, str]) -> None:
        if refused := [check for check in self.case.recipe.checks or () if check in unfit]:
            raise InvalidArgument(f"{refused[0]} cannot be checked, since {unfit[refused[0]]}. Leave that check out.")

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
            add_changes(result, Changes(self._misfits), ignore=())
            return result
        with quietly():
            result = search()
            if result.status == "failed":
                result = self._beside_other_rounding(result, search)
        self._describe(result, outline)
        original, converted = self.case.reference.checkpoint, self.case.candidate.checkpoint
        if converted != original and result.status in ("passed", "inconclusive", "failed"):
            try:
                found = changes(
                    original, converted, self.case.reference.lazy, self.case.inputs(0, seq=self.case.recipe.seq)
                )
                add_changes(result, found, self.case.recipe.ignore)
            except InvalidArgument as error:
                result.status, result.reason = "error", str(error)
        apply_known_fault(result, self.case.recipe.known_fault)
        return result

    def _beside_other_rounding(self, failed: Result, search: Callable[[], Result]) -> Result:
        """Weights that were changed first, as by folding a norm into a matrix, round otherwise than the reference's.

        One changed weight alone cannot keep what the model computes, so it gets no benefit of the doubt.
        """
        case, rounding = self.case, self.case.reference.rounding
        if len(rounding.changed) < 2 or case.noise or self.dtype != torch.float32:
            return failed
        dtype = rounding.dtypes[min(rounding.changed)]
        self.case = replace(case, noise=Noise(arithmetic=dtype))
        result, self.case = search(), case
        if not result.passed:
            return failed
        result.status = "inconclusive"
        result.reason = (
            f"The candidate differs from the reference, but by no more than {name_of(dtype)} rounds. It stores changed "
            f"weights in that dtype, such as {min(rounding.changed)}, so a small fault would look the same. Check a "
            f"copy that was saved in float32, or accept that with --noise arithmetic={name_of(dtype)}."
        )
        return result

    def _describe(self, result: Result, outline: Outline) -> None:
        candidate = self.case.candidate
        result.details |= {"architecture": outline.architecture, "parameters": outline.parameters}
        result.not_checked |= self._not_checked
        notes = []
        if candidate.checkpoint.tiny:
            depth = f": {outline.layers} layers" if outline.layers else ""
            notes.append(f"A tiny {outline.architecture} with drawn weights{depth}.")
        if candidate.checkpoint.tiny and self.case.recipe.stream:
            notes.append("A tiny model has no checkpoint to stream, so it was held whole.")
        notes += self.case.inputs.notes
        if candidate.drawn:
            notes.append(f"The checkpoint lacks {listing(candidate.drawn, 8)}. Both sides got the same drawn values.")
        if dtypes := sorted({*map(name_of, self.case.reference.rounding.dtypes.values())}):
            notes.append(f"The candidate stores weights in {listing(dtypes)}, so the reference's were rounded alike.")
        if candidate.checkpoint.adapter is not None:
            notes.append(f"The candidate is the adapter merged into {candidate.checkpoint.base.name}.")
        if not isinstance(self.backend, OtherInterpreter):
            result.details |= {"attention": outline.attention} | (
                {"experts": outline.experts} if outline.experts else {}
            )
        if self._is_the_reference(outline, result):
            tested = (["the cache"] if STEPPING & {*self.checks} else []) + (
                ["batching"] if "batch" in self.checks else []
            )
            own = f"That leaves {' and '.join(tested)} to be tested." if tested else "Nothing was put to the test."
            notes.append(f"The candidate is eager too, so its full passes run the reference's own code. {own}")
            if result.passed and not tested:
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
        same &= candidate.checkpoint.adapter is None
        return here and same and {outline.attention, outline.experts} <= {"eager", None}
