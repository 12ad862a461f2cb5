"""What a checkpoint needs of the library that builds its model, and how transformers provides that."""

import copy
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from parity.hf.classes import CAUSAL, class_for
from parity.hf.loading import import_transformers, pretrained, quietly
from parity.hf.sizes import Fields
from parity.hf.source import Source
from parity.hf.tiny import Build, shrunk
from parity.hf.weight_files import USUAL_FILES

Report = dict[str, Any]
"""Has the `missing_keys` and `mismatched_keys` of a load."""


class Library:
    """transformers. Another library derives from this, and takes the same `options` as far as they apply to it.

    `stored` is the config as its authors left it. `kind` is the name of the model's class.
    """

    name = "transformers"

    def __init__(self, source: Source, stored: Any, trust_remote_code: bool = False) -> None:
        self.source, self.stored, self._trusts = source, stored, trust_remote_code

    def weight_files(self) -> tuple[str, str]:
        return USUAL_FILES

    def class_name(self, asked: str | None, wants_decoder: bool) -> str:
        return class_for(self.stored, asked, wants_decoder)

    def field_names(self) -> Iterable[str]:
        """Those that may be set, though the config need not have them."""
        return [*inspect.signature(type(self.stored)).parameters, "num_labels"]

    def config_of(self, fields: Fields) -> Any:
        with quietly():
            return type(self.stored).from_dict(copy.deepcopy(fields))

    def build(self, kind: str, fields: Fields, **options: Any) -> Any:
        made, config = getattr(import_transformers(), kind), self.config_of(fields)
        if hasattr(made, "from_config"):
            return made.from_config(config, trust_remote_code=self._trusts, dtype=torch.float32, **options)
        return made._from_config(config, dtype=torch.float32, **options)

    def load(self, kind: str, fields: Fields | None, dtype: torch.dtype, **options: Any) -> tuple[Any, Report]:
        """`fields` take the place of the stored config."""
        options |= self.source.options | ({} if fields is None else {"config": self.config_of(fields)})
        # The argument was renamed, and --python may lead to an older release.
        options["dtype" if hasattr(import_transformers().PretrainedConfig(), "dtype") else "torch_dtype"] = dtype
        options |= {"trust_remote_code": self._trusts, "output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = pretrained(self.source.name, kind, **options)
        return model, report

    def reloaded(self, model: Any, fields: Fields, **options: Any) -> Any:
        """A model with the weights of `model`, as `load` would give it. That was made of these `fields`."""
        return reloaded(model, **options)

    def save(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)

    def shrunk(self, kind: str, fields: Fields, build: Build, parts: int) -> Fields:
        return shrunk(fields, build, parts, kind == CAUSAL)

    def processor(self, fields: Fields) -> Any:
        """One that follows from the config, and has no files of its own."""
        return None


def reloaded(model: Any, **options: Any) -> Any:
    """Only `from_pretrained` casts, shards and picks kernels in the way that users get them."""
    config = type(model.config).from_dict(model.config.to_dict())
    with quietly():
        return type(model).from_pretrained(None, config=config, state_dict=model.state_dict(), **options)
