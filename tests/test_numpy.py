"""Tensors among NumPy's arrays and functions."""

import operator

import numpy as np
import pytest
from helpers import assert_close, assert_equal, cases, double, leaf, values

import nbgrad
from nbgrad import func

DATA = np.array([[1.0, 2.0], [3.0, 5.0]])


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "pow", "mod", "matmul", "lt", "eq"]
)
def test_an_array_is_an_operand_on_either_side(name):
    apply, x = getattr(operator, name), leaf(DATA.T)
    for got, expected in (
        (apply(x, DATA), apply(DATA.T, DATA)),
        (apply(DATA, x), apply(DATA, DATA.T)),
    ):
        assert type(got) is nbgrad.Tensor and got.device == x.device
        assert got.requires_grad == (expected.dtype != bool)
        assert_close(got, expected)


def test_promotion():
    x, mask = nbgrad.ones(2), nbgrad.tensor([True, False])
    assert (np.float64(2) * x).dtype is (x * np.float64(2)).dtype is nbgrad.float32
    assert (np.array(2.0) * x).dtype is np.maximum(x, 0.5).dtype is nbgrad.float32
    assert (DATA * x).dtype is (x * DATA).dtype is (x @ DATA).dtype is nbgrad.float64
    assert np.exp(mask.long()).dtype is np.where(mask, 0.1, 0).dtype is nbgrad.float64
    assert np.zeros(2, x.dtype).dtype == np.float32
    with pytest.raises(TypeError, match="bfloat16"):
        np.dtype(nbgrad.bfloat16)
    assert (np.float64(0.5) < x).tolist() == [True, True]


def test_a_number_beyond_an_integer_dtype_does_not_wrap():
    x = nbgrad.tensor([3, 200], dtype=nbgrad.uint8)
    assert np.clip(x, -1, 100).tolist() == [3, 100] and np.clip(x, 5, 300).tolist() == [5, 200]
    with pytest.raises(OverflowError, match="uint8"):
        np.maximum(x, -1)


def test_arrays_in_place_and_in_functions():
    x = same = double(DATA)
    x += DATA
    assert x is same and x._version == 1
    assert_equal(nbgrad.maximum(x, 3 * DATA), 3 * DATA)
    assert_equal(nbgrad.where(DATA > 2, x, 0.0), [[0, 0], [6, 10]])
    with pytest.raises(TypeError, match="expected a Tensor"):
        nbgrad.exp(DATA)


def test_changing_an_array_afterwards_does_not_change_the_gradient():
    x, array = leaf(DATA), DATA.copy()
    loss = (x * array).sum() + np.sum(array @ x) + np.vdot(array, x)
    array[:] = 0
    loss.backward()
    assert_equal(x.grad, 2 * DATA + DATA.sum(0)[:, None])


def test_a_zero_tensor_meets_an_array():
    zero, array = nbgrad.efficient_zeros(2, 2, dtype=nbgrad.float64), DATA.copy()
    assert (array * zero).is_zerotensor() and np.multiply(zero, np.inf).is_zerotensor()
    (zero + array).add_(1)
    assert_equal(array, DATA)


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def mapped(array, folder):
    np.save(folder / "array.npy", array)
    return np.load(folder / "array.npy", mmap_mode="r")


def field(array):
    records = np.zeros(array.shape, [("tag", "u1"), ("value", "f8")])
    records["value"] = array
    return records["value"]


@cases(
    "awkward",
    {
        "Fortran": lambda a, folder: np.asfortranarray(a),
        "backwards": lambda a, folder: a[::-1, ::-1].copy()[::-1, ::-1],
        "big-endian": lambda a, folder: a.astype(">f8"),
        "unaligned": lambda a, folder: unaligned(a),
        "field": lambda a, folder: field(a),
        "mapped": mapped,
        "frame": lambda a, folder: pytest.importorskip("pandas").DataFrame(a),
    },
)
@pytest.mark.parametrize("tracked", [False, True])
def test_awkward_arrays_give_the_clean_result(awkward, tracked, tmp_path, rng):
    clean = rng.normal(size=(40, 40)) + 20 * np.eye(40)
    array, x = awkward(clean, tmp_path), double(clean.T).requires_grad_(tracked)
    for use in (
        lambda a: x * a,
        lambda a: a - x,
        lambda a: x @ a,
        lambda a: np.linalg.solve(a, x),
        lambda a: np.concatenate([a, x]),
        lambda a: nbgrad.tensor(a),
        lambda a: nbgrad.as_tensor(a).sum(0),
    ):
        assert type(use(array)) is nbgrad.Tensor
        assert_close(use(array), use(clean))
    assert_equal(np.asarray(array), clean)


