"""Write the code that does again what a trace did: run its program, then rebuild its result and
repeat its effects on tensors."""

from __future__ import annotations

import dataclasses
import enum
import types
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.backends.base import Extent
from nbgrad.core import formats
from nbgrad.core.devices import device
from nbgrad.core.dtypes import dtype
from nbgrad.core.layout import Size
from nbgrad.core.spec import DUAL, GRAD, ZERO, Spec
from nbgrad.fusion.history import Graph, History, in_layers, shifted
from nbgrad.fusion.keeping import Keeping, Kept, flat_spec
from nbgrad.fusion.nodes import Node
from nbgrad.fusion.program import Output, Program, start_of
from nbgrad.fusion.recorder import PLAIN_FLAGS, Input, Recorder, Unrecordable
from nbgrad.fusion.script import Script, listed
from nbgrad.fusion.values import Buffer
from nbgrad.graph.base import AnyTensor, make, note_write, version_of
from nbgrad.graph.families.views import view_of
from nbgrad.graph.forward import levels_of
from nbgrad.graph.mutation import base_of, refreshed
from nbgrad.graph.node import AccumulateGrad
from nbgrad.graph.regions import Region

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range, type(...), Size)
IMMUTABLE += (dtype, device, np.dtype, np.number, np.bool_, type(formats.strided))  # type: ignore[assignment]
IMMUTABLE += (type(formats.contiguous_format),)  # type: ignore[assignment]


