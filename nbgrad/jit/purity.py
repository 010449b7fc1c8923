"""Which foreign code may run in a trace unwatched, because it only computes."""

import functools
import types
from typing import Any

import numpy as np

from nbgrad.fusion.outcome import IMMUTABLE

_TRUSTED = {
    "nbgrad", "numpy", "builtins", "math", "cmath", "operator", "_operator", "itertools",
    "functools", "_functools", "collections", "_collections", "contextlib", "typing", "_typing",
    "abc", "_abc", "enum", "numbers", "fractions", "types", "bisect", "_bisect", "dataclasses",
    "__future__",
}  # fmt: skip
_UNTRUSTED = (
    "nbgrad.examples", "nbgrad.serialization", "nbgrad.utils.data", "numpy.random", "numpy.testing",
)  # fmt: skip
_WITH_EFFECTS = {
    "builtins": "print input open exec eval compile breakpoint globals locals __import__",
    "numpy": "load save savez savez_compressed loadtxt savetxt genfromtxt fromfile memmap seterr",
    "nbgrad": "set_num_threads get_num_threads set_printoptions save load synchronize Event "
    "empty_cache memory_allocated max_memory_allocated reset_peak_memory_stats mem_get_info "
    "init_process_group destroy_process_group",
}
# These read attributes whose names the code does not show.
REFLECTIVE = {
    "getattr", "hasattr", "setattr", "delattr", "vars", "dir", "attrgetter", "methodcaller",
    "__dict__", "__getattribute__", "repr", "format", "format_map",
}  # fmt: skip
REFLECTIVE_OF_DATACLASSES = ("replace", "asdict", "astuple")

_NATIVE_METHODS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
)
NATIVE_CALLABLES = (types.BuiltinFunctionType, types.MethodWrapperType, *_NATIVE_METHODS)


@functools.lru_cache(maxsize=4096)
def is_trusted(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _TRUSTED and not (module or "").startswith(
        _UNTRUSTED
    )


def module_of(value: Any) -> str:
    """Where a function's or a class's code is, whatever `functools.wraps` has made it say."""
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__", "")
    if isinstance(value, _NATIVE_METHODS):
        return module_of(value.__objclass__)
    owner = getattr(value, "__self__", None) if isinstance(value, NATIVE_CALLABLES) else None
    if isinstance(owner, type):
        return module_of(owner)
    module = getattr(value, "__module__", None) or type(value).__module__
    return module if isinstance(module, str) else "unknown"  # as for some of Cython's classes


def has_effects(value: Any) -> bool:
    """For something of a trusted module."""
    package = module_of(value).partition(".")[0].replace("_io", "builtins")
    return getattr(value, "__name__", None) in _WITH_EFFECTS.get(package, "").split()


def is_atom(value: Any) -> bool:
    """Whether it is a value that never changes."""
    if type(value) in (tuple, frozenset):
        return all(map(is_atom, value))
    if type(value) is slice:
        return is_atom((value.start, value.stop, value.step))
    return type(value) in IMMUTABLE or isinstance(value, (np.dtype, np.number, np.bool_))


def is_same(value: Any, atom: Any) -> bool:
    """Equality that tells 1 from 1.0 and 0.0 from -0.0, and that holds for NaN."""
    if value is atom or type(value) is not type(atom):
        return value is atom
    if isinstance(atom, (tuple, list)):
        return len(value) == len(atom) and all(map(is_same, value, atom))
    if isinstance(atom, np.ndarray):
        alike = (value.dtype, value.shape) == (atom.dtype, atom.shape)
        return alike and value.tobytes() == atom.tobytes()
    is_inexact = isinstance(atom, (float, complex, np.inexact, slice))
    return repr(value) == repr(atom) if is_inexact else bool(value == atom)


@functools.lru_cache(maxsize=1024)
def names_in_library(cls: type) -> frozenset[str]:
    """The attributes that one of our own classes defines or may read."""
    names, codes = set(vars(cls)), []
    for member in vars(cls).values():
        function = getattr(member, "__func__", None) or getattr(member, "fget", member)
        codes += [function.__code__] if isinstance(function, types.FunctionType) else []
    for code in codes:
        names.update(code.co_names, (each for each in code.co_consts if type(each) is str))
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return frozenset(name for name in names if not name.startswith("__"))
