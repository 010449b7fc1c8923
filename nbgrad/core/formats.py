"""The ``memory_format`` and ``layout`` arguments."""

from collections.abc import Sequence
from typing import Any

from nbgrad.core.devices import device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.layout import Shape, Strides, contiguous_strides, same_addresses, strides_in_order
from nbgrad.core.spec import Spec, spec_of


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
sparse_coo = layout("sparse_coo")
sparse_csr, sparse_csc = layout("sparse_csr"), layout("sparse_csc")
sparse_bsr, sparse_bsc = layout("sparse_bsr"), layout("sparse_bsc")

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


def is_in_format(spec: Spec, format: Any) -> bool:
    if format in CHANNELS_LAST_RANKS and spec.ndim != CHANNELS_LAST_RANKS[format]:
        return False
    return same_addresses(spec.shape, spec.strides, strides_in_format(spec.shape, format))


def shared_format(specs: Sequence[Spec]) -> memory_format:
    """Channels-last if all the specs clearly are, and otherwise contiguous."""
    for format in CHANNELS_LAST_RANKS:
        if specs and all(is_in_format(spec, format) and not spec.contiguous for spec in specs):
            return format
    return contiguous_format


def spec_like(spec: Spec, dtype: DType | None, where: device | None, format: Any) -> Spec:
    """The spec of a new tensor modelled on another."""
    if format is None or format is preserve_format:
        return spec.fresh(dtype, where)
    strides = strides_in_format(spec.shape, format)
    return spec_of(spec.shape, strides, dtype or spec.dtype, where or spec.device)
