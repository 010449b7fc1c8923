"""What a user's kernel may say, and how it is told of what it may not."""

import collections
import math
import re
import sys
import types

import numba
import numpy as np
import pytest
from helpers import assert_close, assert_equal, cases, check_derivatives, double, leaf

import nbgrad
from nbgrad import KernelError, guvectorize, vectorize

COEFFICIENTS = (1.0, -2.0, 0.5)
TABLE = np.array([[1.0, 2.0], [3.0, 4.0]])
Settings = collections.namedtuple("Settings", "gain")
SETTINGS, OPTIONS, GAIN = Settings(3.0), {"gain": 2.0}, 1.0


def defined(source, **names):
    """As the REPL makes it, with no file to read the source from."""
    scope = {"math": math, "np": np, "nbgrad": nbgrad, **names}
    exec(compile(source.replace(" | ", "\n "), "<typed>", "exec"), scope)
    return scope["f"]


def test_functions_of_floats():
    names = "acos asin atan asinh atanh cos cosh sin sinh tan tanh exp exp2 expm1 log log2 log10"
    names += " log1p sqrt cbrt fabs degrees radians"
    calls = [f"{library}.{name}(x)" for library in ("math", "np") for name in names.split()]
    calls += [f"math.{name}(x)" for name in ("erf", "erfc", "gamma", "lgamma")]
    calls += [f"math.{name}(x, y)" for name in ("atan2", "hypot", "pow", "fmod", "copysign", "log")]
    calls += [f"np.{name}(x, y)" for name in ("arctan2", "logaddexp", "maximum", "fmin", "mod")]
    calls += ["math.acosh(y)", "np.clip(x, 0.4, y)", "np.sinc(x)", "np.square(x)", "x ** y"]
    calls += ["x ** -1.5", "x ** 0.5", "x ** 3", "x ** -2", "y % -x", "min(x, y, 0.5)", "abs(-x)"]
    f = defined(
        "def f(v, out): | x, y = v | " + " | ".join(f"out[{i}] = {c}" for i, c in enumerate(calls))
    )
    kernel, points = guvectorize(f"(2)->({len(calls)})")(f), np.array([[0.3, 1.7], [0.65, 2.4]])
    expected = np.zeros((2, len(calls)))
    for point, row in zip(points, expected):
        f(point, row)
    assert_close(kernel(double(points)), expected)
    assert_close(kernel(double(points).repeat(4, 1))[:2], expected)  # in the lanes of vectors
    check_derivatives(kernel, [leaf(points[0])])


def test_integers_behave_as_pythons():
    def f(a, b):
        whole = (
            a // b,
            a % b,
            a**2,
            abs(a) ** (b % 3),
            a << 2,
            a >> 1,
            a & b,
            ~a,
            -a ^ b,
            a in (1, 7),
        )
        rest = a // 2, a % 3, a / b, round(a / 2), math.floor(a / b), int(a / b), a * 0.5 // b
        return whole + rest

    a, b = np.arange(-7, 8)[:, None], np.array([-3, -1, 1, 2])
    expected = zip(*(f(int(x), int(y)) for x in a[:, 0] for y in b))
    for got, wanted in zip(vectorize(f)(nbgrad.tensor(a), nbgrad.tensor(b)), expected, strict=True):
        assert got.flatten().tolist() == pytest.approx(list(wanted))
        assert type(got[0, 0].item()) is type(wanted[0])


def test_functions_at_awkward_values():
    calls = (
        "np.sign(x); np.nan_to_num(x, nan=2); math.modf(x)[0]; np.modf(x)[1]; np.ldexp(x, -1090)"
    )
    calls += "; np.ldexp(x, 1030); math.hypot(x, 2, k); math.isclose(x, -2.5); min(x, float('inf'))"
    calls += "; math.gcd(k, -12); math.lcm(k, 4); math.factorial(abs(k)); np.uint32(np.int64(k))"
    calls += "; any((x > 1, k > 1)); all((x, k)); np.argmin((1, x, k)); np.finfo(np.float32).eps"
    f = defined(f"def f(x, k, out): | out[:] = {calls.replace(';', ',')}")
    x, k = [0.0, -2.5, 1e-310, 1e300, -math.inf, math.nan], [0, -9, 6, 1, 20, 3]
    expected = np.zeros((len(x), calls.count(";") + 1))
    with np.errstate(all="ignore"):
        for each in zip(x, k, expected):
            f(*each)
    got = guvectorize(f"(),()->({expected.shape[1]})")(f)(double(x), nbgrad.tensor(k))
    np.testing.assert_allclose(got.tolist(), expected, rtol=1e-14)


