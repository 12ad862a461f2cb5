"""The manual: its examples run and print what it shows, its tables are complete, and its links lead somewhere.

A code block whose first line is a comment with a file's name is saved as that file, and a diff edits such a file. The
commands of a console block run in that folder. Every other block of Python is a test file that must pass.
"""

import argparse
import dataclasses
import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import parity
import parity.adapter
from parity.cli import check, kernel, report
from parity.plugin import options
from parity.recipes import factories
from parity.recipes.options import READERS

ROOT = Path(__file__).parents[1]
PAGES = {str(page.relative_to(ROOT)): page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}
NUMBER = r"\d+(?:[.,]\d+)*(?:e[-+]\d+)?"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def pages_with(*languages):
    return sorted(page for page in PAGES if any(language in languages for language, _ in blocks(page)))


def is_shown(line, printed):
    """Three dots stand for any text. A fraction may differ by a factor of two, as rounding does between processors."""
    parts = re.split(rf"(\.\.\.|{NUMBER})", line.strip())
    fractions = [part for part in parts if re.fullmatch(NUMBER, part) and not part.isdigit()]
    pattern = "".join(".*" if p == "..." else f"({NUMBER})" if p in fractions else re.escape(p) for p in parts)
    match = re.fullmatch(pattern, printed.strip())
    return bool(match) and all(
        due == got or 0.5 < float(got.replace(",", "")) / float(due.replace(",", "")) < 2
        for due, got in zip(fractions, match.groups(), strict=True)
    )


def missing_from(printed, shown):
    """The first shown line that does not follow the one before it."""
    lines = iter(printed.splitlines())
    wanted = (line for line in shown.splitlines() if line.strip() not in ("", "..."))
    return next((line for line in wanted if not any(is_shown(line, other) for other in lines)), None)


def test_output_that_the_program_does_not_print_is_noticed():
    printed = "FAILED: norm\nIt is off by 0.21%, at hidden=129"
    assert missing_from(printed, "FAILED: ...\n...\nIt is off by 0.25%, at hidden=129") is None
    for shown in ("PASSED: norm", "It is off by 0.9%, ...", "... at hidden=128", "It is ...\nFAILED: norm"):
        assert missing_from(printed, shown)


def run_console(text):
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
        run = subprocess.run(
            command, shell=True, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600
        )
        assert missing_from(run.stdout, shown) is None, f"{command} printed:\n{run.stdout}"
        assert run.returncode == ("FAILED" in shown and not command.startswith("python")), run.stdout


def apply_diff(text):
    header, *lines = text.splitlines(keepends=True)
    file = Path(header.split()[-1])
    before, after = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert file.read_text().count(before) == 1
    file.write_text(file.read_text().replace(before, after))


@pytest.mark.parametrize("page", pages_with("python", "console"))
def test_the_examples_run_as_shown(project, page):
    unnamed = []
    for number, (language, text) in enumerate(blocks(page)):
        if name := re.match(r"# ([\w.]+\.(?:py|toml))\n", text):
            Path(name[1]).write_text(text)
        elif language == "python":
            unnamed.append(f"test_{number}.py")
            Path(unnamed[-1]).write_text(text)
        elif language == "diff":
            apply_diff(text)
        elif language == "console":
            run_console(text)
    if unnamed:
        outcome = project(*unnamed)
        assert (outcome.ret, outcome.parseoutcomes()["passed"] >= len(unnamed)) == (0, True)
        assert {result["status"] for result in outcome.results.values() if not result["expected"]} <= {"passed"}


def parser_of(command):
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    command.add_arguments(parser)
    return parser


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_that_need_the_readers_own_files_or_hardware_are_well_formed(page):
    lines = [line for language, text in blocks(page) if language == "sh" for line in text.splitlines()]
    assert {*re.findall(r"--parity-[\w-]+", "\n".join(lines))} <= pytest_flags()
    for words in (shlex.split(line.partition(">>")[0], comments=True) for line in lines if line.startswith("parity ")):
        if words[1] == "check":
            check.recipe_of(parser_of(check).parse_args(words[2:]))
        elif words[1] in ("report", "kernel"):
            parser_of({"report": report, "kernel": kernel}[words[1]]).parse_args(words[2:])


def pytest_flags():
    flags = set()

    class Recorder:
        def __getattr__(self, method):
            return lambda name, *args, **kwargs: flags.add(name) or self

    options.add_options(Recorder())
    return {flag for flag in flags if flag.startswith("--")}


def flags_of(command):
    return {*re.findall(r"(?<![\w-])--(?!parity-)[\w-]+", parser_of(command).format_help())}


def in_tables(text, heading):
    """The names in the tables under this heading. A table with two columns has them in its first."""
    section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^## |\Z)", text, re.DOTALL | re.MULTILINE)[1]
    cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"(?:`|=[^`,]*, )([\w-]+)", cell)}


def parameters(function, but=""):
    return inspect.signature(function).parameters.keys() - but.split()


TABLES = {
    ("command-line", "Options"): lambda: flags_of(check),
    ("command-line", "TOML suites"): lambda: {*READERS, *factories.readers(Path()), "version"},
    ("kernels", "Options"): lambda: flags_of(kernel),
    ("ci", "Merging reports"): lambda: flags_of(report),
    ("reports", "Options"): pytest_flags,
    ("reports", "report.json"): lambda: {field.name for field in dataclasses.fields(parity.Result)},
    ("suites", "Suite"): lambda: parameters(parity.Suite),
    ("suites", "Case options"): lambda: parameters(parity.Case, but="name reference candidate inputs"),
    ("suites", "In ordinary tests"): lambda: parameters(parity.check) - parameters(parity.Case),
    ("verdict", "Changing the budget"): lambda: parameters(parity.Noise),
    ("training", "Training steps"): lambda: parameters(parity.Training),
}


@pytest.mark.parametrize(("page", "heading"), TABLES)
def test_every_option_has_a_row_in_its_table(page, heading):
    assert sorted(TABLES[page, heading]() - in_tables(PAGES[f"docs/{page}.md"], heading)) == []


def test_an_option_that_only_the_prose_mentions_is_noticed():
    text = re.sub(r"\| `--seq N` \|.*", "Use `--seq N` too.", PAGES["docs/command-line.md"])
    assert flags_of(check) - in_tables(text, "Options") == {"--seq"}


@pytest.mark.parametrize("module", [parity, parity.adapter])
def test_every_public_name_loads_and_is_documented(module):
    code = " ".join(re.findall(r"```.*?```|`[^`\n]*`", "".join(PAGES.values()), re.DOTALL))
    assert [name for name in module.__all__ if not (getattr(module, name) and re.search(rf"\b{name}\b", code))] == []


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose):
        file, _, section = link.partition("#")
        target = (ROOT / page).parent / (file or Path(page).name)
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if section else [""]
        assert section in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link
    assert page == "README.md" or f"({page})" in PAGES["README.md"]
