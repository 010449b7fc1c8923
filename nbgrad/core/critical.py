"""Sections of code that Ctrl-C or a fork must not cut in two."""

# This and `logging` take locks around a fork. Imported later, as by Numba, they would do so before
# the fork waits for a thread that needs them, or would register in the middle of it.
import concurrent.futures.thread  # noqa: F401
import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

PATIENCE = 5.0  # seconds after which another Ctrl-C gets through, as the section may be stuck


class _Holder:
    """Stands in for the handler of SIGINT, and keeps the call that it would have had."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler
        self.missed: tuple[Any, ...] = ()
        self.since = 0.0

    def __call__(self, *arguments: Any) -> None:
        if not self.missed:
            self.missed, self.since = arguments, time.monotonic()
        elif time.monotonic() > self.since + PATIENCE:
            self.missed = ()
            self.handler(*arguments)


def uninterrupted[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make Ctrl-C wait until a function ends. This takes two system calls: not for hot paths.

    It is no context manager, because Ctrl-C can strike as ``__exit__`` starts.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        handler = signal.getsignal(signal.SIGINT)
        is_exposed = callable(handler) and threading.current_thread() is threading.main_thread()
        if not is_exposed or type(handler) is _Holder:
            return function(*args, **kwargs)
        holder = _Holder(handler)  # type: ignore[arg-type]
        try:
            signal.signal(signal.SIGINT, holder)
            return function(*args, **kwargs)
        finally:
            signal.signal(signal.SIGINT, handler)
            if holder.missed:
                holder.handler(*holder.missed)

    return call


_loading = threading.RLock()


def loads_code[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """For a function that imports a library or uses LLVM. Ctrl-C, forks and other such calls wait.

    Neither can be taken up again from half way, in this process or in a child.
    """

    @uninterrupted
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with _loading:
            return function(*args, **kwargs)

    return call


_locks: list[Any] = []


def permanent_lock() -> threading.RLock:
    """A lock that is free in a forked child, where the thread that held it does not exist."""
    _locks.append(lock := threading.RLock())
    return lock


def _in_child() -> None:
    _loading.release()
    for lock in _locks:
        lock._at_fork_reinit()  # as the standard library does with its own
    if type(holder := signal.getsignal(signal.SIGINT)) is _Holder:
        signal.signal(signal.SIGINT, holder.handler)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_in_child
    )
