"""Extend a tensor's last dimensions, with a constant or with its own elements."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.core.dtypes import int32
from nbgrad.core.layout import as_ints
from nbgrad.core.spec import Spec
from nbgrad.graph.base import check_tensor
from nbgrad.primitives.padding import constant_pad
from nbgrad.primitives.stencils import MOST_UNROLLED, resample
from nbgrad.primitives.taps import Links, Taps, on_device

MODES = "constant", "reflect", "replicate", "circular"


def _extended(size: int, length: int, before: int, mode: str) -> Links:
    places = np.arange(length) - before
    if mode == "reflect":
        places = size - 1 - abs(size - 1 - abs(places))
    elif mode == "circular":  # what is cropped takes no part
        start = max(-before, 0)
        places = start + (places - start) % (min(size, length - before) - start)
    return Links(np.arange(length), places.clip(0, size - 1))


def _by_selection(x: Tensor, every: Sequence[Taps]) -> Tensor:
    for dim, taps in enumerate(every, x.ndim - len(every)):
        x = x.index_select(dim, on_device((taps,), int32, x.device))
    return x


@functools.lru_cache(maxsize=4096)
def _from_itself(x: Spec, margins: Any, mode: str) -> Callable[[Tensor], Tensor]:
    rank = len(margins)
    if rank not in (1, 2, 3) or x.ndim - rank not in (1, 2):
        raise NotImplementedError(
            f"pad(): mode {mode!r} pads 1 to 3 dimensions that follow 1 or 2 others, but got "
            f"{rank} to pad of shape {list(x.shape)}"
        )
    if 0 in x.shape[-rank - (mode != "circular") :]:
        raise RuntimeError(f"pad(): only the batch may be empty, but got shape {list(x.shape)}")
    every = []
    for size, (before, after) in zip(x.shape[-rank:], margins):
        kept = size + min(before, 0) + min(after, 0)
        most = {"reflect": size - 1, "circular": kept}.get(mode, max(before, after))
        if max(before, after) > most or size + before + after < (mode != "circular"):
            raise RuntimeError(
                f"pad(): padding {(before, after)} is too large for a dimension of size {size} in "
                f"mode {mode!r}"
            )
        every.append((_extended, size, size + before + after, before, mode))
    if mode == "replicate" and max(map(max, margins)) >= MOST_UNROLLED:
        return functools.partial(_by_selection, every=every)  # a gradient has many taps at an edge
    return lambda x, every=tuple(every): resample.call((x,), every)  # type: ignore[misc]


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    """Add so many elements before and after the last dimension, then the one before it, and so on.

    A negative number crops. ``mode`` may also be "reflect", "replicate" or "circular".

    >>> nbgrad.nn.functional.pad(nbgrad.tensor([[1, 2, 3]]), (2, -1), "reflect")
    tensor([[3, 2, 1, 2]])
    """
    check_tensor(input, "pad")
    amounts = as_ints(pad, "pad")
    if len(amounts) % 2 or len(amounts) > 2 * input._spec.ndim:
        raise RuntimeError(
            f"Padding length must be even, and at most twice the input's {input.ndim} dimensions, "
            f"but got {list(amounts)}"
        )
    margins = tuple(zip(amounts[-2::-2], amounts[::-2]))
    if mode == "constant":
        value = 0 if value is None else value.item() if isinstance(value, Tensor) else value
        return constant_pad.call((input, value), margins)
    if mode not in MODES:
        raise NotImplementedError(f"Unrecognised padding mode {mode!r}: use one of {MODES}")
    if value:
        raise RuntimeError(f"Padding mode {mode!r} doesn't take in value argument, but got {value}")
    return _from_itself(input._spec, margins, mode)(input)
