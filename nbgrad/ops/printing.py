"""Tensors as text, laid out as PyTorch does. The work is NumPy's, on the visible elements only."""

from __future__ import annotations

import math
import operator
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbgrad.core import dtypes
from nbgrad.core.devices import HOST
from nbgrad.core.spec import CONJ, NEG, ZERO, spec_of
from nbgrad.graph import forward
from nbgrad.graph.base import alias
from nbgrad.ops.host import NDArray, host_values

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class _Options(NamedTuple):
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {
    "default": _Options(),
    "short": _Options(precision=2, edgeitems=2),
    "full": _Options(threshold=math.inf),
}
_options = _PROFILES["default"]

# The classes that print as "tensor". Both are defined above this layer, hence the names.
_PLAIN = {("nbgrad._tensor", "Tensor"), ("nbgrad.nn.parameter", "Parameter")}


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Change how tensors print.

    ``precision`` is the number of decimals. A tensor of more than ``threshold`` elements shows only
    ``edgeitems`` at each end of each dimension. ``profile`` is "default", "short" or "full", and
    sets all that is not given. ``sci_mode`` forces exponents on or off; unlike the others, leaving
    it out resets it, so that the values decide.
    """
    global _options
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"profile must be one of {list(_PROFILES)}, but got {profile!r}")
    changes: dict[str, Any] = {"sci_mode": sci_mode}
    limits: dict[str, Any] = {"threshold": threshold, "linewidth": linewidth}  # may be infinite
    for name, value in {"precision": precision, "edgeitems": edgeitems, **limits}.items():
        if value is not None:
            if not value >= 0:
                raise ValueError(f"{name} must not be negative, but got {value}")
            changes[name] = min(value, sys.maxsize) if name in limits else operator.index(value)
    _options = (_options if profile is None else _PROFILES[profile])._replace(**changes)


class _Column:
    """One notation and one width for a set of real numbers."""

    def __init__(self, values: NDArray, options: _Options) -> None:
        self.style, self.point = "", ""
        if values.dtype.kind == "f":
            # Zeros, infinities and NaN have a say in neither.
            values = values[np.isfinite(values) & (values != 0)].astype(np.float64)
            self._choose_notation(np.abs(values), options)
        self.width = max(map(len, map(self.bare, values.ravel().tolist())), default=1)

    def _choose_notation(self, sizes: NDArray, options: _Options) -> None:
        scientific = False
        if sizes.size:
            low, high = float(sizes.min()), float(sizes.max())
            is_spread = high / low > 1000 or high > 1e8 or low < 1e-4
            scientific = is_spread if options.sci_mode is None else options.sci_mode
        if not scientific and (sizes == np.ceil(sizes)).all():
            self.style, self.point = ".0f", "."
        else:
            self.style = f".{options.precision}{'e' if scientific else 'f'}"

    def bare(self, value: Any) -> str:
        return format(value, self.style) + (self.point if math.isfinite(value) else "")

    def padded(self, value: Any) -> str:
        return self.bare(value).rjust(self.width)


class _Layout:
    """Nested brackets around an array, with an ellipsis in the middle of each ``cut`` dimension."""

    def __init__(self, values: NDArray, cut: list[bool], options: _Options) -> None:
        self.cut, self.options = cut, options
        self.real = _Column(values.real, options)
        self.imag = _Column(values.imag, options) if values.dtype.kind == "c" else None
        self.cell_width = self.real.width + 2 + (self.imag.width + 1 if self.imag else 0)

    def _cell(self, value: Any) -> str:
        if self.imag is None:
            return self.real.padded(value)
        imag = self.imag.bare(value.imag)
        return f"{self.real.padded(value.real)}{'' if imag[0] == '-' else '+'}{imag}j"

    def text(self, nested: Any, indent: int, dim: int = 0) -> str:
        if dim == len(self.cut):
            return self._cell(nested)
        items = [self.text(each, indent + 1, dim + 1) for each in nested]
        dims_below = len(self.cut) - dim - 1
        if self.cut[dim]:
            is_spaced = items and not dims_below
            items.insert(self.options.edgeitems, " ..." if is_spaced else "...")
        if not dims_below:
            count = max(int(self.options.linewidth - indent) // self.cell_width, 1)
            items = [", ".join(items[i : i + count]) for i in range(0, len(items), count)]
        separator = "," + "\n" * max(dims_below, 1) + " " * (indent + 1)
        return f"[{separator.join(items)}]"


def _visible_values(tensor: Tensor, cut: list[bool], edge: int) -> NDArray:
    """The elements that are shown, read through one view so that the rest cost nothing."""
    spec = tensor._spec
    shown = [2 * edge if is_cut else size for size, is_cut in zip(spec.shape, cut)]
    if spec.flags & ZERO or 0 in shown:
        return np.zeros(shown, np.float32 if spec.dtype is dtypes.bfloat16 else spec.dtype.numpy)
    axes = []  # a cut dimension becomes two: which end, and where in it
    for size, stride, is_cut in zip(spec.shape, spec.strides, cut):
        axes += [(2, (size - edge) * stride), (edge, stride)] if is_cut else [(size, stride)]
    shape, strides = (tuple(axis[i] for axis in axes) for i in (0, 1))
    # Read the stored bits and interpret them here, as a conversion would compile a kernel.
    stored = dtypes.int16 if spec.dtype is dtypes.bfloat16 else spec.dtype
    values = host_values(alias(tensor, spec_of(shape, strides, stored, spec.device)))
    values = values.reshape(-1)
    if spec.dtype is dtypes.bfloat16:
        values = (values.astype(np.int32) << 16).view(np.float32)
    values = values.conj() if spec.flags & CONJ else values
    return (-values if spec.flags & NEG else values).reshape(shown)


def elements_text(tensor: Tensor, indent: int) -> str:
    options = _options
    if tensor.is_meta:
        return "..."
    if not tensor.numel():
        return "[]"
    is_summary = tensor.numel() > options.threshold
    cut = [is_summary and size > 2 * options.edgeitems for size in tensor.shape]
    values = _visible_values(tensor, cut, options.edgeitems)
    return _Layout(values, cut, options).text(values.tolist(), indent)


def keywords_of(tensor: Tensor) -> list[str]:
    """What the elements do not tell."""
    keywords = [] if tensor.device is HOST else [f"device='{tensor.device}'"]
    shows_values = tensor.numel() and not tensor.is_meta
    hides_shape = not _options.edgeitems if shows_values else tensor.is_meta or tensor.ndim != 1
    if hides_shape:
        keywords.append(f"size={tuple(tensor.shape)}")
    implied = dtypes.default_of_kind(tensor.dtype.kind if shows_values else dtypes.FLOATING)
    if tensor.dtype is not implied:
        keywords.append(f"dtype={tensor.dtype}")
    if tensor.grad_fn is not None:
        keywords.append(f"grad_fn=<{tensor.grad_fn.name()}>")
    elif tensor.requires_grad:
        keywords.append("requires_grad=True")
    if levels := forward.levels_of([tensor]):
        keywords.append(f"tangent={forward.tangent_at(tensor, levels[-1])}")
    return keywords


def with_keywords(text: str, keywords: list[str], indent: int, *, on_new_line: bool = False) -> str:
    """Finish a repr, wrapping its keywords at the line width."""
    column = len(text.rpartition("\n")[2]) + 2  # PyTorch wraps the first keyword a little early
    for position, keyword in enumerate(keywords):
        column += len(", ") + len(keyword)
        if column > _options.linewidth or (on_new_line and position == 0):
            text += ",\n" + " " * indent + keyword
            column = indent + len(keyword)
        else:
            text += ", " + keyword
    return text + ")"


def tensor_repr(tensor: Tensor) -> str:
    cls = type(tensor)
    opening = "tensor(" if (cls.__module__, cls.__name__) in _PLAIN else f"{cls.__name__}("
    text = opening + elements_text(tensor, len(opening))
    return with_keywords(text, keywords_of(tensor), len(opening))
