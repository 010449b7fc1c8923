"""`vectorize`."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from nbgrad.backends.base import Launch
from nbgrad.core.dtypes import INTEGER, bool_, int64
from nbgrad.core.dtypes import dtype as DType
from nbgrad.core.promotion import common_dtype
from nbgrad.core.spec import Key
from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.routines.statements import Routine
from nbgrad.kernels.routines.terms import TRUE, given
from nbgrad.ufuncs.derivatives.slopes import applied, keeping_rules, supplied
from nbgrad.ufuncs.elementwise import Elementwise, with_status
from nbgrad.ufuncs.kernel import Kernel, check_options, checked_function
from nbgrad.ufuncs.language.builder import Builder, DeadEnd
from nbgrad.ufuncs.language.constants import Constants
from nbgrad.ufuncs.language.frames import inline, refuse_at, signature_of
from nbgrad.ufuncs.language.values import describe, is_scalar
from nbgrad.ufuncs.signatures import parse_signatures, typing_of


def _lower(
    function: Any,
    inputs: Sequence[DType],
    floats: DType,
    constants: Constants,
    is_guarded: bool = False,
) -> tuple[Routine, bool]:
    """The routine, and whether the function returns a tuple.

    One that ``is_guarded`` takes a bool last, without which it runs no loop and checks nothing.
    """
    builder = Builder(floats, constants, has_arrays=False)
    parameters = tuple(given(int64 if each.kind == INTEGER else each) for each in inputs)
    guard = builder.guard = given(bool_) if is_guarded else TRUE

    def on_return(value: Any) -> None:
        if not all(map(is_scalar, value if isinstance(value, tuple) and value else [value])):
            problem = f"vectorize needs a number or a tuple of numbers, not {describe(value)}"
            builder.refuse(f"{problem}: return one on every path")

    builder.on_return = on_return
    try:
        returned = keeping_rules(inline, builder, function, *parameters)
    except DeadEnd:  # it always raises
        returned = 0.0
    values = returned if isinstance(returned, tuple) else (returned,)
    kinds = [builder.common([each]) for each in values]
    results = (builder.cast(x, floats if k.is_floating_point else k) for x, k in zip(values, kinds))
    parameters += (guard,) * is_guarded
    return Routine(builder.block, parameters=parameters, results=(*results,)), values is returned


def _operators(
    name: str, routine: Routine, kinds: Sequence[DType], partial: Any = None
) -> list[Elementwise]:
    faults = routine.faults
    whole = with_status(routine) if faults else routine
    status = whole.results[len(kinds) :]
    return [
        Elementwise(name, whole.but(results=(result, *status)), dtype, faults, partial)
        for result, dtype in zip(whole.results, kinds)
    ]


class _Partials:
    """A derivative that the user has written, for one set of dtypes. It is lowered on first use."""

    def __init__(
        self,
        function: Any,
        inputs: Sequence[DType],
        floats: DType,
        constants: Constants,
        is_guarded: bool = False,
    ):
        self.is_guarded = is_guarded
        self.name, self.function, self.floats = "partials", function, floats
        self.inputs, self.constants = (*inputs, floats.computed_as), constants

    @functools.cached_property
    def operators(self) -> list[Elementwise]:
        computed, count = self.floats.computed_as, len(self.inputs) - 1
        routine, _ = _lower(self.function, self.inputs, computed, self.constants, self.is_guarded)
        if len(routine.results) != count:
            refuse_at(
                self.function, f"a derivative must return one partial for each of {count} arguments"
            )
        routine = routine.but(results=tuple(each.cast(computed) for each in routine.results))
        return _operators(self.function.__name__, routine, [self.floats] * count)

    def partial(self, index: int, arguments: Sequence[Expr], out: Expr) -> Expr:
        """Inside another kernel. The last argument is whether that has reached the call."""
        *values, is_reached = arguments
        slope, *status = applied(self.operators[index].routine, [*values, out, is_reached])
        return select(status[0] == 0, slope, math.nan) if status else slope


class Vectorized(Kernel):
    def derivative(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate a function that gives the partial derivatives, one for each argument.

        It takes the arguments and then the result, and is written in the language of kernels.
        """
        rule = checked_function(function)
        if rule.__code__.co_argcount != self._input_count + 1:
            raise TypeError(f"a derivative takes the {self._input_count} arguments and the result")
        self._rule = rule
        return function

    def _plan(self, keys: Sequence[Key], *outputs: Any) -> Launch:
        typing, common = typing_of(self.__name__, keys, self._signatures), common_dtype(keys)
        whole = common if common.kind == INTEGER else int64
        if (typing, whole) not in self._lowered:
            floats, inputs, signature = typing
            routine, is_tuple = _lower(self.py_func, inputs, floats.computed_as, self._constants)
            usual = {bool_: bool_, int64: whole}
            kinds = [
                (signature and signature.result) or usual.get(x.dtype, floats)
                for x in routine.results
            ]
            partial = None
            if self._rule is not None:
                self._check_one_result(is_tuple)
                partials = _Partials(self._rule, inputs, floats, self._constants)
                partial = lambda index: partials.operators[index]  # noqa: E731
            results = (
                x.cast(k.computed_as) if k.is_floating_point else x
                for x, k in zip(routine.results, kinds)
            )
            operators = _operators(self.__name__, routine.but(results=(*results,)), kinds, partial)
            self._lowered[typing, whole] = operators, is_tuple
        operators, is_tuple = self._lowered[typing, whole]
        plans = [each.primitive.find(keys) for each in operators]
        return (
            (lambda *operands: tuple([plan(*operands) for plan in plans])) if is_tuple else plans[0]
        )

    def _check_one_result(self, is_tuple: bool) -> None:
        if is_tuple:
            refuse_at(
                self.py_func, "a derivative is for one result: use guvectorize and its adjoint"
            )

    def _inline(self, builder: Builder, *args: Any, **kwargs: Any) -> Any:
        """A call from another kernel."""
        value = inline(builder, self.py_func, *args, **kwargs)
        if builder.constants.read(getattr, self, "_rule") is None:
            return value
        self._check_one_result(isinstance(value, tuple))
        bound = signature_of(self.py_func).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = [builder.alike([each])[0] for each in bound.arguments.values()]
        (value,) = builder.alike([value], builder.floats)
        dtypes = [each.dtype for each in arguments]
        rule = _Partials(self._rule, dtypes, value.dtype, builder.constants, is_guarded=True)
        return supplied(rule, [*arguments, builder.in_loops & builder.guard], value)


