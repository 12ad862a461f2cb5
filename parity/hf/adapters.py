"""PEFT adapters: a checkpoint that holds only changes to another one."""

import json
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from parity.common.errors import InvalidArgument, Skip
from parity.common.readers import require_no_pointer
from parity.hf.source import Source
from parity.results.text import listing

_CONFIG = "adapter_config.json"
_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


@dataclass(frozen=True)
class Adapter:
    name: str
    base: Source
    model_class: str | None
    """The class that it was trained in, if it says."""

    @classmethod
    def at(cls, source: Source, may_fetch: bool) -> "Adapter | None":
        if source.subfolder or (file := source.file(_CONFIG, offline=not may_fetch)) is None:
            return None
        require_no_pointer(file, *sorted(file.parent.glob("adapter_model.*"))[-1:])
        try:
            fields = json.loads(file.read_bytes())
            base = fields["base_model_name_or_path"]
        except (ValueError, LookupError, TypeError) as error:
            raise InvalidArgument(f"{file} is damaged ({error!r}). Save the adapter again.") from None
        if not base:
            raise InvalidArgument(f"{file} names no base model. Set base_model_name_or_path in it.")
        beside = Path(source.name).parent / base
        trained_in = _CLASSES.get(fields.get("task_type")) or (fields.get("auto_mapping") or {}).get("base_model_class")
        base = str(beside) if not Path(base).exists() and beside.exists() else base
        return cls(source.name, Source(base, None if Path(base).exists() else fields.get("revision")), trained_in)

    def _peft(self) -> Any:
        try:
            return import_module("peft")
        except ImportError:
            raise Skip(
                f"{self.name} is a PEFT adapter, and peft is not installed. Install it: pip install peft"
            ) from None

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        """Those of its weights, by the names that they have in the model."""
        weights = self._peft().load_peft_weights(self.name, device="cpu")
        return {n.removeprefix("base_model.model.").replace(".base_layer.", "."): w.shape for n, w in weights.items()}

    def sizes_for(self, model: Any) -> dict[str, int]:
        """An adapter does not record that it was trained with more labels or tokens, but its own weights show it."""
        wanted = {name: weight.shape for name, weight in model.state_dict().items() if weight.ndim}
        rows = {
            wanted[name][0]: own[0]
            for name, own in self._shapes.items()
            if name in wanted and own[0] != wanted[name][0]
        }
        sizes = {field: getattr(model.config, field, None) for field in ("num_labels", "vocab_size")}
        return {field: rows[size] for field, size in sizes.items() if size in rows}

    def applied_to(self, model: Any, merged: bool) -> tuple[Any, set[str]]:
        """The transformers model with the adapter's layers in it or `merged` away, and the weights that it replaces."""
        peft, names = self._peft(), list(model.state_dict())
        wrapped = peft.PeftModel.from_pretrained(model, self.name, torch_device="cpu")
        config = wrapped.active_peft_config
        if config.is_prompt_learning or not hasattr(wrapped, "merge_and_unload"):
            raise InvalidArgument(
                f"{self.name} is a {config.peft_type.value} adapter, which cannot be merged, so there are no two forms "
                "of it to compare. Check its base model, or call parity.check."
            )
        # from_pretrained only warns of such weights, and goes on with an adapter that may then do nothing.
        report = wrapped.load_adapter(self.name, wrapped.active_adapter, torch_device="cpu")
        if report.missing_keys or report.unexpected_keys:
            lacks = [f"it lacks {listing(report.missing_keys, 2)}"] if report.missing_keys else []
            extra = [f"nothing takes its {listing(report.unexpected_keys, 2)}"] if report.unexpected_keys else []
            raise InvalidArgument(
                f"The weights of the adapter {self.name} do not load: {', and '.join(lacks + extra)}. If it was saved "
                "from a compiled or wrapped model, save it again from the plain one. Otherwise correct its base model "
                "or its target_modules."
            )
        saved = {*(config.modules_to_save or ())}
        replaced = {name for name in names if name in self._shapes or not saved.isdisjoint(name.split("."))}
        return wrapped.merge_and_unload() if merged else wrapped.get_base_model(), replaced
