"""Compile with `numba.njit`, keep the object code on disk, and link it into the process.

Numba is imported only on a cache miss. A warm start needs just its linker, llvmlite.
"""

import ctypes
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from nbgrad.core.critical import loads_code
from nbgrad.kernels import cache
from nbgrad.kernels.cpu import target

# No reference counting, no exceptions and no wrappers: each would lengthen every compile.
# The wrappers also call into Numba, which a warm start has not loaded.
OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
C_PREFIX = "c_"

_linked: dict[str, int] = {}


@functools.cache
def _toolchain() -> bytes:
    """A hash of everything, other than a function's own description, that decides its code."""
    numba = importlib.util.find_spec("numba")
    if numba is None or numba.origin is None:
        raise ModuleNotFoundError("nbgrad compiles its kernels with numba, which is not installed")
    facts = f"{sys.version} {llvmlite.__version__} {target.DESCRIPTION}"
    return cache.fingerprint(facts, [Path(numba.origin).with_name("_version.py")])


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(target.TRIPLE).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Never freed: the pool's threads are still in this code while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def _compile(function: Any, name: str, c_convention: bool) -> bytes:
    import numba

    if numba.config.DISABLE_JIT:
        raise RuntimeError("nbgrad cannot run without Numba's compiler: unset NUMBA_DISABLE_JIT")
    function.__qualname__ = f"nbgrad_{name}"  # makes the symbol unique among all cached objects
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    compiled = numba.njit(signature, **OPTIONS)(function)
    (result,) = compiled.overloads.values()
    symbol = (C_PREFIX if c_convention else "") + result.fndesc.mangled_name
    _, _, (object_code, _) = result.library.serialize_using_object_code()
    return symbol.encode() + b"\0" + object_code


def address(description: str, define: Callable[[], Any], *, c_convention: bool = False) -> int:
    """The entry point of a function from 64-bit integers to one.

    ``define`` returns the function, and is called only if no code for ``description`` is cached.
    The entry point has Numba's calling convention, as `intrinsics.call_kernel` expects, or with
    ``c_convention`` C's, for which the function must call `intrinsics.export_to_c`.
    """
    name = hashlib.sha256(_toolchain() + description.encode()).hexdigest()[:40]
    return _linked.get(name) or _link(name, define, c_convention)


@loads_code
def _link(name: str, define: Callable[[], Any], c_convention: bool) -> int:
    if name not in _linked:  # another thread may have come first
        payload = cache.load(name)
        if payload is None:
            payload = _compile(define(), name, c_convention)
            cache.store(name, payload)
        symbol, _, object_code = payload.partition(b"\0")
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        _linked[name] = engine.get_function_address(symbol.decode())
    return _linked[name]
