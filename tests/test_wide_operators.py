"""Sorting, searching, contractions and their kin, beyond the operator table's samples."""

import numpy as np
import pytest
import scipy.signal
import scipy.stats
from helpers import (
    INF,
    NAN,
    assert_close,
    assert_equal,
    cases,
    check_derivatives,
    double,
    leaf,
    make,
    outputs,
    values,
)

import nbgrad
from nbgrad import tensor

SHAPE = 3, 700  # more than the CPU back end hands straight to NumPy's stable sort
KEYS = {
    "float32": lambda rng: rng.normal(size=SHAPE).astype("float32"),
    "float64": lambda rng: rng.normal(size=SHAPE),
    "ties": lambda rng: rng.integers(-3, 4, SHAPE) * 0.5,
    "last bits apart": lambda rng: rng.choice([-1, 1], SHAPE) + rng.integers(0, 999, SHAPE) * 2e-16,
    "special": lambda rng: rng.choice([NAN, -NAN, INF, -INF, 0.0, -0.0, 1.0], SHAPE),
    "small integers": lambda rng: rng.integers(-9, 9, SHAPE),
    "any integers": lambda rng: rng.integers(-(2**63), 2**63 - 1, SHAPE),
    "uint8": lambda rng: rng.integers(0, 256, SHAPE).astype("uint8"),
}


@cases("draw", KEYS)
def test_long_rows_are_ranked_stably(draw, rng):
    keys = draw(rng)
    x, rising = make(keys), np.argsort(keys, kind="stable")
    falling = SHAPE[1] - 1 - np.argsort(keys[:, ::-1], kind="stable")[:, ::-1]
    assert_equal(x.argsort(), rising)
    assert_equal(x.argsort(descending=True), falling)
    assert_equal(x.topk(20).indices, falling[:, :20])
    assert_equal(x.t().kthvalue(300, 0).indices, rising[:, 299])


def test_nan_in_statistics():
    x = double([[3, NAN, 1, 2, NAN], [NAN] * 5, [4, 1, 3, 2, 5]])
    assert_equal(x.median(1).values, [NAN, NAN, 3])
    assert_equal(x.median(1).indices, [1, 0, 2])
    assert_equal(x.nanmedian(1).values, [2, NAN, 3])
    assert_equal(x.quantile(0.25, 1), [NAN, NAN, 2])
    assert_equal(x.nanquantile(0.25, 1), [1.5, NAN, 2])
    assert_equal(x.nansum(1), [6, 0, 15])
    assert_equal(x.nanmean(1), [2, NAN, 3])
    assert_equal(x.cummax(1).indices, [[0, 1, 1, 1, 4], [0, 1, 2, 3, 4], [0, 0, 0, 0, 4]])
    assert_equal(x[0].unique(), [1, 2, 3, NAN, NAN])


@pytest.mark.parametrize("length", [1, 2, 16, 17, 300])
@pytest.mark.parametrize("side", ["left", "right"])
def test_searching_tables_of_any_length(length, side, rng):
    tables = np.sort(rng.integers(0, length, (2, length))) * 1.0
    sought = np.array([[*range(-1, length + 1), INF, NAN]] * 2)
    want = [np.searchsorted(*pair, side) for pair in zip(tables, sought)]
    assert_equal(nbgrad.searchsorted(make(tables), make(sought), side=side), want)
    batched = nbgrad.vmap(lambda table: nbgrad.searchsorted(table, make(sought[0]), side=side))
    assert_equal(batched(make(tables)), want)


def test_unique_rows_of_any_width(rng):
    rows = rng.integers(0, 2, (60, 5))
    want = np.unique(rows, return_inverse=True, return_counts=True, axis=0)
    got = make(rows.T).unique(return_inverse=True, return_counts=True, dim=1)
    for ours, expected in zip((got[0].t(), *got[1:]), want):
        assert_equal(ours, expected)


def test_logcumsumexp_neither_overflows_nor_minds_masks():
    x = leaf([-INF, -INF, -2000.0, 1000.0, 1000.0])
    y = x.logcumsumexp(0)
    assert_close(y, [-INF, -INF, -2000, 1000, 1000 + np.log(2)])
    y[2:].sum().backward()
    assert_close(x.grad, [0, 0, 1, 1.5, 0.5])


