import numpy as np
import pytest

import nbgrad
from nbgrad.autograd import forward_ad

pytestmark = pytest.mark.host  # any other device adds its name to the text

NAN, INF = float("nan"), float("inf")
FLOATS = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", *FLOATS]
SHAPES = [(), (0,), (2, 0), (1,), (7,), (30,), (3, 12), (2, 3, 2), (1001,), (40, 30), (8, 2, 70)]


@pytest.fixture(autouse=True)
def default_options():
    yield
    nbgrad.set_printoptions(profile="default")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    yield torch
    torch.set_printoptions(profile="default")


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (3, "tensor(3)"),
        ([], "tensor([])"),
        ([[]], "tensor([], size=(1, 0))"),
        ([True, False], "tensor([ True, False])"),
        ([1.0, -20.0], "tensor([  1., -20.])"),
        ([0.5, NAN, -INF], "tensor([0.5000,    nan,   -inf])"),
        ([1e-5, 1.0], "tensor([1.0000e-05, 1.0000e+00])"),
        ([1 + 2j, -0.5j], "tensor([1.+2.0000j, -0.-0.5000j])"),
        ([[1, 2], [30, 4]], "tensor([[ 1,  2],\n        [30,  4]])"),
        (np.ones(1), "tensor([1.], dtype=torch.float64)"),
        (np.arange(1001), "tensor([   0,    1,    2,  ...,  998,  999, 1000])"),
    ],
)
def test_literal(data, text):
    assert repr(nbgrad.tensor(data)) == str(nbgrad.tensor(data)) == text


def test_autograd_keywords():
    x = nbgrad.tensor([1.0], requires_grad=True)
    assert repr(x) == "tensor([1.], requires_grad=True)"
    assert repr(x * x) == "tensor([1.], grad_fn=<MulBackward0>)"
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), nbgrad.tensor([2.0]))
        assert repr(dual) == "tensor([1.], tangent=tensor([2.]))"
    assert repr(dual) == "tensor([1.])"


def test_huge_tensors_are_summarised():
    huge = (2**28, 2**28)
    expected = repr(nbgrad.from_numpy(np.zeros((40, 40), np.float32)))
    assert repr(nbgrad.efficient_zeros(huge)) == expected
    assert repr(nbgrad.tensor(0.0).expand(huge)) == expected


def test_bad_options_change_nothing():
    for options in ({"profile": "long"}, {"precision": 1, "edgeitems": -1}):
        with pytest.raises(ValueError, match=r"long|-1"):
            nbgrad.set_printoptions(**options)
    assert repr(nbgrad.tensor(0.5)) == "tensor(0.5000)"


def samples(rng, shape):
    normal = rng.standard_normal(shape)
    special = rng.choice([NAN, INF, -INF, 0.0, -0.0, 1.0], shape)
    yield from (normal, np.round(normal * 30), np.round(normal * 1e4), normal * 1e-5, normal + 9)
    yield from (
        np.round(normal * 1e9),
        special,
        np.where(special == 1, 0, special),
        special + normal,
    )


def check_random(torch, name, shapes):
    rng = np.random.default_rng(0)
    for shape in shapes:
        if name not in FLOATS:
            arrays = [rng.integers(-2, top, shape).astype(name) for top in (2, 127)]
        else:
            arrays = [np.asarray(array) for array in samples(rng, shape)]
        for array, other in zip(arrays, arrays[::-1]):
            if "complex" in name:
                array = array.astype(complex)
                array.imag = other
            ours, theirs = (lib.tensor(array, dtype=getattr(lib, name)) for lib in (nbgrad, torch))
            assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("name", DTYPES)
def test_dtypes_match_torch(torch, name):
    check_random(torch, name, SHAPES)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": 0},
        {"precision": 9, "linewidth": 33},
        {"threshold": 5, "edgeitems": 1},
        {"linewidth": 5},
        {"threshold": 10, "edgeitems": 0},
        {"profile": "short"},
        {"profile": "full", "precision": 1},
        {"sci_mode": True},
        {"sci_mode": False},
    ],
    ids=str,
)
def test_options_match_torch(torch, options):
    for lib in (nbgrad, torch):
        lib.set_printoptions(**options)
    for name in ("int64", "float64", "complex64"):
        check_random(torch, name, [(), (9,), (3, 2, 4), (1001,)])


def subclass(lib):
    class Tagged(lib.Tensor):
        pass

    return Tagged([[1.0, 2.0], [3.0, 4.5]])


def parameter_subclass(lib):
    class Weight(lib.nn.Parameter):
        pass

    return Weight(lib.tensor([1.0]))


def dual(lib, value):
    return lib.autograd.forward_ad.make_dual(lib.tensor(value), lib.tensor(value))


SPECIAL = {
    "meta": lambda lib: lib.empty(2, 3, device="meta", requires_grad=True),
    "meta integer": lambda lib: lib.empty((), device="meta", dtype=lib.int64),
    "meta empty": lambda lib: lib.empty(0, device="meta"),
    "conjugate": lambda lib: lib.tensor([1 + 2j, 3 - 1j]).conj(),
    "negated": lambda lib: lib.tensor([1 + 2j, 3 - 1j]).conj().imag,
    "strided": lambda lib: lib.from_numpy(np.arange(6000).reshape(60, 100))[3:, 1::2].t(),
    "zero": lambda lib: lib._efficientzerotensor((2, 3), dtype=lib.complex128),
    "subclass": subclass,
    "parameter": lambda lib: lib.nn.Parameter(lib.tensor([[1.0], [2.0]])),
    "frozen parameter": lambda lib: lib.nn.Parameter(lib.tensor([1]), requires_grad=False),
    "parameter subclass": parameter_subclass,
    "wrapped": lambda lib: [lib.tensor(np.ones(n), requires_grad=True) for n in range(20)],
    "dual": lambda lib: [dual(lib, 1.5), dual(lib, [[1.0] * 9] * 2)],
}


@pytest.mark.parametrize("case", SPECIAL)
def test_special_tensors_match_torch(torch, case):
    with forward_ad.dual_level(), torch.autograd.forward_ad.dual_level():
        assert repr(SPECIAL[case](nbgrad)) == repr(SPECIAL[case](torch))
