"""Choose the kernels and the threads for a loop."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import int32, int64
from nbgrad.kernels.cuda import atomics, folds, maps
from nbgrad.kernels.cuda.frame import Frame, Geometry, Job, Kernel, ceil_div, log2_ceil
from nbgrad.kernels.cuda.program import WIDEST_ACCESS
from nbgrad.kernels.dims import Dim, as_loop, cut, in_memory, merged_dims, with_slots, work_of
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand, read, totals
from nbgrad.kernels.values import parts

NARROW_BELOW = 10**9  # elements and offsets, which leaves an int32 counter room to overshoot
UNROLLED_NODES = 1024  # the most operations to spell out for one turn of a thread's loop
STAGED_BYTES = 32  # per element, over all transposed operands, so that tiles fit in shared memory
IN_FLIGHT = 4  # separate accesses per thread, where vectors will not do
# Elements that a thread folds by itself. More would let float32 drift; fewer are not worth a team.
LONGEST_RUN, USUAL_RUN = 2048, 32


class Step(NamedTuple):
    """One launch. If ``scratch`` is set, its result goes to the later ones as one more argument."""

    frame: Frame
    job: Job
    operands: Sequence[Operand]
    scratch: tuple[int, DType] | None = None


frame_of = functools.lru_cache(maxsize=8192)(Frame)


def schedule(given: Loop, argument_count: int, geometry: Geometry) -> list[Step]:
    loop = work_of(given)
    if loop is None:
        return []
    plan = Plan(loop, geometry)
    if loop.body.fold is None:
        return [plan.map()]
    return plan.scan(argument_count) if loop.scans else plan.reduce(argument_count)


def _power_of_two(at_least: float) -> int:
    return 1 << log2_ceil(max(1, math.ceil(at_least)))


class Plan:
    def __init__(self, loop: Loop, geometry: Geometry, dims: list[Dim] | None = None) -> None:
        self.body, self.operands, self.geometry = loop.body, list(loop.operands), geometry
        self.in_memory = [i for i in in_memory(loop) if not loop.operands[i].on_host]
        self.dims = dims or merged_dims(loop) or [self._unit_dim()]
        self.elements = math.prod(loop.shape)
        self.loop, self.is_small = loop, self.elements <= geometry.small and not loop.recurs

    def _unit_dim(self, folded: bool = False) -> Dim:
        return Dim(1, (0,) * len(self.operands), folded)

    def _steps(self) -> tuple[tuple[int | None, ...], ...]:
        """Few strides are built in, so that a kernel serves many layouts."""
        moves = [
            i in self.in_memory or any(dim.strides[i] for dim in self.dims)
            for i in range(len(self.operands))
        ]
        steps = [tuple(None if each else 0 for each in moves)] * len(self.dims)
        if not self.is_small:
            steps[0] = tuple(
                stride if stride in (0, 1) else None for stride in self.dims[0].strides
            )
        return tuple(steps)

    def _index(self) -> DType:
        spans = (
            sum((dim.size - 1) * abs(dim.strides[i]) for dim in self.dims)
            for i in range(len(self.operands))
        )
        return int32 if max(self.elements, *spans) < NARROW_BELOW else int64

    def kernel(self, nest: Callable[[Frame], None], **choices: Any) -> Kernel:
        itemsizes = tuple(
            operand.dtype.itemsize if i in self.in_memory else 0
            for i, operand in enumerate(self.operands)
        )
        return Kernel(
            nest, self.body, self.geometry, self._index(), itemsizes, self._steps(), **choices
        )

    def step(self, kernel: Kernel, blocks: int, team: int = 1, spacing: int = 1) -> Step:
        job = Job(self.dims, min(blocks, self.geometry.most_blocks), team, spacing)
        return Step(frame_of(kernel), job, self.operands)

    def _unrolling(self, swept: int) -> tuple[int, int]:
        """The width and the depth of a sweep over so many of the first dimensions."""
        most = 1 << max(0, (UNROLLED_NODES // len(self.body.nodes)).bit_length() - 1)
        if self.is_small or any(node.op == "routine" for node in self.body.nodes):
            return 1, 1
        inner, *outer = self.dims
        moving = [i for i in self.in_memory if inner.strides[i]]
        widest = max((self.operands[i].dtype.itemsize for i in moving), default=WIDEST_ACCESS)
        width = min(WIDEST_ACCESS // widest, most)
        suits_vectors = (
            not self.body.displaced
            and (swept == 1 or inner.size % width == 0)
            and all(inner.strides[i] == 1 for i in moving)
            and all(dim.strides[i] % width == 0 for dim in outer for i in moving)
        )
        return (width, 1) if suits_vectors else (1, min(IN_FLIGHT, most))

    def _transposed(self) -> tuple[int, ...]:
        """The operands to stage, once the dimension that they run along is the second."""
        columns, shortest = self.dims[0], self.geometry.tile // 4
        if self.is_small or self.body.scatters or columns.size < shortest:
            return ()
        candidates = [
            i
            for i in self.in_memory
            if abs(columns.strides[i]) > 2 and i not in self.body.written | self.body.displaced
        ]
        for index, dim in enumerate(self.dims):
            found = [i for i in candidates if dim.strides[i] == 1]
            while sum(self.operands[i].dtype.itemsize for i in found) > STAGED_BYTES:
                found.pop()
            if found and dim.size >= shortest:
                self.dims.insert(1, self.dims.pop(index))
                return tuple(found)
        return ()

    def map(self) -> Step:
        if atomics.combines(self.body) and not atomics.are_separable(self.body):
            return self.step(self.kernel(maps.map_in_order), 1)
        if staged := self._transposed():
            kernel = self.kernel(maps.map_tiles, special=staged)
            tiles = [ceil_div(dim.size, maps.tile_side(kernel)) for dim in self.dims[:2]]
            return self.step(kernel, math.prod(tiles + [dim.size for dim in self.dims[2:]]))
        width, depth = self._unrolling(len(self.dims))
        kernel = self.kernel(maps.map_elements, width=width, depth=depth)
        return self.step(kernel, ceil_div(self.elements, self.geometry.threads * width * depth))

    def _arrange_fold(self) -> tuple[bool, int, int, int]:
        """Put the folded dimensions first. Tell whether one was innermost, how many they are,
        their length, and the number of results."""
        along = self.dims[0].folded
        folded, kept = (
            [dim for dim in self.dims if dim.folded is side] or [self._unit_dim(side)]
            for side in (True, False)
        )
        self.dims = [*folded, *kept]
        length = math.prod(dim.size for dim in folded)
        return along, len(folded), length, self.elements // length

    def _set_operands(self, changes: Mapping[int, Operand]) -> None:
        self.in_memory += [slot for slot in changes if slot not in self.in_memory]
        self.operands = list(with_slots(self.operands, changes))
        self.dims = [
            dim._replace(
                strides=with_slots(dim.strides, {s: o.strides[i] for s, o in changes.items()})
            )
            for i, dim in enumerate(self.dims)
        ]

    def _blocks(self, results: int, team: int) -> int:
        return ceil_div(results, self.geometry.threads // team) * self.dims[-1].size

    def reduce(self, argument_count: int) -> list[Step]:
        along, folded, length, results = self._arrange_fold()
        threads, warp, fill = self.geometry.threads, self.geometry.warp, self.geometry.fill
        width, depth = self._unrolling(folded)
        wanted = max(length / USUAL_RUN, min(fill / results, length / width / depth))
        if along:  # at least a sector of memory between them
            team = min(threads, _power_of_two(max(wanted, min(length / width, warp / 4))))
        else:  # the rest of the block runs along the innermost dimension
            team = min(threads // min(warp, _power_of_two(results)), _power_of_two(wanted))
        run = ceil_div(length, team)
        pieces = ceil_div(run, LONGEST_RUN)
        if run > 2 * USUAL_RUN:
            pieces = max(pieces, min(run // USUAL_RUN, 4 * fill // (results * team)))
        self.dims.append(Dim(pieces, (0,) * len(self.operands)))
        later: list[Step] = []
        scratch = None
        if pieces > 1:
            *others, last = self.dims
            left = [dim._replace(size=1) if dim.folded else dim for dim in others]
            self.body, partials, scratch, joins = cut(
                self.loop, [*left, last._replace(folded=True)], argument_count
            )
            still = (0,) * folded
            self._set_operands(
                {s: o._replace(strides=still + o.strides[folded:]) for s, o in partials.items()}
            )
            for join in joins:
                count = argument_count + 1 + sum(bool(each.scratch) for each in later)
                later += schedule(join, count, self.geometry)
        kernel = self.kernel(folds.reduce, folded=folded, width=width, depth=depth)
        step = self.step(kernel, self._blocks(results, team), team, 1 if along else threads // team)
        return [step._replace(scratch=scratch), *later]

    def scan(self, argument_count: int) -> list[Step]:
        along, _, length, results = self._arrange_fold()
        warp, fill = self.geometry.warp, self.geometry.fill
        depth = 1 if self.is_small else IN_FLIGHT
        team = min(warp, _power_of_two(length)) if along else 1
        # Cutting costs a second pass over the input, so it is for rows too few to fill the GPU.
        pieces = 1
        if results * team < fill // 8 and length > 4 * USUAL_RUN * team:
            pieces = min(length // (USUAL_RUN * team), 4 * fill // (results * team))
            pieces = ceil_div(length, ceil_div(length, pieces))  # so that none is empty
        self.dims.append(Dim(pieces, (0,) * len(self.operands)))
        earlier = self._carries(argument_count) if pieces > 1 else []
        carried = (len(self.operands) - 1,) if earlier else ()
        kernel = self.kernel(folds.scan, folded=1, depth=depth, special=carried)
        return [*earlier, self.step(kernel, self._blocks(results, team), team)]

    def _carries(self, argument_count: int) -> list[Step]:
        """Steps that reduce each piece but the last, and scan those totals into a new operand."""
        along, *kept, pieces = self.dims
        span, slot, fold = ceil_div(along.size, pieces.size), len(self.operands), self.body.folds[0]
        shape = (span, *(dim.size for dim in kept), pieces.size - 1)
        strides = (0, *(math.prod(shape[1:i]) for i in range(1, len(shape))))
        partials = Operand(TENSOR, RESULT, fold.dtype, strides)
        scratch = (math.prod(shape[1:]), fold.dtype)
        operands = [
            each._replace(strides=(*each.strides[:-1], each.strides[0] * span))
            for each in as_loop(self.body, self.dims, self.operands).operands
        ]
        gather, running = _carrying(self.body, slot)
        steps = schedule(
            Loop(gather, shape, [*operands, partials], (0,)), argument_count, self.geometry
        )
        steps[-1] = steps[-1]._replace(scratch=scratch)
        operands = [partials._replace(argument=argument_count + len(steps) - 1), partials]
        scan = Loop(running, (1, *shape[1:]), operands, (len(shape) - 1,), scans=True)
        steps += schedule(scan, argument_count + len(steps), self.geometry)
        steps[-1] = steps[-1]._replace(scratch=scratch)
        self._set_operands({slot: partials._replace(argument=argument_count + len(steps) - 1)})
        return steps


@functools.lru_cache(maxsize=256)
def _carrying(body: Body, slot: int) -> tuple[Body, Body]:
    """A scan's fold, stored in ``slot``, and the same fold from operand 0 to operand 1."""
    (fold,) = body.folds
    return totals([slot], [fold]), totals([1], [fold._replace(terms=parts(read(0, fold.dtype)))])
