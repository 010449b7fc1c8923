"""Nested containers and plain values as JSON, with the tensors taken out."""

import base64
import math
import re
import reprlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.core import dtypes, formats
from nbgrad.core.devices import device
from nbgrad.core.layout import Size
from nbgrad.nn.parameter import Parameter
from nbgrad.ops import host
from nbgrad.serialization.errors import naturals, require
from nbgrad.serialization.sparse import SparseLimit, require_indices
from nbgrad.sparse.accessors import raw_values
from nbgrad.sparse.protocols import rebuild_sparse

MAX_DEPTH = 100

type Path = tuple[Any, ...]  # the keys and indices that lead to a value


class Place(NamedTuple):
    """One appearance of a tensor."""

    path: Path
    tensor: Tensor
    number: int  # the same wherever the same object appears
    is_array: bool  # whether it stands for a NumPy array


class _Scalar(NamedTuple):
    type: type
    to_json: Callable[[Any], Any]
    from_json: Callable[[Any], Any]


# The tags are part of the format.
_SEQUENCES: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "size": Size,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
FACTORIES: dict[str, Any] = {
    cls.__name__: cls for cls in (dict, OrderedDict, list, set, int, float)
}
LAYOUTS = {each.name: each for each in vars(formats).values() if type(each) is formats.layout}
ARRAY_TYPE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")
_SINCE_VERSION_2 = {
    "array",
    "bytearray",
    "counter",
    "defaultdict",
    "frozenset",
    "layout",
    "set",
    "sparse",
}
_BYTES = _Scalar(
    bytes,
    lambda data: base64.b64encode(data).decode(),
    lambda text: base64.b64decode(text, validate=True),
)
_SCALARS = {
    "int": _Scalar(int, hex, lambda text: int(text, 16)),  # Python limits long decimals
    "float": _Scalar(float, repr, float),
    "complex": _Scalar(
        complex, lambda z: [repr(z.real), repr(z.imag)], lambda parts: complex(*map(float, parts))
    ),
    "bytes": _BYTES,
    "bytearray": _Scalar(bytearray, _BYTES.to_json, lambda text: bytearray(_BYTES.from_json(text))),
    "layout": _Scalar(formats.layout, lambda layout: layout.name, LAYOUTS.__getitem__),
    "dtype": _Scalar(dtypes.dtype, lambda dtype: dtype.name, dtypes.BY_NAME.__getitem__),
    "device": _Scalar(device, str, device),
}
_TAGS = {
    **{cls: tag for tag, cls in (_SEQUENCES | _MAPPINGS).items()},
    **{scalar.type: tag for tag, scalar in _SCALARS.items()},
}


def _is_json(value: Any) -> bool:
    """Whether every JSON parser reads this value back exactly."""
    if type(value) is int:
        return abs(value) < 2**53
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, str)


def _where(path: Path) -> str:
    return "obj" + "".join(
        f"[{key!r}]" if type(key) is str else f"[{reprlib.repr(key)}]" for key in path
    )


