"""Bind a GPU's kernels to functions that Python calls with arrays and numbers."""

from __future__ import annotations

import functools
from typing import Any

from nbgrad.backends import launch
from nbgrad.backends.base import Call, Launch
from nbgrad.backends.cuda.discovery import gpu_at
from nbgrad.backends.cuda.gpu import Gpu
from nbgrad.backends.cuda.memory import Storage
from nbgrad.core.dtypes import FROM_NUMPY, bfloat16, int64
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.cpu import jit
from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cpu.grid import Axis, Stage, make_grid
from nbgrad.kernels.cuda import sort
from nbgrad.kernels.cuda.program import Program
from nbgrad.kernels.cuda.schedule import Step, schedule
from nbgrad.kernels.loop import Loop


@functools.cache
def host_kernel(name: str) -> int:
    def define() -> Any:
        from nbgrad.kernels.cpu import enqueue

        return getattr(enqueue, name)

    return jit.address(f"enqueue {name}", define)


def call_header(gpu: Gpu, function: int) -> list[int]:
    return [function, gpu.handles.context, gpu.handles.get_context, gpu.handles.set_context]


@functools.lru_cache(maxsize=8192)
def _loaded(gpu: Gpu, program: Program) -> int:
    return gpu.load(program)


def stage_of(gpu: Gpu, step: Step) -> Stage:
    frame, job, operands, scratch = step
    handles, body = gpu.handles, frame.kernel.body
    if len(frame.passings) > t.MAX_PARAMETERS:
        raise RuntimeError(f"a CUDA kernel takes at most {t.MAX_PARAMETERS} sizes and strides")
    table = call_header(gpu, handles.launch)
    table += [_loaded(gpu, frame.program), job.blocks, frame.program.threads, handles.stream]
    table += [handles.synchronize, handles.flags if body.can_fail else 0, len(frame.passings)]
    for way, operand, datum in frame.passings:
        table += [way, operand, datum if isinstance(datum, int) else datum(job)]
    whole = Axis(len(operands), (0,) * len(operands), tile=len(operands))
    grid = make_grid(host_kernel("launch_kernel"), [whole], 0, 0, 0, parameters=table)
    # A kernel that can fail is waited for, and other threads may as well run meanwhile.
    grid = grid._replace(releases_gil=body.can_fail)
    used = {passing.operand for passing in frame.passings} | body.used
    return Stage(grid, operands, used, body.written, scratch)


def compile_loop(loop: Loop, call: Call) -> Launch:
    gpu = gpu_at(call.device)
    stages = [stage_of(gpu, step) for step in schedule(loop, call.argument_count, gpu.geometry)]
    return launch.bind_stages(stages, call, gpu.memory, loop)


@functools.lru_cache(maxsize=256)
def _sorter(gpu: Gpu, dtype: DType, rows: int, length: int) -> tuple[Launch, Launch, Launch]:
    def call(argument_count: int, dtype: DType) -> Call:
        prototype = launch.flat_prototype(rows * length, dtype, gpu.where)
        return Call(argument_count, prototype, device=gpu.where)

    merging = stage_of(gpu, sort.merging(rows, length, gpu.geometry))
    return (
        compile_loop(sort.itemise(dtype, rows, length), call(1, sort.ITEM)),
        launch.bind(merging, call(3, sort.ITEM), gpu.memory),
        compile_loop(sort.positions(rows * length), call(1, int64)),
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
