"""Save memory by running part of a model again in the backward pass.

The part is recorded as usual, and its nodes stay in the graph. Only the memory of the tensors that
they saved is let go. The first node to need any has the part run again, and every node then takes
the memory of its twin in that second graph.
"""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nbgrad._tensor import Tensor
from nbgrad.autograd.anomaly_mode import set_detect_anomaly
from nbgrad.backends.base import get_default_device
from nbgrad.core.spec import DUAL, Spec
from nbgrad.func.trees import leaves
from nbgrad.fusion.recorder import PLAIN_FLAGS
from nbgrad.graph import anomaly, batching
from nbgrad.graph.base import Aliases, aliases_of, make, tick
from nbgrad.graph.engine import nodes_under
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import refreshed
from nbgrad.graph.node import AccumulateGrad, Node
from nbgrad.nn.containers import Sequential
from nbgrad.ops.generator import bookmark

__all__ = ["CheckpointError", "checkpoint", "checkpoint_sequential"]


class CheckpointError(RuntimeError):
    """A checkpointed function did something else when it ran again."""


class _Shell(NamedTuple):
    """All of a saved tensor but its memory."""

    spec: Spec
    node: Node | None
    aliases: Aliases  # the original's record of writes

    def around(self, storage: Any, offset: int) -> Tensor:
        tensor = make(self.spec, storage, offset, self.aliases)
        tensor._node = self.node
        return tensor


def _hollowed(value: Any) -> Any:
    """A shell, if the value is a plain tensor that no one else is sure to keep."""
    if type(value) is not Tensor or value._spec.flags & ~PLAIN_FLAGS:
        return value
    if isinstance(value._node, AccumulateGrad):
        return value
    return _Shell(value._spec, value._node, aliases_of(value))


class _Dropped:
    """Stands in for a node's ``saved``, and brings the tensors back when it is read."""

    __slots__ = ("__weakref__", "items", "memory", "part")

    def __init__(self, saved: Sequence[Any]) -> None:
        self.items = [*map(_hollowed, saved)]
        self.part: _Part
        # By position, a storage and an offset; or a twin that an inner checkpoint has dropped.
        self.memory: Any = None

    def layout(self) -> list[Spec | None]:
        return [each.spec.untracked if type(each) is _Shell else None for each in self.items]

    def recalled(self) -> list[Any]:
        while (memory := self.memory) is None:
            self.part.run_again()
        return memory.recalled() if type(memory) is _Dropped else memory

    def __iter__(self) -> Iterator[Any]:
        for item, place in zip(self.items, self.recalled()):
            yield item.around(*place) if type(item) is _Shell else item


def _tensors_in(tree: Any) -> list[Tensor]:
    found = []
    for leaf in leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(refreshed(leaf))
        elif dataclasses.is_dataclass(type(leaf)):
            found += _tensors_in([getattr(leaf, f.name, None) for f in dataclasses.fields(leaf)])
    return found


def _graph_of(result: Any, start: int) -> tuple[list[Node], set[int]]:
    """The nodes since ``start`` that save something, and the ages of the older leaves they use."""
    nodes = nodes_under([each._node for each in _tensors_in(result) if each._node], start)
    older = {n.sequence for n in nodes if n.sequence < start and isinstance(n, AccumulateGrad)}
    return [node for node in nodes if node.sequence > start and node.saved], older


def _dropped(node: Node) -> _Dropped:
    return node.saved if type(node.saved) is _Dropped else _Dropped(node.saved)


class _Recalled(threading.local):
    def __init__(self) -> None:
        self.parts: weakref.WeakSet[_Part] = weakref.WeakSet()


_recalled = _Recalled()


