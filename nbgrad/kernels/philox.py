"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): random bits as a function of a counter.

With no state to carry from one element to the next, any thread or device draws the same numbers.
"""

from nbgrad.kernels.expr import Expr

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10
_LOW = 0xFFFFFFFF


def _halves(word: Expr) -> tuple[Expr, Expr]:
    return word & _LOW, word.shift_unsigned(32)


def random_words(seed: Expr, stream: Expr, position: Expr) -> tuple[Expr, Expr]:
    """128 random bits, as two int64."""
    # Each 32-bit word sits in an int64, whose top half is cleared only where that matters.
    a, b, c, d = (*_halves(position), *_halves(stream))
    keys = _halves(seed)
    for _ in range(_ROUNDS):
        first, second = (a & _LOW) * _MULTIPLIERS[0], (c & _LOW) * _MULTIPLIERS[1]
        a, b = second.shift_unsigned(32) ^ b ^ keys[0], second
        c, d = first.shift_unsigned(32) ^ d ^ keys[1], first
        keys = keys[0] + _KEY_STEPS[0], keys[1] + _KEY_STEPS[1]
    return (a & _LOW) | (b << 32), (c & _LOW) | (d << 32)
