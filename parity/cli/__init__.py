"""The `parity` command. It exits with 0 for a pass, 1 for a parity failure, and 2 for anything else."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module, metadata

from parity.common.errors import ParityError, RunError, without_secrets

PASSED, FAILED, NO_VERDICT = 0, 1, 2

# Each is a module of this package with `add_arguments(parser)` and `run(arguments) -> int`. None of them may import
# torch before `run`, so that help and mistakes in the arguments come at once.
_COMMANDS = {
    "check": "check a transformers, diffusers or timm model against its eager form",
    "kernel": "check kernels in KernelBench's format against their problems",
    "backends": "say which backends can run here, and what the others lack",
    "report": "merge reports into one page, with a Markdown summary and what changed since a baseline",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="parity",
        description="Show that a model still computes what its plain PyTorch form does.",
        epilog="The exit status is 0 for a pass, 1 for a parity failure, and 2 for anything else.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('pytest-parity')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        module = import_module(f"parity.cli.{name}")
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    arguments = _parser().parse_args(argv, argparse.Namespace(argv=argv))
    try:
        status: int = arguments.run(arguments)
    except ParityError as error:
        print(without_secrets(f"parity: {error.reason if isinstance(error, RunError) else error}"), file=sys.stderr)
    except KeyboardInterrupt:
        print("parity: interrupted", file=sys.stderr)
    except BrokenPipeError:
        print("parity: stopped, since its output was closed", file=sys.stderr)
    except Exception:
        # Python would exit with 1, which a script takes for a verdict on the model.
        print(without_secrets(traceback.format_exc()), end="", file=sys.stderr)
        print("parity: this is a bug in parity, and says nothing about the model.", file=sys.stderr)
    else:
        return status
    return NO_VERDICT