def test_pandas_columns():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [1.0, 2.0], "n": [1, 0], "s": ["p", "q"]}, index=[7, 3])
    x = leaf([3.0, 4.0])
    (
        frame.a * x + np.multiply(frame.a, x) + x[frame.n] ** frame.a.astype("Float64")
    ).sum().backward()
    assert_equal(x.grad, [8, 5])
    with pytest.raises(TypeError, match="type object"):
        x * frame.s


def test_arrays_that_no_tensor_can_hold_are_refused():
    x, masked = double([1.0, 2.0]), np.ma.array([1.0, 2.0], mask=[False, True])
    for use in (nbgrad.tensor, nbgrad.as_tensor, nbgrad.from_numpy, x.mul, lambda a: x * a):
        with pytest.raises(TypeError, match="masked array"):
            use(masked)
    with pytest.raises(TypeError, match="type uint32"):
        np.ones(2, np.uint32) * leaf([1.0, 2.0])


def test_axis_and_keepdims():
    x = double(DATA)
    assert_equal(x.sum(axis=0, keepdims=True), [[4, 7]])
    assert_equal(nbgrad.cat([x, x], axis=1), np.hstack([DATA, DATA]))
    assert_equal(x.max(axis=1).values, [2, 5])
    assert_equal(nbgrad.linalg.norm(x, 1, axis=0), [4, 7])
    assert_equal(x.unsqueeze(axis=0).squeeze(axis=0).cumsum(axis=1), DATA.cumsum(1))
    assert nbgrad.sum is nbgrad.Tensor.sum
    with pytest.raises(TypeError, match=r"sum\(\) got both dim= and axis="):
        x.sum(dim=0, axis=1)
    with pytest.raises(TypeError, match="multiple values"):
        x.sum(0, axis=1)


def test_a_subclass_is_kept():
    class Tagged(nbgrad.Tensor):
        pass

    x = double(DATA).as_subclass(Tagged)
    assert {type(each) for each in (DATA * x, x * DATA, np.exp(x), np.sum(x), x.sum(axis=0))} == {
        Tagged
    }


def model(w):
    hidden = np.tanh(DATA @ w + np.array([0.5, -1.0]))
    return np.sum(np.where(hidden > 0.9, hidden, 0.5 * hidden) ** 2) + np.mean(np.exp(w))


def test_numpy_code_under_the_transforms(rng):
    batch = rng.normal(size=(3, 2))
    slopes = [[(model(w + h) - model(w - h)) / 2e-6 for h in 1e-6 * np.eye(2)] for w in batch]
    assert_close(func.vmap(model)(double(batch)), [model(w) for w in batch])
    for derivative in (func.grad, func.jacfwd):
        got = func.vmap(derivative(model))(double(batch))
        np.testing.assert_allclose(values(got), slopes, rtol=1e-6)


def test_compile_follows_the_arrays(traces):
    scale, w = np.array([1.0, 2.0]), double([0.1, 0.2])
    f = nbgrad.compile(lambda w: model(scale * w), fullgraph=True)
    for _ in range(2):
        assert_close(f(w), model(scale * values(w)))
    assert len(traces) == 1
    scale[0] = 7
    assert_close(f(w), model(scale * values(w)))


@cases(
    "call",
    {
        "function": np.unwrap,
        "ufunc": np.spacing,
        "method": np.hypot.reduce,
        "option": lambda x: np.sum(x, initial=1),
        "value of an option": lambda x: np.pad(x, 1, "mean"),
        "in a list": lambda x: np.block([x, x]),
    },
)
@pytest.mark.host
def test_what_we_lack_runs_in_numpy_unless_a_derivative_would_be_lost(call):
    x = double(DATA)
    assert isinstance(call(x), (np.ndarray, np.generic))
    assert_equal(call(x), call(DATA))
    assert_equal(call(nbgrad.efficient_zeros(2, 2, dtype=nbgrad.float64)), call(0 * DATA))
    with pytest.raises(TypeError, match="would lose the gradient"):
        call(leaf(DATA))
    with pytest.raises(TypeError, match="would lose the gradient"):
        func.jvp(call, (x,), (x,))
    with pytest.raises(TypeError, match="inside vmap"):
        func.vmap(call)(x[None])
    with nbgrad.no_grad():
        assert_equal(call(leaf(DATA)), call(DATA))


@pytest.mark.host
def test_a_discrete_result_loses_nothing():
    assert np.digitize(leaf([0.5, 2.5]), [0, 1, 2]).tolist() == [1, 3]
    assert np.array_equal(leaf(DATA), DATA)


def test_nothing_falls_back_to_the_host(accel):
    with pytest.raises(TypeError, match=r"numpy.unwrap.*\.cpu\(\)"):
        np.unwrap(double(DATA, accel))
    assert str(np.where(DATA > 2, [1, 2], double(DATA, accel)).device) == accel


