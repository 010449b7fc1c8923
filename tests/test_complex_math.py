"""Complex functions: accuracy relative to the modulus, branch cuts, and real arguments."""

import itertools
import math

import mpmath
import numpy as np
import pytest
from kernel_runner import run_kernel

from nbgrad.kernels.complex_math import FUNCTIONS

TOLERANCE = 5  # in epsilons of the result's modulus
LENGTH = 1024  # every launch has one length, so that a function is compiled once
UNARY = sorted(FUNCTIONS.keys() - {"pow"})
IN_NUMPY = {"asin": np.arcsin, "acos": np.arccos, "atan": np.arctan}
# NumPy's own versions of these lose small results, or overflow on the way.
IN_MPMATH = {
    "expm1": mpmath.expm1,
    "log1p": mpmath.log1p,
    "sigmoid": lambda z: 1 / (1 + mpmath.exp(-z)),
}

pytestmark = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])


@pytest.fixture(autouse=True)
def quiet_and_precise():
    with np.errstate(all="ignore"), mpmath.workprec(120):
        yield


def evaluate(name, *columns):
    padded = (np.resize(column, LENGTH) for column in columns)
    return run_kernel(FUNCTIONS[name], *padded)[: len(columns[0])]


def reference(name, z):
    if name in IN_MPMATH:
        # mpmath has no signed zeros, so reflect the upper half-plane.
        upper = np.array(
            [complex(IN_MPMATH[name](mpmath.mpc(v.real, abs(v.imag)))) for v in z.tolist()]
        )
        return np.where(np.signbit(z.imag), upper.conj(), upper)
    return (IN_NUMPY.get(name) or getattr(np, name))(z.astype(np.clongdouble))


def assert_close(got, want, arguments, tolerance=TOLERANCE):
    limits, rounded = np.finfo(got.dtype), want.astype(got.dtype)
    finite = np.isfinite(rounded)
    scale = np.maximum(abs(want / 2), limits.tiny)  # halved, as a modulus may overflow
    error = abs(got / 2 - want / 2) / scale / limits.eps
    wrong = np.where(finite, ~(error <= tolerance), ~np.isinf(got))
    assert not wrong.any(), list(zip(arguments[wrong], got[wrong], want[wrong], error[wrong]))[:5]


def grid(values, dtype):
    signed = [sign * float(value) for value in values for sign in (1, -1)]
    return np.array([complex(*pair) for pair in itertools.product(signed, signed)], dtype)


def scattered(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)

    def between(low, high):
        real, imag = rng.choice([-1, 1], (2, 128)) * 2 ** rng.uniform(low, high, (2, 128))
        return real + 1j * imag

    everywhere = between(limits.minexp - limits.nmant, limits.maxexp)
    around = [centre + between(-30, 0) for centre in (0, 1, -1, 1j, math.pi * 1j)]
    return np.concatenate([everywhere, between(-2, 2), between(-5, 7), *around]).astype(dtype)


@pytest.mark.parametrize("name", UNARY)
def test_accuracy(name, dtype):
    z = scattered(dtype)
    assert_close(evaluate(name, z), reference(name, z), z)


@pytest.mark.parametrize("name", UNARY)
def test_branch_cuts_and_extremes(name, dtype):
    limits = np.finfo(dtype)
    overflow = math.log(limits.max)
    extremes = [limits.smallest_subnormal, limits.tiny, overflow + 0.2, overflow + 0.9, limits.max]
    z = grid([0, 1e-20, 0.5, 0.8, 1, 2, 25, 1e20, *extremes], dtype)
    assert_close(evaluate(name, z), reference(name, z), z)


@pytest.mark.parametrize("name", sorted(set(UNARY) - IN_MPMATH.keys()))
def test_zeros_have_numpys_signs(name, dtype):
    z = grid([0, 0.5, 2], dtype)
    z = z[(z.real == 0) | (z.imag == 0)]
    real = np.finfo(dtype).dtype
    got, want = evaluate(name, z).view(real), reference(name, z).astype(dtype).view(real)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(want))


@pytest.mark.parametrize("name", UNARY)
def test_real_arguments_stay_real(name, dtype):
    x = np.array([-math.inf, -1e30, -800, -3, -1, -0.3, 0, 0.3, 1, 3, 800, 1e30, math.inf])
    x = x.astype(np.finfo(dtype).dtype)
    function = {**IN_NUMPY, "sigmoid": lambda v: 1 / (1 + np.exp(-v))}.get(name)
    want = (function or getattr(np, name))(x)
    defined = ~np.isnan(want)
    got = evaluate(name, x[defined].astype(dtype))
    np.testing.assert_array_equal(got.imag, 0)
    np.testing.assert_allclose(got.real, want[defined], rtol=TOLERANCE * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", UNARY)
def test_nan_propagates(name, dtype):
    z = np.array([complex(math.nan, 1), complex(1, math.nan), complex(math.nan, math.nan)], dtype)
    assert np.isnan(evaluate(name, z)).all()


def test_pow_accuracy(dtype):
    rng = np.random.default_rng(0)
    base, exponent = (3 * rng.normal(size=(2, 500)) + 3j * rng.normal(size=(2, 500))).astype(dtype)
    want = np.array(
        [complex(mpmath.power(*pair)) for pair in zip(base.tolist(), exponent.tolist())]
    )
    # With no wider type to work in, the error grows with the logarithm of the result, as NumPy's.
    condition = 1 + abs(exponent * np.log(base)) if dtype is np.complex128 else 1
    assert_close(evaluate("pow", base, exponent), want, base, TOLERANCE * condition)


def test_pow_exact_cases(dtype):
    cases = [
        (0, 0, 1),
        (0, 2.5, 0),
        (0, 2 + 1j, 0),
        (3 - 4j, 0, 1),
        (math.nan, 0, 1),
        (-2, 3, -8),
        (-2, -2, 0.25),
        (9, 0.5, 3),
        (math.inf, 2, math.inf),
    ]
    base, exponent, want = np.array(cases, dtype).T
    np.testing.assert_array_equal(evaluate("pow", base, exponent), want)


def test_pow_follows_the_cut_of_log(dtype):
    base = np.array([complex(-4, 0.0), complex(-4, -0.0)], dtype)
    assert_close(evaluate("pow", base, np.full(2, 0.5, dtype)), np.array([2j, -2j]), base)