def _viewed(holder: Tensor, spec: Spec, nbytes: int) -> Tensor:
    return view_of(holder, spec, (start_of(holder) + nbytes) // spec.dtype.itemsize)


def _record(cls: type, names: tuple[str, ...], *values: Any) -> Any:
    record: Any = cls.__new__(cls)  # type: ignore[call-overload]
    for name, value in zip(names, values):
        object.__setattr__(record, name, value)
    return record


class Outcome:
    """``variable_of`` names an object that the script already has, or gives None."""

    def __init__(
        self,
        recorder: Recorder,
        result: Any,
        script: Script,
        fuse: Callable[..., Any],
        variable_of: Callable[[Any], str | None] = lambda value: None,
        *,
        name: str = "CompiledFunction",
        keeps_inputs: bool = False,
    ) -> None:
        self.recorder, self.script, self._variable_of = recorder, script, variable_of
        self.fuse = fuse  # for the backward pass
        self.anchors = dict(recorder.externals.values())
        self.outputs: list[Output] = []
        self.results: list[str] = []
        self._holders: dict[Buffer, str] = {}
        self._kept_outputs: dict[tuple[Node, Spec], str] = {}
        self._tensors: dict[int, tuple[Tensor, str]] = {}
        self._objects: list[str] = []  # lines that make the containers
        self._described: dict[int, str] = {}
        self.returned = self._describe(result)
        self._effects = [line for each in recorder.inputs.values() for line in self._changes(each)]
        self._writes = [
            script.call(note_write, each.name)
            for each in recorder.inputs.values()
            if version_of(each.tensor) != each.version
        ]
        self._early: list[str] = []
        self._make_tensors(name, keeps_inputs)
        self._tensors.clear()
        self.program = Program(self.outputs, recorder.effects())
        if not self.program.can_be_retried:
            raise Unrecordable(
                "it checks an index or a divisor that depends on a write to an input"
            )

    # The result, as containers around tensors.

    def _describe(self, value: Any, depth: int = 0) -> str:
        if isinstance(value, AnyTensor):
            return self._tensor(value)
        if (known := self._variable_of(value)) is not None:
            return known
        if isinstance(value, (*IMMUTABLE, enum.Enum)):
            return self.script.name(value)
        if depth > 100:
            raise Unrecordable("its result contains itself, or is nested too deeply")
        if id(value) not in self._described:
            expression = self._container(value, lambda item: self._describe(item, depth + 1))
            self._described[id(value)] = variable = self.script.variable()
            self._objects.append(f"{variable} = {expression}")
        return self._described[id(value)]

    def _container(self, value: Any, describe: Callable[[Any], str]) -> str:
        script, cls = self.script, type(value)
        if cls is tuple or cls is list:
            return ("{}" if cls is tuple else "[*{}]").format(listed([*map(describe, value)]))
        if isinstance(value, tuple) and hasattr(cls, "_make") and not hasattr(value, "__dict__"):
            return script.call(value._make, listed([*map(describe, value)]))  # type: ignore[attr-defined]
        if cls is dict or cls is OrderedDict:
            items = ", ".join(f"{describe(key)}: {describe(item)}" for key, item in value.items())
            return f"{{{items}}}" if cls is dict else script.call(cls, f"{{{items}}}")
        if cls is types.SimpleNamespace or (
            dataclasses.is_dataclass(cls) and not isinstance(value, dict)
        ):
            has_dict = hasattr(value, "__dict__")
            names = tuple(vars(value) if has_dict else (f.name for f in dataclasses.fields(cls)))
            fields = [describe(getattr(value, name)) for name in names]
            return script.call(_record, script.name(cls), script.name(names), *fields)
        raise Unrecordable(f"it returns a new {cls.__name__}, which a replay cannot make")

    def _tensor(self, tensor: Tensor) -> str:
        if id(tensor) in self.recorder.inputs:
            return self.recorder.inputs[id(tensor)].name
        if id(tensor) not in self._tensors:
            levels_of([refreshed(tensor)])  # forgets the tangents of levels that have closed
            flags = tensor._spec.flags
            if (
                flags & ~(PLAIN_FLAGS | ZERO)
                or vars(tensor)
                or type(tensor) is not type(make(tensor._spec, None))
            ):
                what = "has a tangent" if flags & DUAL else "is a new leaf or not a plain tensor"
                raise Unrecordable(f"a tensor that it gives {what}")
            self._tensors[id(tensor)] = tensor, self.script.variable()
        return self._tensors[id(tensor)][1]

    def _changes(self, given: Input) -> list[str]:
        tensor, lines = given.tensor, []
        if (tensor._spec, tensor._node) != (given.spec, given.node):
            raise Unrecordable(
                "it changes the shape, history or requires_grad of an existing tensor"
            )
        if tensor._storage is not given.storage or tensor._offset != given.offset:
            data = self._tensor(tensor.data)
            lines.append(f"{given.name}.data = {data}")
        if given.grad_is_set or (given.grad_is_known and tensor._grad is not given.grad):
            grad = "None" if tensor._grad is None else self._tensor(tensor._grad)
            lines.append(f"{given.name}._grad = {grad}")
        return lines

    # Tensors.

    def _buffer_of(self, tensor: Tensor) -> Buffer:
        storage = tensor._storage
        if type(storage) is Buffer:
            return storage
        if id(storage) not in self.recorder.externals:
            raise Unrecordable("it gives or saves a tensor that a replay could not find")
        return self.recorder.externals[id(storage)][0]

    def _output(self, node: Node, spec: Spec) -> str:
        self.outputs.append(Output(node, spec))
        self.results.append(self.script.variable())
        return self.results[-1]

    def _holder(self, buffer: Buffer) -> tuple[str, int]:
        """A tensor over a buffer, and the byte at which it starts."""
        if buffer.is_external:
            first = self.anchors[buffer]
            return first.name, first.offset * first.spec.dtype.itemsize
        if buffer not in self._holders:
            self._holders[buffer] = self._output(
                buffer.value, flat_spec(buffer.value, buffer.dtype)
            )
        return self._holders[buffer], 0

    def _make_tensors(self, name: str, keeps_inputs: bool) -> None:
        script = self.script
        sharing = Counter(id(t._storage) for t, _ in self._tensors.values() if t._node is not None)
        derived: dict[str, str] = {}  # views that get their history from their base, as eagerly
        for tensor, variable in list(self._tensors.values()):
            base = None if tensor._node is None else base_of(tensor)
            if base is not None and (
                id(base) in self.recorder.inputs or sharing[id(base._storage)] > 1
            ):
                derived[variable] = script.call(Region.between(base, tensor).of, self._tensor(base))
        made = [each for each in self._tensors.values() if each[1] not in derived]
        for tensor, variable in sorted(made, key=lambda each: each[0]._node is None):
            self._early.append(f"{variable} = {self._plain(tensor)}")
        self._early += self._writes
        tracked = {t._node: (t, variable) for t, variable in self._tensors.values() if t._node}
        if any(type(node) is AccumulateGrad for node in tracked):
            raise Unrecordable("it gives a new leaf that requires grad")
        known = {each.node: (each.name, each.spec) for each in self.recorder.inputs.values()}
        views = {node for node, (_, variable) in tracked.items() if variable in derived}
        visible = {*self._holders, *self.anchors}
        for nodes in in_layers(list(tracked), views, self.recorder.start):
            tensors, variables = zip(*(tracked[node] for node in nodes))
            if nodes[0] in views:
                self._early.append(f"{variables[0]} = {derived[variables[0]]}")
            else:
                graph = Graph(tensors, known, self.recorder.start, self._buffer_of)
                self._attach(variables, graph, Keeping(graph.saved, visible, keeps_inputs), name)
            known.update((node, (tracked[node][1], tracked[node][0]._spec)) for node in nodes)

    def _plain(self, tensor: Tensor) -> str:
        script, spec = self.script, tensor._spec.untracked
        if type(tensor._storage) is Extent:
            return script.call(
                make, script.name(spec), script.name(tensor._storage), str(tensor._offset)
            )
        buffer = self._buffer_of(tensor)
        is_whole = spec.span * spec.dtype.itemsize == buffer.nbytes and spec.numel
        if is_whole and not buffer.is_external and buffer not in self._holders:
            self._holders[buffer] = self._output(buffer.value, spec)
            return self._holders[buffer]
        holder, start = self._holder(buffer)
        is_view = (
            tensor._base is not None and not (tensor._spec.flags | tensor._base._spec.flags) & GRAD
        )
        shift = str(start_of(tensor) - start)
        return script.call(_viewed if is_view else shifted, holder, script.name(spec), shift)

    def _attach(self, outputs: Sequence[str], graph: Graph, choice: Keeping, name: str) -> None:
        history = History(graph, choice, name, self.fuse)
        inputs, kept = [each for each, _ in graph.inputs], [*map(self._kept, choice.kept)]
        self._early.append(self.script.call(history.attach, *map(listed, (outputs, inputs, kept))))

    def _kept(self, kept: Kept) -> str:
        if kept.buffer is None:
            key = kept.source, kept.spec
            if key not in self._kept_outputs:
                self._kept_outputs[key] = self._output(*key)
            return self._kept_outputs[key]
        holder, start = self._holder(kept.buffer)
        shift = str(kept.start - start)
        return self.script.call(shifted, holder, self.script.name(kept.spec), shift)

    # The code.

    def write(self, on_failure: Callable[..., Any], failed: str) -> None:
        """Add the replay to the script. It returns ``failed`` if ``on_failure`` gives False."""
        script = self.script
        undoing = [f"{undo(script)}; " for undo in self.recorder.draws][::-1]
        arguments = [node.origin(script) for node in self.program.arguments]
        results = script.variable()
        lines = [
            f"{results} = {script.call(self.program.launch(on_failure), *arguments)}",
            f"if {results} is False: {''.join(undoing)}return {failed}",
            *self._after(results),
        ]
        if self._writes:  # Ctrl-C is raised once the program has run
            handler = f"except KeyboardInterrupt: {'; '.join(self._writes)}; raise"
            lines = ["try:", *(f"    {line}" for line in lines), handler]
        script.lines += lines

    def _after(self, results: str) -> list[str]:
        lines = [f"{', '.join(self.results)} = {results}"] if self.results else []
        lines += [*self._early, *self._effects, *self._objects]
        return [*lines, f"return {self.returned}"]

    def run_once(self, variables: dict[str, Any]) -> Any:
        """Finish the traced call itself, with the arguments and random numbers that it had."""
        results = self.program.launch(self.program.refuse)(*self.program.first_arguments())
        return self.script.function(["results"], self._after("results"), variables)(results)

    @property
    def is_just_the_program(self) -> bool:
        """Whether the result is the program's one output, with nothing else to do."""
        lines = [*self._early, *self._effects, *self._objects, *self.recorder.draws]
        return len(self.results) == 1 and lines == [f"{self.returned} = {self.results[0]}"]
