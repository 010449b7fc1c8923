"""The Python state that a traced function can reach, and the code that checks it is still so.

Before a line of the user's code first runs, each name that it mentions is looked up in every object
reached so far, and the items of containers are reached too. So whatever the code reads or changes
was seen beforehand. If nothing differs afterwards it had no side effect, and as long as nothing
differs it would do the same again. Tensors may be swapped for others of the same spec.
"""

import collections
import enum
import functools
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.fusion.script import Script, listed
from nbgrad.jit import kinds, purity
from nbgrad.jit.purity import is_atom, is_same, is_trusted, module_of

MOST_OBJECTS = 50_000
LARGEST_ARRAY = 1 << 16  # bytes: a NumPy array is compared on every call
CACHE = "what a cache holds"
MISS, _ABSENT = object(), object()


class Listener(Protocol):
    def interrupt(self, reason: str) -> None: ...
    def meet_tensor(self, tensor: Tensor, variable: str) -> None: ...
    def meet_array(self, array: np.ndarray[Any, Any]) -> None: ...


class _Namespace:
    """Names and values, as of an instance, a class, a module or a closure."""

    def __init__(self, table: Mapping[Any, Any], expression: str, owner: Any, label: str) -> None:
        self.table, self.expression, self.owner, self.label = table, expression, owner, label
        self.keys = frozenset(table)
        self.read: set[str] = set()
        self.is_trusted = (isinstance(owner, type) and is_trusted(module_of(owner))) or (
            isinstance(owner, types.ModuleType) and is_trusted(owner.__name__)
        )


