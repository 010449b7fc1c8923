"""`nbgrad.linalg`, and the functions and methods that are other names for its own."""

import pickle
import threading
from typing import Any, NamedTuple

import numpy as np
import pytest
import scipy.linalg
from helpers import (
    INF,
    NAN,
    assert_equal,
    cases,
    check_derivatives,
    double,
    dtype_name,
    leaf,
    make,
    outputs,
    stepped,
    transposed,
    values,
)

import nbgrad
from nbgrad import linalg
from nbgrad.backends import CpuBackend, backend_of

TOLERANCES = {"float32": 2e-4, "complex64": 2e-4, "float64": 1e-10, "complex128": 1e-10}


@pytest.fixture(autouse=True)
def where_lapack_runs(isolated_settings, device):
    if device.startswith("cuda"):
        nbgrad.set_default_device("cpu")


def assert_near(got, expected):
    """Within what a factorisation of a well-conditioned matrix can promise."""
    tolerance = TOLERANCES.get(dtype_name(got), 0)
    assert tuple(got.shape) == np.shape(expected)
    np.testing.assert_allclose(values(got), values(expected), tolerance, tolerance)


def adjoint(array):
    return array.conj().swapaxes(-1, -2)


def general(*shape):
    def draw(rng, dtype):
        real, imaginary = rng.standard_normal((2, *shape))
        return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)

    return draw


def regular(*shape):
    """Well-conditioned, and with rows that have to be exchanged."""
    shift = 3 * np.sqrt(shape[-1]) * np.roll(np.eye(shape[-1]), 1, 0)
    return lambda rng, dtype: (general(*shape)(rng, dtype) + shift).astype(dtype)


def positive(*shape):
    def draw(rng, dtype):
        root = regular(*shape)(rng, dtype)
        return root @ adjoint(root) / shape[-1]

    return draw


def factor(*shape):
    return lambda rng, dtype: np.linalg.cholesky(positive(*shape)(rng, dtype))


def symmetrised(a):
    return (a + a.mH) / 2


def recomposed_qr(lib, a, mode="reduced"):
    q, r = lib.linalg.qr(a, mode)
    return q @ r, q.mH @ q, q.abs(), r.abs()


def reference_qr(a, mode="reduced"):
    q, r = np.linalg.qr(a, mode)
    return a, adjoint(q) @ q, abs(q), abs(r)


def recomposed_eigh(lib, a):
    w, v = lib.linalg.eigh(symmetrised(a))
    return w, (v * w.exp().unsqueeze(-2)) @ v.mH


def reference_eigh(a):
    a = (a + adjoint(a)) / 2
    return np.linalg.eigvalsh(a), scipy.linalg.expm(a)


def recomposed_svd(lib, a, full=False):
    u, s, vh = lib.linalg.svd(a, full)
    k = s.shape[-1]
    return s, (u[..., :k] * s.sqrt().unsqueeze(-2)) @ vh[..., :k, :]


