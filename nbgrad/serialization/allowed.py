"""All that a pickle from ``torch.save`` may name, and what stands in for each here."""

import dataclasses
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.core import dtypes, formats
from nbgrad.core.devices import device
from nbgrad.core.layout import Size
from nbgrad.core.spec import CONJ, NEG
from nbgrad.graph.base import allocate
from nbgrad.nn.parameter import Parameter
from nbgrad.serialization.errors import BadFile, naturals, require
from nbgrad.serialization.sparse import SparseLimit, require_indices
from nbgrad.serialization.structure import ARRAY_TYPE, FACTORIES, LAYOUTS
from nbgrad.serialization.tensors import META, Record, checked_spec
from nbgrad.serialization.unpickling import Internal, as_key, as_tuple, as_value, typed
from nbgrad.sparse.construction import sparse_compressed_tensor, sparse_coo_tensor

_STORAGE_TYPES = {
    "torch.BoolStorage": dtypes.bool_,
    "torch.ByteStorage": dtypes.uint8,
    "torch.CharStorage": dtypes.int8,
    "torch.ShortStorage": dtypes.int16,
    "torch.IntStorage": dtypes.int32,
    "torch.LongStorage": dtypes.int64,
    "torch.HalfStorage": dtypes.float16,
    "torch.BFloat16Storage": dtypes.bfloat16,
    "torch.FloatStorage": dtypes.float32,
    "torch.DoubleStorage": dtypes.float64,
    "torch.ComplexFloatStorage": dtypes.complex64,
    "torch.ComplexDoubleStorage": dtypes.complex128,
    "torch.storage.UntypedStorage": dtypes.uint8,
}
_DTYPES = {f"torch.{name}": dtype for name, dtype in dtypes.BY_NAME.items()}
_OTHER_DTYPE = re.compile(r"torch\.(u?int|float|complex|bits|qu?int|QU?Int)\d\w*")
_LAYOUTS = {str(each): each for each in LAYOUTS.values()}
_FACTORIES = {f"{cls.__module__}.{name}": cls for name, cls in FACTORIES.items()}
_TENSOR_CLASSES = {"torch.Tensor": Tensor, "torch.nn.parameter.Parameter": Parameter}
# Protocol 2 spells names as Python 2 did, and NumPy 2 moved its own.
_RENAMED = {
    "__builtin__.long": "builtins.int",
    "numpy.core.multiarray._reconstruct": "numpy._core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar": "numpy._core.multiarray.scalar",
    "numpy.core.numeric._frombuffer": "numpy._core.numeric._frombuffer",
}


@dataclasses.dataclass(frozen=True)
class _Name(Internal):
    description: str


@dataclasses.dataclass(frozen=True)
class Storage(Internal):
    key: str
    dtype: dtypes.dtype
    device: device
    nbytes: int
    description = "a storage"


@dataclasses.dataclass
class _ArrayDtype(Internal):
    dtype: np.dtype[Any]
    description = "a NumPy dtype"


def _name(value: Any, what: str) -> str:
    return typed(value, what, _Name).description


def _size(sizes: Any) -> Size:
    return Size(naturals(list(typed(sizes, "a size", tuple, list, Size)), "a size"))


def _device(kind: Any, index: Any = None) -> device:
    return device(typed(kind, "a device", str), typed(index, "its index", int, type(None)))


def _ordered_dict(pairs: Any = ()) -> OrderedDict[Any, Any]:
    """Python 2 passes the items, and Python 3 sets them afterwards."""
    items = (typed(pair, "an item", list, tuple) for pair in typed(pairs, "items", list, tuple))
    return OrderedDict((as_key(key), value) for key, value in items)


def _defaultdict(factory: Any = None) -> defaultdict[Any, Any]:
    return defaultdict(None if factory is None else _FACTORIES[_name(factory, "a default")])


def _latin1(text: Any, encoding: Any) -> bytes:
    require(typed(encoding, "an encoding", str) == "latin1", "bytes must be spelled in Latin-1")
    return typed(text, "bytes", str).encode("latin-1")


def _array_dtype(code: Any, align: Any, copy: Any) -> _ArrayDtype:
    if not ARRAY_TYPE.fullmatch(typed(code, "a NumPy dtype", str)):
        raise BadFile(f"it holds NumPy data of the type {code[:20]!r}, and only numbers are loaded")
    return _ArrayDtype(np.dtype(code))


