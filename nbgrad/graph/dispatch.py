"""Turn an instance into a plan: its launch, inside whatever its operands' flags call for."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.core.dtypes import FLOATING
from nbgrad.core.spec import BATCHED, DUAL, GRAD, ZERO, Key, Spec, spec_of
from nbgrad.graph import anomaly, batching
from nbgrad.graph.base import alias, allocate, tick
from nbgrad.graph.forward import Carrier
from nbgrad.graph.instance import OUT, Instance
from nbgrad.graph.modes import mode
from nbgrad.graph.node import Node, Rule, without_history
from nbgrad.graph.plans import Plans, flags_of
from nbgrad.graph.widening import over_samples

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def untracked(keys: Sequence[Key]) -> tuple[Key, ...]:
    return tuple([key.untracked if isinstance(key, Spec) else key for key in keys])


class Primitive(Plans):
    """An operator with a kernel and derivatives of its own."""

    def __init__(self, name: str, instantiate: Callable[..., Instance]) -> None:
        super().__init__(name, self._build)
        self.instantiate = instantiate

    def instance(self, keys: Sequence[Key], parameters: tuple[Any, ...]) -> Instance:
        instance = self.instantiate(untracked(keys), *parameters)
        instance.primitive, instance.parameters = self, parameters
        return instance

    def _build(self, keys: tuple[Key, ...], *parameters: Any) -> Launch:
        flags, instance = flags_of(keys), self.instance(keys, parameters)
        if flags & BATCHED and not instance.is_view:
            run = _batching(instance)
        elif flags & ZERO and not instance.reads_zero_tensors:
            run = self._on_real_zeros(instance)
        else:
            run = instance.launch()
        if not flags & (GRAD | DUAL) or instance.result.dtype.kind < FLOATING:
            return run
        tracked = [
            index
            for index, key in enumerate(keys)
            if flags_of([key]) & GRAD and instance.is_differentiable(index)
        ]
        if tracked:
            run = _recording(run, Rule(instance, tracked, dual=bool(flags & DUAL)))
            run = _noting_origin(run) if anomaly.Settings.enabled else run
        return _carrying(run, instance, flags) if flags & DUAL else run

    def _on_real_zeros(self, instance: Instance) -> Launch:
        """Read each zero tensor as one stored zero, broadcast."""
        keys, result = instance.keys, instance.result
        is_zero = [bool(flags_of([key]) & ZERO) for key in keys]
        specs = [
            spec_of(key.shape, (0,) * key.ndim, key.dtype, key.device) if zero else key
            for key, zero in zip(keys, is_zero)
        ]
        run = self.instantiate(tuple(specs), *instance.parameters).launch()

        def on_real_zeros(*operands: Any) -> Tensor:
            out = run(*[_stored_zero(s) if z else x for x, s, z in zip(operands, specs, is_zero)])
            return out if out._spec is result else out._copy_as(result)

        return on_real_zeros


def _stored_zero(spec: Spec) -> Tensor:
    return alias(allocate(spec_of((), (), spec.dtype, spec.device)).zero_(), spec)


def _picker(positions: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


_node_of = operator.attrgetter("_node")


def _recording(run: Launch, rule: Rule) -> Launch:
    result = rule.instance.result
    result_with_grad = result.with_flags(result.flags | GRAD)
    tracked = [edge.index for edge in rule.edges]
    count, first, last = len(tracked), tracked[0], tracked[-1]
    pick_tracked = _picker(tracked)
    pick_saved = _picker([position for position in rule.saved if position != OUT])
    saves_result = OUT in rule.saved

    def record(*operands: Any) -> Tensor:
        out = run(*operands)
        if mode.grad_enabled:
            node = Node()
            if count == 1:
                node.parents = (operands[first]._node,)
            elif count == 2:
                node.parents = (operands[first]._node, operands[last]._node)
            else:
                node.parents = tuple(map(_node_of, pick_tracked(operands)))
            node.saved = pick_saved(operands)
            if saves_result:
                node.saved += (alias(out, result),)
            node.rule = rule
            node.hooks = None
            node.sequence = tick()
            out._spec = result_with_grad
            out._node = node
        return out

    return record


def _noting_origin(record: Launch) -> Launch:
    def note(*operands: Any) -> Tensor:
        out = record(*operands)
        if out._node is not None:
            anomaly.note_origin(out._node)
        return out

    return note


def _batching(instance: Instance) -> Launch:
    is_plain = not flags_of([*instance.keys, instance.result]) & ZERO
    shortcut = over_samples(instance.launch()) if is_plain else None
    sample = instance.result = instance.result.with_flags(instance.result.flags | BATCHED)

    def batch(*operands: Any) -> Tensor:
        if shortcut and (result := shortcut(*operands)) is not None:
            return result
        level = batching.innermost(operands)
        assert level is not None
        whole = instance.batch(level, *batching.unwrap_at(level, operands))
        return batching.wrap_result(level, whole, sample)

    return batch


def _carrying(run: Launch, instance: Instance, flags: int) -> Launch:
    carrier = Carrier(instance, may_fuse=not flags & (GRAD | ZERO | BATCHED))

    def carry(*operands: Any) -> Tensor:
        out = run(*operands)
        if mode.forward_enabled:
            node = out._node
            carrier.carry(operands, out)
            if node is not None and OUT in node.rule.saved:
                # So that a backward pass sees the result's tangents too.
                node.saved = (*node.saved[:-1], without_history(out))
        return out

    return carry


def planned(build: Callable[..., Launch]) -> Callable[..., Any]:
    """Decorate a function from a spec and parameters to a plan, which is then cached.

    This suits an operator that is not a primitive, but chooses among them by its input's layout.
    """
    plans = Plans(build.__name__.lstrip("_"), lambda keys, *rest: build(keys[0], *rest))
    return functools.wraps(build)(plans.on_tensor())
