"""Scaled dot-product attention."""

import math
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import bool_, float32
from nbgrad.core.layout import Shape, broadcast_shapes, broadcasts_to
from nbgrad.core.spec import spec_of
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.nn.functional.dropouts import check_dropout, survivors_scale
from nbgrad.ops.conversion import cast, widened
from nbgrad.ops.joining import cat
from nbgrad.ops.random import coin_flips
from nbgrad.primitives.logic import where

_NAME = "scaled_dot_product_attention"
# Queries go in blocks, so that inference never holds all scores at once. A causal block skips the
# keys that follow it, which pays for making it smaller.
_BLOCK, _CAUSAL_BLOCK = 512, 128


def _scores_shape(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Shape:
    """Checks the operands too."""
    tensors = {"query": query, "key": key, "value": value}
    for role, tensor in tensors.items():
        check_tensor(tensor, _NAME, role)
    if not (query.dtype is key.dtype is value.dtype and query.dtype.is_floating_point):
        raise RuntimeError(
            "Expected query, key, and value to have the same floating point dtype, but got "
            f"{query.dtype}, {key.dtype} and {value.dtype}"
        )
    q, k, v = (list(tensor.shape) for tensor in tensors.values())
    if min(map(len, (q, k, v))) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise RuntimeError(
            "Expected query, key, and value of shapes (..., L, E), (..., S, E) and (..., S, Ev), "
            f"but got {q}, {k} and {v}"
        )
    shape = (*broadcast_shapes([tuple(q[:-2]), tuple(k[:-2])]), q[-2], k[-2])
    if mask is not None:
        check_tensor(mask, _NAME, "attn_mask")
        if mask.dtype not in (bool_, float32, query.dtype) or not broadcasts_to(mask.shape, shape):
            raise RuntimeError(
                f"Expected attn_mask to be bool, float32 or {query.dtype} and to broadcast to "
                f"{list(shape)}, but it is {mask.dtype} of shape {list(mask.shape)}"
            )
    return shape


def _exponentials(scores: Tensor) -> tuple[Tensor, Tensor]:
    """A softmax's numerators, and the factor for each row. A row that is all masked gives zeros.

    Applying the factor after the product with the values saves a pass over the scores each way.
    """
    if scores.shape[-1]:  # amax has no identity element
        top = scores.detach().amax(-1, True)
        scores = scores - where(top == -math.inf, 0.0, top)
    powers = scores.exp()
    totals = powers.sum(-1, True)
    return powers, where(totals == 0, 1.0, totals).reciprocal()


@fused("ScaledDotProductAttention")
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    kept: Any,
    scale: Any,
    boost: Any,
    *,
    is_causal: bool,
    weights: str | None,
) -> Any:
    *_, length, count = _scores_shape(query, key, value, mask)
    dtype = query.dtype
    query, key, value = map(widened, (query, key, value))
    query = query * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    if mask is not None:
        mask = where(mask, 0.0, -math.inf) if mask.dtype is bool_ else mask
        mask = cast(mask, query.dtype).expand(*mask.shape[:-2], length, count)
    step = max(length, 1) if weights else _CAUSAL_BLOCK if is_causal else _BLOCK
    results = []
    for start in range(0, max(length, 1), step):
        stop = min(start + step, length)
        seen = min(stop, count) if is_causal and not weights else count
        scores = _part(query, start, stop) @ _part(key, 0, seen).mT
        if mask is not None:
            scores = scores + _part(mask, start, stop, seen)
        if is_causal:
            scores = scores + scores.new_full((stop - start, seen), -math.inf).triu(start + 1)
        powers, factors = _exponentials(scores)
        if kept is not None:
            powers, factors = powers * _part(kept, start, stop, seen), factors * boost
        results.append((powers @ _part(value, 0, seen)) * factors)
    result = cast(results[0] if len(results) == 1 else cat(results, -2), dtype)
    if not weights:
        return result
    shares = powers * factors
    return result, cast(shares.mean(-3) if weights == "mean" else shares, dtype)


def _part(matrices: Tensor, start: int, stop: int, columns: int | None = None) -> Tensor:
    """Some rows, up to a column. The whole is not sliced, as that would copy its gradient."""
    height, width = matrices.shape[-2:]
    is_whole = stop - start == height and columns in (None, width)
    return matrices if is_whole else matrices[..., start:stop, :columns]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    weights: str | None = None,
) -> Any:
    """The result, and with ``weights`` those too: of "each" head, or their "mean"."""
    kept = boost = None
    if dropout_p:
        check_dropout(dropout_p)
        spec = spec_of(_scores_shape(query, key, value, mask), None, bool_, query.device)
        kept, boost = coin_flips(spec, 1 - float(dropout_p)), survivors_scale(float(dropout_p))
    return _attend(
        query, key, value, mask, kept, scale, boost, is_causal=is_causal, weights=weights
    )


def _for_each_head(shared: Tensor, query: Tensor, role: str) -> Tensor:
    check_tensor(query, _NAME, "query")
    check_tensor(shared, _NAME, role)
    if min(query.ndim, shared.ndim) < 3 or not shared.size(-3) or query.size(-3) % shared.size(-3):
        raise RuntimeError(
            f"Number of heads (dimension -3) in {role}, {list(shared.shape)}, must divide the "
            f"number in query, {list(query.shape)}"
        )
    group = query.size(-3) // shared.size(-3)
    return shared if group == 1 else shared.repeat_interleave(group, -3)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """``softmax(query @ key.mT * scale + attn_mask) @ value``, with dropout on the weights.

    ``scale`` defaults to one over the root of the queries' width. A bool mask is true where a query
    may look. With ``is_causal``, query ``i`` sees only the keys up to ``i``. A query that sees
    nothing gives zeros. With ``enable_gqa``, consecutive heads of queries share keys and values.
    """
    if enable_gqa:
        key, value = _for_each_head(key, query, "key"), _for_each_head(value, query, "value")
    scale = None if scale is None else float(scale)
    return attend(query, key, value, attn_mask, dropout_p, bool(is_causal), scale)
