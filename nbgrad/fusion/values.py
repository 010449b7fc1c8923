"""Turn loops over buffers into nodes, so that a value once made never changes unseen.

Repeated work becomes one node. A write that covers a buffer just gives it another value. Any other
becomes an update, and a later read of what it wrote goes straight to the value that was written.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from nbgrad.core import layout
from nbgrad.core.devices import device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import int32
from nbgrad.fusion.assembly import Assembly, fixed, without
from nbgrad.fusion.nodes import Kind, Node, are_apart, byte_range, seen_through
from nbgrad.kernels import loop as loops
from nbgrad.kernels.dims import halves
from nbgrad.kernels.expr import Expr, constant, require
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Loop, Operand
from nbgrad.kernels.values import parts

SPELLED_OUT = 4  # a fold over so few elements becomes a map
_LOOK_BACK = 8  # updates that a read is followed through

type Sources = Sequence[Node | None]


class Buffer:
    """The storage of a tensor whose values are not worked out yet."""

    __slots__ = ("__weakref__", "dtype", "is_external", "nbytes", "value")
    value: Node

    def __init__(self, value: Node, dtype: DType, is_external: bool = False) -> None:
        self.nbytes, self.dtype, self.is_external = value.nbytes, dtype, is_external
        self.hold(value)

    def hold(self, value: Node) -> None:
        self.value = value
        value.holders += 1


def _dense(shape: layout.Shape, like: Operand, absent: Sequence[int] = ()) -> Operand:
    """An operand for a new value, in the order of another."""
    dims = [dim for dim in range(len(shape)) if dim not in absent][::-1]
    dims.sort(key=lambda dim: abs(like.strides[dim]) or math.inf)
    return Operand(TENSOR, RESULT, like.dtype, layout.strides_in_order(shape, dims))


@functools.lru_cache(maxsize=1024)
def unchecked(body: Body) -> Body:
    return body.rewritten(lambda node: node.args[1] if node.op == "require" else node)


@functools.lru_cache(maxsize=1024)
def _checking(body: Body) -> loops.Fold:
    conditions = [node.args[0] for node in body.nodes if node.op == "require"]
    holds = functools.reduce(operator.and_, conditions)
    return loops.fold(require(holds, constant(0, int32)), 0, operator.or_)


class Values:
    def __init__(self) -> None:
        self._made: dict[Any, Node] = {}
        self._read_directly: set[Node] = set()
        self.name = ""  # of the operator being recorded

    def _node(
        self, kind: Kind, where: device, loop: Loop, sources: Sources, target: int, nbytes: int
    ) -> Node:
        node = Node(kind, where, nbytes)
        node.loop, node.sources, node.target, node.name = loop, sources, target, self.name
        self._read_directly.update(filter(None, sources))
        return node

    def note_read(self, node: Node) -> None:
        self._read_directly.add(node)

    def _shared(self, kind: Kind, where: device, loop: Loop, sources: Sources, target: int) -> Node:
        """A node whose loop writes all of its memory."""
        operands = [each[2:] for each in loop.operands]
        key = kind, where, loop.body, loop.shape, loop.folded, *operands, *sources
        node = self._made.get(key)
        if node is None or node.successor is not None:
            nbytes = byte_range(loop.shape, loop.operands[target])[1]
            node = self._made[key] = self._node(kind, where, loop, sources, target, nbytes)
        return node

    def _assembled(self, kind: Kind, where: device, shape: Any, made: Assembly, body: Body) -> Node:
        target = len(made.operands) - 1
        strides = made.operands[target].strides
        folded = tuple(dim for dim, stride in enumerate(strides) if not stride)
        return self._shared(
            kind, where, Loop(body, shape, made.operands, folded), made.sources, target
        )

    def read(self, buffer: Buffer, shape: layout.Shape, at: Operand) -> tuple[Node, Operand]:
        """Where to find some of a buffer's elements."""
        update, extent = buffer.value, None
        for _ in range(_LOOK_BACK):
            if update.base is None or update.kind is not Kind.MAP:
                break
            value = update.sources[0]
            assert value is not None
            if found := seen_through(update.loop, update.written, shape, at):
                if value.successor is None:
                    return value, found[0]._replace(on_host=at.on_host)
                break
            extent = extent or byte_range(shape, at)
            if not are_apart(extent, byte_range(update.loop.shape, update.written)):
                break
            update = update.base
        return buffer.value, at

    def check(self, where: device, loop: Loop, sources: Sources) -> Node:
        """The conditions that a loop requires, over only the dimensions along which they vary."""
        fold = _checking(loop.body)
        slots = Body((), (fold,)).used
        still = {
            dim: 0
            for dim in range(len(loop.shape))
            if not any(loop.operands[slot].strides[dim] for slot in slots)
        }
        made, shape = Assembly(), without(loop.shape, still)
        terms = made.copy(
            fold.terms, made.reader(sources, [fixed(o, still) for o in loop.operands])
        )
        slot = made.result(Operand(TENSOR, RESULT, int32, (0,) * len(shape)))
        body = made.body((), [(slot, fold._replace(terms=tuple(terms)))])
        return self._assembled(Kind.CHECK, where, shape, made, body)

    def _totals(self, where: device, loop: Loop, sources: Sources, at: Operand) -> Node:
        (fold,), made = loop.body.folds, Assembly()
        ranges = [range(loop.shape[dim]) for dim in loop.folded]
        if math.prod(map(len, ranges)) > SPELLED_OUT:
            terms = made.copy(fold.terms, made.reader(sources, loop.operands))
            body = made.body((), [(made.result(at), fold._replace(terms=tuple(terms)))])
            return self._assembled(Kind.FOLD, where, loop.shape, made, body)
        indices = (dict(zip(loop.folded, index)) for index in itertools.product(*ranges))
        readers = (
            made.reader(sources, [fixed(o, each) for o in loop.operands]) for each in indices
        )
        every = [made.own(fold.identity), *(made.copy(fold.terms, reader) for reader in readers)]
        total = loops.write(0, loops.accumulated(fold.dtype), fold.dtype)
        stored = made.own([store.value for store in total], accumulated=made.folded(fold, every))
        slot = made.result(at._replace(strides=without(at.strides, loop.folded)))
        body = made.body(made.stores(slot, stored))
        return self._assembled(Kind.MAP, where, without(loop.shape, loop.folded), made, body)

    def reduce(self, into: Buffer, loop: Loop, sources: Sources, target: int) -> None:
        """The totals are one node, and whatever is done with them is a map."""
        (fold,), where = loop.body.folds, into.value.device
        at = _dense(loop.shape, loop.operands[target]._replace(dtype=fold.dtype), loop.folded)
        total, ends = self._totals(where, loop, sources, at), dict.fromkeys(loop.folded, 0)
        operands = [fixed(operand, ends) for operand in (*loop.operands, at)]
        body = _finishing(loop.body, len(loop.operands))
        finish = Loop(body, without(loop.shape, ends), operands)
        used = [source if i in body.used else None for i, source in enumerate([*sources, total])]
        if (
            halves(loop.body, len(loop.operands)).is_plain
            and operands[target][2:] == operands[-1][2:]
        ):
            self._write(into, finish.shape, operands[target], total, operands[-1])
        else:
            self.map(into, finish, used, target)

    def map(self, into: Buffer, loop: Loop, sources: Sources, target: int) -> None:
        place = loop.operands[target]
        at = _dense(loop.shape, place)
        loop = loop._replace(operands=[*loop.operands[:target], at, *loop.operands[target + 1 :]])
        value = self._shared(Kind.MAP, into.value.device, loop, sources, target)
        self._write(into, loop.shape, place, value, at)

    def _write(self, into: Buffer, shape: Any, place: Operand, value: Node, at: Operand) -> None:
        covers = value.nbytes == into.nbytes and (place.strides, place.offset) == (at.strides, 0)
        if covers and not into.is_external:
            into.hold(value)
            return
        loop, last = Loop(loops.copying(at.dtype), shape, [at, place]), into.value
        if (
            last.base is not None
            and last.kind is Kind.MAP
            and (last.loop.shape, last.written[2:5]) == (shape, place[2:5])
            and last not in self._read_directly
        ):  # nothing has seen what this overwrites
            into.value, last.base.successor = last.base, None
        self.update(into, Kind.MAP, loop, [value, None], 1)

    def update(self, into: Buffer, kind: Kind, loop: Loop, sources: Sources, target: int) -> None:
        base = into.value
        is_private = base.holders == 1 and base.kind not in (Kind.CONSTANT, Kind.NUMBER)
        if not (into.is_external or base.base or is_private):
            base = copy_of(base, into.dtype)
        node = self._node(kind, base.device, loop, sources, target, base.nbytes)
        node.base, base.successor = base, node
        into.hold(node)

    def other(self, into: Buffer, loop: Loop, sources: Sources, target: int) -> None:
        into.hold(self._shared(Kind.OTHER, into.value.device, loop, sources, target))

    def product(self, into: Buffer, loop: Loop, sources: Sources, matrices: Any) -> None:
        node = self._shared(Kind.PRODUCT, into.value.device, loop, sources, 2)
        node.data = matrices
        into.hold(node)


@functools.lru_cache(maxsize=1024)
def _finishing(body: Body, slot: int) -> Body:
    """A reduction's stores, with its totals read from an operand."""
    totals = parts(loops.read(slot, body.folds[0].dtype))

    def bound(node: Expr) -> Expr:
        return totals[node.detail] if node.op == "accumulated" else node

    return Body(body.stores).rewritten(bound)


def copy_of(source: Node, dtype: DType, start: int = 0, stop: int | None = None) -> Node:
    """A node with memory of its own for some bytes of another."""
    nbytes = (source.nbytes if stop is None else stop) - start
    node, shape = Node(Kind.MAP, source.device, nbytes), (nbytes // dtype.itemsize,)
    if not nbytes:
        return Node(Kind.EMPTY, source.device, 0)
    operands = [
        Operand(TENSOR, 0, dtype, (1,), start // dtype.itemsize),
        Operand(TENSOR, RESULT, dtype, (1,)),
    ]
    node.loop = Loop(loops.copying(dtype), shape, operands)
    node.sources = [source, None]
    node.target = 1
    node.name = "copy"
    return node
