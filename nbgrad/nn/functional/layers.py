"""Layers as functions of their weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import COMPLEX, FLOATING, bool_, int32, int64
from nbgrad.core.layout import as_int, as_ints, broadcasts_to
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.ops.conversion import cast, widened
from nbgrad.ops.products import matmul
from nbgrad.ops.random import coin_flips
from nbgrad.primitives.define import pointwise
from nbgrad.primitives.logic import where


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``input @ weight.T + bias``, over the last dimension of ``input``."""
    check_tensor(input, "linear")
    check_tensor(weight, "linear", "weight")
    product = matmul(input, weight.t())
    if bias is None:
        return product
    check_tensor(bias, "linear", "bias")
    have, want = bias._spec, product._spec
    fits = have.shape == want.shape[-1:] or broadcasts_to(have.shape, want.shape)
    if have.dtype is not want.dtype or not fits:
        raise RuntimeError(
            f"linear(): bias ({have.dtype}, {list(have.shape)}) must have the dtype of the "
            f"output ({want.dtype}, {list(want.shape)}) and broadcast to its shape"
        )
    return product + bias


@fused("NativeLayerNorm")
def _layer_norm(x: Tensor, weight: Any, bias: Any, eps: Any, *, shape: tuple[int, ...]) -> Tensor:
    check_tensor(x, "layer_norm")
    if not x.dtype.is_floating_point:
        raise NotImplementedError(f"layer_norm() needs a floating point input, but got {x.dtype}")
    if not shape or x.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"Given normalized_shape={list(shape)}, expected input with shape [*, "
            f"{str(list(shape))[1:]}, but got input of size {list(x.shape)}"
        )
    for name, each in (("weight", weight), ("bias", bias)):
        if each is not None:
            check_tensor(each, "layer_norm", name)
            if each.shape != shape or each.dtype not in (x.dtype, x.dtype.computed_as):
                raise RuntimeError(
                    f"Expected {name} to be of same shape as normalized_shape, {list(shape)}, and "
                    f"of dtype {x.dtype}, but it is {each.dtype} of shape {list(each.shape)}"
                )
    dims, wide = tuple(range(-len(shape), 0)), widened(x.contiguous())
    centred = wide - wide.mean(dims, True)
    result = centred * ((centred * centred).mean(dims, True) + eps).rsqrt()
    result = result if weight is None else result * weight
    return cast(result if bias is None else result + bias, x.dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last dimensions a mean of 0 and a variance of 1, then scale and shift them."""
    shape = as_ints(normalized_shape, "normalized_shape")
    return _layer_norm(input, weight, bias, float(eps), shape=shape)


@pointwise(
    name="dropout",
    derivative=[lambda g, kept, scale: g * where(kept, scale, 0)],
    exact=["kept"],
    factors=["scale"],
    kinds=[FLOATING, COMPLEX],
)
def _dropped(x: Any, kept: Any, scale: Any) -> Any:
    return x * where(kept, scale, 0)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability ``p``, and scale the others to keep the mean."""
    check_tensor(input, "dropout")
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not training or p == 0:
        return input
    kept = coin_flips(input._spec.fresh(bool_), 1 - float(p))
    return (_dropped.in_place if inplace else _dropped)(input, kept, 1 / (1 - p) if p < 1 else 0.0)


@pointwise(name="embedding", derivative=[lambda g, share: where(share == 0, 0, g * share)])
def _with_gradient_scaled(x: Any, share: Any) -> Any:
    return x


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of ``weight`` that ``input`` names. Row ``padding_idx`` gets no gradient.

    With ``max_norm``, those rows are first shrunk to that norm, in ``weight`` itself.
    """
    check_tensor(input, "embedding")
    check_tensor(weight, "embedding", "weight")
    if weight.ndim != 2 or input.dtype not in (int32, int64):
        raise RuntimeError(
            f"embedding() needs int32 or int64 indices and a 2-D weight, but got {input.dtype} "
            f"and shape {list(weight.shape)}"
        )
    if sparse:
        raise NotImplementedError("embedding() gives dense gradients only: use sparse=False")
    count, picks = len(weight), input.reshape(-1)
    if padding_idx is not None and not -count <= as_int(padding_idx, "padding_idx") < count:
        raise AssertionError(f"Padding_idx must be within num_embeddings, {count}: {padding_idx}")
    if max_norm is not None:
        rows = weight.detach().index_select(0, picks)
        sizes = rows.norm(norm_type, 1, True)
        weight.detach()[picks] = where(sizes > max_norm, rows * (max_norm / (sizes + 1e-7)), rows)
    rows = weight.index_select(0, picks)
    if scale_grad_by_freq:
        uses = picks.new_zeros(count).index_add(0, picks, picks.new_ones(len(picks)))
        rows = _with_gradient_scaled(rows, uses[picks].to(rows.dtype).reciprocal()[:, None])
    if padding_idx is not None:
        rows = _with_gradient_scaled(rows, (picks != padding_idx % count)[:, None])
    return rows.view(*input.shape, weight.shape[1])
