"""`fused`, which gives the library's own tensor code the speed of a hand-written kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbgrad.backends.base import Launch
from nbgrad.core.critical import uninterrupted
from nbgrad.core.spec import GRAD, Key, Spec
from nbgrad.fusion.outcome import Outcome
from nbgrad.fusion.program import native_backend
from nbgrad.fusion.recorder import PLAIN_FLAGS, Recorder, Unrecordable
from nbgrad.fusion.script import Script
from nbgrad.graph import anomaly
from nbgrad.graph.capture import Switch, set_recorder
from nbgrad.graph.modes import mode
from nbgrad.graph.plans import SPECS, Plans, flags_of


class _Plan(Switch):
    """Inside a trace the body is just more of that trace. Otherwise it has its own."""

    def __init__(self, body: Launch, keys: Sequence[Key], name: str, keeps_inputs: bool) -> None:
        super().__init__()
        self.body, self.keys, self.name, self.keeps_inputs = body, keys, name, keeps_inputs

    def record(self, recorder: Any, operands: Sequence[Any]) -> Any:
        return self.body(*operands)

    def build(self) -> Launch:
        if not flags_of(self.keys) & GRAD:
            return self._traced()
        traces = {mode.grad_enabled: self._traced()}

        def by_mode(*operands: Any) -> Any:
            if mode.grad_enabled not in traces:
                traces[mode.grad_enabled] = self._traced()
            return traces[mode.grad_enabled](*operands)

        return by_mode

    @uninterrupted
    def _recorded(self, recorder: Recorder, names: Sequence[str]) -> Any:
        set_recorder(recorder)
        try:
            return self.body(*[_stand_in(recorder, *each) for each in zip(self.keys, names)])
        finally:
            set_recorder(None)

    def _traced(self) -> Launch:
        recorder, script, body = Recorder(), Script(), self.body
        names = [f"a{i}" for i in range(len(self.keys))]
        try:
            result = self._recorded(recorder, names)
        except MemoryError:  # which says nothing of later calls
            raise
        except Exception:  # the body itself then raises it, or does what cannot be recorded
            return body
        try:
            outcome = Outcome(
                recorder, result, script, fused(), name=self.name, keeps_inputs=self.keeps_inputs
            )
        except Unrecordable:
            return body
        arguments = [node.origin(script) for node in outcome.program.arguments]
        if outcome.is_just_the_program and arguments == names:
            return outcome.program.launch(body)
        outcome.write(lambda *arguments: False, failed=script.call(body, *names))
        return script.function(names)


def _stand_in(recorder: Recorder, key: Key, name: str) -> Any:
    if isinstance(key, Spec):
        return recorder.placeholder(key, name)
    return recorder.variable(0.0, lambda script: name) if key is float else None


def _can_trace(key: Key) -> bool:
    if isinstance(key, Spec):
        return not key.flags & ~PLAIN_FLAGS and native_backend(key.device) is not None
    return key in (float, type(None))


def fused(name: str = "Fused", *, keeps_inputs: bool = True) -> Callable[[Callable[..., Any]], Any]:
    """Trace a function once for each set of specs, and replay it as few kernels.

    Its positional arguments are tensors, floats or None. Floats may reach it as 0-dim tensors, so
    that one trace serves them all. Its keywords must be hashable, and get a trace for each value.
    It may depend on nothing else. With ``keeps_inputs``, its gradient may read any input again.
    ``name`` is as a ``grad_fn`` shows it, less the "Backward0".
    """
    return functools.partial(_fused, name, keeps_inputs)


def _fused(name: str, keeps_inputs: bool, body: Callable[..., Any]) -> Any:
    def build(keys: Sequence[Key], *keywords: tuple[str, Any]) -> Launch:
        bound = functools.partial(body, **dict(keywords))
        if anomaly.Settings.enabled:
            return bound
        return _Plan(bound, keys, name, keeps_inputs).launch()

    plans = Plans(name, build)
    lookup = plans.table.get

    def plan_for(keys: Sequence[Key], **keywords: Any) -> Launch:
        if not all(map(_can_trace, keys)):
            return functools.partial(body, **keywords)
        return plans.find(keys, tuple(keywords.items()))

    @functools.wraps(body)
    def call(*operands: Any, **keywords: Any) -> Any:
        keys = tuple(map(getattr, operands, SPECS, map(type, operands)))
        plan = lookup(keys + tuple(keywords.items())) or plan_for(keys, **keywords)
        return plan(*operands)

    call.plan_for = plan_for  # type: ignore[attr-defined]
    return call
