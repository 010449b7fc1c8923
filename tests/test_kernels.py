"""A user's kernel is an operator like any other."""

import copy
import math
import pickle
import threading

import numba
import numpy as np
import pytest
from helpers import assert_close, assert_equal, cases, check_derivatives, double, leaf, outputs
from processes import run

import nbgrad
from nbgrad import func, guvectorize, vectorize
from nbgrad.autograd import grad, gradcheck


@vectorize
def huber(x, delta):
    if abs(x) <= delta:
        return 0.5 * x * x
    return delta * (abs(x) - 0.5 * delta)


def newton_root(x, scale):
    root = 1.0
    while abs(root * root - x) > 1e-13 * x:
        last, root = root, 0.5 * (root + x / root)
        if root == last:
            break
    return (root + x / root) * 0.5 * scale


root = vectorize(newton_root)


@guvectorize("(n),()->(n)")
def smooth(x, rate, out):
    level = x[0]
    for t in range(len(x)):
        level += rate * (x[t] - level)
        out[t] = level


@guvectorize("(n),()->(),(),()")
def halvings(x, floor, total, last, steps):
    """Data decide how long it runs."""
    for v in x:
        while v > floor * 0.3:
            total[0] += v * v * floor
            v, last[0] = v / 2, v
            steps[0] += 1


@guvectorize("(n),()->()")
def energy(x, rate, out):
    for v in x:
        out[0] = out[0] * rate + v * v


@pytest.fixture(params=[huber, root, smooth, halvings, energy], ids=lambda each: each.__name__)
def kernel(request):
    return request.param


def summed(kernel):
    return lambda *inputs: sum(y.sum() for y in outputs(kernel(*inputs))[:2])


def by_python(kernel, x, y):
    if kernel in (huber, root):
        return [np.vectorize(kernel.py_func)(x, y[..., None])]
    batch, found = np.broadcast_shapes(x.shape[:-1], y.shape), []
    for at in np.ndindex(batch):
        outs = np.zeros((kernel.py_func.__code__.co_argcount - 2, x.shape[-1]))
        kernel.py_func(
            np.broadcast_to(x, (*batch, x.shape[-1]))[at], np.broadcast_to(y, batch)[at], *outs
        )
        found.append(outs if kernel is smooth else outs[:, 0])
    return [each.reshape(batch + each.shape[1:]) for each in np.swapaxes(found, 0, 1)]


def called(kernel, x, y):
    return outputs(kernel(x, y[..., None] if kernel in (huber, root) else y))


@pytest.mark.parametrize("shapes", [((6,), ()), ((19, 1, 7), (3,)), ((20,), (5,)), ((2, 3), (2,))])
def test_broadcasts_and_differentiates(kernel, shapes, rng):
    x, y = (rng.uniform(0.2, 1, shape) for shape in shapes)
    for got, expected in zip(
        called(kernel, double(x.T).permute(*range(x.ndim)[::-1]), double(y)),
        by_python(kernel, x, y),
    ):
        assert_close(got, expected)
    assert gradcheck(lambda *inputs: called(kernel, *inputs), (leaf(x), leaf(y)), fast_mode=True)


def test_derivatives_of_every_order_in_both_modes(kernel, rng):
    x, y = leaf(rng.uniform(0.2, 1, 5)), leaf(0.6)
    check_derivatives(lambda *inputs: outputs(kernel(*inputs))[:2], [x, y], order=3)


def test_a_large_batch_is_shared_among_threads(kernel, rng):
    x, y = rng.uniform(0.2, 1, 300), rng.uniform(0.2, 1, 203)
    inputs = leaf(x), leaf(y)
    found = grad(called(kernel, *inputs)[0].sum(), inputs)
    rows = [grad(called(kernel, inputs[0], inputs[1][i])[0].sum(), inputs) for i in range(len(y))]
    for got, each in zip(found, zip(*rows)):
        assert_close(got, sum(each))


