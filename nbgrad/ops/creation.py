"""Factories.

All take the keywords of `finish`: ``dtype``, ``device``, ``requires_grad`` and so on.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.backends import resolve_device
from nbgrad.core import dtypes, formats
from nbgrad.core.devices import HOST, defaults
from nbgrad.core.dtypes import INTEGER, OF_NUMBER
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.layout import MAX_EXTENT, as_int, as_ints
from nbgrad.core.spec import BATCHED, SPARSE, Spec, spec_of
from nbgrad.graph.base import AnyTensor, allocate, check_tensor, zero_tensor
from nbgrad.graph.batching import batched_like
from nbgrad.graph.families.maps import convert
from nbgrad.graph.naming import named
from nbgrad.graph.out import deliver
from nbgrad.graph.plans import refuse_sparse
from nbgrad.ops import cuda_arrays, host
from nbgrad.ops.scalars import as_fill_value, as_number, as_real, in_kind_of
from nbgrad.primitives import generated

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

type Maker = Callable[[Spec], Tensor]


def shape_argument(sizes: tuple[Any, ...], keyword: Any, function: str) -> tuple[int, ...]:
    """A shape given as several ints, as one sequence, or by keyword."""
    if (keyword is None) == (not sizes):
        raise TypeError(f"{function}() needs a size, given either by position or by keyword")
    return as_ints(sizes[0] if len(sizes) == 1 else sizes or keyword, "size")


def finish(
    maker: Maker,
    shape: tuple[int, ...] | Spec,
    default_dtype: DType | None = None,
    default_device: Any = None,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: Any = None,
    out: Tensor | None = None,
) -> Tensor:
    """Make a tensor of a shape, or like a spec, under the keywords that every factory has."""
    if layout is not None and layout is not formats.strided:
        raise NotImplementedError(f"a factory cannot make the layout {layout!r}: use to_sparse()")
    if pin_memory:
        raise RuntimeError("pin_memory=True is not supported: copies to a GPU work without it")
    if out is not None:
        check_tensor(out, "factory", "out")
        default_dtype, default_device = out._spec.dtype, out._spec.device
    dtype = default_dtype if dtype is None else dtypes.as_dtype(dtype)
    device = default_device if device is None else device
    if isinstance(shape, Spec):
        spec = formats.spec_like(
            shape, dtype, None if device is None else resolve_device(device), memory_format
        )
    else:
        strides = None if memory_format is None else formats.strides_in_format(shape, memory_format)
        spec = spec_of(shape, strides, dtype or dtypes.get_default_dtype(), resolve_device(device))
    result = maker(spec) if out is None else deliver("factory", maker(spec), out)
    return result.requires_grad_(requires_grad) if requires_grad else result


def _following(maker: Maker, model: Tensor) -> Maker:
    """Under vmap, a tensor modelled on a sample is one per sample, so that it can be written to."""
    return (
        (lambda spec: batched_like(maker(spec), [model])) if model._spec.flags & BATCHED else maker
    )


def finish_like(maker: Maker, function: str, model: Tensor, **options: Any) -> Tensor:
    check_tensor(model, function)
    if model._spec.flags & SPARSE and options.get("layout") is not formats.strided:
        refuse_sparse(f"{function}()")
    return finish(_following(maker, model), model._spec, **options)


def _filled(value: Any) -> Maker:
    return lambda spec: convert(as_fill_value(value, spec.dtype, "full"), spec)


def _zeros(spec: Spec) -> Tensor:
    return convert(in_kind_of(0, spec.dtype), spec)


def _ones(spec: Spec) -> Tensor:
    return convert(in_kind_of(1, spec.dtype), spec)


def empty(*sizes: Any, size: Any = None, **options: Any) -> Tensor:
    """A tensor whose elements are not set."""
    return finish(allocate, shape_argument(sizes, size, "empty"), **options)


def zeros(*sizes: Any, size: Any = None, **options: Any) -> Tensor:
    """A tensor of zeros."""
    return finish(_zeros, shape_argument(sizes, size, "zeros"), **options)


def ones(*sizes: Any, size: Any = None, **options: Any) -> Tensor:
    """A tensor of ones."""
    return finish(_ones, shape_argument(sizes, size, "ones"), **options)


def full(size: Any, fill_value: Any, **options: Any) -> Tensor:
    """A tensor with one value throughout, by default of that number's dtype."""
    number = as_number(fill_value, "full(): fill_value")
    dtype = dtypes.default_of_kind(OF_NUMBER[type(number)].kind)
    return finish(_filled(number), as_ints(size, "full(): size"), dtype, **options)


