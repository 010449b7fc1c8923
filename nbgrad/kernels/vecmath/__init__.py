"""Branch-free elementary functions, which vectorise where calls to the C library cannot."""

from __future__ import annotations

from collections.abc import Callable

from nbgrad.kernels.expr import Expr, libm

FUNCTIONS: dict[str, Callable[..., Expr]] = {}


def expand(node: Expr) -> Expr:
    """Replace a `call` with its implementation."""
    if node.op != "call":
        return node
    function = FUNCTIONS.get(node.detail)
    return function(*node.args) if function else libm(node.detail, *node.args)
