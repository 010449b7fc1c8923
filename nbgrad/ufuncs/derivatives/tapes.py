"""A forward routine that writes a tape, and the reverse one that reads it."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nbgrad.core.dtypes import bool_, float32, float64, int32, int64
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.routines.cleaning import cleaned, pruned, without_needless_clears
from nbgrad.kernels.routines.statements import (
    Buffer,
    Check,
    Fault,
    Load,
    Repeat,
    Routine,
    Statement,
    Store,
    read,
)
from nbgrad.kernels.routines.terms import (
    TRUE,
    ZERO,
    Substitution,
    given,
    is_static,
    literal,
    size,
    term,
    value_of,
)
from nbgrad.ufuncs.derivatives.adjoints import Ends, Reversal, cell_stores
from nbgrad.ufuncs.derivatives.jacobians import Direction, in_lanes, in_turn
from nbgrad.ufuncs.derivatives.saving import to_tape
from nbgrad.ufuncs.derivatives.slopes import spelling_out, without_rules

# With so few numbers to differentiate by, their tangents are carried and the tape is the Jacobian.
MOST_DIRECTIONS, MOST_WITH_ARRAYS = 8, 2
TAPE = "the tape"  # the name of its size, which no layout can spell


class TapeFull(RuntimeError):
    """The tape needs more room than it was given."""


class Taping(NamedTuple):
    """``forward`` takes two more inputs, where its tape starts and where it must end by, and has
    that as a last output. ``reverse`` takes the inputs, the `Ends`, where the tape ends, and the
    tape."""

    forward: Routine
    reverse: Routine
    words: Expr | None  # for one element, if sizes decide that
    counting: Routine | None  # if not, what finds out: it has the forward routine's inputs


class _Tape:
    """A stack of words, as wide as the routine's floats."""

    def __init__(self, routine: Routine) -> None:
        floats = {each.dtype for each in (*routine.inputs, *routine.outputs) if not each.is_number}
        self.word = int32 if float32 in floats and float64 not in floats else int64
        self.buffer = Buffer(self.word, (size(TAPE),))
        self.start, self.stop, self.top = (Buffer(int64, ()) for _ in range(3))

    def _bits(self, value: Expr) -> list[Expr]:
        if value.dtype.is_floating_point:
            value = value.bitcast()
        if value.dtype.itemsize > self.word.itemsize:
            return [value.cast(int32), (value >> 32).cast(int32)]
        return [value.cast(self.word)]

    def _value(self, dtype: DType, words: Any) -> Expr:
        value = next(words)
        if dtype.itemsize > self.word.itemsize:
            value = value.cast(int64) & 0xFFFFFFFF | next(words).cast(int64) << 32
        whole = {float32: int32, float64: int64}.get(dtype)
        return value.cast(whole).bitcast() if whole else value.cast(dtype)

    def _flags(self, values: Sequence[Expr]) -> list[Sequence[Expr]]:
        flags = [each for each in values if each.dtype is bool_]
        return [flags[at : at + 31] for at in range(0, len(flags), 31)]

    def packed(self, values: Sequence[Expr]) -> list[Expr]:
        words = [word for each in values if each.dtype is not bool_ for word in self._bits(each)]
        for flags in self._flags(values):
            bits = (flag.cast(self.word) << i for i, flag in enumerate(flags))
            words.append(functools.reduce(operator.or_, bits))
        return words

    def unpacked(self, values: Sequence[Expr], at: Expr) -> list[tuple[Expr, Expr]]:
        words = (read(self.buffer, [at + i]) for i in itertools.count())
        pairs = [
            (each, self._value(each.dtype, words)) for each in values if each.dtype is not bool_
        ]
        for flags, word in zip(self._flags(values), words):
            pairs += [(flag, word & 1 << i != 0) for i, flag in enumerate(flags)]
        return pairs

    def moved(self, count: int) -> tuple[Expr, list[Statement]]:
        """The top of the stack, and the statements that read it and then move it."""
        top = given(int64)
        return top, [Load(TRUE, self.top, (), top), Store(TRUE, self.top, (), top + count)]

    def push(self, values: Sequence[Expr], is_checked: bool) -> list[Statement]:
        words = self.packed(values)
        top, made = self.moved(len(words))
        if is_checked:
            made.append(Check(read(self.stop) < top + len(words), Fault(TapeFull, ("",))))
        return made + [Store(TRUE, self.buffer, (top + i,), word) for i, word in enumerate(words)]

    def forward(self, routine: Routine, body: Sequence[Statement]) -> Routine:
        inputs, outputs = (*routine.inputs, self.start, self.stop), (*routine.outputs, self.buffer)
        return Routine([Store(TRUE, self.top, (), read(self.start)), *body], inputs, outputs)

    def reverse(self, routine: Routine, ends: Ends, body: Sequence[Statement]) -> Routine:
        inputs = *routine.inputs, *ends.seeds.values(), ends.absent, self.stop, self.buffer
        return Routine(body, inputs, tuple(ends.gradients.values()))


