"""What a kernel does, in terms that suit any device.

A `Body` is the work on one element. It knows dtypes but no sizes, so one body serves every shape.
A `Loop` runs a body over a shape, and says where each operand's elements are.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbgrad.core.dtypes import bool_, int16, int64, uint8
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.layout import Shape, Strides
from nbgrad.core.spec import CONJ, NEG
from nbgrad.kernels import narrow
from nbgrad.kernels.expr import Expr, rewrite, walk
from nbgrad.kernels.values import Value, cast, from_parts, parts

# Where an operand comes from.
TENSOR, NUMBER, POSITION = range(3)
RESULT = -1  # the `argument` of the tensor that a launch allocates and returns


class Operand(NamedTuple):
    """At loop index ``i``, the element ``offset + i · strides`` of a launch's argument.

    A ``POSITION`` has no memory: that sum is itself its value, which makes counters and
    run-time constants. ``reach`` is how many elements further a displacement may go. A tensor that
    is ``on_host`` in a loop on an accelerator has a single element.
    """

    kind: int
    argument: int
    dtype: DType
    strides: Strides
    offset: int = 0
    reach: int = 0
    on_host: bool = False


def position(strides: Strides, start: int = 0) -> Operand:
    return Operand(POSITION, 0, int64, strides, start)


class Store(NamedTuple):
    """Write ``value`` where the load ``place`` reads."""

    place: Expr
    value: Expr


class Fold(NamedTuple):
    """A running combination of ``terms``, which the body's stores read through `accumulated`.

    Each field has an entry per real component. The CPU scans a fold that is not ``regroupable``
    strictly in order; a GPU has to regroup them all.
    """

    terms: tuple[Expr, ...]
    identity: tuple[Expr, ...]
    combined: tuple[Expr, ...]
    regroupable: bool

    @property
    def dtype(self) -> DType:
        return from_parts(self.terms).dtype


@dataclass(frozen=True, eq=False)
class Body:
    """With ``folds`` to reduce, the ``stores`` run once per result, and those ``beside`` for every
    element. The folds' components are numbered through, in `accumulated` and `Fold.combined`."""

    stores: tuple[Store, ...]
    folds: tuple[Fold, ...] = ()
    beside: tuple[Store, ...] = ()

    @functools.cached_property
    def fold(self) -> Fold | None:
        """All the folds as one."""
        if len(self.folds) < 2:
            return self.folds[0] if self.folds else None
        terms, identity, combined = (
            tuple(expr for group in groups for expr in group)
            for groups in zip(*(fold[:3] for fold in self.folds))
        )
        return Fold(terms, identity, combined, regroupable=True)

    def roots(self) -> list[Expr]:
        groups = *self.stores, *self.beside, *(group for fold in self.folds for group in fold[:3])
        return [expr for group in groups for expr in group]

    def with_roots(self, roots: Iterable[Expr]) -> Body:
        new = iter(roots)
        stores, beside = (
            tuple(Store(next(new), next(new)) for _ in each) for each in (self.stores, self.beside)
        )
        folds = []
        for fold in self.folds:
            terms, identity, combined = (tuple(next(new) for _ in group) for group in fold[:3])
            folds.append(Fold(terms, identity, combined, fold.regroupable))
        return Body(stores, tuple(folds), beside)

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return walk(self.roots())

    @functools.cached_property
    def used(self) -> frozenset[int]:
        """The operands that it touches."""
        return frozenset(node.detail[0] for node in self.nodes if node.op in ("load", "position"))

    @functools.cached_property
    def written(self) -> frozenset[int]:
        return frozenset(store.place.detail[0] for store in (*self.stores, *self.beside))

    @functools.cached_property
    def displaced(self) -> frozenset[int]:
        return frozenset(node.detail[0] for node in self.nodes if node.op == "load" and node.args)

    @property
    def scatters(self) -> bool:
        return not self.written.isdisjoint(self.displaced)

    @functools.cached_property
    def can_fail(self) -> bool:
        return any(node.op == "require" for node in self.nodes)

    def rewritten(self, change: Callable[[Expr], Expr]) -> Body:
        return self.with_roots(rewrite(self.roots(), change))


