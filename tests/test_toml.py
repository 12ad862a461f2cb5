"""TOML suites: what they collect, however they were saved, and how a wrong one is refused."""

import json

import pytest

import parity
from parity.recipes.toml import load_suites

MODELS = """\
# Größen
version = 1
tiny = true

[[case]]
model = ["llama", "mixtral"]
backend = ["local", "tp"]
world_size = [2, 3]
dtype = ["float32", "bfloat16"]
checks = ["forward"]
set = { sliding_window = 4, text_config.hidden_act = "gelu" }
"""
LAYERS = """
import torch

def plain(hidden):
    return torch.nn.Linear(hidden, 4)

def same(reference):
    return lambda x: torch.nn.functional.linear(x, reference.weight, reference.bias)

def doubled(reference):
    return lambda x: 2 * reference(x)
"""
WRITTEN = """\
reference = "toml_layers:plain"
inputs = "normal(rows hidden)"
dims = { rows = [1, 5], hidden = { low = 2, high = 16, multiple_of = 2 } }
max_examples = 3
"""


def outline(tmp_path, content):
    (file := tmp_path / "a.parity.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [
        (
            [(case.name, case.checks, case.reference.checkpoint.overrides) for case in suite.cases],
            [backend.label for backend in suite.backends],
            [str(dtype) for dtype in suite.dtypes],
        )
        for suite in load_suites(file)["models"]
    ]


@pytest.mark.parametrize(
    "content",
    [
        MODELS,
        MODELS.encode("utf-8-sig"),
        MODELS.encode("utf-16"),
        MODELS.replace("\n", "\r\n"),
        MODELS.replace("[[case]]", "[Cases]").replace("model =", "Models =").replace("world_size", "WORLD-SIZE"),
        MODELS.replace('"local", "tp"', '"Local, TP"').replace('"forward"', '"Forward"').replace("true", '"Yes"'),
        MODELS.replace("float32", "FP32").replace("bfloat16", "torch.bfloat16").replace("version = 1", ""),
        MODELS.replace('["float32", "bfloat16"]', '"f32 bf16"').replace("[2, 3]", '["2", 3.0]'),
    ],
    ids=range(8),
)
def test_each_spelling_gives_the_same_suite(tmp_path, content):
    overrides = {"sliding_window": 4, "text_config.hidden_act": "gelu"}
    cases = [(f"{name}, tiny", ("forward",), overrides) for name in ("llama", "mixtral")]
    assert outline(tmp_path, content) == [(cases, ["local", "tp2", "tp3"], ["torch.float32", "torch.bfloat16"])]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "It has no case"),
        (MODELS.replace("version = 1", "version = 2"), "Its version is 2"),
        (MODELS.replace("tiny", "tinny"), "no key 'tinny' here. Did you mean 'tiny'?"),
        (MODELS.replace("[[case]]", "[[caes]]"), "Did you mean 'case'?"),
        (MODELS.replace("checks", "chekcs"), "In case 1: There is no key 'chekcs' here. Did you mean 'checks'?"),
        (MODELS.replace('"tp"', '"tpp"'), "backend is ['local', 'tpp']. There is no backend 'tpp'. Did you mean 'tp'?"),
        (MODELS.replace("bfloat16", "bfloat61"), "Did you mean 'bfloat16'?"),
        (MODELS.replace("true", "True"), "line 3, column 8).\n    tiny = True"),
        (MODELS.replace("tiny ", "tiny\xa0"), "tiny\\N{NO-BREAK SPACE}= true"),
        (MODELS.replace("true", "2"), "tiny is 2. Give true or false"),
        (MODELS.replace("[2, 3]", "true"), "world_size is True. Give a whole number"),
        (MODELS.replace('["forward"]', "[]"), "checks is []. That leaves nothing to check"),
        (MODELS.replace(', "tp"', ""), "local cannot honour --world-size"),
        (MODELS + "Model = 'gpt2'", "'model' is given twice"),
        ("train = true\n" + MODELS, "'train' applies to none of the cases"),
        (MODELS.encode("cp1252"), "Line 1 is not UTF-8"),
        ("[[case]]\ntiny = true", "Nothing says what to check"),
        (WRITTEN + "[[case]]", "needs candidate too"),
        (WRITTEN + "[[case]]\ncandidate = 'toml_layers:sane'", "no function 'sane'. Did you mean 'same'?"),
        (WRITTEN + "[[case]]\ncandidate = 'toml_layer:same'", "Did you mean 'toml_layers'?"),
        (WRITTEN + "[[case]]\ncandidate = 'same'", 'Give "module:function"'),
        (WRITTEN + "[[case]]\ninputs = 'norml(rows)'", "Did you mean 'normal'?"),
        (WRITTEN + "[[case]]\ndims.rows = [1, 2, 3]", "[1, 2, 3] is no dim"),
    ],
    ids=lambda value: "" if len(value) > 70 else value[:30],
)
def test_a_wrong_file_is_refused_with_its_name_and_the_fix(pytester, content, words):
    pytester.makepyfile(toml_layers=LAYERS)
    with pytest.raises(parity.InvalidArgument) as refusal:
        outline(pytester.path, content)
    assert str(refusal.value).startswith(f"{pytester.path / 'a.parity.toml'}: ")
    assert words in str(refusal.value)


def test_pytest_collects_and_runs_them(pytester, project):
    transformers = pytest.importorskip("transformers")
    folder = pytester.mkdir("checks")
    transformers.LlamaConfig().save_pretrained(folder / "mine")
    (folder / "toml_layers.py").write_text(LAYERS)
    cases = [{"candidate": "toml_layers:same"}, {"candidate": "toml_layers:doubled"}]
    cases += [{"model": ["mine", "t55"], "tiny": True, "checks": "forward", "max_examples": 0, "name": "llamas"}]
    tables = ["[[case]]\n" + "".join(f"{key} = {json.dumps(v)}\n" for key, v in case.items()) for case in cases]
    (folder / "mixed.parity.toml").write_text("\n".join([WRITTEN, *tables]))
    (folder / "wrong.parity.toml").write_text("[[case]]\nmodle = 'gpt2'")
    outcome = project("--continue-on-collection-errors")
    assert {result["id"].partition("::")[2]: result["status"] for result in outcome.report["results"]} == {
        "factories::same[local-float32]": "passed",
        "factories::doubled[local-float32]": "failed",
        "llamas::checks/mine, tiny[local-float32]": "passed",
        "llamas::t55, tiny[local-float32]": "error",
    }
    outcome.stdout.fnmatch_lines(
        ["*wrong.parity.toml: In case 1: There is no key 'modle' here. Did you mean 'model'?*"]
    )


def test_inputs_at_the_top_go_to_the_kind_of_case_that_they_fit(tmp_path):
    (tmp_path / "texts.txt").write_text("A text.")
    (file := tmp_path / "a.parity.toml").write_text("inputs = 'texts.txt'\n[[case]]\nmodel = 'gpt2'")
    assert load_suites(file)["models"][0].cases[0].recipe.inputs == (str(tmp_path / "texts.txt"),)
    file.write_text("inputs = 'normal(rows)'\n[[case]]\nmodel = 'gpt2'")
    with pytest.raises(parity.InvalidArgument, match="'inputs' applies to none of the cases"):
        load_suites(file)
