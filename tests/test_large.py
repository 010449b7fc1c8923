"""Large and ragged shapes, which take the threaded, staged and multi-stage kernels.

The data are small integers, so every order of summation gives the same result exactly.
"""

import numpy as np
import pytest
from helpers import (
    DTYPES,
    NAN,
    assert_close,
    assert_equal,
    cases,
    contiguous,
    expanded,
    make,
    small_integers,
    stepped,
    transposed,
    values,
    widely_stepped,
)

import nbgrad
from nbgrad.backends.cpu import matmul

LAYOUTS = (contiguous, transposed, stepped, widely_stepped, expanded)
# fmt: off
SHAPES = [
    (1025,), (70_001,), (300_007,),  # masked tails, threads, several stages
    (9001, 2), (5003, 3), (3001, 5), (1100, 17),  # rows narrower than a vector
    (2, 20_011), (3, 1031),  # rows longer than a tile
    (67, 131), (263, 515),  # staged transposes with ragged edges
    (9, 33, 65), (130, 1, 9, 11), (3, 5, 7, 2, 19),
]
# fmt: on
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def draw(rng, shape, dtype, layout, device):
    tensor = make(small_integers(rng, shape, dtype), dtype, layout, device)
    return tensor, values(tensor)


def pick(rng, options):
    return options[rng.integers(len(options))]


def some_dims(rng, ndim):
    return tuple(sorted(rng.choice(ndim, rng.integers(1, ndim + 1), replace=False).tolist()))


def broadcastable(rng, shape):
    return tuple(pick(rng, (1, size)) for size in shape[rng.integers(len(shape)) :])


@each_layout
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64", "complex64"])
def test_maps(dtype, layout, device, rng):
    for shape in SHAPES:
        x, a = draw(rng, shape, dtype, layout, device)
        y, b = draw(rng, shape, dtype, contiguous, device)
        assert_equal(y * x, b * a, shape)


def test_maps_over_random_broadcasts(device, rng):
    for shape in SHAPES * 3:
        x, a = draw(rng, shape, "float32", pick(rng, LAYOUTS), device)
        y, b = draw(rng, broadcastable(rng, shape), "int16", pick(rng, LAYOUTS), device)
        assert_equal(x - y, a - b, (shape, x.stride(), y.shape, y.stride()))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_transposed_compared_and_summed(dtype, device, rng):
    x, a = draw(rng, (131, 277), dtype, transposed, device)
    assert_equal(x.contiguous(), a)
    assert_equal(nbgrad.where(x != 0, x, x.flip(0)), np.where(a != 0, a, a[::-1]))
    for dim in (0, 1):
        assert_equal(x[:60, :60].sum(dim), a[:60, :60].sum(dim))


@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
@pytest.mark.parametrize("step", [1, 2, 3])
def test_writes_touch_only_their_own_elements(dtype, step, device, rng):
    for rows, columns in [(1, 70_001), (3001, 3), (1100, 17), (131, 259)]:
        whole, expected = draw(rng, (rows + 2, columns * step + 3), dtype, contiguous, device)
        y, b = draw(rng, (rows, columns), dtype, pick(rng, (contiguous, transposed)), device)
        window = np.s_[1:-1, 2 : 2 + columns * step : step]
        whole[window].add_(y)
        expected[window] += b
        assert_equal(whole, expected, (rows, columns))


def test_rare_paths_inside_large_maps(device, rng):
    a = rng.standard_normal(40_003)
    a[rng.choice(a.size, 300)] = rng.choice([1e22, -1e300, NAN, np.inf, 5e-324], 300)
    with np.errstate(all="ignore"):
        for name in ("sin", "exp", "tanh"):
            assert_close(getattr(make(a, device=device), name)(), getattr(np, name)(a), name)


