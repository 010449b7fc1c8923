"""Bind a grid of tiles to a built-in function that Python calls with arrays and numbers.

For a GPU too: there the grid's kernel is a host function that queues the work.
"""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgrad.backends.base import Array, Call, Launch
from nbgrad.core import layout
from nbgrad.core.devices import device
from nbgrad.core.dtypes import COMPLEX, FLOATING
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import spec_of
from nbgrad.kernels.cpu import jit, pool
from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cpu.grid import Stage, empty_grid
from nbgrad.kernels.loop import NUMBER, POSITION, RESULT, Loop, Operand

_METH_FASTCALL = 0x80
_NEW_FROM_DESCR = 94  # its place in NumPy's table of C functions, which is part of NumPy's ABI
_NUMBER_SOURCES = {FLOATING: t.FROM_FLOAT, COMPLEX: t.FROM_COMPLEX}

_new_function = pool.python_api(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


class Memory(NamedTuple):
    """Where a launch's arrays are."""

    storage_class: type  # ndarray, or a class whose first slot is an address
    # From a length and a dtype to a function that makes such storage; None leaves it to NumPy.
    allocator: Callable[[int, np.dtype[Any]], Callable[[], Any] | None]
    error: Callable[[int], BaseException] | None = None  # for a failure in the device's libraries


def capsule_pointer(capsule: object) -> int:
    name = pool.python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(capsule)
    get = pool.python_api(
        "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    )
    return int(get(capsule, name))


def _word_of(cls: type, slot: str) -> int:
    """Which word of an instance holds a slot."""
    probe: object = object.__new__(cls)
    marker = object()
    setattr(probe, slot, marker)
    words = (ctypes.c_size_t * (cls.__basicsize__ // 8)).from_address(id(probe))
    return list(words).index(id(marker))


@functools.cache
def _slot_words(cls: type) -> int:
    """The number of words in an instance, up to its last slot."""
    slots = (name for base in cls.__mro__ for name in vars(base).get("__slots__", ()))
    return 1 + max(_word_of(cls, name) for name in slots if not name.startswith("__"))


@functools.cache
def _runtime() -> tuple[int, int]:
    """The addresses of the entry point's `PyMethodDef` and of NumPy's array constructor."""
    slots = _word_of(Array, "_storage"), _word_of(Array, "_offset")

    def define() -> Any:
        from nbgrad.kernels.cpu import entry

        return entry.define(*slots)

    code = jit.address(f"launch {slots}", define, c_convention=True)
    definition = pool.permanent_words(5)
    name = ctypes.addressof(definition) + 4 * 8
    ctypes.memmove(name, b"launch", 6)
    definition[:4] = [name, code, _METH_FASTCALL, 0]
    numpy_api = capsule_pointer(np._core._multiarray_umath._ARRAY_API)  # type: ignore[attr-defined]
    constructor = ctypes.c_size_t.from_address(numpy_api + 8 * _NEW_FROM_DESCR).value
    return ctypes.addressof(definition), constructor


def _source(operand: Operand) -> list[int]:
    """The words of an operand's record that say where its first element is."""
    if operand.kind == POSITION:
        return [t.FROM_NOWHERE, 0, 0, operand.offset]
    if operand.kind == NUMBER:
        return [_NUMBER_SOURCES.get(operand.dtype.kind, t.FROM_INT), operand.argument, 0, 0]
    source = t.FROM_RESULT if operand.argument == RESULT else t.FROM_ARRAY
    size = operand.dtype.itemsize
    return [source, operand.argument, size, operand.offset * size]


def _aliasing(operand: Operand, target: Operand, shape: layout.Shape) -> int:
    in_step = (
        operand.dtype.itemsize == target.dtype.itemsize
        and not operand.reach
        and not target.reach
        and layout.same_addresses(shape, operand.strides, target.strides)
    )
    return t.MAY_COINCIDE if in_step else t.MUST_BE_APART


def _fail(call: Call, memory: Memory, reason: int, *arguments: Any) -> Any:
    if reason > t.NOT_AN_ARRAY and memory.error:
        raise memory.error(reason)
    handler = {t.CHECK_FAILED: call.on_failure, t.OVERLAP: call.on_overlap}.get(reason)
    if handler is None:
        kinds = ", ".join(type(argument).__name__ for argument in arguments)
        raise TypeError(f"a kernel needs tensors in the memory of {call.device}, but got ({kinds})")
    return handler(*arguments)


def bind_stages(stages: Sequence[Stage], call: Call, memory: Memory, loop: Loop | None) -> Launch:
    launches = []
    for extra, stage in enumerate(stages or [Stage(empty_grid(), (), (), ())]):
        staged = call._replace(argument_count=call.argument_count + extra)
        if stage.scratch:
            staged = staged._replace(prototype=flat_prototype(*stage.scratch, call.device))
        launches.append(bind(stage, staged, memory, loop))
    *earlier, last = launches
    if not earlier:
        return last

    def run_stages(*arguments: Any) -> Any:
        for stage in earlier:
            partials = stage(*arguments)
            if type(partials) is not Array:  # what `on_failure` returned
                return partials
            arguments += (partials,)
        return last(*arguments)

    return run_stages


def flat_prototype(length: int, dtype: DType, where: device) -> Array:
    prototype = Array()
    prototype._spec, prototype._offset = spec_of((length,), None, dtype, where), 0
    return prototype


def bind(stage: Stage, call: Call, memory: Memory, loop: Loop | None = None) -> Launch:
    """A launch with no prototype writes to an argument, and needs its ``loop`` to see overlap."""
    grid, operands, used, written, _ = stage
    if max(len(operands), call.argument_count) > t.MAX_OPERANDS:
        raise RuntimeError(f"a kernel takes at most {t.MAX_OPERANDS} operands, got {len(operands)}")
    definition, constructor = _runtime()
    prototype, fail = call.prototype, functools.partial(_fail, call, memory)
    header = [0] * t.LAUNCH_HEADER
    header[t.LAUNCH_GRID] = grid.table.buffer_info()[0]
    header[t.LAUNCH_POOL] = pool.ADDRESS
    header[t.RELEASES_GIL] = grid.releases_gil
    header[t.ARGUMENT_COUNT] = call.argument_count
    header[t.ARRAY_CLASS], header[t.NDARRAY_CLASS] = id(Array), id(np.ndarray)
    header[t.ON_FAILURE] = id(fail)
    header[t.PROTOTYPE] = id(prototype)
    header[t.WRITES_ARGUMENT] = prototype is None
    allocator = None
    if prototype is not None:
        length, dtype = prototype._spec.span, prototype._spec.dtype.numpy
        allocator = memory.allocator(length, dtype)
        header[t.PROTOTYPE_WORDS] = _slot_words(type(prototype))  # type: ignore[arg-type]
        header[t.ALLOCATOR] = id(allocator) if allocator else 0
        header[t.NEW_NDARRAY] = constructor
        header[t.RESULT_DTYPE], header[t.RESULT_LENGTH] = id(dtype), length
    for index, operand in enumerate(operands):
        record = _source(operand) if index in used else [t.FROM_NOWHERE, 0, 0, 0]
        reach = [0, t.MUST_BE_APART]
        if prototype is None and loop is not None:
            span = layout.span(loop.shape, operand.strides) + operand.reach
            target = operands[min(written)]
            aliasing = t.IS_WRITTEN if index in written else _aliasing(operand, target, loop.shape)
            reach = [span * operand.dtype.itemsize, aliasing]
        header += [*record, *reach, id(np.ndarray if operand.on_host else memory.storage_class)]
    # The function owns this tuple, and so everything that the table points to.
    owner = (array("q", header).tobytes(), grid, fail, allocator)
    return _new_function(definition, owner, None)
