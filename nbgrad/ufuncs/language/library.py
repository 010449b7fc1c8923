"""The functions and attributes that a kernel can use."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nbgrad.core import dtypes
from nbgrad.core.dtypes import int64
from nbgrad.kernels.expr import call
from nbgrad.kernels.routines.terms import term
from nbgrad.primitives import arithmetic, logic, piecewise, special, transcendental
from nbgrad.primitives.define import INT_TO_FLOAT
from nbgrad.primitives.define import pointwise as operator_of
from nbgrad.ufuncs.language import arrays, prelude, scalars
from nbgrad.ufuncs.language.builder import Builder, plain
from nbgrad.ufuncs.language.scalars import binary, costly, either, unary
from nbgrad.ufuncs.language.values import Array, Items, describe, is_scalar

type Function = Callable[..., Any]  # takes the builder first
_MASKS = {"uint16": 2**16 - 1, "uint32": 2**32 - 1}  # no tensor has these, but an int64 holds them


@operator_of(promote=INT_TO_FLOAT, derivative=[lambda g, x, out: g * out * special.digamma(x)])
def gamma(x: Any) -> Any:
    return call("tgamma", x)


def dtype_named(builder: Builder, name: Any) -> dtypes.dtype:
    """``float`` is the kernel's own, so that float32 stays float32."""
    if name is float:
        return builder.floats
    is_numbas = type(name).__module__.startswith("numba.")
    found = name if isinstance(name, dtypes.dtype) else None
    found = found or dtypes.FROM_NUMPY.get(np.dtype(str(name) if is_numbas else name))
    if found is None or found.is_complex or found.computed_as is not found:
        builder.refuse(f"a kernel has no dtype {name}: use float32, float64, int64 or bool")
    return found


def conversion(name: Any) -> Function:
    def convert(builder: Builder, x: Any) -> Any:
        if isinstance(x, str) and x.lower().lstrip("+-") in ("inf", "infinity", "nan"):
            x = float(x)
        if (mask := _MASKS.get(getattr(name, "__name__", str(name)))) is not None:
            return binary(builder, operator.and_, scalars.converted(builder, x, int64), mask)
        return scalars.converted(builder, x, dtype_named(builder, name))

    return convert


def pointwise(function: Any) -> Function:
    """One of nbgrad's operators, which keeps integers as they are if it would on tensors."""
    definition = function.definition

    def apply(builder: Builder, *values: Any) -> Any:
        if len(values) != len(definition.operands):
            raise TypeError(f"it takes {len(definition.operands)} arguments")
        if definition.promote is INT_TO_FLOAT or dtypes.INTEGER not in definition.kinds:
            return costly(function)(builder, *values)
        return plain(function(*builder.alike(values, int64)))

    return apply


def _range(builder: Builder, *bounds: Any) -> Items:
    whole = {1: (0, *bounds, 1), 2: (*bounds, 1)}.get(len(bounds), bounds)
    return arrays.items_of_range(builder, *whole)


def _enumerate(builder: Builder, iterable: Any, start: Any = 0) -> Items:
    items = arrays.items_of(builder, iterable)

    def at(position: Any) -> Any:
        return binary(builder, operator.add, position, start), items.at(position)

    return Items(items.count, at, (items,), items.is_tuple, is_iterator=True)


def _zip(builder: Builder, first: Any, *others: Any) -> Items:
    every = tuple(arrays.items_of(builder, each) for each in (first, *others))
    count = every[0].count
    for each in every[1:]:
        count = either(builder, builder.less(each.count, count), each.count, count)
    is_tuple = all(each.is_tuple for each in every)
    return Items(
        count, lambda at: tuple(each.at(at) for each in every), every, is_tuple, is_iterator=True
    )


def _reversed(builder: Builder, iterable: Any) -> Items:
    items = arrays.items_of(builder, iterable)
    last = binary(builder, operator.sub, items.count, 1)
    return Items(
        items.count,
        lambda at: items.at(binary(builder, operator.sub, last, at)),
        (items,),
        items.is_tuple,
        is_iterator=True,
    )


def _length(builder: Builder, value: Any) -> Any:
    if is_scalar(value):
        builder.refuse("a number has no len(): give this argument a dimension in the layout")
    count = arrays.items_of(builder, value).count
    return either(builder, builder.less(count, 0), 0, count)


def unpacked(builder: Builder, value: Any, count: int | None = None) -> tuple[Any, ...]:
    items = arrays.items_of(builder, value)
    if count is None and not isinstance(items.count, int):
        builder.refuse("the length of a tuple must be a constant: use a local array")
    if count is not None:
        differs = binary(builder, operator.ne, items.count, count)
        if differs is True:
            builder.refuse(f"cannot unpack {describe(value)} into {count} variables")
        builder.check(
            differs, ValueError, f"expected {count} values to unpack, got ", items.count, ""
        )
    return tuple(items.at(at) for at in range(items.count if count is None else count))


def _extreme(choose: Any) -> Function:
    def extreme(builder: Builder, first: Any, *others: Any) -> Any:
        items = (first, *others) if others else first
        return builder.frames[-1].call(prelude.extreme, items, choose)

    return extreme


