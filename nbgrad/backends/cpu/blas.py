"""SciPy's BLAS, loaded on first use and held to one thread while our pool calls it."""

import functools
import os
import threading
from typing import Any

from nbgrad.backends.gemm import BlasForm, one_and_zero
from nbgrad.backends.launch import capsule_pointer
from nbgrad.core.dtypes import dtype as DType

_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}


@functools.cache
def _functions() -> Any:
    from scipy.linalg import cython_blas, cython_lapack

    return cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__


def routine(name: str, dtype: DType) -> int:
    """The address of a routine of BLAS or LAPACK, named without its type's letter."""
    return capsule_pointer(_functions()[_PREFIXES[dtype.name] + name])


@functools.cache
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
        self.changed = threading.Condition(threading.Lock())
        self.users = self.forks = 0
        self.before: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self.changed:
            while self.forks:
                self.changed.wait()
            if self.users == 0:
                self.before = [(each, each.get_num_threads()) for each in controllers()]
                for each, _ in self.before:
                    _set_threads(each, 1)
            self.users += 1

    def __exit__(self, *exception: object) -> None:
        with self.changed:
            self.users -= 1
            if self.users == 0:
                for each, count in self.before:
                    _set_threads(each, count)
                self.changed.notify_all()

    def before_fork(self) -> None:
        """Wait for running products, because OpenBLAS's own fork handler deadlocks with them."""
        with self.changed:
            self.forks += 1
            self.changed.wait_for(lambda: self.users == 0)

    def after_fork(self) -> None:
        with self.changed:
            self.forks -= 1
            self.changed.notify_all()


single_threaded = _SingleThreaded()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=single_threaded.before_fork,
        after_in_parent=single_threaded.after_fork,
        after_in_child=lambda: _SingleThreaded.__init__(single_threaded),
    )