def test_a_literal_too_large_for_float32_is_infinite():
    assert vectorize(lambda x: min(x, 1e300) * (x > -(10**50)))(nbgrad.ones(1)).item() == 1


def test_the_types_that_a_helper_declares_convert_its_numbers():
    whole = numba.njit("i8(i8)")(lambda a: a)
    wrapped = numba.njit(["u4(u4)", "f8(f8)"])(lambda a: a * 3)
    local = numba.njit(locals={"y": numba.int64})(defined("def f(a): | y = a * 10 | return y"))

    def f(x, k):
        return whole(x) + local(x) + wrapped(x) + wrapped(k)

    expected = 1 + 17 + 1.75 * 3 + (2**31 * 3) % 2**32
    assert vectorize(f)(double(1.75), 2**31).item() == expected


def test_annotations_are_not_evaluated():
    helper = defined("def f(x: Missing) -> Missing: return 2 * x")
    assert vectorize(defined("def f(x: Missing): return g(x)", g=helper))(x=double(1)).item() == 2


def test_a_ragged_list_is_a_constant():
    ragged = [[1.0], [2.0, 3.0]]
    assert vectorize(lambda x: x * ragged[1][1])(double(1)).item() == 3


def test_a_closures_variable_must_have_a_value():
    kernel = vectorize(lambda x: x * late)
    with pytest.raises(KernelError, match="'late' is not defined"):
        kernel(double(1))
    late = 2
    assert kernel(double(1)).item() == 2


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in Python 3.15")
def test_a_lazy_import_is_resolved():
    f = defined("lazy from math import cos\nlazy import numpy\ndef f(x): return cos(numpy.sin(x))")
    assert vectorize(f)(double(0)).item() == 1


@numba.njit
def jitted(x, scale=2.0):
    return x * scale, x + 1


@vectorize
def relu(x):
    return max(x, 0)


@guvectorize("(n)->(n)")
def doubled(x, out):
    for i in numba.prange(x.shape[0]):
        out[i] = 2 * x[i]


def stepped(state):
    new = np.empty(len(state))
    for i in range(len(state)):
        new[i] = state[i - 1] * 0.5 + state[i]
    return new


@cases(
    "body",
    {
        "helpers": "a, b = jitted(x[0], scale=x[1]) | out[0] = a * b + jitted(*(x[2],))[0]",
        "kernels": "doubled(x, out) | out[0] = relu(x[0]) + relu(-x[1])",
        "constants": "for i, c in enumerate(COEFFICIENTS): out[i] = c * x[i] * SETTINGS.gain",
        "tables": "for i in range(len(x)): out[i] = TABLE[i % 2, 1] * x[i] * OPTIONS['gain']",
        "iterators": "for i, (a, b) in enumerate(zip(x[1:], reversed(x)), 1): out[i] = a * b",
        "slices": "out[:] = x[::-1] | out[1:] = out[:-1] | out[-2:] = x[0] | out[9:] = 1",
        "reductions": "out[:4] = x.sum(), np.max(x), np.dot(x, x), sum(x[1:3]) * min(x)",
        "rows": "m = np.zeros((2, len(x))) | m[1] = x | row = m.T[2] | out[0] = row[1] * m.size",
        "new arrays": "s = x | for _ in range(len(x)): s = stepped(s) | out[:] = s",
        "two ago": "a = b = x.copy() | for _ in range(9): a, b = stepped(b), a | out[:] = b",
        "like an output": "out[0] = 0 | a = np.zeros_like(out) | a[1] = x[0] | out[:] = a",
        "a choice": "a = x if x[0] > 0.3 else out | out[0] = x[1] | out[1] = a[0] * a[0]",
        "sizes from data": "a = np.ones(int(x[0] * 9) + 1) | a[-1] = x[1] | out[0] = a.prod()",
        "integer arrays": "k = np.zeros(len(x), np.int32) | k[1] = 2.9 | out[k[1]] = x[k[0]]",
        "a literal": "a = np.array([x[0], 2]) | out[0] = a[int(x[1] > 0.5)] * x[0]",
        "for else": "for v in x: |  if v > 0.9: break | else: out[1] = v | out[0] = v",
        "first use": "for i, v in enumerate(x): |  if i % 2 == 0: last = v |  out[i] = v * last",
        "walrus": "a = x[0] | for i in range(len(x)): out[i] = a + (a := x[i] * a) * (a := a + 1)",
        "chained": "a = b = x[0] | for v in x: |  a = b = a * v |  out[1] += (b := a + v) * b",
        "a table as an array": (
            "t = TABLE if x[0] > 0.5 else TABLE[::-1]"
            " | out[:3] = t[:, 1][0] * x[0], t.sum() * t.shape[1], np.dot(t[1, :], x[:2])"
        ),
        "comparisons": (
            "k = x.argmax() | out[0] = x.shape == out.shape | out[1] = (k, 1) != (2, 1)"
            " | out[2] = x.dtype == np.float64 | out[3] = k in {0, 1, 2}"
            " | out[4] = x[k] * (k in range(3))"
        ),
        "a guarded row": (
            "m = x[:] | for t in range(6): |  if t > 1: |   r = m[t - 2 :]"
            " |   for v in r: out[t] += v * r[0]"
        ),
    },
)
def test_equals_plain_python(body, rng):
    names = {name: globals()[name] for name in ("jitted", "stepped", "COEFFICIENTS", "TABLE")}
    names |= {"SETTINGS": SETTINGS, "OPTIONS": OPTIONS}
    source, x = f"def f(x, out): | {body}", rng.random((5, 6))
    expected = np.zeros_like(x)
    for pair in zip(x, expected):
        defined(source, relu=relu.py_func, doubled=doubled.py_func, **names)(*pair)
    kernel = guvectorize("(n)->(n)")(defined(source, relu=relu, doubled=doubled, **names))
    assert_close(kernel(double(x)), expected)
    assert nbgrad.autograd.gradcheck(kernel, leaf(x), fast_mode=True)


