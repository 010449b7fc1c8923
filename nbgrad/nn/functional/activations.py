"""Activation functions. With ``inplace`` they overwrite their input and return it."""

import warnings
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import INTEGER, finfo
from nbgrad.core.layout import as_int
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.nn.functional.arguments import floating_dtype
from nbgrad.ops import softmax as plain
from nbgrad.ops.conversion import cast, widened
from nbgrad.ops.creation import empty_like, zeros_like
from nbgrad.primitives import activations, piecewise, transcendental
from nbgrad.primitives.define import Operator

# The constants for which SELU keeps a mean of 0 and a variance of 1.
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_GELUS = {"none": activations.gelu, "tanh": activations.gelu_tanh}


def _run(operator: Operator, inplace: bool, input: Tensor, *settings: float) -> Tensor:
    if not inplace:
        return operator(input, *settings)
    check_tensor(input, operator.__name__)
    return operator.in_place(input, *settings)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """``max(x, 0)``."""
    return _run(piecewise.relu, inplace, input)


def relu_(input: Tensor) -> Tensor:
    return relu(input, inplace=True)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """``x`` clamped to a range, with no gradient at its ends."""
    check_tensor(input, "hardtanh")
    if min_val > max_val:
        raise ValueError(f"min_val ({min_val}) cannot be greater than max_val ({max_val})")
    if input._spec.dtype.kind == INTEGER:
        return (input.clamp_ if inplace else input.clamp)(int(min_val), int(max_val))
    return _run(activations.hardtanh, inplace, input, float(min_val), float(max_val))


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """``min(max(x, 0), 6)``."""
    return hardtanh(input, 0.0, 6.0, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """``x`` above zero, and ``negative_slope * x`` elsewhere."""
    return _run(activations.leaky_relu, inplace, input, float(negative_slope))


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learnt slope: one for all elements, or one for each channel (dim 1)."""
    check_tensor(input, "prelu")
    check_tensor(weight, "prelu", "weight")
    spec, slopes = input._spec, weight._spec
    channels = spec.shape[1] if spec.ndim > 1 else 1
    if slopes.ndim > 1 or slopes.numel not in (1, channels) or slopes.dtype is not spec.dtype:
        raise RuntimeError(
            f"prelu(): weight must be a scalar or a vector of {spec.dtype}, with one slope or one "
            f"for each of {channels} channels, but is {slopes.dtype} of shape {list(slopes.shape)}"
        )
    if slopes.ndim and not spec.ndim:
        weight = weight.view(())
    elif slopes.numel != 1 and spec.ndim > 2:
        weight = weight.view(channels, *[1] * (spec.ndim - 2))
    return activations.prelu(input, weight)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """``x`` above zero, and ``alpha * (exp(x) - 1)`` elsewhere."""
    return _run(activations.elu, inplace, input, float(alpha), 1.0)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    return _run(activations.elu, inplace, input, _SELU_ALPHA, _SELU_SCALE)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """``x`` times the normal distribution function of ``x``, or with "tanh" an estimate of that."""
    if approximate not in _GELUS:
        raise RuntimeError(f"approximate must be either 'none' or 'tanh', but got {approximate!r}")
    return _GELUS[approximate](input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """``x * sigmoid(x)``."""
    return _run(activations.silu, inplace, input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """``x * tanh(softplus(x))``."""
    return _run(activations.mish, inplace, input)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """A straight ramp from 0 at -3 to 1 at 3."""
    return _run(activations.hardsigmoid, inplace, input)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """``x * hardsigmoid(x)``."""
    return _run(activations.hardswish, inplace, input)


@fused("Glu")
def _glu(input: Tensor, *, dim: int) -> Tensor:
    check_tensor(input, "glu")
    if not input.ndim or input.size(dim) % 2:
        raise RuntimeError(
            f"Halving dimension must be even, but glu() got dimension {dim} of {list(input.shape)}"
        )
    floating_dtype("glu", input)
    values, gates = widened(input).chunk(2, dim)
    return cast(values * gates.sigmoid(), input.dtype)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along ``dim``, times the `sigmoid` of the second."""
    return _glu(input, dim=as_int(dim, "dim"))


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """``log(1 + exp(beta * x)) / beta``, or just ``x`` where ``beta * x`` exceeds ``threshold``."""
    return activations.softplus(input, float(beta), float(threshold))


def logsigmoid(input: Tensor) -> Tensor:
    """``log(sigmoid(x))``, which stays finite where `sigmoid` underflows."""
    return activations.log_sigmoid(input)


def sigmoid(input: Tensor) -> Tensor:
    """``1 / (1 + exp(-x))``."""
    return transcendental.sigmoid(input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return transcendental.tanh(input)


@fused("Div")
def _softsign(x: Tensor) -> Tensor:
    check_tensor(x, "softsign")
    return x / (1 + abs(x))


def softsign(input: Tensor) -> Tensor:
    """``x / (1 + |x|)``."""
    return _softsign(input)


def _softmax_dim(name: str, input: Tensor, dim: int | None, stacklevel: int) -> int:
    if dim is None:
        check_tensor(input, name)
        dim = 0 if input.ndim in (0, 1, 3) else 1
        warnings.warn(
            f"Implicit dimension choice for {name} is deprecated: pass dim={dim}",
            stacklevel=stacklevel,
        )
    return dim


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    """Turn each slice along ``dim`` into non-negative weights that sum to one."""
    return plain.softmax(input, _softmax_dim("softmax", input, dim, _stacklevel), dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    dim = _softmax_dim("log_softmax", input, dim, _stacklevel)
    return plain.log_softmax(input, dim, dtype)


def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Tensor:
    """`softmax` of ``-x``."""
    return plain.softmax(-input, _softmax_dim("softmin", input, dim, _stacklevel), dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, *, dim: int = -1) -> Tensor:
    """A differentiable draw of a class along ``dim``, which nears one-hot as ``tau`` nears 0.

    With ``hard`` it is one-hot, and still has the soft draw's derivatives.
    """
    check_tensor(logits, "gumbel_softmax", "logits")
    dtype, wide = floating_dtype("gumbel_softmax", logits), widened(logits)
    waits = empty_like(wide).exponential_().clamp_min(finfo(wide.dtype).tiny)
    soft = plain.softmax((wide - waits.log()) / tau, dim)
    if hard:
        chosen = zeros_like(soft).scatter(dim, soft.argmax(dim, True), 1.0)
        return cast(chosen + (soft - soft.detach()), dtype)
    return cast(soft, dtype)
