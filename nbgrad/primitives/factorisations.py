"""QR, eigenvalues, singular values and the pseudoinverse.

A primitive has one result, so the factors of each matrix are packed into a row.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.backends.cpu.lapack import Job, Matrices, Workspace
from nbgrad.core.dtypes import int32
from nbgrad.core.layout import Shape
from nbgrad.core.spec import Spec, spec_of
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.maps import copier
from nbgrad.graph.instance import OUT
from nbgrad.primitives.copies import cat
from nbgrad.primitives.library import (
    Condition,
    OverMatrices,
    Routine,
    guard,
    lower_half,
    on_diagonal,
)
from nbgrad.primitives.logic import isfinite, where
from nbgrad.primitives.solves import solve_triangular

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_BLOCK = 64  # columns that LAPACK takes at a time, if its workspace has room for them
_ITERATION_NS = 100  # times the square of the number of values


class Packing:
    """Vectors and column-major matrices, end to end."""

    def __init__(self, *shapes: Shape) -> None:
        self.shapes = shapes
        *self.starts, self.length = itertools.accumulate(map(math.prod, shapes), initial=0)

    def spec(self, like: Spec) -> Spec:
        return spec_of((*like.shape[:-2], self.length), None, like.dtype, like.device)

    def places(self, packed: Matrices) -> list[Matrices]:
        spec = packed.spec
        return [
            packed.at(
                spec.viewed((*spec.shape[:-1], rows, *(columns or [1])), (*spec.strides, rows)),
                start,
            )
            for (rows, *columns), start in zip(self.shapes, self.starts)
        ]

    def part(self, packed: Tensor, index: int) -> Tensor:
        """A view. The vectors are real, whatever dtype holds them."""
        shape, start = self.shapes[index], self.starts[index]
        flat = packed[..., start : start + math.prod(shape)]
        return flat.real if len(shape) == 1 else flat.unflatten(-1, shape[::-1]).mT

    def parts(self, packed: Tensor, count: int) -> list[Tensor]:
        return [self.part(packed, index) for index in range(count)]

    def join(self, *parts: Tensor) -> Tensor:
        """Any that are missing at the end are zeros."""
        rows = [p if len(s) == 1 else p.mT.flatten(-2) for p, s in zip(parts, self.shapes)]
        missing = self.length - sum(row.shape[-1] for row in rows)
        if missing:
            rows.append(rows[0].new_zeros(*rows[0].shape[:-1], missing))
        return cat.call(rows, -1)


def _over_upper(x: Tensor, triangle: Tensor, *, adjoint: bool = False) -> Tensor:
    """``x @ inv(triangle)``, or ``x @ inv(triangle).mH``, for an upper triangle."""
    return solve_triangular.call((triangle if adjoint else triangle.mH, x.mH), adjoint, False).mH


def _widened(x: Tensor, width: int) -> Tensor:
    """With columns of zeros added."""
    missing = width - x.shape[-1]
    return cat.call((x, x.new_zeros(*x.shape[:-1], missing)), -1) if missing else x


class Qr(Routine):
    name = "LinalgQr"

    @staticmethod
    def packing(m: int, n: int, complete: bool) -> Packing:
        inner = m if complete else min(m, n)
        return Packing((m, inner), (inner, n))

    def __init__(self, keys: tuple[Any, ...], complete: bool) -> None:
        (a,) = self.keys = keys
        self.m, self.n = a.shape[-2:]
        self.packed = self.packing(self.m, self.n, complete)
        self.result = self.packed.spec(a)

    def describe(self, job: Job) -> None:
        m, n, k, dtype = self.m, self.n, min(self.m, self.n), self.result.dtype
        (q, r), inner = self.packed.places(job.result), self.packed.shapes[1][0]
        # The reflections are found in whichever factor has room for the matrix.
        home = r if m < n else q.at(q.spec.viewed(self.keys[0].shape, q.spec.strides))
        a, scales = job.copy(job.operands[0], home), job.scratch((*self.batch_shape, k, 1), dtype)
        length = max(n, inner) * min(k, _BLOCK)
        work = Workspace(length, dtype), length, Workspace(1, int32)
        job.call("geqrf", m, n, a, m, scales, *work, flops=3 * m * n * k)
        if m < n:
            job.call("lacpy", "L", m, m, a, m, q, m, flops=m * m)
        else:
            job.call("lacpy", "U", n, n, a, m, r, inner, flops=n * n)
        job.call("laset", "L", inner - 1, k, 0.0, 0.0, r.at(r.spec, 1), inner, flops=inner * k)
        build = "ungqr" if dtype.is_complex else "orgqr"
        job.call(build, m, inner, k, q, m, scales, *work, flops=3 * m * inner * k)

    def _factors(self, packed: Tensor) -> list[Tensor]:
        if self.packed.shapes[1][0] > self.n:
            raise RuntimeError(
                "The QR decomposition is not differentiable when mode='complete' and nrows > "
                "ncols, as the last columns of Q are arbitrary. Use mode='reduced'."
            )
        return self.packed.parts(packed, 2)

    def saves(self, index: int) -> Sequence[int]:
        return (OUT,)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        (q, r), (g_q, g_r) = self._factors(saved[OUT]), self.packed.parts(g, 2)
        through_r = g_r @ r.mH
        half = lower_half((through_r - q.mH @ g_q).mH)
        if self.m >= self.n:
            return _over_upper(g_q + q @ (half + half.mH), r, adjoint=True)
        square = g_q + q @ (half + half.mH - through_r)
        return q @ g_r + _widened(_over_upper(square, r[..., : self.m], adjoint=True), self.n)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        """``Q.mH @ tangent @ inv(R)`` is a rotation of ``Q`` plus a triangle that scales ``R``."""
        (q, r), (tangent,), k = self._factors(out), tangents, min(self.m, self.n)
        divided = _over_upper(tangent[..., :k], r[..., :k])
        change = q.mH @ divided
        scaling = lower_half(change + change.mH).mH
        if self.m >= self.n:
            return self.packed.join(divided - q @ scaling, scaling @ r)
        rotation = change - scaling
        return self.packed.join(q @ rotation, (q.mH @ tangent - rotation @ r).triu())


def _is_finite(x: Any, below: Any) -> Any:
    return isfinite(x)


def _is_finite_or_above(x: Any, below: Any) -> Any:
    return isfinite(x) | (below < 0)


def _is_finite_or_below(x: Any, below: Any) -> Any:
    return isfinite(x) | (below > 0)


def _is_zero(x: Any, below: Any) -> Any:
    return x == 0


class _Spectrum(Routine):
    """An iteration for real values, which come first. Its status comes last."""

    function: str
    packed: Packing
    is_usable: Condition

    def call(self, job: Job, routine: str, before: Any, after: Any, flops: float) -> None:
        """Call a routine whose arguments are ``before``, the values, ``after`` and the status."""
        values, *_, status = self.packed.places(job.result)
        real = job.scratch(values.spec.shape, values.spec.dtype.to_real())
        code = job.scratch(status.spec.shape, int32)
        iterating = _ITERATION_NS * values.spec.shape[-2] ** 2
        job.call(routine, *before, real, *after, code, flops=flops, other_ns=iterating)
        job.copy(real, values)
        job.copy(code, status)

    def launch(self) -> Launch:
        run, (a,), result = super().launch(), self.keys, self.result
        # LAPACK can loop for ever, or print, when it is given what is not finite.
        problem = "The algorithm failed to converge because the input matrix "
        before = guard(
            self.function,
            a,
            0,
            self.is_usable,
            lambda row: f"{problem}contained non-finite values.",
        )
        status = self.packed.places(Matrices(0, 0, result))[-1].spec
        after = guard(
            self.function, status, self.packed.starts[-1], _is_zero,
            lambda row: f"{problem}is ill-conditioned.",
        )  # fmt: skip

        def iterate(a: Tensor) -> Tensor:
            before(a)
            packed = run(a)
            after(packed)
            return packed

        return iterate

    def saves(self, index: int) -> Sequence[int]:
        return (OUT,) if len(self.packed.shapes) > 2 else (0,)


def _quotient(x: Tensor, y: Tensor) -> Tensor:
    """With 0 for 0 / 0, so that repeated values do no harm where their vectors do not matter."""
    return x / where((x == 0) & (y == 0), 1.0, y)


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """``x[i, j] / (values[j] - values[i])``, with zeros on the diagonal."""
    return _quotient(where(on_diagonal(x), 0.0, x), values.unsqueeze(-2) - values.unsqueeze(-1))


def _with_diagonal(x: Tensor, values: Tensor) -> Tensor:
    return x + where(on_diagonal(x), values.unsqueeze(-2), 0.0)


def _skew(x: Tensor) -> Tensor:
    return 0.5 * (x - x.mH)


def _diagonal_between(left: Tensor, x: Tensor, right: Tensor) -> Tensor:
    """The real diagonal of ``left.mH @ x @ right``."""
    return (left.conj() * (x @ right)).real.sum(-2)


class Eigh(_Spectrum):
    """Without vectors, its derivatives find them."""

    name = "LinalgEigh"
    function = "linalg.eigh"

    @staticmethod
    def packing(n: int, vectors: bool) -> Packing:
        return Packing((n,), *[(n, n)] * vectors, (1,))

    def __init__(self, keys: tuple[Any, ...], lower: bool, vectors: bool) -> None:
        (a,) = self.keys = keys
        self.n, self.lower, self.vectors = a.shape[-1], lower, vectors
        self.is_usable = _is_finite_or_above if lower else _is_finite_or_below
        self.packed = self.packing(self.n, vectors)
        self.result = self.packed.spec(a)

    def describe(self, job: Job) -> None:
        n, dtype, (a,) = self.n, self.result.dtype, job.operands
        a = job.copy(a, self.packed.places(job.result)[1]) if self.vectors else job.copied(a)
        square = n * n if self.vectors else 0
        length = 2 * square + (6 + min(n, _BLOCK)) * n + 1
        spaces = [Workspace(length, dtype), Workspace(5 * n + 3, int32)]
        if dtype.is_complex:
            spaces.insert(1, Workspace(2 * square + 5 * n + 1, dtype.to_real()))
        self.call(
            job, "heevd" if dtype.is_complex else "syevd",
            ["V" if self.vectors else "N", "L" if self.lower else "U", n, a, n],
            [argument for space in spaces for argument in (space, space.length)],
            flops=(10 if self.vectors else 4) * n**3,
        )  # fmt: skip

    def _vectors(self, a: Tensor) -> Tensor:
        return self.packing(self.n, True).part(eigh(a, self.lower, True), 1)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        if not self.vectors:
            v = self._vectors(saved[0])
            return (v * self.packed.part(g, 0).unsqueeze(-2)) @ v.mH
        (values, v), (g_values, g_v) = (self.packed.parts(each, 2) for each in (saved[OUT], g))
        return v @ _with_diagonal(_over_gaps(_skew(v.mH @ g_v), values), g_values) @ v.mH

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        if not self.vectors:
            v = self._vectors(operands[0])
            return self.packed.join(_diagonal_between(v, tangents[0], v))
        values, v = self.packed.parts(out, 2)
        change = v.mH @ tangents[0] @ v
        return self.packed.join(change.diagonal(0, -2, -1).real, v @ _over_gaps(change, values))


class Svd(_Spectrum):
    """The values, then ``U`` and ``Vh`` if ``vectors`` is "reduced" or "full".

    The vectors that only the full form has are taken to be constant.
    """

    name = "LinalgSvd"
    function = "linalg.svd"
    is_usable = staticmethod(_is_finite)

    @staticmethod
    def packing(m: int, n: int, vectors: str | None) -> Packing:
        k = min(m, n)
        shapes = {None: [], "reduced": [(m, k), (k, n)], "full": [(m, m), (n, n)]}[vectors]
        return Packing((k,), *shapes, (1,))

    def __init__(self, keys: tuple[Any, ...], vectors: str | None) -> None:
        (a,) = self.keys = keys
        (self.m, self.n), self.vectors = a.shape[-2:], vectors
        self.packed = self.packing(self.m, self.n, vectors)
        self.result = self.packed.spec(a)

    def describe(self, job: Job) -> None:
        m, n, dtype = self.m, self.n, self.result.dtype
        k, longer, a = min(m, n), max(m, n), job.copied(job.operands[0])
        u, vh = self.packed.places(job.result)[1:3] if self.vectors else (a, a)  # then unused
        length = (4 * k * k if self.vectors else 0) + 10 * k + longer + (m + n) * min(k, _BLOCK)
        work: list[Any] = [Workspace(length, dtype), length, Workspace(8 * k, int32)]
        if dtype.is_complex:
            reals = k * max(5 * k + 7, 2 * (longer + k) + 1) if self.vectors else 7 * k
            work.insert(2, Workspace(reals, dtype.to_real()))
        how = {None: "N", "reduced": "S", "full": "A"}[self.vectors]
        self.call(
            job, "gesdd", [how, m, n, a, m], [u, m, vh, vh.spec.shape[-2], *work],
            flops=(20 if self.vectors else 8) * m * n * k + 4 * k * _size(u, vh),
        )  # fmt: skip

    def _reduced(self, packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The values, ``U`` and ``V``."""
        k, packing = min(self.m, self.n), self.packing(self.m, self.n, self.vectors or "reduced")
        values, u, vh = packing.parts(packed, 3)
        return values, u[..., :k], vh.mH[..., :k]

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        if not self.vectors:
            _, u, v = self._reduced(svd(saved[0], "reduced"))
            return (u * self.packed.part(g, 0).unsqueeze(-2)) @ v.mH
        (values, u, v), (g_values, g_u, g_v) = self._reduced(saved[OUT]), self._reduced(g)
        row, left, right = values.unsqueeze(-2), u.mH @ g_u, v.mH @ g_v
        together = _over_gaps(_skew(left + right), values)
        apart = _quotient(_skew(left - right), row + row.mT)
        inner = u @ _with_diagonal(together + apart, g_values)
        if self.m > self.n:
            inner = inner + _quotient(g_u - u @ left, row)
        if self.m < self.n:
            return inner @ v.mH + u @ _quotient(g_v - v @ right, row).mH
        return inner @ v.mH

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        """The Hermitian part of the change turns both bases together, and the rest apart."""
        (tangent,) = tangents
        if not self.vectors:
            _, u, v = self._reduced(svd(operands[0], "reduced"))
            return self.packed.join(_diagonal_between(u, tangent, v))
        values, u, v = self._reduced(out)
        row, moved = values.unsqueeze(-2), tangent @ v
        change = u.mH @ moved
        skew = _skew(change)
        together, apart = _over_gaps(change - skew, values), _quotient(skew, row + row.mT)
        d_u, d_v = u @ (together + apart), v @ (together - apart)
        if self.m > self.n:
            d_u = d_u + _quotient(moved - u @ change, row)
        if self.m < self.n:
            d_v = d_v + _quotient(tangent.mH @ u - v @ change.mH, row)
        if self.vectors == "full":
            d_u, d_v = _widened(d_u, self.m), _widened(d_v, self.n)
        return self.packed.join(change.diagonal(0, -2, -1).real, d_u, d_v.mH)


