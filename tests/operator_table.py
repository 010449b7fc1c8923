"""One row per public operator. The tests in test_operators.py run over every row."""

import functools
import math
import operator
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.integrate
import scipy.linalg
import scipy.special
from helpers import contiguous, make

import nbgrad

# One dtype of each kind, and both float widths. test_dtypes.py covers the others.
REAL_FLOATS = ("float32", "float64")
INEXACT = (*REAL_FLOATS, "complex128")
ORDERED = (*REAL_FLOATS, "int64")
NUMBERS = (*ORDERED, "complex128")
REALS = (*ORDERED, "bool")
EVERY = (*NUMBERS, "bool")
BITS = ("int64", "bool")


@dataclass(frozen=True)
class Data:
    """A tensor argument of the dtype under test, with magnitudes in a range."""

    shape: tuple[int, ...]
    low: float = 0.2
    high: float = 3.0
    signed: bool = True

    def draw(self, rng, dtype):
        if dtype == "bool":
            return np.asarray(rng.random(self.shape) < 0.5)
        array = rng.uniform(self.low, self.high, self.shape)
        if dtype == "int64":
            array = np.ceil(array)
        if self.signed:
            array = array * rng.choice([-1, 1], self.shape)
        if dtype == "complex128":
            array = array + 1j * rng.uniform(0.2, 1, self.shape) * rng.choice([-1, 1], self.shape)
        return np.asarray(array, dtype)


def data(*shape, **limits):
    return Data(shape, **limits)


def positive(*shape):
    return Data(shape, signed=False)


def below_one(*shape):
    return Data(shape, 0.1, 0.9)


def fraction(*shape):
    return Data(shape, 0.1, 0.9, signed=False)


def above_one(*shape):
    return Data(shape, 1.2, signed=False)


def mask(*shape):
    return (np.arange(math.prod(shape)) % 3 != 1).reshape(shape)


def index(*rows):
    return np.array(rows, np.int64)