def reference_svd(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return s, u * np.sqrt(s)[..., None, :] @ vh


class Case(NamedTuple):
    """A function whose results do not depend on the signs and phases that LAPACK chooses."""

    function: Any  # of a library and tensors
    reference: Any  # of arrays
    inputs: tuple


def case(function, reference, *inputs):
    return Case(function, reference, inputs)


def same(name, *inputs, **options):
    """One that NumPy spells alike."""
    return case(
        lambda lib, *tensors: getattr(lib.linalg, name)(*tensors, **options),
        lambda *arrays: getattr(np.linalg, name)(*arrays, **options),
        *inputs,
    )


CASES = {
    "solve": same("solve", regular(2, 3, 3), general(2, 3, 2)),
    "solve, one matrix": same("solve", regular(3, 3), general(2, 3, 2)),
    "solve, a vector": same("solve", regular(2, 3, 3), general(3)),
    "solve, on the right": case(
        lambda lib, a, b: lib.linalg.solve(a, b, left=False),
        lambda a, b: b @ np.linalg.inv(a),
        regular(3, 3),
        general(2, 3),
    ),
    "solve_triangular": case(
        lambda lib, a, b: lib.linalg.solve_triangular(a, b, upper=False),
        lambda a, b: np.linalg.solve(np.tril(a), b),
        positive(2, 3, 3),
        general(3, 2),
    ),
    "solve_triangular, unit, on the right": case(
        lambda lib, a, b: lib.linalg.solve_triangular(
            a, b, upper=True, left=False, unitriangular=True
        ),
        lambda a, b: b @ np.linalg.inv(np.triu(a, 1) + np.eye(3)),
        general(3, 3),
        general(2, 3),
    ),
    "inv": same("inv", regular(2, 3, 3)),
    "det": same("det", general(2, 3, 3)),
    "slogdet": same("slogdet", regular(2, 3, 3)),
    "logdet": case(lambda lib, a: a.logdet(), lambda a: np.log(np.linalg.det(a)), positive(3, 3)),
    "cholesky": case(
        lambda lib, a: lib.linalg.cholesky(symmetrised(a)), np.linalg.cholesky, positive(2, 3, 3)
    ),
    "cholesky, upper": case(
        lambda lib, a: lib.linalg.cholesky(symmetrised(a), upper=True),
        lambda a: adjoint(np.linalg.cholesky(a)),
        positive(3, 3),
    ),
    "cholesky_solve": case(
        lambda lib, b, low: lib.cholesky_solve(b, low.tril()),
        lambda b, low: np.linalg.solve(low @ adjoint(low), b),
        general(2, 3, 2),
        factor(3, 3),
    ),
    "cholesky_inverse, upper": case(
        lambda lib, low: lib.cholesky_inverse(low.tril().mH, upper=True),
        lambda low: np.linalg.inv(low @ adjoint(low)),
        factor(3, 3),
    ),
    "qr, tall": case(recomposed_qr, reference_qr, general(2, 3, 2)),
    "qr, wide": case(recomposed_qr, reference_qr, general(2, 2, 3)),
    "eigh": case(recomposed_eigh, reference_eigh, general(2, 3, 3)),
    "eigvalsh": case(
        lambda lib, a: lib.linalg.eigvalsh(symmetrised(a), "U"),
        np.linalg.eigvalsh,
        positive(2, 3, 3),
    ),
    "svd, tall": case(recomposed_svd, reference_svd, general(2, 3, 2)),
    "svd, wide and full": case(
        lambda lib, a: recomposed_svd(lib, a, True), reference_svd, general(2, 3)
    ),
    "svdvals": same("svdvals", general(2, 2, 3)),
    "pinv, tall": same("pinv", general(2, 3, 2)),
    "pinv, of rank one": case(
        lambda lib, u, v: lib.linalg.pinv(u @ v, rtol=1e-4),
        lambda u, v: np.linalg.pinv(u @ v, 1e-4),
        general(2, 1),
        general(1, 3),
    ),
    "lstsq": case(
        lambda lib, a, b: lib.linalg.lstsq(a, b, driver="gels")[:2],
        lambda a, b: np.linalg.lstsq(a, b)[:2],
        general(3, 2),
        general(3, 2),
    ),
    "matrix_exp": case(lambda lib, a: a.matrix_exp(), scipy.linalg.expm, general(2, 3, 3)),
    "matrix_power": same("matrix_power", regular(3, 3), n=-3),
    "nuclear norm": same("matrix_norm", general(2, 2, 3), ord="nuc"),
    "cond": same("cond", regular(3, 3)),
    "cross": same("cross", general(2, 3), general(1, 3)),
    "vecdot": same("vecdot", general(2, 3), general(3)),
}


def arrays_for(case, rng, dtype):
    return [draw(rng, dtype) for draw in case.inputs]


def call(case, arrays, lib=nbgrad, **how):
    return outputs(case.function(lib, *[make(array, lib=lib, **how) for array in arrays]))


@cases("case", CASES)
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_values_match_numpy(case, dtype, rng):
    arrays = arrays_for(case, rng, dtype)
    for got, expected in zip(call(case, arrays), outputs(case.reference(*arrays)), strict=True):
        assert_near(got, expected)


@cases("case", CASES)
def test_layouts_and_meta_change_nothing(case, rng):
    arrays = arrays_for(case, rng, "float64")
    expected = call(case, arrays)
    for layout in (transposed, stepped):
        for got, wanted in zip(call(case, arrays, layout=layout), expected, strict=True):
            assert_near(got, wanted)
    for got, wanted in zip(call(case, arrays, device="meta"), expected, strict=True):
        assert (got.shape, got.dtype, got.is_meta) == (wanted.shape, wanted.dtype, True)


@cases("case", CASES)
def test_derivatives_match_finite_differences(case, rng):
    inputs = [make(array) for array in arrays_for(case, rng, "float64")]
    check_derivatives(lambda *tensors: case.function(nbgrad, *tensors), inputs)


@cases("case", CASES)
def test_complex_gradients_match_torch_and_are_adjoint_to_tangents(case, rng, torch):
    arrays = arrays_for(case, rng, "complex128")
    seeds = [general(*y.shape)(rng, dtype_name(y)) for y in call(case, arrays)]

    def gradients(lib):
        inputs = [make(array, lib=lib).requires_grad_() for array in arrays]
        results = outputs(case.function(lib, *inputs))
        return lib.autograd.grad(results, inputs, [make(seed, lib=lib) for seed in seeds])

    def inner(arrays, tensors):
        return sum(np.vdot(array, values(tensor)).real for array, tensor in zip(arrays, tensors))

    found = gradients(nbgrad)
    for got, expected in zip(found, gradients(torch), strict=True):
        assert_near(got, expected)
    moves = [general(*array.shape)(rng, "complex128") for array in arrays]
    _, tangents = nbgrad.func.jvp(
        lambda *inputs: outputs(case.function(nbgrad, *inputs)),
        tuple(map(make, arrays)),
        tuple(map(make, moves)),
    )
    assert inner(seeds, tangents) == pytest.approx(inner(moves, found), rel=1e-10)


@cases("case", CASES)
def test_vmap_matches_a_loop(case, rng):
    """Over each input in turn, with the others shared."""
    samples = [[make(array) for array in arrays_for(case, rng, "float64")] for _ in range(2)]
    for at in range(len(case.inputs)):

        def function(x, at=at):
            return tuple(outputs(case.function(nbgrad, *samples[0][:at], x, *samples[0][at + 1 :])))

        whole = nbgrad.stack([sample[at] for sample in samples])
        for got, *each in zip(nbgrad.vmap(function)(whole), *map(function, whole), strict=True):
            assert_near(got, nbgrad.stack(each))


@pytest.mark.parametrize("name", ["solve", "slogdet", "qr, tall", "eigh", "matrix_exp"])
def test_compiled_values_and_gradients_replay(name, rng, traces):
    case = CASES[name]

    def function(*inputs):
        return outputs(case.function(nbgrad, *inputs))[-1]

    compiled = nbgrad.compile(function, fullgraph=True)
    for _ in range(2):
        inputs = [make(array).requires_grad_() for array in arrays_for(case, rng, "float64")]
        got, expected = compiled(*inputs), function(*inputs)
        assert_near(got, expected)
        for pair in zip(*(nbgrad.autograd.grad(y, inputs, expected) for y in (got, expected))):
            assert_near(*pair)
    assert len(traces) == 1


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (150, 140), (40, 300), (300, 40), (700, 4, 4)])
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_sizes_that_are_blocked_or_threaded(shape, dtype, rng):
    a = general(*shape)(rng, dtype) / np.sqrt(max(shape[-2:])).astype("float32")
    n = shape[-1]
    for mode in ("reduced", "complete"):
        q, r = map(values, linalg.qr(make(a), mode))
        assert_near(make(q @ r), a)
        assert_near(make(adjoint(q) @ q - np.eye(q.shape[-1], dtype=dtype)), 0 * (adjoint(q) @ q))
        assert_equal(np.triu(r), r)
    for full in (False, True):
        u, s, vh = map(values, linalg.svd(make(a), full))
        assert_near(make(u[..., : s.shape[-1]] * s[..., None, :] @ vh[..., : s.shape[-1], :]), a)
    assert_near(linalg.svdvals(make(a)), s)
    gram = adjoint(a) @ a + np.eye(n, dtype=dtype)
    w, v = map(values, linalg.eigh(make(gram)))
    assert_near(make(v * w[..., None, :] @ adjoint(v)), gram)
    assert_near(linalg.eigvalsh(make(gram)), w)
    assert_near(linalg.cholesky(make(gram)), np.linalg.cholesky(gram))
    assert_near(linalg.inv(make(gram)), np.linalg.inv(gram))
    assert_near(linalg.solve(make(gram), make(adjoint(a))), np.linalg.solve(gram, adjoint(a)))


