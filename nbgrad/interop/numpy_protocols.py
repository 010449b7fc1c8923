"""``__array_ufunc__`` and ``__array_function__``, which send NumPy's calls to our operators."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.core.promotion import can_cast
from nbgrad.graph.base import AnyTensor
from nbgrad.graph.plans import is_array
from nbgrad.interop import numpy_mathematics, numpy_shapes, numpy_ufuncs  # noqa: F401 - they register
from nbgrad.interop.callers import expects_arrays
from nbgrad.interop.numpy_fallback import loses_nothing, run_in_numpy
from nbgrad.interop.operands import as_dtype, promoted, tensors_in
from nbgrad.interop.registry import FUNCTIONS
from nbgrad.ops import host

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

# With the name of the first argument, which they write to.
_WRITERS = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}
# They come here by ``like=``.
_CONVERTERS = {np.array, np.asarray, np.asanyarray}
_FACTORIES = {np.arange, np.empty, np.eye, np.full, np.identity, np.ones, np.tri, np.zeros}


def array_ufunc(self: Tensor, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    outs = kwargs.get("out", ())
    for each in (*inputs, *outs):
        if hasattr(each, "__array_ufunc__") and not (isinstance(each, AnyTensor) or is_array(each)):
            return NotImplemented
    result = _attempt(numpy_ufuncs.implementation(ufunc, method), inputs, kwargs, outs)
    if result is not NotImplemented:
        return result
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    written = inputs[:1] if method == "at" else [each for each in outs if each is not None]
    return run_in_numpy(f"ufunc {name}", getattr(ufunc, method), inputs, kwargs, written)


def array_function(
    self: Tensor, func: Any, types: Collection[type], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if not all(issubclass(each, (AnyTensor, np.ndarray)) for each in types):
        return NotImplemented
    outs = () if kwargs.get("out") is None else (kwargs["out"],)
    ours = _converter(self, func) if func in _CONVERTERS else FUNCTIONS.get(func)
    if expects_arrays(sys._getframe().f_back) and loses_nothing([*args, *kwargs.values()]):
        ours = None
    try:
        result = _attempt(ours, args, kwargs, outs)
    except NotImplementedError:  # for this dtype, as with the largest of complex numbers
        result = NotImplemented
    if result is not NotImplemented:
        return result
    if func in _WRITERS:
        outs = (args[0] if args else kwargs.get(_WRITERS[func]),)
    outs += tuple(each for each in args[_place_of_out(func)] if each is not None)
    result = run_in_numpy(f"{func.__module__}.{func.__name__}", func, args, kwargs, outs)
    is_like = func in _FACTORIES or func in _CONVERTERS
    return host.from_data(result, None).to(self.device) if is_like else result


@functools.cache
def _place_of_out(func: Any) -> slice:
    """Where ``out`` is among the arguments, if it is given by position."""
    for place, each in enumerate(inspect.signature(func).parameters.values()):
        if each.name == "out" and each.kind is each.POSITIONAL_OR_KEYWORD:
            return slice(place, place + 1)
    return slice(0)


def _converter(like: Tensor, func: Any) -> Callable[..., Tensor]:
    def convert(object: Any, dtype: Any = None) -> Tensor:
        (result,) = promoted(object, dtype=as_dtype(dtype), beside=[like])
        return result.clone() if func is np.array else result

    return convert


def _attempt(
    ours: Callable[..., Any] | None,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    outs: Sequence[Any],
) -> Any:
    if ours is None or len(outs) > 1:
        return NotImplemented
    if kwargs:
        kwargs = {key: value for key, value in kwargs.items() if not _says_nothing(key, value)}
    try:
        result = ours(*args, **kwargs)
    except host.UnfitArrayError:
        if any(map(host.is_differentiated, tensors_in([*args, *kwargs.values()]))):
            raise
        return NotImplemented
    except TypeError:
        if _takes(ours, args, kwargs):
            raise
        return NotImplemented
    return _delivered(result, outs[0]) if outs and result is not NotImplemented else result


def _says_nothing(keyword: str, value: Any) -> bool:
    """``out`` is dealt with here, and NumPy's own code passes defaults on by name."""
    is_default = (keyword == "where" and value is True) or (keyword == "dtype" and value is None)
    return keyword == "out" or is_default or value is np._NoValue


def _takes(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _delivered(result: Tensor, out: Any) -> Any:
    if np.broadcast_shapes(result.shape, np.shape(out)) != np.shape(out):
        raise ValueError(f"out has shape {np.shape(out)}, but the result {tuple(result.shape)}")
    if isinstance(out, AnyTensor):
        if not can_cast(result.dtype, out.dtype):
            raise TypeError(f"cannot cast the result from {result.dtype} to out's {out.dtype}")
        return out.copy_(result)
    if host.is_differentiated(result):
        raise TypeError(
            "writing to a NumPy array, as `array += tensor` does, would lose the gradient. Write "
            "`array = array + tensor`, or start from np.zeros_like(tensor)."
        )
    np.copyto(out, host.host_values(result))
    return out
