"""Collections of samples."""

import bisect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nbgrad._tensor import Tensor
from nbgrad.graph.base import check_tensor
from nbgrad.ops.generator import Generator
from nbgrad.utils.data.sampler import shuffled


class Dataset[T]:
    """Samples by index. Define ``__getitem__`` and ``__len__``.

    If it also has ``__getitems__(indices)``, a loader asks that for a whole batch's samples.
    """

    def __getitem__(self, index: Any) -> T:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__")

    def __add__(self, other: Any) -> Dataset[T]:
        return ConcatDataset([self, other])


class IterableDataset[T](Dataset[T], Iterable[T]):
    """A stream of samples. Define ``__iter__``, which each worker of a loader calls."""

    def __add__(self, other: Any) -> Dataset[T]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample ``i`` is the tuple of each tensor's ``[i]``."""

    def __init__(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            check_tensor(tensor, "TensorDataset", "tensors")
        lengths = [tensor.size(0) for tensor in tensors]
        if len(set(lengths)) > 1:
            raise AssertionError(f"Size mismatch between tensors: their lengths are {lengths}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple([tensor[index] for tensor in self.tensors])

    def __len__(self) -> int:
        return len(self.tensors[0])


def samples_at(dataset: Any, indices: Sequence[Any]) -> Any:
    fetch = getattr(dataset, "__getitems__", None)
    return fetch(indices) if fetch else [dataset[index] for index in indices]


class Subset[T](Dataset[T]):
    """The samples of a dataset at some indices."""

    def __init__(self, dataset: Dataset[T], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> T:
        if isinstance(index, list):
            return self.dataset[[self.indices[each] for each in index]]
        return self.dataset[self.indices[index]]

    def __getitems__(self, indices: Sequence[int]) -> list[T]:
        if type(self).__getitem__ is not Subset.__getitem__:
            return [self[index] for index in indices]
        return samples_at(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset[T](Dataset[T]):
    """Datasets end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise AssertionError("ConcatDataset needs at least one dataset")
        if any(isinstance(each, IterableDataset) for each in self.datasets):
            raise AssertionError("ConcatDataset does not support IterableDataset: use ChainDataset")
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> T:
        if not -len(self) <= index < len(self):
            error = ValueError if index < 0 else IndexError
            raise error(f"index {index} is out of range for {len(self)} samples")
        index = index % len(self)
        which = bisect.bisect(self.cumulative_sizes, index)
        return self.datasets[which][index - (self.cumulative_sizes[which - 1] if which else 0)]


class ChainDataset[T](IterableDataset[T]):
    """Streams end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def __iter__(self) -> Iterator[T]:
        for dataset in self.datasets:
            if not isinstance(dataset, IterableDataset):
                raise AssertionError("ChainDataset only supports IterableDataset")
            yield from dataset

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Any]]:
    """Random subsets that do not overlap, of the given sizes, or fractions that add up to 1.

    >>> [len(part) for part in nbgrad.utils.data.random_split(range(10), [0.75, 0.25])]
    [8, 2]
    """
    total, sizes = len(dataset), list[Any](lengths)
    if any(size < 0 for size in sizes):
        raise ValueError(f"lengths must not be negative, but got {sizes}")
    if math.isclose(sum(sizes), 1):
        sizes = [math.floor(total * share) for share in sizes]
        for extra in range(total - sum(sizes)):
            sizes[extra % len(sizes)] += 1
        if 0 in sizes:
            warnings.warn(f"Length of split at index {sizes.index(0)} is 0", stacklevel=2)
    if sum(sizes) != total:
        raise ValueError(
            f"Sum of input lengths does not equal the length of the input dataset: {sizes} and "
            f"{total}"
        )
    order = shuffled(total, generator)
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [Subset(dataset, order[start:stop]) for start, stop in bounds]