def test_gradient_is_exact_for_a_parabola_on_an_uneven_grid():
    x = double([0, 1, 1.5, 4, 4.25])
    assert_close(nbgrad.gradient(x * x - x, spacing=[x], edge_order=2)[0], 2 * x - 1)


def test_scattered_products_are_differentiable_at_zeros():
    index = tensor([0, 0, 1, 1, 1, 2, 2])
    check_derivatives(
        lambda x, src: x.scatter_reduce(0, index, src, "prod"),
        [double([2, 3, 0]), double([0, -2, 0, 0, 5, 0, 0])],
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("iij,kj->ki", [(3, 3, 4), (2, 4)]),
        ("iii", [(3, 3, 3)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk->ik", [(3, 1), (4, 2)]),
        ("ij,jk->ki", [(3, 0), (0, 2)]),
        ("b a, A b", [(2, 3), (4, 2)]),
        (",i->i", [(), (3,)]),
        ("ab,bc,cd,de,ef,fg,ga->", [(2, 2)] * 7),
        ("ia,ja,ka->kij", [(2, 3), (4, 3), (5, 3)]),
    ],
)
def test_einsum_matches_numpy(equation, shapes, rng):
    arrays = [rng.normal(size=shape) for shape in shapes]
    assert_close(nbgrad.einsum(equation, *map(make, arrays)), np.einsum(equation, *arrays))


def test_einsum_takes_lists_of_subscripts():
    a, b = nbgrad.randn(2, 3, 4), nbgrad.randn(4, 5)
    assert_equal(nbgrad.einsum(a, [..., 30], b, [30, 1], [..., 1]), a @ b)


@pytest.mark.parametrize("count", [2, 6])
def test_einsum_multiplies_in_the_cheapest_order(count, monkeypatch):
    shapes, matmul = [], nbgrad.Tensor.matmul
    monkeypatch.setattr(
        nbgrad.Tensor, "matmul", lambda a, b: shapes.append(b.shape) or matmul(a, b)
    )
    terms = ["abcdefg"[i : i + 2] for i in range(count)]
    nbgrad.einsum(",".join([*terms, terms[-1][1]]), *[nbgrad.eye(9)] * count, nbgrad.ones(9))
    assert shapes == [(9, 1)] * count


def test_cdist_by_product_agrees_and_is_flat_at_zero(rng):
    x = leaf(rng.integers(-4, 5, (30, 6)).tolist())
    modes = "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"
    first, second = (nbgrad.cdist(x, x, compute_mode=mode) for mode in modes)
    assert_close(first, second)
    assert_close(*(nbgrad.autograd.grad(each.sum(), x)[0] for each in (first, second)))


def test_writes_through_a_complex_view_are_differentiated():
    def rotate(x, turn):
        pairs = x.clone()
        nbgrad.view_as_complex(pairs)[1:].mul_(nbgrad.polar(turn * 0 + 1, turn))
        return pairs

    check_derivatives(rotate, [double([[1, 2], [3, 4], [5, 6]]), double([0.3, 0.7])], order=1)


PICKS = [[0, 2, 2, 1]] * 3
CAPTURED = {
    "sort": lambda x: x.sort(0, True),
    "topk": lambda x: x.topk(2),
    "median": lambda x: (x.median(), *x.median(1)),
    "quantile": lambda x: x.quantile(0.3, 1),
    "searchsorted": lambda x: (x.sum(), nbgrad.bucketize(x * 2, x[0].detach().sort().values)),
    "scans": lambda x: (x.logcumsumexp(1).diff(), *x.cummax(0)),
    "einsum": lambda x: nbgrad.einsum("ij,kj,kl->il", x, x, x),
    "cdist": lambda x: nbgrad.cdist(x, x + 1),
    "scatter_reduce": lambda x: x.scatter_reduce(1, tensor(PICKS), x * x, "amax"),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x * 2),
    "special": lambda x: x.lgamma() + x.polygamma(2) + x.erfc().asinh() + x.exp().mvlgamma(1),
    "complex": lambda x: nbgrad.view_as_complex((x * 2).view(6, 2)).angle(),
}


