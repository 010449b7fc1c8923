"""QR, eigenvalues and singular values, and what is found from them.

Factors are copied out of the row that packs them, so that each may be written or freed alone.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from nbgrad.core.dtypes import finfo, int64
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.out import deliver, deliver_all
from nbgrad.linalg import results
from nbgrad.linalg.solving import has_vectors, identities
from nbgrad.ops.scalars import as_real
from nbgrad.primitives import factorisations, library
from nbgrad.primitives.logic import where

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_LEAST_SQUARES_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


def _size(name: str, a: Tensor, *, square: bool = False) -> tuple[int, ...]:
    """The rows and columns of matrices that can be factorised."""
    check_tensor(a, name, "A")
    library.check_factorisable(name, a._spec, square=square)
    return a._spec.shape[-2:]


@functools.lru_cache(maxsize=256)
def _packing(member: Any, *parameters: Any) -> factorisations.Packing:
    return member.packing(*parameters)


def _unpacked(packing: factorisations.Packing, packed: Tensor, count: int) -> list[Tensor]:
    return [part.clone() for part in packing.parts(packed, count)]


def _nothing(a: Tensor, *shape: int) -> Tensor:
    """An empty factor of empty matrices, with their history."""
    return a.reshape(*a.shape[:-2], *shape).clone()


def qr(A: Tensor, mode: str = "reduced", *, out: Any = None) -> results.Qr:
    """``Q`` with orthonormal columns and the upper triangle ``R``, with ``Q @ R == A``.

    ``Q`` is square if ``mode`` is "complete", and empty if it is "r".
    """
    m, n = _size("linalg.qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(
            f"qr received unrecognized mode '{mode}' but expected one of 'reduced' (default), 'r', "
            "or 'complete'"
        )
    complete = mode == "complete"
    if m and n:
        packing = _packing(factorisations.Qr, m, n, complete)
        q, r = _unpacked(packing, factorisations.qr(A, complete), 2)
    elif complete:
        q, r = _basis(A, m), _nothing(A, m, n)
    else:
        q, r = _nothing(A, m, 0), _nothing(A, 0, n)
    return results.Qr(
        *deliver_all("linalg.qr", (q.new_empty(0) if mode == "r" else q, r), out, casts=True)
    )


def _basis(a: Tensor, n: int) -> Tensor:
    """Orthonormal vectors for empty matrices, with their history."""
    return identities(n, a) + a.sum((-2, -1), True)


def _eigh(name: str, a: Tensor, UPLO: str, vectors: bool) -> list[Tensor]:
    n, _ = _size(name, a, square=True)
    if UPLO not in ("L", "U", "l", "u"):
        raise RuntimeError(f"{name}: Expected UPLO argument to be 'L' or 'U', but got {UPLO}")
    if not n:
        return [_nothing(a, 0).real, _nothing(a, 0, 0)]
    packed = factorisations.eigh(a, UPLO in "Ll", vectors)
    return _unpacked(_packing(factorisations.Eigh, n, vectors), packed, 1 + vectors)


def eigh(input: Tensor, UPLO: str = "L", *, out: Any = None) -> results.Eigh:
    """The rising eigenvalues and the eigenvectors, as columns, of one triangle's Hermitian matrix.

    A vector's sign or phase is arbitrary. Its derivative is infinite where its value repeats.
    """
    return results.Eigh(
        *deliver_all("linalg.eigh", _eigh("linalg.eigh", input, UPLO, True), out, casts=True)
    )


def eigvalsh(input: Tensor, UPLO: str = "L", *, out: Tensor | None = None) -> Tensor:
    """The eigenvalues of `eigh` alone."""
    return deliver(
        "linalg.eigvalsh", _eigh("linalg.eigvalsh", input, UPLO, False)[0], out, casts=True
    )


def _svd(name: str, a: Tensor, vectors: str | None, driver: str | None = None) -> list[Tensor]:
    """The values, then ``U`` and ``Vh``."""
    m, n = _size(name, a)
    if driver is not None:
        raise RuntimeError(f"{name}: keyword argument `driver=` is only supported on CUDA inputs")
    if m and n:
        packing = _packing(factorisations.Svd, m, n, vectors)
        return _unpacked(packing, factorisations.svd(a, vectors), 3 if vectors else 1)
    if vectors == "full":
        return [_nothing(a, 0).real, _basis(a, m), _basis(a, n)]
    return [_nothing(a, 0).real, _nothing(a, m, 0), _nothing(a, 0, n)]


def svd(
    A: Tensor, full_matrices: bool = True, *, driver: str | None = None, out: Any = None
) -> results.Svd:
    """The falling singular values ``S``, and ``U`` and ``Vh`` with ``U @ diag(S) @ Vh == A``.

    With ``full_matrices``, ``U`` and ``Vh`` are made square by vectors that have no derivative.
    """
    values, u, vh = _svd("linalg.svd", A, "full" if full_matrices else "reduced", driver)
    return results.Svd(*deliver_all("linalg.svd", (u, values, vh), out, casts=True))


def svdvals(A: Tensor, *, driver: str | None = None, out: Tensor | None = None) -> Tensor:
    """The singular values of `svd` alone."""
    return deliver("linalg.svdvals", _svd("linalg.svdvals", A, None, driver)[0], out, casts=True)


def _tolerance(name: str, given: Any, like: Tensor) -> Any:
    """A number, or one for each matrix's row of values."""
    if not isinstance(given, AnyTensor):
        return float(as_real(given, f"{name}: a tolerance"))
    if given.is_complex():
        raise RuntimeError(f"{name}: a tolerance must be real, but got {given.dtype}")
    return given.detach().to(like.device, like.dtype).unsqueeze(-1)


