"""A register-tiled product whose rows and depth each run over several dimensions.

So it multiplies by the windows of an image where they lie. As in `product`, a panel of the right
factor is packed, and blocks of rows pass over it. Here the left factor may move along the columns
too, as each channel does in a depthwise convolution.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from nbgrad.kernels.cpu import transpose
from nbgrad.kernels.cpu.builder import WORD, Builder, as_kernel, vector_type
from nbgrad.kernels.cpu.product import multiply_add
from nbgrad.kernels.cpu.tiling import ACROSS, ALONG, MOST_ROWS, OPERANDS, RANK, Tiling

AHEAD_BYTES = 512  # masked loads from many rows are not left to the processor to foresee


def define(tiling: Tiling) -> Callable[..., int]:
    def emit(build: Builder, pointers: Any, parameters: Any, rows: Any, columns: Any) -> Any:
        _Contraction(build, tiling, pointers, parameters).emit(rows, columns)
        return WORD(0)

    return as_kernel(emit)


class _Odometer:
    """Counts through dimensions from ``first``, and lists two operands' offsets on the stack.

    Each dimension is a size and two strides.
    """

    def __init__(self, build: Builder, dims_at: Any, first: Any, capacity: int) -> None:
        self.build, self.tables = build, [build.scratch(8 * capacity) for _ in range(2)]
        words = build.load_words(dims_at, 3 * RANK)
        self.dims = [words[at : at + 3] for at in range(0, len(words), 3)]
        self.offsets = [build.variable(WORD(0)) for _ in self.tables]
        self.indices = []
        for size, *strides in self.dims:
            index, first = build.ir.urem(first, size), build.ir.udiv(first, size)
            self.indices.append(build.variable(index))
            self._move(index, strides)

    def _move(self, count: Any, strides: Sequence[Any]) -> None:
        code = self.build.ir
        for offset, stride in zip(self.offsets, strides):
            code.store(self.build.advance(code.load(offset), count, stride), offset)

    def _step(self, dim: int) -> None:
        build, (size, *strides) = self.build, self.dims[dim]
        index = build.add(build.ir.load(self.indices[dim]), 1)
        build.ir.store(index, self.indices[dim])
        self._move(1, strides)
        if dim + 1 < RANK:
            with build.ir.if_then(build.ir.icmp_signed("==", index, size)):
                build.ir.store(WORD(0), self.indices[dim])
                self._move(build.sub(0, size), strides)
                self._step(dim + 1)

    def list_next(self, count: Any) -> None:
        build = self.build
        with build.loop(0, count) as entry:
            for table, offset in zip(self.tables, self.offsets):
                build.store(build.advance(table, entry, 8), build.ir.load(offset))
            self._step(0)

    def offset(self, operand: int, entry: Any) -> Any:
        return self.build.load(self.build.advance(self.tables[operand], entry, 8), WORD)


class _Contraction:
    def __init__(self, build: Builder, tiling: Tiling, pointers: Any, parameters: Any) -> None:
        self.build, self.tiling, self.size = build, tiling, tiling.dtype.itemsize
        self.lanes, self.pitch = tiling.lanes, tiling.width * self.size
        self.kind = vector_type(tiling.dtype, self.lanes)
        self.starts = range(0, tiling.width, self.lanes)  # each vector's first column in a panel
        self.left, self.right, self.result, self.first_row, self.first_level = build.load_words(
            pointers, OPERANDS
        )
        words = build.load_words(parameters, 2 * OPERANDS + 5)
        self.left_column, self.right_column, self.result_column = words[:3]
        self.depth, self.piece, self.chunk, self.right_run, self.result_run = words[-5:]
        dims_at = build.add(parameters, 8 * len(words))
        self.rows = _Odometer(build, dims_at, self.first_row, MOST_ROWS)  # left and result
        self.levels = _Odometer(  # left and right
            build, build.add(dims_at, 24 * RANK), self.first_level, tiling.panel_depth
        )
        self.panel = build.scratch((tiling.panel_depth + self.lanes) * self.pitch)
        if tiling.writing != ALONG:
            self.totals = build.scratch(MOST_ROWS * self.pitch)

    def _masks(self, columns: Any) -> list[Any]:
        build = self.build
        return [build.first_lanes(build.sub(columns, at), self.lanes) for at in self.starts]

    def emit(self, rows: Any, columns: Any) -> None:
        build, tiling = self.build, self.tiling
        self.rows.list_next(rows)
        stop = build.smaller(build.add(self.first_level, self.piece), self.depth)
        with build.loop(self.first_level, stop, self.chunk) as level:
            depth = build.smaller(build.sub(stop, level), self.chunk)
            self.levels.list_next(depth)
            with build.loop(0, columns, tiling.width) as column:
                width = build.smaller(build.sub(columns, column), tiling.width)
                masks, adds = self._masks(width), build.less(self.first_level, level)
                if tiling.writing != ALONG:  # every panel adds to the same totals
                    adds = build.ir.or_(adds, build.less(0, column))
                right = build.advance(self.right, column, self.right_column)
                if tiling.packs_across:
                    self._pack_across(right, level, depth, width)
                else:
                    self._pack_along(right, depth, masks)
                left = build.advance(self.left, column, self.left_column)
                for each in build.masks_if(build.less(width, tiling.width), masks):
                    with build.loop(0, rows, tiling.height) as row:
                        sums = self._multiply(left, row, rows, depth, each)
                        self._add(sums, row, rows, column, each, adds)
        if tiling.writing == ACROSS:
            self._write_across(rows, columns)
        elif tiling.writing != ALONG:
            self._write_summed(rows, columns)

    def _vectors(self, address: Any, step: int | None, stride: Any, masks: Any) -> list[Any]:
        """A panel's width of elements, which are ``step`` apart if that is known."""
        build, lanes = self.build, self.lanes
        if step == 0:
            return [build.splat(build.load(address, self.kind.element), lanes)] * len(masks)
        vectors = []
        for start, mask in zip(self.starts, masks):
            first = build.advance(address, start, stride if step is None else step * self.size)
            if step is None:
                mask = mask or build.first_lanes(lanes, lanes)
                vectors.append(build.gather(build.spaced(first, stride, lanes), self.kind, mask))
            else:
                vectors.append(build.load_every(step, first, self.kind, self.size, mask))
        return vectors

    def _prefetch(self, address: Any, step: int | None) -> None:
        for at in range(0, self.pitch * (step or 0), 64):
            self.build.prefetch(self.build.add(address, AHEAD_BYTES + at))

    def _within(self, buffer: Any, row: Any, start: Any = 0) -> Any:
        return self.build.advance(self.build.advance(buffer, row, self.pitch), start, self.size)

    def _pack_along(self, right: Any, depth: Any, masks: list[Any]) -> None:
        build = self.build
        with build.loop(0, depth) as level:
            source = build.add(right, self.levels.offset(1, level))
            self._prefetch(source, self.tiling.right_step)
            vectors = self._vectors(source, self.tiling.right_step, self.right_column, masks)
            for start, vector in zip(self.starts, vectors):
                build.store(self._within(self.panel, level, start), vector)

    def _strips(self, first: Any, count: Any, run: Any) -> Iterator[tuple[Any, Any]]:
        """Emit the caller's code for each contiguous stretch of at most a vector's length.

        They cover ``count`` entries from ``first``, of a sequence that jumps after every ``run``.
        """
        build = self.build
        with build.loop(build.sub(0, build.ir.urem(first, run)), count, run) as begin:
            start = build.ir.select(build.less(begin, 0), WORD(0), begin)
            stop = build.smaller(build.add(begin, run), count)
            with build.loop(start, stop, self.lanes) as at:
                yield at, build.smaller(build.sub(stop, at), self.lanes)

    def _pack_across(self, right: Any, first: Any, depth: Any, width: Any) -> None:
        for level, length in self._strips(first, depth, self.right_run):
            transpose.transpose_strip(
                self.build, self.build.add(right, self.levels.offset(1, level)), self.right_column,
                width, length, self.size, self._within(self.panel, level), self.pitch,
            )  # fmt: skip

    def _multiply(self, left: Any, top: Any, rows: Any, depth: Any, masks: Any) -> list[list[Any]]:
        build, code, tiling = self.build, self.build.ir, self.tiling
        # A block that is short of rows repeats its last one.
        block = (build.smaller(build.add(top, i), build.sub(rows, 1)) for i in range(tiling.height))
        firsts = [build.add(left, self.rows.offset(0, row)) for row in block]
        sums = [[build.variable(ir.Constant(self.kind, None)) for _ in masks] for _ in firsts]
        with build.loop(0, depth) as level:
            offset = self.levels.offset(0, level)
            panel = [build.load(self._within(self.panel, level, s), self.kind) for s in self.starts]
            for first in firsts[::-3]:  # the taps reach the rows between
                self._prefetch(build.add(first, offset), tiling.left_step)
            for first, totals in zip(firsts, sums):
                factors = self._vectors(
                    build.add(first, offset), tiling.left_step, self.left_column, masks
                )
                for a, b, total in zip(factors, panel, totals):
                    code.store(multiply_add(build, a, b, code.load(total)), total)
        return [[code.load(total) for total in totals] for totals in sums]

    def _add(self, sums: Any, top: Any, rows: Any, column: Any, masks: Any, adds: Any) -> None:
        """Put a block in the result, or in the totals. If it ``adds``, to what is there."""
        build = self.build
        for i, totals in enumerate(sums):
            row = build.add(top, i)
            with build.ir.if_then(build.less(row, rows), likely=True):
                if self.tiling.writing == ALONG:
                    first = build.add(self.result, self.rows.offset(1, row))
                    first = build.advance(first, column, self.size)
                else:
                    first = self._within(self.totals, row)
                places = [build.add(first, start * self.size) for start in self.starts]
                build.update(places, totals, masks, adds)

    def _write_across(self, rows: Any, columns: Any) -> None:
        build, lanes, pitch = self.build, self.lanes, self.lanes * self.size
        square = build.scratch(lanes * pitch)
        with build.loop(0, columns, lanes) as start:
            count = build.smaller(build.sub(columns, start), lanes)
            corner = build.advance(self.result, start, self.result_column)
            for row, length in self._strips(self.first_row, rows, self.result_run):
                source = self._within(self.totals, row, start)
                transpose.transpose_strip(
                    build, source, WORD(self.pitch), length, count, self.size, square, pitch
                )
                first = build.add(corner, self.rows.offset(1, row))
                masks = [build.first_lanes(length, lanes)]
                for (mask,) in build.masks_if(build.less(length, lanes), masks):
                    with build.loop(0, count) as i:
                        values = build.load(build.advance(square, i, pitch), self.kind)
                        build.store(build.advance(first, i, self.result_column), values, mask)

    def _write_summed(self, rows: Any, columns: Any) -> None:
        build, masks = self.build, self._masks(columns)
        with build.loop(0, rows) as row:
            total, *others = (
                build.load(self._within(self.totals, row, start), self.kind, mask)
                for start, mask in zip(self.starts, masks)
            )
            for other in others:
                total = build.plus(total, other)
            place = build.add(self.result, self.rows.offset(1, row))
            build.store(place, build.sum_of_lanes(total))
