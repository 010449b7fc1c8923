"""Layers as functions of their weights."""

from __future__ import annotations

from nbgrad._tensor import Tensor
from nbgrad.core.layout import broadcasts_to
from nbgrad.graph.base import check_tensor
from nbgrad.ops.products import matmul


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
