"""vmap against a loop, for every operator and in combination with differentiation."""

import itertools

import numpy as np
import pytest
from helpers import assert_close, assert_equal, cases, double, make, outputs, transposed, values
from operator_table import OPS

import nbgrad
from nbgrad.func import grad, jvp, vjp, vmap

SIZE = 3
BATCHABLE = [op for op in OPS if not op.reads_values and not op.reads_strides]


def looped(function, arguments, batched):
    runs = [
        outputs(function(*(x[i] if is_batch else x for x, is_batch in zip(arguments, batched))))
        for i in range(SIZE)
    ]
    return [nbgrad.stack(each) for each in zip(*runs)]


def batches(op, dtype):
    """A function of a sample's tensors, with every choice of which of them are batches.

    The target of a write has to be one.
    """
    for arrays in op.arrays(dtype):
        sample = arrays.tensors()
        tensors = sample.find()

        def function(*given, sample=sample, tensors=tensors):
            return op(sample.replace(tensors, given))

        for batched in list(itertools.product((False, True), repeat=len(tensors)))[1:]:
            if batched[0] or not op.name.endswith(("copy_", "fill_", "setitem__")):
                yield function, list(map(varied, tensors, batched)), batched


def varied(tensor, is_batch):
    """Three samples that differ, made by rolling so that indices and domains stay valid."""
    if not is_batch:
        return tensor
    scales = (1, 0.9, 0.8) if tensor.is_floating_point() else (1, 1, 1)
    array = values(tensor)
    samples = [(np.roll(array, i) * scale).astype(array.dtype) for i, scale in enumerate(scales)]
    return make(np.stack(samples))


def in_dims(batched):
    return tuple(0 if each else None for each in batched)


@pytest.mark.parametrize("op", BATCHABLE, ids=str)
def test_matches_a_loop(op):
    for function, arguments, batched in batches(
        op, "float64" if "float64" in op.dtypes else op.dtypes[0]
    ):
        got = outputs(vmap(function, in_dims(batched))(*arguments))
        for ours, expected in zip(got, looped(function, arguments, batched), strict=True):
            assert ours.dtype is expected.dtype
            assert_close(ours, expected, batched)


@pytest.mark.parametrize("op", [op for op in BATCHABLE if op.differentiable], ids=str)
def test_commutes_with_differentiation(op):
    for function, arguments, batched in batches(op, "float64"):
        free = tuple(i for i, x in enumerate(arguments) if x.is_floating_point())
        if not free or not outputs(looped(function, arguments, batched))[0].is_floating_point():
            continue

        def loss(*given, function=function):
            return outputs(function(*given))[0].sin().sum()

        def total(map_over_batch):
            return lambda *given: map_over_batch(*given).sum()

        inside = vmap(grad(loss, free), in_dims(batched))(*arguments)
        for ours, expected in zip(inside, looped(grad(loss, free), arguments, batched)):
            assert_close(ours, expected, f"inside {batched}")
        outside = grad(total(vmap(loss, in_dims(batched))), free)(*arguments)
        for index, ours, per_sample in zip(free, outside, inside):
            assert_close(
                ours, per_sample if batched[index] else per_sample.sum(0), f"outside {batched}"
            )


def fill_in_turn(x):
    out = x.new_zeros(2, 4)
    out[0] = x * 2
    row = out[1]
    row[1:] += x[:3].exp()
    out.mul_(x)
    return out.t()[::2] * row[0] + out.sum()


def pick(x):
    order = x.argmax().view(1)
    table = x.outer(x).clone()
    table[order, 1:] = x[order]
    return table[order, 2] * table[nbgrad.tensor([[0], [2]]), order]


class Cube(nbgrad.autograd.Function):
    @staticmethod
    def forward(x, scale):
        return scale * x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, g):
        x, scale = ctx.saved_tensors
        return g * 3 * scale * x**2, (g * x**3).sum()

    @staticmethod
    def jvp(ctx, dx, dscale):
        x, scale = ctx.saved_tensors
        return dx * 3 * scale * x**2 + dscale * x**3


class Exp(nbgrad.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.exp()
        ctx.save_for_backward(out)
        ctx.save_for_forward(out)
        return out

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]

    jvp = backward


PROGRAMS = {
    "saved output": Exp.apply,
    "writes": fill_in_turn,
    "indices": pick,
    "function": lambda x: Cube.apply(x.sin(), x[0]),
    "detach": lambda x: x * x.detach().exp(),
    "scans": lambda x: x.cumprod(0) * x.prod() + x.softmax(0),
    "complex": lambda x: ((x * (1 + 2j)).conj() * x).imag,
}


@cases("program", PROGRAMS)
def test_nests_with_every_transform(program, rng):
    x = make(rng.uniform(0.5, 1.5, (SIZE, 4)), layout=transposed)
    direction = make(rng.standard_normal((SIZE, 4)))

    def loop(batch):
        return nbgrad.stack([program(each) for each in batch])

    def pulled(function):
        return lambda point: vjp(function, point)[1](function(point).cos())[0]

    def pushed(function):
        return lambda point: jvp(function, (point,), (point.cos(),))[1]

    assert_close(vmap(program)(x), loop(x))
    assert_close(vmap(vmap(program))(x.expand(2, SIZE, 4))[1], loop(x))
    for first in (pulled, pushed):
        expected = first(loop)(x)
        assert_close(first(vmap(program))(x), expected, first.__name__)
        assert_close(vmap(first(program))(x), expected, first.__name__)
        for second in (pulled, pushed):
            expected, note = second(first(loop))(x), (second.__name__, first.__name__)
            assert_close(second(first(vmap(program)))(x), expected, note)
            assert_close(second(vmap(first(program)))(x), expected, note)
            assert_close(vmap(second(first(program)))(x), expected, note)
    along = vmap(lambda v: jvp(program, (x[0],), (v,))[1])(direction)
    assert_close(along, nbgrad.stack([jvp(program, (x[0],), (v,))[1] for v in direction]))


