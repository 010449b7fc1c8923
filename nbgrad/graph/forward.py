"""Forward mode: tangents by level, and their passage through a primitive.

A tangent of one level may itself have tangents of the levels outside it, which is how levels nest.
A tangent is laid out as its tensor is, so any view of the tensor is the same view of the tangent.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.core import layout
from nbgrad.core.dtypes import FLOATING
from nbgrad.core.spec import BATCHED, DUAL, GRAD, ZERO
from nbgrad.graph.base import AnyTensor, alias, tick, zero_tensor
from nbgrad.graph.instance import Instance
from nbgrad.graph.plans import flags_of, remember
from nbgrad.graph.weaklist import WeakList
from nbgrad.graph.widening import over_samples

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


class Level:
    """One direction of differentiation. A later level is inside an earlier one."""

    def __init__(self) -> None:
        self.depth = tick()
        self.holders = WeakList()

    def close(self) -> None:
        for tangents in self.holders.drain():
            tangents.pop(self, None)


class Tangents(dict[Level, "Tensor"]):
    """A dict that a level can refer to weakly."""


def tangent_at(operand: Any, level: Level) -> Tensor | None:
    tangents = operand._tangents if isinstance(operand, AnyTensor) else None
    return tangents.get(level) if tangents else None


def levels_of(operands: Sequence[Any]) -> list[Level]:
    """The open levels at which any operand has a tangent, outermost first."""
    found: set[Level] = set()
    for operand in operands:
        if isinstance(operand, AnyTensor) and operand._spec.flags & DUAL:
            found.update(operand._tangents)
            if not operand._tangents:
                operand._spec = operand._spec.with_flags(operand._spec.flags & ~DUAL)
                operand._tangents = None
    return sorted(found, key=lambda level: level.depth)


def set_tangent(tensor: Tensor, level: Level, tangent: Tensor) -> None:
    if tensor._tangents is None:
        tensor._tangents = Tangents()
    tensor._spec = tensor._spec.with_flags(tensor._spec.flags | DUAL)
    tensor._tangents[level] = tangent
    level.holders.add(tensor._tangents)


def primal_at(operand: Any, level: Any) -> Any:
    """An operand with its history, but only the tangents of the levels outside ``level``."""
    if not isinstance(operand, AnyTensor) or not operand._spec.flags & DUAL:
        return operand
    primal = alias(operand, operand._spec.with_flags(operand._spec.flags & ~DUAL))
    primal._node = operand._node
    for outer, tangent in operand._tangents.items():
        if outer.depth < level.depth:
            set_tangent(primal, outer, tangent)
    return primal


def is_absent(tangent: Tensor | None) -> bool:
    """Whether a tangent's term can be dropped."""
    return tangent is None or tangent._spec.flags & (ZERO | GRAD | DUAL | BATCHED) == ZERO


def tangent_or_zero(operand: Any, level: Level) -> Tensor | None:
    tangent = tangent_at(operand, level)
    if tangent is None and isinstance(operand, AnyTensor) and operand._spec.dtype.kind >= FLOATING:
        return zero_tensor(operand._spec)
    return tangent


def laid_out_for(primal: Tensor, tangent: Tensor, *, copy: bool = False) -> Tensor:
    """The tangent with the primal's shape, dtype, device and strides."""
    wanted, given = primal._spec.with_flags(0), tangent._spec
    if is_absent(tangent) and not copy:
        return zero_tensor(wanted)
    if not layout.is_nested(wanted.shape, wanted.strides):
        wanted = wanted.form  # elements that share memory need not share a tangent
    fits = given.form is wanted.form and given.strides == wanted.strides
    return tangent if fits and not copy else tangent._copy_as(wanted)


def writable_tangent(tensor: Tensor, level: Level) -> Tensor:
    """The tensor's tangent, given real zeros first if it has none or a zero tensor."""
    tangent = tangent_or_zero(tensor, level)
    assert tangent is not None
    if tangent._spec.flags & ZERO:
        tangent = laid_out_for(tensor, tangent, copy=True)
        set_tangent(tensor, level, tangent)
    return tangent


class Carrier:
    """Gives the results of one plan their tangents."""

    def __init__(self, instance: Instance, may_fuse: bool) -> None:
        self.instance, self.may_fuse = instance, may_fuse
        self.result_with_tangent = instance.result.with_flags(instance.result.flags | DUAL)
        self.fused: dict[tuple[Any, ...], Any] = {}  # by the tangents' specs

    def carry(self, operands: Sequence[Any], out: Tensor) -> None:
        if self.may_fuse and self._carry_fused(operands, out):
            return
        # Under vmap, the levels outside it have been carried on the whole batch.
        outside = out._storage.level.depth if out._spec.flags & BATCHED else 0
        for level in levels_of(operands):
            if level.depth > outside:
                set_tangent(out, level, self._push(level, operands, out))

    def _carry_fused(self, operands: Sequence[Any], out: Tensor) -> bool:
        """The common case, of one level and plain tangents, in one launch."""
        level, tangents, specs = None, [], []
        for operand in operands:
            tangent, found = None, getattr(operand, "_tangents", None)
            if found:
                if len(found) > 1 or (level is not None and level not in found):
                    return False
                ((level, tangent),) = found.items()
            tangents.append(tangent)
            specs.append(None if tangent is None else tangent._spec)
        key = tuple(specs)
        if (push := self.fused.get(key)) is None:
            flags = flags_of(specs)
            push = level is not None and not flags & ~BATCHED and self.instance.fused_push(specs)
            push = remember(self.fused, key, (over_samples(push) if flags else push) or False)
        tangent = push(*operands, out, *tangents) if push else None
        if tangent is None:
            return False
        assert level is not None
        out._tangents = holder = Tangents({level: tangent})
        out._spec = self.result_with_tangent
        level.holders.add(holder)
        return True

    def _push(self, level: Level, operands: Sequence[Any], out: Tensor) -> Tensor:
        is_view = self.instance.is_view
        if is_view and not operands[0]._spec.flags & ZERO:
            writable_tangent(operands[0], level)  # a write through the view has to reach it
        tangents = [tangent_or_zero(operand, level) for operand in operands]
        primals = [primal_at(operand, level) for operand in operands]
        tangent = self.instance.push(tangents, primals, primal_at(out, level))
        if is_view:
            return tangent
        shared = any(each is not None and each._storage is tangent._storage for each in tangents)
        return laid_out_for(out, tangent, copy=shared and not is_absent(tangent))