def test_batches_broadcast_both_ways_and_conjugates_are_honoured(rng):
    a, b = positive(2, 1, 3, 3)(rng, "complex128"), general(4, 3, 2)(rng, "complex128")
    expected = np.linalg.solve(a.conj(), b.conj())
    assert_near(linalg.solve(make(a).conj(), make(b).conj()), expected)
    for lower in (make(np.tril(a)).conj(), make(adjoint(np.tril(a))).mT):
        got = linalg.solve_triangular(lower, make(b), upper=False)
        assert_near(got, np.linalg.solve(np.tril(a).conj(), b))


def test_only_the_named_triangle_is_read():
    lower = double([[4.0, NAN], [2.0, 5.0]])
    assert_equal(linalg.cholesky(lower), [[2, 0], [1, 2]])
    assert_equal(linalg.cholesky(lower.mT, upper=True), [[2, 1], [0, 2]])
    expected = np.linalg.eigvalsh([[4.0, 2.0], [2.0, 5.0]])
    assert_near(linalg.eigvalsh(lower), expected)
    assert_near(linalg.eigh(lower.mT, "U").eigenvalues, expected)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0), (3, 0), (0, 3)])
def test_empty_matrices_match_torch(shape, torch):
    names = ["qr", "svd", "svdvals", "pinv", "matrix_rank"]
    if shape[-1] == shape[-2]:
        names += ["inv", "det", "slogdet", "cholesky", "eigh", "matrix_exp"]
    for name in names:
        a = nbgrad.zeros(shape, requires_grad=True)
        expected = outputs(getattr(torch.linalg, name)(torch.zeros(shape)))
        for got, wanted in zip(outputs(getattr(linalg, name)(a)), expected, strict=True):
            assert got.shape == wanted.shape, name
            if got.is_floating_point():
                assert nbgrad.autograd.grad(got.sum(), a, retain_graph=True)[0].shape == shape


