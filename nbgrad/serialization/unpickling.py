"""Reading a pickle as data.

`pickle.Unpickler` is unsafe even with a `find_class` that refuses everything: it allocates what a
length or a memo index claims, sets attributes on whatever it is given, and overflows the stack on
a deep key. So `pickletools` cuts the bytes into instructions, and this runs those that data needs.
"""

import itertools
import pickletools
from collections import Counter, OrderedDict, defaultdict
from typing import Any, NamedTuple, Protocol

from nbgrad.serialization.errors import BadFile, parsing, require

_DICTS = dict, OrderedDict, Counter, defaultdict
_MAX_KEY_PARTS, _MAX_KEY_BITS = 200, 4096

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8"),
}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set, "EMPTY_TUPLE": tuple}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
# How many values an instruction takes. The others that take several take all since the last mark.
_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}


class Internal:
    """Something that only serves to build a value, and must not end up in one."""

    description: str


class _Arguments(Internal, tuple[Any, ...]):
    """A tuple with something internal in it."""


class Program(NamedTuple):
    instructions: list[tuple[str, Any]]
    nbytes: int


class Vocabulary(Protocol):
    """What a pickle's names mean. Nothing else is ever called."""

    def named(self, module: str, name: str) -> Any: ...
    def called(self, function: Any, arguments: tuple[Any, ...]) -> Any: ...
    def persistent(self, key: Any) -> Any: ...
    def set_state(self, target: Any, state: Any) -> None: ...


def parse(file: Any) -> Program:
    """One pickle, from the position of a file whose `read` allocates no more than it holds."""
    start = file.tell()
    with parsing("pickle"):
        try:
            instructions = [(op.name, argument) for op, argument, _ in pickletools.genops(file)]
        except (ValueError, DeprecationWarning) as error:  # a bad escape, if warnings are errors
            raise BadFile(f"its pickle is truncated or damaged: {error!s:.200}") from None
    return Program(instructions, file.tell() - start)


def typed(value: Any, what: str, *types: type) -> Any:
    """The error shows only the type: a small pickle can hold a value that is endless to print."""
    if type(value) not in types:
        found = value.description if isinstance(value, Internal) else type(value).__name__
        raise TypeError(f"expected {types[0].__name__} for {what}, got {found}")
    return value


def as_tuple(value: Any, what: str) -> tuple[Any, ...]:
    return typed(value, what, tuple, _Arguments)


def as_value(value: Any) -> Any:
    if isinstance(value, Internal):
        raise BadFile(f"it holds {value.description} outside a tensor, which nbgrad does not load")
    return value


def as_key(key: Any) -> Any:
    """A value that is quick to hash: tuples that share their parts can be exponentially large."""
    parts = [as_value(key)]
    for part in parts:
        if isinstance(part, (tuple, frozenset)):
            is_small = len(parts) + len(part) <= _MAX_KEY_PARTS
            require(is_small, f"a key has more than {_MAX_KEY_PARTS} parts")
            parts += part
        elif type(part) is int:
            require(part.bit_length() <= _MAX_KEY_BITS, f"a key has over {_MAX_KEY_BITS} bits")
    return key


class _Machine:
    def __init__(self, vocabulary: Vocabulary, nbytes: int) -> None:
        self.vocabulary = vocabulary
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []  # the stacks below the marks
        self.memo: dict[int, Any] = {}
        # A call may copy its arguments, and the memo could pass one long argument to many calls.
        self.copies_left = 8 * nbytes

    def taken(self, name: str) -> list[Any]:
        if name not in _COUNTS:
            items, self.stack = self.stack, self.marked.pop()
            return items
        return [self.stack.pop() for _ in range(_COUNTS[name])][::-1]

    def charge(self, arguments: Any, depth: int = 2) -> None:
        """No call looks further than into the tuples among its arguments."""
        if isinstance(arguments, (str, bytes, bytearray, list, tuple, dict)):
            self.copies_left -= len(arguments)
            require(self.copies_left >= 0, "it builds far more than it holds")
            for each in arguments if depth and isinstance(arguments, tuple) else ():
                self.charge(each, depth - 1)

    def step(self, name: str, argument: Any) -> None:
        stack, vocabulary = self.stack, self.vocabulary
        if name in _LITERALS:
            return stack.append(argument)
        match name:
            case "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "MARK":
                self.marked.append(stack)
                self.stack = []
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                made = _tuple_of(self.taken(name))
                self.stack.append(made)
            case "REDUCE" | "NEWOBJ":
                arguments = as_tuple(stack.pop(), "the arguments of a call")
                self.charge(arguments)
                stack.append(vocabulary.called(stack.pop(), arguments))
            case "BINPERSID":
                self.charge(stack[-1])
                stack.append(vocabulary.persistent(stack.pop()))
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if name in _EMPTY:
                stack.append(_EMPTY[name]())
            case "APPEND" | "APPENDS":
                items = self.taken(name)
                typed(self.stack[-1], "what is appended to", list).extend(map(as_value, items))
            case "SETITEM" | "SETITEMS":
                items = self.taken(name)
                target = typed(self.stack[-1], "what is given items", *_DICTS)
                for key, value in itertools.batched(items, 2, strict=True):
                    target[as_key(key)] = as_value(value)
            case "ADDITEMS":
                items = self.taken(name)
                typed(self.stack[-1], "what is added to", set).update(map(as_key, items))
            case "FROZENSET":
                items = self.taken(name)
                self.stack.append(frozenset(map(as_key, items)))
            case "GLOBAL":
                module, _, attribute = argument.partition(" ")
                stack.append(vocabulary.named(module, attribute))
            case "STACK_GLOBAL":
                attribute, module = (typed(stack.pop(), "a name", str) for _ in range(2))
                stack.append(vocabulary.named(module[:200], attribute[:200]))
            case "BUILD":
                state = stack.pop()
                self.charge(state)
                vocabulary.set_state(stack[-1], state)
            case "SHORT_BINSTRING" | "BINSTRING":  # Python 2's, which pickletools takes as Latin-1
                stack.append(argument.encode("latin-1").decode())
            case "BYTEARRAY8":
                stack.append(bytearray(argument))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self.taken(name)
            case "PROTO":
                require(argument <= 5, f"{argument} is not a protocol")
            case "STOP":
                require(len(stack) == 1 and not self.marked, "it does not end with one value")
            case "FRAME":
                pass
            case _:
                raise BadFile(f"its pickle has the instruction {name}, which is not allowed")


def _tuple_of(items: list[Any]) -> tuple[Any, ...]:
    for item in items:
        if isinstance(item, Internal):
            arguments = _Arguments(items)
            arguments.description = item.description
            return arguments
    return tuple(items)


def run(program: Program, vocabulary: Vocabulary) -> Any:
    machine = _Machine(vocabulary, program.nbytes)
    with parsing("pickle"):
        for name, argument in program.instructions:
            machine.step(name, argument)
    return as_value(machine.stack[0])
