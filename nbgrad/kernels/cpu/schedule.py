"""Choose the order, the kernel and the tiles for a loop."""

import math

from nbgrad.kernels.cpu import kernel, target
from nbgrad.kernels.cpu.grid import Axis, Stage, even_tile, make_grid, wanted_tiles
from nbgrad.kernels.cpu.kernel import BUFFERED_COLUMNS, STAGED_COLUMNS, Kernel, Packing, lower
from nbgrad.kernels.dims import Dim, cut, in_memory, merged_dims, with_slots, work_of
from nbgrad.kernels.loop import POSITION, RESULT, Loop

# The longest runs that one accumulator folds; longer ones go through partial results.
FOLDED_ALONG_ROW = 8192
FOLDED_DOWN_COLUMN = 512
# Rows are not cut finer for the threads' sake, as memory is slow to give out short runs.
STREAMED_COLUMNS = 2048
# Below this many elements a loop takes the general kernel, rather than wait for a special one.
SPECIALISE_ABOVE = 1024
STREAM_FROM_BYTES = 64 << 20  # read and written
PACK_FROM = 16_384  # higher, as each length of row is another kernel
BYTES_PER_NS = 100  # from the second-level cache
OPERATIONS_PER_NS = 8  # on whole vectors
ROW_NS = 1
_MANY = 64


def schedule(given: Loop, argument_count: int) -> list[Stage]:
    loop = work_of(given)
    if loop is None:
        return []
    plan = _Plan(loop)
    if loop.body.fold is None:
        return [plan.map()]
    return [plan.scan()] if loop.scans else plan.reduce(argument_count)


