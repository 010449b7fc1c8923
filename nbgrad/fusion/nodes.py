"""The values of a trace. Each is the contents of some memory, and says how that is worked out."""

import enum
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from nbgrad.backends.base import Product
from nbgrad.backends.launch import is_in_step
from nbgrad.core.devices import device
from nbgrad.core.layout import Shape
from nbgrad.kernels.loop import Body, Loop, Operand

_count = itertools.count().__next__
_WEIGHTS = {"call": 16, "div": 4, "rem": 4, "sqrt": 4, "constant": 0, "load": 0, "accumulated": 0}
_WEIGHTS["routine"] = 130  # a loop: too dear to repeat, but not to inline


class Kind(enum.Enum):
    INPUT = "memory that existed before; `data` is an Array over it"
    NUMBER = "a Python number in `data`, which is an argument if it has an `origin`"
    CONSTANT = "memory that was filled while tracing; `data` is an Array over it"
    EMPTY = "memory that nothing has written"
    MAP = "a loop that writes each of its elements, from others at affine places"
    FOLD = "a reduction that stores its totals as they are"
    CHECK = "a reduction that is run only to see whether it fails"
    OTHER = "a scan or a scatter, which shares its kernel with nothing"
    PRODUCT = "a loop that can run as matrices; `data` has their shape, slots and strides"
    CALL = "a Python function of one tensor; `data` has it and the two specs"
    EXCHANGE = "a call that other processes take part in; `data` is an `Exchange`"
    JOB = "a user's routine over a batch, which has no memory; `data` is the job"
    PART = "one of the results of its only source, a job; `data` is its slot there"

    __hash__ = object.__hash__


class Node:
    """The loop reads each operand from the node in ``sources``, and writes operand ``target``.

    A node with a ``base`` is an update: it writes into that node's memory, which ends the base's
    life. Offsets count from the start of the memory.
    """

    __slots__ = (
        "base",
        "data",
        "device",
        "follows",
        "holders",
        "kind",
        "loop",
        "name",
        "nbytes",
        "order",
        "origin",
        "sources",
        "successor",
        "target",
    )
    loop: Loop

    def __init__(self, kind: Kind, where: device, nbytes: int, data: Any = None) -> None:
        self.kind, self.device, self.nbytes, self.data = kind, where, nbytes, data
        self.order, self.name = _count(), ""
        self.sources: Sequence[Node | None] = ()
        self.target = self.holders = 0  # holders are the buffers that have had it as their value
        self.base: Node | None = None
        self.successor: Node | None = None
        self.follows: Node | None = None  # for an exchange: the one before it
        self.origin: Any = None  # for an argument: from a Script to an expression that gives it

    @property
    def written(self) -> Operand:
        return self.loop.operands[self.target]

    @property
    def size(self) -> int:
        return math.prod(self.loop.shape)

    @property
    def is_plain_map(self) -> bool:
        return self.kind is Kind.MAP and self.base is None

    @property
    def is_check(self) -> bool:
        return self.kind is Kind.CHECK or (self.kind is Kind.JOB and bool(self.data.routine.faults))

    def reads(self) -> Iterator[tuple[int, Node, Operand]]:
        for slot, source in enumerate(self.sources):
            if source is not None:
                yield slot, source, self.loop.operands[slot]

    def needs(self) -> list[Node]:
        return [node for node in (*self.sources, self.base, self.follows) if node is not None]

    def product(self, operands: Sequence[Operand]) -> Product:
        """With the places of ``operands``, which are its loop's."""
        shape, *own = self.data
        return Product(shape, *(operands[slot]._replace(strides=strides) for slot, strides in own))


@functools.lru_cache(maxsize=4096)
def cost_of(body: Body) -> int:
    """In units of an addition."""
    return sum(_WEIGHTS.get(node.op, 1) for node in body.nodes)


def footprint(shape: Shape, operand: Operand) -> int:
    """How many elements of an operand a loop touches."""
    return math.prod([size for size, stride in zip(shape, operand.strides) if stride])


def byte_range(shape: Shape, operand: Operand) -> tuple[int, int]:
    extents = [(size - 1) * stride for size, stride in zip(shape, operand.strides)]
    low = operand.offset + sum(extent for extent in extents if extent < 0)
    high = operand.offset + sum(extent for extent in extents if extent > 0) + operand.reach + 1
    return low * operand.dtype.itemsize, high * operand.dtype.itemsize


def are_apart(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return first[1] <= second[0] or second[1] <= first[0]


def can_overwrite(shape: Shape, written: Operand, read: Operand) -> bool:
    """Whether a loop may read so from the memory that it writes."""
    if read.offset == written.offset and is_in_step(read, written, shape):
        return True
    return are_apart(byte_range(shape, read), byte_range(shape, written))


def seen_through(
    writer: Loop, written: Operand, shape: Shape, read: Operand
) -> Sequence[Operand] | None:
    """The writer's operands over another loop, which reads what it wrote.

    None unless each index of that loop picks an index of the writer by an affine rule.
    """
    if read.dtype is not written.dtype or read.reach:
        return None
    if (shape, read.strides, read.offset) == (writer.shape, written.strides, written.offset):
        return writer.operands
    outermost_first = sorted(range(len(writer.shape)), key=written.strides.__getitem__)[::-1]

    def digits(distance: int) -> list[int] | None:
        found, rest = [0] * len(writer.shape), abs(distance)
        for dim in outermost_first:
            if written.strides[dim] > 0:
                count, rest = divmod(rest, written.strides[dim])
                found[dim] = count if distance > 0 else -count
        return None if rest else found

    rows: list[Any] = [digits(n) for n in (read.offset - written.offset, *read.strides)]
    if None in rows:
        return None
    start, *steps = rows
    for dim, size in enumerate(writer.shape):
        extents = [(n - 1) * step[dim] for n, step in zip(shape, steps)]
        low, high = (start[dim] + sum(e for e in extents if e * sign > 0) for sign in (-1, 1))
        if low < 0 or high >= size:
            return None

    def along(index: list[int], operand: Operand) -> int:
        return sum([count * stride for count, stride in zip(index, operand.strides)])

    return [
        operand._replace(
            offset=operand.offset + along(start, operand),
            strides=tuple([along(step, operand) for step in steps]),
        )
        for operand in writer.operands
    ]


def ancestors(roots: Sequence[Node], given: Any = ()) -> list[Node]:
    """The roots and all that they need, oldest first. What is ``given`` needs nothing."""
    found, seen = list(dict.fromkeys(roots)), set(roots)
    for node in found:
        for source in () if node in given else node.needs():
            if source not in seen:
                seen.add(source)
                found.append(source)
    return sorted(found, key=lambda node: node.order)
