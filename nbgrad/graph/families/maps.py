"""The map family: a scalar function applied over broadcast operands."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad.backends import backend_of
from nbgrad.backends.base import Call, Extent, Launch
from nbgrad.core import dtypes, layout
from nbgrad.core.devices import HOST
from nbgrad.core.dtypes import BOOLEAN, COMPLEX, FLOATING, INTEGER, OF_NUMBER
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.promotion import common_device, common_dtype
from nbgrad.core.spec import CONJ, NEG, ZERO, Key, Spec, spec_of
from nbgrad.graph.base import make, zero_tensor
from nbgrad.graph.batching import BatchLevel, aligned
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.forward import is_absent
from nbgrad.graph.instance import OUT, Instance, compile_loop, operand_over
from nbgrad.graph.widening import stacked
from nbgrad.kernels import loop as loops
from nbgrad.kernels.expr import walk
from nbgrad.kernels.loop import RESULT, Body, Loop
from nbgrad.kernels.values import Zero, cast

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

Rule = Callable[..., Any]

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
    # Arithmetic on 16-bit floats keeps a number's float32 precision; a comparison must not.
    exact = source.dtype is common or (
        source.is_number and definition.promote is not Promotion.TO_BOOL
    )
    return cast(value, common) if exact else loops.rounded(value, common)


@functools.lru_cache(maxsize=4096)
def _trace(
    definition: Pointwise, sources: tuple[Source, ...], common: DType, result: Source
) -> tuple[Body, bool, bool]:
    """The body, whether its value is a symbolic zero, and whether it can fail."""
    count = len(sources)
    values = [_operand_value(definition, i, source, i, common) for i, source in enumerate(sources)]
    keywords = {"position": loops.read_position(count + 1), "dtype": result.dtype}
    value = definition.body(*values, **{name: keywords[name] for name in definition.keywords})
    body = Body(loops.write(count, value, result.dtype, result.flags))
    return body, isinstance(value, Zero), any(n.op == "require" for n in walk(body.roots()))


def _adjoint(rule: Rule, g: Any, arguments: Sequence[Any], is_complex: bool) -> Any:
    return rule(g.conj(), *arguments).conj() if is_complex else rule(g, *arguments)


@functools.lru_cache(maxsize=4096)
def _trace_pull(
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
    value, fold = cast(_adjoint(rule, g, arguments, common.is_complex), dtype), None
    if summed:
        value, fold = loops.accumulated(value.dtype), loops.fold(value, 0, operator.add)
    if added is not None:
        value = added.read(count + 1) + value
    return Body(loops.write(count, value, dtype), fold), is_identity


@functools.lru_cache(maxsize=4096)
def _trace_push(
    definition: Pointwise, sources: tuple[Source, ...], common: DType, live: tuple[int, ...]
) -> Body:
    """The body of a push. Its operands are the primal's, its result, the ``live`` tangents, the sum."""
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


def _common_dtype(definition: Pointwise, keys: Sequence[Key]) -> DType | None:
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


