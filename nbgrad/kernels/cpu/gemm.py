"""A tile kernel that calls BLAS, so that its products run on our pool."""

from nbgrad.kernels.cpu.intrinsics import call_pointer, stack_words, words

stack_sizes = stack_words(2)


def gemm(pointers_at: int, parameters_at: int, rows: int, columns: int) -> int:
    """BLAS is column-major, so it is asked for the transposed product: right first, then left.

    It takes every argument by address, and reads the low half of a word as an int.
    """
    pointers, sizes_at = words(pointers_at), stack_sizes()
    words(sizes_at)[0], words(sizes_at)[1] = columns, rows
    at = parameters_at + 8 * 6  # past the strides, to what `blas.parameters` lists
    call_pointer(
        words(at)[0], at + 8, at + 16, sizes_at, sizes_at + 8, at + 24, at + 56,
        pointers[1], at + 32, pointers[0], at + 40, at + 72, pointers[2], at + 48,
    )  # fmt: skip
    return 0