def _array(data: Any, dtype: Any, shape: Any, order: Any) -> np.ndarray[Any, Any]:
    data, shape = typed(data, "an array's values", bytes, bytearray), _size(shape)
    flat = np.frombuffer(data, typed(dtype, "an array's dtype", _ArrayDtype).dtype)
    return flat.reshape(shape, order=typed(order, "an array's order", str)).copy("K")


_PLAIN: dict[str, Callable[..., Any]] = {
    "builtins.bytearray": lambda data=b"": bytearray(typed(data, "a bytearray", bytes)),
    "builtins.bytes": lambda: b"",
    "builtins.complex": lambda *parts: complex(*(typed(x, "a part", float) for x in parts)),
    "builtins.frozenset": lambda items: frozenset(map(as_key, typed(items, "a set", list))),
    "builtins.set": lambda items: set(map(as_key, typed(items, "a set", list))),
    "_codecs.encode": _latin1,
    "collections.Counter": lambda counts: Counter(typed(counts, "a Counter", dict)),
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": _defaultdict,
    "numpy.dtype": _array_dtype,
    "numpy._core.multiarray._reconstruct": lambda cls, shape, code: np.empty(0),  # then its state
    "numpy._core.multiarray.scalar": lambda dtype, data: _array(data, dtype, (), "C")[()],
    "numpy._core.numeric._frombuffer": _array,
    "torch.Size": _size,
    "torch.device": _device,
    "torch.serialization._get_layout": lambda name: _LAYOUTS[typed(name, "a layout", str)],
    "torch.torch_version.TorchVersion": lambda text: typed(text, "a version", str),
}


def _with_attributes(tensor: Tensor, state: Any) -> Tensor:
    """Private attributes were another library's, and none may hide a method."""
    attributes = state[0] if type(state) is tuple else state  # the second part has the slots
    if attributes is not None:
        for name, value in typed(attributes, "a tensor's attributes", dict).items():
            if not typed(name, "a name", str).startswith("_") and not hasattr(Tensor, name):
                vars(tensor)[name] = value
    return tensor


def _parameter(data: Any, requires_grad: Any, hooks: Any, state: Any = None) -> Tensor:
    data = typed(data, "a parameter's data", Tensor)
    return _with_attributes(Parameter(data, typed(requires_grad, "requires_grad", bool)), state)


def _meta_tensor(dtype: Any, shape: Any, strides: Any, requires_grad: Any) -> Tensor:
    dtype = typed(dtype, "a dtype", dtypes.dtype)
    spec = checked_spec(tuple(_size(shape)), tuple(_size(strides)), dtype, META)
    return allocate(spec).requires_grad_(typed(requires_grad, "requires_grad", bool))