def _full(builder: Builder, shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    found = builder.common([fill_value]) if dtype is None else dtype_named(builder, dtype)
    return arrays.allocate(builder, shape, fill_value, found)


def _array(builder: Builder, source: Any, dtype: Any = None) -> Array:
    elements = [
        builder.cast(0, builder.dtype_of(each)) if isinstance(each, Array) else each
        for each in arrays.flattened(source)
    ]
    found = builder.common(elements) if dtype is None else dtype_named(builder, dtype)
    return arrays.copy_of(builder, source, found)


def _limits(kind: Any) -> Function:
    """`np.finfo` or `np.iinfo`."""

    def limits(builder: Builder, name: Any) -> Any:
        dtype = dtype_named(builder, name)
        if dtype is dtypes.bool_ or dtype.is_floating_point != (kind is np.finfo):
            raise TypeError(f"it does not describe {dtype.name}")
        return kind(dtype.numpy)

    return limits


def _reciprocal(builder: Builder, x: Any) -> Any:
    if not builder.common([x]).is_floating_point:
        builder.refuse("NumPy rounds the reciprocal of an integer to zero: write 1 / x")
    return binary(builder, operator.truediv, 1, x)


def _sign(builder: Builder, x: Any) -> Any:
    """NumPy's keeps a NaN, where a tensor's gives zero."""
    (x,) = builder.alike([x], int64)
    return either(builder, x != x, x, pointwise(arithmetic.sign)(builder, x))


def _nan_to_num(
    builder: Builder, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    (x,) = builder.alike([x])
    if not x.dtype.is_floating_point:
        return x
    largest = float(np.finfo(x.dtype.numpy).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    for is_replaced, value in ((x != x, nan), (x == math.inf, high), (x == -math.inf, low)):
        x = either(builder, is_replaced, value, x)
    return x


def _clip(builder: Builder, x: Any, a_min: Any, a_max: Any) -> Any:
    for bound, clamp in ((a_min, piecewise.clamp_min), (a_max, piecewise.clamp_max)):
        x = x if bound is None else pointwise(clamp)(builder, x, bound)
    return x


def _operator(function: Any) -> Function:
    apply: Any = unary if function in (operator.neg, operator.pos, operator.invert, abs) else binary
    return lambda builder, *values: apply(builder, function, *values)


def _table() -> dict[Any, Function]:
    table: dict[Any, Function] = {
        range: _range,
        enumerate: _enumerate,
        zip: _zip,
        reversed: _reversed,
        len: _length,
        tuple: unpacked,
        slice: lambda builder, *bounds: slice(*bounds),
        bool: lambda builder, x: plain(builder.truth(x)),
        **dict.fromkeys(
            (divmod, np.divmod), lambda b, x, y: tuple(map(plain, scalars.divided(b, x, y)))
        ),
        min: _extreme(prelude.smaller),
        max: _extreme(prelude.larger),
        pow: _operator(operator.pow),
        np.where: either,
        np.clip: _clip,
        np.sign: _sign,
        np.reciprocal: _reciprocal,
        np.nan_to_num: _nan_to_num,
        np.finfo: _limits(np.finfo),
        np.iinfo: _limits(np.iinfo),
        np.full: _full,
        np.array: _array,
        **dict.fromkeys((abs, np.abs), _operator(abs)),
        **dict.fromkeys(
            (math.sqrt, np.sqrt), lambda b, x: term(arithmetic.sqrt(*scalars.floats(b, x)))
        ),
        **dict.fromkeys((np.rint, np.round), pointwise(piecewise.round_even)),
        math.gamma: pointwise(gamma),
        math.fmod: costly(arithmetic.fmod),
    }
    integers = np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32
    for kind in (int, float, np.float32, np.float64, np.bool_, *integers):
        table[kind] = conversion(kind)
    spellings = (
        "add:add subtract:sub multiply:mul divide:truediv floor_divide:floordiv remainder:mod "
        "power:pow negative:neg positive:pos invert:invert less:lt less_equal:le greater:gt "
        "greater_equal:ge equal:eq not_equal:ne bitwise_and:and_ bitwise_or:or_ bitwise_xor:xor "
        "left_shift:lshift right_shift:rshift"
    )
    for numpys, pythons in (each.split(":") for each in spellings.split()):
        function = getattr(operator, pythons)
        table[getattr(np, numpys)] = table[function] = _operator(function)
    for module in (arithmetic, logic, piecewise, special, transcendental):
        for name, function in vars(module).items():
            for library in (math, np) if hasattr(function, "primitive") else ():
                theirs = getattr(library, name, None)
                if theirs not in (None, math.remainder, *prelude.FUNCTIONS):
                    table.setdefault(theirs, pointwise(function))
    return table


FUNCTIONS = _table()
_FOLDS = "sum", "prod", "mean", "min", "max", "argmin", "argmax", "any", "all"
_METHODS = {name: getattr(np, name) for name in (*_FOLDS, "copy", "dot")}


def attribute(builder: Builder, array: Any, name: str) -> Any:
    """Of an array, or of a tuple that is taken as one."""
    match name:
        case "shape":
            return arrays.shape_of(builder, array)
        case "dtype" if isinstance(array, Array):
            return builder.dtype_of(array)
        case "ndim":
            return len(arrays.shape_of(builder, array))
        case "size":
            return arrays.size_of(builder, array)
        case "flat":
            return arrays.elements_of(builder, array)
        case "T" if isinstance(array, Array):
            return array.but(
                axes=array.axes[::-1], steps=array.steps[::-1], shape=array.shape[::-1]
            )
        case "fill":
            return functools.partial(operator.setitem, array, slice(None))
    if name not in _METHODS:
        builder.refuse(f"{describe(array)} has no attribute {name!r} in a kernel: write a loop")
    return functools.partial(_METHODS[name], array)
