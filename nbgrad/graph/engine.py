"""The backward pass: from the youngest node to the oldest, each sends its gradient on."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from nbgrad.core import layout
from nbgrad.core.spec import BATCHED, GRAD, SPARSE, TRACKING, Spec
from nbgrad.graph import anomaly
from nbgrad.graph.base import clock, ordinary
from nbgrad.graph.batching import batched_like
from nbgrad.graph.families.maps import convert
from nbgrad.graph.instance import Patch
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import refreshed
from nbgrad.graph.node import AccumulateGrad, Edge, Node
from nbgrad.graph.overrides import places_itself
from nbgrad.graph.regions import CopySlices
from nbgrad.graph.validation import add_gradients, check_replacement, conform, layout_suits, strided

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_ASIDE = TRACKING | BATCHED  # flags that have no bearing on whether a buffer can be written
_sequence = operator.attrgetter("sequence")
_sequence_of_finisher = operator.attrgetter("_sequence")


def _reachable(roots: Collection[Node], oldest: int) -> tuple[list[Node], set[Node]]:
    """The nodes under the roots, youngest first, and those among them where the search ended."""
    order = list(roots)
    seen, ends = set(order), set()
    for node in order:
        if node.sequence <= oldest or not node.parents:
            ends.add(node)
            continue
        for parent in node.parents:
            if parent not in seen:
                seen.add(parent)
                order.append(parent)
    order.sort(key=_sequence, reverse=True)
    return order, ends


def nodes_under(roots: Collection[Node], oldest: int = 0) -> list[Node]:
    return _reachable(set(roots), oldest)[0]


def _dead_ends(order: list[Node], ends: set[Node], targets: Collection[Node]) -> set[Node]:
    """The nodes through which no gradient can reach a target."""
    unwanted = ends.difference(targets)
    if unwanted:
        for node in reversed(order):
            if unwanted.issuperset(node.parents) and node not in targets:
                unwanted.add(node)
    return unwanted


class BackwardPass:
    """One pass. With ``targets`` it does only the work that they need.

    With ``accumulate`` it adds to ``.grad``; without, it leaves the targets' gradients in
    ``found``.
    """

    def __init__(
        self, targets: Collection[Node] | None, accumulate: bool, retain: bool, create_graph: bool
    ) -> None:
        self.targets, self.accumulate = targets, accumulate
        self.retain, self.create_graph = retain, create_graph
        self.pending: dict[Node, Any] = {}
        self.found: dict[Node, Tensor] = {}
        self.unwanted: set[Node] = set()
        self.owned: set[Node] = set()  # whose pending gradient nothing else can see
        self.exposed: set[int] = set()  # the ids of storages that users' code has seen
        self.recorder = mode.recorder
        self.users_code_until: float = math.inf  # the oldest node that runs any
        self.finishers: dict[Any, None] = {}  # those of the leaves whose `.grad` it added to

    def run(self, roots: Sequence[Tensor], seeds: Sequence[Tensor]) -> None:
        before = mode.grad_enabled, mode.intercepting
        mode.grad_enabled, mode.intercepting = self.create_graph, False
        try:
            for index, (root, seed) in enumerate(zip(roots, seeds)):
                assert root._node is not None
                self.exposed.add(id(seed._storage))
                if seed._spec.form is not root._spec.form:
                    seed = conform(seed, root._spec, "The caller", index, places_itself(root))
                self._add(root._node, seed)
            targets = self.targets
            order, ends = _reachable(self.pending, min(map(_sequence, targets)) if targets else 0)
            if targets:
                self.unwanted = _dead_ends(order, ends, targets)
                for node in self.unwanted.intersection(self.pending):
                    del self.pending[node]
                ends.update(t for t in targets if self.unwanted.issuperset(t.parents))
            if mode.recorder is not None:
                mode.recorder.differentiate(order, targets)
            if self.accumulate:
                users = [n.sequence for n in order if n.hooks is not None or n.is_custom]
                self.users_code_until = min(users, default=math.inf)
            self._sweep(order, ends)
            if self.finishers:  # by age, as the order of arrival may differ between processes
                for finisher in sorted(self.finishers, key=_sequence_of_finisher):
                    finisher._finish_backward()
        finally:
            mode.grad_enabled, mode.intercepting = before

    def _sweep(self, order: list[Node], ends: set[Node]) -> None:
        pending, unwanted, targets = self.pending, self.unwanted, self.targets or ()
        take, peek = pending.pop, pending.get
        fuses, retain = not (self.create_graph or anomaly.Settings.enabled), self.retain
        pull_slowly = self._pull_watched if anomaly.Settings.enabled else self._pull
        for node in order:
            g = take(node, None)
            if g is None:
                continue
            if node.hooks is not None or node in targets or node in ends:
                g = self._arrive(node, g)
                if node in ends:
                    continue
            saved, rule = node.saved, node.rule
            if rule is None or not fuses:
                pull_slowly(node, g)
                continue
            if saved is None or clock.last_write > node.sequence:
                node.check_saved()
            spec = g._spec
            for parent, edge in zip(node.parents, rule.edges):
                if parent in unwanted:
                    continue
                addend = peek(parent)
                if addend is None:
                    pull = edge.fused.get(spec)
                    if pull:
                        pending[parent] = pull(g, *saved)
                        continue
                else:
                    pull = edge.fused.get((spec, addend._spec))
                    if pull:
                        pending[parent] = pull(g, *saved, addend)
                        continue
                self._pull_edge(node, parent, edge, g)
            if rule.frees and not retain:
                node.saved = None

    def _pull_edge(self, node: Node, parent: Node, edge: Edge, g: Tensor) -> None:
        """Follow an edge for which no fused pull is known yet, or none exists."""
        g = strided(g)  # a primitive's rule takes no sparse ones
        rule, spec, addend = node.rule, g._spec, self.pending.get(parent)
        if spec.flags & BATCHED:
            pull = rule.fuse_samples(edge, spec)
            gradient = pull(g, *node.saved) if pull else None
            if gradient is None:
                gradient = rule.instance.pull(edge.index, g, node.unpack())
            self._send(node, parent, edge, gradient)
        elif (addend is None or not addend._spec.flags) and (add_to := rule.fuse_patch(edge, spec)):
            total = self.pending[parent] = self._buffer(parent, addend, edge.form)
            self.owned.add(parent)
            add_to(total, g, *node.saved)
        elif addend is not None and (pull := rule.fuse(edge, spec, addend._spec)):
            self.pending[parent] = pull(g, *node.saved, addend)
        elif pull := rule.fuse(edge, spec, None):
            self._send(node, parent, edge, pull(g, *node.saved))
        else:
            self._send(node, parent, edge, rule.instance.pull(edge.index, g, node.unpack()))

    def _pull_watched(self, node: Node, g: Any) -> None:
        try:
            self._pull(node, g)
        except Exception as error:
            origin = anomaly.describe_origin(node)
            if type(error) is RuntimeError:
                raise RuntimeError(f"{error}\n{origin}") from error
            error.add_note(origin)
            raise

    def _pull(self, node: Node, g: Any) -> None:
        node.check_saved()
        consumes = type(node) is CopySlices
        if type(node) is CopySlices:
            if g._spec.shape != node.region.holder.shape:  # the base has been given another shape
                g = conform(g, node.region.holder, "The graph", 0, exempt=False)
            g = self._buffer(node, g, node.region.holder)
        elif node.rule is None and type(g) is not Slots:
            self.exposed.add(id(g._storage))
        elif node.rule is not None:
            g = strided(g)
        for parent, edge, gradient in zip(node.parents, node.edges(), node.pull(g, self.unwanted)):
            if gradient is None or parent in self.unwanted:
                continue
            if consumes and gradient is g and parent not in self.pending:
                self.owned.add(parent)
            elif type(g) is Slots:
                self.exposed.add(id(gradient._storage))
            self._send(node, parent, edge, gradient)
        if not self.retain and node.saved and (node.rule is None or node.rule.frees):
            node.saved = None

    def _send(self, node: Node, parent: Node, edge: Edge, gradient: Any) -> None:
        if type(gradient) is Slots:
            self.pending.setdefault(parent, Slots()).merge(gradient)
        elif type(gradient) is Patch:
            buffer = self._buffer(parent, self.pending.get(parent), gradient.holder)
            if any(source._spec.flags & BATCHED for source in gradient.sources):
                buffer = batched_like(buffer, gradient.sources)
            gradient.add_to(buffer)
            self.pending[parent] = buffer
            self.owned.add(parent)
        else:
            if gradient._spec.form is not edge.form:
                source = f"Function {node.name()}"
                gradient = conform(gradient, edge.form, source, edge.index, edge.places_itself)
            if anomaly.Settings.enabled:
                anomaly.check_gradient(node, edge.index, strided(gradient))
            self._add(parent, gradient)

    def _add(self, node: Node, gradient: Tensor) -> None:
        earlier = self.pending.get(node)
        if earlier is None:
            self.pending[node] = gradient
        else:
            self.pending[node] = add_gradients(earlier, gradient)
            self.owned.add(node)

    def _buffer(self, node: Node, gradient: Tensor | None, holder: Spec) -> Tensor:
        """A node's gradient so far, in a tensor of this spec that may be written."""
        if gradient is None:
            return convert(0.0, holder)
        gradient = strided(gradient)
        if (
            node in self.owned
            and gradient._spec.with_flags(gradient._spec.flags & ~_ASIDE) is holder
        ):
            return gradient
        return gradient._copy_as(holder)

    def _arrive(self, node: Node, g: Tensor) -> Tensor:
        """Show a finished gradient to the hooks, and deliver it to whoever is waiting for it."""
        hooks, targeted = node.hooks, self.targets is not None and node in self.targets
        self.owned.discard(node)
        if hooks is not None:
            for hook in hooks.on_gradient.current():
                g = ordinary(g)
                self.exposed.add(id(g._storage))
                replacement = hook(g)
                if replacement is not None:
                    check_replacement(replacement, g._spec, "the gradient that a hook returned")
                    g = refreshed(replacement)
                    self.exposed.add(id(g._storage))
        if not self.accumulate and targeted:
            self.found[node] = ordinary(g)
        elif isinstance(node, AccumulateGrad):
            self._accumulate_into_leaf(node, g)
        elif hooks is not None and hooks.retained_by is not None:
            tensor = hooks.retained_by()
            if tensor is not None:
                tensor._grad = g.clone() if tensor._grad is None else add_gradients(tensor._grad, g)
        return g

    def _accumulate_into_leaf(self, node: AccumulateGrad, g: Tensor) -> None:
        leaf = node.owner()
        if leaf is None or not leaf._spec.flags & GRAD:
            return
        if g._spec.flags & BATCHED:
            raise RuntimeError(
                "backward() cannot fill in .grad inside vmap: use func.grad or autograd.grad"
            )
        if g._spec.form is not leaf._spec.form:  # the leaf was converted after the forward pass
            g = conform(g, leaf._spec, "The graph", 0, places_itself(leaf))
        if mode.recorder is not None:
            mode.recorder.use_grad(leaf, reads=True)
        with node.lock:
            if (g._spec.flags | (g if leaf._grad is None else leaf._grad)._spec.flags) & SPARSE:
                leaf._grad = self._sparse_total(leaf, g if layout_suits(g, leaf) else strided(g))
            elif leaf._grad is None:
                leaf._grad = self._keepable(g, leaf._spec, node)
            elif self.create_graph:
                leaf._grad = leaf._grad + g
            else:
                leaf._grad.add_(g)
        if node.finisher is not None and (finisher := node.finisher()) is not None:
            self.finishers[finisher] = None
        if node.hooks is not None:
            for hook in node.hooks.after_accumulation.current():
                hook(leaf)

    def _sparse_total(self, leaf: Tensor, g: Tensor) -> Tensor:
        """The leaf's new ``.grad``, where the old one or ``g`` is sparse."""
        if leaf._grad is None:
            return g.clone()
        if self.create_graph or leaf._grad._spec.flags & SPARSE:
            return add_gradients(leaf._grad, g)
        return leaf._grad.add_(strided(g))

    def _keepable(self, g: Tensor, leaf: Spec, node: Node) -> Tensor:
        """``g`` laid out as the leaf is, in memory that nothing else uses."""
        spec, storage = g._spec, g._storage
        wanted = leaf.form if leaf.contiguous else leaf.fresh()
        if spec.device is not leaf.device:
            wanted = wanted.fresh(device=spec.device)
        if (
            self.create_graph
            or id(storage) in self.exposed
            or self.recorder is not mode.recorder  # the end of a trace has replaced the storages
            # Other nodes may be waiting for this same gradient, and a hook could change it first.
            or self.users_code_until <= node.sequence
            or spec.flags & ~TRACKING
            or storage.nbytes != spec.numel * spec.dtype.itemsize
            or not (
                spec is wanted or layout.same_addresses(spec.shape, spec.strides, wanted.strides)
            )
        ):
            return g._copy_as(wanted)
        self.exposed.add(id(storage))
        g._base = None
        return g


class Slots(dict[int, "Tensor"]):
    """The gradients so far of a node with several outputs, by output."""

    def merge(self, other: Slots) -> None:
        for index, gradient in other.items():
            self[index] = add_gradients(self[index], gradient) if index in self else gradient
