"""Copy a block into a buffer with its rows and columns exchanged, a square of vectors at a time."""

from typing import Any

from llvmlite import ir

from nbgrad.kernels.cpu import target
from nbgrad.kernels.cpu.builder import Builder

PREFETCH_BYTES = 128


def side(itemsize: int) -> int:
    return min(16, target.VECTOR_BYTES // itemsize)


def transpose_strip(
    build: Builder, source: Any, stride: Any, count: Any, length: Any, itemsize: int, buffer: Any,
    pitch: int,
) -> None:  # fmt: skip
    """Turn ``count`` runs of ``length <= side`` elements, ``stride`` bytes apart, into columns.

    The buffer's rows are ``pitch`` bytes apart. It is written in whole squares.
    """
    size = side(itemsize)
    kind = ir.VectorType(ir.IntType(8 * itemsize), size)
    mask, last = build.first_lanes(length, size), build.sub(count, 1)
    low = [i // 2 + size * (i % 2) for i in range(size)]
    high = [pick + size // 2 for pick in low]
    with build.loop(0, count, size) as first:
        runs = (build.smaller(build.add(first, i), last) for i in range(size))
        starts = [build.advance(source, run, stride) for run in runs]
        square = [build.load(start, kind, mask) for start in starts]
        for start in starts:  # the processor cannot follow this many streams by itself
            build.prefetch(build.add(start, PREFETCH_BYTES))
        # Each perfect shuffle rotates an element's (row, column) bits by one place.
        for _ in range(size.bit_length() - 1):
            pairs = zip(square[: size // 2], square[size // 2 :])
            square = [build.shuffle(a, b, picks) for a, b in pairs for picks in (low, high)]
        corner = build.advance(buffer, first, itemsize)
        for i, vector in enumerate(square):
            build.store(build.add(corner, i * pitch), vector)
