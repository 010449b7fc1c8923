"""What `vectorize` and `guvectorize` share: how a call finds its plan."""

import contextlib
import inspect
import pickle
import pkgutil
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbgrad.backends.base import Launch
from nbgrad.core.spec import Key
from nbgrad.graph.base import check_tensor
from nbgrad.graph.modes import mode
from nbgrad.graph.mutation import check_result_fits
from nbgrad.graph.out import deliver
from nbgrad.graph.overrides import claimants, intercept
from nbgrad.graph.plans import SPECS, Plans
from nbgrad.ops.creation import tensor
from nbgrad.ops.host import from_numpy
from nbgrad.ufuncs.language.constants import Constants
from nbgrad.ufuncs.language.frames import python_function, signature_of
from nbgrad.ufuncs.signatures import Signature

_TARGETS = ("cpu", "parallel", "cuda")


def check_options(decorator: str, options: dict[str, Any]) -> None:
    """Numba's are permissions or requests that are always met, so they change nothing."""
    for name in options.keys() - {"nopython", "cache", "fastmath", "target", "boundscheck"}:
        raise TypeError(f"{decorator}() has no option {name!r}")
    if options.get("target", "cpu") not in _TARGETS:
        raise ValueError(f"target must be one of {_TARGETS}, not {options['target']!r}")


def checked_function(given: Any) -> types.FunctionType:
    function = python_function(given)
    if not isinstance(function, types.FunctionType):
        raise TypeError(f"a kernel is made from a Python function, not a {type(given).__name__}")
    return function


class Kernel:
    """A function of tensors and numbers. ``py_func`` is the Python function behind it."""

    def __init__(self, function: types.FunctionType, inputs: int, signatures: Sequence[Signature]):
        self.py_func = self.__wrapped__ = function
        self.__name__, self.__qualname__ = function.__name__, function.__qualname__
        self.__doc__ = function.__doc__
        self._input_count, self._signatures = inputs, signatures
        self._rule: Any = None  # a derivative that the user has written
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._constants, self._plans = Constants(), Plans(self.__name__, self._plan)
        self._lowered: dict[Any, Any] = {}
        self._constants.read(getattr, self, "_rule")

    def _plan(self, keys: Sequence[Key], *outputs: Any) -> Launch:
        """``outputs`` are the shapes of those that the caller gave, if that matters."""
        raise NotImplementedError

    def _shapes_that_matter(self, outs: Sequence[Any]) -> tuple[Any, ...]:
        return ()

    def _core_rank(self, output: int) -> int:
        return 0

    def __call__(self, *operands: Any, **keywords: Any) -> Any:
        if not self._constants.still_hold():
            self._start_afresh()
        if mode.recorder is not None:
            mode.recorder.depend_on(self._constants.still_hold)
        plan = self._plans.table.get(tuple(map(getattr, operands, SPECS, map(type, operands))))
        return self._slowly(operands, keywords) if plan is None or keywords else plan(*operands)

    def _slowly(self, operands: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if claimants((*operands, *keywords.values())):
            return intercept(self, operands, keywords)
        count, name = self._input_count, self.__name__
        parameters = list(signature_of(self.py_func).parameters.values())
        outs, has_out = operands[count:], "out" not in [each.name for each in parameters[:count]]
        if has_out and (out := keywords.pop("out", None)) is not None:
            outs += out if isinstance(out, tuple) else (out,)
        try:
            bound = inspect.Signature(parameters[:count]).bind(*operands[:count], **keywords)
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        bound.apply_defaults()
        inputs = [tensor(x) if isinstance(x, np.ndarray) else x for x in bound.arguments.values()]
        are_numpys = [isinstance(each, np.ndarray) for each in outs]
        outs = tuple(from_numpy(x) if is_numpys else x for x, is_numpys in zip(outs, are_numpys))
        shapes = self._shapes_that_matter(outs)
        results = self._plans.miss(inputs, shapes)
        if not outs:
            return results
        every = results if isinstance(results, tuple) else (results,)
        if len(outs) != len(every):
            raise TypeError(
                f"{name}() takes {count} inputs and {len(every)} outputs, "
                f"but was given {count + len(outs)} in all"
            )
        every = tuple(
            self._spread(result, outs[i], self._core_rank(i), not (are_numpys[i] or shapes))
            for i, result in enumerate(every)
        )
        for result, out in zip(every, outs):
            if shapes and result.requires_grad:  # there is no other way to call it
                check_result_fits(result._spec, out._spec)
                out.copy_(result)
            else:
                deliver(name, result, out, casts=True)
        return outs if isinstance(results, tuple) else outs[0]

    def _spread(self, result: Any, out: Any, rank: int, may_resize: bool) -> Any:
        """As in Numba, the inputs broadcast to the batch of an output."""
        check_tensor(out, self.__name__, "out")
        pairs = enumerate(zip(result.shape[::-1], out.shape[::-1]))
        fits = all(have == want or (have == 1 and dim >= rank) for dim, (have, want) in pairs)
        if fits and out.numel() and result.ndim <= out.ndim:
            return result.expand(out.shape)
        if result.shape != out.shape and not may_resize:
            raise ValueError(
                f"{self.__name__}(): an output of shape {list(out.shape)} cannot hold a result "
                f"of shape {list(result.shape)}"
            )
        return result

    def __repr__(self) -> str:
        return f"<nbgrad kernel {self.__qualname__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as a function is."""
        name = f"{self.py_func.__module__}:{self.__qualname__}"
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(name) is self:
                return pkgutil.resolve_name, (name,)
        raise pickle.PicklingError(
            f"a kernel is pickled by name, and {name} is not this one: "
            "use the decorator on a function at the top of a module"
        )

    def __copy__(self) -> Kernel:
        return self

    def __deepcopy__(self, memo: Any) -> Kernel:
        return self
