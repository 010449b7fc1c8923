"""The types that a helper's `numba.njit` declares, which convert the numbers that they hold."""

from typing import Any

from nbgrad.ufuncs.language import library, scalars
from nbgrad.ufuncs.language.builder import Builder
from nbgrad.ufuncs.language.values import is_scalar

RESULT = "return"  # which is no variable's name


def _is_float(kind: Any) -> bool:
    return str(kind).startswith("float")


def declared_by(function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Numba's types by variable. Of several signatures, the widest that truncates least is used."""
    if not hasattr(function, "nopython_signatures"):
        return {}
    if function._can_compile:  # its signatures only record the calls that it has had
        return function.locals

    def misfit(signature: Any) -> tuple[int, int, int]:
        changes = [
            _is_float(kind) - (isinstance(x, float) or "float" in str(getattr(x, "dtype", "")))
            for kind, x in zip(signature.args, arguments.values())
            if is_scalar(x)
        ]
        width = sum(getattr(kind, "bitwidth", 0) for kind in signature.args)
        return changes.count(-1), changes.count(1), -width

    best = min(function.nopython_signatures, key=misfit)
    return dict(zip(arguments, best.args)) | function.locals | {RESULT: best.return_type}


def as_declared(builder: Builder, value: Any, kind: Any) -> Any:
    """A float keeps the kernel's width."""
    if kind is None or not is_scalar(value):
        return value
    if _is_float(kind):
        return scalars.floats(builder, value)[0]
    return library.conversion(kind)(builder, value)
