"""Loss functions.

``reduction`` is "mean", "sum" or "none". ``size_average`` and ``reduce`` are its deprecated
spelling, and override it. The 16-bit floats are widened inside, so that long sums do not overflow.
"""

import math
import operator
import warnings
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core import dtypes
from nbgrad.core.layout import as_int, broadcasts_to
from nbgrad.core.promotion import promote_types
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.kernels.expr import require
from nbgrad.nn.functional.arguments import common_dtype, floating_dtype
from nbgrad.nn.functional.distances import pairwise_distance
from nbgrad.ops.conversion import cast, inexact_dtype, widened
from nbgrad.ops.softmax import log_softmax
from nbgrad.primitives.activations import log_sigmoid
from nbgrad.primitives.arithmetic import log
from nbgrad.primitives.define import pointwise
from nbgrad.primitives.logic import where
from nbgrad.primitives.piecewise import clamp, clamp_min
from nbgrad.primitives.transcendental import log1p, sigmoid


def chosen_reduction(
    size_average: bool | None, reduce: bool | None, reduction: str, *others: str
) -> str:
    if size_average is not None or reduce is not None:
        reduction = "mean" if size_average is None or size_average else "sum"
        reduction = reduction if reduce is None or reduce else "none"
        warnings.warn(
            f"size_average and reduce are deprecated: pass reduction={reduction!r}", stacklevel=3
        )
    if reduction not in ("mean", "sum", "none") and reduction not in others:
        known = ", ".join(map(repr, (*others, "mean", "sum")))
        raise ValueError(f"{reduction!r} is not a valid value for reduction: use {known} or 'none'")
    return reduction


def _reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """``losses`` are already weighted. Their mean divides by the sum of ``weights``, if given."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.mean() if weights is None else losses.sum() / weights.sum()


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
    return cast(_reduced(losses, reduction, weight if shares else None), dtype)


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
    return cast(_reduced(_huber(widened(input) - widened(target), beta), reduction) / beta, dtype)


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
    return cast(_reduced(losses if weight is None else losses * weight, reduction), input.dtype)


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
    return cast(_reduced(losses if weight is None else losses * weight, reduction), dtype)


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
    return cast(_reduced(losses, reduction), dtype)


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
    return cast(_reduced((margin - lead).clamp_min(0), reduction), dtype)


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
    return cast(_reduced(0.5 * (losses + math.log(math.tau) if full else losses), reduction), dtype)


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
    return cast(_reduced((near - far + margin).clamp_min(0), reduction), dtype)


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
    return _reduced(where(counted, losses, 0.0), reduction, shares)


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
    loss = _reduced(_surprise(log_probs, dim, mass), reduction)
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