class Loop(NamedTuple):
    """A body with a fold is reduced over the ``folded`` dimensions, or scanned along the one.

    One that ``recurs`` gets the kernel that suits large inputs, whatever its size.
    """

    body: Body
    shape: Shape
    operands: Sequence[Operand]
    folded: tuple[int, ...] = ()
    scans: bool = False
    recurs: bool = False


def places(operand: int, dtype: DType, displacement: Expr | None = None) -> list[Expr]:
    """Loads of an element's components, as they are stored."""
    stored = uint8 if dtype is bool_ else dtype.to_real() if dtype.computed_as is dtype else int16
    args = () if displacement is None else (displacement * dtype.itemsize,)
    offsets = range(0, dtype.itemsize, stored.itemsize)
    return [Expr("load", stored, args, (operand, offset)) for offset in offsets]


def _apply_flags(value: Any, flags: int) -> Any:
    value = value.conj() if flags & CONJ else value
    return -value if flags & NEG else value


def read(operand: int, dtype: DType, flags: int = 0, displacement: Expr | None = None) -> Any:
    """An operand's element, or the one ``displacement`` elements after it."""
    value = from_parts(places(operand, dtype, displacement))
    if dtype.computed_as is not dtype:
        value = narrow.widen(value, dtype)
    return _apply_flags(cast(value, dtype), flags)


def read_position(operand: int) -> Expr:
    return Expr("position", int64, (), (operand, 0))


def write(
    operand: int, value: Value, dtype: DType, flags: int = 0, displacement: Expr | None = None
) -> tuple[Store, ...]:
    """The stores after which `read` gives ``value``, cast to ``dtype``."""
    components = parts(_apply_flags(cast(value, dtype), flags))
    if dtype.computed_as is not dtype:
        components = (narrow.narrow(components[0], dtype),)
    targets = places(operand, dtype, displacement)
    return tuple(Store(place, part.cast(place.dtype)) for place, part in zip(targets, components))


@functools.cache
def copying(dtype: DType) -> Body:
    """The body that copies operand 0 to operand 1."""
    return Body(tuple(map(Store, places(1, dtype), places(0, dtype))))


@functools.cache
def filling(dtype: DType) -> Body:
    """The body that sets operand 0 to zero."""
    return Body(write(0, cast(0, dtype), dtype))


def rounded(value: Value, dtype: DType) -> Any:
    """``value`` as it would be after a trip through memory of ``dtype``."""
    result = cast(value, dtype)
    if dtype.computed_as is dtype:
        return result
    return narrow.widen(narrow.narrow(result, dtype), dtype)


def _placeholder(op: str, dtype: DType, first: int = 0) -> Any:
    components = range(first, first + 1 + dtype.is_complex)
    return from_parts([Expr(op, dtype.to_real(), (), i) for i in components])


def accumulated(dtype: DType, first: int = 0) -> Any:
    """The value of a body's fold: of several, the one whose components start at ``first``."""
    return _placeholder("accumulated", dtype, first)


def renumbered(fold: Fold, by: int) -> Fold:
    """The fold with its components numbered ``by`` later."""

    def moved(node: Expr) -> Expr:
        is_placeholder = node.op in ("accumulated", "incoming")
        return Expr(node.op, node.dtype, (), node.detail + by) if is_placeholder else node

    return fold._replace(combined=tuple(rewrite(fold.combined, moved))) if by else fold


def totals(slots: Sequence[int], folds: Sequence[Fold], beside: tuple[Store, ...] = ()) -> Body:
    """The body that stores each fold as it is, in one of ``slots``. Each is numbered from 0."""
    stores: tuple[Store, ...] = ()
    numbered = []
    for slot, each in zip(slots, folds):
        numbered.append(renumbered(each, len(stores)))
        stores += write(slot, accumulated(each.dtype, len(stores)), each.dtype)
    return Body(stores, tuple(numbered), beside)


def fold(
    term: Value, identity: complex, combine: Callable[[Any, Any], Value], regroupable: bool = True
) -> Fold:
    combined = combine(accumulated(term.dtype), _placeholder("incoming", term.dtype))
    return Fold(parts(term), parts(cast(identity, term.dtype)), parts(combined), regroupable)
