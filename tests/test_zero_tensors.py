"""Zero tensors: no storage, immutable, and shortcuts that agree with their dense twins."""

import copy
import operator
import pickle

import numpy as np
import pytest
from helpers import DTYPES, INF, NAN, assert_close, assert_equal, cases, double, leaf, values

import nbgrad
from nbgrad import complex128, float32, float64, int64
from nbgrad.autograd.forward_ad import dual_level, make_dual, unpack_dual

HUGE = (2**28, 2**28)  # no address space can hold this


def zero(*size, dtype=float64):
    return nbgrad.efficient_zeros(size, dtype=dtype)


def dense(*size, dtype=float64):
    return nbgrad.zeros(size, dtype=dtype)


def vector():
    return double([1, 2, 3])


def nonfinite():
    return double([INF, NAN, 0])


def dual(primal):
    return make_dual(primal, nbgrad.ones_like(primal))


def tangent(tensor):
    return unpack_dual(tensor).tangent


def assert_ordinary(tensor, expected):
    assert not tensor.is_zerotensor()
    assert_close(tensor, expected)
    assert_close(tensor.detach().add_(1), np.add(expected, 1))


@pytest.mark.parametrize("size", [(), (0,), (2, 3)])
def test_metadata(size, device):
    for name in DTYPES:
        options = {"dtype": getattr(nbgrad, name), "device": device}
        z, twin = nbgrad.efficient_zeros(size, **options), nbgrad.empty(size, **options)
        assert z.is_zerotensor() and nbgrad._is_zerotensor(z) and not twin._is_zerotensor()
        assert (z.shape, z.stride(), z.dtype, z.device) == (
            size,
            twin.stride(),
            twin.dtype,
            twin.device,
        )
        assert z.data_ptr() == 0 and z.grad_fn is None


def test_size_costs_nothing():
    assert (zero(*HUGE) * double([2.0]) + zero(1)).t()[1:].shape == (2**28 - 1, 2**28)
    assert "..." in repr(zero(*HUGE))
    with pytest.raises(RuntimeError, match="-1"):
        zero(-1)


def test_default_dtype():
    nbgrad.set_default_dtype(float64)
    assert nbgrad._efficientzerotensor((2,)).dtype is float64


@cases(
    "write",
    {
        "add_": lambda z: z.add_(1),
        "imul": lambda z: operator.imul(z, vector()),
        "zero_": lambda z: z.zero_(),
        "fill_": lambda z: z.fill_(1),
        "copy_": lambda z: z.copy_(vector()),
        "copy_ from zero": lambda z: z.copy_(zero(3)),
        "item": lambda z: operator.setitem(z, 0, 1.0),
        "index": lambda z: operator.setitem(z, [0], 1.0),
        "mask": lambda z: operator.setitem(z, vector() > 1, 1.0),
        "scatter_": lambda z: z.scatter_(0, nbgrad.tensor([0]), 1.0),
        "cumsum_": lambda z: z.cumsum_(0),
        "uniform_": lambda z: z.uniform_(),
        "out": lambda z: nbgrad.add(vector(), vector(), out=z),
        "view": lambda z: z[1:].add_(1),
        "resize_": lambda z: z.resize_(5),
    },
)
def test_writes_are_refused(write):
    z = zero(3)
    with pytest.raises(RuntimeError, match=r"immutable.*clone"):
        write(z)
    assert z.is_zerotensor() and z.tolist() == [0, 0, 0]


def test_a_list_with_a_zero_tensor_is_refused_whole():
    first = vector()
    with pytest.raises(RuntimeError, match="immutable"):
        nbgrad._foreach_add_([first, zero(3)], 1)
    assert first.tolist() == [1, 2, 3]


def test_metadata_may_change():
    z = zero(2, 3)
    assert z.t_().unsqueeze_(0).detach_().requires_grad_() is z
    assert z.is_zerotensor() and z.shape == (1, 3, 2) and z.requires_grad


