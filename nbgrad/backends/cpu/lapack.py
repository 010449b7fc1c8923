"""Copies and calls of SciPy's LAPACK over a batch of matrices, joined into one native launch."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgrad.backends import sequence
from nbgrad.backends.base import Array, Launch
from nbgrad.backends.cpu import blas
from nbgrad.backends.cpu.memory import HOST_MEMORY
from nbgrad.backends.launch import New, Source, within
from nbgrad.backends.sequence import ABSOLUTE, Place, Step
from nbgrad.core import layout
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import uint8
from nbgrad.core.layout import Shape
from nbgrad.core.spec import Spec, spec_of
from nbgrad.kernels import loop as loops
from nbgrad.kernels.cpu import jit, pool
from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cpu.grid import RELEASE_GIL_ABOVE_NS, Axis, even_tile, make_grid, wanted_tiles
from nbgrad.kernels.cpu.schedule import schedule
from nbgrad.kernels.loop import TENSOR, Body, Loop, Operand

ARGUMENT_COUNT = 15  # that `each_matrix` passes
LARGEST_INT = 2**31 - 1
MOST_TILES = 64  # each has its own workspace
CALL_NS, FLOPS_PER_NS = 150, 20
BLAS_MAY_SPLIT_FROM = 1 << 14  # flops in one call; below that it never wakes its own threads
OWN_THREADS_FROM = 1 << 31  # a lone matrix so large gains more from them than their spinning costs

_RESULT, _SCRATCH, _FIRST_OPERAND = range(ABSOLUTE + 1, ABSOLUTE + 4)


def column_major(shape: Shape, dtype: DType, like: Spec) -> Spec:
    """A batch of dense matrices as LAPACK has them, on the device of ``like``."""
    ndim = len(shape)
    strides = layout.strides_in_order(shape, [ndim - 2, ndim - 1, *reversed(range(ndim - 2))])
    return spec_of(shape, strides, dtype, like.device)


class Matrices(NamedTuple):
    """A batch of matrices in an operand, the result or scratch memory. A vector is one column."""

    source: int
    start: int  # in bytes
    spec: Spec

    def at(self, spec: Spec, shift: int = 0) -> Matrices:
        """Another layout, which starts ``shift`` elements later."""
        return Matrices(self.source, self.start + shift * self.spec.dtype.itemsize, spec)

    @property
    def transposed(self) -> Matrices:
        shape, strides = ((*s[:-2], s[-1], s[-2]) for s in (self.spec.shape, self.spec.strides))
        return self.at(self.spec.viewed(shape, strides))

    @property
    def pitch(self) -> int | None:
        """The distance between columns, or None if LAPACK cannot read this layout."""
        (rows, columns), (down, across) = self.spec.shape[-2:], self.spec.strides[-2:]
        pitch = across if columns > 1 else rows
        return pitch if (down == 1 or rows == 1) and rows <= pitch <= LARGEST_INT else None


class Workspace(NamedTuple):
    """Memory for one call, whose contents matter neither before nor after."""

    length: int
    dtype: DType


class Job:
    """Steps from operands to a new result. Each covers the whole batch before the next starts."""

    def __init__(self, operands: Sequence[Spec], result: Spec) -> None:
        self.operands = [Matrices(i, 0, spec) for i, spec in enumerate(operands, _FIRST_OPERAND)]
        self.result = Matrices(_RESULT, 0, result)
        self._steps: list[Step] = []
        self._scratch_bytes = 0
        self._most_flops, self._is_batched = 0.0, False

    def _reserve(self, nbytes: int) -> int:
        start, self._scratch_bytes = self._scratch_bytes, self._scratch_bytes + _padded(nbytes)
        return start

    def scratch(self, shape: Shape, dtype: DType) -> Matrices:
        spec = column_major(shape, dtype, self.result.spec)
        return Matrices(_SCRATCH, self._reserve(spec.span * dtype.itemsize), spec)

    def copy(self, source: Matrices, target: Matrices) -> Matrices:
        """Broadcast and cast ``source`` into ``target``, which is returned."""
        ends, shape = (source, target), target.spec.shape
        body = _copying(source.spec.dtype, source.spec.flags, target.spec.dtype)
        operands = [
            Operand(TENSOR, i, spec.dtype, spec.strides_over(shape))
            for i, (_, _, spec) in enumerate(ends)
        ]
        for stage in schedule(Loop(body, shape, operands), 2):
            self._steps.append(Step(stage.grid, [Place(*each[:2]) for each in ends]))
        return target

    def copied(self, source: Matrices, dtype: DType | None = None) -> Matrices:
        """A copy that a routine may overwrite."""
        return self.copy(source, self.scratch(source.spec.shape, dtype or source.spec.dtype))

    def readable(self, source: Matrices) -> Matrices:
        """The matrices themselves if LAPACK can read them, or else a copy."""
        return source if source.pitch and not source.spec.flags else self.copied(source)

    def call(
        self,
        routine: str,
        *arguments: Any,
        flops: float,
        other_ns: float = 0,
        always_splits: bool = False,
    ) -> None:
        """Call a routine, named without its type's letter, for each matrix of the broadcast batch.

        An argument is `Matrices`, a `Workspace`, a letter, an int, or a float for a scalar of the
        result's dtype. One call on real numbers takes about ``flops`` in BLAS, and ``other_ns``
        outside it. A routine that ``always_splits`` would use BLAS's own threads at any size.
        """
        dtype = self.result.spec.dtype
        flops *= 4 if dtype.is_complex else 1
        batch = layout.broadcast_shapes(a.spec.shape[:-2] for a in arguments if type(a) is Matrices)
        nanoseconds = math.prod(batch) * (CALL_NS + other_ns + flops / FLOPS_PER_NS)
        arguments += (0,) * (ARGUMENT_COUNT - len(arguments))
        inner, *outer = _axes(batch, arguments)
        inner = inner._replace(
            tile=even_tile(inner.size, min(wanted_tiles(nanoseconds), MOST_TILES))
        )
        tile_strides = [stride * inner.tile for stride in inner.strides]
        constants, places = np.zeros((ARGUMENT_COUNT, 16), np.uint8), []
        for i, argument in enumerate(arguments):
            if type(argument) is Matrices:
                places.append(Place(*argument[:2]))
            elif type(argument) is Workspace:
                assert not outer, "tiles of a batch with gaps would share a workspace"
                tile_strides[i] = _padded(argument.length * argument.dtype.itemsize)
                places.append(Place(_SCRATCH, self._reserve(tile_strides[i] * inner.tiles)))
            else:
                value = _constant(argument, dtype).view(np.uint8)
                constants[i, : len(value)] = value
                places.append(Place(ABSOLUTE, constants[i].ctypes.data))
        grid = make_grid(
            _kernel(), [inner._replace(tile_strides=tuple(tile_strides)), *outer], 0, 0,
            nanoseconds, independent=bool(blas.controllers()),
            parameters=[blas.routine(routine, dtype)],
        )  # fmt: skip
        self._steps.append(Step(grid, places, keep=constants))
        self._most_flops = max(self._most_flops, flops, always_splits * BLAS_MAY_SPLIT_FROM)
        self._is_batched |= math.prod(batch) > 1

    def launch(self, prototype: Array) -> Launch:
        """A function from the operands to an array like ``prototype``."""
        result = self.result.spec
        news = [
            New(HOST_MEMORY, result.span, result.dtype, prototype),
            New(HOST_MEMORY, self._scratch_bytes, uint8),
        ]
        sources = [Source(), Source(t.FROM_RESULT, 0), Source(t.FROM_RESULT, 1)] + [
            Source(t.FROM_ARRAY, i, each.spec.dtype.itemsize, storage_class=id(np.ndarray))
            for i, each in enumerate(self.operands)
        ]
        launch = sequence.bind(self._steps, sources, news, len(self.operands), _refuse, None)
        # Holding BLAS's thread count takes longer than a small job, which cannot be forked under.
        is_brief = sum(step.grid.nanoseconds for step in self._steps) <= RELEASE_GIL_ABOVE_NS
        if is_brief and self._most_flops < BLAS_MAY_SPLIT_FROM:
            return launch
        held = within(blas.single_threaded, launch)
        if self._is_batched or self._most_flops < OWN_THREADS_FROM:
            return held
        return lambda *operands: (launch if pool.get_num_threads() > 1 else held)(*operands)


def _padded(nbytes: int) -> int:
    """To whole cache lines."""
    return nbytes + -nbytes % 64


def _axes(batch: Shape, arguments: Sequence[Any]) -> list[Axis]:
    """The batch's dimensions, innermost first, joined where every argument steps evenly."""

    def steps(argument: Any) -> Sequence[int]:
        if type(argument) is not Matrices:
            return [0] * len(batch)
        spec = argument.spec
        return [n * spec.dtype.itemsize for n in spec.strides_over((*batch, 1, 1))[:-2]]

    axes: list[Axis] = []
    for size, *strides in reversed(list(zip(batch, *map(steps, arguments)))):
        if axes and strides == [axes[-1].size * stride for stride in axes[-1].strides]:
            axes[-1] = axes[-1]._replace(size=axes[-1].size * size)
        elif size > 1:
            axes.append(Axis(size, tuple(strides)))
    return axes or [Axis(1, (0,) * len(arguments))]


def _constant(value: str | int | float, dtype: DType) -> np.ndarray[Any, Any]:
    if isinstance(value, float):
        return np.array([value], dtype.numpy)
    if isinstance(value, str):
        return np.array([ord(value)], np.uint8)
    if value > LARGEST_INT:
        raise RuntimeError(f"the matrices are too large for LAPACK's 32-bit sizes: {value}")
    return np.array([value], np.int32)


@functools.cache
def _copying(source: DType, flags: int, target: DType) -> Body:
    return Body(loops.write(1, loops.read(0, source, flags), target))


def _kernel() -> int:
    def define() -> Any:
        from nbgrad.kernels.cpu import lapack

        return lapack.each_matrix

    return jit.address("lapack", define)


def _refuse(*operands: Any) -> None:
    raise TypeError("LAPACK needs tensors in host memory")
