"""The ``memory_format`` and ``layout`` arguments."""

from __future__ import annotations

from typing import Any

from nbgrad.core.layout import Shape, Strides, contiguous_strides, strides_in_order


class _Constant:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"torch.{self.name}"

    def __reduce__(self) -> str:
        return self.name


class memory_format(_Constant):
    """An order of dimensions in memory."""


class layout(_Constant):
    """A way to store a tensor's elements."""


contiguous_format = memory_format("contiguous_format")
preserve_format = memory_format("preserve_format")
channels_last = memory_format("channels_last")
channels_last_3d = memory_format("channels_last_3d")
strided = layout("strided")

CHANNELS_LAST_RANKS = {channels_last: 4, channels_last_3d: 5}


def strides_in_format(shape: Shape, format: Any) -> Strides:
    if format is contiguous_format:
        return contiguous_strides(shape)
    if not isinstance(format, memory_format):
        raise TypeError(f"memory_format must be a memory format, not {format!r}")
    if format is preserve_format:
        raise RuntimeError("preserve_format needs a tensor whose format it can keep")
    rank = CHANNELS_LAST_RANKS[format]
    if len(shape) != rank:
        raise RuntimeError(
            f"required rank {rank} tensor to use {format.name} format, got shape {list(shape)}"
        )
    return strides_in_order(shape, (1, *range(rank - 1, 1, -1), 0))
