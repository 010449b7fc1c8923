"""Making one batch, in the caller's process or in a worker."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.ops.host import from_numpy
from nbgrad.utils.data.collate import default_collate
from nbgrad.utils.data.dataset import IterableDataset, Subset, TensorDataset, samples_at
from nbgrad.utils.data.sampler import batched


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    dataset: Any  # this worker's copy


this_worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its ``id``, ``num_workers``, ``seed`` and ``dataset``; else None."""
    return this_worker


class Fetcher:
    """``is_batched`` says whether a request is for several samples, or for one."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        is_batched: bool,
        batch_size: int | None,
        drop_last: bool,
    ) -> None:
        self.dataset, self.collate, self.is_batched = dataset, collate, is_batched
        self.batch_size, self.drop_last = batch_size, drop_last
        self.stream: Iterator[Any] | None = None

    def fetch(self, request: Any) -> Any:
        """A stream ignores the request, and raises StopIteration at its end."""
        if isinstance(self.dataset, IterableDataset):
            if self.stream is None:
                self.stream = iter(self.dataset)
                if self.batch_size is not None:
                    self.stream = batched(self.stream, self.batch_size, self.drop_last)
            return self.collate(next(self.stream))
        if not self.is_batched:
            return self.collate(self.dataset[request])
        if self.collate is default_collate and (rows := _rows_at_once(self.dataset, request)):
            return rows
        return self.collate(samples_at(self.dataset, request))


def _indexes_as(dataset: Any, cls: Any) -> bool:
    methods = ("__getitem__", "__getitems__")
    return all(getattr(type(dataset), name, None) is getattr(cls, name, None) for name in methods)


def _rows_at_once(dataset: Any, indices: Any) -> list[Tensor] | None:
    """The batch by one indexing per tensor, if the dataset is a `TensorDataset` or part of one."""
    subsets = []
    while _indexes_as(dataset, Subset):
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    if not _indexes_as(dataset, TensorDataset):
        return None
    for kept in subsets:
        is_array = isinstance(kept, (Tensor, np.ndarray)) and type(indices) is list
        indices = kept[indices].tolist() if is_array else [kept[index] for index in indices]
    indices = indices.tolist() if isinstance(indices, Tensor) else indices
    if not len(indices) or not all(
        issubclass(kind, (int, np.integer)) and kind is not bool for kind in set(map(type, indices))
    ):
        return None
    rows = from_numpy(np.array(indices, np.int64))
    return [tensor[rows].contiguous() for tensor in dataset.tensors]
