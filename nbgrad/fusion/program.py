"""Some values of a trace, as kernels and places in memory."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgrad.backends import backend_of, sequence
from nbgrad.backends.base import Array, Launch
from nbgrad.backends.launch import NativeBackend, New, Source, number_source
from nbgrad.backends.sequence import ABSOLUTE, Place, Step, place_of
from nbgrad.core.devices import device
from nbgrad.core.dtypes import OF_NUMBER, uint8
from nbgrad.core.spec import Spec
from nbgrad.fusion.arena import Arena, homes_of
from nbgrad.fusion.grouping import grouped
from nbgrad.fusion.inlining import Inliner
from nbgrad.fusion.kernels import Kernel, kernels_of
from nbgrad.fusion.nodes import Kind, Node, ancestors, byte_range
from nbgrad.fusion.progress import counted
from nbgrad.fusion.values import copy_of
from nbgrad.graph.base import make
from nbgrad.graph.families.maps import copy_into
from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cpu.grid import Stage


class Output(NamedTuple):
    node: Node
    spec: Spec  # of a tensor that spans all its memory


def native_backend(where: device) -> Any:
    """The device's back end, if its launches can be joined. Else None."""
    backend = backend_of(where)
    return backend if type(backend).compile is NativeBackend.compile else None


def start_of(array: Array) -> int:
    return array._offset * array._spec.dtype.itemsize


