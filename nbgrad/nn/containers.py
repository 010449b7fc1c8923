"""Modules that hold a list or a dict of others, or of parameters."""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, KeysView, Mapping
from typing import Any, Self

from nbgrad._tensor import Tensor
from nbgrad.nn.module import Module
from nbgrad.nn.parameter import Parameter


def _position(index: int, length: int) -> int:
    if not -length <= operator.index(index) < length:
        raise IndexError(f"index {index} is out of range for {length} items")
    return operator.index(index) % length


class _ModuleSequence(Module):
    """List operations over the children. Inserting or deleting names them all by position."""

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules.values())

    def _name_at(self, index: int) -> str:
        return list(self._modules)[_position(index, len(self))]

    def _from_named(self, named: list[tuple[str, Module]]) -> Self:
        raise NotImplementedError

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._from_named(list(self._modules.items())[index])
        return self._modules[self._name_at(index)]

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._name_at(index), module)

    def __delitem__(self, index: int | slice) -> None:
        if not isinstance(index, slice):
            self._name_at(index)
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def _renumber(self, modules: list[Module]) -> None:
        for name in list(self._modules):
            delattr(self, name)
        self.extend(modules)

    def _checked(self, modules: Iterable[Module]) -> list[Module]:
        modules = list(modules)
        for module in modules:
            if module is not None and not isinstance(module, Module):
                raise TypeError(f"{type(module).__name__} is not a Module subclass")
        return modules

    def extend(self, modules: Iterable[Module]) -> Self:
        # A slice keeps its children's names, so the next number may be taken.
        free = (name for name in map(str, itertools.count(len(self))) if name not in self._modules)
        for module, name in zip(self._checked(modules), free):
            self.add_module(name, module)
        return self

    def append(self, module: Module) -> Self:
        return self.extend([module])

    def insert(self, index: int, module: Module) -> Self:
        modules = list(self)
        modules.insert(index, module)
        self._renumber(self._checked(modules))
        return self

    def pop(self, key: int | slice) -> Any:
        removed = self[key]
        del self[key]
        return removed

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def __add__(self, modules: Iterable[Module]) -> Self:
        return self._from_named([]).extend([*self, *modules])


class Sequential(_ModuleSequence):
    """Modules applied one after another, given by position or as one dict from their names."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def _from_named(self, named: list[tuple[str, Module]]) -> Self:
        return type(self)(dict(named))

    def __mul__(self, times: int) -> Self:
        return self._from_named([]).extend(self).__imul__(times)

    __rmul__ = __mul__

    def __imul__(self, times: int) -> Self:
        if operator.index(times) <= 0:
            raise ValueError(f"Non-positive multiplication factor {times} for Sequential")
        return self.extend(list(self) * (times - 1))

    def forward(self, input: Any) -> Any:
        for module in self._modules.values():
            input = module(input)
        return input


class ModuleList(_ModuleSequence):
    """A list whose modules are registered as children."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _name_at(self, index: int) -> str:
        return str(_position(index, len(self)))

    def _from_named(self, named: list[tuple[str, Module]]) -> Self:
        return type(self)([module for _, module in named])

    def _describe_children(self) -> list[str]:
        lines, start = [], 0
        for text, run in itertools.groupby(map(repr, self)):
            count = len(list(run))
            label = f"({start}):" if count == 1 else f"({start}-{start + count - 1}): {count} x"
            lines.append(f"{label} {text}")
            start += count
        return lines


class _Dict(Module):
    """Dict operations over the attributes that ``_names`` lists."""

    _names: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        if key not in self._names:
            raise KeyError(key)
        return vars(self)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        raise NotImplementedError

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __contains__(self, key: str) -> bool:
        return key in self._names

    def keys(self) -> KeysView[str]:
        return self._names.keys()

    def values(self) -> list[Any]:
        return [self[key] for key in self._names]

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self[key]) for key in self._names]

    def pop(self, key: str) -> Any:
        value = self[key]
        delattr(self, key)
        self._names.pop(key, None)
        return value

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def update(self, items: Any) -> None:
        """Add from a mapping, or from pairs of a key and a value."""
        for key, value in dict(items).items():
            self[key] = value


class ModuleDict(_Dict):
    """A dict whose modules are registered as children."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self._names = self._modules
        self.update(() if modules is None else modules)

    def __setitem__(self, key: str, module: Module | None) -> None:
        self.add_module(key, module)


def _keep(container: Module, name: str, value: Any) -> None:
    """Register a tensor as a parameter. Any other value is a plain attribute."""
    if isinstance(value, Tensor) and not isinstance(value, Parameter):
        value = Parameter(value)
    setattr(container, name, value)


def _summary(items: Iterable[tuple[Any, Any]], kind_of: Any) -> str:
    lines = []
    for name, value in items:
        text = f"Object of type: {type(value).__name__}"
        if isinstance(value, Tensor):
            size, where = "x".join(map(str, value.shape)), f" ({value.device})" * value.is_cuda
            text = f"Parameter containing: [{kind_of(value)} of size {size}{where}]"
        lines.append(f"  ({name}): {text}")
    return "\n".join(lines)


class ParameterList(Module):
    """A list whose tensors are registered as parameters."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self._size = 0
        self.extend(() if values is None else values)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        return (vars(self)[str(index)] for index in range(self._size))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(list(self)[index])
        return vars(self)[str(_position(index, self._size))]

    def __setitem__(self, index: int, value: Any) -> None:
        _keep(self, str(_position(index, self._size)), value)

    def append(self, value: Any) -> Self:
        _keep(self, str(self._size), value)
        self._size += 1
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        if isinstance(values, Tensor):
            raise TypeError("ParameterList needs an iterable of tensors, not one: put it in a list")
        for value in list(values):
            self.append(value)
        return self

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def extra_repr(self) -> str:
        return _summary(enumerate(self), operator.attrgetter("dtype"))


class ParameterDict(_Dict):
    """A dict whose tensors are registered as parameters."""

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self._names = {}
        self.update(() if parameters is None else parameters)

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self._names and hasattr(self, key):
            raise KeyError(f"attribute {key!r} already exists")
        _keep(self, key, value)
        self._names[key] = None

    def update(self, items: Any) -> None:
        """A plain dict is taken in the order of its sorted keys, as in PyTorch."""
        is_plain = isinstance(items, Mapping) and not isinstance(items, OrderedDict)
        super().update(sorted(items.items()) if is_plain else items)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._names)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def popitem(self) -> tuple[str, Any]:
        if not self:
            raise KeyError("popitem(): ParameterDict is empty")
        key = next(reversed(self))
        return key, self.pop(key)

    def copy(self) -> ParameterDict:
        return ParameterDict(self.items())

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def __or__(self, other: Any) -> ParameterDict:
        return self.copy().__ior__(other)

    def extra_repr(self) -> str:
        return _summary(self.items(), Tensor.type)
