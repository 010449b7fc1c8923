import itertools

import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_equal,
    cases,
    check_derivatives,
    make,
    small_integers,
    stepped,
)
from layer_checks import check_against, check_transforms, inputs

import nbgrad
from nbgrad.backends import CpuBackend
from nbgrad.backends.cpu import contraction
from nbgrad.graph.families import windows
from nbgrad.graph.plans import clear_plans

F = nbgrad.nn.functional


def by_taps(x, w, g, stride=1, padding=0, dilation=1, groups=1):
    """A 2D convolution and its gradients, as a product for each tap."""
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    padded, w, g = (
        each.reshape(*each.shape[:at], groups, -1, *each.shape[at + 1 :])
        for each, at in ((padded, 1), (w, 0), (g, 1))
    )
    y, dx, dw = np.zeros_like(g), np.zeros_like(padded), np.zeros_like(w)
    for taps in itertools.product(*map(range, w.shape[-2:])):
        ends = zip(taps, g.shape[-2:])
        at = (
            ...,
            *(slice(t * dilation, t * dilation + (n - 1) * stride + 1, stride) for t, n in ends),
        )
        y += np.einsum("ngihw,goi->ngohw", padded[at], w[..., *taps])
        dx[at] += np.einsum("ngohw,goi->ngihw", g, w[..., *taps])
        dw[..., *taps] = np.einsum("ngihw,ngohw->goi", padded[at], g)
    dx = dx[..., padding : padding + x.shape[2], padding : padding + x.shape[3]]
    return y.reshape(len(y), -1, *y.shape[3:]), dx.reshape(x.shape), dw.reshape(-1, *w.shape[2:])


def check_exactly(rng, image, weight, options, format=nbgrad.contiguous_format):
    arrays = [small_integers(rng, shape, "float32") for shape in (image, weight)]
    x, w = (make(each).contiguous(memory_format=format).requires_grad_() for each in arrays)
    y = F.conv2d(x, w, **options)
    assert y.is_contiguous(memory_format=format)
    g = small_integers(rng, y.shape, "float32")
    found = y, *nbgrad.autograd.grad(y, (x, w), make(g))
    for got, expected in zip(found, by_taps(*arrays, g, **options)):
        assert_equal(got, expected)


# Between them, these reach each way in which the kernel reads, writes and is cut into tiles.
SHAPES = {
    "many channels": ((5, 30, 11, 12), (61, 30, 3, 3), {"padding": 1}),
    "deep": ((1, 250, 3, 3), (30, 250, 3, 3), {"padding": 1}),
    "one tap": ((2, 9, 20, 31), (24, 9, 1, 1), {}),
    "depthwise": ((9, 2, 40, 29), (2, 1, 3, 3), {"padding": 1, "groups": 2}),
    "strided depthwise": ((2, 3, 9, 30), (3, 1, 3, 3), {"stride": 2, "groups": 3}),
    "patches": ((2, 3, 13, 11), (14, 3, 5, 5), {"stride": 5}),
    "gaps": ((2, 4, 9, 14), (6, 2, 2, 3), {"stride": 4, "dilation": 2, "padding": 3, "groups": 2}),
}


@cases("case", SHAPES)
def test_values_and_gradients_are_exact(case, rng):
    check_exactly(rng, *case)


def test_channels_last_is_kept(rng):
    check_exactly(
        rng, (2, 18, 7, 6), (18, 1, 3, 3), {"stride": 2, "groups": 18}, nbgrad.channels_last
    )


@pytest.mark.host
@pytest.mark.parametrize("name", ["patches", "gaps", "strided depthwise"])
def test_a_back_end_that_needs_matrices_gets_a_sample_at_a_time(name, rng, monkeypatch, request):
    monkeypatch.setattr(CpuBackend, "multiplies_windows", False)
    monkeypatch.setattr(contraction, "stages", None)
    monkeypatch.setattr(windows, "MOST_UNFOLDED", 1)
    clear_plans()
    request.addfinalizer(clear_plans)
    check_exactly(rng, *SHAPES[name])


@pytest.mark.host
def test_the_batch_is_not_unfolded():
    x, w = nbgrad.ones(5, 30, 11, 12), nbgrad.ones(61, 30, 3, 3)
    report = nbgrad.explain(lambda x, w: F.conv2d(x, w, padding=1))(x, w)
    assert report.scratch_bytes < 2 * 4 * x.numel()