@cases(
    "case",
    {
        "input": ("x[0] = 1.0", "x is an input.*x.copy"),
        "view of an input": ("x[1:][0] += 1.0", "x is an input"),
        "recursion": ("f(x, out)", "calls itself: write the recursion as a loop"),
        "unknown call": ("print(x[0])", "cannot call print: use math"),
        "random": ("out[0] = np.random.rand()", "cannot call"),
        "undefined": ("out[0] = missing", "'missing' is not defined"),
        "array arithmetic": ("out[0] = x + 1", "loop over its elements"),
        "float index": ("out[len(x) / 2] = 1", "must be an integer.*//"),
        "too many indices": ("out[0, 0] = 1", "too many indices"),
        "global": ("global g; g = 1", "cannot assign to a global"),
        "comprehension": ("out[0] = sum([v for v in x])", "comprehension"),
        "append": ("[].append(1)", "use a local array"),
        "two kinds": ("out[0] = x if x[0] else 1", "on one path and .* on another"),
        "complex": ("out[0] = 1j * x[0]", "use real numbers"),
        "tensor": ("out[0] = weight * x[0]", "pass tensors .* as arguments"),
        "arguments": ("out[0] = math.exp(1, x[0])", "wrong arguments for exp"),
        "large": ("out[0] = len(x) + 2 ** 64", "does not fit"),
        "order": ("while x[0]: a = b; b = 1", "'b' is read"),
        "table arithmetic": (
            "out[0] = (table + table)[0]",
            "constant array.*loop over its elements",
        ),
        "a list as an index": ("np.ones((2, 2))[[0, 1]] = 5", "index cannot be a list"),
        "a mask": ("out[x[0] > 0] = 1", "not a bool"),
        "identity": ("out[0] = (x if x[0] else x[1:]) is x", "`is` is for None"),
        "a changed list": ("a = b = [1]; a += [2]", "cannot change a list"),
        "a kept iterator": ("pairs = zip(x, x)", "cannot hold an iterator"),
        "a long tuple": ("out[0] = long[int(x[0])]", "longer than 256"),
        "a slice of a tuple": ("out[0] = (1, 2)[::0][0]", "constant integers"),
        "range": ("for i in range(): pass", "wrong arguments for range"),
        "huge": ("out[0] = x[0] * 10 ** 400", "too large"),
        "with": ("with table: pass", "try or with"),
        "template": ("out[0] = t'{x}'", "format a string"),
        "cause": ("raise ValueError from None", "leave out the `from`"),
        "exception": ("raise UnicodeEncodeError('a', 'b', 0, 1, 'c')", "must take one message"),
        "returned": ("return x[0]", "assign it"),
        "endless": ("while True: out[0] += 1", "never ends"),
    },
)
def test_is_refused_at_the_users_line(case):
    body, advice = case
    names = {"weight": double(1), "table": TABLE, "long": tuple(range(999))}
    kernel = guvectorize("(n)->(n)")(defined(f"def f(x, out): | {body}", **names))
    with pytest.raises(KernelError, match=re.compile(f'{advice}.*File "<typed>", line 2', re.S)):
        kernel(nbgrad.ones(6))


def test_an_error_in_a_helper_shows_its_file_and_source():
    def helper(x):
        return hash(x)

    with pytest.raises(KernelError, match=r"test_kernel_language.py.*helper\n    return hash\(x\)"):
        vectorize(lambda x: helper(x))(double(1))