class Map(Instance):
    """With a ``result`` spec, the operands broadcast to that and the value is cast to it."""

    reads_zero_tensors = True

    def __init__(self, keys: tuple[Key, ...], result: Spec | None = None, *, definition: Pointwise):
        super().__init__(keys)
        self.definition = definition
        self.name = "".join(word.capitalize() for word in definition.name.split("_"))
        self.common: DType = _common_dtype(definition, keys) or Source.of(result or keys[0]).dtype
        if definition.check:
            definition.check(self.common, *keys)
        if self.common.kind not in definition.kinds:
            raise NotImplementedError(f'"{definition.name}" is not implemented for {self.common}')
        self.sources = tuple(map(Source.of, keys))
        self.result = result or self._infer()
        if definition.skips_zeros and self._trace(self.result)[1]:
            self.result = self.result.with_flags(ZERO)

    def _infer(self) -> Spec:
        specs = [key for key in self.keys if isinstance(key, Spec)]
        shape = layout.broadcast_shapes(spec.shape for spec in specs)
        strides = None
        is_free = not self.definition.contiguous(*self.keys)
        if is_free and not all(spec.contiguous for spec in specs):
            strides = layout.strides_following(shape, [spec.strides_over(shape) for spec in specs])
        dtype = {Promotion.TO_BOOL: dtypes.bool_, Promotion.TO_REAL: self.common.to_real()}.get(
            self.definition.promote, self.common
        )
        return spec_of(shape, strides, dtype, common_device(specs, host_scalars=True))

    def _trace(self, result: Spec) -> tuple[Body, bool, bool]:
        return _trace(self.definition, self.sources, self.common, Source.of(result))

    def _loop(self, result: Spec, first: int, argument: int) -> Loop:
        shape = result.shape
        operands = [operand_over(shape, key, i) for i, key in enumerate(self.keys, first)]
        operands.append(operand_over(shape, result, argument))
        if "position" in self.definition.keywords:
            operands.append(loops.position(layout.contiguous_strides(shape)))
        return Loop(self._trace(result)[0], shape, operands)

    def _fail(self, *operands: Any) -> None:
        assert self.definition.integer_error is not None
        raise self.definition.integer_error()

    def launch(self) -> Launch:
        result = self.result
        if result.flags & ZERO:
            nbytes = result.span * result.dtype.itemsize
            return lambda *operands: make(result, Extent(nbytes))
        return compile_loop(self._loop(result, 0, RESULT), len(self.keys), result, self._fail)

    def launch_into(self, target: Spec, on_overlap: Launch) -> Launch | None:
        if self._trace(target)[2] or (
            self.result.dtype is not target.dtype
            and self.result.dtype.computed_as is not self.result.dtype
        ):
            return None  # a failure must leave the target alone, and a rounding must not be skipped
        call = Call(1 + len(self.keys), None, on_overlap=on_overlap)
        return backend_of(target.device).compile(self._loop(target, 1, 0), call)

    def is_differentiable(self, index: int) -> bool:
        return self.definition.operands[index] not in self.definition.exact or bool(
            self.definition.rule(index)
        )

    def saves(self, index: int) -> Sequence[int]:
        return self.definition.needs[index]

    def _arguments(self, index: int, available: Any) -> list[Any]:
        """What a rule takes, as tensors of the dtype that the kernel would have computed in."""
        arguments = []
        for position in self.definition.needs[index]:
            value = available[position]
            if position != OUT and self.definition.operands[position] not in self.definition.exact:
                if self.sources[position].is_number:
                    value = convert(value, spec_of((), (), self.common.computed_as, HOST))
                elif value._spec.dtype is not self.common:
                    value = value.to(self.common)
            arguments.append(value)
        return arguments

    def pull(self, index: int, g: Tensor, saved: dict[int, Any]) -> Tensor:
        rule = self.definition.rule(index)
        if rule is None or is_absent(g):
            return zero_tensor(self.keys[index].form)
        return _adjoint(rule, g, self._arguments(index, saved), self.common.is_complex)

    def fused_pull(self, index: int, g: Spec, saved: Sequence[int], addend: Spec | None) -> Any:
        operand, shape = self.keys[index], self.result.shape
        if self.definition.rule(index) is None or operand.device is not g.device:
            return None
        needs = self.definition.needs[index]
        keys = [g, *(self.result if position == OUT else self.keys[position] for position in needs)]
        arguments = [0, *(1 + saved.index(position) for position in needs), RESULT]
        result = operand.form if operand.contiguous else operand.fresh()
        padded = (1,) * (len(shape) - operand.ndim) + operand.shape
        summed = tuple(dim for dim, size in enumerate(padded) if size != shape[dim])
        sources = tuple(map(Source.of, keys))
        added = addend and Source.of(addend)
        body, is_identity = _trace_pull(
            self.definition, index, sources, self.common, result.dtype, bool(summed), added
        )
        if is_identity and g.form is operand.form and addend is None:
            return _first
        keys.append(result)
        if addend is not None:
            keys.append(addend)
            arguments.append(1 + len(saved))
        operands = [operand_over(shape, key, argument) for key, argument in zip(keys, arguments)]
        count = 1 + len(saved) + (addend is not None)
        return compile_loop(Loop(body, shape, operands, summed), count, result)

    def push(self, tangents: Sequence[Any], operands: Sequence[Any], out: Tensor) -> Tensor:
        terms = [
            rule(tangent, *self._arguments(index, [*operands, out]))
            for index, tangent in enumerate(tangents)
            if (rule := self.definition.rule(index)) and not is_absent(tangent)
        ]
        return functools.reduce(operator.add, terms) if terms else zero_tensor(self.result)

    def fused_push(self, tangents: Sequence[Spec | None]) -> Launch | None:
        count, result = len(self.keys), self.result
        live = tuple(i for i, spec in enumerate(tangents) if spec and self.definition.rule(i))
        if not live or result.flags:
            return None
        keys: list[Any] = [*self.keys, result, *(tangents[index] for index in live), result]
        arguments = [*range(count + 1), *(count + 1 + index for index in live), RESULT]
        body = _trace_push(self.definition, tuple(map(Source.of, keys[:-1])), self.common, live)
        operands = [operand_over(result.shape, key, at) for key, at in zip(keys, arguments)]
        return compile_loop(Loop(body, result.shape, operands), 2 * count + 1, result)

    def batch(self, level: BatchLevel, operands: list[Any], batched: list[bool]) -> Tensor:
        result = self.result
        for index, key in enumerate(self.keys):
            if batched[index]:
                if not key.ndim:  # it had less say in dtype and device than its batch would have
                    is_exact = self.definition.operands[index] in self.definition.exact
                    operands[index] = operands[index].to(
                        result.device, None if is_exact else self.common
                    )
                operands[index] = aligned(operands[index], result.ndim)
        return self.primitive.call(operands, stacked(result, level.size))


