"""Losses that want one score or distance to lead another by a margin."""

from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.nn.functional.arguments import common_dtype
from nbgrad.nn.functional.distances import pairwise_distance
from nbgrad.nn.functional.losses.reduction import chosen_reduction, reduced
from nbgrad.ops.conversion import cast, inexact_dtype, widened


def _check_ranks(name: str, **tensors: Tensor) -> None:
    for role, tensor in tensors.items():
        check_tensor(tensor, name, role)
    if len({tensor.ndim for tensor in tensors.values()}) > 1:
        ranks = ", ".join(f"{role} {tensor.ndim}D" for role, tensor in tensors.items())
        raise RuntimeError(f"{name}() needs tensors with equally many dimensions, but got: {ranks}")


@fused("MarginRankingLoss")
def _margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: Any, *, reduction: str
) -> Tensor:
    _check_ranks("margin_ranking_loss", input1=input1, input2=input2, target=target)
    dtype = inexact_dtype(common_dtype(input1, input2, target))
    lead = cast(target * (widened(input1) - widened(input2)), dtype.computed_as)
    return cast(reduced((margin - lead).clamp_min(0), reduction), dtype)


def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``max(0, margin - target * (input1 - input2))``, for targets of 1 or -1."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    return _margin_ranking_loss(input1, input2, target, float(margin), reduction=reduction)


@fused("TripletMarginLoss")
def _triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: Any,
    *,
    p: float,
    eps: float,
    swap: bool,
    reduction: str,
) -> Tensor:
    _check_ranks("triplet_margin_loss", anchor=anchor, positive=positive, negative=negative)
    dtype = inexact_dtype(common_dtype(anchor, positive, negative)).to_real()
    anchor, positive, negative = map(widened, (anchor, positive, negative))
    near, far = (pairwise_distance(anchor, each, p, eps) for each in (positive, negative))
    if swap:
        far = far.minimum(pairwise_distance(positive, negative, p, eps))
    return cast(reduced((near - far + margin).clamp_min(0), reduction), dtype)


def check_margin(margin: float) -> None:
    if not margin > 0:
        raise ValueError(f"margin must be greater than 0, got {margin}")


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """How far ``negative`` is from being ``margin`` further from ``anchor`` than ``positive`` is.

    Distances are `pairwise_distance`. With ``swap``, that of ``negative`` is to the nearer of the
    other two.
    """
    reduction = chosen_reduction(size_average, reduce, reduction)
    check_margin(margin)
    return _triplet_margin_loss(
        anchor, positive, negative, float(margin),
        p=float(p), eps=float(eps), swap=bool(swap), reduction=reduction,
    )  # fmt: skip