def test_what_is_returned_must_suit_the_decorator():
    with pytest.raises(KernelError, match="not None: return one on every path"):
        vectorize(defined("def f(x): | if x > 0: return x"))(double(1))
    with pytest.raises(KernelError, match=r"assign it, as in out\[0\]"):
        guvectorize("()->()")(lambda x, out: x)(double(1))


@cases(
    "case",
    {
        "past the end": ("out[0] = x[k]", 6, IndexError, "index 6 .* axis 0 of x with size 6"),
        "before the start": ("out[k] = 1.0", -7, IndexError, "index -7 .* of out with size 6"),
        "a loop": ("for i in range(len(x)): out[i] = x[i + k]", 1, IndexError, "index 6"),
        "a sum that wraps": (
            "if k + 9 < 15 and k >= 0: out[k] = 1",
            2**63 - 1,
            IndexError,
            "index",
        ),
        "a tuple": ("out[0] = (1, 2)[k]", 2, IndexError, "tuple index"),
        "a view": ("out[0] = x[2:4][k]", 2, IndexError, "with size 2"),
        "lengths": ("out[:k] = x", 3, ValueError, "cannot assign 6 values to 3"),
        "division": ("out[0] = 1 // k", 0, ZeroDivisionError, "by zero"),
        "a step": ("for i in range(0, 3, k): out[i] = 1", 0, ValueError, "must not be zero"),
        "a size": ("out[0] = np.ones(k).sum()", -1, ValueError, "cannot have size -1"),
        "raise": ("if k > 0: raise KeyError('too many')", 1, KeyError, "too many"),
        "assert": ("assert k < 0, 'sign'", 1, AssertionError, "sign"),
        "a shift": ("out[0] = 1 << k", -1, ValueError, "negative shift"),
        "deleted": ("del k | out[0] = k", 0, UnboundLocalError, "'k' is read"),
        "unbound": ("for i in range(k): pass | out[0] = i", 0, UnboundLocalError, "'i' is read"),
    },
)
def test_raises_as_python_would(case):
    body, k, kind, message = case
    kernel = guvectorize("(n),()->(n)")(defined(f"def f(x, k, out): | {body}"))
    with pytest.raises(kind, match=re.compile(f"{message}.*line [23]", re.S)):
        kernel(nbgrad.ones(5, 6), k)


def test_a_function_of_numbers_raises_too():
    f = vectorize(
        defined(
            "def f(x, k): | while x < 9: |  if k < 0: raise ValueError('k') |  x += 6 // k"
            " | return x"
        )
    )
    assert f(double([1, 2]), 2).tolist() == [10, 11]
    for k, kind in ((0, ZeroDivisionError), (-1, ValueError)):
        with pytest.raises(kind, match=r"line [34]"):
            f(double([1, 2]), nbgrad.tensor([2, k]))


@cases(
    "body",
    {
        "neighbours": "for i in range(1, len(x) - 1): out[i] = x[i - 1] + x[i + 1] + x[-1]",
        "triangle": "for i in range(len(x)): |  for j in range(i + 1, len(x)): out[j - i] += x[j]",
        "backwards": "for i in range(len(x) - 1, -1, -2): out[i] = x[i // 2]",
        "a branch": "for i in range(len(x)): |  if 0 <= i - k < len(x): out[i] = x[i - k]",
        "a clamp": "out[0] = x[min(max(k, 0), len(x) - 1)] + x[k % len(x)]",
        "a band": "for i in range(len(x)): |  for j in range(max(0, i - 2), i): out[i] += x[j]",
    },
)
def test_a_proven_index_is_not_checked(body):
    kernel = guvectorize("(n),()->(n)")(defined(f"def f(x, k, out): | {body}"))
    sources = [each.source for each in nbgrad.explain(kernel)(nbgrad.ones(9), 2).kernels]
    assert sources and not any("fail" in each for each in sources)


def test_a_changed_constant_takes_effect(monkeypatch):
    shift, settings, table = 0.0, types.SimpleNamespace(scale=1.0), np.zeros(2)
    kernel = vectorize(lambda x: x * GAIN * settings.scale + shift + table[1])
    for f in (kernel, nbgrad.compile(lambda x: kernel(x), fullgraph=True)):
        shift, settings.scale, table[1] = 0.0, 1.0, 0.0
        monkeypatch.setitem(globals(), "GAIN", 1.0)
        seen = [f(double(1)).item()]
        monkeypatch.setitem(globals(), "GAIN", 2.0)
        seen.append(f(double(1)).item())
        settings.scale = 3.0
        seen.append(f(double(1)).item())
        shift = 1.0
        seen.append(f(double(1)).item())
        table[1] = 1.0
        assert_equal([*seen, f(double(1)).item()], [1, 2, 6, 7, 8])
