"""Pooling, padding and resampling."""

import numpy as np
import pytest
from helpers import INF, NAN, assert_equal, cases, check_derivatives, make, small_integers
from layer_checks import check_against, check_transforms, inputs

import nbgrad

F = nbgrad.nn.functional

SMALL = {
    "max": (lambda F, x: F.max_pool2d(x, 2, 1, return_indices=True), [(2, 1, 3, 3)]),
    "mean": (lambda F, x: F.avg_pool1d(x, 3, 2, 1, True, False), [(2, 2, 4)]),
    "constant": (lambda F, x: F.pad(x, (2, -1, 0, 1), value=3), [(2, 2, 3)]),
    "shuffle": (lambda F, x: F.pixel_shuffle(x, 2), [(4, 2, 2)]),
}
OTHERS = {
    "max of long rows": (lambda F, x: F.max_pool2d(x, 2, ceil_mode=True), [(2, 4, 41)]),
    "max of far lanes": (lambda F, x: F.max_pool1d(x, 2, 40, dilation=3), [(2, 500)]),
    "max by dimension": (lambda F, x: F.max_pool2d(x, (2, 30), 3, 1, 1, False, True), [(2, 5, 40)]),
    "max of the plane": (lambda F, x: F.adaptive_max_pool2d(x, 1, True), [(2, 6, 7)]),
    "adaptive max": (lambda F, x: F.adaptive_max_pool3d(x, (1, None, 2), True), [(2, 2, 3, 3)]),
    "divisor": (lambda F, x: F.avg_pool2d(x, 2, 1, 1, divisor_override=3), [(2, 3, 4)]),
    "mean by dimension": (lambda F, x: F.adaptive_avg_pool2d(x, (2, 3)), [(2, 5, 50)]),
    "mean of the plane": (lambda F, x: F.adaptive_avg_pool2d(x, 1), [(2, 6, 7)]),
    "reflect": (lambda F, x: F.pad(x, (2, -1, 1, 1), "reflect"), [(2, 4, 5)]),
    "replicate": (lambda F, x: F.pad(x, (1, 0), "replicate"), [(2, 4, 5)]),
    "replicate far": (lambda F, x: F.pad(x, (1, 40), "replicate"), [(2, 4, 5)]),
    "circular": (lambda F, x: F.pad(x, (3, 1), "circular"), [(2, 4, 5)]),
    "nearest": (lambda F, x: F.interpolate(x, scale_factor=1.7), [(1, 2, 5)]),
    "nearest-exact": (lambda F, x: F.interpolate(x, 3, mode="nearest-exact"), [(1, 2, 7)]),
    "area": (lambda F, x: F.interpolate(x, 3, mode="area"), [(1, 2, 5)]),
    "linear": (lambda F, x: F.interpolate(x, 4, mode="linear", align_corners=True), [(1, 2, 5)]),
    "bicubic": (lambda F, x: F.interpolate(x, (5, 3), mode="bicubic"), [(1, 2, 4, 5)]),
    "antialias": (
        lambda F, x: F.interpolate(x, 3, mode="bilinear", antialias=True),
        [(1, 2, 7, 5)],
    ),
    "unshuffle": (lambda F, x: F.pixel_unshuffle(x, 3), [(2, 3, 6)]),
}


@cases("case", SMALL | OTHERS)
def test_matches_pytorch(case, torch):
    check_against(torch, *case)


@cases("case", SMALL)
def test_derivatives(case, rng):
    check_derivatives(lambda x: case[0](F, x), inputs(rng, case[1]))


@cases("case", SMALL | {name: OTHERS[name] for name in ("max by dimension", "mean by dimension")})
def test_transforms(case, rng):
    check_transforms(*case, rng)


@pytest.mark.parametrize("format", [nbgrad.contiguous_format, nbgrad.channels_last], ids=str)
def test_windows_that_tile_an_image(format, rng):
    image = small_integers(rng, (2, 3, 6, 70), "float32")
    x, blocks = make(image).contiguous(memory_format=format), image.reshape(2, 3, 3, 2, 35, 2)
    largest = F.max_pool2d(x, 2)
    assert largest.is_contiguous(memory_format=format)
    assert_equal(largest, blocks.max((3, 5)))
    assert_equal(F.avg_pool2d(x, 2), blocks.mean((3, 5)))


