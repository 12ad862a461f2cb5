"""`parity report`: one page from the reports of several runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from parity.common.errors import InvalidArgument
from parity.reports import files, markdown
from parity.reports.changes import KINDS, changes
from parity.reports.page import render
from parity.reports.report import Report, counted, merge, tally


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT", help="a report.json, or its folder")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("parity-report"),
        metavar="PATH",
        help="the folder for index.html and report.json, or an .html file for the page alone (default: %(default)s)",
    )
    parser.add_argument("--markdown", action="store_true", help="print a summary for a pull request")
    parser.add_argument(
        "--baseline",
        type=Path,
        action="append",
        metavar="REPORT",
        help="show new failures and shrinking headroom since this report; repeat it for several jobs",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="exit with 1 if a result fails (with --baseline, newly), none passes, or a run was cut short",
    )


def run(arguments: argparse.Namespace) -> int:
    sources, earlier = _files(arguments.reports), _files(arguments.baseline or [])
    report = _merged(sources)
    found = changes(report.results, _merged(earlier).results) if earlier else None
    output: Path = arguments.output
    page = output if output.suffix.lower() in (".html", ".htm") else output / files.PAGE
    contents = {page: render(report, found)}
    data = (output / files.DATA).resolve()
    # A single report that is rendered in place keeps its file as it is.
    if page != output and [data] != [source.resolve() for source in sources]:
        if data in [path.resolve() for path in (*sources, *earlier)]:
            raise InvalidArgument(f"{data} is one of the inputs, and would be overwritten. Choose another --output.")
        contents[data] = files.as_json(report)
    try:
        files.write_files(contents)
    except OSError as error:
        raise InvalidArgument(f"{page} cannot be written: {error}. Choose another --output.") from None

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8" if arguments.markdown else None, errors="replace")
    if arguments.markdown:
        sys.stdout.write(markdown.summary(report, found))
    else:
        counts = ", ".join(counted(name, count) for name, count in tally(report.results).items())
        print(report.verdict[1] + (f": {counts}." if counts else "."), *report.gaps, sep="\n")
        for kind, items in (found or {}).items():
            print(f"\n{KINDS[kind]}:")
            for change in items:
                print(f"  {change.result.id}{f' in {change.result.job}' * bool(change.result.job)}: {change.text}")
    print(f"Report: {page}", file=sys.stderr if arguments.markdown else sys.stdout)

    fails = any(result.fails for result in report.results) if found is None else "failure" in found
    return int(arguments.strict and (fails or bool(report.gaps) or not report.shows_something))


def _files(paths: Sequence[Path]) -> list[Path]:
    """A file that is named twice counts once."""
    found = [path / files.DATA if path.is_dir() else path for path in paths]
    return list({path.resolve(): path for path in found}.values())


def _merged(paths: Sequence[Path]) -> Report:
    """A job is named after the part of its path that tells it from the others, as in `tp` for `out/tp/report.json`."""
    whole = [Path(os.path.abspath(path)) for path in paths]
    stems = [path.parent if path.name == files.DATA else path.with_suffix("") for path in whole]
    if len(set(stems)) < len(stems):
        stems = whole
    common = Path(os.path.commonpath([stem.parent for stem in stems]))
    names = [stem.relative_to(common).as_posix() for stem in stems]
    return merge({name: files.read_report(path) for name, path in zip(names, paths, strict=True)})