class Program:
    """Works out ``outputs`` in new tensors, and runs ``effects``: checks, and updates of inputs.

    Nodes that are ``given`` are not worked out, but taken as arguments like inputs.
    """

    def __init__(
        self, outputs: Sequence[Output], effects: Sequence[Node], given: Mapping[Node, Array] = {}
    ) -> None:
        self.given, self.outputs = given, _each_with_own_memory(outputs, given)
        wanted = [*(output.node for output in self.outputs), *effects]
        nodes = ancestors(wanted, given)
        self.kernels = kernels_of(grouped(Inliner(nodes, wanted, given).units()), wanted)
        nodes += [
            n for k in self.kernels for n in k.made if n.kind is Kind.EMPTY
        ]  # unwanted results
        self.homes = homes_of(nodes, self.kernels, [each.node for each in self.outputs], given)
        self.arguments: list[Node] = []
        self.written: list[Node] = []  # those of them
        self.steps: list[list[Step]] = []  # by kernel
        self._sources = [Source()]
        self._news: list[New] = []
        self._places: dict[Node, Place] = {}
        self._arenas: dict[device, tuple[int, Arena]] = {}
        self._held: list[Any] = []
        self._place_arguments()
        for node, spec in self.outputs:
            new = New(
                native_backend(spec.device).memory(spec.device),
                spec.span,
                spec.dtype,
                make(spec, None),
            )
            self._places[self.homes[node]] = Place(self._allocate(new), 0)
        self._schedule()

    @property
    def can_be_retried(self) -> bool:
        """Whether a check that fails leaves the inputs as they were, and has exchanged nothing."""
        checks = [i for i, each in enumerate(self.kernels) if each.made[0].is_check]
        earlier = self.kernels[: max(checks, default=0)]
        return not any(
            self.homes[node].kind is Kind.INPUT or node.kind is Kind.EXCHANGE
            for kernel in earlier
            for node in kernel.made
        )

    @property
    def scratch_bytes(self) -> int:
        return sum(arena.size for _, arena in self._arenas.values())

    def launch(self, on_failure: Launch, between: Callable[[], None] | None = None) -> Launch:
        """A function of `arguments`. It returns None, the one output, or a tuple of them.

        If a check fails or the arguments overlap, it returns what ``on_failure`` makes of them.
        ``between`` is called after each kernel, and twice before the first.
        """
        pause = [sequence.python_step(between, [])] if between else []
        steps = [*pause, *pause, *(step for each in self.steps for step in (*each, *pause))]
        return sequence.bind(
            steps, self._sources, self._news, len(self.arguments), on_failure, self._held
        )

    @staticmethod
    def refuse(*arguments: Any) -> None:
        """For a first run, whose checks have passed already."""
        raise RuntimeError("a tensor was changed by another thread while a function was traced")

    def listed(self, results: Any) -> Sequence[Any]:
        return [results] if len(self.outputs) == 1 else results or ()

    def first_arguments(self) -> list[Any]:
        return [self.given.get(node, node.data) for node in self.arguments]

    def _add(self, source: Source) -> int:
        self._sources.append(source)
        return len(self._sources) - 1

    def _allocate(self, new: New) -> int:
        self._news.append(new)
        return self._add(Source(t.FROM_RESULT, len(self._news) - 1))

    def _place_arguments(self) -> None:
        extents: dict[Node, list[int]] = defaultdict(list)
        for kernel in self.kernels:
            for node, operand in zip(kernel.places, kernel.loop.operands):
                if node is not None:
                    extents[self.homes[node]] += byte_range(kernel.loop.shape, operand)
        changed = {self.homes[node] for kernel in self.kernels for node in kernel.made}
        for node, ends in extents.items():
            if node.kind is Kind.INPUT or node in self.given:
                array, low = self.given.get(node, node.data), min(ends)
                source = Source(
                    t.FROM_ARRAY, len(self.arguments), array._spec.dtype.itemsize,
                    low - start_of(array), max(ends) - low,
                    t.IS_WRITTEN if node in changed else t.MUST_BE_APART,
                    id(native_backend(node.device).memory(node.device).storage_class),
                )  # fmt: skip
                self._places[node] = Place(self._add(source), -low)
                self.arguments.append(node)
                self.written += [node] if node in changed else []
            elif node.kind is Kind.NUMBER and node.origin is not None:
                source = number_source(len(self.arguments), OF_NUMBER[type(node.data)])
                self._places[node] = Place(self._add(source), 0)
                self.arguments.append(node)
            elif node.kind in (Kind.NUMBER, Kind.CONSTANT):
                storage = (
                    node.data._storage if node.kind is Kind.CONSTANT else np.array([node.data])
                )
                self._held.append(storage)
                self._places[node] = Place(ABSOLUTE, sequence.address_of(storage))

    def _temporary(self, where: device, nbytes: int) -> tuple[Place, Callable[[], None]]:
        if where not in self._arenas:
            memory = native_backend(where).memory(where)
            self._arenas[where] = self._allocate(New(memory, 0, uint8)), Arena()
        slot, arena = self._arenas[where]
        room = arena.take(nbytes)
        return Place(slot, room[0]), lambda: arena.give_back(room)

    def _schedule(self) -> None:
        homes = [[node and self.homes[node] for node in each.places] for each in self.kernels]
        last_use = {home: at for at, each in enumerate(homes) for home in each}
        releases: dict[int, list[Callable[[], None]]] = defaultdict(list)
        for at, kernel in enumerate(counted(self.kernels)):
            for home in filter(None, homes[at]):
                if home not in self._places:
                    self._places[home], release = self._temporary(home.device, home.nbytes)
                    releases[last_use[home]].append(release)
            places = [self._places[home] if home else Place(ABSOLUTE, 0) for home in homes[at]]
            self.steps.append(self._steps_of(kernel, places, releases[at]))
            for release in releases.pop(at):
                release()
        for slot, arena in self._arenas.values():
            index = self._sources[slot].argument
            self._news[index] = self._news[index]._replace(length=arena.size)

    def _steps_of(self, kernel: Kernel, places: list[Place], releases: list[Any]) -> list[Step]:
        node, count = kernel.made[0], len(places)
        operands = [operand._replace(argument=i) for i, operand in enumerate(kernel.loop.operands)]
        if node.kind is Kind.CALL:
            return [_calling(node, [place_of(each, places) for each in operands])]
        if node.kind is Kind.EXCHANGE:
            return [sequence.python_step(node.data, [place_of(each, places) for each in operands])]
        backend = native_backend(node.device)
        stages: list[Stage] = []
        if node.kind is Kind.JOB:
            stages = backend.job_stages(node.data._replace(operands=operands), node.device)
        elif node.kind is Kind.PRODUCT:
            stages = backend.product_stages(node.product(operands), count, node.device)
        if not stages and node.kind is not Kind.JOB:
            stages = backend.stages(kernel.loop._replace(operands=operands), count, node.device)
        steps = []
        for stage in stages:
            if stage.scratch:  # later stages find it as one more argument, and this one as RESULT
                length, dtype = stage.scratch
                place, release = self._temporary(node.device, length * dtype.itemsize)
                places.append(place)
                releases.append(release)
            steps.append(
                Step(stage.grid, [place_of(o, places) for o in stage.operands], stage.context)
            )
        return steps


def _calling(node: Node, places: Sequence[Place]) -> Step:
    function, *specs = node.data
    deliver = copy_into(specs[1], specs[1])

    def call(*addresses: int) -> None:
        source, target = (
            make(
                spec, native_backend(spec.device).storage_at(at, spec.span, spec.dtype, spec.device)
            )
            for spec, at in zip(specs, addresses)
        )
        deliver(target, function(source))

    return sequence.python_step(call, places)


def _each_with_own_memory(outputs: Sequence[Output], given: Any) -> list[Output]:
    own, taken = [], set()
    for node, spec in outputs:
        if node in taken or node in given or node.kind in (Kind.CONSTANT, Kind.NUMBER):
            node = copy_of(node, spec.dtype)
        taken.add(node)
        own.append(Output(node, spec))
    return own
