"""A routine over a batch, and the addresses of its elements."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nbgrad.core.dtypes import int64, uint8
from nbgrad.core.layout import Shape
from nbgrad.kernels.expr import Expr
from nbgrad.kernels.loop import RESULT, TENSOR, Operand
from nbgrad.kernels.routines.statements import (
    Access,
    Buffer,
    Clear,
    Repeat,
    Reserve,
    Routine,
    Statement,
    read,
    remade,
)
from nbgrad.kernels.routines.terms import (
    ENDLESS,
    ZERO,
    Substitution,
    Term,
    evaluate,
    given,
    is_static,
    literal,
    size,
    term,
)

USUAL_TURNS = 1000  # what a loop is taken to run, where data decide
_WEIGHTS = {"constant": 0, "size": 0, "call": 20, "div": 4, "sqrt": 4, "routine": USUAL_TURNS}

# The place of an element in the batch, and the number of the tile or the thread that has it.
ELEMENT, WORKER = given(int64), given(int64)


class Arrangement(NamedTuple):
    """How a device shares out a batch. A tape is read as it was written, so both go by one."""

    lanes: int  # neighbouring elements that are worked on as one
    workers: int
    copies: int  # of a result that several elements add to, which the caller sums


class Job(NamedTuple):
    """The operands are the inputs and then the outputs.

    Their strides are for the batch's dimensions, and an input's then for its own. An output is
    contiguous within each element. A tape that is ``interleaved`` is laid out as the device likes.
    """

    routine: Routine
    batch: Shape
    sizes: Mapping[Any, int]
    operands: Sequence[Operand]
    arrangement: Arrangement
    shared: frozenset[int] = frozenset()  # results that start at zero, for elements to add to
    interleaved: int | None = None


def length_of(buffer: Buffer, sizes: Mapping[Any, int]) -> int:
    return math.prod(max(evaluate(extent, sizes), 0) for extent in buffer.shape)


def private_bytes(routine: Routine, sizes: Mapping[Any, int]) -> int:
    return sum(length_of(each, sizes) * each.dtype.itemsize for each in routine.private)


def operations_in(routine: Routine, sizes: Mapping[Any, int], loop: Repeat | None = None) -> int:
    """About how many one element takes."""
    total = 0
    for step in routine.plan.steps[loop]:
        if isinstance(step, Repeat):
            is_known = is_static(step.count) and step.count is not ENDLESS
            turns = evaluate(step.count, sizes) if is_known else USUAL_TURNS
            total += max(turns, 0) * (1 + operations_in(routine, sizes, step))
        else:
            total += _WEIGHTS.get(step.op, 1) if isinstance(step, Expr) else 1
    return total


class Pattern(NamedTuple):
    """What a kernel is specialised on. A stride is 0, 1, or None for one given at run time."""

    routine: Routine
    rank: int
    strides: tuple[tuple[int | None, ...], ...]
    shared: frozenset[int]
    interleaved: int | None

    def is_interleaved(self, slot: int) -> bool:
        return slot == self.interleaved or slot >= len(self.strides)


class Addressing(NamedTuple):
    pattern: Pattern
    sizes: dict[Any, int]
    operands: list[Operand]  # with one for each private buffer, in the stage's scratch memory
    scratch: Any


def addressing(job: Job, slots: int) -> Addressing:
    """Each private buffer is there for so many elements at once."""
    rank, sizes = len(job.batch), dict(job.sizes)
    dims: list[tuple[int, tuple[int, ...]]] = []  # innermost first
    for dim in reversed(range(rank)):
        extent, steps = job.batch[dim], tuple(each.strides[dim] for each in job.operands)
        if dims and steps == tuple(dims[-1][0] * step for step in dims[-1][1]):
            dims[-1] = dims[-1][0] * extent, dims[-1][1]
        elif extent != 1:
            dims.append((extent, steps))
    sizes.update((("batch", dim), extent) for dim, (extent, _) in enumerate(dims))
    sizes["elements"] = math.prod(job.batch)
    patterns = []
    for slot, operand in enumerate(job.operands):
        outer, own = [steps[slot] for _, steps in dims], operand.strides[rank:]
        sizes.update((("stride", slot, i), step) for i, step in enumerate([*outer, *own]))
        patterns.append((*(s and None for s in outer), *(1 if s == 1 else None for s in own)))
        if slot in job.shared:
            copies = job.arrangement.copies
            sizes["copy", slot] = (operand.reach + 1) // copies if copies > 1 else 0
    operands, nbytes = list(job.operands), 0
    for buffer in job.routine.private:
        operands.append(Operand(TENSOR, RESULT, buffer.dtype, (), nbytes // buffer.dtype.itemsize))
        nbytes += -(-length_of(buffer, sizes) * buffer.dtype.itemsize * slots // 64) * 64 or 64
    pattern = Pattern(job.routine, len(dims), tuple(patterns), job.shared, job.interleaved)
    return Addressing(pattern, sizes, operands, (nbytes, uint8) if nbytes else None)


# From whether a buffer is the tape and its length, to an element's row in it and the pitch.
type Interleaving = Callable[[bool, Expr], tuple[Expr, Expr]]


def flattened(pattern: Pattern, interleaving: Interleaving) -> Routine:
    """The routine with two indices for each access, whose sum counts elements from an operand's
    start: a row, which is for an element of the batch, and an offset. A `Clear` has the row, the
    length and the pitch."""
    routine, rank = pattern.routine, pattern.rank
    rest, site = term(ELEMENT), []
    for dim in range(rank):
        extent = size(("batch", dim))
        site.append(rest if dim == rank - 1 else rest.residue(extent))
        rest = term(rest.quotient(extent))
    slots = {buffer: slot for slot, buffer in enumerate(routine.buffers)}

    def along(slot: int, indices: Sequence[Expr], first: int = 0) -> Expr:
        steps = (
            size(("stride", slot, i)) if step is None else step
            for i, step in enumerate(pattern.strides[slot][first:], first)
        )
        return sum((index * step for index, step in zip(indices, steps)), ZERO)

    def length(buffer: Buffer) -> Expr:
        return functools.reduce(operator.mul, buffer.shape, literal(1))

    def row_and_pitch(buffer: Buffer) -> tuple[Expr, Expr]:
        slot = slots[buffer]
        if pattern.is_interleaved(slot):
            return interleaving(slot == pattern.interleaved, length(buffer))
        copy = WORKER * size(("copy", slot)) if slot in pattern.shared else ZERO
        return along(slot, site) + copy, literal(1)

    def place(buffer: Buffer, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        slot, (row, pitch) = slots[buffer], row_and_pitch(buffer)
        if slot < len(routine.inputs) and slot != pattern.interleaved:
            return row, along(slot, indices, rank)
        offset: Expr = ZERO
        for index, extent in zip(indices, buffer.shape):
            offset = offset * extent + index
        return row, offset * pitch

    def moved_read(node: Term) -> Expr:
        if node.op != "read":
            return node
        return read(node.detail, place(node.detail, node.args[1:]), node.args[0])

    def moved(each: Statement) -> list[Statement]:
        if isinstance(each, Reserve):
            return []
        if isinstance(each, Clear):
            row, pitch = row_and_pitch(each.buffer)
            return [replace(each, indices=(row, length(each.buffer), pitch))]
        if isinstance(each, Access):
            return [replace(each, indices=place(each.buffer, each.indices))]
        return [each]

    routine = routine.mapped(Substitution(change=moved_read))
    outputs = *routine.outputs, *routine.private
    return routine.but(body=remade(routine.body, moved), outputs=outputs)


def sizes_in(routine: Routine) -> list[Expr]:
    return [node for node in routine.nodes if node.op == "size"]
