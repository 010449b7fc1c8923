"""What each thread is currently differentiating, or tracing."""

import threading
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


class differentiating:
    """Set both modes of differentiation for a block."""

    def __init__(self, reverse: bool, forward: bool) -> None:
        self.wanted = reverse, forward

    def __enter__(self) -> None:
        self.before = mode.grad_enabled, mode.forward_enabled
        mode.grad_enabled, mode.forward_enabled = self.wanted

    def __exit__(self, *exception: object) -> None:
        mode.grad_enabled, mode.forward_enabled = self.before
