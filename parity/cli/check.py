"""`parity check`: its arguments. `checking` does the work, and is imported only once those are sound."""

import argparse
from pathlib import Path
from typing import Any

from parity.cli.arguments import add_run_options, run_environment
from parity.common.errors import InvalidArgument
from parity.recipes.options import READERS, Recipe

_CANDIDATE = {
    "candidate": (
        "OTHER",
        "a converted checkpoint, an .onnx or .gguf file, a dump, rollouts as .jsonl, or a server's address",
    ),
    "backend": ("NAME", "where it runs (default: local); `parity backends` lists them"),
    "world_size": ("N", "how many ranks or servers"),
    "dtype": ("DTYPE", "dtypes to check beside float32, such as bf16, or the one that a file or a server computes in"),
    "device": ("DEVICE", "a torch device, such as cuda"),
    "attn": ("NAME", "an attention implementation, such as sdpa or flash_attention_2"),
    "experts": ("NAME", "an implementation of the experts, such as batched_mm"),
    "compile": (None, "run it through torch.compile"),
    "noise": ("NAME=VALUE", "rounding that it does by design, as in arithmetic=float16; may be repeated"),
    "python": ("PATH", "run it in this interpreter, with the torch and transformers that it has"),
    "tokens": ("N", f"how many tokens a server is to generate (default: {Recipe.tokens})"),
    "llama_cpp": ("PREFIX", "the llama.cpp that runs a .gguf file (default: the one on PATH)"),
}
_BOTH = {
    "tiny": (None, "shrink the config and draw the weights; MODEL may then be a type, such as llama or UNet2DModel"),
    "set": ("NAME=VALUE", "change a field of the config; may be repeated"),
    "trust_remote_code": (None, "run the code that comes with the model"),
    "model_class": ("NAME", "the class that loads it (default: the checkpoint's own)"),
    "inputs": ("FILE", "your own texts, an image, a sound, or tensors; may be repeated"),
    "checks": ("LIST", "some of forward,backward,decode,generate,batch (default: all that apply)"),
    "ignore": ("PATTERN", "a tensor or a setting to leave out, such as output.extra or tokenizer; may be repeated"),
    "reference_device": ("DEVICE", "where the reference and its float64 twin run (default: cpu)"),
    "max_floor": ("SHARE", "make a pass inconclusive if its detection floor is higher than this, as in 5%%"),
    "recording": ("FILE", "hold the model to this recording of it, which --update writes"),
    "seq": ("N", f"the longest sequence (default: {Recipe.seq})"),
}
_REPEATABLE = ("backend", "world_size", "dtype", "checks", "set", "noise", "inputs", "ignore")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="+", metavar="MODEL", help="a model's name on the hub or in timm, or its folder")
    for title, options in (("the candidate", _CANDIDATE), ("both sides", _BOTH)):
        group = parser.add_argument_group(title)
        for name, (metavar, text) in options.items():
            flag = f"--{name.replace('_', '-')}"
            if metavar is None:
                group.add_argument(flag, action="store_true", help=text)
            else:
                group.add_argument(
                    flag, metavar=metavar, help=text, action="append" if name in _REPEATABLE else "store"
                )
    text = "always, or never, judge module by module (default: where that lowers the detection floor)"
    group.add_argument("--layers", action=argparse.BooleanOptionalAction, help=text)
    text = "always, or never, hold only one block of the model in memory (default: where it would not fit whole)"
    group.add_argument("--stream", action=argparse.BooleanOptionalAction, help=text)
    text = "write the recording anew, in place of comparing with it"
    group.add_argument("--update", "--parity-update", action="store_true", help=text)
    text = "only write inputs for an engine to read, as .safetensors or .npz"
    group.add_argument("--write-inputs", metavar="FILE", type=Path, help=text)
    add_run_options(parser, examples=Recipe.max_examples, timeout=900.0)


def recipe_of(arguments: argparse.Namespace) -> Recipe:
    values: dict[str, Any] = {"dtype": ()}
    for name in ("model", *_CANDIDATE, *_BOTH, "layers", "stream"):
        given = getattr(arguments, name)
        try:
            if given is not None:
                values[name] = READERS[name](given)
        except InvalidArgument as error:
            option = "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
            shown = ",".join(given) if isinstance(given, list) else given
            raise InvalidArgument(f"{option} is {shown!r}. {error}") from None
    return Recipe(**values, max_examples=arguments.examples)


def run(arguments: argparse.Namespace) -> int:
    recipe = recipe_of(arguments)
    with run_environment():
        from parity.cli.checking import check

        return check(recipe, arguments)