def efficient_zeros(*sizes: Any, size: Any = None, **options: Any) -> Tensor:
    """A zero tensor: immutable zeros that take no memory, and that products and sums skip.

    >>> (nbgrad.efficient_zeros(2) * float("inf")).is_zerotensor()
    True
    """
    return finish(zero_tensor, shape_argument(sizes, size, "efficient_zeros"), **options)


def empty_like(input: Tensor, **options: Any) -> Tensor:
    """`empty`, with the shape, dtype, device and order in memory of ``input``."""
    return finish_like(allocate, "empty_like", input, **options)


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """`zeros`, with the shape, dtype, device and order in memory of ``input``."""
    return finish_like(_zeros, "zeros_like", input, **options)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    """`ones`, with the shape, dtype, device and order in memory of ``input``."""
    return finish_like(_ones, "ones_like", input, **options)


def full_like(input: Tensor, fill_value: Any, **options: Any) -> Tensor:
    """`full`, with the shape, dtype, device and order in memory of ``input``."""
    return finish_like(_filled(as_number(fill_value, "fill_value")), "full_like", input, **options)


def _new(maker: Maker, name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *sizes: Any, size: Any = None, **options: Any) -> Tensor:
        return finish(
            _following(maker, self),
            shape_argument(sizes, size, name),
            self.dtype,
            self.device,
            **options,
        )

    return named(method, name, f"`{name[4:]}`, with this tensor's dtype and device.")


new_empty = _new(allocate, "new_empty")
new_zeros = _new(_zeros, "new_zeros")
new_ones = _new(_ones, "new_ones")


def new_full(self: Tensor, size: Any, fill_value: Any, **options: Any) -> Tensor:
    """`full`, with this tensor's dtype and device."""
    maker = _following(_filled(as_number(fill_value, "fill_value")), self)
    return finish(maker, as_ints(size, "size"), self.dtype, self.device, **options)


def _destination(device: Any) -> Any:
    """Where an existing tensor goes: nowhere, unless a device is named or is the default."""
    has_default = defaults.blocks or defaults.chosen is not HOST
    return resolve_device(device) if has_default else device


def _shared_if_on_gpu(data: Any) -> Any:
    is_foreign = not isinstance(data, AnyTensor) and hasattr(data, "__cuda_array_interface__")
    return cuda_arrays.from_interface(data) if is_foreign else data


