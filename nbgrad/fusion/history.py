"""The autograd graph of a traced forward pass, as a pattern that one node stands for.

That node's backward pass makes the graph again and runs the engine over it. This is fused like any
other tensor code, or run as it is when it has to be differentiated again.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from nbgrad.backends.base import Extent, Launch
from nbgrad.core.spec import ZERO, Spec
from nbgrad.fusion import nodes as values
from nbgrad.fusion.keeping import Keeping, flat_spec
from nbgrad.fusion.program import start_of
from nbgrad.fusion.recorder import PLAIN_FLAGS, Unrecordable
from nbgrad.fusion.values import Buffer
from nbgrad.graph.base import AnyTensor, aliases_of, make, tick
from nbgrad.graph.engine import BackwardPass, Slots
from nbgrad.graph.instance import compile_loop
from nbgrad.graph.joint import JointNode, Result, attach_all
from nbgrad.graph.modes import mode
from nbgrad.graph.node import AccumulateGrad, Edge, Node, attach
from nbgrad.graph.regions import CopySlices
from nbgrad.graph.validation import strided
from nbgrad.kernels.loop import RESULT

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor


_PLAIN_NODES = CopySlices, JointNode, Result  # which hold tensors only in `saved`


def shifted(holder: Tensor, spec: Spec, nbytes: int) -> Tensor:
    """An alias that starts so many bytes after a tensor."""
    offset = (start_of(holder) + nbytes) // spec.dtype.itemsize
    return make(spec, holder._storage, offset, holder._aliases or aliases_of(holder))


class _Saved(NamedTuple):
    spec: Spec
    value: int | None  # its node's order; None if it has no elements in memory
    start: int
    history: int | None  # the place of its node


def in_layers(outputs: Sequence[Node], apart: Container[Node], start: int) -> list[list[Node]]:
    """The outputs' nodes in groups, each of which one node can stand for, parents first.

    An output that follows from another is in a later group, so that a gradient or a hook can stop
    between them. Those of one depth are together if they share work, and not if they are ``apart``.
    """
    depths: dict[Node, int] = {}
    groups: list[tuple[int, list[Node], set[Node]]] = []
    for output in sorted(outputs, key=lambda node: node.sequence):
        below = _under([output], depths, start)
        depth = depths[output] = 1 + max((depths.get(node, 0) for node in below), default=0)
        own = {node for node in below if node.sequence > start and node not in depths}
        group: Any = depth, [output], set() if output in apart else own
        for other in [each for each in groups if each[0] == depth and each[2] & group[2]]:
            groups.remove(other)
            group = depth, other[1] + group[1], other[2] | group[2]
        groups.append(group)
    return [members for _, members, _ in sorted(groups, key=lambda group: group[0])]


def _under(roots: Sequence[Node], ends: Container[Node], start: int) -> list[Node]:
    found, seen = list(roots), set(roots)
    for node in found:
        if node in roots or (node.sequence > start and node not in ends):
            found += [parent for parent in dict.fromkeys(node.parents) if parent not in seen]
            seen.update(node.parents)
    return found


class Graph:
    """The nodes under some tensors, without their tensors.

    It ends at the nodes in ``known``, which have a variable and a spec, and which come first.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        known: Mapping[Any, tuple[str, Spec]],
        start: int,
        buffer_of: Callable[[Any], Buffer],
    ) -> None:
        self._buffer_of = buffer_of
        roots: Any = [tensor._node for tensor in outputs]
        found = _under(roots, known, start)
        found.sort(key=lambda node: (node not in known, node.sequence))
        if any(node.sequence <= start and node not in known for node in found):
            raise Unrecordable("its result depends on a tensor that a replay could not find")
        old = [node for node in found if node in known]
        self.inputs = [known[node] for node in old]
        self.saved: dict[Buffer, tuple[int, int]] = {}
        self._places: dict[Any, int] = {node: place for place, node in enumerate(found)}
        self.outputs = [(tensor._spec.untracked, self._places[tensor._node]) for tensor in outputs]
        self.nodes = [self._pattern(node) for node in found[len(old) :]]

    def _pattern(self, node: Node) -> Any:
        """A copy of the node, with places for its parents."""
        if type(node) is AccumulateGrad:  # of a leaf that died with the trace
            return _Passage(())
        if node.hooks is not None or (node.rule is None and type(node) not in _PLAIN_NODES):
            raise Unrecordable("its result's history has a hook or an autograd.Function")
        pattern: Any = copy.copy(node)
        pattern.parents = tuple(self._places[parent] for parent in node.parents)
        if node.saved is not None:
            try:
                node.check_saved()
            except RuntimeError:
                raise Unrecordable("it overwrites a tensor that its gradient needs") from None
            pattern.saved = tuple(map(self._saved, node.saved))
        return pattern

    def _saved(self, tensor: Any) -> Any:
        if not isinstance(tensor, AnyTensor):
            return tensor
        spec, start = tensor._spec.untracked, start_of(tensor)
        history = self._places.get(tensor._node)
        if spec.flags & ~(PLAIN_FLAGS | ZERO):
            raise Unrecordable("its result's history holds a tensor that is sparse or batched")
        if type(tensor._storage) is Extent:
            return _Saved(spec, None, 0, history)
        buffer, stop = self._buffer_of(tensor), start + spec.span * spec.dtype.itemsize
        start, stop = (start, stop) if spec.numel else (0, 0)
        low, high = self.saved.get(buffer, (start, stop))
        self.saved[buffer] = min(low, start), max(high, stop)
        return _Saved(spec, buffer.value.order, start, history)


