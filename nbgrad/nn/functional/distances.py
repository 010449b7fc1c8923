"""Distances and similarities between matching vectors of two tensors."""

from nbgrad._tensor import Tensor
from nbgrad.core.layout import as_int
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.nn.functional.arguments import common_dtype
from nbgrad.ops.conversion import cast, inexact_dtype, widened
from nbgrad.ops.views import broadcast_tensors


@fused("PairwiseDistance")
def _pairwise_distance(x1: Tensor, x2: Tensor, *, p: float, eps: float, keepdim: bool) -> Tensor:
    check_tensor(x1, "pairwise_distance", "x1")
    check_tensor(x2, "pairwise_distance", "x2")
    distances = (widened(x1) - widened(x2) + eps).norm(p, -1, keepdim)
    return cast(distances, inexact_dtype(common_dtype(x1, x2)).to_real())


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The ``p``-norm of ``x1 - x2 + eps``, along the last dimension."""
    return _pairwise_distance(x1, x2, p=float(p), eps=float(eps), keepdim=bool(keepdim))


@fused("CosineSimilarity")
def _cosine_similarity(x1: Tensor, x2: Tensor, *, dim: int, eps: float) -> Tensor:
    check_tensor(x1, "cosine_similarity", "x1")
    check_tensor(x2, "cosine_similarity", "x2")
    dtype = common_dtype(x1, x2)
    if not dtype.is_floating_point:
        raise RuntimeError(f"cosine_similarity() needs floating point tensors, but got {dtype}")
    if eps < 0:
        raise RuntimeError(f"eps must be non-negative, got: {eps}")
    a, b = broadcast_tensors(cast(x1, dtype.computed_as), cast(x2, dtype.computed_as))
    first, second = (each.norm(2, dim).clamp_min(eps) for each in (a, b))
    return cast((a * b).sum(dim) / first / second, dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along ``dim``. No length counts as under ``eps``."""
    return _cosine_similarity(x1, x2, dim=as_int(dim, "dim"), eps=float(eps))
