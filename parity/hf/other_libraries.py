"""diffusers and timm. Their models are plain modules, whose configs hold the arguments of their constructors."""

import contextlib
import copy
import inspect
import re
import tempfile
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from parity.common.errors import InvalidArgument, Skip, suggest
from parity.hf.attention import attend_plainly
from parity.hf.calling import PlainConfig, config_of
from parity.hf.library import Library, Report
from parity.hf.loading import headline, import_transformers, quietly
from parity.hf.sizes import Fields
from parity.hf.source import Source
from parity.hf.tiny import Build, first_that_runs, smaller_diffusers_models, smaller_timm_models

_MODEL_CLASS = re.compile("^Autoencoder|Model$")


def _imported(name: str) -> Any:
    try:
        return import_module(name)
    except (ImportError, RuntimeError) as error:
        raise Skip(
            f"{name} cannot be imported ({headline(error)}). Install it: pip install 'pytest-parity[{name}]'"
        ) from None


class _PlainLibrary(Library):
    def config_of(self, fields: Fields) -> Any:
        return PlainConfig(**copy.deepcopy(fields))

    def _with_kernels(self, model: Any, options: dict[str, Any]) -> Any:
        attention = options.get("attn_implementation")
        if attention not in (None, "eager", "sdpa") or options.get("experts_implementation") not in (None, "eager"):
            raise InvalidArgument(f"A {self.name} model takes only --attn eager or sdpa, and no --experts.")
        if attention == "eager":
            attend_plainly(model)
        return model.eval()


class Diffusers(_PlainLibrary):
    name = "diffusers"

    @classmethod
    def of(cls, source: Source, fields: Fields) -> "Diffusers":
        return cls(source, PlainConfig(**fields))

    @classmethod
    def of_class(cls, name: str) -> "Diffusers | None":
        """With the defaults of its constructor, if `name` is one of its classes."""
        may_be = re.fullmatch(r"[A-Z]\w+", name) and (find_spec(cls.name) or _MODEL_CLASS.search(name))
        is_known = may_be and name in dir(_imported(cls.name))
        return cls.of(Source(name), {"_class_name": name}) if is_known else None

    def _class(self, name: str) -> Any:
        diffusers = _imported(self.name)
        with quietly():
            kind = getattr(diffusers, name, None)
        if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
            known = [known for known in dir(diffusers) if _MODEL_CLASS.search(known)]
            hint = suggest(name, known).partition("Known:")[0]
            raise InvalidArgument(
                f"diffusers {diffusers.__version__} has no model class {name!r}. {hint}Name a UNet, a transformer or "
                "a VAE, or upgrade diffusers."
            )
        return kind

    def _variant(self) -> str | None:
        """A folder may hold its weights only under a name such as diffusion_pytorch_model.fp16.safetensors."""
        names = [file.name for file in Path(self.source.name).glob("diffusion_pytorch_model*")]
        found = (re.fullmatch(r"\w+(?:\.(\w+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)", name) for name in names)
        return min((match[1] or "" for match in found if match), default="") or None

    def weight_files(self) -> tuple[str, str]:
        tag = f".{variant}" if (variant := self._variant()) else ""
        return f"diffusion_pytorch_model{tag}.safetensors", f"diffusion_pytorch_model.safetensors.index{tag}.json"

    def class_name(self, asked: str | None, wants_decoder: bool) -> str:
        return str(self._class(asked or self.stored._class_name).__name__)

    def field_names(self) -> Iterable[str]:
        return inspect.signature(self._class(self.stored._class_name)).parameters

    def build(self, kind: str, fields: Fields, **options: Any) -> Any:
        return self._with_kernels(self._class(kind).from_config(copy.deepcopy(fields)), options)

    def load(self, kind: str, fields: Fields | None, dtype: torch.dtype, **options: Any) -> tuple[Any, Report]:
        changed = {name: value for name, value in (fields or {}).items() if not name.startswith("_")}
        model, report = self._class(kind).from_pretrained(
            self.source.name,
            torch_dtype=dtype,
            variant=self._variant(),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **self.source.options | changed,
        )
        # It leaves a weight that the checkpoint fails to supply on the meta device.
        blank = {name: torch.zeros(w.shape, dtype=dtype) for name, w in model.state_dict().items() if w.is_meta}
        model.load_state_dict(blank, strict=False, assign=True)
        return self._with_kernels(model, options), report

    def reloaded(self, model: Any, fields: Fields, **options: Any) -> Any:
        """Only `from_pretrained` knows which modules stay in float32."""
        with tempfile.TemporaryDirectory() as folder, quietly():
            model.save_pretrained(folder)
            loaded = type(model).from_pretrained(folder, torch_dtype=options["dtype"], disable_mmap=True)
        return self._with_kernels(loaded, options)

    def shrunk(self, kind: str, fields: Fields, build: Build, parts: int) -> Fields:
        with torch.device("meta"):
            model = build(fields)
        complete = {name: value for name, value in config_of(model).to_dict().items() if not name.startswith("_")}
        return first_that_runs(smaller_diffusers_models(complete), build)


