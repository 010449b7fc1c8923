"""The LU and Cholesky factorisations, and the solutions and inverses that follow from them.

LU factors have no derivative. An operator that uses them also takes the matrix, and is
differentiated by that, so a matrix is factorised once for its value and all its derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.backends.cpu.lapack import Job, Matrices, column_major
from nbgrad.core.dtypes import int32
from nbgrad.core.spec import CONJ, Spec, spec_of
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.instance import OUT
from nbgrad.kernels.values import cast
from nbgrad.primitives import library
from nbgrad.primitives.library import Routine, followed_by, guard, lower_half

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_NARROWEST_PIECE, _MOST_PIECES = 32, 16  # of a right-hand side that threads share
_FEW = 16  # rows and columns, up to which each column is solved for alone


def _status(job: Job, matrices: Matrices) -> Matrices:
    """Where LAPACK reports a failure. It is not read, as the factor's diagonal shows as much."""
    return job.scratch((*matrices.spec.shape[:-2], 1, 1), int32)


def lu_parts(packed: Matrices, n: int) -> tuple[Matrices, Matrices]:
    """The two triangles, as one matrix, and the row exchanges."""
    spec = packed.spec
    *batch, step = spec.strides
    factors, pivots = (
        spec.viewed((*spec.shape[:-1], n, k), (*batch, step, n * step)) for k in (n, 1)
    )
    return packed.at(factors), packed.at(pivots, n * n * step)


def diagonal_of(spec: Spec) -> Spec:
    """As a column."""
    *batch, down, across = spec.strides
    return spec.viewed((*spec.shape[:-1], 1), (*batch, down + across, 0))


def _is_nonzero(x: Any, below: Any) -> Any:
    return x != 0


def _is_positive(x: Any, below: Any) -> Any:
    return cast(x, x.dtype.to_real()) > 0


class Lu(Routine):
    """For each matrix, a row that has its factors by column, and then the row exchanges."""

    def __init__(self, keys: tuple[Any, ...], function: str, must_invert: bool) -> None:
        (a,) = self.keys = keys
        library.check_factorisable(function, a, square=True)
        self.function, self.must_invert, self.n = function, must_invert, a.shape[-1]
        self.result = spec_of((*a.shape[:-2], self.n * (self.n + 1)), None, a.dtype, a.device)

    def describe(self, job: Job) -> None:
        n, (factors, pivots) = self.n, lu_parts(job.result, self.n)
        job.copy(job.operands[0], factors)
        found = job.scratch(pivots.spec.shape, int32)
        job.call("getrf", n, n, factors, n, found, _status(job, factors), flops=n**3)
        job.copy(found, pivots)

    def launch(self) -> Launch:
        if not self.must_invert:
            return super().launch()
        diagonal = diagonal_of(lu_parts(Matrices(0, 0, self.result), self.n)[0].spec)
        problem = "The input matrix is singular: the diagonal element {} of its LU factors is zero."
        return followed_by(
            super().launch(), guard(self.function, diagonal, 0, _is_nonzero, problem.format)
        )


