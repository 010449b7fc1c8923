"""A loop as text for people to read."""

import textwrap
from collections.abc import Sequence

from nbgrad.kernels.expr import Expr, walk
from nbgrad.kernels.loop import Loop, Store

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|"}
_INFIX |= {"xor": "^", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def operation(node: Expr, args: Sequence[str]) -> str:
    if node.op in _INFIX:
        return f" {_INFIX[node.op]} ".join(args)
    if node.op == "item":
        return f"{args[0]}[{node.detail}]"
    named = {"cast": node.dtype.name, "call": node.detail, "routine": f"loop_{node.detail!r:.16}"}
    return f"{named.get(node.op, node.op)}({', '.join(args)})"


def source_of(loop: Loop) -> str:
    """Operands are ``a0``, ``a1`` and so on, with their indices in elements."""
    names: dict[int, str] = {}
    lines: list[str] = []

    def place(node: Expr, args: Sequence[str]) -> str:
        slot, part = node.detail
        operand = loop.operands[slot]
        terms = [f"i{d}" if s == 1 else f"{s} * i{d}" for d, s in enumerate(operand.strides) if s]
        terms += [str(operand.offset)] * bool(operand.offset)
        index = " + ".join([*terms, *(f"{arg} / {operand.dtype.itemsize}" for arg in args)]) or "0"
        suffix = (".imag" if part else ".real") * operand.dtype.is_complex
        return index if node.op == "position" else f"a{slot}[{index}]{suffix}"

    def spelled(node: Expr, args: Sequence[str]) -> str:
        return place(node, args) if node.op in ("load", "position") else operation(node, args)

    def evaluate(roots: Sequence[Expr], indent: str, incoming: Sequence[str] = ()) -> list[str]:
        for node in walk(roots, names):
            if node.op == "constant":
                names[id(node)] = repr(node.detail)
            elif node.op in ("accumulated", "incoming"):
                is_total = node.op == "accumulated"
                names[id(node)] = f"total{node.detail}" if is_total else incoming[node.detail]
            else:
                names[id(node)] = name = f"v{len(lines)}"
                lines.append(f"{indent}{name} = {spelled(node, [names[id(a)] for a in node.args])}")
        return [names[id(root)] for root in roots]

    def store(stores: Sequence[Store], indent: str) -> None:
        for target, value in stores:
            *args, name = evaluate([*target.args, value], indent)
            lines.append(f"{indent}{place(target, args)} = {name}")

    def open_loop(dims: Sequence[int], indent: str) -> str:
        if not dims:
            return indent
        sizes = ", ".join(str(loop.shape[dim]) for dim in dims)
        lines.append(f"{indent}for {', '.join(f'i{dim}' for dim in dims)} in grid({sizes}):")
        return indent + "    "

    body, fold = loop.body, loop.body.fold
    outer = inner = open_loop([d for d in range(len(loop.shape)) if d not in loop.folded], "")
    if fold is not None:
        totals = ", ".join(f"total{i}" for i in range(len(fold.terms)))
        lines.append(f"{outer}{totals} = {', '.join(evaluate(fold.identity, outer))}")
        inner = open_loop(loop.folded, outer)
        combined = evaluate(fold.combined, inner, evaluate(fold.terms, inner))
        lines.append(f"{inner}{totals} = {', '.join(combined)}")
        store(body.beside, inner)
    store(body.stores, inner if loop.scans else outer)
    for routine in dict.fromkeys(node.detail for node in body.nodes if node.op == "routine"):
        lines += [f"loop_{routine!r:.16}:", textwrap.indent(routine.text, "    ")]
    return "\n".join(lines)
