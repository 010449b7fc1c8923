"""Bind a GPU's kernels to functions that Python calls with arrays and numbers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from nbgrad.backends import launch
from nbgrad.backends.base import Call, Launch
from nbgrad.backends.cuda.gpu import Gpu
from nbgrad.backends.cuda.memory import Storage
from nbgrad.core.dtypes import FROM_NUMPY, bfloat16, int64
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.cpu import jit
from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cpu.grid import Grid, Stage, single_call
from nbgrad.kernels.cuda import jobs, sort
from nbgrad.kernels.cuda.program import Program
from nbgrad.kernels.cuda.schedule import Step, schedule
from nbgrad.kernels.loop import Loop
from nbgrad.kernels.routines.jobs import Job, addressing

LAUNCH_NS = 3000


@functools.cache
def host_kernel(name: str) -> int:
    def define() -> Any:
        from nbgrad.kernels.cpu import enqueue

        return getattr(enqueue, name)

    return jit.address(f"enqueue {name}", define)


def call_header(gpu: Gpu, function: int) -> list[int]:
    handles, is_default = gpu.handles, gpu.where.index == 0
    return [function, handles.context, handles.get_context, handles.set_context, is_default]


@functools.lru_cache(maxsize=8192)
def _loaded(gpu: Gpu, program: Program) -> int:
    return gpu.load(program)


def _grid(
    gpu: Gpu, program: Program, blocks: int, passings: Sequence[Any], operands: int, can_fail: bool
) -> Grid:
    if len(passings) > t.MAX_PARAMETERS:
        raise RuntimeError(f"a CUDA kernel takes at most {t.MAX_PARAMETERS} sizes and strides")
    handles = gpu.handles
    table = call_header(gpu, handles.launch)
    table += [_loaded(gpu, program), blocks, program.threads, handles.stream]
    table += [handles.synchronize, handles.flags if can_fail else 0, len(passings)]
    table += [word for passing in passings for word in passing]
    # A kernel that can fail is waited for, and other threads may as well run meanwhile.
    nanoseconds = math.inf if can_fail else LAUNCH_NS
    return single_call(host_kernel("launch_kernel"), operands, table, nanoseconds)


def stage_of(gpu: Gpu, step: Step) -> Stage:
    frame, job, operands, scratch = step
    body = frame.kernel.body
    passings = [(way, at, d if isinstance(d, int) else d(job)) for way, at, d in frame.passings]
    grid = _grid(gpu, frame.program, job.blocks, passings, len(operands), body.can_fail)
    used = {passing.operand for passing in frame.passings} | body.used
    return Stage(grid, operands, used, body.written, scratch)


def job_stage(gpu: Gpu, job: Job) -> Stage:
    workers = job.arrangement.workers
    pattern, sizes, operands, scratch = addressing(job, workers)
    sizes["workers"] = workers
    kernel = jobs.kernel_of(pattern, operands, gpu.geometry)
    passings = [
        (way, at, sizes[d] if way == t.AS_CONSTANT else d) for way, at, d in kernel.passings
    ]
    blocks = -(-workers // kernel.program.threads)
    grid = _grid(gpu, kernel.program, blocks, passings, len(operands), bool(job.routine.faults))
    return Stage(grid, operands, (), (), scratch)


def stages(gpu: Gpu, loop: Loop, argument_count: int) -> list[Stage]:
    return [stage_of(gpu, step) for step in schedule(loop, argument_count, gpu.geometry)]


@functools.lru_cache(maxsize=256)
def _sorter(gpu: Gpu, dtype: DType, rows: int, length: int) -> tuple[Launch, Launch, Launch]:
    def bind(steps: list[Stage], argument_count: int, dtype: DType) -> Launch:
        prototype = launch.flat_prototype(rows * length, dtype, gpu.where)
        call = Call(argument_count, prototype, device=gpu.where)
        return launch.bind_stages(steps, call, gpu.memory, None)

    return (
        bind(stages(gpu, sort.itemise(dtype, rows, length), 1), 1, sort.ITEM),
        bind([stage_of(gpu, sort.merging(rows, length, gpu.geometry))], 3, sort.ITEM),
        bind(stages(gpu, sort.positions(rows * length), 1), 1, int64),
    )


def argsort_rows(storage: Storage, rows: int, length: int) -> Storage:
    gpu, dtype = storage.heap.gpu, FROM_NUMPY.get(storage.dtype, bfloat16)
    if not rows * length:
        return gpu.heap.allocator(0, int64.numpy)()
    itemise, merge, positions = _sorter(gpu, dtype, rows, length)
    items = itemise(launch.flat_prototype(rows * length, dtype, gpu.where)._over(storage))
    for numbers in sort.passes(length):
        items = merge(items, *numbers)
    return positions(items)._storage
