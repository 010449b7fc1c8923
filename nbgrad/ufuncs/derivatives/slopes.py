"""The derivative of one term with respect to its arguments."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbgrad.core.dtypes import int64
from nbgrad.graph.families.pointwise import Pointwise
from nbgrad.graph.instance import OUT
from nbgrad.graph.modes import mode
from nbgrad.kernels.expr import Expr, fma, select
from nbgrad.kernels.routines.cleaning import pruned
from nbgrad.kernels.routines.statements import Routine
from nbgrad.kernels.routines.terms import Substitution, Term, build, literal, term

# Finite functions whose slope can be infinite. Past a clamp, that must not make a zero into NaN.
_STEEP = {"sqrt", "pow", "asin", "acos", "acosh", "hypot"}
_FLAT = {"floor", "ceil", "trunc", "rint", "read"}
_LINEAR = "linear"  # the detail of a derivative's product, which may be fused with a sum


def supplied(rule: Any, arguments: Sequence[Expr], value: Expr) -> Term:
    """A value that is differentiated by a rule, and not by how it is worked out.

    The rule is a `Pointwise`, or has a ``name`` and ``partial(index, arguments, out)``.
    """
    if not value.dtype.is_floating_point or rule.name == "where":
        return term(value)
    return build("supplied", value.dtype, [*map(term, (value, *arguments))], rule)


def keeping_rules[R](function: Callable[..., R], *arguments: Any) -> R:
    """During the call, a pointwise operator on expressions gives a `supplied` value."""
    before, mode.on_elements = mode.on_elements, supplied
    try:
        return function(*arguments)
    finally:
        mode.on_elements = before


def operands_of(node: Expr) -> Sequence[Expr]:
    if node.op == "item":
        return node.args[0].args
    return node.args[1:] if node.op in ("supplied", "select") else node.args


def _matters(node: Expr, index: int, operand: Expr) -> bool:
    is_flat = isinstance(node.detail, Pointwise) and node.detail.rule(index) is None
    return operand.dtype.is_floating_point and not is_flat


def smooth_operands(node: Expr) -> list[tuple[int, Expr]]:
    """Those through which a derivative passes, with their positions."""
    if not node.dtype.is_floating_point or node.op in _FLAT:
        return []
    return [pair for pair in enumerate(operands_of(node)) if _matters(node, *pair)]


def passes_derivative(node: Expr) -> list[Expr]:
    return [operand for _, operand in smooth_operands(node)]


def reached(roots: Iterable[Any], sources: Callable[[Any], Iterable[Any]]) -> set[Any]:
    found = list(roots)
    seen = set(found)
    for each in found:
        new = [source for source in sources(each) if source not in seen]
        seen.update(new)
        found += new
    return seen


def _unless_zero(g: Expr, slope: Expr) -> Term:
    return build("scaled", g.dtype, [term(g), term(slope)])


def times_slope(node: Expr, index: int, g: Expr, into: Any) -> Expr:
    """``g`` times a partial derivative, as a float of the dtype ``into``. Not for a `select`.

    The partial is worked out first, which keeps divisions off the chain from one ``g`` to the next.
    """
    op, args, g = node.op, operands_of(node), g.cast(node.dtype) if node.op != "cast" else g
    if op in ("add", "sub", "neg", "cast"):
        found = -g if op == "neg" or (op == "sub" and index) else g
    elif op == "scaled":
        found = _unless_zero(g, args[1]) if index == 0 else _unless_zero(args[0], g)
    elif op == "sqrt" or (op == "supplied" and node.detail.name in _STEEP):
        found = _unless_zero(g, _partial(node, index))
    else:
        found = build("mul", g.dtype, [term(g), term(_partial(node, index).cast(g.dtype))], _LINEAR)
    return term(found.cast(into))


def _partial(node: Expr, index: int) -> Expr:
    args, rule, one = operands_of(node), node.detail, literal(1, node.dtype)
    match node.op:
        case "mul":
            return args[1 - index]
        case "div":
            return -(node * (1 / args[1])) if index else 1 / args[1]
        case "sqrt":
            return 0.5 / node
        case "fabs":
            return (args[0] > 0).cast(node.dtype) - (args[0] < 0).cast(node.dtype)
        case "item":
            from nbgrad.ufuncs.derivatives.tangents import scalar_tangent

            along = scalar_tangent(node.args[0].detail, index)
            return applied(along, [*args, literal(1, args[index].dtype)])[node.detail]
        case "supplied" if isinstance(rule, Pointwise):
            needs = (node if at == OUT else args[at] for at in rule.needs[index])
            return keeping_rules(rule.derivative[index], one, *needs)  # type: ignore[arg-type]
        case "supplied":
            return keeping_rules(rule.partial, index, args, node).cast(node.dtype)
    raise NotImplementedError(f"no derivative for the operation {node.op!r}")


def applied(routine: Routine, arguments: Sequence[Expr]) -> list[Term]:
    """The results of a routine over scalars: spelled out, or from one term that holds its loops."""
    arguments = [term(a.cast(p.dtype)) for a, p in zip(arguments, routine.parameters, strict=True)]
    if not routine.body:
        return [*map(Substitution(zip(routine.parameters, arguments)), routine.results)]
    whole = build("routine", int64, arguments, routine)
    return [build("item", each.dtype, [whole], i) for i, each in enumerate(routine.results)]


def _spelled_out(node: Term) -> Expr:
    match node.op:
        case "supplied":
            return node.args[0]
        case "require":  # the language makes its own checks
            return node.args[1]
        case "scaled":
            return select(node.args[0] == 0, 0, node.args[0] * node.args[1])
        case "add" if any(each.detail is _LINEAR for each in node.args):
            rest, product = node.args if node.args[1].detail is _LINEAR else node.args[::-1]
            return fma(product.args[0], product.args[1], rest)
        case "neg" if node.args[0].detail is _LINEAR:
            g, slope = node.args[0].args
            return build("mul", node.dtype, [g, term(-slope)], _LINEAR)
        case "routine":
            return build("routine", node.dtype, node.args, without_rules(node.detail))
    return node


def spelling_out() -> Callable[[Expr], Term]:
    """Takes from terms what only differentiation needs."""
    return Substitution(change=_spelled_out)


@functools.lru_cache(maxsize=1024)
def without_rules(routine: Routine) -> Routine:
    return pruned(routine.mapped(spelling_out()))
