"""Joining the job, and this process's place in it."""

import importlib.util
from datetime import timedelta
from typing import Any

from nbgrad.distributed.world import World
from nbgrad.graph.modes import mode

_DEFAULT_TIMEOUT = timedelta(minutes=30)
_started: World | None = None  # which outlasts `destroy_process_group`
_joined: World | None = None


class group:
    """``group.WORLD`` stands for all the ranks, which is the only group."""

    WORLD = None


def is_available() -> bool:
    """Whether mpi4py is installed."""
    return importlib.util.find_spec("mpi4py") is not None


def is_initialized() -> bool:
    """Whether `init_process_group` has been called, and `destroy_process_group` not since."""
    joined = _joined
    if mode.recorder is not None:
        mode.recorder.depend_on(lambda: _joined is joined)
    return joined is not None


def world_of(group: Any) -> World:
    if group is not None:
        raise ValueError(f"the only process group is group.WORLD, or None, but got {group!r}")
    if not is_initialized() or _joined is None:
        raise ValueError(
            "Default process group has not been initialized: call "
            "nbgrad.distributed.init_process_group() first"
        )
    return _joined


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
) -> None:
    """Join the job that ``mpiexec`` started. Without ``mpiexec``, it has this one process.

    From now on, ranks on one machine share its cores, and an uncaught exception ends the whole job.
    ``timeout`` limits how long this call, or a collective, waits for the other ranks to reach it.
    MPI assigns ``rank`` and ``world_size``, so they are only checked.
    """
    global _joined, _started
    if _joined is not None:
        raise ValueError("trying to initialize the default process group twice")
    if backend is not None and str(backend).lower() != "mpi":
        raise ValueError(
            f"Invalid backend: {backend!r}. Use 'mpi', and start the program with mpiexec."
        )
    if init_method is not None:
        raise ValueError(
            f"init_method must be None, as mpiexec connects the ranks, but got {init_method!r}"
        )
    timeout = _DEFAULT_TIMEOUT if timeout is None else timeout
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, not {type(timeout).__name__}")
    if timeout <= timedelta(0):
        raise ValueError(f"timeout must be positive, but got {timeout}")
    world = _started = _started or World(timeout.total_seconds())
    for name, given, actual in (("world_size", world_size, world.size), ("rank", rank, world.rank)):
        if given not in (-1, actual):
            raise ValueError(
                f"{name}={given!r}, but MPI says {actual}: `mpiexec -n N` starts N ranks"
            )
    world.timeout = timeout.total_seconds()
    _joined = world


def destroy_process_group(group: Any = None) -> None:
    """Undo `init_process_group`. It is optional, and does not wait for the other ranks."""
    global _joined
    world_of(group)
    _joined = None


def get_backend(group: Any = None) -> str:
    """The name of the back end, which is ``"mpi"``."""
    world_of(group)
    return "mpi"


def get_rank(group: Any = None) -> int:
    """This process's number, from 0."""
    return world_of(group).rank


def get_world_size(group: Any = None) -> int:
    """How many processes the job has."""
    return world_of(group).size


def get_node_local_rank() -> int:
    """This process's number among those on its machine, by which it can choose a GPU."""
    return world_of(None).local_rank
