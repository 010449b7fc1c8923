"""Bind a grid of tiles to a built-in function that Python calls with arrays and numbers.

For a GPU too: there the grid's kernel is a host function that queues the work.
"""

import abc
import ctypes
import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgrad.backends.base import Array, Backend, Call, Launch, Product
from nbgrad.core import layout
from nbgrad.core.devices import device
from nbgrad.core.dtypes import COMPLEX, FLOATING
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import spec_of
from nbgrad.kernels.cpu import jit, pool
from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cpu.grid import RELEASE_GIL_ABOVE_NS, Grid, Stage, empty_grid
from nbgrad.kernels.loop import NUMBER, POSITION, RESULT, Loop, Operand, filling
from nbgrad.kernels.routines.jobs import Arrangement, Job
from nbgrad.kernels.routines.statements import Routine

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
def _definition(name: str) -> int:
    """The address of the `PyMethodDef` of an entry point."""
    slots = _word_of(Array, "_storage"), _word_of(Array, "_offset")

    def define() -> Any:
        from nbgrad.kernels.cpu import entry

        return entry.define(*slots) if name == "launch" else entry.switch

    code = jit.address(f"{name} {slots}", define, c_convention=True)
    definition = pool.permanent_words(5)
    text = ctypes.addressof(definition) + 4 * 8
    ctypes.memmove(text, b"launch", 6)
    definition[:4] = [text, code, _METH_FASTCALL, 0]
    return ctypes.addressof(definition)


@functools.cache
def _array_constructor() -> int:
    numpy_api = capsule_pointer(np._core._multiarray_umath._ARRAY_API)  # type: ignore[attr-defined]
    return ctypes.c_size_t.from_address(numpy_api + 8 * _NEW_FROM_DESCR).value


def switch(choices: list[Any]) -> Launch:
    """A function that calls ``choices[0]``, or ``choices[1]`` while ``choices[2]`` is set."""
    return _new_function(_definition("switch"), choices, None)


class Source(NamedTuple):
    """Where an operand's first element is, as its record in `tables`."""

    source: int = t.FROM_NOWHERE
    argument: int = 0  # or which of the new arrays
    itemsize: int = 0
    byte_offset: int = 0
    byte_span: int = 0  # for the check on overlap
    aliasing: int = t.MUST_BE_APART
    storage_class: int = 0


def number_source(argument: int, dtype: DType) -> Source:
    return Source(_NUMBER_SOURCES.get(dtype.kind, t.FROM_INT), argument)


class New(NamedTuple):
    """Storage that a launch allocates. With a prototype, it is returned as an array like that."""

    memory: Memory
    length: int
    dtype: DType
    prototype: Array | None = None


def native_function(
    grid: Grid,
    sources: Sequence[Source],
    news: Sequence[New],
    argument_count: int,
    on_failure: Launch,
    keep: object = None,
) -> Launch:
    """``on_failure`` is given the reason, then the arguments. Those with prototypes come first."""
    if max(len(sources), argument_count) > t.MAX_OPERANDS:
        raise RuntimeError(f"a launch takes at most {t.MAX_OPERANDS} operands, got {len(sources)}")
    table = [0] * t.LAUNCH_HEADER
    table[t.LAUNCH_GRID], table[t.LAUNCH_POOL] = grid.table.buffer_info()[0], pool.ADDRESS
    table[t.RELEASES_GIL] = grid.nanoseconds > RELEASE_GIL_ABOVE_NS
    table[t.ARGUMENT_COUNT], table[t.ON_FAILURE] = argument_count, id(on_failure)
    table[t.ARRAY_CLASS], table[t.NDARRAY_CLASS] = id(Array), id(np.ndarray)
    table[t.NEW_NDARRAY], table[t.NONE] = _array_constructor(), id(None)
    table[t.WRITES_ARGUMENT] = any(source.aliasing == t.IS_WRITTEN for source in sources)
    table[t.NEW_COUNT] = len(news)
    table[t.RETURNED] = sum(new.prototype is not None for new in news)
    for source in sources:
        table += source
    allocators = [new.memory.allocator(new.length, new.dtype.numpy) for new in news]
    for (_, length, dtype, prototype), allocator in zip(news, allocators):
        words = 0 if prototype is None else _slot_words(type(prototype))  # type: ignore[arg-type]
        table += [id(prototype), words, id(allocator) if allocator else 0, id(dtype.numpy), length]
    # The function owns this tuple, and so everything that the table points to.
    owner = (array("q", table).tobytes(), grid, on_failure, news, allocators, keep)
    return _new_function(_definition("launch"), owner, None)


