"""The options that `parity check` and TOML suites share, and how their values are read. This imports no torch."""

import dataclasses
import json
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from parity.common.dtypes import canonical_name
from parity.common.errors import InvalidArgument
from parity.common.readers import count, one_of, several, share, switch, text

MODEL_CHECKS = ("forward", "backward", "decode", "generate", "batch")


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where and how candidates run: each backend, at each world size that it takes, in each dtype."""

    backend: tuple[str, ...] = ("local",)
    world_size: tuple[int, ...] = ()
    device: str | None = None
    python: str | None = None
    llama_cpp: str | None = None
    dtype: tuple[str, ...] = ("float32",)


@dataclass(frozen=True, kw_only=True)
class Recipe(Placement):
    """Which models to check, and how their candidates differ from them."""

    model: tuple[str, ...]
    candidate: str | None = None
    recording: str | None = None
    attn: str | None = None
    experts: str | None = None
    compile: bool = False
    tiny: bool = False
    set: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    checks: tuple[str, ...] | None = None
    seq: int = 24
    max_examples: int = 2
    tokens: int = 1024
    known_fault: str | None = None
    max_floor: float | None = None
    layers: bool | None = None
    reference_device: str | None = None
    stream: bool | None = None
    model_class: str | None = None
    inputs: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    noise: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of a `Noise`."""

    def require_only(self, names: Collection[str], candidate: str) -> None:
        """Refuse any other option, which this kind of `candidate` could only ignore."""
        for name, usual in vars(Recipe(model=())).items():
            if name not in names and getattr(self, name) != usual:
                raise InvalidArgument(f"{_flag(name)} does not apply to {candidate}. Leave it out.")

    @property
    def wanted_checks(self) -> tuple[str, ...]:
        """A conversion may leave no gradients to pair, and each new length of a cache would be compiled anew."""
        unusual = (["backward"] if self.candidate else []) + (["decode", "generate"] if self.compile else [])
        return self.checks or tuple(check for check in MODEL_CHECKS if check not in (*unusual, "batch"))

    @property
    def streams_the_candidate(self) -> bool:
        """Whether a streamed check reads the candidate a block at a time too. Otherwise it runs whole."""
        return self.backend == ("local",) and (self.device or "cpu") == "cpu" and not (self.python or self.compile)


def _flag(name: str) -> str:
    return "--examples" if name == "max_examples" else f"--{name.replace('_', '-')}"


def command_of(recipe: Recipe) -> str:
    """The command that runs `recipe`, as far as it has options for that."""
    words, usual = ["parity", "check", *recipe.model], Recipe(model=())
    for name in (option.name for option in dataclasses.fields(Recipe) if option.name not in ("model", "known_fault")):
        value, flag = getattr(recipe, name), _flag(name)
        if value == getattr(usual, name):
            continue
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{name}")
        elif name in ("inputs", "ignore"):
            words += [word for file in value for word in (flag, file)]
        elif isinstance(value, Mapping):
            words += [word for key, item in value.items() for word in (flag, f"{key}={json.dumps(item)}")]
        else:
            words += [flag, ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
    return shlex.join(words)


def backend_names() -> list[str]:
    return sorted(metadata.entry_points(group="parity.backends").names)


def _kernel(value: object) -> str:
    """A kernel on the hub has a slash in its name, and keeps its letter case."""
    name = text(value)
    return name if "/" in name else name.lower().replace("-", "_")


def _overrides(given: object, example: str = "sliding_window=8") -> dict[str, Any]:
    """From a table, or from a list of NAME=VALUE whose values are JSON or else text."""
    if isinstance(given, Mapping):
        nested = {name: _overrides(value) for name, value in given.items() if isinstance(value, Mapping)}
        flat = {f"{name}.{inner}": value for name, table in nested.items() for inner, value in table.items()}
        return {name: value for name, value in given.items() if name not in nested} | flat
    overrides = {}
    for assignment in several(text, split=False)(given):
        name, equals, value = (part.strip() for part in assignment.partition("="))
        if not (name and equals):
            raise InvalidArgument(f"Give NAME=VALUE, such as {example}.")
        try:
            overrides[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        except ValueError:
            overrides[name] = value
        except RecursionError:
            raise InvalidArgument("Its lists or tables are nested too deeply to be read. Flatten them.") from None
    return overrides


READERS: dict[str, Callable[[Any], Any]] = {
    "model": several(text, split=False),
    "candidate": text,
    "recording": text,
    "backend": several(one_of("backend", backend_names)),
    "world_size": several(lambda value: count(value, least=1)),
    "device": lambda value: text(value).lower(),
    "python": text,
    "llama_cpp": text,
    "dtype": several(canonical_name),
    "attn": _kernel,
    "experts": _kernel,
    "compile": switch,
    "tiny": switch,
    "set": _overrides,
    "noise": lambda value: _overrides(value, "arithmetic=float16"),
    "trust_remote_code": switch,
    "checks": several(one_of("check", lambda: MODEL_CHECKS)),
    "seq": lambda value: count(value, least=2),
    "max_examples": count,
    "tokens": lambda value: count(value, least=1),
    "known_fault": text,
    "max_floor": share,
    "layers": switch,
    "stream": switch,
    "model_class": text,
    "inputs": several(text, split=False),
    "ignore": several(text, split=False),
    "reference_device": lambda value: text(value).lower(),
}
