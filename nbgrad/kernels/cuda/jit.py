"""Compile programs to cubins, and keep those on disk. Neither needs a GPU or a driver."""

import functools
import hashlib
import importlib.metadata
import re

import numpy as np

from nbgrad.core.critical import loads_code
from nbgrad.kernels import cache
from nbgrad.kernels.cuda.program import Program

vars(np).setdefault("row_stack", np.vstack)  # gone from NumPy 2.5, but numba-cuda needs it


@functools.cache
def _toolchain() -> bytes:
    versions = [importlib.metadata.version(name) for name in ("numba", "numba-cuda", "cuda-core")]
    return cache.fingerprint(str(versions))


def entry_name(program: Program) -> str:
    return f"nbgrad_{program.name}"


@loads_code
def ptx(program: Program, capability: tuple[int, int]) -> str:
    from nbgrad.kernels.cuda import nvvm

    text = nvvm.to_ptx(program, capability)
    (mangled,) = re.findall(r"\.entry (\w+)", text)
    return text.replace(mangled, entry_name(program))


@loads_code
def link(text: str, capability: tuple[int, int]) -> bytes:
    """A cubin, as a driver refuses PTX from a newer toolkit than its own."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    options = LinkerOptions(arch="sm_{}{}".format(*capability))
    return bytes(Linker(ObjectCode.from_ptx(text.encode()), options=options).link("cubin").code)


def cubin(program: Program, capability: tuple[int, int]) -> bytes:
    description = f"{capability} {program.listing()}".encode()
    name = hashlib.sha256(_toolchain() + description).hexdigest()[:40]
    code = cache.load(name)
    if code is None:
        code = link(ptx(program, capability), capability)
        cache.store(name, code)
    return code
