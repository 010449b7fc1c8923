"""How each kind of Python object is followed."""

import collections
import contextlib
import enum
import functools
import gc
import types
from typing import Any

import numpy as np

from nbgrad._tensor import Tensor
from nbgrad.jit.purity import NATIVE_CALLABLES, is_trusted, module_of, names_in_library
from nbgrad.nn.module import Module

CONTAINERS = (collections.OrderedDict, dict, tuple, list, collections.deque, set, frozenset)

# By the start of a module's name. Its objects' attributes count:
_STATEFUL = ("nbgrad.nn", "nbgrad.optim", "nbgrad.graph.hooks")
# Its closures do:
_WRAPPING = ("nbgrad.func", "nbgrad.autograd", "nbgrad.jit", "contextlib", "functools")
# Nothing does:
_INERT = ("nbgrad", "typing", "abc", "enum", "numbers", "dataclasses", "__future__")

_FIELDS = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    functools._lru_cache_wrapper: ("__wrapped__",),
    contextlib._GeneratorContextManager: ("func", "args", "kwds"),  # until it is entered
}


def fields_of(value: Any) -> tuple[str, ...] | None:
    """For a wrapper of functions, the attributes that hold them."""
    fields = _FIELDS.get(type(value))
    return fields if fields and hasattr(value, fields[0]) else None


def cached_by(wrapper: Any) -> list[Any]:
    """What an `lru_cache` holds, in an order that using it does not change."""
    found: list[Any] = []
    for each in gc.get_referents(wrapper):
        if (
            type(each) is dict
            and each is not vars(wrapper)
            and wrapper.cache_info().maxsize is None
        ):
            found += each.values()
        elif not isinstance(each, type) and each is not vars(wrapper) and not _holds_links(each):
            found.append(each)
    return sorted(found, key=id)


def _holds_links(value: Any) -> bool:
    return type(value) is dict and all(module_of(type(v)) == "functools" for v in value.values())


def is_method(value: Any) -> bool:
    return not isinstance(value, type) and (callable(value) or isinstance(value, classmethod))


def is_watched(cls: type) -> bool:
    """Whether a class's own attributes are followed. Ours are where users may patch them."""
    return not is_trusted(module_of(cls)) or issubclass(cls, (Tensor, Module))


def is_fixed(value: Any) -> bool:
    """Whether it is known by its identity, and not by its structure."""
    by_kind = (types.ModuleType, type, property, types.MemberDescriptorType, np.ufunc, enum.Enum)
    if isinstance(value, by_kind):
        return True
    if isinstance(value, types.FunctionType):
        module = module_of(value)
        is_known = is_trusted(module) or module.startswith("nbgrad.serialization")
        return is_known and not (module.startswith(_WRAPPING) and value.__closure__)
    if isinstance(value, NATIVE_CALLABLES):
        return isinstance(getattr(value, "__self__", None), (type(None), type, types.ModuleType))
    if type(value) is object or type(value).__name__ in (
        "_ArrayFunctionDispatcher",
        "_tuplegetter",
    ):
        return True
    module = module_of(type(value))
    has_state = isinstance(value, (Tensor, Module, *CONTAINERS)) or module.startswith(_STATEFUL)
    return is_trusted(module) and module.startswith(_INERT) and not has_state


def has_plain_state(value: Any) -> bool:
    """Whether its attributes are all the state that it has, as far as trusted classes go."""
    return all(
        base in (object, types.SimpleNamespace)
        or not is_trusted(module_of(base))
        or not any(isinstance(each, NATIVE_CALLABLES[:4]) for each in vars(base).values())
        for base in type(value).__mro__
    )


def own_names(owner: Any) -> set[str]:
    """The attributes that trusted code, which is not watched, may read."""
    cls = owner if isinstance(owner, type) else type(owner)
    if isinstance(owner, (Tensor, types.ModuleType, types.FunctionType, types.SimpleNamespace)):
        return set()
    if cls is owner and is_trusted(module_of(cls)):
        return {"forward"}
    names = set(vars(owner)) if is_trusted(module_of(cls)) else set()
    for base in cls.__mro__:
        if is_trusted(module_of(base)) and module_of(base) != "builtins":
            names |= names_in_library(base)
    if isinstance(owner, Module):
        tables = ("_parameters", "_buffers", "_modules")
        names.update(*(vars(owner).get(table, ()) for table in tables))
    return names
