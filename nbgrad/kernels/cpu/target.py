"""The processor that kernels are compiled for."""

import os

import llvmlite.binding as llvm


def _features() -> frozenset[str]:
    """The instruction sets that Numba will use, found without the cost of importing it."""
    generic = os.environ.get("NUMBA_CPU_NAME", "").lower() == "generic"
    host = "" if generic else llvm.get_host_cpu_features().flatten()
    listed = os.environ.get("NUMBA_CPU_FEATURES", host).split(",")
    return frozenset(feature[1:] for feature in listed if feature.startswith("+"))


TRIPLE: str = llvm.get_process_triple()
FEATURES = _features()
DESCRIPTION = f"{TRIPLE} {llvm.get_host_cpu_name()} {sorted(FEATURES)}"

IS_X86 = TRIPLE.startswith("x86_64")
VECTOR_BYTES = 64 if "avx512bw" in FEATURES else 32 if "avx" in FEATURES else 16
HAS_CHEAP_MASKS = VECTOR_BYTES == 64  # before AVX-512, a masked store takes a dozen cycles on AMD
CONVERTS_FLOAT16 = "f16c" in FEATURES
VECTOR_REGISTERS = 16 if IS_X86 and VECTOR_BYTES < 64 else 32
