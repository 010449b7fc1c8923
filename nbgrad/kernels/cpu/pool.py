"""The one thread pool, which kernels and BLAS share. `driver` holds the native side."""

import ctypes
import functools
import os
from typing import Any

from nbgrad.core.layout import as_int
from nbgrad.kernels.cpu import jit
from nbgrad.kernels.cpu import tables as t


def python_api(name: str, result: Any, *args: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *args)((name, ctypes.pythonapi))


def permanent_words(count: int) -> Any:
    """Zeroed, aligned memory that is never freed, as native code outlives Python's objects."""
    allocate = python_api("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    start = (allocate(count + t.LINE, 8) | (8 * t.LINE - 1)) + 1
    return (ctypes.c_int64 * count).from_address(start)


def available_cores() -> set[int]:
    """The numbers of those that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _asked_threads() -> int:
    """Zero if the environment does not say."""
    # PyTorch obeys this variable too, and job schedulers set it.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() else 0


def _reset() -> None:
    """Forget the workers, as a forked child must: it has none, and starts its own on demand."""
    _state[t.STARTED] = _state[t.BUSY] = 0
    _state[t.NAP_LOCK] = python_api("PyThread_allocate_lock", ctypes.c_void_p)()
    acquire = python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    acquire(_state[t.NAP_LOCK], 0)


_state = permanent_words(t.POOL_WORDS)
ADDRESS = ctypes.addressof(_state)
_state[t.THREADS] = min(_asked_threads() or len(available_cores()), t.MAX_THREADS)
_is_chosen = bool(_asked_threads())
_reset()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)


@functools.cache
def prepare() -> None:
    """Load the workers' code. This must come before the first threaded grid."""

    def define() -> Any:
        from nbgrad.kernels.cpu import driver

        return driver.serve

    _state[t.WORKER_ENTRY] = jit.address("worker", define, c_convention=True)


def get_num_threads() -> int:
    """The most threads that one CPU operator uses."""
    return int(_state[t.THREADS])


def set_num_threads(count: int) -> None:
    """Limit CPU operators, matrix products included, to ``count`` threads.

    Results do not depend on the count.
    """
    global _is_chosen
    count = as_int(count, "the number of threads")
    if not 1 <= count <= t.MAX_THREADS:
        raise RuntimeError(f"set_num_threads expects 1 to {t.MAX_THREADS} threads, got {count}")
    _state[t.THREADS], _is_chosen = count, True


def set_default_threads(count: int) -> None:
    """Use so many threads, unless the user has chosen a number."""
    if not _is_chosen:
        _state[t.THREADS] = min(count, t.MAX_THREADS)
