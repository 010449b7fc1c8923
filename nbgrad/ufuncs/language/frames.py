"""One call of a function: what each of its instructions does to the routine."""

import annotationlib
import builtins
import functools
import inspect
import operator
import re
import types
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from nbgrad.core.critical import loads_code
from nbgrad.core.dtypes import dtype as DType
from nbgrad.jit.purity import is_atom, is_trusted
from nbgrad.kernels.expr import Expr
from nbgrad.ufuncs.language import arrays, library, prelude, scalars
from nbgrad.ufuncs.language.builder import Builder, DeadEnd, KernelError, place_in
from nbgrad.ufuncs.language.bytecode import Flow, obstacle_in
from nbgrad.ufuncs.language.constants import LARGEST_TABLE, as_constant
from nbgrad.ufuncs.language.control import Control
from nbgrad.ufuncs.language.declarations import RESULT, as_declared, declared_by
from nbgrad.ufuncs.language.values import (
    UNBOUND,
    Array,
    Items,
    Listed,
    Table,
    Unsure,
    describe,
    is_scalar,
    like,
)

_PURE_MODULES = "math", "numpy", "nbgrad", "operator", "numba"
_cell_contents = operator.attrgetter("cell_contents")


def python_function(function: Any) -> Any:
    """The function inside one of Numba's decorators, or else the object itself."""
    function = getattr(function, "_dispatcher", function)
    return getattr(function, "py_func", function)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple) and not isinstance(value, Table)


def refuse_at(function: types.FunctionType, problem: str) -> NoReturn:
    raise KernelError(problem + place_in(function.__code__, function.__code__.co_firstlineno))


def signature_of(function: types.FunctionType) -> inspect.Signature:
    """Its annotations may name things that only a type checker has."""
    lenient = annotationlib.Format.FORWARDREF
    return inspect.signature(function, follow_wrapped=False, annotation_format=lenient)


