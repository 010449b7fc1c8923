"""Bind a routine over arrays to the layouts of some tensors."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nbgrad.backends.base import Launch
from nbgrad.core import layout
from nbgrad.core.devices import HOST, device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.dtypes import int64
from nbgrad.core.layout import Shape
from nbgrad.core.promotion import common_device
from nbgrad.core.spec import Key, Spec, dtype_of, spec_of
from nbgrad.fusion.program import native_backend
from nbgrad.graph.base import allocate
from nbgrad.graph.capture import JobGate
from nbgrad.kernels.loop import NUMBER, TENSOR, Operand
from nbgrad.kernels.routines.jobs import Job, private_bytes
from nbgrad.kernels.routines.statements import Buffer, Routine
from nbgrad.kernels.routines.terms import evaluate
from nbgrad.ufuncs.derivatives.tapes import TAPE
from nbgrad.ufuncs.language.arrays import stored_as
from nbgrad.ufuncs.surveys import diagnosing


class Setting(NamedTuple):
    """What a kernel's routines have in common, for operands of some core sizes."""

    name: str
    sizes: Mapping[Any, int]
    memory_limit: int

    def shape_of(self, buffer: Buffer) -> Shape:
        return tuple(evaluate(extent, self.sizes) for extent in buffer.shape)

    def over_limit(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"{self.name}(): {what} more than the limit of {self.memory_limit} bytes. Work in "
            "smaller pieces, or give guvectorize a larger memory_limit."
        )


class Output(NamedTuple):
    """``batch`` is its own, which broadcasts to the launch's. If it is ``shared``, it gets one more
    dimension in front, along which it has to be summed."""

    dtype: DType
    batch: Shape
    shared: bool = False


class Tape(NamedTuple):
    length: int  # in all
    each: int | None  # for an element, if all have as much; else each is told where its own starts


def batch_of(buffer: Buffer, key: Key) -> Shape:
    return key.shape[: key.ndim - len(buffer.shape)] if isinstance(key, Spec) else ()


