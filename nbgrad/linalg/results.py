"""The results of functions that have several, under PyTorch's names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad.graph.out import deliver

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class Qr(NamedTuple):
    Q: Tensor
    R: Tensor


class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Svd(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class CholeskyEx(NamedTuple):
    L: Tensor
    info: Tensor


class Lstsq(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def deliver_all(name: str, results: Sequence[Tensor], out: Any) -> Sequence[Tensor]:
    """`deliver` for an ``out`` that is None or has a tensor for each result."""
    if out is None:
        return results
    if not isinstance(out, (tuple, list)) or len(out) != len(results):
        raise TypeError(f"{name}(): out must be a tuple of {len(results)} tensors")
    return [deliver(name, result, to, casts=True) for result, to in zip(results, out)]
