"""Properties that hold for every row of the operator table."""

import warnings

import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_equal,
    check_derivatives,
    contiguous,
    dtype_name,
    expanded,
    make,
    meaningful_strides,
    outputs,
    stepped,
    transposed,
    values,
)
from operator_table import OPS, TESTED_ELSEWHERE, Sample

import nbgrad

OTHER_LAYOUTS = (transposed, stepped, expanded)


def over(ops):
    return pytest.mark.parametrize("op", list(ops), ids=str)


def reference(op, sample):
    """NumPy's answer for the values that the tensors hold."""
    arrays = sample.map(nbgrad.Tensor, values)
    with np.errstate(all="ignore"):
        return outputs(op.reference(*arrays.args, **arrays.kwargs))


def assert_matches_numpy(op, sample):
    before = [values(tensor) for tensor in sample.find()]
    for got, expected in zip(outputs(op(sample)), reference(op, sample), strict=True):
        assert_close(got, expected, sample)
    for tensor, original in zip(sample.find(), before):
        assert_equal(tensor, original, "an input was modified")


def forms(result):
    return [(tuple(tensor.shape), dtype_name(tensor)) for tensor in outputs(result)]


def inexact(sample):
    return [each for each in sample.find() if each.is_floating_point() or each.is_complex()]


def test_every_public_operator_has_a_row():
    covered = {op.name for op in OPS}.union(*map(str.split, TESTED_ELSEWHERE.values()))
    covered |= {f"{name}_" for name in covered}
    functions = {name: value for name, value in vars(nbgrad).items() if callable(value)}
    aliased = [functions[name] for name in covered & functions.keys()]
    missing = {
        name
        for name in [*functions, *dir(nbgrad.empty(0))]
        if not name.startswith("_") and name not in covered and functions.get(name) not in aliased
    }
    assert not missing, " ".join(sorted(missing))


@over(OPS)
def test_values_match_numpy(op, device):
    for arrays in op.arrays():
        assert_matches_numpy(op, arrays.tensors(device=device))


@over(op for op in OPS if not op.reads_strides)
def test_layout_does_not_change_values(op, device):
    for arrays in op.arrays(op.dtypes[0]):
        for layout in OTHER_LAYOUTS:
            assert_matches_numpy(op, arrays.tensors(layout, device))


@over(op for op in OPS if "complex128" in op.dtypes and op.name != "view_as_real")
def test_lazy_conjugates_are_honoured(op, device):
    for arrays in op.arrays("complex128"):
        assert_matches_numpy(op, arrays.tensors(device=device).map(nbgrad.Tensor, nbgrad.conj))


@over(OPS)
def test_values_and_dtypes_match_torch(op, device, torch):
    for arrays in op.arrays():
        got, expected = op(arrays.tensors(device=device)), op(arrays.tensors(lib=torch), torch)
        if torch.is_tensor(outputs(expected)[0]):
            assert forms(got) == forms(expected), arrays
        else:
            assert type(got) is type(expected)
        for ours, theirs in zip(outputs(got), outputs(expected)):
            assert_close(ours, theirs, arrays)


@over(op for op in OPS if op.torch_strides and not op.reads_values and not op.reads_strides)
def test_result_strides_match_torch(op, device, torch):
    """Copies are compared for dense inputs: a view's strides matter for any input."""
    for layout in (contiguous, *OTHER_LAYOUTS) if op.view else (contiguous, transposed):
        for arrays in op.arrays(op.dtypes[0]):
            got = op(arrays.tensors(layout, device))
            expected = op(arrays.tensors(layout, lib=torch), torch)
            for ours, theirs in zip(outputs(got), outputs(expected)):
                note = f"{layout.__name__} {arrays.map(np.ndarray, np.shape)}"
                assert meaningful_strides(ours) == meaningful_strides(theirs), note


@over(op for op in OPS if not op.reads_values)
def test_meta_gives_the_same_shapes_and_dtypes(op):
    for arrays in op.arrays():
        inferred = op(arrays.tensors(device="meta"))
        assert forms(inferred) == forms(op(arrays.tensors())), arrays
        assert all(tensor.is_meta for tensor in outputs(inferred))


def on_host_if(names, ops):
    """The rows, with those named kept to the CPU."""
    return (pytest.param(op, marks=[pytest.mark.host] if op.name in names else []) for op in ops)


@over(on_host_if({"scatter"}, OPS))  # with an index of zeros, the order of the writes decides
def test_zero_tensors_match_their_dense_twins(op, device):
    for arrays in op.arrays("float64" if "float64" in op.dtypes else op.dtypes[0]):
        sample = arrays.tensors(device=device)
        for tensor in sample.find():
            zero = nbgrad.efficient_zeros(tensor.shape, dtype=tensor.dtype, device=device)
            got = op(sample.replace([tensor], [zero]))
            expected = op(sample.replace([tensor], [nbgrad.zeros_like(tensor)]))
            for ours, twin in zip(outputs(got), outputs(expected), strict=True):
                assert values(ours).dtype == values(twin).dtype
                assert_close(ours, twin, sample)
            assert zero.is_zerotensor()


@over(op for op in OPS if op.view)
def test_views_share_memory_and_version(op, device):
    for arrays in op.arrays():
        sample = arrays.tensors(device=device)
        views = outputs(op(sample))
        sample.args[0].zero_()
        for view in views:
            assert not values(view).any()
            assert view._version == sample.args[0]._version


