"""PyTorch's typed constructors, such as ``FloatTensor``, and the names that `Tensor.type` uses."""

from typing import Any

from nbgrad.core import dtypes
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
    """Makes tensors of one dtype and type of device, and recognises them in ``isinstance``."""

    def __init__(self, dtype: dtypes.dtype, device_type: str = "cpu") -> None:
        self.dtype, self.device_type = dtype, device_type

    def __call__(self, *args: Any) -> Any:
        return construct(self.dtype, args, self.device_type).to(self.dtype)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, AnyTensor) and type_(value) == repr(self)

    def __repr__(self) -> str:
        place = "" if self.device_type == "cpu" else f"{self.device_type}."
        return f"torch.{place}{_PREFIXES[self.dtype]}Tensor"


def type_(self: Any, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The name of the tensor's type, or with a dtype or such a name, the tensor converted."""
    if dtype is None:
        return repr(TensorType(self.dtype, self.device.type))
    if isinstance(dtype, (str, TensorType)):
        known = (TensorType(each, on) for each in _PREFIXES for on in ("cpu", "cuda"))
        named = next((each for each in known if repr(each) == str(dtype)), None)
        if named is None:
            raise ValueError(f"invalid type: {dtype!r}")
        stays = named.device_type == self.device.type
        return self.to(None if stays else named.device_type, named.dtype, non_blocking)
    return self.to(dtype=dtype, non_blocking=non_blocking)


def new(self: Any, *args: Any, device: Any = None) -> Any:
    """A tensor of this one's dtype and device, from sizes or from data."""
    return construct(self.dtype, args, self.device if device is None else device)