def test_masked_lanes_do_not_divide_by_zero(device):
    for length in (1, 3, 1025, 70_001):
        divisors = nbgrad.zeros(2 * length + 64, dtype=nbgrad.int32, device=device)
        divisors[: 2 * length : 2] = 2
        assert_equal(7 // divisors[: 2 * length : 2], np.full(length, 3))


@each_layout
@cases(
    "case",
    {
        "sum-float32": ("sum", "float32"),
        "sum-int8": ("sum", "int8"),
        "sum-complex128": ("sum", "complex128"),
        "amax-float64": ("amax", "float64"),
        "amin-int16": ("amin", "int16"),
    },
)
def test_reductions(case, layout, device, rng):
    name, dtype = case
    for shape in SHAPES:
        a = small_integers(rng, shape, dtype)
        a.flat[rng.choice(a.size, 2)] = 99, -99  # so that no extreme is found everywhere
        x = make(a, dtype, layout, device)
        for dims in {some_dims(rng, len(shape)) for _ in range(3)}:
            assert_equal(getattr(x, name)(dims), getattr(np, name)(values(x), dims), (shape, dims))


@pytest.mark.parametrize("layout", [contiguous, transposed, stepped])
@pytest.mark.parametrize("nans", [0, 5])
def test_positions_of_extremes_are_the_first(layout, nans, device, rng):
    for shape in SHAPES:
        a = rng.integers(0, 500, shape).astype(np.float32)
        a.flat[rng.choice(a.size, nans)] = NAN
        x, dim = make(a, None, layout, device), int(rng.integers(len(shape)))
        assert_equal(x.argmin(), a.argmin(), shape)
        largest, position = x.max(dim)
        assert_equal(largest, a.max(dim), (shape, dim))
        assert_equal(position, a.argmax(dim), (shape, dim))


def test_one_element_decides_any_and_all(device, rng):
    for shape in SHAPES:
        for position in (0, int(rng.integers(np.prod(shape))), -1):
            a = np.zeros(shape, bool)
            a.flat[position] = True
            x = make(a, device=device)
            assert x.any() and not (~x).all() and x.count_nonzero() == 1
            assert_equal(x.any(0), a.any(0), shape)


def test_composite_reductions(device, rng):
    for shape in [(70_001,), (5003, 3), (263, 515), (9, 33, 65)]:
        a = rng.standard_normal(shape) + 3
        x = make(a, device=device)
        for dim in range(len(shape)):
            assert_close(x.mean(dim), a.mean(dim))
            assert_close(x.var(dim), a.var(dim, ddof=1))
            assert_close(x.norm(dim=dim), np.linalg.norm(a, axis=dim))
            assert_close(x.softmax(dim), np.exp(a) / np.exp(a).sum(dim, keepdims=True))
            assert_close(x.logsumexp(dim), np.log(np.exp(a).sum(dim)))


@pytest.mark.parametrize("layout", [contiguous, transposed, stepped])
@pytest.mark.parametrize("dtype", ["float32", "int16", "complex128"])
def test_scans(dtype, layout, device, rng):
    for shape in SHAPES:
        x, a = draw(rng, shape, dtype, layout, device)
        for dim in {0, len(shape) // 2, len(shape) - 1}:
            assert_equal(x.cumsum(dim), a.cumsum(dim), (shape, dim))


def test_products_of_signs(device, rng):
    for shape in SHAPES:
        a = rng.choice([-1.0, 1.0], shape)
        for dim in (0, -1):
            assert_equal(make(a, device=device).cumprod(dim), a.cumprod(dim), (shape, dim))
            assert_equal(make(a, device=device).prod(dim), a.prod(dim), (shape, dim))


def test_gradients_of_scans_and_extremes(device, rng):
    for shape in SHAPES:
        x, a = draw(rng, shape, "float64", contiguous, device)
        g, weights = draw(rng, shape, "float64", contiguous, device)
        dim = int(rng.integers(len(shape)))
        (got,) = nbgrad.autograd.grad(x.requires_grad_().cumsum(dim), x, g)
        assert_equal(got, np.flip(np.flip(weights, dim).cumsum(dim), dim), (shape, dim))
        (got,) = nbgrad.autograd.grad(x.amax(dim).sum(), x)
        ties = a == a.max(dim, keepdims=True)
        assert_close(got, ties / ties.sum(dim, keepdims=True), (shape, dim))


def scatterings(rng, dtype, layout, device):
    """A target, a source and an index with repeats, each with its form in NumPy, and a dim."""
    for shape in SHAPES:
        target, source = (draw(rng, shape, dtype, layout, device) for _ in "ab")
        dim = int(rng.integers(len(shape)))
        at = rng.integers(shape[dim], size=shape)
        positions = list(np.indices(shape, sparse=True))
        positions[dim] = at
        yield target, source, (make(at, None, layout, device), tuple(positions)), dim


@pytest.mark.parametrize("layout", [contiguous, transposed, stepped])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_gathers_and_scatters(dtype, layout, device, rng):
    for (x, a), (y, b), (index, positions), dim in scatterings(rng, dtype, layout, device):
        added, replaced = a.copy(), a.copy()
        np.add.at(added, positions, b)
        replaced[positions] = b[positions]  # all writes to one place agree, so any may stay
        assert_equal(x.gather(dim, index), a[positions], (a.shape, dim))
        assert_equal(x.scatter_add(dim, index, y), added, (a.shape, dim))
        source = make(b[positions], dtype, layout, device)
        assert_equal(x.scatter(dim, index, source), replaced, (a.shape, dim))


@pytest.mark.host
@pytest.mark.parametrize("layout", [contiguous, transposed, stepped])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_the_last_of_several_writes_stays(dtype, layout, device, rng):
    for (x, a), (y, b), (index, positions), dim in scatterings(rng, dtype, layout, device):
        a[positions] = b
        assert_equal(x.scatter(dim, index, y), a, (a.shape, dim))


def test_scatters_that_all_land_on_one_element(device):
    for length in (4, 70_001):
        x, ones = nbgrad.zeros(3, device=device), nbgrad.ones(length, device=device)
        index = nbgrad.tensor([1], device=device).expand(length)
        assert x.index_add(0, index, ones).tolist() == [0, length, 0]
        x.requires_grad_()[index].backward(ones)
        assert x.grad.tolist() == [0, length, 0]


@pytest.mark.parametrize("layout", [contiguous, transposed])
def test_selections_and_their_gradients(layout, device, rng):
    for shape in SHAPES:
        x, a = draw(rng, shape, "float32", layout, device)
        dim = int(rng.integers(len(shape)))
        at = rng.integers(shape[dim], size=shape[dim] + 3)
        selected = x.requires_grad_().index_select(dim, make(at, device=device))
        assert_equal(selected, a.take(at, dim), (shape, dim))
        g, weights = draw(rng, tuple(selected.shape), "float32", layout, device)
        expected = np.zeros_like(a)
        np.add.at(expected, (slice(None),) * dim + (at,), weights)
        assert_equal(nbgrad.autograd.grad(selected, x, g)[0], expected, (shape, dim))
        assert_equal(x.nonzero(), np.argwhere(a), shape)
        assert_equal(x[x > 0], a[a > 0], shape)


@pytest.mark.parametrize("layout", [contiguous, transposed])
def test_rearrangements(layout, device, rng):
    for shape in SHAPES:
        x, a = draw(rng, shape, "float32", layout, device)
        dim, dims = int(rng.integers(len(shape))), some_dims(rng, len(shape))
        assert_equal(x.flip(dims), np.flip(a, dims), (shape, dims))
        assert_equal(x.roll(37, dim), np.roll(a, 37, dim), (shape, dim))
        assert_equal(nbgrad.cat([x, -x, x], dim), np.concatenate([a, -a, a], dim), (shape, dim))
        assert_equal(nbgrad.stack([x, -x], -1), np.stack([a, -a], -1), shape)
        if len(shape) > 1:
            assert_equal(x.tril(1), np.tril(a, 1), shape)


def test_gradients_are_summed_over_broadcasts(device, rng):
    def summed_to(array, shape):
        array = array.sum(tuple(range(array.ndim - len(shape))))
        return array.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)

    for shape in SHAPES * 2:
        x, a = draw(rng, broadcastable(rng, shape), "float32", contiguous, device)
        y, b = draw(rng, shape, "float32", pick(rng, LAYOUTS[:3]), device)
        g, weights = draw(rng, shape, "float32", pick(rng, LAYOUTS), device)
        (x.requires_grad_() * y.requires_grad_()).backward(g)
        assert_equal(x.grad, summed_to(weights * b, a.shape), (shape, a.shape))
        assert_equal(y.grad, weights * a, (shape, a.shape))


# Rows, depth and columns: every panel width, ragged panels, and depths past one packing.
# fmt: off
PRODUCTS = [
    (1, 300, 70), (70, 300, 1), (7, 1, 9), (5, 3, 2), (13, 129, 8), (9, 40, 16), (33, 17, 31),
    (50, 257, 48), (6, 128, 64), (97, 130, 127), (401, 65, 10), (3, 1000, 200), (390, 33, 260),
]
# fmt: on


@pytest.mark.parametrize("right_layout", [contiguous, transposed, stepped, expanded])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int8", "float16", "complex64"])
def test_matrix_products(dtype, right_layout, device, rng):
    for rows, depth, columns in PRODUCTS:
        x, a = draw(rng, (rows, depth), dtype, pick(rng, LAYOUTS), device)
        y, b = draw(rng, (depth, columns), dtype, right_layout, device)
        wide = complex if dtype == "complex64" else np.int64
        expected = (a.astype(wide) @ b.astype(wide)).astype(dtype)
        assert_equal(x @ y, expected, (rows, depth, columns, x.stride()))


@pytest.mark.parametrize("dtype", ["float32", "int32", "complex128"])
def test_batched_products(dtype, device, rng):
    batches = [((5,), (5,)), ((3, 1), (4,)), ((), (2, 3)), ((2, 3), ()), ((2, 1, 3), (1, 2, 1))]
    for left, right in [*batches, ((301,), (301,))]:
        for rows, depth, columns in [(2, 3, 4), (19, 35, 21), (1, 40, 33)]:
            x, a = draw(rng, (*left, rows, depth), dtype, pick(rng, LAYOUTS), device)
            y, b = draw(rng, (*right, depth, columns), dtype, pick(rng, LAYOUTS), device)
            assert_equal(x @ y, a @ b, (x.shape, x.stride(), y.shape, y.stride()))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_affine_products_and_their_gradients(dtype, device, rng):
    for rows, depth, columns in PRODUCTS:
        shapes = (columns,), (rows, depth), (depth, columns), (rows, columns)
        (bias, c), (x, a), (y, b), (g, weights) = (
            draw(rng, shape, dtype, pick(rng, LAYOUTS[:2]), device) for shape in shapes
        )
        result = nbgrad.addmm(*(each.requires_grad_() for each in (bias, x, y)))
        assert_equal(result, c + a @ b)
        result.backward(g)
        assert_equal(bias.grad, weights.sum(0))
        assert_equal(x.grad, weights @ b.conj().T)
        assert_equal(y.grad, a.conj().T @ weights)


@pytest.mark.parametrize("layouts", [(contiguous, transposed), (transposed, contiguous)])
def test_real_products_on_blas(layouts, device, rng, monkeypatch):
    monkeypatch.setattr(matmul, "BLAS_FROM", 2**30)  # the true size would take seconds
    x, a = draw(rng, (1031, 1040), "float32", layouts[0], device)
    y, b = draw(rng, (1040, 1027), "float32", layouts[1], device)
    assert_equal(x @ y, a @ b)


@cases(
    "compute",
    {
        "map": lambda x: (x.t() * 3).tanh(),
        "sum": lambda x: x.sum(),
        "columns": lambda x: x.sum(0),
        "var": lambda x: x.var(1),
        "scan": lambda x: x.flatten().cumsum(0),
        "product": lambda x: x @ x.t(),
        "complex product": lambda x: (x * (1 + 2j)) @ (x.t() * 1j),
        "index_add": lambda x: x.index_add(0, nbgrad.arange(len(x)) % 7, x),
        "random": lambda x: nbgrad.randn(x.shape, generator=nbgrad.Generator()),
    },
)
@pytest.mark.host
def test_results_do_not_depend_on_the_thread_count(compute, rng):
    x, results = make(rng.standard_normal((517, 613)), "float32"), set()
    for count in (1, 2, 5):
        nbgrad.set_num_threads(count)
        assert nbgrad.get_num_threads() == count
        results.add(values(compute(x)).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64", "complex64"])
def test_reversed_rows(dtype, device, rng):
    for shape in ((37, 131), (700, 3), (5003,)):
        x, array = draw(rng, shape, dtype, contiguous, device)
        assert_equal(x.flip(-1), array[..., ::-1])


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("columns", [2, 3, 7])
def test_short_rows_share_a_vector(dtype, columns, device, rng):
    (x, whole), (r, per_row), (c, per_column) = (
        draw(rng, shape, dtype, contiguous, device)
        for shape in ((3, 4099, columns), (4099, 1), (3, 1, columns))
    )
    assert_equal(x.addcmul(r, c, value=2), whole + 2 * per_row * per_column)
    assert_equal(r > c, per_row > per_column)
    assert_equal(x[:, 1:].sub_(r[1:]), whole[:, 1:] - per_row[1:])
    assert_equal(x[:, 0], whole[:, 0])


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_scatters_that_pick_places_often_lose_nothing(dim, rng):
    source, places = rng.integers(9, size=(40, 50, 300)), rng.integers(3, size=(40, 50, 300))
    for picks in (places, places.take([0], dim - 1).take([0], dim - 2)):
        expected, at = np.zeros_like(source), list(np.indices(source.shape))
        at[dim] = picks
        np.add.at(expected, tuple(at), source)
        total, addend, index = map(nbgrad.tensor, (np.zeros_like(source), source, picks))
        if picks is places:
            assert total.scatter_add(dim, index, addend).tolist() == expected.tolist()
        else:
            assert total.index_add(dim, index.view(-1), addend).tolist() == expected.tolist()


@pytest.mark.host
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_results_that_bypass_the_cache_are_whole(dtype, rng):
    """Rows of an odd length start at every alignment."""
    columns = 4099
    x = rng.integers(99, size=((36 << 20) // np.dtype(dtype).itemsize // columns, columns))
    x, row = x.astype(dtype), np.arange(columns, dtype=dtype)
    np.testing.assert_array_equal((nbgrad.from_numpy(x) + nbgrad.from_numpy(row)).numpy(), x + row)
    np.testing.assert_array_equal((nbgrad.from_numpy(x) * 3).numpy(), x * 3)


@pytest.mark.parametrize("shape", [(3, 150_000), (3000, 100)])
def test_sorts_keys_that_differ_only_in_their_last_bits(shape, rng):
    x = rng.choice([-1e300, 1.0, 2.0, 1e300], shape) * (1 + rng.integers(9, size=shape) * 2.0**-52)
    expected, tensor = x.argsort(kind="stable"), nbgrad.tensor(x)
    assert tensor.argsort().tolist() == expected.tolist()
    assert tensor.topk(40, largest=False).indices.tolist() == expected[:, :40].tolist()
