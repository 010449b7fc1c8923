"""A composite gives the same results before and after it has been called often enough to fuse."""

import pytest
from helpers import assert_equal, outputs
from operator_table import OPS

import nbgrad
from nbgrad.fusion import recurring
from nbgrad.graph.plans import clear_plans

NAMES = "tril roll repeat diag cartesian_prod masked_scatter isin diff sort median mode rot90"
NAMES += " meshgrid take_along_dim"


@pytest.fixture(autouse=True)
def fuses_the_second_call(monkeypatch):
    monkeypatch.setattr(recurring, "CALLS_BEFORE_FUSING", 1)
    clear_plans()
    yield
    clear_plans()


@pytest.mark.parametrize("op", [op for op in OPS if op.name in NAMES.split()], ids=str)
def test_fusing_changes_nothing(op):
    for arrays in op.arrays("float64"):
        sample = arrays.tensors()
        first, *later = (op(sample) for _ in range(3))
        for result in later:
            assert type(result) is type(first)
            for got, expected in zip(outputs(result), outputs(first), strict=True):
                assert_equal(got, expected)
                assert got.stride() == expected.stride()


def test_other_arguments_are_not_taken_for_those_that_were_fused():
    x, out = nbgrad.ones(2, 2), nbgrad.empty(2, 2)
    for _ in range(3):
        assert x.triu(1).sum() == 1 and x.triu(diagonal=0).sum() == 3
        assert nbgrad.triu(x, 1, out=out) is out
    with pytest.raises(TypeError):
        x.triu(1.0)
    assert x.requires_grad_().triu(1).requires_grad


def test_a_failed_check_still_raises():
    x, source = nbgrad.zeros(2), nbgrad.ones(1)
    for _ in range(3):
        assert x.masked_scatter(nbgrad.tensor([False, True]), source).tolist() == [0, 1]
    with pytest.raises(RuntimeError, match="fewer than the mask selects"):
        x.masked_scatter(nbgrad.tensor([True, True]), source)