def test_transforms(kernel, rng):
    xs, y, f = double(rng.uniform(0.2, 1, (4, 5))), double(0.6), summed(kernel)
    gradient = func.grad(f, argnums=(0, 1))
    for got, each in zip(func.vmap(gradient, (0, None))(xs, y), zip(*(gradient(x, y) for x in xs))):
        assert_close(got, nbgrad.stack(each))
    whole = func.grad(lambda y: func.vmap(f, (1, None))(xs.T, y).sum())(y)
    assert_close(whole, sum(gradient(x, y)[1] for x in xs))
    assert_close(func.hessian(f)(xs[0], y), func.jacrev(func.jacrev(f))(xs[0], y))
    assert_close(func.hessian(f, 1)(xs[0], y), func.jacfwd(func.jacfwd(f, 1), 1)(xs[0], y))


@pytest.mark.parametrize("dtype", [nbgrad.float32, nbgrad.float16, nbgrad.bfloat16], ids=str)
def test_floats_keep_their_width(dtype):
    x = nbgrad.linspace(0.33, 1, 6).to(dtype).requires_grad_()
    for kernel in (huber, smooth, halvings):
        out, wide = (outputs(kernel(each, double(0.5)))[0] for each in (x, x.double()))
        assert out.dtype is dtype
        assert_close(out, wide)
        assert_close(*(grad(each.sum(), x)[0] for each in (out, wide)))


def test_float32_is_computed_in_float32():
    for kernel in (huber, smooth):
        x = nbgrad.ones(6, requires_grad=True)
        report = nbgrad.explain(lambda x=x, f=kernel: grad(f(x, x[0]).sum(), x))()
        assert not any(
            "float64" in each.source for each in report.kernels if kernel.__name__ in each.summary
        )


def test_promotion():
    ints, twice = nbgrad.tensor([1, 3], dtype=nbgrad.int32), vectorize(lambda x: 2 * x)
    assert (twice(ints).dtype, twice(ints > 1).dtype) == (nbgrad.int32, nbgrad.int64)
    assert (huber(ints, 1).dtype, smooth(ints, 0.5).dtype) == (nbgrad.float32,) * 2
    assert huber(ints.float(), double([1])).dtype is smooth(ints, double(1)).dtype is nbgrad.float64
    assert [y.dtype for y in halvings(double([1]), 1)] == [nbgrad.float64] * 2 + [nbgrad.int64]
    assert vectorize(lambda x: x > 1)(ints).tolist() == [False, True]
    assert huber(3.0, 1).item() == 2.5
    with pytest.raises(TypeError, match="real numbers"):
        huber(nbgrad.tensor([1j]), 1)


@cases(
    "signatures",
    {
        "strings": (
            ["f4(f4, i4)", "float64(float64, int64)"],
            ["void(f4[:], i4[:], f4[:])", "(float64[::1], int64, float64[:])"],
        ),
        "types": (
            [numba.float32(numba.float32, numba.int32), numba.float64(numba.float64, numba.int64)],
            [
                (numba.float32[:], numba.int32, numba.float32[:]),
                numba.void(numba.float64[:], numba.int64[:], numba.float64[:]),
            ],
        ),
    },
)
def test_numbas_signatures_choose_the_dtypes(signatures):
    def scaled(x, k, out):
        out[0] = x[0] * k[0]

    first = vectorize(signatures[0], nopython=True, target="parallel")(lambda x, k: x * k)
    second = guvectorize(signatures[1], "(n),()->()", cache=True)(scaled)
    for f in (first, second):
        assert f(nbgrad.ones(1), 2).dtype is nbgrad.float32
        assert (
            f(nbgrad.ones(1), nbgrad.tensor(2)).dtype
            is f(nbgrad.tensor([1]), 2).dtype
            is nbgrad.float64
        )
        with pytest.raises(TypeError, match="no signature that takes"):
            f(nbgrad.ones(1), 0.5)


def test_bad_declarations_and_calls():
    for call, kind, message in [
        (lambda: guvectorize("(n)"), ValueError, "inputs and outputs"),
        (lambda: guvectorize(smooth.py_func), TypeError, "needs a layout"),
        (lambda: guvectorize("(n)->()")(smooth.py_func), TypeError, "1 inputs"),
        (lambda: vectorize(identity=0), TypeError, "no option 'identity'"),
        (lambda: vectorize(["f8(f8)"])(newton_root), TypeError, "2 are needed"),
        (lambda: vectorize(math.sin), TypeError, "Python function"),
        (lambda: smooth(double(1), 1), ValueError, r"must end in \(n\)"),
        (lambda: smooth(nbgrad.ones(2, 5), nbgrad.ones(3)), RuntimeError, "must match"),
        (lambda: smooth(nbgrad.ones(5)), TypeError, "missing a required argument"),
        (lambda: huber([1.0], 1), TypeError, "not list"),
        (lambda: smooth(nbgrad.ones(0), 1), IndexError, "size 0"),
    ]:
        with pytest.raises(kind, match=message):
            call()


