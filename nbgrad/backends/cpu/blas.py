"""SciPy's BLAS, loaded on first use and held to one thread while our pool calls it."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from nbgrad.backends.gemm import BlasForm, one_and_zero
from nbgrad.backends.launch import capsule_pointer
from nbgrad.core.critical import loads_code, uninterrupted
from nbgrad.core.dtypes import dtype as DType

_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}


@functools.cache
@loads_code
def _functions() -> Any:
    from scipy.linalg import cython_blas, cython_lapack

    return cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__


def routine(name: str, dtype: DType) -> int:
    """The address of a routine of BLAS or LAPACK, named without its type's letter."""
    return capsule_pointer(_functions()[_PREFIXES[dtype.name] + name])


@functools.cache
@loads_code
def controllers() -> list[Any]:
    """A controller for each BLAS whose threads can be set. Apple's Accelerate has none."""
    import threadpoolctl

    _functions()
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def parameters(dtype: DType, depth: int, form: BlasForm) -> list[int]:
    """The words that the `gemm` kernel reads: the function, then its constant arguments."""
    letters = [ord("T" if each else "N") for each in form.transposed]
    return [routine("gemm", dtype), *letters, depth, *form.pitches, *one_and_zero(dtype)]


def _set_threads(controller: Any, count: int) -> None:
    """threadpoolctl 3.8 heeds only the first thread that asks, but our users may be any."""
    getattr(controller, "_real_set_num_threads", controller.set_num_threads)(count)


def limit_threads(count: int) -> None:
    """Keep each BLAS's own pool, which large factorisations and NumPy use, to so many threads."""
    for controller in controllers():
        _set_threads(controller, min(count, controller.get_num_threads()))


class _SingleThreaded:
    """BLAS's thread count is process-wide: the first user lowers it, and the last restores it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # taken directly: Ctrl-C can strike in Condition.__exit__
        self.changed = threading.Condition(self.lock)
        self.users: set[int] = set()  # threads
        self.forks = 0
        self.before: list[tuple[Any, int]] = []

    def __call__(self, launch: Callable[..., Any], *arguments: Any) -> Any:
        user = threading.get_ident()
        if user in self.users:
            return launch(*arguments)
        try:
            self._enter(user)
            result = launch(*arguments)
            self._leave(user)
        except BaseException:  # Ctrl-C may have cut any of the three short
            self._leave(user)
            raise
        return result

    def _enter(self, user: int) -> None:
        libraries = controllers()
        with self.lock:
            if self.forks:
                uninterrupted(self.changed.wait_for)(lambda: not self.forks)
            is_first = not self.users
            if is_first and not self.before:
                self.before = [(each, each.get_num_threads()) for each in libraries]
            self.users.add(user)
            for each in libraries if is_first else ():
                _set_threads(each, 1)

    def _leave(self, user: int) -> None:
        with self.lock:
            self.users.discard(user)
            if not self.users:
                for each, count in self.before:
                    _set_threads(each, count)
                self.before = []
                if self.forks:
                    self.changed.notify_all()

    def before_fork(self) -> None:
        """Wait for running products, because OpenBLAS's own fork handler deadlocks with them."""
        with self.lock:
            self.forks += 1
            self.changed.wait_for(lambda: not self.users)

    def after_fork(self) -> None:
        with self.lock:
            self.forks -= 1
            self.changed.notify_all()


single_threaded = _SingleThreaded()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=single_threaded.before_fork,
        after_in_parent=single_threaded.after_fork,
        after_in_child=lambda: _SingleThreaded.__init__(single_threaded),
    )
