"""Reductions and scans. ``dim`` is one dimension or several, and by default all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad.backends.base import Launch
from nbgrad.core import layout
from nbgrad.core.spec import BATCHED, Spec
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.dispatch import Primitive, planned
from nbgrad.graph.naming import named
from nbgrad.graph.out import deliver, deliver_all
from nbgrad.primitives import piecewise, reductions, scans

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def _total(primitive: Callable[..., Tensor], name: str, doc: str) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        dim: Any = None,
        keepdim: bool = False,
        *,
        dtype: Any = None,
        out: Tensor | None = None,
    ) -> Tensor:
        if out is None:
            return primitive(input, dim, keepdim, dtype)
        return deliver(
            name, primitive(input, dim, keepdim, dtype or getattr(out, "dtype", None)), out
        )

    return named(function, name, doc)


sum = _total(
    reductions.sum, "sum", "The sum of the elements. Integers and booleans add up as int64."
)
mean = _total(reductions.mean, "mean", "The mean of floating-point or complex elements.")
prod = _total(reductions.prod, "prod", "The product of the elements.")


def amax(
    input: Tensor, dim: Any = (), keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    return deliver("amax", reductions.amax(input, dim, keepdim), out)


def amin(
    input: Tensor, dim: Any = (), keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The smallest element, or NaN if there is one. Ties share the gradient."""
    return deliver("amin", reductions.amin(input, dim, keepdim), out)


def _logical(primitive: Callable[..., Tensor], name: str, doc: str) -> Callable[..., Tensor]:
    def function(
        input: Tensor, dim: Any = None, keepdim: bool = False, *, out: Tensor | None = None
    ) -> Tensor:
        if isinstance(dim, (tuple, list)) and not dim:  # unlike for sums, this means no dimension
            check_tensor(input, name)
            input, dim, keepdim = input.unsqueeze(0), 0, False
        return deliver(name, primitive(input, dim, keepdim), out, casts=True)

    return named(function, name, doc)


all = _logical(reductions.all_true, "all", "Whether every element is non-zero.")
any = _logical(reductions.any_true, "any", "Whether some element is non-zero.")


def count_nonzero(input: Tensor, dim: Any = None) -> Tensor:
    """The number of non-zero elements."""
    return reductions.count_nonzero(input, dim, False)


@planned
def _position_of(spec: Spec, extreme: Primitive, dim: int | None, keepdim: bool) -> Launch:
    if dim is not None:
        layout.as_int(dim, "dim")
    elif not spec.numel:
        raise IndexError("Expected reduction dim to be specified for input.numel() == 0.")
    spec = spec.untracked
    found = extreme.instance([spec], (dim, True)).result
    find = extreme.find([spec], (dim, True))
    locate = reductions.first_extreme.find(
        [spec, found.with_flags(spec.flags & BATCHED)], (dim, keepdim)
    )
    return lambda x: locate(x, find(x))


def argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The index of the first largest element, or of the first NaN."""
    return deliver("argmax", _position_of(input, reductions.largest, dim, keepdim), out)


def argmin(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """The index of the first smallest element, or of the first NaN."""
    return deliver("argmin", _position_of(input, reductions.smallest, dim, keepdim), out)


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def elements_at(
    name: str, input: Tensor, dim: int, indices: Tensor, keepdim: bool = True, out: Any = None
) -> Extremes:
    """The result of an operator that picks elements along ``dim``."""
    values = input.gather(dim, indices)
    if not keepdim:
        values, indices = values.squeeze(dim), indices.squeeze(dim)
    return Extremes(*deliver_all(name, (values, indices), out))


def _extreme(reduction: Primitive, pairwise: Any, name: str, doc: str) -> Callable[..., Any]:
    def function(
        input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None, out: Any = None
    ) -> Any:
        if other is not None or isinstance(dim, AnyTensor):
            return pairwise(input, dim if other is None else other, out=out)
        if dim is None:
            check_tensor(input, name)
            return deliver(name, reduction.call((input,), None, keepdim), out)
        return elements_at(
            name, input, dim, _position_of(input, reduction, dim, True), keepdim, out
        )

    return named(
        function,
        name,
        f"The {doc} element; along ``dim``, values and indices; or of two tensors, by element.",
    )


max = _extreme(reductions.largest, piecewise.maximum, "max", "largest")
min = _extreme(reductions.smallest, piecewise.minimum, "min", "smallest")


class Range(NamedTuple):
    min: Tensor
    max: Tensor


def aminmax(
    input: Tensor, *, dim: int | None = None, keepdim: bool = False, out: Any = None
) -> Range:
    """`amin` and `amax`."""
    return Range(
        *deliver_all("aminmax", (amin(input, dim, keepdim), amax(input, dim, keepdim)), out)
    )


def _running(
    primitive: Callable[..., Tensor], name: str, doc: str
) -> tuple[Callable[..., Tensor], ...]:
    def function(
        input: Tensor, dim: int, *, dtype: Any = None, out: Tensor | None = None
    ) -> Tensor:
        return deliver(name, primitive(input, dim, dtype or getattr(out, "dtype", None)), out)

    def in_place(self: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
        if dtype not in (None, self.dtype):
            raise RuntimeError(f"{name}_(): dtype {dtype} must be the tensor's own, {self.dtype}")
        return self.copy_(primitive(self.clone(), dim, self.dtype))

    return named(function, name, doc), named(in_place, f"{name}_")


cumsum, cumsum_ = _running(scans.cumsum, "cumsum", "The running sum along ``dim``.")
cumprod, cumprod_ = _running(scans.cumprod, "cumprod", "The running product along ``dim``.")
