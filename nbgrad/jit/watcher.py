"""Follow the user's code as it runs, and show `State` each line before it does."""

import builtins
import dis
import functools
import importlib.util
import sys
import types
from collections import defaultdict
from typing import Any

from nbgrad.core.critical import uninterrupted
from nbgrad.jit.purity import REFLECTIVE
from nbgrad.jit.state import State

_GLOBAL = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE = {"LOAD_ATTR", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"}
# Each puts one value on the stack, unlike the instructions that load two variables at once.
_VARIABLE = {"LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL"}
_PLAIN = _VARIABLE | {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"}

type Mention = tuple[str, Any]  # how a name is used, and the name


def _literal_attribute(following: list[dis.Instruction]) -> str | None:
    """The name in a call such as ``getattr``, if it is a literal and the other arguments plain."""
    rest = [each for each in following if each.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    if not rest or rest.pop(0).opname not in _VARIABLE:
        return None
    while rest and rest[0].opname == "LOAD_ATTR":
        rest.pop(0)
    if len(rest) < 2 or rest[0].opname != "LOAD_CONST" or type(rest[0].argval) is not str:
        return None
    count = 3 if rest[1].opname in _PLAIN else 2
    is_called = [(each.opname, each.arg) for each in rest[count - 1 : count]] == [("CALL", count)]
    return rest[0].argval if is_called else None


@functools.lru_cache(maxsize=1024)
def _mentions_by_line(code: types.CodeType, first_line: int) -> dict[int | None, list[Mention]]:
    lines: dict[int | None, list[Mention]] = defaultdict(list)
    instructions = list(dis.get_instructions(code))
    for at, instruction in enumerate(instructions):
        op, name = instruction.opname, instruction.argval
        found = lines[instruction.positions.lineno if instruction.positions else None]
        if op in _GLOBAL | _ATTRIBUTE:
            following = instructions[at + 1 : at + 12]
            takes_a_name = name in REFLECTIVE and name.endswith("attr")
            if takes_a_name and (literal := _literal_attribute(following)) is not None:
                found += [("attribute", literal), ("attribute", "getattr")]
            elif name in REFLECTIVE:
                found += [("reflection", None), ("attribute", "getattr")]
            is_called = op == "LOAD_ATTR" and (instruction.arg or 0) & 1
            found.append(
                ("global" if op in _GLOBAL else "call" if is_called else "attribute", name)
            )
        elif "DEREF" in op and name in code.co_freevars:
            found.append(("attribute", (name,)))
        elif op == "IMPORT_NAME":
            found.append(("import", "." * instructions[at - 2].argval + name))
        elif op == "MATCH_CLASS":
            found.append(("reflection", None))
    if code.co_exceptiontable:  # it may catch the lack of an attribute
        lines[None].append(("attribute", "getattr"))
    return dict(lines)


class Watcher:
    def __init__(self, state: State, locates: bool) -> None:
        """If it ``locates``, it finds the line of each side effect, which takes longer."""
        self.state, self.locates = state, locates
        self.first_changed_at: dict[str, tuple[str, int]] = {}
        self.line = "<unknown>", 0
        self._unseen: dict[tuple[int, int], dict[int | None, list[Mention]]] = {}
        self._globals: set[tuple[int, str]] = set()
        self._is_on = self._line_was_new = False

    def start(self) -> None:
        self._before, self._is_on = sys.gettrace(), True
        sys.settrace(self._on_call)

    @uninterrupted
    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            sys.settrace(self._before)

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if frame.f_code not in self.state.codes:
            return None
        self.state.mention(frame.f_code)
        self._see(frame, None)
        return self._on_line

    def _on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if self._is_on:
            if self.locates and self._line_was_new and (label := self.state.changed()) is not None:
                self.first_changed_at.setdefault(label, self.line)
            self.line, self._line_was_new = (frame.f_code.co_filename, frame.f_lineno), False
            if event == "line":
                self._see(frame, frame.f_lineno)
        return self._on_line

    def _see(self, frame: types.FrameType, line: int | None) -> None:
        code, state = frame.f_code, self.state
        key = id(code), id(frame.f_globals)
        if key not in self._unseen:
            self._unseen[key] = dict(_mentions_by_line(code, code.co_firstlineno))
        mentions = self._unseen[key].pop(line, None)
        self._line_was_new |= mentions is not None and line is not None
        for use, name in mentions or ():
            if not self._is_on:
                return
            if use == "attribute":
                state.mention(name)
            elif use == "reflection":
                state.reflect()
            elif use == "call":
                state.call(name)
            elif use == "import":
                self._import(importlib.util.resolve_name(name, frame.f_globals.get("__package__")))
            else:
                self._read(frame.f_globals, name)
                if name not in frame.f_globals:
                    self._read(vars(builtins), name)

    def _read(self, table: dict[str, Any], name: str) -> None:
        if (id(table), name) not in self._globals:
            self._globals.add((id(table), name))
            self.state.read_item(table, self.state.script.name(table), name, name)

    def _import(self, module: str) -> None:
        if module not in sys.modules:
            self.state.listener.interrupt(f"it imports {module}")
        for name in (module, module.partition(".")[0]):
            self._read(sys.modules, name)
