"""The vectorised elementary functions: their bounds in ulps, special values and exact results."""

import functools
import itertools
import math
import operator

import mpmath
import numpy as np
import pytest
import scipy.special
from kernel_runner import run_kernel

from nbgrad.kernels import vecmath
from nbgrad.kernels.expr import call, rewrite

LENGTH = 4096  # every launch has one length, so that a function is compiled once
BINARY = ["atan2", "fmod", "hypot", "pow"]
UNARY = sorted(vecmath.FUNCTIONS.keys() - {*BINARY, "tgamma"})  # which is the C library's own
BOUNDS = {  # in ulps, where that is not 2
    **dict.fromkeys(["asinh", "acosh", "atanh"], 3),
    **dict.fromkeys(["erfc", "erfcx", "erfinv", "erfcinv", "lgamma"], 5),
}
IN_NUMPY = {
    "erfcx": scipy.special.erfcx,
    # SciPy's inverses lose the sign of zero, and the smallest argument.
    "erfinv": lambda x: np.copysign(scipy.special.erfinv(x), x),
    "erfcinv": lambda x: np.where(
        x < 1e-300,
        scipy.special.ndtri_exp(np.log(x) - math.log(2)) / -math.sqrt(2),
        scipy.special.erfcinv(x) + 0.0,
    ),
    "erfc": np.vectorize(math.erfc),
    # SciPy's overflows at the smallest arguments, where the logarithm is all there is to it.
    "lgamma": lambda x: np.where(
        np.isinf(x), math.inf, np.where(abs(x) < 1e-300, -np.log(abs(x)), scipy.special.gammaln(x))
    ),
    "acos": np.arccos,
    "asin": np.arcsin,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "erf": scipy.special.erf,
    "pow": np.power,
    "sigmoid": scipy.special.expit,
}


def precise_erfcx(x):
    if x > 1e15:
        return 1 / (x * mpmath.sqrt(mpmath.pi))
    with mpmath.extraprec(100):
        return mpmath.exp(x * x) * mpmath.erfc(x)


def precise_erfcinv(x):
    if x > 1e-3:
        return mpmath.erfinv(1 - x)
    return mpmath.findroot(lambda y: mpmath.log(mpmath.erfc(y) / x), mpmath.sqrt(-mpmath.log(x)))


IN_MPMATH = {
    "erfc": lambda x: mpmath.erfc(min(max(x, -99), 99)),
    "erfcx": precise_erfcx,
    "erfcinv": precise_erfcinv,
    "lgamma": lambda x: mpmath.loggamma(x).real,
    "exp2": lambda x: mpmath.power(2, x),
    "log2": lambda x: mpmath.log(x, 2),
    "pow": operator.pow,
}

pytestmark = [pytest.mark.host, pytest.mark.parametrize("dtype", [np.float32, np.float64])]


@pytest.fixture(autouse=True)
def quiet_and_precise():
    with np.errstate(all="ignore"), mpmath.workprec(120):
        yield


def evaluate(name, *columns):
    padded = (np.resize(column, LENGTH) for column in columns)
    return run_kernel(functools.partial(call, name), *padded)[: len(columns[0])]


def in_numpy(name, *columns):
    """Computed in float64, where special values are the same, and rounded."""
    function = IN_NUMPY.get(name) or getattr(np, name)
    return function(*(column.astype(np.float64) for column in columns)).astype(columns[0].dtype)


def assert_identical(got, want):
    np.testing.assert_array_equal(got, want)
    numbers = ~np.isnan(want)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(want[numbers]))


def assert_within_bound(name, *columns):
    limits = np.finfo(columns[0].dtype)
    function = IN_MPMATH.get(name) or getattr(mpmath, name)
    got, rough = evaluate(name, *columns), in_numpy(name, *columns)
    finite = np.isfinite(rough)
    assert_identical(got[~finite], rough[~finite])
    for value, *arguments in zip(*(array[finite].tolist() for array in (got, *columns))):
        exact = function(*map(mpmath.mpf, arguments))
        exponent = max(mpmath.frexp(exact)[1] - 1, limits.minexp) if exact else limits.minexp
        error = mpmath.ldexp(abs(value - exact), limits.nmant - exponent)
        assert error <= BOUNDS.get(name, 2), (
            f"{name}{tuple(arguments)} = {value} is {float(error):.3g} ulp out"
        )


def signs(rng, count):
    return rng.choice([-1.0, 1.0], count)


