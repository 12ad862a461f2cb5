"""The command, pytest's options and TOML suites read a value in the same way."""

import pytest

from parity import InvalidArgument
from parity.cli import _parser
from parity.common import readers
from parity.plugin.options import OPTIONS
from parity.recipes.toml import load_suites


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("timeout", "1e3", 1000),
        ("timeout", ".5", 0.5),
        ("examples", "1e3", 1000),
        ("examples", "3.0", 3),
        ("seed", str(2**32), 2**32),
        ("replay", "rows=2, seed=7", {"rows": 2, "seed": 7}),
    ],
)
def test_the_command_and_pytest_agree(pytester, name, text, value):
    command = _parser().parse_args(["check", "model", f"--{name}={text}"])
    options = pytester.parseconfigure(f"--parity-{name}={text}").stash[OPTIONS]
    assert (getattr(command, name), getattr(options, name)) == (value, value)


@pytest.mark.parametrize("text", ["1e3", '"1e3"', "1000.0", "1_000"])
def test_toml_agrees_with_them(tmp_path, text):
    (file := tmp_path / "a.parity.toml").write_text(f'[[case]]\nmodel = "llama"\nmax_examples = {text}')
    assert load_suites(file)["models"][0].max_examples == 1000


@pytest.mark.parametrize("text", ["1.5", "-1", "1e-3", "inf", "", "three"])
def test_what_is_no_count_is_refused(text):
    with pytest.raises(InvalidArgument, match="Give a whole number"):
        readers.count(text)
