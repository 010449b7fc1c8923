"""Single eager operators."""

import nbgrad

from .cases import matmul, operators
from .timing import SteadyCall


class Operators(SteadyCall):
    params = (list(operators.DENSE), list(operators.SIZES))
    param_names = ("operator", "size")

    def build(self, name, size):
        return operators.CASES[f"{name}/{size}"](nbgrad)

    def time_call(self, name, size):
        self.run_batch()


class ZeroTensors(Operators):
    """What an operand known to be zero saves: compare with `add` of the same size."""

    params = (list(operators.ZERO), list(operators.SIZES))


class Matmul(SteadyCall):
    params = (list(matmul.PRODUCTS), list(matmul.DTYPES))
    param_names = ("product", "dtype")

    def build(self, name, dtype):
        return matmul.CASES[f"{name}/{dtype}"](nbgrad)

    def time_call(self, name, dtype):
        self.run_batch()
