"""The nodes of the backward graph. Each stands for one tensor, and is younger than its parents."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.core.critical import permanent_lock
from nbgrad.core.spec import BATCHED, DUAL, GRAD, SPARSE, ZERO, Spec
from nbgrad.graph.base import AnyTensor, alias, tick
from nbgrad.graph.hooks import Hooks
from nbgrad.graph.instance import OUT, Instance
from nbgrad.graph.modes import mode
from nbgrad.graph.plans import flags_of, remember
from nbgrad.graph.widening import over_samples

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


_UNFUSIBLE = ZERO | DUAL | BATCHED | SPARSE
_LEAF_LOCKS = [permanent_lock() for _ in range(61)]  # shared, so that a fork can free them all


class Edge:
    """The way from a node to one parent."""

    __slots__ = ("form", "fused", "index", "over_samples", "patches", "places_itself")

    def __init__(self, index: int, form: Spec, places_itself: bool = False) -> None:
        self.index, self.form, self.places_itself = index, form, places_itself
        self.fused: dict[Any, Any] = {}  # by the gradient's spec, paired with an addend's if any
        self.patches: dict[Spec, Any] = {}
        self.over_samples: dict[Spec, Any] = {}


class Rule:
    """What all the nodes that one plan records have in common."""

    __slots__ = ("edges", "frees", "fusible", "instance", "is_plain", "saved")

    def __init__(self, instance: Instance, tracked: Sequence[int], dual: bool) -> None:
        self.instance = instance
        self.edges = tuple(Edge(index, instance.keys[index].form) for index in tracked)
        needed = {position for index in tracked for position in instance.saves(index)}
        self.saved = (*sorted(needed - {OUT}), *(needed & {OUT}))
        self.frees = any(map(instance.holds_memory, needed))
        flags = flags_of([*instance.keys, instance.result])
        self.is_plain = not dual and not flags & ZERO
        self.fusible = self.is_plain and not flags & BATCHED

    def _can_fuse(self, g: Spec) -> bool:
        mode.planning = f"{self.instance.primitive.name} gradient"
        return self.fusible and g.form is self.instance.result.form and not g.flags & _UNFUSIBLE

    def fuse(self, edge: Edge, g: Spec, addend: Spec | None) -> Any:
        """The instance's fused pull, or False if there is none."""
        key = g if addend is None else (g, addend)
        if (pull := edge.fused.get(key)) is None:
            fits = addend is None or (addend.form is edge.form and not addend.flags & _UNFUSIBLE)
            pull = (
                fits
                and self._can_fuse(g)
                and self.instance.fused_pull(edge.index, g, self.saved, addend)
            )
            pull = remember(edge.fused, key, pull or False)
        return pull

    def fuse_samples(self, edge: Edge, g: Spec) -> Any:
        """A fused pull for a gradient under vmap, which may decline by returning None; or False."""
        if (pull := edge.over_samples.get(g)) is None:
            if (
                self.is_plain
                and g.form is self.instance.result.form
                and g.flags & _UNFUSIBLE == BATCHED
            ):
                pull = self.instance.fused_pull(edge.index, g, self.saved, None)
            # One that is not a loop only relabels the gradient, and so suits samples as it is.
            pull = remember(edge.over_samples, g, over_samples(pull) or pull or False)
        return pull

    def fuse_patch(self, edge: Edge, g: Spec) -> Any:
        if (patch := edge.patches.get(g)) is None:
            patch = self._can_fuse(g) and self.instance.fused_patch(edge.index, g)
            patch = remember(edge.patches, g, patch or False)
        return patch


class Node:
    """The record of a primitive. A node of another kind has no ``rule``, and overrides `pull`."""

    __slots__ = ("hooks", "parents", "rule", "saved", "sequence")
    hooks: Hooks | None
    parents: tuple[Node, ...]
    rule: Any
    saved: Any  # a tuple, or None once freed
    sequence: int
    is_custom = False  # whether its `pull` is the user's code

    def _start(self, parents: Sequence[Node], saved: tuple[Any, ...] = ()) -> None:
        self.hooks = self.rule = None
        self.parents, self.saved, self.sequence = tuple(parents), saved, tick()

    def name(self) -> str:
        return f"{self.rule.instance.name}Backward0"

    def __repr__(self) -> str:
        return f"<{self.name()} object at {id(self):#x}>"

    @property
    def next_functions(self) -> tuple[tuple[Node, int], ...]:
        return tuple((parent.public(), 0) for parent in self.parents)

    def public(self) -> Node:
        """The node, with a class named after it as PyTorch's are.

        Nodes are not made so, because Python runs the engine faster over a single class.
        """
        if type(self) is Node:
            self.__class__ = _class_named(self.name())
        return self

    def hooked(self) -> Hooks:
        if self.hooks is None:
            self.hooks = Hooks()
        return self.hooks

    def edges(self) -> Sequence[Edge]:
        return self.rule.edges

    def pull(self, g: Any, unwanted: Container[Node]) -> Sequence[Any]:
        """A gradient or None for each parent."""
        saved = self.unpack()
        return [
            None if parent in unwanted else self.rule.instance.pull(edge.index, g, saved)
            for parent, edge in zip(self.parents, self.rule.edges)
        ]

    def unpack(self) -> dict[int, Any]:
        saved = dict(zip(self.rule.saved, self.saved))
        if OUT in saved:
            saved[OUT] = with_history(saved[OUT], self)
        return saved

    def check_saved(self) -> None:
        if self.saved is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time (or directly access saved "
                f"tensors after they have already been freed): {self.name()} has let its tensors "
                "go. Pass retain_graph=True to the first backward() or autograd.grad()."
            )
        for saved in self.saved:
            aliases = saved._aliases if isinstance(saved, AnyTensor) else None
            if aliases is not None and aliases.written_at > self.sequence:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: {self.name()} saved a tensor of shape "
                    f"{list(saved._spec.shape)}, which has since moved on to version "
                    f"{aliases.version}. Use the out-of-place operation, or write to a clone()."
                )


@functools.cache
def _class_named(name: str) -> type[Node]:
    return type(name, (Node,), {"__slots__": ()})


class AccumulateGrad(Node):
    """The node of a leaf. The reference is weak because the leaf holds its node."""

    __slots__ = ("finisher", "is_stand_in", "lock", "owner")

    def __init__(self, leaf: Tensor) -> None:
        self._start(())
        self.owner = weakref.ref(leaf)
        self.lock = _LEAF_LOCKS[self.sequence % len(_LEAF_LOCKS)]
        self.is_stand_in = False  # true if only the transform that made the leaf wants its gradient
        # An object whose `_finish_backward` is called, once, after a pass that added to `.grad`.
        self.finisher: weakref.ref[Any] | None = None

    @property
    def variable(self) -> Tensor | None:
        return self.owner()

    def name(self) -> str:
        return "AccumulateGrad"


def attach(tensor: Tensor, node: Node) -> None:
    tensor._spec = tensor._spec.with_flags(tensor._spec.flags | GRAD)
    tensor._node = node


def without_history(tensor: Tensor) -> Tensor:
    """A result as its own node may keep it: the tensor itself would make a cycle."""
    twin = alias(tensor, tensor._spec.with_flags(tensor._spec.flags & ~GRAD))
    twin._tangents = tensor._tangents
    return twin


def with_history(twin: Tensor, node: Node) -> Tensor:
    tensor = without_history(twin)
    attach(tensor, node)
    return tensor
