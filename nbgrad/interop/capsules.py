"""DLPack's capsules, to and from NumPy arrays that only describe memory.

A capsule's deleter may be called from any thread, during an exception or at exit, which Python code
cannot serve. So NumPy makes and consumes every capsule, and the fields that it would refuse are
changed around it. It never reads the elements, so they may be on a GPU.
"""

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from nbgrad.core.dtypes import BY_NAME, bfloat16
from nbgrad.core.dtypes import dtype as DType
from nbgrad.ops.host import NDArray

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13  # types of device
VERSION = (1, 0)
_UNSIGNED, _BFLOAT = 1, 4
_KINDS = {0: "int", _UNSIGNED: "uint", 2: "float", _BFLOAT: "bfloat", 5: "complex", 6: "bool"}
_IS_COPIED = 2
_VERSIONED, _UNVERSIONED = b"dltensor_versioned", b"dltensor"

type Place = tuple[int, int]  # a type of device and an index


class _Fields(ctypes.Structure):
    """The start of a ``DLTensor``, and so of a ``DLManagedTensor``."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


class _Versioned(ctypes.Structure):
    """The start of a ``DLManagedTensorVersioned``."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("fields", _Fields),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: Any) -> tuple[_Fields, _Versioned | None]:
    if _is_named(capsule, _UNVERSIONED):
        return _Fields.from_address(_pointer(capsule, _UNVERSIONED)), None
    if not _is_named(capsule, _VERSIONED):
        raise RuntimeError(
            "from_dlpack received an invalid capsule: it is not DLPack's, or has been consumed"
        )
    header = _Versioned.from_address(_pointer(capsule, _VERSIONED))
    if header.major != VERSION[0]:
        raise BufferError(f"cannot read DLPack {header.major}.{header.minor}, only {VERSION[0]}.x")
    return header.fields, header


def described(interface: dict[str, Any], owner: object) -> NDArray:
    """An array with this ``__array_interface__``, which keeps ``owner`` alive."""
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def pack(array: NDArray, dtype: DType, place: Place, max_version: Any, is_copied: bool) -> Any:
    capsule = array.__dlpack__(max_version=max_version)
    fields, header = _opened(capsule)
    fields.device_type, fields.device_id = place
    if dtype is bfloat16:
        fields.code = _BFLOAT
    if is_copied and header is not None:
        header.flags |= _IS_COPIED
    return capsule


class _Producer(NamedTuple):
    capsule: Any

    def __dlpack__(self, **request: Any) -> Any:
        return self.capsule


class Contents(NamedTuple):
    array: NDArray  # which owns the memory. It has bfloat16 as uint16.
    dtype: DType
    place: Place
    is_versioned: bool  # without which it cannot say whether the memory may be written


def unpack(capsule: Any) -> Contents:
    """Consume a capsule. One that is refused is left as it was."""
    fields, header = _opened(capsule)
    kind, index, code = fields.device_type, fields.device_id, fields.code
    if kind not in (CPU, CUDA, PINNED, MANAGED):
        raise BufferError(f"DLPack's device type {kind} is neither the CPU nor CUDA")
    dtype = _dtype(fields)
    fields.device_type, fields.code = CPU, _UNSIGNED if dtype is bfloat16 else code
    try:
        array = np.from_dlpack(_Producer(capsule))
    finally:
        fields.device_type, fields.code = kind, code
    return Contents(array, dtype, (kind, index), header is not None)


def _dtype(fields: _Fields) -> DType:
    kind = _KINDS.get(fields.code, f"code {fields.code}, bits ")
    name = "bool" if (kind, fields.bits) == ("bool", 8) else f"{kind}{fields.bits}"
    if name not in BY_NAME or fields.lanes != 1:
        lanes = f" in {fields.lanes} lanes" if fields.lanes != 1 else ""
        raise BufferError(
            f"no tensor has DLPack's type {name}{lanes}. The supported types are: "
            f"{', '.join(BY_NAME)}"
        )
    return BY_NAME[name]