def test_the_first_of_equals_wins_and_nan_beats_all():
    x = nbgrad.tensor([[2.0, 2.0, NAN, 5.0, -INF, -INF]], requires_grad=True)
    largest, indices = F.max_pool1d(x, 2, return_indices=True)
    assert_equal(largest, [[2, NAN, -INF]])
    assert_equal(indices, [[0, 2, 4]])
    assert_equal(nbgrad.autograd.grad(largest.sum(), x)[0], [[1, 0, 1, 0, 1, 0]])


def test_infinity_stays_in_its_windows():
    x = nbgrad.tensor([[INF, 1.0, 2.0, 4.0]])
    assert_equal(F.avg_pool1d(x, 2, padding=1), [[INF, 1.5, 2]])


def test_a_window_in_the_padding_has_no_gradient():
    x = nbgrad.ones(1, 1, requires_grad=True)
    largest = F.max_pool1d(x, 2, padding=1, dilation=2)
    assert_equal(largest, [[-INF]])
    assert_equal(nbgrad.autograd.grad(largest, x, nbgrad.ones(1, 1))[0], [[0]])


def test_integer_means_round_toward_zero():
    assert_equal(F.avg_pool1d(nbgrad.tensor([[1, 2, -1, -2, 7]]), 2, ceil_mode=True), [[1, -1, 7]])


def test_bytes_are_blended_and_rounded():
    x = make(np.array([[[0, 255]]], "uint8"))
    assert_equal(F.interpolate(x, 4, mode="linear"), np.array([[[0, 64, 191, 255]]], "uint8"))


@cases(
    "case",
    {
        "rank": (lambda x: F.max_pool1d(x, 2), RuntimeError, "Expected 2D or 3D"),
        "kernel": (lambda x: F.avg_pool2d(x, 0), RuntimeError, "kernel_size must be"),
        "padding": (lambda x: F.max_pool2d(x, 2, padding=2), RuntimeError, "at most half"),
        "too small": (lambda x: F.max_pool2d(x, 5), RuntimeError, "too small"),
        "divisor": (lambda x: F.avg_pool2d(x, 2, divisor_override=0), RuntimeError, "divisor"),
        "bool": (lambda x: F.max_pool2d(x > 0, 2), NotImplementedError, "bool"),
        "output size": (lambda x: F.adaptive_avg_pool2d(x, -1), RuntimeError, "non-negative"),
        "odd": (lambda x: F.pad(x, (1,)), RuntimeError, "must be even"),
        "crop": (lambda x: F.pad(x, (-3, -2)), RuntimeError, "cannot be cropped"),
        "reflect": (lambda x: F.pad(x, (4, 0, 0, 0), "reflect"), RuntimeError, "too large"),
        "value": (lambda x: F.pad(x, (1,) * 4, "reflect", 1), RuntimeError, "value argument"),
        "pad mode": (lambda x: F.pad(x, (1, 1), "edge"), NotImplementedError, "Unrecognised"),
        "both sizes": (lambda x: F.interpolate(x, 2, 2), ValueError, "exactly one"),
        "corners": (lambda x: F.interpolate(x, 2, align_corners=True), ValueError, "align_corners"),
        "mode": (lambda x: F.interpolate(x, 2, mode="linear"), NotImplementedError, "4D input"),
        "nothing left": (lambda x: F.interpolate(x, None, 0.1), RuntimeError, "greater than 0"),
        "huge": (lambda x: F.interpolate(x, 1 << 20), RuntimeError, "too large"),
        "shuffle": (lambda x: F.pixel_shuffle(x, 2), RuntimeError, "to divide by"),
    },
)
def test_bad_arguments(case):
    call, error, message = case
    with pytest.raises(error, match=message):
        call(nbgrad.ones(1, 2, 4, 4))
