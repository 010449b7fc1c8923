"""Many tensors in few messages."""

from collections.abc import Iterator, Sequence
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.core.devices import HOST
from nbgrad.core.dtypes import float32
from nbgrad.distributed import vectors
from nbgrad.distributed.world import Intent, World
from nbgrad.ops.creation import empty
from nbgrad.ops.joining import cat

type Pairs = Iterator[tuple[int, Tensor]]  # a tensor's position, and its new values


def in_buckets(tensors: Sequence[Tensor], capacity: int) -> list[list[int]]:
    """The tensors' positions, in groups of one dtype and at most ``capacity`` bytes.

    A larger tensor is alone. Devices do not count, as they may differ between ranks.
    """
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for position, tensor in enumerate(tensors):
        bucket, used = filling.get(tensor.dtype, ([], 0))
        if not bucket or used + tensor.nbytes > capacity:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(position)
        filling[tensor.dtype] = bucket, used + tensor.nbytes
    return buckets


def _packed(tensors: Sequence[Tensor], bucket: list[int]) -> Tensor:
    device = tensors[bucket[0]].device
    parts = [tensors[position].detach().reshape(-1).to(device) for position in bucket]
    return parts[0] if len(parts) == 1 else cat(parts)


def _unpacked(tensors: Sequence[Tensor], bucket: list[int], vector: Tensor) -> Pairs:
    first = tensors[bucket[0]]
    parts = vector.to(first.device, first.dtype).split([tensors[i].numel() for i in bucket])
    for position, part in zip(bucket, parts):
        tensor = tensors[position]
        yield position, part.view(tensor.shape).to(tensor.device)


def averages(world: World, intent: Intent, tensors: Sequence[Tensor], capacity: int) -> Pairs:
    """Each tensor's mean over the ranks. Every rank must iterate to the end."""
    if not tensors:  # the other ranks may have some, and must hear of the difference
        vectors.reduced(world, intent, empty(0, dtype=float32, device=HOST), "SUM")
    for bucket in in_buckets(tensors, capacity):
        total = vectors.reduced(world, intent, _packed(tensors, bucket), "SUM")
        yield from _unpacked(tensors, bucket, total.div_(world.size))


def from_first_rank(
    world: World, intent: Intent, tensors: Sequence[Tensor], capacity: int
) -> Pairs:
    """Each tensor's values on rank 0, which itself gets none. All must iterate to the end."""
    for bucket in in_buckets(tensors, capacity):
        received = vectors.from_rank(world, intent, _packed(tensors, bucket), 0)
        if world.rank:
            yield from _unpacked(tensors, bucket, received)