class _Plan:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.operands = loop, loop.operands
        self.lowered = lower(loop.body)
        self.body, self.in_memory, self.dims = loop.body, in_memory(loop), merged_dims(loop)
        self.elements = math.prod(loop.shape)
        self.is_large = loop.recurs or self.elements > SPECIALISE_ABOVE

    def _find(self, folded: bool, start: int = 0) -> int:
        """The innermost such dimension from ``start`` on; one of size 1 is added if need be."""
        for index in range(start, len(self.dims)):
            if self.dims[index].folded == folded:
                return index
        self.dims.append(Dim(1, (0,) * len(self.operands), folded))
        return len(self.dims) - 1

    def _unit(self, operand: int) -> int:
        return (
            1 if self.operands[operand].kind == POSITION else self.operands[operand].dtype.itemsize
        )

    def _axis(self, dim: Dim, tile: int = 1) -> Axis:
        return Axis(dim.size, tuple(s * self._unit(i) for i, s in enumerate(dim.strides)), tile)

    def _widest(self) -> int:
        fold = self.body.fold
        sizes = [self.operands[i].dtype.to_real().itemsize for i in self.in_memory]
        sizes += [term.dtype.itemsize for term in fold.terms] if fold else []
        return target.VECTOR_BYTES // max(2, *sizes)

    def _lanes(self) -> int:
        lanes, columns = self._widest(), self.dims[0].size
        if self.is_large and columns < lanes:
            return max(2, 1 << (columns - 1).bit_length())
        return lanes

    def _steps(self) -> tuple[int | None, ...]:
        columns, steps = self.dims[0], []
        for i, stride in enumerate(columns.strides):
            operand = self.operands[i]
            if columns.size == 1 and i in self.in_memory:
                stride = 1  # any would do, and this kernel is the likeliest to exist
            is_special = stride in (2, 3, 4, -1) and self.is_large and not operand.dtype.is_complex
            steps.append(stride * self._unit(i) if stride in (0, 1) or is_special else None)
        return tuple(steps)

    def _nanoseconds(self, lanes: int) -> float:
        columns, *others = self.dims
        rows = math.prod(dim.size for dim in others)
        moved = sum(
            self._unit(i) * min(abs(columns.strides[i]) or i in self.body.displaced, 8)
            for i in self.in_memory
        )
        per_vector = max(moved * lanes / BYTES_PER_NS, self.lowered.operations / OPERATIONS_PER_NS)
        return rows * (ROW_NS + per_vector * -(-columns.size // lanes))

    def _tiles(self, row_dim: int, nanoseconds: float, widest: int, tallest: int) -> list[Axis]:
        """Cut to within the limits, then for the threads.

        Rows stay whole if they can, to stream.
        """
        columns, rows = self.dims[0], self.dims[row_dim]
        width = even_tile(columns.size, columns.size / widest, 64)
        height = even_tile(rows.size, rows.size / tallest)
        axes = [self._axis(dim) for dim in self.dims]
        axes[0], axes[row_dim] = self._axis(columns, width), self._axis(rows, height)
        for index, multiple, shortest in ((row_dim, 1, 1), (0, 64, STREAMED_COLUMNS)):
            axis = axes[index]
            tiles = math.prod(each.tiles for each in axes)
            missing, is_single = wanted_tiles(nanoseconds) / tiles, tiles == 1
            if missing >= 2 and not (self.dims[index].folded or self._revisits(self.dims[index])):
                pieces = min(
                    axis.tiles * missing,
                    max(axis.tiles, axis.size // shortest, 2 if is_single else 1),
                )
                axes[index] = axis._replace(tile=even_tile(axis.size, pieces, multiple))
        return axes

    def _transposed(self) -> tuple[int, tuple[tuple[int, int], ...]]:
        """The dimension to use as rows, and the operands that are contiguous along it."""
        columns = self.dims[0]
        candidates = [
            i
            for i in self.in_memory
            if abs(columns.strides[i]) > 2
            and i not in self.body.written | self.body.displaced
            and self._unit(i) <= 8
        ]
        if self.is_large and columns.size >= 8 and not self.body.scatters:
            for index, dim in enumerate(self.dims):
                found = tuple((i, self._unit(i)) for i in candidates if dim.strides[i] == 1)
                if found and dim.size >= 8:
                    return index, found
        return 1, ()

    def _packed(self) -> Kernel | None:
        """A kernel that packs many short rows into each vector, if every operand suits that."""
        columns, rows = self.dims[:2]
        lanes = 2 * self._widest()
        is_worth_it = self.loop.recurs or self.elements >= PACK_FROM
        if not is_worth_it or columns.size > lanes // 4 or rows.size < lanes:
            return None
        steps: list[int | None] = []
        per_row: list[int] = []
        per_column: list[int] = []
        for i, strides in enumerate(zip(columns.strides, rows.strides)):
            is_plain = i in self.in_memory and i not in self.body.displaced
            if strides == (0, 0) and i not in self.body.displaced:
                steps.append(0)
                continue
            if not is_plain or self.operands[i].dtype.is_complex:
                return None
            if strides in ((0, 1), (1, 0)):
                (per_column if strides[0] else per_row).append(i)
            elif strides != (1, columns.size):
                return None
            steps.append(self._unit(i))
        if self.body.written & {*per_row, *per_column}:
            return None
        packing = Packing(columns.size, tuple(per_row), tuple(per_column))
        return Kernel("map", self.lowered, lanes, tuple(steps), packing=packing)

    def map(self) -> Stage:
        self._find(False, self._find(False) + 1)
        row_dim, transposed = self._transposed()
        streams = not transposed and self._is_worth_streaming()
        general = Kernel(
            "map", self.lowered, self._lanes(), self._steps(), transposed, None, streams
        )
        shape = self._packed() or general
        if self.body.scatters and self._collides(shape):
            shape = Kernel("map", self.lowered, 1, shape.steps)
        nanoseconds = self._nanoseconds(min(shape.lanes, general.lanes))
        widest = STAGED_COLUMNS if transposed else self.elements
        axes = self._tiles(row_dim, nanoseconds, widest, self.elements)
        if transposed:
            axes[row_dim] = axes[row_dim]._replace(
                tile=even_tile(max(axes[row_dim].tile, 64), 1, 16)
            )
        apart = not any(axis.tiles > 1 and self._revisits(d) for axis, d in zip(axes, self.dims))
        grid = make_grid(kernel.address(shape), axes, 0, row_dim, nanoseconds, independent=apart)
        return Stage(grid, self.operands, self.body.used, self.body.written)

    def _is_worth_streaming(self) -> bool:
        """Whether new results are too large to stay in the cache, so need not be read into it."""
        results = [self.operands[i] for i in self.body.written]
        moved = sum(self._unit(i) for i in self.in_memory if self.dims[0].strides[i])
        return (
            self.elements * moved >= STREAM_FROM_BYTES
            and target.IS_X86
            and all(each.argument == RESULT for each in results)
            and all(self.dims[0].strides[i] == 1 for i in self.body.written)
            and not self.body.scatters
            and all(self._lanes() * each.dtype.itemsize == target.VECTOR_BYTES for each in results)
            and self.dims[0].size >= STREAMED_COLUMNS
        )

    def _revisits(self, dim: Dim) -> bool:
        """Whether two steps along it could scatter to one place, so one thread must do both."""
        return self.body.scatters and any(dim.strides[i] == 0 for i in self.body.written)

    def _collides(self, shape: Kernel) -> bool:
        """Whether two lanes of a scatter could write to one place."""
        places = [store.place for store in self.lowered.body.stores]
        return any(
            shape.steps[place.detail[0]] == 0 or id(place.args[0]) in shape.varying
            for place in places
        )

    def _orient(self) -> tuple[bool, int]:
        """Whether the fold runs along rows, and which dimension the rows are."""
        self._find(True)
        along = self.dims[0].folded
        return along, self._find(not along, 1)

    def scan(self) -> Stage:
        along, row_dim = self._orient()
        assert self.body.fold is not None
        lanes = self._lanes() if self.body.fold.regroupable or not along else 1
        nest = "scan_along_rows" if along else "scan_down_columns"
        address = kernel.address(Kernel(nest, self.lowered, lanes, self._steps()))
        nanoseconds = self._nanoseconds(lanes) * 3
        axes = self._tiles(row_dim, nanoseconds, self.elements, self.elements)
        return Stage(
            make_grid(address, axes, 0, row_dim, nanoseconds),
            self.operands,
            self.body.used,
            self.body.written,
        )

    def reduce(self, argument_count: int) -> list[Stage]:
        along, row_dim = self._orient()
        if along and self.dims[row_dim].size == 1 and self.dims[1].folded:
            row_dim = 1  # nothing is kept, so the rows become partial results
        lanes = self._lanes()
        nanoseconds = self._nanoseconds(lanes)
        limits = (FOLDED_ALONG_ROW, self.elements)
        if not along:
            limits = (BUFFERED_COLUMNS, FOLDED_DOWN_COLUMN)
            if self.is_large and self.dims[0].size >= 8 * lanes and target.VECTOR_BYTES == 32:
                lanes *= 2  # a whole cache line, as a group of rows may push each other out
            if wanted_tiles(nanoseconds) > 4:  # cut the rows instead, into more partial results
                shared = self.dims[row_dim].size // wanted_tiles(nanoseconds)
                limits = (BUFFERED_COLUMNS, min(max(shared, 64), FOLDED_DOWN_COLUMN))
        axes = self._tiles(row_dim, nanoseconds, *limits)
        nest = "reduce_along_rows" if along else "reduce_down_columns"
        fold_dim = 0 if along else row_dim
        left = [
            dim._replace(size=axes[i].tiles) if i == fold_dim else dim
            for i, dim in enumerate(self.dims)
        ]
        steps = list(self._steps())
        if all(dim.size == 1 for dim in left if dim.folded):
            address = kernel.address(Kernel(nest, self.lowered, lanes, tuple(steps)))
            grid = make_grid(address, axes, 0, row_dim, nanoseconds)
            if self.loop.recurs and self.dims[fold_dim].size > 1:  # ready for a longer input
                left[fold_dim] = left[fold_dim]._replace(size=_MANY)
                for join in cut(self.loop, left, argument_count).joins:
                    schedule(join, argument_count + 1)
            return [Stage(grid, self.operands, self.body.used, self.body.written)]

        gather, partials, scratch, joins = cut(self.loop, left, argument_count)
        operands = with_slots(self.operands, partials)
        for i, axis in enumerate(axes):
            apart = {slot: each.strides[i] * each.dtype.itemsize for slot, each in partials.items()}
            within = {slot: 0 if i == fold_dim else step for slot, step in apart.items()}
            between = {slot: within[slot] * axis.tile or step for slot, step in apart.items()}
            tile_strides = with_slots([stride * axis.tile for stride in axis.strides], between)
            axes[i] = Axis(axis.size, with_slots(axis.strides, within), axis.tile, tile_strides)
        along_rows = {slot: axes[0].strides[slot] for slot in partials}
        address = kernel.address(Kernel(nest, lower(gather), lanes, with_slots(steps, along_rows)))
        grid = make_grid(address, axes, 0, row_dim, nanoseconds)
        stages = [Stage(grid, operands, gather.used, gather.written, scratch)]
        for join in joins:
            stages += schedule(join, argument_count + sum(bool(each.scratch) for each in stages))
        return stages
