"""Find the GPUs, or say what is missing."""

from __future__ import annotations

import importlib.util
import os
import threading
from typing import TYPE_CHECKING

from nbgrad.core.devices import device

if TYPE_CHECKING:
    from nbgrad.backends.cuda.gpu import Gpu

_gpus: list[Gpu] = []
_finding = threading.Lock()
_is_forked = False


def _find() -> list[Gpu]:
    if _is_forked:
        raise RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess: use multiprocessing's 'spawn' method"
        )
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0":
        from nbgrad.backends.cuda import simulator

        return simulator.find()
    if importlib.util.find_spec("numba_cuda") is None:
        raise RuntimeError(
            "CUDA needs the package numba-cuda, which is not installed: install nbgrad with its "
            "extra 'cuda'"
        )
    from nbgrad.backends.cuda import driver

    return driver.find()


def available_gpus() -> list[Gpu]:
    if not _gpus:
        with _finding:
            _gpus[:] = _gpus or _find()
    return _gpus


def gpu_at(where: device) -> Gpu:
    assert where.index is not None
    return available_gpus()[where.index]


def _after_fork() -> None:
    """The driver does not survive a fork."""
    global _is_forked, _finding
    _is_forked, _finding = _is_forked or bool(_gpus), threading.Lock()
    _gpus.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
