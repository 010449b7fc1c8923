"""The element types, and the default one."""

from typing import Any

import numpy as np

# Kinds, in the order in which they win a promotion.
BOOLEAN, INTEGER, FLOATING, COMPLEX = range(4)

BY_NAME: dict[str, dtype] = {}


class dtype:
    """The type of a tensor's elements. Each is a singleton, so compare them with ``is``."""

    __slots__ = ("is_complex", "is_floating_point", "itemsize", "kind", "name", "numpy")

    def __init__(self, name: str, kind: int, stored_as: str | None = None) -> None:
        self.name = name
        self.kind = kind
        self.numpy: np.dtype[Any] = np.dtype(stored_as or name)
        self.itemsize = self.numpy.itemsize
        self.is_floating_point = kind == FLOATING
        self.is_complex = kind == COMPLEX
        BY_NAME[name] = self

    @property
    def is_signed(self) -> bool:
        return self is not uint8 and self is not bool_

    @property
    def computed_as(self) -> dtype:
        """The type that arithmetic runs in: the 16-bit floats are only a way to store."""
        return float32 if self is float16 or self is bfloat16 else self

    @property
    def __numpy_dtype__(self) -> np.dtype[Any]:
        if self is bfloat16:
            raise TypeError("NumPy has no bfloat16")
        return self.numpy

    def to_real(self) -> dtype:
        return {complex64: float32, complex128: float64}.get(self, self)

    def to_complex(self) -> dtype:
        return complex128 if self.to_real() is float64 else complex64

    def __repr__(self) -> str:
        # PyTorch's spelling, which evaluates under `import nbgrad as torch` and which
        # programs parse.
        return f"torch.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _named(name: str) -> dtype:
    return BY_NAME[name]


bool_ = dtype("bool", BOOLEAN)
uint8 = dtype("uint8", INTEGER)
int8 = dtype("int8", INTEGER)
int16 = dtype("int16", INTEGER)
int32 = dtype("int32", INTEGER)
int64 = dtype("int64", INTEGER)
float16 = dtype("float16", FLOATING)
bfloat16 = dtype("bfloat16", FLOATING, stored_as="uint16")
float32 = dtype("float32", FLOATING)
float64 = dtype("float64", FLOATING)
complex64 = dtype("complex64", COMPLEX)
complex128 = dtype("complex128", COMPLEX)

FROM_NUMPY = {each.numpy: each for each in BY_NAME.values() if each is not bfloat16}

# How a Python number reaches a kernel, before it is cast to the operator's type.
OF_NUMBER: dict[type, dtype] = {bool: bool_, int: int64, float: float64, complex: complex128}

_default = float32


def get_default_dtype() -> dtype:
    """The dtype of tensors made from Python floats."""
    return _default


def change_default(new: dtype) -> None:
    global _default
    if not isinstance(new, dtype) or not new.is_floating_point:
        raise TypeError(f"only floating-point types are supported as the default type, got {new!r}")
    _default = new


def default_of_kind(kind: int) -> dtype:
    """The dtype that a Python number of this kind becomes."""
    return (bool_, int64, _default, _default.to_complex())[kind]


def as_dtype(value: object) -> dtype:
    """Check a ``dtype=`` argument. Python's number types stand for their widest dtypes."""
    if isinstance(value, dtype):
        return value
    if isinstance(value, type) and value in OF_NUMBER:
        return OF_NUMBER[value]
    raise TypeError(f"dtype must be an nbgrad dtype such as nbgrad.float32, not {value!r}")


class finfo:
    """The limits of a floating-point or complex dtype."""

    def __init__(self, type: dtype | None = None) -> None:
        real = as_dtype(_default if type is None else type).to_real()
        if not real.is_floating_point:
            raise TypeError(f"finfo() requires a floating point input type, got {real}: use iinfo")
        limits = np.finfo(float32.numpy if real is bfloat16 else real.numpy)
        self.dtype = real.name
        self.bits = 8 * real.itemsize
        self.eps = 2.0**-7 if real is bfloat16 else float(limits.eps)
        self.max = (2 - self.eps) * 2.0 ** (limits.maxexp - 1)
        self.min = -self.max
        self.tiny = self.smallest_normal = float(limits.tiny)
        self.resolution = 0.01 if real is bfloat16 else 10.0 ** -int(limits.precision)

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, eps={self.eps:g}, dtype={self.dtype})"


class iinfo:
    """The limits of an integer dtype."""

    def __init__(self, type: dtype) -> None:
        type = as_dtype(type)
        if type.kind != INTEGER:
            raise TypeError(f"iinfo() requires an integer input type, got {type}: use finfo")
        limits = np.iinfo(type.numpy)
        self.dtype, self.bits, self.min, self.max = type.name, limits.bits, limits.min, limits.max

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"