@cases(
    "view",
    {
        "view": lambda x: x.view(6),
        "reshape": lambda x: x.reshape(3, 2),
        "as_strided": lambda x: x.as_strided((2,), (2,), 1),
        "t": lambda x: x.t(),
        "expand": lambda x: x.expand(2, 2, 3),
        "index": lambda x: x[1, None, 1:],
        "unbind": lambda x: x.unbind(1)[1],
        "split": lambda x: x.split(2, 1)[1],
        "diagonal": lambda x: x.diagonal(),
        "unfold": lambda x: x.unfold(1, 2, 1),
        "detach": lambda x: x.detach(),
        "real": lambda x: x.real,
        "imag of conj": lambda x: x.conj().imag,
        "view_as_real": nbgrad.view_as_real,
    },
)
def test_views_are_zero_tensors(view):
    got, twin = view(zero(2, 3, dtype=complex128)), view(dense(2, 3, dtype=complex128))
    assert got.is_zerotensor()
    assert (got.shape, got.stride(), got.dtype) == (twin.shape, twin.stride(), twin.dtype)


@cases(
    "duplicate",
    {
        "clone": nbgrad.clone,
        "zeros_like": nbgrad.zeros_like,
        "empty_like": lambda x: nbgrad.empty_like(x).fill_(2),
        "new_zeros": lambda x: x.new_zeros(2),
        "advanced index": lambda x: x[[1, 0]],
        "to": lambda x: x.to(float32),
        "forced copy": lambda x: x.to(float64, copy=True),
        "contiguous": lambda x: x.t().contiguous(),
        "reshape": lambda x: x.t().reshape(6),
        "neg": nbgrad.neg,
        "cat": lambda x: nbgrad.cat([x, x]),
    },
)
def test_copies_are_ordinary(duplicate):
    assert_ordinary(duplicate(zero(2, 3)), values(duplicate(dense(2, 3))))


def test_a_conversion_with_nothing_to_do_returns_the_tensor(device):
    z = zero(3)
    assert z.to(float64) is z and z.to(device) is z and z.contiguous() is z


def test_lazy_flags_survive_views_and_shortcuts():
    conj = nbgrad.tensor([1 + 2j, 3 - 4j], dtype=complex128).conj()
    assert conj.view(2, 1).is_conj() and conj.imag.as_strided((1,), (2,)).is_neg()
    for flagged in (conj, conj.imag, zero(2, dtype=complex128).conj()):
        for fresh in (nbgrad.empty_like(flagged), flagged.clone()):
            assert not (fresh.is_conj() or fresh.is_neg() or fresh.is_zerotensor())
    assert (zero(2, dtype=complex128) + conj).tolist() == [1 - 2j, 3 + 4j]
    assert (conj.imag - zero(2)).tolist() == [-2, 4]


def test_copying_from_one_fills_with_zeros():
    target = nonfinite()
    with pytest.raises(RuntimeError):
        target.copy_(zero(7))
    assert_ordinary(target.copy_(zero(1)), [0, 0, 0])
    target[:2] = zero(2)
    assert target.tolist() == [0, 0, 1]


@cases(
    "case",
    {
        "z * x": (lambda: zero(2, 1) * nonfinite(), (2, 3)),
        "x * z": (lambda: nonfinite() * zero(2, 1), (2, 3)),
        "z * inf": (lambda: zero(3) * INF, (3,)),
        "z + z": (lambda: zero(2, 1) + zero(3), (2, 3)),
        "z - z": (lambda: nbgrad.sub(zero(2, 1), zero(3), alpha=2), (2, 3)),
        "z / x": (lambda: zero(3) / nonfinite(), (3,)),
        "z / 0": (lambda: zero(3) / 0, (3,)),
        "dot": (lambda: nbgrad.dot(zero(3), nonfinite()), ()),
        "vdot": (lambda: nbgrad.vdot(nonfinite(), zero(3)), ()),
        "outer": (lambda: nbgrad.outer(nonfinite(), zero(2)), (3, 2)),
        "mm": (lambda: nbgrad.mm(zero(2, 3), nonfinite().view(3, 1)), (2, 1)),
        "mv": (lambda: nbgrad.mv(nonfinite().view(1, 3), zero(3)), (1,)),
        "bmm": (lambda: nbgrad.bmm(zero(1, 2, 3), nonfinite().view(1, 3, 1)), (1, 2, 1)),
        "matmul": (lambda: nonfinite().view(1, 3) @ zero(2, 3, 2), (2, 1, 2)),
    },
)
def test_shortcuts_to_zero(case):
    compute, shape = case
    assert compute().is_zerotensor() and compute().shape == shape


