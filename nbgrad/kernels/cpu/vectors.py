"""The arithmetic of scalar expressions, on vectors."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from nbgrad.core.dtypes import float32
from nbgrad.kernels.cpu.builder import Builder, suffix, vector_type
from nbgrad.kernels.expr import Expr, walk
from nbgrad.kernels.instructions import BASIC, EXACT_FUNCTIONS, emit_basic


class Vectors:
    """Of the ``width`` lanes, only those in the ``mask`` matter, if there is one."""

    def __init__(self, build: Builder, width: int, mask: Any = None) -> None:
        self.build, self.width, self.mask = build, width, mask
        self.values: dict[int, Any] = {}  # by an expression's id

    def evaluate(self, roots: Sequence[Expr]) -> list[Any]:
        for node in walk(roots, self.values, rare=False):
            if id(node) not in self.values:
                self.values[id(node)] = self._emit(node)
        return [self.values[id(root)] for root in roots]

    def _emit(self, node: Expr) -> Any:
        op, code = node.op, self.build.ir
        kind = vector_type(node.dtype, self.width)
        if op == "rarely":
            return self._rarely(*node.args)
        args = [self.values[id(arg)] for arg in node.args]
        if op in BASIC:
            return emit_basic(code, node, args, lambda dtype: vector_type(dtype, self.width))
        if op in EXACT_FUNCTIONS:
            return self.build.call(f"llvm.{op}.{suffix(kind)}", kind, *args)
        match op:
            case "constant":
                return self.build.splat(kind.element(node.detail), self.width)
            case "item":
                return args[0][node.detail]
            case "from_half":
                return code.fpext(
                    code.bitcast(args[0], ir.VectorType(ir.HalfType(), self.width)), kind
                )
            case "to_half":
                return code.bitcast(
                    code.fptrunc(args[0], ir.VectorType(ir.HalfType(), self.width)), kind
                )
            case "libm":
                return self._each_lane(node.detail + ("f" if node.dtype is float32 else ""), args)
        raise NotImplementedError(f"no CPU code for the operation {op!r}")

    def _active(self, condition: Any) -> Any:
        return condition if self.mask is None else self.build.ir.and_(condition, self.mask)

    def _each_lane(self, function: str, args: Sequence[Any]) -> Any:
        code = self.build.ir
        result = self.build.variable(args[0])
        with self.build.loop(0, self.width) as lane:
            scalars = [code.extract_element(arg, lane) for arg in args]
            value = self.build.call(function, scalars[0].type, *scalars)
            code.store(code.insert_element(code.load(result), value, lane), result)
        return code.load(result)

    def _rarely(self, condition: Expr, rare: Expr, usual: Expr) -> Any:
        code = self.build.ir
        chosen, fallback = self.values[id(condition)], self.values[id(usual)]
        result, outside = self.build.variable(fallback), dict(self.values)
        with code.if_then(self.build.any_lane(self._active(chosen)), likely=False):
            code.store(code.select(chosen, self.evaluate([rare])[0], fallback), result)
        self.values = outside
        return code.load(result)
