"""The five sparse layouts: construction, conversion, printing, gradients and refusals."""

import contextlib
import copy
import operator
import pickle

import numpy as np
import pytest

import nbgrad
from nbgrad.autograd import Function, forward_ad, gradcheck, gradgradcheck

F64 = nbgrad.float64
MATRIX = np.array([[1.0, 0, 0, 2], [0, 0, 3, 0], [4, 5, 0, 0], [0, 0, 0, 0]])
PARTS = {
    "coo": ("indices", "values"),
    "csr": ("crow_indices", "col_indices", "values"),
    "csc": ("ccol_indices", "row_indices", "values"),
    "bsr": ("crow_indices", "col_indices", "values"),
    "bsc": ("ccol_indices", "row_indices", "values"),
}
SAMPLES = {
    "matrix": (MATRIX, 0),
    "zeros": (MATRIX * 0, 0),
    "hybrid": (np.stack([MATRIX, MATRIX * 2], -1), 1),
    "batch": (np.stack([MATRIX, MATRIX[::-1] * 2]), 0),
    "integers": (MATRIX.astype(np.int32), 0),
    "booleans": (MATRIX > 0, 0),
}


@pytest.fixture(params=list(PARTS))
def kind(request):
    return request.param


def convert(tensor, kind, library=nbgrad, dense_dim=None):
    blocksize = {"bsr": (1, 2), "bsc": (2, 1)}.get(kind)
    layout = getattr(library, f"sparse_{kind}")
    return tensor.to_sparse(layout=layout, blocksize=blocksize, dense_dim=dense_dim)


def sparse(kind, data=MATRIX):
    return convert(nbgrad.tensor(data), kind)


def parts(tensor, kind):
    return [getattr(tensor, name)() for name in PARTS[kind]]


def dense(tensor):
    return tensor.detach().to_dense().tolist()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("sample", SAMPLES)
def test_parts_and_text_match_pytorch(kind, sample, torch):
    data, dense_dim = SAMPLES[sample]
    ours, theirs = (convert(lib.tensor(data), kind, lib, dense_dim) for lib in (nbgrad, torch))
    assert [p.tolist() for p in parts(ours, kind)] == [p.tolist() for p in parts(theirs, kind)]
    for method in ("_nnz", "sparse_dim", "dense_dim"):
        assert getattr(ours, method)() == getattr(theirs, method)()
    assert repr(ours.cpu()) == repr(theirs)
    assert (ours.is_sparse, ours.is_sparse_csr) == (theirs.is_sparse, theirs.is_sparse_csr)


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize(("home", "away"), [("cpu", "accel"), ("last_accel", "cpu")], indirect=True)
def test_round_trips(kind, sample, home, away):
    data, dense_dim = SAMPLES[sample]
    x = nbgrad.tensor(data, device=home)
    with nbgrad.device(away):
        made = convert(x, kind, dense_dim=dense_dim)
        construct = getattr(nbgrad, f"sparse_{kind}_tensor")
        twins = [construct(*parts(made, kind), x.shape, device=home), made.clone(), made.detach()]
        twins += [copy.copy(made), copy.deepcopy(made), pickle.loads(pickle.dumps(made))]
        assert all(repr(twin) == repr(made) for twin in twins)
        if sample != "batch":
            twins += [convert(made, other) for other in PARTS]
        for twin in twins:
            assert dense(twin) == data.tolist() and twin.device == x.device


def test_to(kind, last_accel):
    x = sparse(kind).cpu()
    assert x.to(F64) is x and x.cpu() is x
    moved = x.to(last_accel, nbgrad.float32)
    assert moved.layout is x.layout and moved.dtype is nbgrad.float32
    assert {str(part.device) for part in parts(moved, kind)} == {last_accel}
    assert dense(moved) == MATRIX.tolist()
    assert "device='meta'" in repr(x.to("meta"))


def test_values_are_shared_and_indices_are_not(kind):
    x = sparse(kind)
    twins = x.clone(), copy.deepcopy(x)
    for part in parts(x, kind):
        part.mul_(100)
    assert dense(x) == (MATRIX * 100).tolist()
    assert all(dense(twin) == MATRIX.tolist() for twin in twins)