def inline(builder: Builder, called: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Lower a call of a Python function, or of one that Numba has wrapped, and give its result."""
    function = python_function(called)
    if any(frame.function is function and frame.is_users for frame in builder.frames):
        builder.refuse(f"{function.__name__} calls itself: write the recursion as a loop")
    bound = signature_of(function).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = {name: as_constant(value) for name, value in bound.arguments.items()}
    frame = Frame(builder, function, [*arguments.values()], declared_by(called, arguments))
    result = frame.run()
    builder.frames.pop()
    return result


class Frame(Control):
    def __init__(
        self,
        builder: Builder,
        function: types.FunctionType,
        arguments: Sequence[Any],
        declared: dict[str, Any],
    ):
        self.builder, self.function, self.arguments = builder, function, arguments
        self.declared = declared
        self.code, self.line = function.__code__, function.__code__.co_firstlineno
        self.is_users = function.__globals__ is not vars(prelude)
        builder.frames.append(self)
        if function not in builder.flows:
            builder.flows[function] = self._parse()
        super().__init__(builder, builder.flows[function])

    @loads_code
    def _parse(self) -> Flow:
        from numba.core import errors

        if (obstacle := obstacle_in(self.code)) is not None:
            self.line = obstacle[0]
            self.builder.refuse(obstacle[1])
        try:
            return Flow(self.function)
        except errors.NotDefinedError as error:
            self.line, name = vars(error)["loc"].line, vars(error)["name"]
            problem = f"{name!r} is read above its first assignment: give it a value earlier"
        except (errors.NumbaError, errors.UnsupportedBytecodeError, ValueError) as error:
            problem = f"Numba cannot read this function: {str(error).strip().splitlines()[0]}"
        self.builder.refuse(problem)

    def held(self) -> Iterable[Any]:
        return *self.variables.values(), *self.arguments

    def locate(self, label: int) -> None:
        self.line = self.flow.blocks[label].body[0].loc.line

    def execute(self, label: int) -> None:
        for instruction in self.flow.blocks[label].body:
            kind = type(instruction).__name__
            self.line = instruction.loc.line
            self.builder.path.append(id(instruction))
            self._perform(kind, instruction)
            self.builder.path.pop()

    def _perform(self, kind: str, instruction: Any) -> None:
        builder, get = self.builder, self.get
        builder.work += kind != "Assign" or type(instruction.value).__name__ != "Var"
        match kind:
            case "Assign":
                self._assign(instruction.target, self._value(instruction.value))
            case "Del":
                self.variables[instruction.value] = UNBOUND
            case "SetItem":
                self._setitem(
                    get(instruction.target), get(instruction.index), get(instruction.value)
                )
            case "Jump":
                self.go(instruction.target)
            case "Branch":
                self.branch(
                    builder.truth(get(instruction.cond)), instruction.truebr, instruction.falsebr
                )
            case "Return":
                value = as_declared(builder, get(instruction.value), self.declared.get(RESULT))
                if builder.frames[0] is self:
                    builder.on_return(value)
                self.give(value)
            case "Raise":
                self._raise(instruction.exception and get(instruction.exception))
            case _:
                builder.refuse(f"a kernel has no statement of the kind {kind}")

    def _assign(self, target: Any, value: Any) -> None:
        if isinstance(value, Items) and value.is_iterator and self.is_users and not target.is_temp:
            self.builder.refuse("a variable cannot hold an iterator: write it in the `for` itself")
        self.variables[target.name] = as_declared(
            self.builder, value, self.declared.get(target.name)
        )

    def _raise(self, error: Any) -> NoReturn:
        error = self.call(error) if isinstance(error, type) else error
        if not isinstance(error, BaseException):
            self.builder.refuse("raise needs an exception, such as ValueError('what is wrong')")
        try:
            type(error)(str(error))
        except TypeError:
            self.builder.refuse(
                "an exception in a kernel must take one message, as ValueError does"
            )
        self.builder.check(True, type(error), str(error))
        raise DeadEnd

    def get(self, variable: Any) -> Any:
        value = self.variables.get(variable.name, UNBOUND)
        if value is UNBOUND or isinstance(value, Unsure):
            is_unbound = value is UNBOUND or ~self.builder.truth(value.is_bound)
            message = f"the variable {variable.name!r} is read before it is assigned"
            self.builder.check(is_unbound, UnboundLocalError, message)
            if value is UNBOUND:
                raise DeadEnd
            value = self.variables[variable.name] = value.value
        return value

    def _value(self, source: Any) -> Any:
        read = self.builder.constants.read
        if type(getattr(source, "__dict__", {}).get("value")).__name__ == "UndefinedType":
            self.builder.refuse(f"the name {source.name!r} is not defined")
        match type(source).__name__:
            case "Var":
                return self.get(source)
            case "Arg":
                return self.arguments[source.index]
            case "Const":
                return source.value
            case "FreeVar":
                return read(_cell_contents, self.function.__closure__[source.index])  # type: ignore[index]
            case "Global":
                table = self.function.__globals__
                if source.name in table and table[source.name] is source.value:
                    return read(table.get, source.name) if self.is_users else source.value
                if self.is_users and hasattr(builtins, source.name):
                    read(table.get, source.name)  # a global may come to hide it
                return source.value
        return self._expression(source)

    def _expression(self, source: Any) -> Any:
        builder, get = self.builder, self.get
        match source.op:
            case "binop":
                return self._binary(source.fn, get(source.lhs), get(source.rhs))
            case "inplace_binop":
                if isinstance(get(source.lhs), Listed):
                    builder.refuse("a kernel cannot change a list: use a tuple, or a local array")
                return self._binary(source.immutable_fn, get(source.lhs), get(source.rhs))
            case "unary":
                return scalars.unary(builder, source.fn, get(source.value))
            case "call":
                args = [*map(get, source.args)]
                args += library.unpacked(builder, get(source.vararg)) if source.vararg else ()
                return self.call(get(source.func), *args, **{k: get(v) for k, v in source.kws})
            case "getattr":
                return self._attribute(get(source.value), source.attr)
            case "getitem":
                return self._getitem(get(source.value), get(source.index))
            case "static_getitem":
                return self._getitem(get(source.value), source.index)
            case "build_tuple" | "build_set":  # a set of constants, after `in`
                return tuple(map(get, source.items))
            case "build_list":
                return Listed(map(get, source.items))
            case "exhaust_iter":
                return library.unpacked(builder, get(source.value), source.count)
            case "getiter":
                return arrays.items_of(builder, get(source.value))
            case "iternext":
                return self.next_item
            case "pair_first" | "pair_second":
                return get(source.value)[source.op == "pair_second"]
            case "cast":
                return get(source.value)
            case "null":
                return None
        builder.refuse(f"a kernel has no expression of the kind {source.op}")

    def _binary(self, function: Any, x: Any, y: Any) -> Any:
        builder = self.builder
        if function in (operator.is_, operator.is_not):
            varies = any(isinstance(each, (Expr, Array, tuple)) for each in (x, y))
            if varies and x is not None and y is not None:
                builder.refuse("`is` is for None and other constants: compare numbers with ==")
            return function(x, y)
        if function is operator.contains:
            return self.call(prelude.contains, x, y)
        if function in (operator.eq, operator.ne):
            is_equal = self._equal(x, y)
            if is_equal is not None:
                return (
                    is_equal
                    if function is operator.eq
                    else scalars.unary(builder, operator.not_, is_equal)
                )
        if function is operator.add and _is_sequence(x) and _is_sequence(y):
            return like(x, x + y)
        if (
            function is operator.mul
            and _is_sequence(x)
            and isinstance(y, int)
            and y <= LARGEST_TABLE
        ):
            return like(x, x * y)
        return scalars.binary(builder, function, x, y)

    def _equal(self, x: Any, y: Any) -> Any:
        """For what is not arithmetic, or else None."""
        builder = self.builder
        if _is_sequence(x) and _is_sequence(y):
            found: Any = len(x) == len(y) and isinstance(x, Listed) == isinstance(y, Listed)
            for pair in zip(x, y):
                found = scalars.binary(
                    builder, operator.and_, found, self._binary(operator.eq, *pair)
                )
            return found
        if isinstance(x, DType) or isinstance(y, DType):
            return library.dtype_named(builder, x) is library.dtype_named(builder, y)
        if any(isinstance(each, (Expr, Array, Items, Table, np.ndarray)) for each in (x, y)):
            return None
        return bool(x == y)

    def _attribute(self, owner: Any, name: str) -> Any:
        builder = self.builder
        if isinstance(owner, (Array, Table)) or (isinstance(owner, tuple) and not self.is_users):
            return library.attribute(builder, owner, name)
        if isinstance(owner, DType) and name == "type":
            return owner.numpy.type
        if is_scalar(owner) or type(owner) in (tuple, Listed, Items) or not hasattr(owner, name):
            advice = ": use a local array" if isinstance(owner, tuple) else ""
            builder.refuse(f"{describe(owner)} has no attribute {name!r} in a kernel{advice}")
        if isinstance(owner, types.ModuleType) and owner.__name__.split(".")[0] in _PURE_MODULES:
            return as_constant(getattr(owner, name))
        if isinstance(getattr(owner, name), types.MethodType):
            builder.refuse(f"a kernel cannot call the method {name!r}: make it a plain function")
        return builder.constants.read(getattr, owner, name)

    def _getitem(self, owner: Any, index: Any) -> Any:
        builder = self.builder
        if isinstance(owner, Array):
            return arrays.getitem(builder, owner, index)
        if isinstance(owner, Table):
            return arrays.table_item(builder, owner, index)
        if isinstance(owner, tuple):
            return arrays.tuple_item(builder, like(owner, map(as_constant, owner)), index)
        if isinstance(owner, Items) and not self.is_users:
            return owner.at(index)
        if isinstance(owner, Mapping):
            if not is_atom(index) or index not in owner:
                builder.refuse("the key of a dict must be a constant that is in it: use a tuple")
            return builder.constants.read(operator.getitem, owner, index)
        if (
            isinstance(owner, Expr)
            and owner in builder.scalar_inputs
            and repr(index) in ("0", "()")
        ):
            return owner  # Numba passes these as arrays of one element, if its signature says so
        if not is_scalar(owner):
            builder.common([owner])
        builder.refuse("a number cannot be indexed: give this argument a dimension in the layout")

    def _setitem(self, owner: Any, index: Any, value: Any) -> None:
        if not isinstance(owner, Array):
            self.builder.refuse(
                f"cannot assign to an item of {describe(owner)}: "
                "write to an output, or to a local array from np.zeros"
            )
        arrays.setitem(self.builder, owner, index, value)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(function, args, kwargs)
        except KernelError:
            raise
        except TypeError as error:
            problem = str(error)
        if re.match(r"\S+\(\) ", problem):  # it would name a function of ours, and count wrongly
            problem = " and ".join([f"it cannot take {len(args)} argument(s)", *map(repr, kwargs)])
        self.builder.refuse(f"wrong arguments for {describe(function)} in a kernel: {problem}")

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        builder = self.builder
        key = function if callable(function) and isinstance(function, Hashable) else None
        if isinstance(function, functools.partial):
            return self.call(
                function.func, *map(as_constant, function.args), *args, **function.keywords | kwargs
            )
        if function is operator.setitem:
            return self._setitem(*args, **kwargs)
        if key in library.FUNCTIONS:
            return library.FUNCTIONS[key](builder, *args, **kwargs)
        if key in prelude.FUNCTIONS:
            return inline(builder, prelude.FUNCTIONS[key], *args, **kwargs)
        if hasattr(type(function), "_inline"):
            return function._inline(builder, *args, **kwargs)
        if hasattr(function, "primitive"):
            return library.pointwise(function)(builder, *args, **kwargs)
        if isinstance(function, type) and issubclass(function, BaseException):
            if any(isinstance(each, (Expr, Array)) for each in args):
                builder.refuse("the message of an exception must be a constant")
            return function(*args, **kwargs)
        module = getattr(function, "__module__", None) or ""
        if module.startswith("numba") and getattr(function, "__name__", "") == "prange":
            return library.FUNCTIONS[range](builder, *args, **kwargs)
        if module.startswith("numba.core.types"):
            return library.conversion(function)(builder, *args, **kwargs)
        plain = python_function(function)
        if isinstance(plain, types.FunctionType):
            home = plain.__globals__.get("__name__", "")
            if plain.__globals__ is vars(prelude) or not (is_trusted(home) and home != "builtins"):
                return inline(builder, function, *args, **kwargs)
        builder.refuse(
            f"a kernel cannot call {describe(function)}: use math, NumPy's scalar functions or "
            "a plain Python function, or work it out beforehand and pass it as an argument"
        )
