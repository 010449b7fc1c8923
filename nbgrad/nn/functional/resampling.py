"""Change the size of an image: by interpolation, or by trading channels for pixels."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import float32, float64, uint8
from nbgrad.core.formats import contiguous_format
from nbgrad.core.layout import as_int, as_ints
from nbgrad.core.spec import Spec
from nbgrad.fusion.fused import fused
from nbgrad.graph.base import check_tensor
from nbgrad.nn.functional import pooling
from nbgrad.ops.joining import stack
from nbgrad.primitives.convolution import MOST_INTERLEAVED
from nbgrad.primitives.stencils import resample
from nbgrad.primitives.taps import Array, Links

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # of the modes that blend
_OTHER_MODES = "nearest", "nearest-exact", "area"


def _step(size: int, length: int, factor: str, corners: bool, real: Any) -> Any:
    """How far apart the outputs are, in the input. ``factor`` is a float's hex, or empty."""
    if corners:
        return real(size - 1) / real(length - 1) if length > 1 else real(0)
    return real(1 / float.fromhex(factor)) if factor else real(size) / real(length)


def _nearest(size: int, length: int, factor: str, is_centred: bool) -> Links:
    step = _step(size, length, factor, False, np.float32)
    places = (np.arange(length, dtype=np.float32) + np.float32(is_centred / 2)) * step
    return Links(np.arange(length), np.minimum(places.astype(int), size - 1))


def _filter(distance: Array, slope: float | None) -> Array:
    """The triangle, or Keys's cubic with that slope at a distance of 1."""
    x = abs(distance)
    if slope is None:
        return np.maximum(1 - x, 0)
    near, far = ((slope + 2) * x - (slope + 3)) * x * x + 1, slope * (((x - 5) * x + 8) * x - 4)
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _blended(size: int, length: int, factor: str, corners: bool, real: Any, cubic: bool) -> Links:
    if size == length and not cubic:
        return Links(np.arange(length), np.arange(length))
    half = real(0 if corners else 0.5)
    places = (np.arange(length, dtype=real) + half) * _step(
        size, length, factor, corners, real
    ) - half
    places = places if cubic else places.clip(0, size)
    below = np.minimum(np.floor(places), size - 1)
    shifts = np.arange(-1, 3) if cubic else np.arange(2)
    distances = np.subtract.outer((places - below).clip(0, 1), shifts)
    inputs = np.add.outer(below.astype(int), shifts).clip(0, size - 1)
    return Links.of(inputs, weights=_filter(distances, -0.75 if cubic else None))


def _smoothed(size: int, length: int, factor: str, corners: bool, real: Any, cubic: bool) -> Links:
    """The filter is stretched to the outputs' spacing, so that no input is skipped."""
    step = float(_step(size, length, factor, corners, real))
    stretch = max(step, 1)
    centres, support = (np.arange(length) + 0.5) * step, stretch * (1 + cubic)
    starts = np.maximum((centres - support + 0.5).astype(int), 0)
    stops = np.minimum((centres + support + 0.5).astype(int), size)
    inputs = np.add.outer(starts, np.arange((stops - starts).max()))
    kept = inputs < stops[:, None]
    weights = kept * _filter((inputs + 0.5 - centres[:, None]) / stretch, -0.5 if cubic else None)
    totals = weights.sum(1, keepdims=True)
    return Links.of(inputs, kept, weights / np.where(totals, totals, 1))


def _for_each_dim(value: Any, x: Spec, what: str) -> tuple[Any, ...]:
    values = value if isinstance(value, tuple) else (value,) * (x.ndim - 2)
    if len(values) != x.ndim - 2:
        raise ValueError(
            f"Input and {what} must have the same number of spatial dimensions, but got input of "
            f"shape {list(x.shape)} and {what} {list(values)}"
        )
    return values


def _lengths(x: Spec, size: Any, factor: Any, recompute: Any) -> tuple[Any, list[str]]:
    """The result's spatial shape, and the factors that place its elements if that does not."""
    if (size is None) == (factor is None):
        raise ValueError("exactly one of size or scale_factor should be defined")
    if size is not None:
        if recompute:
            raise ValueError("recompute_scale_factor is not meaningful with an explicit size")
        return _for_each_dim(size, x, "size"), [""] * x.ndim
    factors = _for_each_dim(factor, x, "scale_factor")
    lengths = tuple(math.floor(n * each) for n, each in zip(x.shape[2:], factors))
    return lengths, ["" if recompute else each.hex() for each in factors]