def test_to_sparse_coo(kind):
    for source in (nbgrad.tensor(MATRIX), sparse(kind)):
        x = source.to_sparse_coo()
        assert x.layout is nbgrad.sparse_coo and x.dtype is F64 and dense(x) == MATRIX.tolist()
    x = nbgrad.tensor(MATRIX).to_sparse_coo()
    assert x.indices().tolist() == [[0, 0, 1, 2, 2], [0, 3, 2, 0, 1]]
    assert x.values().tolist() == [1, 2, 3, 4, 5]


def test_coalesce():
    x = nbgrad.sparse_coo_tensor([[2, 0, 2], [1, 1, 1]], [1.0, 2.0, 4.0])
    assert x.shape == (3, 2) and x._nnz() == 3 and not x.is_coalesced()
    assert x._indices().tolist() == [[2, 0, 2], [1, 1, 1]] and x._values().tolist() == [1, 2, 4]
    for accessor in (x.indices, x.values):
        with pytest.raises(RuntimeError, match="coalesce"):
            accessor()
    merged = x.coalesce()
    assert merged.indices().tolist() == [[0, 2], [1, 1]] and merged.values().tolist() == [2, 5]
    assert merged.coalesce() is merged and dense(merged) == dense(x)


def test_degenerate_and_huge_shapes():
    for shape in [(), (0,), (2, 0), (0, 2)]:
        x = nbgrad.ones(shape)
        assert x.to_dense() is x and x.to_sparse().to_dense().shape == shape
        assert dense(pickle.loads(pickle.dumps(x.to_sparse()))) == x.tolist()
    assert nbgrad.ones(2, 0).to_sparse_csr().crow_indices().tolist() == [0, 0, 0]
    assert dense(nbgrad.sparse_coo_tensor(size=(2,))) == [0, 0]
    values = nbgrad.ones(2, requires_grad=True)
    huge = nbgrad.sparse_coo_tensor([[3, 1], [2**40, 5]], values, (4, 2**41))
    assert huge.to_sparse_csr().col_indices().tolist() == [5, 2**40]
    huge.coalesce().values().backward(nbgrad.tensor([1.0, 2.0]))
    assert values.grad.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("coo", ([[0, 2]], [1, 2], (2,)), "index 2 in dim 0"),
        ("coo", ([[0], [-1]], [1]), "index -1 in dim 1"),
        ("coo", ([[0.5]], [1]), "integers"),
        ("coo", ([0], [1]), "sparse_dim x nnz"),
        ("coo", ([[0, 1]], [1]), "values must have the shape"),
        ("coo", ([[0]], [1], (2, 2)), "dimensions"),
        ("csr", ([1, 1], [0], [1]), "start at 0"),
        ("csr", ([0, 2], [0], [1]), "end at nnz"),
        ("csr", ([0, 2, 1], [0], [1]), "must not fall"),
        ("csr", ([0, 2], [1, 1], [1, 2]), "sorted and distinct"),
        ("csr", ([0, 1], [0], [1], (2, 2)), "crow_indices must have the shape"),
        ("csc", ([0, 1], [3], [1], (2, 1)), "index 3 in row_indices"),
        ("bsr", ([0, 1], [0], [1]), "do not make"),
        ("bsr", ([0, 1], [0], [[[1, 2]]], (1, 3)), "divisible"),
        ("compressed", ([0, 1], [0], [1]), "layout"),
    ],
)
def test_invalid_indices(name, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(nbgrad, f"sparse_{name}_tensor")(*arguments, check_invariants=False)


def test_other_invalid_requests():
    ragged = nbgrad.tensor([[[1.0, 0.0]], [[1.0, 1.0]]])
    for request, message in [
        (ragged.to_sparse_csr, "same number"),
        (nbgrad.ones(2).to_sparse_csr, "at least 2"),
        (lambda: ragged.to_sparse_bsr((2, 2)), "divisible"),
        (lambda: ragged.to_sparse(4), "sparse_dim"),
        (ragged.values, "strided"),
        (sparse("csr").row_indices, "sparse_csr"),
        (lambda: nbgrad.sparse_coo_tensor([[1, 0]], [1, 2], is_coalesced=True), "follows"),
        (lambda: nbgrad.vmap(lambda row: row.to_sparse())(ragged), "vmap"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            request()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        forward_ad.make_dual(ragged, ragged).to_sparse()


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + x,
        lambda x: nbgrad.tensor(MATRIX) @ x,
        lambda x: nbgrad.tensor(MATRIX).copy_(x),
        lambda x: nbgrad.cat([x, x]),
        lambda x: x[0],
        lambda x: x[nbgrad.tensor([0])],
        lambda x: operator.setitem(x, 0, 1.0),
        lambda x: x.view(nbgrad.int64),
        lambda x: x.as_strided((1,), (1,)),
        lambda x: x.resize_(2),
        lambda x: x.reshape(-1),
        *map(operator.methodcaller, ["sum", "t", "zero_", "contiguous", "tolist"]),
        lambda x: x.cpu().numpy(),
        nbgrad.zeros_like,
    ],
)
def test_other_operators_suggest_to_dense(use):
    with pytest.raises(NotImplementedError, match="to_dense"):
        use(sparse("csr"))


def test_no_method_corrupts_a_sparse_tensor():
    names = [name for name in dir(nbgrad.Tensor) if callable(getattr(nbgrad.Tensor, name, None))]
    for name in (name for name in names if not name.startswith("_")):
        x = sparse("coo")
        for arguments in [(), (x,), (0,), (0, 1)]:
            result = None
            with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
                result = getattr(x, name)(*arguments)
            repr(result)
            assert dense(x) == MATRIX.tolist(), name


def test_gradients_through_construction_values_and_conversion(kind, device, last_accel):
    elsewhere = last_accel if device == "cpu" else "cpu"
    *indices, values = parts(sparse(kind), kind)
    construct = getattr(nbgrad, f"sparse_{kind}_tensor")

    def f(values):
        x = construct(*indices, values, MATRIX.shape).to(elsewhere).clone()
        x = x.coalesce() if x.is_sparse else x
        return x.values() ** 2, x.to_dense() ** 2, x.to_sparse_bsr((2, 2)).to_dense() ** 2

    assert gradcheck(f, values.requires_grad_(), fast_mode=True)
    assert gradgradcheck(f, values, fast_mode=True)
    x = nbgrad.tensor(MATRIX, requires_grad=True)
    assert gradcheck(lambda x: convert(x, kind).to_dense(masked_grad=False), x, fast_mode=True)
    x = sparse(kind).requires_grad_()
    for masked in (True, False):

        def squared(x, masked=masked):
            return (x.to_dense(masked_grad=masked) + 1) ** 2

        assert gradgradcheck(squared, x, masked=masked, fast_mode=True)


def test_gradients_with_repeated_indices():
    def f(values):
        x = nbgrad.sparse_coo_tensor([[2, 0, 2]], values)
        return x.to_dense() ** 2, x.coalesce().values() ** 2

    values = nbgrad.tensor([1.0, 2.0, 3.0], dtype=F64, requires_grad=True)
    assert gradcheck(f, values) and gradgradcheck(f, values)


def test_a_sparse_leaf_accumulates_in_its_own_layout(kind):
    x = sparse(kind).requires_grad_()
    for _ in range(2):
        (x.float().to_dense().sum() + x.values().sum()).backward()
    mask = nbgrad.ones(4, 4, dtype=F64).sparse_mask(x).to_dense()
    assert x.grad.layout is x.layout and x.grad.dtype is F64
    assert dense(x.grad) == dense(mask * 4) == dense(copy.deepcopy(x).grad)


class SparseGradient(Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: g.to_sparse())


def test_sparse_gradients_of_a_dense_leaf():
    x = nbgrad.ones(2, dtype=F64, requires_grad=True)
    for _ in range(2):
        SparseGradient.apply(x)[0].backward()
    assert x.grad.is_sparse and dense(x.grad) == [2, 0]
    x.grad = kept = nbgrad.ones(2, dtype=F64)
    SparseGradient.apply(x)[0].backward()
    assert x.grad is kept and kept.tolist() == [2, 1]


@pytest.mark.parametrize("watched", [False, True])
def test_sparse_gradients_flow_on_through_dense_operators(watched):
    def f(x):
        y = x.exp()
        written = y.clone()
        written[0] *= 2
        sparsely = SparseGradient.apply
        return y * y + y[0] + sparsely(y) + sparsely(written) + sparsely(x * 3) + sparsely(x)

    x = nbgrad.tensor([1.0, 2.0], dtype=F64, requires_grad=True)
    with nbgrad.autograd.set_detect_anomaly(watched):
        assert gradcheck(f, x) and gradgradcheck(f, x)
