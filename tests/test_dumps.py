"""`parity.Dump`: an engine's saved tensors as the candidate."""

import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import parity


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(32), nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


@pytest.fixture
def model():
    return nn.Sequential(*(Block() for _ in range(6)))


def engine(model, dtype=torch.float32, fault=lambda hidden: hidden, every=1):
    """The output of some blocks, flattened, under names that sort in the wrong order. Block 3 has the `fault`."""
    tensors = {"input": (hidden := torch.randn(2, 5, 32).to(dtype))}
    for number, block in enumerate(model):
        weights = {name: weight.detach().to(dtype) for name, weight in block.named_parameters()}
        hidden = torch.func.functional_call(block, weights, hidden)
        hidden = fault(hidden) if number == 3 else hidden
        if number % every == 0:
            tensors[f"h{9 - number}"] = hidden.flatten(0, 1).clone()
    return tensors | {"output": hidden}


@pytest.fixture
def checked(model, tmp_path):
    def checked(tensors, **options):
        save_file(tensors, tmp_path / "dump.safetensors")
        return parity.check(model, parity.Dump(tmp_path / "dump.safetensors"), **options)

    return checked


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_dump_passes_in_its_own_dtype(model, checked, dtype):
    result = checked(engine(model, dtype) | {"scratch": torch.randn(7, 3).to(dtype)})
    assert result.passed, result
    assert (result.dtype, result.layers["paired"]) == (str(dtype).removeprefix("torch."), 6)
    assert result.not_checked["scratch"] == "it matches the output or input of no module of the reference"


def test_a_given_dtype_overrides_that_of_the_file(model, checked):
    widened = {name: tensor.float() for name, tensor in engine(model, torch.bfloat16).items()}
    assert checked(widened).status == "failed"
    assert checked(widened, dtype=torch.bfloat16).passed


def test_intermediate_values_may_be_saved_in_a_narrower_dtype(model, checked):
    def narrowed(factor):
        tensors = engine(model, fault=lambda x: x * factor)
        return checked({name: tensor.half() if name.startswith("h") else tensor for name, tensor in tensors.items()})

    result = narrowed(1.0)
    assert (result.status, result.dtype, result.layers["paired"]) == ("passed", "float32", 6), result
    assert "--dtype float16" in str(narrowed(1.0003))
    assert narrowed(1.05).failure.modules == ["3"]


@pytest.mark.parametrize(
    "fault",
    [lambda x: x * 1.01, lambda x: x * 3, lambda x: x + torch.randn(x.shape), lambda x: x.flip(-1)],
    ids=["slight", "scale", "noise", "unrecognizable"],
)
def test_the_wrong_span_is_named_however_far_off_it_is(model, checked, fault):
    result = checked(engine(model, fault=fault))
    assert (result.status, result.failure.modules) == ("failed", ["3"]), result
    assert "after h7, the last value that was paired before it, and no later than h6" in str(result)


def test_a_fault_between_two_saved_values_names_the_span(model, checked):
    text = str(checked(engine(model, fault=lambda x: x * 2, every=2)))
    assert "after h7, the last value that was paired before it, and no later than h5" in text


def test_a_wrong_intermediate_value_shows_in_half_precision(model, checked):
    result = checked(engine(model, torch.bfloat16, lambda x: x * 1.04))
    assert (result.status, result.failure.modules) == ("failed", ["3"])


def test_an_npz_file_with_keywords_and_named_outputs(tmp_path):
    def reference(ids, *, scale):
        return {"doubled": ids * 2, "scaled": ids * scale}

    ids, scale = np.arange(1, 7, dtype=np.int32), np.float32([0.3])
    np.savez(
        tmp_path / "dump.npz", **{"input[0]": ids, "input.scale": scale, "output.scaled": (ids * scale).astype(">f4")}
    )
    result = parity.check(reference, tmp_path / "dump.npz")
    assert result.passed, result
    assert result.not_checked["output.doubled"] == "the candidate has no such output"


