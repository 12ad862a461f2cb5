"""The tests that start JAX. `test_jax.py` runs them."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import nn

import parity
from parity_jax import Jax
from parity_tp import TensorParallel


def checked(reference, candidate, *args, backend=None, **options):
    return parity.check(reference, candidate, args or (torch.randn(4, 8),), backend=backend or Jax(), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_function_is_judged_forward_and_backward(dtype):
    result = checked(F.silu, jax.nn.silu, dtype=dtype)
    assert (result.status, result.checks) == ("passed", ["forward", "backward"]), result
    result = checked(F.silu, lambda x: x * jax.lax.stop_gradient(jax.nn.sigmoid(x)), dtype=dtype)
    assert [comparison.tensor for comparison in result.failure.comparisons] == ["grad(input)"]


def test_it_runs_under_jit_with_its_precision_pinned():
    seen = []

    def spy(x):
        seen.append((isinstance(x, jax.core.Tracer), jax.config.jax_default_matmul_precision))
        return x * 2

    assert checked(lambda x: x * 2, spy, checks=["forward"]).passed
    assert checked(lambda x: x * 2, spy, checks=["forward"], backend=Jax(precision="high", jit=False)).passed
    assert seen == [(True, "highest"), (False, "high")]


def test_keywords_integers_and_nested_outputs():
    def pick(x, *, rows, name):
        return {"picked": x[rows], "best": x.argmax(1), "name": name}

    result = checked(pick, pick, kwargs={"rows": torch.tensor([2, 0]), "name": "text"})
    assert result.passed, result


def test_a_function_gets_the_weights_if_it_asks_for_params():
    linear = nn.Linear(8, 8)
    mapping = {"weight": "kernel"}
    result = checked(linear, lambda x, params: x @ params["kernel"] + params["bias"], weights=mapping)
    assert {"grad(weight)", "grad(bias)"} < {tensor.tensor for tensor in result.tensors}, result
    assert checked(linear, lambda x, params: x @ params["weight"] + params["bias"]).status == "failed"
    weight, bias = (jnp.array(tensor.detach().numpy()) for tensor in linear.parameters())
    result = checked(linear, lambda x: x @ weight.T + bias)
    assert result.passed, result
    assert "grad(weight), grad(bias)" in result.not_checked


def test_params_may_come_anywhere_among_the_arguments():
    def first(params, x):
        return x @ params["weight"].T + params["bias"]

    for function in (first, lambda params, /, x: first(params, x), lambda x, *, params: first(params, x)):
        result = checked(nn.Linear(8, 8), function, checks=["forward"])
        assert result.passed, result


class Torch(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.out = nn.Conv1d(8, 6, 3), nn.LayerNorm(6), nn.Linear(6, 6)

    def forward(self, x):
        return self.out(self.norm(self.conv(x.mT).mT))


class Leaky(nnx.LayerNorm):
    """Right going forward, with a gradient that is 10% too large."""

    def __call__(self, x):
        return super().__call__(x + 0.1 * (x - jax.lax.stop_gradient(x)))


class Flax(nnx.Module):
    def __init__(self, epsilon=1e-5, norm=nnx.LayerNorm):
        rngs = nnx.Rngs(0)
        self.conv, self.out = nnx.Conv(8, 6, 3, padding="VALID", rngs=rngs), nnx.Linear(6, 6, rngs=rngs)
        self.norm = norm(6, epsilon=epsilon, use_fast_variance=False, rngs=rngs)

    def __call__(self, x):
        return self.out(self.norm(self.conv(x)))


def test_a_module_gets_the_weights_and_is_left_as_it_was():
    ported, x = Flax(), torch.randn(2, 9, 8)
    before = ported.out.kernel[...].copy()
    result = checked(Torch(), ported, x, weights={}, dtype=torch.bfloat16, layers=True)
    assert result.passed, result
    # torch's convolution has its channels before its positions, and so is judged as one with the norm after it.
    assert (result.layers["paired"], len(result.layers["spans"])) == (2, 1)
    assert "grad(conv.weight)" in [tensor.tensor for tensor in result.tensors]
    assert (ported.out.kernel[...] == before).all()
    assert checked(Torch(), ported, x).status == "failed"


@pytest.mark.parametrize(("fault", "kind"), [({"epsilon": 1e-2}, "first_forward"), ({"norm": Leaky}, "first_backward")])
def test_the_wrong_module_is_named(run, fault, kind):
    result = run(Torch, lambda: Flax(**fault), parity.normal("2 9 8"), dims={}, backend=Jax(), examples=1)
    assert result.failure.modules == ["norm"], result
    assert kind in [finding.kind for finding in result.failure.findings]


def test_weights_that_do_not_fit_are_explained():
    result = checked(nn.Linear(8, 4), nnx.Linear(8, 4, rngs=nnx.Rngs(0)), weights=lambda own: {"kernel": own["weight"]})
    assert "nothing was loaded into bias, and kernel has the shape (8, 4)" in result.reason


def test_arrays_that_are_sharded_over_devices():
    columns = NamedSharding(Mesh(jax.devices(), ("tp",)), PartitionSpec(None, "tp"))
    ported = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    ported.kernel.set_value(jax.device_put(ported.kernel[...], columns))
    result = checked(nn.Linear(8, 4), ported, weights={}, dtype=torch.bfloat16)
    assert (result.status, result.details["devices"]) == ("passed", 2), result
    parity.assert_close(jax.device_put(jnp.ones((2, 4), jnp.bfloat16), columns), torch.ones(2, 4).bfloat16())


def test_any_backend_takes_a_jax_array_for_a_tensor():
    x = torch.randn(5)
    assert parity.check(torch.sin, lambda x: jnp.sin(x.numpy()), x, checks=["forward"]).passed
    assert parity.check(torch.sin, lambda x: jnp.cos(x.numpy()), x, checks=["forward"]).status == "failed"
    with pytest.raises(AssertionError, match="not close"):
        parity.assert_close(jnp.ones(5), x)


def test_ranks_are_not_forked_from_a_process_that_has_started_jax(recwarn, tmp_path, monkeypatch):
    (tmp_path / "starts_jax.py").write_text("import jax.numpy as jnp\nONE = jnp.ones(())\n")
    monkeypatch.syspath_prepend(tmp_path)
    jnp.ones(1)
    backend = TensorParallel(2, preload=["starts_jax"])
    result = parity.check(torch.sin, lambda x: jnp.sin(x.numpy()), torch.randn(5), backend=backend, checks=["forward"])
    assert result.passed, result
    assert not [warning for warning in recwarn if "fork" in str(warning.message)]


def test_a_forgotten_backend_or_mapping_is_pointed_out():
    model, port = nn.Linear(8, 4), nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    assert "give backend=parity_jax.Jax()" in str(parity.check(model, port, torch.randn(4, 8)))
    assert "kept its own weights" in str(checked(model, port))
    assert checked(model, port, weights={}).passed


class Filter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(5, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.rfft(x) * self.gain


def test_complex_gradients_are_taken_in_torch_s_convention():
    def port(x, params):
        return jnp.fft.rfft(x) * params["gain"]

    @jax.custom_vjp
    def conjugating(z):
        return z

    conjugating.defvjp(lambda z: (z, None), lambda _, grad: (grad.conj(),))
    assert checked(Filter(), port).passed
    assert checked(torch.exp, jnp.exp, torch.randn(4, 8, dtype=torch.complex64).conj()).passed
    result = checked(Filter(), lambda x, params: port(x, {"gain": conjugating(params["gain"])}))
    assert [comparison.tensor for comparison in result.failure.comparisons] == ["grad(gain)"]


def test_whatever_has_64_bits_turns_x64_on():
    table, ids = nn.Embedding.from_pretrained(torch.randn(9, 4, dtype=torch.float64)), torch.arange(6)
    assert checked(table, lambda ids, params: params["weight"][ids], ids).passed
    narrowed = checked(table, lambda ids, params: params["weight"].astype("float32").astype("float64")[ids], ids)
    assert narrowed.status == "failed"
    assert checked(torch.sin, jnp.sin, torch.randn(8, dtype=torch.complex128)).passed
    assert checked(lambda x: x.double().exp(), lambda x: jnp.exp(x.astype("float64"))).passed


def test_a_float64_buffer_leaves_x64_off():
    layer = nn.Linear(8, 8, bias=False)
    layer.register_buffer("unused", torch.zeros(1).double())
    assert checked(layer, lambda x, params: x @ params["weight"].T * jnp.ones(8)).passed


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_outputs_have_the_width_of_the_reference_s(dtype):
    def best(x):
        return x.sin(), x.argmax(1).to(dtype)

    assert checked(best, lambda x: (jnp.sin(x), x.argmax(1))).passed
    assert checked(best, lambda x: (jnp.sin(x), x.argmin(1))).status == "failed"
    assert checked(best, lambda x: (jnp.sin(x), x.argmax(1).astype("int8"))).status == "failed"


def test_integers_beyond_32_bits_are_kept_or_pointed_out():
    result = checked(lambda n: n // 7, lambda n: n // 7, 2**40 + torch.arange(9))
    assert (result.status, "input holds integers that do not fit" in result.describe()) == ("passed", True), result
    assert checked(lambda n: n // 7, lambda n: n.astype("int32") // 7, 2**40 + torch.arange(9)).status == "failed"
    result = checked(lambda n: n * n % 11, lambda n: n * n % 11, 2**20 + torch.arange(9))
    assert "x64" in [finding.kind for finding in result.failure.findings]


class TorchPair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.norm(self.first(x)))


TRANSFORMED = {
    "checkpoint": lambda module, x: jax.checkpoint(lambda x: module(x))(x),
    "vmap": lambda module, x: jax.vmap(lambda x: module(x))(x),
    "map": lambda module, x: jax.lax.map(lambda x: module(x), x),
    "nnx.remat": lambda module, x: nnx.remat(lambda module, x: module(x))(module, x),
}


@pytest.mark.parametrize("how", TRANSFORMED)
def test_a_module_inside_a_transformation_is_judged_too(how):
    class Port(nnx.Module):
        def __init__(self, epsilon):
            rngs = nnx.Rngs(0)
            self.first, self.last = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
            self.norm = nnx.LayerNorm(8, epsilon=epsilon, use_fast_variance=False, rngs=rngs)

        def __call__(self, x):
            return self.last(TRANSFORMED[how](self.norm, self.first(x)))

    result = checked(TorchPair(), Port(1e-5), weights={}, layers=True)
    assert (result.status, result.layers["paired"]) == ("passed", 3), result
    assert checked(TorchPair(), Port(1e-2), weights={}, checks=["forward"]).failure.modules == ["norm"]
