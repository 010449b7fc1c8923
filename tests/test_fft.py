"""`nbgrad.fft`, against SciPy's functions of the same names."""

import numpy as np
import pytest
import scipy.fft
from helpers import assert_close, assert_equal, cases, check_derivatives, make, stepped, transposed

import nbgrad
from nbgrad import fft

FAMILIES = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
# By suffix: sizes and dimensions, which cut, pad and keep, at odd and even lengths.
FORMS = {
    "": [(None, -1), (3, 0), (7, 1), (2, -1)],
    "2": [(None, (-2, -1)), ((5, 3), (2, 0))],
    "n": [(None, None), ((2, 6), None), (None, (1,))],
}


@pytest.fixture(autouse=True)
def where_scipy_runs(isolated_settings, device):
    if device.startswith("cuda"):
        nbgrad.set_default_device("cpu")


def signal(rng, family, shape=(2, 3, 4)):
    real, imaginary = rng.standard_normal((2, *shape))
    return real if family in ("rfft", "ihfft") else real + 1j * imaginary


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("suffix", FORMS)
def test_values_match_scipy(family, suffix, rng):
    ours, theirs = getattr(fft, family + suffix), getattr(scipy.fft, family + suffix)
    x = signal(rng, family)
    for size, dim in FORMS[suffix]:
        for norm in (None, "forward", "ortho"):
            assert_close(ours(make(x), size, dim, norm), theirs(x, size, dim, norm), (size, dim))
        got, inferred = ours(make(x), size, dim), ours(make(x, device="meta"), size, dim)
        assert (inferred.shape, inferred.dtype) == (got.shape, got.dtype)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_layout_serves(family, rng):
    x = signal(rng, family)
    expected = getattr(scipy.fft, f"{family}2")(x)
    for tensor in (make(x, layout=transposed), make(x, layout=stepped), make(x.conj()).conj()):
        assert_close(getattr(fft, f"{family}2")(tensor), expected)


@pytest.mark.parametrize("dtype", ["bool", "int64", "float32", "float64"])
@pytest.mark.parametrize("family", FAMILIES)
def test_real_inputs_match_torch(family, dtype, torch):
    got, expected = (
        getattr(lib.fft, family)(make([1, 0, 3, 2], dtype, lib=lib)) for lib in (nbgrad, torch)
    )
    assert str(got.dtype) == str(expected.dtype)
    assert_close(got, expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("s", "dim"), [((2, 4), (0, 1)), ((2, 3), (1, 0))])
def test_derivatives_match_finite_differences(family, s, dim, rng):
    function = getattr(fft, f"{family}n")
    check_derivatives(lambda x: function(x, s, dim, "forward"), [make(signal(rng, family, (2, 3)))])


def test_a_real_signal_has_a_real_gradient(rng):
    check_derivatives(fft.fft, [make(rng.standard_normal(3))])


def test_vmap_and_compile_match_eager(rng, traces):
    def convolved(x, y):
        return fft.irfft(fft.rfft(x, 9) * fft.rfft(y, 9), 9)

    compiled = nbgrad.compile(convolved, fullgraph=True)
    for _ in range(2):
        x, y = rng.standard_normal((2, 3, 5))
        expected = np.stack([*map(np.convolve, x, y)])
        inputs = make(x).requires_grad_(), make(y)
        assert_close(nbgrad.vmap(convolved)(*inputs), expected)
        got = compiled(*inputs)
        assert_close(got, expected)
        got.sum().backward()
        assert_close(inputs[0].grad, np.broadcast_to(y.sum(-1, keepdims=True), x.shape))
    assert len(traces) == 1


def test_a_large_transform_is_the_same_on_any_number_of_threads(rng):
    x = make(signal(rng, "fft", (64, 1024)))
    expected = fft.fft2(x)
    nbgrad.set_num_threads(1)
    assert_equal(fft.fft2(x), expected)


def test_empty_batches_and_padded_empty_signals():
    assert fft.rfft(nbgrad.zeros(0, 4)).shape == (0, 3)
    assert_equal(fft.fft(nbgrad.zeros(0), 2), [0, 0])


@pytest.mark.parametrize("dim", [None, 1, (-1, 0)])
def test_shifts_match_numpy(dim, device):
    x = np.arange(12).reshape(3, 4)
    assert_equal(fft.fftshift(make(x, device=device), dim), np.fft.fftshift(x, dim))
    assert_equal(fft.ifftshift(make(x, device=device), dim), np.fft.ifftshift(x, dim))


@pytest.mark.parametrize("n", [1, 4, 5])
def test_frequencies_match_numpy(n, device):
    assert_close(fft.fftfreq(n, 0.1, dtype=nbgrad.float64, device=device), np.fft.fftfreq(n, 0.1))
    assert_close(fft.rfftfreq(n, device=device), np.fft.rfftfreq(n))


@cases(
    "bad",
    {
        "no points": (lambda x: fft.fft(x, 0), "Invalid number of data points"),
        "one frequency": (lambda x: fft.irfft(x[:, :1]), "Invalid number of data points"),
        "complex": (lambda x: fft.rfft(x * 1j), "real input"),
        "half precision": (lambda x: fft.fft(x.half()), "Unsupported dtype"),
        "norm": (lambda x: fft.fft(x, norm="unit"), "Invalid normalization mode"),
        "repeated": (lambda x: fft.fft2(x, dim=(0, -2)), "unique"),
        "lengths": (lambda x: fft.fftn(x, (2,), (0, 1)), "same length"),
        "too many": (lambda x: fft.fftn(x, (2, 2, 2)), "only has 2 dimensions"),
        "no axis": (lambda x: fft.rfftn(x, dim=()), "at least one axis"),
        "integer frequencies": (lambda x: fft.fftfreq(2, dtype=nbgrad.int64), "floating point"),
    },
)
def test_bad_input_is_named(bad):
    with pytest.raises(RuntimeError, match=bad[1]):
        bad[0](nbgrad.ones(2, 3))
