"""Each NumPy call that we implement, against NumPy itself and its finite differences."""

import numpy as np
import pytest
import scipy.special
from helpers import leaf, outputs, values

import nbgrad
from nbgrad.interop import numpy_protocols, numpy_ufuncs
from nbgrad.interop.registry import FUNCTIONS

# x and y are 3 x 3, v is a vector, and s is positive definite. A and K stay NumPy's arrays.
CALLS = """
    sum(x) | sum(x, 0) | sum(x, axis=(0, 1), keepdims=True) | sum(x, axis=()) | sum(x > 0.5)
    sum(x[0, 0]) | nansum(x, 1) | mean(x, -1) | mean(x > 0.5) | nanmean(x, 0) | prod(x, (1, 0))
    prod(x, 0, keepdims=True) | max(x, 0) | amax(x) | min(x, 1, keepdims=True) | amin(x) | ptp(x, 0)
    all(x > 0.3, 0) | any(x) | count_nonzero(x > 0.5, 0) | var(x) | std(x, 0, ddof=1) | argmax(x)
    argmin(x, 1) | argmax(x > 0.5, keepdims=True) | cumsum(x) | cumprod(x, 1) | average(x)
    average(x, 0, v, True) | average(A, weights=x) | median(x) | median(x[:2], 0, keepdims=True)
    quantile(x, [0.2, 0.7], 1) | percentile(x, 30, keepdims=True) | cov(x) | cov(v, x[0], bias=True)
    corrcoef(x[:, :2], rowvar=False) | diff(x, 2, 0) | diff(x, prepend=0, append=y)
    trapezoid(x, v, axis=0) | trapezoid(x, dx=0.1) | trapezoid(A, x) | sort(x) | sort(x, None)
    argsort(x, 0) | add.reduce(x) | multiply.reduce(x, None) | maximum.reduce(x, 1)
    logaddexp.reduce(x, axis=1) | add.accumulate(x) | minimum.accumulate(x, axis=1)
    subtract.outer(v, x) | add(x > 0.5, x > 0.4, dtype=float) | exp(x > 0.5, dtype=float)

    shape(x) | ndim(x) | size(x) | size(x, 0) | iscomplexobj(x) | isrealobj(x) | zeros_like(x)
    empty_like(x).shape | ones_like(x, int, shape=2) | full_like(A, 2) + full_like(x, v) | copy(x)
    astype(x * 9, int) | ravel(x) | ravel(x, "F") | reshape(x[:2], (3, 2), "F") | reshape(x, -1)
    transpose(x) | transpose(x[None], (2, 0, -2)) | matrix_transpose(x) | swapaxes(x, 0, 1)
    moveaxis(x[None], 0, -1) | broadcast_to(v, (2, 3)) | broadcast_arrays(v, A, 2.0)
    atleast_1d(v[0]) | atleast_2d(v, 1) | atleast_3d(x) | squeeze(x[None, :1]) | squeeze(x[:1], 0)
    expand_dims(x, (0, -1)) | concatenate([x, A, K[None]]) | concatenate((x, v), None)
    concatenate([[0], v]) | concatenate(x) | stack([v, K], -1) | stack([v[0], 1.5])
    hstack([v, 1]) | vstack([x, v]) | dstack([x, y]) | column_stack([v, K]) | append(x, [[v[0], 2]])
    unstack(x, axis=1) | split(x, 3) | split(v, [1]) | array_split(x, 2, 1) | hsplit(x, [2])
    vsplit(x, 3) | flip(x) | flip(x, 1) | fliplr(x) | flipud(x) | rot90(x, 3) | diag(v, 1) | diag(x)
    diagflat(v) | diagonal(x, -1) | tril(x, -1) | triu(v) | nonzero(x > 0.5) | argwhere(x > 0.5)
    delete(x, [0, -1], axis=1) | lib.stride_tricks.sliding_window_view(v, 2) | tile(v, 2)
    tile(x, (2, 1, 1)) | repeat(x, 2) | repeat(x, K, 0) | roll(x, 1) | roll(x, 1, (0, 1))
    pad(x, 1) | pad(v, (2, 0), constant_values=v[0]) | pad(x, [(0, 4), (1, 0)], "reflect")
    meshgrid(v, K[:2]) | meshgrid(v, x, indexing="ij") | take(x, -1) | take(x, [[0, 2]], 1)
    take_along_axis(x, K[:, None] - 1, 1) | where(x > 0.5, x, A) | where(A > 0.5, 0, x)
    where(x > 0.5, 0.1, 1) | where(x > 0.5) | select([x > 0.6, A > 0.3], [x, y], 7)
    array([[v[0], 1], v[1:]], like=v) | asarray(K, float, like=v) * v | eye(3, like=v) * x

    clip(x, 0.4, 0.6) | clip(x, None, y) | clip(A, min=x) | round(x, 1) | around(x * 9)
    nan_to_num(x) | isclose(x, y, atol=0.2) | allclose(x, A) | real(x * 1j + y) | imag(x * 1j)
    imag(x) | angle(x + 1j * y) | angle(-x) | sinc(x) | isposinf(x) | isneginf(x)
    linspace(v[0], 2, 4) | linspace(0, v, 2, endpoint=False) | polyval(v, A) | polyval([1, 2], x)
    interp(x, [0.3, 0.5, 0.7], v) | interp(A, sort(v), K, -1, v[0]) | convolve(ravel(x), v)
    convolve(v[:2], v, "same") | convolve(v, K, "valid") | gradient(x) | gradient(x, 0.5, axis=0)
    gradient(v, sort(x[0]), edge_order=2) | dot(x, v) | dot(A, x) | dot(2, x)
    dot(x, stack([x, y]))
    vdot(x, A) | inner(x, y) | outer(x, K) | kron(x, v) | trace(x, 1) | tensordot(x, y)
    tensordot(x, A, (0, 1)) | einsum("ij,j", x, K, optimize=True) | einsum(x, [0, 1], A, [1, 2])
    cross(x, v) | cross(x, y, axis=0) | linalg.solve(s, v) | linalg.solve(stack([s, s, s]), x)
    linalg.inv(s) | linalg.det(s) | linalg.slogdet(s) | linalg.pinv(s[:2]) | linalg.cholesky(s)
    linalg.eigh(s).eigenvalues | linalg.eigvalsh(s) | linalg.svd(x).S | linalg.svdvals(x)
    linalg.qr(s).R ** 2 | linalg.matrix_power(s, -2) | linalg.multi_dot([x, A, v])
    linalg.norm(x) | linalg.norm(x, 1, 0, True) | fft.fft(x, 4, 0) | fft.ifft(x) | fft.rfft(x)
    fft.irfft(x) | fft.fft2(x) | fft.ifft2(x) | fft.rfft2(x) | fft.irfft2(x) | fft.fftn(x)
    fft.ifftn(x, norm="ortho") | fft.rfftn(x) | fft.irfftn(x) | fft.fftshift(x)
    fft.ifftshift(x, 0) | cumsum(v[0], 0)
"""
FUNCTION_CALLS = [call.strip() for call in CALLS.replace("\n", "|").split("|") if call.strip()]
# The others are one operator each, whose gradient is tested with it and need only be kept here.
COMPOSITES = ("average", "median", "interp", "convolve", "pad", "linspace", "select", "full_like")
COMPOSITES += ("gradient",)
OF_INTEGERS = ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift", "invert")