class Site(NamedTuple):
    """Where routines run: on which device, over what batch, and with how many lanes."""

    setting: Setting
    where: device
    batch: Shape
    lanes: int = 1

    @classmethod
    def of(cls, setting: Setting, routine: Routine, keys: Sequence[Key]) -> Site:
        batch = layout.broadcast_shapes(map(batch_of, routine.inputs, keys))
        site = cls(setting, common_device(keys, host_scalars=True), batch)
        if site.is_meta:
            return site
        varying = [i for i, each in enumerate(site.strides(routine, keys)) if any(each)]
        return site._replace(
            lanes=site.backend.lanes_for(routine, site.elements, setting.sizes, varying)
        )

    @property
    def is_meta(self) -> bool:
        return self.where.type == "meta"

    @property
    def elements(self) -> int:
        return math.prod(self.batch)

    @property
    def backend(self) -> Any:
        backend = native_backend(self.where)
        if backend is None:
            raise NotImplementedError(f"the back end of {self.where} cannot run guvectorize")
        return backend

    def _over_batch(self, shape: Shape, strides: Sequence[int]) -> tuple[int, ...]:
        own = [0 if size == 1 else stride for size, stride in zip(shape, strides)]
        padded = [0] * (len(self.batch) - len(own)) + own
        return tuple(0 if size == 1 else stride for size, stride in zip(self.batch, padded))

    def strides(self, routine: Routine, keys: Sequence[Key]) -> list[tuple[int, ...]]:
        """Of the inputs, over the batch."""
        return [
            self._over_batch(batch_of(buffer, key), getattr(key, "strides", ()))
            for buffer, key in zip(routine.inputs, keys)
        ]

    def narrowed_for(self, routine: Routine, keys: Sequence[Key]) -> Site:
        """With only those dimensions of the batch along which what a routine reads can differ."""
        read = {node.detail for node in routine.nodes if node.op == "read"}
        used = [each for b, each in zip(routine.inputs, self.strides(routine, keys)) if b in read]
        batch = (
            n if any(each[dim] for each in used) else min(n, 1) for dim, n in enumerate(self.batch)
        )
        return self._replace(batch=tuple(batch), lanes=1)

    def _input(
        self, slot: int, buffer: Buffer, key: Key, outer: tuple[int, ...], is_tape: bool
    ) -> Operand:
        if not isinstance(key, Spec):
            return Operand(NUMBER, slot, dtype_of(key), outer)
        core = slice(key.ndim - len(buffer.shape), None)
        fits = is_tape or key.shape[core] == self.setting.shape_of(buffer)
        if not fits or stored_as(key.dtype) is not buffer.dtype:
            raise RuntimeError(f"{self.setting.name}(): an input has changed its shape or dtype")
        strides, reach = (*outer, *key.strides[core]), max(key.span - 1, 0)
        return Operand(TENSOR, slot, buffer.dtype, strides, 0, reach, key.device is HOST)

    def launch(
        self,
        routine: Routine,
        keys: Sequence[Key],
        outputs: Sequence[Output],
        tape: Tape | None = None,
    ) -> Launch:
        """A tape is the last output, if ``outputs`` leave that out, or else the last input."""
        setting, count = self.setting, len(routine.inputs)
        sizes = {**setting.sizes, TAPE: (tape and tape.each) or 0}
        shapes = [(*o.batch, *setting.shape_of(b)) for o, b in zip(outputs, routine.outputs)]
        writes_tape = len(outputs) < len(routine.outputs)
        if self.is_meta:
            specs = [spec_of(s, None, each.dtype, self.where) for s, each in zip(shapes, outputs)]
            return functools.partial(_allocated, specs)
        if private_bytes(routine, sizes) > setting.memory_limit:
            raise setting.over_limit("its local arrays need")
        shared_bytes = sum(
            math.prod(s) * o.dtype.itemsize for s, o in zip(shapes, outputs) if o.shared
        )
        arrangement = self.backend.arrange(
            routine, self.elements, sizes, self.lanes, shared_bytes, self.where
        )
        tape_slot = (
            tape and (len(routine.buffers) - len(routine.private) if writes_tape else count) - 1
        )
        operands = [
            self._input(slot, *each, is_tape=slot == tape_slot)
            for slot, each in enumerate(zip(routine.inputs, keys, self.strides(routine, keys)))
        ]
        specs = []
        for shape, (dtype, batch, shared) in zip(shapes, outputs):
            specs.append(spec_of((arrangement.copies,) * shared + shape, None, dtype, self.where))
            strides = self._over_batch(batch, specs[-1].strides[shared:])
            operands.append(_written(len(operands), specs[-1], strides))
        if tape and writes_tape:
            specs.append(spec_of((tape.length,), None, routine.outputs[-1].dtype, self.where))
            operands.append(_written(len(operands), specs[-1], (0,) * len(self.batch)))
        shared_slots = frozenset(slot for slot, each in enumerate(outputs, count) if each.shared)
        interleaved = tape_slot if tape and tape.each is not None else None
        job = Job(routine, self.batch, sizes, operands, arrangement, shared_slots, interleaved)
        return JobGate(
            setting.name, job, specs, functools.partial(self._fail, routine, keys)
        ).launch()

    def _fail(self, routine: Routine, keys: Sequence[Key], *operands: Any) -> None:
        """Run again, to learn which check failed."""
        survey = self._replace(lanes=1).launch(
            diagnosing(routine), keys, [Output(int64, self.batch)]
        )
        reports = survey(*operands).cpu().numpy().reshape(self.elements, -1)
        for number, *values in reports[reports[:, 0] != 0][:1].tolist():
            raise routine.faults[number - 1].error(values)
        raise RuntimeError(
            f"{self.setting.name}(): another thread changed an input during the call"
        )


def _written(slot: int, spec: Spec, strides: tuple[int, ...]) -> Operand:
    return Operand(TENSOR, slot, stored_as(spec.dtype), strides, 0, max(spec.span - 1, 0))


def _allocated(specs: Sequence[Spec], *operands: Any) -> Any:
    return tuple(map(allocate, specs)) if len(specs) > 1 else allocate(specs[0])


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if type(results) is tuple else (results,)
