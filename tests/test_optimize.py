"""`Objective` under SciPy's optimisers, and the example that uses it."""

import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, double, leaf
from scipy import optimize
from scipy.special import gammaln

import nbgrad
from nbgrad.optimize import Objective

POINT = np.array([0.5, 1.5, -0.3])


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_derivatives_are_scipys_and_each_is_traced_once(traces):
    f = Objective(rosenbrock, fullgraph=True)
    for x in (POINT, POINT[::-1]):
        assert type(f.fun(x)) is float
        assert_close(f.fun(x), optimize.rosen(x))
        assert_close(f.jac(x), optimize.rosen_der(x))
        assert_close(f.hess(x), optimize.rosen_hess(x))
        assert_close(f.hessp(x, POINT), optimize.rosen_hess_prod(x, POINT))
    assert len(traces) == 4


@pytest.mark.parametrize(
    ("method", "second"),
    [("L-BFGS-B", None), ("BFGS", None), ("trust-exact", "hess"), ("Newton-CG", "hessp")],
)
def test_minimize(method, second):
    f = Objective(rosenbrock)
    options = {second: getattr(f, second)} if second else {}
    found = optimize.minimize(
        f.fun, [1.2, 0.8, 1.1], jac=f.jac, method=method, tol=1e-10, **options
    )
    np.testing.assert_allclose(found.x, 1, atol=1e-5)


@pytest.mark.parametrize(
    "count", [2, 10_000]
)  # reverse mode; forward, and too large for a constant
def test_least_squares(count, traces):
    def residuals(p, t, *, y):
        return p[0] * np.exp(-p[1] * t) - y

    f, t = Objective(residuals, fullgraph=True), np.linspace(0, 1, count)
    found = optimize.least_squares(
        f.fun, [1, 1], f.jac, args=(t,), kwargs={"y": 3 * np.exp(-2 * t)}, loss="soft_l1"
    )
    np.testing.assert_allclose(found.x, [3, 2], rtol=1e-6)
    assert len(traces) == 2


def test_what_the_function_reads_may_change():
    scale, weight, shift = [2.0], leaf(1.0), np.zeros(3)
    f = Objective(lambda x: scale[0] * weight * gammaln(x + shift).sum(), fullgraph=True)
    assert_close(f.fun([3, 3, 3]), 6 * np.log(2))
    scale[0], shift[:] = 1.0, 1
    weight.data.mul_(5)
    assert_close(f.fun([3, 3, 3]), 15 * np.log(6))
    assert weight.grad is None


def test_results_are_scipys_to_keep():
    f = Objective(lambda x: x.sum(), dtype=nbgrad.float32)
    for result, expected in (
        (lambda: f.jac(POINT), np.ones(3)),
        (lambda: f.hess(POINT), np.zeros((3, 3))),
    ):
        result()[:] = 7
        np.testing.assert_array_equal(result(), expected, strict=True)


def test_a_function_with_only_a_backward_and_a_branch():
    class Square(nbgrad.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            return 2 * g * ctx.saved_tensors[0]

    f = Objective(lambda x: Square.apply(x).sum() * (1 if x[0] > 0 else -1), forward_mode=False)
    for sign in (1, -1):
        assert_close(f.hess(sign * POINT), sign * 2 * np.eye(3))
        assert_close(f.hessp(sign * POINT, POINT), sign * 2 * POINT)


def test_bad_input():
    with pytest.raises(TypeError, match="must return a real floating point tensor, not list"):
        Objective(lambda x: [x[0], x[1]]).fun(POINT)
    with pytest.raises(ValueError, match="one loss, but the function gave 3"):
        Objective(lambda x: x).hess(POINT)
    with pytest.raises(ValueError, match="p has shape"):
        Objective(rosenbrock).hessp(POINT, POINT[:2])
    with pytest.raises(TypeError, match="real points"):
        Objective(rosenbrock).fun(POINT * 1j)
    with pytest.raises(TypeError, match="floating point dtype"):
        Objective(rosenbrock, dtype=nbgrad.int64)
    with pytest.raises(TypeError, match="needs a function"):
        Objective(double(1.0))


def test_the_example_has_the_errors_of_fishers_information(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "likelihood.py"))
    counts_at, truth = example["expected_counts"], example["TRUTH"]
    estimates, covariance = example["fit"](counts_at(truth))  # with no noise, both are exact
    slopes = np.array([counts_at(truth + 1e-20j * h).imag * 1e20 for h in np.eye(5)])
    np.testing.assert_allclose(estimates, truth, rtol=1e-5)
    information = slopes / counts_at(truth) @ slopes.T
    np.testing.assert_allclose(covariance @ information, np.eye(5), atol=1e-4)

    monkeypatch.setattr(sys, "argv", ["likelihood.py", "--plot", str(tmp_path / "fit.png")])
    example["main"]()
    assert capsys.readouterr().out.count("+-") == 5
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.host
def test_a_tensor_may_be_the_starting_point():
    f, start, t = Objective(lambda p: p - 3), double([1.0, 2.0]), np.arange(3.0)
    for method in ("trf", "lm"):
        assert_close(optimize.least_squares(f.fun, start, f.jac, method=method).x, np.full(2, 3.0))
    found, _ = optimize.curve_fit(lambda t, a, b: a * t + b, t, [1, 3.5, 5], start)
    np.testing.assert_allclose(found, [2, 7 / 6], rtol=1e-6)
    assert start.tolist() == [1, 2] and np.atleast_1d(start) is start


def test_narrow_data_does_not_round_the_parameters():
    f = Objective(lambda p, t: p[0] * t)
    assert f.fun([1 / 3], np.ones(2, "float32")).tolist() == [1 / 3, 1 / 3]


def test_a_table_keeps_its_labels():
    table = pytest.importorskip("pandas").DataFrame([[1.0, 2.0], [3.0, 4.0]])
    f = Objective(lambda p, table: p[0] * table[0])
    assert f.jac([1], table).tolist() == [[1], [3]]
    table.loc[1, 0] = 5
    assert f.jac([1], table).tolist() == [[1], [5]]


def test_a_function_of_math_does_not_lose_the_gradient():
    f = Objective(lambda p: p[1] * math.exp(p[0]))
    assert f.fun([0, 2]) == 2
    for derivative in (f.jac, f.hess):
        with pytest.raises(TypeError, match="would lose the gradient"):
            derivative([0, 2])
    assert float(leaf(1.0)) == 1
