"""What each thread is currently differentiating."""

from __future__ import annotations

import threading


class _Mode(threading.local):
    grad_enabled = True
    forward_enabled = True
    inference = False
    intercepting = True  # whether subclasses' `__torch_function__` is consulted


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
