"""Many grids, on any devices, as one native call."""

import ctypes
import functools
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

    def call(pointers_at: int) -> None:
        function(*pointers.from_address(pointers_at))

    pointers = ctypes.c_int64 * len(places)
    places = places or [Place(ABSOLUTE, 0)]  # a grid has at least one
    return Step(single_call(_kernel("call_python"), len(places), [id(call)], 0), places, keep=call)


@functools.cache
def _kernel(name: str) -> int:
    def define() -> Any:
        from nbgrad.kernels.cpu import driver, entry

        return driver.run_steps if name == "run_steps" else entry.call_python

    return jit.address(name, define)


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
    grid = single_call(
        _kernel("run_steps"), len(sources), table, sum(s.grid.nanoseconds for s in steps)
    )

    def fail(reason: int, *arguments: Any) -> Any:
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