def attention(x):
    layers = [{"keys": (x * n).sin(), "values": (x * n).cos()} for n in (2, 5)]
    return {"start_logits": x.tanh(), "end_logits": x.exp(), "past_key_values": {"layers": layers}}


PRESENT = ["start", "end", *(f"present.{layer}.{kind}" for layer in (0, 1) for kind in ("key", "value"))]
NAMINGS = {
    "words": [f"output.{name}" for name in PRESENT],
    "indices": [f"output[{number}]" for number in range(6)],
    "series": [f"output.output_{number + 1}" for number in range(6)],
}


@pytest.fixture
def outputs_checked(tmp_path):
    """Checks a dump of `attention` under these names, with some outputs replaced by a function of them all."""

    def checked(names, changes=()):
        x = torch.randn(2, 4, 8)
        start, end, cache = attention(x).values()
        sound = [start, end, *(tensor for layer in cache["layers"] for tensor in layer.values())]
        tensors = {name: dict(changes).get(n, lambda t, n=n: t[n])(sound).clone() for n, name in enumerate(names)}
        save_file({"input": x, **tensors}, tmp_path / "dump.safetensors")
        return parity.check(attention, tmp_path / "dump.safetensors")

    return checked


@pytest.mark.parametrize("naming", NAMINGS)
def test_an_output_that_is_far_off_or_in_the_place_of_another_fails(outputs_checked, naming):
    assert outputs_checked(NAMINGS[naming]).passed
    swaps = [{a: lambda t, b=b: t[b], b: lambda t, a=a: t[a]} for a, b in ((0, 1), (4, 5), (2, 4))]
    for changes in [{4: lambda t: -t[4]}, {1: lambda t: t[1] * torch.nan}, *swaps]:
        result = outputs_checked(NAMINGS[naming], changes)
        assert (result.status, len(result.failure.comparisons)) == ("failed", len(changes)), result


def test_the_numbers_of_an_exporter_say_nothing(outputs_checked):
    assert outputs_checked([f"output.{name}" for name in ("7", "3", "key.1", "value.1", "key", "value")]).passed


def test_a_far_output_that_may_mean_something_else_gives_no_verdict(outputs_checked):
    names = ["output.start", "output.scores"]
    result = outputs_checked(names, {1: lambda t: t[1] + 9})
    assert (result.status, "output.scores is like none" in result.reason) == ("inconclusive", True), result
    assert outputs_checked(names, {1: lambda t: t[1] * torch.nan}).status == "failed"
    assert outputs_checked(names, {0: lambda t: t[0] * 1.1, 1: lambda t: t[1] + 9}).status == "failed"


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("A dump was executed.",)


ONE = torch.ones(2)
BAD = {
    "has no inputs": lambda file: save_file({"output": ONE}, file),
    "has no outputs": lambda file: save_file({"input": ONE}, file),
    "none left out": lambda file: save_file({"input[1]": ONE, "output": ONE.clone()}, file),
    "version 3": lambda file: save_file({"input": ONE}, file, {"parity_dump_version": "3"}),
    "cut short or damaged": lambda file: file.write_bytes(b"\x40" + bytes(7) + b'{"input'),
    "is a pickle": lambda file: file.write_bytes(pickle.dumps(Bomb())),
    "cannot be read": lambda file: None,
    "npz: is a pickle of Python objects": lambda file: np.savez(file, input=np.array([Bomb()])),
    "npz: as torch.save writes them": lambda file: torch.save({"input": Bomb()}, file),
    "npz: cut short or damaged": lambda file: file.write_bytes(b"PK\x03\x04"),
    "npz: holds no numbers": lambda file: np.savez(file, input=np.array(["text"])),
    "safetensors: as torch.save writes them": lambda file: torch.save({"input": Bomb()}, file),
}


@pytest.mark.parametrize("words", BAD)
def test_a_dump_that_cannot_be_used_is_explained(tmp_path, words):
    BAD[words](file := tmp_path / ("dump.npz" if words.startswith("npz") else "dump.safetensors"))
    with pytest.raises(parity.InvalidArgument, match=words.rpartition(": ")[2]) as caught:
        parity.Dump(file)
    assert file.name in str(caught.value)


