"""Processes on one machine or many, which ``mpiexec`` starts. It needs the extra ``mpi``."""

# ruff: noqa: F401 - every import here is a public name

from nbgrad.distributed.collectives import (
    ReduceOp,
    Work,
    all_gather,
    all_reduce,
    barrier,
    broadcast,
)
from nbgrad.distributed.membership import (
    destroy_process_group,
    get_backend,
    get_node_local_rank,
    get_rank,
    get_world_size,
    group,
    init_process_group,
    is_available,
    is_initialized,
)