def any_magnitude(rng, count, dtype):
    limits = np.finfo(dtype)
    exponents = rng.uniform(limits.minexp - limits.nmant, limits.maxexp, count)
    return (signs(rng, count) * 2**exponents).astype(dtype)


def neighbours(centres, dtype):
    """The floats nearest to each centre and to its negation."""
    bits = np.array(centres, dtype).view(f"i{np.finfo(dtype).bits // 8}")
    near = (bits[:, None] + np.arange(-3, 4, dtype=bits.dtype)).ravel().view(dtype)
    near = near[np.isfinite(near)]
    return np.concatenate([near, -near])


def special_values(dtype):
    limits = np.finfo(dtype)
    odd_and_even = [2.0 ** (limits.nmant + 1) - 1, 2.0 ** (limits.nmant + 1)]
    extremes = [limits.smallest_subnormal, limits.tiny, limits.max, math.inf, math.nan]
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 1e4, *odd_and_even, *extremes], dtype)
    return np.concatenate([values, -values])


@pytest.mark.parametrize("name", UNARY)
def test_whole_range(name, dtype):
    rng = np.random.default_rng(0)
    spans = [1, 2, 8, 40, 1.2 * math.log(np.finfo(dtype).max), 1.1 * np.finfo(dtype).maxexp]
    samples = [rng.uniform(-span, span, 300) for span in spans]
    near_one = signs(rng, 300) * (1 + signs(rng, 300) * 2 ** rng.uniform(-50, 0, 300))
    x = np.concatenate([*samples, near_one, any_magnitude(rng, 500, dtype)])
    assert_within_bound(name, x.astype(dtype))


@pytest.mark.parametrize("name", UNARY)
def test_thresholds(name, dtype):
    limits, root = np.finfo(dtype), math.sqrt(2)
    bias, least = limits.maxexp - 1, limits.nmant - limits.minexp
    exponents = [0.5, 1, 1.5, limits.nmant + 1, limits.nmant + 2, 2 * bias]
    exponents += [bias + step / 2 for step in range(-4, 6)] + [
        least + step for step in range(-1, 3)
    ]
    seams = [0.55, 1 / root, root, root - 1, 1 - 1 / root, 2, 4, 6, 8, 2.0**17, 2.0**40]
    ends = [limits.tiny, 1 / limits.tiny, limits.max]
    centres = [*exponents, *(e * math.log(2) for e in exponents), *seams, *ends]
    assert_within_bound(name, neighbours(centres, dtype))


def nearest_to_multiples_of_half_pi(dtype):
    """In each binade, a float whose reduction cancels the most: a convergent's numerator.

    From 2^40 on the answer is the C library's, and glibc's is several ulp out at such points.
    """
    precision = np.finfo(dtype).nmant + 1
    for exponent in range(1, 41):
        ulp = mpmath.ldexp(1, exponent - precision)
        rest, before, numerator = mpmath.pi / 2 / ulp, 0, 1
        while (following := int(rest) * numerator + before) < 2**precision:
            rest, before, numerator = 1 / mpmath.frac(rest), numerator, following
        yield float(numerator * ulp)


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_near_multiples_of_half_pi(name, dtype):
    multiples = np.rint(2 ** np.random.default_rng(0).uniform(0, 42, 100)) * (math.pi / 2)
    centres = [*multiples, *nearest_to_multiples_of_half_pi(dtype)]
    assert_within_bound(name, neighbours(centres, dtype))


@pytest.mark.parametrize(("name", "peak"), [("sin", math.pi / 2), ("cos", 0.0), ("cos", math.pi)])
def test_waves_peak_at_exactly_one(name, peak, dtype):
    offsets = np.linspace(0, 2 * math.sqrt(np.finfo(dtype).eps), LENGTH)
    heights = abs(evaluate(name, (peak + offsets).astype(dtype)))
    assert heights[0] == heights.max() == 1


@pytest.mark.parametrize("name", ["erf", "sigmoid", "tanh"])
def test_saturates_at_exactly_one(name, dtype):
    heights = evaluate(name, np.linspace(1, 50, LENGTH, dtype=dtype))
    assert heights[-1] == heights.max() == 1