def test_inputs_that_the_reference_refuses_are_listed(model, checked):
    tensors = engine(model, fault=torch.neg)
    assert "The dump gives the reference" not in checked(tensors).describe()
    result = checked(tensors | {"input": torch.randn(2, 31)})
    assert result.status == "error"
    assert "The dump gives the reference input of shape (2, 31) in float32." in str(result)


def test_a_dump_takes_no_other_inputs(model, checked):
    with pytest.raises(parity.InvalidArgument, match="Give no args"):
        checked(engine(model), args=(ONE,))


def test_the_command_writes_inputs_and_checks_what_comes_back(command):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 90,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.2))
    model.save_pretrained("model")
    assert command("check model --write-inputs inputs.safetensors --seq 9").status == 0
    assert "File exists" in command("check model --write-inputs inputs.safetensors").err
    ids = load_file("inputs.safetensors")["input.input_ids"]

    def checked():
        with torch.no_grad():
            output = model.bfloat16()(ids, output_hidden_states=True)
        hidden = {f"l_out-{number}": state[0].clone() for number, state in enumerate(output.hidden_states)}
        save_file({"input": ids[0].int(), "output": output.logits[0].float(), **hidden}, "dump.safetensors")
        return command("check model --candidate dump.safetensors")

    run = checked()
    assert (run.status, [result["dtype"] for result in run.results]) == (0, ["bfloat16"]), run.out
    model.model.layers[1].mlp.down_proj.weight.data *= 1.3
    run = checked()
    assert (run.status, run.results[0]["failure"]["modules"]) == (1, ["model.layers.1"]), run.out


@pytest.fixture
def bert(command):
    """Saves a model with a head and one without, and returns them with a function that checks a dump."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=30, initializer_range=0.5, **sizes)
    bare, head = transformers.BertModel(config).eval(), transformers.BertForMaskedLM(config).eval()
    bare.requires_grad_(False).save_pretrained("bare")
    head.requires_grad_(False).save_pretrained("head")

    def checked(folder, tensors):
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, "dump.safetensors")
        return command(f"check {folder} --candidate dump.safetensors")

    return bare, head, checked


IDS, MASK = torch.arange(3, 13).view(2, 5), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
TEXT = {"input.input_ids": IDS, "input.attention_mask": MASK}


def test_the_command_pairs_a_pooled_embedding_and_the_last_token_s_logits(bert):
    bare, head, checked = bert
    hidden = bare(IDS, MASK).last_hidden_state
    mean = nn.functional.normalize((hidden * MASK[..., None]).sum(1))
    last = head(IDS, MASK).logits[[0, 1], [4, 2]]
    for folder, name, value, status in [
        ("bare", "sentence_embedding", hidden[:, 0], 0),
        ("bare", "sentence_embedding", mean, 0),
        ("bare", "sentence_embedding", mean * 1.01, 1),
        ("bare", "pooled_output", hidden[:, 0], 1),
        ("head", "logits", last, 0),
        ("head", "logits", last * 1.01, 1),
    ]:
        run = checked(folder, TEXT | {f"output.{name}": value})
        assert run.status == status, run.out


def test_an_output_of_only_the_last_token_is_explained(model, checked):
    tensors = engine(model)
    result = checked(tensors | {"output": tensors["output"][:, -1].clone()})
    assert (result.status, "only the last token" in result.reason) == ("inconclusive", True), result


def test_the_command_explains_inputs_that_the_model_cannot_take(bert):
    for inputs, words in [
        ({"input.tokens": IDS}, "Save its main input as input.input_ids"),
        ({"input": IDS + 20}, "integers from 0 to 29"),
        ({"input.input_ids": IDS.float()}, "integers from 0 to 29"),
    ]:
        run = bert[-1]("head", inputs | {"output.logits": torch.ones(2, 5, 30)})
        assert (run.status, words in run.err) == (2, True), run.err
