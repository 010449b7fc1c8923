"""NumPy's ``axis=`` and ``keepdims=``, as other spellings of ``dim=`` and ``keepdim=``."""

import types
from collections.abc import Mapping
from typing import Any

from nbgrad.graph.naming import wrap_in_place

_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}
_TOO_QUICK_TO_WRAP = ("size", "stride")


def accept_numpy_keywords(*namespaces: Mapping[str, Any]) -> None:
    """Teach them to each public function that has ``dim``."""
    for namespace in namespaces:
        for name, function in namespace.items():
            is_public = not name.startswith("_") and name not in _TOO_QUICK_TO_WRAP
            if is_public and type(function) is types.FunctionType:
                code = function.__code__
                parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                if "dim" in parameters and not function.__module__.startswith("nbgrad.core"):
                    wrap_in_place(function, _wrapper, _respelled)


def _wrapper(*args: Any, _parts: Any = None, **kwargs: Any) -> Any:
    if not kwargs:
        return _parts[0](*args)
    if "axis" in kwargs or "keepdims" in kwargs:
        kwargs = _parts[1](_parts[0].__name__, kwargs)
    return _parts[0](*args, **kwargs)


def _respelled(function: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    for numpys, ours in _SPELLINGS.items():
        if numpys in kwargs and ours in kwargs:
            raise TypeError(f"{function}() got both {ours}= and {numpys}=, which mean the same")
    return {_SPELLINGS.get(name, name): value for name, value in kwargs.items()}
