"""A stable argsort, or a stretch of one, from NumPy's vectorised sort and partition.

Those are several times quicker than its stable sorts, and quickest on bare values. So each key
carries its position in its low bits, which also settles ties.
"""

from typing import Any

import numpy as np

Matrix = np.ndarray[Any, Any]

_FEW = 256  # elements, for which the calls cost more than the sorting


def ranked(keys: Matrix, start: int, stop: int) -> Matrix:
    """In each row of integers, the positions of those that sort to ``start`` up to ``stop``."""
    if keys.size <= _FEW or start == stop:
        return keys.argsort(kind="stable")[:, start:stop].astype(np.int64, copy=False)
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
        return ranked(keys, 0, length)[:, start:stop]
    # Only keys that agree in all the bits kept can be out of order, and a merge sort sees that.
    repair = np.take_along_axis(keys, positions, 1).argsort(kind="stable")
    return np.take_along_axis(positions, repair, 1)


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