@pytest.mark.parametrize("ord", [None, 1, -1, 2, -2, INF, -INF, "fro", "nuc"])
def test_matrix_norms_match_numpy(ord, rng):
    a = rng.standard_normal((3, 2, 4))
    assert_near(linalg.norm(make(a), ord, (2, 0), True), np.linalg.norm(a, ord, (2, 0), True))
    assert_near(linalg.cond(make(a[:2, :, :2]), ord), np.linalg.cond(a[:2, :, :2], ord))


@pytest.mark.parametrize("ord", [0, 1, 2, 3.5, -1, INF, -INF])
def test_vector_norms_match_numpy(ord, rng):
    a = rng.standard_normal((3, 4)).astype("float32")
    got = linalg.vector_norm(make(a), ord, dtype=nbgrad.float64)
    assert_near(got, np.linalg.norm(a.astype("float64").ravel(), ord))


def test_powers_and_chains(rng):
    a = rng.standard_normal((3, 3)) / 2
    for n in (0, 1, 2, 11):
        assert_near(make(a).matrix_power(n), np.linalg.matrix_power(a, n))
    chain = [rng.standard_normal(shape) for shape in [(4,), (4, 2), (2, 5), (5, 3), (3,)]]
    assert_near(linalg.multi_dot([*map(make, chain)]), np.linalg.multi_dot(chain))
    assert_equal(nbgrad.cross(*double([[1, 0, 0], [0, 1, 0]])[:, :, None]), [[0], [0], [1]])


def test_a_chain_avoids_the_large_intermediate():
    column, row = nbgrad.empty(2**40, 1, device="meta"), nbgrad.empty(1, 2**40, device="meta")
    assert linalg.multi_dot([column, row, column]).shape == (2**40, 1)


def test_each_exponential_of_a_batch_is_scaled_by_its_own_norm(rng):
    a = rng.standard_normal((3, 3))
    batch = np.stack([1e-9 * a, 50 * (a - a.T), np.zeros((3, 3))])
    assert_near(linalg.matrix_exp(make(batch)), scipy.linalg.expm(batch))
    assert values(linalg.matrix_exp(double([[INF, 0.0], [1.0, NAN]]))).all()


