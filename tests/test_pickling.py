"""Pickling and copying tensors."""

import base64
import copy
import pickle

import pytest
from helpers import DTYPES, assert_equal, cases, expanded, leaf, make, small_integers, stepped

import nbgrad

# Written by version 0.1.0. Every later version must read it: add new pickles, never replace this.
STORED = base64.b64decode(
    "gASV+AAAAAAAAACMD25iZ3JhZC5waWNrbGluZ5SMDnJlYnVpbGRfdGVuc29ylJOUKIwObmJncmFkLl90ZW5zb3KUjAZU"
    "ZW5zb3KUk5SMFm51bXB5Ll9jb3JlLm11bHRpYXJyYXmUjAxfcmVjb25zdHJ1Y3SUk5SMBW51bXB5lIwHbmRhcnJheZST"
    "lEsAhZRDAWKUh5RSlChLAUsBSwKGlGgJjAVkdHlwZZSTlIwCZjiUiYiHlFKUKEsDjAE8lE5OTkr/////Sv////9LAHSU"
    "YolDEAAAAAAAAPg/AAAAAAAAAMCUdJRiSwFLAoaUjAdmbG9hdDY0lIwDY3B1lIh0lFKULg=="
)

each_trip = cases(
    "trip",
    {
        "deepcopy": copy.deepcopy,
        "protocol 2": lambda x: pickle.loads(pickle.dumps(x, 2)),
        "protocol 5": lambda x: pickle.loads(pickle.dumps(x, 5)),
    },
)


class Subclass(nbgrad.Tensor):
    pass


def test_a_stored_pickle_still_loads():
    tensor = pickle.loads(STORED)
    assert (tensor.tolist(), tensor.dtype) == ([[1.5, -2.0]], nbgrad.float64)
    assert tensor.requires_grad and tensor.is_leaf


@each_trip
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_trip_gives_an_equal_and_separate_tensor(dtype, trip, device, rng):
    for shape, layout in [((), stepped), ((0, 2), stepped), ((2, 3), stepped), ((2, 3), expanded)]:
        original = make(small_integers(rng, shape, dtype), dtype, layout, device).conj()
        expected, back = original.clone(), trip(original)
        assert (back.dtype, back.device) == (original.dtype, original.device)
        assert_equal(back, expected)
        (back[0] if shape == (2, 3) else back).fill_(1)
        assert_equal(original, expected)


@each_trip
def test_class_attributes_and_requires_grad_survive(trip):
    original = Subclass([1.0, 2.0]).requires_grad_()
    original.label = ["weights"]
    (original * 2).sum().backward()
    back = trip(original)
    assert type(back) is Subclass and back.label == ["weights"] and back.label is not original.label
    back.grad = None
    (back * 3).sum().backward()
    assert (back.grad.tolist(), original.grad.tolist()) == ([3, 3], [2, 2])


@each_trip
def test_other_objects_survive(trip):
    assert trip(nbgrad.float16) is nbgrad.float16
    for each in (nbgrad.device("cpu"), nbgrad.Size([2, 3]), nbgrad.strided):
        assert trip(each) == each and type(trip(each)) is type(each)
    back = trip(nbgrad.empty(2, 3, device="meta"))
    assert back.is_meta and back.shape == (2, 3)


def test_deepcopy_keeps_sharing_and_gradients():
    x = leaf([1.0, 2.0, 3.0])
    x.sum().backward()
    whole, tail = copy.deepcopy([x, x.detach()[1:]])
    tail.zero_()
    assert (whole.tolist(), x.tolist()) == ([1, 0, 0], [1, 2, 3])
    assert whole.grad.tolist() == [1, 1, 1] and whole.grad is not x.grad


def test_deepcopy_refuses_a_tensor_with_history():
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(leaf(1.0) * 2)


def test_a_shallow_copy_shares_memory():
    x = nbgrad.zeros(2)
    copy.copy(x).add_(1)
    assert x.tolist() == [1, 1]
