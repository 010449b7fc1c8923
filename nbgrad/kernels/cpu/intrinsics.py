"""What the native runtime needs and Numba's Python lacks: raw memory, atomics and C calls."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from nbgrad.kernels.cpu import jit, target
from nbgrad.kernels.cpu.builder import INT32, WORD, Builder

native = njit(**jit.OPTIONS)

WORDS = types.CPointer(types.int64)


def _on_words(emit: Callable[..., Any], result: Any = types.int64) -> Any:
    """An intrinsic that takes any number of 64-bit integers."""

    def typer(_: Any, *args: Any) -> Any:
        def generate(context: Any, code: Any, signature: Any, values: Any) -> Any:
            return emit(Builder(code), *(code.extract_value(values[0], i) for i in range(count)))

        count = len(args[0]) if args and isinstance(args[0], types.BaseTuple) else len(args)
        return result(types.StarArgTuple.from_types([types.int64] * count)), generate

    return intrinsic(typer)


def _pointer(build: Builder, address: Any) -> Any:
    return build.ir.inttoptr(address, WORD.as_pointer())


def _replace(build: Builder, address: Any, old: Any, new: Any) -> Any:
    outcome = build.ir.cmpxchg(_pointer(build, address), old, new, "seq_cst")
    return build.ir.extract_value(outcome, 1)


def _pause(build: Builder) -> Any:
    if target.IS_X86:
        build.call("llvm.x86.sse2.pause", ir.VoidType())
    return WORD(0)


def _publish(build: Builder, address: Any, value: Any) -> Any:
    build.ir.store_atomic(value, _pointer(build, address), "release", 8)
    return value


def _call_at(build: Builder, result: Any, function: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return build.ir.call(build.ir.inttoptr(function, signature.as_pointer()), args)


def _call_kernel(build: Builder, kernel: Any, *args: Any) -> Any:
    result, no_exception = build.variable(WORD(0)), WORD(0)
    _call_at(build, INT32, kernel, result, no_exception, *args)
    return build.ir.load(result)


def _narrow(build: Builder, bits: Any) -> Any:
    single = build.ir.fptrunc(build.ir.bitcast(bits, ir.DoubleType()), ir.FloatType())
    return build.ir.zext(build.ir.bitcast(single, INT32), WORD)


def _export(build: Builder) -> Any:
    """Give the function being compiled a second entry point, with C's calling convention."""
    inner = build.ir.function
    signature = ir.FunctionType(WORD, [WORD] * (len(inner.args) - 2))
    outer = ir.Function(inner.module, signature, jit.C_PREFIX + inner.name)
    body = Builder(ir.IRBuilder(outer.append_basic_block()))
    body.ir.ret(_call_kernel(body, body.ir.ptrtoint(inner, WORD), *outer.args))
    return WORD(0)


export_to_c = _on_words(_export)
words = _on_words(_pointer, WORDS)
atomic_read = _on_words(lambda b, at: b.ir.load_atomic(_pointer(b, at), "seq_cst", 8))
atomic_add = _on_words(lambda b, at, n: b.ir.atomic_rmw("add", _pointer(b, at), n, "seq_cst"))
atomic_replace = _on_words(_replace, types.boolean)
publish = _on_words(_publish)  # a store that makes earlier stores visible with it
pause = _on_words(_pause)
call_kernel = _on_words(_call_kernel)
call_pointer = _on_words(lambda build, *args: _call_at(build, WORD, *args))
call_for_status = _on_words(lambda b, *args: b.ir.zext(_call_at(b, INT32, *args), WORD))
float32_bits = _on_words(_narrow)  # from those of a float64
stack_space = _on_words(lambda b, count: b.ir.ptrtoint(b.ir.alloca(WORD, count), WORD))  # words


def stack_words(count: int) -> Any:
    """An intrinsic that gives the address of ``count`` words in the caller's frame."""
    return _on_words(lambda build: build.scratch(8 * count))


def c_function(name: str, returns: str = "word") -> Any:
    """A C function of pointers and integers. A returned double comes back as its bits."""

    def emit(build: Builder, *args: Any) -> Any:
        if returns == "int":
            return build.ir.sext(build.call(name, INT32, *args), WORD)
        if returns == "double":
            return build.ir.bitcast(build.call(name, ir.DoubleType(), *args), WORD)
        return build.call(name, WORD, *args)

    return _on_words(emit)
