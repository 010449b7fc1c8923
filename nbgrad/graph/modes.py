"""What each thread is currently differentiating, or tracing."""

import threading
from collections.abc import Callable
from typing import Any


class _Mode(threading.local):
    grad_enabled = True
    forward_enabled = True
    inference = False
    intercepting = True  # whether subclasses' `__torch_function__` is consulted
    recorder: Any = None  # what takes this thread's launches, while `compile` traces it
    on_elements: Any = None  # what sees each pointwise operator that is applied to expressions
    in_objective = False  # where SciPy would take a lost gradient for the right one
    planning = ""  # the operator whose plan is being made


mode = _Mode()


def differentiating[R](reverse: bool, forward: bool, function: Callable[..., R], *args: Any) -> R:
    """Set both modes of differentiation for a call.

    It is no context manager, because Ctrl-C can strike as ``__exit__`` starts.
    """
    before = mode.grad_enabled, mode.forward_enabled
    try:
        mode.grad_enabled, mode.forward_enabled = reverse, forward
        return function(*args)
    finally:
        mode.grad_enabled, mode.forward_enabled = before
