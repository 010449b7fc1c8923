"""The few functions of cuBLAS that products need. It is loaded on first use."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from nbgrad.backends.gemm import BlasForm, one_and_zero
from nbgrad.core import dtypes
from nbgrad.core.dtypes import dtype as DType
from nbgrad.kernels.cpu.pool import permanent_words

_DATA_TYPES = {
    dtypes.float32: 0,
    dtypes.float64: 1,
    dtypes.float16: 2,
    dtypes.complex64: 4,
    dtypes.complex128: 5,
    dtypes.bfloat16: 14,
}
_COMPUTE_32F, _COMPUTE_64F = 68, 70  # neither allows TF32
_ANY_ALGORITHM = -1
_NO_REDUCED_PRECISION_REDUCTION = 16  # so 16-bit floats are summed in float32 throughout

# A product may be several kernels that share a workspace, so another's must not come between them.
_lock = threading.RLock()


def in_use(launch: Callable[..., Any], *arguments: Any) -> Any:
    with _lock:
        return launch(*arguments)


@functools.cache
def _library() -> Any:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except DynamicLibNotFoundError:
        raise RuntimeError(
            "matrix products on CUDA need the package nvidia-cublas, which is not installed: "
            "install nbgrad with its extra 'cuda'"
        ) from None
    library.cublasGetStatusName.restype = ctypes.c_char_p
    return library


def error(status: int) -> RuntimeError:
    return RuntimeError(f"CUDA error: {_library().cublasGetStatusName(status).decode()}")


@functools.cache
def _handle(gpu: Any) -> int:
    library, handle = _library(), ctypes.c_void_p()
    with gpu:
        status = (
            library.cublasCreate_v2(ctypes.byref(handle))
            or library.cublasSetStream_v2(handle, ctypes.c_void_p(gpu.handles.stream))
            or library.cublasSetMathMode(handle, _NO_REDUCED_PRECISION_REDUCTION)
        )
    if status:
        raise error(status)
    return handle.value or 0


@functools.cache
def _factors(dtype: DType) -> int:
    """The address of a one and a zero, aligned as cuBLAS reads complex numbers."""
    words = permanent_words(5)
    start = ctypes.addressof(words) // 8 % 2
    words[start : start + 4] = one_and_zero(dtype)
    return ctypes.addressof(words) + 8 * start


def gemm_address() -> int:
    return ctypes.cast(_library().cublasGemmStridedBatchedEx, ctypes.c_void_p).value or 0


def arguments(
    gpu: Any, dtype: DType, depth: int, form: BlasForm, batch: int, strides: tuple[int, ...]
) -> list[int]:
    """The words that `enqueue.gemm` reads. ``strides`` are the left, right and result batches'."""
    compute = _COMPUTE_64F if dtype.to_real() is dtypes.float64 else _COMPUTE_32F
    left, right, result = strides
    words = [_handle(gpu), *form.transposed, depth, _DATA_TYPES[dtype], *form.pitches]
    words += [right, left, result, batch, compute, _ANY_ALGORITHM]
    return [*words, _factors(dtype.computed_as)]
