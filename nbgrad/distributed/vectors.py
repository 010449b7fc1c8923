"""Collectives that take a tensor on any device, and give a new vector on the host."""

from collections.abc import Callable
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.devices import HOST
from nbgrad.distributed.world import Intent, World
from nbgrad.graph.base import ordinary
from nbgrad.graph.capture import exchange
from nbgrad.ops.conversion import widened


def _exchanged(
    world: World, intent: Intent, tensor: Tensor, move: Callable[[Any, Any], None], copies: int = 1
) -> Tensor:
    def run(sent: Any, received: Any) -> None:
        world.agree(intent)
        move(sent, received)

    vector = ordinary(tensor.detach()).resolve_conj().resolve_neg().to(HOST).reshape(-1)
    if not vector.numel():  # the ranks must still agree, and a trace has no place for nothing
        return exchange("collective", run, vector.new_zeros(1), copies)[:0]
    return exchange("collective", run, vector.contiguous(), vector.numel() * copies)


def reduced(world: World, intent: Intent, tensor: Tensor, operation: str) -> Tensor:
    """By the MPI operation of that name. The 16-bit floats, which MPI lacks, come as float32."""
    op = getattr(world.mpi, operation)

    def move(sent: Any, received: Any) -> None:
        world.communicator.Allreduce(sent, received, op)

    return _exchanged(world, intent, widened(tensor.detach()), move)


def from_rank(world: World, intent: Intent, tensor: Tensor, source: int) -> Tensor:
    """What one rank has. On that rank itself, the result is not filled in."""

    def move(sent: Any, received: Any) -> None:
        world.communicator.Bcast(
            [sent if world.rank == source else received, world.mpi.BYTE], source
        )

    return _exchanged(world, intent, tensor, move)


def gathered(world: World, intent: Intent, tensor: Tensor) -> Tensor:
    """What each rank has, one after another."""

    def move(sent: Any, received: Any) -> None:
        world.communicator.Allgather([sent, world.mpi.BYTE], [received, world.mpi.BYTE])

    return _exchanged(world, intent, tensor, move, world.size)
