"""Matrix and vector products."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.core import layout
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.out import deliver
from nbgrad.graph.plans import is_array
from nbgrad.ops.creation import efficient_zeros
from nbgrad.ops.mutating import in_place_of
from nbgrad.primitives import products

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_multiply = products.matmul.on_pair()


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """``input @ other``. Leading dimensions are a batch, and broadcast."""
    return deliver("matmul", _multiply(input, other), out)


def matmul_operator(self: Tensor, other: Any) -> Tensor:
    if isinstance(other, AnyTensor):
        return _multiply(self, other)
    return np.matmul(self, other) if is_array(other) else NotImplemented


def reflected_matmul_operator(self: Tensor, other: Any) -> Tensor:
    if isinstance(other, AnyTensor):
        return _multiply(other, self)
    return np.matmul(other, self) if is_array(other) else NotImplemented


def _check_ranks(name: str, left: Tensor, right: Tensor, ranks: tuple[int, int]) -> None:
    check_tensor(left, name)
    check_tensor(right, name, "other")
    a, b = left._spec.shape, right._spec.shape
    if (len(a), len(b)) != ranks or a[:-2] != b[:-2]:
        raise RuntimeError(
            f"{name}(): expected a {ranks[0]}D and a {ranks[1]}D tensor"
            f"{' with one batch size' if ranks[0] == 3 else ''}, but got {list(a)} and {list(b)}"
        )


def mm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The product of two matrices."""
    _check_ranks("mm", input, mat2, (2, 2))
    return matmul(input, mat2, out=out)


def bmm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The products of two batches of matrices."""
    _check_ranks("bmm", input, mat2, (3, 3))
    return matmul(input, mat2, out=out)


def mv(input: Tensor, vec: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The product of a matrix and a vector."""
    _check_ranks("mv", input, vec, (2, 1))
    return matmul(input, vec, out=out)


def dot(input: Tensor, tensor: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The sum of the products of two vectors' elements."""
    _check_ranks("dot", input, tensor, (1, 1))
    return matmul(input, tensor, out=out)


def vdot(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`dot` with the first vector conjugated."""
    _check_ranks("vdot", input, other, (1, 1))
    return matmul(input.conj(), other, out=out)


def outer(input: Tensor, vec2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The matrix of all products of two vectors' elements."""
    _check_ranks("outer", input, vec2, (1, 1))
    return input.unsqueeze(1).mul(vec2, out=out)


def _add_product(name: str, input: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    check_tensor(input, name)
    if input.dtype is not product.dtype or not layout.broadcasts_to(
        input._spec.shape, product._spec.shape
    ):
        raise RuntimeError(
            f"{name}(): input ({input.dtype}, {list(input.shape)}) must have the dtype of "
            f"the product ({product.dtype}, {list(product.shape)}) and broadcast to its shape"
        )
    if alpha != 1:
        product = product * product.new_full((), alpha)
    if beta == 0:  # then the input is not read, so its NaNs do not spread
        return product + input * efficient_zeros((), dtype=input.dtype, device=input.device)
    return product + (input if beta == 1 else input * input.new_full((), beta))


def addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Tensor:
    """``beta * input + alpha * mm(mat1, mat2)``."""
    return deliver("addmm", _add_product("addmm", input, mm(mat1, mat2), beta, alpha), out)


def baddbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Tensor:
    """``beta * input + alpha * bmm(batch1, batch2)``."""
    return deliver("baddbmm", _add_product("baddbmm", input, bmm(batch1, batch2), beta, alpha), out)


def addbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Tensor:
    """``beta * input + alpha * bmm(batch1, batch2).sum(0)``."""
    _check_ranks("addbmm", batch1, batch2, (3, 3))
    product = mm(batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1))
    return deliver("addbmm", _add_product("addbmm", input, product, beta, alpha), out)


def addmv(
    input: Tensor,
    mat: Tensor,
    vec: Tensor,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Tensor:
    """``beta * input + alpha * mv(mat, vec)``."""
    return deliver("addmv", _add_product("addmv", input, mv(mat, vec), beta, alpha), out)


def addr(
    input: Tensor,
    vec1: Tensor,
    vec2: Tensor,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Tensor:
    """``beta * input + alpha * outer(vec1, vec2)``."""
    return deliver("addr", _add_product("addr", input, outer(vec1, vec2), beta, alpha), out)


addmm_, baddbmm_, addbmm_, addmv_, addr_ = (
    in_place_of(each, saves_input=False) for each in (addmm, baddbmm, addbmm, addmv, addr)
)


def kron(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The Kronecker product: a multiple of ``other`` in place of each element of ``input``."""
    check_tensor(input, "kron")
    check_tensor(other, "kron", "other")
    ndim = max(input.ndim, other.ndim)
    a, b = ((1,) * (ndim - each.ndim) + each._spec.shape for each in (input, other))
    blocks = input.view([n for size in a for n in (size, 1)])
    blocks = blocks * other.view([n for size in b for n in (1, size)])
    return deliver("kron", blocks.reshape([m * n for m, n in zip(a, b)]), out, casts=True)


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    check_tensor(input, "trace")
    if input._spec.ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, but got tensor with dim {input.ndim}")
    return input.diagonal().sum()