def _check_mode(x: Spec, mode: str, corners: bool | None, antialias: bool) -> None:
    if corners is not None and mode in _OTHER_MODES:
        raise ValueError(
            f"align_corners can only be set with the modes {list(_RANKS)}, not {mode!r}"
        )
    if antialias and (_RANKS.get(mode) != 2 or x.ndim != 4):
        raise ValueError("antialias needs the mode 'bilinear' or 'bicubic', and a 4D input")
    if x.ndim - 2 not in ((1, 2, 3) if mode in _OTHER_MODES else (_RANKS.get(mode),)):
        raise NotImplementedError(
            f"interpolate() got {x.ndim}D input and mode {mode!r}. The modes {_OTHER_MODES} take "
            "3D to 5D input, 'linear' 3D, 'bilinear' and 'bicubic' 4D, and 'trilinear' 5D."
        )
    if not x.dtype.is_floating_point and x.dtype is not uint8:
        raise NotImplementedError(f'"interpolate" is not implemented for {x.dtype}')


@functools.lru_cache(maxsize=4096)
def _plan(
    x: Spec, size: Any, factor: Any, mode: str, corners: Any, recompute: Any, antialias: bool
) -> Callable[[Tensor], Tensor]:
    lengths, factors = _lengths(x, size, factor, recompute)
    _check_mode(x, mode, corners, antialias)
    if mode == "area":
        pool = getattr(pooling, f"adaptive_avg_pool{len(lengths)}d")
        return lambda x: pool(x, lengths)
    if min(*x.shape[1:], *lengths) < 1:
        raise RuntimeError(
            f"Input and output sizes should be greater than 0, but got {list(x.shape)} and "
            f"{list(lengths)}"
        )
    rule: Any = _nearest
    options: Any = [mode == "nearest-exact"]
    if mode in _RANKS:
        rule = _smoothed if antialias else _blended
        real = float64 if x.dtype is float64 else float32
        options = [bool(corners), real.numpy.type, mode == "bicubic"]
    every = tuple((rule, *each, *options) for each in zip(x.shape[2:], lengths, factors))
    if x.dtype is uint8 and mode in _RANKS:
        return lambda x: resample.call((x.float(),), every).round().clamp(0, 255).to(uint8)
    return lambda x: resample.call((x,), every)


def as_factors(given: Any) -> Any:
    """A ``scale_factor`` as None, a float or a tuple of them."""
    if isinstance(given, (tuple, list)):
        return tuple(map(float, given))
    return None if given is None else float(given)


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the dimensions after the batch and the channels, to a ``size`` or by a factor.

    ``mode`` is "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear" or "bicubic".
    With ``align_corners``, the centres of the corner pixels stay in place, not their outer edges.
    """
    check_tensor(input, "interpolate")
    if size is not None:
        size = as_ints(size, "size") if isinstance(size, (tuple, list)) else as_int(size, "size")
    options = mode, align_corners, recompute_scale_factor, antialias
    return _plan(input._spec, size, as_factors(scale_factor), *options)(input)


def _check_shuffle(name: str, x: Tensor, factor: int) -> None:
    check_tensor(x, name)
    if x.ndim < 3 or factor < 1:
        raise RuntimeError(
            f"{name} expects at least 3 dimensions and a positive factor, but got shape "
            f"{list(x.shape)} and {factor}"
        )


@fused("PixelShuffle")
def _shuffled(x: Tensor, *, factor: int) -> Tensor:
    _check_shuffle("pixel_shuffle", x, factor)
    *lead, channels, height, width = x.shape
    if channels % factor**2:
        raise RuntimeError(
            f"pixel_shuffle expects the {channels} channels to divide by {factor}**2"
        )
    blocks = x.unflatten(-3, (channels // factor**2, factor, factor)).movedim((-4, -3), (-3, -1))
    if factor <= MOST_INTERLEAVED:  # a plain copy would run along rows as short as the factor
        blocks = stack(blocks.unbind(-1), -1)
    else:
        blocks = blocks.clone(memory_format=contiguous_format)
    return blocks.reshape(*lead, channels // factor**2, height * factor, width * factor)


@fused("PixelUnshuffle")
def _unshuffled(x: Tensor, *, factor: int) -> Tensor:
    _check_shuffle("pixel_unshuffle", x, factor)
    *lead, channels, height, width = x.shape
    if height % factor or width % factor:
        raise RuntimeError(f"pixel_unshuffle expects {height} and {width} to divide by {factor}")
    height, width = height // factor, width // factor
    blocks = x.reshape(*lead, channels, height, factor, width, factor).movedim((-3, -1), (-4, -3))
    blocks = blocks.clone(memory_format=contiguous_format)
    return blocks.view(*lead, channels * factor**2, height, width)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Lay each ``upscale_factor**2`` channels out as a square of pixels in one channel."""
    return _shuffled(input, factor=as_int(upscale_factor, "upscale_factor"))


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    return _unshuffled(input, factor=as_int(downscale_factor, "downscale_factor"))
