"""Numba's reading of bytecode, with each assignment left as Python makes it."""

import types
from typing import Any

from numba.core import bytecode, interpreter, ir, transforms


class _Literal(interpreter.Interpreter):
    """Numba merges temporaries into variables, which goes wrong for a value that is used twice,
    as by ``:=``. Terms are shared anyway, so nothing is lost without that."""

    def store(self, value: Any, name: str, redefine: bool = False) -> Any:
        define = self.current_scope.redefine if redefine else self.current_scope.get_or_define
        target = define(name, loc=self.loc)
        self.current_block.append(ir.Assign(value, target, self.loc))
        self.definitions[target.name].append(value)
        return target

    def _remove_unused_temporaries(self) -> None:
        pass


def blocks_of(function: types.FunctionType) -> dict[int, Any]:
    # A copy has no annotations for Numba to evaluate, and wraps no other function.
    bare = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    identity = bytecode.FunctionIdentity.from_function(bare)
    found = _Literal(identity).interpret(bytecode.ByteCode(identity))
    return transforms.canonicalize_cfg(found.blocks)
