"""Single eager operators on float32 matrices of three sizes, called as a user calls them."""

from functools import partial

import numpy as np

from . import Case

SIZES = {"small": (4, 8), "medium": (250, 400), "large": (2000, 3000)}
HUGE = (8000, 6000)  # for a GPU, whose cache holds the others

DENSE = {
    "add": "a + b",
    "mul_scalar": "a * 2.5",
    "div": "a / b",
    "add_row": "a + row",
    "mul_column": "a * column",
    "add_transposed": "a + flipped",
    "add_strided": "a[:, ::2] + b[:, 1::2]",
    "where": "xp.where(a > b, a, row)",
    "cast": "a.to(xp.float64)",
    "exp": "a.exp()",
    "log": "a.log()",
    "tanh": "a.tanh()",
    "sin": "a.sin()",
    "sigmoid": "a.sigmoid()",
    "erf": "a.erf()",
    "pow": "a**b",
    "sum": "a.sum()",
    "sum_rows": "a.sum(1)",
    "sum_columns": "a.sum(0)",
    "amax_rows": "a.amax(1)",
    "argmax_rows": "a.argmax(1)",
    "var_rows": "a.var(1)",
    "softmax": "a.softmax(1)",
    "logsumexp": "a.logsumexp(1)",
    "cumsum": "a.cumsum(1)",
    "cat": "xp.cat([a, b], 1)",
    "take_rows": "a[picks]",
    "grad_chain": "xp.autograd.grad((leaf * b + row).tanh().sum(), leaf)",
    "grad_softmax": "xp.autograd.grad(leaf.log_softmax(1), leaf, b)",
}
ZERO = {"zero_mul": "zero * a", "zero_add": "zero + a"}


def bound(expression, operands):
    """A call of the expression, and its variables. Only those that it names are built."""
    used = compile(expression, "<case>", "eval").co_names
    scope = {name: build() for name, build in operands.items() if name in used}
    # One flat lambda: at a microsecond per operator, a wrapper's call would show.
    return eval(f"lambda: {expression}", scope), scope


def operator(expression, shape, xp, device="cpu"):
    rng = np.random.default_rng(0)
    rows, columns = shape

    def positive(*size):
        return xp.from_numpy(rng.uniform(0.1, 2, size).astype("float32")).to(device)

    operands = {
        "xp": lambda: xp,
        "a": lambda: positive(rows, columns),
        "b": lambda: positive(rows, columns),
        "row": lambda: positive(columns),
        "column": lambda: positive(rows, 1),
        "flipped": lambda: positive(columns, rows).T,
        "picks": lambda: xp.from_numpy(rng.integers(rows, size=rows)).to(device),
        "leaf": lambda: positive(rows, columns).requires_grad_(),
        "zero": lambda: xp._efficientzerotensor(shape, device=device),
    }
    return bound(expression, operands)[0]


CASES: dict[str, Case] = {
    f"{name}/{size}": partial(operator, expression, shape)
    for size, shape in SIZES.items()
    for name, expression in (DENSE | ZERO).items()
}
GPU_CASES = CASES | {f"{name}/huge": partial(operator, text, HUGE) for name, text in DENSE.items()}
