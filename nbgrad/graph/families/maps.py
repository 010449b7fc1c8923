"""The map family: a scalar function applied over broadcast operands."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Call, Extent, Launch
from nbgrad.core import dtypes, layout
from nbgrad.core.devices import HOST
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.promotion import common_device
from nbgrad.core.spec import ZERO, Key, Spec, spec_of
from nbgrad.graph.base import make, zero_tensor
from nbgrad.graph.batching import BatchLevel, aligned
from nbgrad.graph.capture import gated
from nbgrad.graph.dispatch import Primitive
from nbgrad.graph.families.pointwise import (
    Pointwise,
    Promotion,
    Source,
    adjoint,
    promoted_dtype,
    trace,
    trace_pull,
    trace_push,
)
from nbgrad.graph.forward import is_absent
from nbgrad.graph.instance import OUT, Instance, compile_loop, operand_over
from nbgrad.graph.widening import stacked
from nbgrad.kernels import loop as loops
from nbgrad.kernels.loop import RESULT, Body, Loop

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class Map(Instance):
    """With a ``result`` spec, the operands broadcast to that and the value is cast to it."""

    reads_zero_tensors = True

    def __init__(self, keys: tuple[Key, ...], result: Spec | None = None, *, definition: Pointwise):
        super().__init__(keys)
        self.definition = definition
        self.name = "".join(word.capitalize() for word in definition.name.split("_"))
        self.common: DType = promoted_dtype(definition, keys) or Source.of(result or keys[0]).dtype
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

    def _trace(self, result: Spec) -> tuple[Body, bool]:
        return trace(self.definition, self.sources, self.common, Source.of(result))

    def _loop(self, result: Spec, first: int, argument: int) -> Loop:
        shape, body = result.shape, self._trace(result)[0]
        for index, key in enumerate(self.keys):  # the caller may have chosen the result's shape
            if isinstance(key, Spec) and index in body.used:
                layout.check_broadcasts(key.shape, shape)
        operands = [operand_over(shape, key, i) for i, key in enumerate(self.keys, first)]
        operands.append(operand_over(shape, result, argument))
        if "position" in self.definition.keywords:
            operands.append(loops.position(layout.contiguous_strides(shape)))
        return Loop(body, shape, operands)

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
        if self._trace(target)[0].can_fail or (
            self.result.dtype is not target.dtype
            and self.result.dtype.computed_as is not self.result.dtype
        ):
            return None  # a failure must leave the target alone, and a rounding must not be skipped
        call = Call(1 + len(self.keys), None, on_overlap=on_overlap, device=target.device)
        return gated(self._loop(target, 1, 0), call)

    def is_differentiable(self, index: int) -> bool:
        return self.definition.operands[index] not in self.definition.exact or bool(
            self.definition.rule(index)
        )

    def saves(self, index: int) -> Sequence[int]:
        return self.definition.needs[index]

    def holds_memory(self, position: int) -> bool:
        is_number = position != OUT and self.sources[position].is_number
        return not (is_number and self.definition.operands[position] in self.definition.factors)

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
        return adjoint(rule, g, self._arguments(index, saved), self.common.is_complex)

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
        body, is_identity = trace_pull(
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
        body = trace_push(self.definition, tuple(map(Source.of, keys[:-1])), self.common, live)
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
    return gated(loop, Call(2, None, device=target.device))


def copier(source: Spec, result: Spec) -> Launch:
    """A launch from a tensor to its copy."""
    return compile_loop(copy_loop(source, result), 1, result)
