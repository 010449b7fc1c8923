"""PyTorch's typed constructors, such as ``FloatTensor``, and the names that `Tensor.type` uses."""

from __future__ import annotations

from typing import Any

from nbgrad.core import dtypes
from nbgrad.core.devices import HOST
from nbgrad.core.layout import Size
from nbgrad.graph.base import AnyTensor
from nbgrad.ops import creation

_PREFIXES = {
    dtypes.bool_: "Bool",
    dtypes.uint8: "Byte",
    dtypes.int8: "Char",
    dtypes.int16: "Short",
    dtypes.int32: "Int",
    dtypes.int64: "Long",
    dtypes.float16: "Half",
    dtypes.bfloat16: "BFloat16",
    dtypes.float32: "Float",
    dtypes.float64: "Double",
    dtypes.complex64: "ComplexFloat",
    dtypes.complex128: "ComplexDouble",
}


def construct(dtype: dtypes.dtype, args: tuple[Any, ...], device: Any = None) -> Any:
    """Ints are sizes, a tensor is shared, and anything else is data."""
    if len(args) == 1 and isinstance(args[0], AnyTensor):
        return args[0].to(device)[...]
    if len(args) == 1 and not isinstance(args[0], (int, Size)):
        return creation.tensor(args[0], dtype=dtype, device=device)
    return creation.empty(*args or (0,), dtype=dtype, device=device)


class TensorType:
    """Makes CPU tensors of one dtype, and recognises them in ``isinstance``."""

    def __init__(self, dtype: dtypes.dtype) -> None:
        self.dtype = dtype

    def __call__(self, *args: Any) -> Any:
        return construct(self.dtype, args, HOST).to(self.dtype)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, AnyTensor) and (value._spec.dtype, value._spec.device) == (
            self.dtype,
            HOST,
        )

    def __repr__(self) -> str:
        return f"torch.{_PREFIXES[self.dtype]}Tensor"


def type_(self: Any, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The name of the tensor's type, or with a dtype or such a name, the tensor converted."""
    if dtype is None:
        place = "" if self.device is HOST else f"{self.device.type}."
        return f"torch.{place}{_PREFIXES[self.dtype]}Tensor"
    if isinstance(dtype, (str, TensorType)):
        named = {repr(TensorType(each)): each for each in _PREFIXES}
        if str(dtype) not in named:
            raise ValueError(f"invalid type: {dtype!r}")
        return self.to(HOST, named[str(dtype)], non_blocking)
    return self.to(dtype=dtype, non_blocking=non_blocking)