def _with_ends(
    block: Sequence[Statement],
    edit: Callable[[Any, list[Statement]], list[Statement]],
    key: Any = None,
) -> list[Statement]:
    """Each block as ``edit`` leaves it, given its loop's counter or None."""
    inner = (
        replace(each, body=_with_ends(each.body, edit, each.counter))
        if isinstance(each, Repeat)
        else each
        for each in block
    )
    return edit(key, list(inner))


def _finished(forward: Routine) -> Routine:
    return without_needless_clears(cleaned(forward))


def _by_steps(routine: Routine, ends: Ends) -> Taping:
    tape, spelled = _Tape(routine), spelling_out()
    reverse = tape.reverse(routine, ends, Reversal(routine, ends).body).mapped(spelled)
    reverse, forward = pruned(reverse), routine.mapped(spelled)
    by_loop = to_tape(forward, reverse.roots)
    taped = {loop and loop.counter: values for loop, values in by_loop.items()}
    counts = {key: len(tape.packed(values)) for key, values in taped.items()}

    def words_of(key: Any, block: Sequence[Statement]) -> Expr:
        loops = (each for each in block if isinstance(each, Repeat))
        inner = (each.turns * words_of(each.counter, each.body) for each in loops)
        return term(sum(inner, literal(counts.get(key, 0))))

    words = words_of(None, forward.body)
    is_known, restored = is_static(words), Substitution()

    def pushing(key: Any, block: list[Statement]) -> list[Statement]:
        return block + tape.push(taped[key], not is_known) if key in taped else block

    def popping(key: Any, block: list[Statement]) -> list[Statement]:
        if key not in taped:
            return block
        top, popped = tape.moved(-counts[key])
        for value, again in tape.unpacked(taped[key], top - counts[key]):
            restored[value] = again
        return popped + block

    body = [Store(TRUE, tape.top, (), read(tape.stop)), *_with_ends(reverse.body, popping)]
    reverse = reverse.but(body=body).mapped(restored)
    forward = tape.forward(forward, _with_ends(forward.body, pushing))
    if is_known:
        return Taping(_finished(forward), reverse, words, None)
    total, count = given(int64), Buffer(int64, ())
    ending = [Load(TRUE, tape.top, (), total), Store(TRUE, count, (), total)]
    counting = cleaned(forward.but(body=[*forward.body, *ending], outputs=(count,)))
    return Taping(_finished(forward), reverse, None, counting)


def _by_jacobian(routine: Routine, ends: Ends, has_lanes: bool) -> Taping | None:
    """For a few inputs and outputs. It needs no second sweep, and no memory for each step."""
    stores = {output: cell_stores(routine, output) for output in ends.seeds}
    shapes: Any = [[*map(value_of, each.shape)] for each in ends.gradients]
    if None in stores.values() or any(None in shape for shape in shapes):
        return None
    has_arrays = any(each.dtype.is_floating_point for each in routine.private)
    if sum(map(math.prod, shapes)) > (MOST_WITH_ARRAYS if has_arrays else MOST_DIRECTIONS):
        return None
    tape, cells = _Tape(routine), [store for each in stores.values() for store in each or ()]
    directions = [
        Direction(buffer, place)
        for buffer, shape in zip(ends.gradients, shapes)
        for place in itertools.product(*map(range, shape))
    ]
    carry = in_lanes if has_lanes and not has_arrays and len(directions) > 1 else in_turn
    carrying = carry(routine, directions, [cell.value for cell in cells])
    # Leaves that stand for the entries, some of which may be one term.
    pairs = tape.unpacked([given(each.dtype) for each in carrying.results], ZERO)
    body: list[Statement] = []
    for ((buffer, place), cell), (_, slope) in zip(itertools.product(directions, cells), pairs):
        g = read(ends.seeds[cell.buffer], cell.indices)
        share = select(g == 0, 0, g * slope).cast(buffer.dtype)
        body.append(Store(TRUE, ends.gradients[buffer], (*map(literal, place),), share, adds=True))
    forward = tape.forward(routine, [*carrying.body, *tape.push(carrying.results, False)])
    words = literal(len(tape.packed(carrying.results)))
    return Taping(_finished(without_rules(forward)), tape.reverse(routine, ends, body), words, None)


@functools.lru_cache(maxsize=1024)
def taping(routine: Routine, tracked: tuple[int, ...], has_lanes: bool) -> Taping:
    """If it ``has_lanes``, those of a vector are free for one element's use."""
    ends = Ends.of(routine, tracked)
    return _by_jacobian(routine, ends, has_lanes) or _by_steps(routine, ends)
