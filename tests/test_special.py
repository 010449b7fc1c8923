"""The special functions where they are hard: tails, poles, zeros and high orders."""

import math

import mpmath
import numpy as np
import pytest
import scipy.special
from helpers import (
    INF,
    NAN,
    assert_close,
    assert_equal,
    cases,
    double,
    leaf,
    make,
    values,
)

import nbgrad
from nbgrad import special

both_widths = pytest.mark.parametrize("dtype", ["float32", "float64"])


def assert_accurate(function, exact, x, dtype, epsilons, floor=0.0):
    """The error is relative to the result, or to ``floor`` if that is larger."""
    x = np.asarray(x, dtype)
    with mpmath.workprec(120):
        want = np.array([float(exact(mpmath.mpf(each))) for each in x.tolist()])
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(
        values(function(make(x))), want, epsilons * eps, epsilons * eps * floor
    )


@both_widths
def test_digamma_keeps_its_accuracy_beside_its_zero(dtype, rng):
    around = 1.4616321449683623 + rng.normal(size=50) * 10 ** rng.uniform(-9, -1, 50)
    x = [*around, *10 ** rng.uniform(-20, 20, 100), *rng.uniform(0, 12, 200)]
    assert_accurate(nbgrad.digamma, mpmath.digamma, x, dtype, 4)
    assert_accurate(nbgrad.digamma, mpmath.digamma, rng.uniform(-9, 0, 100), dtype, 4, floor=4)


@both_widths
@pytest.mark.parametrize("n", [1, 2, 9])
def test_polygamma_on_both_sides_of_zero(n, dtype, rng):
    x = [*10 ** rng.uniform(-2, 3, 100), *(rng.integers(-9, 0, 50) + rng.uniform(0.02, 0.4, 50))]
    assert_accurate(lambda x: x.polygamma(n), lambda x: mpmath.psi(n, x), x, dtype, 4 * (n + 1))


def test_poles():
    x = double([0.0, -0.0, -3.0, INF, NAN])
    assert_equal(x.digamma(), [-INF, INF, NAN, INF, NAN])
    assert_equal(x.lgamma(), [INF, INF, INF, INF, NAN])
    assert_equal(x.polygamma(1), [INF, INF, INF, 0, NAN])
    assert_equal(x[2:].polygamma(2), [-INF, 0, NAN])


def test_each_derivative_of_lgamma_is_the_next_polygamma():
    x = leaf([0.3, 2.5, -1.25])
    y = x.lgamma()
    for n in range(4):
        (y,) = nbgrad.autograd.grad(y.sum(), x, create_graph=True)
        assert_equal(y, x.polygamma(n))


@both_widths
def test_normal_distribution_in_its_tails(dtype, rng):
    x = [*-(10 ** rng.uniform(-3, 8, 100)), *rng.uniform(0, 2, 50)]
    assert_accurate(special.log_ndtr, lambda x: mpmath.log(mpmath.ncdf(x)), x, dtype, 8)
    p = make(10 ** rng.uniform(math.log10(np.finfo(dtype).tiny), 0, 200), dtype)
    assert_close(special.ndtri(p), scipy.special.ndtri(values(p).astype(float)))
    assert_equal(special.ndtri(make([0, 0.5, 1, 2.0], dtype)), [-INF, 0, INF, NAN])
    assert_equal(special.log_ndtr(make([-INF, INF], dtype)), [-INF, 0])


def test_log_ndtr_has_a_slope_far_from_zero():
    x = nbgrad.tensor([-1e6, 40.0], requires_grad=True)
    special.log_ndtr(x).sum().backward()
    assert_close(x.grad, [1e6, 0])


def test_zero_weights_hide_logarithms():
    x, y = leaf([0.0, 0.0, 0.0]), double([0.0, -1.0, NAN])
    assert_equal(nbgrad.xlogy(x, y), [0, 0, NAN])
    assert_equal(special.xlog1py(x, y), [0, 0, NAN])
    assert_equal(nbgrad.autograd.grad(nbgrad.xlogy(x, y)[:2].sum(), x)[0][:2], [0, 0])
    assert_equal(special.entr(y), [0, -INF, NAN])


@cases(
    "names",
    {
        alias: (alias, name)
        for alias, name in [
            ("gammaln", "lgamma"),
            ("psi", "digamma"),
            ("expit", "sigmoid"),
            ("multigammaln", "mvlgamma"),
        ]
    },
)
def test_scipys_names(names):
    assert getattr(special, names[0]) is getattr(nbgrad, names[1])


@pytest.mark.parametrize("n", [-1, 171])
def test_impossible_orders_are_refused(n):
    with pytest.raises(RuntimeError, match=f"polygamma.*{n}"):
        nbgrad.polygamma(n, nbgrad.ones(2))
