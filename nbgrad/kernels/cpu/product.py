"""A register-tiled matrix product, for integers and for sizes and layouts that do not suit BLAS.

A panel of the right matrix, a few vectors wide, is packed on the stack. Blocks of rows of the left
matrix then pass over it, each with its whole block of the result in registers.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.cpu import transpose
from nbgrad.kernels.cpu.builder import WORD, Builder, as_kernel, suffix, vector_type

PANEL_DEPTH = 128  # keeps the widest panel in the first-level cache


def define(dtype: DType, lanes: int, vectors: int, height: int, packing: str) -> Callable[..., int]:
    def emit(build: Builder, pointers: Any, parameters: Any, rows: Any, columns: Any) -> Any:
        _Product(build, dtype, lanes, vectors, height, pointers, parameters).emit(
            rows, columns, packing
        )
        return WORD(0)

    return as_kernel(emit)


def multiply_add(build: Builder, a: Any, b: Any, c: Any) -> Any:
    if isinstance(a.type.element, ir.IntType):
        return build.ir.add(build.ir.mul(a, b), c)
    return build.call(f"llvm.fmuladd.{suffix(a.type)}", a.type, a, b, c)


class _Product:
    def __init__(
        self, build: Builder, dtype: DType, lanes: int, vectors: int, height: int, pointers: Any,
        parameters: Any,
    ) -> None:  # fmt: skip
        self.build, self.dtype, self.lanes, self.height = build, dtype, lanes, height
        self.kind = vector_type(dtype, lanes)
        self.starts = range(0, lanes * vectors, lanes)  # each vector's first column in a panel
        self.width = lanes * vectors
        self.pitch = self.width * dtype.itemsize
        self.left, self.right, self.result = build.load_words(pointers, 3)
        strides = build.load_words(parameters, 9)
        _, self.right_column, _, self.left_row, _, self.result_row = strides[:6]
        self.depth, self.left_depth, self.right_depth = strides[6:]
        self.panel = build.scratch(PANEL_DEPTH * self.pitch + 64 * transpose.side(dtype.itemsize))

    def emit(self, rows: Any, columns: Any, packing: str) -> None:
        build = self.build
        with build.loop(0, columns, self.width) as column:
            width = build.smaller(build.sub(columns, column), self.width)
            masks = [build.first_lanes(build.sub(width, at), self.lanes) for at in self.starts]
            with build.loop(0, self.depth, PANEL_DEPTH) as level:
                depth = build.smaller(build.sub(self.depth, level), PANEL_DEPTH)
                source = build.advance(self.right, column, self.right_column)
                source = build.advance(source, level, self.right_depth)
                if packing == "transposed":
                    self._pack_transposed(source, width, depth)
                else:
                    self._pack_rows(source, masks, depth, packing == "contiguous")
                with build.loop(0, rows, self.height) as row:
                    left = build.advance(self.left, row, self.left_row)
                    left = build.advance(left, level, self.left_depth)
                    result = build.advance(self.result, row, self.result_row)
                    result = build.advance(result, column, self.dtype.itemsize)
                    count = build.sub(rows, row)
                    sums = self._multiply(left, count, depth)
                    for each in build.masks_if(build.less(width, self.width), masks):
                        self._write(result, sums, count, each, build.less(0, level))

    def _in_panel(self, level: Any, start: int) -> Any:
        row = self.build.advance(self.panel, level, self.pitch)
        return self.build.add(row, start * self.dtype.itemsize)

    def _pack_rows(self, source: Any, masks: list[Any], depth: Any, contiguous: bool) -> None:
        build = self.build
        with build.loop(0, depth) as level:
            row = build.advance(source, level, self.right_depth)
            for start, mask in zip(self.starts, masks):
                first = build.advance(row, start, self.right_column)
                if contiguous:
                    values = build.load(first, self.kind, mask)
                else:
                    values = build.gather(
                        build.spaced(first, self.right_column, self.lanes), self.kind, mask
                    )
                build.store(self._in_panel(level, start), values)

    def _pack_transposed(self, source: Any, width: Any, depth: Any) -> None:
        build, size = self.build, self.dtype.itemsize
        with build.loop(0, depth, transpose.side(size)) as level:
            first, length = build.advance(source, level, size), build.sub(depth, level)
            transpose.transpose_strip(
                build,
                first,
                self.right_column,
                width,
                length,
                size,
                self._in_panel(level, 0),
                self.pitch,
            )

    def _multiply(self, left: Any, count: Any, depth: Any) -> list[list[Any]]:
        build, code = self.build, self.build.ir
        # A block that is short of rows repeats its last one.
        last = build.sub(count, 1)
        rows = [
            build.advance(left, build.smaller(i, last), self.left_row) for i in range(self.height)
        ]
        sums = [[build.variable(ir.Constant(self.kind, None)) for _ in self.starts] for _ in rows]
        with build.loop(0, depth) as level:
            panel = [build.load(self._in_panel(level, start), self.kind) for start in self.starts]
            for row, totals in zip(rows, sums):
                factor = build.load(build.advance(row, level, self.left_depth), self.kind.element)
                factor = build.splat(factor, self.lanes)
                for values, total in zip(panel, totals):
                    code.store(multiply_add(build, factor, values, code.load(total)), total)
        return [[code.load(total) for total in totals] for totals in sums]

    def _write(self, result: Any, sums: list[list[Any]], count: Any, masks: Any, adds: Any) -> None:
        build = self.build
        for i, totals in enumerate(sums):
            with build.ir.if_then(build.less(i, count), likely=True):
                row = build.advance(result, i, self.result_row)
                places = [build.add(row, start * self.dtype.itemsize) for start in self.starts]
                build.update(places, totals, masks, adds)
