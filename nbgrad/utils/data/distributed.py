"""Dealing a dataset out among the ranks of a job."""

import itertools
from collections.abc import Iterator, Sized

from nbgrad.core.layout import as_int
from nbgrad.distributed import get_rank, get_world_size
from nbgrad.ops.generator import Generator
from nbgrad.utils.data.sampler import Sampler, batch_count, shuffled


class DistributedSampler(Sampler[int]):
    """Every ``num_replicas``-th index of an order that all the ranks share, from ``rank`` on.

    Each rank gets as many as the others: the order is padded with its own start, or with
    ``drop_last`` cut short. It depends only on ``seed`` and the epoch, so call `set_epoch`.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = (
            get_world_size() if num_replicas is None else as_int(num_replicas, "num_replicas")
        )
        self.rank = get_rank() if rank is None else as_int(rank, "rank")
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(
                f"Invalid rank {self.rank}: it must be at least 0 and below num_replicas, "
                f"which is {self.num_replicas}"
            )
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.seed, self.epoch = as_int(seed, "seed"), 0

    @property
    def num_samples(self) -> int:
        return batch_count(len(self.dataset), self.num_replicas, self.drop_last)

    @property
    def total_size(self) -> int:
        return self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of later iterations. Every rank must give the same number."""
        self.epoch = as_int(epoch, "epoch")

    def __iter__(self) -> Iterator[int]:
        count, seed = len(self.dataset), self.seed + self.epoch
        order = shuffled(count, Generator().manual_seed(seed)) if self.shuffle else range(count)
        repeated = itertools.chain.from_iterable(itertools.repeat(order))
        return itertools.islice(
            repeated if count else (), self.rank, self.total_size, self.num_replicas
        )

    def __len__(self) -> int:
        return self.num_samples
