"""Loads the config, weights and processor of a model that a user has named, or explains why it cannot."""

import contextlib
import copy
import inspect
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from parity.common.dtypes import name_of
from parity.common.errors import InvalidArgument, Skip, suggest
from parity.hf.adapters import Adapter
from parity.hf.classes import CAUSAL, class_for
from parity.hf.loading import (
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    follow_the_hub,
    headline,
    import_transformers,
    known_to_exist,
    pretrained,
    quietly,
)
from parity.hf.sizes import Fields, depth_of, kind_of, shallower
from parity.hf.tiny import shrunk
from parity.hf.weight_files import Stored, stored_in, wrong_shape
from parity.results.text import listing
from parity.trace.lazy import blocks_of

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
MISSING = "is missing"
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_MOST_SKETCHED = 100_000_000


class Unjoinable(InvalidArgument):
    """The files are sound, but their tensors do not fit together."""


@dataclass(frozen=True)
class Outline:
    """What can be told about a model without its weights."""

    architecture: str
    parameters: int
    layers: int
    attention: str
    experts: str | None
    """How its experts are computed. None for a dense model."""
    positions: int | None
    key_value_heads: int | None
    vocab: int
    hidden: int
    heads: int
    block_parameters: int
    largest_in_block: int
    block_width: int
    """About how many values pass between the modules of one block for each token."""
    generates: bool
    stored_dtype: str
    plans: frozenset[str]
    """The axes, "tp" and "ep", that transformers knows how to shard it along."""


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
    """The name of a class in transformers, if not the checkpoint's own."""

    @cached_property
    def adapter(self) -> Adapter | None:
        path = Path(self.name)
        if self._is_type or path.is_file() or (path / "config.json").exists():
            return None
        with quietly():
            follow_the_hub(self.name, {})
            is_cached = path.is_dir() or self._has_file(self.name, "config.json", offline=True)
            return Adapter.at(self.name, may_fetch=not is_cached)

    @property
    def base(self) -> str:
        """The checkpoint that has the config and the whole weights."""
        return self.name if self.adapter is None else self.adapter.base

    @cached_property
    def class_name(self) -> str:
        asked = self.model_class or (self.adapter.model_class if self.adapter else None)
        with quietly():
            return class_for(self._stored, asked, wants_decoder=self.overrides.get("is_decoder") is True)

    @property
    def is_causal(self) -> bool:
        """Whether it is a causal LM that reads only text."""
        return self.class_name == CAUSAL

    def config(self) -> Any:
        return self._config_of(self._fields)

    def stored(self) -> dict[str, Stored]:
        """The weights in its safetensors files. Those of a model on the hub must have been fetched."""
        with contextlib.suppress(OSError):
            return stored_in(
                Path(import_transformers().utils.cached_file(self.base, "config.json", local_files_only=True)).parent
            )
        return {}

    def require_sound_files(self) -> None:
        """What the cache lacks of a model on the hub is still to be fetched, so only a folder is looked at."""
        if not self.tiny and Path(self.base).is_dir():
            stored_in(Path(self.base))

    def load(self, dtype: torch.dtype | None, merged: bool = False, **options: Any) -> tuple[Any, dict[str, str]]:
        """Return the model, and what is wrong with each weight that the checkpoint failed to supply.

        With no `dtype`, it has that of its checkpoint. An adapter's layers stay beside the weights unless `merged`.
        """
        if self.tiny:
            with quietly():
                options.pop("lazy", None)
                return reloaded(self._build(self._fields, **EAGER), dtype=dtype, **options), {}
        config = {"config": self.config()} if self.overrides or self.adapter else {}
        # The argument was renamed, and --python may lead to an older release.
        spelling = "dtype" if hasattr(import_transformers().PretrainedConfig(), "dtype") else "torch_dtype"
        with self._explained("its weights"):
            model, report = pretrained(
                self.base,
                self.class_name,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **{spelling: dtype or self._stored_dtype(), **config, **options},
            )
        if self.adapter is None:
            return model, _faults(report)
        with self._explained("its adapter"):
            model, replaced = self.adapter.applied_to(model, merged)
        return model, {name: how for name, how in _faults(report).items() if name not in replaced}

    def sketch(self, runnable: bool = False) -> Any:
        """The model on the meta device. A `runnable` one has random weights instead, if it is small enough."""
        fields = self._fields  # Shrinking a config runs the model, which the meta device cannot do.
        with quietly(), torch.random.fork_rng(devices=[]):
            with torch.device("meta"):
                model = self._build(fields, **EAGER)
            is_small = runnable and model.num_parameters() <= _MOST_SKETCHED
            return self._build(fields, **EAGER) if is_small else model

    def save(self, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
        """Write a checkpoint with the weight names that the hub uses, which every release of transformers reads."""
        with quietly(), torch.random.fork_rng(devices=[]):
            # A model that was loaded would be saved under the names that it was loaded from.
            model = self._build(self._fields, **EAGER)
            model.load_state_dict(weights)
            model.save_pretrained(folder)

    def outline(self, **options: Any) -> Outline:
        fields = self._fields
        try:
            with torch.device("meta"), quietly():
                model = self._build(fields, **options)
        except Exception as error:
            asked = options not in ({}, EAGER)
            fix = "Choose another implementation, or leave it out." if asked else "Check its config."
            raise InvalidArgument(f"transformers cannot build {self.name} as asked. {headline(error)}\n{fix}") from None
        routed = any("expert" in name or "router" in name for name, _ in model.named_parameters())
        text = model.config.get_text_config(decoder=True)
        embedding = None
        with contextlib.suppress(NotImplementedError, AttributeError):  # A convolutional network has none.
            embedding = model.get_input_embeddings()
        blocks = [list(block.parameters()) for block in blocks_of(model).values()]
        sizes = [sum(weight.numel() for weight in block) for block in blocks]
        # An encoder or a vision tower is held whole, together with the first block.
        beside = model.num_parameters() - sum(sizes) - 2 * self.vocab * getattr(embedding, "embedding_dim", 0)
        return Outline(
            architecture=type(model).__name__,
            parameters=model.num_parameters(),
            layers=depth_of(fields),
            attention=model.config._attn_implementation,
            experts=(getattr(model.config, "_experts_implementation", None) or "eager") if routed else None,
            positions=getattr(text, "max_position_embeddings", None),
            key_value_heads=getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", None),
            vocab=self.vocab,
            hidden=getattr(embedding, "embedding_dim", 0),
            heads=_largest(getattr(text, "num_attention_heads", None)),
            block_parameters=max(sizes, default=0) + max(beside, 0),
            largest_in_block=max((weight.numel() for block in blocks for weight in block), default=0),
            block_width=max((sum(sum(weight.shape[-2:]) for weight in block) for block in blocks), default=0),
            generates=model.can_generate(),
            stored_dtype=name_of(self._stored_dtype()),
            plans=frozenset(axis for axis in ("tp", "ep") if _has_plan(model.config, axis)),
        )

    def _stored_dtype(self) -> torch.dtype:
        """By the files where they are at hand, since a config may say otherwise."""
        weights = sorted(self.stored().values() if Path(self.base).is_dir() else (), key=lambda w: math.prod(w.shape))
        claimed = self._stored.to_dict().get("dtype") or self._stored.to_dict().get("torch_dtype")
        return (weights[-1].dtype if weights else None) or getattr(torch, str(claimed), torch.float32)

    @cached_property
    def vocab(self) -> int:
        return int(getattr(self.config().get_text_config(decoder=True), "vocab_size", 0) or 0)

    def read_json(self, file: str) -> Any:
        """What one of its other files holds, or None if it has no such file."""
        for name in () if self.tiny else dict.fromkeys([self.name, self.base]):
            if self._has_file(name, file, offline=False):
                with self._explained(f"its {file}"):
                    found = import_transformers().utils.cached_file(name, file, local_files_only=True)
                    return json.loads(Path(found).read_bytes())
        return None

    def tokenizer(self) -> Any:
        return self._preprocessor("tokenizer", ("AutoTokenizer",), TOKENIZER_FILES + _VOCABULARY_FILES)

    def processor(self) -> Any:
        return self._preprocessor("processor", ("AutoProcessor", "AutoFeatureExtractor"), PROCESSOR_FILES)

    def _preprocessor(self, what: str, classes: Sequence[str], files: Sequence[str]) -> Any:
        """None if it has none of these `files`, where transformers may make an empty one or ask for a converter."""
        places = itertools.product((True, False), dict.fromkeys([self.name, self.base]), files)
        found = (name for offline, name, file in places if self._has_file(name, file, offline))
        if self.tiny or (name := next(found, None)) is None:
            return None
        for kind in classes[:-1]:
            with contextlib.suppress(Exception), quietly():
                return pretrained(name, kind, trust_remote_code=self.trust_remote_code)
        with self._explained(f"its {what}"):
            return pretrained(name, classes[-1], trust_remote_code=self.trust_remote_code)

    @staticmethod
    def _has_file(name: str, file: str, offline: bool) -> bool:
        offline = offline or known_to_exist(name, file, {}) is False
        with contextlib.suppress(OSError, ValueError):
            return bool(import_transformers().utils.cached_file(name, file, local_files_only=offline))
        return False

    @cached_property
    def _stored(self) -> Any:
        """The config as its authors left it."""
        transformers, path = import_transformers(), Path(self.base)
        if path.is_file():
            raise InvalidArgument(f"{path} is a file. Give the folder that holds config.json and the weights.")
        if path.is_dir() and not (path / "config.json").is_file():
            inner = [str(found.parent) for found in sorted(path.glob("*/config.json"))]
            fix = f"Did you mean {listing(inner)}?" if inner else "Give a folder that save_pretrained wrote."
            raise InvalidArgument(f"The folder {path} has no config.json, so it holds no transformers model. {fix}")
        if self.adapter is not None and self.tiny:
            raise InvalidArgument(f"{self.name} is an adapter, whose weights --tiny would not look at. Leave that out.")
        if not path.exists() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.base):
            raise InvalidArgument(f"There is no folder {path}, and that is no name on the hub. Check the path.")
        if self.tiny and not path.exists() and "/" not in self.name and not self._is_type:
            # Few names on the hub have no owner, so this is more likely a misspelled model type.
            types = {name.replace("-", "_"): name for name in transformers.CONFIG_MAPPING}
            if meant := types.get(self.name.lower().replace("-", "_")):
                raise InvalidArgument(f"There is no model type {self.name!r}. Did you mean {meant!r}?")
        with self._explained("its config"):
            if self._is_type:
                return transformers.AutoConfig.for_model(self.name, **_updated({}, self.overrides))
            return pretrained(self.base, "AutoConfig", trust_remote_code=self.trust_remote_code)

    @property
    def _is_type(self) -> bool:
        return self.tiny and not Path(self.name).is_dir() and self.name in import_transformers().CONFIG_MAPPING

    @cached_property
    def _fields(self) -> Fields:
        stored = self._stored
        fields: Fields = stored.to_dict()
        self._require_known(fields, type(stored))
        if self.adapter is not None:
            with self._explained("its adapter"), torch.random.fork_rng(devices=[]):
                with torch.device("meta"):
                    base = self._build(fields, **EAGER)
                fields = _updated(fields, self.adapter.sizes_for(base))
        for name, value in self.overrides.items():
            fields = shallower(fields, value) if kind_of(name) == "depth" and type(value) is int else fields
        fields = _updated(fields, self.overrides)
        if not self.tiny:
            return fields
        fields.pop("quantization_config", None)

        def build(fields: Fields) -> Any:
            return self._build(_updated(fields, self.overrides), **EAGER)

        try:
            with quietly(), torch.random.fork_rng(devices=[]):
                return _updated(shrunk(fields, build, self.parts, self.is_causal), self.overrides)
        except InvalidArgument as error:
            raise InvalidArgument(f"--tiny cannot shrink {self.name}: {error}") from None

    def _require_known(self, fields: Fields, kind: type) -> None:
        """A config accepts any field, so a misspelled override would silently change nothing."""
        # A model type's config was built with the overrides, so it has them all, right or wrong.
        given = {name: value for name, value in fields.items() if not (self._is_type and name in self.overrides)}
        for name in self.overrides:
            known: Any = dict.fromkeys([*inspect.signature(kind).parameters, "num_labels"]) | given
            for part in name.split("."):
                if not isinstance(known, Mapping) or part not in known:
                    names = sorted(map(str, known)) if isinstance(known, Mapping) else []
                    raise InvalidArgument(f"The config of {self.name} has no field {name!r}. {suggest(part, names)}")
                known = known[part]

    def _config_of(self, fields: Fields) -> Any:
        with quietly():
            return type(self._stored).from_dict(copy.deepcopy(fields))

    def _build(self, fields: Fields, **options: Any) -> Any:
        kind, config = getattr(import_transformers(), self.class_name), self._config_of(fields)
        if hasattr(kind, "from_config"):
            return kind.from_config(config, trust_remote_code=self.trust_remote_code, dtype=torch.float32, **options)
        return kind._from_config(config, dtype=torch.float32, **options)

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
            if isinstance(error, SafetensorError):
                self.stored()  # This names the file.
            raise InvalidArgument(f"{self.name}: {what} cannot be loaded. {self._advice(error)}") from None

    def _advice(self, error: Exception) -> str:
        text = str(error)
        if "trust_remote_code" in text:
            return "It comes with code of its own. If you have read that code and trust it, add --trust-remote-code."
        if "valid model identifier" in text:
            return "There is no such folder, and the hub has no such model. Check the name, or run `hf auth login`."
        if isinstance(error, ImportError):
            return f"{headline(error)}\nInstall what it lacks."
        if "does not recognize this architecture" in text:
            return f"transformers {import_transformers().__version__} does not know its model_type. Upgrade it."
        if "size mismatch" in text and self.adapter is not None:
            return f"{headline(error)}\nIt was trained on a model of other sizes than {self.base}. Correct its base."
        if self._is_type:
            return f"{headline(error)}\nCorrect its defaults with --set NAME=VALUE, or name a checkpoint."
        return f"{headline(error)}\nIf a file is damaged or missing, download or save the model again."


def reloaded(model: Any, **options: Any) -> Any:
    """A model with the weights of `model`, as `from_pretrained(**options)` would load them.

    Only `from_pretrained` casts, shards and picks kernels in the way that users get them.
    """
    config = type(model.config).from_dict(model.config.to_dict())
    with quietly():
        return type(model).from_pretrained(None, config=config, state_dict=model.state_dict(), **options)


def _faults(report: Mapping[str, Any]) -> dict[str, str]:
    faults = dict.fromkeys(sorted(report["missing_keys"]), MISSING)
    for mismatch in sorted(report["mismatched_keys"]):
        if isinstance(mismatch, str):
            faults[mismatch] = "has the wrong shape"
        else:
            faults[mismatch[0]] = wrong_shape(tuple(mismatch[1]), tuple(mismatch[2]))
    return faults


def _largest(sizes: int | list[int] | None) -> int:
    return max(sizes) if isinstance(sizes, list) else sizes or 1


def _has_plan(config: Any, axis: str) -> bool:
    return bool(getattr(config.get_text_config(decoder=True), f"base_model_{axis}_plan", None))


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
