"""Each kind of CUDA kernel against the CPU, on random shapes and layouts.

Sizes follow the device's geometry, so the simulator and a real GPU take the same paths.
"""

import math

import numpy as np
import pytest
from helpers import (
    DTYPES,
    assert_close,
    assert_equal,
    contiguous,
    expanded,
    make,
    small_integers,
    stepped,
    transposed,
    values,
)

import nbgrad
from nbgrad.backends.cuda.discovery import gpu_at
from nbgrad.graph.plans import clear_plans
from nbgrad.kernels.cuda import schedule
from nbgrad.primitives.rows import argsort_rows

pytestmark = pytest.mark.host


def shifted(array):
    """Contiguous, but off the alignment that vectors need."""
    flat = np.concatenate([np.ones(1, array.dtype), array.ravel()])
    return flat, lambda tensor: tensor[1:].view(array.shape)


LAYOUTS = (contiguous, shifted, transposed, stepped, expanded)
SAMPLE_DTYPES = ("bool", "int8", "float16", "float32", "float64", "complex64", "complex128")


@pytest.fixture
def geometry(gpu):
    return gpu_at(nbgrad.device(gpu)).geometry


@pytest.fixture
def trials(geometry):
    return range(40 if geometry.warp == 32 else 4)


@pytest.fixture(params=["narrow", "wide"])
def index_width(request, monkeypatch):
    """Both the usual 32-bit indices, and those of huge tensors."""
    if request.param == "wide":
        monkeypatch.setattr(schedule, "NARROW_BELOW", 0)
    clear_plans()
    yield
    clear_plans()


def draw_shape(rng, geometry, ndim=None):
    """Up to three dimensions of very unequal lengths, often multiples of a vector's."""
    ndim = ndim or rng.integers(1, 4)
    budget = math.log(geometry.small * rng.choice([0.5, 4, 30]))
    sizes = np.exp(rng.dirichlet([0.7] * ndim) * budget).astype(int)
    return tuple(int(size + -size % rng.choice([1, 1, 4, 16])) for size in sizes)


def agree(gpu, function, *arguments):
    """``function`` of tensors made from (array, dtype, layout), on both devices."""
    got, expected = (function(*(make(*each, on) for each in arguments)) for on in (gpu, "cpu"))
    note = [(array.shape, dtype, layout.__name__) for array, dtype, layout in arguments]
    assert str(got.device) == gpu
    assert got.dtype is expected.dtype
    assert_equal(got, expected, note)


def drawn(rng, shape, dtype, layouts=LAYOUTS):
    return small_integers(rng, shape, dtype), dtype, layouts[rng.integers(len(layouts))]


