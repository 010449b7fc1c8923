"""The gather and scatter family: loops whose addresses come from tensors of indices."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.core import dtypes, layout
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import Key, Spec, spec_of
from nbgrad.graph.base import counting
from nbgrad.graph.batching import BatchLevel, aligned, as_batch
from nbgrad.graph.families.pointwise import Source
from nbgrad.graph.instance import compile_loop, operand_over
from nbgrad.kernels import loop as loops
from nbgrad.kernels.expr import Expr, require, select
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class Style(enum.Enum):
    ADVANCED = "as in x[i, j]: the indices broadcast together, and may be negative"
    SELECT = "as in index_select: a list of whole slices"
    ALONG = "as in gather: an index for each element"

    __hash__ = object.__hash__  # Enum's own is slow for a key of the plan cache


class Addressing:
    """Which elements of ``table`` the ``indices`` pick along ``dims``, and in what shape."""

    def __init__(self, table: Spec, indices: Sequence[Spec], style: Style, dims: Sequence[int]):
        self.table, self.indices, self.style, self.dims = table, indices, style, dims
        if style is Style.ALONG:
            self.shape, after = indices[0].shape, 0
            self.strides = layout.replaced(table.strides, dims[0], 0)
        else:
            picked = self._broadcast()
            rest = [dim for dim in range(table.ndim) if dim not in dims]
            adjacent = dims[-1] - dims[0] == len(dims) - 1
            at = dims[0] if adjacent else 0
            sizes, strides = (
                [values[dim] for dim in rest] for values in (table.shape, table.strides)
            )
            self.shape = (*sizes[:at], *picked, *sizes[at:])
            self.strides = (*strides[:at], *[0] * len(picked), *strides[at:])
            after = len(rest) - at
            self.picked = tuple(range(at, at + len(picked)))  # the result's dims that indices span
        covered = self.shape[: len(self.shape) - after]
        self.index_strides = [(*index.strides_over(covered), *[0] * after) for index in indices]
        if all(index.numel for index in indices):
            for dim in dims:
                if table.shape[dim] == 0 and (0 not in self.shape or style is Style.ADVANCED):
                    raise self._error_type()(
                        f"index is out of bounds for dimension {dim} with size 0"
                    )

    def _broadcast(self) -> layout.Shape:
        try:
            return layout.broadcast_shapes(index.shape for index in self.indices)
        except RuntimeError:
            shapes = ", ".join(str(list(index.shape)) for index in self.indices)
            raise IndexError(
                "shape mismatch: indexing tensors could not be broadcast together with "
                f"shapes {shapes}"
            ) from None

    def _error_type(self) -> type[Exception]:
        return RuntimeError if self.style is Style.ALONG else IndexError

    @property
    def index_types(self) -> tuple[tuple[DType, ...], bool]:
        return tuple(index.dtype for index in self.indices), self.style is Style.ADVANCED

    def operands(
        self, table: int, other: Key, other_argument: int, first_index: int
    ) -> list[Operand]:
        """The table, the tensor on the other side of the copy, then three operands per index."""
        spec, constant = self.table, (0,) * len(self.shape)
        reach = sum((spec.shape[dim] - 1) * spec.strides[dim] for dim in self.dims)
        operands = [
            Operand(TENSOR, table, spec.dtype, self.strides, reach=max(reach, 0)),
            operand_over(self.shape, other, other_argument),
        ]
        for i, (index, dim) in enumerate(zip(self.indices, self.dims)):
            operands.append(Operand(TENSOR, first_index + i, index.dtype, self.index_strides[i]))
            operands += [loops.position(constant, n) for n in (spec.shape[dim], spec.strides[dim])]
        return operands

    def batched(
        self, level: BatchLevel, table: Tensor, indices: Sequence[Tensor], batched: Sequence[bool]
    ) -> tuple[Tensor, list[Tensor], tuple[int, ...]]:
        """The table, indices and dims that address all samples of a batch of tables at once.

        Unless the style is ALONG, the indexed dimensions move to just after the batch's, in the
        table and in the result alike.
        """
        dims = tuple(dim + 1 for dim in self.dims)
        if self.style is Style.ALONG:
            return table, [as_batch(level, indices[0], batched[0])], dims
        ndim = len(self.picked)
        samples = counting(level.size, table)
        lined_up = [
            aligned(i, ndim) if b else i for i, b in zip([samples, *indices], [True, *batched])
        ]
        leading = tuple(range(len(dims) + 1))
        return table.movedim(dims, leading[1:]), lined_up, leading

    def moved_dims(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Where `batched` puts the dimensions that the indices span, and where they belong."""
        belong = () if self.style is Style.ALONG else tuple(dim + 1 for dim in self.picked)
        return tuple(range(1, len(belong) + 1)), belong

    def report(self, *arguments: Tensor) -> None:
        """Raise for an index out of range. The indices are the last arguments."""
        for index, dim in zip(arguments[-len(self.dims) :], self.dims):
            size = self.table.shape[dim]
            for value in (index.max().item(), index.min().item()):
                if not (-size if self.style is Style.ADVANCED else 0) <= value < size:
                    raise self._error_type()(
                        f"index {value} is out of bounds for dimension {dim} with size {size}"
                    )
        raise RuntimeError("an index tensor was changed while it was being used")

    def checker(self) -> Callable[[Sequence[Tensor]], None]:
        """A function that raises for a bad index, so that a scatter can fail before it writes."""
        launches: list[Launch] = []
        for index, dim in zip(self.indices, self.dims):
            constant = (0,) * index.ndim
            operands = [
                operand_over(index.shape, index, 0),
                loops.position(constant, self.table.shape[dim]),
                Operand(TENSOR, RESULT, dtypes.int64, constant),
            ]
            body = _trace_check(index.dtype, self.style is Style.ADVANCED)
            loop = Loop(body, index.shape, operands, tuple(range(index.ndim)))
            result = spec_of((), (), dtypes.int64, index.device)
            launches.append(compile_loop(loop, 1, result, lambda index: None))

        def check(indices: Sequence[Any]) -> None:
            for launch, index in zip(launches, indices):
                if launch(index) is None:
                    self.report(*indices)

        return check