@cases("function", CAPTURED)
def test_compiled_whole_with_gradients(function, rng):
    def step(x):
        results = outputs(function(x))
        return *results, *nbgrad.autograd.grad(results[0].square().sum(), x)

    compiled = nbgrad.compile(step, fullgraph=True)
    for _ in range(3):
        x = make(rng.normal(size=(3, 4))).requires_grad_()
        for ours, expected in zip(compiled(x), step(x), strict=True):
            assert_close(ours, expected)


BAD_CALLS = {
    "x.topk(5)": (RuntimeError, "k out of range"),
    "x.kthvalue(0)": (RuntimeError, "k out of range"),
    "x[:0].median(0)": (IndexError, "non-zero size"),
    "(x * 1j).sort()": (RuntimeError, "no order"),
    "x.quantile(1.01, interpolation='lower')": (RuntimeError, r"range \[0, 1\]"),
    "lib.searchsorted(x, x[0])": (RuntimeError, "all but the last"),
    "lib.searchsorted(x[0], x, sorter=lib.arange(4) + 1)": (RuntimeError, "out of bounds"),
    "lib.tensor([1, -1]).bincount()": (RuntimeError, "non-negative"),
    "x.masked_scatter_(x > 0, x[0] * 2)": (RuntimeError, "fewer than the mask"),
    "x.index_fill_(0, lib.tensor([0, 3]), 7)": (IndexError, "out of bounds"),
    "x.index_copy_(0, lib.tensor([0, 3]), x[:2] * 2)": (IndexError, "out of bounds"),
    "x.scatter_reduce_(0, x.long() * 3, x * 2, 'amax')": (RuntimeError, "out of bounds"),
    "lib.einsum('ij,ij', x, x.t())": (RuntimeError, "subscript i has size 4"),
    "lib.einsum('ii', x)": (RuntimeError, "subscript i has size 4"),
    "lib.einsum('ij->k', x)": (RuntimeError, "output subscript"),
    "lib.einsum('i.j', x)": (RuntimeError, "invalid subscripts"),
    "lib.einsum('ij,j', x)": (RuntimeError, "2 operands"),
    "lib.view_as_complex(x[:, 1:3])": (RuntimeError, "divisible by 2"),
    "x.exponential_(0)": (RuntimeError, "lambda > 0"),
}


@pytest.mark.parametrize("statement", BAD_CALLS)
def test_bad_input_is_named_and_changes_nothing(statement):
    x, (error, message) = nbgrad.ones(3, 4), BAD_CALLS[statement]
    with pytest.raises(error, match=message):
        eval(statement, {"lib": nbgrad, "x": x})
    assert_equal(x, np.ones((3, 4)))


def test_clip_in_place_is_clamp():
    assert_equal(nbgrad.clip_(tensor([-2, 0, 2]), -1, 1), [-1, 0, 1])


def test_factories():
    assert_close(nbgrad.logspace(-2, 2, 5), [0.01, 0.1, 1, 10, 100])
    assert_equal(nbgrad.logspace(0, 10, 11, 2, dtype=nbgrad.int64), 2 ** np.arange(11))
    assert_close(nbgrad.hann_window(8), scipy.signal.get_window("hann", 8))
    assert_close(nbgrad.hamming_window(8, periodic=False), np.hamming(8))
    assert_equal(nbgrad.tril_indices(3, 4, 1), np.tril_indices(3, 1, 4))
    assert_equal(nbgrad.triu_indices(4, 3, -1), np.triu_indices(4, -1, 3))
    assert nbgrad.scalar_tensor(2).dtype is nbgrad.float32
    made = nbgrad.ones(1, dtype=nbgrad.uint8).new([1, 2])
    assert (made.tolist(), made.dtype, made.is_signed()) == ([1, 2], nbgrad.uint8, False)


@pytest.mark.parametrize(
    ("name", "parameters", "distribution"),
    [
        ("exponential_", [4], scipy.stats.expon(0, 1 / 4)),
        ("cauchy_", [1, 3], scipy.stats.cauchy(1, 3)),
        ("log_normal_", [0.5, 2], scipy.stats.lognorm(2, 0, np.exp(0.5))),
    ],
)
def test_distributions(name, parameters, distribution):
    sample = getattr(nbgrad.empty(2000), name)(*parameters)
    assert scipy.stats.kstest(values(sample), distribution.cdf).pvalue > 1e-3


def test_sinc_is_smooth_at_zero():
    check_derivatives(nbgrad.sinc, [double([0.0, 1e-9, 0.019, 0.021])])