class State:
    def __init__(self, script: Script, listener: Listener) -> None:
        self.script, self.listener = script, listener
        self.lines: list[str] = []
        self.values: dict[str, Any] = {}  # by variable
        self.names: set[Hashable] = set()
        self.called: set[str] = set()
        self.codes: set[types.CodeType] = set()  # of the users' functions that were reached
        self.is_reflective = False
        self.floats: dict[tuple[int, Hashable], tuple[str, int]] = {}  # in dicts: variable and line
        self.aliased: set[int] = set()  # the ids of what was reached in more than one way
        self._variables: dict[int, str] = {}
        self._distinct: list[str] = []
        self._records: set[int] = set()  # `SimpleNamespace` and its instances
        self._namespaces: list[_Namespace] = []
        self._functions: list[tuple[types.FunctionType, str]] = []
        self._observations: list[tuple[str, Callable[[], Any], Any]] = []
        self._queue: collections.deque[tuple[Any, str, str]] = collections.deque()
        self._is_draining = False

    # For the tracer.

    def variable_of(self, value: Any) -> str | None:
        return self._variables.get(id(value))

    def requirement(self, condition: str) -> str:
        return f"if not ({condition}): return {self.script.name(MISS)}"

    def require(self, condition: str) -> None:
        self.lines.append(self.requirement(condition))

    def reach(self, value: Any, expression: str, label: str) -> None:
        self._queue.append((value, expression, label))
        if not self._is_draining:
            self._is_draining = True
            try:
                while self._queue:
                    self._take(*self._queue.popleft())
            finally:
                self._is_draining = False

    def read_item(self, table: Mapping[Any, Any], expression: str, key: Any, label: str) -> None:
        value, name = self._observe(label, table.get, key, _ABSENT), self.script.name
        if value is _ABSENT:
            self.require(f"{name(key)} not in {expression}")
        else:
            self.reach(value, f"{expression}[{name(key)}]", label)

    def mention(self, name: Hashable) -> None:
        """``name`` is an attribute's, a closure variable's in a tuple, or a code that has begun."""
        if name not in self.names:
            self.names.add(name)
            for namespace in list(self._namespaces):
                self._look_up(namespace, [name])
            for function, variable in list(self._functions):
                self._open_function(function, variable, [name])

    def call(self, name: str) -> None:
        """`mention` for an attribute that is only called, and so is not a counter or an array."""
        if name not in self.names and name not in self.called:
            self.called.add(name)
            for namespace in list(self._namespaces):
                self._look_up(namespace, ())

    def reflect(self) -> None:
        """From now on, any attribute may be read."""
        if not self.is_reflective:
            self.is_reflective = True
            for namespace in list(self._namespaces):
                self._look_up(namespace, ())

    def changed(self) -> str | None:
        """Something that differs from when it was first seen."""
        for namespace in self._namespaces:
            if not namespace.is_trusted:
                for key in namespace.keys ^ namespace.table.keys():
                    if key != "_leaf_node":
                        return f"{namespace.label}.{key}"
        found = (label for label, read, old in self._observations if not _is_still(read(), old))
        return next(found, None)

    def _require_absent(self, names: Any, namespace: _Namespace) -> None:
        """A view of keys walks the smaller of the two, where a set would walk the namespace."""
        self.require(f"{namespace.expression}.keys().isdisjoint({self.script.name(names)})")

    def guard(self) -> list[str]:
        """The lines that return MISS unless all is as it was."""
        name = self.script.name
        attributes = {each for each in self.names if type(each) is str} | self.called
        for namespace in self._namespaces:
            owner = namespace.owner
            if isinstance(owner, Tensor) and "getattr" not in self.names:
                continue
            if namespace.is_trusted:
                if missing := kinds.own_names(owner) - namespace.keys:
                    self._require_absent(missing, namespace)
            elif self.is_reflective or self._may_be_compared(owner):
                self.require(f"{namespace.expression}.keys() == {name(namespace.keys)}")
            elif absent := (attributes | kinds.own_names(owner)) - namespace.keys:
                self._require_absent(absent, namespace)
        if id(id) in self._variables:  # the code may depend on which objects they are
            identities = [id(self.values[each]) for each in self._distinct]
            self.require(f"[*map(id, {listed(self._distinct)})] == {name(identities)}")
        elif len(self._distinct) == 2:
            self.require(" is not ".join(self._distinct))
        elif len(self._distinct) > 2:
            self.require(f"len({{*map(id, {listed(self._distinct)})}}) == {len(self._distinct)}")
        errors = name((AttributeError, LookupError, TypeError, ValueError))
        return [
            "try:",
            *(f"    {line}" for line in self.lines),
            f"except {errors}:",
            f"    return {name(MISS)}",
        ]

    # Objects.

    def _observe(self, label: str, read: Callable[..., Any], *arguments: Any) -> Any:
        """Read something, and note how to read it again."""
        value = read(*arguments)
        self._observations.append((label, functools.partial(read, *arguments), value))
        return value

    def _let(self, value: Any, expression: str) -> str:
        variable = expression if expression in self.values else self.script.variable()
        if variable != expression:
            self.lines.append(f"{variable} = {expression}")
        self.values[variable] = value
        return variable

    def _require_same(self, variable: str, value: Any) -> None:
        expected = self.script.name(value)
        self.require(f"{variable} is {expected} or {self.script.call(is_same, variable, expected)}")

    def _refuse(self, value: Any, label: str) -> None:
        what = getattr(value, "__qualname__", None) or f"a {type(value).__name__}"
        self.listener.interrupt(
            f"it uses {label} ({what}), whose effects and state it cannot follow"
        )

    def _take(self, value: Any, expression: str, label: str) -> None:
        name = self.script.name
        if value is None or type(value) is bool:
            self.require(f"{expression} is {name(value)}")
        elif is_atom(value):
            self._require_same(self._let(value, expression), value)
        elif id(value) in self._variables:
            self.require(f"{expression} is {self._variables[id(value)]}")
            self.aliased.add(id(value))
        elif len(self.values) > MOST_OBJECTS:
            self.listener.interrupt(f"it can reach more than {MOST_OBJECTS} Python objects")
        elif kinds.is_fixed(value):
            if expression != name(value):
                self.require(f"{expression} is {name(value)}")
            self._variables[id(value)] = name(value)
            self._take_fixed(value, label)
        else:
            variable = self._variables[id(value)] = self._let(value, expression)
            self.require(f"type({variable}) is {name(type(value))}")
            self._take_structure(value, variable, label)
        if types.SimpleNamespace in (type(value), value if isinstance(value, type) else None):
            self._records.add(id(value))
            for namespace in list(self._namespaces):
                if self._may_be_compared(namespace.owner):
                    self._look_up(namespace, namespace.keys)

    def _may_be_compared(self, owner: Any) -> bool:
        """Native code reads all of a `SimpleNamespace` to compare it with another."""
        return type(owner) is types.SimpleNamespace and len(self._records) > 1

    def _take_fixed(self, value: Any, label: str) -> None:
        """What is known by its identity."""
        name = self.script.name
        if isinstance(value, types.ModuleType):
            self._add_namespace(vars(value), name(vars(value)), value, value.__name__)
        elif isinstance(value, types.MemberDescriptorType):
            pass  # read on instances
        elif isinstance(value, property):
            for function in (value.fget, value.fset, value.fdel):
                self.reach(function, name(function), label)
        elif isinstance(value, enum.Enum):
            self._take_class(type(value))
        elif isinstance(value, type) and kinds.is_watched(value):
            self._add_namespace(vars(value), name(vars(value)), value, value.__name__)
            members: Iterable[Any] = value if isinstance(value, enum.EnumType) else ()
            for member in members:
                if not is_atom(member._value_):
                    self.reach(member._value_, name(member._value_), label)
            for other in (*value.__mro__[1:], type(value)):
                self._take_class(other)
        elif not is_trusted(module_of(value)) or purity.has_effects(value):
            self._refuse(value, label)
        elif module_of(value) == "dataclasses" and isinstance(value, types.FunctionType):  # noqa: SIM102
            if value.__name__ in purity.REFLECTIVE_OF_DATACLASSES:
                self.reflect()

    def _take_class(self, cls: type) -> None:
        if id(cls) not in self._variables and kinds.is_watched(cls):
            self._variables[id(cls)] = self.script.name(cls)
            self._take_fixed(cls, cls.__name__)

    def _take_structure(self, value: Any, variable: str, label: str) -> None:
        """What may be another object in each call, if it is alike."""
        if isinstance(value, types.FunctionType):
            self._take_function(value, variable, label)
        elif isinstance(value, np.ndarray):
            self._take_array(value, variable, label)
        elif type(value) is weakref.ref:
            self.reach(value(), f"{variable}()", label)
        elif (fields := kinds.fields_of(value)) is not None:
            for field in fields:
                self.reach(getattr(value, field), f"{variable}.{field}", label)
            if isinstance(value, functools._lru_cache_wrapper):
                held = self._observe(CACHE, _items, kinds.cached_by, value)
                for item, each in zip(
                    held, self._unpack(held, self.script.call(kinds.cached_by, variable))
                ):
                    self.reach(item, each, label)
        elif isinstance(value, purity.NATIVE_CALLABLES):  # a bound method
            self.require(f"{variable}.__name__ == {self.script.name(value.__name__)}")
            self.reach(value.__self__, f"{variable}.__self__", label)  # type: ignore[union-attr]
        else:
            is_known = self._take_items(value, variable, label)
            if isinstance(value, Tensor):
                self.listener.meet_tensor(value, variable)
            elif not (is_known or kinds.has_plain_state(value)):
                self._refuse(value, label)
            if not is_known:
                self._distinct.append(variable)
            self._take_attributes(value, variable, label)

    def _take_array(self, array: Any, variable: str, label: str) -> None:
        if array.nbytes > LARGEST_ARRAY or array.dtype.hasobject or type(array) is not np.ndarray:
            self.listener.interrupt(f"{label} is a large or unusual NumPy array: make it a tensor")
            return
        self.listener.meet_array(array)
        self._observe(label, array.tobytes)
        self._require_same(variable, array.copy())

    def _unpack(self, items: list[Any], expression: str) -> list[str]:
        variables = [self.script.variable() for _ in items]
        self.lines.append(f"{listed(variables)} = {expression}")
        self.values.update(zip(variables, items))
        return variables

    def _take_items(self, value: Any, variable: str, label: str) -> bool:
        base: Any = next((each for each in kinds.CONTAINERS if isinstance(value, each)), None)
        if base is None:
            return False
        name, is_mapping = self.script.name, issubclass(base, dict)
        views = [base.keys, base.values] if is_mapping else [base.__iter__]
        for view in views:
            items = self._observe(label, _items, view, value)
            is_plain = type(value) is base and view is views[0]
            expression = variable if is_plain else f"{name(view)}({variable})"
            if is_mapping and view is views[0] and all(type(key) is str for key in items):
                self.require(f"[*{expression}] == {name(items)}" if items else f"not {variable}")
                if not items:
                    break
            elif len(items) > 16 and not is_mapping and all(map(is_atom, items)):
                self.require(self.script.call(_are_still, f"[*{expression}]", name(items)))
            else:
                keys = list(base.keys(value)) if is_mapping else range(len(items))
                for key, item, each in zip(keys, items, self._unpack(items, expression)):
                    if view is not views[0] and is_floats(item):
                        self.floats[id(value), key] = each, len(self.lines)
                        self._require_same(each, item)
                    else:
                        self.reach(
                            item, each, f"{label}[{key!r}]" if is_atom(key) else f"{label}[…]"
                        )
        if isinstance(value, collections.defaultdict):
            self.reach(value.default_factory, f"{variable}.default_factory", label)
        return True

    def _take_attributes(self, value: Any, variable: str, label: str) -> None:
        cls = type(value)
        self._take_class(cls)
        label = label if is_trusted(module_of(cls)) or isinstance(value, Tensor) else cls.__name__
        if cls.__dictoffset__:
            table = object.__getattribute__(value, "__dict__")
            expression = f"{variable}.__dict__"
            expression = expression if isinstance(value, Tensor) else self._let(table, expression)
            self._add_namespace(table, expression, value, label)
        for base in cls.__mro__:
            for key, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType) and not module_of(base).startswith(
                    "nbgrad"
                ):
                    held = self._observe(f"{label}.{key}", _in_slot, slot, value)
                    self.reach(
                        held,
                        self.script.call(_in_slot, self.script.name(slot), variable),
                        f"{label}.{key}",
                    )

    def _take_function(self, function: types.FunctionType, variable: str, label: str) -> None:
        self.require(f"{variable}.__code__ is {self.script.name(function.__code__)}")
        if module_of(function).startswith(
            "nbgrad.jit"
        ):  # compiled: its cache is no part of the state
            self._open_function(function, variable, [("function",)])
        elif is_trusted(module_of(function)):
            self._open_function(
                function, variable, [(each,) for each in function.__code__.co_freevars]
            )
        else:
            codes = [function.__code__]
            for code in codes:
                codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            self.codes.update(codes)
            self._functions.append((function, variable))
            self._open_function(function, variable, list(self.names))
            self._add_namespace(vars(function), f"{variable}.__dict__", function, label)

    def _open_function(self, function: Any, variable: str, names: Iterable[Any]) -> None:
        code = function.__code__
        for name in names:
            if name is code:
                self.require(f"{variable}.__globals__ is {self.script.name(function.__globals__)}")
                for field in ("__defaults__", "__kwdefaults__"):
                    self.reach(
                        getattr(function, field), f"{variable}.{field}", "a default argument"
                    )
            elif type(name) is tuple and name[0] in code.co_freevars:
                index = code.co_freevars.index(name[0])
                cell, expression = function.__closure__[index], f"{variable}.__closure__[{index}]"
                held = self._observe(name[0], _in_cell, cell)
                if held is _ABSENT:
                    self.reach(held, self.script.call(_in_cell, expression), name[0])
                else:
                    self.reach(held, f"{expression}.cell_contents", name[0])

    def _add_namespace(self, table: Any, expression: str, owner: Any, label: str) -> None:
        namespace = _Namespace(table, expression, owner, label)
        self._namespaces.append(namespace)
        special = [
            key
            for key, value in table.items()
            if isinstance(owner, type) and key.startswith("__") and kinds.is_method(value)
            if not (is_trusted(module_of(owner)) and is_trusted(module_of(value)))
        ]
        self._look_up(
            namespace, [*special, *(self.names | kinds.own_names(owner)) & namespace.keys]
        )

    def _look_up(self, namespace: _Namespace, names: Iterable[Any]) -> None:
        owner = namespace.owner
        if isinstance(owner, types.ModuleType):
            if owner is np and "random" in self.names:  # which it loads on first use
                self.listener.interrupt("it uses NumPy's random numbers")
            if not is_trusted(owner.__name__) and (
                self.is_reflective or "__getattr__" in namespace.keys
            ):
                self._refuse(owner, namespace.label)
        elif self.is_reflective and not namespace.is_trusted:
            names = [*names, *(key for key in namespace.keys if not key.startswith("__"))]
        data = (int, float, str, np.ndarray, np.generic, list, dict)
        called = self.called & namespace.keys
        names = [*names, *(key for key in called if not isinstance(namespace.table.get(key), data))]
        for key in sorted((set(names) & namespace.keys) - namespace.read - _NEVER_READ):
            namespace.read.add(key)
            self.read_item(namespace.table, namespace.expression, key, f"{namespace.label}.{key}")


_NEVER_READ = {"_leaf_node", "__dict__", "__weakref__", "_abc_impl"}


class _Items(list[Any]):
    """A copy of a container's items."""


def _items(view: Any, container: Any) -> _Items:
    return _Items(view(container))


def is_floats(value: Any) -> bool:
    """Whether it is a float, or a pair of them."""
    is_pair = type(value) is tuple and len(value) == 2
    return all(type(each) in (float, np.float64) for each in (value if is_pair else [value]))


def _is_still(value: Any, before: Any) -> bool:
    if type(before) is _Items:
        return _are_still(value, before)
    return value is before or (is_atom(before) and is_same(value, before))


def _are_still(items: list[Any], before: list[Any]) -> bool:
    return len(items) == len(before) and (
        all(map(operator.is_, items, before)) or all(map(_is_still, items, before))
    )


def _in_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _in_slot(slot: Any, instance: Any) -> Any:
    try:
        return slot.__get__(instance)
    except AttributeError:
        return _ABSENT
