"""Random functions with nested loops, branches and overwritten arrays, against plain Python."""

import math
import os
import random

import numpy as np
import pytest
from helpers import assert_close, leaf, outputs

import nbgrad
from nbgrad.autograd import gradcheck, gradgradcheck

SEEDS = range(*map(int, os.environ.get("NBGRAD_SEEDS", "0:6").split(":")))
HELPER = """
def helper(p, q):
    for _ in range(2):
        if p > 0.4:
            return p * q, p
        p, q = math.cos(q), p
    return q, math.sin(p + q)
"""


class Writer:
    """Every value stays within a few units, so that finite differences are accurate."""

    def __init__(self, seed, has_arrays):
        self.rng, self.has_arrays = random.Random(seed), has_arrays
        self.counters, self.loops = [], 0

    def pick(self, *choices):
        choice = self.rng.choice(choices)
        return choice() if callable(choice) else choice

    def index(self):
        i = self.pick(*self.counters, *self.counters, "k", "1")
        return self.pick(f"{i} % n", f"({i} + 2) % n", f"{i} % n - 1", f"min({i}, n - 1)", "-1")

    def element(self, *arrays):
        return f"{self.pick(*arrays)}[{self.index()}]".replace("grid[", f"grid[{self.pick(0, 1)}, ")

    def value(self, depth=2):
        if not depth:
            reads = [lambda: self.element("x", "x", "out", "u", "v", "grid")] * 3 * self.has_arrays
            return self.pick("a", "b", "c", "s", "0.3", *reads)
        p, q = self.value(depth - 1), self.value(self.rng.randrange(depth))
        return self.pick(
            f"({p} + {q})",
            f"({p} - {q})",
            f"{p} * {q}",
            f"{p} / (2 + {q} ** 2)",
            f"math.exp(-abs({p} - 7))",
            f"max({p}, {q} + 0.0137)",
            f"(math.sqrt({p}) if {p} > 0.11 else {q})",
            f"(np.log({p}) if {p} > 0.21 else -{q})",
        )

    def condition(self):
        test = f"{self.value(1)} {self.pick('<', '>')} {self.rng.uniform(-0.3, 0.6):.4f}"
        whole = f"{self.pick('k', *self.counters)} % 3 == {self.pick(0, 1)}"
        return self.pick(test, test, whole, f"{test} and not {whole}", f"{whole} or {test}")

    def assignment(self):
        targets = [lambda: self.element("out", "out", "u", "v", "grid")] * 3 * self.has_arrays
        target = self.pick("a", "b", "c", *targets)
        return [f"{target} {self.pick('=', '=', '*=')} math.sin({self.value()})"]

    def branch(self, depth):
        lines = [f"if {self.condition()}:", *self.block(depth - 1, may_leave=True)]
        return lines + self.pick([], lambda: ["else:", *self.block(depth - 1)])

    def loop(self, depth):
        self.loops += 1
        name, outer = f"i{self.loops}", self.pick("k", *self.counters)
        bounds = self.pick("n", "1, n", "n - 1, 0, -2", outer, f"{outer}, n", "2")
        head = self.pick(
            [f"for {name} in range({bounds}):"],
            [f"for {name} in range({bounds}):"],
            [f"{name} = 0", f"while {name} < 4 and ({self.condition()}):", f"    {name} += 1"],
        )
        self.counters.append(name)
        body = self.block(depth - 1)
        self.counters.pop()
        return head + body

    def block(self, depth, may_leave=False):
        lines = []
        for _ in range(self.rng.randint(1, 3)):
            others = ["a, b = helper(b, c)", "a, c = c, a"]
            others += ["u, v = v, u", "v = 0", "u[1:] = u[:-1]"] * self.has_arrays
            nested = [lambda: self.branch(depth), lambda: self.loop(depth)] * 2 * bool(depth)
            lines += self.pick(self.assignment, self.assignment, [self.pick(*others)], *nested)
        if may_leave and self.rng.random() < 0.5:
            returned = "return" if self.has_arrays else "return a * b - c"
            lines.append(self.pick(returned, *["break", "continue"] * 2 * bool(self.counters)))
        return [f"    {line}".replace("v = 0", "v = np.ones(n)") for line in lines]

    def source(self):
        if self.has_arrays:
            head = ["def f(x, s, k, out, total):", "    n = len(x)", "    a, b, c = x[0], s, 0"]
            head += ["    u, v, grid = np.zeros(n), x.copy(), np.ones((2, n))"]
            tail = ["    total[0] = a + b * c + u[0] + v[-1] + grid[1, 0]"]
        else:
            head = ["def f(a, s, k):", "    n, b, c = 5, a * s, 0"]
            tail = ["    return a + b + c * s"]
        middle = [*(f"    {line}" for line in self.loop(3)), *self.block(2)]
        return "\n".join([HELPER, *head, *middle, *tail])


def generated(seed, has_arrays):
    source, scope = Writer(seed, has_arrays).source(), {"math": math, "np": np}
    exec(source, scope)
    print(source)  # shown on failure
    return scope["f"]


def check_derivatives_and_compile(function, inputs):
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)

    def gradients():
        total = sum(each.sum() for each in outputs(function(*inputs))) + sum(map(sum, inputs)).sum()
        return nbgrad.autograd.grad(total, inputs)

    for got, expected in zip(nbgrad.compile(gradients, fullgraph=True)(), gradients()):
        assert_close(got, expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_functions_of_numbers(seed):
    f, rng = generated(seed, has_arrays=False), np.random.default_rng(seed)
    a, s, k = rng.uniform(-1, 1, 11), rng.uniform(-1, 1, 11), rng.integers(0, 5, 11)
    kernel, counts, inputs = nbgrad.vectorize(f), nbgrad.tensor(k), (leaf(a), leaf(s))
    assert_close(kernel(*inputs, counts), np.vectorize(f, "d")(a, s, k))
    check_derivatives_and_compile(lambda a, s: kernel(a, s, counts), inputs)


@pytest.mark.parametrize("seed", SEEDS)
def test_functions_of_arrays(seed):
    f, rng = generated(seed, has_arrays=True), np.random.default_rng(seed)
    rows, n = [(1, 6), (5, 5), (3, 3), (9, 17)][seed % 4]
    x, s = rng.uniform(-1, 1, (1 if n == 17 else rows, n)), rng.uniform(-1, 1, rows)
    k = rng.integers(0, 5, rows) if seed % 3 else np.full(rows, 3)
    kernel, inputs = nbgrad.guvectorize("(n),(),()->(n),()")(f), (leaf(x), leaf(s))
    counts = nbgrad.tensor(k) if seed % 3 else 3
    out, total = np.zeros((rows, n)), np.zeros((rows, 1))
    for row in range(rows):
        f(x[row % len(x)], s[row], int(k[row]), out[row], total[row])
    for got, expected in zip(kernel(*inputs, counts), (out, total[:, 0])):
        assert_close(got, expected)
    check_derivatives_and_compile(lambda x, s: kernel(x, s, counts), inputs)
