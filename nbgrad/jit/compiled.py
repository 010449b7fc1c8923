"""`compile`: replay a trace that fits the call, or else make one."""

import functools
import types
from collections.abc import Callable
from typing import Any

from nbgrad.graph.modes import mode
from nbgrad.jit.state import MISS
from nbgrad.jit.tracer import Tracer
from nbgrad.nn.module import Module

MOST_TRACES = 64  # that one function keeps
# After so many traces in a row that could not be replayed, or that never were, calls run eagerly.
# Tracing is tried again at ever longer intervals.
PATIENCE, PATIENCE_WITH_MISSES = 2, 48
LONGEST_PAUSE = 4096

_BACKENDS = ("inductor", "aot_eager", "eager", "cudagraphs")
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class _Cache:
    """Threads share it without a lock: the worst that a race can do is lose a trace."""

    def __init__(self, function: Callable[..., Any], fullgraph: bool) -> None:
        self.function, self.fullgraph = function, fullgraph
        self.replays: tuple[Callable[..., Any], ...] = ()  # the latest to be used comes first
        self.strikes = self.pause = 0.0

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        replays = self.replays
        for index, replay in enumerate(replays[1:], 1):
            if (result := replay(args, kwargs)) is not MISS:
                self.replays, self.strikes = (replay, *replays[:index], *replays[index + 1 :]), 0
                return result
        if self.pause > 0 and not self.fullgraph:
            self.pause -= 1
            return self.function(*args, **kwargs)
        tracer = Tracer(self.fullgraph)
        try:
            result = tracer.run(self.function, args, kwargs)
        finally:
            tracer.release()
        if tracer.replay is not None:
            self.replays = (tracer.replay, *self.replays[: MOST_TRACES - 1])
        if not tracer.is_passing or tracer.fills_cache:
            is_patient = self.strikes < 1 and tracer.replay is not None
            self.strikes += 1 / (PATIENCE_WITH_MISSES if is_patient else PATIENCE)
            if self.strikes >= 1:
                self.pause = min(16 ** min(self.strikes, 4), LONGEST_PAUSE)
        return result


def _compiled(function: Callable[..., Any], fullgraph: bool) -> Callable[..., Any]:
    if isinstance(function, types.MethodType):  # so that a deep copy of its object gets its own
        return types.MethodType(_compiled(function.__func__, fullgraph), function.__self__)
    cache = _Cache(function, fullgraph)

    def call(*args: Any, **kwargs: Any) -> Any:
        if mode.recorder is not None:
            return function(*args, **kwargs)
        replays = cache.replays
        if not replays or (result := replays[0](args, kwargs)) is MISS:
            return cache.miss(args, kwargs)
        cache.strikes = 0
        return result

    return functools.update_wrapper(call, function, updated=())


class CompiledModule(Module):
    """Calls a module through `compile`, and passes attributes on to it."""

    def __init__(self, module: Module, fullgraph: bool) -> None:
        super().__init__()
        self._orig_mod = module  # PyTorch's name for it, which state dicts show
        vars(self).update(_fullgraph=fullgraph, training=module.training)
        vars(self)["forward"] = _compiled(module, fullgraph)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_orig_mod" not in vars(self):
            raise AttributeError(name)
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_orig_mod", "_hooks", "training"):
            super().__setattr__(name, value)
        if name not in ("_orig_mod", "_hooks"):
            setattr(self._orig_mod, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self._orig_mod, self._fullgraph)


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """A function or a module that runs as fused kernels in one native call, with the same results.

    What cannot be captured runs eagerly, or with ``fullgraph`` raises `CaptureError`. There is one
    compiler, so ``backend``, ``mode`` and ``dynamic`` take PyTorch's values and change nothing.

    >>> f = nbgrad.compile(lambda x: (x * x + 1).sum())
    >>> f(nbgrad.ones(3))
    tensor(6.)
    """
    if backend not in _BACKENDS:
        raise ValueError(f"Invalid backend: {backend!r}. It must be one of {_BACKENDS}.")
    if mode not in _MODES:
        raise RuntimeError(f"Unrecognized mode={mode!r}, should be one of: {_MODES[1:]}")
    if dynamic not in (None, True, False):
        raise TypeError(f"dynamic must be True, False or None, not {dynamic!r}")
    if options:
        raise RuntimeError(
            f"Unexpected optimization option {next(iter(options))!r}: there are none"
        )
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, disable=disable)
    if not callable(model):
        raise TypeError(f"compile() needs a function or a module, not {type(model).__name__}")
    if disable:
        return model
    return (CompiledModule if isinstance(model, Module) else _compiled)(model, fullgraph)


Module._compiler = compile
