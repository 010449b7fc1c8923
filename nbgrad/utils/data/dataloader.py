"""`DataLoader`: a dataset, an order and a way to make batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from nbgrad.ops.generator import Generator
from nbgrad.ops.random import randint
from nbgrad.utils.data.collate import default_collate, default_convert
from nbgrad.utils.data.dataset import IterableDataset
from nbgrad.utils.data.fetching import Fetcher
from nbgrad.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler, batch_count

if TYPE_CHECKING:
    from nbgrad.utils.data.workers import Workers


_FIXED = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers")


def _refuse(reason: str, **given: Any) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        raise ValueError(f"DataLoader: {' and '.join(names)} cannot be given {reason}")


class DataLoader[T]:
    """Iterates over a dataset in batches, which ``num_workers`` processes make ahead of time.

    The order is that of ``sampler`` or ``batch_sampler``, whatever the number of workers, unless
    ``in_order`` is False. With ``batch_size=None`` the samples come singly. ``pin_memory`` and its
    device change nothing, as tensors are never pinned.

    >>> data = nbgrad.utils.data
    >>> list(data.DataLoader(range(5), batch_size=2))
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        if num_workers < 0 or timeout < 0 or (prefetch_factor is not None and prefetch_factor < 1):
            raise ValueError(
                "num_workers and timeout should be non-negative, and prefetch_factor positive, "
                f"but got {num_workers}, {timeout} and {prefetch_factor}"
            )
        if not num_workers:
            _refuse(
                "with num_workers=0",
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
                multiprocessing_context=multiprocessing_context,
                timeout=timeout,
            )
        ordering = {"shuffle": shuffle, "sampler": sampler is not None}
        if isinstance(dataset, IterableDataset):
            _refuse("for an IterableDataset", **ordering, batch_sampler=batch_sampler is not None)
            sampler = itertools.repeat(None)
        elif sampler is not None:
            _refuse("with a sampler", shuffle=shuffle)
        elif shuffle:
            sampler = RandomSampler(dataset, generator=generator)
        else:
            sampler = SequentialSampler(dataset)
        if batch_sampler is not None:
            _refuse(
                "with a batch_sampler", **ordering, batch_size=batch_size != 1, drop_last=drop_last
            )
            batch_size = None
        elif batch_size is None:
            _refuse("with batch_size=None", drop_last=drop_last)
        else:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        if isinstance(multiprocessing_context, str):
            import multiprocessing

            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)
        if collate_fn is None:
            collate_fn = default_convert if batch_sampler is None else default_collate
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.collate_fn, self.generator = collate_fn, generator
        self.num_workers, self.worker_init_fn = num_workers, worker_init_fn
        self.multiprocessing_context, self.timeout = multiprocessing_context, timeout
        self.prefetch_factor = (prefetch_factor or 2) if num_workers else None
        self.persistent_workers, self.in_order = persistent_workers, in_order
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self._workers: Workers | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_workers" in vars(self):
            raise ValueError(
                f"{name} attribute should not be set after DataLoader is initialized: make another"
            )
        super().__setattr__(name, value)

    def _requests(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        """The number of batches. For a stream, it assumes that one worker makes them all."""
        if isinstance(self.dataset, IterableDataset):
            return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)  # type: ignore[arg-type]
        return len(self._requests())

    def __iter__(self) -> Iterator[Any]:
        # Drawn even without workers, so that their number changes no later random number.
        seed = randint(2**62, (), generator=self.generator, device="cpu").item()
        is_batched, requests = self.batch_sampler is not None, iter(self._requests())
        fetcher = Fetcher(
            self.dataset, self.collate_fn, is_batched, self.batch_size, self.drop_last
        )
        if not self.num_workers:
            return map(fetcher.fetch, requests)
        from nbgrad.utils.data.workers import Workers  # multiprocessing is slow to import

        workers = self._workers
        if workers is None or not workers.stop.alive:
            workers = Workers(self, fetcher, seed)
        self._workers = workers if self.persistent_workers else None
        return workers.begin(requests)
