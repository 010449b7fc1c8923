"""Turning samples into batches of tensors."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import float64
from nbgrad.ops.creation import as_tensor, tensor
from nbgrad.ops.joining import stack


def _is_numeric(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc"


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def _like(model: Any, items: Any) -> Any:
    """A dict or a list as a container of the model's type, if one can be made.

    A tuple without names becomes a list, as in PyTorch.
    """
    if isinstance(model, tuple):
        return type(model)(*items) if hasattr(model, "_fields") else items
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(items)
        twin = copy.copy(model)  # which keeps its other attributes
        twin.update(items)
        return twin
    except TypeError:
        return items


def default_convert(data: Any) -> Any:
    """One sample, with its NumPy arrays and numbers as tensors."""
    if _is_numeric(data):
        return as_tensor(data)
    if isinstance(data, Mapping):
        return _like(data, {key: default_convert(data[key]) for key in data})
    return _like(data, [*map(default_convert, data)]) if _is_sequence(data) else data


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples along a new first dimension, field by field. Strings stay as they are.

    >>> nbgrad.utils.data.default_collate([{"x": 1, "name": "a"}, {"x": 2, "name": "b"}])
    {'x': tensor([1, 2]), 'name': ['a', 'b']}
    """
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(list(batch))
    if isinstance(first, (str, bytes)):
        return batch
    if _is_numeric(first):
        if all(_is_numeric(b) and (b.shape, b.dtype) == (first.shape, first.dtype) for b in batch):
            return as_tensor(np.array(batch))
        return stack([tensor(each) for each in batch])  # for its promotion, and its error
    if isinstance(first, (int, float)):
        return tensor(batch, dtype=float64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return _like(first, {key: default_collate([each[key] for each in batch]) for key in first})
    if _is_sequence(first):
        if len(lengths := set(map(len, batch))) > 1:
            raise RuntimeError(
                "each element in list of batch should be of equal size, but they have sizes "
                f"{sorted(lengths)}: pass a collate_fn that pads them"
            )
        return _like(first, [*map(default_collate, zip(*batch))])
    raise TypeError(
        "default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists; "
        f"found {getattr(first, 'dtype', type(first))}"
    )
