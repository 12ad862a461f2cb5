"""Loads the config, weights and tokenizer of a causal LM that a user has named, or explains why it cannot."""

import contextlib
import copy
import inspect
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from parity.dtypes import name_of
from parity.errors import InvalidArgument, Skip, suggest
from parity.execution.lazy import blocks_of
from parity.hf.loading import headline, import_transformers, pretrained, quietly
from parity.hf.shards import Stored, stored_in, wrong_shape
from parity.hf.sizes import Fields, depth_of, kind_of, shallower
from parity.hf.tiny import shrunk
from parity.results.text import listing

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")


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
    auto_class: str = "AutoModelForCausalLM"
    """The class of transformers that loads it."""

    def config(self) -> Any:
        return self._config_of(self._fields)

    def stored(self) -> dict[str, Stored]:
        """The weights in its safetensors files. Those of a model on the hub must have been fetched."""
        with contextlib.suppress(OSError):
            return stored_in(
                Path(import_transformers().utils.cached_file(self.name, "config.json", local_files_only=True)).parent
            )
        return {}

    def require_sound_files(self) -> None:
        """What the cache lacks of a model on the hub is still to be fetched, so only a folder is looked at."""
        if not self.tiny and Path(self.name).is_dir():
            stored_in(Path(self.name))

    def load(self, dtype: torch.dtype | None, **options: Any) -> tuple[Any, dict[str, str]]:
        """Return the model, and what is wrong with each weight that the checkpoint failed to supply.

        With no `dtype`, it has that of its checkpoint.
        """
        if self.tiny:
            with quietly():
                options.pop("lazy", None)
                return reloaded(self._build(self._fields, **EAGER), dtype=dtype, **options), {}
        config = {"config": self.config()} if self.overrides else {}
        # The argument was renamed, and --python may lead to an older release.
        spelling = "dtype" if hasattr(import_transformers().PretrainedConfig(), "dtype") else "torch_dtype"
        with self._explained("its weights"):
            model, report = pretrained(
                self.name,
                self.auto_class,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **{spelling: dtype or self._stored_dtype(), **config, **options},
            )
        return model, _faults(report)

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
        blocks = [list(block.parameters()) for block in blocks_of(model).values()]
        return Outline(
            architecture=type(model).__name__,
            parameters=model.num_parameters(),
            layers=depth_of(fields),
            attention=model.config._attn_implementation,
            experts=(getattr(model.config, "_experts_implementation", None) or "eager") if routed else None,
            positions=getattr(text, "max_position_embeddings", None),
            key_value_heads=getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", None),
            vocab=self.vocab,
            hidden=getattr(model.get_input_embeddings(), "embedding_dim", 0),
            heads=_largest(getattr(text, "num_attention_heads", None)),
            block_parameters=max((sum(weight.numel() for weight in block) for block in blocks), default=0),
            largest_in_block=max((weight.numel() for block in blocks for weight in block), default=0),
            block_width=max((sum(sum(weight.shape[-2:]) for weight in block) for block in blocks), default=0),
            stored_dtype=name_of(self._stored_dtype()),
            plans=frozenset(axis for axis in ("tp", "ep") if _has_plan(model.config, axis)),
        )

    def _stored_dtype(self) -> torch.dtype:
        """By the files where they are at hand, since a config may say otherwise."""
        weights = sorted(self.stored().values() if Path(self.name).is_dir() else (), key=lambda w: math.prod(w.shape))
        claimed = self._stored.to_dict().get("dtype") or self._stored.to_dict().get("torch_dtype")
        return (weights[-1].dtype if weights else None) or getattr(torch, str(claimed), torch.float32)

    @cached_property
    def vocab(self) -> int:
        return int(self.config().get_text_config(decoder=True).vocab_size)

    def tokenized(self, text: str) -> list[int] | None:
        """Return the token ids of `text`, or None if there is no tokenizer that fits the model."""
        if self.tiny or not self._has_tokenizer():
            return None
        with self._explained("its tokenizer"):
            tokenizer = pretrained(self.name, "AutoTokenizer", trust_remote_code=self.trust_remote_code)
            ids: list[int] = tokenizer(text)["input_ids"]
        return ids if len(set(ids)) > 2 and max(ids) < self.vocab else None

    def _has_tokenizer(self) -> bool:
        # Without any tokenizer files, transformers may make an empty tokenizer, or ask for a converter.
        if (folder := Path(self.name)).is_dir():
            return any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)
        for offline in (True, False):
            for file in ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json"):
                with contextlib.suppress(OSError):
                    if import_transformers().utils.cached_file(self.name, file, local_files_only=offline):
                        return True
        return False

    @cached_property
    def _stored(self) -> Any:
        """The config as its authors left it."""
        transformers, path = import_transformers(), Path(self.name)
        if path.is_file():
            raise InvalidArgument(f"{path} is a file. Give the folder that holds config.json and the weights.")
        if path.is_dir() and not (path / "config.json").is_file():
            inner = [str(found.parent) for found in sorted(path.glob("*/config.json"))]
            fix = f"Did you mean {listing(inner)}?" if inner else "Give a folder that save_pretrained wrote."
            raise InvalidArgument(f"The folder {path} has no config.json, so it holds no transformers model. {fix}")
        if not path.exists() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
            raise InvalidArgument(f"There is no folder {path}, and that is no name on the hub. Check the path.")
        if self.tiny and not path.exists() and "/" not in self.name and not self._is_type:
            # Few names on the hub have no owner, so this is more likely a misspelled model type.
            types = {name.replace("-", "_"): name for name in transformers.CONFIG_MAPPING}
            if meant := types.get(self.name.lower().replace("-", "_")):
                raise InvalidArgument(f"There is no model type {self.name!r}. Did you mean {meant!r}?")
        with self._explained("its config"):
            if self._is_type:
                return transformers.AutoConfig.for_model(self.name, **_updated({}, self.overrides))
            return pretrained(self.name, "AutoConfig", trust_remote_code=self.trust_remote_code)

    @property
    def _is_type(self) -> bool:
        return self.tiny and not Path(self.name).is_dir() and self.name in import_transformers().CONFIG_MAPPING

    @cached_property
    def _fields(self) -> Fields:
        stored = self._stored
        known = type(stored) in import_transformers().MODEL_FOR_CAUSAL_LM_MAPPING
        if (
            self.auto_class == Checkpoint.auto_class
            and not known
            and "AutoModelForCausalLM" not in getattr(stored, "auto_map", {})
        ):
            raise InvalidArgument(
                f"{self.name} is a {stored.model_type!r} model, which transformers has no causal LM for. "
                "Check it with a suite of your own, or with parity.check."
            )
        fields: Fields = stored.to_dict()
        self._require_known(fields, type(stored))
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
                return _updated(shrunk(fields, build, self.parts), self.overrides)
        except InvalidArgument as error:
            raise InvalidArgument(f"--tiny cannot shrink {self.name}: {error}") from None

    def _require_known(self, fields: Fields, kind: type) -> None:
        """A config accepts any field, so a misspelled override would silently change nothing."""
        # A model type's config was built with the overrides, so it has them all, right or wrong.
        given = {name: value for name, value in fields.items() if not (self._is_type and name in self.overrides)}
        for name in self.overrides:
            known: Any = dict.fromkeys(inspect.signature(kind).parameters) | given
            for part in name.split("."):
                if not isinstance(known, Mapping) or part not in known:
                    names = sorted(map(str, known)) if isinstance(known, Mapping) else []
                    raise InvalidArgument(f"The config of {self.name} has no field {name!r}. {suggest(part, names)}")
                known = known[part]

    def _config_of(self, fields: Fields) -> Any:
        with quietly():
            return type(self._stored).from_dict(copy.deepcopy(fields))

    def _build(self, fields: Fields, **options: Any) -> Any:
        return getattr(import_transformers(), self.auto_class).from_config(
            self._config_of(fields), trust_remote_code=self.trust_remote_code, dtype=torch.float32, **options
        )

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
    faults = dict.fromkeys(sorted(report["missing_keys"]), "is missing")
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
    return fields
