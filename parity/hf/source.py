"""Where the files of a checkpoint are: in a folder, or in a repository on the hub."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.hf.loading import import_transformers, known_to_exist


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None = None
    subfolder: str | None = None

    @classmethod
    def of(cls, name: str) -> "Source":
        """On the hub, `owner/pipeline/unet` is a subfolder. timm writes `hf-hub:` before a name."""
        name = re.sub("^hf[-_]hub:", "", name)
        parts = re.fullmatch(r"((\w[\w.-]*)/\w[\w.-]*)/(\w[\w.-]*)", name)
        return cls(parts[1], subfolder=parts[3]) if parts and not Path(parts[2]).exists() else cls(name)

    @property
    def options(self) -> dict[str, Any]:
        """Those with which `from_pretrained` finds it."""
        return {key: value for key in ("revision", "subfolder") if (value := getattr(self, key))}

    @property
    def folder(self) -> Path | None:
        """For a model on the hub, the one in the cache."""
        config = self.file("config.json", offline=True)
        return Path(self.name) if os.path.isdir(self.name) else config and config.parent

    def file(self, file: str, offline: bool) -> Path | None:
        offline = offline or known_to_exist(self.name, file, self.options) is False
        with contextlib.suppress(OSError, ValueError):
            found = import_transformers().utils.cached_file(self.name, file, local_files_only=offline, **self.options)
            return Path(found) if found else None
        return None

    def peek(self, file: str, offline: bool) -> dict[str, Any]:
        """The fields of a JSON file. If it is damaged there are none, and whatever loads it will say so."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            return {**json.loads(found.read_bytes())} if (found := self.file(file, offline)) else {}
        return {}

    def pipeline_models(self) -> list[str]:
        """The subfolders that hold a model, if this is a whole diffusers pipeline."""
        index = self.peek("model_index.json", offline=False) or self.peek("modular_model_index.json", offline=True)
        parts = {name: kind[1] for name, kind in index.items() if isinstance(kind, list) and kind[1:] and kind[1]}
        return [name for name, kind in parts.items() if not re.search("Scheduler|Tokenizer|Processor|Extractor", kind)]
