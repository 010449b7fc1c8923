"""The interface between operators and devices."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgrad.core.devices import HOST, defaults, device
from nbgrad.core.devices import device as Device
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.spec import Spec
from nbgrad.kernels.loop import Loop, Operand

type Launch = Callable[..., Any]


class Array:
    """What a back end sees of a tensor: the elements of ``_storage`` from ``_offset`` on."""

    __slots__ = ("_offset", "_spec", "_storage")
    _spec: Spec
    _storage: Any  # flat memory from `Backend.allocate`, with a size in `nbytes`
    _offset: int

    def _over(self, storage: Any) -> Any:
        """A new array like this one, over other memory."""
        array = object.__new__(type(self))
        array._spec, array._storage, array._offset = self._spec, storage, 0
        return array


class Extent(NamedTuple):
    """Stands in for the storage of a tensor that has a size but no values."""

    nbytes: int


class Call(NamedTuple):
    """How a launch is called.

    It takes ``argument_count`` arrays and numbers, whose layouts it trusts. It returns an array
    like ``prototype`` over new memory, or None if it has none and writes to an argument instead.
    When a `require` fails it returns what ``on_failure`` makes of the arguments. When what it
    would write overlaps what it reads, it does the same with ``on_overlap``, before any write.
    """

    argument_count: int
    prototype: Array | None
    on_failure: Launch | None = None
    on_overlap: Launch | None = None
    device: device = HOST


class Product(NamedTuple):
    """A batch of matrix products, as the loop ``result += left * right``.

    The shape is the batch, then rows, columns and depth. All operands have one dtype.
    """

    shape: tuple[int, ...]
    left: Operand
    right: Operand
    result: Operand

    @classmethod
    def unarranged(cls, shape: tuple[int, ...], operands: Sequence[Operand]) -> Product:
        """A batch of 1 x 1 matrices, which is summed along where the result has no stride."""
        padded = (each._replace(strides=(*each.strides, 0, 0, 0)) for each in operands)
        return cls((*shape, 1, 1, 1), *padded)

    @property
    def is_unarranged(self) -> bool:
        return self.shape[-3:] == (1, 1, 1)


class Backend(abc.ABC):
    """One type of device."""

    shares_host_memory = True  # whether `upload` and `download` may return what they are given
    widens_totals = True  # whether float32 scans and variances are worth working out in float64
    multiplies_narrow_floats = False  # whether `compile_product` takes float16 and bfloat16
    has_host_libraries = False  # whether its storage is an ndarray, which LAPACK and FFTs may use
    multiplies_windows = False  # whether it takes products that are `unarranged`

    def locate(self, requested: device) -> device:
        """The device that a name means. By default a type has just one, with no index."""
        if requested.index:
            raise RuntimeError(f"there is only one {requested.type} device, but got {requested}")
        return device(requested.type)

    @abc.abstractmethod
    def allocate(self, length: int, dtype: DType, where: device) -> Any:
        """Uninitialised storage for ``length`` elements."""

    @abc.abstractmethod
    def upload(self, values: np.ndarray[Any, Any], where: device) -> Any:
        """Storage that holds a flat host array, which the caller gives up."""

    @abc.abstractmethod
    def download(self, storage: Any) -> np.ndarray[Any, Any]:
        """The storage as a flat host array: the same memory if the host can see it."""

    def fetch(self, storage: Any, offset: int, length: int, dtype: DType) -> np.ndarray[Any, Any]:
        """`download` for a stretch of the storage, read as ``dtype``."""
        return np.ndarray(length, dtype.numpy, self.download(storage), offset * dtype.itemsize)

    @abc.abstractmethod
    def compile(self, loop: Loop, call: Call) -> Launch:
        """A function that runs the loop."""

    @abc.abstractmethod
    def argsort_rows(self, storage: Any, rows: int, length: int) -> Any:
        """Storage with the int64 indices that sort each row of a contiguous matrix."""

    def rank_rows(self, storage: Any, rows: int, length: int, start: int, stop: int) -> Any:
        """Storage with columns ``start`` to ``stop`` of a stable `argsort_rows` of integers.

        None has them cut from `argsort_rows`, which must then be stable.
        """
        return None

    def compile_product(self, product: Product, call: Call) -> Launch | None:
        """A function for the product, or None to have it run as an ordinary reduction."""
        return None


_backends: dict[str, Backend] = {}


def register_backend(device_type: str, backend: Backend) -> None:
    """Add a type of device, which ``device=`` arguments and `Tensor.to` then accept."""
    if not isinstance(backend, Backend):
        raise TypeError(f"a back end must be an instance of Backend, not {backend!r}")
    if device(device_type).index is not None:
        raise ValueError(f"a device type has no index, but got {device_type!r}")
    if device_type in _backends:
        raise RuntimeError(f"the device type {device_type!r} already has a back end")
    _backends[device_type] = backend


def backend_of(where: device) -> Backend:
    backend = _backends.get(where.type)
    if backend is None:
        raise RuntimeError(
            f"Expected one of {', '.join(_backends)} device type at start of device string: {where}"
        )
    return backend


def resolve_device(name: str | int | device | None) -> device:
    """The device that a ``device=`` argument means."""
    if name is None:
        name = defaults.blocks[-1] if defaults.blocks else defaults.chosen
    if name is HOST:
        return HOST
    requested = device(name)
    return backend_of(requested).locate(requested)


def get_default_device() -> device:
    """Where this thread's factories put tensors."""
    return resolve_device(None)


def set_default_device(device: Any) -> None:
    """Choose where this thread's factories put tensors. None restores the CPU."""
    found = resolve_device(HOST if device is None else device)
    defaults.chosen = found if found.index is None else Device(device)  # "cuda" follows set_device
