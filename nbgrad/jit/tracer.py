"""Trace one call of a user's function, with its real tensors."""

import copy
import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.backends.base import Extent
from nbgrad.backends.cuda import current
from nbgrad.backends.sequence import address_of
from nbgrad.core import dtypes
from nbgrad.core.critical import uninterrupted
from nbgrad.core.devices import defaults, device
from nbgrad.core.spec import BATCHED, DUAL, GRAD, SPARSE, SUBCLASS, spec_of
from nbgrad.fusion.fused import fused
from nbgrad.fusion.keeping import flat_spec
from nbgrad.fusion.nodes import Kind, Node, ancestors, are_apart
from nbgrad.fusion.outcome import Outcome
from nbgrad.fusion.program import Output, Program
from nbgrad.fusion.recorder import Input, Recorder, Unrecordable
from nbgrad.fusion.script import Script
from nbgrad.fusion.values import Buffer
from nbgrad.graph import anomaly, batching
from nbgrad.graph.base import make
from nbgrad.graph.capture import set_recorder
from nbgrad.graph.forward import levels_of
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import refreshed
from nbgrad.graph.node import AccumulateGrad
from nbgrad.jit.state import CACHE, MISS, State, is_floats
from nbgrad.jit.watcher import Watcher

_SMALL_CHECK = 64  # nodes that are worked out afresh for each check


class CaptureError(RuntimeError):
    """With ``fullgraph=True``, the function did something that cannot be replayed."""


def _modes() -> tuple[Any, ...]:
    return (
        mode.grad_enabled,
        mode.forward_enabled,
        mode.inference,
        dtypes._default,
        defaults.blocks[-1] if defaults.blocks else defaults.chosen,
        current.index,
        anomaly.Settings.enabled or bool(batching.running.levels),
    )


def _is_plain_leaf(tensor: Tensor) -> bool:
    return type(tensor._node) is AccumulateGrad and tensor._node.hooks is None


def _base_is_tracked(tensor: Tensor) -> bool:
    return tensor._base is not None and bool(tensor._base._spec.flags & GRAD)


def _is_alike(setting: Any, traced: Any) -> bool:
    return is_floats(setting) and (type(setting) is tuple) == (type(traced) is tuple)


def _extent(storage: Any) -> tuple[int, int]:
    return address_of(storage), address_of(storage) + storage.nbytes