def ufunc_call(module, name):
    first = "astype(x * 9, int)" if name in OF_INTEGERS else "x + 1" if name == "arccosh" else "x"
    second = "K" if name in OF_INTEGERS else "y" if name == "vecmat" else "v"
    operands = ", ".join([first, second][: getattr(module, name).nin])
    return f"{'special.' * (module is not np)}{name}({operands})"


UFUNC_CALLS = [
    *(ufunc_call(np, name) for name in numpy_ufuncs.NUMPY),
    *(ufunc_call(scipy.special, name) for name in numpy_ufuncs.SCIPY),
]
NAMES = vars(np) | {"special": scipy.special, "fft": np.fft, "K": np.array([1, 0, 2])}


def test_every_function_is_called():
    called = {call.partition("(")[0].rpartition(".")[2] for call in FUNCTION_CALLS}
    assert {each.__name__ for each in FUNCTIONS} <= called


@pytest.mark.parametrize("call", FUNCTION_CALLS + UFUNC_CALLS)
def test_values_and_gradients_are_numpys(call, rng, monkeypatch):
    constant, *arrays = rng.uniform(0.2, 0.8, (3, 3, 3))
    arrays.append(rng.uniform(0.2, 0.8, 3))

    def run(x, y, v):
        s = x + x.T + 3 * np.eye(3) if "(s" in call or "[s" in call else None
        return outputs(eval(call, NAMES | {"A": constant, "x": x, "y": y, "v": v, "s": s}))

    if "like=" not in call:
        monkeypatch.setattr(numpy_protocols, "run_in_numpy", lambda *a: pytest.fail("fell back"))
    leaves = [leaf(each) for each in arrays]
    steps = [rng.normal(size=each.shape) * 1e-6 for each in arrays]
    ahead, behind = (run(*(a + sign * h for a, h in zip(arrays, steps))) for sign in (1, -1))
    for got, expected, high, low in zip(run(*leaves), run(*arrays), ahead, behind, strict=True):
        assert values(got).dtype == np.asarray(expected).dtype
        assert values(got).shape == np.shape(expected)
        np.testing.assert_allclose(values(got), expected, rtol=1e-10, atol=1e-13)
        if values(got).dtype.kind in "fc" and not call.startswith(COMPOSITES):
            assert got.requires_grad or np.array_equal(high, low)
        elif values(got).dtype.kind in "fc":
            weights = rng.normal(size=np.shape(expected))
            total, change = np.sum(np.real(got * weights)), 0
            if total.requires_grad:
                slopes = nbgrad.autograd.grad(total, leaves, retain_graph=True, allow_unused=True)
                change = sum(np.vdot(values(g), h) for g, h in zip(slopes, steps) if g is not None)
            difference = np.sum(np.real(high - low) * weights) / 2
            np.testing.assert_allclose(change, difference, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize(
    "call",
    [
        *("sign(x)", "median(x)", "median(x[1:])", "median(x[1:2])", "maximum(x, 0)", "fmax(x, 0)"),
        *("sort(x)", "argmax(x)", "clip(x, -1, 1)", "angle(x)", "nan_to_num(x)", "cbrt(x)"),
        "interp(x, [0, 1, 1], [1, 2, 3])",
    ],
)
def test_special_values_are_numpys(call):
    array = np.array([np.nan, np.inf, -np.inf, -0.0, 1.0])
    got = eval(call, NAMES | {"x": nbgrad.tensor(array)})
    np.testing.assert_array_equal(values(got), eval(call, NAMES | {"x": array}))


@pytest.mark.parametrize(
    "function",
    [
        np.linalg.eigvalsh,
        lambda a: np.linalg.eigh(a, "U").eigenvalues,
        np.linalg.cholesky,
        lambda a: np.linalg.cholesky(a, upper=True),
    ],
)
def test_the_triangle_that_numpy_reads_has_the_whole_gradient(function, rng):
    a = leaf(rng.uniform(size=(3, 3)) + 3 * np.eye(3))
    assert nbgrad.autograd.gradcheck(function, [a], check_forward_ad=True)


@pytest.mark.host
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize(
    ("call", "data"),
    [
        ("heaviside(x, 0.5)", [np.nan, 0, -1]),
        ("interp([0, 0.5, 1, 1.5, 2, 2.5, 3], [0, 1, 2, 3], x)", [-np.inf, 1, 2, np.inf]),
        ("gradient(x, 0.1)", np.arange(50_000, dtype="float32")),
        ("var(x, dtype=float)", [1j, 2, -3j]),
        ("mean(x, dtype=int)", [1, 2]),
        ("max(x) + median(x)", [1j, 2, 1]),
        ("dot(x, x)", [True, False]),
    ],
)
def test_corners_are_numpys(call, data):
    got, expected = (
        eval(call, NAMES | {"x": make(np.array(data))}) for make in (nbgrad.tensor, np.array)
    )
    np.testing.assert_allclose(np.asarray(got), expected, rtol=1e-6)


@pytest.mark.host
def test_what_numpy_refuses_is_refused():
    x = nbgrad.tensor([0.5, 1.5])
    with pytest.raises(TypeError, match="cannot cast"):
        np.concatenate([x, x], dtype=int)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        np.take_along_axis(x, np.array([-3]), 0)


def test_a_fill_value_may_be_batched():
    x = nbgrad.ones(1)
    padded = nbgrad.vmap(lambda fill: np.pad(x, 1, constant_values=fill))(nbgrad.tensor([2.0, 3.0]))
    assert padded.tolist() == [[2, 1, 2], [3, 1, 3]]
