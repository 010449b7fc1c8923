"""Losses of predicted quantities."""

import math
import warnings
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core import dtypes
from nbgrad.core.layout import broadcasts_to
from nbgrad.core.promotion import promote_types
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.kernels.expr import require
from nbgrad.nn.functional.arguments import floating_dtype
from nbgrad.nn.functional.losses.reduction import chosen_reduction, reduced
from nbgrad.ops.conversion import cast, widened
from nbgrad.primitives.define import pointwise
from nbgrad.primitives.logic import where
from nbgrad.primitives.piecewise import clamp, clamp_min


def _check_regression(name: str, input: Tensor, target: Tensor, weight: Tensor | None) -> None:
    check_tensor(input, name)
    check_tensor(target, name, "target")
    if input._spec.shape != target._spec.shape:
        warnings.warn(
            f"Using a target size ({list(target.shape)}) that is different to the input size "
            f"({list(input.shape)}): they broadcast, which is seldom what was meant",
            stacklevel=3,
        )
    if weight is not None:
        check_tensor(weight, name, "weight")
        if weight.shape != input.shape:
            raise ValueError(
                f"Weights and input must have the same size, but got {list(weight.shape)} and "
                f"{list(input.shape)}"
            )


def _weighted(
    losses: Tensor, dtype: dtypes.dtype, weight: Tensor | None, reduction: str, *, shares: bool
) -> Tensor:
    """If the weights are ``shares``, the mean divides by their sum, and not by their number."""
    if weight is not None:
        dtype, weight = promote_types(dtype, weight.dtype), widened(weight)
        losses = losses * weight
        weight = weight.expand_as(losses)
    return cast(reduced(losses, reduction, weight if shares else None), dtype)


@fused("MseLoss")
def _mse_loss(input: Tensor, target: Tensor, weight: Tensor | None, *, reduction: str) -> Tensor:
    dtype = floating_dtype("mse_loss", input, target)
    return _weighted((widened(input) - widened(target)) ** 2, dtype, weight, reduction, shares=True)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared differences, each times its ``weight`` if there is one."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    _check_regression("mse_loss", input, target, weight)
    return _mse_loss(input, target, weight, reduction=reduction)


@fused("L1Loss")
def _l1_loss(input: Tensor, target: Tensor, weight: Tensor | None, *, reduction: str) -> Tensor:
    dtype = promote_types(input.dtype, target.dtype).to_real()
    return _weighted(abs(widened(input) - widened(target)), dtype, weight, reduction, shares=True)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute differences, each times its ``weight`` if there is one."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    _check_regression("l1_loss", input, target, weight)
    return _l1_loss(input, target, weight, reduction=reduction)


@pointwise(factors=["delta"], derivative=[lambda g, gap, delta: g * clamp(gap, -delta, delta)])
def _huber(gap: Any, delta: Any) -> Any:
    return where(abs(gap) < delta, 0.5 * gap * gap, delta * (abs(gap) - 0.5 * delta))


@fused("HuberLoss")
def _huber_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, delta: Any, *, reduction: str
) -> Tensor:
    dtype = floating_dtype("huber_loss", input, target)
    losses = _huber(widened(input) - widened(target), delta)
    return _weighted(losses, dtype, weight, reduction, shares=False)


def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared differences, continued by straight lines beyond ``delta``."""
    reduction = chosen_reduction(None, None, reduction)
    _check_regression("huber_loss", input, target, weight)
    if not delta > 0:
        raise RuntimeError(f"huber_loss() needs a positive delta, but got {delta}")
    return _huber_loss(input, target, weight, float(delta), reduction=reduction)


@fused("SmoothL1Loss")
def _smooth_l1_loss(input: Tensor, target: Tensor, beta: Any, *, reduction: str) -> Tensor:
    dtype = floating_dtype("smooth_l1_loss", input, target)
    return cast(reduced(_huber(widened(input) - widened(target), beta), reduction) / beta, dtype)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`huber_loss` at ``beta``, over ``beta``. At zero that is `l1_loss`."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    _check_regression("smooth_l1_loss", input, target, None)
    if not beta >= 0:
        raise RuntimeError(f"smooth_l1_loss() needs a beta that is not negative, but got {beta}")
    if beta == 0:
        return _l1_loss(input, target, None, reduction=reduction)
    return _smooth_l1_loss(input, target, float(beta), reduction=reduction)


@pointwise(
    derivative=[lambda g: g],
    factors=["eps"],
    integer_error=lambda: ValueError("var has negative entry/entries"),
)
def _floored_variance(var: Any, eps: Any) -> Any:
    """The floor passes the gradient, so that a variance below it can still grow."""
    return require(~(var < 0), clamp_min(var, eps))


@fused("GaussianNllLoss")
def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor, eps: Any, *, full: bool, reduction: str
) -> Tensor:
    name = "gaussian_nll_loss"
    check_tensor(target, name, "target")
    dtype = floating_dtype(name, input, target, var)
    if var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    if var.ndim != input.ndim or not broadcasts_to(var.shape, input.shape):
        raise ValueError(
            f"var is of incorrect size: {list(var.shape)} for an input of {list(input.shape)}"
        )
    spread = _floored_variance(cast(var, dtype.computed_as), eps)
    losses = spread.log() + (widened(input) - widened(target)) ** 2 / spread
    return cast(reduced(0.5 * (losses + math.log(math.tau) if full else losses), reduction), dtype)


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-density of ``target`` under a normal distribution with the mean ``input``.

    ``var`` counts as at least ``eps``, and may lack the last dimension. Unless ``full``, the
    constant term is left out.
    """
    check_tensor(input, "gaussian_nll_loss")
    reduction = chosen_reduction(None, None, reduction)
    if not isinstance(var, Tensor):
        var = input.new_full((1,) * input.ndim, var)
    return _gaussian_nll_loss(input, target, var, float(eps), full=bool(full), reduction=reduction)