@pytest.mark.parametrize("name", ["atan2", "hypot"])
def test_pairs(name, dtype):
    rng = np.random.default_rng(0)
    sizes = any_magnitude(rng, 1000, dtype) / 4
    columns = [
        np.concatenate([rng.normal(size=1000), any_magnitude(rng, 1000, dtype), sizes * factors])
        for factors in rng.uniform(-4, 4, (2, 1000))
    ]
    x, y = (column.astype(dtype) for column in columns)
    nonzero = x != 0  # mpmath has no signed zeros
    assert_within_bound(name, x[nonzero], y[nonzero])


def test_pow_with_results_of_any_magnitude(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    near_one = 1 + signs(rng, 500) * 2 ** rng.uniform(-limits.nmant, -1, 500)
    bases = [near_one, rng.uniform(0.68, 1.45, 1000), abs(any_magnitude(rng, 500, dtype))]
    x = np.concatenate(bases).astype(dtype)
    y = (rng.uniform(-1.2, 1.05, len(x)) * limits.maxexp / np.log2(x)).astype(dtype)
    assert_within_bound("pow", x, y)
    assert_within_bound("pow", -x, np.rint(y))


def test_representable_powers_are_exact(dtype):
    precision = np.finfo(dtype).nmant + 1
    pairs = itertools.product(range(-40, 41), range(precision))
    cases = [(x, n, x**n) for x, n in pairs if abs(x) ** n <= 2**precision]
    cases += [(x * x, 0.5, x) for x in range(500)]
    x, y, want = np.array(cases, dtype).T
    assert_identical(evaluate("pow", x, y), want)


def test_whole_logarithms_are_exact(dtype):
    limits = np.finfo(dtype)
    twos = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    powers = np.ldexp(dtype(1), twos)
    assert_identical(evaluate("exp2", twos.astype(dtype)), powers)
    assert_identical(evaluate("log2", powers), twos.astype(dtype))
    tens = range(-30, 31)
    powers = np.array([float(f"1e{n}") for n in tens], dtype)
    assert_identical(evaluate("log10", powers), np.array(tens, dtype))


def test_fmod_is_exact(dtype):
    rng = np.random.default_rng(0)
    y = np.concatenate([any_magnitude(rng, 2000, dtype), rng.normal(size=2000).astype(dtype)])
    quotients = signs(rng, len(y)) * 2 ** rng.uniform(-2, np.finfo(dtype).nmant + 4, len(y))
    for x in (y * quotients, y * np.rint(quotients), any_magnitude(rng, len(y), dtype)):
        x = x.astype(dtype)
        assert_identical(evaluate("fmod", x, y), np.fmod(x, y))


@pytest.mark.parametrize("name", UNARY + BINARY)
def test_special_values(name, dtype):
    arity = 2 if name in BINARY else 1
    columns = np.array(list(itertools.product(special_values(dtype), repeat=arity))).T
    got, want = evaluate(name, *columns), in_numpy(name, *columns)
    special = ~np.isfinite(want) | (want == 0) | (abs(want) == 1)
    assert_identical(got[special], want[special])
    np.testing.assert_array_max_ulp(got[~special], want[~special], maxulp=BOUNDS.get(name, 2))


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("exp", [[-math.inf, -1e9, -100, -720, 0, 1e3]]),
        ("sigmoid", [[-math.inf, -1e4, 1e4]]),
        ("tanh", [[-1e4, math.inf]]),
        ("erf", [[-1e4, math.inf]]),
        ("erfc", [[-math.inf, 0, 1e4]]),
        ("erfinv", [[-1, 0, 0.9999, 1]]),
        ("lgamma", [[0, 1e-9, 1, 1e9]]),
        ("asinh", [[-1e9, 0]]),
        ("acosh", [[1, 1e9]]),
        ("expm1", [[-math.inf, -1e4]]),
        ("log", [[0, -0.0, 1]]),
        ("log1p", [[-1, 0]]),
        ("sin", [[0, 1e5]]),
        ("pow", [[0, 0, 0, -2, -2], [2.5, 0, -1, 3, -4]]),
        ("hypot", [[0, 0], [0, 3]]),
        ("fmod", [[0, -1e5], [3, 0.7]]),
    ],
)
def test_common_arguments_avoid_the_c_library(name, columns, dtype):
    def poison(node):
        return node.args[0] * math.nan if node.op == "libm" else node

    def without_libm(*arguments):
        return rewrite([vecmath.FUNCTIONS[name](*arguments)], poison)[0]

    assert not np.isnan(run_kernel(without_libm, *np.array(columns, dtype))).any()
