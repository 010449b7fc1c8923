"""Tile kernels that run on the host and queue work on a GPU, through the pointers in a table."""

from nbgrad.kernels.cpu import tables as t
from nbgrad.kernels.cpu.intrinsics import (
    atomic_add,
    atomic_read,
    call_for_status,
    float32_bits,
    native,
    stack_words,
    words,
)

stack_context = stack_words(1)
stack_places, stack_values = stack_words(t.MAX_PARAMETERS), stack_words(t.MAX_PARAMETERS)


@native
def enter(call_at: int) -> int:
    """Make the device's context this thread's. The result is one to restore afterwards, or -1."""
    call, current_at = words(call_at), stack_context()
    words(current_at)[0] = 0
    if call[t.CONTEXT]:
        call_for_status(call[t.GET_CONTEXT], current_at)
    previous = words(current_at)[0]
    if previous == call[t.CONTEXT]:
        return -1
    call_for_status(call[t.SET_CONTEXT], call[t.CONTEXT])
    return -1 if previous == 0 and call[t.IS_DEFAULT] else previous


@native
def leave(call_at: int, previous: int, status: int, library: int) -> int:
    if previous != -1:
        call_for_status(words(call_at)[t.SET_CONTEXT], previous)
    return status << t.CODE_SHIFT | library if status else 0


def launch_kernel(pointers_at: int, parameters_at: int, operand_count: int, columns: int) -> int:
    """``cuLaunchKernel``. The tile's one use is to say how many strides come before the call."""
    call_at = parameters_at + 16 * operand_count
    call, pointers, places_at, values_at = (
        words(call_at), words(pointers_at), stack_places(), stack_values()
    )  # fmt: skip
    places, values = words(places_at), words(values_at)
    flag_at = 0
    if call[t.FLAGS]:
        flag_at = call[t.FLAGS] + 8 * (1 + atomic_add(call[t.FLAGS], 1) % t.FLAG_COUNT)
        words(flag_at)[0] = 0
    for i in range(call[t.PARAMETER_COUNT]):
        record = words(call_at + 8 * (t.CUDA_LAUNCH + t.PARAMETER * i))
        passing, places[i] = record[t.PASSING], values_at + 8 * i
        if passing == t.AS_CONSTANT:
            values[i] = record[t.DATUM]
        elif passing == t.AS_ADDRESS:
            values[i] = pointers[record[t.OPERAND]]
        elif passing == t.AS_VALUE:
            places[i] = pointers[record[t.OPERAND]] + record[t.DATUM]
        elif passing == t.AS_FLOAT32:
            values[i] = float32_bits(words(pointers[record[t.OPERAND]] + record[t.DATUM])[0])
        else:
            values[i] = flag_at
    previous = enter(call_at)
    status = call_for_status(
        call[t.FUNCTION], call[t.GPU_KERNEL], call[t.BLOCKS], 1, 1, call[t.BLOCK_THREADS], 1, 1,
        0, call[t.STREAM], places_at, 0,
    )  # fmt: skip
    if flag_at and not status:
        status = call_for_status(call[t.SYNCHRONIZE], call[t.STREAM])
    failure = leave(call_at, previous, status, t.CUDA_FAILED)
    return t.CHECK_FAILED if flag_at and not failure and atomic_read(flag_at) else failure


def gemm(pointers_at: int, parameters_at: int, rows: int, columns: int) -> int:
    """``cublasGemmStridedBatchedEx``, with the words that `cublas.arguments` lists."""
    call_at = parameters_at + 8 * 6  # past the strides
    given, pointers, previous = words(call_at + 8 * t.CUDA_CALL), words(pointers_at), enter(call_at)
    one_at, zero_at, kind = given[14], given[14] + 16, given[4]
    status = call_for_status(
        words(call_at)[t.FUNCTION], given[0], given[1], given[2], columns, rows, given[3], one_at,
        pointers[1], kind, given[5], given[8], pointers[0], kind, given[6], given[9], zero_at,
        pointers[2], kind, given[7], given[10], given[11], given[12], given[13],
    )  # fmt: skip
    return leave(call_at, previous, status, t.CUBLAS_FAILED)
