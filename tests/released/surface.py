"""Lists what the installed release offers to programs. `python tests/released/surface.py` prints it as JSON."""

import importlib
import inspect
import json
import re
import subprocess
import sys
from importlib import metadata

MODULES = ("parity", "parity.adapter", "parity.hf", "parity_tp", "parity_moe", "parity_swarm", "parity_ipu")
# These classes have other members too, which the manual never offered.
OFFERED = {"Trial": {"run_checks"}, "Suite": set(), "Case": set(), "Host": set(), "Mesh": {"axes", "rank", "split"}}


def parameters(function):
    """Each parameter as `name`, `name=default`, `*name` or `**name`, with a lone `*` before the keyword-only ones."""
    try:
        signature = inspect.signature(function)
    except (ValueError, TypeError):  # An exception class that adds nothing to its built-in base, or a constant.
        return []
    shown = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in shown):
            shown.append("*")
        text = str(parameter.replace(annotation=parameter.empty))
        shown.append(re.sub(r"Noise\(.*\)", "Noise()", text))
    return shown


def names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = parameters(value)
            for member, held in inspect.getmembers(value) if inspect.isclass(value) else ():
                if (
                    not member.startswith("_")
                    and member in OFFERED.get(name, {member})
                    and not hasattr(Exception, member)
                ):
                    found[f"{module.__name__}.{name}.{member}"] = parameters(held) if inspect.isfunction(held) else []
    return found


def flags(*command):
    text = subprocess.check_output([sys.executable, "-m", *command, "--help"], text=True)
    return sorted(set(re.findall(r"(?<![\w-])(?:--[a-z][\w-]*|-[a-z]\b|parity_\w+)", text)))


def options():
    found = {f"parity {name}".strip(): flags("parity", *name.split()) for name in ("", "check", "backends", "report")}
    found["pytest"] = [flag for flag in flags("pytest") if "parity" in flag]
    found["entry points"] = sorted(metadata.entry_points(group="parity.backends").names)
    return found


if __name__ == "__main__":
    tables = {"names": names(), "options": options()}
    rows = {key: ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in t.items()) for key, t in tables.items()}
    print("{" + ",\n".join(f'"{key}": {{\n{text}\n}}' for key, text in rows.items()) + "}")