class _Part:
    """One call of a function, with what it takes to repeat it."""

    def __init__(self, call: functools.partial[Any], context: Any, repeats_draws: bool) -> None:
        self.call, self.context = call, context
        self.rewind = bookmark() if repeats_draws else None
        self.modes = mode.grad_enabled, mode.forward_enabled, mode.inference, mode.intercepting
        self.device, self.detects_anomalies = get_default_device(), anomaly.Settings.enabled
        self.arguments = [*map(aliases_of, _tensors_in((call.args, call.keywords)))]
        self.start = tick()

    def _arguments_changed(self) -> bool:
        return any(each.written_at > self.start for each in self.arguments)

    def drop(self, result: Any) -> None:
        """Let go of what the call saved, unless a second call could not bring that back."""
        if self._arguments_changed() or any(t._spec.flags & DUAL for t in _tensors_in(result)):
            return
        nodes, self.leaves = _graph_of(result, self.start)
        self.layouts, self.users, self.end = [], [], tick()
        for node in nodes:
            dropped = _dropped(node)
            self.layouts.append(dropped.layout())
            self.users.append(weakref.ref(dropped))
            if any(self.layouts[-1]):
                dropped.part, dropped.memory, node.saved = self, None, dropped

    @contextlib.contextmanager
    def _as_before(self) -> Iterator[None]:
        modes = mode.grad_enabled, mode.forward_enabled, mode.inference, mode.intercepting
        levels, resume = batching.running.levels, self.rewind and bookmark()
        mode.grad_enabled, mode.forward_enabled, mode.inference, mode.intercepting = self.modes
        batching.running.levels = []  # the backward pass may be under vmap
        try:
            if self.rewind:
                self.rewind()
            detection = set_detect_anomaly(self.detects_anomalies, anomaly.Settings.checks_nan)
            with detection, self.device, self.context:
                yield
        finally:
            mode.grad_enabled, mode.forward_enabled, mode.inference, mode.intercepting = modes
            batching.running.levels = levels
            if resume:
                resume()

    def run_again(self) -> None:
        if self._arguments_changed():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: it is an argument of checkpoint(). Write to a clone()."
            )
        # A pass is finished with younger parts, but with retain_graph it has not freed them.
        for part in [each for each in _recalled.parts if each.start > self.end]:
            part._forget()
        start = tick()
        with self._as_before():
            nodes, older = _graph_of(self.call(), start)
        twins = [*map(_dropped, nodes)]
        if older != self.leaves or [twin.layout() for twin in twins] != self.layouts:
            what = "used other parameters" if older != self.leaves else "saved other tensors"
            raise CheckpointError(
                f"the checkpointed function {what} when it ran again for the backward pass. "
                "It must do the same both times: pass whatever changes as an argument."
            )
        for reference, node, twin in zip(self.users, nodes, twins):
            if (user := reference()) is not None:
                user.memory = twin if twin is node.saved else _memory_of(node.saved, twin.items)
        _recalled.parts.add(self)

    def _forget(self) -> None:
        for user in filter(None, (reference() for reference in self.users)):
            user.memory = None
        _recalled.parts.discard(self)


def _memory_of(saved: Sequence[Any], items: Sequence[Any]) -> list[Any]:
    return [(t._storage, t._offset) if type(i) is _Shell else None for t, i in zip(saved, items)]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Callable[[], tuple[Any, Any]] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """``function(*args, **kwargs)``, keeping its arguments for backward but not its intermediates.

    The backward pass calls it again, whole, and with the same random numbers if
    ``preserve_rng_state``. ``context_fn`` gives a context manager for each of the two calls.
    There is one implementation, which always compares the calls, so ``use_reentrant``,
    ``early_stop`` and ``determinism_check`` change nothing.
    """
    if determinism_check not in ("default", "none"):
        raise ValueError(
            f"determinism_check should be 'default' or 'none', but got {determinism_check!r}"
        )
    if debug:
        raise NotImplementedError("checkpoint(debug=True) is not supported: use detect_anomaly()")
    first, second = context_fn() if context_fn else [contextlib.nullcontext()] * 2
    # `compile` chooses for itself what to keep, and the samples of a vmap do not outlive it.
    if not mode.grad_enabled or mode.recorder is not None or batching.running.levels:
        with first:
            return function(*args, **kwargs)
    part = _Part(functools.partial(function, *args, **kwargs), second, preserve_rng_state)
    with first:
        result = part.call()
    part.drop(result)
    return result


def _in_turn(functions: Sequence[Callable[[Any], Any]], input: Any) -> Any:
    for function in functions:
        input = function(input)
    return input


def checkpoint_sequential(
    functions: Sequential | Sequence[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Apply the functions in turn, in ``segments`` runs, of which all but the last `checkpoint`."""
    listed: list[Any] = list(functions)
    if not 1 <= segments <= len(listed):
        raise ValueError(f"segments must be between 1 and {len(listed)}, but got {segments}")
    size = len(listed) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        run = functools.partial(_in_turn, listed[start : start + size])
        input = checkpoint(run, input, preserve_rng_state=preserve_rng_state)
    return _in_turn(listed[last:], input)
