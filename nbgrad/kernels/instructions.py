"""The operations that are the same LLVM instruction on every device, for scalars or vectors."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from nbgrad.core.dtypes import bool_, float32, int32, int64, uint8
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.expr import Expr

# The builder's method for floats, signed integers and unsigned integers.
_ARITHMETIC = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "neg": ("fneg", "", ""),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lshr": ("", "lshr", "lshr"),
    "select": ("select", "select", "select"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}

BASIC = {*_ARITHMETIC, *_COMPARISONS, "cast", "bitcast"}
# Each device has a function of this name, correctly rounded.
EXACT_FUNCTIONS = {"ceil", "copysign", "fabs", "floor", "fma", "rint", "sqrt", "trunc"}

type TypeOf = Callable[[DType], Any]


def element_type(dtype: DType) -> Any:
    if dtype.is_floating_point:
        return ir.FloatType() if dtype is float32 else ir.DoubleType()
    return ir.IntType(1 if dtype is bool_ else 8 * dtype.itemsize)


def close_loop(code: Any, head: Any, hint: str) -> None:
    """Branch back to a loop's head, with a hint for the optimiser."""
    module = code.module
    hints = module.add_metadata([hint])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, hints)
    code.branch(head).set_metadata("llvm.loop", node)


def emit_basic(code: Any, node: Expr, args: Sequence[Any], type_of: TypeOf) -> Any:
    if node.op in _ARITHMETIC:
        variant = 0 if node.dtype.is_floating_point else 1 if node.dtype.is_signed else 2
        return getattr(code, _ARITHMETIC[node.op][variant])(*args)
    source = node.args[0].dtype
    if node.op in _COMPARISONS:
        return _compare(code, _COMPARISONS[node.op], source, *args)
    if node.op == "bitcast":
        return code.bitcast(args[0], type_of(node.dtype))
    return _cast(code, args[0], source, node.dtype, type_of)


def _compare(code: Any, relation: str, dtype: DType, a: Any, b: Any) -> Any:
    if dtype.is_floating_point:
        return (code.fcmp_unordered if relation == "!=" else code.fcmp_ordered)(relation, a, b)
    return (code.icmp_signed if dtype.is_signed else code.icmp_unsigned)(relation, a, b)


def _cast(code: Any, value: Any, source: DType, target: DType, type_of: TypeOf) -> Any:
    kind = type_of(target)
    if source.is_floating_point and target.is_floating_point:
        return (code.fptrunc if target is float32 else code.fpext)(value, kind)
    if target.is_floating_point:
        return (code.sitofp if source.is_signed else code.uitofp)(value, kind)
    if source.is_floating_point:  # through a wide integer, so that narrow ones wrap
        source = int64 if target in (int64, uint8) else int32
        value = code.fptosi(value, type_of(source))
    if source.itemsize > target.itemsize:
        return code.trunc(value, kind)
    return (code.sext if source.is_signed else code.zext)(value, kind)
