"""Matrix and vector products."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.core import layout
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.naming import named
from nbgrad.graph.out import deliver
from nbgrad.ops.creation import efficient_zeros
from nbgrad.primitives import products

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_multiply = products.matmul.on_pair()


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """``input @ other``. Leading dimensions are a batch, and broadcast."""
    return deliver("matmul", _multiply(input, other), out)


def matmul_operator(self: Tensor, other: Any) -> Tensor:
    return _multiply(self, other) if isinstance(other, AnyTensor) else NotImplemented


def reflected_matmul_operator(self: Tensor, other: Any) -> Tensor:
    return _multiply(other, self) if isinstance(other, AnyTensor) else NotImplemented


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


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.copy_(function(self, *args, **kwargs))

    return named(method, f"{function.__name__}_")


addmm_, baddbmm_ = _in_place(addmm), _in_place(baddbmm)