def test_rank_and_least_squares_of_a_deficient_matrix():
    a, b = double([[1.0, 2.0], [2.0, 4.0], [3.0, 6.0]]), double([1.0, 0.0, 2.0])
    x, residuals, rank, singular = linalg.lstsq(a, b, driver="gelsd")
    expected = np.linalg.lstsq(values(a), values(b))
    assert_near(x, expected[0])
    assert_near(singular, expected[3])
    assert (residuals.numel(), rank.item()) == (0, 1)
    scales = nbgrad.diag(double([1.0, -1e-3, 0.0]))
    assert linalg.matrix_rank(scales, hermitian=True).item() == 2
    assert_equal(linalg.matrix_rank(scales, atol=double([1e-2, 1e-4])), [1, 2])
    assert_near(linalg.pinv(scales, hermitian=True), np.diag([1, -1e3, 0]))
    assert linalg.cond(scales, 1).item() == INF


def test_a_singular_determinant_has_the_cofactors_for_its_gradient():
    a = leaf([[1.0, 2.0], [2.0, 4.0]])
    linalg.det(a).backward()
    assert_near(a.grad, [[4, -2], [-2, 1]])
    assert [each.item() for each in linalg.slogdet(a)] == [0, -INF]


def test_repeated_values_have_gradients_while_their_vectors_are_unused():
    for values_of in (lambda a: linalg.eigh(a)[0], lambda a: linalg.svd(a)[1], linalg.svdvals):
        a = leaf(np.eye(3))
        values_of(a).sum().backward()
        assert_near(a.grad, np.eye(3))


def test_factors_can_be_written_apart():
    q, r = linalg.qr(double([[1.0, 2.0], [3.0, 4.0]]))
    weight = leaf([1.0, 2.0])
    loss = (q @ weight).sum()
    r.zero_()
    loss.backward()
    assert_near(weight.grad, q.sum(0))


def test_out_takes_a_tensor_for_each_result():
    a, out = double([[2.0, 0.0], [0.0, 1.0]]), (double([]), double([]))
    assert linalg.eigh(a, out=out).eigenvalues is out[0]
    assert_equal(out[0], [1, 2])
    with pytest.raises(TypeError, match="tuple of 3 tensors"):
        linalg.svd(a, out=out)


GOOD = [[2.0, 1.0], [1.0, 2.0]]
FAILURES = {
    "inv": (linalg.inv, [[1.0, 2.0], [2.0, 4.0]], "singular: the diagonal element 2"),
    "solve": (lambda a: linalg.solve(a, a), [[0.0, 0.0], [0.0, 1.0]], "diagonal element 1"),
    "cholesky": (linalg.cholesky, [[1.0, 2.0], [2.0, 1.0]], "minor of order 2"),
    "cholesky of NaN": (linalg.cholesky, [[NAN, 0.0], [0.0, 1.0]], "minor of order 1"),
    "eigh": (linalg.eigvalsh, [[1.0, 0.0], [INF, 1.0]], "non-finite"),
    "svd": (linalg.svdvals, [[1.0, NAN], [0.0, 1.0]], "non-finite"),
}


@cases("failure", FAILURES)
def test_failures_raise_eagerly_and_in_a_replay(failure, capfd):
    function, bad, message = failure
    compiled = nbgrad.compile(function, fullgraph=True)
    assert_near(compiled(double([GOOD, GOOD])), function(double([GOOD, GOOD])))
    for each in (function, compiled, nbgrad.vmap(function)):
        with pytest.raises(linalg.LinAlgError, match=rf"\(Batch element 1\).*{message}") as caught:
            each(double([GOOD, bad]))
    assert type(pickle.loads(pickle.dumps(caught.value))) is linalg.LinAlgError
    assert capfd.readouterr() == ("", "")


def test_a_compiled_training_step_that_fails_changes_nothing():
    noise = leaf(1.0)
    optimizer = nbgrad.optim.SGD([noise], lr=0.25)

    @nbgrad.compile(fullgraph=True)
    def step(kernel):
        optimizer.zero_grad()
        linalg.cholesky(noise * kernel).diagonal().log().sum().backward()
        optimizer.step()

    for _ in range(2):
        expected = noise.item() - 0.25 / noise.item()
        step(double(GOOD))
        assert noise.item() == pytest.approx(expected, rel=1e-12)
    with pytest.raises(linalg.LinAlgError):
        step(-double(GOOD))
    assert noise.item() == pytest.approx(expected, rel=1e-12)


