"""What the shadow run needs to know about each ATen operator."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from parity.common.torch_internals import schema_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move, pick, count or flip values, and round nothing.
_EXACT = _names("""
    _to_copy copy clone contiguous cat stack index index_select gather embedding take masked_select masked_scatter
    masked_fill index_fill index_copy scatter where fill zero tril triu flip roll repeat repeat_interleave
    constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d slice_backward
    select_backward diagonal_backward slice_scatter select_scatter diag_embed pixel_shuffle pixel_unshuffle im2col
    _unsafe_index upsample_nearest1d upsample_nearest2d upsample_nearest3d neg abs relu threshold threshold_backward
    hardtanh hardtanh_backward clamp clamp_min clamp_max maximum minimum fmax fmin max min amax amin aminmax topk sort
    kthvalue median cummax cummin max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d sign sgn round
    floor ceil trunc nan_to_num copysign complex conj_physical unsafe_split unsafe_chunk split_with_sizes_copy
    histc mode nanmedian _unique2 unique_dim unique_consecutive
""")
# These jump at some value of an operand, so that a rounding error there has an effect of order one.
_STEPS = _names("""
    threshold threshold_backward leaky_relu_backward hardtanh_backward hardsigmoid_backward _prelu_kernel_backward
    hardshrink hardshrink_backward softshrink_backward sign sgn round floor ceil trunc frac remainder fmod heaviside
    gt ge lt le histc
""")
_JUMPS = _STEPS | {"elu_backward", "hardswish_backward"}
# Element by element, though torch does not tag them so.
_ELEMENTWISE = _names("""
    gelu gelu_backward silu silu_backward mish mish_backward softplus softplus_backward elu elu_backward leaky_relu
    leaky_relu_backward hardswish hardswish_backward hardsigmoid hardsigmoid_backward log_sigmoid_forward
    log_sigmoid_backward glu glu_backward rsub _prelu_kernel native_dropout_backward _to_copy copy clone masked_fill
    binary_cross_entropy_backward
""")
# Beside the elementwise ones, these take a rounding sample's own masks and indices in place of the real run's.
_FOLLOW_TWIN = _names("""
    sum max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward adaptive_max_pool2d_backward
""")
# No kernel takes these beyond 1 in size, where whatever follows them may have a pole.
_BOUNDED = _names("sigmoid hardsigmoid tanh erf sin cos _softmax _safe_softmax")
_PRODUCTS = _names("mm bmm addmm baddbmm addbmm mv addmv dot vdot _grouped_mm _addmm_activation")
_VALUELESS = _names("""
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty new_empty_strided new_zeros
    new_ones new_full _unsafe_view lift_fresh isnan isinf _assert_async _assert_tensor_metadata
