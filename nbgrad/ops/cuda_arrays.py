"""``__cuda_array_interface__``, by which Numba, CuPy and PyTorch share a GPU's memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.backends import resolve_device
from nbgrad.backends.cuda.discovery import available_gpus, gpu_at
from nbgrad.core import layout
from nbgrad.core.dtypes import bfloat16
from nbgrad.core.spec import BATCHED, READONLY, SPARSE, spec_of
from nbgrad.graph.base import allocate, make
from nbgrad.graph.capture import interrupt
from nbgrad.graph.mutation import refreshed
from nbgrad.ops import host

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_BFLOAT16 = "<V2"  # as PyTorch spells it


def interface_of(self: Tensor) -> dict[str, Any]:
    """The tensor's memory, described for another library."""
    spec = refreshed(self)._spec
    if spec.device.type != "cuda" or spec.flags & (SPARSE | BATCHED):
        raise AttributeError(
            "Can't get __cuda_array_interface__ on a tensor that is sparse, inside vmap or not on "
            f"CUDA (it is on {spec.device})"
        )
    host.check_shareable(self, "get __cuda_array_interface__", "")
    strides = tuple(stride * spec.dtype.itemsize for stride in spec.strides)
    return {
        "version": 3,
        "shape": spec.shape,
        "strides": None if spec.contiguous else strides,
        "typestr": _BFLOAT16 if spec.dtype is bfloat16 else spec.dtype.numpy.str,
        "data": (host.data_ptr(self), bool(spec.flags & READONLY)),
        "stream": gpu_at(spec.device).handles.stream or None,
    }


def from_interface(array: Any) -> Tensor:
    """A tensor over the memory of another library's array, which it keeps alive."""
    interrupt("it shares the memory of a CUDA array")
    return from_description(array.__cuda_array_interface__, array)


def from_description(interface: dict[str, Any], owner: object) -> Tensor:
    if interface.get("mask") is not None:
        raise NotImplementedError("a CUDA array with a mask cannot be a tensor")
    name, shape = interface["typestr"], layout.as_ints(interface["shape"], "shape")
    dtype = bfloat16 if name == _BFLOAT16 else host.dtype_of(np.dtype(name))
    (address, is_read_only), size = interface["data"], dtype.itemsize
    if not np.dtype(name).isnative or address % size:
        raise ValueError(f"the CUDA array ({name} at {address:#x}) is byte-swapped or unaligned")
    strides = interface.get("strides") and host.element_strides(shape, interface["strides"], size)
    spec = spec_of(shape, strides or None, dtype, resolve_device("cuda"))
    if not spec.numel:
        return allocate(spec)
    gpu = next((gpu for gpu in available_gpus() if gpu.owns(address, spec.span * size)), None)
    if gpu is None:
        raise ValueError(f"the CUDA array at {address:#x} is not in the memory of any GPU")
    stream = interface.get("stream")
    if stream == 0:
        raise ValueError("a CUDA array's stream cannot be 0: the default stream is 1")
    if stream is not None:
        gpu.follow(stream)
    spec = spec_of(shape, spec.strides, dtype, gpu.where, READONLY if is_read_only else 0)
    return make(spec, gpu.heap.borrow(address, spec.span * size, dtype.numpy, owner))
