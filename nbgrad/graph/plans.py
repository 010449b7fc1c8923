"""The plan cache. An operator call is a lookup by its operands' specs, then a call.

Checking, promotion, broadcasting and the choice of kernel happen only on a miss.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from nbgrad.backends.base import Launch
from nbgrad.core.dtypes import OF_NUMBER
from nbgrad.core.spec import SPARSE, STALE, SUBCLASS, Key, Spec
from nbgrad.graph.base import AnyTensor, check_tensor
from nbgrad.graph.modes import mode

PLAN_LIMIT = 20_000  # over all operators; on reaching it, the cache starts afresh
VARIANT_LIMIT = 64  # the same, for what one plan keeps by the layouts of gradients or the like
SPECS = itertools.repeat("_spec")  # for `map(getattr, operands, SPECS, ...)`, the quickest key

_all_plans: weakref.WeakSet[Plans] = weakref.WeakSet()
_plan_count = 0
_sparse_operators: dict[str, Launch] = {}


def clear_plans() -> None:
    global _plan_count
    _plan_count = 0
    for plans in list(_all_plans):
        plans.table.clear()


def remember[Variant](variants: dict[Any, Variant], key: Any, variant: Variant) -> Variant:
    if len(variants) >= VARIANT_LIMIT:
        variants.clear()
    variants[key] = variant
    return variant


def as_operand(value: Any) -> Any:
    """A tensor or a plain Python number; None for what cannot be an operand."""
    if isinstance(value, AnyTensor) or type(value) in OF_NUMBER:
        return value
    if isinstance(value, np.generic):
        value = value.item()
    return next((kind(value) for kind in OF_NUMBER if isinstance(value, kind)), None)


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array or pandas' data, which may stand beside a tensor."""
    is_pandas = hasattr(value, "__pandas_priority__") and not isinstance(value, AnyTensor)
    return is_pandas or isinstance(value, np.ndarray)


def key_of(operand: Any) -> Key:
    return operand._spec if isinstance(operand, AnyTensor) else type(operand)


def flags_of(keys: Sequence[Key | None]) -> int:
    flags = 0
    for key in keys:
        if isinstance(key, Spec):
            flags |= key.flags
    return flags


def refuse_float(name: str, parameter: Any) -> NoReturn:
    """No parameter is a float. This cannot wait for a miss, as 1.0 would find the plan for 1."""
    raise TypeError(f"{name}: expected an int, not a float, but got {parameter}")


def _frozen(parameter: Any) -> Any:
    """A parameter as a value that can be a key and will not change."""
    if isinstance(parameter, (tuple, list, range)):
        return tuple([_frozen(item) for item in parameter])
    if isinstance(parameter, (AnyTensor, np.generic, np.ndarray)):
        return _frozen(parameter.tolist())
    if type(parameter) is float:
        refuse_float("index or size", parameter)
    return parameter


def sparse_operator(name: str) -> Callable[[Launch], Launch]:
    """Decorate what a `planned` operator does with a sparse tensor, given the same arguments."""
    return lambda function: _sparse_operators.setdefault(name, function)


def refuse_sparse(what: str) -> NoReturn:
    raise NotImplementedError(f"{what} is not supported for sparse tensors: call to_dense() first")


class Plans:
    """The plans of one operator, keyed by its operands' keys followed by its parameters.

    ``build(keys, *parameters)`` makes a plan: a function of the operands alone.
    """

    def __init__(self, name: str, build: Callable[..., Launch]) -> None:
        self.name, self.build = name, build
        self.table: dict[Any, Launch] = {}
        _all_plans.add(self)

    def find(self, keys: Sequence[Key], parameters: tuple[Any, ...] = ()) -> Launch:
        if flags_of(keys) & SPARSE:  # never cached, so no primitive's lookup can find a plan
            if type(self) is not Plans or self.name not in _sparse_operators:
                refuse_sparse(f"{self.name}()")
            return lambda tensor: _sparse_operators[self.name](tensor, *parameters)
        # A subclass's plan is kept where only a miss finds it, as that is where it is consulted.
        key = (None, *keys, *parameters) if flags_of(keys) & SUBCLASS else (*keys, *parameters)
        plan = self.table.get(key)
        if plan is None:
            mode.planning = self.name
            plan = self.keep(key, self.build(tuple(keys), *parameters))
        return plan

    def keep(self, key: Any, plan: Launch) -> Launch:
        global _plan_count
        if _plan_count >= PLAN_LIMIT:
            clear_plans()
        _plan_count += 1
        self.table[key] = plan
        return plan

    def miss(self, operands: Sequence[Any], parameters: tuple[Any, ...] = ()) -> Any:
        """Run a call that the table does not have as it was spelled."""
        plain = [as_operand(operand) for operand in operands]
        for position, operand in enumerate(plain):
            if operand is None:
                given = operands[position]
                tensors = [each for each in operands if isinstance(each, AnyTensor)]
                if not (tensors and is_array(given)):
                    raise TypeError(
                        f"{self.name}(): expected a Tensor or a number, not {type(given).__name__}"
                    )
                plain[position] = tensors[0]._array_beside(given, tensors)
            elif isinstance(operand, AnyTensor) and operand._spec.flags & STALE:
                operand._refresh()
        return self.find([key_of(operand) for operand in plain], _frozen(parameters))(*plain)

    def call(self, operands: Sequence[Any], *parameters: Any) -> Any:
        if parameters and type(parameters[0]) is float:
            refuse_float(self.name, parameters[0])
        key = [getattr(operand, "_spec", type(operand)) for operand in operands]
        try:
            plan = self.table.get(tuple(key) + parameters)
        except TypeError:
            plan = None
        return self.miss(operands, parameters) if plan is None else plan(*operands)

    def on_tensor(self) -> Callable[..., Any]:
        """The operator as a function of one tensor, then the parameters."""
        lookup, miss, name = self.table.get, self.miss, self.name

        def call(tensor: Any, *parameters: Any) -> Any:
            for parameter in parameters:
                kind = type(parameter)
                if kind is float or (kind is tuple and float in map(type, parameter)):
                    refuse_float(name, parameter)
            try:
                plan = lookup((tensor._spec,) + parameters)  # noqa: RUF005 - this is quicker
            except AttributeError, TypeError:
                plan = None
            if plan is not None:
                return plan(tensor)
            check_tensor(tensor, name)
            return miss((tensor,), parameters)

        return call

    def on_pair(self) -> Callable[[Any, Any], Any]:
        """The operator as a function of two operands."""
        lookup, miss = self.table.get, self.miss

        def call(first: Any, second: Any) -> Any:
            plan = lookup(
                (getattr(first, "_spec", type(first)), getattr(second, "_spec", type(second)))
            )
            return miss((first, second)) if plan is None else plan(first, second)

        return call
