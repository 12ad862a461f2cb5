"""`*.parity.toml` files as suites. docs/command-line.md describes the format."""

import codecs
import dataclasses
import json
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from parity.common.errors import InvalidArgument, suggest
from parity.common.readers import count, text
from parity.logprobs.connection import is_address
from parity.recipes import factories
from parity.recipes.files import is_file
from parity.recipes.models import model_suite
from parity.recipes.options import READERS, Recipe
from parity.recipes.samplers import is_sampler
from parity.search.suite import Suite

VERSION = 1
_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_PLURALS = ("model", "backend", "dtype", "world_size", "case")
_Readers = Mapping[str, Callable[[Any], Any]]
_MODEL_READERS: _Readers = {"name": text, **READERS}


def load_suites(path: Path) -> dict[str, list[Suite]]:
    """The suites of each name, one for each `[[case]]`."""
    try:
        return _suites(_normalized(_parse(path)), path.parent)
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from None
    except RecursionError:
        raise InvalidArgument(f"{path}: Its lists or tables are nested too deeply to be read. Flatten them.") from None


def _parse(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        source = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidArgument(f"It cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InvalidArgument(f"Line {line} is not UTF-8. Save the file in that encoding.") from None
    lines = re.split(r"\r\n?|\n", source.rstrip("\x1a"))
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        # Name the characters outside ASCII, since a no-break space or a curly quote would look right.
        shown = lines[int(place[1]) - 1].encode("ascii", "namereplace").decode() if place else ""
        quoted = f"\n    {shown.strip()}" if place else ""
        raise InvalidArgument(
            f"It is not TOML: {error}.{quoted}\nText goes in straight quotes, a Windows path in 'single' ones, and "
            "true and false in lower case."
        ) from None


def _normalized(table: Mapping[str, Any]) -> dict[str, Any]:
    """Letter case, hyphens and plurals make no difference to a key."""
    result: dict[str, Any] = {}
    for given, value in table.items():
        key = given.strip().lower().replace("-", "_")
        key = key[:-1] if key.endswith("s") and key[:-1] in _PLURALS else key
        if key == "case" and isinstance(value, list) and isinstance(result.get(key), list):
            value = result.pop(key) + value
        if key in result:
            raise InvalidArgument(f"The key {key!r} is given twice, once as {given!r}. Remove one.")
        result[key] = value
    return result


def _suites(top: dict[str, Any], folder: Path) -> dict[str, list[Suite]]:
    version = _read({"version": top.pop("version", VERSION)}, {"version": lambda value: count(value, 1)})["version"]
    if version > VERSION:
        raise InvalidArgument(f"Its version is {version}, and this pytest-parity reads up to {VERSION}. Upgrade it.")
    tables = top.pop("case", [])
    tables = [tables] if isinstance(tables, dict) else tables
    known: _Readers = {"version": count, "case": text, **factories.readers(folder), **_MODEL_READERS}
    _require_known(top, known)
    if not (tables and isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InvalidArgument('It has no case, so it would check nothing. Add [[case]], then a line model = "NAME".')
    suites: dict[str, list[Suite]] = {}
    used: set[str] = set()
    for number, table in enumerate(tables, start=1):
        try:
            own = _normalized(table)
            is_written = "reference" in own or ("model" not in own and "reference" in top)
            readers = factories.readers(folder) if is_written else _MODEL_READERS
            shared = {key: value for key, value in top.items() if key in readers}
            # At the top of a file, `inputs` describes the factories' inputs, unless it names a model's files.
            if "inputs" in shared and is_written == _are_files(shared["inputs"]):
                del shared["inputs"]
            # There, `ignore` and `noise` are for the factories alone if the file has any, since a model is other code.
            if not is_written and any("reference" in _normalized(other) for other in (top, *tables)):
                shared = {key: value for key, value in shared.items() if key not in ("ignore", "noise")}
            used |= shared.keys()
            values = _read(shared | own, readers)
            name = values.get("name", "factories" if is_written else "models")
            suite = factories.factory_suite(values) if is_written else _model_suite(values, folder)
        except InvalidArgument as error:
            raise InvalidArgument(f"In case {number}: {error}") from None
        suites.setdefault(name, []).append(suite)
    if idle := [key for key in top if key not in used]:
        raise InvalidArgument(f"The key {idle[0]!r} applies to none of the cases. Remove it.")
    return suites


def _are_files(inputs: object) -> bool:
    """A spec has brackets, and a function has a colon before its name."""
    names = inputs if isinstance(inputs, list) else [inputs]
    return bool(names) and all(
        isinstance(name, str) and re.search(r"\.\w+$", name) and not re.fullmatch(r"[\w.]+:[\w.]+", name.strip())
        for name in names
    )


def _require_known(table: Mapping[str, Any], readers: _Readers) -> None:
    for key in table:
        if key not in readers:
            raise InvalidArgument(f"There is no key {key!r} here. {suggest(key, readers)}")


def _read(table: Mapping[str, Any], readers: _Readers) -> dict[str, Any]:
    _require_known(table, readers)
    values = {}
    for key, value in table.items():
        try:
            values[key] = readers[key](value)
        except InvalidArgument as error:
            raise InvalidArgument(f"{key} is {value!r}. {error}") from None
    return values


def _model_suite(values: dict[str, Any], folder: Path) -> Suite:
    if "model" not in values:
        raise InvalidArgument('Nothing says what to check. Add model = "NAME", or reference = "module:function".')

    def located(name: str) -> str:
        """Paths are relative to the file, so that it does not matter where pytest is run."""
        path = folder / Path(name.replace("\\", "/")).expanduser()
        is_path = path.exists() or name.startswith((".", "~")) or is_file(name) or is_sampler(name)
        return str(path) if is_path and not is_address(name) else name

    values.setdefault("dtype", ())
    recipe = Recipe(**{key: value for key, value in values.items() if key != "name"})
    paths: dict[str, Any] = {
        key: located(values[key]) for key in ("candidate", "recording", "python", "llama_cpp") if key in values
    }
    paths["inputs"] = tuple(str(folder / Path(name.replace("\\", "/")).expanduser()) for name in recipe.inputs)
    return model_suite(dataclasses.replace(recipe, model=tuple(map(located, recipe.model)), **paths))
