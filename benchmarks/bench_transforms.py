"""The transforms of nbgrad.func."""

import nbgrad

from .cases import transforms
from .timing import SteadyCall


class Transforms(SteadyCall):
    params = (list(transforms.TRANSFORMS), list(transforms.SIZES))
    param_names = ("transform", "size")

    def build(self, name, size):
        return transforms.CASES[f"{name}/{size}"](nbgrad)

    def time_call(self, name, size):
        self.run_batch()
