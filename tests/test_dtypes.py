"""Conversions, promotion, and arithmetic at the edges of each dtype."""

import itertools
import operator

import numpy as np
import pytest
from helpers import (
    COMPLEXES,
    DTYPES,
    FLOATS,
    INF,
    INTEGERS,
    NAN,
    assert_close,
    assert_equal,
    dtype_name,
    make,
    small_integers,
    values,
)

import nbgrad

ALL_16_BITS = np.arange(2**16, dtype=np.uint32)


def assert_identical(got, expected):
    """Equal, with the signs of zeros too."""
    assert_equal(got, expected)
    numbers = ~np.isnan(expected)
    assert_equal(np.signbit(values(got))[numbers], np.signbit(expected)[numbers])


def around_ties(representable, dtype):
    """Each finite value, each midpoint between two, and the floats either side of those."""
    ordered = np.unique(representable[np.isfinite(representable)]).astype(np.float64)
    ties = ((ordered[1:] + ordered[:-1]) / 2).astype(dtype)
    near = [np.nextafter(ties, dtype(limit)) for limit in (-INF, INF)]
    return np.concatenate([ordered.astype(dtype), ties, *near, np.array([INF, -INF, -0.0], dtype)])


@pytest.mark.parametrize("wide", ["float32", "float64"])
def test_every_float16_widens_exactly(wide, device):
    halves = ALL_16_BITS.astype(np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        assert_identical(make(halves, wide, device=device), halves.astype(wide))


def test_float16_rounds_to_nearest_even(device):
    singles = around_ties(ALL_16_BITS.astype(np.uint16).view(np.float16), np.float32)
    singles = np.append(singles, np.float32([65519.996, 65520, 1e30, 1e-30, NAN]))
    with np.errstate(over="ignore"):
        assert_identical(make(singles, "float16", device=device), singles.astype(np.float16))


def test_bfloat16_rounds_to_nearest_even(device):
    singles = around_ties((ALL_16_BITS << 16).view(np.float32), np.float32)
    bits = singles.view(np.uint32)
    kept, dropped = bits >> 16, bits & 0xFFFF
    up = (dropped > 0x8000) | ((dropped == 0x8000) & (kept % 2 == 1))
    assert_identical(make(singles, "bfloat16", device=device), ((kept + up) << 16).view(np.float32))


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_no_nan_narrows_to_a_number(narrow, device):
    nans = np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800001]).view(np.float32)
    assert make(nans, narrow, device=device).isnan().all()


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_narrow_floats_are_computed_in_float32(narrow, device, rng):
    x, y = (make(rng.standard_normal(3001), narrow, device=device) for _ in range(2))
    for compute in (operator.mul, operator.truediv, lambda a, b: a.exp(), nbgrad.atan2):
        assert_equal(compute(x, y), compute(x.float(), y.float()).to(x.dtype))
    ones = nbgrad.ones(4096, dtype=x.dtype, device=device)  # a narrow total would stop growing
    assert [ones.sum(), ones.cumsum(0)[-1], ones @ ones, ones.mean()] == [4096, 4096, 4096, 1]


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("source", DTYPES)
def test_conversions_match_numpy(source, device):
    x = make(np.array([0, 1, 2.75, 100.5, 0.25] * 7), source, device=device)
    for target in DTYPES:
        converted = x.to(getattr(nbgrad, target))
        assert dtype_name(converted) == target
        assert_equal(converted, values(x).astype("float32" if target == "bfloat16" else target))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_edges_match_numpy(dtype, device):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.min + 1, -7, -1, 1, 2, 7, limits.max]).astype(dtype)
    a, b = edges[:, None], edges[edges != 0]
    x, y = make(a, device=device), make(b, device=device)
    with np.errstate(over="ignore"):
        for compute in (operator.add, operator.mul, operator.floordiv, operator.mod, operator.lt):
            assert_equal(compute(x, y), compute(a, b), compute)
        assert_equal(x.fmod(y), np.fmod(a, b))
        assert_equal(abs(x), abs(a))
        assert_equal(x**3, a**3)


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, INF, -INF, NAN]


