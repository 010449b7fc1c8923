"""Which elements along one dimension each element of a result is made from.

Such `Taps` are named by a tuple: a rule, the input's size, the result's, and the rule's options.
So plans hold no tables, which are as long as the dimension. Only the recent ones are kept.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbgrad.backends import backend_of
from nbgrad.core.devices import device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import spec_of
from nbgrad.graph.base import make
from nbgrad.graph.modes import mode

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

type Taps = tuple[Any, ...]
Array = np.ndarray[Any, Any]

MOST_BYTES = 256 << 20  # of tables and their uploads; on reaching it, both caches start afresh
_kept_bytes = 0


class Links(NamedTuple):
    """What a rule gives: pairs of places, in order of ``outputs``, and perhaps their weights."""

    outputs: Array
    inputs: Array
    weights: Array | None = None

    @classmethod
    def of(cls, inputs: Array, kept: Any = True, weights: Any = None) -> Links:
        """From arrays with a row for each output."""
        kept = np.broadcast_to(kept, inputs.shape)
        weights = None if weights is None else np.broadcast_to(weights, inputs.shape)[kept]
        return cls(np.nonzero(kept)[0], inputs[kept], weights)


class Table(NamedTuple):
    """A row for each tap, and a column for each output.

    An output that is short of taps repeats its last index, as ``~index``.
    """

    indices: Array
    weights: Array | None

    @property
    def has_gaps(self) -> bool:
        return bool((self.indices < 0).any())


def check_planes(sizes: Sequence[int], lengths: Sequence[int]) -> None:
    if max(math.prod(sizes), math.prod(lengths)) >= 2**31:  # tables hold int32
        raise RuntimeError(f"planes of {list(sizes)} and {list(lengths)} are too large")


def links_of(taps: Taps) -> Links:
    rule, *arguments = taps
    check_planes([taps[1]], [taps[2]])
    return rule(*arguments)


def _make_room(*arrays: Array | None) -> None:
    """A count of entries is no bound on memory, as a table is as long as its dimension."""
    global _kept_bytes
    nbytes = sum(each.nbytes for each in arrays if each is not None)
    if _kept_bytes + nbytes > MOST_BYTES:
        table_of.cache_clear()
        _uploaded.cache_clear()
        _kept_bytes = 0
    _kept_bytes += nbytes


@functools.lru_cache(maxsize=128)
def table_of(taps: Taps) -> Table:
    outputs, inputs, weights = links_of(taps)
    if not len(inputs):
        return Table(np.full((1, taps[2]), ~0, np.int32), None)
    counts = np.bincount(outputs, minlength=taps[2])
    tap = np.arange(counts.max())[:, None]
    at = np.maximum(np.cumsum(counts) - counts + np.minimum(tap, counts - 1), 0)
    indices = np.where(tap < counts, inputs[at], ~inputs[at]).astype(np.int32)
    table = Table(indices, None if weights is None else weights[at])
    _make_room(*table)
    return table


def tap_count(taps: Taps) -> int:
    return len(table_of(taps).indices)


def _reversed(size: int, length: int, taps: Taps) -> Links:
    outputs, inputs, weights = links_of(taps)
    order = np.argsort(inputs, kind="stable")
    return Links(inputs[order], outputs[order], None if weights is None else weights[order])


def transposed(taps: Taps) -> Taps:
    return taps[3] if taps[0] is _reversed else (_reversed, taps[2], taps[1], taps)


def _over_plane(size: int, length: int, *every: Taps) -> Links:
    outputs, inputs, weights = np.zeros(1, int), np.zeros(1, int), np.ones(1)
    for taps in every:
        own = links_of(taps)
        outputs = np.add.outer(outputs * taps[2], own.outputs).ravel()
        inputs = np.add.outer(inputs * taps[1], own.inputs).ravel()
        factors = np.ones(len(own.inputs)) if own.weights is None else own.weights
        weights = np.multiply.outer(weights, factors).ravel()
    order = np.argsort(outputs, kind="stable")
    return Links(outputs[order], inputs[order], None if (weights == 1).all() else weights[order])


def flattened(every: tuple[Taps, ...]) -> Taps:
    """The taps of several dimensions, as those of one that runs through them all."""
    return _over_plane, math.prod(t[1] for t in every), math.prod(t[2] for t in every), *every


@functools.lru_cache(maxsize=256)
def _uploaded(every: tuple[Taps, ...], dtype: DType, where: device) -> Tensor:
    arrays = [table_of(taps)[dtype.is_floating_point] for taps in every]
    parts = [each.ravel() for each in arrays if each is not None]
    values = np.concatenate([np.zeros(0, np.int32), *parts]).astype(dtype.numpy)
    _make_room(values)
    return make(spec_of(values.shape, None, dtype, where), backend_of(where).upload(values, where))


def on_device(every: tuple[Taps, ...], dtype: DType, where: device) -> Tensor:
    """The tables end to end: their weights for a floating dtype, and otherwise their indices."""
    tensor = _uploaded(every, dtype, where)
    is_traced = mode.recorder is not None and where.type != "meta"
    return mode.recorder.constant(tensor) if is_traced else tensor
