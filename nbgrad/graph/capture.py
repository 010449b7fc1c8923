"""The point at which every kernel can be recorded instead of run.

Tracing happens below autograd, views, vmap and the zero shortcuts, so all those work as ever.
"""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from nbgrad.backends import backend_of
from nbgrad.backends.base import Call, Launch, Product
from nbgrad.backends.launch import switch
from nbgrad.backends.sequence import bind_job
from nbgrad.core.critical import permanent_lock, uninterrupted
from nbgrad.core.spec import Spec, spec_of
from nbgrad.graph.base import allocate, make, note_new_tensors
from nbgrad.graph.modes import mode
from nbgrad.kernels.loop import Loop
from nbgrad.kernels.routines.jobs import Job

_is_recording = bytearray(8)  # in any thread: read by every launch, in native code
_recording_threads: set[int] = set()
_lock = permanent_lock()


class Switch:
    """A launch that is built when it first really runs, and recorded while its thread is traced."""

    def __init__(self) -> None:
        self._choices: list[Any] = [self._build_and_run, self._record_or_run, _is_recording]

    def build(self) -> Launch:
        raise NotImplementedError

    def record(self, recorder: Any, arguments: Sequence[Any]) -> Any:
        raise NotImplementedError

    def launch(self) -> Launch:
        return switch(self._choices)

    def run(self, *arguments: Any) -> Any:
        return self._choices[0](*arguments)

    def _build_and_run(self, *arguments: Any) -> Any:
        self._choices[0] = self.build()
        return self.run(*arguments)

    def _record_or_run(self, *arguments: Any) -> Any:
        recorder = mode.recorder
        return self.run(*arguments) if recorder is None else self._record_whole(recorder, arguments)

    @uninterrupted
    def _record_whole(self, recorder: Any, arguments: Sequence[Any]) -> Any:
        """What has been recorded still runs after Ctrl-C, so it must not be half a launch."""
        return self.record(recorder, arguments)


class Gate(Switch):
    def __init__(self, loop: Loop, call: Call, product: Product | None) -> None:
        super().__init__()
        self.loop, self.call, self.product, self.name = loop, call, product, mode.planning

    def build(self) -> Launch:
        backend = backend_of(self.call.device)
        launch = self.product and backend.compile_product(self.product, self.call)
        return launch or backend.compile(self.loop, self.call)

    def record(self, recorder: Any, arguments: Sequence[Any]) -> Any:
        return recorder.launch(self, arguments)


def gated(loop: Loop, call: Call, product: Product | None = None) -> Launch:
    """A launch of the loop, as ``product`` if its back end takes that."""
    if call.device.type == "meta":
        return backend_of(call.device).compile(loop, call)
    return Gate(loop, call, product).launch()


class JobGate(Switch):
    """Operand ``i`` of the job is argument ``i``, or one of the results after the arguments."""

    def __init__(self, name: str, job: Job, results: Sequence[Spec], on_failure: Launch) -> None:
        super().__init__()
        self.name, self.job, self.results, self.on_failure = name, job, results, on_failure

    def build(self) -> Launch:
        backend: Any = backend_of(self.results[0].device)
        return bind_job(
            backend, self.job, [make(each, None) for each in self.results], self.on_failure
        )

    def record(self, recorder: Any, arguments: Sequence[Any]) -> Any:
        return recorder.launch_job(self, arguments)


def opaque(name: str, function: Callable[[Any], Any], result: Spec) -> Launch:
    """A launch for a function from one dense tensor to another, which is not made of loops."""

    def run(source: Any) -> Any:
        recorder = mode.recorder
        if recorder is None or source._spec.device.type == "meta":
            return function(source)
        return recorder.call(name, function, source, result)

    return run


def exchange(name: str, function: Callable[[Any, Any], None], source: Any, length: int) -> Any:
    """A vector that ``function(sent, received)`` fills in concert with other processes.

    ``source`` is a dense vector on the host, and the function gets NumPy arrays of its dtype.
    Unlike what `opaque` records, this runs just once and in its turn, even if nothing reads it:
    the other processes may be tracing, replaying or running eagerly.
    """
    spec = source._spec
    result = spec_of((length,), None, spec.dtype, spec.device)
    received = mode.recorder and mode.recorder.exchange(name, function, source, result)
    if received is None:
        received, fetch = allocate(result), backend_of(spec.device).fetch
        function(fetch(source._storage, source._offset, spec.numel, spec.dtype), received._storage)
    return received


def set_recorder(recorder: Any) -> None:
    """Send this thread's launches to a recorder, or with None run them again."""
    with _lock:
        mode.recorder = recorder
        (_recording_threads.discard if recorder is None else _recording_threads.add)(
            threading.get_ident()
        )
        _is_recording[0] = bool(_recording_threads)
        note_new_tensors(bool(_recording_threads))


def interrupt(reason: str) -> None:
    """Call this before what cannot be recorded. What is pending runs, and the rest is eager."""
    if mode.recorder is not None:
        mode.recorder.interrupt(reason)


def pin_offsets() -> None:
    """Call this where the outcome depends on a tensor's offset in its storage."""
    if mode.recorder is not None:
        mode.recorder.pin_offsets()


def _after_fork() -> None:
    _recording_threads.clear()
    set_recorder(mode.recorder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
