"""Size, depth and repetition: time and memory stay linear, and every cache has a limit."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
from processes import evaluate

import nbgrad
from nbgrad.graph.forward import Carrier
from nbgrad.graph.plans import PLAN_LIMIT, VARIANT_LIMIT
from nbgrad.primitives import taps

pytestmark = pytest.mark.host
reads_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads its memory in /proc")


def sizes(name, quick, full):
    return pytest.mark.parametrize(
        name,
        [pytest.param(quick, id="quick"), pytest.param(full, id="full", marks=pytest.mark.slow)],
    )


@sizes("length", 2**17, 2**31 + 2**17)
def test_a_long_vector(length):
    evaluate("scale", f"long_vector({length})")


def test_offsets_and_strides_beyond_32_bits():
    far = 2**31 + 5
    whole = nbgrad.empty(2 * far + 8, dtype=nbgrad.uint8)  # of which only three pages are touched
    rows = whole.as_strided((3, 8), (far, 1))
    rows.copy_(nbgrad.arange(24).view(3, 8))
    assert whole.numpy()[[0, far, 2 * far + 7]].tolist() == [0, 8, 23]
    assert rows.sum(0)[0] == 24 and rows.t().contiguous()[1].tolist() == [1, 9, 17]
    assert whole[nbgrad.tensor([2 * far + 1, -1])].tolist() == [17, 23]
    assert rows[nbgrad.tensor([2], dtype=nbgrad.int32)][0, 0] == 16


@sizes("depth", 20_000, 1_000_000)
def test_a_deep_graph(depth):
    print(evaluate("scale", f"deep_graph({depth})"))


@reads_proc
@sizes("count_and_limit", (1500, 200), (100_000, PLAN_LIMIT))
def test_many_shapes(count_and_limit):
    print(evaluate("scale", f"many_shapes{count_and_limit}"))


@reads_proc
@pytest.mark.parametrize("compiled", ["nothing", "loss", "step"])
@sizes("count", 2000, 100_000)
def test_training_has_flat_memory(count, compiled):
    print(evaluate("scale", f"training({count}, {compiled!r})"))


def strided_ones(step):
    """Each has a spec of its own, but makes no plan, so the plan cache never starts afresh."""
    return nbgrad.from_numpy(np.ones(2 * step, np.float32)[::step])


def test_a_plan_keeps_few_launches_for_the_layouts_of_gradients():
    x = nbgrad.ones(2, requires_grad=True)
    for step in range(1, 3 * VARIANT_LIMIT):
        y = x * 2
        assert nbgrad.autograd.grad(y, x, strided_ones(step))[0].tolist() == [2, 2]
    assert 0 < len(y._node.rule.edges[0].fused) <= VARIANT_LIMIT


def test_a_plan_keeps_few_launches_for_the_layouts_of_tangents():
    x = nbgrad.ones(2)
    for step in range(2, 3 * VARIANT_LIMIT):
        tangent = strided_ones(step)
        assert nbgrad.func.jvp(lambda x: x * 2, (x,), (tangent,))[1].tolist() == [2, 2]
    carriers = [each for each in gc.get_objects() if type(each) is Carrier]
    assert 0 < max(len(each.fused) for each in carriers) <= VARIANT_LIMIT


def test_tables_for_resampling_are_limited_in_bytes(monkeypatch):
    def resample(length):
        x = nbgrad.ones(1, 1, length)
        assert nbgrad.nn.functional.interpolate(x, 2 * length).sum() == 2 * length

    monkeypatch.setattr(taps, "MOST_BYTES", 1 << 20)
    resample(20_000)
    tracemalloc.start()
    try:
        for length in range(20_001, 20_040):
            resample(length)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 4 << 20  # the tables come to 12 MB