def test_a_compiled_function_can_catch_a_failure():
    @nbgrad.compile
    def is_positive(a):
        try:
            linalg.cholesky(a)
        except linalg.LinAlgError:
            return False
        return True

    assert [is_positive(sign * double(GOOD)) for sign in (1, -1, 1)] == [True, False, True]


def test_cholesky_ex_reports_the_first_bad_minor(rng):
    batch = positive(3, 200, 200)(rng, "float64")
    batch[1, 150, 150] = batch[2, 0, 0] = -1
    info = linalg.cholesky_ex(make(batch)).info
    assert (info.tolist(), info.dtype) == ([0, 151, 1], nbgrad.int32)


def ones(*shape, **options):
    return nbgrad.ones(shape, **options)


@cases(
    "bad",
    {
        "a vector": (lambda: linalg.inv(ones(3)), "at least 2 dimensions"),
        "not square": (lambda: linalg.det(ones(2, 3)), "square matrices"),
        "integers": (lambda: linalg.svd(ones(2, 2).long()), "floating point or complex"),
        "half precision": (lambda: linalg.qr(ones(2, 2).half()), "Low precision"),
        "rows": (lambda: linalg.solve(double(GOOD), ones(3, 1).double()), "Incompatible shapes"),
        "dtypes": (lambda: nbgrad.cholesky_solve(ones(2, 1), double(GOOD)), "same dtype"),
        "batches": (
            lambda: linalg.solve_triangular(ones(2, 2, 2), ones(3, 2, 2), upper=True),
            "must match",
        ),
        "devices": (
            lambda: linalg.solve_triangular(ones(2, 2), ones(2, 2, device="meta"), upper=True),
            "same device",
        ),
        "mode": (lambda: linalg.qr(ones(2, 2), "economic"), "unrecognized mode"),
        "triangle": (lambda: linalg.eigh(ones(2, 2), "X"), "UPLO"),
        "order": (lambda: linalg.matrix_norm(ones(2, 2), 3), "not supported"),
        "narrowing": (lambda: linalg.norm(double(GOOD), dtype=nbgrad.float32), "no narrower"),
        "cross": (lambda: linalg.cross(ones(4), ones(4)), "length 3"),
        "complete Q": (
            lambda: linalg.qr(ones(3, 2, requires_grad=True), "complete").Q.sum().backward(),
            "not differentiable",
        ),
    },
)
def test_bad_input_is_named(bad):
    with pytest.raises(RuntimeError, match=bad[1]):
        bad[0]()


def test_a_device_without_lapack_says_to_move_the_tensor(accel, monkeypatch):
    backend = backend_of(nbgrad.device(accel))
    if isinstance(backend, CpuBackend):
        monkeypatch.setattr(backend, "has_host_libraries", False)
    array = np.arange(49.0).reshape(7, 7) % 5 / 7  # a size that has no plan yet
    a = make(array, device=accel)
    for name in ["inv", "det", "cholesky", "qr", "eigh", "svdvals", "pinv"]:
        with pytest.raises(NotImplementedError, match=rf"linalg.{name} runs only on the CPU"):
            getattr(linalg, name)(a)
    with pytest.raises(NotImplementedError, match=r"\.cpu\(\)"):
        nbgrad.fft.fft(a)
    assert_near(linalg.matrix_exp(a), scipy.linalg.expm(array))
    assert_near(linalg.matrix_norm(a, "nuc"), np.linalg.norm(array, "nuc"))


def test_threads_agree_and_leave_blas_as_it_was(rng):
    from nbgrad.backends.cpu import blas

    a, found = make(regular(64, 30, 30)(rng, "float64")), []
    before = [each.get_num_threads() for each in blas.controllers()]
    threads = [threading.Thread(target=lambda: found.append(linalg.inv(a))) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    nbgrad.set_num_threads(1)
    assert_equal(nbgrad.stack(found), linalg.inv(a).expand(3, -1, -1, -1))
    assert [each.get_num_threads() for each in blas.controllers()] == before
