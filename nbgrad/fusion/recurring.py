"""`recurring`, for composites that are too seldom in a hot loop to be worth compiling at once."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from nbgrad.backends.base import Launch
from nbgrad.core.spec import Key, Spec
from nbgrad.fusion.fused import fused
from nbgrad.graph.plans import SPECS, Plans

CALLS_BEFORE_FUSING = 200


def _is_setting(value: Any) -> bool:
    if type(value) is tuple:
        return all(type(each) is int for each in value)
    return value is None or type(value) in (int, bool, str)


def recurring[Function: Callable[..., Any]](function: Function) -> Function:
    """Fuse a public function once it has been called often with the same specs and settings.

    Its tensors come first, and it writes to none. Fusing must not change its rounding, so it has no
    floating sums. A call that records history, or has other kinds of argument, stays as it is.
    """

    def build(keys: Sequence[Key], settings: Any, keywords: Any) -> Launch:
        def body(*tensors: Any) -> Any:
            return function(*tensors, *settings, **dict(keywords))

        if any(key.flags for key in keys):  # type: ignore[union-attr]
            return lambda *args: body(*args[: len(keys)])
        calls, run = itertools.count(), body

        def plan(*args: Any) -> Any:
            nonlocal run
            if run is body and next(calls) >= CALLS_BEFORE_FUSING:
                run = fused(function.__name__)(body).plan_for(keys)
            return run(*args[: len(keys)])

        return plan

    plans = Plans(function.__name__, build)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        specs = *map(getattr, args, SPECS, args), *kwargs.items()
        key = *specs, *map(type, args), *map(type, kwargs.values())
        try:
            plan = plans.table.get(key)
        except TypeError:
            return function(*args, **kwargs)
        if plan is None:
            keys: Any = [*itertools.takewhile(lambda each: type(each) is Spec, specs)]
            settings = args[len(keys) :]
            if not (keys and all(map(_is_setting, (*settings, *kwargs.values())))):
                return function(*args, **kwargs)
            plan = plans.keep(key, build(keys, settings, tuple(kwargs.items())))
        return plan(*args)

    return call  # type: ignore[return-value]
