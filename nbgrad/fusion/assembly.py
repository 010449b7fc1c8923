"""Put a body together from pieces of others, with each operand and each expression only once."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nbgrad.core.layout import Shape
from nbgrad.fusion.nodes import Node
from nbgrad.kernels.expr import Expr, walk
from nbgrad.kernels.loop import RESULT, TENSOR, Body, Fold, Operand, Store, places, totals

type Parts = Sequence[Expr]
# From a load or a position, with its displacement already copied, to what replaces it.
type Leaf = Callable[[Expr, tuple[Expr, ...]], Expr]

_MOST_BODIES = 8192
# Equal bodies are one object, so that every cache of kernels finds them quickly.
_bodies: collections.OrderedDict[Any, Body] = collections.OrderedDict()


def fixed(operand: Operand, index: Mapping[int, int]) -> Operand:
    """The operand with some dimensions held at an index, and dropped."""
    if not index:
        return operand
    offset = operand.offset + sum([operand.strides[dim] * at for dim, at in index.items()])
    return operand._replace(offset=offset, strides=without(operand.strides, index))


def without(values: Sequence[int], dims: Any) -> Shape:
    return tuple([value for dim, value in enumerate(values) if dim not in dims])


class Assembly:
    def __init__(self) -> None:
        self.operands: list[Operand] = []
        self.sources: list[Node | None] = []
        self._slots: dict[Any, int] = {}
        self._exprs: dict[Any, Expr] = {}
        self._numbers: dict[int, int] = {}

    def slot(self, source: Node | None, operand: Operand) -> int:
        key = source, operand.kind, *operand[2:]
        if key not in self._slots:
            self._slots[key] = self.add(source, operand)
        return self._slots[key]

    def add(self, source: Node | None, operand: Operand) -> int:
        self.operands.append(operand)
        self.sources.append(source)
        return len(self.operands) - 1

    def expr(self, like: Expr, args: tuple[Expr, ...], detail: Any) -> Expr:
        spelled = repr(detail) if like.op == "constant" else detail  # 0.0 equals -0.0
        key = like.op, like.dtype, spelled, *[self._numbers[id(arg)] for arg in args]
        found = self._exprs.get(key)
        if found is None:
            found = self._exprs[key] = Expr(like.op, like.dtype, args, detail)
            self._numbers[id(found)] = len(self._numbers)
        return found

    def access(self, leaf: Expr, args: tuple[Expr, ...], source: Node | None, at: Operand) -> Expr:
        return self.expr(leaf, args, (self.slot(source, at), leaf.detail[1]))

    def copy(self, roots: Sequence[Expr], leaf: Leaf, **bound: Parts) -> list[Expr]:
        """``bound`` gives the values of a fold's placeholders."""
        copies: dict[int, Expr] = {}
        for node in walk(roots):
            args = tuple([copies[id(arg)] for arg in node.args])
            if node.op in ("load", "position"):
                copies[id(node)] = leaf(node, args)
            elif node.op in bound:
                copies[id(node)] = bound[node.op][node.detail]
            else:
                copies[id(node)] = self.expr(node, args, node.detail)
        return [copies[id(root)] for root in roots]

    def own(self, roots: Sequence[Expr], **bound: Parts) -> list[Expr]:
        """Expressions whose operands are already this assembly's."""
        return self.copy(roots, lambda leaf, args: self.expr(leaf, args, leaf.detail), **bound)

    def reader(self, sources: Sequence[Node | None], operands: Sequence[Operand]) -> Leaf:
        return lambda leaf, args: self.access(
            leaf, args, sources[leaf.detail[0]], operands[leaf.detail[0]]
        )

    def folded(self, fold: Fold, terms: Iterable[Parts]) -> Parts:
        total, *others = terms
        for each in others:
            total = self.own(fold.combined, accumulated=total, incoming=each)
        return total

    def result(self, operand: Operand) -> int:
        return self.add(None, operand._replace(kind=TENSOR, argument=RESULT, on_host=False))

    def stores(self, slot: int, values: Parts) -> tuple[Store, ...]:
        return tuple(map(Store, self.own(places(slot, self.operands[slot].dtype)), values))

    def body(
        self, stores: Sequence[Store], folds: Sequence[tuple[int, Fold]] = (), scans: bool = False
    ) -> Body:
        """A map, or the plain totals of ``folds`` in their slots with the stores beside.

        If it ``scans``, the stores read its one fold instead.
        """
        numbers = self._numbers
        roots = [expr for store in stores for expr in store]
        for _, fold in folds:
            roots += [*fold.terms, *self.own(fold.identity), *self.own(fold.combined)]
        outline = len(stores), scans, *[(slot, fold.regroupable) for slot, fold in folds]
        key = *self._exprs, outline, *[numbers[id(root)] for root in roots]
        body = _bodies.get(key)
        if body is None:
            slots, plain = [slot for slot, _ in folds], tuple(fold for _, fold in folds)
            is_plain = folds and not scans
            body = totals(slots, plain, tuple(stores)) if is_plain else Body(tuple(stores), plain)
            _bodies[key] = body
            if len(_bodies) > _MOST_BODIES:
                _bodies.popitem(last=False)
        return body