def singular_values(a: Tensor) -> Tensor:
    """As a view."""
    m, n = a._spec.shape[-2:]
    return Svd.packing(m, n, None).part(svd(a, None), 0) if m and n else a.real.flatten(-2)


def _size(*batches: Matrices) -> int:
    """The elements in one matrix of each batch."""
    return sum(math.prod(each.spec.shape[-2:]) for each in batches)


class Pseudoinverse(OverMatrices):
    """Gives a matrix's pseudoinverse, the second operand, its derivative at constant rank.

    That of the singular vectors would not do, being infinite where singular values repeat.
    """

    name = "LinalgPinv"
    ranks = (2, 2)

    def __init__(self, keys: tuple[Any, ...]) -> None:
        self.keys, self.result = keys, keys[1].form

    def launch(self) -> Launch:
        copy = copier(self.keys[1], self.result)
        return lambda a, value: copy(value)

    def saves(self, index: int) -> Sequence[int]:
        return (0, OUT)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        a, p, g = self._wide(saved[0], saved[OUT], g)
        inner = g.mH @ p
        outer = inner @ p.mH
        return self._wide(outer - a @ p @ outer - (p @ inner).mH + p.mH @ p @ (g.mH - inner @ a))[0]

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        a, p, tangent = self._wide(operands[0], out, tangents[0])
        inner, outer = tangent @ p, tangent.mH @ (p.mH @ p)
        return self._wide(outer + p @ (inner.mH - inner.mH @ (a @ p) - inner - a @ outer))[0]

    def _wide(self, *matrices: Tensor) -> Sequence[Tensor]:
        """Adjoints if the matrix is tall, so that square intermediates have its shorter side."""
        rows, columns = self.keys[0].shape[-2:]
        return [each.mH for each in matrices] if rows > columns else matrices


qr = Primitive("qr", Qr).on_tensor()
eigh = Primitive("eigh", Eigh).on_tensor()
svd = Primitive("svd", Svd).on_tensor()
pseudoinverse = Primitive("pinv", Pseudoinverse)
