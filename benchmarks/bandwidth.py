"""How near large operators on a GPU come to the speed of the driver's own copy.

    python -m benchmarks.bandwidth

A case's rate counts the bytes that it cannot avoid: each input read once and the result written.
"""

import statistics

import nbgrad

ROWS, COLUMNS = 8192, 16384  # 512 MB in float32, ten times an H100's cache

# Each with its traffic, in multiples of one float32 matrix.
CASES = {
    "clone": ("a.clone()", 2),
    "add": ("a + b", 3),
    "add_in_place": ("b.add_(a)", 3),
    "mul_scalar": ("a * 2.5", 2),
    "add_row": ("a + row", 2),
    "mul_column": ("a * column", 2),
    "add_unaligned": ("flat[1:] + flat[:-1]", 2),
    "add_float16": ("half + 1", 1),
    "compare": ("a > b", 2.25),
    "cast": ("a.double()", 3),
    "exp": ("a.exp()", 2),
    "tanh": ("a.tanh()", 2),
    "sin": ("a.sin()", 2),
    "transpose": ("a.T.contiguous()", 2),
    "add_transposed": ("a + flipped", 3),
    "sum": ("a.sum()", 1),
    "sum_rows": ("a.sum(1)", 1),
    "sum_short_rows": ("a.view(-1, 64).sum(1)", 1 + 1 / 64),
    "sum_odd_rows": ("a[:, 1:].sum(1)", 1),
    "sum_columns": ("a.sum(0)", 1),
    "sum_few_columns": ("a.view(-1, 4).sum(0)", 1),
    "amax_rows": ("a.amax(1)", 1),
    "cumsum_rows": ("a.cumsum(1)", 2),
    "cumsum_columns": ("a.cumsum(0)", 2),
    "cumsum": ("flat.cumsum(0)", 2),
    "take_rows": ("a[picks]", 2),
}


def seconds(call):
    start, end = (nbgrad.cuda.Event(enable_timing=True) for _ in range(2))
    samples = []
    for _ in range(5):
        call()  # compiles, and keeps the GPU busy while the others are queued
        start.record()
        for _ in range(10):
            call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 10_000)
    return statistics.median(samples)


def operands():
    with nbgrad.device("cuda"):
        a, b = nbgrad.rand(2, ROWS, COLUMNS)
        return {
            "a": a,
            "b": b,
            "flat": a.view(-1),
            "half": a.half(),
            "row": nbgrad.rand(COLUMNS),
            "column": nbgrad.rand(ROWS, 1),
            "flipped": b.view(COLUMNS, ROWS).T,
            "picks": nbgrad.randperm(ROWS),
        }


def copy_rate(source, target):
    from cuda.bindings import driver

    stream = source.__cuda_array_interface__["stream"]
    arguments = target.data_ptr(), source.data_ptr(), source.nbytes, stream
    return 2 * source.nbytes / seconds(lambda: driver.cuMemcpyDtoDAsync(*arguments))


def main():
    scope = operands()
    best = copy_rate(scope["a"], scope["b"])
    print(f"{nbgrad.cuda.get_device_name()} copies {best / 1e9:.0f} GB/s, read plus written")
    for name, (expression, traffic) in CASES.items():
        rate = traffic * scope["a"].nbytes / seconds(eval(f"lambda: {expression}", scope))
        print(f"{name:18} {rate / 1e9:6.0f} GB/s {rate / best:5.0%}")


if __name__ == "__main__":
    main()
