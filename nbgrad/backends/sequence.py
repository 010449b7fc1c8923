"""Many grids, on any devices, as one native call."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgrad.backends.base import Array, Launch
from nbgrad.backends.launch import NativeBackend, New, Source, native_function, source_of, within
from nbgrad.kernels.cpu import jit, pool
from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cpu.grid import Grid, single_call
from nbgrad.kernels.loop import POSITION, Operand
from nbgrad.kernels.routines.jobs import Job

ABSOLUTE = 0  # the first source, whose address is zero

# A tile kernel, in Numba's calling convention: the result and an exception come first.
_WORDS = ctypes.POINTER(ctypes.c_int64)
_Kernel = ctypes.CFUNCTYPE(ctypes.c_int, _WORDS, ctypes.c_void_p, _WORDS, *[ctypes.c_int64] * 3)
_raised = threading.local()


class Place(NamedTuple):
    source: int
    byte_offset: int


class Step(NamedTuple):
    grid: Grid
    places: Sequence[Place]
    context: Any = None
    keep: Any = None


def place_of(operand: Operand, places: Sequence[Place]) -> Place:
    if operand.kind == POSITION:
        return Place(ABSOLUTE, operand.offset)
    slot, offset = places[operand.argument]
    return Place(slot, offset + operand.offset * operand.dtype.itemsize)


def address_of(storage: Any) -> int:
    return int(storage.ctypes.data) if isinstance(storage, np.ndarray) else storage.address


def python_step(function: Callable[..., None], places: Sequence[Place]) -> Step:
    """A step that calls a function with the addresses of its places."""

    @_Kernel
    def kernel(result: Any, _: Any, pointers: Any, *tile: int) -> int:
        result[0] = t.PYTHON_FAILED
        try:
            function(*pointers[: len(places)])
            result[0] = 0
        except BaseException as error:  # it cannot pass through native code
            _raised.error = error
        return 0

    address = ctypes.cast(kernel, ctypes.c_void_p).value or 0
    return Step(single_call(address, len(places), (), 0), places, keep=kernel)


@functools.cache
def _run_steps() -> int:
    def define() -> Any:
        from nbgrad.kernels.cpu import driver

        return driver.run_steps

    return jit.address("run_steps", define)


def bind(
    steps: Sequence[Step],
    sources: Sequence[Source],
    news: Sequence[New],
    argument_count: int,
    on_failure: Launch,
    keep: object,
) -> Launch:
    table = [pool.ADDRESS, len(steps), max((len(step.places) for step in steps), default=0)]
    for step in steps:
        table.append(step.grid.table.buffer_info()[0])
        table += [word for place in step.places for word in place]
    grid = single_call(_run_steps(), len(sources), table, sum(s.grid.nanoseconds for s in steps))

    def fail(reason: int, *arguments: Any) -> Any:
        if reason == t.PYTHON_FAILED:
            raise vars(_raised).pop("error", KeyboardInterrupt())  # that alone can escape
        if reason > t.NOT_AN_ARRAY:
            from nbgrad.backends.cuda.discovery import available_gpus

            raise available_gpus()[0].error(reason)
        return on_failure(*arguments)

    launch = native_function(grid, sources, news, argument_count, fail, (steps, keep))
    for context in sorted({step.context for step in steps} - {None}, key=id):
        launch = within(context, launch)
    return launch


def bind_job(
    backend: NativeBackend, job: Job, results: Sequence[Array], on_failure: Launch
) -> Launch:
    """A function from the job's inputs to new arrays like ``results``: the one, or a tuple."""
    where = results[0]._spec.device
    memory, count = backend.memory(where), len(job.routine.inputs)
    news = [New(memory, each._spec.span, each._spec.dtype, each) for each in results]
    stages = backend.job_stages(job, where)
    news += [New(memory, *stage.scratch) for stage in stages if stage.scratch]
    sources = [Source(), *(source_of(each, memory) for each in job.operands[:count])]
    sources += [Source(t.FROM_RESULT, index) for index in range(len(news))]
    places = [Place(slot, 0) for slot in range(1, len(sources))]
    steps = [Step(each.grid, [place_of(o, places) for o in each.operands]) for each in stages]
    return bind(steps, sources, news, count, on_failure, None)
