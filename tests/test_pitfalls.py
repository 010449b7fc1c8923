"""Mistakes that tensor libraries have shipped. Those that can crash are in test_runtime.py."""

import numpy as np
import pytest
from helpers import INF, NAN, assert_close, assert_equal, leaf, make

import nbgrad


def test_a_write_through_a_view_reaches_other_views_and_the_gradient(device):
    x = leaf([[1, 2], [3, 4], [5, 6]], device)
    y = x * 1
    column = y[:, 1]
    y[1].mul_(10)
    (column * column).sum().backward()
    assert column.tolist() == [2, 40, 6]
    assert x.grad.tolist() == [[0, 4], [0, 800], [0, 12]]


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize("source", [np.s_[0], np.s_[:, :1], np.s_[1, 1], "transpose"], ids=str)
def test_adding_part_of_a_tensor_to_itself_is_right_or_refused(source, size, device):
    a = np.arange(1.0, 1 + size * size).reshape(size, size)
    x = make(a, device=device)
    try:
        x.add_(x.T if source == "transpose" else x[source])
    except RuntimeError:
        assert_equal(x, a)
    else:
        assert_equal(x, a + (a.T if source == "transpose" else a[source]))


def test_out_may_be_an_input(device):
    a = np.arange(40_000.0).reshape(200, 200) % 7
    for compute, expected in [
        (lambda x: nbgrad.mm(x, x, out=x), a @ a),
        (lambda x: x.addmm_(x, x), a + a @ a),
        (lambda x: nbgrad.cumsum(x, 0, out=x), a.cumsum(0)),
        (lambda x: nbgrad.sub(x[0].clone(), x, out=x), a[0] - a),
    ]:
        assert_equal(compute(make(a, device=device)), expected)


def test_leaves_do_not_share_a_gradient_buffer(device):
    a, b = leaf([1, 2], device), leaf([3, 4], device)
    (a + b).sum().backward()
    (a * 5).sum().backward()
    b.grad[0] = 9
    assert (a.grad.tolist(), b.grad.tolist()) == ([6, 6], [9, 1])


def test_size_one_broadcasts_to_size_zero(device):
    column, nothing = leaf([[1], [2], [3]], device), leaf([], device)
    (column * nothing).sum().backward()
    assert_equal(column.grad, np.zeros((3, 1)))
    assert_equal(nothing.grad, np.zeros(0))


def test_numbers_take_the_precision_of_the_tensor(device):
    a = np.array([1.0, 3.0])
    assert_equal(make(a, device=device) * 0.7, a * 0.7)
    assert_equal(make([2**53], device=device) + 1, [2**53 + 1])
    narrow = make(a, "float32", device=device)
    assert (narrow * 0.7).dtype is (narrow * make(0.7, device=device)).dtype is nbgrad.float32
    assert (narrow * make([0.7], device=device)).dtype is nbgrad.float64


def test_equal_numbers_of_different_types_get_their_own_plans(device):
    flags = make([True], device=device)
    assert [(flags * one).dtype for one in (True, 1, 1.0)] == [
        nbgrad.bool,
        nbgrad.long,
        nbgrad.float,
    ]
    x = make([-2], device=device)
    assert [(x**two).dtype for two in (2, 2.0)] == [nbgrad.long, nbgrad.float]
    assert [(1 / nbgrad.full((1,), z, device=device)).item() for z in (0.0, -0.0)] == [INF, -INF]


def test_norm_of_a_zero_row_has_zero_gradient(device):
    x = leaf([[0, 0], [3, -4]], device)
    x.norm(dim=1).sum().backward()
    assert_close(x.grad, [[0, 0], [0.6, -0.8]])


def test_where_selects_instead_of_multiplying_by_a_mask(device):
    x = leaf([0, 4, -9], device)
    guarded = nbgrad.where(x > 0, x, NAN)
    y = nbgrad.where(x > 0, guarded.sqrt(), 3 * x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 2, -27], [3, 0.25, 3])


def test_long_float32_sums_do_not_drift(device):
    count, value = 1_500_000, np.float32(0.3)
    x = make(np.full((count, 2), value), device=device)
    totals = [x.sum().item() / 2, *x.sum(0).tolist()]
    assert totals == pytest.approx([count * float(value)] * 3, rel=1e-5)


@pytest.mark.host
def test_long_float32_running_sums_do_not_drift():
    count, value = 1_500_000, np.float32(0.3)
    x = make(np.full((count, 2), value))
    assert x[:, 0].cumsum(0)[-1].item() == pytest.approx(count * float(value), rel=1e-5)


def test_variance_survives_a_large_mean(device):
    assert make([1e9 + 1, 1e9 + 2, 1e9 + 3], device=device).var() == 1


def test_nan_survives_optimisation(device):
    x = nbgrad.tensor([2.0, NAN, INF] * 11, device=device)
    assert_equal(x.isnan(), [False, True, False] * 11)
    assert_equal(x - x, [0, NAN, NAN] * 11)
    assert_equal(x * 0, [0, NAN, NAN] * 11)
    assert x.max().isnan() and x.min().isnan() and x.clamp(0, 1)[1].isnan()


def test_addmm_with_zero_beta_ignores_nan(device):
    ones = nbgrad.ones(2, 2, device=device)
    assert nbgrad.addmm(ones * NAN, ones, ones, beta=0).tolist() == [[2, 2], [2, 2]]


def test_int32_wraps_before_it_is_widened(device):
    width, height = (make(sizes, "int32", device=device) for sizes in ([70_000, 5], [40_000, 6]))
    assert (width * height).long().tolist() == [2_800_000_000 - 2**32, 30]


def test_repeated_indices_add_their_gradients(device):
    x = leaf([1, 1, 1, 1], device)
    x[[2, 0, 2, 2]].backward(make([1.0, 10.0, 100.0, 1000.0], device=device))
    assert x.grad.tolist() == [10, 0, 1101, 0]
