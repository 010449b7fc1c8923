"""Discrete Fourier transforms, as in ``torch.fft``. They run on the CPU.

``n`` or ``s`` is the signal's size, to which the input is cut or padded with zeros. ``norm`` says
which direction is divided by that size: "backward" (the default), "forward", or with "ortho" both
by its square root.

>>> nbgrad.fft.irfft(nbgrad.fft.rfft(nbgrad.arange(4.0)))
tensor([0., 1., 2., 3.])
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.core import dtypes, layout
from nbgrad.core.layout import as_int, as_ints, wrap_dim
from nbgrad.core.spec import Spec
from nbgrad.fusion.recurring import recurring
from nbgrad.graph import overrides
from nbgrad.graph.base import check_tensor
from nbgrad.graph.dispatch import planned
from nbgrad.graph.naming import named
from nbgrad.graph.out import deliver
from nbgrad.ops import creation, joining
from nbgrad.ops.conversion import cast
from nbgrad.ops.scalars import as_real
from nbgrad.primitives.fourier import NORMS, fourier
from nbgrad.primitives.library import check_device
from nbgrad.primitives.logic import where

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "hfft2", "hfftn", "ifft", "ifft2",
    "ifftn", "ifftshift", "ihfft", "ihfft2", "ihfftn", "irfft", "irfft2", "irfftn", "rfft",
    "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

# A Hermitian transform is a real one of the other direction, with its spectrum conjugated.
_HERMITIAN = {"hfft": "irfft", "ihfft": "rfft"}


def _working_dtype(name: str, given: dtypes.dtype, kind: str) -> dtypes.dtype:
    dtype = dtypes.get_default_dtype() if given.kind < dtypes.FLOATING else given
    if dtype.computed_as is not dtype:
        raise RuntimeError(f"{name}: Unsupported dtype {dtype}: use .float()")
    if kind == "rfft" and dtype.is_complex:
        raise RuntimeError(f"{name} expects a real input tensor, but got {dtype}")
    return dtype.to_complex() if kind == "irfft" else dtype


def _signal_sizes(name: str, spec: Spec, s: Any, dim: Any, is_halved: bool) -> dict[int, int]:
    """By dimension, counted from the end."""
    sizes = None if s is None else as_ints(s, "s")
    if dim is None and sizes is not None and len(sizes) > spec.ndim:
        raise RuntimeError(
            f"{name}: Got shape with {len(sizes)} values but input tensor only has {spec.ndim} "
            "dimensions."
        )
    if dim is None:
        dim = range(0 if sizes is None else spec.ndim - len(sizes), spec.ndim)
    if as_ints(dim, "dim") and not spec.ndim:
        raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
    dims = [wrap_dim(each, spec.ndim) - spec.ndim for each in as_ints(dim, "dim")]
    if len(set(dims)) < len(dims):
        raise RuntimeError(f"{name}: FFT dims must be unique, but got {dim}")
    if sizes is not None and len(sizes) != len(dims):
        raise RuntimeError(
            f"{name}: When given, dim and shape arguments must have the same length, but got "
            f"{dim} and {s}"
        )
    found = {}
    for each, size in zip(dims, sizes or [-1] * len(dims)):
        whole = 2 * (spec.shape[each] - 1) if is_halved and each == dims[-1] else spec.shape[each]
        found[each] = whole if size == -1 else size
        _check_points(name, found[each])
    return found


def _check_points(name: str, count: int) -> None:
    if count < 1:
        raise RuntimeError(f"{name}: Invalid number of data points ({count}) specified")


def _resized(x: Tensor, dim: int, size: int) -> Tensor:
    shape = x._spec.shape
    if size < shape[dim]:
        return x.narrow(dim, 0, size)
    padding = x.new_zeros(layout.replaced(shape, dim % len(shape), size - shape[dim]))
    return joining.cat((x, padding), dim)


@planned
def _transform(spec: Spec, name: str, s: Any, dim: Any, norm: Any) -> Launch:
    family = name.rstrip("2n")
    kind = _HERMITIAN.get(family, family)
    dtype = _working_dtype(name, spec.dtype, kind)
    if name == family:
        dim = as_int(dim, "dim")
        if s is not None:
            _check_points(name, as_int(s, "n"))
    sizes = _signal_sizes(name, spec, s, dim, kind == "irfft")
    if norm is not None and norm not in NORMS:
        raise RuntimeError(f'{name}: Invalid normalization mode: "{norm}". Use one of {NORMS}.')
    check_device(f"fft.{name}", spec.device)
    if not sizes:
        if kind in ("rfft", "irfft"):
            raise RuntimeError(f"{name} must transform at least one axis")
        return lambda x: x.to(dtype.to_complex(), copy=True)
    dims, roots = tuple(sizes), NORMS.index(norm or "backward")
    length, roots = sizes[dims[-1]], 2 - roots if family.startswith("i") else roots
    if kind == "irfft":
        sizes[dims[-1]] = length // 2 + 1
    changes = [(each, size) for each, size in sizes.items() if size != spec.shape[each]]
    if dtype is spec.dtype and not changes and kind == family:
        return fourier.find([spec], (kind, dims, length, roots))

    def transform(x: Tensor) -> Tensor:
        x = cast(x, dtype)
        for each, size in changes:
            x = _resized(x, each, size)
        x = fourier.call((x.conj() if family == "hfft" else x,), kind, dims, length, roots)
        return x.conj().resolve_conj() if family == "ihfft" else x

    return transform


def _family(name: str, what: str) -> tuple[Callable[..., Tensor], ...]:
    """A transform over one dimension, over two, and over any number."""
    name_2, name_n = f"{name}2", f"{name}n"

    def one(
        input: Tensor,
        n: int | None = None,
        dim: int = -1,
        norm: str | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        return deliver(name, _transform(input, name, n, dim, norm), out, casts=True)

    def two(
        input: Tensor,
        s: Any = None,
        dim: Any = (-2, -1),
        norm: str | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        return deliver(name_2, _transform(input, name_2, s, dim, norm), out, casts=True)

    def many(
        input: Tensor,
        s: Any = None,
        dim: Any = None,
        norm: str | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        return deliver(name_n, _transform(input, name_n, s, dim, norm), out, casts=True)

    return (
        named(one, name, f"{what}, along one dimension."),
        named(two, name_2, f"{what}, by default over the last two dimensions."),
        named(many, name_n, f"{what}, by default over the last ``len(s)`` dimensions, or all."),
    )


fft, fft2, fftn = _family("fft", "The Fourier transform")
ifft, ifft2, ifftn = _family("ifft", "The inverse Fourier transform")
rfft, rfft2, rfftn = _family("rfft", "The non-negative frequencies of a real signal")
irfft, irfft2, irfftn = _family("irfft", "The real signal that has these non-negative frequencies")
hfft, hfft2, hfftn = _family(
    "hfft", "The real spectrum of a Hermitian signal, given its first half"
)
ihfft, ihfft2, ihfftn = _family("ihfft", "Half of the Hermitian signal that has a real spectrum")


def _shifted(name: str, input: Tensor, dim: Any, direction: int) -> Tensor:
    check_tensor(input, name)
    dims = range(input.ndim) if dim is None else as_ints(dim, "dim")
    if not dims:
        return input.clone()
    return joining.roll(input, [direction * (input.size(each) // 2) for each in dims], dims)


@recurring
def fftshift(input: Tensor, dim: Any = None) -> Tensor:
    """Move frequency zero to the middle, by default of every dimension."""
    return _shifted("fftshift", input, dim, 1)


@recurring
def ifftshift(input: Tensor, dim: Any = None) -> Tensor:
    """Undo `fftshift`."""
    return _shifted("ifftshift", input, dim, -1)


def _frequencies(name: str, n: Any, d: Any, is_halved: bool, options: dict[str, Any]) -> Tensor:
    n, d = as_int(n, "n"), as_real(d, "d")
    if n < 0:
        raise RuntimeError(f"{name}: n must not be negative, but got {n}")

    def make(spec: Spec) -> Tensor:
        if spec.dtype.kind < dtypes.FLOATING:
            raise RuntimeError(
                f"{name} requires a floating point or complex dtype, not {spec.dtype}"
            )
        turns = creation.arange(spec.numel, device=spec.device)
        if not is_halved:
            turns = where(2 * turns < n, turns, turns - n)
        return cast(cast(turns, spec.dtype.computed_as) / float(n * d), spec.dtype)

    return creation.finish(make, (n // 2 + 1 if is_halved else n,), **options)


def fftfreq(n: int, d: float = 1.0, **options: Any) -> Tensor:
    """The frequencies of `fft`'s result, for ``n`` samples that are ``d`` apart."""
    return _frequencies("fftfreq", n, d, False, options)


def rfftfreq(n: int, d: float = 1.0, **options: Any) -> Tensor:
    """The frequencies of `rfft`'s result, for ``n`` samples that are ``d`` apart."""
    return _frequencies("rfftfreq", n, d, True, options)


overrides.overridable([globals()[name] for name in __all__])
