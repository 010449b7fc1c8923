"""Random basic and advanced indices, read and assigned."""

import numpy as np
import pytest
from helpers import (
    assert_equal,
    contiguous,
    make,
    meaningful_strides,
    small_integers,
    stepped,
    transposed,
    values,
)

import nbgrad

TRIALS = 150
each_layout = pytest.mark.parametrize("layout", [contiguous, transposed, stepped])


def random_slice(rng, size):
    start, stop = (
        None if rng.random() < 0.4 else int(rng.integers(-size - 2, size + 3)) for _ in "ab"
    )
    return slice(start, stop, int(rng.integers(1, 4)))


def random_key(rng, shape, kinds):
    """Index arrays in one key all broadcast, and at most one is a mask."""
    key, dim, has_array, has_mask = [], 0, False, False
    length = int(rng.integers(1, 4))
    while dim < len(shape) and rng.random() < 0.9:
        size, kind = shape[dim], rng.choice(kinds)
        if kind == "new":
            key.append(None)
        elif kind == "ellipsis" and not any(each is ... for each in key):
            key.append(...)
            dim = int(rng.integers(dim + 1, len(shape) + 1))
            key += [random_slice(rng, size) for size in shape[dim:]]
            break
        elif kind == "mask" and not has_array:
            covered = shape[dim : dim + int(rng.integers(1, 3))]
            key.append(rng.random(covered) < 0.6)
            dim, has_array, has_mask = dim + len(covered), True, True
        elif kind == "array" and not has_mask:
            key.append(rng.integers(-size, size, [(length,), (2, 1), (1,)][rng.integers(3)]))
            dim, has_array = dim + 1, True
        else:
            key.append(int(rng.integers(-size, size)) if kind == "int" else random_slice(rng, size))
            dim += 1
    return tuple(key)


BASIC = ["int", "slice", "slice", "new", "ellipsis"]
# Without plain integers: next to an index array, NumPy and PyTorch place their result differently.
ADVANCED = ["array", "array", "mask", "slice", "new", "ellipsis"]


def trials(rng, kinds):
    for _ in range(TRIALS):
        shape = tuple(rng.integers(1, 6, rng.integers(1, 5)).tolist())
        yield np.arange(np.prod(shape), dtype=float).reshape(shape), random_key(rng, shape, kinds)


def key_for(key, device=None, lib=nbgrad):
    return tuple(make(k, device=device, lib=lib) if isinstance(k, np.ndarray) else k for k in key)


@each_layout
@pytest.mark.parametrize("kinds", [BASIC, ADVANCED], ids=["basic", "advanced"])
def test_reading_and_its_gradient_match_numpy(kinds, layout, device, rng):
    for a, key in trials(rng, kinds):
        x = make(a, None, layout, device).requires_grad_()
        selected = x[key_for(key, device)]
        assert_equal(selected, a[key], (a.shape, key))
        weights, expected = small_integers(rng, tuple(selected.shape), "float64"), np.zeros(a.size)
        np.add.at(expected, np.asarray(a[key], int), weights)
        selected.backward(make(weights, device=device))
        assert_equal(x.grad, expected.reshape(a.shape), (a.shape, key))


@each_layout
@pytest.mark.parametrize("kinds", [BASIC, ADVANCED], ids=["basic", "advanced"])
def test_assignment_matches_numpy(kinds, layout, device, rng):
    for a, key in trials(rng, kinds):
        x, shape = make(a, None, layout, device), np.shape(a[key])
        source = -rng.random(shape[rng.integers(len(shape) + 1) :])
        if len(np.unique(a[key])) < np.size(a[key]):  # which of two writes stays is unspecified
            source = np.array(-1.0)
        x[key_for(key, device)] = make(source, device=device) if np.ndim(source) else float(source)
        a[key] = source
        assert_equal(x, a, (a.shape, key, np.shape(source)))


def test_mixed_keys_match_torch(device, rng, torch):
    for a, key in [*trials(rng, BASIC + ADVANCED), *trials(rng, BASIC + ADVANCED)]:
        x, twin = make(a, device=device), make(a, lib=torch)
        ours, theirs = key_for(key, device), key_for(key, lib=torch)
        assert_equal(x[ours], twin[theirs], (a.shape, key))
        if not any(isinstance(each, np.ndarray) for each in key):
            assert meaningful_strides(x[ours]) == meaningful_strides(twin[theirs])
        x[ours] *= -2
        twin[theirs] *= -2
        assert_equal(x, twin, (a.shape, key))


@pytest.mark.parametrize(
    "key",
    [True, False, [2, 0], [], [True, False, True], ([0, 1], [3, 2]), np.int64(1), np.array([1, 1]),
     range(2), (..., np.int32(-1)), slice(np.int64(1), 10**30), (None, True, 1)],
    ids=repr,
)  # fmt: skip
def test_keys_that_are_not_tensors(key, device):
    a = np.arange(12.0).reshape(3, 4)
    assert_equal(make(a, device=device)[key], a[key])


def test_equal_keys_of_different_types_are_told_apart(device):
    x = nbgrad.arange(6, device=device).view(2, 3)
    assert [x[1].shape, x[True].shape, x[0].shape, x[False].shape] == [
        (3,),
        (1, 2, 3),
        (3,),
        (0, 2, 3),
    ]
    with pytest.raises(IndexError):
        x[1.0]


def test_advanced_indexing_copies(device):
    x = nbgrad.arange(4.0, device=device)
    x[[0, 1]].zero_()
    x[x > 1].zero_()
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("length", [9, 70_001])
def test_overlapping_assignment_is_right_or_refused(length, device):
    a = np.arange(float(length))
    for target, source in [
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[:-1:2], np.s_[1::2]),
        (np.arange(length)[::-1].copy(), np.s_[:]),
    ]:
        x, expected = make(a, device=device), a.copy()
        try:
            x[target] = x[source]
        except RuntimeError as error:
            assert "memory location" in str(error)
        else:
            expected[target] = a[source]
        assert_equal(values(x), expected)
