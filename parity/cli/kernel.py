"""`parity kernel`: its arguments, and the suites that they stand for."""

import argparse
from pathlib import Path

from parity.cli.arguments import add_run_options, explaining, run_environment
from parity.common import readers
from parity.recipes.options import READERS

_SHRUNK_ELEMENTS = 2**17


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("problem", type=Path, help="a file with Model, get_inputs and get_init_inputs, or a folder")
    parser.add_argument("solution", type=Path, help="a file with ModelNew, or a folder of files named as the problems")
    parser.add_argument("--backward", action="store_true", help="check the gradients too")
    parser.add_argument(
        "--shrink",
        metavar="ELEMENTS",
        nargs="?",
        const=_SHRUNK_ELEMENTS,
        type=explaining(lambda text: readers.count(text, least=1)),
        help="halve a problem's largest sizes until its tensors have so many elements (default: %(const)s)",
    )
    for name, metavar, text in (
        ("set", "NAME=N", "change a size at the top level of the files; may be repeated"),
        ("dtype", "DTYPE", "the dtypes to check (default: float32)"),
        ("noise", "NAME=VALUE", "rounding that a solution does by design, as in tf32=true; may be repeated"),
        ("ignore", "PATTERN", "a tensor to leave out; may be repeated"),
        ("overwrites", "PATTERN", "an input that a solution may change in place; may be repeated"),
    ):
        parser.add_argument(f"--{name}", metavar=metavar, action="append", help=text)
    parser.add_argument("--device", help="where both sides run (default: cuda if there is one, and else cpu)")
    text = "make a pass inconclusive if its detection floor is higher than this, as in 5%%"
    parser.add_argument("--max-floor", metavar="SHARE", type=explaining(readers.share), help=text)
    add_run_options(parser, examples=10, timeout=300.0)


def run(arguments: argparse.Namespace) -> int:
    with run_environment():
        from parity.cli.running import run_suites
        from parity.kernels.suites import Options, kernel_suites
        from parity.recipes.factories import noise_of

        options = Options(
            backward=arguments.backward,
            shrink=arguments.shrink,
            sizes=READERS["set"](arguments.set or {}),
            device=arguments.device and READERS["device"](arguments.device),
            dtypes=READERS["dtype"](arguments.dtype or "float32"),
            noise=noise_of(arguments.noise or {}),
            ignore=arguments.ignore or (),
            overwrites=arguments.overwrites or (),
            max_floor=arguments.max_floor,
            examples=arguments.examples,
        )
        suites = kernel_suites(arguments.problem.expanduser(), arguments.solution.expanduser(), options)
        return run_suites("kernel", list(suites), arguments)
