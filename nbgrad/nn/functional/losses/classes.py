"""Losses of a choice among classes, which lie along one dimension."""

import math
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core import dtypes
from nbgrad.core.layout import as_int
from nbgrad.core.promotion import promote_types
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.nn.functional.arguments import floating_dtype
from nbgrad.nn.functional.losses.reduction import chosen_reduction, reduced
from nbgrad.ops.conversion import cast, widened
from nbgrad.ops.softmax import log_softmax
from nbgrad.primitives.logic import where


def _class_dim(name: str, input: Tensor, target: Tensor, weight: Tensor | None) -> int:
    """Check what both kinds of target require, and say which dimension holds the classes."""
    check_tensor(input, name)
    check_tensor(target, name, "target")
    if not input.ndim:
        raise ValueError(f"{name}(): Expected 1 or more dimensions, but the input has none")
    floating_dtype(name, input)
    dim = min(input.ndim - 1, 1)
    if weight is not None:
        check_tensor(weight, name, "weight")
        if weight.shape != (input.shape[dim],) or weight.dtype is not input.dtype:
            raise RuntimeError(
                f"{name}(): weight tensor should hold one {input.dtype} for each of the "
                f"{input.shape[dim]} classes, but is {weight.dtype} of shape {list(weight.shape)}"
            )
    return dim


def _class_indices(name: str, input: Tensor, target: Tensor, dim: int) -> Tensor:
    shape, given = input._spec.shape, target._spec.shape
    expected = shape[:dim] + shape[dim + 1 :]
    if not dim and given == (1,):
        target = target.view(())
    elif dim and given and given[0] != shape[0]:
        raise ValueError(
            f"Expected input batch_size ({shape[0]}) to match target batch_size ({given[0]})."
        )
    elif given != expected:
        raise RuntimeError(f"{name}(): Expected target size {list(expected)}, got {list(given)}")
    if target.dtype is not dtypes.int64 and target.dtype is not dtypes.uint8:
        raise RuntimeError(
            f"{name}(): expected class indices of dtype torch.int64, but got {target.dtype}"
        )
    return cast(target, dtypes.int64)


def _picked(log_probs: Tensor, dim: int, classes: Tensor) -> Tensor:
    try:
        return log_probs.gather(dim, classes.unsqueeze(dim)).squeeze(dim)
    except RuntimeError:  # the kernel checks the range, so valid targets are not read twice
        count = log_probs.shape[dim]
        for value in (classes.max().item(), classes.min().item()):
            if not 0 <= value < count:
                raise IndexError(f"Target {value} is out of bounds for {count} classes.") from None
        raise


def _surprise(log_probs: Tensor, dim: int, mass: Tensor | None) -> Tensor:
    """``-sum(mass * log_probs)``, to which an impossible class with no mass adds nothing."""
    if mass is not None:
        log_probs = where((mass == 0) & (log_probs == -math.inf), 0.0, log_probs) * mass
    return -log_probs.sum(dim)


def _along_classes(weight: Tensor, log_probs: Tensor) -> Tensor:
    return weight.view(len(weight), *[1] * (log_probs.ndim - 2))


def _index_loss(
    log_probs: Tensor,
    dim: int,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    counted = target != ignore_index
    classes = where(counted, target, 0)
    losses, shares = -_picked(log_probs, dim, classes), counted
    if weight is not None:
        shares = where(counted, widened(weight)[classes], 0.0)
        losses = where(shares == 0, 0.0, losses) * shares
    if smoothing:
        mass = None if weight is None else _along_classes(weight, log_probs)
        spread = _surprise(log_probs, dim, mass) * (smoothing / max(log_probs.shape[dim], 1))
        losses = spread.add(losses, alpha=1 - smoothing) if smoothing < 1 else spread
    return reduced(where(counted, losses, 0.0), reduction, shares)


@fused("NllLoss")
def _nll_loss(
    input: Tensor, target: Tensor, weight: Any, *, ignore_index: int, reduction: str
) -> Tensor:
    dim = _class_dim("nll_loss", input, target, weight)
    target = _class_indices("nll_loss", input, target, dim)
    loss = _index_loss(widened(input), dim, target, weight, ignore_index, reduction)
    return cast(loss, input.dtype)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability that ``input`` gives each target class. See `cross_entropy`."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    ignore_index = as_int(ignore_index, "ignore_index")
    return _nll_loss(input, target, weight, ignore_index=ignore_index, reduction=reduction)


@fused("NllLoss")
def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Any,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    dim = _class_dim("cross_entropy", input, target, weight)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    log_probs = log_softmax(widened(input), dim)
    is_one_index = input.shape == (1,) and not target.dtype.is_floating_point
    if target.shape != input.shape or is_one_index:
        target = _class_indices("cross_entropy", input, target, dim)
        loss = _index_loss(log_probs, dim, target, weight, ignore_index, reduction, label_smoothing)
        return cast(loss, input.dtype)
    if not target.dtype.is_floating_point:
        raise RuntimeError(
            f"Expected floating point type for target with class probabilities, got {target.dtype}"
        )
    if ignore_index >= 0:
        raise RuntimeError(f"ignore_index ({ignore_index}) needs class indices, not probabilities")
    mass = widened(target)
    if label_smoothing:
        mass = mass * (1 - label_smoothing) + label_smoothing / max(input.shape[dim], 1)
    if weight is not None:
        mass = mass * _along_classes(weight, log_probs)
    loss = reduced(_surprise(log_probs, dim, mass), reduction)
    return cast(loss, promote_types(input.dtype, target.dtype))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy of the targets under ``softmax(input)``.

    ``input`` holds logits of shape ``(C,)`` or ``(N, C, ...)``. ``target`` holds probabilities
    of that shape, or class indices of that shape without ``C``. ``weight`` scales each class, and
    ``label_smoothing`` is the share of each target that is spread evenly over all classes.

    With indices, targets equal to ``ignore_index`` count for nothing, and the mean divides by the
    total weight of the others. A logit of ``-inf`` rules its class out.
    """
    reduction = chosen_reduction(size_average, reduce, reduction)
    return _cross_entropy(
        input,
        target,
        weight,
        ignore_index=as_int(ignore_index, "ignore_index"),
        reduction=reduction,
        label_smoothing=float(label_smoothing),
    )