@pytest.mark.parametrize("dtype", SAMPLE_DTYPES)
def test_maps(dtype, gpu, geometry, trials, rng, index_width):
    for _ in trials:
        shape = draw_shape(rng, geometry)
        other = tuple(size if rng.random() < 0.8 else 1 for size in shape)
        agree(gpu, lambda a, b: a * b + a, drawn(rng, shape, dtype), drawn(rng, other, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_vectors_and_their_tail(dtype, gpu, geometry, rng):
    for layout in (contiguous, shifted):
        argument = drawn(rng, (4 * geometry.small + 3,), dtype, [layout])
        agree(gpu, lambda a: a.flip(0).clone().add_(a), argument)
        agree(gpu, lambda a: a != 1, argument)


@pytest.mark.parametrize("dtype", SAMPLE_DTYPES)
def test_tiled_transposes(dtype, gpu, geometry, rng, index_width):
    shape = 2 * geometry.tile + 1, 2, geometry.tile + 3
    first, second = (drawn(rng, shape, dtype, [each]) for each in (contiguous, transposed))
    agree(gpu, lambda a: a.contiguous(), second)
    agree(gpu, lambda a, b, c: a.clone().add_(b * c.contiguous()).mul_(c), first, second, second)


@pytest.mark.parametrize("dtype", SAMPLE_DTYPES)
def test_reductions(dtype, gpu, geometry, trials, rng, index_width):
    for _ in trials:
        shape = draw_shape(rng, geometry)
        dims = tuple(dim for dim in range(len(shape)) if rng.random() < 0.5)
        argument = drawn(rng, shape, dtype)
        agree(gpu, lambda a, dims=dims: a.sum(dims), argument)
        if "complex" not in dtype and dtype != "bool":
            agree(gpu, lambda a, dims=dims: a.argmax(dims[0] if dims else None), argument)


@pytest.mark.parametrize("dim", [0, 1])
def test_long_folds_are_cut_into_pieces(dim, gpu, geometry, rng):
    shape = [2, 2]
    shape[dim] = 150 * geometry.threads + 1
    argument = drawn(rng, shape, "float32", [contiguous])
    for name in ("sum", "amax", "cumsum"):
        agree(gpu, lambda a, name=name: getattr(a, name)(dim), argument)
    agree(gpu, lambda a: (a < 4).all(dim), argument)


@pytest.mark.parametrize("dtype", ["bool", "float32", "float64", "complex64"])
def test_scans(dtype, gpu, geometry, trials, rng, index_width):
    for _ in trials:
        shape = draw_shape(rng, geometry)
        dim = int(rng.integers(len(shape)))
        agree(gpu, lambda a, dim=dim: a.cumsum(dim), drawn(rng, shape, dtype))


def test_scans_carry_nan_forward_only(gpu, geometry):
    x = np.ones(300 * geometry.warp, np.float32)
    x[-5] = np.nan
    agree(gpu, lambda a: a.cumsum(0), (x, None, contiguous))
    agree(gpu, lambda a: a.cumprod(0), (x, None, contiguous))


def test_masks(gpu, geometry, trials, rng):
    for _ in trials:
        agree(gpu, lambda a: a[a > 0], drawn(rng, draw_shape(rng, geometry), "float32"))
    agree(gpu, nbgrad.nonzero, drawn(rng, (300 * geometry.warp,), "bool"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_gathers_and_contended_scatters(dtype, gpu, geometry, rng):
    count = geometry.small + 5
    table, update = drawn(rng, (count // 4, 3), dtype, LAYOUTS[:4]), drawn(rng, (count, 3), dtype)
    index = rng.integers(count // 4, size=count), None, stepped
    agree(gpu, lambda a, i: a[i], table, index)
    agree(gpu, lambda a, i, b: a.index_add(0, i, b), table, index, update)


@pytest.mark.parametrize("dtype", ["int16", "float32", "float64", "complex128"])
def test_contended_products(dtype, gpu, geometry, rng):
    count = geometry.small + 5
    signs = rng.choice([-1, 1j if "complex" in dtype else 1], count), dtype, contiguous
    index = rng.integers(3, size=count), None, contiguous
    agree(gpu, lambda i, b: b[:3].scatter(0, i, b, reduce="multiply"), index, signs)


@pytest.mark.parametrize("dtype", ["int64", "float32", "float64"])
def test_sort_is_stable_and_puts_nan_last(dtype, gpu, geometry, rng):
    for shape in [(1, 1), (3, 0), (3, 7), (2, 33), (1, 17 * geometry.small + 1)]:
        keys = rng.integers(-9, 9, shape).astype(dtype)
        if dtype != "int64":
            keys = np.where(keys > 4, rng.choice([np.nan, -np.nan, -0.0, -np.inf], shape), keys)
        got = argsort_rows(make(keys, dtype, device=gpu))
        assert_equal(got, np.argsort(keys, kind="stable"), shape)


@pytest.mark.parametrize("dtype", [each for each in DTYPES if each != "bool"])
def test_products(dtype, gpu, geometry, trials, rng):
    """On a GPU, the sizes fall on both sides of the threshold for cuBLAS."""
    for _ in trials:
        rows, columns, depth = rng.integers(1, rng.choice([1, 1, 2]) * geometry.threads + 2, 3)
        batch = rng.integers(1, 4 if geometry.warp == 32 else 3, rng.integers(3))
        left, right = ([size if rng.random() < 0.7 else 1 for size in batch] for _ in range(2))
        factors = (*left, rows, depth), (*right, depth, columns)
        agree(gpu, nbgrad.matmul, *(drawn(rng, shape, dtype) for shape in factors))


def test_products_keep_float32_precision(gpu, geometry, rng):
    a, b = rng.standard_normal((2, geometry.threads, geometry.threads), np.float32)
    got, exact = values(make(a, device=gpu) @ make(b, device=gpu)), a.astype(float) @ b
    assert np.linalg.norm(got - exact) < 1e-6 * np.linalg.norm(exact)


def test_float32_totals_do_not_drift(gpu, geometry):
    count = geometry.small**2
    x = nbgrad.full((count,), 0.1, device=gpu)
    expected = float(np.float32(0.1)) * count
    assert x.sum().item() == pytest.approx(expected, rel=1e-6)
    assert x.view(-1, 2).sum(0)[0].item() == pytest.approx(expected / 2, rel=1e-6)
    assert x.cumsum(0)[-1].item() == pytest.approx(expected, rel=2e-6)


def test_variance_keeps_a_small_spread_about_a_large_mean(gpu, geometry, rng):
    x = (1e4 + 1e-3 * rng.standard_normal((3, geometry.small))).astype(np.float32)
    got = values(make(x, device=gpu).var(1))
    np.testing.assert_allclose(got, x.astype(float).var(1, ddof=1), rtol=1e-5)


def test_random_numbers_are_those_of_the_cpu(gpu, geometry):
    count = 4 * geometry.small + 3

    def draws(device):
        nbgrad.manual_seed(7)
        return [
            nbgrad.randint(-(2**40), 2**40, (count,), device=device),
            nbgrad.randperm(count, device=device),
            nbgrad.rand(count, device=device),
            nbgrad.rand(count, dtype=nbgrad.float64, device=device),
            nbgrad.randn(count, device=device),
        ]

    (*exact, normal), (*same, close) = draws(gpu), draws("cpu")
    for got, expected in zip(exact, same):
        assert_equal(got, expected)
    assert_close(normal, close)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_cpu_scalar_is_passed_by_value(dtype, gpu):
    scalars = make([0, 3], dtype)
    x = nbgrad.ones(3, device=gpu)
    result, expected = x * scalars[1], x.cpu() * scalars[1]
    scalars.zero_()  # a launch that is still queued must not see this
    assert_equal(result, expected)


def test_nuclear_norm_of_awkward_matrices(gpu):
    for matrix in (np.zeros((2, 3)), np.ones((3, 2)) * 1e200, np.diag([1, 1e-12])):
        got = make(matrix, device=gpu).norm("nuc").item()
        assert got == pytest.approx(np.linalg.norm(matrix, "nuc"), rel=1e-14)


def test_more_than_two_billion_elements(real_gpu):
    count = 2**31 + 5
    if nbgrad.cuda.mem_get_info()[0] < 4 * count:
        pytest.skip("needs 9 GB of free memory on the GPU")
    x = nbgrad.zeros(count, dtype=nbgrad.int8, device=real_gpu)
    x[-2] = 3
    y = x + 1
    assert (y.sum().item(), y.argmax().item()) == (count + 3, count - 2)
    assert y[nbgrad.tensor([-2, 0])].tolist() == [4, 1]
    assert x.nonzero().tolist() == [[count - 2]]
    del x, y
    nbgrad.cuda.empty_cache()
