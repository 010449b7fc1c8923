"""A tile kernel that calls a LAPACK routine for each matrix of a batch, on our pool."""

from nbgrad.kernels.cpu.intrinsics import call_pointer, words


def each_matrix(pointers_at: int, parameters_at: int, rows: int, count: int) -> int:
    """Every routine takes its arguments by address, and ignores those beyond its last.

    So one kernel serves them all. Its 15 operands have their strides twice over, as a grid lists
    them, and then comes the routine.
    """
    at, steps = words(pointers_at), words(parameters_at)
    for _ in range(count):
        call_pointer(
            steps[30], at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7],
            at[8], at[9], at[10], at[11], at[12], at[13], at[14],
        )  # fmt: skip
        for operand in range(15):
            at[operand] += steps[operand]
    return 0
