"""The definition of an elementwise operator, and its tracing into kernel bodies."""

import enum
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbgrad.core import dtypes
from nbgrad.core.dtypes import BOOLEAN, COMPLEX, FLOATING, INTEGER, OF_NUMBER
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.promotion import common_dtype
from nbgrad.core.spec import CONJ, NEG, ZERO, Key, Spec
from nbgrad.graph.instance import OUT
from nbgrad.kernels import loop as loops
from nbgrad.kernels.loop import Body
from nbgrad.kernels.values import Zero, cast

type Rule = Callable[..., Any]

ALL = (BOOLEAN, INTEGER, FLOATING, COMPLEX)
REAL = (BOOLEAN, INTEGER, FLOATING)


class Promotion(enum.Enum):
    """How the result's dtype follows from the operands' common one."""

    SAME = enum.auto()
    INT_TO_FLOAT = enum.auto()
    TO_REAL = enum.auto()
    TO_BOOL = enum.auto()


@dataclass(frozen=True, eq=False)
class Pointwise:
    """An elementwise operator, as scalar mathematics.

    ``derivative`` has a rule per operand, or None where the derivative is zero. A rule is linear in
    its first parameter, a cotangent or a tangent alike. Its other parameters name the operands, or
    ``out``, that it needs, and those are what gets saved. It runs on expressions to make one
    kernel, and on tensors when it must be differentiated again.

    The body may also take the keywords ``position``, the element's row-major index, and ``dtype``.
    """

    body: Callable[..., Any]
    name: str
    derivative: Sequence[Rule | None] = ()
    promote: Promotion = Promotion.SAME
    kinds: Sequence[int] = ALL  # of the dtypes that it computes in
    exact: Sequence[str] = ()  # operands that keep their own dtypes
    factors: Sequence[str] = ()  # operands that have no say in promotion
    skips_zeros: bool = False  # whether a zero tensor drops out of sums and absorbs in products
    # Whether PyTorch makes the result contiguous for these keys, whatever their order in memory.
    contiguous: Callable[..., bool] = lambda *keys: False
    check: Callable[..., None] | None = None  # takes the common dtype and the operands' keys
    integer_error: Callable[[], Exception] | None = None  # for a `require` that fails

    @functools.cached_property
    def operands(self) -> tuple[str, ...]:
        return tuple(inspect.getfullargspec(self.body).args)

    @functools.cached_property
    def keywords(self) -> tuple[str, ...]:
        return tuple(inspect.getfullargspec(self.body).kwonlyargs)

    @functools.cached_property
    def needs(self) -> tuple[tuple[int, ...], ...]:
        """For each operand, the positions of what its rule takes."""
        positions = {"out": OUT} | {name: index for index, name in enumerate(self.operands)}
        rules = [*self.derivative, *[None] * len(self.operands)][: len(self.operands)]
        return tuple(
            tuple(positions[name] for name in inspect.getfullargspec(rule).args[1:]) if rule else ()
            for rule in rules
        )

    def rule(self, index: int) -> Rule | None:
        return self.derivative[index] if index < len(self.derivative) else None


class Source(NamedTuple):
    """What tracing needs to know of an operand."""

    dtype: DType
    flags: int = 0
    is_number: bool = False

    @classmethod
    def of(cls, key: Key) -> Source:
        if isinstance(key, Spec):
            return cls(key.dtype, key.flags & (CONJ | NEG | ZERO))
        return cls(OF_NUMBER[key], 0, True)

    def read(self, slot: int) -> Any:
        return (
            cast(0, self.dtype) if self.flags & ZERO else loops.read(slot, self.dtype, self.flags)
        )


def _operand_value(
    definition: Pointwise, index: int, source: Source, slot: int, common: DType
) -> Any:
    value = source.read(slot)
    if index == OUT or definition.operands[index] in definition.exact:
        return value
    if definition.skips_zeros and source.flags & ZERO:
        return Zero(common)
    # Arithmetic on 16-bit floats keeps a scalar's float32 precision; a comparison must not.
    is_precise = source.is_number or source.dtype.kind >= FLOATING
    exact = source.dtype is common or (is_precise and definition.promote is not Promotion.TO_BOOL)
    return cast(value, common) if exact else loops.rounded(value, common)


@functools.lru_cache(maxsize=4096)
def trace(
    definition: Pointwise, sources: tuple[Source, ...], common: DType, result: Source
) -> tuple[Body, bool]:
    """The body, and whether its value is a symbolic zero."""
    count = len(sources)
    values = [_operand_value(definition, i, source, i, common) for i, source in enumerate(sources)]
    keywords = {"position": loops.read_position(count + 1), "dtype": result.dtype}
    value = definition.body(*values, **{name: keywords[name] for name in definition.keywords})
    return Body(loops.write(count, value, result.dtype, result.flags)), isinstance(value, Zero)


def adjoint(rule: Rule, g: Any, arguments: Sequence[Any], is_complex: bool) -> Any:
    return rule(g.conj(), *arguments).conj() if is_complex else rule(g, *arguments)


@functools.lru_cache(maxsize=4096)
def trace_pull(
    definition: Pointwise,
    index: int,
    sources: tuple[Source, ...],
    common: DType,
    dtype: DType,
    summed: bool,
    added: Source | None,
) -> tuple[Body, bool]:
    """The body of a pull, and whether its rule is the identity.

    Its operands are the gradient, what the rule needs, the result and the addend.
    """
    rule, count = definition.rule(index), len(sources)
    assert rule is not None
    g = cast(sources[0].read(0), common)
    arguments = [
        _operand_value(definition, position, sources[slot], slot, common)
        for slot, position in enumerate(definition.needs[index], 1)
    ]
    is_identity = rule(g, *arguments) is g
    value = cast(adjoint(rule, g, arguments, common.is_complex), dtype)
    folds = (loops.fold(value, 0, operator.add),) if summed else ()
    if summed:
        value = loops.accumulated(value.dtype)
    if added is not None:
        value = added.read(count + 1) + value
    return Body(loops.write(count, value, dtype), folds), is_identity


@functools.lru_cache(maxsize=4096)
def trace_push(
    definition: Pointwise, sources: tuple[Source, ...], common: DType, live: tuple[int, ...]
) -> Body:
    """The body of a push.

    Its operands are the primal's, its result, the ``live`` tangents, the sum.
    """
    count = len(definition.operands)
    values = [_operand_value(definition, i, sources[i], i, common) for i in range(count)]
    values.append(sources[count].read(count))
    terms = [
        rule(
            cast(sources[slot].read(slot), common), *(values[at] for at in definition.needs[index])
        )
        for slot, index in enumerate(live, count + 1)
        if (rule := definition.rule(index))
    ]
    return Body(
        loops.write(len(sources), functools.reduce(operator.add, terms), sources[count].dtype)
    )


def promoted_dtype(definition: Pointwise, keys: Sequence[Key]) -> DType | None:
    voting = [
        key
        for name, key in zip(definition.operands, keys)
        if name not in definition.exact and name not in definition.factors
    ]
    if not voting:
        return None
    common = common_dtype(voting)
    if definition.promote is Promotion.INT_TO_FLOAT and common.kind < FLOATING:
        return dtypes.get_default_dtype()
    if definition.promote is Promotion.TO_BOOL and common.kind == INTEGER and int in voting:
        return dtypes.int64  # so that 300 is not mistaken for 44 beside uint8
    return common
