"""The ``reduction`` argument that every loss has."""

import warnings

from nbgrad._tensor import Tensor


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


def reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """``losses`` are already weighted. Their mean divides by the sum of ``weights``, if given."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.mean() if weights is None else losses.sum() / weights.sum()