METHODS = [
    op
    for op in OPS
    if all(callable(getattr(each, op.name, None)) for each in (nbgrad, nbgrad.Tensor))
]


@over(
    on_host_if({"scatter_add", "index_add"}, METHODS)
)  # the order of their sums shows in the bits
def test_method_matches_function(op, device):
    sample = next(op.arrays()).tensors(device=device)
    first, *rest = sample.args
    if op.name == "where":  # the method takes the condition second
        first, rest = rest[0], [first, rest[1]]
    got = getattr(first, op.name)(*rest, **sample.kwargs)
    for ours, expected in zip(outputs(got), outputs(op(sample)), strict=True):
        assert_equal(ours, expected)


def writable_in_place(op, dtypes, layout, device):
    """The samples whose result fits their first argument, each with that result."""
    for arrays in op.arrays(*dtypes):
        sample = arrays.tensors(layout, device)
        target, result = sample.args[0], op(sample)
        fits = nbgrad.is_tensor(target) and (op.view or target.shape == result.shape)
        if fits and nbgrad.can_cast(result.dtype, target.dtype):
            yield sample, result


def in_place(op, sample):
    return getattr(sample.args[0], f"{op.name}_")(*sample.args[1:], **sample.kwargs)


IN_PLACE = [op for op in OPS if hasattr(nbgrad.Tensor, f"{op.name}_")]


@over(IN_PLACE)
def test_in_place_form_matches(op, device):
    checked = 0
    for layout in (contiguous, transposed):
        for sample, result in writable_in_place(op, op.dtypes[:1], layout, device):
            target, expected = sample.args[0], values(result)
            version = target._version
            assert in_place(op, sample) is target
            assert_close(target, expected, sample)
            assert op.view or target._version > version
            checked += 1
    assert checked


@over(op for op in OPS if op.has_out)
def test_out_form_matches(op, device):
    for arrays in op.arrays(op.dtypes[0]):
        sample = arrays.tensors(device=device)
        expected = outputs(op(sample))
        for prepare in (
            lambda like: like.new_empty(0),
            lambda like: make(np.ones_like(values(like)), layout=stepped, device=device),
        ):
            targets = tuple(map(prepare, expected))
            out = targets if len(targets) > 1 else targets[0]
            with warnings.catch_warnings(action="error"):
                returned = op(Sample(*sample.args, **sample.kwargs, out=out))
            for result, target, value in zip(outputs(returned), targets, expected, strict=True):
                assert result is target
                assert_close(target, value, sample)


def differentiable_in(dtype):
    """The rows that give inexact tensors. As in PyTorch, floor division has no derivative."""
    for op in OPS:
        if (
            op.differentiable
            and dtype in op.dtypes
            and op.name not in ("item", "floor_divide", "//")
        ):
            arrays = next(op.arrays(dtype))
            result, *_ = outputs(op.reference(*arrays.args, **arrays.kwargs))
            if np.asarray(result).dtype.kind in "fc":
                yield op


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        pytest.param(op, dtype, id=f"{op}-{dtype}")
        for dtype in ("float64", "complex128")
        for op in differentiable_in(dtype)
    ],
)
def test_derivatives_match_finite_differences(op, dtype, device):
    for position, arrays in enumerate(op.arrays(dtype)):
        sample = arrays.tensors(device=device)
        if inputs := inexact(sample):
            # Each second derivative of a complex function costs several large kernels.
            order = 2 if dtype == "float64" or position == 0 else 1
            check_derivatives(
                lambda *new, sample=sample, old=inputs: op(sample.replace(old, new)),
                inputs,
                order=order,
                note=arrays.map(np.ndarray, np.shape),
            )


@over(op for op in differentiable_in("float64") if op in IN_PLACE)
def test_in_place_derivatives_match_finite_differences(op, device):
    sample, _ = next(writable_in_place(op, ["float64"], contiguous, device))
    inputs = inexact(sample)

    def function(target, *others):
        return in_place(op, sample.replace(inputs, [target.clone(), *others]))

    check_derivatives(function, inputs)


# PyTorch lacks number % tensor.
@over(op for op in differentiable_in("float64") if op.torch_gradients and op.name != "%")
def test_gradients_at_ties_and_zeros_match_torch(op, device, torch):
    """Where finite differences cannot judge, the choice of subgradient is PyTorch's."""

    def gradients(arrays, lib, device):
        sample = arrays.tensors(device=device, lib=lib)
        inputs = [x.requires_grad_() for x in sample.find(lib.Tensor) if x.is_floating_point()]
        for y in outputs(op(sample, lib)):
            if y.requires_grad:
                y.backward(lib.ones_like(y), retain_graph=True)
        return [lib.zeros_like(x) if x.grad is None else x.grad for x in inputs]

    def coarsened(array):
        return np.asarray(np.round(array / 2)) if array.dtype.kind == "f" else array

    for arrays in op.arrays("float64"):
        arrays = arrays.map(np.ndarray, coarsened)
        for ours, theirs in zip(gradients(arrays, nbgrad, device), gradients(arrays, torch, "cpu")):
            assert_close(ours, theirs, arrays)