def _first(g: Tensor, *saved: Any) -> Tensor:
    return g


def _copying(name: str) -> Callable[[Any, Spec], Tensor]:
    definition = Pointwise(lambda x: x, name, [lambda g: g], exact=["x"])
    primitive = Primitive(name, functools.partial(Map, definition=definition))
    lookup = primitive.table.get

    def copy(source: Any, spec: Spec) -> Tensor:
        plan = lookup((getattr(source, "_spec", type(source)), spec))
        return primitive.miss((source,), (spec,)) if plan is None else plan(source)

    return copy


# A new tensor of any spec, from a tensor or a number. They differ in what `grad_fn` shows.
convert, duplicate = _copying("to_copy"), _copying("clone")

_BESIDE = Pointwise(lambda x, other: x, "clone", [lambda g: g], exact=["x", "other"])
_beside = Primitive("clone", functools.partial(Map, definition=_BESIDE))


def copy_beside(source: Tensor, other: Tensor, spec: Spec) -> Tensor:
    """A copy that under vmap varies by sample wherever ``other`` does."""
    return _beside.call((source, other), spec)


_ADD = Pointwise(lambda x, y: x + y, "add")
_COPY = Pointwise(lambda x: x, "copy", exact=["x"])


def copy_loop(source: Spec, result: Spec) -> Loop:
    """The loop of a plain copy, whose first operand is the source."""
    return Map((source,), result, definition=_COPY)._loop(result, 0, RESULT)


def copy_into(source: Spec, target: Spec, *, adding: bool = False) -> Launch:
    """A launch from a target and a source that are known to lie apart."""
    if adding:
        loop = Map((target, source), target, definition=_ADD)._loop(target, 0, 0)
    else:
        loop = Map((source,), target, definition=_COPY)._loop(target, 1, 0)
    return backend_of(target.device).compile(loop, Call(2, None))


def copier(source: Spec, result: Spec) -> Launch:
    """A launch from a tensor to its copy."""
    return compile_loop(copy_loop(source, result), 1, result)