@pytest.mark.host
def test_making_an_array_does_not_lose_a_derivative():
    def pair(x):
        return nbgrad.tensor(np.array([x[0], x[1]]))

    for derivative in (func.jacrev, func.jacfwd):
        with pytest.raises(RuntimeError, match="detach"):
            derivative(pair)(double([1.0, 2.0]))
    total = DATA.copy()
    with pytest.raises(TypeError, match="would lose the gradient"):
        total += leaf(DATA)
    with pytest.raises(TypeError, match="would lose the gradient"):
        np.copyto(total, leaf(2 * DATA))
    total += double(DATA)
    assert_equal(total, 2 * DATA)


@cases(
    "write",
    {
        "out": lambda x: np.exp(DATA, out=x),
        "out of a function": lambda x: np.cumsum(DATA, 0, out=x),
        "out by position": lambda x: np.cumsum(x, 0, None, x),
        "out of what we lack": lambda x: np.spacing(DATA, out=x),
        "where": lambda x: np.negative(x, out=x, where=DATA > 2),
        "at": lambda x: np.add.at(x, ([0, 0], [1, 1]), 1),
        "copyto": lambda x: np.copyto(x, 3),
        "fill_diagonal": lambda x: np.fill_diagonal(x, 0),
    },
)
@pytest.mark.host
def test_numpys_writes_are_counted(write):
    x, expected = double(DATA), DATA.copy()
    loss = (leaf(DATA) * x).sum()
    assert (write(x) is x) == (write(expected) is expected)
    assert_close(x, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    frozen = DATA.copy()
    frozen.flags.writeable = False
    with pytest.raises(RuntimeError, match="read-only"):
        write(nbgrad.from_numpy(frozen))
    assert_equal(frozen, DATA)


def test_another_array_type_has_its_turn():
    class Other:
        def __array_ufunc__(self, *args, **kwargs):
            return "theirs"

        __array_function__ = __array_ufunc__

    x = double(DATA)
    assert np.add(x, Other()) == np.concatenate([x, Other()]) == "theirs"


@pytest.mark.host
def test_libraries_that_take_arrays_take_tensors():
    from scipy import integrate, interpolate, linalg, signal, special, stats

    x, line = double(DATA), np.array([1.0, 2.0, 4.0, 8.0, 9.0])
    for use in (linalg.expm, special.softmax, special.logsumexp, special.j0, stats.norm.cdf):
        assert_close(use(x), use(DATA))
    for use in (
        integrate.simpson,
        stats.zscore,
        signal.detrend,
        lambda a: interpolate.CubicSpline(a, a)(a),
        lambda a: np.polyfit(a, a**2, 2),
        lambda a: np.histogram(a)[0],
    ):
        assert_close(use(double(line)), use(line))
    np.testing.assert_allclose(x, DATA)
    np.testing.assert_array_equal(DATA, x)


@pytest.mark.host
def test_matplotlib_draws_tensors():
    figures = pytest.importorskip("matplotlib.figure")

    def drawn(line, image):
        axes = figures.Figure().subplots()
        axes.imshow(image)
        axes.contour(line[:2], line[:2], image)
        axes.pcolormesh(image)
        axes.scatter(line, line, c=line)
        axes.errorbar(line, line, line / 9)
        axes.fill_between(line, line, 2 * line)
        axes.bar(line, line)
        axes.step(line, line)
        axes.boxplot(line)
        counts = axes.hist(line)[0]
        return np.concatenate([counts, axes.plot(line, line)[0].get_xydata(), axes.dataLim], None)

    line = np.array([1.0, 2.0, 4.0])
    assert_equal(drawn(double(line), double(DATA)), drawn(line, DATA))


@pytest.mark.parametrize(
    ("number", "array"), [(1 / 3, np.ones(2, "float32")), (300, np.ones(2, "uint8"))]
)
def test_a_zero_dim_tensor_is_not_narrowed_to_suit_an_array(number, array):
    scalar = nbgrad.tensor(np.array(number))
    for result in (
        scalar * array,
        array * scalar,
        np.dot(nbgrad.tensor(array), scalar),
        np.where(array > 0, scalar, array),
    ):
        assert result.tolist() == [number, number]
    assert np.broadcast_arrays(scalar, array)[1].dtype == nbgrad.tensor(array).dtype


@pytest.mark.host
def test_filling_an_array_does_not_lose_a_derivative():
    array = np.zeros(2)

    def fill(x):
        array[0] = x[0]
        return x * array[0]

    for run in (fill, func.jacrev(fill), func.jacfwd(fill), nbgrad.compile(fill)):
        with pytest.raises((TypeError, ValueError)) as raised:  # NumPy adds an error of its own
            run(leaf([1.0, 2.0]))
        assert "would lose the gradient" in str(raised.value.__cause__ or raised.value)
    assert not array.any()
    array[0], array[1] = double(3.0), float(leaf(4.0))
    assert array.tolist() == [3, 4]
