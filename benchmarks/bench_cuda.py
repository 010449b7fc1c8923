"""Operators, products and programs on a GPU. asv skips them where there is none."""

import nbgrad

from .cases import compiled, matmul, operators, programs
from .timing import SteadyCall


class _OnGpu(SteadyCall):
    param_names = ("case",)

    def build(self, name):
        if not nbgrad.cuda.is_available():
            raise NotImplementedError("there is no GPU")  # asv's sign for a skip
        return self.cases[name](nbgrad, "cuda")

    def timer(self):
        nbgrad.cuda.synchronize()
        return super().timer()

    def time_call(self, name):
        self.run_batch()


class Operators(_OnGpu):
    cases = operators.GPU_CASES
    params = ([name for name in cases if name.endswith(("small", "huge"))],)


class Matmul(_OnGpu):
    cases = matmul.CASES
    params = ([name for name in cases if name.endswith("float32")],)


class Programs(_OnGpu):
    cases = programs.CASES
    params = (list(cases),)


class Compiled(_OnGpu):
    cases = compiled.CASES
    params = (list(cases),)
