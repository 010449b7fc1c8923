"""A stable argsort, or a stretch of one, from NumPy's vectorised sort and partition.

Those are several times quicker than its stable sorts, and quickest on bare values. So each key
carries its position in its low bits, which also settles ties.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from nbgrad.kernels.cpu import pool

Matrix = np.ndarray[Any, Any]

_FEW = 256  # elements, for which the calls cost more than the sorting
_CACHED = 1 << 17  # elements that are ranked at a time, so that the passes stay in the cache


def ranked(keys: Matrix, start: int, stop: int) -> Matrix:
    """In each row of integers, the positions of those that sort to ``start`` up to ``stop``."""
    if keys.size <= _FEW or start == stop:
        return keys.argsort(kind="stable")[:, start:stop].astype(np.int64, copy=False)
    step = max(1, _CACHED // keys.shape[1])
    if len(keys) <= step:
        return _ranked_at_once(keys, start, stop)
    found = np.empty((len(keys), stop - start), np.int64)
    firsts = range(0, len(keys), step)

    def rank(first: int) -> None:
        found[first : first + step] = _ranked_at_once(keys[first : first + step], start, stop)

    with ThreadPoolExecutor(pool.get_num_threads()) as threads:  # NumPy releases the GIL
        list(threads.map(rank, firsts))
    return found


def _ranked_at_once(keys: Matrix, start: int, stop: int) -> Matrix:
    length = keys.shape[1]
    bits = (length - 1).bit_length()
    packed, is_exact = _with_room(keys, bits)
    packed |= np.arange(length, dtype=packed.dtype)
    if stop < length:
        packed.partition(stop - 1)
    if start:
        packed[:, :stop].partition(start)
    chosen = packed[:, start:stop]
    chosen.sort()
    positions = chosen.view(np.int64) & (1 << bits) - 1
    if is_exact:
        return positions
    if _straddles(packed, bits, start, stop):
        return _ranked_at_once(keys, 0, length)[:, start:stop]
    # Only neighbours that agree in all the bits kept can be out of order.
    follows = np.zeros((len(keys), stop - start + 1), bool)
    follows[:, 1:-1] = chosen[:, 1:] ^ chosen[:, :-1] < 1 << bits
    rows, columns = np.nonzero(follows[:, 1:] | follows[:, :-1])
    tied = positions[rows, columns]
    positions[rows, columns] = tied[np.lexsort((keys[rows, tied], rows))]
    return positions


def _with_room(keys: Matrix, bits: int) -> tuple[Matrix, bool]:
    """64-bit keys whose low ``bits`` are zero, and whether making that room lost nothing."""
    if 8 * keys.itemsize + bits < 64:
        return np.left_shift(keys, bits, dtype=np.int64), True
    least = keys.min()
    lost = max(0, (int(keys.max()) - int(least)).bit_length() + bits - 64)
    packed = np.subtract(keys, least, dtype=np.int64).view(np.uint64)
    packed >>= lost
    packed <<= bits
    return packed, not lost


def _straddles(packed: Matrix, bits: int, start: int, stop: int) -> bool:
    """Whether a key that was left out has the same leading bits as one that was chosen."""
    before, after = packed[:, :start], packed[:, stop:]
    return bool(
        (before.size and (before.max(1) >> bits == packed[:, start] >> bits).any())
        or (after.size and (after.min(1) >> bits == packed[:, stop - 1] >> bits).any())
    )
