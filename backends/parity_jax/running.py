"""One forward and backward pass of a program, with the values and gradients at its modules' boundaries if asked."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch

from parity.adapter import Job, Key, Observation, as_tensor, leaves, reference_weights, wants_gradient
from parity_jax.arrays import as_array, fits_32_bits, in_width_of, is_sharded
from parity_jax.inner_values import InnerValues, current_transformation, joined, renumbered
from parity_jax.programs import Program

Arrays = dict[Any, Any]
"""By their paths, or at the boundaries of modules by their keys."""
_WIDE = {torch.float64, torch.complex128}


def why_64_bits(job: Job) -> str | None:
    """Unless it is told otherwise, JAX narrows all that has 64 bits to 32 without a word."""
    inputs, weights = job.inputs.tensors(), reference_weights(job)
    inexact = [weight for weight in weights.values() if weight.is_floating_point() or weight.is_complex()]
    # A table of constants that NumPy made in float64 does not make a float32 model a float64 one.
    deciding = [weight for weight in inexact if weight.requires_grad] or inexact
    if _WIDE & {job.dtype, *job.dtypes.values(), *(tensor.dtype for tensor in (*inputs.values(), *deciding))}:
        return "the reference computes in double precision"
    large = (name for name, tensor in (inputs | weights).items() if not fits_32_bits(tensor))
    return next((f"{name} holds integers that do not fit in int32" for name in large), None)


@contextlib.contextmanager
def configured(precision: str, is_wide: bool) -> Iterator[None]:
    with jax.default_matmul_precision(precision), jax.enable_x64(True) if is_wide else contextlib.nullcontext():
        yield


def observe(program: Program, job: Job, jit: bool) -> tuple[Observation, int]:
    """Also returns the largest number of devices that any result was spread over."""
    tensors = job.inputs.tensors()
    inputs = {path: as_array(tensor) for path, tensor in tensors.items()}
    sources = {path: inputs.pop(path) for path, tensor in tensors.items() if wants_gradient(job, path, tensor)}
    plain: dict[str, Any] = {}
    order: list[Key] = []
    # JAX keeps no order among the callbacks of several devices.
    inner = InnerValues(is_wanted=not any(map(is_sharded, program.params.values())))

    def forward(params: Arrays, sources: Arrays, nudges: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """The gradient of a zero that is added at a boundary is the gradient that passes it."""
        trace: Arrays = {}
        outermost = current_transformation()
        order.clear()

        def visit(key: Key, value: Any) -> Any:
            order.append(key)
            if current_transformation() != outermost:
                inner.send(key, value)
                return value
            trace[key] = value
            return value + nudges[key] if key in nudges else value

        given = job.inputs.map(lambda path, _: (sources | inputs)[path])
        outputs = dict(leaves(program.apply(params, given.args, given.kwargs, visit if job.hooked else None), "output"))
        plain.update({path: value for path, value in outputs.items() if not isinstance(value, jax.Array)})
        return {path: value for path, value in outputs.items() if path not in plain}, trace

    def both(params: Arrays, sources: Arrays, inputs: Arrays, incoming: Arrays) -> tuple[Arrays, Arrays, Any]:
        if not incoming:
            return *forward(params, sources, {}, inputs), None
        shapes = jax.eval_shape(forward, params, sources, {}, inputs)[1] if job.hooked else {}
        nudges = {key: jnp.zeros(shape.shape, shape.dtype) for key, shape in shapes.items()}
        trained = {name: value for name, value in params.items() if jnp.issubdtype(value.dtype, jnp.inexact)}

        def differentiated(trained: Arrays, sources: Arrays, nudges: Arrays) -> tuple[Arrays, tuple[Arrays, Arrays]]:
            outputs, trace = forward(params | trained, sources, nudges, inputs)
            return {path: value for path, value in outputs.items() if path in incoming}, (outputs, trace)

        vjp: Any = jax.vjp
        roots, backward, (outputs, trace) = vjp(differentiated, trained, sources, nudges, has_aux=True)
        if any(path not in roots or roots[path].shape != grad.shape for path, grad in incoming.items()):
            return outputs, trace, None
        # JAX's gradient of a complex value is the conjugate of torch's, both going in and coming out.
        grads = backward({path: jnp.conj(incoming[path]).astype(root.dtype) for path, root in roots.items()})
        return outputs, trace, jax.tree.map(jnp.conj, grads)

    incoming = {path: as_array(grad) for path, grad in job.output_grads.items()}
    run = jax.jit(both) if jit else both
    outputs, trace, grads = run(program.params, sources, inputs, incoming)
    if inner.has_any:
        received = in_forward = inner.take()
        if incoming:
            run(program.params, sources, inputs, {})
            in_forward = inner.take()
        trace |= joined(received, in_forward)
    observation, keys = Observation(), renumbered(key for key in order if key in trace)
    observation.outputs = Observation.of(plain, own_names=True).outputs
    observation.outputs.update({p: in_width_of(job.dtypes.get(p), t) for p, t in _tensors(outputs).items()})
    observation.trace |= {new: as_tensor(trace[key]) for key, new in keys.items()}
    if grads is not None:
        weight_grads, observation.input_grads, at_boundaries = map(_tensors, grads)
        observation.trace |= {
            keys[key].to("boundary_grad"): at_boundaries[key] for key in reversed(keys) if key in at_boundaries
        }
        if program.weights is not None:
            observation.weight_grads = program.weights.as_mapped(weight_grads)
            observation.parameters = list(observation.weight_grads)
        else:
            why = "a function gets gradients only for the weights that it takes as `params`"
            trained = [name for name, weight in reference_weights(job).items() if weight.requires_grad]
            observation.uncompared = {Key("grad", name): why for name in trained}
    return observation, max((len(array.devices()) for array in jax.tree.leaves((outputs, grads))), default=1)


def _tensors(arrays: Arrays) -> dict[Any, torch.Tensor]:
    return {name: as_tensor(array) for name, array in arrays.items()}