def _checked_index(slot: int, dtype: DType, wraps: bool) -> Expr:
    """An index that is safe to use. The operand after it holds the dimension's size."""
    index, size = loops.read(slot, dtype).cast(dtypes.int64), loops.read_position(slot + 1)
    if wraps:
        index = select(index < 0, index + size, index)
    valid = (index >= 0) & (index < size)
    return require(valid, select(valid, index, 0))


@functools.cache
def _trace_check(dtype: DType, wraps: bool) -> Body:
    fold = loops.fold(_checked_index(0, dtype, wraps), 0, operator.or_)
    return loops.totals([2], [fold])


def _displacement(index_dtypes: Sequence[DType], wraps: bool) -> Expr:
    steps = [
        _checked_index(slot, dtype, wraps) * loops.read_position(slot + 2)
        for slot, dtype in zip(range(2, 3 * len(index_dtypes) + 2, 3), index_dtypes)
    ]
    return functools.reduce(operator.add, steps)


@functools.lru_cache(maxsize=1024)
def trace_gather(table: Source, index_dtypes: tuple[DType, ...], wraps: bool) -> Body:
    value = loops.read(0, table.dtype, table.flags, _displacement(index_dtypes, wraps))
    return Body(loops.write(1, value, table.dtype))


@functools.lru_cache(maxsize=1024)
def trace_scatter(
    table: Source, values: Source, combine: Any, index_dtypes: tuple[DType, ...], wraps: bool
) -> Body:
    """``combine`` merges the old element with the new; None just overwrites it."""
    displacement = _displacement(index_dtypes, wraps)
    value = loops.rounded(values.read(1), table.dtype)
    if combine is not None:
        value = combine(loops.read(0, table.dtype, table.flags, displacement), value)
    return Body(loops.write(0, value, table.dtype, table.flags, displacement))