def test_runs_the_function_once():
    calls = []
    vmap(lambda x: calls.append(x.shape) or x)(nbgrad.ones(5, 2))
    assert calls == [(2,)]


def test_dims_containers_and_chunks():
    x, y = double(np.arange(6).reshape(2, 3)), double([10, 20])

    def function(pair, scale):
        return {"sum": pair["x"] * scale + pair["y"], "name": "kept", "shared": pair["y"]}

    for chunk_size in (None, 1, 2):
        dims = {"sum": 1, "name": None, "shared": 0}
        batched = vmap(function, ({"x": -1, "y": None}, None), dims, chunk_size=chunk_size)
        result = batched({"x": x, "y": y}, 2)
        assert_equal(result["sum"], [[10, 12, 14], [26, 28, 30]])
        assert_equal(result["shared"], [[10, 20]] * 3)
        assert result["name"] == "kept"


def test_empty_batch():
    assert vmap(lambda x: x[1:].exp().sum())(nbgrad.ones(0, 4)).shape == (0,)


def test_a_batched_scalar_promotes_as_a_scalar():
    assert vmap(lambda s: s * nbgrad.ones(2))(double([1, 2])).dtype is nbgrad.float32


def test_writes_reach_the_argument():
    x = double([[1, 2], [3, 4]])
    vmap(lambda row: row[:1].mul_(10), in_dims=1)(x)
    assert_equal(x, [[10, 20], [3, 4]])


def test_randomness():
    def noisy(x):
        return x + nbgrad.rand(2) + nbgrad.randn_like(x)

    x = nbgrad.zeros(4, 2)
    for chunk_size in (None, 2):
        same = vmap(noisy, randomness="same", chunk_size=chunk_size)(x)
        different = vmap(noisy, randomness="different", chunk_size=chunk_size)(x)
        assert (len(np.unique(values(same))), len(np.unique(values(different)))) == (2, 8)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(noisy)(x)


def test_a_function_may_batch_itself():
    class Doubled(nbgrad.autograd.Function):
        @staticmethod
        def forward(x):
            return make(values(x) * 2)

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, g):
            return g * 2

        @staticmethod
        def vmap(info, in_dims, x):
            return Doubled.apply(x), in_dims[0]

    x = double([[1, 2], [3, 4]])
    assert_equal(vmap(Doubled.apply)(x), [[2, 4], [6, 8]])
    assert_equal(grad(lambda x: vmap(Doubled.apply)(x).sum())(x), [[2, 2], [2, 2]])


@cases(
    "case",
    {
        "item": (lambda x: x * x.sum().item(), RuntimeError, "stands for many values"),
        "branch": (lambda x: x if x[0] else -x, RuntimeError, "stands for many values"),
        "mask": (lambda x: x[x > 0], RuntimeError, "stands for many values"),
        "shared target": (lambda x: nbgrad.zeros(2).add_(x), RuntimeError, "all samples share"),
        "index": (lambda x: x[x.long() + 5], IndexError, "index 6 is out of bounds"),
        "no tensor": (lambda x: 3, ValueError, "must return Tensors"),
    },
)
def test_what_cannot_be_batched_is_refused(case):
    function, error, message = case
    with pytest.raises(error, match=message):
        vmap(function)(nbgrad.ones(3, 2))


def test_bad_dims_are_refused():
    for dims, arguments in (
        (0, (nbgrad.ones(2), nbgrad.ones(3))),
        (None, (nbgrad.ones(2), nbgrad.ones(2))),
        (1, (nbgrad.ones(2), nbgrad.ones(2))),
        ((0,), (nbgrad.ones(2), nbgrad.ones(2))),
        (0, (nbgrad.ones(2), 1.0)),
    ):
        with pytest.raises(ValueError, match="vmap"):
            vmap(nbgrad.add, dims)(*arguments)


def test_a_batched_scalar_is_an_index():
    table, rows = double([[1, 2, 3], [6, 5, 4]]), nbgrad.tensor([1, -2])
    assert_equal(vmap(lambda i: table[i])(rows), [[6, 5, 4], [1, 2, 3]])
    assert_equal(vmap(lambda row: row[row.argmax()])(table), [3, 6])
    vmap(lambda row, i: row.__setitem__(i, 0) or row)(table, rows)
    assert_equal(table, [[1, 0, 3], [6, 0, 4]])


def test_a_tracked_batch_can_be_written_unless_it_is_a_leaf():
    x = double([[1, -2]]).requires_grad_()
    y = x * 3
    vmap(nbgrad.Tensor.relu_)(y)
    y.sum().backward()
    assert_equal(x.grad, [[3, 0]])
    with pytest.raises(RuntimeError, match="leaf"):
        vmap(nbgrad.Tensor.relu_)(x)
    with pytest.raises(RuntimeError, match="overlapping"):
        vmap(nbgrad.Tensor.relu_)(double([1, 2]).expand(3, 2))


def test_a_function_sums_its_gradient_within_each_sample():
    class Scale(nbgrad.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(x)
            return x * scale

        @staticmethod
        def backward(ctx, g):
            return None, g * ctx.saved_tensors[0]

    scales = double([2, 3]).requires_grad_()
    vmap(Scale.apply)(double([[1, 2], [-4, 5]]), scales).sum().backward()
    assert_equal(scales.grad, [3, 1])