@cases(
    "case",
    {
        "x + z": (lambda x: x + zero(3), [1, 2, 3]),
        "z + x": (lambda x: zero(3) + x, [1, 2, 3]),
        "z - x": (lambda x: zero(3) - x, [-1, -2, -3]),
        "alpha": (lambda x: nbgrad.sub(zero(3), x, alpha=2), [-2, -4, -6]),
        "infinite alpha": (lambda x: nbgrad.add(x, zero(3), alpha=INF), [1, 2, 3]),
        "broadcast": (lambda x: zero(2, 1) + x, [[1, 2, 3], [1, 2, 3]]),
        "number": (lambda x: 1 - zero(3), [1, 1, 1]),
        "add out": (lambda x: nbgrad.add(zero(3), x, alpha=2, out=vector()), [2, 4, 6]),
        "mul out": (lambda x: nbgrad.mul(zero(3), nonfinite(), out=vector()), [0, 0, 0]),
        "mul_": (lambda x: nonfinite().mul_(zero(3)), [0, 0, 0]),
    },
)
def test_shortcuts_to_an_ordinary_tensor(case):
    compute, expected = case
    x = vector()
    assert_ordinary(compute(x), expected)
    assert x.tolist() == [1, 2, 3]


def test_division_without_a_shortcut():
    assert_equal(zero(1) / zero(1), [NAN])
    assert_equal(double([1, -1, 0, NAN]) / zero(4), [INF, -INF, NAN, NAN])
    assert_equal(nbgrad.div(zero(3), double([2, 0, NAN]), rounding_mode="floor"), [0, NAN, NAN])


@pytest.mark.parametrize("compute", [operator.add, operator.mul, operator.truediv])
def test_shortcuts_promote_like_their_dense_twins(compute):
    others = [True, 2, 2.5, 2j, double(2.0), vector(), vector().int()]
    for dtype in (nbgrad.bool, int64, float32, complex128):
        for other in others:
            for size in ((), (3,)):
                got, twin = (compute(new(*size, dtype=dtype), other) for new in (zero, dense))
                assert got.dtype is twin.dtype
                assert_equal(got, twin)


@cases(
    "misuse",
    {
        "view": lambda new: new(2, 3).t().view(6),
        "as_strided": lambda new: new(2, 3).as_strided((4,), (5,)),
        "mul sizes": lambda new: new(2) * vector(),
        "add sizes": lambda new: new(2) + new(3),
        "dot sizes": lambda new: nbgrad.dot(new(2), vector()),
        "mm sizes": lambda new: nbgrad.mm(new(2, 2), dense(3, 1)),
        "mm dtypes": lambda new: nbgrad.mm(new(2, 2), dense(2, 1, dtype=float32)),
        "float alpha": lambda new: nbgrad.add(new(1, dtype=int64), nbgrad.tensor([1]), alpha=0.5),
        "bool sub": lambda new: new(1, dtype=nbgrad.bool) - nbgrad.tensor([True]),
    },
)
def test_errors_are_those_of_the_dense_twin(misuse):
    for new in (dense, zero):
        with pytest.raises(RuntimeError):
            misuse(new)


def test_as_an_index():
    assert vector()[zero(2, dtype=int64)].tolist() == [1, 1]
    assert vector()[zero(3, dtype=nbgrad.bool)].shape == (0,)


def test_optional_arguments_and_lists_are_read_as_zeros_and_left_alone():
    z = zero(3)
    parts = [z, vector()]
    assert_ordinary(nbgrad.cat(parts), [0, 0, 0, 1, 2, 3])
    assert_ordinary(nbgrad.nn.functional.linear(vector(), dense(3, 3) + 1, z), [6, 6, 6])
    assert parts[0] is z and z.is_zerotensor()


def test_reading():
    assert (zero().item(), float(zero(1)), bool(zero()), f"{zero():.1f}") == (0, 0, False, "0.0")
    assert zero(2, 1).tolist() == [[0], [0]]
    for size in ((), (0,), (2, 3), (1001,)):
        assert repr(zero(*size)) == repr(dense(*size))


@pytest.mark.host
def test_numpy_has_nothing_to_share():
    z = zero(2)
    for export in (z.numpy, lambda: np.asarray(z)):
        with pytest.raises(RuntimeError):
            export()
    z.numpy(force=True)[0] = 1
    assert z.numpy(force=True).tolist() == [0, 0]