class Sample:
    """Arguments. A `Data` or an array, at any depth of lists and tuples, stands for a tensor."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    def __repr__(self):
        return f"Sample{self.args}{self.kwargs}"

    def map(self, kind, convert):
        def visit(value):
            if isinstance(value, kind):
                return convert(value)
            return type(value)(map(visit, value)) if type(value) in (list, tuple) else value

        return Sample(*visit(self.args), **{key: visit(each) for key, each in self.kwargs.items()})

    def find(self, kind=nbgrad.Tensor):
        found = []
        self.map(kind, found.append)
        return found

    def replace(self, old, new):
        swaps = {id(before): after for before, after in zip(old, new)}
        return self.map(nbgrad.Tensor, lambda tensor: swaps.get(id(tensor), tensor))

    def tensors(self, layout=contiguous, device=None, lib=nbgrad):
        return self.map(np.ndarray, lambda array: make(array, None, layout, device, lib))


S = Sample


@dataclass
class Op:
    name: str
    reference: Callable  # the same arguments, as NumPy arrays
    samples: list[Sample]
    dtypes: tuple[str, ...] = EVERY
    call: Callable | None = None  # where the name is not enough; takes the library first
    view: bool = False  # the result shares the first argument's memory
    differentiable: bool = True
    reads_values: bool = False  # to size the result or to give a Python value: no meta form
    reads_strides: bool = False  # the arguments are only valid for a contiguous input
    has_out: bool = True
    torch_strides: bool = True  # the result is laid out as PyTorch's is
    torch_gradients: bool = True  # PyTorch's, at ties and zeros, are well defined and accurate

    def __str__(self):
        return self.name

    def __call__(self, sample, lib=nbgrad):
        if self.call:
            return self.call(lib, *sample.args, **sample.kwargs)
        if "." in self.name:
            return operator.attrgetter(self.name)(lib)(*sample.args, **sample.kwargs)
        function = getattr(lib, self.name, None)
        if not callable(function):
            function = getattr(lib.Tensor, self.name)
        if callable(function):
            return function(*sample.args, **sample.kwargs)
        return getattr(sample.args[0], self.name)

    def arrays(self, *dtypes):
        """The samples with their data drawn, in those of the dtypes that the operator takes."""
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        for dtype in self.dtypes:
            if dtype in dtypes or not dtypes:
                draw = functools.partial(Data.draw, rng=rng, dtype=dtype)
                yield from (sample.map(Data, draw) for sample in self.samples)


def unary(name, reference, dtypes=NUMBERS, operand=data, **options):
    samples = [S(operand(3, 4)), S(operand()), S(operand(0, 2))]
    return Op(name, reference, samples, dtypes, **options)


def binary(name, reference, dtypes=NUMBERS, left=data, right=data, more=(), **options):
    shapes = [((3, 4), (3, 4)), ((2, 1, 4), (3, 4)), ((3, 4), ()), ((0, 4), (4,))]
    samples = [S(left(*first), right(*second)) for first, second in shapes]
    return Op(name, reference, [*samples, *more], dtypes, **options)


def reduction(name, reference, dtypes=NUMBERS, dims=(0, -1, (0, 2)), more=(), **options):
    samples = [S(data(2, 3, 4)), S(data(2, 3, 4), 1, keepdim=True)]
    samples += [S(data(2, 3, 4), dim) for dim in dims]

    def reduce(x, dim=None, keepdim=False, **extra):
        return reference(x, axis=dim, keepdims=keepdim, **extra)

    return Op(name, reduce, [*samples, *more], dtypes, **options)


def along(name, reference, dtypes, **options):
    samples = [S(data(3, 4), 0), S(data(2, 3, 4), -1), S(data(2, 0), 0)]
    return Op(name, reference, samples, dtypes, **options)


def view(name, reference, *samples, dtypes=("float64", "complex128", "bool"), **options):
    return Op(name, reference, list(samples), dtypes, view=True, has_out=False, **options)


def copying(name, reference, *samples, dtypes=EVERY, has_out=False, **options):
    return Op(name, reference, list(samples), dtypes, has_out=has_out, **options)


def filling(name, reference, *samples):
    return copying(name, reference, *samples, differentiable=False)


def cast(name, dtype):
    exact = dtype == "float64"  # differences need double precision
    sample = S(positive(3, 4))
    return copying(name, lambda x: x.astype(dtype), sample, dtypes=REALS, differentiable=exact)


def python_operator(name, function, dtypes=NUMBERS, operand=data):
    samples = [S(operand(3, 4), positive(4)), S(operand(3, 4), 2), S(2, positive(3, 4))]
    return copying(name, function, *samples, dtypes=dtypes, call=lambda _, a, b: function(a, b))


def _extreme(value, position):
    def reference(x, axis, keepdims):
        found = value(x, axis, keepdims=keepdims)
        return found if axis is None else (found, position(x, axis, keepdims=keepdims))

    return reference


def _div(x, y, rounding_mode=None):
    return {None: np.asarray, "floor": np.floor, "trunc": np.trunc}[rounding_mode](x / y)


def _logsumexp(x, axis, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def _norm(x, p=2, dim=None, keepdim=False):
    if p in (math.inf, -math.inf):
        return (np.max if p > 0 else np.min)(abs(x), dim, keepdims=keepdim)
    return (abs(x) ** p).sum(dim, keepdims=keepdim) ** (1 / p)


def _spread(reference):
    return lambda x, correction=1, **where: reference(x, ddof=correction, **where)


def _positions(indices, dim):
    positions = list(np.indices(indices.shape))
    positions[dim] = indices
    return tuple(positions)


def _put(x, positions, source, accumulate=False):
    result = x.copy()
    if accumulate:
        np.add.at(result, positions, source)
    else:
        result[positions] = source
    return result


def _assigned(_, x, key, source):
    result = x.clone()
    result[key] = source
    return result


def _on_clone(method):
    return lambda _, x, *rest: getattr(x.clone(), method)(*rest)


def _as_strided(x, shape, strides, offset):
    return x.ravel()[offset + np.tensordot(strides, np.indices(shape), 1)]


def _unfold(x, dim, size, step):
    windows = np.lib.stride_tricks.sliding_window_view(x, size, dim)
    return windows.take(range(0, windows.shape[dim], step), dim)


def _split(x, sizes, dim=0):
    cuts = range(sizes, x.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    return np.split(x, list(cuts), dim)


def _addmm(x, left, right, beta=1, alpha=1):
    return beta * x + alpha * (left @ right)


def _logit(x, eps=None):
    return scipy.special.logit(x if eps is None else np.clip(x, eps, 1 - eps))


def _polygamma(lib, x, n, **out):
    return lib.polygamma(n, x, **out)


def _order(x, dim=-1, descending=False):
    return np.argsort(-1.0 * x if descending else x, dim, kind="stable")


def _ranked(x, dim, ranks, descending=False):
    order = _order(x, dim, descending).take(ranks, dim)
    found = np.take_along_axis(x, _order(x, dim, descending), dim).take(ranks, dim)
    return found, order


def _sort(x, dim=-1, descending=False):
    return _ranked(x, dim, range(x.shape[dim]), descending)


def _median(x, dim=None):
    if dim is None:
        return _median(x.ravel(), 0)[0]
    return _ranked(x, dim, (x.shape[dim] - 1) // 2)


def _mode(x):
    found = [min(row, key=lambda v, row=row: (-(row == v).sum(), v)) for row in x]
    return np.array(found), np.array([np.flatnonzero(r == v)[-1] for r, v in zip(x, found)])


def _quantile(x, q, dim=None, keepdim=False, interpolation="linear"):
    return np.quantile(x, q, dim, keepdims=keepdim, method=interpolation)


def _searchsorted(table, x, right=False):
    return ((table <= x[..., None]) if right else (table < x[..., None])).sum(-1)


def _running(extreme):
    def reference(x, dim):
        found = extreme.accumulate(x, dim)
        return found, np.maximum.accumulate(np.indices(x.shape)[dim] * (x == found), dim)

    return reference


def _scatter_reduce(x, dim, at, source, reduce, include_self=True):
    groups = {}
    for place, value in zip(zip(*map(np.ravel, _positions(at, dim))), source.ravel()):
        groups.setdefault(place, [x[place]] * include_self).append(value)
    result = x.copy()
    for place, group in groups.items():
        result[place] = getattr(np, reduce)(group)
    return result


def _cdist(x, y, p=2):
    return _norm(x[..., None, :] - y[..., None, :, :], p, -1)


def _with_mean(spread):
    return lambda x, **where: (spread(x, ddof=1, **where), x.mean(**where))


def _put_slices(x, dim, at, source):
    return _put(x, (slice(None),) * dim + (at,), source)


def _same(x, *_):
    return x


def _reshaped_as(x, other):
    return x.reshape(other.shape)


M, CUBE = data(3, 4), data(2, 3, 4)
WITH_NUMBER = [S(M, 2)]
WITH_ALPHA = [S(M, 2), S(M, data(4), alpha=3)]
WITH_CORRECTION = [S(CUBE, 1, correction=0)]
THREE = [S(M, M, M, value=2), S(data(4), data(3, 1), M)]
TRIANGLES = [S(M), S(CUBE, 1), S(M, -1)]
SCATTERED = index([2, 0, 1, 1], [0, 1, 2, 0])
REPEATED = index([2, 0, 1, 1], [2, 1, 1, 0])
COMPLEX = ("complex128",)
DOUBLE = (
    "float64",
)  # for what only rearranges, or only calls operators that have rows of their own
MIXED = ("float64", "float32", "int64")
QUANTILES = [S(M, 0.3), S(CUBE, 0.6, 1, True), S(M, 0.4, 1, interpolation="nearest")]
BOUNDS = index(-2, 0, 0, 1, 3)

OPS = [
    # Arithmetic
    binary("add", lambda x, y, alpha=1: x + alpha * y, more=WITH_ALPHA),
    binary("sub", lambda x, y, alpha=1: x - alpha * y, more=WITH_ALPHA),
    binary("mul", np.multiply, EVERY, more=WITH_NUMBER),
    binary("true_divide", np.true_divide, more=WITH_NUMBER),
    binary("div", _div, ORDERED, more=[S(M, M, rounding_mode=mode) for mode in ("floor", "trunc")]),
    binary("floor_divide", np.floor_divide, ORDERED, more=WITH_NUMBER),
    binary("remainder", np.remainder, ORDERED, more=WITH_NUMBER),
    binary("fmod", np.fmod, ORDERED, more=WITH_NUMBER),
    binary(
        "pow",
        np.power,
        left=positive,
        right=positive,
        more=[S(M, 2), S(M, 3), S(positive(3, 4), 0.5), S(2, positive(3, 4))],
    ),
    binary("maximum", np.maximum, REALS),
    binary("minimum", np.minimum, REALS),
    unary("positive", np.positive, has_out=False),
    unary("neg", np.negative),
    unary("abs", np.abs),
    unary("sign", np.sign, ORDERED),
    unary("sgn", np.sign),
    unary("reciprocal", lambda x: 1 / x),
    unary("square", np.square),
    unary("sqrt", np.sqrt, operand=positive),
    unary("rsqrt", lambda x: 1 / np.sqrt(x), operand=positive),
    unary("floor", np.floor, ORDERED),
    unary("ceil", np.ceil, ORDERED),
    unary("trunc", np.trunc, ORDERED),
    unary("relu", lambda x: np.maximum(x, 0), ORDERED, has_out=False),
    unary("nan_to_num", np.nan_to_num, ORDERED),
    Op("round", np.round, [S(M), S(M, decimals=1)], REAL_FLOATS),
    Op("addcmul", lambda x, y, z, value=1: x + value * y * z, THREE, NUMBERS),
    Op("addcdiv", lambda x, y, z, value=1: x + value * y / z, THREE, INEXACT),
    Op(
        "lerp", lambda x, y, weight: x + weight * (y - x), [S(M, M, 0.3), S(M, data(4), M)], INEXACT
    ),
    Op(
        "clamp",
        lambda x, min=None, max=None: np.clip(x, min, max),
        [S(M, -1, 2), S(M, max=1), S(M, data(4)), S(M, M, M)],
        ORDERED,
    ),
    binary("clamp_min", np.maximum, ORDERED, more=WITH_NUMBER),
    binary("clamp_max", np.minimum, ORDERED, more=WITH_NUMBER),
    python_operator("+", operator.add),
    python_operator("-", operator.sub),
    python_operator("*", operator.mul),
    python_operator("/", operator.truediv),
    python_operator("//", operator.floordiv, ORDERED),
    python_operator("%", operator.mod, ORDERED),
    python_operator("**", operator.pow, operand=positive),
    python_operator("<", operator.lt, ORDERED),
    python_operator("==", operator.eq),
    python_operator("&", operator.and_, ("int64",)),
    python_operator("|", operator.or_, ("int64",)),
    python_operator("^", operator.xor, ("int64",)),
    python_operator("<<", operator.lshift, ("int64",)),
    python_operator(">>", operator.rshift, ("int64",)),
    # Exponentials, logarithms and trigonometry
    *[
        unary(name, getattr(np, name))
        for name in ["exp", "expm1", "sin", "cos", "atan", "sinh", "cosh", "tanh"]
    ],
    *[
        unary(name, getattr(np, name), operand=positive)
        for name in ["log", "log2", "log10", "log1p"]
    ],
    *[unary(name, getattr(np, name), INEXACT, below_one) for name in ("tan", "asin", "acos")],
    unary("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
    unary("erf", np.vectorize(math.erf, otypes=[float]), ORDERED),
    binary("atan2", np.atan2, ORDERED),
    binary("logaddexp", np.logaddexp, REAL_FLOATS),
    unary("exp2", np.exp2),
    unary("asinh", np.asinh),
    unary("acosh", np.acosh, operand=above_one),
    unary("atanh", np.atanh, INEXACT, below_one),
    binary("hypot", np.hypot, REAL_FLOATS),
    binary("copysign", np.copysign, ORDERED, more=WITH_NUMBER),
    # Special functions
    unary("erfc", scipy.special.erfc, ORDERED),
    unary("erfinv", scipy.special.erfinv, REAL_FLOATS, below_one),
    unary("lgamma", scipy.special.gammaln, ORDERED, positive),
    unary("digamma", scipy.special.digamma, ORDERED, positive, torch_gradients=False),
    Op(
        "polygamma",
        lambda x, n: scipy.special.polygamma(n, x),
        [S(above_one(3, 4), n) for n in (2, 0)],
        REAL_FLOATS,
        _polygamma,
        torch_gradients=False,
    ),
    Op("mvlgamma", scipy.special.multigammaln, [S(above_one(3, 4), p) for p in (2, 3)], ORDERED),
    Op("logit", _logit, [S(fraction(3, 4)), S(fraction(3, 4), 0.3)], REAL_FLOATS),
    binary("xlogy", scipy.special.xlogy, ORDERED, right=positive, more=WITH_NUMBER),
    binary("special.xlog1py", scipy.special.xlog1py, ORDERED, right=positive),
    unary("special.entr", scipy.special.entr, ORDERED, positive),
    unary("special.erfcx", scipy.special.erfcx, REAL_FLOATS, below_one),
    unary("special.ndtr", scipy.special.ndtr, ORDERED),
    unary("special.log_ndtr", scipy.special.log_ndtr, ORDERED),
    unary("special.ndtri", scipy.special.ndtri, REAL_FLOATS, fraction),
    # Comparison and logic
    binary("eq", np.equal, EVERY, more=WITH_NUMBER),
    binary("ne", np.not_equal, EVERY, more=WITH_NUMBER),
    binary("lt", np.less, REALS, more=WITH_NUMBER),
    binary("le", np.less_equal, REALS, more=WITH_NUMBER),
    binary("gt", np.greater, REALS, more=WITH_NUMBER),
    binary("ge", np.greater_equal, REALS, more=WITH_NUMBER),
    binary("isclose", np.isclose, more=[S(M, M, rtol=0.3, atol=0.5)], has_out=False),
    copying("allclose", np.allclose, S(M, M), S(M, M, atol=9), reads_values=True),
    copying("equal", np.array_equal, S(M, M), S(M, CUBE), S(mask(3), mask(3)), reads_values=True),
    *[unary(name, getattr(np, name), has_out=False) for name in ("isnan", "isinf", "isfinite")],
    *[
        binary(f"logical_{name}", getattr(np, f"logical_{name}"), EVERY)
        for name in ("and", "or", "xor")
    ],
    *[
        binary(f"bitwise_{name}", getattr(np, f"bitwise_{name}"), BITS)
        for name in ("and", "or", "xor")
    ],
    unary("logical_not", np.logical_not, EVERY),
    unary("bitwise_not", np.bitwise_not, BITS),
    binary("bitwise_left_shift", np.left_shift, ("int64",), right=positive),
    binary("bitwise_right_shift", np.right_shift, ("int64",), right=positive),
    Op("where", np.where, [S(mask(3, 4), M, M), S(mask(4), data(3, 1), data())]),
    copying(
        "masked_fill",
        lambda x, where, value: np.where(where, value, x),
        S(M, mask(3, 4), 1),
        S(M, mask(4), data()),
    ),
    # Reductions and scans
    reduction("sum", np.sum, EVERY, more=[S(data(0, 3), 0), S(data())]),
    reduction("mean", np.mean, INEXACT),
    reduction("prod", np.prod, dims=(0, -1), more=[S(data(0, 3), 0)]),
    reduction("amax", np.max, REALS),
    reduction("amin", np.min, REALS),
    reduction("max", _extreme(np.max, np.argmax), ORDERED, dims=(0, -1)),
    reduction("min", _extreme(np.min, np.argmin), ORDERED, dims=(0, -1)),
    reduction("argmax", np.argmax, ORDERED, dims=(0, -1)),
    reduction("argmin", np.argmin, ORDERED, dims=(0, -1)),
    reduction("all", np.all, EVERY, more=[S(data(0, 3), 0)]),
    reduction("any", np.any, EVERY, more=[S(data(0, 3), 0)]),
    reduction("var", _spread(np.var), INEXACT, more=WITH_CORRECTION),
    reduction("std", _spread(np.std), INEXACT, more=WITH_CORRECTION),
    copying("count_nonzero", np.count_nonzero, S(CUBE), S(CUBE, 1), S(CUBE, (0, 2))),
    Op(
        "norm",
        _norm,
        [S(M), S(CUBE, 2, (0, 2), True), *[S(M, p, 1) for p in (1, 3, math.inf)]],
        INEXACT,
    ),
    Op("logsumexp", _logsumexp, [S(M, 0), S(CUBE, (1, 2), True)], ORDERED),
    along("cumsum", np.cumsum, EVERY),
    along("cumprod", np.cumprod, NUMBERS),
    along(
        "softmax", lambda x, dim: np.exp(x - _logsumexp(x, dim, True)), REAL_FLOATS, has_out=False
    ),
    along("log_softmax", lambda x, dim: x - _logsumexp(x, dim, True), REAL_FLOATS, has_out=False),
    # Views
    view("view", np.reshape, S(M, (2, -1)), S(data(), (1, 1)), reads_strides=True),
    view("view_as", _reshaped_as, S(M, mask(6, 2)), reads_strides=True),
    view(
        "as_strided",
        _as_strided,
        S(M, (2, 3), (1, 2), 1),
        S(M, (3, 3), (2, 1), 0),
        reads_strides=True,
    ),
    view("unflatten", lambda x, dim, sizes: x.reshape(3, 2, 2), S(M, 1, (2, -1))),
    view("squeeze", np.squeeze, S(data(1, 3, 1)), S(data(1, 3, 1), -1), S(data(1, 3, 1), (0, 2))),
    view("unsqueeze", np.expand_dims, S(M, 1), S(M, -1), S(data(), 0)),
    view("transpose", np.swapaxes, S(CUBE, 0, -1), S(M, 1, 1)),
    view("swapaxes", np.swapaxes, S(CUBE, 0, 1)),
    view("t", np.transpose, S(M), S(data(3))),
    view("T", np.transpose, S(M)),
    view("H", lambda x: x.T.conj(), S(M)),
    view("mT", lambda x: x.mT, S(CUBE)),
    view("mH", lambda x: x.mT.conj(), S(CUBE)),
    view("adjoint", lambda x: x.mT.conj(), S(CUBE)),
    view("permute", np.transpose, S(CUBE, (2, 0, 1))),
    view("movedim", np.moveaxis, S(CUBE, 0, -1), S(CUBE, (0, 1), (2, 0))),
    view("expand", np.broadcast_to, S(data(3, 1), (2, 3, 4))),
    view("broadcast_to", np.broadcast_to, S(data(4), (3, 4))),
    view("expand_as", lambda x, other: np.broadcast_to(x, other.shape), S(data(4), mask(3, 4))),
    view(
        "narrow",
        lambda x, dim, start, n: x.take(range(start, start + n), dim),
        S(M, 1, 1, 2),
        S(M, 0, -2, 2),
    ),
    view("select", lambda x, dim, at: x.take(at, dim), S(CUBE, 1, 2), S(M, -1, -1)),
    view("diagonal", np.diagonal, S(M), S(M, 1), S(CUBE, -1, 2, 0)),
    view("unfold", _unfold, S(M, 1, 2, 1), S(data(7), 0, 2, 3)),
    view("split", _split, S(M, 2), S(M, [1, 3], 1)),
    view("chunk", lambda x, n, dim=0: _split(x, -(-x.shape[dim] // n), dim), S(M, 2), S(M, 3, 1)),
    view("unbind", lambda x, dim=0: list(np.moveaxis(x, dim, 0)), S(M), S(CUBE, 1)),
    view("conj", np.conj, S(M), dtypes=NUMBERS),
    view("real", np.real, S(M)),
    view("imag", np.imag, S(M), dtypes=COMPLEX),
    view("view_as_real", lambda x: np.stack([x.real, x.imag], -1), S(M), dtypes=COMPLEX),
    view("detach", _same, S(M), differentiable=False),
    copying("broadcast_tensors", np.broadcast_arrays, S(data(3, 1), data(4))),
    copying(
        "meshgrid", np.meshgrid, *[S(data(3), data(4), indexing=order) for order in ("ij", "xy")]
    ),
    copying("reshape", np.reshape, S(CUBE, (4, -1)), S(data(0, 2), (3, 0))),
    copying("reshape_as", _reshaped_as, S(M, mask(2, 6))),
    copying(
        "flatten",
        lambda x, start=0: x.reshape(*x.shape[:start], -1),
        S(CUBE),
        S(CUBE, 1),
        S(data()),
    ),
    copying("ravel", np.ravel, S(CUBE)),
    # Copies and conversions
    *[
        copying(name, _same, S(M))
        for name in ("clone", "contiguous", "resolve_conj", "resolve_neg")
    ],
    copying("type_as", lambda x, other: x.astype(other.dtype), S(M, np.array(1j))),
    copying("to", lambda x: x.astype(complex), S(M), call=lambda lib, x: x.to(lib.complex128)),
    copying("type", lambda x: x != 0, S(M), call=lambda lib, x: x.type(lib.bool)),
    copying(
        "copy_",
        lambda x, y: np.broadcast_to(y, x.shape),
        S(M, M),
        S(M, data(4)),
        call=_on_clone("copy_"),
    ),
    copying("fill_", np.full_like, S(M, 1), S(M, data()), call=_on_clone("fill_")),
    copying("zero_", np.zeros_like, S(M), call=_on_clone("zero_")),
    copying("item", np.ndarray.item, S(data()), S(data(1, 1)), reads_values=True),
    copying("is_nonzero", bool, S(data(1)), reads_values=True),
    cast("double", "float64"),
    cast("float", "float32"),
    cast("half", "float16"),
    cast("long", "int64"),
    cast("int", "int32"),
    cast("short", "int16"),
    cast("char", "int8"),
    cast("byte", "uint8"),
    cast("bool", "bool"),
    filling("zeros_like", np.zeros_like, S(M)),
    filling("ones_like", np.ones_like, S(M)),
    filling("full_like", np.full_like, S(M, 1)),
    filling("new_zeros", lambda x, shape: np.zeros(shape), S(M, (2, 5))),
    filling("new_ones", lambda x, shape: np.ones(shape), S(M, (2, 5))),
    filling("new_full", lambda x, shape, value: np.full(shape, value, x.dtype), S(M, (2, 5), 3)),
    # Joining and rearranging
    Op("cat", np.concatenate, [S([M, data(1, 4), data(0, 4)]), S([M, data(3, 2)], -1)]),
    Op("stack", np.stack, [S([M, M]), S([M, M, M], -1), S([data(), data()])]),
    Op("tril", np.tril, TRIANGLES),
    Op("triu", np.triu, TRIANGLES),
    Op("diag", np.diag, [S(data(3)), S(data(3), -1), S(M, 1)]),
    copying("repeat", np.tile, S(M, (2, 1, 2))),
    copying(
        "repeat_interleave",
        np.repeat,
        S(M, 2),
        S(M, 3, 1),
        S(M, index(2, 0, 1), 0),
        reads_values=True,
    ),
    copying("flip", np.flip, S(M, (1,)), S(CUBE, (0, 2))),
    copying("roll", np.roll, S(M, 5), S(M, -1, 1), S(CUBE, (1, 6), (0, 2))),
    # Indexing
    copying(
        "__getitem__",
        operator.getitem,
        S(CUBE, (1, None, slice(1, None, 2))),
        S(M, index(2, -1, 0)),
        S(CUBE, (index(1, 0), slice(None), index([3], [0]))),
    ),
    copying(
        "__setitem__",
        _put,
        S(M, (slice(None), 1), data(3)),
        S(M, index(2, 0), data(4)),
        S(M, mask(3, 4), data()),
        call=_assigned,
    ),
    Op(
        "index_select",
        lambda x, dim, at: x.take(at, dim),
        [S(M, 0, index(2, 2, 0)), S(CUBE, -1, index(3))],
    ),
    Op("gather", lambda x, dim, at: x[_positions(at, dim)], [S(M, 0, REPEATED), S(M, 1, REPEATED)]),
    Op(
        "scatter",
        lambda x, dim, at, source: _put(x, _positions(at, dim), source),
        [S(M, 0, SCATTERED, data(2, 4)), S(M, 1, REPEATED, 1)],
    ),
    Op(
        "scatter_add",
        lambda x, dim, at, source: _put(x, _positions(at, dim), source, True),
        [S(M, 0, REPEATED, data(2, 4)), S(M, 1, REPEATED, data(2, 4))],
    ),
    Op(
        "index_add",
        lambda x, dim, at, y, alpha=1: _put(x, (slice(None),) * dim + (at,), alpha * y, True),
        [S(M, 0, index(2, 2), data(2, 4)), S(M, 1, index(3, 0), data(3, 2), alpha=2)],
        NUMBERS,
    ),
    copying(
        "index_put",
        _put,
        S(M, (index(2),), data(4)),
        S(M, (index(2, 2), index(1, 1)), data(2), True),
    ),
    Op(
        "masked_select",
        lambda x, where: x[np.broadcast_to(where, x.shape)],
        [S(M, mask(3, 4)), S(M, mask(4))],
        reads_values=True,
    ),
    Op("nonzero", np.argwhere, [S(M), S(mask(2, 3, 4)), S(data(0))], reads_values=True),
    # Products
    Op(
        "matmul",
        np.matmul,
        [
            S(M, data(4, 2)),
            S(data(4), data(4)),
            S(data(3), CUBE),
            S(CUBE, data(4)),
            S(CUBE, data(4, 2)),
            S(data(2, 1, 2, 3), data(3, 3, 2)),
        ],
        NUMBERS,
    ),
    Op("mm", np.matmul, [S(M, data(4, 5)), S(data(3, 0), data(0, 2))], NUMBERS),
    Op("bmm", np.matmul, [S(CUBE, data(2, 4, 2))], NUMBERS),
    Op("mv", np.matmul, [S(M, data(4))], NUMBERS),
    Op("dot", np.dot, [S(data(5), data(5)), S(data(0), data(0))], NUMBERS),
    Op("vdot", np.vdot, [S(data(5), data(5))], NUMBERS),
    Op("outer", np.outer, [S(data(3), data(4))], NUMBERS),
    Op(
        "addmm",
        _addmm,
        [S(data(2), M, data(4, 2)), S(data(3, 2), M, data(4, 2), beta=2, alpha=3)],
        NUMBERS,
    ),
    Op("baddbmm", _addmm, [S(data(2, 3, 2), CUBE, data(2, 4, 2), beta=2, alpha=3)], NUMBERS),
    Op("addbmm", lambda x, a, b: x + (a @ b).sum(0), [S(data(3, 2), CUBE, data(2, 4, 2))], DOUBLE),
    Op("addmv", _addmm, [S(data(3), M, data(4), beta=2, alpha=3)], DOUBLE),
    Op(
        "addr",
        lambda x, a, b: x + np.outer(a, b),
        [S(M, data(3), data(4))],
        DOUBLE,
        torch_strides=False,
    ),
    copying(
        "einsum",
        np.einsum,
        S("bij,jk->bik", CUBE, data(4, 2)),
        S("ii", data(3, 3)),
        S("i,ij,j", data(3), M, data(4)),
        S("...j,i", data(2, 2), data(3)),
        dtypes=NUMBERS,
        torch_strides=False,
    ),
    Op("tensordot", np.tensordot, [S(CUBE, M), S(CUBE, M, ([1], [0]))], DOUBLE),
    Op("inner", np.inner, [S(M, data(2, 4)), S(data(), M)], DOUBLE),
    Op("kron", np.kron, [S(data(2, 2), data(3))], DOUBLE, torch_strides=False),
    Op("cross", np.cross, [S(data(2, 3), data(1, 3))], DOUBLE),
    copying("trace", np.trace, S(M), dtypes=DOUBLE),
    copying("dist", lambda x, y: _norm(x - y), S(M, data(4)), dtypes=DOUBLE),
    copying("cdist", _cdist, S(data(2, 3, 2), data(4, 2)), S(M, data(2, 4), 1), dtypes=REAL_FLOATS),
    # Small pointwise conveniences
    unary("frac", lambda x: x - np.trunc(x), DOUBLE),
    unary("isreal", np.isreal, ("float64", "complex128"), has_out=False),
    *[
        unary(name, getattr(np, name), DOUBLE)
        for name in ("deg2rad", "rad2deg", "sinc", "isposinf", "isneginf", "signbit")
    ],
    *[binary(name, getattr(np, name), DOUBLE) for name in ("fmax", "fmin", "logaddexp2")],
    binary("heaviside", np.heaviside, DOUBLE, differentiable=False),
    Op("float_power", np.float_power, [S(positive(3, 4), M)], ("float64", "int64")),
    copying("rsub", lambda x, y: y - x, S(M, M), dtypes=DOUBLE),
    # Complex numbers
    binary("complex", lambda x, y: x + 1j * y, REAL_FLOATS),
    binary(
        "polar",
        lambda r, angle: r * np.exp(1j * angle),
        REAL_FLOATS,
        left=positive,
        torch_gradients=False,
    ),
    unary("angle", np.angle, ("float64", "complex128")),
    unary("conj_physical", np.conj, COMPLEX),
    view(
        "view_as_complex", lambda x: x @ [1, 1j], S(data(3, 2)), dtypes=DOUBLE, reads_strides=True
    ),
    # Sorting, searching and statistics
    Op(
        "sort",
        _sort,
        [S(M), S(CUBE, 1, True), S(data(2, 0))],
        (*MIXED, "bool"),
        torch_strides=False,
    ),
    Op("argsort", _order, [S(M), S(CUBE, 0, True)], MIXED, has_out=False, torch_strides=False),
    Op("msort", lambda x: np.sort(x, 0), [S(M)], DOUBLE, torch_strides=False),
    Op(
        "topk",
        lambda x, k, dim=-1, largest=True: _ranked(x, dim, range(k), largest),
        [S(M, 2), S(CUBE, 2, 1, False)],
        REAL_FLOATS,
        torch_gradients=False,
    ),
    Op(
        "kthvalue",
        lambda x, k, dim=-1: _ranked(x, dim, k - 1),
        [S(M, 2), S(CUBE, 3, 1)],
        DOUBLE,
        torch_gradients=False,
    ),
    Op("mode", _mode, [S(M)], DOUBLE),
    copying("median", _median, S(M), S(CUBE, 1), dtypes=MIXED),
    copying("nanmedian", _median, S(M), S(CUBE, 1), dtypes=DOUBLE),
    Op("quantile", _quantile, [*QUANTILES, S(M, fraction(2), 1)], REAL_FLOATS, torch_strides=False),
    Op("nanquantile", _quantile, QUANTILES[:1], DOUBLE),
    Op("searchsorted", _searchsorted, [S(index(1), M), S(index(0, 0), M, right=True)], MIXED),
    Op("bucketize", lambda x, table: _searchsorted(table, x), [S(M, index(1, 1))], DOUBLE),
    copying("isin", np.isin, S(M, data(5)), S(M, BOUNDS, invert=True), dtypes=("int64", "float64")),
    copying(
        "unique",
        lambda x, dim=None, **wanted: np.unique(x, axis=dim, **wanted),
        S(M),
        S(M, return_inverse=True, return_counts=True),
        S(data(9, 3, high=1), return_counts=True, dim=0),
        dtypes=("int64", "float32"),
        reads_values=True,
    ),
    copying(
        "unique_consecutive",
        lambda x: x[np.diff(x, prepend=np.nan) != 0],
        S(data(9, high=1)),
        dtypes=("int64",),
        reads_values=True,
    ),
    copying("bincount", np.bincount, S(positive(9)), dtypes=("int64",), reads_values=True),
    Op(
        "histc",
        lambda x, bins, *limits: np.histogram(x, bins, limits)[0],
        [S(M, 3, -2, 2)],
        DOUBLE,
        differentiable=False,
    ),
    reduction("nansum", np.nansum, MIXED, dims=[(0, 2)]),
    reduction("nanmean", np.nanmean, DOUBLE, dims=[(0, 2)]),
    reduction("var_mean", _with_mean(np.var), DOUBLE, dims=[], has_out=False),
    reduction("std_mean", _with_mean(np.std), DOUBLE, dims=[], has_out=False),
    Op("aminmax", lambda x, dim=None: (x.min(dim), x.max(dim)), [S(M), S(M, dim=1)], DOUBLE),
    copying("cov", np.cov, S(M), S(data(4)), dtypes=DOUBLE),
    copying("corrcoef", np.corrcoef, S(data(2, 4)), dtypes=DOUBLE),
    along("cummax", _running(np.maximum), MIXED),
    along("cummin", _running(np.minimum), DOUBLE),
    along("logcumsumexp", np.logaddexp.accumulate, REAL_FLOATS),
    Op("diff", np.diff, [S(M), S(CUBE, 2, 1, data(2, 1, 4))], ("float64", "bool")),
    copying("trapezoid", np.trapezoid, S(M), S(M, data(4)), dtypes=DOUBLE),
    copying("cumulative_trapezoid", scipy.integrate.cumulative_trapezoid, S(M, M), dtypes=DOUBLE),
    copying(
        "gradient",
        lambda x, spacing=(), dim=None, **order: np.gradient(x, *spacing, axis=dim, **order),
        S(M),
        S(M, spacing=[0.5], dim=1, edge_order=2),
        dtypes=DOUBLE,
        torch_strides=False,
    ),
    Op(
        "renorm",
        lambda x, p, dim, most: x * np.where((n := _norm(x, p, 0)) > most, most / (n + 1e-7), 1),
        [S(M, 2, 1, 3)],
        DOUBLE,
        torch_strides=False,
    ),
    # More indexing
    *[
        copying(name, lambda x, y, *_, key=key: _put(x, key, y), sample, dtypes=DOUBLE)
        for name, key, sample in [
            ("select_scatter", np.s_[:, 2], S(M, data(3), 1, 2)),
            ("slice_scatter", np.s_[:, 1::2], S(M, data(3, 2), -1, 1, None, 2)),
            ("diagonal_scatter", ([0, 1], [2, 3]), S(M, data(2), 2)),
        ]
    ],
    Op("take", np.take, [S(M, index([0, 11], [-1, 5]))], DOUBLE),
    Op("take_along_dim", np.take_along_axis, [S(M, REPEATED, 0), S(M, index([3, -1]), 1)], DOUBLE),
    Op("index_copy", _put_slices, [S(M, 1, index(3, 0), data(3, 2))], DOUBLE),
    copying(
        "index_fill",
        _put_slices,
        S(M, 1, index(-1, 0), 2),
        S(M, 0, index(2), data()),
        dtypes=DOUBLE,
        torch_strides=False,
    ),
    copying(
        "masked_scatter",
        lambda x, where, source: _put(x, where, source.ravel()[: where.sum()]),
        S(M, mask(3, 4), data(3, 3)),
        dtypes=DOUBLE,
    ),
    Op(
        "scatter_reduce",
        _scatter_reduce,
        [
            S(M, 0, REPEATED, data(2, 4), reduce, include_self=counted)
            for reduce, counted in zip(("amax", "amin", "prod", "mean", "sum"), [True, False] * 3)
        ],
        REAL_FLOATS,
        torch_gradients=False,
    ),
    copying("argwhere", np.argwhere, S(M), dtypes=DOUBLE, reads_values=True),
    copying(
        "unravel_index",
        np.unravel_index,
        S(positive(5), (2, 3)),
        dtypes=("int64",),
        torch_strides=False,
    ),
    # More shapes
    *[
        Op(name, getattr(np, name), [S([M, M]), S([data(3), data(3)])], DOUBLE)
        for name in ("hstack", "vstack", "dstack", "column_stack")
    ],
    *[
        view(name, getattr(np, name), S(data()), S(data(3)), S(M), dtypes=DOUBLE)
        for name in ("atleast_1d", "atleast_2d", "atleast_3d")
    ],
    *[
        view(name, getattr(np, name), S(CUBE, [1]), S(data(2, 2, 2), 2), dtypes=DOUBLE)
        for name in ("hsplit", "vsplit", "dsplit")
    ],
    view("tensor_split", np.array_split, S(M, 3, 1), S(M, [1, 5]), dtypes=DOUBLE),
    view("split_with_sizes", _split, S(M, [1, 3], 1), dtypes=DOUBLE),
    copying("tile", np.tile, S(M, (2,)), S(data(3), (2, 2)), dtypes=DOUBLE),
    copying("fliplr", np.fliplr, S(M), dtypes=DOUBLE),
    copying("flipud", np.flipud, S(M), dtypes=DOUBLE),
    copying("rot90", np.rot90, S(M), S(CUBE, -1, (2, 0)), S(M, 2), dtypes=DOUBLE),
    copying("diagflat", np.diagflat, S(data(2, 2), 1), dtypes=DOUBLE),
    copying(
        "diag_embed",
        lambda x, offset: np.array([np.diag(row, offset) for row in x]),
        S(data(2, 3), -1),
        dtypes=DOUBLE,
    ),
    copying(
        "fill_diagonal_",
        lambda x, value: np.where(np.eye(*x.shape), value, x),
        S(M, 2),
        dtypes=DOUBLE,
        call=_on_clone("fill_diagonal_"),
    ),
    copying("block_diag", scipy.linalg.block_diag, S(data(2, 2), data(3)), dtypes=DOUBLE),
    copying(
        "cartesian_prod",
        lambda x, y: np.array([(a, b) for a in x for b in y]),
        S(data(2), data(3)),
        dtypes=DOUBLE,
    ),
    copying("sum_to_size", lambda x, _: x.sum((0, 2))[:, None], S(CUBE, (3, 1)), dtypes=DOUBLE),
]

# The public names that are not functions of their tensor arguments' values, by what tests them.
TESTED_ELSEWHERE = {
    "test_creation.py": """
        arange as_tensor empty empty_like eye full linspace new_empty new_tensor ones tensor zeros
        resize_ bfloat16 cfloat cdouble cpu broadcast_shapes Size Tensor device dim element_size
        is_complex is_contiguous is_cpu is_cuda is_floating_point is_meta is_sparse is_tensor
        itemsize layout memory_format nbytes ndim ndimension nelement numel shape size
        storage_offset stride""",
    "test_wide_operators.py": """
        cauchy_ clip_ exponential_ log_normal_ hamming_window hann_window is_signed logspace new
        scalar_tensor tril_indices triu_indices""",
    "test_devices.py": "get_default_device set_default_device",
    "test_random.py": """
        Generator bernoulli get_rng_state initial_seed manual_seed multinomial normal rand rand_like
        randint randint_like randn randn_like randperm random_ seed set_rng_state uniform_""",
    "test_dtypes.py": """
        can_cast dtype finfo get_default_dtype iinfo promote_types result_type set_default_dtype
        BFloat16Tensor BoolTensor ByteTensor CharTensor DoubleTensor FloatTensor HalfTensor
        IntTensor LongTensor ShortTensor""",
    "test_autograd.py": """
        backward data enable_grad grad grad_fn inference_mode is_grad_enabled
        is_inference_mode_enabled is_leaf no_grad register_hook register_post_accumulate_grad_hook
        requires_grad retain_grad retains_grad set_grad_enabled""",
    "test_anomaly.py": "is_anomaly_enabled",
    "test_zero_tensors.py": "efficient_zeros is_conj is_neg is_zerotensor",
    "test_cuda_runtime.py": "cuda get_device OutOfMemoryError",
    "test_compile.py": "compile explain CaptureError",
    "test_kernels.py": "vectorize guvectorize KernelError",
    "test_memory.py": "data_ptr from_numpy numpy tolist",
    "test_dlpack.py": "from_dlpack to_dlpack",
    "test_large.py": "get_num_threads set_num_threads",
    "test_printing.py": "set_printoptions",
    "test_serialization.py": "load save",
    "test_linalg.py": """
        cholesky_inverse cholesky_solve cross det inverse logdet matrix_exp matrix_power pinverse
        slogdet""",
    "test_tutorials.py": """
        adaptive_avg_pool1d avg_pool1d conv1d conv2d conv3d conv_transpose1d conv_transpose2d
        conv_transpose3d cosine_similarity group_norm layer_norm max_pool1d max_pool2d max_pool3d
        pairwise_distance pixel_shuffle pixel_unshuffle prelu rms_norm selu""",
    "test_vmap.py": "vmap",
    "test_subclasses.py": "as_subclass",
    "test_sparse.py": """
        ccol_indices coalesce col_indices crow_indices dense_dim indices is_coalesced is_sparse_csr
        row_indices sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor
        sparse_csc_tensor sparse_csr_tensor sparse_dim sparse_mask to_dense to_sparse to_sparse_bsc
        to_sparse_bsr to_sparse_coo to_sparse_csc to_sparse_csr values""",
}