class Timm(_PlainLibrary):
    """Its fields are `architecture`, `pretrained_cfg` and the arguments of `create_model`."""

    name = "timm"

    @classmethod
    def of(cls, source: Source, fields: Fields) -> "Timm":
        """The config of an early release is all `pretrained_cfg`."""
        known = inspect.signature(_imported(cls.name).models.PretrainedCfg).parameters
        card = {name: value for name, value in (fields.get("pretrained_cfg", {}) | fields).items() if name in known}
        arguments = {"num_classes": card.get("num_classes"), **(fields.get("model_args") or {})}
        return cls(source, PlainConfig(architecture=fields["architecture"], pretrained_cfg=card, **arguments))

    @classmethod
    def of_name(cls, name: str) -> "Timm | None":
        """If `name` is in its registry, as resnet18, resnet18.a1_in1k and timm/resnet18 are."""
        if not (name.startswith("timm/") or (re.fullmatch(r"[a-z]\w+(\.[\w-]+)?", name) and find_spec(cls.name))):
            return None
        if not (timm := _imported(cls.name)).is_model(name := name.removeprefix("timm/")):
            return None
        try:
            card = (timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()
        except RuntimeError:
            known = timm.list_pretrained(f"{name.partition('.')[0]}.*")
            raise InvalidArgument(f"timm has no weights {name!r}. {suggest(name, known)}") from None
        fields = {"architecture": name.partition(".")[0], "pretrained_cfg": card}
        return cls.of(Source(card.get("hf_hub_id") or ""), fields)

    def class_name(self, asked: str | None, wants_decoder: bool) -> str:
        return str(self.stored.architecture)

    def field_names(self) -> Iterable[str]:
        with torch.device("meta"):
            return inspect.signature(type(self.build(self.stored.architecture, self.stored.to_dict()))).parameters

    def build(self, kind: str, fields: Fields, **options: Any) -> Any:
        arguments = copy.deepcopy(fields)
        model = _imported(self.name).create_model(arguments.pop("architecture"), **arguments)
        return self._finished(model, fields, options)

    def _finished(self, model: Any, fields: Fields, options: dict[str, Any]) -> Any:
        """Give it the config that says which images it takes, under transformers' names."""
        channels, *size = self._card(fields)["input_size"]
        labels = dict(enumerate(names)) if isinstance(names := self._card(fields).get("label_names"), list) else names
        model.config = PlainConfig(num_channels=channels, image_size=size, id2label=labels)
        return self._with_kernels(model.to(options.get("dtype") or torch.float32), options)

    @staticmethod
    def _card(fields: Fields) -> Fields:
        channels, *size = fields["pretrained_cfg"].get("input_size", (3, 224, 224))
        size = [given] * 2 if isinstance(given := fields.get("img_size") or size, int) else given
        return {**fields["pretrained_cfg"], "input_size": (fields.get("in_chans") or channels, *size)}

    def load(self, kind: str, fields: Fields | None, dtype: torch.dtype, **options: Any) -> tuple[Any, Report]:
        """timm's own loader renames old weights, but cannot say which ones do not fit. Those are then found by name."""
        timm, name, stored = _imported(self.name), self.source.name, self.stored.to_dict()
        if fields is None:
            with contextlib.suppress(RuntimeError):
                model = timm.create_model(f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}", pretrained=True)
                return self._finished(model, stored, options | {"dtype": dtype}), {}
        files = (self.source.file(file, offline=False) for file in ("model.safetensors", "pytorch_model.bin"))
        if (file := next(filter(None, files), None)) is None:
            raise FileNotFoundError("It has neither model.safetensors nor pytorch_model.bin.")
        model, weights = (
            self.build(kind, fields or stored, dtype=dtype, **options),
            timm.models.load_state_dict(str(file)),
        )
        wanted = {name: weight.shape for name, weight in model.state_dict().items()}
        misfits = [
            (name, weights.pop(name).shape, shape)
            for name, shape in wanted.items()
            if name in weights and weights[name].shape != shape
        ]
        missing = {*model.load_state_dict(weights, strict=False).missing_keys} - {name for name, _, _ in misfits}
        return model, {"missing_keys": missing, "mismatched_keys": misfits}

    def reloaded(self, model: Any, fields: Fields, **options: Any) -> Any:
        loaded = self.build("", fields, **options)
        loaded.load_state_dict(model.state_dict())
        return loaded

    def save(self, model: Any, folder: Path) -> None:
        _imported(self.name).models.save_for_hf(model, str(folder), safe_serialization=True)

    def shrunk(self, kind: str, fields: Fields, build: Build, parts: int) -> Fields:
        return first_that_runs(smaller_timm_models(fields, {*self.field_names()}), build)

    def processor(self, fields: Fields) -> Any:
        return import_transformers().TimmWrapperImageProcessor(self._card(fields))


def library_for(source: Source, fields: Fields) -> Library | None:
    """By the `fields` of its config.json. None stands for transformers."""
    if "_class_name" in fields:
        return Diffusers.of(source, fields)
    return Timm.of(source, fields) if "architecture" in fields and "model_type" not in fields else None