def vectorize(signatures: Any = (), /, **options: Any) -> Any:
    """Make an operator of a function of numbers, which may branch and loop.

    It broadcasts and promotes as the built-in ones do, and is differentiable to any order. A list
    of Numba's type signatures is optional. Numba's ``nopython``, ``cache``, ``fastmath`` and
    ``target`` are accepted, and change nothing.

    >>> import math
    >>> @nbgrad.vectorize
    ... def root(x):
    ...     return math.sqrt(x) if x > 0 else 0.0
    >>> x = nbgrad.tensor([-1.0, 4.0], requires_grad=True)
    >>> nbgrad.autograd.grad(root(x).sum(), x)
    (tensor([0.0000, 0.2500]),)
    """
    check_options("vectorize", options)

    def decorate(given: Callable[..., Any], signatures: Any = signatures) -> Vectorized:
        function = checked_function(given)
        code = function.__code__
        if not code.co_argcount or code.co_kwonlyargcount or code.co_flags & inspect.CO_VARARGS:
            raise TypeError(f"{function.__name__} must take a fixed number of positional arguments")
        return Vectorized(
            function, code.co_argcount, parse_signatures(signatures, code.co_argcount)
        )

    is_function = callable(signatures) and not hasattr(signatures, "return_type")
    return decorate(signatures, ()) if is_function else decorate