def _significant(name: str, a: Tensor, values: Tensor, atol: Any, rtol: Any) -> Tensor:
    """The mask of the singular values or eigenvalues that do not count as zero."""
    sizes = values.detach().abs()
    atol = 0.0 if atol is None else _tolerance(name, atol, sizes)
    if rtol is None:
        rtol = finfo(a.dtype).eps * max(a.shape[-2:]) * (atol <= 0)
        rtol = rtol.to(sizes.dtype) if isinstance(rtol, AnyTensor) else rtol
    else:
        rtol = _tolerance(name, rtol, sizes)
    largest = sizes.amax(-1, True) if sizes.shape[-1] else sizes
    return (sizes > atol) & (sizes > rtol * largest)


def matrix_rank(
    input: Tensor,
    tol: Any = None,
    hermitian: bool = False,
    *,
    atol: Any = None,
    rtol: Any = None,
    out: Tensor | None = None,
) -> Tensor:
    """The number of singular values above both ``atol`` and ``rtol`` times the largest.

    Unless ``atol`` is positive, ``rtol`` defaults to the precision times the longer side.
    """
    name = "linalg.matrix_rank"
    if tol is not None:
        if atol is not None or rtol is not None:
            raise TypeError(f"{name}() takes either tol, or atol and rtol")
        atol, rtol = tol, 0.0
    check_tensor(input, name)
    a = input.detach()
    values = (_eigh(name, a, "L", False) if hermitian else _svd(name, a, None))[0]
    return deliver(name, _significant(name, a, values, atol, rtol).sum(-1), out, casts=True)


def _pinv(name: str, a: Tensor, atol: Any, rtol: Any, hermitian: bool) -> tuple[Tensor, Tensor]:
    """Also the mask of the values that count."""
    check_tensor(a, name, "A")
    if hermitian:
        values, u = _eigh(name, a.detach(), "L", True)
        v = u
    else:
        values, u, vh = _svd(name, a.detach(), "reduced")
        v = vh.mH
    kept = _significant(name, a, values, atol, rtol)
    value = (v * where(kept, values.reciprocal(), 0.0).unsqueeze(-2)) @ u.mH
    return factorisations.pseudoinverse.call((a, value)), kept


def pinv(
    input: Tensor,
    rcond: Any = None,
    hermitian: bool = False,
    *,
    atol: Any = None,
    rtol: Any = None,
    out: Tensor | None = None,
) -> Tensor:
    """The pseudoinverse, from the singular values that `matrix_rank` counts."""
    if rcond is not None and (atol is not None or rtol is not None):
        raise TypeError("linalg.pinv() takes either rcond, or atol and rtol")
    result, _ = _pinv("linalg.pinv", input, atol, rtol if rcond is None else rcond, hermitian)
    return deliver("linalg.pinv", result, out, casts=True)


def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """`linalg.pinv`, with another default."""
    return pinv(input, rcond)


def lstsq(
    input: Tensor,
    b: Tensor,
    rcond: float | None = None,
    *,
    driver: str | None = None,
    out: Any = None,
) -> results.Lstsq:
    """The smallest ``X`` that brings ``input @ X`` nearest to ``b``.

    It is found from the singular values. ``driver`` says which of the other results are not empty,
    as in PyTorch, and "gels" takes the rank to be full.
    """
    name, driver = "linalg.lstsq", "gelsy" if driver is None else driver
    m, n = _size(name, input)
    check_tensor(b, name, "b")
    if driver not in _LEAST_SQUARES_DRIVERS:
        raise RuntimeError(
            f"{name}: parameter `driver` should be one of {_LEAST_SQUARES_DRIVERS}, not {driver!r}"
        )
    if input.ndim - b.ndim not in (0, 1):
        raise RuntimeError(
            f"{name}: input must have as many dimensions as b or one more, but got shapes "
            f"{list(input.shape)} and {list(b.shape)}"
        )
    is_vector = has_vectors(input, b)
    b = b.unsqueeze(-1) if is_vector else b
    library.check_right_side(name, input._spec, b._spec)
    if rcond is not None and as_real(rcond, "rcond") < 0:
        rcond = finfo(input.dtype).eps
    inverse, kept = _pinv(name, input, None, 0.0 if driver == "gels" else rcond, False)
    x, rank = inverse @ b, kept.sum(-1)
    residuals, values = x.real[..., :0].flatten(), x.new_empty(0, dtype=input.dtype.to_real())
    if m > n and (driver == "gels" or (driver != "gelsy" and (input.is_meta or kept.all()))):
        residuals = (input @ x - b).abs().square().sum(-2)
    if driver in ("gelsd", "gelss"):
        values = svdvals(input.detach())
    if driver == "gels":
        rank = x.new_empty(0, dtype=int64)
    found = x.squeeze(-1) if is_vector else x, residuals, rank, values
    return results.Lstsq(*deliver_all(name, found, out, casts=True))
