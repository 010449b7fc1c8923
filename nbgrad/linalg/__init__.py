"""Linear algebra, as in ``torch.linalg``. Leading dimensions are a batch.

What needs a factorisation runs on the CPU, in single or double precision.

>>> nbgrad.linalg.solve(nbgrad.tensor([[2.0, 0.0], [1.0, 1.0]]), nbgrad.tensor([2.0, 4.0]))
tensor([1., 3.])
"""

from nbgrad.graph import overrides as _overrides
from nbgrad.linalg.decompositions import (
    eigh,
    eigvalsh,
    lstsq,
    matrix_rank,
    pinv,
    qr,
    svd,
    svdvals,
)
from nbgrad.linalg.exponential import matrix_exp
from nbgrad.linalg.norms import cond, matrix_norm, norm, vector_norm
from nbgrad.linalg.products import cross, diagonal, matrix_power, multi_dot, vecdot
from nbgrad.linalg.solving import (
    cholesky,
    cholesky_ex,
    det,
    inv,
    slogdet,
    solve,
    solve_triangular,
)
from nbgrad.ops.products import matmul
from nbgrad.primitives.library import LinAlgError

__all__ = [
    "LinAlgError", "cholesky", "cholesky_ex", "cond", "cross", "det", "diagonal", "eigh",
    "eigvalsh", "inv", "lstsq", "matmul", "matrix_exp", "matrix_norm", "matrix_power",
    "matrix_rank", "multi_dot", "norm", "pinv", "qr", "slogdet", "solve", "solve_triangular",
    "svd", "svdvals", "vecdot", "vector_norm",
]  # fmt: skip

_overrides.overridable([globals()[name] for name in __all__])
