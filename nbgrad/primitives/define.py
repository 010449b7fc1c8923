"""The `pointwise` decorator, which turns scalar mathematics into a public function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from nbgrad.core.spec import Key, Spec
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.maps import Map
from nbgrad.graph.families.pointwise import ALL, REAL, Pointwise, Promotion
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import Writes
from nbgrad.graph.naming import named
from nbgrad.graph.out import compute_into
from nbgrad.graph.overrides import claimants, intercept
from nbgrad.graph.plans import SPECS, as_operand, is_array
from nbgrad.kernels import complex_math
from nbgrad.kernels.expr import Expr, call
from nbgrad.kernels.values import Complex, cast

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

__all__ = ["ALL", "INT_TO_FLOAT", "REAL", "TO_BOOL", "TO_REAL", "Operator", "math", "pointwise"]

INT_TO_FLOAT, TO_BOOL, TO_REAL = Promotion.INT_TO_FLOAT, Promotion.TO_BOOL, Promotion.TO_REAL


class Operator(Protocol):
    """A function of tensors, which inside a body or a rule is a function of their elements."""

    __name__: str
    in_place: Callable[..., Tensor]  # writes to its first operand
    definition: Pointwise
    primitive: Primitive
    writes: Writes

    def __call__(self, *operands: Any, **out: Any) -> Any: ...


def math(name: str, *values: Any) -> Any:
    """A function of C's math library, on real or complex elements."""
    if isinstance(values[0], Complex):
        return complex_math.FUNCTIONS[name](*values)
    return call(name, *values)


def _inline(definition: Pointwise, operands: Sequence[Any]) -> Any:
    """The body on elements, of which some may be literals."""
    promoted = [name not in definition.exact for name in definition.operands]
    values = [o for o, votes in zip(operands, promoted) if votes and isinstance(o, (Expr, Complex))]
    dtype = max((value.dtype for value in values), key=lambda dtype: dtype.kind)
    operands = [cast(o, dtype) if votes else o for o, votes in zip(operands, promoted)]
    value = definition.body(*operands)
    return value if mode.on_elements is None else mode.on_elements(definition, operands, value)


def pointwise(
    *,
    numbers: Sequence[str] = (),
    name: str | None = None,
    may_repeat: bool = False,
    **options: Any,
) -> Callable[[Callable[..., Any]], Operator]:
    """Define an elementwise operator. `Pointwise` describes the options.

    ``numbers`` names the operands that may be Python numbers. Factors always may. With
    ``may_repeat``, the in-place form accepts a tensor whose elements share memory.
    """

    def decorate(body: Callable[..., Any]) -> Operator:
        definition = Pointwise(body, name or body.__name__.strip("_"), **options)

        def instantiate(keys: tuple[Key, ...], *result: Spec) -> Map:
            if len(keys) != len(definition.operands):
                raise TypeError(f"{definition.name}() takes {len(definition.operands)} operands")
            for position, (operand, key) in enumerate(zip(definition.operands, keys), 1):
                if not isinstance(key, Spec) and operand not in (*numbers, *definition.factors):
                    raise TypeError(
                        f"{definition.name}(): the argument at position {position} must be Tensor, "
                        f"not {key.__name__}"
                    )
            return Map(keys, *result, definition=definition)

        primitive = Primitive(definition.name, instantiate)
        writes = Writes(primitive, may_repeat=may_repeat)

        def slowly(operands: tuple[Any, ...], out: Any) -> Any:
            if claimants((*operands, out)):
                return intercept(function, operands, {} if out is None else {"out": out})
            if out is not None:
                return compute_into(writes, out, operands)
            if any(isinstance(operand, (Expr, Complex)) for operand in operands):
                return _inline(definition, operands)
            return primitive.miss(operands)

        def write_slowly(*operands: Any) -> Any:
            if claimants(operands):
                return intercept(in_place, operands, {})
            return writes.miss((operands[0], *operands))

        build = {1: _unary, 2: _binary}.get(len(definition.operands), _general)
        function, in_place = build(primitive.table.get, slowly, writes.table.get, write_slowly)
        named(function, body.__name__, body.__doc__)
        named(in_place, f"{body.__name__}_", f"`{body.__name__}`, in place.")
        for each in (function, in_place):
            each.__module__, each.intercepts = body.__module__, True
        function.in_place, function.primitive, function.writes = in_place, primitive, writes
        function.definition = definition
        return function

    return decorate


# The functions below are spelled out per arity, as they are the whole cost of a small operator.


def _unary(lookup: Any, slowly: Any, lookup_write: Any, write_slowly: Any) -> tuple[Any, Any]:
    def function(input: Any, *, out: Tensor | None = None) -> Any:
        plan = lookup((getattr(input, "_spec", None),))
        return slowly((input,), out) if plan is None or out is not None else plan(input)

    def in_place(self: Tensor) -> Tensor:
        plan = lookup_write((self._spec, self._spec))
        return write_slowly(self) if plan is None else plan(self, self)

    return function, in_place


def _binary(lookup: Any, slowly: Any, lookup_write: Any, write_slowly: Any) -> tuple[Any, Any]:
    def function(input: Any, other: Any, *, out: Tensor | None = None) -> Any:
        plan = lookup((getattr(input, "_spec", type(input)), getattr(other, "_spec", type(other))))
        return (
            slowly((input, other), out) if plan is None or out is not None else plan(input, other)
        )

    def in_place(self: Tensor, other: Any) -> Tensor:
        plan = lookup_write((self._spec, self._spec, getattr(other, "_spec", type(other))))
        return write_slowly(self, other) if plan is None else plan(self, self, other)

    return function, in_place


def _general(lookup: Any, slowly: Any, lookup_write: Any, write_slowly: Any) -> tuple[Any, Any]:
    def function(*operands: Any, out: Tensor | None = None) -> Any:
        plan = lookup(tuple(map(getattr, operands, SPECS, map(type, operands))))
        return slowly(operands, out) if plan is None or out is not None else plan(*operands)

    def in_place(self: Tensor, *others: Any) -> Tensor:
        keys = map(getattr, others, SPECS, map(type, others))
        plan = lookup_write((self._spec, self._spec, *keys))
        return write_slowly(self, *others) if plan is None else plan(self, self, *others)

    return function, in_place


def python_operator(operator: Operator, name: str, *, reflected: bool = False) -> Any:
    """A binary operator as a method such as ``__mul__``, or reflected, ``__rmul__``."""
    lookup = operator.primitive.table.get

    def slowly(self: Tensor, other: Any) -> Any:
        if claimants((self, other)):
            return intercept(method, (self, other), {})
        if as_operand(other) is None and not is_array(other):
            return NotImplemented
        return operator.primitive.miss((other, self) if reflected else (self, other))

    def forward(self: Tensor, other: Any) -> Any:
        plan = lookup((self._spec, getattr(other, "_spec", type(other))))
        return slowly(self, other) if plan is None else plan(self, other)

    def backward(self: Tensor, other: Any) -> Any:
        plan = lookup((type(other), self._spec))
        return slowly(self, other) if plan is None else plan(other, self)

    method: Any = backward if reflected else forward
    method.intercepts = True
    return named(method, f"__{'r' * reflected}{name}__")
