"""Batches of sequences of different lengths, padded or packed."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import int64
from nbgrad.graph.base import check_tensor
from nbgrad.ops.creation import tensor
from nbgrad.ops.joining import cat


class _Fields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_Fields):
    """Sequences without padding: ``data`` has all first elements, then all second ones, and so on.

    ``batch_sizes``, on the CPU, counts those of each step. The sequences go from longest to
    shortest, and ``sorted_indices`` says which each was.
    """

    __slots__ = ()

    def __new__(
        cls,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if sorted_indices is not None and unsorted_indices is None:
            unsorted_indices = _indices(np.argsort(sorted_indices.tolist()), sorted_indices.device)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def checked_sizes(self) -> list[int]:
        """``batch_sizes`` as a list, having checked that it describes ``data``."""
        sizes = self.batch_sizes.tolist()
        if not sizes or sizes[-1] < 1 or sum(sizes) != len(self.data) or not _descends(sizes):
            raise RuntimeError(
                f"batch_sizes must be positive, never grow, and sum to the {len(self.data)} rows "
                f"of data, but got {sizes}"
            )
        return sizes

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """With `Tensor.to` applied to the data. The indices follow it to its device."""
        data = self.data.to(*args, **kwargs)
        orders = (None if each is None else each.to(data.device) for each in self[2:])
        return type(self)(data, self.batch_sizes, *orders)


def _descends(sizes: Iterable[int]) -> bool:
    return all(a >= b for a, b in itertools.pairwise(sizes))


def _indices(values: Any, device: Any) -> Tensor:
    return tensor(values, dtype=int64, device=device)


def _places(lengths: Any) -> tuple[Any, Any]:
    """For the elements of runs of these lengths, which run each is in, and where in that run."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (np.cumsum(lengths) - lengths)[runs]


def _transposed(sizes: Any) -> Any:
    """Lengths from batch sizes, or the reverse: how many exceed 0, 1, 2 and so on."""
    return np.bincount(sizes)[:0:-1].cumsum()[::-1].copy()


def _padded(
    rows: Tensor, places: Sequence[Tensor], shape: Sequence[int], batch_first: bool, value: float
) -> Tensor:
    """``places`` and ``shape`` go by step, then by sequence."""
    order = -1 if batch_first else 1
    padded = rows.new_full((*shape[::order], *rows.shape[1:]), value)
    return padded.index_put(tuple(places[::order]), rows)


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack sequences as ``(L, N, ...)`` or ``(N, L, ...)``, padded to the longest one's length."""
    sequences = list(sequences)
    if not sequences:
        raise RuntimeError("pad_sequence() received an empty list of sequences")
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"Expected padding_side to be 'left' or 'right', not {padding_side!r}")
    rows, lengths = cat(sequences), np.array([len(each) for each in sequences])
    owners, steps = _places(lengths)
    longest = int(lengths.max())
    if padding_side == "left":
        steps += longest - lengths[owners]
    places = [_indices(each, rows.device) for each in (steps, owners)]
    return _padded(rows, places, (longest, len(lengths)), batch_first, padding_value)


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """The first ``lengths`` steps of each sequence. With ``enforce_sorted``, those must descend."""
    check_tensor(input, "pack_padded_sequence")
    input = input.transpose(0, 1) if batch_first else input
    listed = list(map(int, lengths.tolist() if isinstance(lengths, Tensor) else lengths))
    if input.ndim < 2 or len(listed) != input.size(1) or not listed:
        raise RuntimeError(
            f"Expected one length for each of at least one sequence, but got {len(listed)} for "
            f"steps and sequences of shape {list(input.shape[:2])}"
        )
    if min(listed) < 1 or max(listed) > len(input):
        raise RuntimeError(
            f"Length of all samples has to be from 1 to {len(input)}, but they range from "
            f"{min(listed)} to {max(listed)}"
        )
    if enforce_sorted and not _descends(listed):
        raise RuntimeError(
            "`lengths` array must be sorted in decreasing order when `enforce_sorted` is True: "
            "pass enforce_sorted=False"
        )
    order, sizes = np.argsort(np.negative(listed), kind="stable"), _transposed(listed)
    steps, ranks = _places(sizes)
    data = input[_indices(steps, input.device), _indices(order[ranks], input.device)]
    orders = [] if enforce_sorted else [order, np.argsort(order)]
    return PackedSequence(
        data, _indices(sizes, "cpu"), *(_indices(each, input.device) for each in orders)
    )


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """`pack_padded_sequence` for a list of sequences."""
    lengths = [len(each) for each in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Undo `pack_padded_sequence`: the padded batch in its old order, and the lengths."""
    sizes, data = sequence.checked_sizes(), sequence.data
    length = len(sizes) if total_length is None else operator.index(total_length)
    if length < len(sizes):
        raise ValueError(
            f"Expected total_length to be at least the longest length, {len(sizes)}, not {length}"
        )
    steps, owners = (_indices(each, data.device) for each in _places(sizes))
    lengths = _indices(_transposed(sizes), "cpu")
    if sequence.sorted_indices is not None and sequence.unsorted_indices is not None:
        owners, lengths = sequence.sorted_indices[owners], lengths[sequence.unsorted_indices.cpu()]
    return _padded(data, (steps, owners), (length, sizes[0]), batch_first, padding_value), lengths


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False
) -> list[Tensor]:
    """Undo `pad_sequence`, with views."""
    sequences = padded_sequences.unbind(0 if batch_first else 1)
    return [each[: int(length)] for each, length in zip(sequences, lengths, strict=True)]


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """Undo `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
