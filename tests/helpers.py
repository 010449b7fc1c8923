"""Making tensors in either library, and comparing them. Dtypes go by name, which both share."""

import numpy as np
import pytest

import nbgrad
from nbgrad.autograd import grad, gradcheck, gradgradcheck

INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
COMPLEXES = ("complex64", "complex128")
DTYPES = ("bool", *INTEGERS, *FLOATS, *COMPLEXES)
INF, NAN = float("inf"), float("nan")

# Relative, then absolute. Single and half precision have PyTorch's defaults; double is stricter.
TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "complex64": (1.3e-6, 1e-5),
    "float64": (1e-12, 1e-13),
    "complex128": (1e-12, 1e-13),
}


def cases(argument, table):
    """Parametrize over a dict, whose keys name the cases."""
    return pytest.mark.parametrize(argument, table.values(), ids=list(table))


def dtype_name(tensor):
    return str(tensor.dtype).rpartition(".")[2]


def contiguous(array):
    return array, lambda tensor: tensor


def transposed(array):
    return array.T, lambda tensor: tensor.permute(tuple(reversed(range(array.ndim))))


def stepped(array, step=2):
    """Every ``step``-th element of a larger tensor, starting inside it."""
    if array.ndim == 0:
        return np.stack([np.ones_like(array), array]), lambda tensor: tensor[1]
    whole = np.ones((*array.shape[:-1], step * array.shape[-1] + 1), array.dtype)
    whole[..., 1::step] = array
    return whole, lambda tensor: tensor[..., 1::step]


def widely_stepped(array):
    return stepped(array, 3)


def expanded(array):
    """The first slice, repeated by a stride of zero. Unlike the others, this changes the values."""
    return array[:1] if array.ndim else array, lambda tensor: tensor.expand(array.shape)


def make(array, dtype=None, layout=contiguous, device=None, lib=nbgrad):
    """A tensor with memory of its own. A layout gives the array to store and the view to take.

    It goes on the default device, unless it is PyTorch's: the reference stays on the CPU.
    """
    device = (device or nbgrad.get_default_device()) if lib is nbgrad else "cpu"
    stored, view = layout(np.asarray(array))
    tensor = lib.from_numpy(np.array(stored, order="C")).to(device)  # so the device casts
    return view(tensor.to(getattr(lib, dtype)) if dtype else tensor)


def double(data, device=None):
    return nbgrad.tensor(data, dtype=nbgrad.float64, device=device)


def leaf(data, device=None):
    return double(data, device).requires_grad_()


def values(tensor):
    """A copy of a tensor's elements as an array, with bfloat16 as float32."""
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    tensor = tensor.detach()
    return np.array(
        (tensor.float() if dtype_name(tensor) == "bfloat16" else tensor).numpy(force=True)
    )


def small_integers(rng, shape, dtype):
    """Values whose sums and products are exact in any order, so that results must be equal."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    array = np.asarray(rng.integers(0 if dtype == "uint8" else -4, 5, shape))
    if dtype in COMPLEXES:
        array = array + 1j * rng.integers(-4, 5, shape)
    return np.asarray(array, "float32" if dtype == "bfloat16" else dtype)


def assert_equal(got, expected, note=""):
    got, expected = values(got), values(expected)
    assert got.shape == expected.shape, note
    np.testing.assert_array_equal(got, expected, err_msg=str(note))


def assert_close(got, expected, note=""):
    """Equal shapes, and values within the tolerance of the dtype of ``got``."""
    name = dtype_name(got) if hasattr(got, "detach") else np.asarray(got).dtype.name
    if name not in TOLERANCES:
        return assert_equal(got, expected, note)
    got, expected = values(got), values(expected)
    assert got.shape == expected.shape, note
    np.testing.assert_allclose(got, expected, *TOLERANCES[name], err_msg=str(note))


def outputs(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


def meaningful_strides(tensor):
    """The strides that address something: none in an empty tensor, nor along a size of one."""
    return [
        stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()
    ]


STRICT = {"atol": 1e-6, "rtol": 1e-6, "check_grad_dtypes": True, "check_batched_grad": True}


def check_derivatives(function, inputs, *, order=2, note=""):
    """Check every entry of the derivatives, in both modes, by float64 or complex128 tensors.

    Each further order checks the gradient, as a function of the inputs and of the cotangents.
    """
    __tracebackhide__ = True
    try:
        _check_derivatives(function, [x.detach().clone().requires_grad_() for x in inputs], order)
    except Exception as error:
        error.add_note(f"while checking the derivatives of {note or function}")
        raise


def _check_derivatives(function, leaves, order):
    assert gradcheck(function, leaves, check_forward_ad=True, **STRICT)
    _check_untracked_outputs(function, leaves)
    tracked = [y for y in outputs(function(*leaves)) if y.requires_grad]
    if order == 1 or not tracked:
        return
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, **STRICT)

    def gradients(*tensors):
        primals = [x.requires_grad_() for x in tensors[: len(leaves)]]
        ys = [y for y in outputs(function(*primals)) if y.requires_grad]
        found = grad(ys, primals, tensors[len(leaves) :], create_graph=True, allow_unused=True)
        return [nbgrad.zeros_like(x) if g is None else g for x, g in zip(primals, found)]

    rng = np.random.default_rng(0)
    cotangents = [
        make(rng.standard_normal(y.shape), dtype_name(y), device=y.device) for y in tracked
    ]
    extended = [*leaves, *(each.requires_grad_() for each in cotangents)]
    if order == 2:
        _check_untracked_outputs(gradients, extended)
    else:
        _check_derivatives(gradients, extended, order - 1)


def _check_untracked_outputs(function, leaves):
    """Outputs with no history must be constant. gradcheck skips them if another output has one."""
    untracked = [at for at, y in enumerate(outputs(function(*leaves))) if not y.requires_grad]

    def selected(*tensors):
        results = outputs(function(*tensors))
        return [results[at] for at in untracked]

    assert not untracked or gradcheck(selected, leaves, check_forward_ad=True, **STRICT)
