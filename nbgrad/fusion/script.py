"""A straight-line Python function, written a line at a time.

Every object that it uses, users' strings included, is in a table: only our own names are code.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any


class Script:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._objects: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._done: dict[Hashable, str] = {}
        self._count = 0

    def name(self, value: Any) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = name = f"c{len(self._names)}"
            self._objects[name] = value
        return self._names[id(value)]

    def variable(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def let(self, expression: str) -> str:
        variable = self.variable()
        self.lines.append(f"{variable} = {expression}")
        return variable

    def once(self, key: Hashable, expression: str) -> str:
        if key not in self._done:
            self._done[key] = self.let(expression)
        return self._done[key]

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.name(function)}({', '.join(arguments)})"

    def function(
        self,
        parameters: Sequence[str],
        lines: Sequence[str] = (),
        variables: Mapping[str, Any] = {},
    ) -> Callable[..., Any]:
        """Of the script's lines, or of others that use its table and some ``variables``."""
        source = "\n    ".join([f"def replay({', '.join(parameters)}):", *(lines or self.lines)])
        namespace = {**self._objects, **variables}
        exec(compile(source, "<nbgrad replay>", "exec"), namespace)
        return namespace.pop("replay")


def listed(items: Sequence[str]) -> str:
    """The source of a tuple."""
    return f"({''.join(f'{item}, ' for item in items)})"