class _Encoder:
    def __init__(self) -> None:
        self.places: list[Place] = []
        self.numbers: dict[int, int] = {}
        self.enclosing: set[int] = set()
        self.parts: dict[int, list[Tensor]] = {}  # the tensors for an array or a sparse tensor
        self.version = 1  # the oldest that has every tag so far, so that most readers can open it

    def encode(self, value: Any, path: Path) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
            value = value.item()
        if _is_json(value):
            return value
        tag, body = self._tagged(value, path)
        if tag in _SINCE_VERSION_2:
            self.version = 2
        return {tag: body}

    def _tagged(self, value: Any, path: Path) -> tuple[str, Any]:
        if isinstance(value, Tensor):
            if type(value) not in (Tensor, Parameter):
                raise TypeError(
                    f"save(): {_where(path)} is a {type(value).__name__}, a subclass that only its "
                    "own code could rebuild: save its as_subclass(nbgrad.Tensor)"
                )
            if value.layout is not formats.strided:
                return "sparse", self._sparse(value, path)
            return "tensor", self._tensor(value, path)
        if type(value) is np.ndarray:
            return "array", self._array(value, path)
        if type(value) is defaultdict and value.default_factory in (None, *FACTORIES.values()):
            factory = getattr(value.default_factory, "__name__", None)
            return "defaultdict", [factory, self._items(value, path)]
        tag = _TAGS.get(type(value))
        if tag is None:
            raise TypeError(
                f"save(): {_where(path)} is or has as a key an object of type "
                f"{type(value).__name__}. Only tensors, arrays and plain values in dicts, lists, "
                "tuples and sets can be saved: use state_dict() for a module or an optimizer."
            )
        if tag in _SCALARS:
            return tag, _SCALARS[tag].to_json(value)
        return tag, self._items(value, path)

    def _items(self, container: Any, path: Path) -> list[Any]:
        if id(container) in self.enclosing:
            raise ValueError(f"save(): {_where(path)} is a container that contains itself")
        if len(self.enclosing) == MAX_DEPTH:
            raise ValueError(
                f"save(): {_where(path[:3])}... is nested more than {MAX_DEPTH} levels deep"
            )
        self.enclosing.add(id(container))
        if isinstance(container, dict):
            items = [
                [self.encode(key, path), self.encode(item, (*path, key))]
                for key, item in container.items()
            ]
        else:
            items = [self.encode(item, (*path, index)) for index, item in enumerate(container)]
        self.enclosing.remove(id(container))
        return items

    def _tensor(self, tensor: Tensor, path: Path, is_array: bool = False) -> int:
        number = self.numbers.setdefault(id(tensor), len(self.numbers))
        self.places.append(Place(path, tensor, number, is_array))
        return number

    def _array(self, array: host.NDArray, path: Path) -> list[Any]:
        code = array.dtype.str[1:]
        if not ARRAY_TYPE.fullmatch(code):
            raise TypeError(
                f"save(): {_where(path)} is an array of {array.dtype}, and only arrays of numbers "
                "can be saved: save its tolist()"
            )
        if id(array) not in self.parts:
            values = array.astype(code, copy=False).view(_held_as(code))
            self.parts[id(array)] = [host.shared_or_copied(values)]
        return [code, self._tensor(self.parts[id(array)][0], path, is_array=True)]

    def _sparse(self, tensor: Tensor, path: Path) -> dict[str, Any]:
        if tensor.is_meta:
            raise TypeError(f"save(): {_where(path)} is sparse and on meta, so it has no indices")
        pattern = tensor._storage.pattern
        if id(tensor) not in self.parts:
            self.parts[id(tensor)] = [*pattern.index_arrays(), raw_values(tensor).detach()]
        *indices, values = self.parts[id(tensor)]
        return {
            "layout": tensor.layout.name,
            "indices": [
                self._tensor(each, (*path, "indices", at)) for at, each in enumerate(indices)
            ],
            "values": self._tensor(values, (*path, "values")),
            "shape": pattern.shape,
            "is_coalesced": pattern.is_coalesced,
            "requires_grad": tensor.requires_grad,
            "parameter": type(tensor) is Parameter,
        }


def _held_as(code: str) -> str:
    """Tensors lack the wider unsigned types, so those are stored as signed ones."""
    return code if code == "u1" else code.replace("u", "i")


def encode(obj: Any) -> tuple[Any, list[Place], int]:
    """JSON in which tensors are numbers, where each was found, and the format version needed."""
    encoder = _Encoder()
    return encoder.encode(obj, ()), encoder.places, encoder.version


class Decoder:
    def __init__(self, tensors: Sequence[Tensor], file_size: int) -> None:
        self.tensors, self.sparse_limit = tensors, SparseLimit(file_size)
        self.sparse: dict[int, Tensor] = {}

    def decode(self, node: Any) -> Any:
        if type(node) is not dict:
            require(type(node) is not list, "an array has no tag")
            return node
        ((tag, body),) = node.items()
        match tag:
            case "tensor":
                return self._tensor(body)
            case "array":
                return self._array(*body)
            case "sparse":
                return self._sparse(body)
            case "defaultdict":
                factory, items = body
                return defaultdict(
                    None if factory is None else FACTORIES[factory], self._dict(items)
                )
            case _ if tag in _SEQUENCES:
                return _SEQUENCES[tag]([self.decode(item) for item in body])
            case _ if tag in _MAPPINGS:
                return _MAPPINGS[tag](self._dict(body))
        return _SCALARS[tag].from_json(body)

    def _dict(self, items: Any) -> dict[Any, Any]:
        return {self.decode(key): self.decode(item) for key, item in items}

    def _tensor(self, number: Any) -> Tensor:
        is_there = type(number) is int and 0 <= number < len(self.tensors)
        require(is_there, f"there is no tensor {number!r}")
        return self.tensors[number]

    def _array(self, code: str, number: Any) -> host.NDArray:
        values = self._tensor(number).numpy()
        is_right = ARRAY_TYPE.fullmatch(code) and values.dtype == _held_as(code)
        require(is_right, f"an array of {code!r:.20} is stored as {values.dtype}")
        return values.view(code)

    def _sparse(self, fields: dict[str, Any]) -> Tensor:
        indices, values = (
            tuple(map(self._tensor, fields["indices"])),
            self._tensor(fields["values"]),
        )
        if id(values) not in self.sparse:
            layout = LAYOUTS[fields["layout"]]
            self.sparse_limit.charge(layout, indices, values)
            require_indices(values)
            self.sparse[id(values)] = rebuild_sparse(
                Parameter if fields["parameter"] else Tensor,
                layout.name,
                indices,
                values,
                naturals(fields["shape"], "a shape"),
                bool(fields["is_coalesced"]),
                bool(fields["requires_grad"]),
            )
        return self.sparse[id(values)]
