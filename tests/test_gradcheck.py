"""gradcheck and gradgradcheck pass what is right, and catch and locate what is wrong."""

import contextlib
import inspect
import itertools

import numpy as np
import pytest

import nbgrad
from nbgrad.autograd import Function, once_differentiable
from nbgrad.autograd.gradcheck import GradcheckError, gradcheck, gradgradcheck
from nbgrad.testing import assert_close

F64, C128 = nbgrad.float64, nbgrad.complex128
SPARSE = {
    "coo": {},
    "csr": {"layout": nbgrad.sparse_csr},
    "csc": {"layout": nbgrad.sparse_csc},
    "bsr": {"layout": nbgrad.sparse_bsr, "blocksize": (1, 2)},
    "bsc": {"layout": nbgrad.sparse_bsc, "blocksize": (1, 2)},
}


@pytest.fixture(params=[True, False], ids=["fast", "slow"])
def fast(request):
    return request.param


def leaf(data=(1.0, 2.0), dtype=F64, device=None):
    return nbgrad.tensor(data, dtype=dtype, device=device, requires_grad=True)


def cube(x):
    return x * x * x


def identity(backward=lambda g: g, jvp=lambda t: t.clone()):
    """A copy with the given derivatives."""

    class Copy(Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    Copy.backward = staticmethod(lambda ctx, g: backward(g))
    Copy.jvp = staticmethod(lambda ctx, t: jvp(t))
    return Copy.apply


wrong = identity(lambda g: g * 2)


def adder(absent_tangent=0.0, absent_gradient=0.0):
    """a + b, which reads what is absent as the given number. Only zero is right."""

    class Add(Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.set_materialize_grads(False)
            ctx.blank = nbgrad.zeros_like(a)
            return a + b

        @staticmethod
        def jvp(ctx, *tangents):
            return sum(ctx.blank + absent_tangent if t is None else t for t in tangents)

        @staticmethod
        def backward(ctx, g):
            return (ctx.blank + absent_gradient if g is None else g,) * 2

    return Add.apply


@contextlib.contextmanager
def global_default(device):
    nbgrad.set_default_device(device)
    try:
        yield
    finally:
        nbgrad.set_default_device(None)


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_signatures_are_pytorchs(check, torch):
    def described(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert getattr(nbgrad.autograd, check.__name__) is check
    assert described(check) == described(getattr(torch.autograd, check.__name__))


@pytest.mark.parametrize("default", [nbgrad.device, global_default])
def test_under_a_default_device(default, fast, last_accel):
    with default(last_accel):
        x = leaf()
        assert gradcheck(cube, x, fast_mode=fast, check_forward_ad=True)
        assert gradgradcheck(cube, x, fast_mode=fast, check_fwd_over_rev=True)


@pytest.mark.parametrize(("home", "away"), [("cpu", "accel"), ("last_accel", "cpu")], indirect=True)
def test_probes_follow_the_input_and_the_function_keeps_the_default(home, away, fast):
    x, probes, defaults = leaf(device=home), set(), set()

    def f(t):
        probes.add(str(t.device))
        defaults.add(str(nbgrad.empty(1).device))
        return identity(lambda g: probes.add(str(g.device)) or g)(t)

    with nbgrad.device(away):
        assert gradcheck(f, x, fast_mode=fast)
        assert not gradcheck(wrong, x, fast_mode=fast, raise_exception=False)
        assert str(nbgrad.empty(1).device) == away
    assert probes == {home} and defaults == {away}


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_the_global_generator_has_no_part(check):
    def points(seed):
        state, seen = nbgrad.manual_seed(seed).get_state().tolist(), []
        spy = identity(lambda g: seen.append(g.tolist()) or g)
        assert check(lambda t: seen.append(t.tolist()) or spy(cube(t)), leaf(), fast_mode=True)
        assert nbgrad.get_rng_state().tolist() == state
        return seen

    assert points(1) == points(2)


@pytest.mark.parametrize("layout", SPARSE)
@pytest.mark.parametrize(("home", "away"), [("cpu", "accel"), ("accel", "cpu")], indirect=True)
def test_sparse_inputs(layout, home, away, fast):
    x = leaf([[1.0, 0.0], [2.0, 3.0], [0.0, 0.0]]).detach().to_sparse(**SPARSE[layout])
    x = x.to(home).requires_grad_()
    with nbgrad.device(away):
        for masked, masked_grad in itertools.product([True, False], repeat=2):

            def f(t, masked_grad=masked_grad):
                return t.to_dense(masked_grad=masked_grad).exp()

            passed = gradcheck(f, x, fast_mode=fast, masked=masked, raise_exception=False)
            assert passed == (masked or not masked_grad)


def test_complex(fast, device, accel):
    x = leaf([1 + 2j, 3 - 1j], C128)
    with nbgrad.device(accel if device == "cpu" else "cpu"):
        for f in (lambda t: t * t.conj() * t, nbgrad.abs, lambda t: t.real * 1j):
            assert gradcheck(f, x, fast_mode=fast, check_forward_ad=True)
        assert gradgradcheck(cube, x, fast_mode=fast)
        with pytest.raises(GradcheckError, match="imaginary part"):
            gradcheck(identity(lambda g: g.conj()), x, fast_mode=fast)


def test_a_failure_leaves_the_inputs_alone(fast):
    x = leaf()
    assert issubclass(GradcheckError, RuntimeError)
    assert gradcheck(wrong, x, fast_mode=fast, raise_exception=False) is False
    assert gradcheck(cube, x, fast_mode=fast) is True
    with pytest.raises(ZeroDivisionError):
        gradcheck(lambda t: t * (1 / (t.tolist() == [1, 2])), x, fast_mode=fast)
    assert x.tolist() == [1, 2] and x.grad is None and x._version == 0


@pytest.mark.parametrize("forward", [False, True])
def test_a_failure_names_the_entry(forward, fast):
    scale = nbgrad.ones(2, 3, dtype=F64)
    scale[1, 2] = 1.5
    skewed = identity(lambda g: g * scale, lambda t: t * scale)
    modes = {"check_forward_ad": forward, "check_backward_ad": not forward}
    with pytest.raises(GradcheckError) as caught:
        inputs = leaf(), "text", leaf(np.ones((2, 3)))
        gradcheck(lambda a, _, b: (a * 2, skewed(b).T), inputs, fast_mode=fast, **modes)
    for words in (
        "output 1 with respect to input 2",
        "output element [2, 1] by input element [1, 2]",
        "analytical 1.5, numerical 1, difference 0.5",
    ):
        assert words in str(caught.value)
    assert ("forward mode" in str(caught.value)) == forward


def test_closures_repeats_views_and_empties(fast):
    x, options = leaf(), {"fast_mode": fast, "check_forward_ad": True}
    assert gradcheck(lambda _: cube(x), x, fast_mode=fast)
    assert gradcheck(nbgrad.mul, (x, x), **options)
    assert gradcheck(lambda t, unused: (t, t[1:], t > 0, None), (x, leaf()), **options)
    assert gradcheck(cube, leaf([]), **options)
    assert gradcheck(cube, leaf(2.0), **options)


def test_outputs_without_history_must_be_constant(fast):
    assert gradcheck(nbgrad.ones_like, leaf(), fast_mode=fast)
    with pytest.raises(GradcheckError, match="expected to be zero"):
        gradcheck(nbgrad.detach, leaf(), fast_mode=fast)


@pytest.mark.parametrize("dtype", [F64, C128], ids=str)
def test_absent_tangents(dtype):
    inputs = 2.0, nbgrad.ones(2, dtype=dtype), leaf(dtype=dtype), leaf(dtype=dtype)

    def check(add, **options):
        return gradcheck(lambda n, c, a, b: add(a, b) * n + c, inputs, **options)

    assert check(adder(), check_forward_ad=True)
    assert check(adder(absent_tangent=1.0), check_forward_ad=True, check_undefined_grad=False)
    with pytest.raises(GradcheckError, match="input 2 has no tangent"):
        check(adder(absent_tangent=1.0), check_forward_ad=True)


def test_absent_gradients():
    inputs = leaf(), leaf()
    assert gradcheck(adder(), inputs)
    assert gradcheck(adder(absent_gradient=1.0), inputs, check_undefined_grad=False)
    with pytest.raises(GradcheckError, match="undefined output grads"):
        gradcheck(lambda a, b: adder(absent_gradient=1.0)(a, b) * 2, inputs)


def test_nondet_tol(fast):
    noise = itertools.cycle([1.0, 1.0 + 1e-7])
    noisy = identity(lambda g: g * next(noise))
    assert gradcheck(noisy, leaf(), fast_mode=fast, nondet_tol=1e-6)
    with pytest.raises(GradcheckError, match="not reentrant"):
        gradcheck(noisy, leaf(), fast_mode=fast)


def test_backward_must_scale_with_its_gradient():
    with pytest.raises(GradcheckError, match="not multiplied by grad_output"):
        gradcheck(identity(nbgrad.ones_like), leaf(1.0))


def test_batched_derivatives():
    options = {"check_forward_ad": True, "check_grad_dtypes": True}
    both = {"check_batched_grad": True, "check_batched_forward_grad": True}
    assert gradcheck(lambda a, b, _: (a * b, a.sum()), (leaf(), leaf(), leaf()), **options, **both)
    assert gradgradcheck(cube, leaf(), check_batched_grad=True)
    through_python = identity(*[lambda t: t.new_tensor(t.tolist())] * 2)
    assert gradcheck(through_python, leaf(), **options)
    for option in both:
        with pytest.raises(GradcheckError, match=f"{option}=False"):
            gradcheck(through_python, leaf(), **options, **{option: True})


def test_second_derivatives(fast):
    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            return 2 * g * ctx.saved_tensors[0].detach()

    assert gradcheck(Square.apply, leaf(), fast_mode=fast)
    assert not gradgradcheck(Square.apply, leaf(), fast_mode=fast, raise_exception=False)
    assert gradgradcheck(cube, leaf(), leaf([3.0, 4.0]), fast_mode=fast)
    assert gradgradcheck(cube, leaf(), check_fwd_over_rev=True, check_rev_over_rev=False)
    Square.backward = staticmethod(once_differentiable(Square.backward))
    with pytest.raises(RuntimeError, match="once_differentiable"):
        gradgradcheck(Square.apply, leaf(), fast_mode=fast)


@pytest.mark.parametrize("strided", [True, False])
def test_non_contiguous_grad_outputs(strided):
    seen = []
    spy = identity(lambda g: seen.append(g.is_contiguous()) or g)
    assert gradgradcheck(lambda t: spy(cube(t)), leaf(), gen_non_contig_grad_outputs=strided)
    assert seen[0] != strided


def test_bad_arguments():
    with pytest.raises(ValueError, match="at least one input"):
        gradcheck(cube, leaf().detach())
    with pytest.raises(ValueError, match="eps=0"):
        gradcheck(cube, leaf(), eps=0)
    with pytest.raises(ValueError, match="Sparse output"):
        gradcheck(lambda t: t.to_sparse(), leaf())
    with pytest.raises(RuntimeError, match="stride 0"):
        gradcheck(cube, leaf([1.0]).expand(2))
    with pytest.raises(AssertionError, match="at least one of"):
        gradcheck(cube, leaf(), check_backward_ad=False)
    with pytest.raises(AssertionError, match="requires check_forward_ad"):
        gradcheck(cube, leaf(), check_batched_forward_grad=True)
    with pytest.warns(UserWarning, match="double precision"):
        gradcheck(cube, leaf(dtype=nbgrad.float32), raise_exception=False)


def outcome(library, make):
    try:
        actual, expected, options = make(library.tensor, library)
        library.testing.assert_close(actual, expected, **options)
    except (AssertionError, TypeError, ValueError) as error:
        return type(error)


@pytest.mark.parametrize(
    "make",
    [
        lambda t, lib: (t([1.0]), t([1.00001]), {}),
        lambda t, lib: (t([1.0]), t([1.0001]), {}),
        lambda t, lib: (t([1.0]), t([1.0001]), {"rtol": 1e-3, "atol": 0}),
        lambda t, lib: (t([1.0]), t([1.0]), {"rtol": 1e-3}),
        lambda t, lib: (t([1.0]), t(1.0), {}),
        lambda t, lib: (t([1.0]), t([1]), {}),
        lambda t, lib: (t([1.0]), t([1]), {"check_dtype": False}),
        lambda t, lib: (t([2**60]), t([2**60 + 1]), {}),
        lambda t, lib: (t([lib.nan]), t([lib.nan]), {}),
        lambda t, lib: (t([lib.nan, lib.inf]), t([lib.nan, lib.inf]), {"equal_nan": True}),
        lambda t, lib: (t([1.0]), t([lib.inf]), {}),
        lambda t, lib: (t([1j]), t([1.001j]), {}),
        lambda t, lib: (t([True]), t([False]), {}),
        lambda t, lib: (t([1.0]).to_sparse(), t([1.0]), {}),
        lambda t, lib: (t([1.0]).to_sparse(), t([1.0]), {"check_layout": False}),
        lambda t, lib: (lib.eye(2).T, lib.eye(2), {"check_stride": True}),
        lambda t, lib: ({"a": [t(1.0), None, 2.0]}, {"a": (t(1.0), None, 2.0 + 1e-9)}, {}),
        lambda t, lib: ([1.0], [1.0, 2.0], {}),
        lambda t, lib: (np.ones(2), np.ones(2), {}),
        lambda t, lib: (t([1.0]), [1.0], {}),
    ],
)
def test_assert_close_decides_as_pytorch_does(make, torch):
    assert outcome(nbgrad, make) is outcome(torch, make)


def test_assert_close_says_where(accel):
    ours, theirs = nbgrad.tensor([1.0, 2.0]), nbgrad.tensor([1.0, 2.5])
    with pytest.raises(AssertionError, match=r"(?s)0.5 at index \(1,\).*item \['w'\]"):
        assert_close({"w": ours}, {"w": theirs})
    with pytest.raises(AssertionError, match=r"^TENSOR-LIKES"):
        assert_close(ours, theirs, msg=str.upper)
    with pytest.raises(AssertionError, match="device"):
        assert_close(ours.cpu(), ours.to(accel))
