"""The ufuncs of NumPy and of ``scipy.special`` that have operators."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbgrad.core.dtypes import FLOATING, INTEGER
from nbgrad.interop import numpy_reductions
from nbgrad.interop.operands import as_dtype, floating, inexact, one, operands, promoted, together
from nbgrad.linalg.products import vecdot
from nbgrad.ops import elementwise, products
from nbgrad.primitives import arithmetic, logic, special

if TYPE_CHECKING:
    from nbgrad._tensor import Tensor

type Function = Callable[..., Any]
type Rule = tuple[Function, Function]  # what prepares the operands, and the operator


def _method(name: str) -> Function:
    return lambda first, *others: getattr(first, name)(*others)


def _methods(prepare: Function, names: str, **renamed: str) -> dict[str, Rule]:
    same = {name: name for name in names.split()}
    return {theirs: (prepare, _method(ours)) for theirs, ours in (same | renamed).items()}


def _sign(x: Tensor) -> Tensor:
    return x.where(x.isnan(), x.sgn()) if x.is_floating_point() else x.sgn()


def _reciprocal(x: Tensor) -> Tensor:
    return x.reciprocal() if x.dtype.kind >= FLOATING else NotImplemented


def _whole(name: str) -> Function:
    return lambda x: x.clone() if x.dtype.kind <= INTEGER else getattr(x, name)()


# These are also Python's operators, so they promote as those do.
_OPERATORS: dict[str, Function] = {
    "add": arithmetic.add,
    "subtract": arithmetic.sub,
    "multiply": arithmetic.mul,
    "divide": arithmetic.true_divide,
    "floor_divide": arithmetic.floor_divide,
    "remainder": arithmetic.remainder,
    "divmod": lambda x, y: (x // y, x % y),
    "power": elementwise.pow,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
}

NUMPY: dict[str, Rule] = {
    **{name: (operands, function) for name, function in _OPERATORS.items()},
    **_methods(
        inexact,
        """exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan arcsin arccos arctan arctan2 sinh
        cosh tanh arcsinh arccosh arctanh hypot logaddexp logaddexp2 copysign deg2rad
        rad2deg""",
        radians="deg2rad",
        degrees="rad2deg",
        fabs="abs",
        rint="round",
    ),
    **_methods(
        promoted,
        """negative absolute square maximum minimum fmax fmin fmod float_power isnan isinf isfinite
        signbit logical_not logical_and logical_or logical_xor""",
        positive="clone",
    ),
    **{name: (promoted, _whole(name)) for name in ("floor", "ceil", "trunc")},
    "invert": (promoted, logic.bitwise_not),
    "conjugate": (promoted, lambda x: x.conj().clone()),
    "sign": (promoted, _sign),
    "heaviside": (inexact, lambda x, at_zero: x.where(x.isnan(), x.heaviside(at_zero))),
    "reciprocal": (promoted, _reciprocal),
    "cbrt": (inexact, lambda x: (x.abs() ** (1 / 3)).copysign(x)),
    "matmul": (promoted, products.matmul),
    "matvec": (promoted, lambda a, x: (a @ x.unsqueeze(-1)).squeeze(-1)),
    "vecmat": (promoted, lambda x, a: (x.conj().unsqueeze(-2) @ a).squeeze(-2)),
    "vecdot": (inexact, vecdot),
}

SCIPY: dict[str, Rule] = {
    **_methods(
        inexact,
        "erf erfc erfinv logit xlogy exp2 expm1 log1p",
        expit="sigmoid",
        gammaln="lgamma",
        psi="digamma",
    ),
    **{
        name: (inexact, getattr(special, name))
        for name in ("entr", "erfcx", "log_ndtr", "ndtr", "ndtri", "xlog1py")
    },
    "log_expit": (inexact, lambda x: -(-x).logaddexp(x.new_zeros(()))),
}

_REDUCE: dict[str, Function] = {
    "add": numpy_reductions.sum,
    "multiply": numpy_reductions.prod,
    "maximum": numpy_reductions.max,
    "minimum": numpy_reductions.min,
    "logical_and": numpy_reductions.all,
    "logical_or": numpy_reductions.any,
    "logaddexp": numpy_reductions.logsumexp,
}
_ACCUMULATE: dict[str, Function] = {
    "add": lambda x, axis: x.cumsum(axis),
    "multiply": lambda x, axis: x.cumprod(axis),
    "maximum": lambda x, axis: x.cummax(axis).values,
    "minimum": lambda x, axis: x.cummin(axis).values,
    "logaddexp": lambda x, axis: floating(x).logcumsumexp(axis),
}


def _call(rule: Rule, /, *inputs: Any, dtype: Any = None) -> Any:
    prepare, function = rule
    if dtype is None:
        return function(*prepare(*inputs))
    wanted = as_dtype(dtype)
    if wanted is None or wanted.kind < max(FLOATING, promoted(*inputs)[0].dtype.kind):
        return NotImplemented  # NumPy knows which such casts it allows
    result = function(*promoted(*inputs, dtype=wanted))
    return result if getattr(result, "dtype", None) is wanted else NotImplemented


def _outer(rule: Rule, /, a: Any, b: Any) -> Any:
    a, b = together(a, b)
    return _call(rule, a.reshape((*a.shape, *[1] * b.ndim)), b)


@functools.lru_cache(maxsize=512)
def implementation(ufunc: Any, method: str) -> Function | None:
    """Ufuncs are known by identity, as anyone can make one of any name."""
    name = ufunc.__name__
    if getattr(np, name, None) is ufunc:
        rule = NUMPY.get(name)
    else:
        is_scipys = getattr(sys.modules.get("scipy.special"), name, None) is ufunc
        rule = SCIPY.get(name) if is_scipys else None
    if rule is None:
        return None
    if method in ("__call__", "outer"):
        return functools.partial(_call if method == "__call__" else _outer, rule)
    if method == "reduce" and name in _REDUCE:
        return functools.partial(_REDUCE[name], axis=0)
    if method == "accumulate" and name in _ACCUMULATE:
        return lambda array, axis=0: _ACCUMULATE[name](one(array), axis)
    return None
