"""Take a thread's launches, and answer each with a tensor whose values come later."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.backends.base import Array
from nbgrad.core.critical import uninterrupted
from nbgrad.core.devices import HOST
from nbgrad.core.dtypes import OF_NUMBER
from nbgrad.core.spec import CONJ, GRAD, NEG, READONLY, Spec, spec_of
from nbgrad.fusion.assembly import fixed, without
from nbgrad.fusion.exchanges import Exchange
from nbgrad.fusion.nodes import Kind, Node, can_overwrite
from nbgrad.fusion.program import native_backend
from nbgrad.fusion.script import Script
from nbgrad.fusion.values import Buffer, Values, unchecked
from nbgrad.graph.base import make, version_of
from nbgrad.graph.base import tick as now
from nbgrad.graph.capture import Gate, JobGate, set_recorder
from nbgrad.graph.node import Node as GraphNode
from nbgrad.kernels.dims import work_of
from nbgrad.kernels.loop import NUMBER, RESULT, TENSOR, Body, Loop, Operand

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

PLAIN_FLAGS = (
    CONJ | NEG | READONLY | GRAD
)  # those of a tensor that has its own elements, and no more
_NO_BODY = Body(())


class Unrecordable(Exception):
    """What a trace did cannot be replayed."""


class Input:
    """A tensor that existed before the trace, and how it was then."""

    def __init__(self, tensor: Tensor, name: str) -> None:
        self.tensor, self.name = tensor, name  # that of its variable in the script
        self.spec, self.storage, self.offset = tensor._spec, tensor._storage, tensor._offset
        self.node, self.version = tensor._node, version_of(tensor)
        self.buffer: Buffer | None = None
        self.grad_is_known = self.grad_is_set = False
        self.grad: Tensor | None = None


class Recorder:
    """This one knows only its inputs' specs, so nothing that it records can run yet."""

    def __init__(self) -> None:
        self.values, self.start = Values(), now()
        self.inputs: dict[int, Input] = {}  # by the tensor's id
        self.externals: dict[
            int, tuple[Buffer, Input]
        ] = {}  # by the storage's, with its first user
        self.checks: dict[Node, None] = {}
        self.exchanges: list[Node] = []
        self.draws: list[Callable[[Script], object]] = []
        self.tensors: dict[int, weakref.ref[Tensor]] = {}  # made or given a Buffer meanwhile
        self._numbers: dict[int, Node] = {}

    # What the rest of the library tells it.

    def note(self, tensor: Tensor) -> None:
        self.tensors[id(tensor)] = weakref.ref(tensor)

    def interrupt(self, reason: str) -> None:
        raise Unrecordable(reason)

    def use_grad(self, tensor: Tensor, reads: bool) -> None:
        if id(tensor) in self.inputs:
            self.interrupt("it uses .grad")

    def differentiate(self, nodes: Sequence[Any], targets: Any) -> None:
        """A backward pass is about to visit these nodes."""

    def setting(self, group: dict[str, Any], name: str, is_switch: bool) -> Any:
        """An optimizer's float, or pair of them, in a form that may change without another trace.

        If it ``is_switch``, zero would have meant another rule.
        """
        return group[name]

    def depend_on(self, holds: Callable[[], bool]) -> None:
        """What is recorded next is right only while a condition on Python's state holds."""

    def peek(self, tensor: Tensor) -> Tensor:
        """A copy with the values that a tensor has this time. A check must cover other times."""
        raise Unrecordable("it needs a tensor's values")

    def settle(self, state: dict[str, Any]) -> None:
        """The library is about to add to state that later calls will find."""

    def pin_offsets(self) -> None:
        """What happens next depends on where in their storages the inputs start."""

    def allocate(self, spec: Spec) -> Tensor | None:
        if not native_backend(spec.device):
            return None
        return make(spec, _new_buffer(spec))

    def constant(self, tensor: Tensor) -> Tensor:
        """A stand-in for a tensor that has just been filled, and that nothing else has."""
        node = Node(Kind.CONSTANT, tensor._spec.device, tensor._storage.nbytes, snapshot(tensor))
        return make(tensor._spec, Buffer(node, tensor._spec.dtype))

    def variable(self, number: Any, origin: Callable[[Script], str]) -> Tensor:
        """A number as a 0-dim tensor, which a replay takes from ``origin``."""
        dtype = OF_NUMBER[type(number)]
        node = Node(Kind.NUMBER, HOST, dtype.itemsize, number)
        node.origin = origin
        return make(spec_of((), (), dtype, HOST), Buffer(node, dtype))

    def draw(self, numbers: Sequence[int], take: Any, put_back: Any, *arguments: Any) -> Any:
        """Stand-ins for what ``take`` gave. A replay calls it again, and undoes that on failure."""

        def call(script: Script) -> str:
            return script.once(call, f"{script.name(take)}(*{script.name(arguments)})")

        self.draws.append(
            lambda script: script.call(put_back, call(script), f"*{script.name(arguments)}")
        )
        return [
            self.variable(number, lambda script, i=i: f"{call(script)}[{i}]")  # type: ignore[misc]
            for i, number in enumerate(numbers)
        ]

    def call(self, name: str, function: Any, source: Tensor, result: Spec) -> Tensor:
        """A Python function from a dense tensor to a new one."""
        spec = source._spec.with_flags(0)
        if not result.numel and (empty := self.allocate(result)) is not None:
            return empty
        buffer = self._buffer_of(source, result.device)
        if buffer is None:
            return function(source)
        node = Node(Kind.CALL, result.device, result.span * result.dtype.itemsize)
        if buffer.value.kind is Kind.CONSTANT and name == "to":
            return self.constant(
                self.directly(function, make(spec, buffer.value.data._storage, source._offset))
            )
        node.name, node.data = name, (function, spec, result)
        return self._result_of_call(node, buffer, source, result)

    def exchange(self, name: str, function: Any, source: Tensor, result: Spec) -> Tensor | None:
        """As `capture.exchange` describes. None if the trace has had to end."""
        buffer = self._buffer_of(source, HOST)
        if buffer is None:
            return None
        node = Node(Kind.EXCHANGE, HOST, result.span * result.dtype.itemsize)
        node.name, node.data = name, Exchange(function, source._spec, result)
        node.follows = self.exchanges[-1] if self.exchanges else None
        self.exchanges.append(node)
        return self._result_of_call(node, buffer, source, result)

    def _result_of_call(self, node: Node, buffer: Buffer, source: Tensor, result: Spec) -> Tensor:
        spec = source._spec
        operands = [
            Operand(TENSOR, 0, spec.dtype, (), source._offset, max(spec.span - 1, 0)),
            Operand(TENSOR, RESULT, result.dtype, (), 0, result.span - 1),
        ]
        node.loop, node.sources, node.target = Loop(_NO_BODY, (), operands), [buffer.value, None], 1
        self.values.note_read(buffer.value)
        return make(result, Buffer(node, result.dtype))

    def launch_job(self, gate: JobGate, arguments: Sequence[Any]) -> Any:
        where, operands, sources = gate.results[0].device, list(gate.job.operands), []
        for slot, argument in enumerate(arguments):
            if operands[slot].kind == NUMBER:
                sources.append(self._number(argument))
            elif (buffer := self._buffer_of(argument, where)) is None:
                return gate.run(*arguments)
            else:
                operands[slot] = operands[slot]._replace(offset=argument._offset)
                sources.append(buffer.value)
                self.values.note_read(buffer.value)
        node = Node(Kind.JOB, where, 0, gate.job)
        node.loop, node.sources, node.name = Loop(_NO_BODY, (), operands), sources, gate.name
        if node.is_check and not self._passes(node):
            return gate.run(*arguments)
        results = []
        for slot, spec in enumerate(gate.results, len(arguments)):
            part = Node(Kind.PART, where, spec.span * spec.dtype.itemsize, slot)
            part.loop, part.sources = Loop(_NO_BODY, (), [operands[slot]]), [node]
            results.append(make(spec, Buffer(part, spec.dtype)))
        return results[0] if len(results) == 1 else tuple(results)

    def launch(self, gate: Gate, arguments: Sequence[Any]) -> Any:
        prototype, loop = gate.call.prototype, _squeezed(gate.loop)
        result = None if prototype is None else prototype._over(_new_buffer(prototype._spec))
        if loop is None:
            return result if self._takes(gate.call.device) else gate.run(*arguments)
        (target,), operands = loop.body.written, list(loop.operands)
        buffers: dict[int, Buffer] = {}
        is_elsewhere = gate.call.device is not HOST
        for slot in sorted(loop.body.used):
            operand = operands[slot]
            if operand.kind == TENSOR:
                array: Any = result if operand.argument == RESULT else arguments[operand.argument]
                if (buffer := self._buffer_of(array, gate.call.device)) is None:
                    return gate.run(*arguments)
                buffers[slot] = buffer
                operands[slot] = operand._replace(
                    offset=operand.offset + array._offset, on_host=operand.on_host and is_elsewhere
                )
        into = buffers.pop(target)
        if result is None and gate.call.on_overlap is not None:
            for slot, buffer in buffers.items():
                if buffer is into and not can_overwrite(
                    loop.shape, operands[target], operands[slot]
                ):
                    return gate.call.on_overlap(*arguments)
        if not self._may_write(into):
            return gate.run(*arguments)
        sources: list[Node | None] = [None] * len(operands)
        for slot in loop.body.used - {target}:
            if slot in buffers:
                source, at = self.values.read(buffers[slot], loop.shape, operands[slot])
                if gate.product is not None and at.strides != operands[slot].strides:
                    source, at = buffers[slot].value, operands[slot]  # its matrices assume those
                sources[slot], operands[slot] = source, at
            elif operands[slot].kind == NUMBER:
                sources[slot] = self._number(arguments[operands[slot].argument])
        loop, self.values.name = loop._replace(operands=operands), gate.name
        if loop.body.can_fail:
            if not self._passes(self.values.check(gate.call.device, loop, sources)):
                return gate.run(*arguments)
            loop = loop._replace(body=unchecked(loop.body))
        self._record(gate, into, loop, sources, target)
        return result

    def _record(self, gate: Gate, into: Buffer, loop: Loop, sources: Any, target: int) -> None:
        values = self.values
        if gate.product is not None:
            shape, *factors = gate.product
            slots = (
                [0, 1, 2] if factors[0].argument == gate.loop.operands[0].argument else [1, 0, 2]
            )
            values.product(into, loop, sources, (shape, *zip(slots, (o.strides for o in factors))))
        elif loop.body.scatters and gate.call.prototype is None:
            values.update(into, Kind.OTHER, loop, sources, target)
        elif loop.scans:
            values.other(into, loop, sources, target)
        elif loop.body.fold:
            values.reduce(into, loop, sources, target)
        else:
            values.map(into, loop, sources, target)

    def _number(self, number: Any) -> Node:
        """By identity, so that numbers that happen to be equal do not change a kernel."""
        if id(number) not in self._numbers:
            dtype = OF_NUMBER[type(number)]
            np.array(number, dtype.numpy)  # raises if it does not fit
            self._numbers[id(number)] = Node(Kind.NUMBER, HOST, dtype.itemsize, number)
        return self._numbers[id(number)]

    def _takes(self, where: Any) -> bool:
        if native_backend(where) is None:
            self.interrupt(f"the back end of {where} has no native launches")
            return False
        return True

    def _buffer_of(self, array: Any, where: Any) -> Buffer | None:
        storage = array._storage
        if not (self._takes(where) and self._takes(array._spec.device)):
            return None
        if type(storage) is Buffer:
            return storage
        if id(storage) in self.externals:
            return self.externals[id(storage)][0]
        self.interrupt(
            "it uses a tensor that cannot be found from its arguments, globals or closures"
        )
        return None

    def _may_write(self, buffer: Buffer) -> bool:
        return True

    def _passes(self, check: Node) -> bool:
        self.checks[check] = None
        return True

    @uninterrupted
    def directly(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function with its launches run, not recorded."""
        set_recorder(None)
        try:
            return function(*arguments)
        finally:
            set_recorder(self)

    # Inputs.

    def admit(self, tensor: Tensor, name: str) -> Input:
        found = self.inputs[id(tensor)] = Input(tensor, name)
        spec, storage = tensor._spec, tensor._storage
        backend = None if spec.flags & ~PLAIN_FLAGS else native_backend(spec.device)
        if type(storage) is Buffer or backend is not None:
            if id(storage) not in self.externals:
                buffer = storage if type(storage) is Buffer else _external(spec, storage.nbytes)
                buffer.value.data, buffer.value.origin = snapshot(tensor), lambda script: name
                self.externals[id(storage)] = buffer, found
            found.buffer = self.externals[id(storage)][0]
        return found

    def placeholder(self, spec: Spec, name: str) -> Tensor:
        tensor = make(spec, _external(spec, spec.span * spec.dtype.itemsize))
        if spec.flags & GRAD:
            tensor._node = GraphNode()
            tensor._node._start(())
            tensor._node.sequence = self.start
        self.admit(tensor, name)
        return tensor

    def effects(self) -> list[Node]:
        updates = (buffer.value for buffer, _ in self.externals.values())
        return [*self.checks, *self.exchanges, *(node for node in updates if node.base is not None)]


def snapshot(tensor: Any) -> Array:
    array = Array()
    array._spec, array._offset = tensor._spec, tensor._offset
    array._storage = None if type(tensor._storage) is Buffer else tensor._storage
    return array


def _new_buffer(spec: Spec) -> Buffer:
    return Buffer(Node(Kind.EMPTY, spec.device, spec.span * spec.dtype.itemsize), spec.dtype)


def _external(spec: Spec, nbytes: int) -> Buffer:
    return Buffer(Node(Kind.INPUT, spec.device, nbytes), spec.dtype, is_external=True)


def _squeezed(given: Loop) -> Loop | None:
    """Without dimensions of size 1, so that more loops have the same shape."""
    loop = work_of(given)
    if loop is None or 1 not in loop.shape:
        return loop
    ones = {dim: 0 for dim, size in enumerate(loop.shape) if size == 1}
    left = without(range(len(loop.shape)), ones)
    return loop._replace(
        shape=without(loop.shape, ones),
        operands=[fixed(operand, ones) for operand in loop.operands],
        folded=tuple(left.index(dim) for dim in loop.folded if dim in left),
    )
