"""Matrix products, from sizes where the call dominates to sizes where BLAS does."""

from functools import partial

import numpy as np

from . import Case

DTYPES = ("float32", "float64")

# The operands' shapes, and which operands are views of memory laid out the other way round.
PRODUCTS = {
    **{f"square_{n}": ((n, n), (n, n), ()) for n in (4, 16, 64, 256, 1024, 2048)},
    "skinny_tall": ((20_000, 32), (32, 8), ()),
    "skinny_wide": ((8, 512), (512, 4096), ()),
    "skinny_deep": ((16, 20_000), (20_000, 16), ()),
    "skinny_outer": ((1024, 4), (4, 1024), ()),
    "matrix_vector": ((2048, 2048), (2048,), ()),
    "vector_matrix": ((2048,), (2048, 2048), ()),
    "batched_3": ((10_000, 3, 3), (10_000, 3, 3), ()),
    "batched_64": ((32, 64, 64), (32, 64, 64), ()),
    "batched_256": ((8, 256, 256), (8, 256, 256), ()),
    "batched_broadcast": ((32, 64, 128), (128, 128), ()),
    "transposed_left_32": ((32, 32), (32, 32), ("left",)),
    "transposed_right_32": ((32, 32), (32, 32), ("right",)),
    "transposed_left_512": ((512, 512), (512, 512), ("left",)),
    "transposed_right_512": ((512, 512), (512, 512), ("right",)),
    "transposed_both_512": ((512, 512), (512, 512), ("left", "right")),
    "transposed_batched": ((8, 4, 64, 32), (8, 4, 32, 64), ("right",)),
}


def product(left, right, transposed, dtype, xp, device="cpu"):
    rng = np.random.default_rng(0)

    def operand(shape, flip):
        tensor = xp.from_numpy(rng.standard_normal(shape, dtype)).to(device)
        return tensor.mT.contiguous().mT if flip else tensor

    a, b = operand(left, "left" in transposed), operand(right, "right" in transposed)
    return lambda: a @ b


CASES: dict[str, Case] = {
    f"{name}/{dtype}": partial(product, *operands, dtype)
    for dtype in DTYPES
    for name, operands in PRODUCTS.items()
}
