"""Nested containers and plain values as JSON, with the tensors taken out."""

import base64
import math
import reprlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.core import dtypes, formats
from nbgrad.core.devices import device
from nbgrad.core.layout import Size
from nbgrad.nn.parameter import Parameter
from nbgrad.serialization.errors import require

MAX_DEPTH = 100

type Path = tuple[Any, ...]  # the keys and indices that lead to a value


class Place(NamedTuple):
    """One appearance of a tensor."""

    path: Path
    tensor: Tensor
    number: int  # the same wherever the same object appears


class _Scalar(NamedTuple):
    type: type
    to_json: Callable[[Any], Any]
    from_json: Callable[[Any], Any]


# The tags are part of the format.
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "size": Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict}
_SCALARS = {
    "int": _Scalar(int, hex, lambda text: int(text, 16)),  # Python limits long decimals
    "float": _Scalar(float, repr, float),
    "complex": _Scalar(
        complex, lambda z: [repr(z.real), repr(z.imag)], lambda parts: complex(*map(float, parts))
    ),
    "bytes": _Scalar(
        bytes,
        lambda data: base64.b64encode(data).decode(),
        lambda text: base64.b64decode(text, validate=True),
    ),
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

    def encode(self, value: Any, path: Path) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
            value = value.item()
        if _is_json(value):
            return value
        if isinstance(value, Tensor):
            return {"tensor": self._tensor(value, path)}
        tag = _TAGS.get(type(value))
        if tag is None:
            raise TypeError(
                f"save(): {_where(path)} is or has as a key an object of type "
                f"{type(value).__name__}. Only tensors and plain values in dicts, lists and tuples "
                "can be saved: use state_dict() for a module or an optimizer, and from_numpy() for "
                "an array."
            )
        if tag in _SCALARS:
            return {tag: _SCALARS[tag].to_json(value)}
        return {tag: self._items(value, path)}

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

    def _tensor(self, tensor: Tensor, path: Path) -> int:
        if tensor.layout is not formats.strided:
            raise TypeError(
                f"save(): {_where(path)} has the layout {tensor.layout}: save its to_dense()"
            )
        if type(tensor) not in (Tensor, Parameter):
            raise TypeError(
                f"save(): {_where(path)} is a {type(tensor).__name__}, a subclass that only its "
                "own code could rebuild: save its as_subclass(nbgrad.Tensor)"
            )
        number = self.numbers.setdefault(id(tensor), len(self.numbers))
        self.places.append(Place(path, tensor, number))
        return number


def encode(obj: Any) -> tuple[Any, list[Place]]:
    """JSON in which tensors are numbers, and where each was found."""
    encoder = _Encoder()
    return encoder.encode(obj, ()), encoder.places


def decode(node: Any, tensors: Sequence[Tensor]) -> Any:
    if type(node) is not dict:
        require(type(node) is not list, "an array has no tag")
        return node
    ((tag, body),) = node.items()
    if tag == "tensor":
        require(type(body) is int and 0 <= body < len(tensors), f"there is no tensor {body!r}")
        return tensors[body]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([decode(item, tensors) for item in body])
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]([(decode(key, tensors), decode(item, tensors)) for key, item in body])
    return _SCALARS[tag].from_json(body)