def test_outputs_may_be_passed_and_may_give_a_size():
    @guvectorize("(n)->(m)")
    def head(x, out):
        out[:] = x[: len(out)]

    x, out = double([1, 2, 3]), double([0, 0])
    assert head(x, out) is out and out.tolist() == [1, 2]
    assert smooth(x=x, rate=0.5, out=x) is x and x.tolist() == [1, 1.5, 2.25]
    with pytest.raises(ValueError, match="pass the outputs too"):
        head(x)


def test_an_output_that_gives_a_size_has_a_gradient():
    squares = guvectorize("(n)->(m)")(lambda x, out: out.fill(x[len(out)] ** 2))
    check_derivatives(lambda x: squares(x, x.new_zeros(2)), [leaf([1.0, 2.0, 3.0])])


@pytest.mark.host
def test_takes_numpy_arrays_as_numba_does():
    x, out = np.array([4.0, 0.0])[::-1], np.zeros((3, 2))
    smooth(x, 0.5, out)
    assert out.tolist() == [[0, 2]] * 3
    with pytest.raises(ValueError, match=r"shape \[3, 2\] cannot hold a result of shape \[1\]"):
        smooth(x[:1], 0.5, out)


def test_an_outputs_dtype_does_not_depend_on_sizes():
    @guvectorize("(n)->(),()")
    def variation(x, total, where):
        total[0] = 0
        for i in range(1, len(x)):
            total[0] += abs(x[i] - x[i - 1])
            where[0] = i

    for n in (0, 1, 2, 9):
        found = variation(nbgrad.ones(n, device="meta"))
        assert [each.dtype for each in found] == [nbgrad.float32, nbgrad.int64]


def test_a_dimension_may_have_any_name():
    f, x = guvectorize("(tape),()->(tape)")(smooth.py_func), leaf(range(9))
    assert_equal(f(x, 0.5), smooth(x, 0.5))
    assert_equal(*(grad(each(x, 0.5).sum(), x)[0] for each in (f, smooth)))


def test_a_zero_tensor_as_the_gradient_gives_zeros():
    x = leaf(range(9))
    zeros = nbgrad.efficient_zeros(9, dtype=x.dtype)
    assert grad(smooth(x, 0.5), x, zeros)[0].tolist() == [0] * 9


def test_meta_empty_and_zero_tensors(kernel):
    real = outputs(kernel(nbgrad.ones(2, 5), 0.5))
    x = nbgrad.ones(2, 5, device="meta", requires_grad=True)
    assert [(y.shape, y.dtype) for y in outputs(kernel(x, 0.5))] == [
        (y.shape, y.dtype) for y in real
    ]
    assert grad(summed(kernel)(x, 0.5), x)[0].shape == x.shape
    y = leaf(0.5)
    assert grad(summed(kernel)(double(np.ones((0, 5))), y), y)[0].item() == 0
    zeros = nbgrad.efficient_zeros(5), nbgrad.zeros(5)
    assert_equal(*(summed(kernel)(each, 0.5) for each in zeros))


def test_unwritten_elements_are_zero():
    @guvectorize("(n)->(n)")
    def some(x, out):
        scratch = np.empty(len(x))
        for i in range(0, len(x), 2):
            out[i] = x[i] + scratch[i]
            scratch[i] = 7

    for rows in (1, 9, 600):
        smooth(nbgrad.ones(rows, 50), 0.5)  # leaves its memory for reuse
        assert_equal(some(nbgrad.ones(rows, 50)), np.tile([1, 0], (rows, 25)))


def untaken(x, p):
    y = 0.0
    for _ in range(9):
        if x > 0:
            y += math.log(x) / p + math.sqrt(max(x - 5, 0.0))
        else:
            y += x
    return y