""")
# These have a pole or an edge of their domain, which a twin may cross where the real value does not.
_PARTIAL = _names("sqrt rsqrt log log2 log10 log1p acos asin acosh atanh erfinv logit pow div reciprocal xlogy")
# Formulas are built from these, so each keeps its digits however small its result is.
_PRIMITIVE = _names("add sub rsub mul div pow sqrt rsqrt reciprocal exp exp2 ldexp log log2 log10 sin cos leaky_relu")
# The formulas for these have a constant 1 among their terms.
_SATURATING = _names("sigmoid softplus elu celu expm1 log1p log_sigmoid_forward tanh erf sinh asinh atanh")
_GATED = _names("gelu silu mish gelu_backward silu_backward mish_backward softplus_backward log_sigmoid_backward")
_SUMS = _names("lerp addcmul addcdiv hardswish hardsigmoid")
# In training these update their running statistics, though their schemas do not say so.
_BATCH_NORMS = _names("native_batch_norm cudnn_batch_norm miopen_batch_norm")
# The kernels of fused optimizers and of gradient scalers read these arguments as float32, whatever the others are.
_CONTROLS = ("state_steps", "lr", "grad_scale", "inv_scale", "found_inf")
_FUSED_OPTIMIZERS = _names("_fused_adam _fused_adamw _fused_sgd _fused_adagrad")
# Ops with one of these words in their name multiply by a constant of their own.
CENTRING = _BATCH_NORMS | _names("native_layer_norm native_group_norm")
_WITH_A_FACTOR = ("attention", "norm", "mean", "avg_pool", "dropout", "leaky")
CHOICES = _names("argmax argmin max min topk sort")


@dataclass(frozen=True)
class Op:
    name: str
    arguments: tuple[Any, ...]
    written: tuple[str, ...]
    """The arguments that it changes in place."""
    passive: bool
    """It makes views, or its result does not depend on its operands' values."""
    exact: bool
    jumps: bool
    elementwise: bool
    follows_twin: bool
    bounded: bool
    partial: bool
    compound: bool
    """It is an elementwise formula of several steps, which another program may arrange otherwise."""
    saturates: bool
    gated: bool
    normalizes: bool
    """It may be computed from its scores less their logsumexp, as fused attention does going backward."""
    takes_probabilities: bool
    """It insists that its first two operands lie between 0 and 1."""
    product: bool
    seeded: bool
    controls: tuple[str, ...]
    """The arguments that must not be widened."""

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The value of every argument by name, defaults included."""
        defaults = {argument.name: argument.default_value for argument in self.arguments}
        return defaults | dict(zip(defaults, args, strict=False)) | kwargs

    def targets(self, bound: dict[str, Any]) -> list[Any]:
        """The arguments that this call changes in place."""
        updates = self.name in _BATCH_NORMS and bound["training"]
        return [bound[name] for name in (*self.written, *(("running_mean", "running_var") if updates else ()))]

    def is_random(self, bound: dict[str, Any]) -> bool:
        """Whether this call draws random numbers. Attention and recurrent kernels do only with dropout."""
        return self.seeded and bool(bound.get("dropout_p", bound.get("dropout", True)))


@functools.cache
def describe(func: Any) -> Op:
    schema = schema_of(func)
    name = schema.name.partition("::")[2].removesuffix("_")
    aten = schema.name.startswith("aten::")
    elementwise = torch.Tag.pointwise in func.tags or name in _ELEMENTWISE or name in _JUMPS
    for_each = "_foreach_" in name and not name.endswith(("norm", "max", "powsum"))
    elementwise |= for_each or name in _FUSED_OPTIMIZERS
    controls = _CONTROLS if name in _FUSED_OPTIMIZERS or name.startswith("_amp_") else ()
    return Op(
        name=name if aten else schema.name,
        arguments=tuple(schema.arguments),
        written=tuple(a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write),
        passive=func.is_view or torch.Tag.inplace_view in func.tags or (aten and name in _VALUELESS),
        exact=aten and name in _EXACT and "reduce" not in schema.overload_name,
        jumps=aten and name in _JUMPS,
        elementwise=elementwise,
        follows_twin=elementwise or name in _FOLLOW_TWIN,
        bounded=aten and name in _BOUNDED,
        partial=aten and name in _PARTIAL,
        compound=aten and elementwise and not (for_each or controls or name in _PRIMITIVE | _EXACT | _STEPS),
        saturates=aten and name in _SATURATING,
        gated=aten and name in _GATED,
        normalizes=aten and name in ("_log_softmax", "_softmax", "_safe_softmax"),
        takes_probabilities=aten and name == "binary_cross_entropy",
        product=name in _PRODUCTS or "convolution" in name,
        seeded=torch.Tag.nondeterministic_seeded in func.tags,
        controls=(*controls, "self", "growth_tracker") if name == "_amp_update_scale" else controls,
    )


def is_a_sum(op: Op, bound: dict[str, Any]) -> bool:
    """Whether a call adds up terms that it computes itself, and that another formula would round first."""
    if op.elementwise:
        return op.name in _SUMS or (op.name in ("add", "sub") and bound.get("alpha", 1) != 1)
    return not op.exact


def terms(op: Op, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor], bound: dict[str, Any]) -> float:
    """About how many terms each element of the result is a sum of."""
    sizes = sorted((max(operand.numel(), 1) for operand in operands), reverse=True)
    out = max(min(result.numel() for result in results), 1) if results else 1
    if op.name in _PRODUCTS:
        return operands[-2].shape[-1]
    if op.product:
        # An (m, k) by (k, n) product has mk * kn / mn = k^2, and a convolution is such a product.
        return max(math.sqrt(sizes[0] * sizes[1] / out), sizes[0] / out)
    if (
        isinstance(bound.get("dim"), int)
        and operands[0].ndim > bound["dim"] >= -operands[0].ndim
        and "index" not in bound
    ):
        return operands[0].size(int(bound["dim"]))
    if "attention" in op.name:
        return max(operands[0].shape[-2:] + operands[2].shape[-2:])
    return max(sizes[0] / out, 1.0)


def constants_in(op: Op, bound: dict[str, Any]) -> float:
    """About how many factors this call applies that a kernel might round, giving all its results one error."""
    if op.name in ("mul", "div", "add", "sub", "lerp"):
        factors = [
            bound.get(name) for name in (("other", "self") if op.name in ("mul", "div") else ("alpha", "weight"))
        ]
        numbers = [factor for factor in factors if isinstance(factor, int | float)]
        has_scalar_tensor = any(getattr(factor, "ndim", None) == 0 for factor in factors)
        return float(has_scalar_tensor or any(abs(math.frexp(number)[0]) not in (0, 0.5) for number in numbers))
    if op.product:
        return 0.25  # To make TF32, a kernel may cut off the bits of both operands.
    return float(op.gated or any(word in op.name for word in _WITH_A_FACTOR))