def tensor(
    data: Any,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A new tensor with a copy of ``data``: a number, an array, a tensor, or nested lists of those.

    >>> nbgrad.tensor([[1, 2], [3, 4.5]])
    tensor([[1.0000, 2.0000],
            [3.0000, 4.5000]])
    """
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    data = _shared_if_on_gpu(data)
    if isinstance(data, AnyTensor):
        made = data.detach().to(_destination(device), dtype, copy=True)
    else:
        made = host.from_data(data, dtype).to(resolve_device(device))
    return finish(lambda spec: made, made._spec, requires_grad=requires_grad, pin_memory=pin_memory)


def new_tensor(
    self: Tensor, data: Any, *, dtype: Any = None, device: Any = None, **options: Any
) -> Tensor:
    """`tensor`, with this tensor's dtype and device."""
    device = self.device if device is None else device
    return tensor(data, dtype=dtype or self.dtype, device=device, **options)


def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor that shares the memory of ``data``, and its history, where it can."""
    if isinstance(data, np.ndarray):
        data = host.shared_or_copied(data)
    data = _shared_if_on_gpu(data)
    if isinstance(data, AnyTensor):
        return data.to(_destination(device), dtype)
    return tensor(data, dtype=dtype, device=device)


def eye(n: int, m: int | None = None, **options: Any) -> Tensor:
    """A matrix with ones on its diagonal and zeros elsewhere."""

    def make(spec: Spec) -> Tensor:
        matrix = _zeros(spec)
        matrix.diagonal().fill_(1)
        return matrix

    return finish(make, (as_int(n, "n"), as_int(n if m is None else m, "m")), **options)


def arange(start: Any = None, end: Any = None, step: Any = 1, **options: Any) -> Tensor:
    """The numbers from ``start``, by default 0, up to but not including ``end``."""
    if end is None:
        start, end = 0, start
    bounds = [as_real(value, "arange(): each bound") for value in (start or 0, end, step)]
    is_whole = float not in map(type, bounds) and type(start) is not float
    out = options.get("out")
    dtype = options.get("dtype") or getattr(out, "dtype", None)
    dtype = dtypes.as_dtype(dtype or (int if is_whole else dtypes.get_default_dtype()))
    if not (dtype.kind == INTEGER or dtype.is_floating_point):
        raise NotImplementedError(f'"arange" is not implemented for {dtype}')
    start, end, step = bounds
    if not (math.isfinite(start) and math.isfinite(end)):
        raise RuntimeError(f"unsupported range: {start} -> {end}")
    if not abs(step) > 0:
        raise RuntimeError(f"step must be nonzero, but got {step}")
    if (end - start) * step < 0:
        raise RuntimeError(
            f"upper bound and lower bound inconsistent with step sign: {start}, {end}, {step}"
        )
    count = -((start - end) // step) if is_whole else (end - start) / step
    if count > MAX_EXTENT:
        raise RuntimeError(f"invalid size, possible overflow: {start} to {end} by {step}")
    kind = int if is_whole or dtype.kind == INTEGER else float
    if dtype is dtypes.int64 and not is_whole:
        if not int(step):
            raise ValueError(f"step must be nonzero, but {step} is zero as an integer")
        count = max(0, -((int(start) - int(end)) // int(step)))
    operands = kind(start), kind(step)
    return finish(
        lambda spec: generated.arange.primitive.call(operands, spec),
        (math.ceil(count),),
        dtype,
        **options,
    )


def linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    """``steps`` evenly spaced numbers from ``start`` to ``end``, both included."""
    for bound in (start, end):
        if isinstance(bound, AnyTensor) and bound._spec.ndim:
            raise RuntimeError(
                "linspace only supports 0-dimensional start and end tensors, got "
                f"{list(bound._spec.shape)}"
            )
    bounds = [as_number(bound, "linspace(): each bound") for bound in (start, end)]
    steps = as_int(steps, "steps")
    if steps < 0:
        raise RuntimeError(f"number of steps must be non-negative, but got {steps}")
    is_complex = complex in map(type, bounds)

    def make(spec: Spec) -> Tensor:
        if is_complex and not spec.dtype.is_complex:
            raise RuntimeError(f"linspace(): complex bounds cannot be cast to {spec.dtype}")
        kind = complex if is_complex else float
        ends = bounds if spec.dtype.kind > INTEGER else map(int, bounds)
        return generated.linspace.primitive.call((*map(kind, ends), steps - 1), spec)

    return finish(make, (steps,), dtypes.default_of_kind(dtypes.FLOATING + is_complex), **options)


def logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Any) -> Tensor:
    """``base`` to the powers that `linspace` gives."""
    is_complex = any(
        x.is_complex() if isinstance(x, AnyTensor) else isinstance(x, complex) for x in (start, end)
    )
    wide = dtypes.complex128 if is_complex else dtypes.float64

    def make(spec: Spec) -> Tensor:
        if is_complex and not spec.dtype.is_complex:
            raise RuntimeError(f"logspace(): complex bounds cannot be cast to {spec.dtype}")
        bounds = [x if spec.dtype.kind > INTEGER else int(x) for x in (start, end)]
        exponents = linspace(bounds[0], bounds[1], steps, dtype=wide, device=spec.device)
        return convert(float(as_real(base, "base")) ** exponents, spec)

    dtype = dtypes.default_of_kind(wide.kind)
    return finish(make, (as_int(steps, "steps"),), dtype, **options)


def scalar_tensor(s: Any, **options: Any) -> Tensor:
    """A 0-dim tensor, by default of the default dtype whatever the number."""
    return finish(_filled(as_number(s, "scalar_tensor(): s")), (), **options)


def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Any,
) -> Tensor:
    """``alpha - beta * cos`` over one turn, whose end is left out if the window is ``periodic``."""

    def make(spec: Spec) -> Tensor:
        if not spec.dtype.is_floating_point:
            raise RuntimeError(f"a window must have a floating point dtype, but got {spec.dtype}")
        if spec.numel < 2:
            return _ones(spec)
        steps = arange(spec.numel, dtype=spec.dtype.computed_as, device=spec.device)
        angles = steps * (math.tau / (spec.numel - (not periodic)))
        return convert(alpha - beta * angles.cos(), spec)

    return finish(make, (as_int(window_length, "window_length"),), **options)


def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """The `hamming_window` that starts from zero."""
    return hamming_window(window_length, periodic, 0.5, 0.5, **options)