@pytest.mark.host
def test_results_do_not_depend_on_the_threads(rng):
    x, w = inputs(rng, SHAPES["many channels"][:2], dtype="float32")
    found = []
    for threads in (1, 2):
        nbgrad.set_num_threads(threads)
        found += nbgrad.autograd.grad(F.conv2d(x, w.requires_grad_(), padding=1).square().sum(), w)
    assert_equal(*found)


LAYERS = {
    "conv1d": (lambda F, x, w, b: F.conv1d(x, w, b, 2, 1, groups=2), [(2, 2, 5), (4, 1, 3), (4,)]),
    "transposed": (
        lambda F, x, w, b: F.conv_transpose1d(x, w, b, 2, 1, 1),
        [(2, 2, 3), (2, 2, 3), (2,)],
    ),
}
OTHERS = {
    "same, unbatched": (lambda F, x, w: F.conv2d(x, w, padding="same"), [(2, 4, 5), (3, 2, 2, 4)]),
    "3d": (lambda F, x, w: F.conv3d(x, w, None, (1, 2, 1), 1), [(1, 2, 3, 4, 3), (3, 2, 2, 2, 2)]),
    "empty batch": (lambda F, x, w: F.conv1d(x, w), [(0, 2, 4), (3, 2, 2)]),
    "unfold": (lambda F, x: F.unfold(x, (2, 3), 1, 1, (1, 2)), [(2, 2, 3, 4)]),
    "unfold apart": (lambda F, x: F.unfold(x, 2, 2, 0, 3), [(2, 7, 6)]),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@cases("case", LAYERS | OTHERS)
def test_matches_pytorch(case, torch):
    check_against(torch, *case)


@cases("case", LAYERS)
def test_derivatives(case, rng):
    check_derivatives(lambda *tensors: case[0](F, *tensors), inputs(rng, case[1]))


@cases("case", LAYERS | {"unfold": OTHERS["unfold"]})
def test_transforms(case, rng):
    check_transforms(*case, rng)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "complex128"])
def test_other_dtypes(dtype, rng):
    x, w = (small_integers(rng, shape, dtype) for shape in (6, 2))
    result = F.conv1d(make(x, dtype, stepped)[None], make(w, dtype)[None, None], make(w[:1], dtype))
    assert result.dtype == getattr(nbgrad, dtype)
    assert_close(result[0], x[:-1] * w[0] + x[1:] * w[1] + w[0])


def test_a_compiled_product_reads_what_was_written_into_a_slice(rng):
    def multiply(a, b):
        wide = a.new_zeros(4, 8)
        wide[:, :4] = a * 2
        return wide[:, :4] @ b

    a, b = inputs(rng, [(4, 4), (4, 5)])
    assert_close(nbgrad.compile(multiply, fullgraph=True)(a, b), (a * 2) @ b)


@cases(
    "case",
    {
        "rank": (lambda x, w: F.conv1d(x, w), RuntimeError, "Expected 2D"),
        "channels": (lambda x, w: F.conv2d(x[:, :1], w), RuntimeError, "to have 2 channels"),
        "groups": (lambda x, w: F.conv2d(x, w, groups=0), RuntimeError, "groups=0"),
        "bias": (lambda x, w: F.conv2d(x, w, w[0, 0, 0]), RuntimeError, "with 4 elements"),
        "dtype": (lambda x, w: F.conv2d(x.double(), w), RuntimeError, "should be the same"),
        "device": (lambda x, w: F.conv2d(x, w.to("meta")), RuntimeError, "device"),
        "stride": (lambda x, w: F.conv2d(x, w, stride=0), RuntimeError, "stride must be"),
        "float": (lambda x, w: F.conv2d(x, w, stride=1.0), TypeError, "stride must be an int"),
        "strides": (lambda x, w: F.conv2d(x, w, stride=(1, 1, 1)), RuntimeError, "list of 2"),
        "padding": (lambda x, w: F.conv2d(x, w, padding=-1), RuntimeError, "non-negative"),
        "same": (lambda x, w: F.conv2d(x, w, None, 2, "same"), RuntimeError, "strided"),
        "too small": (lambda x, w: F.conv2d(x, w, dilation=3), RuntimeError, "too small"),
        "no tensor": (lambda x, w: F.conv2d(x, None), TypeError, "'weight' must be Tensor"),
        "output padding": (
            lambda x, w: F.conv_transpose2d(x, w[:2], output_padding=1),
            RuntimeError,
            "output padding",
        ),
        "unfold": (lambda x, w: F.unfold(x, 6), RuntimeError, "do not fit"),
    },
)
def test_bad_arguments(case):
    call, error, message = case
    with pytest.raises(error, match=message):
        call(nbgrad.ones(1, 2, 5, 5), nbgrad.ones(4, 2, 3, 3))
