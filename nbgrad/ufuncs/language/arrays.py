"""Indexing, views and local arrays."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from nbgrad.core.dtypes import bool_, int64, uint8
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.routines.statements import Buffer, Load, Reserve, Store, read
from nbgrad.kernels.routines.terms import TRUE, Term, at_least_zero, given, is_static, size, term
from nbgrad.ufuncs.language.builder import Builder, DeadEnd, KernelError, plain
from nbgrad.ufuncs.language.constants import LARGEST_TABLE
from nbgrad.ufuncs.language.scalars import binary, converted, divided, either
from nbgrad.ufuncs.language.values import (
    Array,
    Items,
    Listed,
    Memory,
    Table,
    arrays_in,
    describe,
    is_scalar,
    like,
)


class OutgrownError(RuntimeError):
    """A local array needs more room than was measured for it."""


def stored_as(dtype: DType) -> DType:
    return uint8 if dtype is bool_ else dtype


def whole(memory: Memory, shape: Sequence[Any] | None = None) -> Array:
    shape = tuple(map(plain, memory.buffer.shape)) if shape is None else tuple(shape)
    rank = len(shape)
    return Array((memory,), memory.serial, (0,) * rank, tuple(range(rank)), (1,) * rank, shape)


def one_element(memory: Memory) -> Array:
    """A scalar output, which is written as ``out[0]``."""
    return Array((memory,), memory.serial, (), (None,), (0,), (1,))


def _position(builder: Builder, index: Any, extent: Any, *message: Any) -> tuple[Expr, Expr]:
    """An index from the start, and whether it is out of range."""
    index, extent = builder.integer(index, "an index"), builder.cast(extent, int64)
    is_negative = builder.less(index, 0)
    is_outside = ~builder.less(index, extent) | is_negative & builder.less(index, -extent)
    builder.check(is_outside, IndexError, *message)
    return select(is_negative, index + extent, index), is_outside


def count_of_range(builder: Builder, start: Any, stop: Any, step: Any) -> Any:
    """It is negative for some empty ranges."""
    start, stop, step = (builder.integer(each, "a bound or a step") for each in (start, stop, step))
    builder.check(step == 0, ValueError, "the step of a range or a slice must not be zero")
    stride = select(step < 0, -step, select(step == 0, 1, step))
    distance = select(step < 0, start - stop, stop - start)
    return plain((distance + (stride - 1)).quotient(select(stride < 1, 1, stride)))


def items_of_range(builder: Builder, start: Any, stop: Any, step: Any) -> Items:
    return Items(
        count_of_range(builder, start, stop, step),
        lambda at: binary(builder, operator.add, start, binary(builder, operator.mul, at, step)),
    )


def _sliced(builder: Builder, piece: slice, extent: Any) -> tuple[Any, Any, Any]:
    """The start, step and length of a slice."""
    step, extent = 1 if piece.step is None else piece.step, builder.cast(extent, int64)
    if not isinstance(step, int):
        builder.refuse("the step of a slice must be a constant: loop over a range instead")
    low, high = (builder.cast(-1, int64), extent - 1) if step < 0 else (extent * 0, extent)

    def bound(index: Any, default: Expr) -> Expr:
        if index is None:
            return default
        index = builder.integer(index, "a bound of a slice")
        index = select(builder.less(index, 0), index + extent, index)
        return select(builder.less(index, low), low, select(builder.less(high, index), high, index))

    start = bound(piece.start, high if step < 0 else low)
    stop = bound(piece.stop, low if step < 0 else high)
    count = builder.cast(count_of_range(builder, start, stop, step), int64)
    return start, step, plain(select(builder.less(count, 0), 0, count))


def _indices(builder: Builder, index: Any) -> list[Any]:
    """One for each axis. NumPy would take a list as several for one axis, and a bool as a mask."""
    if isinstance(index, (Listed, Table)):
        builder.refuse(f"an index cannot be {describe(index)}: loop over its items")
    indices = list(index) if isinstance(index, tuple) else [index]
    if any(is_scalar(each) and builder.common([each]) is bool_ for each in indices):
        # Not refused at once: it may be from an output that a later store makes an integer.
        builder.check(True, KernelError, "an index must be an integer, not a bool: write int(...)")
    return indices


def view(builder: Builder, array: Array, index: Any) -> Array:
    indices = _indices(builder, index)
    if any(each is ... for each in indices):
        at = next(i for i, each in enumerate(indices) if each is ...)
        indices[at : at + 1] = [slice(None)] * (len(array.shape) + 1 - len(indices))
    if array.axes == (None,) and (index is ... or not indices):
        indices = [0]
    if len(indices) > len(array.shape):
        builder.refuse(f"too many indices for {array.name}, which is {describe(array)}")
    indices += [slice(None)] * (len(array.shape) - len(indices))
    starts, kept, is_valid = list(array.starts), [], builder.truth(array.is_valid)
    uses_of_guard = builder.uses_of_guard
    for dim, (each, axis, step, extent) in enumerate(
        zip(indices, array.axes, array.steps, array.shape)
    ):
        if isinstance(each, slice):
            first, stride, length = _sliced(builder, each, extent)
            kept.append((axis, binary(builder, operator.mul, step, stride), length))
        else:
            where = f" is out of bounds for axis {dim} of {array.name} with size "
            first, is_outside = _position(builder, each, extent, "index ", each, where, extent, "")
            is_valid = builder.logic(is_valid & ~is_outside)
        if axis is not None:
            starts[axis] = plain(first * step + starts[axis])
    axes, steps, shape = (tuple(each[i] for each in kept) for i in range(3))
    if builder.uses_of_guard != uses_of_guard:  # a read of it may be moved out of this branch
        is_valid = builder.logic(is_valid & builder.guard)
    return Array(array.choices, array.which, tuple(starts), axes, steps, shape, plain(is_valid))


def _places(builder: Builder, element: Array) -> list[tuple[Memory, Term, Any]]:
    indices = tuple(builder.cast(each, int64) for each in element.starts)
    which, guard = builder.cast(element.which, int64), builder.guard & element.is_valid
    if len(element.choices) == 1:
        return [(element.choices[0], builder.logic(guard), indices)]
    return [
        (each, builder.logic(guard & (which == each.serial)), indices) for each in element.choices
    ]


def getitem(builder: Builder, array: Array, index: Any) -> Any:
    element = view(builder, array, index)
    if element.shape:
        return element
    value: Any = None
    for memory, guard, indices in _places(builder, element):
        if memory.is_input:
            found = read(memory.buffer, indices, guard)
        else:
            found = given(memory.buffer.dtype)
            builder.block.append(Load(guard, memory.buffer, indices, found))
        value = found if value is None else select(element.which == memory.serial, found, value)
    return converted(builder, value, array.dtype)


def setitem(builder: Builder, array: Array, index: Any, value: Any) -> None:
    for memory in array.choices:
        if memory.is_input:
            builder.refuse(
                f"{memory.name} is an input, which a kernel cannot write to: "
                f"write to an output, or to a copy made with {memory.name}.copy()"
            )
    target = view(builder, array, index)
    if target.shape:
        _assign(builder, target, value)
        return
    for memory, guard, indices in _places(builder, target):
        builder.on_store(memory, builder.common([value]))
        stored = builder.cast(value, memory.dtype).cast(memory.buffer.dtype)
        builder.block.append(Store(guard, memory.buffer, indices, stored))


def shape_of(builder: Builder, value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        shapes = {shape_of(builder, each) for each in value}
        if len(shapes) > 1:
            builder.refuse("the items of this sequence must all have one shape")
        return len(value), *(shapes.pop() if shapes else ())
    return value.shape if isinstance(value, Array) else ()


def _assign(builder: Builder, target: Array, source: Any) -> None:
    if any(set(each.choices) & set(target.choices) for each in arrays_in(source)):
        source = copy_of(builder, source, target.dtype)  # the two may overlap
    shape = shape_of(builder, source)
    if len(shape) > len(target.shape):
        builder.refuse(f"cannot assign {describe(source)} to {describe(target)}")
    skipped = len(target.shape) - len(shape)
    for given_size, wanted in zip(shape, target.shape[skipped:]):
        differs = builder.less(given_size, wanted) | builder.less(wanted, given_size)
        builder.check(differs, ValueError, "cannot assign ", given_size, " values to ", wanted, "")

    def copy(*index: Any) -> None:
        value = source
        for each in index[skipped:]:
            value = (getitem if isinstance(value, Array) else tuple_item)(builder, value, each)
        setitem(builder, target, index, value)

    builder.for_each(target.shape, copy)


def copy_of(builder: Builder, source: Any, dtype: DType) -> Array:
    return allocate(builder, shape_of(builder, source), source, dtype)


def _memory_for(builder: Builder, shape: Sequence[Term], dtype: DType, number: int) -> Memory:
    key = *builder.path, dtype, number, *(each if is_static(each) else None for each in shape)
    if key not in builder.allocations:
        serial = next(builder.serials)
        extents = (
            at_least_zero(n) if is_static(n) else size(("extent", serial, axis))
            for axis, n in enumerate(shape)
        )
        buffer = Buffer(stored_as(dtype), tuple(extents))
        builder.allocations[key] = Memory(buffer, dtype, "a local array", serial)
    return builder.allocations[key]


def allocate(builder: Builder, shape: Any, value: Any, dtype: DType) -> Array:
    """A local array. One that a loop made at this place before may still be in use."""
    if not builder.has_arrays:
        builder.refuse("vectorize has no arrays: use a tuple, or guvectorize with a layout of ()")
    shape = [builder.integer(n, "a size") for n in (shape if isinstance(shape, tuple) else [shape])]
    if not shape:
        builder.refuse("a local array needs a dimension: use a plain variable for one number")
    for extent in shape:
        builder.check(builder.less(extent, 0), ValueError, "an array cannot have size ", extent, "")
    first = _memory_for(builder, shape, dtype, 0)
    held = (a for frame in builder.frames for each in frame.held() for a in arrays_in(each))
    in_use = list(dict.fromkeys(builder.cast(a.which, int64) for a in held if first in a.choices))
    choices = tuple(_memory_for(builder, shape, dtype, i) for i in range(len(in_use) + 1))
    which: Any = choices[-1].serial
    for memory in choices[-2::-1]:
        is_free = TRUE
        for other in in_use:
            is_free = term(is_free & (other != memory.serial))
        which = either(builder, is_free, memory.serial, which)
    for memory in choices:
        if not all(map(is_static, shape)):
            builder.block.append(Reserve(builder.guard, memory.buffer, tuple(shape)))
            for extent, room in zip(shape, memory.buffer.shape):
                message = "the size of a local array changed while the kernel ran"
                builder.check(not is_static(extent) and room < extent, OutgrownError, message)
    array = whole(first, map(plain, shape)).but(choices=choices, which=which)  # type: ignore[arg-type]
    _assign(builder, array, value)
    return array


def _check_length(builder: Builder, items: tuple[Any, ...]) -> None:
    if len(items) > LARGEST_TABLE:  # each item would become code
        builder.refuse(f"{describe(items)} is longer than {LARGEST_TABLE}: pass it as a tensor")


def tuple_item(builder: Builder, items: tuple[Any, ...], index: Any) -> Any:
    if isinstance(index, slice):
        bounds = index.start, index.stop, index.step
        if index.step == 0 or not all(n is None or isinstance(n, int) for n in bounds):
            builder.refuse(f"a slice of {describe(items)} needs constant integers: write a loop")
        return like(items, items[index])
    position, is_outside = map(
        plain, _position(builder, index, len(items), "tuple index out of range")
    )
    if is_outside is True or not items:
        raise DeadEnd
    if isinstance(position, int):
        return items[position]
    _check_length(builder, items)
    value = items[-1]
    for at in reversed(range(len(items) - 1)):
        value = either(builder, position == at, items[at], value)
    return value


def table_item(builder: Builder, table: Table, index: Any) -> Any:
    indices = _indices(builder, index)
    if len(indices) > len(table.shape):
        builder.refuse(f"too many indices for a constant array of shape {table.shape}")
    if not indices:
        return table
    found, rest = tuple_item(builder, table, indices[0]), tuple(indices[1:])
    if rest and isinstance(indices[0], slice):
        return Table(table_item(builder, row, rest) for row in found)
    return table_item(builder, found, rest) if rest else found


def items_of(builder: Builder, value: Any) -> Items:
    if isinstance(value, tuple):
        _check_length(builder, value)
        return Items(len(value), lambda at: tuple_item(builder, value, at), value, is_tuple=True)
    if isinstance(value, Array):
        return Items(value.shape[0], lambda at: getitem(builder, value, at), (value,))
    if isinstance(value, range):
        return items_of_range(builder, value.start, value.stop, value.step)
    if hasattr(value, "shape") or isinstance(value, list):
        builder.common([value])
    if not isinstance(value, Items):
        builder.refuse(f"cannot loop over {describe(value)}: use a range, an array or a tuple")
    return value


def size_of(builder: Builder, array: Any) -> Any:
    total = 1
    for extent in shape_of(builder, array):
        total = binary(builder, operator.mul, total, extent)
    return total


def flattened(value: Any) -> list[Any]:
    return [x for each in value for x in flattened(each)] if isinstance(value, tuple) else [value]


def elements_of(builder: Builder, array: Any) -> Items:
    if not isinstance(array, Array):
        return dataclasses.replace(items_of(builder, tuple(flattened(array))), is_iterator=True)

    def at(position: Any) -> Any:
        index: tuple[Any, ...] = ()
        for extent in array.shape[:0:-1]:
            position, rest = map(plain, divided(builder, position, extent))
            index = rest, *index
        return getitem(builder, array, (position, *index))

    return Items(size_of(builder, array), at, (array,), is_iterator=True)