@pytest.mark.parametrize(
    "name",
    ["div", "floor_divide", "remainder", "fmod", "pow", "atan2", "maximum", "minimum", "logaddexp"],
)
def test_special_pairs_match_numpy(name, device):
    a = np.array(SPECIAL)
    with np.errstate(all="ignore"):
        expected = getattr(np, {"div": "divide"}.get(name, name))(a[:, None], a)
    x = make(a, device=device)
    assert_close(getattr(nbgrad, name)(x[:, None], x), expected)


@pytest.mark.parametrize(
    "name",
    [
        "abs",
        "sign",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "log",
        "log1p",
        "sigmoid",
        "tanh",
        "relu",
        "round",
        "nan_to_num",
    ],
)
def test_special_values_and_their_gradients_match_torch(name, device, torch):
    x, twin = (make(SPECIAL, lib=lib).requires_grad_() for lib in (nbgrad, torch))
    got, expected = getattr(x.to(device), name)(), getattr(twin, name)()
    assert_close(got, expected)
    got.sum().backward()
    expected.sum().backward()
    assert_close(x.grad[:-1], twin.grad[:-1])  # at NaN no derivative is defined


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS, *COMPLEXES])
def test_result_dtypes_and_values_match_torch(dtype, device, torch, rng):
    a = small_integers(rng, (4, 4), dtype)
    x, twin = make(a, dtype, device=device), make(a, dtype, lib=torch)
    for name, *arguments in [("sum",), ("prod", 0), ("cumsum", 1), ("abs",), ("exp",), ("any",)]:
        got, expected = getattr(x, name)(*arguments), getattr(twin, name)(*arguments)
        assert dtype_name(got) == dtype_name(expected), name
        assert_close(got, expected, name)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("compute", [operator.add, operator.mul, operator.truediv, operator.eq])
def test_promotion_matches_torch(compute, torch):
    def operands(lib, device):
        tensors = [
            lib.ones(shape, dtype=getattr(lib, dtype), device=device)
            for dtype in DTYPES
            for shape in ((), (2,))
        ]
        return itertools.product(tensors, [*tensors, True, 2, 2.5, 2j])

    for (x, y), (a, b) in zip(operands(nbgrad, "meta"), operands(torch, "cpu")):
        if torch.result_type(a, b) is not torch.complex32:  # which nbgrad does not have
            assert str(nbgrad.result_type(x, y)).endswith(str(torch.result_type(a, b))[5:]), (a, b)
            assert dtype_name(compute(x, y)) == dtype_name(compute(a, b)), (a, b)
            assert dtype_name(compute(y, x)) == dtype_name(compute(b, a)), (a, b)


def test_dtype_relations_match_torch(torch):
    for first, second in itertools.product(DTYPES, repeat=2):
        ours, theirs = ((getattr(lib, first), getattr(lib, second)) for lib in (nbgrad, torch))
        promoted = str(torch.promote_types(*theirs)).removeprefix("torch.")
        assert nbgrad.promote_types(*ours) is getattr(nbgrad, promoted)
        assert nbgrad.can_cast(*ours) == torch.can_cast(*theirs)


def test_limits_match_numpy():
    for name in INTEGERS:
        ours, theirs = nbgrad.iinfo(getattr(nbgrad, name)), np.iinfo(name)
        assert (ours.min, ours.max, ours.bits) == (theirs.min, theirs.max, theirs.bits)
    for name in ("float16", "float32", "float64"):
        ours, theirs = nbgrad.finfo(getattr(nbgrad, name)), np.finfo(name)
        assert (ours.eps, ours.max, ours.tiny) == (theirs.eps, theirs.max, theirs.tiny)
    assert nbgrad.finfo(nbgrad.bfloat16).eps == 2**-7


def test_default_dtype_reaches_calls_that_were_already_planned():
    counts = nbgrad.arange(1, 3)
    for dtype in (nbgrad.float32, nbgrad.float64, nbgrad.float32):
        nbgrad.set_default_dtype(dtype)
        made = [counts / counts, counts * 0.5, counts.exp(), nbgrad.tensor(0.5), nbgrad.rand(1)]
        assert {tensor.dtype for tensor in made} == {dtype} == {nbgrad.get_default_dtype()}


def test_typed_constructors():
    names = ["Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double"]
    for name, dtype in zip(names, DTYPES):
        kind = getattr(nbgrad, f"{name}Tensor")
        tensor = kind([1, 0])
        assert (dtype_name(tensor), tensor.tolist()) == (dtype, [1, 0])
        assert isinstance(tensor, kind)
