"""Conditions in their simplest form, by way of binary decision diagrams.

Branches become conditions on statements. Where they meet again, ``p & c | p & ~c`` has to be ``p``.
"""

from nbgrad.core.dtypes import bool_
from nbgrad.kernels.expr import Expr, select
from nbgrad.kernels.routines.terms import FALSE, TRUE, Term, term

_NO, _YES = 0, 1


class Logic:
    """A diagram is a number. The newest test is at its root, so nested conditions share terms."""

    def __init__(self) -> None:
        self._tests: list[Term] = []
        self._nodes = [(-1, _NO, _NO), (-1, _YES, _YES)]  # a test, then the diagrams it picks from
        self._numbers: dict[tuple[int, int, int], int] = {}
        self._choices: dict[tuple[int, int, int], int] = {}
        self._diagrams: dict[Term, int] = {FALSE: _NO, TRUE: _YES}
        self._terms: dict[int, Term] = {_NO: FALSE, _YES: TRUE}

    def __call__(self, condition: Expr, assuming: Expr = TRUE) -> Term:
        """The condition, or a simpler one that agrees with it where ``assuming`` holds."""
        return self._term(self._narrowed(self._of(term(condition)), self._of(term(assuming)), {}))

    def implied(self, condition: Expr) -> list[tuple[Term, bool]]:
        """Tests, with the outcomes that they must have for the condition to hold."""
        found, diagram = [], self._of(term(condition))
        while diagram > _YES and _NO in (node := self._nodes[diagram])[1:]:
            found.append((self._tests[node[0]], node[2] == _NO))
            diagram = node[1] or node[2]
        return found

    def _node(self, test: int, yes: int, no: int) -> int:
        if yes == no:
            return yes
        if (test, yes, no) not in self._numbers:
            self._numbers[test, yes, no] = len(self._nodes)
            self._nodes.append((test, yes, no))
        return self._numbers[test, yes, no]

    def _split(self, *diagrams: int) -> tuple[int, list[int], list[int]]:
        """The newest test, and the diagrams where it passes and where it fails."""
        nodes = [self._nodes[each] for each in diagrams]
        test = max(nodes)[0]
        passed, failed = (
            [node[side] if node[0] == test else each for each, node in zip(diagrams, nodes)]
            for side in (1, 2)
        )
        return test, passed, failed

    def _choose(self, condition: int, yes: int, no: int) -> int:
        if condition <= _YES or yes == no:
            return yes if condition else no
        if (yes, no) == (_YES, _NO):
            return condition
        key = condition, yes, no
        if key not in self._choices:
            test, passed, failed = self._split(*key)
            self._choices[key] = self._node(test, self._choose(*passed), self._choose(*failed))
        return self._choices[key]

    def _narrowed(self, diagram: int, care: int, known: dict[tuple[int, int], int]) -> int:
        if diagram <= _YES or care <= _YES:
            return diagram
        if (diagram, care) not in known:
            test, (yes, care_yes), (no, care_no) = self._split(diagram, care)
            if _NO in (care_yes, care_no) or yes == no:
                either = self._choose(care_yes, _YES, care_no)
                found = self._narrowed(yes if care_yes else no, either, known)
            else:
                sides = self._narrowed(yes, care_yes, known), self._narrowed(no, care_no, known)
                found = self._node(test, *sides)
            known[diagram, care] = found
        return known[diagram, care]

    def _of(self, condition: Term) -> int:
        if condition not in self._diagrams:
            op, args = condition.op, condition.args
            if op in ("and", "or", "xor", "select") and args[-1].dtype is bool_:
                a, b, *rest = (self._of(term(arg)) for arg in args)
                if op == "xor":
                    b, rest = self._choose(b, _NO, _YES), [b]
                sides = {"and": (b, _NO), "or": (_YES, b)}.get(op) or (b, *rest)
                self._diagrams[condition] = self._choose(a, *sides)
            else:
                self._diagrams[condition] = self._node(len(self._tests), _YES, _NO)
                self._tests.append(condition)
        return self._diagrams[condition]

    def _term(self, diagram: int) -> Term:
        if diagram not in self._terms:
            number, yes, no = self._nodes[diagram]
            test, passed, failed = self._tests[number], self._term(yes), self._term(no)
            if no <= _YES:
                found = ~test | passed if no and yes else ~test if no else test & passed
            elif yes <= _YES:
                found = test | failed if yes else ~test & failed
            else:
                found = select(test, passed, failed)
            self._terms[diagram] = term(found)
            self._diagrams[self._terms[diagram]] = diagram
        return self._terms[diagram]
