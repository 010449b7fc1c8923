"""DLPack, by which array libraries share memory on the CPU and on GPUs."""

from __future__ import annotations

from types import CapsuleType
from typing import TYPE_CHECKING, Any

from nbgrad.backends import resolve_device
from nbgrad.backends.cuda.discovery import gpu_at
from nbgrad.core.devices import HOST
from nbgrad.core.devices import device as Device
from nbgrad.core.dtypes import bfloat16
from nbgrad.core.spec import BATCHED, CONJ, NEG, READONLY, SPARSE, ZERO
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.capture import interrupt
from nbgrad.interop import capsules
from nbgrad.interop.capsules import CPU, CUDA, MANAGED, PINNED, Place
from nbgrad.ops import cuda_arrays, host

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

_UNORDERED, _DEFAULT_STREAM = -1, 1


def device_of(self: Tensor) -> Place:
    """The tensor's device, as DLPack numbers it."""
    where = self._spec.device
    if where.type not in ("cpu", "cuda"):
        raise BufferError(f"DLPack has no device type for {where}: use .cpu() first")
    return CPU if where is HOST else CUDA, where.index or 0


def _device_at(place: Place) -> Device:
    kind, index = place
    if kind in (CPU, PINNED):
        return HOST
    if kind in (CUDA, MANAGED):
        return resolve_device(Device("cuda", index))
    raise BufferError(f"DLPack's device type {int(kind)} is neither the CPU nor CUDA")


def _check_stream(stream: Any, where: Device) -> None:
    if stream is not None and type(stream) is not int:
        raise TypeError(f"stream must be an int or None, not {type(stream).__name__}")
    if stream not in (None, _UNORDERED) and (where is HOST or stream < _DEFAULT_STREAM):
        raise ValueError(f"{where} has no stream {stream}. None means the default.")


def _check_strided(tensor: Tensor) -> None:
    if tensor._spec.flags & (SPARSE | BATCHED) or tensor.is_meta:
        raise BufferError("Can't export a tensor that is sparse, inside vmap or on the meta device")


def export(
    self: Tensor,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: Place | None = None,
    copy: bool | None = None,
) -> Any:
    """A capsule over the tensor's memory. Work queued on ``stream`` from now on sees its values."""
    _check_strided(self)
    where = self._spec.device if dl_device is None else _device_at(dl_device)
    _check_stream(stream, where)
    is_moved = where is not self._spec.device
    if is_moved and copy is False:
        raise BufferError(f"cannot export a tensor on {self.device} to {where} with copy=False")
    interrupt("it shares a tensor's memory by DLPack")
    tensor = self.to(where, copy=True) if copy or is_moved else self
    host.check_shareable(tensor, "export", "", BufferError)
    spec, place = tensor._spec, device_of(tensor)
    interface = {
        "version": 3,
        "shape": spec.shape,
        "strides": None
        if spec.contiguous
        else tuple(stride * spec.dtype.itemsize for stride in spec.strides),
        "typestr": spec.dtype.numpy.str,
        "data": (host.data_ptr(tensor), bool(spec.flags & READONLY)),
    }
    array = capsules.described(interface, tensor._storage)
    capsule = capsules.pack(array, spec.dtype, place, max_version, tensor is not self)
    if where is not HOST and stream != _UNORDERED:
        gpu_at(where).lead(stream or _DEFAULT_STREAM)
    return capsule


def to_dlpack(tensor: Tensor) -> Any:
    """A capsule over the tensor's memory, for a consumer that does not call ``__dlpack__``."""
    check_tensor(tensor, "to_dlpack", "tensor")
    return export(tensor)


def from_dlpack(ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor over the memory of another library's array, or of a capsule.

    It is a copy with ``copy=True``, on another ``device``, or if the strides are negative. With
    ``copy=False`` the last two raise.

    >>> import numpy as np
    >>> array = np.zeros(2)
    >>> _ = nbgrad.from_dlpack(array).add_(1)
    >>> array
    array([1., 1.])
    """
    where = None if device is None else resolve_device(device)
    interrupt("it shares another library's memory by DLPack")
    if isinstance(ext_tensor, AnyTensor):  # which can share its version counter too
        _check_strided(ext_tensor)
        hidden = ext_tensor._spec.flags & (CONJ | NEG | ZERO)
        tensor = ext_tensor.clone() if copy and hidden else ext_tensor
        host.check_shareable(tensor, "export", "", BufferError)
        tensor = tensor.detach()
    else:
        tensor = _imported(_contents_of(ext_tensor), may_copy=copy is not False)
    if copy is False and where not in (None, tensor.device):
        raise ValueError(f"cannot move an array from {tensor.device} to {where} with copy=False")
    return tensor.to(where, copy=bool(copy))


def _contents_of(source: Any) -> capsules.Contents:
    if isinstance(source, CapsuleType):
        contents = capsules.unpack(source)
        if contents.is_versioned:
            return contents
        # An array that cannot say is taken for read-only, as JAX's are. A capsule made by hand is
        # taken for writable, as PyTorch does.
        interface = contents.array.__array_interface__
        interface["data"] = interface["data"][0], False
        return contents._replace(array=capsules.described(interface, contents.array))
    if not hasattr(source, "__dlpack__"):
        raise TypeError(
            f"from_dlpack() takes a capsule or what has __dlpack__, not {type(source).__name__}"
        )
    where = _device_at(source.__dlpack_device__())
    order = {} if where is HOST else {"stream": gpu_at(where).handles.stream or _DEFAULT_STREAM}
    try:
        capsule = source.__dlpack__(max_version=capsules.VERSION, **order)
    except TypeError:  # the protocol's way to find a producer from before version 1
        capsule = source.__dlpack__(**order)
    return capsules.unpack(capsule)


def _imported(contents: capsules.Contents, may_copy: bool) -> Tensor:
    array, where = contents.array, _device_at(contents.place)
    if contents.dtype is bfloat16:
        array = array.view("int16")
    if where is HOST:
        tensor = host.shared_or_copied(array) if may_copy else host.from_numpy(array)
    else:
        tensor = cuda_arrays.from_description(array.__array_interface__, array).to(where)
    return tensor.view(bfloat16) if contents.dtype is bfloat16 else tensor
