"""Linear systems, inverses and determinants."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nbgrad.core.dtypes import int32
from nbgrad.graph.base import check_tensor
from nbgrad.graph.out import deliver, deliver_all
from nbgrad.linalg.results import CholeskyEx, Slogdet
from nbgrad.ops.creation import eye
from nbgrad.primitives import determinants, library, solves
from nbgrad.primitives.logic import where

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _with_factors(name: str, a: Tensor, *, must_invert: bool) -> tuple[Tensor, Tensor]:
    check_tensor(a, name, "A")
    return a, solves.lu(a.detach() if a._spec.flags else a, name, must_invert)


def has_vectors(a: Tensor, b: Tensor) -> bool:
    """Whether a right-hand side is a vector for each matrix, rather than a matrix."""
    return b._spec.ndim == 1 or b._spec.shape == a._spec.shape[:-1]


def _check_pair(name: str, a: Tensor, b: Tensor) -> None:
    check_tensor(a, name, "A")
    check_tensor(b, name, "B")
    if a._spec.ndim < 2:
        library.check_matrices(name, a._spec)


def solve(A: Tensor, B: Tensor, *, left: bool = True, out: Tensor | None = None) -> Tensor:
    """The ``X`` with ``A @ X == B``, or if not ``left``, with ``X @ A == B``.

    A singular ``A`` raises `LinAlgError`.
    """
    name = "linalg.solve"
    _check_pair(name, A, B)
    is_vector = has_vectors(A, B)
    if not left and (is_vector or not B._spec.ndim):
        raise RuntimeError(f"{name}: with left=False, B must be matrices: use B.unsqueeze(-2)")
    a, factors = _with_factors(name, A if left else A.mT, must_invert=True)
    b = B.unsqueeze(-1) if is_vector else B if left else B.mT
    x = solves.solve.call((a, b, factors), False)
    return deliver(name, x.squeeze(-1) if is_vector else x if left else x.mT, out, casts=True)


def solve_triangular(
    input: Tensor,
    B: Tensor,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`solve` with one triangle of a matrix. Zeros on its diagonal give infinities, not errors."""
    name = "linalg.solve_triangular"
    _check_pair(name, input, B)
    if left:
        x = solves.solve_triangular.call((input, B), bool(upper), bool(unitriangular))
    else:
        library.check_matrices(name, B._spec, argument="B")
        x = solves.solve_triangular.call((input.mT, B.mT), not upper, bool(unitriangular)).mT
    return deliver(name, x, out, casts=True)


def inv(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse. A singular matrix raises `LinAlgError`."""
    result = solves.inverse.call(_with_factors("linalg.inv", A, must_invert=True))
    return deliver("linalg.inv", result, out, casts=True)


def det(A: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The determinant."""
    result = determinants.determinant.call(_with_factors("linalg.det", A, must_invert=False))
    return deliver("linalg.det", result, out, casts=True)


def slogdet(A: Tensor, *, out: Any = None) -> Slogdet:
    """The determinant's sign, and the logarithm of its magnitude, which does not overflow."""
    operands = _with_factors("linalg.slogdet", A, must_invert=False)
    sign = determinants.determinant_sign.call(operands)
    results = sign, determinants.log_abs_determinant.call(operands)
    return Slogdet(*deliver_all("linalg.slogdet", results, out, casts=True))


def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant: NaN where a real one is negative."""
    sign, size = slogdet(input)
    return sign.log() + size if sign.is_complex() else where(sign < 0, math.nan, size)


def cholesky(input: Tensor, *, upper: bool = False, out: Tensor | None = None) -> Tensor:
    """The lower triangle ``L`` with ``L @ L.mH == input``, or its adjoint.

    It reads only that triangle, and raises `LinAlgError` unless the matrix is positive-definite.
    """
    return deliver("linalg.cholesky", solves.cholesky(input, bool(upper), True), out, casts=True)


def cholesky_ex(
    input: Tensor, *, upper: bool = False, check_errors: bool = False, out: Any = None
) -> CholeskyEx:
    """`cholesky`, and the order of the first minor that is not positive-definite, or else 0."""
    factor = solves.cholesky(input, bool(upper), bool(check_errors))
    rows_done = (factor.detach().diagonal(0, -2, -1).real > 0).cumprod(-1).sum(-1)
    info = ((rows_done + 1) % (factor.shape[-1] + 1)).to(int32)
    return CholeskyEx(*deliver_all("linalg.cholesky_ex", (factor, info), out, casts=True))


def cholesky_solve(
    input: Tensor, input2: Tensor, upper: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The ``X`` with ``A @ X == input``, where ``input2`` is the Cholesky factor of ``A``."""
    _check_pair("cholesky_solve", input2, input)
    result = solves.cholesky_solve.call((input2, input), bool(upper))
    return deliver("cholesky_solve", result, out, casts=True)


def cholesky_inverse(input: Tensor, upper: bool = False, *, out: Tensor | None = None) -> Tensor:
    """The inverse of the matrix that has this Cholesky factor."""
    check_tensor(input, "cholesky_inverse")
    library.check_factorisable("cholesky_inverse", input._spec, square=True)
    return cholesky_solve(identities(input.shape[-1], input), input, upper, out=out)


def identities(n: int, like: Tensor, batch: tuple[int, ...] = ()) -> Tensor:
    """A batch of identity matrices, which share memory."""
    return eye(n, dtype=like.dtype, device=like.device).expand(*batch, n, n)
