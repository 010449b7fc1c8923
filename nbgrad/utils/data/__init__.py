"""Datasets, ways to sample them, and `DataLoader`, which serves them in batches."""

# ruff: noqa: F401 - every import here is a public name

from nbgrad.utils.data.collate import default_collate, default_convert
from nbgrad.utils.data.dataloader import DataLoader
from nbgrad.utils.data.dataset import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from nbgrad.utils.data.distributed import DistributedSampler
from nbgrad.utils.data.fetching import get_worker_info
from nbgrad.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