def within(context: Callable[..., Any], launch: Launch) -> Launch:
    """``context(launch, *arguments)`` holds something while it makes the call."""
    return functools.partial(context, launch)


def source_of(operand: Operand, memory: Memory) -> Source:
    if operand.kind == POSITION:
        return Source(byte_offset=operand.offset)
    if operand.kind == NUMBER:
        return number_source(operand.argument, operand.dtype)
    size = operand.dtype.itemsize
    if operand.argument == RESULT:
        return Source(t.FROM_RESULT, 0, size, operand.offset * size)
    kind = id(np.ndarray if operand.on_host else memory.storage_class)
    return Source(t.FROM_ARRAY, operand.argument, size, operand.offset * size, storage_class=kind)


def is_in_step(operand: Operand, target: Operand, shape: layout.Shape) -> bool:
    """Whether, from one address, each element would be read just where it is written."""
    return (
        operand.dtype.itemsize == target.dtype.itemsize
        and not operand.reach
        and not target.reach
        and layout.same_addresses(shape, operand.strides, target.strides)
    )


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
    operands, prototype = stage.operands, call.prototype
    sources = [
        source_of(o, memory) if i in stage.used else Source() for i, o in enumerate(operands)
    ]
    news = []
    if prototype is not None:
        news.append(New(memory, prototype._spec.span, prototype._spec.dtype, prototype))
    elif loop is not None and stage.written:
        target = operands[min(stage.written)]
        for i, operand in enumerate(operands):
            span = (
                layout.span(loop.shape, operand.strides) + operand.reach
            ) * operand.dtype.itemsize
            aliasing = (
                t.MAY_COINCIDE if is_in_step(operand, target, loop.shape) else t.MUST_BE_APART
            )
            sources[i] = sources[i]._replace(
                byte_span=span, aliasing=t.IS_WRITTEN if i in stage.written else aliasing
            )
    fail = functools.partial(_fail, call, memory)
    launch = native_function(stage.grid, sources, news, call.argument_count, fail)
    return launch if stage.context is None else within(stage.context, launch)


class NativeBackend(Backend):
    """One whose work is a list of grids, so that `compile` can join many into one call."""

    @abc.abstractmethod
    def memory(self, where: device) -> Memory: ...

    @abc.abstractmethod
    def storage_at(self, address: int, length: int, dtype: DType, where: device) -> Any:
        """Storage over memory that something else owns."""

    @abc.abstractmethod
    def stages(self, loop: Loop, argument_count: int, where: device) -> list[Stage]: ...

    @abc.abstractmethod
    def product_stages(self, product: Product, argument_count: int, where: device) -> list[Stage]:
        """Empty if the product is to run as an ordinary reduction."""

    has_lanes = False  # whether a routine may use a `lane_number`

    def lanes_for(self, routine: Routine, elements: int, sizes: Any, varying: Any) -> int:
        """How many elements of a batch to take as one, given the inputs that differ among them."""
        return 1

    @abc.abstractmethod
    def arrange(
        self,
        routine: Routine,
        elements: int,
        sizes: Any,
        lanes: int,
        shared_bytes: int,
        where: device,
    ) -> Arrangement:
        """``shared_bytes`` are those of the results that several elements add to."""

    @abc.abstractmethod
    def job_stage(self, job: Job, where: device) -> Stage: ...

    def job_stages(self, job: Job, where: device) -> list[Stage]:
        stages = []
        for slot in sorted(job.shared):
            flat = job.operands[slot]._replace(strides=(1,), reach=0)
            zeroing = Loop(filling(flat.dtype), (job.operands[slot].reach + 1,), [flat])
            stages += self.stages(zeroing, len(job.operands), where)
        return [*stages, self.job_stage(job, where)] if math.prod(job.batch) else stages

    def compile(self, loop: Loop, call: Call) -> Launch:
        stages = self.stages(loop, call.argument_count, call.device)
        return bind_stages(stages, call, self.memory(call.device), loop)

    def compile_product(self, product: Product, call: Call) -> Launch | None:
        stages = self.product_stages(product, call.argument_count, call.device)
        return bind_stages(stages, call, self.memory(call.device), None) if stages else None