class _Passage(Node):
    """Passes a gradient on unchanged. A pass can end here without touching the caller's nodes."""

    __slots__ = ("ways",)

    def __init__(self, parents: Sequence[Node], ways: Sequence[Edge] = ()) -> None:
        self._start(parents)
        self.ways = ways

    def name(self) -> str:
        return "AliasBackward0"

    def edges(self) -> Sequence[Edge]:
        return self.ways

    def pull(self, g: Any, unwanted: Container[Node]) -> Sequence[Any]:
        return [g]


class _Recomputed(NamedTuple):
    value: int
    launch: Launch
    arguments: Sequence[Any]  # numbers as they are, and values as a key, a spec and a byte offset


class History:
    """It refers to values by their ``order``, so as not to keep the trace or its tensors alive."""

    def __init__(self, graph: Graph, keeping: Keeping, name: str, fuse: Callable[..., Any]) -> None:
        self.name, self.outputs = f"{name}Backward0", graph.outputs
        self.edges = [Edge(index, spec.form) for index, (_, spec) in enumerate(graph.inputs)]
        self._nodes = graph.nodes
        self._kept = [(each.value.order, each.start) for each in keeping.kept]
        self._recomputed = [
            _recomputation(node) for node in sorted(keeping.recomputed, key=lambda node: node.order)
        ]
        self.fused_gradients = fuse(self.gradients)

    def attach(self, outputs: Sequence[Tensor], inputs: Sequence[Any], kept: Any) -> None:
        node = _Call(self, [tensor._node for tensor in inputs], kept)
        attach_all(outputs, node)

    def gradients(self, *tensors: Any, wanted: Any, parents: Any = None) -> tuple[Any, ...]:
        """From what was kept, and then a gradient or None for each output.

        With the inputs' nodes as ``parents``, the results have history.
        """
        holders = {key: (tensor, start) for (key, start), tensor in zip(self._kept, tensors)}

        def tensor_at(key: int, spec: Spec, start: int) -> Tensor:
            return shifted(holders[key][0], spec, start - holders[key][1])

        for key, launch, arguments in self._recomputed:
            holders[key] = launch(*[tensor_at(*a) if type(a) is tuple else a for a in arguments]), 0
        nodes: list[Node] = [
            _Passage([parents[i]] if parents else (), [edge]) for i, edge in enumerate(self.edges)
        ]
        targets, saving = [node if wish else None for node, wish in zip(nodes, wanted)], []
        for pattern in self._nodes:
            node = copy.copy(pattern)
            node.parents, node.sequence = tuple(nodes[i] for i in pattern.parents), tick()
            nodes.append(node)
            saving += [node] if node.saved else []

        def restored(saved: _Saved) -> Tensor:
            spec, key, start, history = saved
            if key is None:
                tensor = make(spec, Extent(spec.span * spec.dtype.itemsize))
            else:
                tensor = tensor_at(key, spec, start)
            if history is not None:
                attach(tensor, nodes[history])
            return tensor

        for node in saving:
            node.saved = tuple(
                restored(each) if type(each) is _Saved else each for each in node.saved
            )
        roots, seeds = [], []
        for (spec, place), seed in zip(self.outputs, tensors[len(self._kept) :]):
            if seed is not None:
                roots.append(make(spec, None))
                attach(roots[-1], nodes[place])
                seeds.append(seed)
        run = BackwardPass(set(filter(None, targets)), False, True, parents is not None)
        run.run(roots, seeds)
        return tuple(target and run.found.get(target) for target in targets)


def _recomputation(node: values.Node) -> _Recomputed:
    operands, arguments = list(node.loop.operands), []
    operands[node.target] = node.written._replace(argument=RESULT)
    for slot, source, operand in node.reads():
        if source.kind is values.Kind.NUMBER:
            arguments.append(source.data)
        else:  # the tensor starts at the first element, as what was kept may start after 0
            first = flat_spec(source, operand.dtype).viewed((), ())
            arguments.append((source.order, first, operand.offset * operand.dtype.itemsize))
        operands[slot] = operand._replace(argument=len(arguments) - 1, offset=0)
    mode.planning = node.name
    result = flat_spec(node, node.written.dtype)
    launch = compile_loop(node.loop._replace(operands=operands), len(arguments), result)
    return _Recomputed(node.order, launch, arguments)


class _Call(Node):
    __slots__ = ("history",)

    def __init__(self, history: History, parents: Sequence[Node], kept: tuple[Any, ...]) -> None:
        self._start(parents, kept)
        self.history = history

    def name(self) -> str:
        return self.history.name

    def edges(self) -> Sequence[Edge]:
        return self.history.edges

    def pull(self, g: Any, unwanted: Container[Node]) -> Sequence[Any]:
        history = self.history
        seeds = [g.get(i) for i in range(len(history.outputs))] if type(g) is Slots else [g]
        wanted = tuple([parent not in unwanted for parent in self.parents])
        if not any(wanted):
            return [None] * len(wanted)
        seeds = [seed if seed is None else strided(seed) for seed in seeds]
        if mode.grad_enabled:
            return history.gradients(*self.saved, *seeds, wanted=wanted, parents=self.parents)
        return history.fused_gradients(*self.saved, *seeds, wanted=wanted)
