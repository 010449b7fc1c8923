"""In-place operators and ``out=``: what may be written, and what a write does to history.

A write that autograd has to follow is computed out of place and then copied in, so that no
primitive needs a second set of derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.backends.base import Launch
from nbgrad.core import layout
from nbgrad.core.dtypes import FLOATING
from nbgrad.core.promotion import can_cast
from nbgrad.core.spec import BATCHED, DUAL, GRAD, READONLY, SPARSE, STALE, ZERO, Key, Spec
from nbgrad.graph import batching
from nbgrad.graph.base import AnyTensor, alias, aliases_of, note_write, zero_tensor
from nbgrad.graph.dispatch import Primitive, untracked
from nbgrad.graph.forward import levels_of, set_tangent, tangent_at, writable_tangent
from nbgrad.graph.instance import Instance
from nbgrad.graph.modes import differentiating, mode
from nbgrad.graph.node import AccumulateGrad, Node, attach
from nbgrad.graph.plans import Plans, flags_of, refuse_sparse
from nbgrad.graph.regions import CopySlices, Region, overlaps_itself
from nbgrad.graph.weaklist import WeakList

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


def check_writable(spec: Spec, *, may_repeat: bool = False) -> None:
    if spec.flags & SPARSE:
        refuse_sparse("writing in place")
    if spec.flags & ZERO:
        raise RuntimeError(
            "ZeroTensors are immutable. Use .clone() for a tensor of zeros that can be written."
        )
    if spec.flags & READONLY:
        raise RuntimeError(
            f"cannot write to this tensor of shape {list(spec.shape)}: it shares the memory of a "
            "read-only array, or is a sample of an overlapping batch. Write to a clone()."
        )
    if not may_repeat and overlaps_itself(spec):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            f"single memory location (shape {list(spec.shape)}, strides {list(spec.strides)}). "
            "Write to a clone()."
        )


def check_result_fits(result: Spec, target: Spec) -> None:
    if result.shape != target.shape:
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape "
            f"{list(result.shape)}"
        )
    if not can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"result type {result.dtype} can't be cast to the desired output type {target.dtype}"
        )
    if result.device is not target.device:
        raise RuntimeError(
            f"Expected the written-to tensor to be on {result.device}, but it is on {target.device}"
        )


def _bytes_covered(tensor: Tensor) -> tuple[int, int]:
    size = tensor._spec.dtype.itemsize
    return tensor._offset * size, (tensor._offset + tensor._spec.span) * size


def refuse_overlap(target: Tensor, operands: Sequence[Any], *, may_coincide: bool = True) -> None:
    """Raise where PyTorch does: for a dense operand that lies partly under a dense target."""
    start, stop = _bytes_covered(target)
    for operand in operands:
        if not isinstance(operand, AnyTensor) or operand._storage is not target._storage:
            continue
        spec, written = operand._spec, target._spec
        low, high = _bytes_covered(operand)
        same = (low, high, spec.shape) == (start, stop, written.shape) and layout.same_addresses(
            spec.shape, spec.strides, written.strides
        )
        if max(low, start) < min(high, stop) and spec.dense and written.dense:  # noqa: SIM102
            if not (same and may_coincide):
                raise RuntimeError(
                    "unsupported operation: some elements of the input tensor and the written-to "
                    f"tensor refer to a single memory location (shapes {list(spec.shape)} and "
                    f"{list(written.shape)}). clone() the input first."
                )


class Writes(Plans):
    """A primitive whose result goes into a given tensor. The operands follow that target."""

    def __init__(self, primitive: Primitive, *, may_repeat: bool = False) -> None:
        super().__init__(primitive.name, self._build)
        self.primitive, self.may_repeat = primitive, may_repeat

    def _build(self, keys: tuple[Key, ...], *parameters: Any) -> Launch:
        target, *operands = untracked(keys)
        if not isinstance(target, Spec):
            raise TypeError(f"{self.name}(): can only write to a Tensor, not {target.__name__}")
        flags = flags_of(keys) & (GRAD | DUAL) if target.dtype.kind >= FLOATING else 0
        check_writable(target, may_repeat=self.may_repeat)
        instance = self.primitive.instance(operands, parameters)
        check_result_fits(instance.result, target)

        def through_copy(target: Tensor, *operands: Any) -> None:
            value = differentiating(False, False, self.primitive.call, operands, *parameters)
            differentiating(False, False, target.copy_, value)

        def on_overlap(target: Tensor, *operands: Any) -> None:
            refuse_overlap(target, operands)
            through_copy(target, *operands)

        def followed(target: Tensor, *operands: Any) -> Tensor:
            check_history_is_writable(target)
            if self.may_repeat:  # but not with a history, which cannot say which write counts
                check_writable(target._spec)
            value = self.primitive.call(_spared(instance, target, operands), *parameters)
            overwrite(target, value)
            return target

        if flags_of(keys) & BATCHED:
            return followed
        launch = None
        if instance.reads_zero_tensors or not flags_of(operands) & ZERO:
            launch = instance.launch_into(target, on_overlap)
        run = launch or through_copy

        def write(target: Tensor, *operands: Any) -> Tensor:
            if flags and (
                (flags & GRAD and mode.grad_enabled) or (flags & DUAL and mode.forward_enabled)
            ):
                return followed(target, *operands)
            if target._base is not None and mode.grad_enabled:
                check_history_is_writable(target)
            try:
                run(target, *operands)
                if launch:
                    note_write(target)
            except KeyboardInterrupt:  # which is raised once the kernel has run
                note_write(target)
                raise
            return target

        return write


def _spared(instance: Instance, target: Tensor, operands: Sequence[Any]) -> list[Any]:
    """The operands, with a copy of any that a derivative needs and the write would spoil."""
    needed = {
        position
        for index, operand in enumerate(operands)
        if isinstance(operand, AnyTensor) and operand._spec.flags & (GRAD | DUAL | BATCHED)
        for position in instance.saves(index)
    }
    if target._spec.flags & DUAL:  # a rule may also save the tangent, which is overwritten too
        needed.update(range(len(operands)))
    return [
        operand.clone()
        if index in needed and getattr(operand, "_storage", None) is target._storage
        else operand
        for index, operand in enumerate(operands)
    ]


def base_of(tensor: Tensor) -> Tensor | None:
    """The base of a view, unless one of the two has since been given other memory."""
    base = tensor._base
    return base if base is not None and base._storage is tensor._storage else None


def check_history_is_writable(target: Tensor) -> None:
    base = base_of(target)
    root = target if base is None else base
    if not mode.grad_enabled or not root._spec.flags & GRAD:
        return
    if not target._spec.flags & GRAD:
        raise RuntimeError(
            "A view was created in no_grad mode and is being modified inplace with grad mode "
            "enabled. Make the view and write to it both inside no_grad, or both outside."
        )
    if type(root._node) is AccumulateGrad or hasattr(root, "_acts_as_leaf"):
        raise RuntimeError(
            f"{'a' if base is None else 'a view of a'} leaf Variable that requires grad is being "
            "used in an in-place operation. Write under no_grad(), or to a clone()."
        )


def overwrite(target: Tensor, value: Tensor) -> None:
    """Give ``target`` the values, history and tangents of a new tensor of its shape."""
    if value._spec.dtype is not target._spec.dtype:
        value = value.to(target._spec.dtype)
    level = batching.innermost([target, value])
    if level is None:
        alias(target, target._spec.untracked).copy_(alias(value, value._spec.untracked))
    elif batching.level_of(target) is level:
        batching.unwrap(target, to_write=True).copy_(batching.whole_of(level, value))
        note_write(target)
    else:
        raise RuntimeError(
            "vmap: cannot write a batched value in place to a tensor of shape "
            f"{list(target.shape)} "
            "that all samples share. Use the out-of-place operation, or make the target with "
            "new_zeros() or zeros_like() from a batched tensor."
        )
    if mode.grad_enabled and (target._spec.flags | value._spec.flags) & GRAD:
        rewrite_history(target, value._node)
    if mode.forward_enabled:
        for direction in levels_of([target, value]):
            tangent = tangent_at(value, direction)
            rewrite_tangent(
                target, direction, zero_tensor(value._spec) if tangent is None else tangent
            )


def rewrite_history(target: Tensor, node: Node | None) -> None:
    """Make ``node`` the history of what ``target`` covers."""
    base = base_of(target)
    root = target if base is None else base
    _outdate_views(root)
    if base is not None or node is None:
        node = CopySlices(Region.between(root, target), node, root._node)
    replace_node(root, node)


def replace_node(tensor: Tensor, node: Node) -> None:
    old = tensor._node
    if old is not None and old.hooks is not None and old.hooks.retained_by is not None:
        node.hooked().retained_by, old.hooks.retained_by = old.hooks.retained_by, None
    attach(tensor, node)


def rewrite_tangent(target: Tensor, level: Any, tangent: Tensor) -> None:
    old, base = tangent_at(target, level), base_of(target)
    if old is None or not set(batching.levels_in(tangent)) <= set(batching.levels_in(old)):
        # It needs new memory, which the base and its other views must share.
        is_rooted = base is not None and (old is None or tangent_at(base, level) is not None)
        root = base if base is not None and is_rooted else target
        set_tangent(root, level, batching.batched_like(writable_tangent(root, level), [tangent]))
        _outdate_views(root)
        if root is not target:
            set_tangent(target, level, Region.between(root, target).of(root._tangents[level]))
    writable_tangent(target, level).copy_(tangent)


def watch_view(view: Tensor) -> None:
    aliases = view._aliases or aliases_of(view)
    if aliases.views is None:
        aliases.views = WeakList()
    aliases.views.add(view)


def _outdate_views(base: Tensor) -> None:
    """Flag the base's views, each of which catches up when it is next used."""
    views = aliases_of(base).views
    for view in views.drain() if views else ():
        made_without_grad = base._spec.flags & GRAD and not view._spec.flags & GRAD
        if base_of(view) is not base:
            if view._base is not None:  # a view of another tensor over the same memory
                watch_view(view)
        elif not made_without_grad:
            view._spec = view._spec.with_flags(view._spec.flags | STALE)


def refresh(view: Tensor) -> None:
    """Derive a stale view's history, and any tangents it lacks, from its base again."""
    view._spec = view._spec.with_flags(view._spec.flags & ~STALE)
    base = base_of(view)
    if base is None:
        return
    current = differentiating(True, True, Region.between(base, view).of, base)
    if current._node is not None:
        replace_node(view, current._node)
    for level in levels_of([current]):
        own, derived = tangent_at(view, level), current._tangents[level]
        if own is None or len(batching.levels_in(own)) < len(batching.levels_in(derived)):
            set_tangent(view, level, derived)
    watch_view(view)


def refreshed(tensor: Tensor) -> Tensor:
    if tensor._spec.flags & STALE:
        refresh(tensor)
    return tensor
