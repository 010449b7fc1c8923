"""What a variable can hold while a function is lowered, and how two such values meet.

Beside the kinds here, that is a term, a tuple of values, or any Python object as a constant.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.expr import Expr
from nbgrad.kernels.routines.statements import Buffer
from nbgrad.kernels.routines.terms import literal

UNBOUND: Any = object()


@dataclass(frozen=True, eq=False)
class Unsure:
    """A variable that only some paths assign."""

    value: Any
    is_bound: Any


@dataclass(frozen=True, eq=False)
class Memory:
    buffer: Buffer
    dtype: DType  # as the user sees it
    name: str
    serial: int
    is_input: bool = False


@dataclass(frozen=True, eq=False)
class Array:
    """A view of one of the ``choices``: the one whose serial is ``which``.

    ``starts`` has an entry for each axis of the buffer, and the other tuples for each of the view.
    """

    choices: tuple[Memory, ...]
    which: Any
    starts: tuple[Any, ...]
    axes: tuple[int | None, ...]
    steps: tuple[Any, ...]
    shape: tuple[Any, ...]
    is_valid: Any = True  # if not, it may lie outside the buffer, and nothing is to touch it

    @property
    def dtype(self) -> DType:
        return self.choices[0].dtype

    @property
    def name(self) -> str:
        return self.choices[0].name

    @property
    def varying(self) -> tuple[Any, ...]:
        return self.which, self.starts, self.steps, self.shape, self.is_valid

    def but(self, **changes: Any) -> Array:
        return dataclasses.replace(self, **changes)

    def with_varying(self, parts: tuple[Any, ...]) -> Array:
        return self.but(**dict(zip(("which", "starts", "steps", "shape", "is_valid"), parts)))


@dataclass(frozen=True, eq=False)
class Items:
    """What a `for` loop runs over."""

    count: Any
    at: Callable[[Any], Any]
    sources: tuple[Any, ...] = ()
    is_tuple: bool = False
    is_iterator: bool = False  # if so, Python would use it up


class Listed(tuple[Any, ...]):
    """A list, which cannot be changed."""


class Table(tuple[Any, ...]):
    """A constant NumPy array, as its rows."""

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *(self[0].shape if self and isinstance(self[0], Table) else ())


def like(model: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A list and an array are held as tuples, but do not always behave as they do."""
    return (type(model) if isinstance(model, (Listed, Table)) else tuple)(items)


class Mismatch(Exception):
    """Values that no one variable can hold."""


def is_scalar(value: Any) -> bool:
    return isinstance(value, (Expr, int, float))


def describe(value: Any) -> str:
    if is_scalar(value):
        return "a number"
    if isinstance(value, Array):
        return f"a {len(value.shape)}-dimensional array of {value.dtype.name}"
    if isinstance(value, tuple):
        kind = {Listed: "list", Table: "constant array"}.get(type(value), "tuple")
        return f"a {kind} of {len(value)}"
    if isinstance(value, Items):
        return "an iterator" if value.is_iterator else "a range"
    return "None" if value is None else getattr(value, "__name__", f"a {type(value).__name__}")


def are_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(are_same, a, b))
    if isinstance(a, Array):
        return (a.choices, a.axes) == (b.choices, b.axes) and are_same(a.varying, b.varying)
    if isinstance(a, Unsure):
        return are_same((a.value, a.is_bound), (b.value, b.is_bound))
    return isinstance(a, (int, float, str)) and repr(a) == repr(b)


def map_scalars(value: Any, change: Callable[[Any], Any]) -> Any:
    if is_scalar(value):
        return change(value)
    if isinstance(value, tuple):
        return like(value, (map_scalars(each, change) for each in value))
    if isinstance(value, Array):
        return value.with_varying(map_scalars(value.varying, change))
    if isinstance(value, Unsure):
        return Unsure(*map_scalars((value.value, value.is_bound), change))
    return value


def blank(value: Any) -> Any:
    """A value of the same kind, made of zeros."""
    return map_scalars(value, lambda x: literal(0, x.dtype) if isinstance(x, Expr) else type(x)())


def arrays_in(value: Any) -> Iterator[Array]:
    if isinstance(value, Array):
        yield value
    elif isinstance(value, Unsure):
        yield from arrays_in(value.value)
    elif isinstance(value, (tuple, Items)):
        for each in value if isinstance(value, tuple) else value.sources:
            yield from arrays_in(each)


def blend(values: Sequence[Any], scalar: Callable[[Sequence[Any]], Any]) -> Any:
    """A value with the structure of all, and what ``scalar`` makes of numbers that differ."""
    first = values[0]
    if all(are_same(first, each) for each in values[1:]):
        return first
    if any(each is UNBOUND or isinstance(each, Unsure) for each in values):
        pairs = [(v.value, v.is_bound) if isinstance(v, Unsure) else (v, True) for v in values]
        model = blank(next(value for value, _ in pairs if value is not UNBOUND))
        return Unsure(*blend([(model, False) if p[0] is UNBOUND else p for p in pairs], scalar))
    for other in values:
        if describe(other) != describe(first):
            raise Mismatch(f"{describe(first)} on one path and {describe(other)} on another")
    if not isinstance(first, (Expr, int, float, tuple, Array)):
        raise Mismatch(f"{describe(first)} on one path and a different one on another")
    if isinstance(first, tuple):
        return like(first, (blend(column, scalar) for column in zip(*values)))
    if not isinstance(first, Array):
        return scalar(values)
    if len({(each.axes, len(each.starts)) for each in values}) > 1:
        raise Mismatch("views along different axes, or of arrays of different ranks")
    choices = sorted({memory for each in values for memory in each.choices}, key=lambda m: m.serial)
    return first.but(choices=tuple(choices)).with_varying(
        blend([v.varying for v in values], scalar)
    )
