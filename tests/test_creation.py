"""Factories, and what a tensor says about itself."""

import numpy as np
import pytest
from helpers import assert_close, dtype_name, meaningful_strides

import nbgrad

# Each is evaluated among the names of either library.
FACTORIES = [
    ("zeros(2, 3)", np.zeros((2, 3), "float32")),
    ("ones((70_001,), dtype=int8)", np.ones(70_001, "int8")),
    ("full((2,), 3)", np.array([3, 3])),
    ("full((), True)", np.array(True)),
    ("full((1,), 2j)", np.array([2j], "complex64")),
    ("empty(0, 3)", np.empty((0, 3), "float32")),
    ("eye(3)", np.eye(3, dtype="float32")),
    ("eye(130, 517, dtype=int64)", np.eye(130, 517, dtype="int64")),
    ("arange(70_001)", np.arange(70_001)),
    ("arange(5, -5, -3)", np.arange(5, -5, -3)),
    ("arange(2**60, 2**60 + 3)", np.arange(2**60, 2**60 + 3)),
    ("arange(0, 1, 0.1)", np.arange(0, 1, 0.1).astype("float32")),
    ("arange(3, 3)", np.arange(0)),
    ("linspace(-1, 3, 5003, dtype=float64)", np.linspace(-1, 3, 5003)),
    ("linspace(2, 3, 1)", np.float32([2])),
    ("linspace(0, 10, 4, dtype=int32)", np.int32([0, 3, 6, 10])),
    ("tensor([[1, 2.5], [True, 0]])", np.float32([[1, 2.5], [1, 0]])),
    ("tensor([1, True])", np.array([1, 1])),
    ("tensor([[], []])", np.empty((2, 0), "float32")),
    ("tensor((0, 1, 2), dtype=float16)", np.float16([0, 1, 2])),
    ("tensor([tensor(1.0, dtype=float64), 2])", np.array([1.0, 2.0])),
    ("as_tensor([1j])", np.complex64([1j])),
    ("Tensor([1, 2])", np.float32([1, 2])),
    ("ones(1, dtype=int16).new_tensor([4, 5])", np.int16([4, 5])),
    ("ones(1, dtype=int16).new_empty((0,))", np.int16([])),
    ("empty_like(ones(2, 3).t()).fill_(1)", np.ones((3, 2), "float32")),
    ("arange(6).resize_(2, 2)", np.array([[0, 1], [2, 3]])),
    ("arange(2).resize_(3, 2)[0]", np.array([0, 1])),
    (
        "ones(2, 3, 4, 5).contiguous(memory_format=channels_last) * 2",
        np.full((2, 3, 4, 5), 2, "f4"),
    ),
    ("ones(2).bfloat16().cfloat().cpu()", np.ones(2, "complex64")),
    ("ones(2).cdouble()", np.ones(2, "complex128")),
]
each_factory = pytest.mark.parametrize(
    ("source", "expected"), FACTORIES, ids=[s for s, _ in FACTORIES]
)


@each_factory
def test_factories_match_numpy(source, expected):
    made = eval(source, dict(vars(nbgrad)))
    assert dtype_name(made) == expected.dtype.name
    assert_close(made, expected)


@each_factory
def test_factories_match_torch(source, expected, torch):
    made, twin = (eval(source, dict(vars(lib))) for lib in (nbgrad, torch))
    assert dtype_name(made) == dtype_name(twin)
    assert meaningful_strides(made) == meaningful_strides(twin)
    assert_close(made, twin)


def test_metadata(device):
    x = nbgrad.zeros(2, 3, 4, dtype=nbgrad.int16, device=device)[1].t()
    assert x.shape == x.size() == nbgrad.Size([4, 3]) and x.size(-1) == 3 and len(x) == 4
    assert (x.stride(), x.storage_offset(), x.is_contiguous()) == ((1, 4), 12, False)
    assert x.dim() == x.ndim == x.ndimension() == 2 and x.numel() == x.nelement() == 12
    assert x.element_size() == x.itemsize == 2 and x.nbytes == 24
    assert x.layout is nbgrad.strided and x.device.type == nbgrad.device(device).type
    assert (x.is_cpu, x.is_cuda) == (x.device.type == "cpu", x.device.type == "cuda")
    assert not (x.is_floating_point() or x.is_complex() or x.is_sparse or x.is_meta)
    assert nbgrad.is_tensor(x) and nbgrad.broadcast_shapes(x.shape, (2, 1, 1)) == (2, 4, 3)


def test_python_protocols(device):
    x = nbgrad.tensor([3, 1], device=device)
    assert [int(each) for each in x] == [3, 1] and 3 in x and 2 not in x
    assert "abcd"[x[0]] == "d" and float(x[1]) == 1 and complex(x[1]) == 1 and bool(x[1])
    assert {x: "found"}[x] == "found"
    assert (np.float32(2) * x).tolist() == (x * np.int8(2)).tolist() == [6, 2]


def test_meta_tensors_need_no_memory():
    x = nbgrad.empty(2**25, 2**25, device="meta", requires_grad=True)
    (x @ x).tanh().sum().backward()
    assert x.grad.is_meta and x.grad.shape == x.shape


@pytest.mark.host
def test_factories_follow_the_default_device():
    nbgrad.set_default_device("meta")
    try:
        assert nbgrad.get_default_device() == nbgrad.ones(1).device == nbgrad.device("meta")
    finally:
        nbgrad.set_default_device(None)
    assert nbgrad.get_default_device() == nbgrad.ones(1).device == nbgrad.device("cpu")
