"""A case in a TOML file that names its factories as `module:function`."""

import dataclasses
import functools
import importlib
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from parity.common.errors import InvalidArgument, suggest
from parity.common.readers import count, one_of, several, share, switch, text
from parity.hf.loading import headline
from parity.recipes.backends import backends_of
from parity.recipes.options import READERS, Placement
from parity.search.suite import Suite
from parity.suite import inputs
from parity.suite.budgets import Noise
from parity.suite.case import CHECK_NAMES, VARIED, Case
from parity.suite.dims import Dim
from parity.suite.training import Training

_SPECS: dict[str, Callable[..., inputs.Spec]] = {
    spec.__name__: spec for spec in (inputs.normal, inputs.uniform, inputs.token_ids, inputs.padding_mask)
}
_PLACEMENT = ("backend", "world_size", "device", "dtype")
_SUITE = ("dims", "grid", "examples", "max_examples")


def readers(folder: Path) -> dict[str, Callable[[Any], Any]]:
    """Modules are looked for in `folder` first."""
    function = functools.partial(_function, folder=folder)
    return {
        "name": text,
        "reference": function,
        "candidate": function,
        "inputs": functools.partial(_inputs, folder=folder),
        "weights": lambda value: value if isinstance(value, Mapping) else function(value),
        "call": function,
        "step": function,
        "checks": several(one_of("check", lambda: CHECK_NAMES)),
        "train": switch,
        "training": functools.partial(_training, function=function),
        "noise": noise_of,
        "ignore": several(text, split=False),
        "known_fault": text,
        "keep_dtype": lambda value: several(text, split=False)(value) if value != [] else (),
        "overwrites": several(text, split=False),
        "vary": lambda value: several(one_of("kind of variation", lambda: VARIED))(value) if value != [] else (),
        "max_floor": READERS["max_floor"],
        "layers": switch,
        "reference_device": READERS["reference_device"],
        "dims": lambda value: {name: _dim(sizes) for name, sizes in _table(value).items()},
        "grid": _table,
        "examples": lambda value: [_table(one) for one in (value if isinstance(value, list) else [value])],
        "max_examples": count,
        **{key: READERS[key] for key in _PLACEMENT},
    }


def factory_suite(values: Mapping[str, Any]) -> Suite:
    if lacking := [key for key in ("reference", "candidate", "inputs") if key not in values]:
        raise InvalidArgument(f"A case with factories needs {' and '.join(lacking)} too.")
    placement = Placement(**{key: values[key] for key in _PLACEMENT if key in values})
    options = {field.name: values[field.name] for field in dataclasses.fields(Case) if field.name in values}
    options["name"] = getattr(values["candidate"], "__name__", "candidate")
    return Suite(
        [Case(**options)],
        backends=backends_of(placement),
        dtypes=placement.dtype,
        **{key: values[key] for key in _SUITE if key in values},
    )


def _table(value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidArgument("Give a table, as in { name = value }.")
    return value


def _training(value: object, function: Callable[[Any], Any]) -> Training:
    def per_side(given: object) -> Any:
        return {side: function(one) for side, one in given.items()} if isinstance(given, Mapping) else function(given)

    known: dict[str, Callable[[Any], Any]] = {
        "optimizer": per_side, "step": per_side, "steps": count, "resume": switch, "save": function, "load": function,
    }  # fmt: skip
    table = {one_of("key of training", lambda: list(known))(key): given for key, given in _table(value).items()}
    if lacking := [key for key in ("optimizer", "step") if key not in table]:
        raise InvalidArgument(f'Training needs {" and ".join(lacking)} too, as "module:function".')
    return Training(**{key: known[key](given) for key, given in table.items()})


def noise_of(value: object) -> Noise:
    """From a table of its arguments, or from a list of NAME=VALUE."""
    kinds = {field.name: str(field.type) for field in dataclasses.fields(Noise)}
    given = {one_of("kind of noise", lambda: kinds)(key): one for key, one in READERS["noise"](value).items()}
    readers: dict[str, Callable[[Any], Any]] = {"bool": switch, "float": share, "tuple[str, ...]": several(text)}
    try:
        return Noise(**{name: one and readers.get(kinds[name], lambda same: same)(one) for name, one in given.items()})
    except (TypeError, AttributeError):
        raise InvalidArgument('Give values such as autocast = "bfloat16" or wire = 0.01.') from None


def _dim(sizes: object) -> object:
    if isinstance(sizes, list) and len(sizes) == 2:
        return tuple(sizes)
    if isinstance(sizes, Mapping) and sizes.keys() == {"values"}:
        return sizes["values"]
    if isinstance(sizes, Mapping) and {"low", "high"} <= sizes.keys() <= {"low", "high", "multiple_of"}:
        factors = sizes.get("multiple_of", 1)
        return Dim(sizes["low"], sizes["high"], multiple_of=tuple(factors) if isinstance(factors, list) else factors)
    if type(sizes) is int:
        return sizes
    raise InvalidArgument(
        f"{sizes!r} is no dim. Give a size, [low, high], {{ low = 8, high = 64, multiple_of = 8 }} or "
        "{ values = [1, 5, 9] }."
    )


def _inputs(value: object, folder: Path) -> object:
    if isinstance(value, list):
        return tuple(map(_spec, value))
    if isinstance(value, Mapping):
        return {name: _spec(one) for name, one in value.items()}
    return _function(value, folder) if ":" in str(value) else _spec(value)


def _spec(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not (call := re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", value)):
        raise InvalidArgument('Give a kind and a shape, as in "normal(batch seq hidden)", or "module:function".')
    return _SPECS[one_of("kind of input", lambda: _SPECS)(call[1])](call[2])


def _function(value: object, folder: Path) -> Any:
    home, _, name = (part.strip() for part in text(value).rpartition(":"))
    home = home.removesuffix(".py").replace("/", ".")
    if not all(part.isidentifier() for part in (*home.split("."), *name.split("."))):
        raise InvalidArgument('Give "module:function", such as "layers:fused_norm".')
    # It stays there, as pytest leaves a test file's folder, since ranks import the module too.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        found: Any = importlib.import_module(home)
    except Exception as error:
        beside = [file.stem for file in sorted(folder.glob("*.py"))]
        hint = f" {suggest(home, beside)}" if getattr(error, "name", None) == home else ""
        raise InvalidArgument(f"The module {home} cannot be imported ({headline(error)}).{hint}") from None
    own = folder.joinpath(*home.split(".")).with_suffix(".py")
    if own.exists() and not own.samefile(getattr(found, "__file__", None) or folder):
        raise InvalidArgument(f"Another module named {home} is in use already: {found}. Rename {own}.")
    for part in name.split("."):
        if not callable(getattr(found, part, None)):
            known = [key for key, member in vars(found).items() if callable(member) and not key.startswith("_")]
            raise InvalidArgument(f"{home} has no function {part!r}. {suggest(part, known)}")
        found = getattr(found, part)
    return found
