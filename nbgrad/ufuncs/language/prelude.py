"""Functions of the language that are written in the language."""

import math
from typing import Any

import numpy as np


def total(items: Any, start: Any = 0) -> Any:
    for each in items:
        start = start + each
    return start


def product(items: Any) -> Any:
    result = 1
    for each in items:
        result = result * each
    return result


def extreme(items: Any, choose: Any) -> Any:
    if len(items) == 0:
        raise ValueError("an empty sequence has no smallest or largest item")
    best = items[0]
    for at in range(1, len(items)):
        best = choose(best, items[at])
    return best


def position_of_extreme(items: Any, sign: int) -> Any:
    if len(items) == 0:
        raise ValueError("an empty sequence has no smallest or largest item")
    found, best = 0, items[0]
    for at in range(1, len(items)):
        item = items[at]
        if best == best and not (item <= best if sign > 0 else item >= best):  # the first NaN wins
            found, best = at, item
    return found


def has(items: Any, truth: bool) -> Any:
    found = False
    for each in items:
        found |= bool(each) == truth
    return found


def contains(items: Any, value: Any) -> Any:
    found = False
    for each in items:
        found |= each == value
    return found


def smaller(a: Any, b: Any) -> Any:
    return np.where(b < a, b, a)


def larger(a: Any, b: Any) -> Any:
    return np.where(b > a, b, a)


def dot(a: Any, b: Any) -> Any:
    if len(a) != len(b):
        raise ValueError("dot needs two vectors of one length")
    result = 0
    for at in range(len(a)):
        result += a[at] * b[at]
    return result


def logarithm(x: Any, base: Any = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def cube_root(x: Any) -> Any:
    guess = math.copysign(abs(x) ** (1 / 3), x)
    if guess == 0 or not math.isfinite(guess):
        return guess
    return guess + (x / (guess * guess) - guess) / 3  # a third is not exact, so one Newton step


def length_of_vector(*coordinates: Any) -> Any:
    length = abs(float(coordinates[0]))
    for each in coordinates[1:]:
        length = np.hypot(length, each)
    return length


def times_power_of_two(x: Any, exponent: Any) -> Any:
    if x == 0 or math.isinf(x):
        return float(x)
    third = exponent // 3  # the power alone may be out of range where the product is not
    return x * np.exp2(third) * np.exp2(third) * np.exp2(exponent - 2 * third)


def fraction_and_whole(x: Any) -> Any:
    whole = np.trunc(float(x))
    return math.copysign(0.0, x) if math.isinf(x) else x - whole, whole


def is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    gap = abs(a - b)
    return a == b or (gap < math.inf and gap <= max(rel_tol * max(abs(a), abs(b)), abs_tol))


def common_divisor(a: Any, b: Any) -> Any:
    a, b = a | 0, b | 0  # which refuses floats
    while b:
        a, b = b, a % b
    return abs(a)


def factorial(n: Any) -> Any:
    if n < 0:
        raise ValueError("factorial() is not defined for negative values")
    if n > 20:
        raise OverflowError("a factorial past 20 does not fit an int64: use math.gamma(n + 1)")
    return product(range(1, n + 1))


FUNCTIONS: dict[Any, Any] = {
    sum: total,
    math.prod: product,
    math.log: logarithm,
    np.dot: dot,
    **dict.fromkeys((math.cbrt, np.cbrt), cube_root),
    **dict.fromkeys((math.degrees, np.degrees, np.rad2deg), lambda x: x * (180 / math.pi)),
    **dict.fromkeys((math.radians, np.radians, np.deg2rad), lambda x: x * (math.pi / 180)),
    math.floor: lambda x: int(np.floor(x)),
    math.ceil: lambda x: int(np.ceil(x)),
    math.trunc: lambda x: int(x),
    math.fabs: lambda x: abs(float(x)),
    math.pow: lambda x, y: float(x) ** y,
    math.hypot: length_of_vector,
    math.isclose: is_close,
    math.factorial: factorial,
    **dict.fromkeys((math.ldexp, np.ldexp), times_power_of_two),
    **dict.fromkeys((math.modf, np.modf), fraction_and_whole),
    **dict.fromkeys((math.gcd, np.gcd), common_divisor),
    **dict.fromkeys((math.lcm, np.lcm), lambda a, b: abs(a // max(common_divisor(a, b), 1) * b)),
    any: lambda items: has(items, True),
    all: lambda items: not has(items, False),
    np.any: lambda a: has(a.flat, True),
    np.all: lambda a: not has(a.flat, False),
    np.argmax: lambda a: position_of_extreme(a.flat, 1),
    np.argmin: lambda a: position_of_extreme(a.flat, -1),
    np.shape: lambda a: a.shape,
    round: lambda x: int(np.rint(x)),
    np.fabs: lambda x: abs(float(x)),
    np.float_power: lambda x, y: float(x) ** y,
    np.square: lambda x: x * x,
    np.signbit: lambda x: math.copysign(1.0, x) < 0,
    np.sinc: lambda x: math.sin(math.pi * x) / (math.pi * x) if x else 1 - (math.pi * x) ** 2 / 6,
    np.heaviside: lambda x, at_zero: at_zero if x == 0 else x if x != x else float(x > 0),
    np.fmin: lambda a, b: b if a != a or b < a else a,
    np.fmax: lambda a, b: b if a != a or b > a else a,
    np.logical_and: lambda a, b: bool(a) & bool(b),
    np.logical_or: lambda a, b: bool(a) | bool(b),
    np.logical_xor: lambda a, b: bool(a) ^ bool(b),
    np.logical_not: lambda a: not a,
    np.sum: lambda a: total(a.flat),
    np.prod: lambda a: product(a.flat),
    np.mean: lambda a: total(a.flat) / a.size,
    **dict.fromkeys((np.min, np.amin), lambda a: extreme(a.flat, np.minimum)),
    **dict.fromkeys((np.max, np.amax), lambda a: extreme(a.flat, np.maximum)),
    np.empty: lambda shape, dtype=float: np.full(shape, 0, dtype),
    np.zeros: lambda shape, dtype=float: np.full(shape, 0, dtype),
    np.ones: lambda shape, dtype=float: np.full(shape, 1, dtype),
    np.empty_like: lambda a, dtype=None: np.full_like(a, 0, dtype),
    np.zeros_like: lambda a, dtype=None: np.full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: np.full_like(a, 1, dtype),
    np.full_like: lambda a, value, dtype=None: np.full(
        a.shape, value, a.dtype if dtype is None else dtype
    ),
    np.copy: lambda a: np.array(a),
}
