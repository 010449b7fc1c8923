"""Making complex numbers, and taking them apart."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbgrad.core.dtypes import float32, float64
from nbgrad.core.spec import BATCHED
from nbgrad.graph.base import check_tensor
from nbgrad.graph.out import deliver
from nbgrad.primitives import transcendental, views
from nbgrad.primitives.define import Operator

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _from_reals(name: str, join: Operator, a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    check_tensor(a, name)
    check_tensor(b, name, "other")
    if a._spec.dtype is not b._spec.dtype or a._spec.dtype not in (float32, float64):
        raise RuntimeError(
            f"{name}(): Expected both inputs to be float32 or both float64, but got {a.dtype} and "
            f"{b.dtype}"
        )
    return deliver(name, join(a, b, 1j), out)


def complex(real: Tensor, imag: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The complex numbers with these real and imaginary parts."""
    return _from_reals("complex", transcendental.from_cartesian, real, imag, out)


def polar(abs: Tensor, angle: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The complex numbers with these magnitudes and angles."""
    return _from_reals("polar", transcendental.from_polar, abs, angle, out)


def angle(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The angle of each element in the complex plane: for a real one, 0 or pi."""
    check_tensor(input, "angle")
    if input._spec.dtype.is_complex:
        return transcendental.atan2(input.imag, input.real, out=out)
    return transcendental.real_angle(input, out=out)


def conj_physical(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The complex conjugate, in memory of its own. A real tensor is its own."""
    check_tensor(input, "conj_physical")
    return deliver("conj_physical", input.conj().clone() if input.is_complex() else input, out)


def view_as_complex(input: Tensor) -> Tensor:
    """A last dimension of real and imaginary parts, as a complex view. Under vmap it is a copy."""
    pairs = views.pairs(input)
    # Whole samples may be an odd number of reals apart.
    return complex(*input.unbind(-1)) if input._spec.flags & BATCHED else pairs
