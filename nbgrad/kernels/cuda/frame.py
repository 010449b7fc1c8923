"""A kernel's specialisation, and the parameters through which it learns everything else."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import float32, int32, int64
from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cuda.program import Program
from nbgrad.kernels.dims import Dim
from nbgrad.kernels.expr import Expr, constant, select
from nbgrad.kernels.loop import Body

type Site = Mapping[int, Expr]  # a coordinate for each dimension; 0 for those left out


class Geometry(NamedTuple):
    """Sizes that suit a GPU. The simulator shrinks them, to reach every path on small inputs."""

    threads: int = 256  # in a block
    warp: int = 32
    tile: int = 64  # the side of a transposed tile of 4-byte elements
    fill: int = 1 << 18  # threads that keep a large card busy
    small: int = 4096  # up to so many elements, a loop takes the plainest kernel
    most_blocks: int = 2**31 - 1


class Kernel(NamedTuple):
    """All that a program is specialised on."""

    nest: Callable[[Frame], None]
    body: Body
    geometry: Geometry
    index_dtype: DType  # of coordinates and offsets
    itemsizes: tuple[int, ...]  # per operand; 0 for one that is passed by value
    steps: tuple[tuple[int | None, ...], ...]  # strides by dimension; None for a run-time one
    folded: int = 0  # so many of the first dimensions
    width: int = 1  # neighbours that a thread accesses as one vector
    depth: int = 1  # separate accesses that a thread has in flight
    special: tuple[int, ...] = ()  # operands that the nest handles itself


class Job(NamedTuple):
    """What varies between the launches of a kernel."""

    dims: Sequence[Dim]
    blocks: int
    team: int = 1  # threads that work on one result
    spacing: int = 1  # between them, in their block

    def count(self, dims: Sequence[int]) -> int:
        return math.prod(self.dims[dim].size for dim in dims)


type Quantity = Callable[[Job], int]


class Passing(NamedTuple):
    """Where a parameter's value comes from: see `tables.PASSING`."""

    way: int
    operand: int = -1
    datum: int | Quantity = 0


def smaller(a: Expr, b: Expr | int) -> Expr:
    return select(a < b, a, b)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def log2_ceil(n: int) -> int:
    return (n - 1).bit_length()


class Frame:
    """A program in the making, with the source of each of its parameters."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.program = Program(kernel.nest.__name__, kernel.geometry.threads)
        self.passings: list[Passing] = []
        self._named: dict[Hashable, Expr] = {}
        self.zero = constant(0, kernel.index_dtype)
        self.thread, self.block, self.blocks = (
            each.cast(kernel.index_dtype)
            for each in (self.program.thread, self.program.block, self.program.blocks)
        )
        kernel.nest(self)

    def _parameter(self, dtype: DType, passing: Passing, name: Hashable = None) -> Expr:
        name = name or (dtype, passing)
        if name not in self._named:
            self._named[name] = self.program.parameter(dtype)
            self.passings.append(passing)
        return self._named[name]

    def number(self, quantity: Quantity, name: Hashable = None) -> Expr:
        return self._parameter(self.kernel.index_dtype, Passing(t.AS_CONSTANT, -1, quantity), name)

    def count(self, *dims: int) -> Expr:
        return self.number(lambda job: job.count(dims), ("count", dims))

    def start(self, operand: int) -> Expr:
        """The address of an operand's first element, or a position's first value."""
        return self._parameter(int64, Passing(t.AS_ADDRESS, operand))

    def value(self, place: Expr, *, as_float32: bool = False) -> Expr:
        """A number, or a CPU tensor's one element. The host narrows it, as float64 is dear here."""
        way, dtype = (t.AS_FLOAT32, float32) if as_float32 else (t.AS_VALUE, place.dtype)
        return self._parameter(dtype, Passing(way, *place.detail))

    def report_failure(self) -> None:
        self.program.store(self._parameter(int64, Passing(t.AS_FLAG)), [constant(1, int32)])

    def stride(self, dim: int, operand: int) -> Any:
        step = self.kernel.steps[dim][operand]
        if step is None:
            return self.number(lambda job: job.dims[dim].strides[operand], ("stride", dim, operand))
        return step

    def offset(self, operand: int, site: Site) -> Expr:
        moving = [dim for dim in site if self.kernel.steps[dim][operand] != 0]
        return sum((site[dim] * self.stride(dim, operand) for dim in moving), self.zero)

    def address(self, operand: int, site: Site) -> Expr:
        offset = self.offset(operand, site).cast(int64)
        return self.start(operand) + offset * self.kernel.itemsizes[operand]

    def divider(self, divisor: Quantity) -> Callable[[Expr], tuple[Expr, Expr]]:
        """A function from an index to its quotient and remainder."""
        size = self.number(divisor)
        if self.kernel.index_dtype is int64:
            return lambda index: (index.quotient(size), index.residue(size))
        # Below 2^31, multiplying by a rounded-up reciprocal is exact, and far quicker.
        shift = self.number(lambda job: 31 + log2_ceil(divisor(job)))
        magic = self.number(lambda job: ceil_div(2**31 << log2_ceil(divisor(job)), divisor(job)))

        def divide(index: Expr) -> tuple[Expr, Expr]:
            a, b, bits = (each.cast(int64) & 0xFFFFFFFF for each in (index, magic, shift))
            quotient = (a * b).shift_unsigned(bits).cast(int32)
            return quotient, index - quotient * size

        return divide

    def unraveller(
        self, dims: Sequence[int], tiles: Mapping[int, int] | None = None
    ) -> Callable[[Expr], Site]:
        """A function from a flat index to its site. With ``tiles``, it counts those instead."""

        def extent(dim: int) -> Quantity:
            return lambda job: ceil_div(job.dims[dim].size, (tiles or {}).get(dim, 1))

        dividers = {dim: self.divider(extent(dim)) for dim in dims[:-1]}

        def unravel(index: Expr) -> Site:
            site = {}
            for dim, divide in dividers.items():
                index, site[dim] = divide(index)
            return site | {dims[-1]: index}

        return unravel
