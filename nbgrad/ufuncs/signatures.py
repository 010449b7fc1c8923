"""Numba's type signatures and layouts, and the dtypes that a call works in."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgrad.core import dtypes
from nbgrad.core.dtypes import FLOATING
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.promotion import common_dtype, promote_types
from nbgrad.core.spec import Key, Spec, dtype_of

_NAME = re.compile(r"[A-Za-z_][\w.]*")
_NUMBAS = {"boolean": "bool", "b1": "bool", "float_": "float32", "int_": "int64"}
_TUPLE = re.compile(r"(Uni)?Tuple")
_OPERANDS = re.compile(r"\([\w,]*\)(?:,\([\w,]*\))*,?")

type Core = tuple[str | int, ...]  # an operand's own dimensions, each a name or a size


class Layout(NamedTuple):
    inputs: tuple[Core, ...]
    outputs: tuple[Core, ...]

    @classmethod
    def parse(cls, text: str) -> Layout:
        sides = "".join(text.split()).split("->")
        if len(sides) != 2 or not all(map(_OPERANDS.fullmatch, sides)):
            raise ValueError(f"a layout has inputs and outputs, as '(n),()->(n)', not {text!r}")
        inputs, outputs = (
            tuple(
                tuple(int(dim) if dim.isdigit() else dim for dim in re.findall(r"\w+", operand))
                for operand in re.findall(r"\(.*?\)", side)
            )
            for side in sides
        )
        return cls(inputs, outputs)


class Signature(NamedTuple):
    arguments: tuple[DType, ...]
    result: DType | None


def _dtype(kind: Any) -> DType | None:
    """Of a type of Numba's or its name. None for one that leaves the result's dtype open."""
    name = str(getattr(kind, "dtype", kind)).rpartition(".")[2]
    if name in ("void", "none", "None") or _TUPLE.match(str(kind)):
        return None
    found = dtypes.FROM_NUMPY.get(np.dtype(_NUMBAS.get(name, name)))
    if found is None or found.is_complex:
        raise TypeError(f"a kernel takes real numbers and signed integers, not {name}")
    return found


def _parsed(signature: Any) -> Signature:
    result: Any = getattr(signature, "return_type", None)
    arguments = getattr(signature, "args", signature)
    if isinstance(signature, str):
        head, _, tail = re.sub(r"\[.*?\]", "", signature).rpartition("(")
        result, arguments = "".join(_NAME.findall(head)[:1]) or None, _NAME.findall(tail)
    found: Any = tuple(map(_dtype, arguments))
    if not found or None in found:
        raise TypeError(f"a signature looks like 'float64(float64, float64)', not {signature!r}")
    return Signature(found, _dtype(result))


def parse_signatures(given: Any, count: int) -> list[Signature]:
    """Each must have ``count`` arguments."""
    is_several = isinstance(given, list) or (
        isinstance(given, tuple)
        and all(isinstance(each, (str, tuple)) or hasattr(each, "args") for each in given)
    )
    found = [_parsed(each) for each in (given if is_several else [given])]
    for each in found:
        if len(each.arguments) != count:
            raise TypeError(f"a signature has {len(each.arguments)} types, but {count} are needed")
    return found


class Typing(NamedTuple):
    floats: DType  # of a floating result; literals are computed as that is
    inputs: tuple[DType, ...]  # as the function sees them
    signature: Signature | None = None


def typing_of(name: str, keys: Sequence[Key], signatures: Sequence[Signature]) -> Typing:
    """Floats take one dtype by the usual promotion, and integers stay integers."""
    common = common_dtype(keys)
    if common.is_complex:
        raise TypeError(f"{name}() takes real numbers: pass a complex tensor as .real and .imag")
    floats = common if common.is_floating_point else dtypes.get_default_dtype()
    own = [dtype_of(key) for key in keys]
    seen = tuple(floats.computed_as if each.kind == FLOATING else each for each in own)
    if not signatures:
        return Typing(floats, seen)

    def accepts(signature: Signature, exactly: bool) -> bool:
        return all(
            (has is wanted if exactly else np.can_cast(has.numpy, wanted.numpy))
            if isinstance(key, Spec) or (has.kind == FLOATING and exactly)
            else has.kind <= wanted.kind
            for key, has, wanted in zip(keys, seen, signature.arguments)
        )

    fitting = [each for exactly in (True, False) for each in signatures if accepts(each, exactly)]
    if not fitting:
        names = ", ".join(each.name for each in own)
        raise TypeError(f"{name}() has no signature that takes ({names}): add one, or give none")
    arguments, result = signature = fitting[0]
    declared = [each for each in (*arguments, result) if each and each.is_floating_point]
    floats = functools.reduce(promote_types, declared) if declared else floats
    return Typing(floats, tuple(each.computed_as for each in arguments[: len(keys)]), signature)