class Tracer(Recorder):
    """After `run`, either ``replay`` is set, or ``reason`` says why the call was eager."""

    def __init__(self, fullgraph: bool, locates: bool = False) -> None:
        super().__init__()
        self.fullgraph, self.script = fullgraph, Script()
        self.state = State(self.script, self)
        self.watcher = Watcher(self.state, locates or fullgraph)
        self.replay: Callable[..., Any] | None = None
        self.program: Program | None = None
        self.reason: str | None = None
        self.is_passing = False  # whether that reason says nothing of later calls
        self.fills_cache = False  # which may never end
        self._pins_offsets = False
        self._settled: list[tuple[dict[str, Any], dict[str, Any]]] = []  # each with its old items
        self._arrays: list[tuple[int, int]] = []
        self._written: dict[Buffer, tuple[int, int]] = {}
        self._known: dict[Node, Tensor] = {}
        self._settings: dict[tuple[int, str], bool] = {}  # and whether each must not be zero

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        modes = _modes()
        try:
            set_recorder(self)
            if modes[-1]:
                self.interrupt("it is called inside vmap or anomaly detection", is_passing=True)
            self.state.require(f"{self.script.call(_modes)} == {self.script.name(modes)}")
            self.state.values.update(args=args, kwargs=kwargs)
            self.state.reach(function, self.script.name(function), "the function")
            self.state.reach(args, "args", "args")
            self.state.reach(kwargs, "kwargs", "kwargs")
            if self.reason is None:
                self.watcher.start()
            held = [function(*args, **kwargs)]  # `_finish` must be able to drop the last reference
            self.watcher.stop()
            if self.reason is None and _modes() != modes:
                self.interrupt("it changes a mode of differentiation or a default")
            if self.reason is None:
                return self._finish(held)
            self._raise_if_strict()  # again, in case the function caught it
            return held[0]
        except BaseException:
            if self.replay is None:  # or else Ctrl-C came when all had run
                self.interrupt("it raised an exception", is_passing=True)
            raise

    # Giving up.

    @uninterrupted
    def interrupt(self, reason: str, is_passing: bool = False) -> None:
        if self.reason is not None:
            return
        self._explain(reason, is_passing)
        self.watcher.stop()
        set_recorder(None)
        try:
            self._materialise(self._pending(), [e for e in self.effects() if e not in self.checks])
        except BaseException as error:  # such as a lack of memory
            self._abandon(error)
            raise
        self._raise_if_strict()

    def _abandon(self, error: BaseException) -> None:
        """What was recorded cannot run, so nothing may go on waiting for its values."""
        self._restore_inputs()
        for state, items in reversed(self._settled):
            state.clear()
            state.update(items)
        for tensor in self._pending():
            spec = tensor._spec
            tensor._spec = spec_of(spec.shape, spec.strides, spec.dtype, device("meta"), spec.flags)
            tensor._storage = Extent(tensor._storage.nbytes)
        error.add_note("Tensors that the compiled call made have no values: they are on 'meta'.")

    def _restore_inputs(self) -> None:
        for given in self.inputs.values():
            given.tensor._storage, given.tensor._offset = given.storage, given.offset
            if given.grad_is_set or given.grad_is_known:
                given.tensor._grad = None if given.grad_is_set else given.grad

    def _explain(self, reason: str, is_passing: bool) -> None:
        path, line = self.watcher.line
        self.reason, self.is_passing = f"{reason} ({path}:{line})" if line else reason, is_passing

    def _raise_if_strict(self) -> None:
        if self.fullgraph and not self.is_passing:
            raise CaptureError(
                f"fullgraph=True, but the function cannot be replayed: {self.reason}"
            )

    def _pending(self) -> list[Tensor]:
        alive = (reference() for reference in list(self.tensors.values()))
        return [each for each in alive if type(getattr(each, "_storage", None)) is Buffer]  # type: ignore[misc]

    def _materialise(self, tensors: list[Tensor], effects: list[Node], spare: bool = False) -> None:
        """Give tensors their values. With ``spare``, no input is changed on the way."""
        buffers = list(dict.fromkeys(tensor._storage for tensor in tensors))
        if buffers or effects:
            program = Program(
                [Output(b.value, flat_spec(b.value, b.dtype)) for b in buffers], effects
            )
            launch = program.launch(program.refuse)
            arguments = spared(program) if spare else program.first_arguments()
            results = program.listed(launch(*arguments))
            storages = {buffer: result._storage for buffer, result in zip(buffers, results)}
            for tensor in tensors:
                tensor._storage = storages[tensor._storage]
            self.program = self.program or program

    # What the state and the library tell it.

    def meet_tensor(self, tensor: Tensor, variable: str) -> None:
        made = self.tensors.get(id(tensor))
        levels_of([refreshed(tensor)])
        if self.reason is not None:
            return
        if made is not None and made() is tensor:
            self.interrupt("it stores a tensor where later calls would find it")
        elif tensor._spec.flags & (DUAL | BATCHED):
            self.interrupt("a tensor has a tangent or is inside vmap", is_passing=True)
        elif tensor._spec.flags & (SPARSE | SUBCLASS):
            self.interrupt("a tensor is sparse, or of a subclass")
        else:
            self.state.require(f"{variable}._spec is {self.script.name(tensor._spec)}")
            self._relate(self.admit(tensor, variable))

    def _relate(self, given: Input) -> None:
        """Tensors over one storage must stay so. Native code checks that others stay apart."""
        if given.buffer is None:
            return
        first, name = self.externals[id(given.storage)][1], given.name
        if first is not given:
            sizes = (each.spec.dtype.itemsize for each in (given, first))
            distance = f"{name}._offset * {next(sizes)} - {first.name}._offset * {next(sizes)}"
            expected = (
                given.offset * given.spec.dtype.itemsize - first.offset * first.spec.dtype.itemsize
            )
            self.state.require(
                f"{name}._storage is {first.name}._storage and {distance} == {expected}"
            )
        elif self._written or self._arrays:
            self._keep_apart(_extent(given.storage), [*self._written.values(), *self._arrays])

    def meet_array(self, array: np.ndarray[Any, Any]) -> None:
        self._arrays.append(np.lib.array_utils.byte_bounds(array))
        self._keep_apart(self._arrays[-1], [_extent(e.storage) for _, e in self.externals.values()])

    def _keep_apart(self, extent: tuple[int, int], others: Sequence[tuple[int, int]]) -> None:
        if not all(are_apart(extent, other) for other in others):
            self.interrupt("two of its inputs share memory through NumPy or another library")

    def _may_write(self, buffer: Buffer) -> bool:
        if buffer.is_external and buffer not in self._written:
            extents = {each: _extent(first.storage) for each, first in self.externals.values()}
            self._written[buffer] = extents.pop(buffer)
            self._keep_apart(self._written[buffer], list(extents.values()))
        return self.reason is None

    def use_grad(self, tensor: Tensor, reads: bool) -> None:
        given, made = self.inputs.get(id(tensor)), self.tensors.get(id(tensor))
        if given is None:
            if made is None or made() is not tensor:
                self.interrupt("it uses the .grad of a tensor that a replay could not find")
        elif not reads:
            given.grad_is_set = True
        elif not (given.grad_is_set or given.grad_is_known):
            given.grad, given.grad_is_known = tensor._grad, True
            self.state.reach(tensor._grad, f"{given.name}._grad", "a .grad")

    def differentiate(self, nodes: Sequence[Any], targets: Any) -> None:
        if targets and min(node.sequence for node in targets) > self.start:
            return
        owners = {each.node: each for each in self.inputs.values()}
        for node in nodes:
            if node.sequence <= self.start:
                if node not in owners or not _is_plain_leaf(owners[node].tensor):
                    self.interrupt(
                        "its backward pass reaches a hook, or a graph from before the call"
                    )
                    return
                name = owners[node].name
                self.state.require(self.script.call(_is_plain_leaf, name))
                self.state.reach(node.finisher, f"{name}._node.finisher", "a parallel module")

    def setting(self, group: dict[str, Any], name: str, is_switch: bool) -> Any:
        value, found = group[name], self.state.floats.get((id(group), name))
        if found is None or value is not self.state.values[found[0]]:
            return value
        self._settings[id(group), name] = is_switch
        if type(value) is tuple:
            return [self._float(each, f"{found[0]}[{i}]") for i, each in enumerate(value)]
        return self._float(value, found[0])

    def _float(self, value: float, expression: str) -> Tensor:
        return self.variable(float(value), lambda script: expression)

    def settle(self, state: dict[str, Any]) -> None:
        self._settled.append((state, dict(state)))

    def depend_on(self, holds: Callable[[], bool]) -> None:
        self.state.require(self.script.call(holds))

    def peek(self, tensor: Tensor) -> Tensor:
        buffer = tensor._storage
        if type(buffer) is Buffer and self._can_work_out(buffer.value):
            (whole,) = self._work_out([Output(buffer.value, flat_spec(buffer.value, buffer.dtype))])
            return make(tensor._spec, whole._storage, tensor._offset)
        return tensor

    def pin_offsets(self) -> None:
        self._pins_offsets = True

    def _can_work_out(self, node: Node) -> bool:
        self._known = {each: value for each, value in self._known.items() if each.successor is None}
        cone = ancestors([node], self._known)
        if any(each.base is not None and each.base.kind is Kind.INPUT for each in cone):
            self.interrupt("it checks an index or a divisor that depends on a write to an input")
        elif any(each.kind is Kind.EXCHANGE for each in cone):
            self.interrupt("it checks an index or a divisor that other processes have a part in")
        return self.reason is None

    def _passes(self, check: Node) -> bool:
        """Checks run at once, so that an error is raised where eager code would raise it."""
        if check in self.checks:
            return True
        if not self._can_work_out(check):
            return False
        outputs: list[Output] = []
        cone = ancestors([check], self._known)
        if len(cone) > _SMALL_CHECK:  # keep what the next check may need, or time is quadratic
            alive = {each._storage.value: each._storage.dtype for each in self._pending()}
            kept = [n for n in cone if n in alive and n.sources and n not in self._known]
            outputs = [Output(node, flat_spec(node, alive[node])) for node in kept]
        results = self._work_out(outputs, check)
        if results is False:
            self.interrupt("an index or a divisor was bad", is_passing=True)
            return False
        self._known.update(zip((each.node for each in outputs), results))
        return super()._passes(check)

    @uninterrupted
    def _work_out(self, outputs: list[Output], *checks: Node) -> Any:
        """The outputs' values, or False if a check fails."""

        def run() -> Any:
            program = Program(outputs, checks, self._known)
            results = program.launch(lambda *arguments: False)(*program.first_arguments())
            return results if results is False else program.listed(results)

        following = sys.gettrace()
        sys.settrace(None)  # it would slow the compiler
        try:
            return self.directly(run)
        finally:
            sys.settrace(following)

    # Succeeding.

    def _finish(self, held: list[Any]) -> Any:
        set_recorder(None)
        if (label := self.state.changed()) is not None:
            self.watcher.line = self.watcher.first_changed_at.get(label, self.watcher.line)
            if label == CACHE:
                self.fills_cache = True
                self.interrupt("this call fills a cache", is_passing=True)
            if self._settled:
                self.interrupt("this call makes an optimizer's state", is_passing=True)
            self.interrupt(f"it changes {label}, which is a side effect")
            return held[0]
        try:
            outcome = Outcome(self, held[0], self.script, fused(), self.state.variable_of)
        except Unrecordable as obstacle:
            self.interrupt(str(obstacle))
            return held[0]
        return self._run_for_real(outcome, held)

    @uninterrupted
    def _run_for_real(self, outcome: Outcome, held: list[Any]) -> Any:
        """The traced result is dropped, and the first replay makes the real one."""
        self.program, self.reason = outcome.program, ""
        held.clear()
        self._restore_inputs()
        if self._pending():
            gc.collect()
        escaped = self._pending()
        try:
            self._materialise(escaped, [], spare=True)
        except BaseException as error:
            self._abandon(error)
            raise
        result = outcome.run_once(self.state.values)
        if escaped:
            self._explain("it stores a tensor where later calls would find it", False)
            self._raise_if_strict()
        else:
            self.reason, self.replay = None, self._write_replay(outcome)
        return result

    def _has_aliased_list(self, group: int) -> bool:
        lists = (each for each in self.state.values.values() if type(each) is list)
        return any(id(each) in self.state.aliased and group in map(id, each) for each in lists)

    def release(self) -> None:
        """Let go of the call's tensors now, rather than when cycles are next collected."""
        for buffer, _ in self.externals.values():
            node = buffer.value
            while node.base is not None:
                node = node.base
            node.data = None
        for node in self.exchanges:
            node.data.forget()
        for owner in (self.state, self.watcher):
            vars(owner).clear()
        for table in (self.inputs, self.externals, self._known):
            table.clear()

    def _write_replay(self, outcome: Outcome) -> Callable[..., Any]:
        state, script = self.state, self.script
        names = state.names | state.called
        if not state.is_reflective and names.isdisjoint(("param_groups", "state_dict")):
            for key in self._settings:  # which only the optimizer can have read
                variable, line = state.floats[key]
                if key[0] not in state.aliased and not self._has_aliased_list(key[0]):
                    alike = script.call(_is_alike, variable, script.name(state.values[variable]))
                    state.lines[line] = state.requirement(
                        f"{alike} and {variable}" if self._settings[key] else alike
                    )
        for given in self.inputs.values():
            name, tensor = given.name, given.tensor
            if self._pins_offsets and given.buffer is not None:
                place = given.offset, given.storage.nbytes
                state.require(f"({name}._offset, {name}._storage.nbytes) == {place}")
            if given.buffer in self._written:
                state.require(
                    f"{script.call(_base_is_tracked, name)} is {_base_is_tracked(tensor)}"
                )
            if not names.isdisjoint(("is_leaf", "grad_fn", "requires_grad_")):
                state.require(f"type({name}._node) is {script.name(type(given.node))}")
        script.lines += state.guard()
        outcome.write(lambda *arguments: False, failed=script.name(MISS))
        return script.function(["args", "kwargs"])


def spared(program: Program) -> list[Any]:
    """A program's first arguments, with copies of those that it writes."""
    arguments = program.first_arguments()
    for index, node in enumerate(program.arguments):
        if node in program.written:
            array, dtype = copy.copy(arguments[index]), arguments[index]._spec.dtype
            array._storage = make(flat_spec(node, dtype), array._storage).clone()._storage
            arguments[index] = array
    return arguments
