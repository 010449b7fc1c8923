"""Choose the lanes and the tiles for a routine over a batch."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

from nbgrad.core.dtypes import int64
from nbgrad.kernels.cpu import jit, target
from nbgrad.kernels.cpu.grid import Axis, Stage, make_grid, wanted_tiles
from nbgrad.kernels.expr import Expr
from nbgrad.kernels.loop import position
from nbgrad.kernels.routines.jobs import (
    ELEMENT,
    WORKER,
    Arrangement,
    Job,
    Pattern,
    addressing,
    flattened,
    operations_in,
    private_bytes,
    sizes_in,
)
from nbgrad.kernels.routines.statements import Load, Repeat, Routine, influenced
from nbgrad.kernels.routines.terms import given, literal

OPERATIONS_PER_NS = 2
FEWEST_LANES = 4
# Each tile has its own private arrays and its own copy of a shared result. Past so many bytes of
# those there are only a few tiles, and past so many for one element there are no lanes.
SCRATCH_BYTES, FEW_TILES = 1 << 24, 16
_FIRST = given(int64)  # the element in the first lane


def lanes_for(
    routine: Routine, elements: int, sizes: Mapping[Any, int], varying: Collection[int]
) -> int:
    """More than one if all elements take the same course, and one alone would wait on itself.

    The inputs that are ``varying`` differ between elements.
    """
    if elements < FEWEST_LANES or private_bytes(routine, sizes) > SCRATCH_BYTES // FEW_TILES:
        return 1
    buffers = {routine.inputs[slot] for slot in varying}
    loaded = {each.result for each in routine.of_kind(Load)}
    differing = influenced(
        routine,
        lambda node: node in loaded or (node.op == "read" and node.detail in buffers),
        controls=True,
    )
    loops, floats = routine.of_kind(Repeat), [n for n in routine.nodes if n.dtype.is_floating_point]
    waits = loaded or any(node.op in ("call", "given") for node in floats)
    if not (floats and waits and differing.isdisjoint(loops)):
        return 1
    widths = [node.dtype.itemsize for node in floats if node.op not in ("read", "constant")]
    widest = target.VECTOR_BYTES // max(widths, default=8)
    return widest if elements >= 2 * widest else min(widest, FEWEST_LANES)


def _nanoseconds(routine: Routine, groups: int, sizes: Mapping[Any, int]) -> float:
    return groups * operations_in(routine, sizes) / OPERATIONS_PER_NS


def arrange(
    routine: Routine, elements: int, sizes: Mapping[Any, int], lanes: int, shared_bytes: int
) -> Arrangement:
    groups = -(-elements // lanes)
    nbytes = private_bytes(routine, sizes) * lanes + shared_bytes
    most = max(FEW_TILES, SCRATCH_BYTES // (nbytes + 1))
    tiles = max(1, min(groups, wanted_tiles(_nanoseconds(routine, groups, sizes)), most))
    return Arrangement(lanes, workers=tiles, copies=tiles)


@functools.lru_cache(maxsize=1024)
def _kernel(pattern: Pattern, lanes: int) -> tuple[int, list[Expr]]:
    def interleaving(is_tape: bool, length: Expr) -> tuple[Expr, Expr]:
        return (_FIRST if is_tape else WORKER * lanes) * length, literal(lanes)

    flat = flattened(pattern, interleaving).but(parameters=(ELEMENT, WORKER, _FIRST))
    sizes = sizes_in(flat)

    def define() -> Any:
        from nbgrad.kernels.cpu import batches

        return batches.define(flat, pattern, lanes, sizes)

    shape = f"{lanes} {len(pattern.strides)} {sorted(pattern.shared)} {pattern.interleaved}"
    return jit.address(f"routine {shape} {[each.detail for each in sizes]} {flat!r}", define), sizes


def stage_of(job: Job) -> Stage:
    (lanes, tiles, _), elements = job.arrangement, math.prod(job.batch)
    pattern, sizes, operands, scratch = addressing(job, lanes * tiles)
    address, wanted = _kernel(pattern, lanes)
    groups = -(-elements // lanes)
    grid = make_grid(
        address,
        [Axis(tiles, (*[0] * len(operands), 1))],
        0,
        0,
        _nanoseconds(job.routine, groups, sizes),
        parameters=[groups, tiles, elements, *(sizes[each.detail] for each in wanted)],
    )
    return Stage(grid, [*operands, position(())], (), (), scratch)
