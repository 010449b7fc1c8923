"""Anomaly detection: stopping at the first NaN gradient, and naming the forward line behind it."""

import inspect
from pathlib import Path

import pytest
from helpers import NAN, assert_equal, cases, double, leaf

import nbgrad
from nbgrad.autograd import Function, detect_anomaly, set_detect_anomaly


class Poisoned(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * NAN


def pointwise(x):
    return x.sqrt()


def in_place(x):
    return x.sqrt_()


def product(x):
    return x.dot(double([NAN, 1]))


def custom(x):
    return Poisoned.apply(x)


def loss(step, x):
    before = x * 2
    return (step(before) + 1).sum()


def assert_ends_at(message, step):
    """The last frame of the traceback in a message is the body of a one-line function."""
    lines, first = inspect.getsourcelines(step)
    frame = f'{Path(__file__).name}", line {first + 1}, in {step.__name__}'
    assert frame in message.rpartition('File "')[2]
    assert lines[1].strip() in message.rpartition(frame)[2]


@pytest.mark.parametrize("step", [pointwise, in_place, product, custom])
def test_the_forward_line_is_named(step):
    x = leaf([-1.0, 4.0])
    loss(step, x).backward()  # the calls are now planned, with no thought of anomalies
    assert x.grad[0].isnan()
    x.grad = None
    with detect_anomaly(), pytest.raises(RuntimeError, match="returned nan values") as caught:
        loss(step, x).backward()
    assert_ends_at(str(caught.value), step)
    assert "in loss" in str(caught.value) and x.grad is None


def test_the_node_and_its_output_are_named():
    with detect_anomaly(), pytest.raises(RuntimeError, match=r"MulBackward.*its 1th output"):
        (double(NAN) * leaf(1.0)).backward()


def test_a_forward_pass_outside_the_block_has_no_known_line():
    result = loss(pointwise, leaf([-1.0]))
    with detect_anomaly(), pytest.raises(RuntimeError, match=r"(?s)nan.*outside detect_anomaly"):
        result.backward()


def test_infinities_and_nans_in_the_forward_pass_alone_are_no_anomaly():
    x = leaf([0.0, 4.0])
    with detect_anomaly():
        (x.sqrt() + NAN).sum().backward()
    assert_equal(x.grad, [float("inf"), 0.25])


def test_without_check_nan_only_errors_are_traced():
    x = leaf([-1.0, 4.0])
    with detect_anomaly(check_nan=False):
        pointwise(x).sum().backward()
        assert_equal(x.grad, [NAN, 0.25])
        with pytest.raises(RuntimeError, match="modified") as caught:
            pointwise(x).add_(1).sum().backward()
    assert_ends_at(str(caught.value), pointwise)


def test_another_error_keeps_its_type_and_gains_a_note(monkeypatch):
    monkeypatch.setattr(Poisoned, "backward", staticmethod(lambda ctx, g: {}["absent"]))
    with detect_anomaly(), pytest.raises(KeyError, match="absent") as caught:
        custom(leaf(1.0)).backward()
    assert_ends_at(caught.value.__notes__[-1], custom)


@cases("block", {"detect": detect_anomaly, "set": lambda: set_detect_anomaly(True)})
def test_blocks_nest_and_end_after_an_error(block):
    x = leaf(-1.0)
    with pytest.raises(RuntimeError, match="nan"), block():
        with set_detect_anomaly(False):
            x.sqrt().backward()
        assert nbgrad.is_anomaly_enabled()
        x.sqrt().backward()
    assert x.grad.isnan() and not nbgrad.is_anomaly_enabled()
    x.sqrt().backward()


def test_a_plain_call_sets_the_mode_at_once():
    set_detect_anomaly(True)
    try:
        assert nbgrad.is_anomaly_enabled()
    finally:
        set_detect_anomaly(False)
    assert not nbgrad.is_anomaly_enabled()
