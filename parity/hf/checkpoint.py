"""Loads the config, weights and processor of a model that a user has named, or explains why it cannot."""

import contextlib
import copy
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from parity.common.errors import InvalidArgument, Skip, suggest
from parity.common.readers import require_no_pointer
from parity.hf.adapters import Adapter
from parity.hf.classes import CAUSAL
from parity.hf.library import Library
from parity.hf.loading import (
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    follow_the_hub,
    headline,
    import_transformers,
    pretrained,
    quietly,
)
from parity.hf.other_libraries import Diffusers, Timm, library_for
from parity.hf.outline import Outline
from parity.hf.sizes import Fields, depth_of, kind_of, shallower
from parity.hf.source import Source
from parity.hf.weight_files import Stored, pickled_in, stored_in, wrong_shape
from parity.results.text import listing

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
MISSING = "is missing"
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_MOST_SKETCHED = 100_000_000


class Unjoinable(InvalidArgument):
    """The files are sound, but their tensors do not fit together."""


@dataclass(frozen=True)
class Checkpoint:
    """`name` is a folder or a name on the hub. If `tiny`, only the config is read, and `name` may be a model type."""

    name: str
    tiny: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    parts: int = 1
    """The number of ranks or servers that a tiny model must be split over."""
    model_class: str | None = None
    """The name of a class in its library, if not the checkpoint's own."""

    @cached_property
    def adapter(self) -> Adapter | None:
        path, source = Path(self.name), Source.of(self.name)
        if self._is_type or path.is_file() or (path / "config.json").exists() or self._listed:
            return None
        with quietly():
            follow_the_hub(source.name, source.options)
            return Adapter.at(source, may_fetch=source.folder is None)

    @property
    def base(self) -> Source:
        """Where the config and the whole weights are."""
        return self._listed.source if self._listed else self.adapter.base if self.adapter else Source.of(self.name)

    @cached_property
    def _listed(self) -> Library | None:
        """The library that knows the model by this name alone, with no files to read."""
        if self._is_type or Path(self.name).exists() or ("/" in self.name and not self.tiny):
            return None
        return (Diffusers.of_class(self.name) if self.tiny else None) or Timm.of_name(self.name)

    @cached_property
    def library(self) -> Library:
        if self._listed and not (self.tiny or self.base.name):
            raise InvalidArgument(f"timm has no weights for {self.name} on the hub. Add --tiny to have some drawn.")
        if self._listed and self.tiny:
            return self._listed
        self._require_a_model()
        transformers, base = import_transformers(), self.base
        with self._explained("its config"):
            if self._is_type:
                return Library(base, transformers.AutoConfig.for_model(self.name, **_updated({}, self.overrides)))
            follow_the_hub(base.name, base.options)
            other = library_for(base, base.peek("config.json", offline=True))
            # transformers can wrap a timm model in its own classes.
            if other is not None and not (isinstance(other, Timm) and (self.model_class or self.adapter)):
                return other
            config = pretrained(base.name, "AutoConfig", trust_remote_code=self.trust_remote_code, **base.options)
            return Library(base, config, self.trust_remote_code)

    @property
    def is_local(self) -> bool:
        return os.path.isdir(self.base.name)

    @property
    def is_of_transformers(self) -> bool:
        return type(self.library) is Library

    @cached_property
    def class_name(self) -> str:
        asked = self.model_class or (self.adapter.model_class if self.adapter else None)
        with quietly():
            return self.library.class_name(asked, wants_decoder=self.overrides.get("is_decoder") is True)

    @property
    def is_causal(self) -> bool:
        """Whether it is a causal LM that reads only text."""
        return self.class_name == CAUSAL

    @property
    def quantization(self) -> Fields:
        """What its config says about how its weights are quantized."""
        return dict(self._fields.get("quantization_config") or {})

    def config(self) -> Any:
        return self.library.config_of(self._fields)

    def stored(self) -> dict[str, Stored]:
        """The weights in its files. Those of a model on the hub must have been fetched."""
        folder = None if self.tiny else self.base.folder
        return {} if folder is None else stored_in(folder, self.library.weight_files()) or pickled_in(folder)

    def require_sound_files(self) -> None:
        """What the cache lacks of a model on the hub is still to be fetched, so only a folder is looked at."""
        if self.is_local:
            self.stored()

    def load(self, dtype: torch.dtype | None, merged: bool = False, **options: Any) -> tuple[Any, dict[str, str]]:
        """Return the model, and what is wrong with each weight that the checkpoint failed to supply.

        With no `dtype`, no weight loses a digit. An adapter's layers stay beside the weights unless `merged`.
        """
        if self.tiny:
            with quietly():
                options.pop("lazy", None)
                return self.reloaded(self._build(self._fields, **EAGER), dtype=dtype, **options), {}
        fields = self._fields if self.overrides or self.adapter else None
        with self._explained("its weights"):
            dtype = dtype or (self._stored_dtype() if options.get("lazy") else self._exact_dtype())
            model, report = self.library.load(self.class_name, fields, dtype, **options)
        if self.adapter is None:
            return model, _faults(report)
        with self._explained("its adapter"):
            model, replaced = self.adapter.applied_to(model, merged)
        return model, {name: how for name, how in _faults(report).items() if name not in replaced}

    def reloaded(self, model: Any, **options: Any) -> Any:
        """A model with the weights of `model`, as the library would load them with these `options`."""
        return self.library.reloaded(model, self._fields, **options)

    def sketch(self, runnable: bool = False) -> Any:
        """The model on the meta device. A `runnable` one has random weights instead, if it is small enough."""
        fields = self._fields  # Shrinking a config runs the model, which the meta device cannot do.
        with quietly(), torch.random.fork_rng(devices=[]):
            with torch.device("meta"):
                model = self._build(fields, **EAGER)
            is_small = runnable and sum(weight.numel() for weight in model.parameters()) <= _MOST_SKETCHED
            return self._build(fields, **EAGER) if is_small else model

    def save(self, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
        """Write a checkpoint with the weight names that the hub uses, which every release of its library reads."""
        with quietly(), torch.random.fork_rng(devices=[]):
            # A model that was loaded would be saved under the names that it was loaded from.
            model = self._build(self._fields, **EAGER)
            model.load_state_dict(weights)
            self.library.save(model, folder)

    def outline(self, **options: Any) -> Outline:
        fields, _ = self._fields, self.class_name
        try:
            with torch.device("meta"), quietly():
                model = self._build(fields, **options)
        except Exception as error:
            asked = options not in ({}, EAGER)
            fix = "Choose another implementation, or leave it out." if asked else "Check its config."
            text = f"{self.library.name} cannot build {self.name} as asked. {headline(error)}\n{fix}"
            raise InvalidArgument(text) from None
        return Outline.of(model, depth_of(fields), self.vocab, self._stored_dtype())

    def _exact_dtype(self) -> torch.dtype:
        dtypes = {weight.dtype for weight in (self.stored() if self.is_local else {}).values() if weight.dtype}
        return dtypes.pop() if len(dtypes) == 1 and not (self.adapter or self.quantization) else torch.float32

    def _stored_dtype(self) -> torch.dtype:
        """By the files where they are at hand, since a config may say otherwise."""
        weights = self.stored().values() if self.is_local else ()
        largest, config = max(weights, key=lambda w: math.prod(w.shape), default=None), self.library.stored.to_dict()
        claimed = config.get("dtype") or config.get("torch_dtype")
        return (largest.dtype if largest else None) or getattr(torch, str(claimed), torch.float32)

    @cached_property
    def vocab(self) -> int:
        return int(getattr(self.config().get_text_config(decoder=True), "vocab_size", 0) or 0)

    @property
    def _sources(self) -> list[Source]:
        """An adapter may bring files of its own, in place of those of its base."""
        return [] if self.tiny else [Source.of(self.name), self.base] if self.adapter else [self.base]

    def read_json(self, file: str) -> Any:
        """What one of its other files holds, or None if it has no such file."""
        for found in filter(None, (source.file(file, offline=False) for source in self._sources)):
            with self._explained(f"its {file}"):
                return json.loads(found.read_bytes())
        return None

    def tokenizer(self) -> Any:
        return self._preprocessor("tokenizer", ("AutoTokenizer",), TOKENIZER_FILES + _VOCABULARY_FILES)

    def processor(self) -> Any:
        own = None if self.tiny else self.library.processor(self._fields)
        return own or self._preprocessor("processor", ("AutoProcessor", "AutoFeatureExtractor"), PROCESSOR_FILES)

    def _preprocessor(self, what: str, classes: Sequence[str], files: Sequence[str]) -> Any:
        """None if it has none of these `files`, where transformers may make an empty one or ask for a converter."""
        places = itertools.product((True, False), self._sources if self.is_of_transformers else (), files)
        if (source := next((source for offline, source, file in places if source.file(file, offline)), None)) is None:
            return None
        options = {"trust_remote_code": self.trust_remote_code, **source.options}
        for kind in classes[:-1]:
            with contextlib.suppress(Exception), quietly():
                return pretrained(source.name, kind, **options)
        with self._explained(f"its {what}"):
            return pretrained(source.name, classes[-1], **options)

    def _require_a_model(self) -> None:
        base, path = self.base, Path(self.base.name)
        if path.is_file():
            raise InvalidArgument(f"{path} is a file. Give the folder that holds config.json and the weights.")
        if self.adapter is not None and self.tiny:
            raise InvalidArgument(f"{self.name} is an adapter, whose weights --tiny would not look at. Leave that out.")
        if not path.exists() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base.name):
            raise InvalidArgument(f"There is no folder {path}, and that is no name on the hub. Check the path.")
        if self._is_type or base.file("config.json", offline=True):
            return
        if self.tiny and not path.exists() and "/" not in self.name:
            # Few names on the hub have no owner, so this is more likely a misspelled model type.
            types = {name.replace("-", "_"): name for name in import_transformers().CONFIG_MAPPING}
            if meant := types.get(self.name.lower().replace("-", "_")):
                raise InvalidArgument(f"There is no model type {self.name!r}. Did you mean {meant!r}?")
        if parts := base.pipeline_models():
            raise InvalidArgument(
                f"{self.name} is a whole diffusers pipeline, which is checked one model at a time. Name one or more of "
                f"these: {' '.join(f'{self.name.rstrip(os.sep)}/{part}' for part in parts)}"
            )
        if path.is_dir():
            inner = [str(found.parent) for found in sorted(path.glob("*/config.json"))]
            fix = f"Did you mean {listing(inner)}?" if inner else "Give a folder that save_pretrained wrote."
            raise InvalidArgument(f"The folder {path} has no config.json, so it holds no model. {fix}")

    @property
    def _is_type(self) -> bool:
        return self.tiny and not Path(self.name).is_dir() and self.name in import_transformers().CONFIG_MAPPING

    @cached_property
    def _fields(self) -> Fields:
        fields: Fields = self.library.stored.to_dict()
        self._require_known(fields)
        if self.adapter is not None:
            with self._explained("its adapter"), torch.random.fork_rng(devices=[]):
                with torch.device("meta"):
                    base = self._build(fields, **EAGER)
                fields = _updated(fields, self.adapter.sizes_for(base))
        for name, value in self.overrides.items() if self.is_of_transformers else ():
            fields = shallower(fields, value) if kind_of(name) == "depth" and type(value) is int else fields
        fields = _updated(fields, self.overrides)
        if not self.tiny:
            return fields
        fields.pop("quantization_config", None)
        kind = self.class_name

        def build(fields: Fields) -> Any:
            return self._build(_updated(fields, self.overrides), **EAGER)

        try:
            with quietly(), torch.random.fork_rng(devices=[]):
                return _updated(self.library.shrunk(kind, fields, build, self.parts), self.overrides)
        except InvalidArgument as error:
            raise InvalidArgument(f"--tiny cannot shrink {self.name}: {error}") from None

    def _require_known(self, fields: Fields) -> None:
        """A config accepts any field, so a misspelled override would silently change nothing."""
        # A model type's config was built with the overrides, so it has them all, right or wrong.
        given = {name: value for name, value in fields.items() if not (self._is_type and name in self.overrides)}
        for name in self.overrides:
            known: Any = dict.fromkeys(self.library.field_names()) | given
            for part in name.split("."):
                if not isinstance(known, Mapping) or part not in known:
                    names = sorted(map(str, known)) if isinstance(known, Mapping) else []
                    raise InvalidArgument(f"The config of {self.name} has no field {name!r}. {suggest(part, names)}")
                known = known[part]

    def _build(self, fields: Fields, **options: Any) -> Any:
        return self.library.build(self.class_name, fields, **options)

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            with quietly():
                yield
        except (Skip, InvalidArgument):
            raise
        except Exception as error:
            if "automatic conversion" in str(error):
                raise Unjoinable(
                    f"{self.name}: weights that transformers joins as it loads, such as a layer's experts, are missing "
                    "or misshapen. Download or save the model again."
                ) from None
            if folder := self.base.folder:
                require_no_pointer(*sorted(folder.glob("*")))
            if isinstance(error, SafetensorError):
                self.stored()  # This names the file.
            raise InvalidArgument(f"{self.name}: {what} cannot be loaded. {self._advice(error)}") from None

    def _advice(self, error: Exception) -> str:
        text = str(error)
        if "trust_remote_code" in text:
            return "It comes with code of its own. If you have read that code and trust it, add --trust-remote-code."
        if "valid model identifier" in text:
            absent = "" if "/" in self.name else " A name of timm or diffusers needs that library to be installed."
            fix = f"Check the name, or run `hf auth login`.{absent}"
            return f"There is no such folder, and the hub has no such model. {fix}"
        if isinstance(error, ImportError):
            return f"{headline(error)}\nInstall what it lacks."
        if "does not recognize this architecture" in text:
            return f"transformers {import_transformers().__version__} does not know its model_type. Upgrade it."
        if "size mismatch" in text and self.adapter is not None:
            return (
                f"{headline(error)}\nIt was trained on a model of other sizes than {self.base.name}. Correct its base."
            )
        if self._is_type:
            return f"{headline(error)}\nCorrect its defaults with --set NAME=VALUE, or name a checkpoint."
        return f"{headline(error)}\nIf a file is damaged or missing, download or save the model again."


def _faults(report: Mapping[str, Any]) -> dict[str, str]:
    faults = dict.fromkeys(sorted(report.get("missing_keys", ())), MISSING)
    for mismatch in sorted(report.get("mismatched_keys", ())):
        if isinstance(mismatch, str):
            faults[mismatch] = "has the wrong shape"
        else:
            faults[mismatch[0]] = wrong_shape(tuple(mismatch[1]), tuple(mismatch[2]))
    return faults


def _updated(fields: Fields, overrides: Mapping[str, Any]) -> Fields:
    """A name such as `text_config.sliding_window` reaches into a part of the config."""
    fields = copy.deepcopy(fields)
    for name, value in overrides.items():
        *parts, last = name.split(".")
        holder = fields
        for part in parts:
            holder = holder.setdefault(part, {})
        holder[last] = copy.deepcopy(value)
        if last == "num_labels" and len(holder.get("id2label") or ()) != value:
            # A config stores only the names of its labels, and counts those.
            holder.pop("id2label", None)
            holder.pop("label2id", None)
    return fields