@pytest.mark.parametrize("count", [2, 20])
def test_no_nan_leaks_from_a_branch_not_taken(count):
    @guvectorize("(n),()->()")
    def total(x, p, out):
        for v in x:
            out[0] += untaken(v, p)

    for f in (total, vectorize(untaken)):
        for values, scale, slope in (([0.0, -1.0], 0.0, 9), ([1.0, 1.0], 2.0, 4.5)):
            x, p = leaf(values * (count // 2)), leaf(scale)
            dx, dp = grad(f(x, p).sum(), (x, p))
            assert (set(dx.tolist()), dp.item()) == ({slope}, 0)
            assert func.jvp(f, (x, p), (x * 0 + 1, p * 0 + 1))[1].sum().item() == slope * count
            assert func.hessian(lambda x, f=f, p=p: f(x, p).sum())(x).isfinite().all()


def test_an_infinite_slope_stays_with_its_own_input():
    @guvectorize("(n),(),(),()->()")
    def f(x, a, b, c, out):
        for v in x:
            out[0] += math.log(a) + v * b * c

    a, b, c = leaf(0.0), leaf(2.0), leaf(3.0)
    assert [g.item() for g in grad(f(double([1] * 5), a, b, c), (a, b, c))] == [math.inf, 15, 10]


def test_a_derivative_by_hand():
    @vectorize
    def cube_root(x):
        low, high = 0.0, 9.0
        for _ in range(60):  # its own derivative is zero
            middle = (low + high) / 2
            low, high = (middle, high) if middle**3 < x else (low, middle)
        return low

    inside = guvectorize("(n)->()")(lambda x, out: out.fill(cube_root(x[0]) * x[1]))
    x = leaf([2.0, 5.0])
    assert grad(inside(x), x)[0][0].item() == 0
    cube_root.derivative(lambda x, y: y / (3 * x))
    for f in (cube_root, inside, vectorize(lambda x: cube_root(x * x))):
        check_derivatives(f, [x])


def test_a_derivative_by_hand_does_not_run_in_a_branch_not_taken():
    square_root = vectorize(lambda x: math.sqrt(x))

    @square_root.derivative
    def _(x, y):
        estimate = 1.0
        while not abs(estimate * estimate - x) < 1e-14:  # for ever, if x is negative
            estimate = (estimate + x / estimate) / 2
        return 0.5 / estimate

    @guvectorize("()->()")
    def repeated(x, out):
        for _ in range(int(x)):
            out[0] += square_root(x) / 4

    x = leaf([4.0, -1.0])
    for f in (vectorize(lambda x: square_root(x) if x > 0 else 0.0), repeated):
        assert_close(grad(f(x).sum(), x)[0], [0.25, 0])
        assert_close(func.jvp(f, (x,), (x * 0 + 1,))[1], [0.25, 0])


def test_an_adjoint_by_hand():
    @guvectorize("(n),()->(n)")
    def normalised(x, k, out):
        for i in range(len(x)):
            out[i] = math.floor(x[i] / x.sum() * k * 2.0**50) / 2.0**50

    @normalised.adjoint
    def _(x, k, out, g, dx, dk):
        dk[0] = np.dot(g, out) / k
        for i in range(len(x)):
            dx[i] = (g[i] - dk[0]) * k / x.sum()

    check_derivatives(normalised, [leaf([1.0, 2.0, 4.0, 0.5, 1.0]), leaf([2.0, 3.0])])
    assert gradcheck(func.vmap(lambda x: normalised(x, 2)), leaf(np.ones((2, 5))))


@pytest.mark.parametrize("steps", ["range(len(x) * 99)", "range(k)", "range(int(x[0] * k))"])
def test_a_tape_past_the_limit_raises(steps):
    scope = {"math": math}
    exec(f"def f(x, k, out):\n out[0] = x[1]\n for _ in {steps}: out[0] = math.sin(out[0])", scope)
    f, x = guvectorize("(n),()->()", memory_limit=20_000)(scope["f"]), leaf(np.ones((3, 20)))
    with pytest.raises(RuntimeError, match=r"tape .* limit of 20000 bytes"):
        f(x, 10**15)
    with pytest.raises(RuntimeError, match="memory_limit"):
        f(x, 1000)
    assert f(x.detach(), 1000).shape == (3,)


def test_local_arrays_past_the_limit_raise():
    f = guvectorize("()->()")(lambda k, out: out.fill(np.ones((k, k))[0, 0]))
    with pytest.raises(RuntimeError, match="local arrays need more than the limit"):
        f(10**9)


def test_the_tape_is_as_long_as_the_steps_run():
    x = leaf(np.full((100, 9), 0.2))
    with nbgrad.no_grad():
        x[0] = 2.0**100
    total, _, steps = halvings(x, 0.5)
    tape = total.grad_fn.next_functions[0][0].saved[-1]
    assert steps.sum().item() < tape.numel() < 2 * (steps.sum().item() + x.numel())


def test_a_changed_input_cannot_take_the_backward_pass_out_of_bounds():
    @guvectorize("(n),(m)->()")
    def picked(x, index, out):
        for i in range(index[0]):
            out[0] += x[index[i]] ** 2

    x, index = leaf(np.ones(20)), nbgrad.tensor([2, 5, 0, 0, 0])
    out = picked(x, index)
    index.data.fill_(10**9)
    assert grad(out, x, retain_graph=True)[0].sum().item() == 4
    index.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward()


def test_fuses_with_its_neighbours():
    for f in (huber, root):
        report = nbgrad.explain(lambda x, f=f: f(x.exp() + 1, 2.0).sin().sum())(double(range(9)))
        assert report.reason is None and len(report.kernels) == 1


@pytest.mark.parametrize("whole_step", [False, True])
def test_compiled_follows_the_data(kernel, whole_step, traces, rng):
    def forward(x, y):
        return summed(kernel)(x * 2, y)

    def gradients(f):
        return lambda x, y: grad(f(x, y), (x, y))

    compiled = nbgrad.compile(gradients(forward) if whole_step else forward, fullgraph=True)
    for scale in (1, 1, 1, 1000):
        x, y = leaf(rng.uniform(0.3, 0.4, (3, 9)) * scale), leaf(0.5)
        found = (compiled if whole_step else gradients(compiled))(x, y)
        for got, expected in zip(found, gradients(forward)(x, y)):
            assert_close(got, expected)
    assert len(traces) == 1 + (kernel is halvings)  # whose tape outgrew its room


def test_a_bad_index_in_a_compiled_step_changes_nothing():
    pick = guvectorize("(n),()->()")(lambda x, k, out: out.fill(x[k]))
    total = double(0)
    step = nbgrad.compile(lambda x, k: total.add_(pick(x, k)), fullgraph=True)
    step(double(range(6)), nbgrad.tensor(3))
    with pytest.raises(IndexError, match="index 6"):
        step(double(range(6)), nbgrad.tensor(6))
    assert total.item() == 3


def test_a_cpu_parameter_beside_an_accelerator(kernel, accel):
    x, y = double(np.linspace(0.2, 1, 5), accel), leaf(0.5, "cpu")
    (got,), (expected,) = (grad(summed(kernel)(each, y), y) for each in (x, x.cpu()))
    assert got.device == y.device
    assert_close(got, expected)


def test_copies_and_pickles_by_name(kernel):
    assert copy.copy(kernel) is copy.deepcopy(kernel) is kernel
    assert pickle.loads(pickle.dumps(smooth)) is smooth
    with pytest.raises(pickle.PicklingError, match="newton_root is not this one"):
        pickle.dumps(root)


@pytest.mark.host
def test_threads_may_make_the_first_call_together():
    f, found = guvectorize("(n),()->(n)")(smooth.py_func), []

    def work(x):
        found.append(grad(f(x, 0.5).sum(), x)[0].tolist())

    threads = [threading.Thread(target=work, args=[leaf(range(9))]) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert found == [found[0]] * 4


def differentiate_a_loop():
    import os

    import numpy as np

    if os.environ["IS_WARM"] == "True":
        nbgrad.kernels.cpu.jit._compile = None

    @nbgrad.guvectorize("(n)->()")
    def f(x, out):
        a, b = np.zeros(len(x)), x.copy()
        for v in x:
            while v > 1 and a[0] < 9:
                a[0] += v * b[1]
                v, a, b = v / 2, b, a
        out[0] = a[0]

    x = nbgrad.arange(9.0, requires_grad=True)
    print(nbgrad.autograd.grad(nbgrad.vectorize(lambda x: max(x, 1) ** 2)(f(x)), x))


@pytest.mark.host
def test_a_second_process_compiles_nothing():
    assert run(differentiate_a_loop, IS_WARM=False) == run(differentiate_a_loop, IS_WARM=True)