def _in_pieces(x: Matrices, a: Matrices) -> Matrices:
    """Right-hand sides. If all have one matrix, their columns are regrouped to suit the threads."""
    if math.prod(a.spec.shape[:-2]) > 1:
        return x
    n = x.spec.shape[-2]
    columns = x.spec.numel // n
    wanted = min(max(columns // _NARROWEST_PIECE, 1), _MOST_PIECES)
    pieces = math.gcd(columns, 1 << wanted.bit_length() - 1)
    return x.at(column_major((pieces, n, columns // pieces), x.spec.dtype, x.spec))


def _with_axis(matrices: Matrices, by_column: bool = False) -> Matrices:
    """With a last batch dimension: of size 1, or one that runs over the columns."""
    spec = matrices.spec
    (*batch, rows, columns), (*steps, down, across) = spec.shape, spec.strides
    count, columns = (columns, 1) if by_column else (1, columns)
    return matrices.at(spec.viewed((*batch, count, rows, columns), (*steps, across, down, across)))


def _solve_by_lu(job: Job, packed: Matrices, adjoint: bool) -> None:
    """Replace the right-hand sides in the job's result by their solutions."""
    n = job.result.spec.shape[-2]
    factors, pivots = lu_parts(packed, n)
    factors, pivots = job.readable(factors), job.copied(pivots, int32)
    # OpenBLAS wakes its threads for two columns, however short. A few calls cost less than that.
    if n <= _FEW and job.result.spec.numel <= _FEW * n:
        x = _with_axis(job.result, by_column=True)
        factors, pivots = _with_axis(factors), _with_axis(pivots)
    else:
        x = _in_pieces(job.result, factors)
    k = x.spec.shape[-1]
    job.call(
        "getrs", "C" if adjoint else "N", n, k, factors, factors.pitch, pivots, x, n,
        _status(job, x), flops=2 * n * n * k, always_splits=k > 1,
    )  # fmt: skip


class _Solution(Routine):
    """``X`` with ``M @ X == B``. ``M`` follows from the first operand, and ``B`` is the second."""

    ranks: Sequence[int] = (2, 2)

    def __init__(self, keys: tuple[Any, ...], function: str) -> None:
        a, b, *_ = self.keys = keys
        library.check_factorisable(function, a, square=True)
        library.check_right_side(function, a, b)
        self.result = column_major((*self.batch_shape, *b.shape[-2:]), a.dtype, a)

    def solve_adjoint(self, g: Tensor, saved: dict[int, Any]) -> Tensor:
        raise NotImplementedError

    def pull_matrix(self, g: Tensor, a: Tensor) -> Tensor:
        """The first operand's gradient, from that of ``M``."""
        raise NotImplementedError

    def push_matrix(self, tangent: Tensor, a: Tensor) -> Tensor:
        """The tangent of ``M``."""
        raise NotImplementedError

    def saves(self, index: int) -> Sequence[int]:
        return (0, *range(2, len(self.keys)), *([] if index else [OUT]))

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        g = self.solve_adjoint(g, saved)
        if index:
            return g
        x, shape = saved[OUT], self.keys[0].shape
        if self.batch_shape and math.prod(shape[:-2]) == 1:  # one product sums over the batch
            g, x = (each.mT.flatten(0, -2).mT for each in (g, x))
            return self.pull_matrix((-g @ x.mH).view(shape), saved[0])
        return self.pull_matrix(-g @ x.mH, saved[0])

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        a, _, *rest = operands
        b = tangents[1] - self.push_matrix(tangents[0], a) @ out
        return self.primitive.call((a, b, *rest), *self.parameters)


class Solve(_Solution):
    """``M`` is the matrix or its adjoint. The third operand is the matrix's `Lu`."""

    name = "LinalgSolveEx"
    ranks = (2, 2, 1)

    def __init__(self, keys: tuple[Any, ...], adjoint: bool) -> None:
        super().__init__(keys, "linalg.solve")
        self.adjoint = adjoint

    def describe(self, job: Job) -> None:
        job.copy(job.operands[1], job.result)
        _solve_by_lu(job, job.operands[2], self.adjoint)

    def solve_adjoint(self, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return solve.call((saved[0], g, saved[2]), not self.adjoint)

    def pull_matrix(self, g: Tensor, a: Tensor) -> Tensor:
        return g.mH if self.adjoint else g

    push_matrix: Any = pull_matrix


class SolveTriangular(_Solution):
    """``M`` is one triangle of the matrix, perhaps with ones for its diagonal."""

    name = "LinalgSolveTriangular"

    def __init__(self, keys: tuple[Any, ...], upper: bool, unit: bool) -> None:
        super().__init__(keys, "linalg.solve_triangular")
        self.upper, self.unit = upper, unit

    def describe(self, job: Job) -> None:
        (a, b), upper, how = job.operands, self.upper, "N"
        if a.transposed.pitch and a.spec.flags in (0, CONJ):
            a, upper, how = a.transposed, not upper, "C" if a.spec.flags else "T"
        else:
            a = job.readable(a)
        x = _in_pieces(job.copy(b, job.result), a)
        n, k = x.spec.shape[-2:]
        job.call(
            "trsm", "L", "U" if upper else "L", how, "U" if self.unit else "N", n, k, 1.0,
            a, a.pitch, x, n, flops=n * n * k,
        )  # fmt: skip

    def solve_adjoint(self, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return solve_triangular.call((saved[0].mH, g), not self.upper, self.unit)

    def pull_matrix(self, g: Tensor, a: Tensor) -> Tensor:
        return g.triu(int(self.unit)) if self.upper else g.tril(-int(self.unit))

    push_matrix: Any = pull_matrix


class CholeskySolve(_Solution):
    """``M`` is ``L @ L.mH`` or ``U.mH @ U``. As in PyTorch, both triangles have derivatives."""

    name = "CholeskySolve"

    def __init__(self, keys: tuple[Any, ...], upper: bool) -> None:
        super().__init__(keys, "cholesky_solve")
        self.upper = upper

    def describe(self, job: Job) -> None:
        factor = job.readable(job.operands[0])
        x = _in_pieces(job.copy(job.operands[1], job.result), factor)
        n, k = x.spec.shape[-2:]
        job.call(
            "potrs", "U" if self.upper else "L", n, k, factor, factor.pitch, x, n,
            _status(job, x), flops=2 * n * n * k,
        )  # fmt: skip

    def solve_adjoint(self, g: Tensor, saved: dict[int, Any]) -> Tensor:
        return cholesky_solve.call((saved[0], g), self.upper)

    def pull_matrix(self, g: Tensor, a: Tensor) -> Tensor:
        return a @ (g + g.mH) if self.upper else (g + g.mH) @ a

    def push_matrix(self, tangent: Tensor, a: Tensor) -> Tensor:
        half = tangent.mH @ a if self.upper else tangent @ a.mH
        return half + half.mH


class Inverse(Routine):
    """From a matrix and its `Lu`."""

    name = "LinalgInvEx"
    ranks = (2, 1)

    def __init__(self, keys: tuple[Any, ...]) -> None:
        a, _ = self.keys = keys
        self.result = column_major((*self.batch_shape, *a.shape[-2:]), a.dtype, a)

    def describe(self, job: Job) -> None:
        n = self.result.shape[-1]
        job.call("laset", "A", n, n, 0.0, 1.0, job.result, n, flops=n * n)
        _solve_by_lu(job, job.operands[1], adjoint=False)

    def saves(self, index: int) -> Sequence[int]:
        return (OUT,)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        adjoint = saved[OUT].mH
        return -(adjoint @ g @ adjoint)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        return -(out @ tangents[0] @ out)


class Cholesky(Routine):
    name = "LinalgCholeskyEx"

    def __init__(self, keys: tuple[Any, ...], upper: bool, must_succeed: bool) -> None:
        (a,) = self.keys = keys
        library.check_factorisable("linalg.cholesky", a, square=True)
        self.upper, self.must_succeed = upper, must_succeed
        self.result = column_major(a.shape, a.dtype, a)

    def describe(self, job: Job) -> None:
        factor, n = job.copy(job.operands[0], job.result), self.result.shape[-1]
        kept, cleared, shift = ("U", "L", 1) if self.upper else ("L", "U", n)
        job.call("potrf", kept, n, factor, n, _status(job, factor), flops=n**3 / 3)
        beside = factor.at(factor.spec, shift)  # its diagonal is next to the factor's
        job.call("laset", cleared, n - 1, n - 1, 0.0, 0.0, beside, n, flops=n * n)

    def launch(self) -> Launch:
        if not self.must_succeed:
            return super().launch()
        problem = (
            "The factorization could not be completed because the input is not positive-definite "
            "(the leading minor of order {} is not positive-definite)."
        )
        check = guard("linalg.cholesky", diagonal_of(self.result), 0, _is_positive, problem.format)
        return followed_by(super().launch(), check)

    def saves(self, index: int) -> Sequence[int]:
        return (OUT,)

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        lower, g = (saved[OUT].mH, g.mH) if self.upper else (saved[OUT], g)
        half = _between_inverses(lower.mH, lower_half(lower.mH @ g), upper=True)
        return 0.5 * (half + half.mH)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        lower = out.mH if self.upper else out
        tangent = lower @ lower_half(_between_inverses(lower, tangents[0], upper=False))
        return tangent.mH if self.upper else tangent


def _between_inverses(triangle: Tensor, x: Tensor, upper: bool) -> Tensor:
    """``inv(triangle) @ x @ inv(triangle).mH``."""
    x = solve_triangular.call((triangle, x), upper, False)
    return solve_triangular.call((triangle, x.mH), upper, False).mH


lu = Primitive("lu", Lu).on_tensor()
solve = Primitive("solve", Solve)
solve_triangular = Primitive("solve_triangular", SolveTriangular)
cholesky_solve = Primitive("cholesky_solve", CholeskySolve)
inverse = Primitive("inv", Inverse)
cholesky = Primitive("cholesky", Cholesky).on_tensor()