@pytest.mark.parametrize(
    "trip", [copy.copy, copy.deepcopy, lambda z: pickle.loads(pickle.dumps(z))]
)
def test_round_trips_stay_zero_tensors(trip):
    back = trip(zero(*HUGE))
    assert back.is_zerotensor() and (back.shape, back.dtype) == (HUGE, float64)


def test_shortcuts_are_differentiable():
    z, w = zero(3).requires_grad_(), vector().requires_grad_()
    (z * w + nbgrad.add(z, w, alpha=2) + z.exp()).sum().backward()
    assert (z.grad.tolist(), w.grad.tolist()) == ([3, 4, 5], [2, 2, 2])
    assert z.is_zerotensor()


@cases("loss", {"mul": lambda w: (w * zero(2)).sum(), "sgn": lambda w: w.sgn().sum()})
def test_autograd_hands_out_only_ordinary_tensors(loss):
    seen = []

    class Spy(nbgrad.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            seen.append(g.is_zerotensor())
            return g

    w = leaf([1.0, -2.0])
    assert_ordinary(nbgrad.autograd.grad(loss(w), w)[0], [0, 0])
    loss(w).backward()
    assert_ordinary(w.grad, [0, 0])
    loss(Spy.apply(w)).backward()
    hooked = w * 1
    hooked.register_hook(lambda g: seen.append(g.is_zerotensor()))
    loss(hooked).backward()
    assert seen == [False, False]


@cases(
    "case",
    {
        "mul": (lambda: dual(nonfinite()) * vector(), [1, 2, 3]),
        "rmul": (lambda: vector() * dual(nonfinite()), [1, 2, 3]),
        "div": (lambda: dual(nonfinite()) / vector(), [1, 1 / 2, 1 / 3]),
        "dot": (lambda: nbgrad.dot(dual(nonfinite()), vector()), 6),
        "matmul": (lambda: dual(nonfinite()).view(1, 3) @ vector().view(3, 1), [[6]]),
        "times zero": (lambda: dual(vector()) * zero(3), [0, 0, 0]),
        "into a constant": (lambda: vector().mul_(dual(vector())), [1, 2, 3]),
        "by a constant": (lambda: dual(vector()).mul_(vector()), [1, 2, 3]),
        "overwritten": (lambda: dual(vector()).copy_(vector()), [0, 0, 0]),
        "zero tangent": (lambda: make_dual(vector(), zero(3)).add_(dual(vector())), [1, 1, 1]),
    },
)
def test_an_absent_tangent_is_dropped(case):
    compute, expected = case
    with dual_level():
        assert_ordinary(tangent(compute()), expected)


def test_an_output_tangent_is_fresh_and_has_the_primals_dtype():
    with dual_level():
        x = dual(vector())
        assert_ordinary(tangent(x + vector()), [1, 1, 1])
        assert tangent(x).tolist() == [1, 1, 1]
        assert tangent(dual(nbgrad.tensor(1.0)) + 1.0).dtype is float32
        assert tangent(vector() * vector()) is None


@cases(
    "loss",
    {"by hand": lambda a, b: (a - b).square().mean(), "mse_loss": nbgrad.nn.functional.mse_loss},
)
def test_forward_mode_over_the_backward_of_a_mean(loss):
    with dual_level():
        w = dual(leaf([0.0, 1.0, 5.0]))
        (gradient,) = nbgrad.autograd.grad(loss(w, vector()), w)
        assert_close(tangent(gradient), [2 / 3] * 3)


@pytest.mark.parametrize("mode", [None, "trunc", "floor"])
@pytest.mark.parametrize("method", ["div", "div_"])
@pytest.mark.parametrize("home", ["cpu", "last_accel"], indirect=True)
def test_forward_mode_of_division(method, mode, home):
    slopes = {(0,): [0.5, 0.25], (1,): [-1.75, 0.4375], (0, 1): [-1.25, 0.6875]}
    for duals, slope in slopes.items():
        with dual_level():
            operands = double([7, -7], home), double([2, 4], home)
            top, bottom = (dual(x) if i in duals else x for i, x in enumerate(operands))
            result = getattr(top, method)(bottom, rounding_mode=mode)
            assert_close(tangent(result), [0, 0] if mode else slope)
            assert tangent(result).device == nbgrad.device(home)
