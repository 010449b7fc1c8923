"""Losses that compare probabilities, element by element."""

import operator
import warnings
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.layout import broadcasts_to
from nbgrad.core.promotion import promote_types
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.kernels.expr import require
from nbgrad.nn.functional.arguments import floating_dtype
from nbgrad.nn.functional.losses.reduction import chosen_reduction, reduced
from nbgrad.ops.conversion import cast, widened
from nbgrad.primitives.activations import log_sigmoid
from nbgrad.primitives.arithmetic import log
from nbgrad.primitives.define import pointwise
from nbgrad.primitives.logic import where
from nbgrad.primitives.piecewise import clamp_min
from nbgrad.primitives.transcendental import log1p, sigmoid


def _check_binary(name: str, input: Tensor, target: Tensor, **weights: Tensor | None) -> None:
    check_tensor(input, name)
    check_tensor(target, name, "target")
    if input.shape != target.shape:
        raise ValueError(
            f"Target size ({list(target.shape)}) must be the same as input size "
            f"({list(input.shape)})"
        )
    for role, weight in weights.items():
        if weight is not None:
            check_tensor(weight, name, role)
            if not broadcasts_to(weight.shape, input.shape):
                raise RuntimeError(
                    f"{name}(): {role} of shape {list(weight.shape)} does not broadcast to the "
                    f"input's, {list(input.shape)}"
                )


def _bounded_logs(x: Any) -> tuple[Any, Any]:
    """Of ``x`` and ``1 - x``. The bound keeps the loss of a certain prediction finite."""
    return clamp_min(log(x), -100), clamp_min(log1p(-x), -100)


@pointwise(
    derivative=(
        lambda g, x, target: g * (x - target) / clamp_min(x * (1 - x), 1e-12),
        lambda g, x: -g * operator.sub(*_bounded_logs(x)),
    ),
    integer_error=lambda: RuntimeError(
        "all elements of input and target should be between 0 and 1. For logits, use "
        "binary_cross_entropy_with_logits()."
    ),
)
def _binary_surprise(x: Any, target: Any) -> Any:
    yes, no = _bounded_logs(x)
    are_probabilities = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    return require(are_probabilities, (target - 1) * no - target * yes)


@fused("BinaryCrossEntropy")
def _binary_cross_entropy(input: Tensor, target: Tensor, weight: Any, *, reduction: str) -> Tensor:
    _check_binary("binary_cross_entropy", input, target, weight=weight)
    if target.dtype is not floating_dtype("binary_cross_entropy", input):
        raise RuntimeError(f"Found dtype {target.dtype} for the target but expected {input.dtype}")
    losses = _binary_surprise(widened(input), widened(target))
    return cast(reduced(losses if weight is None else losses * weight, reduction), input.dtype)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``-(target * log(input) + (1 - target) * log(1 - input))``, with no logarithm under -100."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    return _binary_cross_entropy(input, target, weight, reduction=reduction)


@pointwise(
    numbers=["boost"],
    derivative=(
        lambda g, x, target, boost: g * ((1 + (boost - 1) * target) * sigmoid(x) - boost * target),
        lambda g, x, boost: -g * (x + (boost - 1) * log_sigmoid(x)),
        lambda g, x, target: -g * (target * log_sigmoid(x)),
    ),
)
def _logit_surprise(x: Any, target: Any, boost: Any) -> Any:
    return (1 - target) * x - (1 + (boost - 1) * target) * log_sigmoid(x)


@fused("BinaryCrossEntropyWithLogits")
def _binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, weight: Any, pos_weight: Any, *, reduction: str
) -> Tensor:
    name = "binary_cross_entropy_with_logits"
    _check_binary(name, input, target, weight=weight, pos_weight=pos_weight)
    dtype, boost = floating_dtype(name, target), 1.0 if pos_weight is None else pos_weight
    losses = _logit_surprise(widened(input), widened(target), boost)
    return cast(reduced(losses if weight is None else losses * weight, reduction), dtype)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of ``sigmoid(input)``, which stays accurate for large logits.

    ``pos_weight`` scales the term of the positive class alone.
    """
    reduction = chosen_reduction(size_average, reduce, reduction)
    return _binary_cross_entropy_with_logits(input, target, weight, pos_weight, reduction=reduction)


@fused("KlDiv")
def _kl_div(input: Tensor, target: Tensor, *, reduction: str, log_target: bool) -> Tensor:
    check_tensor(input, "kl_div")
    check_tensor(target, "kl_div", "target")
    dtype = promote_types(floating_dtype("kl_div", input), floating_dtype("kl_div", target))
    wide = widened(target)
    mass, logs = (wide.exp(), wide) if log_target else (wide, where(wide == 0, 1.0, wide).log())
    losses = mass * (logs - widened(input))
    if reduction == "batchmean":
        return cast(losses.sum() / (len(input) if input.ndim else 1), dtype)
    return cast(reduced(losses, reduction), dtype)


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """``target * (log(target) - input)``, where ``input`` holds log-probabilities.

    The further ``reduction`` "batchmean" gives the mean divergence of the batch's distributions.
    """
    if reduction == "mean" and size_average is None and reduce is None:
        warnings.warn(
            "reduction: 'mean' also divides by the number of classes. For the mean divergence, "
            "use 'batchmean'.",
            stacklevel=2,
        )
    reduction = chosen_reduction(size_average, reduce, reduction, "batchmean")
    return _kl_div(input, target, reduction=reduction, log_target=bool(log_target))
