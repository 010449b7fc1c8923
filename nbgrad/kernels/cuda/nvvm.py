"""A program as the body of a Numba CUDA kernel, emitted through one intrinsic."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import cuda, types
from numba.cuda import cgutils
from numba.cuda.extending import intrinsic

from nbgrad.core.dtypes import float32, int32
from nbgrad.kernels.cuda.program import WIDEST_ACCESS, Program, Reader, Statement
from nbgrad.kernels.expr import Expr
from nbgrad.kernels.instructions import BASIC, EXACT_FUNCTIONS, close_loop, element_type, emit_basic

INT32, VOID = ir.IntType(32), ir.VoidType()
_GLOBAL, _SHARED = 1, 3  # address spaces
# A type's letter in inline assembly, and its name in PTX.
_PTX = {"i32": ("r", "u32"), "i64": ("l", "u64"), "float": ("f", "f32"), "double": ("d", "f64")}


class _Emitter(Reader):
    def __init__(self, program: Program, code: Any, arguments: Sequence[Any]) -> None:
        super().__init__(program, arguments)
        self.code = code
        self.slots: dict[int, list[Any]] = {}
        if program.shared_bytes:
            kind = ir.ArrayType(ir.IntType(8), program.shared_bytes)
            self.shared = ir.GlobalVariable(code.module, kind, "shared", _SHARED)
            self.shared.linkage, self.shared.align = "internal", WIDEST_ACCESS
            self.shared.initializer = ir.Constant(kind, ir.Undefined)

    def _call(self, name: str, result: Any, *args: Any) -> Any:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.code.call(
            cgutils.get_or_insert_function(self.code.module, signature, name), args
        )

    def _assembly(self, text: str, constraints: str, result: Any, *args: Any) -> Any:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.code.asm(
            signature, text, constraints, args, side_effect="memory" in constraints
        )

    def operation(self, node: Expr, args: list[Any]) -> Any:
        op, kind, is_single = node.op, element_type(node.dtype), node.dtype is float32
        if op == "mul" and node.dtype.is_floating_point:  # a plain one would be fused with a sum
            return self._call("__nv_fmul_rn" if is_single else "__nv_dmul_rn", kind, *args)
        if op == "neg":  # NVVM's dialect of LLVM has no fneg
            return self.code.fsub(kind(-0.0), *args)
        if op in BASIC:
            return emit_basic(self.code, node, args, element_type)
        if op in EXACT_FUNCTIONS or op == "call":
            return self._call(f"__nv_{node.detail or op}{'f' * is_single}", kind, *args)
        match op:
            case "constant":
                return kind(node.detail)
            case "register":
                return self._call(f"llvm.nvvm.read.ptx.sreg.{node.detail}.x", kind)
            case "from_half":
                return self._assembly("cvt.f32.f16 $0, $1;", "=f,h", kind, *args)
            case "to_half":
                return self._assembly("cvt.rn.f16.f32 $0, $1;", "=h,f", kind, *args)
        raise NotImplementedError(f"no CUDA code for the operation {op!r}")

    def when(self, condition: Expr, body: list[Statement]) -> None:
        with self.code.if_then(*self.evaluate([condition])), self.scope():
            self.run(body)

    def repeat(self, condition: Expr, head: list[Statement], body: list[Statement]) -> None:
        test, turn, end = (self.code.append_basic_block(name) for name in ("test", "turn", "end"))
        self.code.branch(test)
        self.code.position_at_end(test)
        with self.scope():
            self.run(head)
            self.code.cbranch(*self.evaluate([condition]), turn, end)
            self.code.position_at_end(turn)
            self.run(body)
        # Unrolling is the schedule's choice: most loops here take one turn.
        close_loop(self.code, test, "llvm.loop.unroll.disable")
        self.code.position_at_end(end)

    def get(self, statement: Statement) -> list[Any]:
        return [self.code.load(slot) for slot in self.slots[statement.detail]]

    def set(self, statement: Statement, *values: Any) -> None:
        if statement.detail not in self.slots:
            self.slots[statement.detail] = [cgutils.alloca_once(self.code, v.type) for v in values]
        for slot, value in zip(self.slots[statement.detail], values):
            self.code.store(value, slot)

    def _pointer(self, statement: Statement, address: Any, kind: Any) -> Any:
        if statement.args[0].dtype is int32:
            byte = self.code.gep(self.shared, [INT32(0), address])
            return self.code.bitcast(byte, kind.as_pointer(_SHARED))
        return self.code.inttoptr(address, kind.as_pointer(_GLOBAL))

    def load(self, statement: Statement, address: Any) -> list[Any]:
        dtype, count = statement.results[0].dtype, len(statement.results)
        kind = element_type(dtype) if count == 1 else ir.VectorType(element_type(dtype), count)
        run = self.code.load(self._pointer(statement, address, kind), align=count * dtype.itemsize)
        return (
            [run]
            if count == 1
            else [self.code.extract_element(run, INT32(i)) for i in range(count)]
        )

    def store(self, statement: Statement, address: Any, *values: Any) -> None:
        run = values[0]
        if len(values) > 1:
            run = ir.Constant(ir.VectorType(run.type, len(values)), ir.Undefined)
            for i, value in enumerate(values):
                run = self.code.insert_element(run, value, INT32(i))
        size = len(values) * statement.args[1].dtype.itemsize
        self.code.store(run, self._pointer(statement, address, run.type), align=size)

    def exit(self, statement: Statement) -> None:
        self._assembly("exit;", "~{memory}", VOID)

    def barrier(self, statement: Statement) -> None:
        self._call("llvm.nvvm.barrier0", VOID)

    def shuffle(self, statement: Statement, value: Any, lane: Any) -> list[Any]:
        result = ir.LiteralStructType([INT32, ir.IntType(1)])
        everyone, by_index, last_lane = INT32(-1), INT32(0), INT32(31)
        found = self._call(
            "llvm.nvvm.shfl.sync.i32", result, everyone, by_index, value, lane, last_lane
        )
        return [self.code.extract_value(found, 0)]

    def atomic_add(self, statement: Statement, address: Any, value: Any) -> None:
        letter, name = _PTX[str(value.type)]
        self._assembly(
            f"red.global.add.{name} [$0], $1;", f"l,{letter},~{{memory}}", VOID, address, value
        )

    def compare_swap(self, statement: Statement, address: Any, old: Any, new: Any) -> list[Any]:
        letter, _ = _PTX[str(old.type)]
        text = f"atom.global.cas.b{old.type.width} $0, [$1], $2, $3;"
        constraints = f"={letter},l,{letter},{letter},~{{memory}}"
        return [self._assembly(text, constraints, old.type, address, old, new)]


def to_ptx(program: Program, capability: tuple[int, int]) -> str:
    """The kernel takes one tuple, which Numba flattens into a parameter for each item."""

    @intrinsic
    def thread(_: Any, parameters: Any) -> Any:
        def generate(context: Any, code: Any, signature: Any, args: Any) -> Any:
            _Emitter(program, code, cgutils.unpack_tuple(code, args[0])).run(program.statements)
            return context.get_dummy_value()

        return types.void(parameters), generate

    def kernel(parameters: Any) -> None:
        thread(parameters)

    signature = types.Tuple([getattr(types, each.dtype.name) for each in program.parameters])
    ptx, _ = cuda.compile_ptx(kernel, (signature,), cc=capability)
    return ptx
