"""A function's blocks and loops, from Numba's reading of its bytecode. No source is needed."""

import dis
import inspect
import types
from typing import Any

_REFUSED = {
    ("STORE_GLOBAL", "DELETE_GLOBAL"): "assign to a global: return the value instead",
    ("MAKE_FUNCTION", "LOAD_FAST_AND_CLEAR"): (
        "have a comprehension or an inner function: write a loop, or define the function outside"
    ),
    ("STORE_DEREF", "DELETE_DEREF"): "assign to a closure's variable: return the value instead",
    ("PUSH_EXC_INFO", "LOAD_SPECIAL"): "have try or with: test for the case with an if",
    ("YIELD_VALUE",): "yield: write the values to an output of guvectorize",
    ("IMPORT_NAME",): "import: do that at the top of the file",
    ("STORE_ATTR", "DELETE_ATTR"): "change an attribute: return the value instead",
    ("BUILD_MAP", "BUILD_SET"): "make a dict or a set, or have keywords beside a *: use a tuple",
    ("DELETE_SUBSCR",): "delete an item: copy the others to a local array",
    ("FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "BUILD_TEMPLATE"): "format a string: use a constant one",
    ("UNPACK_EX",): "unpack into a starred name: use a slice",
    ("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"): "match a pattern: use if and elif",
}
_ADVICE = {name: advice for names, advice in _REFUSED.items() for name in names}


def obstacle_in(code: types.CodeType) -> tuple[int, str] | None:
    """The line of something that no kernel can do, and what to say of it."""
    line = code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = (instruction.positions and instruction.positions.lineno) or line
        if instruction.opname in _ADVICE:
            return line, f"a kernel cannot {_ADVICE[instruction.opname]}"
        if (instruction.opname, instruction.arg) == ("RAISE_VARARGS", 2):
            return line, "an exception in a kernel has no cause: leave out the `from`"
    if code.co_flags & (inspect.CO_VARKEYWORDS | inspect.CO_COROUTINE):
        return code.co_firstlineno, "a kernel cannot be async or take **keywords: name each one"
    return None


class Flow:
    def __init__(self, function: types.FunctionType) -> None:
        from numba.core import analysis

        from nbgrad.ufuncs.language.reader import blocks_of

        self.blocks = blocks_of(function)
        self._join_headers(analysis.compute_cfg_from_blocks(self.blocks))
        graph = analysis.compute_cfg_from_blocks(self.blocks)
        uses = analysis.compute_use_defs(self.blocks)
        live = analysis.compute_live_map(graph, self.blocks, uses.usemap, uses.defmap)
        self.live: dict[int, list[str]] = {label: sorted(names) for label, names in live.items()}
        self.assigned: dict[int, set[str]] = uses.defmap
        self.loops: dict[int, set[int]] = {at: set(loop.body) for at, loop in graph.loops().items()}
        self.order = self._ordered()
        for label in filter(self.iterator_of, self.order):  # a `for` that always leaves early
            self.loops.setdefault(label, {label})

    def _join_headers(self, graph: Any) -> None:
        """A long `for` loop starts with a prefix of its instruction, which gets its own block."""
        for label in list(filter(self.iterator_of, self.blocks)):
            (before, _), *others = graph.predecessors(label)
            *body, _ = self.blocks[before].body
            if not others and all(
                type(getattr(each, "value", 0)).__name__ in ("Var", "str") for each in body
            ):
                self.blocks[before].body = body + self.blocks.pop(label).body

    def _ordered(self) -> list[int]:
        """Each block after those that lead to it, loops aside."""
        finished: list[int] = []
        stack, seen = [(min(self.blocks), False)], set()
        while stack:
            label, is_done = stack.pop()
            if is_done:
                finished.append(label)
            elif label not in seen:
                seen.add(label)
                later = sorted(self.blocks[label].terminator.get_targets())
                stack += [(label, True), *((each, False) for each in later)]
        return finished[::-1]

    def iterator_of(self, header: int) -> str | None:
        """The variable that a `for` loop takes its items from."""
        name = None
        for each in reversed(self.blocks[header].body):
            value = getattr(each, "value", None)
            if getattr(value, "op", None) == "iternext":
                name = value.value.name  # type: ignore[union-attr]
            elif type(each).__name__ == "Assign" and each.target.name == name:
                name = value.name  # type: ignore[union-attr]
        return name

    def raises(self, label: int) -> bool:
        return "Raise" in type(self.blocks[label].terminator).__name__