class Allowed:
    """A pickle's vocabulary for a rehearsal, which checks it and notes what it needs.

    Given the tensors for the `records` of that rehearsal, it builds the real thing.
    """

    def __init__(self, file_size: int, tensors: list[Tensor] | None = None) -> None:
        self.sparse_limit = SparseLimit(file_size)
        self.tensors = None if tensors is None else iter(tensors)
        self.storages: dict[str, Storage] = {}
        self.records: list[Record] = []
        self.rebuilders: dict[str, Callable[..., Tensor]] = {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor_of_dtype,
            "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
            "torch._utils._rebuild_sparse_tensor": self._sparse,
        }
        self.functions = {
            **_PLAIN,
            **self.rebuilders,
            "torch._utils._rebuild_parameter": _parameter,
            "torch._utils._rebuild_parameter_with_state": _parameter,
            "torch._tensor._rebuild_from_type_v2": self._of_class,
        }

    def named(self, module: str, name: str) -> Any:
        path = _RENAMED.get(f"{module}.{name}") or (
            f"{'builtins' if module == '__builtin__' else module}.{name}"
        )
        if path in _DTYPES:
            return _DTYPES[path]
        tables = self.functions, _STORAGE_TYPES, _FACTORIES, _TENSOR_CLASSES, ("numpy.ndarray",)
        if any(path in table for table in tables):
            return _Name(path)
        if _OTHER_DTYPE.fullmatch(path) or path == "torch._utils._rebuild_qtensor":
            raise BadFile(f"it has a dtype which nbgrad does not have ({path})")
        raise BadFile(
            f"its pickle names {path!r}, which is not allowed, because loading never runs a file's "
            "code. Where it was written, save only tensors and plain values: use state_dict() for "
            "a module or an optimizer."
        )

    def called(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        return self.functions[_name(function, "what is called")](*arguments)

    def persistent(self, key: Any) -> Storage:
        kind, cls, name, location, length, *view = as_tuple(key, "a persistent id")
        require(typed(kind, "its kind", str) == "storage", "a persistent id is not a storage")
        require(all(each is None for each in view), "a storage is a view of another")
        dtype = _STORAGE_TYPES[_name(cls, "a storage's type")]
        (length,) = naturals([length], "a storage's length")
        name = typed(name, "a storage's key", str)
        storage = Storage(name, dtype, _device(location), length * dtype.itemsize)
        first = self.storages.setdefault(name, storage)
        # Only an empty one can be saved under several dtypes.
        require(first == storage or first.nbytes == length == 0, "a storage has two descriptions")
        return storage

    def set_state(self, target: Any, state: Any) -> None:
        if type(target) is _ArrayDtype:
            order = typed(as_tuple(state, "a dtype's state")[1], "a byte order", str)
            target.dtype = target.dtype.newbyteorder(order)
        elif type(target) is np.ndarray:
            _, shape, dtype, is_fortran, data = as_tuple(state, "an array's state")
            made = _array(data, dtype, shape, "F" if is_fortran is True else "C")
            checked: Any = 1, made.shape, made.dtype, is_fortran is True, bytes(data)
            target.__setstate__(checked)
        else:
            typed(target, "what is given a state", OrderedDict)
            names = typed(state, "a state dict's attributes", dict).keys()
            require(names <= {"_metadata"}, "an OrderedDict has attributes besides _metadata")
            vars(target).update(state)

    def _tensor(
        self,
        storage: Any,
        offset: Any,
        shape: Any,
        strides: Any,
        requires_grad: Any = False,
        hooks: Any = None,
        marks: Any = None,
    ) -> Tensor:
        if self.tensors is not None:
            return next(self.tensors)
        storage = typed(storage, "a tensor's storage", Storage)
        marks = {} if marks is None else typed(marks, "a tensor's metadata", dict)
        flags = sum(
            {"conj": CONJ, "neg": NEG}[typed(name, "a flag", str)] * typed(is_set, name, bool)
            for name, is_set in marks.items()
        )
        shape, strides = tuple(_size(shape)), tuple(_size(strides))
        spec = checked_spec(shape, strides, storage.dtype, storage.device, flags)
        (offset,) = naturals([offset], "an offset")
        offset = offset if spec.numel else 0  # that of an empty view may be past the end
        record = Record(spec, storage.key, offset, typed(requires_grad, "requires_grad", bool))
        self.records.append(record.checked(storage.nbytes))
        return allocate(spec.fresh(device=META))

    def _tensor_of_dtype(self, storage: Any, *arguments: Any) -> Tensor:
        offset, shape, strides, requires_grad, hooks, dtype, *marks = arguments
        dtype = typed(dtype, "a dtype", dtypes.dtype)
        storage = dataclasses.replace(typed(storage, "a storage", Storage), dtype=dtype)
        require(storage.nbytes % dtype.itemsize == 0, f"a storage does not divide into {dtype}")
        return self._tensor(storage, offset, shape, strides, requires_grad, hooks, *marks)

    def _of_class(self, function: Any, cls: Any, arguments: Any, state: Any) -> Tensor:
        rebuild = self.rebuilders[_name(function, "what builds a tensor")]
        tensor = rebuild(*as_tuple(arguments, "its arguments"))
        if _TENSOR_CLASSES[_name(cls, "a tensor's class")] is Parameter:
            tensor = Parameter(tensor, tensor.requires_grad)
        return _with_attributes(tensor, as_value(state))

    def _sparse(self, layout: Any, parts: Any) -> Tensor:
        count = 1 if typed(layout, "a layout", formats.layout) is formats.sparse_coo else 2
        parts = as_tuple(parts, "a sparse tensor's parts")
        *indices, values = (typed(each, "a sparse array", Tensor) for each in parts[: count + 1])
        shape = _size(parts[count + 1])
        self.sparse_limit.charge(layout, indices, values)
        if self.tensors is None:
            return values
        require_indices(values)
        options = {"device": values.device, "requires_grad": values.requires_grad}
        if count == 2:
            compressed, plain = indices
            return sparse_compressed_tensor(
                compressed, plain, values.detach(), shape, layout=layout, **options
            )
        is_coalesced = typed(parts[3], "is_coalesced", bool) if parts[3:] else None
        return sparse_coo_tensor(
            indices[0], values.detach(), shape, is_coalesced=is_coalesced, **options
        )
