"""Elements that are a function of their position: sequences and random numbers."""

import inspect
from collections.abc import Callable
from math import log2, tau
from typing import Any

from nbgrad.core import dtypes
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import float64, int32, int64
from nbgrad.core.promotion import promote_types
from nbgrad.kernels.expr import Expr, fma, select
from nbgrad.kernels.loop import rounded
from nbgrad.kernels.philox import random_words
from nbgrad.kernels.values import Complex, cast, choose
from nbgrad.primitives.define import Operator, math, pointwise


def _generated(body: Callable[..., Any]) -> Operator:
    """Called through its primitive, with the result's spec as the parameter."""
    operands = inspect.getfullargspec(body).args
    return pointwise(exact=operands, numbers=operands)(body)


@_generated
def arange(start: Any, step: Any, *, position: Expr) -> Any:
    return start + position.cast(start.dtype) * step


@_generated
def linspace(start: Any, end: Any, last: Any, *, position: Expr) -> Any:
    wide = promote_types(promote_types(start.dtype, end.dtype), float64)
    start, end = cast(start, wide), cast(end, wide)
    step = (end - start) / select(last > 0, last, 1).cast(float64)
    # Working from the nearer end makes both ends exact.
    rising = start + step * position.cast(float64)
    falling = end - step * (last - position).cast(float64)
    return choose(2 * position <= last, rising, falling)


def _unit(word: Expr, dtype: DType) -> Expr:
    """Uniform on [0, 1), with as many bits as ``dtype`` holds, so that it cannot round up to 1."""
    bits = 1 - int(log2(dtypes.finfo(dtype).eps))
    whole = word.shift_unsigned(64 - bits).cast(int64 if bits > 31 else int32)
    return whole.cast(dtype.computed_as) * 2.0**-bits


def _by_parts(draw: Callable[[Expr], Expr], words: tuple[Expr, Expr], dtype: DType) -> Any:
    return Complex(*map(draw, words)) if dtype.is_complex else draw(words[0])


@_generated
def uniform(
    seed: Expr, stream: Expr, low: Expr, high: Expr, *, position: Expr, dtype: DType
) -> Any:
    real = dtype.to_real()
    start, stop = rounded(low, real), rounded(high, real)

    def draw(word: Expr) -> Expr:
        value = rounded(fma(_unit(word, real), stop - start, start), real)
        return select(value < stop, value, start)

    return _by_parts(draw, random_words(seed, stream, position), dtype)


@_generated
def normal(seed: Expr, stream: Expr, mean: Expr, std: Expr, *, position: Expr, dtype: DType) -> Any:
    """The Box-Muller transform."""
    real = dtype.to_real().computed_as
    first, second = random_words(seed, stream, position)
    # All 63 bits go into the radius, so that the tails are not cut short in float32.
    nearness = (first.shift_unsigned(1) | 1).cast(real) * 2.0**-63
    radius = (math("log", nearness) * (-1.0 if dtype.is_complex else -2.0)).sqrt() * std.cast(real)
    angle = _unit(second, real) * tau
    value = mean.cast(real) + radius * math("cos", angle)
    return (
        Complex(value, mean.cast(real) + radius * math("sin", angle)) if dtype.is_complex else value
    )


@_generated
def below(seed: Expr, stream: Expr, bound: Expr, *, position: Expr) -> Any:
    """Whether the 53 bits of a float64 `uniform` are under ``bound``."""
    return random_words(seed, stream, position)[0].shift_unsigned(11) < bound


@_generated
def integers(seed: Expr, stream: Expr, low: Expr, count: Expr, *, position: Expr) -> Any:
    """``count`` is unsigned, and 0 stands for 2**64."""
    first, second = random_words(seed, stream, position)
    # The whole part of count times a 128-bit fraction, which leaves a bias under 2**-64.
    middle, spill = first * count, _high_product(second, count)
    carry = (middle + spill) ^ -(2**63) < middle ^ -(2**63)
    return select(count == 0, first, low + _high_product(first, count) + carry.cast(int64))


def _high_product(a: Expr, b: Expr) -> Expr:
    """The top 64 bits of the unsigned product."""
    (a0, a1), (b0, b1) = ((x & 0xFFFFFFFF, x.shift_unsigned(32)) for x in (a, b))
    first = a1 * b0 + (a0 * b0).shift_unsigned(32)
    second = a0 * b1 + (first & 0xFFFFFFFF)
    return a1 * b1 + first.shift_unsigned(32) + second.shift_unsigned(32)
